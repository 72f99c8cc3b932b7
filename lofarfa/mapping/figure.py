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

_WIDTH = 1000  # pixels
_HEIGHT_IN = 5.9
_BLANK = "#d9d9d9"


class _Mollweide:
    """Longitude rises to the left, from the Galactic centre in the middle."""

    def __init__(self) -> None:
        from astropy.wcs import WCS

        self.wcs = WCS(naxis=2)
        self.wcs.wcs.ctype, self.wcs.wcs.crpix = (
            ["GLON-MOL", "GLAT-MOL"],
            [(_WIDTH + 1) / 2, (_WIDTH / 2 + 1) / 2],
        )
        self.wcs.wcs.cdelt = np.array([-1, 1]) * np.degrees(4 * np.sqrt(2)) / _WIDTH
        longitude, latitude = self.wcs.wcs_pix2world(*np.meshgrid(range(_WIDTH), range(_WIDTH // 2)), 0)
        self.inside = np.isfinite(longitude + latitude)
        self.directions = (
            frames.direction(longitude[self.inside], latitude[self.inside]) @ healpix.galactic_to_icrs().T
        )

    def place(self, longitude_deg: Any, latitude_deg: Any) -> list[NDArray]:
        return self.wcs.wcs_world2pix(*np.broadcast_arrays(longitude_deg, latitude_deg), 0)

    def draw(
        self, figure: "Figure", box: tuple[float, ...], values: NDArray, label: str, **style: Any
    ) -> Any:
        """Values at `directions`, over a colour bar. The box is left, bottom and width in inches."""
        left, bottom, width = box
        scale = np.tile([PAGE_WIDTH_IN, _HEIGHT_IN], 2)
        axes = figure.add_axes(tuple(np.array([left, bottom + 0.2, width, width / 2]) / scale))
        bar = figure.add_axes(tuple(np.array([left + width / 5, bottom + 0.05, width * 3 / 5, 0.08]) / scale))
        image, latitudes = np.full(self.inside.shape, np.nan), np.linspace(-90, 90, 181)
        image[self.inside] = values
        edge = np.concatenate([self.place(179.999, latitudes), self.place(-179.999, -latitudes)], axis=1)
        axes.fill(*edge, color=_BLANK, linewidth=0, zorder=0)
        shown = axes.imshow(image, origin="lower", zorder=1, **style)
        axes.plot(*edge, color="black", linewidth=0.6, clip_on=False)
        axes.set_axis_off()
        figure.colorbar(shown, cax=bar, orientation="horizontal").set_label(
            label, fontsize=FONT_PT, labelpad=1
        )
        bar.tick_params(which="both", labelsize=FONT_PT - 1, length=2, pad=1)
        return axes, bar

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
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import LogLocator, NullFormatter

    figure, sky = new_figure(PAGE_WIDTH_IN, _HEIGHT_IN, title), _Mollweide()
    pixels, weights = healpix.interpolation(healpix.nside_of(plane.kelvin), sky.directions)
    kelvin, error_k, coverage_s = (
        (values[pixels] * weights).sum(axis=0) for values in (plane.kelvin, plane.error_k, plane.coverage_s)
    )
    low, high = np.percentile(plane.kelvin[plane.kelvin > 0] if (plane.kelvin > 0).any() else [1], [1, 99.9])
    label = (
        f"Brightness temperature (K) in Galactic coordinates, at a resolution of {plane.resolution_deg:.1f}°"
    )
    low = max(low, np.nanmedian(plane.kelvin) / 4)
    norm = LogNorm(low, max(high, 2 * low))
    axes, bar = sky.draw(figure, (0.35, 2.25, 6.3), kelvin.clip(low), label, cmap=COLOUR_MAP, norm=norm)
    bar.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter="{x:,.0f}",
        minor_formatter=NullFormatter(),
    )
    sky.graticule(axes)
    for row in plane.sources:
        if row["source"] != UNIDENTIFIED:
            place = sky.place(*frames.galactic_deg(frames.direction(row["ra"], row["dec"])))
            axes.plot(*place, "o", markersize=5, markerfacecolor="none", markeredgewidth=0.6, color=MARK)
            box = {"facecolor": "black", "alpha": 0.45, "pad": 1, "linewidth": 0}
            side = 1 if place[0] < _WIDTH / 2 else -1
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
    sky.draw(figure, (0.55, 0.3, 2.7), error_k, "Standard error (K)", cmap="viridis", vmin=0)
    coverage_s[np.isnan(kelvin)] = np.nan
    sky.draw(figure, (3.75, 0.3, 2.7), coverage_s, "Time in the beam (s)", cmap="viridis", vmin=0)
    save_figure(figure, path)
