"""Screening: one cheap pass that finds the channels which hold more than the others of their integration."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import median, quantile
from lofarfa.factor.stacks import diagonal
from lofarfa.rfi.subband import Region, Subband
from lofarfa.sky.spectra import Spectra

_SIGMAS = 4.5  # a false alarm costs only a fit
_ENOUGH = 32  # samples for an input's usual power, and inputs for a sample's
_SKY_SLOPE = 0.02  # by this share the sky's correlated power may differ between the channels of a subband


class Screening(NamedTuple):
    integrations: list[Region]  # each one's ordinary channels
    regions: list[Region]  # those, and then each run of other channels
    products: NDArray  # the regions' `mean_products`
    bandpass: NDArray  # (channel,) the power in the autocorrelations, over the usual


def _weights(subband: Subband, autos: NDArray) -> NDArray[np.float32]:
    """(polarisation, antenna, antenna) weights that whiten, and leave out the mask."""
    block, count = subband.block, len(subband.block.array)
    inverse = np.where(subband.used, 1 / autos, 0).reshape(subband.n_feeds, count)
    weights = np.zeros((len(block.polarisations), count, count), np.float32)
    for (row, column), hand in np.ndenumerate(subband.hands):
        if hand >= 0:
            weights[hand] = np.outer(inverse[row], inverse[column]) * subband.long[:count, :count]
    diagonal(weights)[...] = 0
    return weights


def outlying_channels(subband: Subband, spectra: Spectra) -> tuple[NDArray[np.bool_], NDArray]:
    """(time, channel) where the cross-correlations are larger than those of the quieter channels.

    A factor of power P adds P² to their mean square, whose noise is 1/(N × inputs). So this test is about as
    sensitive as the rank test, for one pass over the data. Also returns (time, channel, input) the
    autocorrelations over their usual values.
    """
    autos = spectra.autocorrelations([spectra.polarisations[hand] for hand in subband.hands.diagonal()])
    n_samples, autos = spectra.n_samples, autos.reshape(*autos.shape[:2], -1)
    times, channels = np.nonzero(n_samples > 0)
    spread = np.unique(np.linspace(0, len(times) - 1, _ENOUGH).astype(int))
    some = autos[times[spread], channels[spread]]
    usual = median(np.where(some > 0, some, np.nan))
    has_autos = np.isfinite(usual[subband.used]).all()
    with np.errstate(all="ignore"):
        squares, counts = spectra.mean_squares(_weights(subband, usual if has_autos else np.ones_like(usual)))
        thermal, levels = 1 / n_samples, autos * np.where(subband.used & has_autos, 1 / usual, 0)
        if has_autos:  # this takes out the bandpass
            squares /= (levels.sum(axis=-1) / np.count_nonzero(levels, axis=-1)) ** 2
        else:
            thermal = thermal * quantile(squares * n_samples, 0.25, 1, keepdims=True)
        signal = quantile(squares - thermal, 0.25, 1, keepdims=True)
        whole, sky = np.abs(signal + thermal), signal.clip(0)
        variance = whole * np.minimum(whole, 2 * thermal) / counts
        variance += sky**2 * (_SKY_SLOPE**2 + 4 / n_samples)
        hot = squares - thermal - signal > (_SIGMAS + 0.7) * np.sqrt(variance)  # the quartile is 0.7 σ low
    return hot & (n_samples > 0), levels


def _bandpass(levels: NDArray, ordinary: NDArray[np.bool_]) -> NDArray:
    """(channel,) from the (time, channel, input) levels of the ordinary samples, and interpolated."""
    levels, channels = levels[..., :: -(-levels.shape[2] // _ENOUGH)], np.arange(levels.shape[1])
    levels = np.where(ordinary, median(np.where(levels > 0, levels, np.nan), -1), np.nan)
    shape = median(levels / median(levels, 1, keepdims=True))
    known = np.isfinite(shape)
    return np.interp(channels, channels[known], shape[known]) if known.any() else np.ones(len(channels))


def screen(subband: Subband) -> Screening:
    """Share out all the samples that have data among regions."""
    block, filled, bandpass = subband.block, subband.n_samples > 0, subband.bandpass
    hot = np.zeros_like(filled)
    if block.spectra:
        hot, levels = outlying_channels(subband, block.spectra)
        bandpass = _bandpass(levels, filled & ~hot)
    integrations, runs = [], []
    for time in np.argsort(block.times_s):
        if len(channels := np.flatnonzero(filled[time] & ~hot[time])):
            integrations.append(Region(np.full(len(channels), time), channels))
        if len(channels := np.flatnonzero(hot[time])):
            parts = np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1)
            runs += [Region(np.full(len(part), time), part) for part in parts]
    regions = integrations + runs
    return Screening(integrations, regions, subband.mean_products(regions), bandpass)
