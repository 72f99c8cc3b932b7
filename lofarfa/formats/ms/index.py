"""Which rows of an MS hold which time, window and field. Rows may come in any order."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.ms.tables import open_table

_SCAN_ROWS = 2**16
_KEYS = {"DATA_DESC_ID": "DATA_DESCRIPTION", "FIELD_ID": "FIELD"}


@dataclass(frozen=True)
class Runs:
    """Runs of consecutive rows that share a time, a data description and a field. All are (run,)."""

    first_row: NDArray[np.int64]
    n_rows: NDArray[np.int64]
    time_s: NDArray[np.float64]
    description: NDArray[np.int32]
    field: NDArray[np.int32]


def _n_rows(ms: Path, subtable: str) -> int:
    with open_table(ms, subtable) as table:
        return table.nrows()


def scan(table: Any) -> tuple[Runs, NDArray[np.intp]]:
    """The runs of an MS's open main table, and the ANTENNA rows that they use.

    Reading a column takes about as long as reading DATA, so those that cannot tell any more are skipped.
    """
    ms, n_rows = Path(table.name()), table.nrows()
    is_large = n_rows > _SCAN_ROWS
    n_antennas = _n_rows(ms, "ANTENNA") if is_large else -1
    varies = {name: not is_large or _n_rows(ms, subtable) > 1 for name, subtable in _KEYS.items()}
    pieces = []
    antennas: set[int] = set()
    for start in range(0, n_rows, _SCAN_ROWS):
        times_s = table.getcol("TIME", start, _SCAN_ROWS)
        keys = {name: table.getcol(name, start, _SCAN_ROWS) for name in _KEYS if varies[name]}
        changes = reduce(np.logical_or, (key[1:] != key[:-1] for key in (times_s, *keys.values())))
        starts = np.append(0, np.flatnonzero(changes) + 1)
        own = (keys[name][starts] if name in keys else np.zeros(len(starts), np.int32) for name in _KEYS)
        pieces.append([start + starts, np.diff(starts, append=len(times_s)), times_s[starts], *own])
        for name in ("ANTENNA1", "ANTENNA2") if len(antennas) != n_antennas else ():
            antennas.update(np.flatnonzero(np.bincount(table.getcol(name, start, _SCAN_ROWS).clip(0, 2**16))))
    return Runs(*(np.concatenate(column) for column in zip(*pieces, strict=True))), np.array(sorted(antennas))
