"""`lofarfa search`: map what changes in each unit, then search the maps of all subbands together."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.journal import fingerprint
from lofarfa.execution.plan import find_series
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.runner import Failure
from lofarfa.execution.step import Step, Task
from lofarfa.formats.chunk import Chunk
from lofarfa.settings.search import SearchSettings
from lofarfa.sky import frames
from lofarfa.sky.array import refuse_tracking
from lofarfa.transients import tables
from lofarfa.transients.maps import (
    MARGINS_PER_UNIT,
    TOO_SHORT,
    MapResult,
    ResidualTask,
    map_size,
    samples_per_unit,
)
from lofarfa.transients.report import write_report
from lofarfa.transients.results import NEEDS_DIPOLES, SearchResults
from lofarfa.transients.spans import plan_spans, sample_s, span_job


def search(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Search blindly for transients. Options: `SearchSettings`. The pipeline is `SearchStep`."""
    settings = SearchSettings.parse(options)
    if settings.watch:
        from lofarfa.transients.watch import watch

        return watch(inputs, output, settings)
    return run_chain({"search": settings}, inputs, output)


class SearchStep(Step):
    """Workers map each unit (`maps.ResidualTask`); `finish` then searches spans (`events.SpanJob`)."""

    settings: SearchSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: SearchSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        self.top_hz: dict[tuple, float] = {}
        for chunk in chunks:
            refuse_tracking(chunk.path.name, chunk.tracks, NEEDS_DIPOLES)
            self.top_hz[chunk.array.key] = max(
                self.top_hz.get(chunk.array.key, 0), chunk.frequencies_hz.max()
            )
        if all(len(series.times_s) < 2 for series in find_series(chunks).values()):
            raise InputError(f"nothing could be searched: {TOO_SHORT}")
        self.average_s, self.channels = settings.average, settings.channels
        self.least_times = max(
            samples_per_unit(chunk.array) * round(sample_s(chunk, settings) / chunk.integration_s)
            for chunk in chunks
        )
        self.margin_times = self.least_times // MARGINS_PER_UNIT
        self.imports = ("jinja2",)  # not Matplotlib: most searches have no candidate to draw
        self.claim(["candidates.ecsv", "vetoed.ecsv", "sensitivity.ecsv", "report.html"])
        self.store = run.output.work / "maps"
        self.store.mkdir(exist_ok=True)
        self.results = SearchResults(settings)

    def task(self, unit: Chunk) -> Task:
        where = (
            unit.path,
            unit.slots[0],
            unit.times_s[0],
            unit.frequencies_hz.tolist(),
            unit.array.antenna_names,
        )
        size = map_size(unit.array, self.top_hz[unit.array.key])
        return ResidualTask(
            self.settings, size, self.store / fingerprint(where, []), "subtract" in self.follows
        )

    def collect(self, unit: Chunk, result: MapResult) -> None:
        self.results.add_unit(unit, result)

    def finish(self) -> None:
        results, run = self.results, self.run
        results.votes.refuse_mirrored(self.settings.conjugate)
        if not results.units:
            raise InputError(f"nothing could be searched: {results.commonest_problem()}")
        scales, spans = results.scales.solve(), plan_spans(results.units, self.settings)
        jobs = (span_job(scan, own_s, self.chunks, scales, self.settings) for scan, own_s in spans)
        for findings, (_, own_s) in zip(run.runner.map(jobs, len(spans), "Searching"), spans, strict=True):
            if isinstance(findings, Failure):
                run.failures.append(f"the search from {frames.iso_time(own_s[0])} on: {findings.message}")
            else:
                results.add_findings(findings)
        if not results.coverage.trials:
            raise InputError(run.failures[-1])
        run.table(self.folder / "candidates.ecsv", tables.CANDIDATES)(event.row for event in results.ranked())
        run.table(self.folder / "vetoed.ecsv", tables.VETOED)(event.row for event in results.vetoed())
        run.table(self.folder / "sensitivity.ecsv", tables.SENSITIVITY)(results.coverage.rows(scales))
        write_report(self.folder / "report.html", results, scales, run.failures)
        run.facts["search"] = results.coverage.summary()
        run.notes += results.notes(scales)
