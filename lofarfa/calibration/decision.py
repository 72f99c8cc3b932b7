"""Whether a table can be made, whether to load it, and the lines that tell an operator why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofarfa.calibration.faults import ABSORBED, ACTIONS, NONE, UNSOLVED, rcu_names
from lofarfa.calibration.geometry import MOST_CLOCK_ERROR_S, ClockError
from lofarfa.calibration.held_out import Comparison
from lofarfa.calibration.intervals import Intervals
from lofarfa.calibration.station import Calibration
from lofarfa.calibration.table import NewTable, previous_caltable
from lofarfa.factor.robust import median
from lofarfa.formats.chunk import Chunk
from lofarfa.sky import frames

LOAD, NO_NEED = "Load this table", "Keep the previous table"
DO_NOT_LOAD, NO_TABLE = "Do not load this table", "No table was written"
_SAME_CONTRAST = 0.03  # the share of the peak that phase errors of 10° take
_SAME_AMPLITUDE = 2**0.5  # 3 dB
_MOST_UNSOLVED = 0.25  # of the inputs
_MOST_NAMES = 8  # in a line of text


@dataclass(frozen=True)
class Decision:
    advice: str
    reason: str


def why_no_table(calibration: Calibration, chunk: Chunk, n_feeds: int) -> str:
    """Or "" if one can be made. `chunk` is any of the data, and `n_feeds` how many they hold."""
    changes = calibration.changes
    if calibration.clock.significant:
        return (
            f"{calibration.clock.message}. No gain holds and no input is judged: mend the times and "
            "calibrate again"
        )
    if chunk.metadata.no_caltable:
        return chunk.metadata.no_caltable
    if calibration.array.rcus is None:
        return "the array is not a LOFAR station"
    if n_feeds < 2:
        return "the data hold one polarisation, and a station's table needs both"
    if changes and changes.mispointing:
        azimuth = frames.azimuth_elevation(np.append(changes.pointing, 0))[0]
        return (
            f"a phase gradient across the field moves the sky by {np.degrees(changes.mispointing):.2f}° "
            f"toward azimuth {azimuth:.0f}°, against the previous table. Check the clock and the antenna "
            "positions; if that table is the one that mispoints, calibrate without it"
        )
    if not calibration.used.any(axis=0).all():
        return "one polarisation gave no usable gains"
    if changes and not changes.foreign and previous_caltable(chunk):
        return ""
    return calibration.problem


def _unchanged(calibration: Calibration) -> bool:
    """Whether the previous table has a gain for each input that has one now, and about the same."""
    changes, previous = calibration.changes, calibration.previous
    if previous is None or not changes or changes.foreign or changes.offsets:
        return False
    ratios = median(np.abs(calibration.gains) / np.abs(previous))
    same = np.abs(np.log(ratios / median(ratios, axis=1, keepdims=True))) < np.log(_SAME_AMPLITUDE)
    moved = any(ACTIONS[found.fault] == ABSORBED for found in calibration.findings)
    return bool(same[np.isfinite(calibration.gains).any(axis=0)].all()) and not moved


def decide(
    calibration: Calibration,
    table: NewTable | None,
    problem: str,
    comparison: Comparison | None,
    rows: Sequence[dict[str, Any]],
) -> Decision:
    """`problem` is why there is no table, and `rows` are those of antennas.ecsv."""
    if table is None:
        return Decision(NO_TABLE, problem)
    if (unsolved := sum(row["status"] == UNSOLVED for row in rows)) > _MOST_UNSOLVED * len(rows):
        return Decision(DO_NOT_LOAD, f"{unsolved} of {len(rows)} inputs have no gain: observe for longer")
    if calibration.clock.suspected:
        return Decision(DO_NOT_LOAD, calibration.clock.doubt)
    changes, rise, measured = calibration.changes, np.nan, "no interval was left to try it on"
    if comparison and comparison.contrasts:
        name, (old, new) = max(comparison.contrasts.items(), key=lambda item: item[1][1])
        rise = new / max(old, 1e-3) - 1 if comparison.independent else np.nan
        other = "the previous table" if changes else "no table"
        data = (
            "data that it was not made from" if comparison.independent else "the data that it was made from"
        )
        measured = (
            f"on {data}, {name} stands {new:.1f} times above the image's scatter, and with {other} {old:.1f}"
        )
    if rise < -_SAME_CONTRAST:
        return Decision(DO_NOT_LOAD, f"it makes the image worse: {measured}")
    if _unchanged(calibration) and not rise > _SAME_CONTRAST:
        return Decision(NO_NEED, f"no input that works has changed beyond its errors; {measured}")
    return Decision(LOAD, measured)


def clock_lines(clock: ClockError, decision: Decision) -> list[str]:
    """What the decision leaves unsaid of a clock that passed. The gains take it to be right."""
    if clock.suspected:
        return [clock.doubt] * (not clock.significant and decision.reason != clock.doubt)
    if clock.error_s > MOST_CLOCK_ERROR_S:
        return [f"the sky checks the clock only to ± {clock.error_s:.0f} s: a second calibrator hardly shows"]
    return []


def shared_lines(calibration: Calibration) -> list[str]:
    """One for each change that inputs share."""
    if not (changes := calibration.changes) or calibration.clock.significant:
        return []
    if changes.foreign:
        return ["most inputs disagree with the previous table, so it is not used: is it for these antennas?"]
    return [
        f"{offset.name} has moved by {round(np.degrees(offset.phase)):+d}° "
        f"± {max(1, np.degrees(offset.phase_error)):.0f}° at {changes.centre_hz / 1e6:.1f} MHz"
        + f", and by {offset.delay_s * 1e9:+.1f} ns"
        * (not calibration.problem)
        for offset in changes.offsets
    ]


def fault_lines(rows: Sequence[dict[str, Any]], action: str | None = None) -> list[str]:
    """One for each kind of fault that calls for this action, or any, such as "dead: RCU 92, RCU 93"."""
    lines, rows = [], [row for row in rows if row["action"] != NONE]
    for fault in (fault for fault, due in ACTIONS.items() if action in (None, due)):
        if hit := [row for row in rows if fault in row["status"].split(", ")]:
            names = [f"{row['antenna']} {row['polarisation']}" for row in hit]
            names = names if hit[0]["rcu"] is None else rcu_names([row["rcu"] for row in hit])
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"{fault}: {', '.join(names[:_MOST_NAMES])}{more}")
    return lines


def xy_line(calibration: Calibration, intervals: Intervals) -> str:
    if (xy := intervals.xy) is None:
        return (
            "the X–Y phase is undetermined: it takes the cross hands, and a calibrator that is low enough "
            "for the beam to polarise it"
        )
    return (
        f"the X–Y phase is {np.degrees(xy.phase):+.1f}° ± {np.degrees(xy.error):.1f}° at "
        f"{xy.centre_hz / 1e6:.1f} MHz, at antenna {calibration.array.antenna_names[calibration.reference]}. "
        "It is in gains.h5; a CalTable holds none"
    )
