"""Formats with a row per baseline and time: rows to covariance matrices, and back."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import EMPTY, FLAGGED, NO_WEIGHT, USABLE, Chunk
from lofarfa.formats.samples import ChannelMeans, Column, Samples, StoredRows, batches, screened
from lofarfa.formats.scatter import Baselines
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, parallel
from lofarfa.sky.frames import SPEED_OF_LIGHT, turns_to_phasors
from lofarfa.sky.outliers import Square
from lofarfa.sky.spectra import Spectra

BDA = "{} has baseline-dependent averaging, so no covariance per time: expand it first with {}"
_AHEAD_OF_TAI_S = {"TAI": 0, "IAT": 0, "GPS": -19} | dict.fromkeys(("TT", "TDT", "ET", "TDB"), 32.184)

#: Gives a slice of a chunk's rows, and puts their data into the array that it is handed.
Fetch = Callable[[slice, NDArray[np.complex64]], StoredRows]


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineChunk(Chunk):
    """Part of one spectral window.

    Attributes
    ----------
    correlations : the products in the order in which they are stored
    channels : which of the stored channels these are
    uvw_sign : +1 for position 1 − position 2. With −1, the rows hold the conjugate of the covariance
    scale : 2 where the file takes Stokes I as XX + YY, since we take it as their mean
    """

    correlations: tuple[str, ...]
    channels: range
    uvw_sign: int
    scale: float = 1.0

    def cut_channels(self, start: int, stop: int, per_subband: int) -> Self:
        return replace(super().cut_channels(start, stop, per_subband), channels=self.channels[start:stop])

    @abstractmethod
    def _open_rows(self) -> AbstractContextManager[tuple[Baselines, Fetch]]:
        """The chunk's rows, in the order of the file."""

    def _refuse_unlike_repeats(self) -> None:
        """Refuse rows that share a time and a baseline, if the format shows that they differ in kind."""

    def _fetched(
        self, rows: Baselines, fetch: Fetch, kept: NDArray | None = None
    ) -> Iterator[tuple[slice, StoredRows]]:
        """A few rows at a time, which stay in the cache. Their data go into `kept`, if that is given."""
        cell = len(self.channels), len(self.correlations)
        for part in batches(len(rows), cell):
            out = np.empty((part.stop - part.start, *cell), np.complex64) if kept is None else kept[part]
            yield part, fetch(part, out)

    def unphasing(self, w_m: NDArray, frequencies_hz: NDArray) -> NDArray[np.complex64]:
        """What turns stored values into covariances, but for their sign: `scale` × exp(+2πi w).

        The two arguments broadcast together. A tracking array's rows stay phased.
        """
        if self.tracks:
            return np.asarray(self.scale, np.complex64)
        factors = turns_to_phasors(w_m * (frequencies_hz / SPEED_OF_LIGHT))
        return factors if self.scale == 1 else factors * np.float32(self.scale)

    def census(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        products = [self.correlations.index(name) for name in parallel(self.polarisations)]
        with self._open_rows() as (rows, fetch):
            counted = np.not_equal(*rows.ends) & rows.known
            for part, (data, flags, weights) in self._fetched(rows, fetch):
                left = np.zeros(data.shape, bool)
                left[..., products] = counted[part, None, None]
                causes = {FLAGGED: flags, NO_WEIGHT: ~(weights > 0), EMPTY: (data == 0) | ~np.isfinite(data)}
                for cause, bad in causes.items():
                    counts[cause] += int(np.count_nonzero(left & bad))
                    left &= ~bad
                counts[USABLE] += int(np.count_nonzero(left))
        return counts

    def _means(self, rows: Baselines, polarisations: tuple[str, ...], merged: int) -> ChannelMeans:
        products = [self.correlations.index(name) for name in polarisations]
        return ChannelMeans(len(rows), len(self.channels), products, merged)

    def _read_means(self, polarisations: tuple[str, ...], merged: int) -> tuple[Baselines, ChannelMeans]:
        with self._open_rows() as (rows, fetch):
            means = self._means(rows, polarisations, merged)
            for part, stored in self._fetched(rows, fetch):
                means.add(part, screened(stored))
        return rows, means

    def _read(self, polarisations: tuple[str, ...], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        return self._matrices(*self._read_means(polarisations, merged), polarisations)

    def read_halves(self, *, cross_hands: bool, channels: bool) -> tuple[Block, Square | None]:
        polarisations, _ = form = self._form(cross_hands, channels)
        rows, means = self._read_means(*form)
        if not rows.pairs or self.excluded is not None:
            return self._block(*form, *self._matrices(rows, means, polarisations)), None
        values, weights, filled = self._restored(rows, means)
        values = rows.grid(values)
        weights = rows.grid(weights) if weights.ndim else np.full((*values.shape[:2], 1, 1, 1), weights)
        return self._block(*form, values, weights, filled), partial(rows.square, polarisations=polarisations)

    def _restored(self, rows: Baselines, means: ChannelMeans) -> tuple[NDArray, NDArray, NDArray]:
        """The means in our sign, phasing and scale, their weights, and how full each time and channel is."""
        values = means.values
        values *= self.unphasing(rows.w_m, self.frequencies_hz.reshape(len(values), 1, 1, -1).mean(axis=3))
        if self.uvw_sign < 0:
            np.conjugate(values, out=values)
        return values, means.weights.whole, _filled(rows, means.shares.whole)

    def _matrices(
        self, rows: Baselines, means: ChannelMeans, polarisations: tuple[str, ...]
    ) -> tuple[NDArray, NDArray, NDArray]:
        """What `_read` gives. Repeated rows get their weighted mean."""
        values, weights, filled = self._restored(rows, means)
        if rows.has_repeats:
            self._refuse_unlike_repeats()
            totals = rows.matrices(np.broadcast_to(weights, values.shape), polarisations, 0)
            with np.errstate(invalid="ignore"):
                sums = rows.matrices(np.where(weights > 0, values * weights, 0), polarisations, 0)
                return sums / totals, totals, filled
        covariance = rows.matrices(values, polarisations, np.nan)
        if weights.ndim:
            return covariance, rows.matrices(weights, polarisations, 0), filled
        return covariance, np.full((*covariance.shape[:2], 1, 1, 1), weights), filled

    def read_spectra(self) -> Block | None:
        with self._open_rows() as (rows, fetch):
            if not rows.pairs:
                return None
            means = self._means(rows, self.polarisations, self.channels_per_subband)
            spectra = self._spectra(rows, fetch, means.add)
        matrices = self._matrices(rows, means, self.polarisations)
        return replace(self._block(self.polarisations, self.channels_per_subband, *matrices), spectra=spectra)

    def read_rows(self) -> tuple[Spectra, NDArray] | None:
        with self._open_rows() as (rows, fetch):
            if not rows.pairs:
                return None
            weights = np.empty((len(rows), len(self.correlations)), np.float32)

            def weigh(part: slice, samples: Samples) -> None:
                weights[part] = samples.mean_weights()

            return self._spectra(rows, fetch, weigh), weights.reshape(len(self), -1, len(self.correlations))

    def _spectra(self, rows: Baselines, fetch: Fetch, also: Callable[[slice, Samples], None]) -> Spectra:
        """Of rows that are a grid. `also` sees each batch while it is in the cache."""
        assert rows.pairs
        values = np.empty((len(rows), len(self.channels), len(self.correlations)), np.complex64)
        usable = Column(values.shape, bool, axis=0)
        for part, stored in self._fetched(rows, fetch, values):
            also(part, samples := screened(stored))
            usable.put(part, np.True_ if samples.bad is None else ~samples.bad)
        shape = (len(self), -1, *values.shape[1:])
        present = usable.whole.reshape(shape) if usable.whole.ndim else None
        filled = np.ones(()) if present is None else np.any(present.any(axis=1), axis=2)
        return Spectra(
            values=values.reshape(shape),
            present=present,
            first=rows.pairs[0],
            second=rows.pairs[1],
            n_antennas=len(self.array),
            correlations=self.correlations,
            polarisations=self.polarisations,
            n_samples=np.full((len(self), shape[2]), self.integration_s * self.channel_width_hz) * filled,
            frequencies_hz=self.frequencies_hz,
            channel_width_hz=self.channel_width_hz,
            channels_per_subband=self.channels_per_subband,
            w_m=rows.w_m.reshape(len(self), -1) if self.phase_centre is None else None,
            conjugate=self.uvw_sign < 0,
            scale=self.scale,
        )


def _filled(rows: Baselines, shares: NDArray) -> NDArray:
    """(time, channel) the mean of (channel, row) shares, over the rows that have any data."""
    if rows.pairs and not shares.ndim:
        return shares
    if rows.pairs:
        grid = shares.reshape(len(shares), rows.n_times, -1)
        return (grid.sum(axis=2, dtype=float) / np.count_nonzero(grid, axis=2).clip(1)).T
    shares = np.atleast_2d(shares * rows.known)
    totals, counts = (
        np.transpose([np.bincount(rows.time, one, rows.n_times) for one in own])
        for own in (shares, shares > 0)
    )
    return totals / counts.clip(1)


def ordered_polarisations(path: Path, correlations: tuple[str, ...]) -> tuple[str, ...]:
    """The stored products that a block can hold, in its order."""
    for order in (("XX", "YY", "XY", "YX"), ("RR", "LL", "RL", "LR"), ("I",)):
        if set(order[:2]) & set(correlations):
            return tuple(
                name
                for name in (order if set(order) <= set(correlations) else order[:2])
                if name in correlations
            )
    raise InputError(f"{path.name} has no parallel-hand correlations: it needs XX, YY, RR, LL or I")


def stokes_scale(convention: object, polarisations: tuple[str, ...]) -> float:
    """`BaselineChunk.scale`, from pyuvdata's `pol_convention`."""
    return 2.0 if str(convention).lower() == "sum" and polarisations != ("I",) else 1.0


def utc_s(path: Path, times_s: NDArray, scale: str) -> NDArray[np.float64]:
    """MJD seconds in UTC, of those in a time scale that casacore or AIPS names. UT1 is within a second."""
    scale = scale.strip().upper()
    if scale in ("", "UTC", "UT", "UT1", "UT2"):
        return times_s
    if scale not in _AHEAD_OF_TAI_S:
        raise InputError(f"{path.name} has its times in {scale}: convert them to UTC")
    tai_days = (times_s - _AHEAD_OF_TAI_S[scale]) / erfa.DAYSEC
    whole, fraction, _ = erfa.ufunc.taiutc(erfa.DJM0, tai_days)
    return times_s - _AHEAD_OF_TAI_S[scale] - np.rint((erfa.DJM0 - whole + tai_days - fraction) * erfa.DAYSEC)


def refuse_overlaps(path: Path, times_s: NDArray, intervals_s: NDArray, cure: str) -> None:
    """Integrations of several lengths that overlap in time come from baseline-dependent averaging."""
    longest_s = intervals_s.max()
    if len(times_s) > 1 and longest_s > 1.5 * intervals_s.min() and np.diff(times_s).max() < 0.9 * longest_s:
        raise InputError(BDA.format(path.name, cure))


def group_times(times_s: NDArray, interval_s: float) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The integrations' times, and the integration of each of `times_s`, which writers may have rounded."""
    distinct, index = np.unique(times_s, return_inverse=True)
    is_new = np.diff(distinct, prepend=-np.inf) > 0.01 * interval_s
    return distinct[is_new], (np.cumsum(is_new) - 1)[index]


def with_feed_angles(array: AntennaArray, angles_rad: NDArray) -> AntennaArray:
    """The array with its dipoles' orientation, from (antenna, feed) angles of X and Y east of north.

    Angles that differ between antennas, or are not square to each other, are a writer's placeholders.
    """
    x_rad, y_rad = np.median(angles_rad, axis=0)
    if np.abs(np.append(angles_rad - [x_rad, y_rad], np.cos(x_rad - y_rad))).max() < np.radians(1):
        return replace(array, feed_azimuths_deg=(float(np.degrees(x_rad)), float(np.degrees(y_rad))))
    return array
