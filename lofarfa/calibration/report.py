"""report.html: the decision on a calibration, and the measurements behind it, in one file."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa import __version__
from lofarfa.calibration import decision, faults, figures
from lofarfa.calibration.held_out import MOST_ANTENNAS, Comparison
from lofarfa.calibration.intervals import Intervals
from lofarfa.calibration.station import Calibration
from lofarfa.calibration.status import NO_DATA, OK, STATUSES, code
from lofarfa.calibration.table import NewTable
from lofarfa.factor.robust import median
from lofarfa.plots.captions import utc_text
from lofarfa.plots.figures import png_base64
from lofarfa.plots.pages import template

_DPI = 160
_PAGE = template("calibration.html", "lofarfa.calibration")  # compiled while the workers are busy


@dataclass(frozen=True, eq=False)
class CalibrationResults:
    """All that the report tells.

    Attributes
    ----------
    summaries : of all records
    feeds : the letters of those that have data
    rows : of antennas.ecsv
    previous : the previous table's name, or ""
    """

    calibration: Calibration
    intervals: Intervals
    summaries: NDArray[np.void]
    feeds: Mapping[int, str]
    rows: Sequence[dict[str, Any]]
    table: NewTable | None
    decision: decision.Decision
    comparison: Comparison | None
    sources: Sequence[str]
    previous: str
    failures: Sequence[str]


def _unused_bands(results: CalibrationResults) -> list[tuple[str, str]]:
    """Ranges of subbands that a polarisation of the fit lacks, each with the commonest reason."""
    frequencies_hz, order = results.calibration.frequencies_hz, np.argsort(results.summaries["frequency_hz"])
    starts = np.searchsorted(results.summaries["frequency_hz"][order], frequencies_hz)
    reasons = []
    statuses = results.intervals.statuses[order]
    lacks = ~np.logical_or.reduceat(statuses == code(OK), starts)
    for own, feeds in zip(np.split(statuses, starts[1:]), lacks.tolist(), strict=True):
        lacking = np.bincount(own[:, feeds].ravel(), minlength=len(STATUSES))
        lacking[code(NO_DATA)] = 0
        reasons.append(STATUSES[lacking.argmax()] if lacking.any() else "")
    bands = []
    for reason, members in groupby(zip(reasons, frequencies_hz / 1e6, strict=True), key=lambda pair: pair[0]):
        mhz = [frequency for _, frequency in members]
        if reason:
            bands.append(("–".join(dict.fromkeys(f"{edge:.2f}" for edge in (mhz[0], mhz[-1]))), reason))
    return bands


def _png(draw: Callable[..., Any], *arguments: Any) -> str:
    return png_base64(draw(*arguments), _DPI)


def figure_jobs(results: CalibrationResults) -> dict[str, Callable[[], str]]:
    """Each gives a PNG in base 64, the slowest first. Under a wrong clock there is nothing true to show."""
    if not results.rows:
        return {}
    calibration, feeds = results.calibration, list(results.feeds)
    statuses = np.reshape([row["status"].split(",")[0] for row in results.rows], (-1, len(feeds)))
    jobs: dict[str, Callable[[], str]] = {
        "residuals": partial(_png, figures.residuals, calibration, results.intervals, feeds),
        "gains": partial(_png, figures.gain_grid, calibration, (statuses != OK).any(axis=1)),
        "inputs": partial(_png, figures.by_input, calibration, results.feeds),
        "map": partial(_png, figures.field_map, calibration.array, statuses),
    }
    if len(calibration.frequencies_hz) == 1:
        del jobs["gains"]
    if results.comparison:
        titles = (
            "Previous table" if results.previous else "Uncalibrated",
            "New table" if results.table else "New gains",
        )
        jobs["sky"] = partial(_png, figures.before_and_after, results.comparison, titles)
    return jobs


def draw_and_write_report(path: Path, results: CalibrationResults) -> None:
    write_report(path, results, {name: job() for name, job in figure_jobs(results).items()})


def write_report(path: Path, results: CalibrationResults, pngs: Mapping[str, str]) -> None:
    """With what all the `figure_jobs` gave, or none."""
    calibration, summaries, rows = results.calibration, results.summaries, results.rows
    counts = Counter(STATUSES[number] for number in results.intervals.statuses.ravel().tolist())
    del counts[NO_DATA]
    typical = {
        key: float(median(np.array([np.nan, *(row.get(key, np.nan) for row in rows)])))
        for key in ("phase_error", "delay_error", "scatter", "sefd", "frequency")
    }
    page = _PAGE.render(
        results=results,
        array=calibration.array,
        version=__version__,
        most_imaged=MOST_ANTENNAS,
        most_shown=figures.MOST_LABELS,
        good=results.decision.advice in (decision.LOAD, decision.NO_NEED),
        actions={
            action: (decision.fault_lines(rows, action), [row for row in rows if row["action"] == action])
            for action in (faults.REPAIR, faults.ABSORBED, faults.OBSERVE)
        },
        shared=decision.shared_lines(calibration),
        xy=decision.xy_line(calibration, results.intervals) if len(results.feeds) > 1 and rows else "",
        start=utc_text((summaries["time_s"] - summaries["duration_s"] / 2).min()),
        end=utc_text((summaries["time_s"] + summaries["duration_s"] / 2).max()),
        typical={key: value for key, value in typical.items() if np.isfinite(value)},
        statuses=counts.most_common(),
        unused=_unused_bands(results),
        feeds=list(results.feeds.values()),
        band_mhz=[edge / 1e6 for edge in figures.band_hz(calibration)],
        figures=pngs,
    )
    path.write_text(page, encoding="utf-8")
