"""Runs whose units each write one file."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.execution.journal import Journal
from lofarfa.execution.output import remove
from lofarfa.execution.run import Run
from lofarfa.execution.runner import Failure

Writers = Mapping[Path, Callable[[Path], Any]]


def _write_afresh(write: Callable[[Path], Any], path: Path) -> Any:
    remove(path)
    return write(path)


def write_each(
    run: Run, writers: Writers, label: str, sources: Mapping[Path, Sequence[Path]] | None = None
) -> dict[Path, Any]:
    """Let the workers write one file each, and give what each writer returned.

    A file that fails is recorded and removed. `sources` are the inputs that each is a copy of: it fails if
    any of them has changed meanwhile.
    """
    run.output.claim((path.relative_to(run.folder).as_posix() for path in writers), keep=bool(sources))
    jobs = (partial(_write_afresh, write, path) for path, write in writers.items())
    results = run.runner.map(jobs, len(writers), label, journal=Journal(run.output.work / label))
    made = dict(zip(writers, results, strict=True))
    for path, result in made.items():
        if isinstance(result, Failure):
            run.failures.append(f"{path.name}: {result.message}")
            remove(path)
    if not any(path.exists() for path in writers):
        raise InputError(run.failures[-1])
    for path, inputs in (sources or {}).items():
        run.check_inputs(inputs)
        if run.spoiled.intersection(inputs):
            remove(path)
    return {path: result for path, result in made.items() if path.exists()}
