"""Runs whose units each write one file."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.execution.journal import Journal
from lofarfa.execution.output import remove
from lofarfa.execution.run import Run
from lofarfa.execution.runner import Failure

Writers = Mapping[Path, Callable[[Path], None]]


def _write_afresh(write: Callable[[Path], None], path: Path) -> None:
    remove(path)
    write(path)


def write_each(
    run: Run, writers: Writers, label: str, sources: Mapping[Path, Sequence[Path]] | None = None
) -> None:
    """Let the workers write one file each. A file that fails is recorded and removed.

    `sources` are the inputs that each is a copy of. It fails if any of them has changed meanwhile.
    """
    run.output.claim((path.relative_to(run.folder).as_posix() for path in writers), keep=bool(sources))
    jobs = (partial(_write_afresh, write, path) for path, write in writers.items())
    results = run.runner.map(jobs, len(writers), label, journal=Journal(run.output.work / label))
    for result, path in zip(results, writers, strict=True):
        if isinstance(result, Failure):
            run.failures.append(f"{path.name}: {result.message}")
            remove(path)
    if not any(path.exists() for path in writers):
        raise InputError(run.failures[-1])
    for path, inputs in (sources or {}).items():
        run.check_inputs(inputs)
        if run.spoiled.intersection(inputs):
            remove(path)
