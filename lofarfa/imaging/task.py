"""What a worker does with one unit of `lofarfa image`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.blocks import self_calibrate
from lofarfa.execution.step import Done
from lofarfa.formats.names import file_stamp
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.fits_image import write_images
from lofarfa.imaging.gridding import StokesI, brightness, image, stokes_i
from lofarfa.imaging.images import SkyImages
from lofarfa.imaging.movie import Frame, movie_frame
from lofarfa.imaging.sources import name_sources
from lofarfa.imaging.summary import draw_summary
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block
from lofarfa.sky.separate import Separation, fit_row, separate

CURE = "give --caltable, or --no-calibrate to image the data as they are"


@dataclass
class Imaged:
    """A unit's products: its share of each epoch's images, table rows, stored fits and movie frames."""

    images: dict[str, SkyImages]
    sources: list[dict[str, Any]]
    handedness: int
    factors: dict[str, NDArray]
    light_curves: list[dict[str, Any]]
    frames: list[Frame] = field(default_factory=list)
    unsolved: Counter[str] = field(default_factory=Counter)  # why self-calibrations failed


def _factor_columns(block: Block, separations: Sequence[Separation]) -> dict[str, NDArray]:
    times, channels, hands = np.array([separation.place for separation in separations]).T
    counts = np.array([separation.loadings.shape[1] for separation in separations])
    loadings = np.zeros((len(counts), len(block.array), max(1, counts.max())), np.complex64)
    for stored, separation, count in zip(loadings, separations, counts, strict=True):
        stored[:, :count] = separation.loadings
    return {
        "time_mjd_s": block.times_s[times],
        "frequency_hz": block.frequencies_hz[channels],
        "polarisation": np.array(block.polarisations, "S2")[hands],
        "n_factors": counts,
        "loadings": loadings,
        "noise": np.array([separation.fit.noise for separation in separations], np.complex64),
    }


def _light_curve_rows(
    block: Block, sample: StokesI, sources: tuple[catalogue.Source, ...]
) -> list[dict[str, Any]]:
    time_s = block.times_s[sample.time]
    directions = catalogue.directions(time_s, sources)
    elevations = frames.azimuth_elevation(directions @ block.array.icrs_to_enu(time_s).T)[1]
    where = {"time": frames.iso_time(time_s), "frequency": float(block.frequencies_hz[sample.channel])}
    return [
        where
        | {"source": source.name, "elevation": round(float(elevation), 2)}
        | ({"before": data, "sources": model, "residual": data - model} if elevation > 0 else {})
        for source, elevation, (data, model) in zip(
            sources, elevations, brightness(block, sample, directions).T.tolist(), strict=True
        )
    ]


@dataclass(frozen=True, eq=False)
class ImageTask:
    """`epochs` are those that the unit reaches into.

    Snapshots go to `snapshot_prefix` + their time and frequency; the movie shows those at the times and
    frequencies of `movie_moments`.
    """

    settings: ImageSettings
    average_s: float | None
    epochs: Sequence[Epoch]
    snapshot_prefix: str = ""
    movie_moments: Sequence[tuple[float, float]] = ()

    def __call__(self, incoming: Block) -> Done:
        settings = self.settings
        block, unsolved = self._calibrated(incoming)
        separations = list(separate(block, settings))
        good = [separation for separation in separations if separation.good]
        samples = list(stokes_i(block, good))
        followed = catalogue.find_sources(settings.light_curve)
        result = Imaged(
            {},
            *name_sources(block, good),
            _factor_columns(block, good) if good else {},
            [row for sample in samples if followed for row in _light_curve_rows(block, sample, followed)],
        )
        for epoch in self.epochs:
            if own := [
                sample for sample in samples if epoch.start_s <= block.times_s[sample.time] < epoch.stop_s
            ]:
                result.images[epoch.name] = image(
                    block, own, epoch.grid, uniform=settings.weighting == "uniform"
                )
                for sample in own if settings.snapshots else ():
                    result.frames += self._snapshot(block, sample, epoch)
        result.unsolved.update(row["status"] for row in unsolved)
        rows = [row | {"status": f"not calibrated: {row['status']}; {CURE}"} for row in unsolved]
        return Done(incoming, rows + [fit_row(block, separation) for separation in separations], result)

    def _calibrated(self, incoming: Block) -> tuple[Block, list[dict[str, Any]]]:
        """The averaged block, self-calibrated if that is wanted, and the rows of what could not be."""
        block, wanted = average(incoming.parallel_hands(), self.average_s), self.settings.calibrate
        if not (wanted or (wanted is None and not block.calibrated)):
            return block, []
        return self_calibrate(block, self.settings.mask)

    def _snapshot(self, block: Block, sample: StokesI, epoch: Epoch) -> list[Frame]:
        time_s, frequency_hz = block.times_s[sample.time], block.frequencies_hz[sample.channel]
        grid = (
            epoch.grid
            if block.phase_centre is not None
            else replace(epoch.grid, centre=block.array.icrs_to_enu(time_s)[2])
        )
        images = image(block, [sample], grid, uniform=self.settings.weighting == "uniform")
        prefix = Path(f"{self.snapshot_prefix}{file_stamp(time_s)}_{frequency_hz / 1e6:.4f}MHz_")
        write_images(prefix, images, in_jansky=epoch.in_jansky, weighting=self.settings.weighting)
        shown = any(
            images.span_s[0] <= moment_s < images.span_s[1]
            and images.band_hz[0] <= moment_hz < images.band_hz[1]
            for moment_s, moment_hz in self.movie_moments
        )
        return [movie_frame(images)] if shown else []


def write_epoch(folder: Path, epoch: Epoch, images: SkyImages, settings: ImageSettings) -> None:
    """The three FITS images and summary.png."""
    write_images(f"{folder}/", images, in_jansky=epoch.in_jansky, weighting=settings.weighting)
    draw_summary(folder / "summary.png", images, "Jy/beam" if epoch.in_jansky else "data units per beam")
