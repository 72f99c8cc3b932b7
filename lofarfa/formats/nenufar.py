"""NenuFAR's cross-correlation statistics, in FITS.

A row of the table XST has up to 16 subbands of one time. Each is the inputs' lower triangle, row by row,
unphased and in our sign convention. A mini-array has two inputs: its NW dipoles, our X, and then its NE ones.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError, one_line
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.square import SquareChunk, Triangle
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

_SUBBAND_HZ = 195312.5
_JD_OF_MJD_ZERO = 2400000.5
#: A mini-array is a hexagon of 19 dipoles, 5.5 m apart: how many are at each distance from its centre.
_RINGS = {0.0: 1, 5.5: 6, 5.5 * 3**0.5: 6, 11.0: 6}


@dataclass(frozen=True)
class MiniArrayFactor:
    """What all mini-arrays have in common of their voltage beam: they are turned to differ in the rest."""

    azimuth_deg: float
    elevation_deg: float

    def __call__(self, directions_enu: NDArray, frequency_hz: float) -> NDArray[np.float64]:
        from scipy.special import j0

        offsets = directions_enu - frames.enu_direction(self.azimuth_deg, self.elevation_deg)
        phases = 2 * np.pi * frequency_hz / frames.SPEED_OF_LIGHT * np.hypot(*offsets.T[:2])
        return np.average(j0(np.outer(list(_RINGS), phases)), axis=0, weights=list(_RINGS.values()))


def is_nenufar(path: Path) -> bool:
    if path.suffix.lower() != ".fits":
        return False
    with path.open("rb") as file:
        header = file.read(2880).lower()
    return b"instrume= 'nenufar" in header and b"object  = 'crosscorrelation" in header


@cache
def _triangle(n_inputs: int) -> Triangle:
    return Triangle(*np.tril_indices(n_inputs))


@dataclass(frozen=True, eq=False, kw_only=True)
class NenufarChunk(SquareChunk):
    """One subband under one pointing. `slots` are the offsets of its triangles in the file, in bytes."""

    def read_stored(self) -> NDArray:
        triangle = _triangle(self.inputs.size)
        values = [
            np.fromfile(self.path, ">c8", len(triangle.rows), offset=slot) for slot in self.slots.tolist()
        ]
        if len(values[-1]) < len(triangle.rows):
            raise InputError(f"{self.path.name} was truncated while it was being read")
        return triangle.matrices(values)

    def _open_copy(self, target: Path) -> AbstractContextManager:
        return target.open("r+b")

    def _store(self, file: Any, time: int, matrix: NDArray) -> None:
        file.seek(int(self.slots[time]))
        file.write(matrix[np.tril_indices(len(matrix))].astype(">c8").data)


@contextmanager
def _open_fits(path: Path) -> Iterator[Any]:
    from astropy.io import fits

    try:
        with warnings.catch_warnings(action="ignore"), fits.open(path, memmap=True) as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError, fits.VerifyError) as error:
        raise InputError(f"{path.name} is incomplete or damaged: copy it again ({one_line(error)})") from None


def _array(setup: Any) -> AntennaArray:
    numbers = np.ravel(setup["noMROn"]).tolist()
    places = dict(zip(np.ravel(setup["noMR"]).tolist(), setup["noPositionETRS"].reshape(-1, 3), strict=False))
    names = tuple(f"MR{number:03d}" for number in numbers)
    itrf_m = np.array([places[number] for number in numbers], float)
    return AntennaArray("NenuFAR", names, itrf_m, feed_azimuths_deg=(315.0, 45.0))


def _pointings(table: Any, times_s: NDArray) -> dict[MiniArrayFactor | None, NDArray[np.bool_]]:
    """Which times have each pointing. There is none to give where mini-arrays look different ways."""
    if table is None or len(np.unique(table["noAnaBeam"])) != 1:
        return {None: np.ones(len(times_s), bool)}
    starts_s = [frames.parse_time(text) for text in table["timestamp"]]
    steps = (np.searchsorted(starts_s, times_s, side="right") - 1).clip(0)
    found: dict[MiniArrayFactor | None, NDArray[np.bool_]] = {}
    for step in np.unique(steps):
        pointing = MiniArrayFactor(float(table["AZ"][step]), float(table["EL"][step]))
        found[pointing] = found.get(pointing, False) | (steps == step)
    return found


def open_nenufar(path: Path, settings: InputSettings) -> list[Chunk]:
    """A chunk for each subband and pointing. Subbands may take turns from row to row."""
    with _open_fits(path) as file:
        array, table = _array(file["SETUP_INSTR"].data[0]), file["XST"]
        integration_s = float(file[0].header.get("DT", 0)) or settings.integration or 1.0
        times_s = np.round((table.data["jd"] - _JD_OF_MJD_ZERO) * 86400, 3)
        subbands = np.array(table.data["xstSubband"], int).reshape(len(times_s), -1)
        pointings = _pointings(
            file["SETUP_POINTING_ABEAM"].data if "SETUP_POINTING_ABEAM" in file else None, times_s
        )
        layout = table.data.dtype
        cell, offset = layout.fields[table.columns["DATA"].name][:2]
        first_byte = table.fileinfo()["datLoc"] + offset
    triangle_bytes = 8 * len(array) * (2 * len(array) + 1)
    if cell.base != ">c8" or cell.itemsize != subbands.shape[1] * triangle_bytes:
        raise InputError(f"{path.name}: its DATA are not those of the {len(array)} mini-arrays that it lists")
    chunks: list[Chunk] = []
    for pointing, when in pointings.items():
        steered = replace(array, beamformer=pointing)
        for subband in np.unique(subbands[when]).tolist():
            if subband <= 0 or settings.subband not in (None, subband):
                continue
            rows, columns = np.nonzero((subbands == subband) & when[:, None])
            own_s, once = np.unique(times_s[rows], return_index=True)
            chunks.append(
                NenufarChunk(
                    path=path,
                    array=steered,
                    slots=first_byte + rows[once] * layout.itemsize + columns[once] * triangle_bytes,
                    times_s=own_s,
                    integration_s=integration_s,
                    frequencies_hz=np.array([subband * _SUBBAND_HZ]),
                    channel_width_hz=_SUBBAND_HZ,
                    inputs=np.arange(2 * len(array)).reshape(-1, 2),
                )
            )
    return chunks
