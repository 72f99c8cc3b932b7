"""Results of finished units, kept so that an interrupted run can be resumed."""

import hashlib
import os
import pickle
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_MOST_COMPRESSED = 2**15  # bytes. Larger results are mostly arrays of noise, which do not shrink


class Journal:
    """One file per unit, in a folder that only this user can write to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reused: set[int] = set()
        folder.mkdir(parents=True, exist_ok=True)

    def load(self, number: int) -> tuple[Any] | None:
        """The result, in a tuple; None if it was not kept whole."""
        try:
            result = pickle.loads(zlib.decompress((self.folder / str(number)).read_bytes()))
        except (OSError, zlib.error):
            return None
        self.reused.add(number)
        return (result,)

    def save(self, number: int, result: Any) -> None:
        content = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        level = 1 if len(content) < _MOST_COMPRESSED else 0  # either way, zlib adds a checksum
        (self.folder / str(number)).write_bytes(zlib.compress(content, level))


def _states(path: str) -> Iterator[tuple[str, int, int, int]]:
    """Paths are plain text here: an observation has tens of thousands of files.

    Besides its date, a file has that of its last change of any kind, which `cp -p` cannot put back.
    """
    if os.path.isdir(path):  # noqa: PTH112
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            # Other programs' readers touch the lock, and links may lead in circles.
            if entry.name != "table.lock" and not (entry.is_symlink() and entry.is_dir()):
                yield from _states(entry.path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)  # noqa: PTH116
            yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def size_on_disk(path: Path) -> int:
    """Of a file, or of all that a folder holds."""
    return sum(size for _, size, *_ in _states(str(path)))


def fingerprint(description: Any, paths: Iterable[Path]) -> str:
    """A digest of a description, and of the sizes and dates of files and of all that folders hold."""
    digest = hashlib.sha256(repr(description).encode())
    for path in paths:
        digest.update(repr(list(_states(str(path)))).encode())
    return digest.hexdigest()
