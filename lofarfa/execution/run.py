"""What every verb that writes a folder shares: its output, its workers and its record, run.yaml."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lofarfa import __version__
from lofarfa.errors import InputError, Resumable
from lofarfa.execution.journal import fingerprint
from lofarfa.execution.output import RECORD, Output
from lofarfa.execution.runner import Runner
from lofarfa.formats.ecsv import Column, append_ecsv
from lofarfa.formats.yaml_file import as_list, mapping, read_yaml, write_yaml
from lofarfa.settings.common import RunSettings

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

# What these wrote earlier may be the only copy of other data, so it goes only if its name is needed.
_COPYING = {"subtract", "convert"}


@dataclass(frozen=True)
class Outcome:
    """What a run wrote into `output`, what it wants known, and which inputs and units failed."""

    output: Path
    files: tuple[Path, ...]
    notes: tuple[str, ...]
    failures: tuple[str, ...]


def as_paths(given: Paths) -> list[Path]:
    """Absolute paths, each ending in a name, since results are named after them."""
    listed = [given] if isinstance(given, str | os.PathLike) else given
    paths = (Path(path).expanduser().absolute() for path in listed)
    return [path.resolve() if path.name == ".." else path for path in paths]


class Run(ExitStack):
    """A run under way. Write results into `folder`; they are published when the run ends well.

    `notes` and `failures` are lines for the user. They and `facts` go into run.yaml.
    """

    outcome: Outcome

    def __init__(self, output: Output, runner: Runner) -> None:
        super().__init__()
        self.output, self.runner = output, runner
        self.folder = output.staged
        self.notes: list[str] = []
        self.failures: list[str] = []
        self.facts: dict[str, Any] = {}

    def table(self, path: Path, columns: Sequence[Column]) -> Callable[[Iterable[Mapping[str, Any]]], None]:
        """Start a table afresh, since a resumed run sees all units again. The result appends rows."""
        path.unlink(missing_ok=True)
        append_ecsv(path, columns, [])
        return partial(append_ecsv, path, columns)


class AlreadyDone(InputError):
    """The output folder holds the whole results of this very job."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"{outcome.output} already holds these results: add --overwrite to make them again")
        self.outcome = outcome


def _earlier_run(folder: Path, verbs: list[str]) -> tuple[list[str], str | None]:
    """What a run of the same verbs wrote into the folder, and its identity if nothing failed or is gone."""
    try:
        content = read_yaml(folder / RECORD)
        record = mapping(content.get("record"), "record")
        if [verb for stage in as_list(content.get("stages")) for verb in mapping(stage, "stage")] != verbs:
            return [], None
    except InputError:
        return [], None
    present = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    listed = as_list(record.get("files"))
    names = [name for name in listed if isinstance(name, str) and name in present]
    return names, record.get("identity") if names == listed and not record.get("failures") else None


def describe_run(stages: Mapping[str, RunSettings], inputs: Sequence[Path]) -> dict[str, Any]:
    """The recipe that repeats a run."""
    return {
        "version": __version__,
        "inputs": [str(path) for path in inputs],
        "stages": [{name: stage.plain()} for name, stage in stages.items()],
    }


@contextmanager
def start_run(
    stages: Mapping[str, RunSettings],
    inputs: Sequence[Path],
    output: PathLike,
    files: Sequence[Path] | None = None,
) -> Iterator[Run]:
    """Run the body with a staging folder, then publish it.

    `inputs` are as the user named them, and `files` what is really read, if that differs. Bad input leaves
    nothing behind. Any other interruption leaves the finished units for the same command to resume from.
    """
    settings, recipe, (folder,) = next(iter(stages.values())), describe_run(stages, inputs), as_paths(output)
    named = [getattr(stage, name) for stage in stages.values() for name in stage.path_names()]
    read = [*(inputs if files is None else files), *(p for value in named for p in as_paths(value or ()))]
    identity = fingerprint(recipe, read)
    earlier, earlier_identity = _earlier_run(folder, list(stages))
    if earlier_identity == identity and not settings.overwrite:
        kept = tuple(folder / name for name in [*earlier, RECORD])
        raise AlreadyDone(Outcome(folder, kept, ("nothing to do: the results are up to date",), ()))
    target = Output(folder, identity, read, overwrite=settings.overwrite)
    try:
        with Runner(settings) as runner, Run(target, runner) as run:
            if target.restarted:
                run.notes.append("settings or inputs changed since the interrupted run, so it started afresh")
            yield run
        names = sorted(path.name for path in run.folder.iterdir() if path.name != RECORD)
        record = {"files": names, "notes": run.notes, "failures": run.failures, "identity": identity}
        write_yaml(run.folder / RECORD, recipe | {"record": record | run.facts})
        target.publish([] if set(stages) <= _COPYING else earlier)
    except InputError as error:
        if not (target.resumed or isinstance(error, Resumable)):
            target.discard()
        raise
    finally:
        target.release()
    written = tuple(folder / name for name in [*names, RECORD])
    run.outcome = Outcome(folder, written, tuple(run.notes), tuple(run.failures))
