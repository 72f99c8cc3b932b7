"""Images and colour bars as plain Matplotlib artists, at a fifth of the cost of `imshow` and `colorbar`.

Unlike the rest of the package, this module imports Matplotlib.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

from lofarfa.plots.figures import FONT_PT

_N_SHADES = 256
_TICK_SPACING = 0.16  # of a colour bar's length: room for five digits
_BAR_IN = 0.06  # its height
_LINE_IN = 0.135  # from one line of its text to the next


@dataclass(frozen=True)
class ColourScale:
    """`stretch` maps 0 to 1, from the lower limit to the upper, onto itself."""

    colour_map: str
    limits: tuple[float, float]
    stretch: Callable[[NDArray], NDArray] = np.positive

    def shares(self, values: NDArray) -> NDArray:
        """How far along the colour map the values lie."""
        low, high = map(float, self.limits)
        return self.stretch(((values - low) / (high - low if high > low else 1)).clip(0, 1))

    def colours(self, values: NDArray) -> NDArray[np.uint8]:
        """(..., 4) RGBA, with NaN clear."""
        table = np.zeros((_N_SHADES + 1, 4), np.uint8)
        table[:-1] = colormaps[self.colour_map](np.linspace(0, 1, _N_SHADES), bytes=True)
        shades = np.fmin(self.shares(values) * (_N_SHADES - 1) + 0.5, _N_SHADES).astype(np.intp)
        return table.take(shades, axis=0)


class Shading(Artist):
    """(row, column) values, with row 0 at the bottom, between two corners. They are interpolated linearly."""

    def __init__(self, values: NDArray, scale: ColourScale, corners: Any, **properties: Any) -> None:
        super().__init__()
        self.values, self.scale, self.corners = values.astype(np.float32), scale, corners
        self.set(zorder=0, **properties)

    def draw(self, renderer: Any) -> None:
        magnification = renderer.get_image_magnification()
        low, high = np.rint(self.get_transform().transform(self.corners) * magnification).astype(int)
        values = Image.fromarray(self.values).resize(tuple(high - low), Image.Resampling.BILINEAR)
        context = renderer.new_gc()
        context.set_clip_path(self.get_clip_path())
        renderer.draw_image(context, *low / magnification, self.scale.colours(np.asarray(values)))
        context.restore()


def colour_bar(
    figure: Figure,
    box_in: tuple[float, float, float],
    scale: ColourScale,
    label: str,
    ticks: Mapping[float, str] | None = None,
    font_pt: float = FONT_PT - 1.5,
) -> None:
    """A bar at a left, bottom and width, over its ticks and label. By default they are `_round_ticks`."""
    (left, bottom, width), inches = box_in, figure.dpi_scale_trans
    if ticks is None:
        ticks, label = _round_ticks(scale, label)
    ramp, corners = np.linspace(0, 1, _N_SHADES)[None], [(left, bottom), (left + width, bottom + _BAR_IN)]
    places = left + width * scale.shares(np.array(list(ticks)))
    for artist in (  # marker 3 is a tick downward
        Shading(ramp, ColourScale(scale.colour_map, (0, 1)), corners),
        Rectangle((left, bottom), width, _BAR_IN, fill=False, linewidth=0.4),
        Line2D(places, [bottom] * len(places), linewidth=0, color="black", marker=3, markersize=2, mew=0.4),
    ):
        artist.set_transform(inches)
        figure.add_artist(artist)
    style = {"transform": inches, "fontsize": font_pt, "ha": "center", "va": "top", "parse_math": False}
    for place, text in zip(places, ticks.values(), strict=True):
        figure.text(place, bottom - 0.05, text, style)
    figure.text(left + width / 2, bottom - 0.05 - _LINE_IN, label, style)


def _round_ticks(scale: ColourScale, unit: str) -> tuple[dict[float, str], str]:
    """Ticks that are spread along the bar, whatever its stretch, and a label with their power of ten."""
    low, high = scale.limits
    if not high > low:
        return {}, "empty"
    ticks: list[float] = []
    candidates = np.array(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
    largest = max(abs(low), abs(high))
    if (
        scale.shares(np.array(low + (high - low) / 10)) > 2 * _TICK_SPACING
    ):  # the low end has room for decades
        candidates = np.union1d(candidates, 10 ** (np.floor(np.log10(largest)) - np.arange(3)))
    for tick in candidates[(low <= candidates) & (candidates <= high)]:
        if not ticks or np.diff(scale.shares(np.array([ticks[-1], tick]))) > _TICK_SPACING:
            ticks.append(tick)
    power = 0 if 0.1 < largest < 1e5 else 3 * int(np.floor(np.log10(largest) / 3))
    exponent = str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    texts = {tick: f"{tick / 10.0**power + 0:.6g}".replace("-", "−") for tick in ticks}
    return texts, f"10{exponent} {unit}" if power else unit
