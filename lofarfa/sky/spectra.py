"""Data with many channels, kept as each baseline's spectrum: only a few of them need ever be matrices."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.frames import SPEED_OF_LIGHT, turns_to_phasors

_PIECE_VALUES = 2**16  # that are worked on at once: they stay in the cache
_SLOPE_TURNS = 1e-3  # an error of the phase at the band's edge that changes a mean by under 1e-5


@dataclass(frozen=True, eq=False, kw_only=True)
class Spectra:
    """Visibilities in the order, sign and phasing in which a file with a row for each baseline stores them.

    Attributes
    ----------
    values : (time, baseline, channel, correlation), zero where missing. They are never written to
    present : of that shape, or None if nothing is missing
    first, second : (baseline,) places among the `n_antennas`. No pair occurs twice, in either order
    correlations, polarisations : the products as they are stored, and those of a matrix, as in `Block`
    w_m : (time, baseline) the w by which each row was phased; None if there is no phasing to undo
    conjugate, scale : what else turns the values into covariances, after that
    n_samples : (time, channel) bandwidth × time. It and the rest mean what they do in `Block`
    """

    values: NDArray[np.complex64]
    present: NDArray[np.bool_] | None
    first: NDArray[np.intp]
    second: NDArray[np.intp]
    n_antennas: int
    correlations: tuple[str, ...]
    polarisations: tuple[str, ...]
    n_samples: NDArray[np.float64]
    frequencies_hz: NDArray[np.float64]
    channel_width_hz: float
    channels_per_subband: int
    w_m: NDArray[np.float64] | None = None
    conjugate: bool = False
    scale: float = 1.0

    @property
    def layout(self) -> Hashable:
        """Equal for those that are stored alike."""
        rows = self.first.tobytes(), self.second.tobytes(), self.values.shape[1:], self.correlations
        return rows, self.conjugate, self.scale, self.w_m is None

    def at(self, times: slice | NDArray = np.s_[:], channels: slice = np.s_[:]) -> "Spectra":
        """Some of the times and channels."""
        return replace(
            self,
            values=self.values[times][:, :, channels],
            present=None if self.present is None else self.present[times][:, :, channels],
            w_m=None if self.w_m is None else self.w_m[times],
            n_samples=self.n_samples[times][:, channels],
            frequencies_hz=self.frequencies_hz[channels],
        )

    def subbands(self) -> list["Spectra"]:
        count = self.channels_per_subband
        return [
            self.at(channels=np.s_[first : first + count]) for first in range(0, self.values.shape[2], count)
        ]

    @cached_property
    def _places(self) -> NDArray[np.intp]:
        """(polarisation, antenna, antenna) places among a sample's values, their conjugates, and one NaN."""
        numbers = np.arange(len(self.first) * len(self.correlations)).reshape(len(self.first), -1)
        places = np.full((len(self.polarisations), self.n_antennas, self.n_antennas), 2 * numbers.size)
        for own, name in zip(places, self.polarisations, strict=True):
            own[self.second, self.first] = numbers[:, self.correlations.index(name[::-1])] + numbers.size
            own[self.first, self.second] = numbers[:, self.correlations.index(name)]
        return places

    def _unphasing(self, times: NDArray, frequencies_hz: NDArray | float) -> NDArray[np.complex64]:
        """(sample, baseline, 1) what turns stored values into covariances, but for their sign."""
        if self.w_m is None:
            return np.full((len(times), 1, 1), self.scale, np.complex64)
        turns = self.w_m[times] * np.reshape(frequencies_hz / SPEED_OF_LIGHT, (-1, 1))
        return turns_to_phasors(turns)[..., None] * np.float32(self.scale)

    def _as_matrices(self, rows: NDArray, unphasing: NDArray) -> NDArray[np.complex64]:
        """(sample, polarisation, antenna, antenna) of (sample, baseline, correlation) values."""
        size = len(self.first) * len(self.correlations)
        both = np.full((len(rows), 2 * size + 1), np.nan, np.complex64)
        halves = both[:, :size], both[:, size:-1]
        stored, other = halves[::-1] if self.conjugate else halves
        np.multiply(
            rows.reshape(-1, size), unphasing.repeat(size // unphasing.shape[1], axis=1)[..., 0], stored
        )
        np.conjugate(stored, out=other)
        return both.take(self._places, axis=1, mode="clip")

    def as_rows(self, matrices: NDArray) -> NDArray:
        """(..., baseline, correlation) the entries of (..., polarisation, antenna, antenna) that are stored.

        A correlation that no matrix holds is zero.
        """
        hands = [
            self.polarisations.index(name) if name in self.polarisations else -1 for name in self.correlations
        ]
        return matrices[..., hands, self.first[:, None], self.second[:, None]] * (np.array(hands) >= 0)

    def matrices(self, times: NDArray, channels: NDArray) -> NDArray[np.complex64]:
        """(sample, polarisation, antenna, antenna) at (sample,) places, NaN where missing."""
        rows = self.values[times, :, channels]
        if self.present is not None:
            rows[~self.present[times, :, channels]] = np.nan
        return self._as_matrices(rows, self._unphasing(times, self.frequencies_hz[channels]))

    def channel_means(self, times: NDArray, chosen: NDArray[np.bool_]) -> NDArray[np.complex64]:
        """(mean, polarisation, antenna, antenna) at (mean,) times, each over its (mean, channel) `chosen`."""
        rows = np.empty((len(times), *self.values.shape[1::2]), np.complex64)
        centre_hz = self.frequencies_hz.mean()
        offsets = (self.frequencies_hz - centre_hz) / SPEED_OF_LIGHT
        slopes, slopes_w_m = np.ones((1, 1, len(offsets)), np.complex64), 0.0
        for row, time, own in zip(rows, times, chosen, strict=True):
            if (
                self.w_m is not None
                and np.abs(self.w_m[time] - slopes_w_m).max() * np.ptp(offsets) > 2 * _SLOPE_TURNS
            ):
                slopes_w_m = self.w_m[time]
                slopes = turns_to_phasors(self.w_m[time, :, None, None] * offsets)
            span = slice(own.argmax(), len(own) - own[::-1].argmax())
            weights = own[span].astype(np.float32)
            counts = weights.sum() if self.present is None else weights @ self.present[time, :, span]
            with np.errstate(all="ignore"):
                weights = slopes[..., span] if weights.all() else slopes[..., span] * weights
                np.multiply((weights @ self.values[time, :, span])[:, 0], 1 / counts, row)
        return self._as_matrices(rows, self._unphasing(times, centre_hz))

    def averaged(self, times: NDArray) -> NDArray[np.complex64]:
        """(time, subband, polarisation, antenna, antenna) the mean of each subband's channels."""
        chosen = np.ones((len(times), self.channels_per_subband), bool)
        return np.stack([own.channel_means(times, chosen) for own in self.subbands()], axis=1)

    def time_means(self, chosen: NDArray[np.bool_]) -> "Spectra":
        """One time: the mean of each channel's (time, channel) `chosen` samples."""
        usual, shape = np.asarray(chosen.any(axis=1)), self.values.shape[1:]
        odd = np.flatnonzero((chosen != usual[:, None]).any(axis=0) & chosen.any(axis=0))
        w_m = None if self.w_m is None else self.w_m[usual].mean(axis=0, keepdims=True)
        weights: NDArray = usual[None, None].astype(np.complex64)
        # w changes too little for a subband's channels to differ.
        if self.w_m is not None and w_m is not None:
            turns = (self.w_m - w_m).T[:, None] * (self.frequencies_hz.mean() / SPEED_OF_LIGHT)
            weights = weights * turns_to_phasors(turns)
        with np.errstate(all="ignore"):
            totals = (weights @ self.values.reshape(len(usual), shape[0], -1).swapaxes(0, 1)).reshape(shape)
            for channel in odd:
                totals[:, channel] = (
                    (weights * chosen[:, channel]) @ self.values[:, :, channel].swapaxes(0, 1)
                )[:, 0]
            counts = chosen.sum(axis=0, dtype=np.float32).repeat(shape[2]).reshape(shape[1:])
            if self.present is not None:
                counts = (self.present & chosen.repeat(shape[2], axis=1).reshape(-1, 1, *shape[1:])).sum(
                    axis=0, dtype=np.float32
                )
            totals *= 1 / np.where(counts > 0, counts, np.inf)
        return replace(
            self,
            values=totals[None],
            present=None if self.present is None else (counts > 0)[None],
            w_m=w_m,
            n_samples=(self.n_samples * chosen).sum(axis=0, keepdims=True),
        )

    def mean_squares(self, weights: NDArray) -> tuple[NDArray, NDArray]:
        """(time, channel) the mean of W |R|² for (polarisation, antenna, antenna) weights, and its terms.

        Each baseline counts once, and not at all if it is missing or has no weight.
        """
        n_times, n_baselines, n_channels, n_correlations = self.values.shape
        weights = (self.as_rows(weights).T * self.scale**2).astype(np.float32, order="C")
        counted = (weights > 0).astype(np.float32)
        step = max(1, _PIECE_VALUES // (n_channels * n_correlations))
        totals = np.zeros((n_times, n_correlations, 2 * n_channels * n_correlations), np.float32)
        counts = np.zeros((n_times, n_correlations, n_channels * n_correlations), np.float32)
        squares = np.empty((step, totals.shape[2]), np.float32)
        for time, start in np.ndindex(n_times, -(-n_baselines // step)):
            rows = slice(start * step, (start + 1) * step)
            parts = self.values[time, rows].view(np.float32).reshape(-1, totals.shape[2])
            totals[time] += np.vecmat(weights[:, rows], np.square(parts, out=squares[: len(parts)]))
            if self.present is not None:
                present = self.present[time, rows].reshape(len(parts), -1).astype(np.float32)
                counts[time] += np.vecmat(counted[:, rows], present)
        totals, counts = (
            np.einsum("tpcpk->tc", sums.reshape(n_times, n_correlations, n_channels, n_correlations, -1))
            for sums in (totals, counts)
        )
        counts += counted.sum() * (self.present is None)
        return totals / np.where(counts > 0, counts, np.nan), counts

    def autocorrelations(self, names: Sequence[str]) -> NDArray[np.float32]:
        """(time, channel, hand, antenna) of some parallel hands; zero where missing."""
        autos = np.zeros((len(self.values), len(names), self.n_antennas, self.values.shape[2]), np.float32)
        rows = np.flatnonzero(self.first == self.second)
        for hand, name in enumerate(names):
            autos[:, hand, self.first[rows]] = self.values[..., self.correlations.index(name)].real[:, rows]
        return np.moveaxis(autos * np.float32(self.scale), 3, 1)

    def less(self, changes: Iterable[tuple[int, NDArray, NDArray]]) -> "Spectra":
        """Without some matrices: each change is a time, its channels, and one for each. NaN makes missing."""
        values, present = self.values.copy(), self.present
        for time, channels, matrices in changes:
            rows = self.as_rows(matrices.conj() if self.conjugate else matrices)
            rows *= 1 / self._unphasing(np.full(len(channels), time), self.frequencies_hz[channels])
            rows, kept = values[time, :, channels] - rows, np.isfinite(rows)
            if present is not None:
                kept &= present[time, :, channels]
            if not kept.all():
                if present is self.present:
                    present = np.ones(values.shape, bool) if present is None else present.copy()
                rows[~kept], present[time, :, channels] = 0, kept  # type: ignore[index]
            values[time, :, channels] = rows
        return replace(self, values=values, present=present)


def joined_in_time(parts: Sequence[Spectra]) -> Spectra:
    """Those of one `layout`, one after another."""
    present = [np.ones(part.values.shape, bool) if part.present is None else part.present for part in parts]
    return replace(
        parts[0],
        values=np.concatenate([part.values for part in parts]),
        present=None if all(part.present is None for part in parts) else np.concatenate(present),
        w_m=None if parts[0].w_m is None else np.concatenate([np.asarray(part.w_m) for part in parts]),
        n_samples=np.concatenate([part.n_samples for part in parts]),
    )


def matrices_to_spectra(covariance: NDArray, polarisations: tuple[str, ...], **fields: Any) -> Spectra:
    """Of (time, channel, polarisation, antenna, antenna), NaN where missing, with the other `fields`."""
    first, second = np.triu_indices(covariance.shape[-1])
    values = np.empty((len(covariance), len(first), *covariance.shape[1:3]), np.complex64)
    for own, matrices in zip(values, covariance, strict=True):
        own[:] = np.moveaxis(matrices, (2, 3), (0, 1))[first, second]
    if not (present := np.isfinite(values)).all():
        values[~present] = 0
    return Spectra(
        values=values,
        present=None if present.all() else present,
        first=first,
        second=second,
        n_antennas=covariance.shape[-1],
        correlations=polarisations,
        polarisations=polarisations,
        **fields,
    )
