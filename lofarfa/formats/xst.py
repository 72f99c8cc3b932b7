"""XST and ACC files: little-endian complex128 [slot, rcu, rcu] with no header, in our sign convention."""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk, Subtract
from lofarfa.formats.station_setup import Setup, find_setup, is_sweep, sidecar_path
from lofarfa.settings.common import InputSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds

DTYPE = np.dtype("<c16")


def stored_rcus(array: AntennaArray) -> int:
    """The side of a stored matrix. PL611 has only 48 tiles for its 192 RCUs."""
    return 192 if (array.name, array.antenna_set) == ("PL611", "HBA") else 2 * len(array)


def rcu_index(array: AntennaArray, polarisations: tuple[str, ...]) -> NDArray[np.intp]:
    """(polarisation, antenna, antenna) where each element is in a flattened [rcu, rcu] matrix."""
    assert array.rcus is not None
    row, column = array.rcus.T[feeds(polarisations).T]
    return row[:, :, None] * stored_rcus(array) + column[:, None, :]


def write_station_file(path: Path, blocks: Iterable[Block]) -> None:
    """Write the times of blocks that have one channel and all four products. What is missing becomes zero."""
    with path.open("wb") as file:
        for block in blocks:
            stored = np.zeros((len(block.times_s), stored_rcus(block.array) ** 2), DTYPE)
            stored[:, rcu_index(block.array, block.polarisations)] = np.nan_to_num(block.covariance[:, 0])
            file.write(stored.data)


@dataclass(frozen=True, eq=False, kw_only=True)
class StationChunk(Chunk):
    """One subband of a station file."""

    can_copy = True

    @property
    def sidecars(self) -> list[Path]:
        return [path for path in [sidecar_path(self.path)] if path.is_file()]

    def changed_copy(self, target: Path) -> AbstractContextManager[Subtract]:
        from lofarfa.formats.xst_update import changed_copy

        return changed_copy(self.path, target)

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

    def _read(self, polarisations: tuple[str, ...], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        stored = self.read_stored()
        stored[~_is_mirrored(stored)] = np.nan
        return pick_products(stored, rcu_index(self.array, polarisations), self.integration_s)


def pick_products(stored: NDArray, index: NDArray, integration_s: float) -> tuple[NDArray, NDArray, NDArray]:
    """What `Chunk._read` gives, from (time, input, input) matrices and a flat index into one."""
    covariance = stored.reshape(len(stored), 1, -1).take(index, axis=-1)
    # No correlator gives exactly zero or these magnitudes: they were never filled in, or are garbled.
    size = np.maximum(np.abs(covariance.real), np.abs(covariance.imag))
    bad = ~((size > 1e-30) & (size < 1e30))
    covariance[bad] = np.nan
    return covariance, np.full((len(stored), 1, 1, 1, 1), integration_s), ~bad.all(axis=(2, 3, 4))


def may_be_station_file(path: Path) -> bool:
    return path.suffix.lower() == ".dat" and not path.name.lower().startswith("caltable")


def is_station_file(path: Path) -> bool:
    return may_be_station_file(path) and ("xst" in path.name.lower() or is_sweep(path))


@np.errstate(all="ignore")
def _is_mirrored(stored: NDArray) -> NDArray[np.bool_]:
    """Where (time, rcu, rcu) values are the conjugates of those across the diagonal, as they must be."""
    mirror = stored.conj().swapaxes(-1, -2)
    if (equal := stored == mirror).all():  # a station writes them exactly; other programs round
        return equal
    # Rounding errors follow the inputs' power, but a garbled power must not excuse a gross difference.
    power = np.median(np.abs(np.diagonal(stored, axis1=1, axis2=2)), axis=1)[:, None, None]
    smaller = np.minimum(np.abs(stored), np.abs(mirror))
    return np.abs(stored - mirror) <= np.fmin(0.1 * smaller, 1e-4 * np.fmax(smaller, 0.01 * power))


@np.errstate(all="ignore")
def _refuse_wrong_station(chunk: StationChunk) -> None:
    """A file cut into matrices of the wrong size is not Hermitian, which its size alone cannot show."""
    for slot in np.unique(np.linspace(0, len(chunk) - 1, 9).astype(int)):
        stored = chunk.cut(slot, slot + 1).read_stored()
        filled = (stored != 0) | (stored.swapaxes(1, 2) != 0)
        if (_is_mirrored(stored) & filled).sum() > 0.9 * filled.sum():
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


def _whole_file(path: Path, setup: Setup, growing: bool) -> StationChunk:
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
    chunk = StationChunk(
        path=path,
        array=setup.array,
        slots=slots,
        times_s=setup.time_s + (slots + 0.5) * setup.integration_s,
        integration_s=setup.integration_s,
        frequencies_hz=np.array([stations.subband_frequency_hz(setup.subband or 0, setup.mode)]),
        channel_width_hz=stations.subband_width_hz(setup.mode),
        mode=setup.mode,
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
    setup = find_setup(path, settings)
    if not is_sweep(path) and setup.subband is None:
        raise InputError(f"{path.name} does not say which subband it holds: give --subband")
    whole = _whole_file(path, setup, growing)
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
        if (frequency := stations.subband_frequency_hz(number, setup.mode)) > 0
        and settings.subband in (None, number)
    ]
