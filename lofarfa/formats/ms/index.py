"""Which rows of an MS hold which time, window and field. Rows may come in any order."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SCAN_ROWS = 2**17


@dataclass(frozen=True)
class Runs:
    """Runs of consecutive rows that share a time, a data description and a field. All are (run,)."""

    first_row: NDArray[np.int64]
    n_rows: NDArray[np.int64]
    time_s: NDArray[np.float64]
    description: NDArray[np.int32]
    field: NDArray[np.int32]


def scan(table: Any) -> tuple[Runs, NDArray[np.intp]]:
    """The table's runs, and the ANTENNA rows that they use."""
    pieces = []
    antennas: set[int] = set()
    for start in range(0, table.nrows(), _SCAN_ROWS):
        keys = [table.getcol(name, start, _SCAN_ROWS) for name in ("TIME", "DATA_DESC_ID", "FIELD_ID")]
        changes = np.any([key[1:] != key[:-1] for key in keys], axis=0)
        starts = np.flatnonzero(np.concatenate([[True], changes]))
        pieces.append([start + starts, np.diff(starts, append=len(keys[0])), *(key[starts] for key in keys)])
        for name in ("ANTENNA1", "ANTENNA2"):
            antennas.update(np.flatnonzero(np.bincount(table.getcol(name, start, _SCAN_ROWS).clip(0, 2**16))))
    return Runs(*(np.concatenate(column) for column in zip(*pieces, strict=True))), np.array(sorted(antennas))


def group_times(times_s: NDArray, interval_s: float) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The integrations' times, and the integration of each of `times_s`, which writers may have rounded."""
    distinct, index = np.unique(times_s, return_inverse=True)
    is_new = np.diff(distinct, prepend=-np.inf) > 0.01 * interval_s
    return distinct[is_new], (np.cumsum(is_new) - 1)[index]
