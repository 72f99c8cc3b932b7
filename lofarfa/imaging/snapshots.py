"""`image --snapshots`: the three images of each fit, and a movie of some of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import printable
from lofarfa.execution.journal import Journal, fingerprint
from lofarfa.execution.run import Run
from lofarfa.execution.runner import Failure
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.names import file_stamp, safe_name, sky_key
from lofarfa.imaging.beams import finished
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.fits_image import ImageWriter, image_names
from lofarfa.imaging.gridding import make_images
from lofarfa.imaging.images import SkyImages
from lofarfa.imaging.movie import MOST_FRAMES, Frame, movie_frame, save_movie
from lofarfa.imaging.scaling import Scalings
from lofarfa.imaging.stored import Stored
from lofarfa.imaging.visibilities import Visibilities
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.averaging import interval_bounds

_JOB_PIXELS = 2**22  # jobs are short, so that the workers finish together


def snapshot_names(settings: ImageSettings) -> list[str]:
    """Patterns of the files, from the output folder."""
    return [f"snapshots/*MHz_{name}.fits" for name in image_names(settings) if settings.snapshots]


def write_snapshot(prefix: str, sample: Visibilities, writer: ImageWriter) -> SkyImages | None:
    """Write one sample's images, if it gives any, to `prefix` + its time and frequency."""
    epoch, settings = writer.epoch, writer.settings
    if images := make_images([sample], epoch.grid.at(sample.array, sample.time_s), settings):
        images = finished(images, epoch, with_beam=settings.beam_corrected)
        writer.write(f"{prefix}{file_stamp(sample.time_s)}_{sample.frequency_hz / 1e6:.4f}MHz_", images)
    return images


@dataclass(frozen=True, eq=False)
class SnapshotJob:
    """Writes the snapshots of a `part` of a unit, and returns those of the movie's (time, frequency) `shown`.

    A resumed run does not write them again, unless it needs them for the movie.
    """

    unit: Stored
    part: slice
    scalings: Scalings
    prefix: str
    shown: Sequence[tuple[float, float]]
    settings: ImageSettings
    journal: Journal
    number: int

    def __call__(self) -> list[Frame]:
        if self.journal.load(self.number):
            return []
        writer, frames = ImageWriter(self.unit.epoch, self.settings), []
        for sample in self.unit.samples(self.unit.load(self.scalings))[self.part]:
            if images := write_snapshot(self.prefix, sample, writer):
                (start_s, stop_s), (low_hz, high_hz) = images.span_s, images.band_hz
                if any(start_s <= time_s < stop_s and low_hz <= hz < high_hz for time_s, hz in self.shown):
                    frames.append(movie_frame(images, self.settings))
        if not frames:
            self.journal.save(self.number, None)
        return frames


class Snapshots:
    """Names the snapshots and picks the movie's, from a run's chunks. Later it writes them."""

    def __init__(
        self,
        run: Run,
        folder: Path,
        chunks: Sequence[Chunk],
        epochs: Sequence[Epoch],
        settings: ImageSettings,
    ) -> None:
        self.run, self.folder, self.settings = run, folder, settings
        self.skies = list(dict.fromkeys(epoch.key for epoch in epochs))
        self.tags = _input_tags(chunks)
        self.shown = _movie_samples(chunks) if settings.plot else np.empty((0, 2))
        pixels = {epoch.key: epoch.grid.size**2 for epoch in epochs}
        n_planes = len(image_names(settings)) * len(settings.stokes)
        n_bytes = 4 * n_planes * _count_pixels(chunks, pixels, settings.interval_s)
        run.output.require_space(n_bytes, "lower --size or raise --average")

    def _prefix(self, unit: Stored) -> str:
        sky = f"{safe_name(unit.label)}_{self.skies.index(unit.epoch.key) + 1}_" * (len(self.skies) > 1)
        return f"{self.folder}/snapshots/{sky}{self.tags.get(unit.input, '')}"

    def _shown(self, unit: Stored) -> list[tuple[float, float]]:
        times_s, is_first_sky = self.shown[:, 0], unit.epoch.key == self.skies[0]
        return self.shown[(unit.span_s[0] <= times_s) & (times_s <= unit.span_s[1]) & is_first_sky].tolist()

    def jobs(self, stored: Mapping[Epoch, Sequence[Stored]], scalings: Scalings) -> list[SnapshotJob]:
        (self.folder / "snapshots").mkdir(exist_ok=True)
        units = [unit for own in stored.values() for unit in own]
        journal = Journal(
            self.run.output.work / f"snapshots-{fingerprint([unit.path for unit in units], [])}"
        )
        jobs: list[SnapshotJob] = []
        for unit in units:
            own = unit.own(scalings), self._prefix(unit), self._shown(unit), self.settings, journal
            step = max(1, _JOB_PIXELS // unit.epoch.grid.size**2)
            for start in range(0, unit.n_samples, step):
                jobs.append(SnapshotJob(unit, slice(start, start + step), *own, len(jobs)))
        return jobs

    def collect(self, results: Iterable[tuple[SnapshotJob, list[Frame] | Failure]]) -> None:
        """Record the failures, and make the movie."""
        frames: list[Frame] = []
        for job, result in results:
            if isinstance(result, Failure):
                self.run.failures.append(f"snapshots of {printable(job.unit.input.name)}: {result.message}")
            else:
                frames += result
        if frames:
            save_movie(self.folder / "movie.gif", frames)


def _count_pixels(chunks: Sequence[Chunk], pixels: Mapping[Any, int], interval_s: float | None) -> int:
    return sum(
        (len(interval_bounds(chunk.times_s, chunk.integration_s, interval_s)) - 1)
        * len(chunk.subband_frequencies_hz)
        * pixels[sky_key(chunk)]
        for chunk in chunks
    )


def _input_tags(chunks: Sequence[Chunk]) -> dict[Path, str]:
    """A distinct tag for each input that shares a sky, a frequency and a time with another."""
    bands: dict[Any, list[Chunk]] = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: chunk.times_s[0]):
        key = sky_key(chunk)
        for frequency_hz in chunk.subband_frequencies_hz.tolist():
            bands[key, round(frequency_hz, -2)].append(chunk)
    alike: set[Path] = set()
    for latest, *others in bands.values():
        for chunk in others:
            if chunk.times_s[0] <= latest.times_s[-1] + 1e-3 and chunk.path != latest.path:
                alike |= {chunk.path, latest.path}
            latest = chunk if chunk.times_s[-1] > latest.times_s[-1] else latest
    return {path: f"{safe_name(path.stem)}_{number}_" for number, path in enumerate(sorted(alike), 1)}


def _movie_samples(chunks: Sequence[Chunk]) -> NDArray[np.float64]:
    """(frame, 2) times spread over the first array's data, each with the frequency nearest to mid-band."""
    own = [chunk for chunk in chunks if sky_key(chunk) == sky_key(chunks[0])]
    middle_hz = np.median([chunk.frequencies_hz.mean() for chunk in own])
    chosen: list[Chunk] = []
    for chunk in sorted(own, key=lambda chunk: abs(chunk.frequencies_hz.mean() - middle_hz)):
        if not any(
            chunk.times_s[0] <= other.times_s[-1] and other.times_s[0] <= chunk.times_s[-1]
            for other in chosen
        ):
            chosen.append(chunk)
    samples = np.concatenate(
        [np.column_stack([s.times_s, np.full(len(s), s.subband_frequencies_hz[0])]) for s in chosen]
    )
    return samples[np.argsort(samples[:, 0])][:: -(-len(samples) // MOST_FRAMES)]
