"""Screening: one cheap pass that finds the channels which hold more than the others of their integration."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import median, quantile
from lofarfa.factor.stacks import diagonal
from lofarfa.rfi.subband import Region, Subband, autocorrelations, mean_products

_SIGMAS = 4.5  # a false alarm costs only a fit
_SKY_SLOPE = 0.02  # by this share the sky's correlated power may differ between the channels of a subband


class Screening(NamedTuple):
    integrations: list[Region]  # each one's ordinary channels
    regions: list[Region]  # those, and then each run of other channels
    products: NDArray  # the regions' `mean_products`


def _weights(subband: Subband, autos: NDArray) -> NDArray[np.float32]:
    """For the real and imaginary parts of one sample's products: they whiten, and leave out the mask."""
    block, count = subband.block, len(subband.block.array)
    inverse = np.nan_to_num(1 / autos).reshape(subband.n_feeds, count)
    weights = np.zeros((len(block.polarisations), count, count), np.float32)
    for (row, column), hand in np.ndenumerate(subband.hands):
        if hand >= 0:
            weights[hand] = np.outer(inverse[row], inverse[column]) * subband.long[:count, :count]
    diagonal(weights)[...] = 0
    return weights.repeat(2)


def _mean_squares(products: NDArray, weights: NDArray) -> tuple[NDArray, NDArray]:
    """(channel,) the weighted mean of |R|² over the entries that are not missing, and their number."""
    parts = np.ascontiguousarray(products).view(products.real.dtype).reshape(len(products), -1)
    squares, counted = np.empty(parts.shape[1], parts.dtype), (weights > 0).astype(np.float32)
    totals, counts = np.empty(len(parts)), np.full(len(parts), counted.sum() / 2)
    for channel, own in enumerate(parts):  # one at a time, to stay in the cache
        totals[channel] = np.square(own, out=squares) @ weights
        if np.isnan(totals[channel]):
            missing = np.isnan(squares.view(products.dtype)).repeat(2)
            np.copyto(squares, 0, where=missing)
            totals[channel], counts[channel] = squares @ weights, counts[channel] - missing @ counted / 2
    return totals / np.where(counts > 0, counts, np.nan), counts


def outlying_channels(subband: Subband, products: NDArray, n_samples: NDArray) -> NDArray[np.bool_]:
    """(time, channel) where the cross-correlations are larger than those of the quieter channels.

    A factor of power P adds P² to their mean square, whose noise is 1/(N × inputs). So this test is about as
    sensitive as the rank test, for one pass over (time, channel, polarisation, antenna, antenna) data.
    """
    autos = autocorrelations(subband, products)
    usual = median(autos.reshape(-1, autos.shape[-1]))
    has_autos = np.isfinite(usual[subband.used]).all()
    with np.errstate(all="ignore"):
        weights = _weights(subband, usual if has_autos else np.where(subband.used, 1.0, np.nan))
        squares, counts = np.array([_mean_squares(own, weights) for own in products]).swapaxes(0, 1)
        thermal = 1 / n_samples
        if has_autos:  # this takes out the bandpass
            present = np.isfinite(autos)
            squares /= (np.where(present, autos / usual, 0).sum(axis=-1) / present.sum(axis=-1)) ** 2
        else:
            thermal = thermal * quantile(squares * n_samples, 0.25, 1, keepdims=True)
        signal = quantile(squares - thermal, 0.25, 1, keepdims=True)
        whole, sky = np.abs(signal + thermal), signal.clip(0)
        variance = 2 * whole * np.minimum(whole, 2 * thermal) / counts
        variance += sky**2 * (_SKY_SLOPE**2 + 4 / n_samples)
        return squares - thermal - signal > (_SIGMAS + 0.7) * np.sqrt(variance)  # the quartile is 0.7 σ low


def screen(subband: Subband) -> Screening:
    """Share out all the samples that have data among regions."""
    block = subband.block
    filled = block.n_samples > 0
    hot = np.zeros_like(filled)
    if filled.shape[1] > 1:
        hot = filled & outlying_channels(subband, block.covariance, block.n_samples)
    integrations, runs = [], []
    for time in np.argsort(block.times_s):
        if len(channels := np.flatnonzero(filled[time] & ~hot[time])):
            integrations.append(Region(np.full(len(channels), time), channels))
        if len(channels := np.flatnonzero(hot[time])):
            parts = np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1)
            runs += [Region(np.full(len(part), time), part) for part in parts]
    return Screening(integrations, integrations + runs, mean_products(block, integrations + runs))
