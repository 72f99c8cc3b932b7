"""`lofarfa search --watch`: units are mapped as they arrive, and searched once all their subbands are in."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lofarfa.errors import InputError
from lofarfa.execution.plan import Reading
from lofarfa.execution.results import read_table
from lofarfa.execution.run import Outcome, PathLike, Paths, as_paths
from lofarfa.execution.step import Task
from lofarfa.execution.watch import LiveStep, Rows, Status, follow
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ecsv import append_ecsv
from lofarfa.settings.search import SearchSettings
from lofarfa.sky import frames
from lofarfa.sky.array import refuse_tracking
from lofarfa.sky.mirror import mirror_message
from lofarfa.transients import tables
from lofarfa.transients.events import Event
from lofarfa.transients.maps import MapResult, ResidualTask, load_maps, map_size
from lofarfa.transients.report import write_report
from lofarfa.transients.results import NEEDS_DIPOLES, SearchResults
from lofarfa.transients.spans import Mapped, bank_for, scans, span_job
from lofarfa.transients.vetoes import Veto

_UNIT_SAMPLES = 32  # the steady sky is fitted to so many, and they are searched together


def watch(inputs: Paths, output: PathLike, settings: SearchSettings) -> Outcome:
    with TemporaryDirectory(prefix="lofarfa-maps-") as store:
        return follow(_LiveSearchStep(settings, Path(store), as_paths(output)[0]), inputs, output)


class _LiveSearchStep(LiveStep):
    """Maps are kept in `store` for as long as an event could reach back to them."""

    name, in_order, catches_up = "search", True, True

    def __init__(self, settings: SearchSettings, store: Path, output: Path) -> None:
        self.settings, self.store, self.results = settings, store, SearchResults(settings)
        self.unit_s = _UNIT_SAMPLES * (settings.average or 1.0)
        self.reading = Reading(
            settings.average, False, settings.channels, _UNIT_SAMPLES, margin_times=_UNIT_SAMPLES // 2
        )
        self.current, self.imports = (
            ["report.html", "sensitivity.ecsv"],
            ("scipy.linalg", "finufft", "jinja2"),
        )
        self.tables = {"candidates.ecsv": tables.CANDIDATES, "vetoed.ecsv": tables.VETOED}
        self.chunks: dict[Path, Chunk] = {}
        self.searched_s: dict[tuple, float] = {}  # for each array, up to when
        self.output, self.count = output, 0

    @cached_property
    def earlier(self) -> list[dict[str, Any]]:
        """The rows of sensitivity.ecsv from before a restart. Its events join the results."""
        for row in (*self._rows("candidates.ecsv"), *self._rows("vetoed.ecsv")):
            veto, time_s = (
                Veto(row["class"], row["reason"]) if "class" in row else None,
                frames.parse_time(row["time"]),
            )
            direction = frames.direction(row["ra"], row["dec"])
            self.results.events.append(Event({"source": ""} | row, direction, (time_s, time_s), 0.0, veto))
        return self._rows("sensitivity.ecsv")

    def _rows(self, name: str) -> list[dict[str, Any]]:
        table = read_table(self.output / name) if (self.output / name).exists() else ()
        return [{key: row[key].item() for key in row.keys() if row[key] is not np.ma.masked} for row in table]  # noqa: SIM118

    def task(self, unit: Chunk, folder: Path) -> Task:
        self.count += 1
        return ResidualTask(
            self.settings, map_size(unit.array, unit.frequencies_hz.max()), self.store / str(self.count)
        )

    def collect(self, unit: Chunk, fits: Rows, result: MapResult) -> Mapping[str, Rows]:
        refuse_tracking(unit.path.name, unit.tracks, NEEDS_DIPOLES)
        time, hz = frames.iso_time(unit.times_s[-1]), unit.frequencies_hz
        for row in self.earlier:
            if row["start"] < time < row["end"] and hz.min() - 1 < row["frequency"] < hz.max() + 1:
                return {}
        if result.votes < 0:
            raise InputError(mirror_message(unit.path.name, self.settings.conjugate))
        self.results.add_unit(unit, result)
        if not load_maps(result.path):
            raise InputError(f"not searched: {result.problems[0]}")
        self.chunks[result.path] = unit
        # Units come oldest first, so all subbands are in up to the start of this one.
        return self._search(float(unit.times_s[0]))

    def finish(self) -> Mapping[str, Rows]:
        return self._search(np.inf)

    def _search(self, complete_s: float) -> Mapping[str, Rows]:
        """Search what can no longer be part of an event that is still arriving."""
        new, spent = [], []
        for scan in scans(self.results.units):
            step_s, end_s, key = scan[0].sample_s, max(unit.last_s for unit in scan), scan[0].array.key
            reach_s = bank_for(scan, self.settings).reach_s
            first_s = max(self.searched_s.get(key, -np.inf), scan[0].first_s - step_s / 2)
            has_ended = complete_s > end_s + reach_s
            last_s = end_s + step_s / 2 if has_ended else complete_s - reach_s
            if last_s - first_s >= (step_s / 2 if has_ended else _UNIT_SAMPLES * step_s):
                scales, chunks = self.results.scales.solve(), list(self.chunks.values())
                self.searched_s[key] = last_s
                new += self.results.add_findings(
                    span_job(scan, (first_s, last_s), chunks, scales, self.settings)()
                )
            spent += [
                u for u in scan if has_ended or u.last_s < self.searched_s.get(key, -np.inf) - 2 * reach_s
            ]
        self._forget(spent)
        return {
            "candidates.ecsv": [event.row for event in new if not event.veto],
            "vetoed.ecsv": [event.row for event in new if event.veto],
        }

    def _forget(self, spent: Sequence[Mapped]) -> None:
        for unit in spent:
            self.results.units.remove(unit)
            del self.chunks[unit.path]
            for path in (*(maps.path for maps in load_maps(unit.path)), unit.path):
                path.unlink()

    def show(self, folder: Path, result: object, left_out: Sequence[str]) -> None:
        """All is shown with the status."""

    def show_status(self, folder: Path, status: Status) -> None:
        results, scales = self.results, self.results.scales.solve()
        append_ecsv(
            folder / "sensitivity.ecsv", tables.SENSITIVITY, self.earlier + results.coverage.rows(scales)
        )
        write_report(
            folder / "report.html",
            results,
            scales,
            status.failures[::-1],
            running=status.running,
            earlier=self.earlier,
        )
