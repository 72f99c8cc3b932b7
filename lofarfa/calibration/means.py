"""Each input's mean gain and power in each subband, gathered from records in one pass."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.gauge import phases_of
from lofarfa.calibration.records import succeeded
from lofarfa.factor.stacks import power

_AGREEMENT = np.cos(np.pi / 4)  # the mean cosine of the phase differences between solutions of the same gains
_LOUD, _LOUDER_THAN_USUAL = 2.5, 4.0


def disturbed(summaries: NDArray) -> NDArray[np.bool_]:
    """(record, feed) solutions with interference well above the calibrators, and above what is usual."""
    good, interference = succeeded(summaries), summaries["interference"]
    usual = np.median(interference[good]) if good.any() else 0
    return good & (interference > max(_LOUD, _LOUDER_THAN_USUAL * usual))


def agree(products: NDArray) -> NDArray[np.bool_]:
    """Whether two solutions are of the same gains, from (..., antenna) one's phasors over the other's."""
    return np.abs(products.sum(axis=-1)) > _AGREEMENT * np.count_nonzero(products, axis=-1)


def _add(sums: NDArray, places: NDArray, values: NDArray) -> None:
    """To (subband, feed, ...) sums, add (solution, ...) values whose 2 × subband + feed do not fall."""
    starts = np.flatnonzero(np.diff(places, prepend=-1))
    if len(starts) < len(places):
        values = np.add.reduceat(values, starts, dtype=sums.dtype)
    sums[np.divmod(places[starts], 2)] += values.astype(sums.dtype, copy=False)


class SubbandMeans:
    """Running sums of shape (subband, feed, antenna).

    Solutions of a subband vote (Boyer and Moore): one that disagrees with the mean is dropped and costs the
    mean a vote, and a mean without votes is started afresh. A majority survives that, in any order.
    """

    def __init__(self, frequencies_hz: NDArray, n_antennas: int) -> None:
        self.frequencies_hz = frequencies_hz
        shape = (len(frequencies_hz), 2, n_antennas)
        self._sums = np.zeros(shape, complex)
        self._moments = np.zeros((3, *shape))
        self._weights, self._squares, self._variances = self._moments
        self._votes = np.zeros(shape[:2], int)
        #: (subband, feed) how many solutions are in the mean, and how many were offered
        self.kept, self.offered = np.zeros(shape[:2], int), np.zeros(shape[:2], int)
        #: Each is a sum and a count.
        self._means: dict[str, NDArray] = defaultdict(lambda: np.zeros((2, *shape)))

    def add(self, records: NDArray, wanted: NDArray) -> None:
        """Take in the (record, feed) solutions that are `wanted`."""
        subbands = np.searchsorted(self.frequencies_hz, records["frequency_hz"])
        rows, feeds = np.nonzero(wanted)
        order = np.argsort(places := 2 * subbands[rows] + feeds, kind="stable")
        rows, feeds, places = rows[order], feeds[order], places[order]
        gains, errors, levels, crossed, sound, sefd_jy = (
            records[name][rows, feeds]
            for name in ("gains", "errors", "levels", "crossed", "sound", "sefd_jy")
        )
        values = {
            "present": np.isfinite(gains),
            "sound": np.where(np.isfinite(gains), sound, np.nan),
            "power": levels,
            "log_power": (logarithms := np.log(levels)),
            "log_power_squared": logarithms**2,
            "crossed": crossed,
            "log_sefd": np.log(np.where(sound, sefd_jy, np.nan)),
        }
        for name, value in values.items():
            known = np.isfinite(value)
            _add(self._means[name][0], places, np.where(known, value, 0))
            _add(self._means[name][1], places, known)
        _add(self.offered, places, np.ones(len(places)))
        # All inputs of a solution weigh the same: weights from their own amplitudes would bias the mean.
        weights = np.isfinite(gains) / records["error"][rows, feeds, None].astype(float) ** 2
        clear, gains = phases_of(np.where(sound, gains, 0)), np.where(weights > 0, gains, 0)
        squares = weights * power(gains)
        moments = np.stack([weights, squares, np.where(errors > 0, weights * squares * errors**2, 0)], axis=1)
        pending = places, weights * gains, clear, moments
        while len(pending[0]):
            left = self._vote(*pending)
            pending = tuple(part[left] for part in pending)  # type: ignore[assignment]

    def _vote(
        self, places: NDArray, weighted: NDArray, clear: NDArray, moments: NDArray
    ) -> NDArray[np.bool_]:
        """One round, for solutions in the order of their places. Returns those that outlast its votes."""
        first = np.diff(places, prepend=-1) > 0
        own = np.divmod(places, 2)
        fresh = np.divmod(places[starters := first & (self._votes[own] == 0)], 2)
        self._sums[fresh] = self._moments[:, *fresh] = self.kept[fresh] = 0
        self._sums[fresh] = weighted[starters]
        products = phases_of(self._sums[own].astype(np.complex64)) * clear.conj()
        agrees = agree(products) | starters
        _add(
            self._sums, places, weighted * (phases_of(products.sum(axis=-1)) * (agrees & ~starters))[:, None]
        )
        for sums, values in zip(self._moments, moments.swapaxes(0, 1), strict=True):
            _add(sums, places, values * agrees[:, None])
        _add(self.kept, places, agrees)
        _add(self._votes, places, agrees)
        against = np.cumsum(~agrees)
        against -= np.maximum.accumulate(np.where(first, against - ~agrees, 0))
        left = ~agrees & (against > self._votes[own])
        _add(self._votes, places, -1 * (~agrees & ~left))
        return left

    @property
    def gains(self) -> NDArray[np.complex128]:
        """The mean, with an arbitrary phase for each subband and feed."""
        return self._sums * (1 / np.where(self._weights > 0, self._weights, np.nan))

    @property
    def errors(self) -> NDArray[np.float64]:
        """Of `gains`, in radians. Averaging gains little, since the sky that is not modelled turns slowly."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.sqrt(self._variances * np.sqrt(self.kept)[..., None]) / np.abs(self._sums)

    @property
    def sound(self) -> NDArray[np.bool_]:
        """Whether the input's gain could be used in most of the subband's solutions."""
        return self.mean("sound") > 0.5

    @property
    def wander(self) -> NDArray[np.float64]:
        """The relative scatter of the gains over time, beyond twice their errors; NaN with too few."""
        with np.errstate(invalid="ignore", divide="ignore"):
            noise = 2 * self._variances * self.kept[..., None] / self._weights
            excess = (self._squares - 4 * noise) * self._weights / np.abs(self._sums) ** 2 - 1
            return np.where(self.kept[..., None] > 2, np.sqrt(excess.clip(0)), np.nan)

    def mean(self, name: str) -> NDArray[np.float64]:
        """Over time, of one of the values that `add` names."""
        sums, counts = self._means[name]
        return sums / np.where(counts > 0, counts, np.nan)
