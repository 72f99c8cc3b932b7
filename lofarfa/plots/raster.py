"""Sky images drawn with Pillow, for the frames of movies and of live data, in a few milliseconds each."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from lofarfa.plots.figures import MARK
from lofarfa.plots.sky import STRETCHES, Panel, colour_limits, shrink

_N_SHADES = 250
_PAPER, _INK, _MARK = _N_SHADES, _N_SHADES + 1, _N_SHADES + 2  # the palette's entries after the shades
_RAMP = "000004 1f0c48 550f6d 88226a ba3655 e35933 f98c0a f9c932 fcffa4"  # points on the figures' colour map


@cache
def _palette() -> bytes:
    ramp = np.array([list(bytes.fromhex(colour)) for colour in _RAMP.split()])
    steps = np.linspace(0, len(ramp) - 1, _N_SHADES)
    shades = np.stack([np.interp(steps, np.arange(len(ramp)), channel) for channel in ramp.T], axis=1)
    return shades.round().astype(np.uint8).tobytes() + bytes.fromhex("ffffff 191919" + MARK[1:])


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which comes with Matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    path = Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def resample(values: NDArray, size: int) -> NDArray[np.float32]:
    """The image at another size, NaN taken as its mean. Shrinking keeps peaks that are a pixel wide."""
    values = shrink(values, size)
    filled = np.where(np.isnan(values), np.nanmean(values[::4, ::4]), values).astype(np.float32, copy=False)
    return np.asarray(Image.fromarray(filled).resize((size, size), Image.Resampling.BILINEAR))


def _shades(panel: Panel, limits: tuple[float, float]) -> Image.Image:
    low, high = limits
    shares = ((panel.values[::-1] - np.float32(low)) / np.float32((high - low) or 1)).clip(0, 1)
    shades = (STRETCHES[panel.stretch](shares) * (_N_SHADES - 1)).round().astype(np.uint8)
    if panel.whole_sky:
        squares = np.linspace(-1, 1, len(shades), dtype=np.float32) ** 2
        shades[squares[:, None] + squares > 1] = _PAPER
    return Image.fromarray(shades)


def draw_frame(title: str, panels: Sequence[Panel], unit: str) -> Image.Image:
    """Finite panels of one size, pixel for pixel, in a row over their colour bars."""
    size = len(panels[0].values)
    line = 8 + size // 25  # the height of a line of text
    font, pitch, top = _font(round(0.72 * line)), size + line // 2, 3 * line
    page = Image.new("P", (len(panels) * pitch + line // 2, top + size + 2 * line), _PAPER)
    page.putpalette(_palette())
    draw = ImageDraw.Draw(page)
    draw.text((page.width // 2, line // 3), f"{title}   {unit}", _INK, _font(round(0.8 * line)), "ma")
    bar = Image.fromarray(
        np.linspace(0, _N_SHADES - 1, size).astype(np.uint8)[None].repeat(line // 3, axis=0)
    )
    for number, panel in enumerate(panels):
        left, limits = line // 2 + number * pitch, panel.limits or colour_limits(panel.values)
        page.paste(_shades(panel, limits), (left, top))
        page.paste(bar, (left, top + size + line // 3))
        draw.text((left + size // 2, top - line // 3), panel.title, _INK, font, "md")
        for x, text, anchor in ((0, f"{limits[0]:.5g}", "la"), (size, f"{limits[1]:.5g}", "ra")):
            draw.text((left + x, top + size + 0.8 * line), text, _INK, font, anchor)
        for name, (column, row) in panel.labels.items() if number == 0 else ():
            place = (
                left + np.clip(column, line, size - line),
                top + size - row + np.copysign(0.7 * line, row - size / 2),
            )
            draw.text(place, name, _MARK, font, "mm")
    return page
