"""XST and ACC files: little-endian complex128 [slot, rcu, rcu] with no header, in our sign convention."""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.arrays import antennas_in_use
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.metadata import Metadata
from lofarfa.formats.samples import both_parts
from lofarfa.formats.square import SquareChunk, flat_index
from lofarfa.formats.station_setup import Setup, find_setup, is_other_subband, is_sweep, sidecar_path
from lofarfa.settings.common import InputSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block

DTYPE = np.dtype("<c16")
_MOST_SIDE = 576  # of the matrices in a file that only its content shows to be a station's


def stored_rcus(array: AntennaArray) -> int:
    """The side of a stored matrix. PL611 has only 48 tiles for its 192 RCUs."""
    return 192 if (array.name, array.antenna_set) == ("PL611", "HBA") else 2 * len(array)


def write_station_file(path: Path, blocks: Iterable[Block]) -> None:
    """Write the times of blocks that have one channel and all four products. What is missing becomes zero."""
    with path.open("wb") as file:
        for block in blocks:
            assert block.array.rcus is not None
            index = flat_index(block.array.rcus, stored_rcus(block.array), block.polarisations)
            stored = np.zeros((len(block.times_s), stored_rcus(block.array) ** 2), DTYPE)
            stored[:, index] = np.nan_to_num(block.covariance[:, 0])
            stored = stored.reshape(len(stored), *[stored_rcus(block.array)] * 2)
            file.write(((stored + stored.conj().swapaxes(1, 2)) / 2).tobytes())  # exactly Hermitian


@dataclass(frozen=True, eq=False, kw_only=True)
class StationChunk(SquareChunk):
    """One subband of a station file."""

    @property
    def sidecars(self) -> list[Path]:
        return [path for path in [sidecar_path(self.path)] if path.is_file()]

    def _open_copy(self, target: Path) -> AbstractContextManager:
        return target.open("r+b")

    def _store(self, file: Any, time: int, matrix: NDArray) -> None:
        file.seek(int(self.slots[time]) * matrix.nbytes)
        file.write(matrix.data)

    @property
    def n_rcus(self) -> int:
        return stored_rcus(self.array)

    def read_stored(self) -> NDArray:
        """(time, rcu, rcu), as the station wrote them."""
        size = self.n_rcus**2
        stored = np.fromfile(
            self.path, DTYPE, len(self) * size, offset=int(self.slots[0]) * size * DTYPE.itemsize
        )
        if len(stored) < len(self) * size:
            raise InputError(f"{self.path.name} was truncated while it was being read")
        return stored.reshape(len(self), self.n_rcus, self.n_rcus)

    def _checked(self, stored: NDArray) -> NDArray:
        for matrix in stored[:, None]:  # one at a time, to stay in the cache
            if not (mirrored := _is_mirrored(matrix)).all():
                matrix[~mirrored] = np.nan
        return stored


def _is_named_dat(path: Path) -> bool:
    return path.suffix.lower() == ".dat" and not path.name.lower().startswith("caltable")


def is_station_file(path: Path) -> bool:
    return _is_named_dat(path) and ("xst" in path.name.lower() or is_sweep(path))


@np.errstate(all="ignore")
def may_be_station_file(path: Path) -> bool:
    """Whether a file of any other name begins with a Hermitian matrix, of whichever size."""
    if not (_is_named_dat(path) and path.is_file()):
        return False
    values = np.fromfile(path, DTYPE, _MOST_SIDE**2)
    for side in range(4, isqrt(len(values)) + 1, 2):
        matrix = values[: side**2].reshape(1, side, side)
        if _is_mirrored(matrix[:, :4, :4]).all() and _is_hermitian(matrix):
            return True
    return False


def _is_hermitian(stored: NDArray) -> bool:
    """Whether nine tenths of what is filled in are mirrored: the rest may be garbled."""
    filled = (stored != 0) | (stored.swapaxes(1, 2) != 0)
    return bool((_is_mirrored(stored) & filled).sum() > 0.9 * filled.sum())


@np.errstate(all="ignore")
def _is_mirrored(stored: NDArray) -> NDArray[np.bool_]:
    """Where (time, rcu, rcu) values are the conjugates of those across the diagonal, as they must be."""
    mirror = np.conjugate(stored.swapaxes(-1, -2), order="C")
    mirrored = both_parts(np.ascontiguousarray(stored).view(float) == mirror.view(float))
    if mirrored.all():  # a station writes them exactly; other programs round
        return mirrored
    places = np.flatnonzero(~mirrored)
    own, other = stored.ravel()[places], mirror.ravel()[places]
    # Rounding errors follow the inputs' power, but a garbled power must not excuse a gross difference.
    power = np.median(np.abs(np.diagonal(stored, axis1=1, axis2=2)), axis=1)[places // stored[0].size]
    smaller = np.minimum(np.abs(own), np.abs(other))
    mirrored.flat[places] = np.abs(own - other) <= np.fmin(
        0.1 * smaller, 1e-4 * np.fmax(smaller, 0.01 * power)
    )
    return mirrored


@np.errstate(all="ignore")
def _refuse_wrong_station(chunk: StationChunk) -> None:
    """A file cut into matrices of the wrong size is not Hermitian, which its size alone cannot show."""
    for slot in np.unique(np.linspace(0, len(chunk) - 1, 9).astype(int)):
        if _is_hermitian(chunk.cut(slot, slot + 1).read_stored()):
            return
    raise InputError(
        f"{chunk.path.name} does not hold covariances of the {chunk.n_rcus} RCUs of station "
        f"{chunk.array.name}: it is empty or damaged, or --station is wrong"
    )


def _filled_slots(chunk: StationChunk) -> int:
    """How far a writer has come, even in a file that it first filled with zeros."""

    def filled(slot: int) -> NDArray[np.bool_]:
        return chunk.cut(slot, slot + 1).read_stored()[0] != 0

    count = len(chunk)
    if count and not filled(count - 1).any():
        count = bisect_left(range(count), True, key=lambda slot: not filled(slot).any())
    if count and ((last := filled(count - 1)) != last.T).any():
        count -= 1  # half written
    return count


def _whole_file(path: Path, setup: Setup, used: NDArray | None, growing: bool) -> StationChunk:
    n_rcus, size = stored_rcus(setup.array), path.stat().st_size
    n_slots, extra = divmod(size, n_rcus**2 * DTYPE.itemsize)
    if (extra or not n_slots) and not growing:
        other = 288 - n_rcus
        fits_other = size and n_rcus in (96, 192) and size % (other**2 * DTYPE.itemsize) == 0
        cause = (
            f"it fits a station with {other} RCUs, so check --station"
            if fits_other
            else "the file is truncated, so copy it again"
        )
        raise InputError(
            f"{path.name}: {size} bytes are not whole slots of {setup.array.name}'s {n_rcus} RCUs: {cause}"
        )
    slots = np.arange(n_slots)
    assert setup.array.rcus is not None
    chunk = StationChunk(
        path=path,
        array=setup.array,
        slots=slots,
        times_s=setup.time_s + (slots + 0.5) * setup.integration_s,
        integration_s=setup.integration_s,
        frequencies_hz=np.array([setup.band.frequency_hz(setup.subband or 0)]),
        channel_width_hz=setup.band.width_hz,
        mode=setup.band.mode,
        metadata=Metadata(clock_hz=setup.band.clock_hz),
        inputs=setup.array.rcus,
        used=used,
        calibrated=False,
    )
    if growing:
        chunk = chunk.cut(0, _filled_slots(chunk))
    if len(chunk):
        _refuse_wrong_station(chunk)
    return chunk


def open_station_file(path: Path, settings: InputSettings, *, growing: bool = False) -> list[Chunk]:
    """One chunk for an XST file, and one per subband for an ACC sweep.

    If `growing`, the station is still writing, and a slot that is not yet whole is left for later.
    """
    if is_other_subband(path, settings.subband):
        return []
    setup = find_setup(path, settings)
    if not is_sweep(path) and setup.subband is None:
        raise InputError(f"{path.name} does not say which subband it holds: give --subband")
    whole = _whole_file(path, setup, antennas_in_use(settings.positions, setup.array), growing)
    if not is_sweep(path):
        return [whole] if len(whole) else []
    if len(whole) != stations.N_SUBBANDS:
        if growing:
            return []
        raise InputError(
            f"{path.name} holds {len(whole)} of a sweep's {stations.N_SUBBANDS} subbands for "
            f"{setup.array.name}: it is truncated, or --station is wrong"
        )
    # Subband 0 of the low band has no frequency to work at.
    return [
        replace(whole.cut(number, number + 1), frequencies_hz=np.array([frequency]))
        for number in range(stations.N_SUBBANDS)
        if (frequency := setup.band.frequency_hz(number)) > 0 and settings.subband in (None, number)
    ]
