"""What has changed since the previous table: first what inputs share, then what each did on its own.

A change is judged by what it does to the phase in the observed band.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.band import BandFit
from lofarfa.calibration.faults import DELAY_CHANGED, RCUS_PER, REVERSED, SIGMAS, Finding, unit_name
from lofarfa.calibration.gauge import common_phase, phases_of, relative_phases, wrapped
from lofarfa.calibration.quality import HARMFUL_PHASE
from lofarfa.factor.robust import median, robust_sigma
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

#: More than the ionosphere refracts the sky in the low band.
MOST_MISPOINTING = np.radians(0.25)
#: Twice as near to a half turn as to none.
HALF_TURN = 2 * np.pi / 3
_FOREIGN = np.pi / 4  # the median change; arbitrary phases give twice this
_SEARCH_BEAMS, _ROUNDS = 4, 4
_MOST_OF_A_UNIT = 0.75
_ENOUGH_SUBBANDS = 32  # for a median


@dataclass(frozen=True)
class Offset:
    """The change that the inputs of a subrack or a board share, in radians and seconds."""

    name: str
    phase: float
    phase_error: float
    delay_s: float


@dataclass(frozen=True, eq=False)
class Changes:
    """The gains over the previous table's. Arrays are (feed, antenna), NaN where unknown.

    Attributes
    ----------
    phases, delays_s : each input's own change, at `centre_hz`, with `phase_errors` and `delay_errors_s`
    shared_phases, shared_delays_s : the change of its subrack and board
    offsets : the subracks, if they differ, and the boards that differ from their subrack
    pointing, pointing_error : (2,) the direction cosines, east and north, of a phase gradient over the field
    spread_hz : the standard deviation of the observed frequencies
    """

    centre_hz: float
    spread_hz: float
    phases: NDArray[np.float64]
    delays_s: NDArray[np.float64]
    phase_errors: NDArray[np.float64]
    delay_errors_s: NDArray[np.float64]
    shared_phases: NDArray[np.float64]
    shared_delays_s: NDArray[np.float64]
    offsets: tuple[Offset, ...]
    pointing: NDArray[np.float64]
    pointing_error: float

    @property
    def foreign(self) -> bool:
        """Whether the previous table says nothing of the station as it is now."""
        return not median(np.abs(self.phases).ravel()) < _FOREIGN

    @property
    def usual_sizes(self) -> tuple[NDArray, NDArray]:
        """Of the phases and the delays: each input's error, or the scatter of all if that is more.

        The previous table has errors too, and no table records them.
        """
        pairs = (self.phase_errors, self.phases), (self.delay_errors_s, self.delays_s)
        phases, delays_s = (np.fmax(errors, robust_sigma(values.ravel())) for errors, values in pairs)
        return phases, delays_s

    @property
    def mispointing(self) -> float:
        """The gradient's angle on the sky if it is significant, else 0."""
        angle = float(np.linalg.norm(self.pointing))
        return angle * (not self.foreign and angle > max(MOST_MISPOINTING, SIGMAS * self.pointing_error))


def _by_unit(values: NDArray, units: NDArray, *, circular: bool) -> NDArray[np.float64]:
    """(unit,) what most of each unit's (feed, antenna) inputs have."""
    members = np.where(units.ravel() == np.arange(units.max() + 1)[:, None], values.ravel(), np.nan)
    if not circular:
        return median(members, axis=1)
    centres = np.angle(common_phase(np.exp(1j * members)))
    return centres[:, 0] + median(wrapped(members - centres), axis=1)


def _rough_pointing(phases: NDArray, slopes: NDArray, subracks: NDArray) -> NDArray[np.float64]:
    """The gradient that best lines up each feed of each subrack, however often the phases wrap."""
    steps = np.arange(-4 * _SEARCH_BEAMS, 4 * _SEARCH_BEAMS + 1) * np.pi / (4 * np.abs(slopes).max())
    trials = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    turns = frames.phasors(-(slopes @ trials.T).astype(np.float32))
    members = phases_of(np.exp(1j * phases)) * (subracks == np.unique(subracks)[:, None, None])
    sums = (np.abs(members @ turns) ** 2).sum(axis=(0, 1))
    return trials[np.argmax(sums / (1 + 1e-3 * np.linalg.norm(trials, axis=1) / steps[-1]))]


def _without_gradient(phases: NDArray, slopes: NDArray, subracks: NDArray) -> tuple[NDArray, NDArray, float]:
    """The phases less a gradient and with both feeds in step, that gradient, and its error."""
    pointing, groups = _rough_pointing(phases, slopes, subracks), 2 * subracks + np.arange(2)[:, None]
    for _ in range(_ROUNDS):
        rest = phases - slopes @ pointing
        rest = wrapped(rest - _by_unit(rest, groups, circular=True)[groups]).ravel()
        sigma = max(float(robust_sigma(rest)), 1e-3)
        weights = np.nan_to_num(1 / (sigma**2 + (rest / 2) ** 2) ** 2 * sigma**2)
        members = weights * (groups.ravel() == np.arange(groups.max() + 1)[:, None])
        design = np.tile(slopes, (2, 1))
        design = design - (members @ design / members.sum(axis=1, keepdims=True).clip(1e-30))[groups.ravel()]
        covariance = np.linalg.pinv((weights * design.T) @ design)
        pointing = pointing + covariance @ (weights * design.T) @ np.nan_to_num(rest)
    rest = phases - slopes @ pointing
    rest[1] -= np.angle(common_phase(np.exp(1j * (rest[1] - rest[0]))))
    return rest, pointing, float(np.sqrt(np.trace(covariance)))


def _threshold(errors: NDArray | float) -> NDArray[np.float64]:
    return np.fmax(HARMFUL_PHASE, SIGMAS * errors)


def find_changes(array: AntennaArray, fits: Sequence[BandFit], spread_hz: float) -> Changes:
    """From each feed's fit to the gains over those of the previous table."""
    phases, delays_s, phase_errors, delay_errors_s = (
        np.array([getattr(fit, name) for fit in fits])
        for name in ("phases", "delays_s", "phase_errors", "delay_errors_s")
    )
    centre_hz, rcus = fits[0].centre_hz, np.zeros(phases.shape, int) if array.rcus is None else array.rcus.T
    slopes = array.enu_m[:, :2] * (2 * np.pi * centre_hz / frames.SPEED_OF_LIGHT)
    phases, pointing, pointing_error = _without_gradient(phases, slopes, rcus // RCUS_PER["subrack"])
    delays_s = delays_s - slopes @ pointing / (2 * np.pi * centre_hz)
    delays_s[1] -= np.nan_to_num(median(delays_s[1] - delays_s[0]))

    offsets, shared = [], np.zeros((2, *phases.shape))
    for kind, size in RCUS_PER.items():
        units = rcus // size
        turns, lags_s = _by_unit(phases, units, circular=True), _by_unit(delays_s, units, circular=False)
        rest = wrapped(phases - turns[units])
        counts = np.bincount(units.ravel(), np.isfinite(rest).ravel())
        errors = np.sqrt(np.pi / 2 / counts.clip(1)) * robust_sigma(rest.ravel())  # of a median
        if kind == "subrack":  # these always come out, and count from the middle one
            phases, delays_s = rest, delays_s - lags_s[units]
            turns = wrapped(turns - _by_unit(turns, np.zeros(len(turns), int), circular=True))
            lags_s = lags_s - median(lags_s)
            listed = (
                np.isfinite(turns)
                & (np.hypot(turns, 2 * np.pi * spread_hz * lags_s) > _threshold(errors)).any()
            )
            shared += turns[units], lags_s[units]
        else:
            sizes = np.hypot(turns, 2 * np.pi * spread_hz * lags_s)
            near = np.hypot(rest, 2 * np.pi * spread_hz * (delays_s - lags_s[units])) < sizes[units] / 2
            followers = np.bincount(units.ravel(), near.ravel())
            listed = (sizes > _threshold(errors)) & (
                followers >= _MOST_OF_A_UNIT * np.maximum(counts, 0.75 * size)
            )
            own = np.where(listed, [turns, lags_s], 0)[:, units]
            phases, delays_s, shared = wrapped(phases - own[0]), delays_s - own[1], shared + own
        offsets += [
            Offset(unit_name(kind, n), turns[n], errors[n], lags_s[n])
            for n in np.flatnonzero(listed).tolist()
        ]
    return Changes(
        centre_hz,
        spread_hz,
        phases,
        delays_s,
        phase_errors,
        delay_errors_s,
        shared[0],
        shared[1],
        tuple(offsets),
        pointing,
        pointing_error,
    )


def turned_alike(ratios: NDArray) -> NDArray[np.bool_]:
    """(antenna,) where both feeds moved together, from (subband, feed, antenna) gains over the previous."""
    x, y = relative_phases(ratios[:: 1 + len(ratios) // _ENOUGH_SUBBANDS]).swapaxes(0, 1)
    return median(np.minimum(np.abs(x), np.abs(y))) > np.maximum(
        HARMFUL_PHASE, median(np.abs(wrapped(x - y)))
    )


def own_changes(changes: Changes) -> Iterator[Finding]:
    """The inputs that moved by more than their errors allow, than the others did, and than is harmless."""
    if changes.foreign:
        return
    phases, delays_s, turn_rate = changes.phases, changes.delays_s, 2 * np.pi * changes.centre_hz
    phase_errors, delay_errors_s = changes.usual_sizes
    lagged = np.abs(delays_s) > SIGMAS * delay_errors_s
    effects = np.hypot(phases, 2 * np.pi * changes.spread_hz * delays_s * lagged)
    moved = (effects > HARMFUL_PHASE) & (lagged | (np.abs(phases) > (SIGMAS - 1) * phase_errors))
    # A cable turns the phase in proportion to the frequency. What it leaves at zero frequency is polarity.
    left = wrapped(phases - turn_rate * delays_s)
    doubt = turn_rate * np.where(np.isfinite(delay_errors_s), delay_errors_s, 0)
    for feed, antenna in np.argwhere(moved).tolist():
        place = feed, antenna
        degrees, lag_ns = np.degrees(phases[place]), 1e9 * delays_s[place]
        reason = f"its phase at {changes.centre_hz / 1e6:.1f} MHz moved by {degrees:+.0f}°"
        flipped = abs(phases[place]) > HALF_TURN and abs(left[place]) > np.pi / 2
        if flipped and np.pi - abs(phases[place]) < _threshold(phase_errors[place]) * 2 and not lagged[place]:
            yield Finding(feed, antenna, REVERSED, reason)
        elif lagged[place]:
            yield Finding(feed, antenna, DELAY_CHANGED, f"{reason}, and its delay by {lag_ns:+.1f} ns")
            if abs(left[place]) > HALF_TURN + 2 * doubt[place]:
                yield Finding(feed, antenna, REVERSED, "beside that delay, its phase made a half turn")
        else:
            lag_ns = 1e9 * phases[place] / turn_rate
            yield Finding(
                feed, antenna, DELAY_CHANGED, f"{reason}, as {lag_ns:+.1f} ns of cable would make it"
            )
