"""Running one or more stages over an observation, which is read once, unit by unit."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lofarfa.commands.run import Outcome, PathLike, Paths, Run, as_paths, start_run
from lofarfa.commands.survey import about, apart_from_column, files_read, survey
from lofarfa.errors import InputError
from lofarfa.execution.journal import Journal
from lofarfa.execution.runner import Failure
from lofarfa.formats import tables
from lofarfa.formats.inputs import Input, find_inputs
from lofarfa.formats.stretch import Stretch
from lofarfa.sky import frames
from lofarfa.sky.averaging import interval_bounds
from lofarfa.sky.block import Block
from lofarfa.stages.ingest import ingest
from lofarfa.verbs import VERBS, load

# Matrix elements per polarisation that a unit holds, reads and fits, unless one interval has more.
_UNIT_HELD, _UNIT_READ, _UNIT_FITTED = 2**19, 2**21, 2**18
_UNIT_INTERVALS = 32


@dataclass(frozen=True)
class Done:
    """What a step made of a unit: the block for the next step, its rows of fits.ecsv, and all else."""

    block: Block
    fits: list[dict[str, Any]]
    result: Any = None


#: The part of a step that runs on a worker. It must be picklable, as must its result.
Task = Callable[[Block], Done]


class Step(ABC):
    """One stage of a run, as the process that leads the run sees it.

    Units come in order of time. A resumed run calls `collect` for all of them again, but runs only the
    tasks that had not finished: files that tasks write stay, and those that `collect` writes must start anew.

    Attributes
    ----------
    average_s : the time per fit, or None for one integration. Units hold whole intervals of it, but a block
        arrives in finer steps if another stage wants them, so a task averages it (`sky.averaging.average`).
    cross_hands, channels : whether tasks need those, unaveraged
    takes_raw_data : if it is the first step, ingest leaves the units' table unapplied
    has_successor : set by the chain; without one, nothing reads the block that a task returns
    imports : heavy modules that `collect` and `finish` use, loaded while the workers are busy
    """

    average_s: float | None = None
    cross_hands: bool = False
    channels: bool = False
    takes_raw_data: bool = False
    has_successor: bool = False
    imports: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Run, folder: Path, stretches: Sequence[Stretch], settings: Any) -> None:
        self.run, self.folder, self.stretches, self.settings = run, folder, stretches, settings

    @abstractmethod
    def task(self, unit: Stretch) -> Task: ...

    @abstractmethod
    def collect(self, unit: Stretch, result: Any) -> None: ...

    def failed(self, unit: Stretch) -> None:  # noqa: B027
        """Called in place of `collect` for a unit that gave no result."""

    @abstractmethod
    def finish(self) -> None: ...


@dataclass(frozen=True)
class Reading:
    """The finest form of the data that any step of a chain needs."""

    average_s: float | None
    cross_hands: bool
    channels: bool
    raw: bool = False


def _intervals_per_unit(stretch: Stretch, reading: Reading, per_interval: int) -> int:
    size, n_subbands = len(stretch.array) ** 2, len(stretch.subband_frequencies_hz)
    held = per_interval / max(1, round((reading.average_s or 0) / stretch.integration_s))
    limits = (
        _UNIT_HELD
        / (max(1, held) * (len(stretch.frequencies_hz) if reading.channels else n_subbands) * size),
        _UNIT_READ / (per_interval * len(stretch.frequencies_hz) * size),
        _UNIT_FITTED / (n_subbands * size),
        _UNIT_INTERVALS,
    )
    return max(1, int(min(limits)))


def plan_units(
    stretches: Sequence[Stretch], reading: Reading, average_s: float | None
) -> list[tuple[Stretch, int, int]]:
    """Each unit as a stretch and a range of its integrations, in order of time.

    The plan does not depend on the workers, so neither do the results.
    """
    units = []
    for stretch in stretches:
        bounds = interval_bounds(stretch.times_s, stretch.integration_s, average_s)
        n_intervals = len(bounds) - 1
        count = -(-n_intervals // _intervals_per_unit(stretch, reading, int(np.diff(bounds).max())))
        if 1 < count < n_intervals:
            count += count % 2  # equal units in pairs leave no core idle at the end
        edges = bounds[np.arange(count + 1) * n_intervals // count].tolist()
        units += [(stretch, start, stop) for start, stop in itertools.pairwise(edges)]
    return sorted(units, key=lambda unit: unit[0].times_s[unit[1]])


def work(
    unit: Stretch, reading: Reading, tasks: Sequence[Task]
) -> tuple[tuple[str, ...], list[tuple[list, Any]]]:
    """Read a unit and pass it through the tasks. Returns the inputs left out, and each task's products."""
    unit = replace(unit, caltable=None) if reading.raw else unit
    block = ingest(unit, reading.average_s, cross_hands=reading.cross_hands, channels=reading.channels)
    left_out, products = block.left_out, []
    for task in tasks:
        done = task(block)
        block = done.block
        products.append((done.fits, done.result))
    return left_out, products


def _run_units(run: Run, steps: Mapping[str, Step], stretches: Sequence[Stretch]) -> None:
    averages = [step.average_s or 0 for step in steps.values()]
    reading = Reading(
        min(averages),
        any(step.cross_hands for step in steps.values()),
        any(step.channels for step in steps.values()),
        next(iter(steps.values())).takes_raw_data,
    )
    plan = plan_units(stretches, reading, max(averages))
    add_fits = run.table(run.folder / "fits.ecsv", tables.FITS)
    journal = Journal(run.output.work / "units")
    units = (stretch.cut(start, stop) for stretch, start, stop in plan)
    jobs = (partial(work, unit, reading, [step.task(unit) for step in steps.values()]) for unit in units)
    imports = [module for step in steps.values() for module in step.imports]
    results = run.runner.map(
        jobs, len(plan), ", ".join(steps).capitalize(), journal=journal, meanwhile=imports
    )

    left_out: Counter[str] = Counter()
    statuses: Counter[str] = Counter()
    reasons = []
    for result, (stretch, start, stop) in zip(results, plan, strict=True):
        unit = stretch.cut(start, stop)
        if isinstance(result, Failure):
            reasons.append(about(unit.path, result.message))
            run.failures.append(f"{unit}: {result.message}")
            where = {"time": frames.iso_time(unit.times_s[0]), "frequency": float(unit.frequencies_hz.mean())}
            add_fits([where | {"status": f"failed: {result.message}", "input": unit.path.name}])
            for step in steps.values():
                step.failed(unit)
            continue
        left_out.update(result[0])
        for (name, step), (fits, product) in zip(steps.items(), result[1], strict=True):
            add_fits(row | {"stage": name, "input": unit.path.name} for row in fits)
            statuses.update(row["status"] for row in fits)
            step.collect(unit, product)
    if len(reasons) == len(plan):
        raise InputError(reasons[0])

    if journal.reused:
        run.notes.append(f"resumed: {journal.reused} of {len(plan)} units were already done")
    if left_out:
        run.facts["left_out"] = sorted(left_out)
        more = f" and {len(left_out) - 6} more (see run.yaml)" if len(left_out) > 6 else ""
        run.notes.append(f"left out, dead or without data: {', '.join(sorted(left_out)[:6])}{more}")
    if bad := statuses.total() - statuses["ok"]:
        run.notes.append(f"{bad} of {statuses.total()} fits were not used: see the status in fits.ecsv")
    for step in steps.values():
        step.finish()


def run_steps(run: Run, stages: Mapping[str, Any], inputs: Sequence[Input]) -> None:
    """Within a run, pass inputs through stages. Several stages each write into a subfolder."""
    stretches = survey(inputs, run.runner, run.failures, meanwhile=["scipy.linalg", "finufft"])
    steps = {}
    for name, settings in stages.items():
        folder = run.folder / name if len(stages) > 1 else run.folder
        folder.mkdir(exist_ok=True)
        steps[name] = load(VERBS[name].step)(run, folder, stretches, settings)
        steps[name].has_successor = len(steps) < len(stages)
    _run_units(run, steps, stretches)


def run_chain(stages: Mapping[str, Any], inputs: Paths, output: PathLike) -> Outcome:
    """A whole run of stages, given by verb with their settings."""
    paths = as_paths(inputs)
    found = find_inputs(paths, next(iter(stages.values())))
    column = getattr(stages.get("subtract"), "column", None)
    found, files = apart_from_column(found, column) if column else (found, files_read(found))
    with start_run(stages, paths, output, files) as run:
        run_steps(run, stages, found)
    return run.outcome
