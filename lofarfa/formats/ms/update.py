"""Writing changes back: into a copy of an MS, or into a new column of the MS itself."""

import errno
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.errors import InputError
from lofarfa.formats.copying import copy_tree
from lofarfa.formats.ms.index import scan
from lofarfa.formats.ms.marks import checksum, is_raw, mark_raw
from lofarfa.formats.ms.rows import MainTable, MSChunk
from lofarfa.formats.ms.tables import casacore_tables, open_table
from lofarfa.formats.ms.writer import tiled_column
from lofarfa.formats.row_changes import pieces
from lofarfa.formats.samples import is_zero
from lofarfa.sky.model_visibilities import ModelVisibilities

Changes = Iterable[tuple[MSChunk, ModelVisibilities]]

UNFINISHED = "LOFARFA_UNFINISHED"  # the column that is being filled, until it is whole and gets its name
_MADE_BY = "LOFARFA_JOB"
_CHECKSUM = "LOFARFA_CHECKSUM"
_EXACT_MANAGERS = ("Tiled", "StandardStMan", "StManAipsIO", "IncrementalStMan")
_COPY_VALUES = 2**20
_VALUE_BYTES = {"boolean": 1 / 8, "complex": 8, "dcomplex": 16}
_SPARE_BYTES = 2**19


def _forwards(manager: dict[str, Any]) -> bool:
    """Whether its columns stand for those of another table, as after msconcat."""
    return manager["TYPE"].startswith("Forward")


def _is_selection(table: Any) -> bool:
    """Whether the table only refers to rows of others, so that writing to it would change those."""
    if any(map(_forwards, table.getdminfo().values())):
        return True
    return [Path(name).resolve() for name in table.partnames()] != [Path(table.name()).resolve()]


def _start_column(table: Any, like: str) -> None:
    """Add the unfinished column, tiled and uncompressed, as a copy of another."""
    if UNFINISHED in table.colnames():
        table.removecols(UNFINISHED)
    runs = scan(table)[0]
    starts = runs.first_row[np.diff(runs.description, prepend=-1) != 0].tolist()
    firsts = runs.first_row[np.unique(runs.description, return_index=True)[1]]
    shapes = {table.getcell(like, int(row)).shape for row in firsts}
    original = table.getcoldesc(like)
    # casacore aborts the process if the disk fills while it closes a table, so it must never get that far.
    size = table.nrows() * max(map(np.prod, shapes)) * _VALUE_BYTES[original["valueType"]]
    if len(shapes) == 1 and size + _SPARE_BYTES > shutil.disk_usage(table.name()).free:
        raise OSError(errno.ENOSPC, f"No space for a new column of {size / 1e6:,.0f} MB", table.name())
    column, manager = tiled_column(UNFINISHED, 0, original["valueType"], max(shapes))
    taken = {other["NAME"] for other in table.getdminfo().values()}
    manager["NAME"] = next(
        name for number in itertools.count() if (name := f"TiledCleaned{number}") not in taken
    )
    column["desc"] |= {"dataManagerGroup": manager["NAME"], "keywords": original["keywords"]}
    if len(shapes) > 1:
        manager["TYPE"] = column["desc"]["dataManagerType"] = "TiledShapeStMan"
        column["desc"] |= {"shape": [], "option": 0, "ndim": 2}
    table.addcols(casacore_tables().maketabdesc(column), manager)
    table.flush()
    step = max(1, _COPY_VALUES // int(max(np.prod(shape) for shape in shapes)))
    for first, end in itertools.pairwise([*(starts if len(shapes) > 1 else [0]), table.nrows()]):
        for start in range(first, end, step):
            count = min(step, end - start)
            table.putcol(UNFINISHED, table.getcol(like, start, count), start, count)


def _finish_column(table: Any, name: str) -> None:
    table.flush()
    if name in table.colnames():
        table.removecols(name)
    table.renamecol(UNFINISHED, name)


def _apply(
    table: MainTable, column: str, unit: MSChunk, change: ModelVisibilities, *, set_flags: bool
) -> None:
    """Samples that were flagged or empty stay as they are. Without `set_flags`, lost ones become NaN."""
    for piece in pieces(unit, change):
        (rows, main, first), channels = piece.chunk.find_rows(table), piece.chunk.stored_channels
        for part, removed, bad in piece.by_row(rows):
            start, count = first + part.start, len(removed)
            data = main.get(column, start, count, channels)
            if (left_alone := piece.chunk.flags(main, start, count) | is_zero(data)).any():
                removed[left_alone] = 0
            data -= removed
            if bad is not None and set_flags:
                main.put("FLAG", start, main.get("FLAG", start, count, channels) | bad, channels)
            elif bad is not None:
                data[bad] = np.nan
            main.put(column, start, data, channels)


def copy_ms(source: Path, target: Path, column: str) -> None:
    """A copy in which FLAG and `column` can be changed: if they are compressed, they become tiled."""
    with open_table(source) as table:
        if selection := _is_selection(table):
            managers = {
                key: manager | {"TYPE": "StandardStMan", "SPEC": {}} if _forwards(manager) else manager
                for key, manager in table.getdminfo().items()
            }
            table.copy(str(target), deep=True, valuecopy=True, dminfo=managers).close()
    if not selection:
        copy_tree(source, target)
    with open_table(target, write=True) as table:
        for name in (column, "FLAG"):
            if not table.getdminfo(name)["TYPE"].startswith(_EXACT_MANAGERS):
                _start_column(table, name)
                _finish_column(table, name)


@contextmanager
def changed_copy(target: Path, column: str) -> Iterator[Callable[[MSChunk, ModelVisibilities], None]]:
    """Gives the function that changes a unit's `column`."""
    with open_table(target, write=True) as table:
        was_raw = is_raw(table, column)
        yield partial(_apply, MainTable(table), column, set_flags=True)
        if was_raw:
            mark_raw(table, column)


def _made_by(table: Any, column: str) -> str | None:
    """The job that wrote the column, unless another program has written it since."""
    keywords = table.getcolkeywords(column) if column in table.colnames() else {}
    if _CHECKSUM in keywords and keywords[_CHECKSUM] != checksum(table, column):
        return None
    return keywords.get(_MADE_BY)


def check_new_column(ms: Path, name: str, read: str, job: str, *, overwrite: bool) -> None:
    """Refuse a column that cannot be written, or that may not be replaced.

    A try of the same job may be, and with `overwrite` any column that we wrote.
    """
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name == UNFINISHED:
        raise InputError(f"{name!r} is no column name: use letters, digits and _, such as CLEANED_DATA")
    if not (os.access(ms, os.W_OK) and os.access(ms / "table.dat", os.W_OK)):
        raise InputError(f"{ms.name} is read-only: drop --column to get a copy")
    with open_table(ms) as table:
        if _is_selection(table):
            raise InputError(f"{ms.name} is a selection from another MS: drop --column to get a copy")
        if name in table.colnames():
            _refuse_replacing(table, ms, name, read)
            if _made_by(table, name) == job:
                return
            if not overwrite:
                raise InputError(
                    f"{ms.name} already has {name}: add --overwrite to replace it, or name another"
                )
    with open_table(ms, write=True):  # which refuses one that is locked
        pass


def _refuse_replacing(table: Any, ms: Path, name: str, read: str) -> None:
    if name in (read, "DATA") or table.getcoldesc(name)["valueType"] not in ("complex", "dcomplex"):
        cure = " or read another with --data-column" * (name == read != "DATA")
        raise InputError(f"{name} of {ms.name} is input and is never replaced: name a new column{cure}")
    if _made_by(table, name) is None:
        raise InputError(
            f"{name} of {ms.name} was not written by lofarfa, or has changed since, "
            "so even --overwrite does not replace it: name another column"
        )


def before_new_column(ms: Path, name: str) -> tuple[list[Path], bool]:
    """The files of an MS that writing this column leaves alone, and whether we have already written it."""
    with open_table(ms) as table:
        managers = table.getdminfo().values()
        numbers = {
            str(manager["SEQNR"]) for manager in managers if {*manager["COLUMNS"]} - {name, UNFINISHED}
        }
        ours = _made_by(table, name) is not None
    return [
        path
        for path in sorted(ms.iterdir())
        if path.is_dir() or ((stored := re.match(r"table\.f(\d+)", path.name)) and stored[1] in numbers)
    ], ours


def write_new_column(ms: Path, name: str, read: str, job: str, changes: Changes) -> None:
    """No other column changes, FLAG included. The name appears only once the column is whole."""
    with open_table(ms, write=True) as table:
        _start_column(table, read)
        for unit, change in changes:
            _apply(MainTable(table), UNFINISHED, unit, change, set_flags=False)
        if is_raw(table, read):
            mark_raw(table, UNFINISHED)
        table.putcolkeyword(UNFINISHED, _MADE_BY, job)
        table.putcolkeyword(UNFINISHED, _CHECKSUM, checksum(table, UNFINISHED))
        _finish_column(table, name)
