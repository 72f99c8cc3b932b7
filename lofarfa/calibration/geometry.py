"""Errors of geometry: a wrong clock, and antennas that are not where their inputs are said to be.

A gain turns an input's phase alike in all directions. These errors turn it differently toward each
calibrator, which is how they are found. No gain mends them, so they must not reach a table.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.faults import EXCHANGED, MISFIT, MISPLACED, SIGMAS, Finding
from lofarfa.calibration.fit import MOST_MISFIT, TINY
from lofarfa.calibration.quality import HARMFUL_PHASE, LEAST_AMPLITUDE
from lofarfa.factor.robust import median, quantile, robust_sigma
from lofarfa.factor.stacks import power
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray

#: The sky turns by a quarter of a degree in this time: more than the ionosphere moves it.
MOST_CLOCK_ERROR_S = 60.0
_SUSPECT_SIGMAS = 3.0
_MANY_SOLUTIONS = 7  # of each feed: among fewer, one disturbed solution can mimic a small offset
_INDEPENDENT = 4  # solutions, at most: the others share their confusion
_SEARCH_WAVELENGTHS, _STEP_WAVELENGTHS = 3.0, 0.125
_SEARCH_S, _SEARCH_SOLUTIONS = 1800.0, 8
_LEFT_OVER = 1 / 3  # of a χ², by a place that explains it
_STEPS = 4


class ClockError(NamedTuple):
    """By how much the data's times are ahead of the sky, and its standard deviation."""

    ahead_s: float
    error_s: float

    @property
    def significant(self) -> bool:
        return abs(self.ahead_s) > max(MOST_CLOCK_ERROR_S, SIGMAS * self.error_s)

    @property
    def suspected(self) -> bool:
        return abs(self.ahead_s) > max(MOST_CLOCK_ERROR_S, _SUSPECT_SIGMAS * self.error_s)


@dataclass(frozen=True, eq=False)
class Responses:
    """The whitened gains of some solutions toward each calibrator.

    Attributes
    ----------
    values, weights : (solution, antenna, calibrator), and (solution, 1, calibrator) inverse variances
    wave_vectors : (solution, calibrator, 3) radians per metre east, north and up
    rates : (solution, antenna, calibrator) the radians by which the sky turns each value in a second
    feeds : (solution,)
    galaxy_matches : (solution, antenna) as in `quality`
    """

    values: NDArray[np.complex64]
    weights: NDArray[np.float32]
    wave_vectors: NDArray[np.float64]
    rates: NDArray[np.float64]
    feeds: NDArray[np.intp]
    galaxy_matches: NDArray[np.float32]

    def less(self, phases: NDArray) -> "Responses":
        return replace(self, values=self.values * frames.phasors(-phases.astype(np.float32)))

    def of(self, solutions: NDArray | slice, antenna: int | None = None) -> "Responses":
        """Some of the solutions, of all antennas or of one."""
        values, *rest = (part[solutions] for part in vars(self).values())
        return Responses(values if antenna is None else values[:, [antenna]], *rest)

    @property
    def totals(self) -> NDArray[np.float32]:
        return self.weights.sum(axis=-1, keepdims=True)

    @property
    def means(self) -> NDArray[np.complex64]:
        """(solution, antenna, 1) the one gain that fits best."""
        return (self.weights * self.values).sum(axis=-1, keepdims=True) / self.totals

    @property
    def scatter(self) -> NDArray[np.float32]:
        """(solution, antenna) the χ² about that gain."""
        return (self.weights * power(self.values - self.means)).sum(axis=-1)

    def linear_fit(self, derivatives: NDArray) -> tuple[NDArray, NDArray]:
        """For phases with (solution, antenna, calibrator, parameter) derivatives, beside free gains.

        Returns the (solution, antenna, parameter) right-hand sides and their normal matrices.
        """
        weights, means = self.weights[..., None], self.means
        centred = derivatives - (weights * derivatives).sum(axis=-2, keepdims=True) / self.totals[..., None]
        sides = (weights * centred * (self.values * means.conj()).imag[..., None]).sum(axis=-2)
        return sides, (weights * centred).mT @ centred * power(means)[..., None]

    def scatter_at(self, offsets_m: NDArray) -> NDArray[np.float64]:
        """(antenna, offset) each antenna's whole χ², if it stood at each of (offset, 3) from its place."""
        turns = frames.phasors(-(self.wave_vectors @ offsets_m.T).astype(np.float32))
        explained = power((self.weights * self.values) @ turns) / self.totals
        whole = (self.weights * power(self.values)).sum(axis=(0, 2), dtype=float)
        return whole[:, None] - explained.sum(axis=0, dtype=float)

    def grid_m(self, wavelengths: float, step: float) -> NDArray[np.float64]:
        """(offset, 3) on the ground, out to so many wavelengths and in steps of so many."""
        steps_m = np.arange(-wavelengths, wavelengths + step / 2, step) * self.wavelength_m
        return np.stack(np.meshgrid(steps_m, steps_m, [0.0]), axis=-1).reshape(-1, 3)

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
        records["arms_m"][rows, feeds].mT @ (later - now).mT,
        feeds,
        records["galaxy_matches"][rows, feeds],
    )


def _rough_lag_s(responses: Responses) -> float:
    """By how much the times are behind the sky, however often that wraps the phases."""
    few = responses.of(slice(None, None, 1 + len(responses.feeds) // _SEARCH_SOLUTIONS))
    trials_s = np.linspace(
        -_SEARCH_S, _SEARCH_S, 2 * round(_SEARCH_S / MOST_CLOCK_ERROR_S) + 1, dtype=np.float32
    )
    turns = frames.phasors(-few.rates.astype(np.float32)[..., None] * trials_s)
    explained = power((few.weights * few.values)[..., None, :] @ turns).sum(axis=(1, 2)) / few.totals[:, 0]
    return float(trials_s[np.argmax(explained.sum(axis=0) - np.abs(trials_s) / _SEARCH_S)])


def clock_error(responses: Responses) -> ClockError:
    """From how the calibrators stand to each other, which changes as the sky turns."""
    if not len(responses.feeds):
        return ClockError(0.0, _SEARCH_S)
    rates = responses.rates
    behind_s = np.full(len(rates), _rough_lag_s(responses))
    for _ in range(_STEPS):
        rest = responses.less(rates * behind_s[:, None, None])
        scatter, used = rest.scatter, rest.values.any(axis=-1)
        usual = np.maximum(median(np.where(used, scatter, np.nan), axis=1, keepdims=True), 1)
        trust = used / (1 + scatter / (SIGMAS * usual))  # a misplaced antenna must not pass for a clock
        sides, normals = (part.reshape(used.shape) * trust for part in rest.linear_fit(rates[..., None]))
        information = normals.sum(axis=1) + _SEARCH_S**-2
        behind_s += sides.sum(axis=1) / information
    errors_s = np.sqrt(usual[:, 0] / information)
    best = errors_s <= 2 * errors_s.min()
    middle_s = float(median(behind_s[best]))
    error_s = max(float(median(errors_s[best])), float(robust_sigma(behind_s[best] - middle_s)))
    return ClockError(-middle_s, float(error_s / np.sqrt(min(best.sum(), _INDEPENDENT))))


def _displacements(responses: Responses) -> tuple[NDArray, NDArray]:
    """(antenna, 2) the small offsets east and north that fit best, and the fall in χ² that each gives."""
    sides, normals = (
        part.sum(axis=0) for part in responses.linear_fit(responses.wave_vectors[:, None, :, :2])
    )
    ridge = 1e-3 * np.trace(normals, axis1=1, axis2=2)[:, None, None] + TINY
    offsets_m = np.matvec(np.linalg.inv(normals + ridge * np.eye(2)), sides)
    return offsets_m, np.vecdot(offsets_m, sides)


def _explained(rest: NDArray | float, before: NDArray | float, usual: float) -> NDArray[np.bool_]:
    """Whether another place accounts for an antenna's χ². The Galaxy on its true short baselines remains."""
    return np.asarray(rest < _LEFT_OVER * before + MOST_MISFIT * usual) & (rest < before)


def _exchanges(array: AntennaArray, responses: Responses, suspects: NDArray, usual: float) -> dict[int, int]:
    """For each suspect antenna, the other at whose place it fits best, if that is mutual."""
    places_m = array.enu_m[suspects]
    scatters = np.array(
        [responses.of(slice(None), a).scatter_at(places_m - array.enu_m[a])[0] for a in suspects]
    )
    scatters, before = scatters + scatters.T, np.add.outer(scatters.diagonal(), scatters.diagonal())
    clear = before - scatters > SIGMAS**2 * usual / len(responses.feeds) / 2
    costs = np.where(clear & _explained(scatters, before, 2 * usual), scatters / (before + TINY), np.inf)
    np.fill_diagonal(costs, np.inf)
    partners = costs.argmin(axis=1)
    mutual = (partners[partners] == np.arange(len(suspects))) & np.isfinite(costs.min(axis=1))
    return dict(zip(suspects[mutual].tolist(), suspects[partners[mutual]].tolist(), strict=True))


def _best_place(responses: Responses, usual: float) -> tuple[NDArray, float]:
    """The nearest offset, east and north, at which one antenna fits about as well as anywhere; and its χ²."""
    grid_m = responses.grid_m(_SEARCH_WAVELENGTHS, _STEP_WAVELENGTHS)
    most_m = _STEP_WAVELENGTHS * responses.wavelength_m
    distances = power(grid_m / responses.wavelength_m).sum(axis=1)
    offset_m = grid_m[np.argmin(responses.scatter_at(grid_m)[0] + usual * distances / 4)]
    for _ in range(_STEPS):
        step_m = _displacements(responses.less((responses.wave_vectors @ offset_m)[:, None]))[0][0]
        offset_m[:2] += step_m.clip(-most_m, most_m)
    return offset_m[:2], float(responses.scatter_at(offset_m[None])[0, 0])


def _offset_text(offset_m: NDArray) -> str:
    east_m, north_m = offset_m
    across, along = "east" if east_m > 0 else "west", "north" if north_m > 0 else "south"
    return f"{abs(east_m):.1f} m {across} and {abs(north_m):.1f} m {along}"


def _shifted(responses: Responses, sigmas: float = SIGMAS) -> NDArray[np.bool_]:
    """(antenna,) those that fit better a little way off, by far more than the others do."""
    offsets_m, falls = _displacements(responses)
    # For sound antennas the fall is a χ² of one or two degrees of freedom. One has a quartile at 1.32.
    least = sigmas**2 * np.fmax(quantile(np.where(falls > 0, falls, np.nan), 0.75) / 1.32, 1)
    harmful = 2 * np.pi * np.linalg.norm(offsets_m, axis=1) / responses.wavelength_m > HARMFUL_PHASE
    # Across the line between two bright calibrators only faint ones show an offset, and their phases wrap.
    further = responses.scatter_at(responses.grid_m(_SEARCH_WAVELENGTHS / 2, 2 * _STEP_WAVELENGTHS))
    return ((falls > least) & harmful) | (responses.scatter.sum(axis=0) - further.min(axis=1) > least)


def _scattered(responses: Responses) -> tuple[NDArray[np.bool_], NDArray[np.bool_], float]:
    """Of one feed's inputs: which see the sky, which of those no single gain fits, and the usual χ²."""
    signal = (responses.weights * power(responses.values)).sum(axis=-1)
    live = median(signal / responses.totals[..., 0]) > LEAST_AMPLITUDE**2
    scatter = len(signal) * median(responses.scatter)  # a burst near one antenna must not move it
    scatter = np.minimum(2 * scatter, responses.scatter.sum(axis=0))
    usual = max(float(np.median(scatter[live])) if live.any() else 0, len(signal))
    chance = 1 + SIGMAS**2 / np.sqrt(min(len(signal), SIGMAS**2))  # the χ² of a few solutions has a long tail
    return (
        live,
        live & (scatter > chance * usual) & (scatter > (HARMFUL_PHASE / 2) ** 2 * signal.sum(axis=0)),
        usual,
    )


def _off_the_galaxy(responses: Responses) -> NDArray[np.bool_]:
    """(antenna,) those whose short baselines miss, in each feed, the Galaxy that the others' show."""
    off = []
    for feed in np.unique(responses.feeds):
        matches = median(responses.galaxy_matches[responses.feeds == feed])
        usual = median(matches)
        off.append(matches < np.minimum(usual / 2, usual - SIGMAS * robust_sigma(matches - usual)))
    return np.all(off, axis=0)


def position_faults(array: AntennaArray, responses: Responses, working: NDArray) -> list[Finding]:
    """Of the (feed, antenna) `working` inputs, those whose phases depend on direction more than is usual."""
    if not len(responses.feeds):
        return []
    works = working[responses.feeds]
    matches = np.where(works, responses.galaxy_matches, np.nan)
    responses = replace(responses, values=responses.values * works[..., None], galaxy_matches=matches)
    live, scattered, usual = np.zeros(working.shape, bool), np.zeros(working.shape, bool), np.zeros(2)
    for feed in np.unique(responses.feeds):
        live[feed], scattered[feed], usual[feed] = _scattered(responses.of(responses.feeds == feed))
    shifted = _shifted(responses)
    by_feed = [responses.of(responses.feeds == feed) for feed in (0, 1)]
    if min(len(one.feeds) for one in by_feed) >= _MANY_SOLUTIONS:
        # An antenna moves with both its feeds, so less will do if each shows it.
        shifted |= _shifted(by_feed[0], _SUSPECT_SIGMAS) & _shifted(by_feed[1], _SUSPECT_SIGMAS)
    directional = scattered.any(axis=0) | shifted
    # A neighbour's short baselines go wrong with theirs.
    near = (
        np.linalg.norm(array.enu_m[:, None] - array.enu_m[directional], axis=-1) < 2 * responses.wavelength_m
    )
    suspect = live & (directional | (_off_the_galaxy(responses) & ~near.any(axis=1)))

    findings, left = [], suspect.any(axis=0)
    for feeds in ([0, 1], [0], [1]):  # whole antennas, or the cables of one feed
        if not (suspects := np.flatnonzero(left & suspect[feeds].all(axis=0))).size:
            continue
        own = responses.of(np.isin(responses.feeds, feeds))
        for antenna, other in _exchanges(array, own, suspects, usual[feeds].sum()).items():
            left[antenna] = False
            for feed in feeds:
                rcu = "" if array.rcus is None else f" (RCU {array.rcus[other, feed]})"
                reason = f"it has changed places with {array.antenna_names[other]}{rcu}"
                findings.append(Finding(feed, antenna, EXCHANGED, reason))
    for antenna in np.flatnonzero(left).tolist():
        feeds = np.flatnonzero(live[:, antenna]).tolist()
        own, expected = responses.of(np.isin(responses.feeds, feeds), antenna), usual[feeds].sum()
        offset_m, rest = _best_place(own, expected / len(own.feeds))
        if not directional[antenna]:
            reason = "its short baselines are not those of its listed position"
            findings += [Finding(feed, antenna, MISPLACED, reason) for feed in feeds]
        elif _explained(rest, own.scatter.sum(), expected):
            reason = f"the calibrators put it about {_offset_text(offset_m)} of its listed position"
            findings += [Finding(feed, antenna, MISPLACED, reason) for feed in feeds]
        else:
            reason = "its baselines fit the sky neither from its listed position nor from near it"
            findings += [Finding(feed, antenna, MISFIT, reason) for feed in feeds if scattered[feed, antenna]]
    return findings
