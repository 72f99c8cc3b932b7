"""Copies of inputs, without their permissions."""

import os
import shutil
from pathlib import Path


def copy_file(source: Path, target: Path) -> None:
    """Linux's own copy takes a third of the time of `shutil`'s, and none where files can share blocks."""
    with source.open("rb") as old, target.open("wb") as new:
        try:
            while os.copy_file_range(old.fileno(), new.fileno(), 2**30):
                pass
        except (AttributeError, OSError):  # as between two file systems; a full disk fails again below
            pass
        shutil.copyfileobj(old, new, 2**21)


def copy_tree(source: Path, target: Path) -> None:
    """Of a folder or a file."""
    if source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            copy_tree(path, target / path.name)
    else:
        copy_file(source, target)
