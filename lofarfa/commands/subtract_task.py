"""What workers do for `lofarfa subtract`: note each unit's change, then write each input back once.

Until the last unit is done, no MS is open for writing. So units need no locks, one that is run twice only
notes the same change again, and a run that is killed leaves its inputs as they were.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.commands.chain import Done
from lofarfa.commands.search import Search
from lofarfa.execution.output import remove
from lofarfa.formats import xst_update
from lofarfa.formats.ms import update
from lofarfa.formats.ms.rows import MSStretch
from lofarfa.formats.stretch import Stretch
from lofarfa.report.occupancy import Moment
from lofarfa.sky.block import Block
from lofarfa.sky.change import Change
from lofarfa.sky.interference.linking import Detection

#: A unit and the file that holds its change, or None if it failed.
Noted = tuple[Stretch, Path | None]


@dataclass(frozen=True, eq=False)
class Subtracted:
    """`flagged` is (time, channel)."""

    detections: list[Detection]
    flagged: NDArray[np.bool_]
    worst: Moment | None


@dataclass(frozen=True, eq=False)
class SubtractTask:
    search: Search
    note: Path

    def __call__(self, block: Block) -> Done:
        found = self.search(block)
        change = found.change
        stored = change.conjugated() if self.search.unit.conjugate else change
        partial = self.note.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, **vars(stored))
        partial.replace(self.note)
        cleaned = (change if block.corrections is None else change.corrected(block.corrections)).applied(
            block
        )
        return Done(cleaned, found.fits, Subtracted(found.detections, change.flagged, found.worst))


def _changes(noted: Sequence[Noted]) -> Iterator[tuple[Any, Change]]:
    for unit, note in noted:
        if note is None:
            yield unit, Change.nothing(len(unit), len(unit.frequencies_hz), len(unit.array), flagged=True)
        else:
            with np.load(note) as arrays:
                yield unit, Change(**arrays)


def write_copy(noted: Sequence[Noted], target: Path, scratch: Path) -> None:
    """The copy is made at `scratch` and moved when whole. One that an interrupted run finished is kept."""
    first = noted[0][0]
    stamp = scratch.with_suffix(".done")
    if (
        target.exists()
        and stamp.exists()
        and all(note and note.stat().st_mtime < stamp.stat().st_mtime for _, note in noted)
    ):
        return
    for path in (stamp, scratch, target):
        remove(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(first, MSStretch):
        update.write_changed_copy(first.path, scratch, first.data_column, _changes(noted))
    else:
        xst_update.write_changed_copy(first.path, scratch, _changes(noted))
        if (sidecar := first.path.with_suffix(".h")).is_file():
            shutil.copyfile(sidecar, target.with_suffix(".h"))
    scratch.rename(target)
    stamp.touch()


def write_column(noted: Sequence[Noted], name: str, job: str) -> None:
    first = noted[0][0]
    assert isinstance(first, MSStretch)
    update.write_new_column(first.path, name, first.data_column, job, _changes(noted))
