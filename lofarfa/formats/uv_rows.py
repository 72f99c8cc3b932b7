"""The rows of a UVFITS or uvh5 file, in pyuvdata's sign."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.baselines import BaselineChunk, Fetch
from lofarfa.formats.chunk import Subtract
from lofarfa.formats.hdf5 import ChangedHDF5, open_hdf5
from lofarfa.formats.row_changes import pieces
from lofarfa.formats.samples import StoredRows
from lofarfa.formats.scatter import Baselines
from lofarfa.sky.model_visibilities import ModelVisibilities

#: The slot, the number in the file, the places in the array, and the w to undo.
ROW = np.dtype([("slot", "i4"), ("number", "i8"), ("first", "i2"), ("second", "i2"), ("w_m", "f8")])


def _less(stored: NDArray, removed: NDArray) -> NDArray:
    """Real values, which stay whole numbers within their type's range if they are stored so."""
    if stored.dtype.kind == "f":
        return stored - removed
    return np.rint(stored - removed.astype(float)).clip(
        np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max
    )


class _Uvfits:
    """AIPS has the other sign, and a flag is the sign of the weight."""

    def __init__(self, file: Any) -> None:
        groups, header = file[0].data, file[0].header
        stored = np.asarray(groups)[groups.dtype.names[-1]]  # unscaled: Astropy does not store a scaled copy
        self.cells = stored.reshape(len(stored), -1, *stored.shape[-2:])
        self.scale, self.zero = header.get("BSCALE", 1), header.get("BZERO", 0)

    def read(self, rows: Any, channels: slice) -> tuple[NDArray, NDArray, NDArray]:
        stored = self.cells[rows, channels].astype(np.float32)
        if (self.scale, self.zero) != (1, 0):
            stored = stored * self.scale + self.zero
        return stored[..., :2].view(np.complex64)[..., 0].conj(), np.signbit(stored[..., 2]), stored[..., 2]

    def change(self, rows: Any, channels: slice, removed: NDArray, bad: NDArray | None) -> None:
        stored = self.cells[rows, channels]
        stored[..., :2] = _less(stored[..., :2], removed.conj()[..., None].view(np.float32) / self.scale)
        if bad is not None:
            weights = stored[..., 2][bad] * float(self.scale) + self.zero
            stored[..., 2][bad] = (-np.abs(weights) - self.zero) / self.scale
        self.cells[rows, channels] = stored


class _Uvh5:
    def __init__(self, file: Any) -> None:
        self.data, self.flags, self.weights = (
            file[f"Data/{name}"] for name in ("visdata", "flags", "nsamples")
        )

    def _index(self, rows: Any, channels: slice) -> tuple:
        """Older files have an axis of length one for the window."""
        return (rows, 0, channels) if self.data.ndim == 4 else (rows, channels)

    def read(self, rows: Any, channels: slice) -> tuple[NDArray, NDArray, NDArray]:
        data, flags, weights = (
            own[self._index(rows, channels)] for own in (self.data, self.flags, self.weights)
        )
        return data["r"] + 1j * data["i"] if data.dtype.names else data, flags, weights

    def change(self, rows: Any, channels: slice, removed: NDArray, bad: NDArray | None) -> None:
        data = self.data[index := self._index(rows, channels)]
        if data.dtype.names:
            data["r"], data["i"] = _less(data["r"], removed.real), _less(data["i"], removed.imag)
        self.data[index] = data if data.dtype.names else data - removed
        if bad is not None:
            self.flags[index] = self.flags[index] | bad


def _as_index(numbers: NDArray) -> Any:
    """Of rising row numbers."""
    return slice(numbers[0], numbers[-1] + 1) if numbers[-1] - numbers[0] < len(numbers) else numbers


@dataclass(frozen=True, eq=False, kw_only=True)
class UVChunk(BaselineChunk):
    """Part of one spectral window. `rows` are its `ROW`s, by rising slot."""

    rows: NDArray
    is_fits: bool

    def cut(self, start: int, stop: int) -> Self:
        part = super().cut(start, stop)
        first, last = np.searchsorted(self.rows["slot"], [part.slots[0], part.slots[-1] + 1])
        return replace(part, rows=self.rows[first:last])

    def in_file(self) -> tuple[Baselines, NDArray, slice]:
        """Its rows in the order of the file, their numbers there, and its channels."""
        rows = self.rows[np.argsort(self.rows["number"], kind="stable")]
        time, first, second = (rows[name].astype(np.intp) for name in ("slot", "first", "second"))
        baselines = Baselines(time - self.slots[0], first, second, rows["w_m"], len(self), len(self.array))
        return baselines, rows["number"], slice(self.channels.start, self.channels.stop)

    @contextmanager
    def _opened(self, path: Path, *, write: bool = False) -> Iterator[_Uvfits | _Uvh5]:
        if self.is_fits:
            from astropy.io import fits

            with fits.open(path, "update" if write else "readonly") as file:
                yield _Uvfits(file)
        else:
            with ChangedHDF5(path) if write else open_hdf5(path) as file:
                yield _Uvh5(file.file)

    @contextmanager
    def _open_rows(self) -> Iterator[tuple[Baselines, Fetch]]:
        rows, numbers, channels = self.in_file()

        def fetch(part: slice, out: NDArray) -> StoredRows:
            out[...], flags, weights = file.read(_as_index(numbers[part]), channels)
            return StoredRows(out, flags.astype(bool), weights.astype(np.float32))

        with self._opened(self.path) as file:
            yield rows, fetch

    @contextmanager
    def changed_copy(self, target: Path) -> Iterator[Subtract]:
        with self._opened(target, write=True) as file:
            yield partial(_subtract, file)


def _subtract(file: _Uvfits | _Uvh5, unit: UVChunk, change: ModelVisibilities) -> None:
    """Samples that were flagged or empty stay as they are."""
    for piece in pieces(unit, change):
        rows, numbers, channels = piece.chunk.in_file()
        for part, removed, bad in piece.by_row(rows):
            data, flags, _ = file.read(index := _as_index(numbers[part]), channels)
            removed[flags.astype(bool) | (data == 0)] = 0
            file.change(index, channels, removed, bad)
