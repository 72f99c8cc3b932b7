"""The figures of images: the three side by side, and an overview of a run's epochs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.imaging.images import SkyImages
from lofarfa.imaging.sources import measured_sources
from lofarfa.plots.captions import array_text, utc_text
from lofarfa.plots.figures import save_figure
from lofarfa.plots.sky import Panel, colour_limits, shrink, sky_figure
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import frames
from lofarfa.sky.flux_scale import DETECTION_SIGMAS
from lofarfa.sky.grid import SkyGrid

_TITLES = {"before": "Data", "sources": "Bright sources", "residual": "Residual"}
_THUMBNAIL_PIXELS = 128  # at least, across
_OVERVIEW_ROWS, _OVERVIEW_COLUMNS = 3, 4  # at most


def source_labels(images: SkyImages, settings: ImageSettings) -> dict[str, list[float]]:
    """The column and row of each measured source that is detected."""
    grid, (fluxes, errors), labels = images.grid, images.signals, {}
    for source, flux, error in zip(measured_sources(grid.phased, settings), fluxes, errors, strict=True):
        if flux > DETECTION_SIGMAS * error:
            place = grid.to_pixels(source.direction(images.time_s))
            if np.all((place >= 0) & (place < grid.size)):
                labels[source.name] = place.tolist()
    return labels


def caption(images: SkyImages) -> str:
    """The station, the frequencies and the time."""
    low, high = np.array(images.band_hz) / 1e6
    band = f"{images.frequency_hz / 1e6:.2f}" if high - low < 0.02 * low else f"{low:.1f}–{high:.1f}"
    start, end = (utc_text(time_s + 0.5) for time_s in images.span_s)
    period = start if images.span_s[1] - images.span_s[0] < 2 else f"{start}–{end[11:]}"
    hand = f"   {images.lone_hand} alone" if images.lone_hand else ""
    return f"{array_text(images.array)}   {band} MHz   {period} UTC{hand}"


def sky_panels(images: SkyImages, settings: ImageSettings) -> list[Panel]:
    """The three images of Stokes I."""
    labels = source_labels(images, settings)
    return [
        Panel(_TITLES[name], planes[0], labels, whole_sky=images.grid.whole_sky, stretch=settings.stretch)
        for name, planes in images.three().items()
    ]


def _wcs(grid: SkyGrid) -> Any:
    from astropy.wcs import WCS

    wcs, pixel_deg = WCS(naxis=2), np.degrees(grid.pixel)
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---SIN", "DEC--SIN"], frames.ra_dec(grid.centre)
    wcs.wcs.crpix, wcs.wcs.cdelt, wcs.wcs.lonpole = [grid.size // 2 + 1] * 2, [-pixel_deg, pixel_deg], 180
    return wcs


def draw_summary(path: Path, images: SkyImages, settings: ImageSettings) -> None:
    """With Q, U and V of the data in a second row, if there are any."""
    grid, title, panels = images.grid, caption(images), sky_panels(images, settings)
    if not grid.whole_sky:
        ra, dec = frames.ra_dec(grid.centre)
        width = 2 * np.degrees(np.arcsin(grid.size * grid.pixel / 2))
        title += f"   {width:.3g}° around {ra:.3f}°, {dec:+.3f}°"
    if len(polarised := images.planes[0, 1:]):
        reach = float(np.abs(np.nan_to_num(polarised)).max())
        panels += [
            Panel(
                f"Data, Stokes {name}", plane, limits=(-reach, reach), whole_sky=grid.whole_sky, signed=True
            )
            for name, plane in zip("QUV", polarised, strict=True)
        ]
    wcs = _wcs(grid) if settings.grid else None
    save_figure(sky_figure(title, [replace(panel, wcs=wcs) for panel in panels], images.unit), path)


def thumbnail(images: SkyImages, settings: ImageSettings) -> Panel:
    """A small picture of the data, for the overview."""
    panel = sky_panels(images, settings)[0]
    values = shrink(panel.values, _THUMBNAIL_PIXELS).copy()
    labels = {
        name: np.multiply(at, len(values) / images.grid.size).tolist() for name, at in panel.labels.items()
    }
    title = f"{array_text(images.array)}   {utc_text(images.time_s)[:-3]}"
    return replace(panel, title=title, values=values, labels=labels)


def draw_overview(path: Path, thumbnails: Sequence[Panel], units: Sequence[str]) -> None:
    """Epochs spread evenly over the run, on one colour scale if all are in Jy."""
    count = min(len(thumbnails), _OVERVIEW_ROWS * _OVERVIEW_COLUMNS)
    panels = [thumbnails[number] for number in np.linspace(0, len(thumbnails) - 1, count).round().astype(int)]
    if set(units) == {"Jy/beam"}:
        lows, highs = np.transpose([colour_limits(panel.values) for panel in panels])
        panels = [replace(panel, limits=(lows.min(), float(np.quantile(highs, 0.75)))) for panel in panels]
    title = f"The data of {count} of {len(thumbnails)} epochs (UTC)"
    per_row = -(-count // -(-count // _OVERVIEW_COLUMNS))
    save_figure(sky_figure(title, panels, " or ".join(sorted(set(units))), per_row=per_row), path)
