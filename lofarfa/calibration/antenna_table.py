"""antennas.ecsv, with one row for each input of a calibrated array; and sefd.ecsv, against frequency."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.faults import ACTIONS, EXCLUDED, NONE, REPAIR, UNSOLVED
from lofarfa.calibration.gauge import wrapped
from lofarfa.calibration.station import Calibration
from lofarfa.factor.robust import median, typical
from lofarfa.formats.ecsv import Column

_INPUT = (
    Column("antenna", "string", "its name"),
    Column("polarisation", "string", "the feed"),
    Column("rcu", "int64", "the receiver unit, at a LOFAR station"),
)
_SEFD = Column("sefd", "float64", "at `frequency`, toward the zenith; the flux scale is good to 25%", "Jy")
ANTENNAS = (
    *_INPUT,
    Column("status", "string", "ok, excluded, unsolved, or the faults, separated by commas"),
    Column("action", "string", "repair; absorbed, if a new table is all it takes; observe again; or none"),
    Column("reason", "string", "the measurements behind the status"),
    Column("amplitude", "float64", "of the gain; the typical input has 1"),
    Column(
        "phase",
        "float64",
        "of the gain at `frequency`, from its feed's mean; a CalTable has the other sign",
        "deg",
    ),
    Column("phase_error", "float64", "one standard deviation", "deg"),
    Column("frequency", "float64", "the weighted middle of the subbands that were used", "Hz"),
    Column("delay", "float64", "the slope of that phase; empty if the band does not fix it", "ns"),
    Column("delay_error", "float64", "one standard deviation", "ns"),
    Column("scatter", "float64", "of the subbands' phases about the fit", "deg"),
    Column("power", "float64", "the autocorrelation; the typical input has 1"),
    _SEFD,
    Column("phase_change", "float64", "from the previous table, beyond what inputs share", "deg"),
    Column("delay_change", "float64", "likewise", "ns"),
    Column("shared_change", "float64", "the change of phase of its subrack and board", "deg"),
    Column("east", "float64", "from the centre of the array", "m"),
    Column("north", "float64", "likewise", "m"),
)
SEFDS = (*_INPUT, Column("frequency", "float64", "the mean of neighbouring subbands", "Hz"), _SEFD)
_MOST_FREQUENCIES = 32


def _inputs(calibration: Calibration, feeds: Mapping[int, str]) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each feed and antenna, with the columns that name it."""
    array = calibration.array
    for antenna, name in enumerate(array.antenna_names):
        for feed, letter in feeds.items():
            rcu = None if array.rcus is None else int(array.rcus[antenna, feed])
            yield feed, antenna, {"antenna": name, "polarisation": letter, "rcu": rcu}


def _central_sefd_jy(calibration: Calibration) -> NDArray[np.float64]:
    """(feed, antenna) the typical input's at the middle of the band, times each one's usual ratio to that."""
    usual = median(calibration.sefd_jy.reshape(len(calibration.sefd_jy), -1), axis=1)
    distances_hz = np.where(
        np.isfinite(usual), np.abs(calibration.frequencies_hz - calibration.fits[0].centre_hz), np.inf
    )
    return median(calibration.sefd_jy / usual[:, None, None]) * median(usual[np.argsort(distances_hz)[:3]])


def input_numbers(calibration: Calibration) -> dict[str, NDArray[np.float64]]:
    """The numerical columns of antennas.ecsv, each (feed, antenna) and NaN where unknown."""
    amplitudes, phases, phase_errors, delays_s, delay_errors_s, scatter = (
        np.array([getattr(fit, name) for fit in calibration.fits])
        for name in ("amplitudes", "phases", "phase_errors", "delays_s", "delay_errors_s", "scatter")
    )
    solved = np.where(np.isfinite(amplitudes), 1, np.nan)
    sloped = solved * (np.nan if calibration.problem else 1)
    # From the mean, since a reference antenna would add its own errors to all.
    phases = wrapped(phases - np.angle(np.nansum(np.exp(1j * phases), axis=1, keepdims=True)))
    numbers = {
        "amplitude": amplitudes,
        "phase": np.degrees(phases),
        "phase_error": np.degrees(phase_errors),
        "frequency": calibration.fits[0].centre_hz * solved,
        "delay": (delays_s - np.array([[typical(feed)] for feed in delays_s])) * 1e9 * sloped,
        "delay_error": delay_errors_s * 1e9 * sloped,
        "scatter": np.degrees(scatter) * sloped,
        "power": calibration.levels.power,
        "sefd": _central_sefd_jy(calibration).round(),
        "east": calibration.array.enu_m[:, 0] + np.zeros((2, 1)),
        "north": calibration.array.enu_m[:, 1] + np.zeros((2, 1)),
    }
    if (changes := calibration.changes) and not changes.foreign:
        numbers["phase_change"] = np.degrees(changes.phases) * solved
        numbers["delay_change"] = changes.delays_s * 1e9 * sloped
        numbers["shared_change"] = np.degrees(wrapped(changes.shared_phases)) * solved
    return numbers


def antenna_rows(
    calibration: Calibration, feeds: Mapping[int, str], excluded: NDArray
) -> list[dict[str, Any]]:
    """By antenna, then by the feeds that have data, which are given with their letters."""
    numbers, rows = input_numbers(calibration), []
    table, findings = np.round(list(numbers.values()), 4).T.tolist(), defaultdict(list)
    for one in calibration.findings:
        findings[one.feed, one.antenna].append(one)
    for feed, antenna, row in _inputs(calibration, feeds):
        values = {
            key: value for key, value in zip(numbers, table[antenna][feed], strict=True) if isfinite(value)
        }
        found = findings[feed, antenna]
        faults = [one.fault for one in found] or [UNSOLVED] * ("amplitude" not in values)
        actions = [ACTIONS[fault] for fault in faults] or [NONE]
        reason = "; ".join(one.reason for one in found) or "too few subbands gave it a gain" * bool(faults)
        row |= {
            "status": ", ".join(faults) or "ok",
            "action": REPAIR if REPAIR in actions else actions[0],
            "reason": reason,
        }
        if excluded[feed, antenna]:
            row |= {"status": EXCLUDED, "action": NONE, "reason": ""}
        rows.append(row | values)
    return rows


def binned_sefd_jy(calibration: Calibration) -> tuple[NDArray, NDArray]:
    """The frequencies, and the (frequency, feed, antenna) SEFD. Many subbands are merged into fewer."""
    known = np.flatnonzero(np.isfinite(calibration.sefd_jy).any(axis=(1, 2)))
    if len(known) <= _MOST_FREQUENCIES:
        return calibration.frequencies_hz[known], calibration.sefd_jy[known]
    groups = np.array_split(known, _MOST_FREQUENCIES)
    return (
        np.array([calibration.frequencies_hz[group].mean() for group in groups]),
        np.array([median(calibration.sefd_jy[group]) for group in groups]),
    )


def sefd_rows(calibration: Calibration, feeds: Mapping[int, str]) -> Iterator[dict[str, Any]]:
    frequencies_hz, sefd_jy = binned_sefd_jy(calibration)
    for feed, antenna, row in _inputs(calibration, feeds):
        for hz, value in zip(frequencies_hz.tolist(), sefd_jy[:, feed, antenna].tolist(), strict=True):
            if value > 0:
                yield row | {"frequency": hz, "sefd": round(value)}
