"""movie.gif: the three images of snapshots spread over an observation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from lofarfa.imaging.images import IMAGE_NAMES, SkyImages
from lofarfa.imaging.summary import caption, source_labels
from lofarfa.plots.canvas import INK, MARK, PAPER, colour_limits, font, palette, to_shades
from lofarfa.plots.panels import resample

MOST_FRAMES = 60
_SKY, _GAP, _TOP = 200, 8, 44


@dataclass(frozen=True, eq=False)
class Frame:
    """Small (3, size, size) copies of a snapshot's images, with labels at their columns and rows."""

    caption: str
    planes: NDArray[np.float32]
    labels: dict[str, NDArray]


def movie_frame(images: SkyImages) -> Frame:
    planes = np.stack([resample(values, _SKY) for values in images.three().values()])
    if images.grid.whole_sky:
        squares = np.linspace(-1, 1, _SKY) ** 2
        planes[:, squares[:, None] + squares > 1] = np.nan
    labels = source_labels(images.grid, images.time_s)
    return Frame(
        caption(images), planes, {name: np.array(at) * _SKY / images.grid.size for name, at in labels.items()}
    )


class Movie:
    """All frames keep the colour scale of the first, so that what changes in the movie changed on the sky."""

    def __init__(self) -> None:
        self.pages: list[Image.Image] = []
        self.limits: list[tuple[float, float]] = []

    def add(self, frame: Frame) -> None:
        if not self.limits:
            data, residual = colour_limits(frame.planes[0]), colour_limits(frame.planes[2])
            self.limits = [data, data, residual]
        page = Image.new("P", (3 * _SKY + 4 * _GAP, _TOP + _SKY + _GAP), PAPER)
        page.putpalette(palette().tobytes())
        draw = ImageDraw.Draw(page)
        draw.text((page.width // 2, 6), frame.caption, INK, font(13), "ma")
        for number, name in enumerate(IMAGE_NAMES):
            left = _GAP + number * (_SKY + _GAP)
            page.paste(Image.fromarray(to_shades(frame.planes[number], self.limits[number])), (left, _TOP))
            draw.text((left + _SKY // 2, 26), name, INK, font(12), "ma")
        for name, (column, row) in frame.labels.items():
            offset = 10 if row > _SKY / 2 else -10
            draw.text(
                (_GAP + min(max(column, 16), _SKY - 16), _TOP + _SKY - row + offset),
                name,
                MARK,
                font(11),
                "mm",
            )
        self.pages.append(page)

    def save(self, path: Path) -> None:
        """Write the movie, if it has frames."""
        if self.pages:
            self.pages[0].save(
                path, save_all=True, append_images=self.pages[1:], duration=150, loop=0, optimize=False
            )
