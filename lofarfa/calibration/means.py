"""Each input's mean gain and power in each subband, gathered from records in one pass."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.gauge import phases_of
from lofarfa.calibration.records import succeeded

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


class SubbandMeans:
    """Running sums of shape (subband, feed, antenna).

    Solutions of a subband vote: one that disagrees with the mean is dropped and costs the mean a vote, and a
    mean without votes is started afresh. A majority survives that, in whatever order it comes.
    """

    def __init__(self, frequencies_hz: NDArray, n_antennas: int) -> None:
        self.frequencies_hz = frequencies_hz
        shape = (len(frequencies_hz), 2, n_antennas)
        self._sums = np.zeros(shape, complex)
        self._weights, self._squares, self._variances = np.zeros((3, *shape))
        self._votes = np.zeros(shape[:2], int)
        #: (subband, feed) how many solutions are in the mean, and how many were offered
        self.kept, self.offered = np.zeros(shape[:2], int), np.zeros(shape[:2], int)
        #: Each is a sum and a count.
        self._means: dict[str, NDArray] = defaultdict(lambda: np.zeros((2, *shape)))

    def add(self, records: NDArray, wanted: NDArray) -> None:
        """Take in the (record, feed) solutions that are `wanted`."""
        rows, feeds = np.nonzero(wanted)
        subbands = np.searchsorted(self.frequencies_hz, records["frequency_hz"][rows])
        gains, errors, levels, crossed, sound, sefd_jy = (
            records[name][rows, feeds]
            for name in ("gains", "errors", "levels", "crossed", "sound", "sefd_jy")
        )
        values = {
            "present": np.isfinite(gains),
            "sound": np.where(np.isfinite(gains), sound, np.nan),
            "power": levels,
            "log_power": np.log(levels),
            "log_power_squared": np.log(levels) ** 2,
            "crossed": crossed,
            "log_sefd": np.log(np.where(sound, sefd_jy, np.nan)),
        }
        for name, value in values.items():
            np.add.at(self._means[name][0], (subbands, feeds), np.nan_to_num(value.astype(float)))
            np.add.at(self._means[name][1], (subbands, feeds), np.isfinite(value).astype(float))
        # All inputs of a solution weigh the same: weights from their own amplitudes would bias the mean.
        weights = np.isfinite(gains) / records["error"][rows, feeds, None].astype(float) ** 2
        variances = np.nan_to_num((np.abs(gains) * errors).astype(float) ** 2)
        clear = phases_of(np.where(sound, gains, 0))
        places = zip(subbands, feeds, strict=True)
        for place, *solution in zip(places, np.nan_to_num(gains), clear, weights, variances, strict=True):
            self._vote(place, *solution)

    def _vote(
        self, place: tuple, gains: NDArray, clear: NDArray, weights: NDArray, variances: NDArray
    ) -> None:
        self.offered[place] += 1
        if self._votes[place]:
            if not agree(products := np.sign(self._sums[place]) * clear.conj()):
                self._votes[place] -= 1
                return
            gains = gains * np.sign(products.sum())
        elif self.kept[place]:
            for sums in (self._sums, self._weights, self._variances, self._squares, self.kept):
                sums[place] = 0
        self._votes[place] += 1
        self.kept[place] += 1
        self._sums[place] += weights * gains
        self._weights[place] += weights
        self._squares[place] += weights * np.abs(gains) ** 2
        self._variances[place] += weights**2 * variances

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
