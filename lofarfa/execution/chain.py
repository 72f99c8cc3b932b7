"""Running one or more stages over an observation, which is read once, unit by unit."""

import csv
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError, printable
from lofarfa.execution.inputs import Found, as_inputs, gather
from lofarfa.execution.journal import Journal
from lofarfa.execution.plan import Neighbours, Reading, Unit, group_units, plan_units, work, work_together
from lofarfa.execution.run import Outcome, PathLike, Paths, Run, carry_out
from lofarfa.execution.runner import Failure, Job
from lofarfa.execution.step import Done, FitKey, Step, Taking, Task
from lofarfa.execution.survey import about, apart_from_column, files_read, has_data, survey, unusable_message
from lofarfa.execution.tables import FITS
from lofarfa.formats.chunk import Chunk
from lofarfa.sky import frames
from lofarfa.sky.block import Block
from lofarfa.verbs import VERBS, load


def run_chain(stages: Mapping[str, Any], inputs: Paths, output: PathLike) -> Outcome:
    """A whole run of stages, given by verb with their settings."""
    paths = as_inputs(inputs)
    found = gather(paths, next(iter(stages.values())))
    files = files_read(found)
    for name, settings in stages.items():
        if column := load(VERBS[name].step).new_column(settings):
            found, files = apart_from_column(found, column)
    return carry_out(partial(run_steps, stages=stages, inputs=found), stages, paths, output, files)


def run_steps(run: Run, stages: Mapping[str, Any], inputs: Sequence[Found]) -> None:
    """Within a run, pass inputs through stages. Several stages each write into a subfolder."""
    needed = [module for name in stages for module in load(VERBS[name].step).task_imports]
    chunks = survey(inputs, run.runner, run.failures, meanwhile=needed, notes=run.notes)
    tally = _Tally(run)
    steps: dict[str, Step] = {}
    for name, settings in stages.items():
        folder = run.folder / name if len(stages) > 1 else run.folder
        folder.mkdir(exist_ok=True)
        steps[name] = load(VERBS[name].step)(run, folder, chunks, settings)
        steps[name].precedes = tuple(stages)[len(steps) :]
        steps[name].follows = tuple(steps)[:-1]
    for module in needed:
        import_module(module)
    for step in steps.values():
        step.protected = tuple(source for other in steps.values() for source in other.measures)
        _preview(run, step)

    for unit, result in _work_through(run, steps, chunks):
        if isinstance(result, Failure):
            tally.add_failure(unit, result.message)
            for step in steps.values():
                step.failed(unit)
            continue
        left_out, ((_, is_filled), *made) = result
        tally.add_unit(unit, left_out, is_filled)
        for (name, step), (fits, product) in zip(steps.items(), made, strict=True):
            tally.add_fits(unit, name, fits)
            step.collect(unit, product)
    tally.conclude(chunks)
    for step in steps.values():
        step.review()
    for name, step in steps.items():
        step.finish()
        tally.reject(name, step.rejected)
    tally.note_fits()


def _preview(run: Run, step: Step) -> None:
    reading = Reading(None, cross_hands=True, channels=False)
    jobs = [partial(work, chunk, reading, [task]) for chunk, task in step.preview()]
    results = run.runner.map(jobs, len(jobs), "Previewing") if jobs else ()
    step.previewed([None if isinstance(result, Failure) else result[1][0][1] for result in results])


def _look_for_data(block: Block) -> Done:
    return Done(block, [], has_data(block))


def _task(step: Step, unit: Chunk) -> Task:
    return Taking(step.task(unit), step.takes) if step.takes else step.task(unit)


def _work_through(
    run: Run, steps: Mapping[str, Step], chunks: Sequence[Chunk]
) -> Iterator[tuple[Chunk, Any]]:
    """Each unit, with what `work` made of it on a worker, or its `Failure`."""
    averages = [step.average_s or 0 for step in steps.values()]
    reading = Reading(
        min(averages),
        any(step.cross_hands or step.spectra for step in steps.values()),
        any(step.channels for step in steps.values()),
        max(step.least_times for step in steps.values()),
        any(step.spectra for step in steps.values()),
        max(step.margin_times for step in steps.values()),
    )
    plan, neighbours = plan_units(chunks, reading, max(averages)), Neighbours(chunks, reading)

    def job(units: Sequence[Unit]) -> Job:
        cuts = [chunk.cut(start, stop) for chunk, start, stop in units]
        tasks = ([_look_for_data, *(_task(step, cut) for step in steps.values())] for cut in cuts)
        return partial(work_together, reading, list(zip(cuts, tasks, map(neighbours.of, cuts), strict=True)))

    groups, journal, label = (
        group_units(plan),
        Journal(run.output.work / "units"),
        ", ".join(steps).capitalize(),
    )
    imports = [module for step in steps.values() for module in step.imports]
    results = run.runner.map(map(job, groups), len(groups), label, journal=journal, meanwhile=imports)
    for result, units in zip(results, groups, strict=True):
        if isinstance(result, Failure):  # only the unit that is to blame may fail
            alone = (
                run.runner.map((job([unit]) for unit in units), len(units)) if len(units) > 1 else [result]
            )
            result = [one if isinstance(one, Failure) else one[0] for one in alone]
        for own, (chunk, start, stop) in zip(result, units, strict=True):
            yield chunk.cut(start, stop), own
    if reused := sum(len(groups[number]) for number in journal.reused):
        run.notes.append(f"resumed: {reused} of {len(plan)} units were already done")


class _Tally:
    """How the units fared: fits.ecsv, and the run's failures and notes."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.add_rows = run.table(run.folder / "fits.ecsv", FITS)
        self.left_out: set[str] = set()
        self.statuses: Counter[str] = Counter()
        self.is_filled: dict[Path, bool] = {}
        self.reasons: list[str] = []
        self.outliers = 0

    def add_failure(self, unit: Chunk, message: str) -> None:
        self.reasons.append(about(unit.path, message))
        self.run.failures.append(f"{unit}: {message}")
        self.run.spoiled.add(unit.path)
        where = {"time": frames.iso_time(unit.times_s[0]), "frequency": float(unit.frequencies_hz.mean())}
        self.add_rows([where | {"status": f"failed: {message}", "input": printable(unit.path.name)}])

    def add_unit(self, unit: Chunk, left_out: Sequence[str], is_filled: bool) -> None:
        self.left_out.update(left_out)
        self.is_filled[unit.path] = is_filled or self.is_filled.get(unit.path, False)

    def add_fits(self, unit: Chunk, stage: str, fits: Sequence[dict[str, Any]]) -> None:
        self.add_rows(row | {"stage": stage, "input": printable(unit.path.name)} for row in fits)
        self.statuses.update(row["status"] for row in fits)
        self.outliers += sum(row.get("outliers") or 0 for row in fits)

    def conclude(self, chunks: Sequence[Chunk]) -> None:
        """An input without usable data has failed, and a run without any is an error."""
        run, left_out = self.run, sorted(self.left_out)
        empty = [path for path, filled in self.is_filled.items() if not (filled or path in run.spoiled)]
        if not any(self.is_filled.values()):
            raise InputError(self.reasons[0] if self.reasons else unusable_message(empty[0], chunks))
        run.failures += [unusable_message(path, chunks) for path in empty]
        run.spoiled.update(empty)
        if left_out:
            run.facts["left_out"] = left_out
            more = f" and {len(left_out) - 6} more (see run.yaml)" if len(left_out) > 6 else ""
            excluded = ", excluded" * any(chunk.excluded is not None for chunk in chunks)
            run.notes.append(f"left out, dead{excluded} or without data: {', '.join(left_out[:6])}{more}")

    def reject(self, stage: str, statuses: Mapping[FitKey, str]) -> None:
        """Rewrite fits.ecsv, row by row."""
        if not statuses:
            return
        path = self.run.folder / "fits.ecsv"
        with path.replace(self.run.output.work / "fits.ecsv").open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(line for line in file if not line.startswith("#"))
            self.run.table(path, FITS)(self._rejected(row, stage, statuses) for row in rows)

    def _rejected(self, row: dict[str, Any], stage: str, statuses: Mapping[FitKey, str]) -> dict[str, Any]:
        key = row["time"], float(row["frequency"]), row["polarisation"]
        if row["stage"] == stage and key in statuses:
            self.statuses.subtract([row["status"]])
            self.statuses.update([statuses[key]])
            row["status"] = statuses[key]
        return row

    def note_fits(self) -> None:
        run, statuses = self.run, self.statuses
        if self.outliers:
            run.notes.append(f"corrupt samples left out: {self.outliers} (see fits.ecsv)")
        if bad := statuses.total() - statuses["ok"]:
            run.notes.append(f"{bad} of {statuses.total()} fits were not used: see the status in fits.ecsv")
