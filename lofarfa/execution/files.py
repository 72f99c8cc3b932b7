"""Runs whose units each write one file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.execution.journal import Journal
from lofarfa.execution.output import remove
from lofarfa.execution.run import Run
from lofarfa.execution.runner import Failure


def _write_afresh(write: Callable[[Path], None], path: Path) -> None:
    remove(path)
    write(path)


def write_each(run: Run, writers: dict[Path, Callable[[Path], None]], label: str) -> None:
    """Let the workers write one file each. A file that fails is recorded and removed."""
    jobs = (partial(_write_afresh, write, path) for path, write in writers.items())
    results = run.runner.map(jobs, len(writers), label, journal=Journal(run.output.work / label))
    for result, path in zip(results, writers, strict=True):
        if isinstance(result, Failure):
            run.failures.append(f"{path.name}: {result.message}")
            remove(path)
    if not any(path.exists() for path in writers):
        raise InputError(run.failures[-1])
