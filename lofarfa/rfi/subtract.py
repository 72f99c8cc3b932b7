"""`lofarfa subtract`: cleaned data, and a record of what was removed."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.journal import fingerprint, size_on_disk
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.runner import Failure
from lofarfa.execution.step import Task
from lofarfa.execution.survey import about
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ms.rows import MSChunk
from lofarfa.formats.ms.update import check_new_column
from lofarfa.formats.xst import StationChunk
from lofarfa.rfi.occupancy import Occupancy, draw_cleaning
from lofarfa.rfi.search import SearchStep
from lofarfa.rfi.subtract_task import (
    Noted,
    Subtracted,
    SubtractTask,
    copy_writer,
    read_change,
    write_column,
    write_copy,
)
from lofarfa.rfi.tables import DETECTIONS, detection_rows
from lofarfa.settings.subtract import SubtractSettings
from lofarfa.sky import catalogue
from lofarfa.sky.model_visibilities import ModelVisibilities, Snapshot

_PRODUCTS = ("emitters.ecsv", "kept.ecsv", "summary.png", "fits.ecsv", "run.yaml")


def subtract(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Remove interference or named sources, and keep the sky. Options: `SubtractSettings`."""
    return run_chain({"subtract": SubtractSettings.parse(options)}, inputs, output)


def copy_names(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each input's own name. Those that share one keep the folders that tell them apart."""
    counts = Counter(path.name.lower() for path in paths)
    alike = [path for path in paths if counts[path.name.lower()] > 1]
    root = Path(os.path.commonpath([os.path.normpath(path.parent) for path in alike] or ["."]))
    return {path: Path(os.path.relpath(path, root) if path in alike else path.name) for path in paths}


class SubtractStep(SearchStep):
    settings: SubtractSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: SubtractSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        words = catalogue.split_names(settings.remove)
        names = [word for word in words if word.strip().lower() != "all"]
        everything, named = len(names) < len(words), catalogue.find_sources(names)
        if both := set(named) & set(self.policy.protect):
            raise InputError(f"{both.pop().name} is given to both --remove and --protect: drop one")
        if not (settings.interference or settings.remove or settings.signatures):
            raise InputError("--no-interference leaves nothing to do: add --remove or --signatures")
        self.policy = replace(
            self.policy,
            interference=settings.interference,
            everything=everything,
            remove=named,
            project=settings.method == "project",
        )
        inputs = {chunk.path: chunk for chunk in chunks}
        self.job = fingerprint((settings.plain(), str(run.output.folder)), [])
        for path, chunk in inputs.items():
            self._check(path, chunk)
        self.names = copy_names(list(inputs))
        if folder == run.folder:
            copies = [] if settings.column else [name.parts[0] for name in self.names.values()]
            run.output.claim([*_PRODUCTS, *copies])
        else:
            run.output.claim([folder.name])
        if not settings.column:
            run.output.require_space(sum(map(size_on_disk, inputs)), "write elsewhere (an MS takes --column)")
        self.work = run.output.work / "changes"
        self.work.mkdir(exist_ok=True)
        self.noted: dict[Path, list[Noted]] = {path: [] for path in inputs}
        self.numbers = {path: number for number, path in enumerate(inputs)}
        # With fewer inputs than workers, writing at the end would leave cores idle.
        self.writes_here = len(inputs) < run.runner.workers and not settings.column
        self.open_copies = run.enter_context(ExitStack())
        self.writers: dict[Path, Callable[[Chunk, ModelVisibilities], None]] = {}
        self.add_removed = run.table(folder / "emitters.ecsv", DETECTIONS)
        self.add_kept = run.table(folder / "kept.ecsv", DETECTIONS)
        self.occupancy = Occupancy([s.times_s for s in chunks], [s.frequencies_hz for s in chunks])
        self.worst: Snapshot | None = None
        self.counts: Counter[str] = Counter()
        self.removed: set[str] = set()

    def _check(self, path: Path, chunk: Chunk) -> None:
        if not isinstance(chunk, MSChunk | StationChunk):
            raise InputError(
                f"subtract writes only MS, XST and ACC files: run `lofarfa convert` on {path.name} first"
            )
        if name := self.settings.column:
            if not isinstance(chunk, MSChunk):
                raise InputError(f"{path.name} is no MS, and has no columns: drop --column to get a copy")
            check_new_column(path, name, chunk.data_column, self.job, overwrite=self.settings.overwrite)

    def _note(self, unit: Chunk) -> Path:
        place = (
            unit.times_s[0],
            unit.frequencies_hz[0],
            unit.polarisations,
            getattr(unit, "runs", unit.slots)[0],
        )
        return self.work / f"{self.numbers[unit.path]}_{fingerprint(place, [])[:24]}.npz"

    def task(self, unit: Chunk) -> Task:
        return SubtractTask(self.search(unit), self._note(unit), self.has_successor)

    def _chart(self, unit: Chunk, flagged: np.ndarray) -> None:
        place = self.occupancy.place(unit.times_s[:, None], unit.frequencies_hz)
        self.occupancy.seen[place] = True
        np.logical_or.at(self.occupancy.flagged, place, flagged)
        self.counts.update(cells=flagged.size, flagged=int(flagged.sum()))

    def collect(self, unit: Chunk, result: Subtracted) -> None:
        self.noted[unit.path].append((unit, self._note(unit)))
        if self.writes_here:
            self._write_noted(unit)
        self._chart(unit, result.flagged)
        for removed, add in ((True, self.add_removed), (False, self.add_kept)):
            if own := [seen for seen in result.detections if seen.removed == removed]:
                add(
                    rows := detection_rows(own, self.linker.link(unit.array, own), str(self.names[unit.path]))
                )
                self.counts["removed" if removed else "kept"] += len(rows)
        for seen in result.detections:
            inside = (
                np.abs(unit.frequencies_hz - seen.frequency_hz)
                <= max(seen.bandwidth_hz, unit.channel_width_hz) / 2
            )
            place = self.occupancy.place(seen.time_s, unit.frequencies_hz[inside])
            if seen.removed:
                self.removed.add(seen.kind)
                np.maximum.at(self.occupancy.removed, place, seen.over_noise)
            else:
                self.occupancy.kept[place] = True
        if result.worst and (self.worst is None or result.worst.loss > self.worst.loss):
            self.worst = result.worst

    def _places(self, path: Path) -> tuple[Path, Path]:
        """Where an input's copy goes, and where it is made."""
        return self.folder / self.names[path], self.work / f"copy{self.numbers[path]}"

    def _write_noted(self, unit: Chunk) -> None:
        if unit.path not in self.writers:
            self.writers[unit.path] = self.open_copies.enter_context(
                copy_writer(unit, *self._places(unit.path))
            )
        for noted in self.noted[unit.path]:
            self.writers[unit.path](noted[0], read_change(*noted))
        self.noted[unit.path].clear()

    def failed(self, unit: Chunk) -> None:
        self.noted[unit.path].append((unit, None))
        if unit.path in self.writers:
            self._write_noted(unit)
        self._chart(unit, np.ones((len(unit), len(unit.frequencies_hz)), bool))

    def _write(self, title: str) -> None:
        """The inputs and the picture, side by side. An input of which no unit succeeded is left out."""
        self.open_copies.close()
        paths = [path for path, noted in self.noted.items() if any(note for _, note in noted)]
        jobs = (
            partial(write_column, self.noted[path], self.settings.column, self.job, self._places(path)[1])
            if self.settings.column
            else partial(write_copy, self.noted[path], *self._places(path))
            for path in paths
        )
        picture = partial(draw_cleaning, self.folder / "summary.png", self.occupancy, self.worst, title)
        *results, drawn = self.run.runner.map([*jobs, picture], len(paths) + 1, "Writing")
        if isinstance(drawn, Failure):
            self.run.failures.append(f"summary.png: {drawn.message}")
        failures = [
            about(path, r.message) for r, path in zip(results, paths, strict=True) if isinstance(r, Failure)
        ]
        if failures and len(failures) == len(paths):
            raise InputError(failures[0])
        self.run.failures += failures

    def finish(self) -> None:
        counts, notes = self.counts, self.run.notes
        title = f"{counts['removed']} detections removed, {counts['kept']} bursts kept"
        self._write(title)
        notes.append(f"{title}: see emitters.ecsv and kept.ecsv")
        if counts["flagged"]:
            notes.append(
                f"{counts['flagged']} of {counts['cells']} matrices could not be cleaned, and are flagged"
            )
        if missed := [source.name for source in self.policy.remove if source.name not in self.removed]:
            notes.append(f"not removed (below the horizon, unseen, or see fits.ecsv): {', '.join(missed)}")
        self.run.facts["subtracted"] = {key: counts[key] for key in ("removed", "kept", "flagged")}
