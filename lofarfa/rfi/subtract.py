"""`lofarfa subtract`: cleaned data, and a record of what was removed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Done, Task
from lofarfa.execution.write_back import WriteBack
from lofarfa.factor.whitening import SKY_CORRELATION
from lofarfa.formats.chunk import Chunk
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.rfi.classify import RFI_CLASSES
from lofarfa.rfi.clean import Cleaning
from lofarfa.rfi.coincidence import Coincidence, Waiting, give_back, may_be_pulse
from lofarfa.rfi.step import CleaningTask, RfiStep
from lofarfa.rfi.summary import Occupancy, draw_summary
from lofarfa.rfi.tables import DETECTIONS, detection_rows
from lofarfa.settings.subtract import SubtractSettings
from lofarfa.sky import catalogue
from lofarfa.sky.block import Block
from lofarfa.sky.model_visibilities import BeforeAndAfter

_SUSPECT_ODDS = 3.0  # for RFI, from which what stays in doubt makes a copy contaminated


def subtract(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Remove interference or named sources, and keep the sky. Options: `SubtractSettings`."""
    return run_chain({"subtract": SubtractSettings.parse(options)}, inputs, output)


@dataclass(frozen=True, eq=False)
class SubtractTask(CleaningTask):
    precedes: tuple[str, ...]  # the verbs that get the cleaned block

    def done(self, block: Block, cleaning: Cleaning) -> Done:
        change = cleaning.change
        if "search" in self.precedes and not self.policy.bursts:
            # It sees all subbands, and so can tell a polarised pulse from a reflection.
            change = replace(change, left=change.left.copy())
            for seen in filter(may_be_pulse, cleaning.detections):
                give_back(change, block.times_s, block.spectra or block, seen, self.policy)
        block = change.applied(block) if self.precedes else block
        return Done(block, cleaning.fits, replace(cleaning, fits=[]))


class SubtractStep(RfiStep):
    settings: SubtractSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: SubtractSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        words = catalogue.split_names(settings.remove)
        names = [word for word in words if word.strip().lower() != "all"]
        everything, named = len(names) < len(words), catalogue.find_sources(names)
        if both := set(named) & set(self.policy.protect):
            raise InputError(f"{both.pop().name} is given to both --remove and --protect: drop one")
        if not (settings.interference or settings.remove or settings.signatures or settings.remove_bursts):
            raise InputError("--no-interference leaves nothing to do: add --remove or --signatures")
        self.policy = replace(
            self.policy,
            interference=settings.interference,
            everything=everything,
            bursts=settings.remove_bursts,
            remove=named,
            project=settings.method == "project",
            draws=settings.plot,
        )
        self.claim(["summary.png"] * settings.plot)
        self.imports = PLOT_MODULES * settings.plot
        self.write_back = WriteBack(self, settings.column)
        self.add_removed = run.table(folder / "emitters.ecsv", DETECTIONS)
        self.add_kept = run.table(folder / "kept.ecsv", DETECTIONS)
        self.occupancy = Occupancy([s.times_s for s in chunks], [s.frequencies_hz for s in chunks])
        self.worst: BeforeAndAfter | None = None
        self.counts: Counter[str] = Counter()
        self.removed: set[str] = set()
        self.contaminated: dict[str, float] = {}
        self.coincidence = Coincidence(self.policy)

    @classmethod
    def new_column(cls, settings: SubtractSettings) -> str | None:
        return settings.column

    def task(self, unit: Chunk) -> Task:
        return SubtractTask(self.policy_for(unit), self.settings, self.precedes)

    def _chart(self, unit: Chunk, flagged: np.ndarray) -> None:
        place = self.occupancy.place(unit.times_s[:, None], unit.frequencies_hz)
        self.occupancy.seen[place] = True
        np.logical_or.at(self.occupancy.flagged, place, flagged)
        self.counts.update(samples=flagged.size, flagged=int(flagged.sum()))

    def collect(self, unit: Chunk, result: Cleaning) -> None:
        change = result.change
        self._chart(unit, change.flagged)
        self.counts.update(inputs=len(change.flagged_inputs), visibilities=len(change.flagged_samples))
        if result.worst and (self.worst is None or result.worst.loss > self.worst.loss):
            self.worst = result.worst
        waits = not self.policy.bursts and any(map(may_be_pulse, result.detections))
        if not waits:
            self.write_back.add(unit, change if change.touched.any() else None)
        groups = self.linker.link(unit.array, result.detections)
        for item in self.coincidence.add(Waiting(unit, result.detections, groups, change if waits else None)):
            self._record(item)

    def _record(self, item: Waiting) -> None:
        """Write a unit's detections, now that their classes are final."""
        unit, name = item.unit, str(self.write_back.names[item.unit.path])
        if item.change:
            self.write_back.add(unit, item.change)
        for removed, add in ((True, self.add_removed), (False, self.add_kept)):
            own = [number for number, seen in enumerate(item.detections) if seen.removed == removed]
            if rows := detection_rows([item.detections[n] for n in own], [item.groups[n] for n in own], name):
                add(rows)
                self.counts["removed" if removed else "kept"] += len(rows)
                self.counts["doubtful"] += sum(row["class"] == "doubtful" and not removed for row in rows)
        for seen in item.detections:
            place = self.occupancy.place(seen.time_s, unit.frequencies_hz[seen.channels_of(unit)])
            if seen.removed:
                self.removed.add(seen.kind)
                np.maximum.at(self.occupancy.removed, place, seen.over_noise)
            else:
                self.occupancy.kept[place] = True
            may_be_rfi = seen.kind in RFI_CLASSES or (seen.kind == "doubtful" and seen.odds > _SUSPECT_ODDS)
            if may_be_rfi and seen.left > SKY_CORRELATION:
                self.contaminated[name] = max(seen.left, self.contaminated.get(name, 0))

    def failed(self, unit: Chunk) -> None:
        self._chart(unit, np.ones((len(unit), len(unit.frequencies_hz)), bool))

    def finish(self) -> None:
        counts, notes = self.counts, self.run.notes
        for item in self.coincidence.release():
            self._record(item)
        title = f"{counts['removed']} detections removed, {counts['kept']} kept"
        title += f", of which {counts['doubtful']} are in doubt" * bool(counts["doubtful"])
        if self.settings.plot:
            picture = partial(draw_summary, self.folder / "summary.png", self.occupancy, self.worst, title)
            self.run.later("summary.png", picture)
        self.write_back.finish()
        notes.append(f"{title}: see emitters.ecsv and kept.ecsv")
        if self.contaminated:
            worst = max(self.contaminated, key=self.contaminated.__getitem__)
            others = f" (and so are {len(self.contaminated) - 1} more: see run.yaml)" * (
                len(self.contaminated) > 1
            )
            level = 10 * np.log10(self.contaminated[worst])
            notes.append(f"{worst} is still contaminated, at up to {level:.0f} dB over the noise{others}")
            self.run.facts["contaminated"] = sorted(self.contaminated)
        if counts["flagged"]:
            notes.append(
                f"{counts['flagged']} of {counts['samples']} matrices could not be cleaned, and are flagged"
            )
        if counts["visibilities"]:
            notes.append(f"corrupt visibilities that are flagged: {counts['visibilities']}")
        if counts["inputs"]:
            notes.append(
                f"an input whose gain jumped is flagged in {counts['inputs']} time–frequency samples"
            )
        if missed := [source.name for source in self.policy.remove if source.name not in self.removed]:
            notes.append(f"not removed (below the horizon, unseen, or see fits.ecsv): {', '.join(missed)}")
        self.run.facts["subtracted"] = {key: counts[key] for key in ("removed", "kept", "flagged")}
