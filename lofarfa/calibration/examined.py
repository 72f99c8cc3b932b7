"""The few units of a run that test the clock and the positions, and what self-calibration makes of that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError, printable
from lofarfa.execution.run import Antenna, Run
from lofarfa.formats.chunk import Chunk
from lofarfa.sky.block import Block

SELF_CALIBRATED = 8  # units to examine: more share their confusion, and add little


def spread_places(chunks: Sequence[Chunk], count: int) -> NDArray[np.float64]:
    """(place, 2) the time and first subband's frequency of so many integrations, spread over the run."""
    ordered = sorted(chunks, key=lambda chunk: chunk.frequencies_hz[0])
    starts = np.cumsum([0, *map(len, ordered)])
    picks = (np.arange(count) * 2 + 1) * starts[-1] // (2 * count)
    owners = np.searchsorted(starts, picks, side="right") - 1
    return np.array(
        [
            (ordered[owner].times_s[pick - starts[owner]], ordered[owner].subband_frequencies_hz[0])
            for pick, owner in zip(picks, owners, strict=True)
        ]
    )


def holds_any(block: Block, places: NDArray) -> bool:
    """Of (place, 2) times and frequencies."""
    times_s, frequencies_hz = places.T[..., None]
    during = (np.abs(times_s - block.times_s) <= block.durations_s / 2).any(axis=1)
    return bool((np.abs(frequencies_hz[during] - block.frequencies_hz) <= block.channel_width_hz / 2).any())


@dataclass(frozen=True, eq=False)
class Examination:
    """What a task is told of the geometry.

    Attributes
    ----------
    places : (place, 2) times and frequencies, whose units it examines
    out_of_place : the antennas that it leaves out of every unit
    """

    places: NDArray[np.float64]
    out_of_place: frozenset[Antenna] = frozenset()


@dataclass(frozen=True, eq=False)
class Examined:
    """What a self-calibrated unit shows of the geometry.

    Attributes
    ----------
    lags_s : (solution, 2) from `geometry.clock_lags_s`; none, if it was not examined
    out_of_place : the antennas that were left out for that
    """

    lags_s: NDArray[np.float64]
    out_of_place: frozenset[Antenna]


def check_clock(name: str, units: Iterable[Examined]) -> list[str]:
    """Any doubt of it. A wrong one is refused: the gains would hide it, and misplace all sources but one."""
    from lofarfa.calibration.geometry import ClockError

    clock = ClockError.of(np.concatenate([unit.lags_s for unit in units]))
    if clock.significant:
        raise InputError(f"{printable(name)}: {clock.message}: mend the times")
    return [clock.doubt] * clock.suspected


class GeometryCheck:
    """The leader's part, for a verb that self-calibrates. Its tasks get the `examination`."""

    def __init__(self, run: Run, chunks: Sequence[Chunk]) -> None:
        self._run = run
        self.examination = Examination(spread_places(chunks, SELF_CALIBRATED), run.out_of_place)
        self._units: dict[str, list[Examined]] = {}

    def add(self, unit: Chunk, examined: Examined | None) -> None:
        """None stands for a unit that had gains already."""
        if examined:
            self._units.setdefault(unit.array.name, []).append(examined)

    def review(self) -> list[str]:
        """Its notes. It refuses a wrong clock, and starts again if any unit kept a misplaced antenna."""
        notes, kept = [], set()
        for name, units in self._units.items():
            notes += check_clock(name, units)
            found = {antenna for unit in units for antenna in unit.out_of_place}
            kept |= {antenna for unit in units for antenna in found - unit.out_of_place}
            if names := printable(",".join(sorted(antenna for _, antenna in found))):
                notes.append(
                    f"antennas that misfit the sky at their listed positions: {names}; they are left out"
                )
        self._run.start_again_without(kept)
        return notes
