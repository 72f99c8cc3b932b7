"""Ranges of rows of an MS's main table.

For each row of each column, casacore spends about as long as it takes to copy 200 bytes, which is most of
the time for data with few channels. A TiledColumnStMan whose tiles hold whole cells keeps its rows one after
another in a plain file, and such a column is read and written there.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_TYPES = {"complex": np.complex64, "float": np.float32, "double": np.float64, "boolean": np.bool_}


class _PlainFile(NamedTuple):
    """Cells of one shape and type, with no gaps. Booleans are bits."""

    number: int
    cell: tuple[int, ...]
    dtype: np.dtype

    def _fill(self, out: NDArray, offset: int) -> NDArray:
        if os.preadv(self.number, [out.data], offset) < out.nbytes:
            raise RuntimeError("a column's file ends early")
        return out

    def read(self, start: int, count: int, out: NDArray | None = None) -> NDArray:
        size = int(np.prod(self.cell))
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

    Only the columns named in `plain` are looked for in plain files. With `write`, all but booleans are also
    written there, and casacore must then be left to neither read nor write them.
    """

    def __init__(self, table: Any, plain: tuple[str, ...] = (), *, write: bool = False) -> None:
        super().__init__()
        self.table = table
        # Whoever else has the write lock in this process may not have flushed what they wrote.
        is_on_disk = write or not table.haslock(write=True)
        usable = is_on_disk and hasattr(os, "preadv") and table.endianformat() == sys.byteorder
        self._files = {name: self._plain_file(name, write) for name in plain if usable}

    def _plain_file(self, name: str, write: bool) -> _PlainFile | None:
        manager, kind = self.table.getdminfo(name), _TYPES.get(self.table.coldatatype(name))
        if manager["TYPE"] != "TiledColumnStMan" or kind is None:
            return None
        (cube,) = manager["SPEC"]["HYPERCUBES"].values()
        *cell, n_rows = cube["CubeShape"].tolist()
        *tile, tile_rows = cube["TileShape"].tolist()
        bits = 1 if kind is np.bool_ else 8 * np.dtype(kind).itemsize
        path = Path(self.table.name(), f"table.f{manager['SEQNR']}_TSM0")
        # A tile is larger if it also holds other columns, and a selection has no files of its own.
        is_plain = tile == cell and 8 * cube["BucketSize"] == bits * np.prod(tile) * tile_rows
        if not (is_plain and n_rows == self.table.nrows() and path.is_file()):
            return None
        file = self.enter_context(path.open("r+b" if write else "rb", buffering=0))
        return _PlainFile(file.fileno(), tuple(cell[::-1]), np.dtype(kind))

    def get(
        self, name: str, start: int, count: int, channels: slice | None = None, out: NDArray | None = None
    ) -> NDArray:
        """The rows' cells: in `out`, if that is given."""
        if file := self._files.get(name):
            if channels is None and (out is None or out.dtype == file.dtype):
                return file.read(start, count, out)
            values = file.read(start, count)[:, channels or slice(None)]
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
