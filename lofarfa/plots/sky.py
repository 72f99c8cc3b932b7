"""Sky images in figures. North is up and east is left in all of them, as one sees the sky from below."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from lofarfa.plots.figures import COLOUR_MAP, FONT_PT, MARK, PAGE_WIDTH_IN, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Stretch = Literal["linear", "sqrt", "log", "asinh"]

#: Each maps 0 to 1 onto itself. The constants are those of astropy.visualization.
STRETCHES: dict[str, Callable[[NDArray], NDArray]] = {
    "linear": np.positive,
    "sqrt": np.sqrt,
    "log": lambda x: np.log1p(1000 * x) / math.log(1001),
    "asinh": lambda x: np.arcsinh(10 * x) / math.asinh(10),
}
#: What a step that draws coordinate grids should add to its `imports`.
GRID_MODULES = ("astropy.wcs", "astropy.visualization.wcsaxes")
PANEL_WIDTH_IN = PAGE_WIDTH_IN / 3
PANEL_HEIGHT_IN = 2.8
TITLE_HEIGHT_IN = 0.25
_SKY_IN = 1.95
_BELOW_SKY_IN = 0.52
_MOST_PIXELS = 600  # across one sky, at the figures' resolution
_SIGNED_MAP = "RdBu_r"
_COMPASS = {"N": (0, 1), "E": (-1, 0), "S": (0, -1), "W": (1, 0)}


@dataclass(frozen=True, eq=False)
class Panel:
    """A square image with row 0 south and column 0 east.

    Attributes
    ----------
    labels : the column and row of each name, which gets a ring
    limits : of the colour scale; by default `colour_limits`
    whole_sky : whether the image ends at the horizon. It then gets rings at 30° and 60° elevation
    signed : whether zero is the middle of the colour scale, as for Q, U and V. NaN is then left white
    wcs : a celestial `astropy.wcs.WCS`, if its coordinate grid is to be drawn
    """

    title: str
    values: NDArray
    labels: Mapping[str, Sequence[float]] = field(default_factory=dict)
    limits: tuple[float, float] | None = None
    whole_sky: bool = True
    stretch: Stretch = "linear"
    wcs: Any = None
    signed: bool = False


def sky_labels(directions: Mapping[str, NDArray], size: int) -> dict[str, list[float]]:
    """`Panel.labels` of east-north-up directions, in an image that `sky_image` made."""
    return {name: (size // 2 + enu[:2] * [-1, 1] * size / 2).tolist() for name, enu in directions.items()}


def colour_limits(values: NDArray) -> tuple[float, float]:
    """From just above the darkest pixels to the brightest."""
    step = max(1, len(values) // 128)
    sample = values[::step, ::step]
    if not (sample := sample[np.isfinite(sample)]).size:
        return 0.0, 0.0
    return float(np.partition(sample, len(sample) // 200)[len(sample) // 200]), float(np.nanmax(values))


def shrink(values: NDArray, size: int) -> NDArray:
    """The image at no less than `size` across. Peaks that are a pixel wide keep their height."""
    if (factor := len(values) // size) < 2:
        return values
    end = len(values) // factor * factor
    rows = reduce(np.fmax, (values[offset:end:factor, :end] for offset in range(factor)))
    return reduce(np.fmax, (rows[:, offset::factor] for offset in range(factor)))


def _draw_labels(axes: "Axes", panel: Panel) -> None:
    from matplotlib.patheffects import withStroke

    size = len(panel.values)
    places = np.array(list(panel.labels.values()), float).reshape(-1, 2)
    axes.plot(*places.T, "o", color=MARK, fillstyle="none", markersize=9, markeredgewidth=0.4)
    for name, (x, y) in zip(panel.labels, places.tolist(), strict=True):
        # Text goes on the side away from a close neighbour, or else toward the middle.
        near = [other_y for other_x, other_y in places if 0 < np.hypot(other_x - x, other_y - y) < size / 7]
        above = y > near[0] if near else y < size / 2
        axes.text(
            np.clip(x, 0.09 * size, 0.91 * size),
            y + (0.06 if above else -0.06) * size,
            name,
            color=MARK,
            fontsize=FONT_PT - 1.5,
            ha="center",
            va="center",
            parse_math=False,
            gid=f"ring {name}",
            path_effects=[withStroke(linewidth=1, foreground="black")],
        )


def _draw_grid(axes: Any, whole_sky: bool) -> None:
    """Right ascension and declination on WCSAxes. The horizon has no edge to carry labels."""
    for coordinate, side in zip(axes.coords, "bl", strict=True):
        coordinate.grid(color=MARK, linewidth=0.3, alpha=0.6)
        coordinate.set_auto_axislabel(False)
        coordinate.set_ticks_visible(False)
        coordinate.set_ticklabel_position("" if whole_sky else side)
        coordinate.set_ticklabel(size=FONT_PT - 2, exclude_overlapping=True, pad=0)
    if not whole_sky:
        return
    from astropy.units import deg

    axes.coords.frame.set_linewidth(0)
    axes.coords[0].set_ticks(spacing=30 * deg)
    axes.coords[1].set_ticks(spacing=30 * deg)
    ra, dec = axes.wcs.wcs.crval
    names = {(ra, value): f"{value:+d}°".replace("-", "−") for value in range(-60, 61, 30)}
    parallel = np.clip(30 * np.round(dec / 30), -60, 60) - np.copysign(45, dec)
    names |= {(15.0 * hour, parallel): f"{hour}ʰ" for hour in range(0, 24, 2)}
    places = axes.wcs.wcs_world2pix(list(names), 0)
    for name, place in zip(names.values(), places, strict=True):
        if np.isfinite(place).all():
            axes.text(*place, name, color=MARK, fontsize=FONT_PT - 3, alpha=0.9, ha="center", va="center")


def draw_sky(figure: "Figure", panel: Panel, unit: str, left_in: float, bottom_in: float) -> "Axes":
    """Draw a panel and its colour bar, `PANEL_WIDTH_IN` × `PANEL_HEIGHT_IN`, from that corner."""
    from matplotlib.patches import Circle

    from lofarfa.plots.shading import ColourScale, Shading, colour_bar

    def box(left: float, bottom: float, width: float, height: float) -> tuple[float, float, float, float]:
        across, up = figure.get_size_inches()
        return (left_in + left) / across, (bottom_in + bottom) / up, width / across, height / up

    labelled = panel.wcs is not None and not panel.whole_sky  # its coordinates stand left of the frame
    across_in = _SKY_IN - 0.12 * labelled
    left = (PANEL_WIDTH_IN - across_in) / 2 + 0.17 * labelled
    axes = figure.add_axes(
        box(left, _BELOW_SKY_IN + 0.06 * labelled, across_in, across_in), projection=panel.wcs
    )
    size, limits = len(panel.values), panel.limits or colour_limits(panel.values)
    values = shrink(panel.values, _MOST_PIXELS)
    if panel.signed and values is not panel.values:
        values = np.where(values > (troughs := shrink(-panel.values, _MOST_PIXELS)), values, -troughs)
    edge = size // len(values) * len(values) - 0.5
    scale = ColourScale(_SIGNED_MAP if panel.signed else COLOUR_MAP, limits, STRETCHES[panel.stretch])
    fill = 0 if panel.signed or (missing := np.isnan(values)).all() else values[~missing].mean()
    image = Shading(np.where(np.isnan(values), fill, values), scale, [(-0.5, -0.5), (edge, edge)])
    axes.add_artist(image)
    axes.set_xlim(-0.5, edge)
    axes.set_ylim(-0.5, edge)
    axes.text(
        0.5, 1.09, panel.title, transform=axes.transAxes, fontsize=FONT_PT, ha="center", parse_math=False
    )
    if panel.wcs is not None:
        _draw_grid(axes, panel.whole_sky)
    elif panel.whole_sky:
        axes.set_axis_off()
    else:
        axes.set(xticks=[], yticks=[])
    if panel.whole_sky:
        middle, radius = (size // 2, size // 2), size / 2 - 0.5
        axes.add_artist(horizon := Circle(middle, radius, fill=False, linewidth=0.6, clip_on=False))
        image.set_clip_path(horizon)
        for cosine in np.cos(np.radians([30, 60])) if panel.wcs is None else ():
            axes.add_artist(Circle(middle, cosine * size / 2, fill=False, color=MARK, lw=0.3, ls=(0, (1, 5))))
    for letter, step in () if labelled else _COMPASS.items():
        x, y = 0.5 + 0.535 * np.array(step)
        axes.text(
            x, y - 0.005, letter, transform=axes.transAxes, fontsize=FONT_PT - 1, ha="center", va="center"
        )
    _draw_labels(axes, panel)
    colour_bar(figure, (left_in + left + 0.15, bottom_in + 0.3, across_in - 0.3), scale, unit)
    return axes


def sky_figure(
    title: str, panels: Sequence[Panel], unit: str, *, per_row: int = 3, below_in: float = 0.0
) -> "Figure":
    """Panels in rows under a title. `below_in` leaves that much room at the bottom for the caller's axes."""
    n_rows, n_columns = -(-len(panels) // per_row), min(per_row, len(panels))
    height_in = TITLE_HEIGHT_IN + n_rows * PANEL_HEIGHT_IN + below_in
    figure = new_figure(n_columns * PANEL_WIDTH_IN, height_in, title)
    for number, panel in enumerate(panels):
        row, column = divmod(number, per_row)
        draw_sky(
            figure, panel, unit, column * PANEL_WIDTH_IN, below_in + (n_rows - 1 - row) * PANEL_HEIGHT_IN
        )
    return figure


def azimuth_axes(figure: "Figure", *subplot: Any) -> Any:
    """Polar axes for (azimuth in radians, elevation in degrees), turned like the sky panels."""
    axes: Any = figure.add_subplot(*subplot, projection="polar")
    axes.set(theta_zero_location="N", theta_direction=1, rlim=(90, -5))
    axes.set_thetagrids(np.arange(0, 360, 45), ["N", "NE", "E", "SE", "S", "SW", "W", "NW"])
    axes.set_rgrids([0, 30, 60], ["0°", "30°", "60°"])
    return axes
