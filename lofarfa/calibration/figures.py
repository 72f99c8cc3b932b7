"""The figures of the calibration report."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.held_out import Comparison
from lofarfa.calibration.station import Calibration
from lofarfa.plots.captions import sky_title
from lofarfa.plots.figures import FONT_PT, PAGE_WIDTH_IN, new_figure
from lofarfa.plots.sky import Panel, colour_limits, sky_figure, sky_labels
from lofarfa.sky.array import AntennaArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEED_COLOURS = ("#1f63c4", "#e0590b")
STATUS_COLOURS = {
    "ok": "#a9cdb2",
    "dead": "#191919",
    "swapped": "#7b3294",
    "weak": "#e6b800",
    "noisy": "#d7301f",
    "oscillating": "#f768a1",
    "reversed": "#1f63c4",
    "delay changed": "#f07c00",
    "unsolved": "#999999",
}
_REJECTED = "#aaaaaa"
_MOST_LABELS = 128
_MOST_AMPLITUDE = 2.0
_MOST_DOTS, _LINE_POINTS = 64, 65
#: The layout of one antenna's two boxes, in a cell of unit size: their width, height and lower edges.
_BOX_WIDTH, _BOX_HEIGHT, _BOX_BOTTOMS = 0.92, 0.37, (0.43, 0.03)


def _short_name(name: str) -> str:
    return re.sub(r"^.*?(\d{1,3})$", lambda found: str(int(found[1])), name)[-4:]


def field_map(array: AntennaArray, statuses: NDArray) -> "Figure":
    """The antennas from above. Each half of a dot has the colour of one input's (antenna, feed) status."""
    from matplotlib.markers import MarkerStyle

    figure = new_figure(PAGE_WIDTH_IN, 5)
    axes = figure.add_axes((0.08, 0.09, 0.7, 0.89), aspect="equal", adjustable="datalim")
    east, north = array.enu_m[:, :2].T
    size = float(np.clip(6000 / len(array), 12, 70))
    for status, colour in STATUS_COLOURS.items():
        for side, own in (("left", statuses[:, 0] == status), ("right", statuses[:, -1] == status)):
            if own.any():
                marker = MarkerStyle("o", fillstyle=side)  # type: ignore[arg-type]
                axes.scatter(east[own], north[own], size, colour, marker=marker, lw=0, label=status)
    for name, x, y, faulty in zip(
        array.antenna_names, east, north, (statuses != "ok").any(axis=1), strict=True
    ):
        if faulty or len(array) <= _MOST_LABELS:
            style: dict[str, Any] = {"weight": "bold"} if faulty else {"color": "#555555"}
            axes.text(
                x,
                y,
                f"\n\n{_short_name(name)}",
                size=FONT_PT - 1,
                ha="center",
                va="center",
                parse_math=False,
                **style,
            )
    legend = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(
        legend.values(), legend, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=FONT_PT + 1
    )
    axes.set_xlabel("East (m)", size=FONT_PT + 1)
    axes.set_ylabel("North (m)", size=FONT_PT + 1)
    axes.tick_params(labelsize=FONT_PT)
    return figure


def _heights(gains: NDArray) -> NDArray[np.float64]:
    """(2, ...) where phases and amplitudes lie in a cell."""
    shares = [0.5 + np.angle(gains) / (2 * np.pi), np.minimum(np.abs(gains) / _MOST_AMPLITUDE, 1)]
    return np.array(
        [bottom + _BOX_HEIGHT * share for bottom, share in zip(_BOX_BOTTOMS, shares, strict=True)]
    )


def band_hz(calibration: Calibration) -> tuple[float, float]:
    """The range of frequencies in `gain_grid`."""
    solved_hz = calibration.frequencies_hz[np.isfinite(calibration.gains).any(axis=(1, 2))]
    margin_hz = max(0.03 * np.ptp(solved_hz), 2e5)
    return float(solved_hz[0] - margin_hz), float(solved_hz[-1] + margin_hz)


def gain_grid(calibration: Calibration, titles: Sequence[str], faulty: NDArray[np.bool_]) -> "Figure":
    """Each antenna's phases and amplitudes against frequency. One axes holds all, which is far quicker."""
    from matplotlib.collections import PolyCollection

    n_columns = 8 if len(titles) <= _MOST_LABELS else 12
    row, column = np.divmod(np.arange(len(titles)), n_columns)
    figure = new_figure(PAGE_WIDTH_IN, 0.9 * PAGE_WIDTH_IN * (row[-1] + 1) / n_columns)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.04, n_columns - 0.04), ylim=(-row[-1], 1))
    axes.set_axis_off()
    box = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * [_BOX_WIDTH, _BOX_HEIGHT]
    corners = np.concatenate([np.column_stack([column, bottom - row]) for bottom in _BOX_BOTTOMS])
    faces = np.where(np.tile(faulty, 2), "#fdf0d8", "#ffffff").tolist()
    axes.add_collection(PolyCollection(list(corners[:, None] + box), fc=faces, ec="#999999", lw=0.4), False)
    for title, x, y in zip(titles, column, 0.84 - row, strict=True):
        axes.text(x, y, title, size=44 / n_columns, parse_math=False)

    low_hz, high_hz = band_hz(calibration)

    def draw(frequencies_hz: NDArray, heights: NDArray, style: str, colour: str) -> None:
        x = column + _BOX_WIDTH * (frequencies_hz[:, None] - low_hz) / (high_hz - low_hz)
        y = (heights - row).mT
        axes.plot(
            np.broadcast_to(x.T, y.shape).ravel(), y.ravel(), style, color=colour, ms=1.4, mew=0, lw=0.4
        )

    solved = np.flatnonzero(np.isfinite(calibration.gains).any(axis=(1, 2)))
    shown = solved[:: -(-len(solved) // _MOST_DOTS)]
    line_hz = np.append(np.linspace(low_hz, high_hz, _LINE_POINTS), np.nan)
    for feed, (fit, colour) in enumerate(zip(calibration.fits, FEED_COLOURS, strict=True)):
        for subbands, shade in ((shown[~fit.used[shown]], _REJECTED), (shown[fit.used[shown]], colour)):
            draw(
                calibration.frequencies_hz[subbands], _heights(calibration.gains[subbands, feed]), "o", shade
            )
        if not calibration.problem:
            lines = _heights(fit.gains(line_hz))
            lines[:, 1:][np.abs(np.diff(lines, axis=1)) > _BOX_HEIGHT / 2] = np.nan  # where a phase wraps
            draw(line_hz, lines, "-", colour)
    return figure


def before_and_after(comparison: Comparison, titles: tuple[str, str]) -> "Figure":
    """Both images, on one colour scale."""
    sample, limits = comparison.sample, colour_limits(comparison.images[1])
    labels = sky_labels(comparison.directions, comparison.images.shape[-1])
    panels = [
        Panel(title, image, labels, limits) for title, image in zip(titles, comparison.images, strict=True)
    ]
    return sky_figure(
        sky_title(sample.array, sample.frequency_hz, sample.time_s), panels, "data units per beam"
    )
