"""summary.png: the three images side by side."""

from pathlib import Path

import numpy as np

from lofarfa.imaging.images import SkyImages
from lofarfa.plots.captions import array_text, utc_text
from lofarfa.plots.figures import save_figure
from lofarfa.plots.sky import Panel, sky_figure
from lofarfa.sky import catalogue, frames
from lofarfa.sky.grid import SkyGrid

_TITLES = {"before": "Data", "sources": "Bright sources", "residual": "Residual"}


def source_labels(grid: SkyGrid, time_s: float) -> dict[str, list[float]]:
    """The column and row of each catalogue source on the grid."""
    places = grid.to_pixels(catalogue.directions(time_s))
    inside = np.all((places >= 0) & (places < grid.size), axis=1).tolist()
    return {
        source.name: place.tolist()
        for source, place, shown in zip(catalogue.SOURCES, places, inside, strict=True)
        if shown
    }


def caption(images: SkyImages) -> str:
    """The station, the frequencies and the time."""
    low, high = np.array(images.band_hz) / 1e6
    band = f"{images.frequency_hz / 1e6:.2f}" if high - low < 0.02 * low else f"{low:.1f}–{high:.1f}"
    start, end = (utc_text(time_s + 0.5) for time_s in images.span_s)
    period = start if images.span_s[1] - images.span_s[0] < 2 else f"{start}–{end[11:]}"
    return f"{array_text(images.array)}   {band} MHz   {period} UTC"


def sky_panels(images: SkyImages) -> list[Panel]:
    labels, whole_sky = source_labels(images.grid, images.time_s), images.grid.whole_sky
    return [
        Panel(_TITLES[name], plane, labels, whole_sky=whole_sky) for name, plane in images.three().items()
    ]


def draw_summary(path: Path, images: SkyImages, unit: str) -> None:
    grid, title = images.grid, caption(images)
    if not grid.whole_sky:
        ra, dec = frames.ra_dec(grid.centre)
        width = 2 * np.degrees(np.arcsin(grid.size * grid.pixel / 2))
        title += f"   {width:.3g}° around {ra:.3f}°, {dec:+.3f}°"
    save_figure(sky_figure(title, sky_panels(images), unit), path)
