"""One subband of a block: which inputs and baselines it has, and its samples in units of the noise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import whitening
from lofarfa.factor.low_rank import grow_low_rank
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import diagonal, power, real_view
from lofarfa.rfi.samples import Samples
from lofarfa.settings.common import FitSettings
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.mask import choose_mask

#: The chance that noise gives a matrix one factor too many.
FALSE_ALARM = 1e-6
MOST_FACTORS = 16
#: Over the noise. The products of such a factor with the noise add a tenth to the variance of every entry.
STRONG = 0.05
_CONFUSION = 0.003  # what faint sources add to a dipole pair's cross-correlation, over the noise


class Region(NamedTuple):
    """Time–frequency samples that are averaged for one fit, as (sample,) places in a subband's block."""

    times: NDArray[np.intp]
    channels: NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Subband:
    """Channels that are narrow enough for a source to keep one signature across them.

    Attributes
    ----------
    hands : (feed, feed) each product's place among the block's polarisations. Absent cross hands are −1, and
        count as measured zeros, so that each factor then lies in one feed
    used : (input,) whether it has data
    long : (input, input) the baselines beyond the mask, which is `mask_wavelengths` long
    scale, bandpass : (input,) the noise's amplitude, and (channel,) its power over the usual
    has_autos : whether those come from the autocorrelations
    """

    block: Block
    hands: NDArray[np.intp]
    used: NDArray[np.bool_]
    long: NDArray[np.bool_]
    mask_wavelengths: float
    scale: NDArray[np.float64]
    bandpass: NDArray[np.float64]
    has_autos: bool = False

    @property
    def n_feeds(self) -> int:
        return len(self.hands)

    @property
    def has_cross_hands(self) -> bool:
        return self.n_feeds == 2 and bool(self.hands[0, 1] >= 0)

    @cached_property
    def feeds(self) -> NDArray[np.intp]:
        """Their numbers: 0 for X, 1 for Y."""
        return feeds(self.block.polarisations)[self.hands.diagonal(), 0]

    @property
    def most_factors(self) -> int:
        return int(np.clip(self.used.sum() // 4, 1, MOST_FACTORS))

    def variance(self, n_samples: NDArray) -> NDArray:
        """The least mean variance of a whitened entry. Without autocorrelations it is a guess."""
        return (self.hands >= 0).mean() * (1.0 if self.has_autos else 0.1) / n_samples

    def over_noise(self, columns: NDArray) -> float:
        """The power of (input, n) factors per antenna, in the stronger feed."""
        per_feed = power(columns).reshape(self.n_feeds, -1).sum(axis=1)
        return float((per_feed / self.used.reshape(self.n_feeds, -1).sum(axis=1)).max())

    def joined(self, products: NDArray) -> NDArray[np.complex64]:
        """(..., input, input) of (..., polarisation, antenna, antenna)."""
        count, lead = products.shape[-1], products.shape[:-3]
        whole = np.empty((*lead, self.n_feeds, count, self.n_feeds, count), np.complex64)
        for (row, column), hand in np.ndenumerate(self.hands):
            whole[..., row, :, column, :] = products[..., hand if hand >= 0 else self.hands[row, row], :, :]
            if hand < 0:
                whole[..., row, :, column, :] *= 0
        whole = whole.reshape(*lead, self.n_feeds * count, -1)
        return whole if (self.hands >= 0).all() else whole + 0 * whole.mT

    def whitened(self, products: NDArray, n_samples: NDArray, bandpass: NDArray) -> Samples:
        """Of (sample, polarisation, antenna, antenna) data, with each one's bandwidth × time and bandpass."""
        values = self.joined(products)
        values *= np.outer(1 / self.scale, 1 / self.scale).astype(np.float32)
        if (bandpass != 1).any():
            values *= (1 / bandpass).astype(np.float32)[:, None, None]
        diagonal(values)[...] = 0
        flat = real_view(values)
        if np.isfinite(np.vecdot(flat, flat)).all():
            return Samples(values, 1 - np.eye(len(self.used), dtype=np.float32)[None], n_samples)
        present = np.isfinite(values)
        diagonal(present)[...] = False
        np.copyto(values, 0, where=~present)
        return Samples(
            values, (present[:1] if (present == present[0]).all() else present).astype(np.float32), n_samples
        )

    def samples(self, region: Region) -> Samples:
        """Each sample of a region."""
        return self.whitened(
            self.block.covariance[region], self.block.n_samples[region], self.bandpass[region.channels]
        )

    def means(self, regions: Sequence[Region], products: NDArray) -> Samples:
        """Each region's mean, from its `mean_products`."""
        n_samples = np.array([self.block.n_samples[region].sum() for region in regions])
        return self.whitened(
            products, n_samples, np.array([self.bandpass[r.channels].mean() for r in regions])
        )


def split_subbands(block: Block) -> Iterator[tuple[slice, Block]]:
    """Each subband's channels, and their data."""
    for first in range(0, len(block.frequencies_hz), block.channels_per_subband):
        part = slice(first, first + block.channels_per_subband)
        own = replace(
            block,
            covariance=block.covariance[:, part],
            weights=block.weights[:, part] if block.weights.shape[1] > 1 else block.weights,
            n_samples=block.n_samples[:, part],
            frequencies_hz=block.frequencies_hz[part],
            gains=None if block.gains is None else block.gains[:, part],
            outliers=None,
        )
        yield part, own


def _measured(block: Block) -> NDArray:
    """(polarisation, antenna, antenna) the cross-correlations that any sample has."""
    measured = np.isfinite(block.covariance[0, len(block.frequencies_hz) // 2])
    diagonal(measured)[...] = True
    for products in block.covariance if not measured.all() else ():
        lacking = ~measured
        measured[lacking] = np.isfinite(products[:, lacking]).any(axis=0)
    diagonal(measured)[...] = False
    return measured


def describe_subband(block: Block, settings: FitSettings) -> Subband | None:
    """The feeds that have data, and the mask. None if there is nothing. It is not yet whitened."""
    measured = _measured(block)
    alive = np.array([hand.any() for hand in measured])
    parallel = np.flatnonzero(alive[: block.n_parallel])
    if not (len(parallel) and block.n_samples.any()):
        return None
    hands = np.where(np.eye(len(parallel), dtype=bool), parallel, -1)
    if len(alive) == 4 and alive.all():
        hands = np.array([[0, 2], [3, 1]])
    mask, wavelengths = choose_mask(
        block.array.enu_m,
        float(block.frequencies_hz.mean()),
        settings.mask,
        settings.factors,
        np.logical_or.reduce(measured[parallel]),
    )
    used, long = measured[parallel].any(axis=2).ravel(), np.tile(~mask, hands.shape)
    return Subband(
        block, hands, used, long, wavelengths, np.ones(len(used)), np.ones(len(block.frequencies_hz))
    )


def mean_products(block: Block, regions: Sequence[Region]) -> NDArray:
    """(region, polarisation, antenna, antenna) means of what is not missing, in the units of the data.

    Each region lies in one integration or in one channel.
    """
    means = np.empty((len(regions), *block.covariance.shape[2:]), np.complex64)
    for mean, (times, channels) in zip(means, regions, strict=True):
        if len(times) == 1:
            mean[:] = block.covariance[times[0], channels[0]]
            continue
        line, places = (
            (block.covariance[times[0]], channels)
            if times[0] == times[-1]
            else (block.covariance[:, channels[0]], times)
        )
        values = line[places[0] : places[-1] + 1].reshape(places[-1] + 1 - places[0], -1)
        weights = np.zeros(len(values), values.real.dtype)
        weights[places - places[0]] = block.n_samples[times, channels]
        with np.errstate(invalid="ignore", over="ignore"):
            total = (weights / weights.sum()).astype(values.dtype) @ values
            if (gaps := np.isnan(total)).any():
                values = values if gaps.all() else values[:, gaps]
                present = np.isfinite(values)
                total[gaps] = (
                    weights.astype(values.dtype) @ np.where(present, values, 0) / (weights @ present)
                )
        mean[:] = total.reshape(mean.shape)
    return means


def autocorrelations(subband: Subband, products: NDArray) -> NDArray:
    """(..., input) of (..., polarisation, antenna, antenna); NaN where missing."""
    autos = diagonal(products)[..., subband.hands.diagonal(), :].real.reshape(*products.shape[:-3], -1)
    return np.where(autos > 0, autos, np.nan)


def _bandpass(subband: Subband, regions: Sequence[Region]) -> NDArray:
    """(channel,) from the autocorrelations of these regions' samples, and interpolated between them."""
    block, channels = subband.block, np.arange(len(subband.bandpass))
    if len(channels) == 1 or not subband.has_autos:
        return subband.bandpass
    times, own = (np.concatenate(side) for side in zip(*regions, strict=True))
    levels = np.full(block.n_samples.shape, np.nan)
    levels[times, own] = median(
        autocorrelations(subband, block.covariance)[times, own] / subband.scale**2, -1
    )
    shape = median(levels / median(levels, 1, keepdims=True))
    known = np.isfinite(shape)
    return np.interp(channels, channels[known], shape[known]) if known.any() else subband.bandpass


def whiten(subband: Subband, regions: Sequence[Region], products: NDArray) -> Subband:
    """Measure each input's noise in one of the quieter integrations. Strong factors are no part of it."""
    block, flat = subband.block, real_view(products)
    sizes = np.vecdot(flat, flat)
    sizes = sizes if np.isfinite(sizes).all() else np.nanmean(np.square(flat, dtype=float), axis=1)
    number = np.argsort(sizes)[len(sizes) // 4]
    matrix = subband.joined(products[number])
    if (gaps := np.isnan(matrix)).any():
        others = subband.joined(products)[:, gaps]
        matrix[gaps] = median(others.real) + 1j * median(others.imag)
    n_samples = block.n_samples[regions[number]].sum()
    white = whitening.whiten(matrix, subband.long)
    level = np.hypot(n_samples**-0.5, 0 if block.tracks else _CONFUSION)
    correlation = np.sqrt((white.weights * power(white.data)).sum() / max(white.weights.sum(), 1))
    if correlation > STRONG + level or not white.trusted:
        fit, _ = grow_low_rank(
            white.data[None],
            white.weights,
            0.0,
            false_alarm=FALSE_ALARM,
            max_rank=min(subband.most_factors, MOST_FACTORS // 2),
            tolerance=1e-2,
        )
        white, _ = whitening.rewhiten(white, fit.loadings[0], level=level)
    subband = replace(subband, scale=white.scale, has_autos=bool(white.trusted))
    return replace(subband, bandpass=_bandpass(subband, regions))
