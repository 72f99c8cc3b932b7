"""From what users name to the files that it means, and from a file to its reader."""

import glob
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.lofar2 import is_lofar2, open_hdf5, open_lofar2
from lofarfa.formats.manifest import read_manifest
from lofarfa.formats.ms.reader import open_ms
from lofarfa.formats.ms.tables import is_ms
from lofarfa.formats.uv import is_uvfits, is_uvh5, open_uv
from lofarfa.formats.xst import is_station_file, open_station_file
from lofarfa.formats.yaml_file import is_yaml
from lofarfa.settings.common import InputSettings
from lofarfa.sky.stations import with_rcus

Input = tuple[Path, InputSettings]


def _kind(path: Path) -> str | None:
    """Which reader a file is for. HDF5 and FITS hold many things, so those are known by their content."""
    if is_ms(path):
        return "ms"
    if not path.is_file():
        return None
    if path.suffix.lower() == ".uvh5" or is_uvfits(path):
        return "uv"
    if path.suffix.lower() in (".h5", ".hdf5"):
        try:
            with open_hdf5(path) as file:
                return "lofar2" if is_lofar2(file) else "uv" if is_uvh5(file) else None
        except InputError:  # its reader will report the damage
            return "lofar2" if "xst" in path.name.lower() else None
    return "station" if is_station_file(path) else None


def data_in(folder: Path) -> list[Path]:
    """The visibilities in a folder and its subfolders, but not results or hidden files."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "lost+found":
            continue
        if _kind(path):
            found.append(path)
        elif path.is_dir() and not path.is_symlink() and not (path / "run.yaml").exists():
            found += data_in(path)
    return found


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
                f"{path} holds no Measurement Set, station file (*_xst*.dat, *_acc*.dat), "
                "LOFAR2 XST, UVFITS or uvh5 file: check the folder"
            )
        for file in files:
            inputs.setdefault(file.resolve(), (file.absolute(), own))
    if not inputs:
        raise InputError("there are no inputs: name an MS, a station file, a folder of them or a manifest")
    return list(inputs.values())


def open_input(path: Path, settings: InputSettings, *, growing: bool = False) -> list[Chunk]:
    """Describe one input file, without reading its visibilities."""
    kind = _kind(path)
    if kind in ("ms", "uv"):
        if settings.positions:
            raise InputError(f"{path.name} holds its own antenna positions: drop --positions")
        chunks = open_ms(path, settings) if kind == "ms" else open_uv(path)
        if settings.station and settings.caltable:  # a CalTable goes by RCU, which the layout reveals
            array = with_rcus(chunks[0].array, settings.station)
            chunks = [replace(chunk, array=array) for chunk in chunks]
    elif kind == "lofar2":
        chunks = open_lofar2(path, settings)
    elif path.suffix.lower() == ".dat" and not path.name.lower().startswith("caltable"):
        chunks = open_station_file(path, settings, growing=growing)
    elif {".gz", ".tar", ".tgz", ".zip"} & {suffix.lower() for suffix in path.suffixes}:
        raise InputError(f"{path.name} is an archive: unpack it")
    else:
        raise InputError(
            f"{path.name} is damaged or holds no visibilities: give an MS, XST, ACC, UVFITS or uvh5 file"
            + " (voltages go to `lofarfa unmix`)" * (path.suffix.lower() in (".npy", ".h5", ".hdf5"))
        )
    return [replace(s, caltable=settings.caltable, conjugate=settings.conjugate) for s in chunks]
