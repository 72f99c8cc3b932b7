"""The second pass of `image`: add up the fitted units into the images of each epoch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.execution.run import Run
from lofarfa.execution.runner import Failure
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.fits_image import ImageWriter
from lofarfa.imaging.fitting import load_samples
from lofarfa.imaging.gridding import BATCH_BASELINES, make_images
from lofarfa.imaging.images import SkyImages, combine
from lofarfa.imaging.summary import draw_summary
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import frames

#: The files of an epoch's fitted units, each with the number of baselines that it adds to the epoch.
Units = Sequence[tuple[Path, int]]
_MOST_SHARES = 64  # into which the work is cut, beyond one for each epoch


@dataclass(frozen=True, eq=False)
class _Share:
    """A job: the images of some units of an epoch. If those are all, it also writes them."""

    epoch: Epoch
    paths: Sequence[Path]
    is_whole: bool
    folder: Path
    settings: ImageSettings

    def __call__(self) -> SkyImages | dict[str, Any]:
        images = make_images(load_samples(self.paths, self.epoch), self.epoch.grid, self.settings)
        return self.write(images) if self.is_whole else images

    def write(self, images: SkyImages) -> dict[str, Any]:
        """Write the epoch's files, and return its entry in run.yaml."""
        folder = self.folder / self.epoch.name
        folder.mkdir(exist_ok=True)
        ImageWriter(self.epoch, self.settings).write(f"{folder}/", images)
        if self.settings.plot:
            draw_summary(folder / "summary.png", images, self.epoch.unit)
        start, end = (frames.iso_time(time_s) for time_s in images.span_s)
        name, size = self.epoch.name or ".", self.epoch.grid.size
        return {"folder": name, "array": images.array.label, "start": start, "end": end, "size": size}


def _shares(fitted: Mapping[Epoch, Units], folder: Path, settings: ImageSettings) -> Iterator[_Share]:
    """They do not depend on the workers, so neither do the images."""
    total = sum(count for units in fitted.values() for _, count in units)
    for epoch, units in fitted.items():
        counts = np.cumsum([count for _, count in units])
        n_shares = int(np.ceil(counts[-1] / max(BATCH_BASELINES, total / _MOST_SHARES)))
        numbers = (counts - 1) * n_shares // counts[-1]
        for _, group in groupby(zip(numbers, units, strict=True), key=lambda pair: pair[0]):
            paths = [path for _, (path, _) in group]
            yield _Share(epoch, paths, len(paths) == len(units), folder, settings)


def write_epochs(
    run: Run, fitted: Mapping[Epoch, Units], folder: Path, settings: ImageSettings
) -> Iterator[dict[str, Any] | Failure]:
    """Write each epoch's images. Gives its entry in run.yaml, or why it has no images."""
    shares = list(_shares(fitted, folder, settings))
    results = zip(run.runner.map(shares, len(shares), "Combine"), shares, strict=True)
    for _, parts in groupby(results, key=lambda pair: pair[1].epoch):
        total, share = reduce(lambda first, second: (_add(first[0], second[0]), second[1]), parts)
        yield share.write(total) if isinstance(total, SkyImages) else total


def _add(first: SkyImages | Failure, second: SkyImages | Failure) -> SkyImages | Failure:
    if isinstance(first, Failure):
        return first
    return second if isinstance(second, Failure) else combine(first, second)
