"""The solutions of a run, kept on disk until the reference antenna and the time axis are known."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.records import SUMMARY, empty_records

_PIECE_BYTES = 2**21


class Store:
    """A file of records, which starts empty."""

    def __init__(self, path: Path, n_antennas: int) -> None:
        self.path, self.dtype = path, empty_records((), n_antennas).dtype
        path.write_bytes(b"")

    def __len__(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize

    def append(self, records: NDArray) -> None:
        with self.path.open("ab") as file:
            file.write(records.tobytes())

    def read(self, start: int, count: int) -> NDArray[np.void]:
        return np.fromfile(self.path, self.dtype, count, offset=start * self.dtype.itemsize)

    def pick(self, numbers: NDArray) -> NDArray[np.void]:
        return np.concatenate([self.read(0, 0), *(self.read(int(number), 1) for number in numbers)])

    def pieces(self) -> Iterator[tuple[slice, NDArray[np.void]]]:
        """All records, a bounded number at a time, each piece with its place among them."""
        step = max(1, _PIECE_BYTES // self.dtype.itemsize)
        for start in range(0, len(self), step):
            yield slice(start, start + step), self.read(start, step)

    def summaries(self) -> NDArray[np.void]:
        return np.concatenate(
            [records[list(SUMMARY.names or ())].astype(SUMMARY) for _, records in self.pieces()]
        )
