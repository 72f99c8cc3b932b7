"""movie.gif: the three images of snapshots spread over an observation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lofarfa.imaging.images import SkyImages
from lofarfa.imaging.summary import caption, sky_panels
from lofarfa.plots.sky import Panel, colour_limits
from lofarfa.settings.image import ImageSettings

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_FRAMES = 60
_MOVIE_PIXELS = 200  # across one sky
_FRAME_MS = 150


@dataclass(frozen=True, eq=False)
class Frame:
    """Small copies of a snapshot's three images. Frames of one `scale` are in the same units."""

    caption: str
    panels: list[Panel]
    unit: str
    scale: float

    def draw(self) -> "Image":
        from lofarfa.plots.raster import draw_frame

        return draw_frame(self.caption, self.panels, self.unit)


def movie_frame(images: SkyImages, settings: ImageSettings, size: int = _MOVIE_PIXELS) -> Frame:
    from lofarfa.plots.raster import resample

    def resized(panel: Panel) -> Panel:
        labels = {
            name: np.multiply(at, size / images.grid.size).tolist() for name, at in panel.labels.items()
        }
        return replace(panel, values=resample(panel.values, size), labels=labels)

    panels = [resized(panel) for panel in sky_panels(images, settings)]
    has_bandpass = settings.units == "data" and not images.in_jansky
    return Frame(caption(images), panels, images.unit, round(images.frequency_hz) if has_bandpass else 0)


def save_movie(path: Path, frames: Sequence[Frame]) -> None:
    """Frames in the same units share the median of their colour scales, so that what changes is the sky."""
    limits = np.array(
        [[colour_limits(frame.panels[number].values) for number in (0, 0, 2)] for frame in frames]
    )
    scales, pages = np.array([frame.scale for frame in frames]), []
    for frame in frames:
        shared = np.median(limits[scales == frame.scale], axis=0).tolist()
        panels = [replace(panel, limits=tuple(own)) for panel, own in zip(frame.panels, shared, strict=True)]
        pages.append(replace(frame, panels=panels).draw())
    pages[0].save(path, save_all=True, append_images=pages[1:], duration=_FRAME_MS, loop=0, optimize=False)
