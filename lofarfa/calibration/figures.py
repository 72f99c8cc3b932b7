"""The figures of the calibration report."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.antenna_table import binned_sefd_jy, input_numbers
from lofarfa.calibration.faults import RCUS_PER, SIGMAS
from lofarfa.calibration.held_out import Comparison
from lofarfa.calibration.intervals import Intervals
from lofarfa.calibration.quality import HARMFUL_PHASE
from lofarfa.calibration.station import Calibration
from lofarfa.plots.captions import sky_title
from lofarfa.plots.figures import FONT_PT, PAGE_WIDTH_IN, new_figure
from lofarfa.plots.sky import Panel, colour_limits, sky_figure, sky_labels
from lofarfa.sky.array import AntennaArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FEED_COLOURS = ("#1f63c4", "#e0590b")
STATUS_COLOURS = {
    "ok": "#a9cdb2",
    "dead": "#191919",
    "swapped": "#7b3294",
    "exchanged": "#00897b",
    "misplaced": "#8d5524",
    "misfit": "#5c6bc0",
    "weak": "#e6b800",
    "noisy": "#d7301f",
    "oscillating": "#f768a1",
    "reversed": "#1f63c4",
    "delay changed": "#f07c00",
    "unsolved": "#999999",
    "excluded": "#dddddd",
}
_REJECTED = "#aaaaaa"
#: The antennas that a figure names.
MOST_LABELS = 96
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
        if faulty or len(array) <= MOST_LABELS:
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
    _label(axes, "East (m)", "North (m)")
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
    solved_hz = solved_hz if solved_hz.size else calibration.frequencies_hz
    margin_hz = max(0.03 * np.ptp(solved_hz), 2e5)
    return float(solved_hz[0] - margin_hz), float(solved_hz[-1] + margin_hz)


def gain_grid(calibration: Calibration, faulty: NDArray[np.bool_]) -> "Figure":
    """Each antenna's phases and amplitudes against frequency. One axes holds all, which is far quicker."""
    from matplotlib.collections import PolyCollection

    array = calibration.array
    shown = np.arange(len(array))
    shown = np.sort(np.lexsort((shown % -(-len(array) // MOST_LABELS), ~faulty))[:MOST_LABELS])
    titles = [
        name if array.rcus is None else f"{name[-6:]}  RCU {','.join(map(str, array.rcus[number]))}"
        for number, name in zip(shown, np.array(array.antenna_names)[shown], strict=True)
    ]
    n_columns = 8
    row, column = np.divmod(np.arange(len(titles)), n_columns)
    figure = new_figure(PAGE_WIDTH_IN, 0.9 * PAGE_WIDTH_IN * (row[-1] + 1) / n_columns)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.04, n_columns - 0.04), ylim=(-row[-1], 1))
    axes.set_axis_off()
    box = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * [_BOX_WIDTH, _BOX_HEIGHT]
    corners = np.concatenate([np.column_stack([column, bottom - row]) for bottom in _BOX_BOTTOMS])
    faces = np.where(np.tile(faulty[shown], 2), "#fdf0d8", "#ffffff").tolist()
    axes.add_collection(PolyCollection(list(corners[:, None] + box), fc=faces, ec="#999999", lw=0.4), False)
    for title, x, y in zip(titles, column, 0.84 - row, strict=True):
        axes.text(x, y, title, size=FONT_PT - 2, parse_math=False)

    low_hz, high_hz = band_hz(calibration)

    def draw(frequencies_hz: NDArray, heights: NDArray, style: str, colour: str) -> None:
        x = column + _BOX_WIDTH * (frequencies_hz[:, None] - low_hz) / (high_hz - low_hz)
        y = (heights[..., shown] - row).mT
        axes.plot(
            np.broadcast_to(x.T, y.shape).ravel(), y.ravel(), style, color=colour, ms=1.4, mew=0, lw=0.4
        )

    solved = np.flatnonzero(np.isfinite(calibration.gains).any(axis=(1, 2)))
    dots = solved[:: -(-len(solved) // _MOST_DOTS)]
    line_hz = np.append(np.linspace(low_hz, high_hz, _LINE_POINTS), np.nan)
    for feed, (fit, colour) in enumerate(zip(calibration.fits, FEED_COLOURS, strict=True)):
        for subbands, shade in ((dots[~fit.used[dots]], _REJECTED), (dots[fit.used[dots]], colour)):
            draw(
                calibration.frequencies_hz[subbands], _heights(calibration.gains[subbands, feed]), "o", shade
            )
        if not calibration.problem:
            lines = _heights(fit.gains(line_hz))
            lines[:, 1:][np.abs(np.diff(lines, axis=1)) > _BOX_HEIGHT / 2] = np.nan  # where a phase wraps
            draw(line_hz, lines, "-", colour)
    return figure


def _input_axis(array: AntennaArray) -> tuple[NDArray[np.intp], str]:
    """(feed, antenna) the number of each input, and what that is."""
    if array.rcus is None:
        return np.arange(2 * len(array)).reshape(-1, 2).T, "Input (2 × antenna + feed)"
    return array.rcus.T, "RCU"


def _label(axes: "Axes", x: str, y: str) -> None:
    axes.set_xlabel(x, size=FONT_PT)
    axes.set_ylabel(y, size=FONT_PT)
    axes.tick_params(labelsize=FONT_PT - 1)
    axes.set_title("", y=1)  # or Matplotlib measures all ticks to place it


def by_input(calibration: Calibration, feeds: Mapping[int, str]) -> "Figure":
    """Phase, delay, amplitude and SEFD against the RCU's number. With a previous table, the changes."""
    numbers, (places, name) = input_numbers(calibration), _input_axis(calibration.array)
    rows = [("Phase (°)", numbers["phase"], "phase_error"), ("Delay (ns)", numbers["delay"], "delay_error")]
    if (changes := calibration.changes) and "phase_change" in numbers:
        rows = [
            (
                "Change of phase (°)",
                (numbers["phase_change"] + numbers["shared_change"] + 180) % 360 - 180,
                "phase_error",
            ),
            ("Change of delay (ns)", numbers["delay_change"] + 1e9 * changes.shared_delays_s, "delay_error"),
        ]
    if len(calibration.frequencies_hz) == 1:  # there is no `gain_grid` to show them
        rows.append(("Amplitude", numbers["amplitude"], ""))
    rows.append(("SEFD (MJy)", numbers["sefd"] / 1e6, ""))
    rows = [row for row in rows if np.isfinite(row[1]).any()] or rows[:1]
    figure = new_figure(PAGE_WIDTH_IN, 0.4 + 1.5 * len(rows))
    layout = {
        "left": 0.08,
        "right": 0.99,
        "top": 0.98,
        "bottom": 0.4 / figure.get_figheight(),
        "hspace": 0.06,
    }
    grid = figure.subplots(len(rows), sharex=True, squeeze=False, gridspec_kw=layout)
    for axes, (label, values, error) in zip(grid[:, 0], rows, strict=True):
        for feed, letter in feeds.items():
            axes.plot(places[feed], values[feed], "o", ms=2.5, color=FEED_COLOURS[feed], label=letter)
            if error:
                bars = values[feed] + np.array([[-1], [1], [np.nan]]) * numbers[error][feed]
                axes.plot(places[feed].repeat(3), bars.T.ravel(), lw=0.6, color=FEED_COLOURS[feed])
        _label(axes, name if axes is grid[-1, 0] else "", label)
        if calibration.array.rcus is not None:
            edges = np.arange(0, places.max() + 2, RCUS_PER["subrack"])
            axes.vlines(edges - 0.5, 0, 1, "#999999", lw=0.6, transform=axes.get_xaxis_transform())
    grid[0, 0].legend(fontsize=FONT_PT, ncols=2)
    return figure


def residuals(calibration: Calibration, intervals: Intervals, feeds: Sequence[int]) -> "Figure":
    """Each input's phase less its fit, against time. Over a band, also against frequency, with its SEFD."""
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    (places, name), frequencies_hz = _input_axis(calibration.array), calibration.frequencies_hz
    limit, has_band = np.degrees(2 * HARMFUL_PHASE), len(frequencies_hz) > 1
    figure = new_figure(PAGE_WIDTH_IN, 6.2 if has_band else 3.6)
    bottom, height, width = (0.45, 0.54, 0.39) if has_band else (0.11, 0.87, 0.83)
    minutes = (intervals.history_s - intervals.history_s[0]) / 60
    panels: list[tuple[NDArray, NDArray, str]] = [(intervals.history, minutes, "Minutes from the start")]
    if has_band:
        by_subband = np.angle(calibration.gains * calibration.model(frequencies_hz).conj())
        panels.insert(0, (by_subband, frequencies_hz / 1e6, "Frequency (MHz)"))
    for left, (phases, ticks, label) in zip((0.08, 0.52), panels, strict=False):
        values = np.full((places.max() + 1, len(phases)), np.nan)
        values[places] = np.degrees(phases).transpose(1, 2, 0)
        axes = figure.add_axes((left, bottom, width, height), facecolor=_REJECTED)
        image = axes.imshow(
            values, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower", interpolation="nearest"
        )
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda n, _, ticks=ticks: f"{ticks[int(np.clip(n, 0, len(ticks) - 1))]:.1f}")
        )
        _label(axes, label, name * (phases is panels[0][0]))
    bar = figure.colorbar(image, figure.add_axes((0.92, bottom, 0.012, height)))
    _label(bar.ax, "", "Phase less the fit (°)")
    if not has_band:
        return figure

    axes = figure.add_axes((0.08, 0.07, 0.83, 0.3))
    frequencies_hz, sefd_jy = binned_sefd_jy(calibration)
    for feed in feeds:
        values = np.pad(sefd_jy[:, feed].T / 1e6, ((0, 0), (0, 1)), constant_values=np.nan)
        mhz = np.tile(np.append(frequencies_hz / 1e6, np.nan), len(values))
        axes.plot(mhz, values.ravel(), ".-", ms=1.5, lw=0.4, alpha=0.5, color=FEED_COLOURS[feed])
    axes.set_ylim(0, 3 * np.nanpercentile(sefd_jy, 75) / 1e6 if len(sefd_jy) else 1)
    _label(axes, "Frequency (MHz)", "SEFD of each input (MJy)")
    return figure


def before_and_after(comparison: Comparison, titles: tuple[str, str]) -> "Figure":
    """Both images, on one colour scale. It ends at the brightest calibrator, whatever outshines that."""
    sample, (low, high) = comparison.sample, colour_limits(comparison.images[1])
    contrast = max((new for _, new in comparison.contrasts.values()), default=0)
    limits = low, min(high, contrast * float(np.nanstd(comparison.images[1]))) if contrast > SIGMAS else high
    labels = sky_labels(comparison.directions, comparison.images.shape[-1])
    panels = [
        Panel(title, image, labels, limits) for title, image in zip(titles, comparison.images, strict=True)
    ]
    return sky_figure(
        sky_title(sample.array, sample.frequency_hz, sample.time_s), panels, "data units per beam"
    )
