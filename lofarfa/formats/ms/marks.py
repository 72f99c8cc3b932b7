"""Keywords that say something of a column's values, and lapse when another program changes those."""

import zlib
from typing import Any

import numpy as np

_RAW = "LOFARFA_RAW"
_CHECKED_ROWS = 256


def checksum(table: Any, column: str) -> str:
    """Of rows from all over the column: a program that writes it anew keeps its keywords, but not this."""
    rows = np.unique(np.linspace(0, table.nrows() - 1, _CHECKED_ROWS).astype(int)).tolist()
    return f"{zlib.crc32(b''.join(table.getcell(column, row).tobytes() for row in rows)):08x}"


def mark_raw(table: Any, column: str) -> None:
    """Say that no gains were applied to it."""
    table.putcolkeyword(column, _RAW, checksum(table, column))


def is_raw(table: Any, column: str) -> bool:
    mark = table.getcolkeywords(column).get(_RAW)
    return mark is not None and mark == checksum(table, column)
