"""`lofarfa image --watch`: keep the newest images and a status page current."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError, printable
from lofarfa.execution.plan import Reading
from lofarfa.execution.run import Outcome, PathLike, Paths, as_paths
from lofarfa.execution.step import Task
from lofarfa.execution.watch import LiveStep, Rows, Status, follow
from lofarfa.formats.chunk import Chunk
from lofarfa.imaging.live import LiveImaging, LiveResult
from lofarfa.imaging.snapshots import snapshot_names
from lofarfa.plots.pages import render
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.mirror import mirror_message


def watch(inputs: Paths, output: PathLike, settings: ImageSettings) -> Outcome:
    return follow(_LiveImageStep(as_paths(inputs), settings), inputs, output)


class _LiveImageStep(LiveStep):
    name = "image"

    def __init__(self, paths: Sequence[Path], settings: ImageSettings) -> None:
        self.settings, self.live = settings, LiveImaging(settings)
        self.reading = Reading(settings.interval_s, self.live.cross_hands, channels=False)
        self.catches_up = bool(settings.snapshots or settings.light_curve)
        self.current = [*self.live.newest, "status.html"]
        self.tables, self.imports = self.live.tables, self.live.imports
        self.patterns = snapshot_names(settings)
        self.page: dict[str, Any] = {"inputs": [path.name for path in paths], "caption": ""}

    def task(self, unit: Chunk, folder: Path) -> Task:
        (folder / "snapshots").mkdir()
        return self.live.task(unit, folder / "snapshots")

    def collect(self, unit: Chunk, fits: Rows, result: LiveResult) -> Mapping[str, Rows]:
        self.live.collect(unit, result)
        if result.mirrored:
            raise InputError(mirror_message(unit.path.name, self.settings.conjugate))
        if not result.images:
            raise InputError(f"not imaged: {fits[0]['status'] if fits else 'no data'}")
        return result.rows

    def show(self, folder: Path, result: LiveResult, left_out: Sequence[str]) -> None:
        self.live.write_newest(folder, result)
        sources = result.rows["sources.ecsv"][:24]
        self.page |= {"caption": result.caption, "sources": sources, "left_out": left_out}

    def show_status(self, folder: Path, status: Status) -> None:
        page = render(
            "status.html",
            **self.page,
            now=f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}",
            running=status.running,
            imaged=status.done,
            skipped=status.skipped,
            problems=status.failures[::-1],
        )
        (folder / "status.html").write_text(printable(page), encoding="utf-8")
