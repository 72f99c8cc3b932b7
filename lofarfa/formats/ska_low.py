"""Correlation files of SKA-Low stations and their prototypes: correlation_burst_*.hdf5.

`correlation_matrix/data` is (time, channel, baseline, 4), unphased and in our sign convention. The baselines
are the upper triangle of the antennas, row by row, with the autocorrelations.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.arrays import antennas_in_use, find_array
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.hdf5 import ChangedHDF5, hdf5_names, open_hdf5
from lofarfa.formats.square import SquareChunk, Triangle
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames

_DATA = "correlation_matrix/data"
_CHANNEL_HZ = 781250.0


def is_ska_low(path: Path) -> bool:
    """A damaged file goes by its name, so that the reader reports it."""
    names = hdf5_names(path)
    return path.name.startswith("correlation_") if names is None else "correlation_matrix" in names


@cache
def _triangle(n_antennas: int) -> Triangle:
    """The feed of a baseline's first antenna changes fastest."""
    first, second = np.triu_indices(n_antennas)
    return Triangle((2 * first[:, None] + [0, 1, 0, 1]).ravel(), (2 * second[:, None] + [0, 0, 1, 1]).ravel())


@dataclass(frozen=True, eq=False, kw_only=True)
class SkaLowChunk(SquareChunk):
    def read_stored(self) -> NDArray:
        with open_hdf5(self.path) as file:
            dataset = file[_DATA]
            return _triangle(len(self.array)).matrices([dataset[slot].ravel() for slot in self.slots])

    def _open_copy(self, target: Path) -> AbstractContextManager:
        return ChangedHDF5(target)

    def _store(self, file: Any, time: int, matrix: NDArray) -> None:
        triangle = _triangle(len(self.array))
        file.file[_DATA][self.slots[time], 0] = matrix[triangle.rows, triangle.columns].reshape(-1, 4)


def open_ska_low(path: Path, settings: InputSettings) -> list[Chunk]:
    """Times come from `sample_timestamps`: the attribute `ts_start` is that of a whole series of files."""
    with open_hdf5(path) as file:
        shape, header = file[_DATA].shape, file["root"].attrs
        channel, integration_s = int(header["channel_id"]), float(header.get("tsamp", 0))
        starts_s = file["sample_timestamps/data"][: shape[0]].ravel()
        is_complex = file[_DATA].dtype.kind == "c"
    if settings.subband not in (None, channel):
        return []
    if not is_complex or len(shape) != 4 or shape[1::2] != (1, 4):
        raise InputError(f"{path.name} has data of shape {shape}: only one channel of four products is read")
    if not settings.positions:
        raise InputError(
            f"{path.name} holds no antenna positions: give the station's table as --positions, and --site"
        )
    array = replace(find_array(replace(settings, station=settings.station or "SKA-Low")), rcus=None)
    if len(array) * (len(array) + 1) // 2 != shape[2]:
        raise InputError(
            f"{path.name} has {int((2 * shape[2]) ** 0.5)} antennas, but {settings.positions.name} lists "
            f"{len(array)}: give the whole table of this station"
        )
    if not (integration_s := integration_s or settings.integration or 0) > 0:
        raise InputError(f"{path.name} does not give its integration time: give --integration")
    starts_s, slots = np.unique(starts_s, return_index=True)
    written = starts_s > 0
    if not (channel > 0 and written.any()):
        raise InputError(f"{path.name} holds no integration that has a time and a frequency")
    chunk = SkaLowChunk(
        path=path,
        array=array,
        slots=slots[written],
        times_s=frames.parse_time("1970-01-01T00:00") + starts_s[written] + integration_s / 2,
        integration_s=integration_s,
        frequencies_hz=np.array([channel * _CHANNEL_HZ]),
        channel_width_hz=_CHANNEL_HZ,
        inputs=np.arange(2 * len(array)).reshape(-1, 2),
        used=antennas_in_use(settings.positions, array),
    )
    return [chunk]
