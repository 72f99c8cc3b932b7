"""What every verb that writes a folder shares: its output, its workers and its record, run.yaml."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from lofarfa import __version__
from lofarfa.errors import InputError, Resumable
from lofarfa.execution.inputs import PathLike, Paths, Source, as_paths
from lofarfa.execution.journal import fingerprint
from lofarfa.execution.output import Output
from lofarfa.execution.results import ResultFiles, read_image, read_table
from lofarfa.execution.runner import Failure, Job, Runner
from lofarfa.formats.ecsv import Column, append_ecsv
from lofarfa.formats.observation import Observation
from lofarfa.formats.record import RECORD
from lofarfa.formats.yaml_file import as_list
from lofarfa.settings.common import RunSettings

__all__ = ["AlreadyDone", "Outcome", "PathLike", "Paths", "Report", "Run", "as_paths", "carry_out"]

#: Under this key of its facts, a run lists the file into which it has cleaned each observation in memory.
COPIES_OF_ARRAYS = "copies_of_arrays"
#: The names of an array, and of one of its antennas.
Antenna = tuple[str, str]


@dataclass(frozen=True)
class Outcome:
    """What a run wrote into `output`, what it wants known, and which inputs and units failed.

    `cleaned` has the cleaned form of each `Observation` that `subtract` was given, unless that failed.
    """

    output: Path
    files: tuple[Path, ...]
    notes: tuple[str, ...]
    failures: tuple[str, ...]
    cleaned: tuple[Observation, ...] = ()

    @cached_property
    def tables(self) -> Mapping[str, Any]:
        """Astropy tables, by names such as "sources" or "image/light_curves"."""
        return ResultFiles(self.output, self.files, ".ecsv", read_table)

    @cached_property
    def images(self) -> Mapping[str, Any]:
        """Astropy HDUs, by names such as "before" or "20181001T143525/before"."""
        return ResultFiles(self.output, self.files, ".fits", read_image)


class Report(str):
    """The text of a verb that writes nothing, and the inputs that failed."""

    failures: tuple[str, ...]

    def __new__(cls, text: str, failures: Iterable[str] = ()) -> Self:
        report = super().__new__(cls, text)
        report.failures = tuple(failures)
        return report


class InputState:
    """The sizes and dates of the files that an input is read from, as they were before it was opened."""

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.files, self.digest = files, fingerprint(None, files)
        self.message = (
            f"{path.name} was replaced or changed while the run was reading it: "
            "repeat the command once nothing is writing to it"
        )

    def has_changed(self) -> bool:
        return fingerprint(None, self.files) != self.digest


class _OutOfPlace(Exception):
    """Ends a run, so that it starts again without these antennas."""

    def __init__(self, antennas: frozenset[Antenna]) -> None:
        super().__init__()
        self.antennas = antennas


class Run(ExitStack):
    """A run under way. Write results into `folder`; they are published when the run ends well.

    Attributes
    ----------
    notes, failures : lines for the user. They and `facts` go into run.yaml.
    states : of the inputs that are still to be checked for changes
    spoiled : the inputs that were not wholly processed, and of which no copy may be made
    afterwards : what is called once the work is done, such as to wait for a job that went on beside it
    out_of_place : the antennas for which it started again, and which are to get no gains
    """

    def __init__(
        self, output: Output, runner: Runner, states: dict[Path, InputState], out_of_place: frozenset[Antenna]
    ) -> None:
        super().__init__()
        self.output, self.runner, self.states, self.out_of_place = output, runner, states, out_of_place
        self.folder = output.staged
        self.notes: list[str] = []
        self.failures: list[str] = []
        self.facts: dict[str, Any] = {}
        self.spoiled: set[Path] = set()
        self.afterwards: list[Callable[[], None]] = []

    def table(self, path: Path, columns: Sequence[Column]) -> Callable[[Iterable[Mapping[str, Any]]], None]:
        """Start a table afresh, since a resumed run sees all units again. The result appends rows."""
        self.output.claim([path.relative_to(self.folder).as_posix()])
        path.unlink(missing_ok=True)
        append_ecsv(path, columns, [])
        return partial(append_ecsv, path, columns)

    def later(self, name: str, job: Job) -> None:
        """Have the file of this name written beside whatever comes next. If that fails, it is recorded."""
        result = self.runner.start(job)

        def record() -> None:
            if isinstance(failure := result(), Failure):
                self.failures.append(f"{name}: {failure.message}")

        self.afterwards.append(record)

    def start_again_without(self, antennas: set[Antenna]) -> None:
        """If there are any: those that a stage has used, and that prove not to be at their listed positions.

        Only such a run pays for a second pass. To examine some units beforehand would slow every run.
        """
        if antennas - self.out_of_place:
            raise _OutOfPlace(self.out_of_place | antennas)

    def check_inputs(self, paths: Iterable[Path]) -> None:
        """Once these inputs have been read for the last time: fail those that have changed meanwhile."""
        for path in list(paths):
            if (state := self.states.pop(path, None)) and state.has_changed():
                self.failures.append(state.message)
                self.spoiled.add(path)


class AlreadyDone(InputError):
    """The output folder holds the whole results of this very job."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"{outcome.output} already holds these results: add --overwrite to make them again")
        self.outcome = outcome


def describe_run(stages: Mapping[str, RunSettings], inputs: Sequence[Source]) -> dict[str, Any]:
    """The recipe that repeats a run."""
    return {
        "version": __version__,
        "inputs": [str(path) for path in inputs],
        "stages": [{name: stage.plain()} for name, stage in stages.items()],
    }


def outcome_of(folder: Path, record: Mapping[str, Any]) -> Outcome:
    files, notes, failures = (tuple(as_list(record.get(key))) for key in ("files", "notes", "failures"))
    return Outcome(folder, tuple(folder / str(name) for name in (*files, RECORD)), notes, failures)


def _input_states(
    stages: Mapping[str, RunSettings], files: Mapping[Path, Sequence[Path]]
) -> dict[Path, InputState]:
    """Of the inputs, and of the files that settings name."""
    values = (getattr(stage, name) for stage in stages.values() for name in stage.path_names())
    named = {path: [path] for value in values for path in as_paths(value or ())}
    return {path: InputState(path, own) for path, own in {**named, **files}.items()}


def _finished_already(target: Output, identity: str, *, overwrite: bool) -> Outcome | None:
    """The outcome of this very job, if it was killed with nothing left to do but to move and to tidy up."""
    record = target.earlier.facts
    outcome = outcome_of(target.folder, record)
    if record.get("identity") != identity or outcome.failures or not all(map(Path.exists, outcome.files)):
        return None
    if target.was_moving or (target.was_interrupted and not overwrite):
        return outcome
    if overwrite:
        return None
    raise AlreadyDone(
        Outcome(target.folder, outcome.files, ("nothing to do: the results are up to date",), ())
    )


def carry_out(
    work: Callable[[Run], None],
    stages: Mapping[str, RunSettings],
    inputs: Sequence[Source],
    output: PathLike,
    files: Mapping[Path, Sequence[Path]] | None = None,
) -> Outcome:
    """Let `work` fill a staging folder, then publish it.

    `inputs` are as the user named them, and `files` each input with what is really read of it, if that
    differs. Bad input leaves nothing behind. Any other interruption leaves the finished units for the same
    command to resume from. That command may also replace its own results if anything in them failed.
    """
    settings, recipe, (folder,) = next(iter(stages.values())), describe_run(stages, inputs), as_paths(output)
    held = [source for source in inputs if isinstance(source, Observation)]
    named = {path: [path] for path in inputs if isinstance(path, Path)}
    states = _input_states(stages, named if files is None else files)
    digests = [*(state.digest for state in states.values()), *(one.checksum() for one in held)]
    command = fingerprint(recipe, [])
    identity = fingerprint([command, *digests], [])
    target = Output(folder, "+".join(stages), [*states, *(f for s in states.values() for f in s.files)])
    with closing(target):
        target.recover()
        record = target.earlier.facts
        if not (outcome := _finished_already(target, identity, overwrite=settings.overwrite)):
            is_retry = record.get("command") == command and (record.get("failures") or target.was_interrupted)
            target.begin(identity, may_replace=bool(settings.overwrite or is_retry))
            record = _fill(work, target, settings, states) | {"command": command, "identity": identity}
            target.publish(recipe | {"record": record})
            outcome = outcome_of(folder, record)
        target.discard()
    copies = record.get(COPIES_OF_ARRAYS, {})
    cleaned = (
        one.replaced(covariance=np.load(folder / copies[one.path.name]))
        for one in held
        if one.path.name in copies
    )
    return replace(outcome, cleaned=tuple(cleaned))


def _fill(
    work: Callable[[Run], None],
    target: Output,
    settings: RunSettings,
    states: dict[Path, InputState],
    out_of_place: frozenset[Antenna] = frozenset(),
) -> dict[str, Any]:
    """Do the work, and return its record."""
    try:
        with Runner(settings) as runner, Run(target, runner, states, out_of_place) as run:
            if target.restarted:
                run.notes.append("settings or inputs changed since the interrupted run, so it started afresh")
            work(run)
            for conclude in run.afterwards:
                conclude()
    except _OutOfPlace as found:
        target.start_afresh()
        return _fill(work, target, settings, states, found.antennas)
    except InputError as error:
        if not (target.resumed or isinstance(error, Resumable)):
            target.discard()
        raise
    run.check_inputs(states)
    names = sorted(path.name for path in run.folder.iterdir() if path.name != RECORD)
    return {"files": names, "notes": run.notes, "failures": run.failures} | run.facts
