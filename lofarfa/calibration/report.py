"""report.html: the verdict on a calibration, and the evidence for it, in one file."""

import base64
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa import __version__
from lofarfa.calibration import gain_plots
from lofarfa.calibration.comparison import Comparison
from lofarfa.calibration.evidence import NO_DATA, OK, STATUSES
from lofarfa.calibration.health import FAULTS, foreign
from lofarfa.calibration.records import succeeded
from lofarfa.calibration.spectra import disturbed
from lofarfa.calibration.station import Calibration
from lofarfa.factor.robust import median
from lofarfa.plots.canvas import colour_limits, save_png
from lofarfa.plots.pages import render
from lofarfa.plots.panels import Panel, draw_panels, sky_labels, sky_title, utc_text
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import feeds

_MOST_NAMES = 8  # in a line of text
_MAP = 600  # across the field map
_USED, _HELD_OUT = "used", "kept for the test"
_LOUD, _MISFIT = "rejected: interference", "rejected: disagrees with the rest"


@dataclass(frozen=True, eq=False)
class Account:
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
    comparison: Comparison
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


def _fates(account: Account) -> NDArray[np.str_]:
    """(record, feed) what became of each solution, as far as that is known one by one."""
    summaries, calibration = account.summaries, account.calibration
    subbands = np.searchsorted(calibration.frequencies_hz, summaries["frequency_hz"])
    used = np.column_stack([fit.used for fit in calibration.fits])[subbands]
    fates = np.where(disturbed(summaries), _LOUD, np.where(used, _USED, _MISFIT)).astype(object)
    if (test := account.comparison).independent:
        in_subband = np.isclose(summaries["frequency_hz"], test.frequency_hz, 1e-9)
        fates[np.where(in_subband, np.abs(summaries["time_s"] - test.time_s), np.inf).argmin()] = _HELD_OUT
    return np.where(succeeded(summaries), fates, np.array(STATUSES, object)[summaries["status"]])


def _unused_bands(account: Account, fates: NDArray) -> list[tuple[str, str]]:
    """Ranges of subbands that a polarisation of the fit lacks, each with the commonest reason."""
    frequencies_hz, order = account.calibration.frequencies_hz, np.argsort(account.summaries["frequency_hz"])
    starts = np.searchsorted(account.summaries["frequency_hz"][order], frequencies_hz)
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


def _sky_picture(account: Account) -> str:
    """Both images on one colour scale, as a PNG in base 64."""
    test = account.comparison
    labels = sky_labels(test.directions, test.images.shape[-1])
    old = "Previous table" if account.previous else "Uncalibrated"
    titles = (old, "New table" if account.table else "New gains")
    limits = colour_limits(test.images[1])
    panels = [Panel(title, image, labels, limits) for title, image in zip(titles, test.images, strict=True)]
    title = sky_title(account.array, test.frequency_hz, test.time_s)
    save_png(draw_panels(title, panels, "data units per beam"), stream := io.BytesIO())
    return base64.b64encode(stream.getvalue()).decode()


def _antennas(account: Account) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """What the map and the plots show of each antenna, and the map's scale."""
    array, per_antenna = account.array, len(account.rows) // len(account.array)
    places = array.enu_m[:, :2] - (array.enu_m[:, :2].max(axis=0) + array.enu_m[:, :2].min(axis=0)) / 2
    scale = 0.44 * _MAP / np.abs(places).max()
    hands = feeds([row["polarisation"] for row in account.rows[:per_antenna]])[:, 0]
    traces = gain_plots.traces(account.calibration, hands.tolist())
    antennas = [
        {
            "name": name,
            "short": re.sub(r"^.*?(\d{1,3})$", lambda found: str(int(found[1])), name)[-4:],
            "x": round(_MAP / 2 + scale * east, 1),
            "y": round(_MAP / 2 - scale * north, 1),
            "inputs": (own := account.rows[number * per_antenna : (number + 1) * per_antenna]),
            "faulty": any(row["status"] != OK for row in own),
            "traces": traces[number],
        }
        for number, (name, (east, north)) in enumerate(zip(array.antenna_names, places.tolist(), strict=True))
    ]
    bar_m = 10 ** np.floor(np.log10(0.4 * _MAP / scale))
    radius = float(np.clip(0.5 * scale * array.baseline_range_m[0], 6, 11))
    return antennas, {"size": _MAP, "radius": round(radius, 1), "bar_m": bar_m, "bar": round(bar_m * scale)}


def write_report(path: Path, account: Account) -> None:
    calibration, summaries, fates = account.calibration, account.summaries, _fates(account)
    counts = Counter(fates[fates != NO_DATA].tolist())
    outvoted = counts[_USED] - sum(
        int(account.kept[fit.used, feed].sum()) for feed, fit in enumerate(calibration.fits)
    )
    counts += Counter({_USED: -outvoted, _MISFIT: outvoted})
    antennas, field = _antennas(account)
    typical = {
        key: float(median(np.array([row.get(key, np.nan) for row in account.rows])))
        for key in ("phase_error", "delay_error", "scatter")
    }
    page = render(
        "calibration.html",
        account=account,
        version=__version__,
        faulty=[row for row in account.rows if row["status"] != OK],
        fault_lines=fault_summary(account.rows),
        start=utc_text((summaries["time_s"] - summaries["duration_s"] / 2).min()),
        end=utc_text((summaries["time_s"] + summaries["duration_s"] / 2).max()),
        reference=account.array.antenna_names[calibration.reference],
        typical={key: value for key, value in typical.items() if np.isfinite(value)},
        fates=counts.most_common(),
        unused=_unused_bands(account, fates),
        antennas=antennas,
        field=field,
        plot=gain_plots,
        band_mhz=[edge / 1e6 for edge in gain_plots.band_hz(calibration)],
        sky=_sky_picture(account),
    )
    path.write_text(page, encoding="utf-8")
