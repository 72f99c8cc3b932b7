"""`lofarfa locate`: where interference comes from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Done, Task
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.formats.names import safe_name
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.rfi.clean import Cleaning
from lofarfa.rfi.ground_figure import draw_ground
from lofarfa.rfi.ground_map import map_emitters
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.step import CleaningTask, RfiStep
from lofarfa.rfi.tables import (
    DETECTIONS,
    EMITTERS,
    detection_rows,
    emitter_row,
    write_geojson,
    write_ground_map,
)
from lofarfa.settings.subtract import LocateSettings
from lofarfa.sky.array import refuse_tracking
from lofarfa.sky.block import Block

_MOST_DRAWN = 20


def locate(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Find interferers, and give each a position or a bearing. Options: `LocateSettings`."""
    return run_chain({"locate": LocateSettings.parse(options)}, inputs, output)


class LocateTask(CleaningTask):
    def done(self, block: Block, cleaning: Cleaning) -> Done:
        return Done(block, cleaning.fits, [seen for seen in cleaning.detections if seen.removed])


class LocateStep(RfiStep):
    settings: LocateSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: LocateSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        for chunk in chunks:
            refuse_tracking(
                chunk.path.name,
                chunk.tracks,
                "locate needs an all-sky array, such as one station's XST files",
            )
        self.policy = replace(self.policy, precise=True)
        self.imports = ("astropy.io.fits", *PLOT_MODULES * settings.plot)
        self.claim(["emitters.ecsv", "emitters.geojson", "ground_map*.fits", "ground_map*.png"])
        self.add_detections = run.table(folder / "detections.ecsv", DETECTIONS)

    def task(self, unit: Chunk) -> Task:
        return LocateTask(self.policy_for(unit), self.settings)

    def collect(self, unit: Chunk, result: list[Detection]) -> None:
        self.add_detections(detection_rows(result, self.linker.link(unit.array, result), unit.path.name))

    def finish(self) -> None:
        emitters = sorted(self.linker.emitters, key=lambda emitter: -emitter.strongest.over_noise)
        self.run.table(self.folder / "emitters.ecsv", EMITTERS)(emitter_row(emitter) for emitter in emitters)
        write_geojson(self.folder / "emitters.geojson", emitters)
        arrays = distinct_arrays(self.chunks)
        for number, array in enumerate(arrays, 1):
            own = [emitter for emitter in emitters if emitter.array.key == array.key][:_MOST_DRAWN]
            values, axis_m = map_emitters(array, own, self.settings.extent, self.settings.size)
            stem = self.folder / ("ground_map" + f"_{safe_name(array.label)}_{number}" * (len(arrays) > 1))
            write_ground_map(Path(f"{stem}.fits"), values, axis_m, array)
            if self.settings.plot:
                draw_ground(Path(f"{stem}.png"), array, own, values, axis_m)
        waves = [emitter.wave for emitter in emitters]
        near, none = sum(bool(wave and wave.is_near) for wave in waves), waves.count(None)
        self.run.notes.append(
            f"{len(waves)} emitters: {near} with a position, {len(waves) - near - none} with a bearing alone"
            + f", {none} that are no wave or lack gains" * bool(none)
        )
