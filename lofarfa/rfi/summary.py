"""summary.png of `subtract`: the worst snapshot, over a chart of when and where anything was removed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.plots.captions import sky_title
from lofarfa.plots.figures import COLOUR_MAP, FONT_PT, PAGE_WIDTH_IN, new_figure, save_figure
from lofarfa.plots.sky import Panel, colour_limits, sky_figure, sky_labels
from lofarfa.sky import catalogue, frames
from lofarfa.sky.imager import sky_image
from lofarfa.sky.model_visibilities import BeforeAndAfter

_CHART_IN = 2.0
_RANGE_DB = (-35, 10)
_STATES = {"clean": "#dee2e6", "a burst was kept": "#46aae6", "flagged": "#00965a"}
_SKY_PIXELS = 256


def _bin_starts(values: Sequence[NDArray], most: int) -> NDArray:
    distinct = np.unique(np.concatenate(values))
    return distinct[:: -(-len(distinct) // most)]


class Occupancy:
    """What happened in bins of time and frequency, which skip the gaps in the data."""

    def __init__(self, times_s: Sequence[NDArray], frequencies_hz: Sequence[NDArray]) -> None:
        self.times_s, self.frequencies_hz = _bin_starts(times_s, 390), _bin_starts(frequencies_hz, 130)
        shape = len(self.frequencies_hz), len(self.times_s)
        self.seen, self.kept, self.flagged = np.zeros((3, *shape), bool)
        self.removed = np.zeros(shape)

    def place(self, time_s: NDArray | float, frequency_hz: NDArray | float) -> tuple[NDArray, NDArray]:
        """An index into the arrays above."""
        rows = np.searchsorted(self.frequencies_hz, np.add(frequency_hz, 1), side="right")
        columns = np.searchsorted(self.times_s, np.add(time_s, 1e-4), side="right")
        return (rows - 1).clip(0), (columns - 1).clip(0)


def _draw_chart(figure: Any, occupancy: Occupancy, title: str) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    def add_axes(left: float, bottom: float, width: float, height: float) -> Any:
        axes = figure.add_axes(np.divide([left, bottom, width, height], np.tile(figure.get_size_inches(), 2)))
        axes.tick_params(labelsize=FONT_PT - 1, length=2)
        return axes

    axes, times_s, frequencies_hz = add_axes(0.6, 0.4, 5.1, 1.35), occupancy.times_s, occupancy.frequencies_hz
    states = np.where(occupancy.seen, np.where(occupancy.flagged, 2, occupancy.kept), np.nan)
    removed = np.where((occupancy.removed > 0) & ~occupancy.flagged, occupancy.removed, np.nan)
    options = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    axes.imshow(states, ListedColormap(list(_STATES.values())), vmin=0, vmax=2, **options)
    image = axes.imshow(10 * np.log10(removed), COLOUR_MAP, vmin=_RANGE_DB[0], vmax=_RANGE_DB[1], **options)
    columns, rows = (
        np.unique(np.linspace(0, len(axis) - 1, 6).astype(int)) for axis in (times_s, frequencies_hz)
    )
    axes.set_xticks(columns, [frames.iso_time(time_s)[11:19] for time_s in times_s[columns]])
    axes.set_yticks(rows, [f"{frequency_hz / 1e6:.2f}" for frequency_hz in frequencies_hz[rows]])
    days = " to ".join(dict.fromkeys(frames.iso_time(time_s)[:10] for time_s in times_s[[0, -1]]))
    axes.set_xlabel(f"UTC, {days}", fontsize=FONT_PT)
    axes.set_ylabel("MHz", fontsize=FONT_PT)
    axes.set_title(title, fontsize=FONT_PT, y=1)
    bar = figure.colorbar(image, add_axes(5.85, 0.95, 0.08, 0.8))
    bar.set_label("removed, dB\nover the noise", fontsize=FONT_PT - 1)
    keys = [Patch(color=colour, label=label) for label, colour in _STATES.items()]
    axes.legend(handles=keys, loc="lower left", bbox_to_anchor=(1, -0.1), fontsize=FONT_PT - 1, frameon=False)


def _sky_figure(snapshot: BeforeAndAfter) -> Any:
    array = snapshot.array
    present = np.where(snapshot.matrices[0] != 0, snapshot.matrices, np.nan)
    before, after = sky_image(present, array.enu_m, snapshot.frequency_hz, _SKY_PIXELS)
    places = catalogue.directions_enu(array, snapshot.time_s)
    up = {source.name: enu for source, enu in zip(catalogue.SOURCES, places, strict=True) if enu[2] > 0}
    labels = sky_labels(up, _SKY_PIXELS)
    panels = [
        Panel("Data", before, labels),
        Panel("Removed", before - after, labels, colour_limits(before)),
        Panel("Cleaned", after, labels),
    ]
    title = sky_title(array, snapshot.frequency_hz, snapshot.time_s)
    title += "" if snapshot.calibrated else "   (gains unknown)"
    return sky_figure(title, panels, "of the noise per beam", below_in=_CHART_IN)


def draw_summary(path: Path, occupancy: Occupancy, worst: BeforeAndAfter | None, title: str) -> None:
    figure = _sky_figure(worst) if worst and worst.matrices[0].any() else new_figure(PAGE_WIDTH_IN, _CHART_IN)
    _draw_chart(figure, occupancy, title)
    save_figure(figure, path)
