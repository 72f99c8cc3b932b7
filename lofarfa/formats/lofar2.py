"""LOFAR2 statistics in HDF5, as lofar-stingray writes them: one [input, input] matrix per time and subband.

The sign is that of XST files. Only the blocks on and below the diagonal are filled.
"""

import re
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.arrays import find_array
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.hdf5 import ChangedHDF5, hdf5_names, open_hdf5
from lofarfa.formats.metadata import Metadata
from lofarfa.formats.samples import is_zero
from lofarfa.formats.square import SquareChunk
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.tiles import with_dipoles

_DATASET = re.compile(r"XST_(\d{4}-[\d-]+T[\d:.]+)(?:[+Z][\d:]*)?_SB(\d+)")
_ANTENNAS_PER_FPGA = 6
NO_CALTABLE = "LOFAR2 stations take another kind of table, and may have applied one already: use gains.h5"


def is_lofar2(path: Path) -> bool:
    """A damaged file goes by its name, so that the reader reports it."""
    names = hdf5_names(path)
    return "xst" in path.name.lower() if names is None else any(name.startswith("XST_") for name in names)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lofar2Chunk(SquareChunk):
    """`datasets` are (time,) the name of each matrix."""

    datasets: tuple[str, ...]

    def cut(self, start: int, stop: int) -> Self:
        return replace(super().cut(start, stop), datasets=self.datasets[start:stop])

    def read_stored(self) -> NDArray:
        with open_hdf5(self.path) as file:
            stored = np.array([file[name][()] for name in self.datasets])
        np.copyto(stored, stored.conj().swapaxes(1, 2), where=is_zero(stored))
        return stored.astype(np.complex128)

    def _open_copy(self, target: Path) -> AbstractContextManager:
        return ChangedHDF5(target)

    def _store(self, file: Any, time: int, matrix: NDArray) -> None:
        dataset = file.file[self.datasets[time]]
        dataset[()] = np.where(dataset[()] == 0, 0, matrix).astype(dataset.dtype)


def _texts(value: Any) -> list[str]:
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in np.ravel(value)
    ]


def _dipoles(path: Path, attributes: Any, used: NDArray) -> str:
    """Which dipoles had power, as `--dipoles` would say it."""
    power = np.asarray(attributes.get("tile_element_power", []), bool)
    if power.size == 32 * len(used):
        on = np.asarray(power.reshape(-1, 16, 2).any(axis=2))
        counts = on.sum(axis=1)[used & on.any(axis=1)]
        if len(counts) and (counts > 8).all():  # a tile with a few broken dipoles keeps its centre
            return "tiles"
        if len(counts) and (counts == 1).all():
            return ",".join(map(str, on.argmax(axis=1)))
    raise InputError(f"{path.name} does not say which dipoles of the tiles were on: give --dipoles")


def _array(path: Path, header: Any, settings: InputSettings) -> tuple[AntennaArray, str]:
    """The antennas or tile centres, and the field's name."""
    stated = "".join(_texts(header.get("station_name", ""))).upper()
    name = stations.known_station(settings.station or stated) or settings.station or stated
    if stated and name.upper() != stated:
        raise InputError(f"{path.name} is from station {stated}, not {name}: drop --station")
    field = "".join(_texts(header.get("antenna_field", ""))).upper()
    if field not in ("LBA", "HBA", "HBA0", "HBA1"):
        raise InputError(f"{path.name} names no antenna field: extract it again with l2ss-stingray-extract")
    itrf_m = np.asarray(header.get("antenna_reference_itrf", []), float).reshape(-1, 3)
    if settings.positions or not len(itrf_m):
        # LOFAR2 gives every antenna its own receivers, so the field is the two sets of old, end to end.
        halves = field == "LBA" and stations.shares_receivers(name)
        sets = ("LBA_INNER", "LBA_OUTER") if halves else (field[:3],)
        parts = [find_array(replace(settings, station=name, antenna_set=s, dipoles=None)) for s in sets]
        itrf_m = np.concatenate([part.itrf_m for part in parts])
        if len(field) == 4 and len(itrf_m) == 48:
            itrf_m = itrf_m.reshape(2, 24, 3)[int(field[3])]
    names = _texts(header.get("antenna_names", []))
    if len(set(names)) != len(itrf_m):
        names = [f"{name}{field}{number:03d}" for number in range(len(itrf_m))]
    return AntennaArray(name or path.stem, tuple(names), itrf_m, field), field


def _wiring(path: Path, header: Any, n_antennas: int, n_inputs: int) -> tuple[NDArray, NDArray]:
    """Each antenna's rows in a matrix, and whether it is connected and in use."""
    slots = np.arange(n_antennas)
    used = np.asarray(header.get("antenna_usage_mask", []), bool).ravel()[:n_antennas]
    used = used if len(used) else np.ones(n_antennas, bool)
    mapping = np.asarray(header.get("antenna_to_sdp_mapping", []), int).reshape(-1, 2)[:n_antennas]
    if len(mapping):
        connected = (mapping >= 0).all(axis=1)
        slots, used = mapping @ [_ANTENNAS_PER_FPGA, 1], used & connected
        offset = int(header.get("first_signal_input_index", 0)) // 2
        if 0 < offset <= slots[connected].min(initial=offset):  # numbered over the station, not the field
            slots -= offset
    if used.sum() < 2:
        raise InputError(
            f"{path.name} marks its antennas as not in use: check the station's state at the time"
        )
    if 2 * slots[used].max() + 2 > n_inputs or len(set(slots[used])) < used.sum():
        raise InputError(
            f"{path.name}: its {n_inputs} inputs do not go with its {n_antennas} antennas: extract it again"
        )
    return 2 * (slots * used)[:, None] + np.arange(2), used


def _band(
    path: Path, attributes: Any, subband: int, field: str, settings: InputSettings
) -> tuple[float, int, bool]:
    """The frequency, the mode, and whether the clock is slow. Without settings, the writer gave 0 Hz."""
    frequency_hz = float(attributes.get("frequency", 0))
    if frequency_hz > 0:
        slow = [stations.BandMode(mode, slow_clock=True) for mode in (3, 6)]
        same = (band for band in slow if abs(frequency_hz - band.frequency_hz(subband)) < 1)
        band = next(same, stations.BandMode(stations.usual_mode(frequency_hz)))
        return frequency_hz, band.mode, band.slow_clock
    bands = set(_texts(attributes.get("frequency_band", [])))
    if field == "LBA":
        band = stations.BandMode(3, settings.clock == 160 or any(name.endswith("_70") for name in bands))
    else:
        named = [number for number in (5, 6, 7) if f"HBA_{stations.MODES[number][0]}" in bands]
        mode = named[0] if len(named) == 1 else settings.mode
        if mode is None or mode < 5:
            raise InputError(f"{path.name} gives no frequency and no band: give --mode 5, 6 or 7")
        band = stations.BandMode(mode)
    return band.frequency_hz(subband), band.mode, band.slow_clock


def open_lofar2(path: Path, settings: InputSettings) -> list[Chunk]:
    """One chunk for each subband, or for the one that `subband` picks."""
    with open_hdf5(path) as file:
        tiles, field = _array(path, file.attrs, settings)
        groups = defaultdict(list)
        wirings: dict[int, tuple[NDArray, NDArray]] = {}
        for name in file:
            if not (found := _DATASET.fullmatch(name)) or settings.subband not in (None, int(found[2])):
                continue
            dataset = file[name]
            n_inputs, attributes = len(dataset), dataset.attrs
            if dataset.shape != (n_inputs, n_inputs) or dataset.dtype.kind != "c" or n_inputs > 4096:
                raise InputError(f"{path.name}: {name} is not a square complex matrix: extract it again")
            if n_inputs not in wirings:
                wirings[n_inputs] = _wiring(path, file.attrs, len(tiles), n_inputs)
            band = _band(path, attributes, int(found[2]), field, settings)
            integration_s = float(attributes.get("integration_time", 0)) or settings.integration or 1.0
            if not 0 < integration_s <= 86400:
                raise InputError(f"{path.name}: {name} has an impossible integration time: extract it again")
            dipoles = field != "LBA" and (
                settings.dipoles or _dipoles(path, attributes, wirings[n_inputs][1])
            )
            if band[0] > 0:
                # Integration times are whole numbers of 5 µs blocks, so equal ones may differ slightly.
                key = (*band, round(integration_s, 3), n_inputs, dipoles)
                groups[key].append((frames.parse_time(found[1]), name))
        calibrated = any(_texts(file.attrs.get("calibration_table_filename", [])))
    if not (groups or settings.subband):
        raise InputError(f"{path.name} holds no XST of subband 1 to 511")
    arrays = {key: with_dipoles(tiles, key, field) if key else tiles for key in {key[-1] for key in groups}}
    chunks: list[Chunk] = []
    for (frequency_hz, mode, slow, integration_s, n_inputs, dipoles), members in sorted(groups.items()):
        own = stations.BandMode(mode, slow)
        starts_s, names = zip(*sorted(members), strict=True)
        chunks.append(
            Lofar2Chunk(
                path=path,
                array=arrays[dipoles],
                slots=np.arange(len(names)),
                times_s=np.array(starts_s) + integration_s / 2,
                integration_s=integration_s,
                frequencies_hz=np.array([frequency_hz]),
                channel_width_hz=own.width_hz,
                metadata=Metadata(clock_hz=own.clock_hz, no_caltable=NO_CALTABLE),
                mode=mode,
                calibrated=calibrated,
                datasets=names,
                inputs=wirings[n_inputs][0],
                used=wirings[n_inputs][1],
            )
        )
    return chunks
