"""Solutions as fixed-size records, one for each interval and subband, which can be streamed to disk."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.status import NO_DATA, OK, code

MOST_ERROR = 0.4  # radians; an input with more does not see the sky

#: What is small enough to keep in memory for a day of sweeps. `status` indexes `status.STATUSES`.
SUMMARY = np.dtype(
    [
        ("time_s", "f8"),
        ("duration_s", "f8"),
        ("frequency_hz", "f8"),
        ("status", "u1", 2),
        ("interference", "f4", 2),
        ("error", "f4", 2),
    ]
)


def empty_records(shape: tuple[int, ...], n_antennas: int) -> NDArray[np.void]:
    """Records with the fields of `SUMMARY`, and these of shape (feed, antenna), NaN where unknown.

    gains, errors : as in `solve.Gains`
    levels : the autocorrelation over the typical one
    crossed : as `cross_hands.crossed_amplitudes` gives
    """
    inputs = {"gains": "c8", "errors": "f4", "levels": "f4", "crossed": "f4"}
    records = np.zeros(
        shape, SUMMARY.descr + [(name, kind, (2, n_antennas)) for name, kind in inputs.items()]
    )
    for name in (*inputs, "interference", "error"):
        records[name] = np.nan
    records["status"] = code(NO_DATA)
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


def usable_gains(records: NDArray) -> NDArray[np.complex64]:
    """(..., feed, antenna) NaN where the fit failed or the input does not see the sky."""
    usable = succeeded(records)[..., None] & (records["errors"] < MOST_ERROR)
    return np.where(usable, records["gains"], np.nan)


def look_swapped(amplitudes: NDArray, crossed: NDArray) -> NDArray[np.bool_]:
    """(..., antenna) whether each live input sees mainly the other feed's sky, from (..., feed, antenna)."""
    absent = np.isnan(amplitudes + crossed)
    return (((crossed > 0.6) & (amplitudes < 0.5)) | absent).all(axis=-2) & ~absent.all(axis=-2)
