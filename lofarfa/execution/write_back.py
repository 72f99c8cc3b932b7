"""Taking model visibilities out of the inputs: into a copy of each, or into a new column of each MS.

The leader gathers the units' changes, and each input has one writer. So units need no locks, and an input's
own MS is not opened for writing until the last unit is done.
"""

import os
import pickle
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.execution.journal import fingerprint, size_on_disk
from lofarfa.execution.output import remove
from lofarfa.execution.run import COPIES_OF_ARRAYS, InputState
from lofarfa.execution.runner import Failure, Job, Started, attempt
from lofarfa.execution.step import Step
from lofarfa.execution.survey import about
from lofarfa.formats.chunk import Chunk, Subtract
from lofarfa.formats.ms.update import before_new_column
from lofarfa.formats.plain_array import ArrayChunk
from lofarfa.sky.model_visibilities import ModelVisibilities

_MOST_WAITING_BYTES = 2**26


def copy_names(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each input's own name. Those that share one keep the folders that tell them apart."""
    counts = Counter(path.name.lower() for path in paths)
    alike = {path for path in paths if counts[path.name.lower()] > 1}
    root = Path(os.path.commonpath([os.path.normpath(path.parent) for path in alike] or ["."]))
    return {path: Path(os.path.relpath(path, root) if path in alike else path.name) for path in paths}


def _changes(scratch: Path) -> Iterator[tuple[Chunk, ModelVisibilities]]:
    if (spool := scratch.with_suffix(".changes")).exists():
        with spool.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def _copy(chunk: Chunk, scratch: Path) -> None:
    """A copy is made and changed at `scratch`, and moved to its place when it is whole."""
    remove(scratch)
    chunk.copy_to(scratch)


def _move_copy(chunk: Chunk, target: Path, scratch: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    for sidecar in chunk.sidecars:
        shutil.copyfile(sidecar, target.with_name(sidecar.name))
    scratch.rename(target)


def _write_copy(chunk: Chunk, target: Path, scratch: Path) -> None:
    if target.exists():  # an interrupted run has made it
        return
    _copy(chunk, scratch)
    if scratch.with_suffix(".changes").exists():
        with chunk.changed_copy(scratch) as subtract:
            for unit, change in _changes(scratch):
                subtract(unit, change)
    _move_copy(chunk, target, scratch)


class _EarlyCopy(ExitStack):
    """One that is made while the workers begin, and is changed by the leader as their units come in."""

    def __init__(self, chunk: Chunk, target: Path, scratch: Path, start: Callable[[Job], Started]) -> None:
        super().__init__()
        self.chunk, self.target, self.scratch = chunk, target, scratch
        self._copied = start(partial(_copy, chunk, scratch))
        self._subtract: Subtract | None = None
        self._waiting: list[tuple[Chunk, ModelVisibilities]] = []

    def _catch_up(self) -> None:
        if failure := self._copied():
            raise InputError(failure.message)
        while self._waiting:
            self._subtract = self._subtract or self.enter_context(self.chunk.changed_copy(self.scratch))
            self._subtract(*self._waiting.pop())

    def subtract(self, unit: Chunk, change: ModelVisibilities) -> None:
        """Changes wait for the copy, so that the workers need not."""
        self._waiting.append((unit, change))
        held = sum(own.left.nbytes + own.right.nbytes for _, own in self._waiting)
        if held > _MOST_WAITING_BYTES or not self._copied.is_under_way():
            self._catch_up()

    def finish(self) -> None:
        self._catch_up()
        self.close()
        _move_copy(self.chunk, self.target, self.scratch)


def _write_column(chunk: Chunk, name: str, job: str, state: InputState | None, scratch: Path) -> None:
    if state and state.has_changed():
        raise InputError(state.message)
    if not ((stamp := scratch.with_suffix(".done")).exists() and before_new_column(chunk.path, name)[1]):
        chunk.write_new_column(name, job, _changes(scratch))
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
        for path, chunk in self.inputs.items():
            if column:
                chunk.check_new_column(column, self.job, overwrite=step.settings.overwrite)
            elif not chunk.can_copy:
                cure = "run `lofarfa convert` on it first"
                raise InputError(f"{path.name} is in a format that cannot be written: {cure}")
        if not column:
            files = (file for path in self.inputs for file in self._files(path))
            self.run.output.claim((file.relative_to(self.run.folder).as_posix() for file in files), keep=True)
            size = sum(map(size_on_disk, self.inputs))
            self.run.output.require_space(size, "write elsewhere (an MS takes --column)")

        work = self.run.output.work / "changes"
        work.mkdir(exist_ok=True)
        for spool in work.glob("*.changes"):
            spool.unlink()
        self._scratch = {path: work / str(number) for number, path in enumerate(self.inputs)}
        # With fewer inputs than workers, writing at the end would leave cores idle. Workers never see
        # the whole of an array in memory.
        self._held = {p for p, c in self.inputs.items() if isinstance(c, ArrayChunk) and c.held is not None}
        is_few = len(self.inputs) < self.run.runner.workers and not column
        self._early: dict[Path, _EarlyCopy] = {}
        for path in self.inputs if is_few else self._held:
            if not (target := self._files(path)[0]).exists():  # or an interrupted run has made it
                start = Started if path in self._held else self.run.runner.start
                copy = _EarlyCopy(self.inputs[path], target, self._scratch[path], start)
                self._early[path] = self.run.enter_context(copy)

    def _files(self, path: Path) -> list[Path]:
        """The input's copy, and those of its sidecars."""
        target = self.folder / self.names[path]
        return [target, *(target.with_name(sidecar.name) for sidecar in self.inputs[path].sidecars)]

    def add(self, unit: Chunk, change: ModelVisibilities | None) -> None:
        """Note what is to be taken out of a unit, as ingest gave it. None is nothing."""
        if not change or unit.path in self.run.spoiled:
            return
        change = change.conjugated() if unit.conjugate else change
        if copy := self._early.get(unit.path):
            self._record(unit.path, attempt(partial(copy.subtract, unit, change)))
        elif self.column or not self._files(unit.path)[0].exists():
            with self._scratch[unit.path].with_suffix(".changes").open("ab") as file:
                pickle.dump((unit, change), file, pickle.HIGHEST_PROTOCOL)

    def _record(self, path: Path, result: Failure | None) -> None:
        if result:
            self.run.failures.append(about(path, result.message))
            self.run.spoiled.add(path)

    def _writer(self, path: Path) -> Job:
        chunk, scratch = self.inputs[path], self._scratch[path]
        if self.column:  # the writer looks for changes itself, since it goes on to make one
            return partial(
                _write_column, chunk, self.column, self.job, self.run.states.pop(path, None), scratch
            )
        return partial(_write_copy, chunk, self._files(path)[0], scratch)

    def finish(self, also: Mapping[str, Job] | None = None) -> None:
        """Write the inputs. `also` are the jobs of other files, by name, to run side by side with that."""
        run, also = self.run, also or {}
        paths = [path for path in self.inputs if path not in run.spoiled and path not in self._early]
        jobs = [*also.values(), *map(self._writer, paths)]
        results = list(run.runner.map(jobs, len(jobs), "Writing"))
        for path, copy in self._early.items():
            if path in run.spoiled:
                attempt(copy.close)
            else:
                self._record(path, attempt(copy.finish))
        for name, result in zip(also, results, strict=False):
            if isinstance(result, Failure):
                run.failures.append(f"{name}: {result.message}")
        for path, result in zip(paths, results[len(also) :], strict=True):
            self._record(path, result)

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
