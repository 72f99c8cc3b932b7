"""Taking model visibilities out of the inputs: into a copy of each, or into a new column of each MS.

The leader gathers the units' changes, and each input has one writer. So units need no locks, and an input's
own MS is not opened for writing until the last unit is done.
"""

import os
import pickle
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.execution.journal import fingerprint, size_on_disk
from lofarfa.execution.output import remove
from lofarfa.execution.run import COPIES_OF_ARRAYS, InputState
from lofarfa.execution.runner import Failure, Job, attempt
from lofarfa.execution.step import Step
from lofarfa.execution.survey import about
from lofarfa.formats.chunk import Chunk, Subtract
from lofarfa.formats.ms.update import before_new_column
from lofarfa.formats.plain_array import ArrayChunk
from lofarfa.sky.model_visibilities import ModelVisibilities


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


@contextmanager
def _new_copy(chunk: Chunk, target: Path, scratch: Path) -> Iterator[Subtract]:
    """The copy is made at `scratch`, and moved to `target` when it is whole."""
    remove(scratch)
    with chunk.changed_copy(scratch) as subtract:
        yield subtract
    target.parent.mkdir(parents=True, exist_ok=True)
    for sidecar in chunk.sidecars:
        shutil.copyfile(sidecar, target.with_name(sidecar.name))
    scratch.rename(target)


def _write_copy(chunk: Chunk, target: Path, scratch: Path) -> None:
    if not target.exists():  # or an interrupted run has made it
        with _new_copy(chunk, target, scratch) as subtract:
            for unit, change in _changes(scratch):
                subtract(unit, change)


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
        self._written_here = set(self.inputs) if is_few else self._held
        self._open: dict[Path, tuple[ExitStack, Subtract]] = {}

    def _files(self, path: Path) -> list[Path]:
        """The input's copy, and those of its sidecars."""
        target = self.folder / self.names[path]
        return [target, *(target.with_name(sidecar.name) for sidecar in self.inputs[path].sidecars)]

    def add(self, unit: Chunk, change: ModelVisibilities | None) -> None:
        """Note what is to be taken out of a unit, as ingest gave it. None is nothing."""
        if unit.path in self.run.spoiled:
            return
        if change and unit.conjugate:
            change = change.conjugated()
        if unit.path in self._written_here:
            self._record(unit.path, attempt(partial(self._write_here, unit, change)))
        elif change:
            with self._scratch[unit.path].with_suffix(".changes").open("ab") as file:
                pickle.dump((unit, change), file, pickle.HIGHEST_PROTOCOL)

    def _write_here(self, unit: Chunk, change: ModelVisibilities | None) -> None:
        if (target := self._files(unit.path)[0]).exists():
            return
        if unit.path not in self._open:
            stack = self.run.enter_context(ExitStack())
            self._open[unit.path] = (
                stack,
                stack.enter_context(_new_copy(self.inputs[unit.path], target, self._scratch[unit.path])),
            )
        if change:
            self._open[unit.path][1](unit, change)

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
        for path, (stack, _) in self._open.items():
            if path in run.spoiled:
                with suppress(InputError), stack:
                    raise InputError("closed without being moved into place")
            else:
                self._record(path, attempt(stack.close))
        paths = [path for path in self.inputs if path not in run.spoiled and path not in self._open]
        jobs = [*also.values(), *map(self._writer, paths)]
        results = list(run.runner.map(jobs, len(jobs), "Writing"))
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
