"""Taking model visibilities out of the inputs: into a copy of each, or into a new column of each MS.

The leader passes each unit's change on, and each input has one writer. So units need no locks, and an input's
own MS is not opened for writing until the last unit is done.
"""

import itertools
import os
import pickle
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.execution.journal import fingerprint, size_on_disk
from lofarfa.execution.output import remove
from lofarfa.execution.run import COPIES_OF_ARRAYS, InputState
from lofarfa.execution.runner import Failure, Job, attempt
from lofarfa.execution.step import Step
from lofarfa.execution.survey import about
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ms.update import before_new_column
from lofarfa.formats.plain_array import ArrayChunk
from lofarfa.sky.model_visibilities import ModelVisibilities

_POLL_S = 0.003


def copy_names(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each input's own name. Those that share one keep the folders that tell them apart."""
    counts = Counter(path.name.lower() for path in paths)
    alike = {path for path in paths if counts[path.name.lower()] > 1}
    root = Path(os.path.commonpath([os.path.normpath(path.parent) for path in alike] or ["."]))
    return {path: Path(os.path.relpath(path, root) if path in alike else path.name) for path in paths}


class _Changes:
    """What is to be taken out of an input, in a file for each unit. A writer may follow as they come."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._count = folder, 0

    def _put(self, item: tuple[Chunk, ModelVisibilities] | bool) -> None:
        if not self._count:
            self.folder.mkdir()
        with (draft := self.folder / "draft").open("wb") as file:
            pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
        draft.rename(self.folder / str(self._count))
        self._count += 1

    def add(self, unit: Chunk, change: ModelVisibilities) -> None:
        self._put((unit, change))

    def end(self, *, are_whole: bool) -> None:
        self._put(are_whole)

    def __iter__(self) -> Iterator[tuple[Chunk, ModelVisibilities]]:
        for number in itertools.count():
            while not (path := self.folder / str(number)).exists():
                time.sleep(_POLL_S)
            with path.open("rb") as file:
                item = pickle.load(file)
            if item is True:
                return
            if item is False:
                raise InputError("some units failed")
            yield item


def _write_copy(chunk: Chunk, target: Path, scratch: Path, changes: _Changes) -> None:
    """The copy is made at `scratch`, and moved to `target` when it is whole."""
    if target.exists():  # an interrupted run has made it
        return
    remove(scratch)
    chunk.copy_to(scratch)
    with ExitStack() as stack:
        opened = cache(lambda: stack.enter_context(chunk.changed_copy(scratch)))
        for unit, change in changes:
            opened()(unit, change)
    target.parent.mkdir(parents=True, exist_ok=True)
    for sidecar in chunk.sidecars:
        shutil.copyfile(sidecar, target.with_name(sidecar.name))
    scratch.rename(target)


def _write_column(
    chunk: Chunk, name: str, job: str, state: InputState | None, scratch: Path, changes: _Changes
) -> None:
    if state and state.has_changed():
        raise InputError(state.message)
    if not ((stamp := scratch.with_suffix(".done")).exists() and before_new_column(chunk.path, name)[1]):
        chunk.write_new_column(name, job, changes)
        stamp.touch()


class WriteBack:
    """An input that is in `Run.spoiled`, or that changes before it is written, gets no copy and no column.

    `names` are the copies' paths within the step's folder.
    """

    def __init__(self, step: Step, column: str | None) -> None:
        self.run, self.folder, self.column = step.run, step.folder, column
        self.is_partial = any(getattr(step.settings, name) for name in ("exclude", "times", "frequencies"))
        self.inputs = {chunk.path: chunk for chunk in step.chunks}
        self.names = copy_names(list(self.inputs))
        self.job = fingerprint((step.settings.plain(), str(self.run.output.folder)), [])
        if column:
            for chunk in self.inputs.values():
                chunk.check_new_column(column, self.job, overwrite=step.settings.overwrite)
        else:
            files = (file for path in self.inputs for file in self._files(path))
            self.run.output.claim((file.relative_to(self.run.folder).as_posix() for file in files), keep=True)
            size = sum(map(size_on_disk, self.inputs))
            self.run.output.require_space(size, "write elsewhere (an MS takes --column)")

        work = self.run.output.work / "changes"
        work.mkdir(exist_ok=True)
        for folder in work.glob("*.changes"):
            remove(folder)
        self._scratch = {path: work / str(number) for number, path in enumerate(self.inputs)}
        self._changes = {path: _Changes(own.with_suffix(".changes")) for path, own in self._scratch.items()}
        # Workers never see the whole of an array in memory. And with fewer inputs than workers, to write
        # only at the end would leave cores idle.
        self._held = {p for p, c in self.inputs.items() if isinstance(c, ArrayChunk) and c.held is not None}
        self._results: dict[Path, Job] = {path: partial(attempt, self._writer(path)) for path in self._held}
        if len(self.inputs) < self.run.runner.workers and not column:
            others = (path for path in self.inputs if path not in self._held)
            self._results |= {path: self.run.runner.start(self._writer(path)) for path in others}

    def _files(self, path: Path) -> list[Path]:
        """The input's copy, and those of its sidecars."""
        target = self.folder / self.names[path]
        return [target, *(target.with_name(sidecar.name) for sidecar in self.inputs[path].sidecars)]

    def add(self, unit: Chunk, change: ModelVisibilities | None) -> None:
        """Note what is to be taken out of a unit, as ingest gave it. None is nothing."""
        if change and unit.path not in self.run.spoiled:
            self._changes[unit.path].add(unit, change.conjugated() if unit.conjugate else change)

    def _record(self, path: Path, result: Failure | None) -> None:
        if result:
            self.run.failures.append(about(path, result.message))
            self.run.spoiled.add(path)

    def _writer(self, path: Path) -> Job:
        chunk, own = self.inputs[path], (self._scratch[path], self._changes[path])
        if self.column:  # the writer looks for changes itself, since it goes on to make one
            return partial(_write_column, chunk, self.column, self.job, self.run.states.pop(path, None), *own)
        return partial(_write_copy, chunk, self._files(path)[0], *own)

    def finish(self) -> None:
        """Write the inputs. Writers that have begun already go on beside any later stages."""
        run = self.run
        for path, changes in self._changes.items():
            changes.end(are_whole=path not in run.spoiled)
        paths = [path for path in self.inputs if path not in run.spoiled and path not in self._results]
        results = list(run.runner.map(map(self._writer, paths), len(paths), "Writing"))
        for path, result in zip(paths, results, strict=True):
            self._record(path, result)
        run.afterwards.append(self._conclude)

    def _conclude(self) -> None:
        run = self.run
        for path, result in self._results.items():
            if path not in run.spoiled:
                self._record(path, result())
        run.check_inputs(self.inputs)
        withheld = [path for path in self.inputs if path in run.spoiled]
        for file in (file for path in withheld if not self.column for file in self._files(path)):
            remove(file)
            for folder in file.relative_to(self.folder).parents[:-1]:
                with suppress(OSError):  # it holds other copies
                    (self.folder / folder).rmdir()
        what = "new column" if self.column else "copy"
        run.notes += [f"{self.names[path]} gets no {what}" for path in withheld]
        if self.is_partial:
            run.notes.append(f"what was not selected is in each {what} as it was, and is not cleaned")
        for path in self._held - run.spoiled:
            name = self._files(path)[0].relative_to(run.folder).as_posix()
            run.facts.setdefault(COPIES_OF_ARRAYS, {})[path.name] = name
