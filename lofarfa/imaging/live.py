"""`image --watch`: both passes at once, for each unit as it arrives."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lofarfa.calibration.examined import SELF_CALIBRATED, Examination, Examined, check_clock, spread_places
from lofarfa.execution.step import Done, Task
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.imaging.beams import finished
from lofarfa.imaging.epochs import Epoch, find_epochs
from lofarfa.imaging.fits_image import ImageWriter, image_names
from lofarfa.imaging.fitting import Origin, fit_units
from lofarfa.imaging.gridding import make_images
from lofarfa.imaging.images import SkyImages
from lofarfa.imaging.movie import movie_frame
from lofarfa.imaging.rows import Row
from lofarfa.imaging.scaling import ScaleGroup, ScaleLevels, solve_scalings
from lofarfa.imaging.snapshots import write_snapshot
from lofarfa.imaging.summary import caption
from lofarfa.imaging.tables import source_tables
from lofarfa.settings.image import MOST_SPAN_S, ImageSettings
from lofarfa.sky import catalogue
from lofarfa.sky.block import Block

_SUMMARY_PIXELS = 500  # across one sky
_REMEMBERED = 120  # units of each subband: the latest that showed a calibrator set its flux scale


@dataclass(frozen=True, eq=False)
class LiveResult:
    """A unit's images, or None if it has none, and its rows by the name of their table."""

    epoch: Epoch
    images: SkyImages | None
    rows: dict[str, list[Row]]
    levels: Mapping[ScaleGroup, ScaleLevels]
    mirrored: bool
    examined: Examined | None

    @property
    def caption(self) -> str:
        return caption(self.images) if self.images else ""


@dataclass(frozen=True, eq=False)
class _LiveTask:
    settings: ImageSettings
    origin: Origin
    epoch: Epoch
    earlier: Mapping[ScaleGroup, Sequence[ScaleLevels]]
    snapshots: Path
    examination: Examination

    def __call__(self, incoming: Block) -> Done:
        settings, epoch = self.settings, self.epoch
        ((overview, fitted, fits),) = fit_units([incoming], [self.origin], settings, self.examination)
        levels = {subband: [*self.earlier.get(subband, ()), own] for subband, own in overview.levels.items()}
        fitted = fitted.scaled(solve_scalings(levels, settings))
        samples = [] if overview.votes < 0 else list(fitted.samples.values())
        if images := make_images(samples, epoch.grid, settings):
            images = finished(images, epoch, with_beam=settings.beam_corrected)
        for sample in samples if settings.snapshots else ():
            write_snapshot(f"{self.snapshots}/", sample, ImageWriter(epoch, settings))
        return Done(
            incoming,
            fits,
            LiveResult(
                epoch, images, fitted.rows(settings), overview.levels, overview.votes < 0, overview.examined
            ),
        )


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
        catalogue.find_sources(settings.light_curve)  # these two refuse bad settings before any work
        diffuse_sky(settings.sky_model)
        self.settings, self.cross_hands = settings, settings.polarised
        self.newest = (*(f"{name}.fits" for name in image_names(settings)), *["summary.png"] * settings.plot)
        self.tables = source_tables(settings)
        self.imports = ("finufft", "astropy.io.fits", "lofarfa.plots.raster")
        self.levels: dict[ScaleGroup, deque[ScaleLevels]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self.examined: dict[str, deque[Examined]] = defaultdict(lambda: deque(maxlen=SELF_CALIBRATED))

    def task(self, unit: Chunk, snapshots: Path) -> Task:
        """It gives a `LiveResult`, and writes any snapshots into that folder."""
        epoch = find_epochs([unit], replace(self.settings, span=MOST_SPAN_S))[0]
        own_hz = set(unit.subband_frequencies_hz.round(-2).tolist())
        earlier = {
            subband: list(own) for subband, own in self.levels.items() if subband.frequency_hz in own_hz
        }
        examination = Examination(spread_places([unit], 1))
        return _LiveTask(self.settings, Origin.of(unit), epoch, earlier, snapshots, examination)

    def collect(self, unit: Chunk, result: LiveResult) -> None:
        """Learn from a result, before later tasks are made. The latest units may show a wrong clock."""
        if result.examined:
            (latest := self.examined[unit.array.name]).append(result.examined)
            check_clock(unit.array.name, latest)
        for subband, levels in result.levels.items():
            if len(levels.calibrators) and not result.mirrored:
                self.levels[subband].append(levels)

    def write_newest(self, folder: Path, result: LiveResult) -> None:
        """Write the files of a result that has images."""
        assert result.images
        ImageWriter(result.epoch, self.settings).write(f"{folder}/", result.images)
        if self.settings.plot:
            frame = movie_frame(result.images, self.settings, _SUMMARY_PIXELS)
            frame.draw().save(folder / "summary.png", compress_level=1)
