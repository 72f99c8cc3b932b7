"""The files in which fitted units wait for the second pass. They lie in the run's private folder.

Thousands of units share a few arrays and sources, so each of those is stored once, beside them.
"""

import hashlib
import os
import pickle
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from lofarfa.sky import catalogue
from lofarfa.sky.array import AntennaArray

_SOURCES = {source.name: source for source in catalogue.ALL_SOURCES}


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, folder: Path) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.folder = folder
        self.names: dict[AntennaArray, str] = {}

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, catalogue.Source) and _SOURCES.get(value.name) is value:
            return value.name
        if not isinstance(value, AntennaArray):
            return None
        if value not in self.names:
            content = pickle.dumps(replace(value))  # without what it has cached
            self.names[value] = hashlib.sha256(content).hexdigest()
            if not (path := self.folder / self.names[value]).exists():
                partial = path.with_suffix(f".{os.urandom(8).hex()}")  # other workers may be writing it too
                partial.write_bytes(content)
                partial.replace(path)
        return self.names[value]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, folder: Path) -> None:
        super().__init__(file)
        self.folder = folder

    def persistent_load(self, name: str) -> Any:
        return _SOURCES.get(name) or _load_array(self.folder / name)


@lru_cache(maxsize=16)
def _load_array(path: Path) -> AntennaArray:
    return pickle.loads(path.read_bytes())


def save(path: Path, value: Any) -> None:
    with path.open("wb") as file:
        _Pickler(file, path.parent).dump(value)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return _Unpickler(file, path.parent).load()
