"""summary.png of `unmix`: one sky per signature."""

from collections.abc import Sequence
from pathlib import Path

from lofarfa.plots.figures import save_figure
from lofarfa.plots.sky import Panel, sky_figure, sky_labels
from lofarfa.sky.frames import azimuth_elevation
from lofarfa.unmixing.bearing import Bearing


def _panel(title: str, bearing: Bearing) -> Panel:
    azimuth, elevation = azimuth_elevation(bearing.enu)
    label = f"{azimuth:.0f}°, {elevation:.0f}°" if bearing.status == "ok" else bearing.status
    return Panel(title, bearing.image, sky_labels({label: bearing.enu}, len(bearing.image)), (0.0, 1.0))


def draw_signatures(path: Path, caption: str, titles: Sequence[str], bearings: Sequence[Bearing]) -> None:
    panels = [_panel(title, bearing) for title, bearing in zip(titles, bearings, strict=True)]
    save_figure(sky_figure(caption, panels, "match to a plane wave"), path)
