"""movie.gif: the three images of snapshots spread over an observation."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lofarfa.imaging.images import SkyImages
from lofarfa.imaging.summary import caption, sky_panels
from lofarfa.plots.sky import Panel, colour_limits

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_FRAMES = 60
_MOVIE_PIXELS = 200  # across one sky
_FRAME_MS = 150


@dataclass(frozen=True, eq=False)
class Frame:
    """Small copies of a snapshot's three images."""

    caption: str
    panels: list[Panel]
    unit: str

    def draw(self) -> "Image":
        from lofarfa.plots.raster import draw_frame

        return draw_frame(self.caption, self.panels, self.unit)


def movie_frame(images: SkyImages, unit: str, size: int = _MOVIE_PIXELS) -> Frame:
    from lofarfa.plots.raster import resample

    def resized(panel: Panel) -> Panel:
        labels = {
            name: np.multiply(at, size / images.grid.size).tolist() for name, at in panel.labels.items()
        }
        return replace(panel, values=resample(panel.values, size), labels=labels)

    return Frame(caption(images), [resized(panel) for panel in sky_panels(images)], unit)


class Movie:
    """All frames keep the colour scale of the first, so that what changes in the movie changed on the sky."""

    def __init__(self) -> None:
        self.pages: list[Image] = []
        self.limits: list[tuple[float, float]] = []

    def add(self, frame: Frame) -> None:
        if not self.limits:
            data, _, residual = (colour_limits(panel.values) for panel in frame.panels)
            self.limits = [data, data, residual]
        panels = [
            replace(panel, limits=limits) for panel, limits in zip(frame.panels, self.limits, strict=True)
        ]
        self.pages.append(replace(frame, panels=panels).draw())

    def save(self, path: Path) -> None:
        """Write the movie, if it has frames."""
        if self.pages:
            first, *others = self.pages
            first.save(path, save_all=True, append_images=others, duration=_FRAME_MS, loop=0, optimize=False)
