"""A row of sky images with compass letters, labels and colour bars, drawn for print."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from lofarfa.plots.canvas import INK, MARK, N_SHADES, PAPER, colour, colour_limits, font, palette, to_shades
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

_SKY = 600  # pixels across one sky
_MARGIN = 50
_TOP = 165
_HEIGHT = _TOP + _SKY + 150


@dataclass(frozen=True, eq=False)
class Panel:
    """A square image with row 0 south and column 0 east. `labels` gives the column and row of names."""

    title: str
    values: NDArray
    labels: Mapping[str, Sequence[float]] = field(default_factory=dict)
    limits: tuple[float, float] | None = None


def array_text(array: AntennaArray) -> str:
    """On one line, whatever the file's header held."""
    return " ".join(array.label.split())


def utc_text(time_s: float) -> str:
    return f"{frames.to_datetime(time_s):%Y-%m-%d %H:%M:%S}"


def sky_title(array: AntennaArray, frequency_hz: float, time_s: float) -> str:
    return f"{array_text(array)}   {frequency_hz / 1e6:.2f} MHz   {utc_text(time_s)} UTC"


def sky_labels(directions: Mapping[str, NDArray], size: int) -> dict[str, list[float]]:
    """`Panel.labels` of east-north-up directions, in an image that `sky_image` made."""
    return {name: (size // 2 + enu[:2] * [-1, 1] * size / 2).tolist() for name, enu in directions.items()}


def resample(values: NDArray, size: int) -> NDArray[np.float32]:
    """The image at another size, NaN taken as its mean. Shrinking keeps peaks that are a pixel wide."""
    if (factor := len(values) // size) > 1:
        end = len(values) // factor * factor
        rows = reduce(np.fmax, (values[offset:end:factor, :end] for offset in range(factor)))
        values = reduce(np.fmax, (rows[:, offset::factor] for offset in range(factor)))
    filled = np.where(np.isnan(values), np.nanmean(values[::4, ::4]), values).astype(np.float32, copy=False)
    return np.asarray(Image.fromarray(filled).resize((size, size), Image.Resampling.BILINEAR))


def _ring(diameter: int, radius: float, width: float) -> Image.Image:
    """A smooth circle, as a mask."""
    squares = (np.arange(diameter, dtype=np.float32) - (diameter - 1) / 2) ** 2
    cover = (width / 2 + 0.5 - np.abs(np.sqrt(squares[:, None] + squares) - radius)).clip(0, 1)
    return Image.fromarray((255 * cover).astype(np.uint8))


def _colour_bar(page: Image.Image, left: int, limits: tuple[float, float], unit: str) -> None:
    draw, ink = ImageDraw.Draw(page), colour(INK)
    start, width, top = left + 50, _SKY - 100, _TOP + _SKY + 48
    page.paste(
        Image.fromarray(palette()[None, :N_SHADES]).resize((width, 18), Image.Resampling.NEAREST),
        (start, top),
    )
    draw.rectangle((start, top, start + width, top + 18), outline=ink)
    low, high = limits
    power = 0
    if high > low:
        power = 3 * int(np.floor(np.log10(max(abs(low), abs(high))) / 3))
        decade = 10 ** np.floor(np.log10((high - low) / 5))
        step = decade * next(factor for factor in (1, 2, 5, 10) if factor * decade >= (high - low) / 6)
        for tick in step * np.arange(np.ceil(low / step), np.floor(high / step) + 1):
            x = start + round(width * (tick - low) / (high - low))
            draw.line((x, top + 18, x, top + 25), ink, 2)
            draw.text((x, top + 28), f"{tick / 10.0**power + 0:.4g}".replace("-", "−"), ink, font(22), "ma")
    scale = "10" + str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")) + " " if power else ""
    draw.text((left + _SKY // 2, top + 60), scale + unit if high > low else "empty", ink, font(22), "ma")


def _labels(page: Image.Image, left: int, panel: Panel) -> None:
    draw, size, marker = ImageDraw.Draw(page), len(panel.values), _ring(44, 19, 1.6)
    centres = (
        np.array([(column + 0.5, size - row - 0.5) for column, row in panel.labels.values()]) * _SKY / size
    )
    for name, (x, y) in zip(panel.labels, centres.tolist(), strict=True):
        page.paste(colour(MARK), (round(left + x - 22), round(_TOP + y - 22)), marker)
        # Text goes on the side away from a close neighbour, or else toward the middle.
        near = [other_y for other_x, other_y in centres if 0 < np.hypot(other_x - x, other_y - y) < 80]
        offset = 36 if (y > near[0] if near else y < _SKY / 2) else -36
        place = (left + min(max(x, 50), _SKY - 50), _TOP + y + offset)
        draw.text(place, name, colour(MARK), font(23), "mm", stroke_width=2, stroke_fill=colour(0))


def draw_panels(title: str, panels: Sequence[Panel], unit: str, *, whole_sky: bool = True) -> Image.Image:
    """The picture. Whole skies get a horizon and a ring at 30° and at 60° elevation; fields get a frame."""
    pitch, ink = _SKY + 2 * _MARGIN, colour(INK)
    page = Image.new("P", (pitch * len(panels), _HEIGHT), PAPER)
    page.putpalette(palette().tobytes())
    limits = [panel.limits or colour_limits(panel.values) for panel in panels]
    squares = (np.arange(_SKY, dtype=np.float32) - (_SKY - 1) / 2) ** 2
    outside = squares[:, None] + squares > (_SKY / 2 - 1) ** 2
    for number, panel in enumerate(panels):
        shades = to_shades(resample(panel.values, _SKY), limits[number])
        if whole_sky:
            shades[outside] = PAPER
        page.paste(Image.fromarray(shades), (number * pitch + _MARGIN, _TOP))

    page = page.convert("RGB")
    draw, horizon = ImageDraw.Draw(page), _ring(_SKY + 4, _SKY / 2 - 1, 2.5)
    size = next((size for size in (32, 26, 20) if font(size, True).getlength(title) < page.width - 20), 16)
    draw.text((page.width // 2, 22), title, ink, font(size, True), "ma")
    for number, panel in enumerate(panels):
        left = number * pitch + _MARGIN
        middle_x, middle_y = left + _SKY // 2, _TOP + _SKY // 2
        draw.text((middle_x, 84), panel.title, ink, font(28), "ma")
        if whole_sky:
            page.paste(ink, (left - 2, _TOP - 2), horizon)
            turns = np.linspace(0, 2 * np.pi, 180, endpoint=False)
            for radius in _SKY / 2 * np.cos(np.radians([30, 60])):
                dots = np.column_stack([middle_x + radius * np.cos(turns), middle_y + radius * np.sin(turns)])
                draw.point(dots.ravel().tolist(), colour(MARK))
        else:
            draw.rectangle((left, _TOP, left + _SKY, _TOP + _SKY), outline=ink, width=2)
        reach = _SKY // 2 + 20
        for letter, (dx, dy) in {"N": (0, -1), "E": (-1, 0), "S": (0, 1), "W": (1, 0)}.items():
            draw.text((middle_x + dx * reach, middle_y + dy * reach), letter, ink, font(25), "mm")
        _labels(page, left, panel)
        _colour_bar(page, left, limits[number], unit)
    return page
