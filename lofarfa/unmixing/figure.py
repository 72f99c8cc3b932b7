"""summary.png of `unmix`: one sky per signature."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from lofarfa.plots.canvas import save_png
from lofarfa.plots.panels import Panel, draw_panels, sky_labels
from lofarfa.sky.bearings import Bearing
from lofarfa.sky.frames import azimuth_elevation

_PER_ROW = 3


def _panel(title: str, bearing: Bearing) -> Panel:
    azimuth, elevation = azimuth_elevation(bearing.enu)
    label = f"{azimuth:.0f}°, {elevation:.0f}°" if bearing.status == "ok" else bearing.status
    return Panel(title, bearing.image, sky_labels({label: bearing.enu}, len(bearing.image)), (0.0, 1.0))


def draw_signatures(path: Path, caption: str, titles: Sequence[str], bearings: Sequence[Bearing]) -> None:
    panels = [_panel(title, bearing) for title, bearing in zip(titles, bearings, strict=True)]
    rows = [
        draw_panels("" if start else caption, panels[start : start + _PER_ROW], "match to a plane wave")
        for start in range(0, len(panels), _PER_ROW)
    ]
    page = Image.new("RGB", (rows[0].width, len(rows) * rows[0].height), "white")
    for number, row in enumerate(rows):
        page.paste(row, (0, number * row.height))
    save_png(page, path)
