"""Solutions as fixed-size records, one for each interval and subband, which can be streamed to disk."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.status import NO_DATA, OK, code
from lofarfa.sky.catalogue import CALIBRATORS

#: What is small enough to keep in memory for a day of sweeps. `status` indexes `status.STATUSES`, `error` is
#: the median input's, and the X–Y phase is the one that the record's gains leave in the data.
SUMMARY = np.dtype(
    [
        ("time_s", "f8"),
        ("duration_s", "f8"),
        ("frequency_hz", "f8"),
        ("status", "u1", 2),
        ("interference", "f4", 2),
        ("error", "f4", 2),
        ("response_weights", "f4", (2, len(CALIBRATORS))),
        ("xy_phase", "f4"),
        ("xy_error", "f4"),
    ]
)


def empty_records(shape: tuple[int, ...], n_antennas: int) -> NDArray[np.void]:
    """Records with the fields of `SUMMARY`, and these of shape (feed, antenna), NaN where unknown.

    gains, errors, sound, galaxy_matches : as in `gains.Gains`
    levels : the autocorrelation over the typical one
    sefd_jy : the flux at the zenith that would double the autocorrelation
    crossed : as `cross_hands.crossed_amplitudes` gives
    responses : (feed, calibrator, antenna) from `quality.responses`; zero where unknown
    mean_baselines_m : (feed, 3, antenna) from `quality.mean_baselines_m`; zero where unknown
    """
    inputs = {
        "gains": "c8",
        "errors": "f4",
        "levels": "f4",
        "sefd_jy": "f4",
        "crossed": "f4",
        "galaxy_matches": "f4",
    }
    fields = [(name, kind, (2, n_antennas)) for name, kind in (inputs | {"sound": "?"}).items()]
    records = np.zeros(
        shape,
        [
            *SUMMARY.descr,
            *fields,
            ("responses", "c8", (2, len(CALIBRATORS), n_antennas)),
            ("mean_baselines_m", "f4", (2, 3, n_antennas)),
        ],
    )
    for name in (*inputs, "interference", "error"):
        records[name] = np.nan
    records["status"], records["xy_error"] = code(NO_DATA), np.inf
    return records


def widened(records: NDArray, places: NDArray, n_antennas: int) -> NDArray[np.void]:
    """The records of some antennas, as those of a larger array in which they have these places."""
    if np.array_equal(places, np.arange(n_antennas)):
        return records
    wide = empty_records(records.shape, n_antennas)
    for name in records.dtype.names or ():
        wide[name][..., slice(None) if name in SUMMARY.fields else places] = records[name]  # type: ignore[operator]
    return wide


def succeeded(records: NDArray) -> NDArray[np.bool_]:
    """(..., feed), of records or of their summaries."""
    return records["status"] == code(OK)


def has_responses(records: NDArray) -> NDArray[np.bool_]:
    """(..., feed) the solutions that succeeded and were examined, of records or of their summaries."""
    return succeeded(records) & records["response_weights"].any(axis=-1)


def usable_gains(records: NDArray) -> NDArray[np.complex64]:
    """(..., feed, antenna) NaN where the fit failed, or the input does not see the sky or fit the model."""
    return np.where(succeeded(records)[..., None] & records["sound"], records["gains"], np.nan)
