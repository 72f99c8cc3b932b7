"""Formats that hold a correlator's matrix of all inputs, or a triangle of it, for each time and subband."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk, Subtract
from lofarfa.formats.samples import both_parts
from lofarfa.formats.scatter import mirrored_places
from lofarfa.sky.block import feeds
from lofarfa.sky.model_visibilities import ModelVisibilities


def flat_index(inputs: NDArray, n_inputs: int, polarisations: tuple[str, ...]) -> NDArray[np.intp]:
    """(polarisation, antenna, antenna) places in a flattened matrix, from (antenna, 2) rows of X and Y."""
    row, column = inputs.T[feeds(polarisations).T]
    return row[:, :, None] * n_inputs + column[:, None, :]


class Triangle:
    """The (element,) `rows` and `columns` of the values that are stored of a Hermitian matrix."""

    def __init__(self, rows: NDArray, columns: NDArray) -> None:
        self.rows, self.columns = rows, columns
        self._places = mirrored_places(rows, columns, rows.max() + 1)

    def matrices(self, values: Sequence[NDArray]) -> NDArray[np.complex64]:
        """(time, input, input) of each time's values."""
        both = np.empty((len(values), 2, len(self.rows)), np.complex64)
        np.stack(values, out=both[:, 0])
        np.conjugate(both[:, 0], out=both[:, 1])
        return both.reshape(len(values), -1).take(self._places, axis=1, mode="wrap")


def _is_garbage(values: NDArray) -> NDArray[np.bool_]:
    """No correlator gives exactly zero or these magnitudes: they were never filled in, or are garbled."""
    sizes = np.abs(values.view(values.real.dtype))
    return both_parts(sizes <= 1e-30) | ~both_parts(sizes < 1e30)


@dataclass(frozen=True, eq=False, kw_only=True)
class SquareChunk(Chunk):
    """One subband. These formats have no flags or weights: what is missing is zero.

    Attributes
    ----------
    inputs : (antenna, 2) the rows of X and Y in a matrix
    used : (antenna,) False for those that the station has out of use
    """

    inputs: NDArray[np.intp]
    used: NDArray[np.bool_] | None = None

    @abstractmethod
    def read_stored(self) -> NDArray:
        """(time, input, input), both triangles."""

    @abstractmethod
    def _open_copy(self, target: Path) -> AbstractContextManager:
        """The open file that `_store` takes."""

    @abstractmethod
    def _store(self, file: Any, time: int, matrix: NDArray) -> None:
        """Replace one of the chunk's matrices."""

    def _checked(self, stored: NDArray) -> NDArray:
        """With NaN for what the format shows to be garbled."""
        return stored

    def _read(self, polarisations: tuple[str, ...], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        stored = self._checked(self.read_stored())
        index = flat_index(self.inputs, stored.shape[1], polarisations)
        covariance = stored.reshape(len(stored), 1, -1).take(index, axis=-1, mode="wrap")
        bad = _is_garbage(covariance)
        if self.used is not None:
            bad |= ~np.outer(self.used, self.used)
        np.copyto(covariance, np.nan, where=bad)
        filled = np.logical_not(bad.all(axis=(2, 3, 4)))
        return covariance, np.full((len(stored), 1, 1, 1, 1), self.integration_s), filled

    @contextmanager
    def changed_copy(self, target: Path) -> Iterator[Subtract]:
        """What is flagged becomes zero, and all that is not changed stays bit for bit."""
        with self._open_copy(target) as file:
            yield partial(_subtract, file)


def _subtract(file: Any, unit: SquareChunk, change: ModelVisibilities) -> None:
    has_flags = change.has_flags
    used = slice(None) if unit.used is None else unit.used  # the others may share their inputs with these
    for time in np.flatnonzero(change.touched[:, 0]).tolist():
        stored = unit.cut(time, time + 1).read_stored()[0]
        index = flat_index(unit.inputs[used], len(stored), unit.polarisations)
        if change.flagged[time, 0]:
            stored[:] = 0
        else:
            removed = np.zeros(stored.shape, np.complex64)
            removed.ravel()[index] = change.matrices(time, unit.polarisations)[0][:, used][:, :, used]
            removed = (removed + removed.conj().T) / 2  # exactly Hermitian, as a correlator's are
            np.subtract(stored, removed, out=stored, where=(stored != 0) & (removed != 0))
            if has_flags[time, 0]:
                stored.flat[index[change.flags(time, unit.polarisations)[0][:, used][:, :, used]]] = 0
        unit._store(file, time, stored)
