"""From what users name to the files that it means, and from a file to its reader."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.formats.manifest import read_manifest
from lofarfa.formats.ms.reader import open_ms
from lofarfa.formats.ms.tables import is_ms
from lofarfa.formats.stretch import Stretch
from lofarfa.formats.xst import is_station_file, open_station_file
from lofarfa.formats.yaml_file import is_yaml
from lofarfa.settings.common import InputSettings

Input = tuple[Path, InputSettings]


def data_in(folder: Path) -> list[Path]:
    """The MSs and station files in a folder and its subfolders, but not results or hidden files."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if is_ms(path) or (path.is_file() and is_station_file(path)):
            found.append(path)
        elif path.is_dir() and not path.is_symlink() and not (path / "run.yaml").exists():
            found += data_in(path)
    return found


def find_inputs(paths: Iterable[Path], settings: InputSettings) -> list[Input]:
    """Expand folders and manifests. A file that is named twice counts once."""
    named: list[Input] = []
    for path in paths:
        named += read_manifest(path, settings) if is_yaml(path) else [(path, settings)]
    inputs: dict[Path, Input] = {}
    for path, own in named:
        if not path.exists():
            raise InputError(f"{path}: no such file or Measurement Set")
        files = data_in(path) if path.is_dir() and not is_ms(path) else [path]
        if not files:
            raise InputError(
                f"{path} holds no Measurement Sets and no station files (*_xst*.dat, *_acc*.dat)"
            )
        for file in files:
            inputs.setdefault(file.resolve(), (file.absolute(), own))
    if not inputs:
        raise InputError("there are no inputs: name an MS, a station file, a folder of them or a manifest")
    return list(inputs.values())


def open_input(path: Path, settings: InputSettings, *, growing: bool = False) -> list[Stretch]:
    """Describe one MS or station file, without reading its visibilities."""
    if is_ms(path):
        stretches = open_ms(path, settings)
    elif path.suffix.lower() == ".dat" and not path.name.lower().startswith("caltable"):
        stretches = open_station_file(path, settings, growing=growing)
    else:
        packed = {".gz", ".tar", ".tgz", ".zip"} & {suffix.lower() for suffix in path.suffixes}
        raise InputError(
            f"{path.name} is " + ("an archive: unpack it" if packed else "no MS, XST or ACC file")
        )
    return [replace(s, caltable=settings.caltable, conjugate=settings.conjugate) for s in stretches]
