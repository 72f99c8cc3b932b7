"""What workers do for `lofarfa subtract`: note each unit's change, for one writer per input to apply.

So units need no locks, and one that is run twice only notes the same change again. An input's own MS is
not opened for writing until the last unit is done.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.execution.output import remove
from lofarfa.execution.step import Done
from lofarfa.formats import xst_update
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ms import update
from lofarfa.formats.ms.rows import MSChunk
from lofarfa.formats.station_setup import sidecar_path
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.search import Search
from lofarfa.sky.block import Block
from lofarfa.sky.model_visibilities import ModelVisibilities, Snapshot

#: A unit and the file that holds its change, or None if it failed.
Noted = tuple[Chunk, Path | None]


@dataclass(frozen=True, eq=False)
class Subtracted:
    """`flagged` is (time, channel)."""

    detections: list[Detection]
    flagged: NDArray[np.bool_]
    worst: Snapshot | None


@dataclass(frozen=True, eq=False)
class SubtractTask:
    search: Search
    note: Path
    hands_on: bool  # whether another stage wants the cleaned block

    def __call__(self, block: Block) -> Done:
        found = self.search(block)
        change = found.change
        stored = change.conjugated() if self.search.unit.conjugate else change
        partial = self.note.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, **vars(stored))
        partial.replace(self.note)
        if self.hands_on:
            block = change.applied(block)
        return Done(block, found.fits, Subtracted(found.detections, change.flagged, found.worst))


def read_change(unit: Chunk, note: Path | None) -> ModelVisibilities:
    if note is None:
        return ModelVisibilities.nothing(len(unit), len(unit.frequencies_hz), len(unit.array), flagged=True)
    with np.load(note) as arrays:
        return ModelVisibilities(**arrays)


@contextmanager
def copy_writer(
    first: Chunk, target: Path, scratch: Path
) -> Iterator[Callable[[Any, ModelVisibilities], None]]:
    """Gives the function that changes a unit of a fresh copy, which is moved from `scratch` when whole."""
    for path in (scratch, target):
        remove(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(first, MSChunk):
        with update.changed_copy(first.path, scratch, first.data_column) as apply_to_ms:
            yield apply_to_ms
    else:
        with xst_update.changed_copy(first.path, scratch) as apply_to_file:
            yield apply_to_file
        if (sidecar := sidecar_path(first.path)).is_file():
            shutil.copyfile(sidecar, target.with_suffix(sidecar.suffix))
    scratch.rename(target)


def _is_written(noted: Sequence[Noted], stamp: Path) -> bool:
    """Whether an interrupted run has already applied these very notes."""
    made_s = stamp.stat().st_mtime if stamp.exists() else 0
    return all(note and note.stat().st_mtime < made_s for _, note in noted)


def write_copy(noted: Sequence[Noted], target: Path, scratch: Path) -> None:
    stamp = scratch.with_suffix(".done")
    if target.exists() and _is_written(noted, stamp):
        return
    remove(stamp)
    with copy_writer(noted[0][0], target, scratch) as apply:
        for unit, note in noted:
            apply(unit, read_change(unit, note))
    stamp.touch()


def write_column(noted: Sequence[tuple[Any, Path | None]], name: str, job: str, scratch: Path) -> None:
    first, stamp = noted[0][0], scratch.with_suffix(".done")
    if _is_written(noted, stamp) and update.before_new_column(first.path, name)[1]:
        return
    remove(stamp)
    changes = ((unit, read_change(unit, note)) for unit, note in noted)
    update.write_new_column(first.path, name, first.data_column, job, changes)
    stamp.touch()
