"""Copies of inputs."""

import shutil
from pathlib import Path


def copy_tree(source: Path, target: Path) -> None:
    """Of a folder or a file, without its permissions, since it may be read-only."""
    if source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            copy_tree(path, target / path.name)
    else:
        shutil.copyfile(source, target)
