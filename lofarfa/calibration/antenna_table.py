"""antennas.ecsv: one row for each input of a calibrated array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lofarfa.calibration.health import centred
from lofarfa.calibration.station import Calibration
from lofarfa.formats.ecsv import Column
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import feeds

ANTENNAS = (
    Column("antenna", "string", "its name"),
    Column("polarisation", "string", "the feed"),
    Column("rcu", "int64", "the receiver unit, at a LOFAR station"),
    Column("status", "string", "ok, unsolved, or the faults, separated by commas"),
    Column("reason", "string", "the measurements behind the status"),
    Column("amplitude", "float64", "of the gain; the typical input has 1"),
    Column("phase", "float64", "of the gain at `frequency`; a CalTable holds the opposite", "deg"),
    Column("phase_error", "float64", "one standard deviation", "deg"),
    Column("frequency", "float64", "the weighted middle of the subbands that were used", "Hz"),
    Column("delay", "float64", "the slope of the gain's phase; empty if the band does not fix it", "ns"),
    Column("delay_error", "float64", "one standard deviation", "ns"),
    Column("scatter", "float64", "of the subbands' phases about the fit", "deg"),
    Column("power", "float64", "the autocorrelation; the typical input has 1"),
    Column("phase_change", "float64", "from the previous table, beyond what all inputs share", "deg"),
    Column("delay_change", "float64", "likewise", "ns"),
    Column("east", "float64", "from the centre of the array", "m"),
    Column("north", "float64", "likewise", "m"),
)


def antenna_rows(
    array: AntennaArray, polarisations: Sequence[str], calibration: Calibration
) -> list[dict[str, Any]]:
    """By antenna, then feed. What is not known is left out."""
    by_feed = []
    for name, (feed, _) in zip(polarisations, feeds(polarisations), strict=True):
        fit = calibration.fits[feed]
        solved = np.where(np.isfinite(fit.amplitudes), 1, np.nan)
        sloped = np.nan if fit.problem else solved
        numbers = {
            "amplitude": fit.amplitudes,
            "phase": np.degrees(fit.phases) * solved,
            "phase_error": np.degrees(fit.phase_errors) * solved,
            "frequency": fit.centre_hz * solved,
            "delay": fit.delays_s * 1e9 * sloped,
            "delay_error": fit.delay_errors_s * 1e9 * sloped,
            "scatter": np.degrees(fit.scatter) * sloped,
            "power": calibration.levels.power[feed],
            "east": array.enu_m[:, 0],
            "north": array.enu_m[:, 1],
        }
        if calibration.changes:
            delays_s, phases = centred(calibration.changes[feed])
            numbers |= {"phase_change": np.degrees(phases) * solved, "delay_change": delays_s * 1e9 * sloped}
        rows = []
        for antenna, values in enumerate(np.round(list(numbers.values()), 4).T.tolist()):
            found = [one for one in calibration.findings if (one.feed, one.antenna) == (feed, antenna)]
            rows.append(
                {
                    "antenna": array.antenna_names[antenna],
                    "polarisation": name[0],
                    "rcu": None if array.rcus is None else int(array.rcus[antenna, feed]),
                    "status": ", ".join(one.fault for one in found)
                    or ("ok" if solved[antenna] == 1 else "unsolved"),
                    "reason": "; ".join(one.reason for one in found),
                }
                | {key: value for key, value in zip(numbers, values, strict=True) if np.isfinite(value)}
            )
        by_feed.append(rows)
    return [row for rows in zip(*by_feed, strict=True) for row in rows]
