"""The second pass of `image`: scale the fitted units, image each epoch, and list the sources."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lofarfa.execution.runner import Failure
from lofarfa.imaging.beams import finished
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.fits_image import ImageWriter
from lofarfa.imaging.gridding import Gridder
from lofarfa.imaging.images import SkyImages, combine
from lofarfa.imaging.rows import Row
from lofarfa.imaging.scaling import Scalings
from lofarfa.imaging.stored import Stored
from lofarfa.imaging.summary import draw_summary, thumbnail
from lofarfa.imaging.visibilities import Visibilities
from lofarfa.plots.sky import Panel
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import frames

_MOST_SHARES = 64  # into which the work is cut, beyond one for each epoch
_MOST_SHARE_UNITS = 512  # whose rows are held at once
_LEAST_SHARE, _UNIT_COST = 2**18, 2**12  # as `_cost` gives it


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
class Share:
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
        rows: dict[Stored, dict[str, list[Row]]] = {}

        def samples() -> Iterator[Visibilities]:
            for unit in sorted(self.units, key=lambda unit: unit.subbands[0].frequency_hz):
                fitted = unit.load(self.scalings)
                rows[unit] = fitted.rows(self.settings) if unit.is_first else {}
                yield from unit.samples(fitted)

        for channel, own_samples in groupby(
            samples(), lambda sample: self.epoch.channel(sample.frequency_hz)
        ):
            for sample in own_samples:
                gridders[channel].add(sample)
            gridders[channel].end_series()
        for unit in self.units:
            for name, own in rows[unit].items():
                part.rows[name] += own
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


def _cost(unit: Stored) -> int:
    """Of imaging a unit, in baselines. Times that follow each other cost a fraction of the first."""
    n_subbands = len(unit.subbands)
    return _UNIT_COST + unit.n_baselines * (n_subbands + max(unit.n_samples - n_subbands, 0) // 4)


def epoch_shares(
    fitted: Mapping[Epoch, Sequence[Stored]],
    scalings: Scalings,
    folder: Path,
    work: Path,
    settings: ImageSettings,
) -> Iterator[Share]:
    """They do not depend on the workers, so neither do the images. A deconvolution needs its epoch whole."""
    total = sum(_cost(unit) for units in fitted.values() for unit in units)
    for epoch, units in fitted.items():
        costs = np.cumsum([_cost(unit) for unit in units])
        least = max(_LEAST_SHARE, epoch.grid.size**2 / 2, total / _MOST_SHARES)
        wanted = max(costs[-1] / least, len(units) / _MOST_SHARE_UNITS)
        numbers = (costs - 1) * (1 if settings.deconvolve else int(np.ceil(wanted))) // costs[-1]
        for _, group in groupby(zip(numbers, units, strict=True), key=lambda pair: pair[0]):
            own = [unit for _, unit in group]
            needed = {subband: scalings[subband] for unit in own for subband in unit.subbands}
            yield Share(own, needed, len(own) == len(units), folder, work, settings)


def write_epochs(
    results: Iterable[tuple[Share, _Part | Failure]], add_rows: Callable[[Mapping[str, list[Row]]], None]
) -> Iterator[tuple[Epoch, Written | Failure | None]]:
    """Write each epoch's images, and pass on its rows. An epoch none of whose data has weight gives None."""
    for epoch, group in groupby(results, key=lambda pair: pair[0].epoch):
        channels: dict[int, SkyImages] = {}
        outcome: Written | Failure | None = None
        for share, part in group:  # noqa: B007
            if isinstance(part, Failure):
                outcome = part
                continue
            add_rows(part.rows)
            outcome = outcome or part.written
            for number, images in part.channels.items():
                channels[number] = combine([channels[number], images]) if number in channels else images
        yield epoch, outcome or share.write(channels)
