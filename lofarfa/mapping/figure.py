"""map.png: the map, its error and its coverage, in Mollweide's projection of Galactic coordinates."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.mapping.catalogue import UNIDENTIFIED
from lofarfa.mapping.plane import Plane
from lofarfa.plots.figures import COLOUR_MAP, FONT_PT, MARK, PAGE_WIDTH_IN, new_figure, save_figure
from lofarfa.sky import frames, healpix

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lofarfa.plots.shading import ColourScale

_HEIGHT_IN = 5.9
_BLANK = "#d9d9d9"
_PIXELS_PER_NSIDE, _WIDTHS = 16, (500, 1000)  # across the picture of the sky
_CORNER = np.sqrt(2) * np.array([2, 1])  # of the projection


class _Mollweide:
    """Longitude rises to the left, from the Galactic centre in the middle."""

    def __init__(self, width: int) -> None:
        from matplotlib.projections.geo import MollweideAxes

        self.transform = MollweideAxes.MollweideTransform(75)
        x, y = np.meshgrid(*((2 * np.arange(count) + 1) / count - 1 for count in (width, width // 2)))
        x = x.clip(-np.sqrt(1 - y**2), np.sqrt(1 - y**2))  # the outline is drawn as a clip path
        points = np.stack([x.ravel(), y.ravel()], axis=1) * _CORNER
        west, north = np.degrees(self.transform.inverted().transform(points)).T.reshape(2, *x.shape)
        self.directions = frames.direction(-west, north) @ healpix.galactic_to_icrs().T

    def place(self, longitude_deg: Any, latitude_deg: Any) -> NDArray:
        west_deg = (180 - np.asarray(longitude_deg)) % 360 - 180
        return self.transform.transform(np.radians(np.broadcast_arrays(west_deg, latitude_deg)).T).T

    def draw(
        self,
        figure: "Figure",
        box: tuple[float, ...],
        values: NDArray,
        scale: "ColourScale",
        label: str,
        ticks: dict | None = None,
    ) -> Any:
        """Values at `directions`, over a colour bar. The box is left, bottom and width in inches."""
        from matplotlib.patches import Ellipse

        from lofarfa.plots.shading import Shading, colour_bar

        left, bottom, width = box
        page = np.tile([PAGE_WIDTH_IN, _HEIGHT_IN], 2)
        axes = figure.add_axes(tuple(np.array([left, bottom + 0.2, width, width / 2]) / page))
        axes.set_axis_off()
        axes.set_xlim(-_CORNER[0], _CORNER[0])
        axes.set_ylim(-_CORNER[1], _CORNER[1])
        axes.add_artist(Ellipse((0, 0), *2 * _CORNER, color=_BLANK, linewidth=0, zorder=-1))
        axes.add_artist(outline := Ellipse((0, 0), *2 * _CORNER, fill=False, linewidth=0.6, clip_on=False))
        axes.add_artist(Shading(values, scale, [-_CORNER, _CORNER])).set_clip_path(outline)
        colour_bar(figure, (left + width / 5, bottom + 0.06, width * 3 / 5), scale, label, ticks, FONT_PT - 1)
        return axes

    def graticule(self, axes: Any) -> None:
        from matplotlib.patheffects import withStroke

        outline = [withStroke(linewidth=1, foreground="black", alpha=0.6)]
        line = {"color": "white", "linewidth": 0.3, "alpha": 0.45}
        text = {"fontsize": FONT_PT - 1.5, "textcoords": "offset points", "annotation_clip": False}
        for longitude in range(-120, 180, 60):
            axes.plot(*self.place(longitude, np.linspace(-90, 90, 181)), **line)
            axes.annotate(
                f"{longitude % 360}°",
                self.place(longitude, -30),
                (2, 2),
                color="white",
                path_effects=outline,
                **text,
            )
        for latitude in range(-60, 90, 30):
            axes.plot(*self.place([-179.999, 179.999], latitude), **line)
            name = f"{latitude:+d}°".replace("-", "−") if latitude else "0°"
            axes.annotate(
                name, self.place(179.999, latitude), (-3, latitude / 12), ha="right", va="center", **text
            )


def draw_map(path: Path, plane: Plane, title: str) -> None:
    from matplotlib.ticker import LogLocator

    from lofarfa.plots.shading import ColourScale

    nside = healpix.nside_of(plane.kelvin)
    figure = new_figure(PAGE_WIDTH_IN, _HEIGHT_IN, title)
    sky = _Mollweide(int(np.clip(_PIXELS_PER_NSIDE * nside, *_WIDTHS)))
    pixels, weights = healpix.interpolation(nside, sky.directions)
    kelvin, error_k, coverage_s = (
        (values[pixels] * weights).sum(axis=0) for values in (plane.kelvin, plane.error_k, plane.coverage_s)
    )
    low, high = np.percentile(plane.kelvin[plane.kelvin > 0] if (plane.kelvin > 0).any() else [1], [1, 99.9])
    label = (
        f"Brightness temperature (K) in Galactic coordinates, at a resolution of {plane.resolution_deg:.1f}°"
    )
    low = max(low, np.nanmedian(plane.kelvin) / 4)
    high = max(high, 2 * low)
    scale = ColourScale(COLOUR_MAP, (np.log(low), np.log(high)))
    rounds = np.array(LogLocator(subs=(1, 2, 5)).tick_values(low, high))
    ticks = {np.log(tick): f"{tick:,.0f}" for tick in rounds[(low <= rounds) & (rounds <= high)]}
    axes = sky.draw(figure, (0.35, 2.25, 6.3), np.log(kelvin.clip(low)), scale, label, ticks)
    sky.graticule(axes)
    for row in plane.sources:
        if row["source"] != UNIDENTIFIED:
            place = sky.place(*frames.galactic_deg(frames.direction(row["ra"], row["dec"])))
            axes.plot(*place, "o", markersize=5, markerfacecolor="none", markeredgewidth=0.6, color=MARK)
            box = {"facecolor": "black", "alpha": 0.45, "pad": 1, "linewidth": 0}
            side = 1 if place[0] < 0 else -1
            axes.annotate(
                row["source"],
                place,
                (6 * side, 0),
                textcoords="offset points",
                color=MARK,
                fontsize=FONT_PT - 1,
                va="center",
                ha="left" if side > 0 else "right",
                bbox=box,
            )
    coverage_s[np.isnan(kelvin)] = np.nan
    for left, values, name in (
        (0.55, error_k, "Standard error (K)"),
        (3.75, coverage_s, "Time in the beam (s)"),
    ):
        sky.draw(figure, (left, 0.3, 2.7), values, ColourScale("viridis", (0, np.nanmax(values))), name)
    save_figure(figure, path)
