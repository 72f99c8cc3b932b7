"""Ranges of rows of an MS's main table.

For each row of each column, casacore spends about as long as it takes to copy 200 bytes, which is most of
the time for data with few channels. A tiled column whose tiles hold whole cells keeps its rows one after
another in a plain file, and such a column is read and written there.
"""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The one cube that holds all rows in order, by the storage manager and the number of entries in its index.
_CUBES = {("TiledColumnStMan", None): 0, ("TiledShapeStMan", 1): 1}
_TYPES = {"complex": np.complex64, "float": np.float32, "double": np.float64, "boolean": np.bool_}


class PlainColumn(NamedTuple):
    """The name of a file that holds cells of one shape and type, with no gaps. Booleans are bits."""

    file: str
    cell: tuple[int, ...]
    dtype: np.dtype


def plain_columns(table: Any) -> dict[str, PlainColumn]:
    """Those of an open table."""
    found = {}
    for manager in table.getdminfo().values() if table.endianformat() == sys.byteorder else ():
        name, spec = manager["COLUMNS"][0], manager["SPEC"]
        number = _CUBES.get((manager["TYPE"], spec.get("IndexSize")))
        file = f"table.f{manager['SEQNR']}_TSM{number}"
        if not Path(table.name(), file).is_file() or len(spec["HYPERCUBES"]) != 1:  # a selection has no files
            continue
        (cube,), kind = spec["HYPERCUBES"].values(), _TYPES.get(table.coldatatype(name))
        (*cell, n_rows), (*tile, tile_rows) = cube["CubeShape"].tolist(), cube["TileShape"].tolist()
        bits = 1 if kind is np.bool_ else 8 * np.dtype(kind).itemsize
        # A tile is larger if it also holds other columns, or ends within a byte.
        has_no_gaps = tile == cell and 8 * cube["BucketSize"] == bits * prod(tile) * tile_rows
        if kind and has_no_gaps and n_rows == table.nrows():
            found[name] = PlainColumn(file, tuple(cell[::-1]), np.dtype(kind))
    return found


class _PlainFile(NamedTuple):
    """Such a file, by its descriptor."""

    number: int
    cell: tuple[int, ...]
    dtype: np.dtype

    def _fill(self, out: NDArray, offset: int) -> NDArray:
        if os.preadv(self.number, [out.data], offset) < out.nbytes:
            raise RuntimeError("a column's file ends early")
        return out

    def read(self, start: int, count: int, out: NDArray | None = None) -> NDArray:
        size = prod(self.cell)
        if self.dtype != bool:
            out = np.empty((count, *self.cell), self.dtype) if out is None else out
            return self._fill(out, start * size * self.dtype.itemsize)
        first, skipped = divmod(start * size, 8)
        packed = self._fill(np.empty(-(-(skipped + count * size) // 8), np.uint8), first)
        bits = np.unpackbits(packed, count=skipped + count * size, bitorder="little")
        return bits[skipped:].view(bool).reshape(count, *self.cell)

    def write(self, start: int, values: NDArray) -> None:
        left, offset = np.ascontiguousarray(values, self.dtype).data.cast("B"), start * values[0].nbytes
        while left:
            done = os.pwrite(self.number, left, offset)
            left, offset = left[done:], offset + done


class Columns(ExitStack):
    """An open table. `channels` are a slice, or None for all.

    With `write`, the `plain` columns are also written in their files, but for booleans. casacore must then
    be left to neither read nor write them.
    """

    def __init__(
        self, table: Any, plain: Mapping[str, PlainColumn] | None = None, *, write: bool = False
    ) -> None:
        super().__init__()
        self.table = table
        self._files: dict[str, _PlainFile] = {}
        # Whoever else has the write lock in this process may not have flushed what they wrote.
        if plain and hasattr(os, "preadv") and (write or not table.haslock(write=True)):
            for name, (file, cell, dtype) in plain.items():
                number = os.open(Path(table.name(), file), os.O_RDWR if write else os.O_RDONLY)
                self.callback(os.close, number)
                self._files[name] = _PlainFile(number, cell, dtype)

    def get(
        self, name: str, start: int, count: int, channels: slice | None = None, out: NDArray | None = None
    ) -> NDArray:
        """The rows' cells: in `out`, if such an array of complex64 is given."""
        if file := self._files.get(name):
            if channels is None and (out is None or out.dtype == file.dtype):
                return file.read(start, count, out)
            values = file.read(start, count)[:, channels or slice(None)]
        elif channels is None and out is not None and self.table.coldatatype(name) == "complex":
            self.table.getcolnp(name, out, start, count)
            return out
        elif channels is None:
            values = self.table.getcol(name, start, count)
        else:
            values = self.table.getcolslice(name, *_corners(channels), [], start, count)
        if out is None:
            return np.ascontiguousarray(values)
        out[...] = values
        return out

    def put(self, name: str, start: int, values: NDArray, channels: slice | None = None) -> None:
        if (file := self._files.get(name)) and file.dtype != bool:
            whole = values
            if channels is not None:
                whole = file.read(start, len(values))
                whole[:, channels] = values
            file.write(start, whole)
        elif channels is None:
            self.table.putcol(name, values, start, len(values))
        else:
            self.table.putcolslice(name, values, *_corners(channels), [], start, len(values))


def _corners(channels: slice) -> tuple[list[int], list[int]]:
    return [channels.start, -1], [channels.stop - 1, -1]
