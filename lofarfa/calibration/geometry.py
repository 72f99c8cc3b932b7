"""Each input's gain toward each calibrator, and the error of the clock that those show.

A gain turns an input's phase alike in all directions. A wrong clock or position turns it differently toward
each calibrator, which is how they are found. No gain mends them, so they must not reach a table.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.faults import SIGMAS, SUSPECT_SIGMAS
from lofarfa.factor.robust import median, robust_sigma
from lofarfa.factor.stacks import power
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray

#: The sky turns by a quarter of a degree in this time: more than the ionosphere moves it.
MOST_CLOCK_ERROR_S = 60.0
_INDEPENDENT = 4  # solutions, at most: the others share their confusion
_SEARCH_S, _SEARCH_SOLUTIONS, _SEARCH_ANTENNAS = 1800.0, 8, 64
_STEPS = 4


class ClockError(NamedTuple):
    """By how much the data's times are ahead of the sky, and its standard deviation.

    Solutions disagree on the size of a large error, as their gains take up part of it. So it is tested
    against `chance_s`, the standard deviation that noise and the ionosphere would give a clock that is right.
    """

    ahead_s: float
    error_s: float
    chance_s: float

    @classmethod
    def of(cls, lags_s: NDArray) -> "ClockError":
        """From `clock_lags_s`."""
        if not len(lags_s):
            return cls(0.0, _SEARCH_S, _SEARCH_S)
        behind_s, errors_s = lags_s[lags_s[:, 1] <= 2 * lags_s[:, 1].min()].T
        middle_s, noise_s = float(median(behind_s)), float(median(errors_s))
        scatter_s, root = float(robust_sigma(behind_s - middle_s)), min(len(behind_s), _INDEPENDENT) ** 0.5
        chance_s = max(noise_s, min(scatter_s, 2 * MOST_CLOCK_ERROR_S))
        return cls(-middle_s, max(noise_s, scatter_s) / root, chance_s / root)

    @property
    def significant(self) -> bool:
        return abs(self.ahead_s) > max(MOST_CLOCK_ERROR_S, SIGMAS * self.chance_s)

    @property
    def suspected(self) -> bool:
        return abs(self.ahead_s) > max(MOST_CLOCK_ERROR_S, SUSPECT_SIGMAS * self.chance_s)

    @property
    def message(self) -> str:
        """Of an error that is significant."""
        size_s = abs(self.ahead_s)
        return (
            f"the clock is about {size_s / 60:.{int(size_s < 120)}f} minutes off: the times are "
            f"{size_s:.0f} ± {self.error_s:.0f} s too {'late' if self.ahead_s > 0 else 'early'} for the sky "
            "(or the antenna positions are rotated)"
        )

    @property
    def doubt(self) -> str:
        """Of one that is suspected."""
        return f"the clock may be off, by {self.ahead_s:+.0f} ± {self.error_s:.0f} s: check it first"


@dataclass(frozen=True, eq=False)
class Responses:
    """The whitened gains of some solutions toward each calibrator.

    Attributes
    ----------
    values, weights : (solution, antenna, calibrator), and (solution, 1, calibrator) inverse variances
    wave_vectors : (solution, calibrator, 3) radians per metre east, north and up
    rates : (solution, antenna, calibrator) the radians by which the sky turns each value in a second
    feeds : (solution,)
    galaxy_matches, errors : (solution, antenna) as in `quality`
    """

    values: NDArray[np.complex64]
    weights: NDArray[np.float32]
    wave_vectors: NDArray[np.float64]
    rates: NDArray[np.float32]
    feeds: NDArray[np.intp]
    galaxy_matches: NDArray[np.float32]
    errors: NDArray[np.float32]

    def less(self, phases: NDArray) -> "Responses":
        return replace(self, values=self.values * frames.phasors(-phases.astype(np.float32)))

    def of(self, solutions: NDArray | slice) -> "Responses":
        return Responses(*(getattr(self, field.name)[solutions] for field in fields(self)))

    @cached_property
    def totals(self) -> NDArray[np.float32]:
        return np.einsum("sac->sa", self.weights)[..., None]

    @cached_property
    def means(self) -> NDArray[np.complex64]:
        """(solution, antenna, 1) the one gain that fits best."""
        return np.einsum("sac->sa", self.weights * self.values)[..., None] * (1 / self.totals)

    @cached_property
    def scatter(self) -> NDArray[np.float32]:
        """(solution, antenna) the χ² about that gain."""
        return np.einsum("sac,sac->sa", self.weights, power(self.values - self.means))

    @cached_property
    def usual_scatter(self) -> NDArray[np.float32]:
        """(solution, 1) the median antenna's, and at least 1."""
        return np.fmax(
            median(np.where(self.values.any(axis=-1), self.scatter, np.nan), axis=1, keepdims=True), 1
        )

    @property
    def robust_weights(self) -> NDArray[np.float32]:
        """(solution, antenna) low where it scatters, so that a misplaced antenna cannot bend a common fit."""
        return 1 / (1 + self.scatter / (SIGMAS * self.usual_scatter))

    @property
    def turns(self) -> NDArray[np.float32]:
        """(solution, antenna, calibrator) each value's phase against that gain, times the squared gain."""
        return (self.values * self.means.conj()).imag

    @property
    def wavelength_m(self) -> float:
        return float(2 * np.pi / np.linalg.norm(self.wave_vectors, axis=-1).mean())


def gather_responses(array: AntennaArray, records: NDArray, wanted: NDArray) -> Responses:
    """Of the (record, feed) solutions that are wanted."""
    rows, feeds = np.nonzero(wanted)
    times_s = records["time_s"][rows] + np.array([[0.0], [1.0]])
    enu = catalogue.directions(times_s[0], catalogue.CALIBRATORS) @ array.icrs_to_enu(times_s).mT
    now, later = enu * (2 * np.pi / frames.SPEED_OF_LIGHT * records["frequency_hz"][rows])[:, None, None]
    weights = records["response_weights"][rows, feeds, None]
    return Responses(
        records["responses"][rows, feeds].mT,
        weights,
        now,
        records["mean_baselines_m"][rows, feeds].mT @ (later - now).mT.astype(np.float32),
        feeds,
        records["galaxy_matches"][rows, feeds],
        records["errors"][rows, feeds],
    )


def _rough_lag_s(responses: Responses) -> float:
    """By how much the times are behind the sky, however often that wraps the phases."""
    few = responses.of(slice(None, None, 1 + len(responses.feeds) // _SEARCH_SOLUTIONS))
    trials_s = np.linspace(
        -_SEARCH_S, _SEARCH_S, 2 * round(_SEARCH_S / MOST_CLOCK_ERROR_S) + 1, dtype=np.float32
    )
    some = slice(None, None, 1 + few.values.shape[1] // _SEARCH_ANTENNAS)
    turns = frames.phasors(-few.rates[:, some, :, None] * trials_s)
    explained = (
        power((few.weights * few.values[:, some])[..., None, :] @ turns).sum(axis=(1, 2)) / few.totals[:, 0]
    )
    return float(trials_s[np.argmax(explained.sum(axis=0) - np.abs(trials_s) / _SEARCH_S)])


def clock_lags_s(responses: Responses) -> NDArray[np.float64]:
    """(solution, 2) by how much its time is behind the sky, and the error of that.

    It shows in how the calibrators stand to each other, which changes as the sky turns.
    """
    if not len(responses.feeds):
        return np.empty((0, 2))
    rates = responses.rates
    centred = rates - np.vecdot(responses.weights, rates)[..., None] / responses.totals
    behind_s = np.full(len(rates), _rough_lag_s(responses))
    for _ in range(_STEPS):
        rest = responses.less(rates * behind_s[:, None, None].astype(np.float32))
        sides = rest.robust_weights * np.vecdot(rest.weights * centred, rest.turns)
        normals = rest.robust_weights * np.vecdot(rest.weights * centred, centred) * power(rest.means[..., 0])
        information = normals.sum(axis=1) + _SEARCH_S**-2
        behind_s += sides.sum(axis=1) / information
    return np.column_stack([behind_s, np.sqrt(rest.usual_scatter[:, 0] / information)])
