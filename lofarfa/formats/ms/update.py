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
from lofarfa.formats.ms.index import scan
from lofarfa.formats.ms.rows import MSChunk, Rows
from lofarfa.formats.ms.tables import casacore_tables, open_table
from lofarfa.formats.ms.writer import tiled_column
from lofarfa.sky.model_visibilities import ModelVisibilities

Changes = Iterable[tuple[MSChunk, ModelVisibilities]]

UNFINISHED = "LOFARFA_UNFINISHED"  # the column that is being filled, until it is whole and gets its name
_MADE_BY = "LOFARFA_JOB"
_EXACT_MANAGERS = ("Tiled", "StandardStMan", "StManAipsIO", "IncrementalStMan")
_COPY_VALUES = 2**20
_VALUE_BYTES = {"boolean": 1 / 8, "complex": 8, "dcomplex": 16}
_SPARE_BYTES = 2**19


def _is_selection(table: Any) -> bool:
    """Whether the table only refers to rows of others, so that writing to it would change those."""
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


def _put(rows: Rows, column: str, values: np.ndarray) -> None:
    if rows.whole_window:
        rows.table.putcol(column, values, rows.start, len(values))
    else:
        corners = [rows.channels[0], -1], [rows.channels[-1], -1]
        rows.table.putcolslice(column, values, *corners, [], rows.start, len(values))


def _apply(table: Any, column: str, unit: MSChunk, change: ModelVisibilities, *, set_flags: bool) -> None:
    """Samples that were flagged or empty stay as they are. Without `set_flags`, lost ones become NaN."""
    touched = np.flatnonzero(change.touched.any(axis=1))
    if not len(touched):
        return
    times = slice(touched[0], touched[-1] + 1)
    unit, flagged = unit.cut(times.start, times.stop), change.flagged[times]
    count, products = len(unit.array), [unit.correlations.index(name) for name in unit.polarisations]
    by_antennas = change.matrices(times, unit.polarisations).transpose(0, 3, 4, 1, 2)
    stored = np.zeros((*by_antennas.shape[:4], len(unit.correlations)), np.complex64)
    for hand, product in enumerate(products):
        stored[..., product] = by_antennas[..., hand]
    stored = stored.reshape(-1, *stored.shape[3:])
    for rows in unit.row_chunks(table):
        data, flags = rows.get_channels(column), rows.get_channels("FLAG")
        removed = stored.take((rows.time * count + rows.first) * count + rows.second, axis=0, mode="clip")
        if unit.uvw_sign < 0:
            np.conjugate(removed, out=removed)
        if (unphasing := unit.unphasing(rows, unit.frequencies_hz)) is not None:
            removed *= unphasing.conj()[..., None]
        usable = ~(flags | (rows.get("FLAG_ROW") | (rows.first < 0) | (rows.second < 0))[:, None, None])
        removed[~usable | (data == 0)] = 0
        data -= removed
        if (lost := flagged[rows.time]).any():
            if set_flags:
                _put(rows, "FLAG", flags | lost[..., None])
            else:
                data[lost] = np.nan
        _put(rows, column, data)


@contextmanager
def changed_copy(
    source: Path, target: Path, column: str
) -> Iterator[Callable[[MSChunk, ModelVisibilities], None]]:
    """Gives the function that changes a unit's `column`. A compressed column first becomes a tiled one."""
    with open_table(source) as table:
        if selection := _is_selection(table):
            table.copy(str(target), deep=True, valuecopy=True).close()
    if not selection:
        for folder, _, names in os.walk(source, followlinks=True):  # without the input's permissions
            inside = target / Path(folder).relative_to(source)
            inside.mkdir()
            for name in names:
                shutil.copyfile(Path(folder, name), inside / name)
    with open_table(target, write=True) as table:
        for name in (column, "FLAG"):
            if not table.getdminfo(name)["TYPE"].startswith(_EXACT_MANAGERS):
                _start_column(table, name)
                _finish_column(table, name)
        yield partial(_apply, table, column, set_flags=True)


def check_new_column(ms: Path, name: str, read: str, job: str, *, overwrite: bool) -> None:
    """Refuse a column that cannot be written, or that holds anything but an earlier try of the same job."""
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name == UNFINISHED:
        raise InputError(f"{name!r} is no column name: use letters, digits and _, such as CLEANED_DATA")
    if not (os.access(ms, os.W_OK) and os.access(ms / "table.dat", os.W_OK)):
        raise InputError(f"{ms.name} is read-only: drop --column to get a copy")
    with open_table(ms) as table:
        if _is_selection(table):
            raise InputError(f"{ms.name} is a selection from another MS: drop --column to get a copy")
        if name not in table.colnames():
            return
        if name in (read, "DATA") or table.getcoldesc(name)["valueType"] not in ("complex", "dcomplex"):
            cure = " or read another with --data-column" * (name == read != "DATA")
            raise InputError(f"{name} of {ms.name} is input and is never replaced: name a new column{cure}")
        if not overwrite and table.getcolkeywords(name).get(_MADE_BY) != job:
            raise InputError(f"{ms.name} already has {name}: add --overwrite to replace it, or name another")


def before_new_column(ms: Path, name: str) -> tuple[list[Path], bool]:
    """The files of an MS that writing this column leaves alone, and whether we have already written it."""
    with open_table(ms) as table:
        managers = table.getdminfo().values()
        numbers = {
            str(manager["SEQNR"]) for manager in managers if {*manager["COLUMNS"]} - {name, UNFINISHED}
        }
        ours = name in table.colnames() and _MADE_BY in table.getcolkeywords(name)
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
            _apply(table, UNFINISHED, unit, change, set_flags=False)
        table.putcolkeyword(UNFINISHED, _MADE_BY, job)
        _finish_column(table, name)
