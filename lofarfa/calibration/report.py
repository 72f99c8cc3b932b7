"""report.html: what a calibration found, in one file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa import __version__
from lofarfa.calibration import figures
from lofarfa.calibration.health import FAULTS, foreign
from lofarfa.calibration.held_out import Comparison
from lofarfa.calibration.means import disturbed
from lofarfa.calibration.records import succeeded
from lofarfa.calibration.station import Calibration
from lofarfa.calibration.status import NO_DATA, OK, STATUSES
from lofarfa.factor.robust import median
from lofarfa.plots.captions import utc_text
from lofarfa.plots.figures import png_base64
from lofarfa.plots.pages import render
from lofarfa.sky.array import AntennaArray

_MOST_NAMES = 8  # in a line of text
_DPI = 180
_USED, _HELD_OUT = "used", "kept for the test"
_LOUD, _MISFIT = "rejected: interference", "rejected: disagrees with the rest"


@dataclass(frozen=True, eq=False)
class Results:
    """All that the report tells.

    Attributes
    ----------
    summaries : of all records
    kept : (subband, feed) how many solutions went into the mean
    rows : of antennas.ecsv
    table, previous : file names, or ""
    problem : why there is no table
    """

    array: AntennaArray
    calibration: Calibration
    summaries: NDArray[np.void]
    kept: NDArray[np.intp]
    rows: Sequence[dict[str, Any]]
    comparison: Comparison | None
    sources: Sequence[str]
    table: str
    problem: str
    previous: str
    failures: Sequence[str]

    @property
    def cautions(self) -> list[str]:
        """What an operator must know before using the results."""
        lines = []
        if not self.calibration.kept_xy_phase and len(self.rows) > len(self.array):
            lines.append(
                "the X–Y phase is undetermined, since the calibrators are unpolarised: "
                "give the previous table as --caltable to keep it"
            )
        if any(foreign(change) for change in self.calibration.changes or ()):
            lines.append(
                f"most inputs disagree with {self.previous}, so changes are not listed and its X–Y phase may "
                "not hold: check that it is for these antennas"
            )
        return lines


def _input_label(row: dict[str, Any]) -> str:
    return f"{row['antenna']} {row['polarisation']}" if row["rcu"] is None else f"RCU {row['rcu']}"


def fault_summary(rows: Sequence[dict[str, Any]]) -> list[str]:
    """A line for each kind of fault that there is, such as "dead: RCU 92, RCU 93"."""
    lines = []
    for fault in (*FAULTS, "unsolved"):
        if hit := [row for row in rows if fault in row["status"].split(", ")]:
            hit.sort(key=lambda row: row["rcu"] or 0)
            more = f" and {len(hit) - _MOST_NAMES} more" if len(hit) > _MOST_NAMES else ""
            lines.append(f"{fault}: {', '.join(map(_input_label, hit[:_MOST_NAMES]))}{more}")
    return lines


def _fates(results: Results) -> NDArray[np.str_]:
    """(record, feed) what became of each solution, as far as that is known one by one."""
    summaries, calibration = results.summaries, results.calibration
    subbands = np.searchsorted(calibration.frequencies_hz, summaries["frequency_hz"])
    used = np.column_stack([fit.used for fit in calibration.fits])[subbands]
    fates = np.where(disturbed(summaries), _LOUD, np.where(used, _USED, _MISFIT)).astype(object)
    if results.comparison and results.comparison.independent:
        fates[results.comparison.sample.record] = _HELD_OUT
    return np.where(succeeded(summaries), fates, np.array(STATUSES, object)[summaries["status"]])


def _unused_bands(results: Results, fates: NDArray) -> list[tuple[str, str]]:
    """Ranges of subbands that a polarisation of the fit lacks, each with the commonest reason."""
    frequencies_hz, order = results.calibration.frequencies_hz, np.argsort(results.summaries["frequency_hz"])
    starts = np.searchsorted(results.summaries["frequency_hz"][order], frequencies_hz)
    reasons = []
    for own in np.split(fates[order], starts[1:]):
        lacking = Counter(fate for feed in own.T if _USED not in feed for fate in feed if fate != NO_DATA)
        reasons.append(lacking.most_common(1)[0][0] if lacking else "")
    bands = []
    for reason, members in groupby(zip(reasons, frequencies_hz / 1e6, strict=True), key=lambda pair: pair[0]):
        mhz = [frequency for _, frequency in members]
        if reason:
            bands.append(("–".join(dict.fromkeys(f"{edge:.2f}" for edge in (mhz[0], mhz[-1]))), reason))
    return bands


def _figures(results: Results) -> dict[str, str]:
    """As PNGs in base 64."""
    array, per_antenna = results.array, len(results.rows) // len(results.array)
    statuses = np.reshape([row["status"].split(",")[0] for row in results.rows], (-1, per_antenna))
    titles = [
        name if array.rcus is None else f"{name[-6:]}  RCU {', '.join(map(str, array.rcus[number]))}"
        for number, name in enumerate(array.antenna_names)
    ]
    drawn = {
        "map": figures.field_map(array, statuses),
        "gains": figures.gain_grid(results.calibration, titles, (statuses != OK).any(axis=1)),
    }
    if results.comparison:
        old = "Previous table" if results.previous else "Uncalibrated"
        drawn["sky"] = figures.before_and_after(
            results.comparison, (old, "New table" if results.table else "New gains")
        )
    return {name: png_base64(figure, _DPI) for name, figure in drawn.items()}


def write_report(path: Path, results: Results, *, plot: bool) -> None:
    calibration, summaries, fates = results.calibration, results.summaries, _fates(results)
    counts = Counter(fates[fates != NO_DATA].tolist())
    outvoted = counts[_USED] - sum(
        int(results.kept[fit.used, feed].sum()) for feed, fit in enumerate(calibration.fits)
    )
    counts += Counter({_USED: -outvoted, _MISFIT: outvoted})
    typical = {
        key: float(median(np.array([row.get(key, np.nan) for row in results.rows])))
        for key in ("phase_error", "delay_error", "scatter")
    }
    page = render(
        "calibration.html",
        package="lofarfa.calibration",
        results=results,
        version=__version__,
        faulty=[row for row in results.rows if row["status"] != OK],
        fault_lines=fault_summary(results.rows),
        start=utc_text((summaries["time_s"] - summaries["duration_s"] / 2).min()),
        end=utc_text((summaries["time_s"] + summaries["duration_s"] / 2).max()),
        reference=results.array.antenna_names[calibration.reference],
        typical={key: value for key, value in typical.items() if np.isfinite(value)},
        fates=counts.most_common(),
        unused=_unused_bands(results, fates),
        feeds=list(dict.fromkeys(row["polarisation"] for row in results.rows)),
        band_mhz=[edge / 1e6 for edge in figures.band_hz(calibration)],
        figures=_figures(results) if plot else {},
    )
    path.write_text(page, encoding="utf-8")
