"""From what users name to the files that it means, and from a file to its reader."""

import glob
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.manifest import read_manifest
from lofarfa.formats.ms.tables import is_ms
from lofarfa.formats.record import RECORD, read_record, results_in
from lofarfa.formats.registry import FORMAT_NAMES, find_format, format_of
from lofarfa.formats.selection import Selection
from lofarfa.formats.station_setup import checked_band
from lofarfa.formats.yaml_file import as_list, is_yaml
from lofarfa.settings.common import InputSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray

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


def _in_band(chunk: Chunk, settings: InputSettings) -> Chunk:
    if settings.clock:
        chunk = replace(chunk, metadata=replace(chunk.metadata, clock_hz=settings.clock * 1e6))
    if not settings.mode:
        return chunk
    checked_band(chunk.path, settings.mode, settings.clock)
    chunk = replace(chunk, mode=settings.mode, metadata=replace(chunk.metadata, clock_hz=chunk.band.clock_hz))
    if not 0 <= chunk.band.subband(middle_hz := chunk.frequencies_hz.mean()) < stations.N_SUBBANDS:
        raise InputError(
            f"{chunk.path.name} is at {middle_hz / 1e6:.1f} MHz, outside mode {chunk.mode}: drop --mode"
        )
    return chunk


def _in_subband(chunk: Chunk, subband: int | None) -> list[Chunk]:
    """A channel at the very edge belongs to the subband above, as in LOFAR's own files."""
    if subband is None:
        return [chunk]
    low_hz, high_hz = chunk.band.frequency_hz(subband + np.array([-0.5, 0.5])) - chunk.channel_width_hz / 4
    return Selection((), [], [], [(low_hz, high_hz)]).apply([chunk])


def _has_unknown_beam(array: AntennaArray, station: str | None, frequency_hz: float) -> bool:
    """Whether the antennas are mini-arrays or whole tiles, of which the input gives no pointing."""
    if array.name.lower() == "nenufar":
        return array.beamformer is None
    if stations.usual_mode(frequency_hz) < 5 or not (name := stations.known_station(station or array.name)):
        return False
    return stations.matching_places(array.itrf_m, stations.station_array(name, "HBA").itrf_m) is not None


def _at_station(chunks: list[Chunk], settings: InputSettings) -> list[Chunk]:
    """With what the options say of the LOFAR station that recorded an input which has its own positions."""
    array = chunks[0].array
    if settings.station and settings.caltable:  # a CalTable goes by RCU, which the layout reveals
        array = stations.with_rcus(array, settings.station)
    if _has_unknown_beam(array, settings.station, chunks[0].frequencies_hz[0]):
        array = replace(array, unknown_beam=True)
    chunks = [_in_band(c if array is chunks[0].array else replace(c, array=array), settings) for c in chunks]
    return [part for chunk in chunks for part in _in_subband(chunk, settings.subband)]


def open_input(path: Path, settings: InputSettings, *, growing: bool = False) -> list[Chunk]:
    """Describe one input file, without reading its visibilities."""
    reader = format_of(path)
    if reader.has_positions and settings.positions:
        raise InputError(f"{path.name} holds its own antenna positions: drop --positions")
    chunks = ((growing and reader.open_growing) or reader.open)(path, settings)
    if reader.has_positions and chunks:
        chunks = _at_station(chunks, settings)
    return [replace(s, caltable=settings.caltable, conjugate=settings.conjugate) for s in chunks]
