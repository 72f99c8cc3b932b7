"""Opening casacore tables."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError, one_line

#: casacore's codes of the correlation products.
CORRELATIONS = {1: "I", 5: "RR", 6: "RL", 7: "LR", 8: "LL", 9: "XX", 10: "XY", 11: "YX", 12: "YY"}
#: The keyword of the DATA column's unit.
UNIT_KEYWORD = "QuantumUnits"
#: Keywords of the main table: pyuvdata's `pol_convention`, and our `Metadata.no_caltable`.
CONVENTION_KEYWORD, NO_CALTABLE_KEYWORD = "pyuvdata_polconv", "LOFARFA_NO_CALTABLE"
#: LOFAR's column of the OBSERVATION table, in MHz.
CLOCK_COLUMN = "LOFAR_CLOCK_FREQUENCY"


def is_ms(path: Path) -> bool:
    is_table = (path / "table.dat").is_file() and (path / "table.info").is_file()
    return is_table or (path.suffix.lower() == ".ms" and path.is_dir())


def casacore_tables() -> Any:
    try:
        from casacore import tables
    except ImportError:
        raise InputError("Measurement Sets need python-casacore: install it, or use station files") from None
    return tables


def casacore_name(ms: Path) -> str:
    if re.search("[\ud800-\udfff]", str(ms.absolute())):
        raise InputError(f"{ms}: casacore cannot use a path that is not UTF-8: rename that file or folder")
    return str(ms)


def _table_name(ms: Path, subtable: str) -> str:
    """A selection or a concatenation has no subtables of its own: its keywords say where they are."""
    if not subtable or (ms / subtable / "table.dat").is_file():
        return casacore_name(ms / subtable)
    with open_table(ms) as table:
        return table.getkeyword(subtable).removeprefix("Table: ")


@contextmanager
def open_table(ms: Path, subtable: str = "", *, write: bool = False) -> Iterator[Any]:
    """A table of an MS. Reading takes no lock, so it blocks nobody and changes no file.

    Writing takes the lock at once or not at all: by default, casacore would wait for it for ever.
    """
    tables = casacore_tables()
    try:
        table = tables.table(
            _table_name(ms, subtable),
            readonly=not write,
            lockoptions="permanent" if write else "usernoread",
            ack=False,
        )
        try:
            yield table
        finally:
            table.close()
    except RuntimeError as error:
        reason = one_line(error, None)
        if "No space left" in reason:
            raise OSError(errno.ENOSPC, "No space left on device", str(ms)) from None
        if "could not be acquired" in reason:
            cure = "is locked by another program: close it there, or wait until that has finished"
        elif "LofarStMan" in reason or "lofarstman" in reason:
            cure = "holds raw correlator output (LofarStMan): pass it through DP3 first"
        elif (lost := re.search(r"Table (/.*) does not exist", reason)) and str(ms.resolve()) not in lost[1]:
            cure = f"only refers to rows of {lost[1]}, which is not there: put that back"
        else:
            cure = f"is incomplete or damaged; copy it again ({reason[:200]})"
        raise InputError(f"{ms.name} {cure}") from None
