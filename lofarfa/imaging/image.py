"""`lofarfa image`: mask, fit, image."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.calibration.evidence import MIRRORED, UNCONFIRMED
from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Step, Task
from lofarfa.formats import tables
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.names import safe_name, sky_key
from lofarfa.imaging.epochs import Epoch, find_epochs, input_tags
from lofarfa.imaging.factor_file import FactorFile
from lofarfa.imaging.images import SkyImages, combine
from lofarfa.imaging.movie import MOST_FRAMES, Movie
from lofarfa.imaging.task import CURE, Imaged, ImageTask, write_epoch
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.averaging import interval_bounds
from lofarfa.sky.mirror import mirror_message

_SNAPSHOT_BYTES_PER_PIXEL = 3 * 4


def image(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Isolate the bright sources, and image the sky with and without them. Options: `ImageSettings`."""
    settings = ImageSettings.parse(options)
    if settings.watch:
        from lofarfa.imaging.watch import watch

        return watch(inputs, output, settings)
    return run_chain({"image": settings}, inputs, output)


def _movie_moments(chunks: Sequence[Chunk]) -> np.ndarray:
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
    moments = np.concatenate(
        [np.column_stack([s.times_s, np.full(len(s), s.subband_frequencies_hz[0])]) for s in chosen]
    )
    return moments[np.argsort(moments[:, 0])][:: -(-len(moments) // MOST_FRAMES)]


class ImageStep(Step):
    """Adds up the units' images, and writes each epoch as soon as no later unit can reach it."""

    imports = ("h5py",)
    settings: ImageSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: ImageSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        catalogue.find_sources(settings.light_curve)  # refuses an unknown one before any work
        self.average_s = (
            (None if settings.snapshots else 10.0) if settings.average is None else settings.average
        )
        self.epochs = {epoch.name: epoch for epoch in find_epochs(chunks, settings)}
        self.skies = list(dict.fromkeys(epoch.key for epoch in self.epochs.values()))
        self.sums: dict[str, SkyImages] = {}
        self.handedness: Counter[str] = Counter()
        self.unsolved: Counter[str] = Counter()
        self.named: set[str] = set()
        self.written: list[dict[str, Any]] = []
        self.factors: FactorFile | None = None
        self.add_sources = run.table(folder / "sources.ecsv", tables.SOURCES)
        if settings.light_curve:
            self.add_light_curves = run.table(folder / "light_curves.ecsv", tables.LIGHT_CURVES)
        self.movie, self.moments = Movie(), np.empty((0, 2))
        self.tags: dict[Path, str] = {}
        if settings.snapshots:
            (folder / "snapshots").mkdir(exist_ok=True)
            self.moments, self.tags = _movie_moments(chunks), input_tags(chunks)
            run.output.require_space(self._snapshot_bytes(), "lower --size or raise --average")

    def _snapshot_bytes(self) -> int:
        pixels = {epoch.key: epoch.grid.size**2 for epoch in self.epochs.values()}
        return sum(
            (len(interval_bounds(chunk.times_s, chunk.integration_s, self.average_s)) - 1)
            * len(chunk.subband_frequencies_hz)
            * pixels[sky_key(chunk)]
            * _SNAPSHOT_BYTES_PER_PIXEL
            for chunk in self.chunks
        )

    def task(self, unit: Chunk) -> Task:
        key, first_s, last_s = sky_key(unit), unit.times_s[0], unit.times_s[-1]
        epochs = [
            e for e in self.epochs.values() if e.key == key and e.start_s <= last_s and first_s < e.stop_s
        ]
        number = self.skies.index(key)
        prefix = f"{safe_name(unit.array.label)}_{number + 1}_" if len(self.skies) > 1 else ""
        prefix += self.tags.get(unit.path, "")
        moments = self.moments[
            (first_s <= self.moments[:, 0]) & (self.moments[:, 0] <= last_s) & (number == 0)
        ]
        return ImageTask(
            self.settings, self.average_s, epochs, f"{self.folder}/snapshots/{prefix}", moments.tolist()
        )

    def collect(self, unit: Chunk, result: Imaged) -> None:
        for name in [name for name in self.sums if self.epochs[name].stop_s <= unit.times_s[0]]:
            self._write(self.epochs[name], self.sums.pop(name))
        for name, images in result.images.items():
            self.sums[name] = combine(self.sums.get(name), images)
        self.handedness[unit.path.name] += result.handedness
        self.unsolved += result.unsolved
        self.named.update(row["source"] for row in result.sources)
        self.add_sources(result.sources)
        if result.light_curves:
            self.add_light_curves(result.light_curves)
        if result.factors:
            self.factors = self.factors or self.run.enter_context(
                closing(FactorFile(self.folder / "factors.h5"))
            )
            self.factors.append(unit.array, result.factors)
        for frame in result.frames:
            self.movie.add(frame)

    def _write(self, epoch: Epoch, images: SkyImages) -> None:
        folder = self.folder / epoch.name
        folder.mkdir(exist_ok=True)
        write_epoch(folder, epoch, images, self.settings)
        start, end = (frames.iso_time(time_s) for time_s in images.span_s)
        self.written.append(
            {
                "folder": epoch.name or ".",
                "array": images.array.label,
                "start": start,
                "end": end,
                "size": epoch.grid.size,
            }
        )

    def finish(self) -> None:
        # One fit of one file among many that are right is more likely interference than a mirror.
        doubt = -2 if self.handedness.total() > 0 else 0
        if mirrored := [name for name, votes in self.handedness.items() if votes < doubt]:
            raise InputError(mirror_message(mirrored[0], self.settings.conjugate))
        for name, images in self.sums.items():
            self._write(self.epochs[name], images)
        if self.unsolved:
            reason = self.unsolved.most_common(1)[0][0]
            if not self.written and reason == MIRRORED:
                raise InputError(mirror_message(self.chunks[0].path.name, self.settings.conjugate))
            if not self.written:
                check = "check the station, antenna set, subband and time, or " * (reason == UNCONFIRMED)
                raise InputError(f"the data could not be calibrated on the sky ({reason}): {check}{CURE}")
            self.run.notes.append(
                f"{self.unsolved.total()} fits could not be calibrated ({reason}) and are not imaged: {CURE}"
            )
        if not self.written:
            raise InputError("nothing to image: the data are all flagged, or no fit succeeded")
        self.run.facts["images"] = self.written
        if empty := sorted(set(self.epochs) - {entry["folder"] for entry in self.written} - {""}):
            self.run.notes.append(f"no images, for want of usable data: {', '.join(empty)}")
        if self.named <= {"unidentified"} and any(chunk.phase_centre is None for chunk in self.chunks):
            self.run.notes.append(
                "no known source was found: if one is up, check the station, subband and time, "
                "and give raw data --calibrate or --caltable"
            )
        self.movie.save(self.folder / "movie.gif")
