"""XST and ACC files: little-endian complex128 [slot, rcu, rcu] with no header, in our sign convention."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.station_setup import Setup, find_setup
from lofarfa.formats.stretch import Stretch
from lofarfa.settings.common import InputSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds

DTYPE = np.dtype("<c16")


def rcu_index(array: AntennaArray, polarisations: tuple[str, ...]) -> NDArray[np.intp]:
    """(polarisation, antenna, antenna) where each element is in a flattened [rcu, rcu] matrix."""
    assert array.rcus is not None
    row, column = array.rcus.T[feeds(polarisations).T]
    return row[:, :, None] * array.rcus.size + column[:, None, :]


def write_station_file(path: Path, blocks: Iterable[Block]) -> None:
    """Write the times of blocks that have one channel and all four products. What is missing becomes zero."""
    with path.open("wb") as file:
        for block in blocks:
            stored = np.zeros((len(block.times_s), 4 * len(block.array) ** 2), DTYPE)
            stored[:, rcu_index(block.array, block.polarisations)] = np.nan_to_num(block.covariance[:, 0])
            file.write(stored.data)


@dataclass(frozen=True, eq=False, kw_only=True)
class StationStretch(Stretch):
    """One subband of a station file."""

    @property
    def n_rcus(self) -> int:
        return 2 * len(self.array)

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
        covariance = (
            self.read_stored().reshape(len(self), 1, -1).take(rcu_index(self.array, polarisations), axis=-1)
        )
        # No correlator gives exactly zero or these magnitudes: such values were never filled in, or are garbled.
        size = np.abs(covariance.real) + np.abs(covariance.imag)
        bad = ~((size > 1e-30) & (size < 1e30))
        covariance[bad] = np.nan
        return covariance, np.full((len(self), 1, 1, 1, 1), self.integration_s), ~bad.all(axis=(2, 3, 4))


def is_station_file(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(".dat") and ("xst" in name or "_acc" in name)


def _refuse_wrong_station(stretch: StationStretch) -> None:
    """A file cut into matrices of the wrong size is not Hermitian, which its size alone cannot show."""
    with np.errstate(all="ignore"):
        for slot in sorted({0, len(stretch) // 2, len(stretch) - 1}):
            matrix = stretch.cut(slot, slot + 1).read_stored()[0]
            filled = (matrix != 0) | (matrix.T != 0)
            mirrored = np.abs(matrix - matrix.conj().T) <= 1e-4 * np.abs(matrix)
            if (mirrored & filled).sum() > 0.9 * filled.sum():
                return
    raise InputError(
        f"{stretch.path.name} does not hold covariances of the {stretch.n_rcus} RCUs of station "
        f"{stretch.array.name}: it is empty or damaged, or --station is wrong"
    )


def _whole_file(path: Path, setup: Setup, growing: bool) -> StationStretch:
    n_rcus, size = 2 * len(setup.array), path.stat().st_size
    n_slots, extra = divmod(size, n_rcus**2 * DTYPE.itemsize)
    if (extra or not n_slots) and not growing:
        other = 288 - n_rcus
        fits_other = size and n_rcus in (96, 192) and size % (other**2 * DTYPE.itemsize) == 0
        cause = (
            f"wrong station? It would fit one with {other} RCUs" if fits_other else "the file is truncated"
        )
        raise InputError(
            f"{path.name}: {size} bytes are not whole slots of {setup.array.name}'s {n_rcus} RCUs: {cause}"
        )
    slots = np.arange(n_slots)
    stretch = StationStretch(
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
    if n_slots:
        _refuse_wrong_station(stretch)
    return stretch


def open_station_file(path: Path, settings: InputSettings, *, growing: bool = False) -> list[Stretch]:
    """One stretch for an XST file, and one per subband for an ACC sweep.

    If `growing`, the station is still writing, and a slot that is not yet whole is left for later.
    """
    setup = find_setup(path, settings)
    is_sweep = "_acc" in path.name.lower()
    if not is_sweep and setup.subband is None:
        raise InputError(f"{path.name} does not say which subband it holds: give --subband")
    whole = _whole_file(path, setup, growing)
    if not is_sweep:
        return [whole] if len(whole) else []
    if len(whole) != stations.N_SUBBANDS:
        if growing:
            return []
        raise InputError(
            f"{path.name} holds {len(whole)} of a sweep's {stations.N_SUBBANDS} subbands for "
            f"{setup.array.name}: it is truncated, or --station is wrong"
        )
    # The name gives the end of the sweep. Subband 0 of the low band has no frequency to work at.
    sweep_s = 0 if settings.start else stations.N_SUBBANDS * setup.integration_s
    whole = replace(whole, times_s=whole.times_s - sweep_s)
    return [
        replace(whole.cut(number, number + 1), frequencies_hz=np.array([frequency]))
        for number in range(stations.N_SUBBANDS)
        if (frequency := stations.subband_frequency_hz(number, setup.mode)) > 0
        and settings.subband in (None, number)
    ]
