"""Formats with a row per baseline and time: rows to covariance matrices, and back."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import EMPTY, FLAGGED, NO_WEIGHT, USABLE, Chunk
from lofarfa.formats.scatter import BaselineMatrices, MatrixScatter, MeanMatrices, picked
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import parallel
from lofarfa.sky.frames import SPEED_OF_LIGHT, turns_to_phasors

BDA = "{} has baseline-dependent averaging, so no covariance per time: expand it first with {}"
_AHEAD_OF_TAI_S = {"TAI": 0, "IAT": 0, "GPS": -19} | dict.fromkeys(("TT", "TDT", "ET", "TDB"), 32.184)


@dataclass(frozen=True)
class Baselines:
    """Some rows of a chunk. `time`, `first` and `second` are (row,) places in a block; −1 is no antenna.

    `w_m` is the w by which each row was phased.
    """

    time: NDArray[np.intp]
    first: NDArray[np.intp]
    second: NDArray[np.intp]
    w_m: NDArray[np.float64]

    def take(self, matrices: NDArray, polarisations: Sequence[str], correlations: Sequence[str]) -> NDArray:
        """(row, channel, correlation) of a block's matrices. A correlation that they lack is zero."""
        own = matrices.transpose(0, 3, 4, 1, 2)[self.time, self.first, self.second]
        values = picked(
            own, [polarisations.index(name) if name in polarisations else 0 for name in correlations]
        )
        values[..., [name not in polarisations for name in correlations]] = 0
        return values

    @property
    def known(self) -> NDArray[np.bool_]:
        return (self.first >= 0) & (self.second >= 0)


class StoredRows(NamedTuple):
    """(row, channel, correlation) as stored. `weights` may have one channel. The others get overwritten."""

    data: NDArray[np.complexfloating]
    flags: NDArray[np.bool_]
    weights: NDArray[np.floating]


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineChunk(Chunk):
    """Part of one spectral window.

    Attributes
    ----------
    correlations : the products in the order in which they are stored
    channels : which of the stored channels these are
    uvw_sign : +1 for position 1 − position 2. With −1, the rows hold the conjugate of the covariance
    scale : 2 where the file takes Stokes I as XX + YY, since we take it as their mean
    by_baseline : whether blocks are laid out as `BaselineMatrices`
    """

    correlations: tuple[str, ...]
    channels: range
    uvw_sign: int
    scale: float = 1.0
    by_baseline: bool = False

    def for_rows(self) -> Self:
        return replace(self, by_baseline=True)

    def cut_channels(self, start: int, stop: int, per_subband: int) -> Self:
        return replace(super().cut_channels(start, stop, per_subband), channels=self.channels[start:stop])

    @abstractmethod
    def _samples(self) -> Iterator[tuple[Baselines, StoredRows]]:
        """The chunk's rows, a bounded number at a time."""

    def unphasing(self, rows: Baselines, frequencies_hz: NDArray) -> NDArray[np.complex64] | None:
        """(row, channel) factors exp(+2πi w) that undo the rows' phasing; None if they are to stay phased."""
        if self.phase_centre is not None:
            return None
        return turns_to_phasors(rows.w_m[:, None] * (frequencies_hz / SPEED_OF_LIGHT))

    def row_values(self, rows: Baselines, matrices: NDArray) -> NDArray[np.complex64]:
        """(row, channel, correlation) in the file's order, sign and phasing: the inverse of `read`.

        `matrices` are (time, channel, polarisation, antenna, antenna), with all of the chunk's polarisations.
        """
        values = rows.take(matrices, self.polarisations, self.correlations).astype(np.complex64, copy=False)
        if self.uvw_sign < 0:
            np.conjugate(values, out=values)
        if (unphasing := self.unphasing(rows, self.frequencies_hz)) is not None:
            values *= unphasing.conj()[..., None]
        return values if self.scale == 1 else values / np.float32(self.scale)

    def census(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        products = [self.correlations.index(name) for name in parallel(self.polarisations)]
        for rows, (data, flags, weights) in self._samples():
            left = np.zeros(data.shape, bool)
            left[..., products] = ((rows.first != rows.second) & rows.known)[:, None, None]
            causes = {FLAGGED: flags, NO_WEIGHT: ~(weights > 0), EMPTY: (data == 0) | ~np.isfinite(data)}
            for cause, bad in causes.items():
                counts[cause] += int(np.count_nonzero(left & bad))
                left &= ~bad
            counts[USABLE] += int(np.count_nonzero(left))
        return counts

    def _refuse_unlike_repeats(self) -> None:
        """Refuse rows that share a time and a baseline, if the format shows that they differ in kind."""

    def _read(self, polarisations: tuple[str, ...], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        n_channels = len(self.frequencies_hz) // merged
        shape = (len(self), n_channels, len(polarisations), len(self.array), len(self.array))
        # Element [j, i] of XY is the conjugate of element [i, j] of YX.
        mirrored = [polarisations.index(name[::-1]) for name in polarisations]
        matrices = (BaselineMatrices if self.by_baseline else MatrixScatter)(shape, mirrored)
        if not all(matrices.add(*rows) for rows in self._averaged_rows(polarisations, merged)):
            self._refuse_unlike_repeats()
            matrices = MeanMatrices(shape, mirrored)
            for rows in self._averaged_rows(polarisations, merged):
                matrices.add(*rows)
        return matrices.result()

    def _averaged_rows(self, polarisations: tuple[str, ...], merged: int) -> Iterator[tuple[NDArray, ...]]:
        """What `Matrices.add` takes: the rows of known antennas, in our sign, phasing and scale."""
        frequencies_hz = self.frequencies_hz.reshape(-1, merged).mean(axis=1)
        products = [self.correlations.index(name) for name in polarisations]
        merge = partial(_merge, products=products, merged=merged, by_baseline=self.by_baseline)
        for rows, samples in self._samples():
            values, weights, good = _average_channels(samples, merge, merged)
            if (unphasing := self.unphasing(rows, frequencies_hz)) is not None:
                values *= unphasing[..., None]
            if self.uvw_sign < 0:
                np.conjugate(values, out=values)
            if self.scale != 1:
                values *= np.float32(self.scale)
            columns = rows.time, rows.first, rows.second, values, weights, good
            if (known := rows.known).all():
                yield columns
            elif known.any():
                yield tuple(column[known] if column.ndim else column for column in columns)


def _all_filled(data: NDArray) -> bool:
    """A quick look at their squares and bits: True only if all are finite, and none is +0 or −0."""
    if data.dtype != np.complex64 or not data.flags.c_contiguous:
        return False
    parts = data.reshape(-1).view(np.float32)
    with np.errstate(all="ignore"):
        return bool(np.isfinite(parts @ parts) and (parts.view(np.uint64) & 0x7FFFFFFF7FFFFFFF).min())


def _average_channels(
    samples: StoredRows, merge: Callable[[NDArray], NDArray], merged: int
) -> tuple[NDArray, NDArray, NDArray]:
    """(row, channel, product) visibilities, NaN where bad, their weights, and the share that is good."""
    data, bad, weights = samples
    least, most = weights.min(), weights.max()
    if not 0 < least <= most < np.inf:
        bad |= ~((weights > 0) & (weights < np.inf))
    # Correlators write zeros for what they lost, and not every writer flags them.
    if not (clean := not bad.any() and _all_filled(data)):
        bad |= data == 0
        bad |= ~np.isfinite(data)
        clean = not bad.any()
    if clean and least == most:
        values = merge(data)
        return values if merged == 1 else values / np.float32(merged), least * np.float32(merged), np.ones(())
    weights = np.where(bad, np.float32(0), weights)
    totals = merge(weights)
    if not clean:
        data[bad] = 0
    with np.errstate(invalid="ignore", divide="ignore"):
        values = merge(data * weights) * (1 / totals)
    good = np.ones(()) if clean else merge((~bad).astype(np.float32)) / merged
    return values, totals, good


def _merge(values: NDArray, products: list[int], merged: int, by_baseline: bool) -> NDArray:
    """Pick products from finite (row, channel, correlation) values and sum each `merged` channels.

    One matrix product does both, far quicker than sums along a short middle axis.
    """
    n_rows, _, n_correlations = values.shape
    if merged == 1:  # laid out as the matrices are
        return picked(values, products) if by_baseline else values.T[products].T
    selector = np.tile(np.eye(n_correlations, dtype=values.dtype)[:, products], (merged, 1))
    return (values.reshape(-1, merged * n_correlations) @ selector).reshape(n_rows, -1, len(products))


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
