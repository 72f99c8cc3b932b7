"""Cutting an observation into units, and what a worker reads for each."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.execution.step import Made, Task, run_tasks
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import ingest, ingest_spectra
from lofarfa.sky.averaging import STEADY_SKY_S, interval_bounds
from lofarfa.sky.block import Block

# Matrix elements per polarisation that a unit holds, reads and fits, unless one interval has more.
_UNIT_HELD, _UNIT_READ, _UNIT_FITTED = 2**19, 2**21, 32 * 96**2
_UNIT_INTERVALS = 32
_MOST_HELD = 10 * 2**20  # the same, up to which a unit grows to hold `Reading.least_times`
_JOB_READ, _JOB_UNITS, _LEAST_JOBS = 2**17, 32, 6
_FEW_UNITS = 16
_LONGEST_S = 60.0  # up to which the units of a long series grow
_NEIGHBOUR_REACH_S = 30.0  # a station's sky changes by about its noise in this time

#: A chunk, and a range of its integrations.
Unit = tuple[Chunk, int, int]


@dataclass(frozen=True)
class Reading:
    """The finest form of the data that any step of a chain needs.

    `least_times` is how many integrations a step wants to compare with each other, and `margin_times` how
    many it wants to see on either side of a unit. `spectra` are as good as `channels` to the steps that ask.
    """

    average_s: float | None
    cross_hands: bool
    channels: bool
    least_times: int = 1
    spectra: bool = False
    margin_times: int = 0

    def of(self, chunk: Chunk, *, averaged: bool) -> Block:
        """A unit, which is `averaged`, or a neighbour."""
        if self.spectra and not self.channels:
            return ingest_spectra(chunk)
        average_s = self.average_s if averaged else None
        return ingest(chunk, average_s, cross_hands=self.cross_hands, channels=self.channels, screen=True)


def _room(chunk: Chunk) -> float:
    """The most integrations that a unit may hold."""
    return _MOST_HELD / (len(chunk.frequencies_hz) * len(chunk.array) ** 2)


def _intervals_per_unit(chunk: Chunk, reading: Reading, per_interval: int) -> int:
    size, n_subbands = len(chunk.array) ** 2, len(chunk.subband_frequencies_hz)
    held = per_interval / max(1, round((reading.average_s or 0) / chunk.integration_s))
    n_held = len(chunk.frequencies_hz) if reading.channels or reading.spectra else n_subbands
    limits = (
        _UNIT_HELD / (max(1, held) * n_held * size),
        _UNIT_READ / (per_interval * len(chunk.frequencies_hz) * size),
        _UNIT_FITTED / (n_subbands * size),
        _UNIT_INTERVALS,
    )
    if reading.least_times == 1:
        return max(1, int(min(limits)))
    # Channels are averaged before most of the work, which is then done once per unit: longer units share it.
    room = _room(chunk)
    wanted = (
        max(min(reading.least_times, room), min(_UNIT_INTERVALS, room / 4) * (chunk.channels_per_subband > 1))
        / per_interval
    )
    # So do those of a long series that is cleaned, as long as there are enough for the cores.
    if reading.spectra and chunk.channels_per_subband == 1:
        longest = min(
            _LONGEST_S / chunk.integration_s, 2 * _UNIT_INTERVALS, 2 * _UNIT_FITTED / (n_subbands * size)
        )
        wanted = max(wanted, min(longest, len(chunk) / 4) / per_interval)
    return max(1, int(min(limits)), int(wanted))


def _spans(chunk: Chunk, bounds: NDArray) -> list[NDArray]:
    """The bounds of intervals, in equal runs that are short enough for the sky to stand nearly still."""
    starts_s = chunk.times_s[bounds[:-1]] - chunk.times_s[0]
    length_s = (starts_s[-1] + chunk.integration_s) / np.ceil(
        (starts_s[-1] + chunk.integration_s) / STEADY_SKY_S
    )
    firsts = np.unique(starts_s // length_s, return_index=True)[1].tolist()
    return [bounds[first : last + 1] for first, last in itertools.pairwise([*firsts, len(starts_s)])]


def _evened(count: int, n_intervals: int, usual: int, least: float, most: float) -> int:
    """Few units leave no core idle at the end if they are equal and in pairs. Lengths are in intervals."""
    if least <= 1 and n_intervals < 2 * count:
        return n_intervals
    if count == 1 or count % 2 == 0:
        return count
    if n_intervals / (count + 1) >= max(1, min(least, usual)):
        return count + 1
    return count - 1 if least > 1 and n_intervals / (count - 1) <= most else count


def plan_units(chunks: Sequence[Chunk], reading: Reading, average_s: float | None) -> list[Unit]:
    """The units, in order of time.

    The plan does not depend on the workers, so neither do the results.
    """
    units = []
    for chunk in chunks:
        bounds = interval_bounds(chunk.times_s, chunk.integration_s, average_s)
        per_unit = _intervals_per_unit(chunk, reading, longest := int(np.diff(bounds).max()))
        for own in _spans(chunk, bounds) if reading.least_times > 1 else [bounds]:
            n_intervals = len(own) - 1
            count = -(-n_intervals // per_unit)
            if len(bounds) - 1 < _FEW_UNITS * per_unit:
                count = _evened(
                    count, n_intervals, per_unit, reading.least_times / longest, _room(chunk) / longest
                )
            edges = own[np.arange(count + 1) * n_intervals // count].tolist()
            units += [(chunk, start, stop) for start, stop in itertools.pairwise(edges)]
    return sorted(units, key=lambda unit: unit[0].times_s[unit[1]])


def group_units(units: Sequence[Unit]) -> list[list[Unit]]:
    """One job for each list. Small units of one array share a job, as long as there are jobs enough."""
    most = min(len(units) // _LEAST_JOBS, _JOB_UNITS)
    groups: list[list[Unit]] = []
    room, key = 0, None
    for unit in units:
        chunk, start, stop = unit
        size = (stop - start) * len(chunk.frequencies_hz) * len(chunk.array) ** 2
        if size > room or len(groups[-1]) >= most or chunk.array.key != key:
            groups.append([])
            room, key = _JOB_READ, chunk.array.key
        groups[-1].append(unit)
        room -= size
    return groups


class Series:
    """The integrations of one set of channels, from however many files, in order of time."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        times_s = np.concatenate([chunk.times_s for chunk in chunks])
        self.times_s, self.order = np.unique(times_s, return_index=True)
        self.starts = np.cumsum([0, *(len(chunk) for chunk in chunks)])

    def cuts(self, places: NDArray) -> list[Chunk]:
        """The integrations at these places in `times_s`, in as few chunks as will hold them."""
        numbers = np.sort(self.order[places])
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        breaks = np.flatnonzero((np.diff(numbers) > 1) | (np.diff(owners) > 0)) + 1
        runs = zip(np.split(owners, breaks), np.split(numbers - self.starts[owners], breaks), strict=True)
        return [self.chunks[owner[0]].cut(run[0], run[-1] + 1) for owner, run in runs if len(run)]


def series_key(chunk: Chunk) -> Hashable:
    """Equal for chunks whose integrations can be compared."""
    centre = None if chunk.phase_centre is None else chunk.phase_centre.tobytes()
    channels = chunk.frequencies_hz.tobytes()
    return chunk.array.key, channels, chunk.polarisations, centre, chunk.conjugate, type(chunk)


def find_series(chunks: Sequence[Chunk]) -> dict[Hashable, Series]:
    """The chunks of a run, by `series_key`."""
    grouped = defaultdict(list)
    for chunk in chunks:
        grouped[series_key(chunk)].append(chunk)
    return {key: Series(own) for key, own in grouped.items()}


class Neighbours:
    """Where files hold too few integrations to compare, each unit borrows the nearest from other files."""

    def __init__(self, chunks: Sequence[Chunk], reading: Reading) -> None:
        self.least_times, self.margin_times = reading.least_times, reading.margin_times
        self.series = find_series(chunks) if reading.least_times > 1 or reading.margin_times else {}

    def of(self, unit: Chunk) -> list[Chunk]:
        """What `work` is to read besides the unit."""
        is_small = len(unit.array) ** 2 * len(unit.frequencies_hz) <= _UNIT_HELD
        lacking = self.least_times - len(unit) if is_small and 2 * len(unit) < self.least_times else 0
        if not (lacking or self.margin_times):
            return []
        series, first_s, last_s = self.series[series_key(unit)], unit.times_s[0], unit.times_s[-1]
        reach_s = max(_NEIGHBOUR_REACH_S, max(2.5, self.margin_times + 0.5) * unit.integration_s)
        places = np.arange(*np.searchsorted(series.times_s, [first_s - reach_s, last_s + reach_s]))
        gaps_s = np.maximum(first_s - series.times_s[places], series.times_s[places] - last_s)
        places, gaps_s = (own[gaps_s > unit.integration_s / 2] for own in (places, gaps_s))
        nearest = places[np.argsort(gaps_s, kind="stable")]
        is_before = series.times_s[nearest] < first_s
        margins = (nearest[side][: self.margin_times] for side in (is_before, ~is_before))
        return series.cuts(np.unique(np.concatenate([nearest[:lacking], *margins])))


def _read_neighbours(chunks: Sequence[Chunk], reading: Reading) -> Iterator[Block]:
    for chunk in chunks:
        with suppress(InputError, OSError):  # what cannot be read is its own unit's failure
            yield reading.of(replace(chunk, caltable=None), averaged=False)


def _read(unit: Chunk, reading: Reading, neighbours: Sequence[Chunk]) -> Block:
    block = reading.of(unit, averaged=True)
    return replace(block, nearby=tuple(_read_neighbours(neighbours, reading))) if neighbours else block


def work_together(
    reading: Reading, units: Sequence[tuple[Chunk, Sequence[Task], Sequence[Chunk]]]
) -> list[tuple[tuple[str, ...], list[Made]]]:
    """`work` for each of several units."""
    blocks = [_read(unit, reading, neighbours) for unit, _, neighbours in units]
    left_out = [block.left_out for block in blocks]
    made = run_tasks(blocks, list(zip(*(tasks for _, tasks, _ in units), strict=True)))
    return list(zip(left_out, made, strict=True))


def work(
    unit: Chunk, reading: Reading, tasks: Sequence[Task], neighbours: Sequence[Chunk] = ()
) -> tuple[tuple[str, ...], list[Made]]:
    """Read a unit and pass it through the tasks. Returns the inputs left out, and what each task made."""
    return work_together(reading, [(unit, tasks, neighbours)])[0]
