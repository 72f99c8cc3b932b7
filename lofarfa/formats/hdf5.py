"""Opening HDF5 files, and creating them on a disk that may fill up."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from lofarfa.errors import InputError, one_line


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    """The file, unlocked so that a read-only disk serves. What is amiss in it becomes an InputError."""
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError) as error:
        reason = one_line(error)
        raise InputError(f"{path.name} is incomplete or damaged: copy it again ({reason})") from None


def hdf5_names(path: Path) -> list[str] | None:
    """What is at the root of a file that is named as HDF5: nothing for other files, and None if damaged."""
    if path.suffix.lower() not in (".h5", ".hdf5"):
        return []
    try:
        with open_hdf5(path) as file:
            return [str(name) for name in file]
    except InputError:
        return None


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

    _modes = "w+", "w"

    def __init__(self, path: Path, **options: Any) -> None:
        import h5py

        self._raw = _Patient(path, self._modes[0])
        self.file = h5py.File(self._raw, self._modes[1], **options)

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


class ChangedHDF5(NewHDF5):
    """The same, of a file that exists."""

    _modes = "r+", "r+"
