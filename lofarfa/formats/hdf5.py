"""Creating HDF5 files on a disk that may fill up."""

import io
from pathlib import Path
from typing import Any, Self


class _Patient(io.FileIO):
    """Keeps its first error to itself: HDF5 cannot close a file after a failed write, and then crashes."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return length

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


class NewHDF5:
    """`file` is an open `h5py.File`. A failed write is raised by `check` or `close`."""

    def __init__(self, path: Path, **options: Any) -> None:
        import h5py

        self._raw = _Patient(path, "w+")
        self.file = h5py.File(self._raw, "w", **options)

    def check(self) -> None:
        if error := self._raw.error:
            raise OSError(error.errno, error.strerror, str(self._raw.name))

    def close(self) -> None:
        with self._raw:
            try:
                self.file.close()
            finally:
                self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
