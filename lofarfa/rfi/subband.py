"""One subband of a block: which inputs and baselines it has, and its samples in units of the noise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import whitening
from lofarfa.factor.low_rank import Candidate, grow_low_rank
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import diagonal, energy, power, real_view
from lofarfa.rfi.samples import Samples
from lofarfa.settings.common import FitSettings
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.frames import SPEED_OF_LIGHT
from lofarfa.sky.mask import DEFAULT_WAVELENGTHS, choose_mask
from lofarfa.sky.spectra import matrices_to_spectra

#: The chance that noise gives a matrix one factor too many.
FALSE_ALARM = 1e-6
MOST_FACTORS = 16
#: Over the noise. The products of such a factor with the noise add a tenth to the variance of every entry.
STRONG = 0.05
_BLENDED = 0.5  # what the sky may give where an array does not resolve it, over the autocorrelations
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
    block : has one channel. If the subband has more, they are its `spectra`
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
    def n_samples(self) -> NDArray[np.float64]:
        """(time, channel) bandwidth × time."""
        return (self.block.spectra or self.block).n_samples

    @property
    def frequencies_hz(self) -> NDArray[np.float64]:
        return (self.block.spectra or self.block).frequencies_hz

    @property
    def channel_width_hz(self) -> float:
        return (self.block.spectra or self.block).channel_width_hz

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

    def joined(self, products: NDArray, factors: NDArray | None = None) -> NDArray[np.complex64]:
        """(..., input, input) of (..., polarisation, antenna, antenna), times (input, input) factors."""
        count, lead, size = products.shape[-1], products.shape[:-3], len(self.used)
        whole = np.empty((*lead, size, size), np.complex64)
        for (row, column), hand in np.ndenumerate(self.hands):
            place = np.s_[..., row * count : (row + 1) * count, column * count : (column + 1) * count]
            if hand < 0:
                own, other = (products[..., self.hands[feed, feed], :, :] for feed in (row, column))
                np.multiply(own, 0 * other, whole[place])
            elif factors is None:
                whole[place] = products[..., hand, :, :]
            else:
                np.multiply(products[..., hand, :, :], factors[place], whole[place])
        return whole

    @cached_property
    def _whitening(self) -> NDArray[np.complex64]:
        return np.outer(*[(1 / self.scale).astype(np.complex64)] * 2)

    @cached_property
    def _crossed(self) -> NDArray[np.float32]:
        """(1, input, input) `Samples.present` where nothing is missing."""
        return 1 - np.eye(len(self.used), dtype=np.float32)[None]

    def whitened(self, products: NDArray, n_samples: NDArray, bandpass: NDArray) -> Samples:
        """Of (sample, polarisation, antenna, antenna) data, with each one's bandwidth × time and bandpass."""
        values = self.joined(products, self._whitening)
        if (bandpass != 1).any():
            real_view(values)[...] *= (1 / bandpass).astype(np.float32)[:, None]
        diagonal(values)[...] = 0
        if np.isfinite(energy(values)).all():
            return Samples(values, self._crossed, n_samples)
        present = np.isfinite(values)
        diagonal(present)[...] = False
        np.copyto(values, 0, where=~present)
        return Samples(
            values, (present[:1] if (present == present[0]).all() else present).astype(np.float32), n_samples
        )

    @cached_property
    def _dead(self) -> NDArray[np.bool_]:
        """(time, polarisation, antenna, antenna) what the block lacks, though its spectra may hold it."""
        return np.isnan(self.block.covariance[:, 0])

    def without_dead(self, products: NDArray, times: NDArray) -> NDArray:
        """Make missing, in (sample, polarisation, antenna, antenna) of the spectra, what the block lacks."""
        if self._dead.any():
            np.copyto(products, np.nan, where=self._dead[times])
        return products

    def products(self, region: Region) -> NDArray:
        """(sample, polarisation, antenna, antenna) of a region, in the data's units. It may be a view."""
        if self.block.spectra:
            return self.without_dead(self.block.spectra.matrices(*region), region.times)
        is_run = len(region.times) and (np.diff(region.times) == 1).all()
        times = slice(region.times[0], region.times[-1] + 1) if is_run else region.times
        return self.block.covariance[times, 0].astype(np.complex64, copy=False)

    def mean_products(self, regions: Sequence[Region]) -> NDArray:
        """The same for the mean of each region, which lies in one integration."""
        times = np.array([region.times[0] for region in regions], np.intp)
        if not self.block.spectra:
            return self.products(Region(times, 0 * times))
        chosen = np.zeros((len(regions), len(self.frequencies_hz)), bool)
        for own, region in zip(chosen, regions, strict=True):
            own[region.channels] = True
        return self.without_dead(self.block.spectra.channel_means(times, chosen), times)

    def samples(self, region: Region) -> Samples:
        """Each sample of a region."""
        return self.whitened(self.products(region), self.n_samples[region], self.bandpass[region.channels])

    def means(self, regions: Sequence[Region], products: NDArray) -> Samples:
        """Each region's mean, from its `mean_products`."""
        n_samples = np.array([self.n_samples[region].sum() for region in regions])
        return self.whitened(
            products, n_samples, np.array([self.bandpass[r.channels].mean() for r in regions])
        )


def filled_wavelengths(array: AntennaArray, frequency_hz: float) -> float:
    """The width of a filled disc with the array's median radius. A few outlying antennas resolve little."""
    return float(8**0.5 * median(np.linalg.norm(array.enu_m, axis=1)) * frequency_hz / SPEED_OF_LIGHT)


def blends_sources(array: AntennaArray, frequency_hz: float) -> bool:
    """Whether few baselines are long enough to be rid of the Galaxy, so that factors mix it with sources."""
    return filled_wavelengths(array, frequency_hz) < DEFAULT_WAVELENGTHS


def with_spectra(block: Block) -> Block:
    """With one channel for each subband. If the subbands have more, those become its `spectra`."""
    if (count := block.channels_per_subband) == 1:
        return block
    shared = ("n_samples", "frequencies_hz", "channel_width_hz", "channels_per_subband")
    fields = {name: getattr(block, name) for name in shared}
    spectra = matrices_to_spectra(block.covariance, block.polarisations, **fields)
    return replace(
        block,
        covariance=spectra.averaged(np.arange(len(block.times_s))),
        weights=np.ones((len(block.times_s), 1, 1, 1, 1)),
        n_samples=block.n_samples.reshape(len(block.times_s), -1, count).sum(axis=2),
        frequencies_hz=block.frequencies_hz.reshape(-1, count).mean(axis=1),
        channel_width_hz=block.channel_width_hz * count,
        channels_per_subband=1,
        gains=None if block.gains is None else block.gains[:, count // 2 :: count],
        outliers=None,
        spectra=spectra,
    )


def split_subbands(block: Block) -> Iterator[Block]:
    """Of a block `with_spectra`."""
    spectra = block.spectra.subbands() if block.spectra else [None] * len(block.frequencies_hz)
    for number, own in enumerate(spectra):
        part = slice(number, number + 1)
        yield replace(
            block,
            covariance=block.covariance[:, part],
            weights=block.weights[:, part] if block.weights.shape[1] > 1 else block.weights,
            n_samples=block.n_samples[:, part],
            frequencies_hz=block.frequencies_hz[part],
            gains=None if block.gains is None else block.gains[:, part],
            outliers=None,
            spectra=own,
        )


def _measured(block: Block) -> NDArray:
    """(polarisation, antenna, antenna) the cross-correlations that any sample has."""
    measured = np.isfinite(block.covariance[0, 0])
    diagonal(measured)[...] = True
    if not measured.all():
        lacking = ~measured
        measured[lacking] = np.isfinite(block.covariance[1:, 0, lacking]).any(axis=0)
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
    bandpass = np.ones(len((block.spectra or block).frequencies_hz))
    return Subband(block, hands, used, long, wavelengths, np.ones(len(used)), bandpass)


def autocorrelations(subband: Subband, products: NDArray) -> NDArray:
    """(..., input) of (..., polarisation, antenna, antenna); NaN where missing."""
    autos = diagonal(products)[..., subband.hands.diagonal(), :].real.reshape(*products.shape[:-3], -1)
    return np.where(autos > 0, autos, np.nan)


def whiten(subband: Subband, regions: Sequence[Region], products: NDArray, bandpass: NDArray) -> Subband:
    """Measure each input's noise in one of the quieter integrations. Strong factors are no part of it."""
    block, flat, sizes = subband.block, real_view(products), energy(products)
    sizes = sizes if np.isfinite(sizes).all() else np.nanmean(np.square(flat, dtype=float), axis=1)
    number = np.argsort(sizes)[len(sizes) // 4]
    matrix = subband.joined(products[number])
    if (gaps := np.isnan(matrix)).any():
        others = subband.joined(products)[:, gaps]
        matrix[gaps] = median(others.real) + 1j * median(others.imag)
    n_samples = subband.n_samples[regions[number]].sum()
    white = whitening.whiten(matrix, subband.long)
    level = np.hypot(n_samples**-0.5, 0 if block.tracks else _CONFUSION)
    correlation = np.sqrt((white.weights * power(white.data)).sum() / max(white.weights.sum(), 1))
    shares: list[float] = []  # of the autocorrelations, that each factor takes

    def is_strong(_: NDArray, candidate: Candidate) -> NDArray:
        """Beside a factor that drowns the noise, it is not yet known what is strong."""
        shares.append(float(power(candidate.column).sum() / subband.used.sum()))
        return np.array([shares[-1] > STRONG / 4 or sum(shares) > 0.25])

    of_sky = _BLENDED if blends_sources(block.array, block.frequencies_hz[0]) else STRONG
    if correlation > of_sky + level or not white.trusted:
        fit, _ = grow_low_rank(
            white.data[None],
            white.weights,
            0.0,
            false_alarm=FALSE_ALARM,
            max_rank=min(subband.most_factors, MOST_FACTORS // 2),
            accept=is_strong if white.trusted else None,
            tolerance=1e-2,
        )
        white, _ = whitening.rewhiten(white, fit.loadings[0], level=level)
    bandpass = bandpass if white.trusted else subband.bandpass
    return replace(subband, scale=white.scale, has_autos=bool(white.trusted), bandpass=bandpass)
