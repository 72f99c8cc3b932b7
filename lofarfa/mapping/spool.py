"""A mapping that keeps on disk what it cannot keep in memory."""

import pickle
from collections.abc import Hashable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic, TypeVar
from uuid import uuid4

Value = TypeVar("Value")
MEMORY_BYTES = 2**26  # of one spool


class Spool(Generic[Value]):
    """Holds objects whose bulk is their arrays. Its files go when it does. Threads may share it by key."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = TemporaryDirectory(dir=folder, ignore_cleanup_errors=True)
        self._entries: dict[Hashable, Value | Path] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator:
        return iter(self._entries)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Value:
        entry = self._entries[key]
        return pickle.loads(entry.read_bytes()) if isinstance(entry, Path) else entry

    def __setitem__(self, key: Hashable, value: Value) -> None:
        """A value stays where its key's first one went."""
        if key not in self._entries:
            self._bytes += sum(getattr(part, "nbytes", 0) for part in vars(value).values())
            self._entries[key] = (
                value if self._bytes <= MEMORY_BYTES else Path(self._folder.name, uuid4().hex)
            )
        if isinstance(entry := self._entries[key], Path):
            entry.write_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        else:
            self._entries[key] = value
