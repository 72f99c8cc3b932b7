"""From what users name to the files that it means, and from a file to its reader."""

import glob
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.manifest import read_manifest
from lofarfa.formats.ms.tables import is_ms
from lofarfa.formats.record import RECORD, read_record, results_in
from lofarfa.formats.registry import FORMAT_NAMES, find_format, format_of
from lofarfa.formats.yaml_file import as_list, is_yaml
from lofarfa.settings.common import InputSettings
from lofarfa.sky.stations import with_rcus

Input = tuple[Path, InputSettings]


def _search(folder: Path, results: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "lost+found" or path in results:
            continue
        if find_format(path):
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _search(path, results | results_in(path))


def _were_read(files: list[Path], folder: Path) -> bool:
    """Whether the folder's run read any of the files, or may have: what a manifest lists is not recorded."""
    named = [Path(str(name)) for name in as_list(read_record(folder / RECORD).content.get("inputs"))]
    places = {up for file in files for own in (file.absolute(), file.resolve()) for up in (own, *own.parents)}
    return any(is_yaml(path) or path.resolve() in places for path in matching(named))


def data_in(folder: Path) -> list[Path]:
    """The visibilities in a folder and its subfolders, but not hidden files or the results of earlier runs.

    To name an output folder is to ask for its results, unless the raw data they came from lie there too.
    """
    results = results_in(folder)
    raw = list(_search(folder, results))
    if not results or (raw and _were_read(raw, folder)):
        return raw
    return list(_search(folder, set()))


def matching(paths: Iterable[Path]) -> list[Path]:
    """With patterns such as *.ms expanded, where no shell has done so. One that matches nothing stays."""
    return [
        Path(match)
        for path in paths
        for match in ([] if path.exists() else sorted(glob.glob(str(path)))) or [str(path)]  # noqa: PTH207
    ]


def find_inputs(paths: Iterable[Path], settings: InputSettings) -> list[Input]:
    """Expand patterns, folders and manifests. A file that is named twice counts once."""
    named: list[Input] = []
    for path in matching(paths):
        named += read_manifest(path, settings) if is_yaml(path) else [(path, settings)]
    inputs: dict[Path, Input] = {}
    for path, own in named:
        if not path.exists():
            raise InputError(f"{path}: no such file or Measurement Set")
        files = data_in(path) if path.is_dir() and not is_ms(path) else [path]
        if not files:
            raise InputError(
                f"{path} holds no raw {FORMAT_NAMES} data: check the folder, and for the results "
                "of an earlier run name their own folder"
            )
        for file in files:
            inputs.setdefault(file.resolve(), (file.absolute(), own))
    if not inputs:
        raise InputError("there are no inputs: name an MS, a station file, a folder of them or a manifest")
    return list(inputs.values())


def open_input(path: Path, settings: InputSettings, *, growing: bool = False) -> list[Chunk]:
    """Describe one input file, without reading its visibilities."""
    reader = format_of(path)
    if reader.has_positions and settings.positions:
        raise InputError(f"{path.name} holds its own antenna positions: drop --positions")
    chunks = ((growing and reader.open_growing) or reader.open)(path, settings)
    if reader.has_positions and settings.station and settings.caltable:
        array = with_rcus(
            chunks[0].array, settings.station
        )  # a CalTable goes by RCU, which the layout reveals
        chunks = [replace(chunk, array=array) for chunk in chunks]
    return [replace(s, caltable=settings.caltable, conjugate=settings.conjugate) for s in chunks]
