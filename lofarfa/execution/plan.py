"""Cutting an observation into units, and what a worker reads for each."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofarfa.execution.step import Task
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import ingest
from lofarfa.sky.averaging import interval_bounds

# Matrix elements per polarisation that a unit holds, reads and fits, unless one interval has more.
_UNIT_HELD, _UNIT_READ, _UNIT_FITTED = 2**19, 2**21, 2**18
_UNIT_INTERVALS = 32


@dataclass(frozen=True)
class Reading:
    """The finest form of the data that any step of a chain needs."""

    average_s: float | None
    cross_hands: bool
    channels: bool


def _intervals_per_unit(chunk: Chunk, reading: Reading, per_interval: int) -> int:
    size, n_subbands = len(chunk.array) ** 2, len(chunk.subband_frequencies_hz)
    held = per_interval / max(1, round((reading.average_s or 0) / chunk.integration_s))
    limits = (
        _UNIT_HELD / (max(1, held) * (len(chunk.frequencies_hz) if reading.channels else n_subbands) * size),
        _UNIT_READ / (per_interval * len(chunk.frequencies_hz) * size),
        _UNIT_FITTED / (n_subbands * size),
        _UNIT_INTERVALS,
    )
    return max(1, int(min(limits)))


def plan_units(
    chunks: Sequence[Chunk], reading: Reading, average_s: float | None
) -> list[tuple[Chunk, int, int]]:
    """Each unit as a chunk and a range of its integrations, in order of time.

    The plan does not depend on the workers, so neither do the results.
    """
    units = []
    for chunk in chunks:
        bounds = interval_bounds(chunk.times_s, chunk.integration_s, average_s)
        n_intervals = len(bounds) - 1
        count = -(-n_intervals // _intervals_per_unit(chunk, reading, int(np.diff(bounds).max())))
        if 1 < count < n_intervals:
            count += count % 2  # equal units in pairs leave no core idle at the end
        edges = bounds[np.arange(count + 1) * n_intervals // count].tolist()
        units += [(chunk, start, stop) for start, stop in itertools.pairwise(edges)]
    return sorted(units, key=lambda unit: unit[0].times_s[unit[1]])


def work(
    unit: Chunk, reading: Reading, tasks: Sequence[Task]
) -> tuple[tuple[str, ...], list[tuple[list, Any]]]:
    """Read a unit and pass it through the tasks. Returns the inputs left out, and each task's products."""
    block = ingest(unit, reading.average_s, cross_hands=reading.cross_hands, channels=reading.channels)
    left_out, products = block.left_out, []
    for task in tasks:
        done = task(block)
        block = done.block
        products.append((done.fits, done.result))
    return left_out, products
