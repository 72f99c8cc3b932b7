"""Results of finished units, kept so that an interrupted run can be resumed."""

import hashlib
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Journal:
    """One file per unit, in a folder that only this user can write to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reused = 0
        folder.mkdir(parents=True, exist_ok=True)

    def load(self, number: int) -> tuple[Any] | None:
        """The result, in a tuple; None if it was not kept whole."""
        try:
            result = pickle.loads((self.folder / str(number)).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        self.reused += 1
        return (result,)

    def save(self, number: int, result: Any) -> None:
        with (self.folder / str(number)).open("wb") as file:
            pickle.dump(result, file, pickle.HIGHEST_PROTOCOL)


def fingerprint(description: Any, paths: Iterable[Path]) -> str:
    """A digest of a description, and of the sizes and dates of files and of all that folders hold."""
    digest = hashlib.sha256(repr(description).encode())
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.name != "table.lock" and file.is_file():  # other programs' readers touch the lock
                status = file.stat()
                digest.update(repr((str(file), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
