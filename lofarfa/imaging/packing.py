"""The files in which fitted units wait for the second pass. They lie in the run's private folder.

Thousands of units share a few arrays and sources, so each of those is stored once, beside them.
"""

import hashlib
import os
import pickle
from dataclasses import fields
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from lofarfa.sky import catalogue
from lofarfa.sky.array import AntennaArray

_SOURCES = {source.name: source for source in catalogue.ALL_SOURCES}


def _shared(folder: Path, name: str) -> Any:
    """A source or an array. Files give it only the name, and `_Unpickler` adds the folder."""
    return _SOURCES.get(name) or _load_array(folder / name)


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, folder: Path) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.folder = folder

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, AntennaArray):
            return _shared, (_save_array(value, self.folder),)
        if isinstance(value, catalogue.Source) and _SOURCES.get(value.name) is value:
            return _shared, (value.name,)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, folder: Path) -> None:
        super().__init__(file)
        self.folder = folder

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_shared, self.folder) if found is _shared else found


def _save_array(array: AntennaArray, folder: Path) -> str:
    content = pickle.dumps([getattr(array, field.name) for field in fields(array)])  # not what it has cached
    if not (path := folder / hashlib.sha256(content).hexdigest()).exists():
        unfinished = path.with_suffix(f".{os.urandom(8).hex()}")  # other workers may be writing it too
        unfinished.write_bytes(content)
        unfinished.replace(path)
    return path.name


@lru_cache(maxsize=16)
def _load_array(path: Path) -> AntennaArray:
    return AntennaArray(*pickle.loads(path.read_bytes()))


def save(path: Path, head: Any, body: Any) -> None:
    with path.open("wb") as file:
        pickler = _Pickler(file, path.parent)
        pickler.dump(head)
        pickler.dump(body)


def load(path: Path, *, body: bool) -> Any:
    """One of the two. The head alone is read without the body."""
    with path.open("rb") as file:
        unpickler = _Unpickler(file, path.parent)
        head = unpickler.load()
        return unpickler.load() if body else head
