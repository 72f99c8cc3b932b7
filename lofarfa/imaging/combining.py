"""The second pass of `image`: scale the fitted units, image each epoch, and list the sources."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lofarfa.execution.run import Run
from lofarfa.execution.runner import Failure
from lofarfa.imaging.beams import finished
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.fits_image import ImageWriter
from lofarfa.imaging.gridding import BATCH_BASELINES, Gridder
from lofarfa.imaging.images import SkyImages, combine
from lofarfa.imaging.rows import Row
from lofarfa.imaging.scaling import Scalings
from lofarfa.imaging.stored import Stored
from lofarfa.imaging.summary import draw_summary, thumbnail
from lofarfa.plots.sky import Panel
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import frames

_MOST_SHARES = 64  # into which the work is cut, beyond one for each epoch
_MOST_SHARE_UNITS = 512  # whose rows are held at once


class Written(NamedTuple):
    """An epoch that has its files: its entry in run.yaml, and its picture and unit for the overview."""

    entry: dict[str, Any]
    thumbnail: Panel | None
    unit: str


@dataclass
class _Part:
    """What a share gives: its rows by table, and its images by channel unless it has written them."""

    rows: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    channels: dict[int, SkyImages] = field(default_factory=dict)
    written: Written | None = None


@dataclass(frozen=True, eq=False)
class _Share:
    """A job on some units of an epoch. If those are all, it also writes the epoch."""

    units: Sequence[Stored]
    scalings: Scalings
    is_whole: bool
    folder: Path
    work: Path
    settings: ImageSettings

    @property
    def epoch(self) -> Epoch:
        return self.units[0].epoch

    def _gridder(self) -> Gridder:
        if not self.settings.deconvolve:
            return Gridder(self.epoch.grid, self.settings)
        from lofarfa.mapping.restore import Deconvolution

        return Gridder(self.epoch.grid, self.settings, Deconvolution(self.work))

    def __call__(self) -> _Part:
        part, gridders = _Part(), defaultdict[int, Gridder](self._gridder)
        for unit in self.units:
            fitted = unit.load(self.scalings)
            for sample in unit.samples(fitted):
                gridders[self.epoch.channel(sample.frequency_hz)].add(sample)
            for name, rows in fitted.rows(self.settings).items() if unit.is_first else ():
                part.rows[name] += rows
        part.channels = {number: images for number, one in gridders.items() if (images := one.images())}
        return _Part(part.rows, written=self.write(part.channels)) if self.is_whole else part

    def write(self, channels: Mapping[int, SkyImages]) -> Written | None:
        if not channels:
            return None
        epoch, settings, folder = self.epoch, self.settings, self.folder / self.epoch.name
        folder.mkdir(exist_ok=True)
        channels = {number: finished(channels[number], epoch, with_beam=True) for number in sorted(channels)}
        writer = ImageWriter(epoch, settings)
        if settings.channels_out > 1:
            images = writer.write_cube(f"{folder}/", channels)
        else:
            writer.write(f"{folder}/", images := channels[0], with_beam=True)
        if settings.plot:
            draw_summary(folder / f"summary.{settings.plot_format}", images, settings)
        start, end = (frames.iso_time(time_s) for time_s in images.span_s)
        entry = {"folder": epoch.name or ".", "array": images.array.label, "start": start, "end": end}
        picture = thumbnail(images, settings) if settings.plot and epoch.name else None
        return Written(entry | {"size": epoch.grid.size}, picture, images.unit)


def _shares(
    fitted: Mapping[Epoch, Sequence[Stored]],
    scalings: Scalings,
    folder: Path,
    work: Path,
    settings: ImageSettings,
) -> Iterator[_Share]:
    """They do not depend on the workers, so neither do the images. A deconvolution needs its epoch whole."""
    total = sum(unit.n_baselines for units in fitted.values() for unit in units)
    for units in fitted.values():
        counts = np.cumsum([unit.n_baselines for unit in units])
        wanted = max(counts[-1] / max(BATCH_BASELINES, total / _MOST_SHARES), len(units) / _MOST_SHARE_UNITS)
        numbers = (counts - 1) * (1 if settings.deconvolve else int(np.ceil(wanted))) // counts[-1]
        for _, group in groupby(zip(numbers, units, strict=True), key=lambda pair: pair[0]):
            own = [unit for _, unit in group]
            needed = {subband: scalings[subband] for unit in own for subband in unit.subbands}
            yield _Share(own, needed, len(own) == len(units), folder, work, settings)


def write_epochs(
    run: Run,
    fitted: Mapping[Epoch, Sequence[Stored]],
    scalings: Scalings,
    add_rows: Callable[[Mapping[str, list[Row]]], None],
    folder: Path,
    settings: ImageSettings,
) -> Iterator[tuple[Epoch, Written | Failure | None]]:
    """Write each epoch's images, and pass on its rows. An epoch none of whose data has weight gives None."""
    shares = list(_shares(fitted, scalings, folder, run.output.work, settings))
    results = zip(run.runner.map(shares, len(shares), "Combine"), shares, strict=True)
    for epoch, group in groupby(results, key=lambda pair: pair[1].epoch):
        channels: dict[int, SkyImages] = {}
        outcome: Written | Failure | None = None
        for part, share in group:  # noqa: B007
            if isinstance(part, Failure):
                outcome = part
                continue
            add_rows(part.rows)
            outcome = outcome or part.written
            for number, images in part.channels.items():
                channels[number] = combine([channels[number], images]) if number in channels else images
        yield epoch, outcome or share.write(channels)
