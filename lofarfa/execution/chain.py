"""Running one or more stages over an observation, which is read once, unit by unit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lofarfa.errors import InputError
from lofarfa.execution.journal import Journal
from lofarfa.execution.plan import Reading, plan_units, work
from lofarfa.execution.run import Outcome, PathLike, Paths, Run, as_paths, start_run
from lofarfa.execution.runner import Failure
from lofarfa.execution.step import Step
from lofarfa.execution.survey import about, apart_from_column, files_read, survey
from lofarfa.execution.tables import FITS
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.inputs import Input, find_inputs
from lofarfa.sky import frames
from lofarfa.verbs import VERBS, load


def _preview(run: Run, step: Step) -> None:
    reading = Reading(None, cross_hands=True, channels=False)
    jobs = [partial(work, chunk, reading, [task]) for chunk, task in step.preview()]
    results = run.runner.map(jobs, len(jobs), "Previewing")
    step.previewed([None if isinstance(result, Failure) else result[1][0][1] for result in results])


def _run_units(run: Run, steps: Mapping[str, Step], chunks: Sequence[Chunk]) -> None:
    averages = [step.average_s or 0 for step in steps.values()]
    reading = Reading(
        min(averages),
        any(step.cross_hands for step in steps.values()),
        any(step.channels for step in steps.values()),
    )
    plan = plan_units(chunks, reading, max(averages))
    add_fits = run.table(run.folder / "fits.ecsv", FITS)
    journal = Journal(run.output.work / "units")
    units = (chunk.cut(start, stop) for chunk, start, stop in plan)
    jobs = (partial(work, unit, reading, [step.task(unit) for step in steps.values()]) for unit in units)
    imports = [module for step in steps.values() for module in step.imports]
    results = run.runner.map(
        jobs, len(plan), ", ".join(steps).capitalize(), journal=journal, meanwhile=imports
    )

    left_out: Counter[str] = Counter()
    statuses: Counter[str] = Counter()
    reasons = []
    for result, (chunk, start, stop) in zip(results, plan, strict=True):
        unit = chunk.cut(start, stop)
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
    chunks = survey(inputs, run.runner, run.failures, meanwhile=["scipy.linalg", "finufft"])
    steps = {}
    for name, settings in stages.items():
        folder = run.folder / name if len(stages) > 1 else run.folder
        folder.mkdir(exist_ok=True)
        steps[name] = load(VERBS[name].step)(run, folder, chunks, settings)
        steps[name].has_successor = len(steps) < len(stages)
    for step in steps.values():
        step.protected = tuple(source for other in steps.values() for source in other.measures)
        _preview(run, step)
    _run_units(run, steps, chunks)


def run_chain(stages: Mapping[str, Any], inputs: Paths, output: PathLike) -> Outcome:
    """A whole run of stages, given by verb with their settings."""
    paths = as_paths(inputs)
    found = find_inputs(paths, next(iter(stages.values())))
    column = getattr(stages.get("subtract"), "column", None)
    found, files = apart_from_column(found, column) if column else (found, files_read(found))
    with start_run(stages, paths, output, files) as run:
        run_steps(run, stages, found)
    return run.outcome
