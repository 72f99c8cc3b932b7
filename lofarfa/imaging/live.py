"""`image --watch`: both passes at once, for each unit as it arrives."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lofarfa.execution.step import Done, Task
from lofarfa.formats.chunk import Chunk
from lofarfa.imaging import tables
from lofarfa.imaging.epochs import Epoch, find_epochs
from lofarfa.imaging.fits_image import ImageWriter
from lofarfa.imaging.fitting import fit_unit
from lofarfa.imaging.gridding import make_images
from lofarfa.imaging.images import IMAGE_NAMES, SkyImages
from lofarfa.imaging.movie import movie_frame
from lofarfa.imaging.snapshots import write_snapshot
from lofarfa.imaging.summary import caption
from lofarfa.settings.image import MOST_SPAN_S, ImageSettings
from lofarfa.sky import catalogue
from lofarfa.sky.block import Block

_SUMMARY_PIXELS = 500  # across one sky


@dataclass(frozen=True, eq=False)
class LiveResult:
    """A unit's images, or None if it has none, and its rows by the name of their table."""

    epoch: Epoch
    images: SkyImages | None
    rows: dict[str, list[dict[str, Any]]]
    mirrored: bool

    @property
    def caption(self) -> str:
        return caption(self.images) if self.images else ""


@dataclass(frozen=True, eq=False)
class _LiveTask:
    settings: ImageSettings
    epoch: Epoch
    snapshots: Path

    def __call__(self, incoming: Block) -> Done:
        fitted, fits = fit_unit(incoming, self.settings)
        mirrored, images = fitted.votes < 0, None
        if fitted.samples and not mirrored:
            images = make_images(fitted.samples, self.epoch.grid, self.settings)
            for sample in fitted.samples if self.settings.snapshots else ():
                write_snapshot(f"{self.snapshots}/", sample, ImageWriter(self.epoch, self.settings))
        rows = {"sources.ecsv": fitted.sources, "light_curves.ecsv": fitted.light_curves}
        return Done(incoming, fits, LiveResult(self.epoch, images, rows, mirrored))


class LiveImaging:
    """What `--watch` needs of `image`.

    Attributes
    ----------
    newest : the files that `write_newest` writes
    tables : the columns of each table that results have rows for
    cross_hands : whether tasks need those
    imports : heavy modules to load before the first data arrive
    """

    def __init__(self, settings: ImageSettings) -> None:
        catalogue.find_sources(settings.light_curve)  # refuses an unknown one before any work
        self.settings, self.cross_hands = settings, False
        self.newest = (*(f"{name}.fits" for name in IMAGE_NAMES), *(["summary.png"] if settings.plot else []))
        self.tables = {"sources.ecsv": tables.SOURCES, "light_curves.ecsv": tables.LIGHT_CURVES}
        self.imports = ("scipy.linalg", "finufft", "astropy.io.fits", "lofarfa.plots.raster")

    def task(self, unit: Chunk, snapshots: Path) -> Task:
        """It gives a `LiveResult`, and writes any snapshots into that folder."""
        return _LiveTask(
            self.settings, find_epochs([unit], replace(self.settings, span=MOST_SPAN_S))[0], snapshots
        )

    def collect(self, result: LiveResult) -> None:
        """Learn from a result, before later tasks are made."""

    def write_newest(self, folder: Path, result: LiveResult) -> None:
        """Write the files of a result that has images."""
        assert result.images
        ImageWriter(result.epoch, self.settings).write(f"{folder}/", result.images)
        if self.settings.plot:
            frame = movie_frame(result.images, result.epoch.unit, _SUMMARY_PIXELS)
            frame.draw().save(folder / "summary.png", compress_level=1)
