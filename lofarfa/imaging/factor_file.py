"""factors.h5: the loadings and the noise of every fit, one group for each array and kind of fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import widened
from lofarfa.formats.hdf5 import NewHDF5
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.block_fit import MatrixFit, polarisation_name

FORMAT_VERSION = 1
_BUFFERED_INPUTS = 2**12  # over all fits: a write to HDF5 costs as much as a fit, however small it is
#: The noise is stored in square chunks of a station's width, and those that hold only zeros are not written.
_TILE = 48


@dataclass(frozen=True, eq=False)
class PackedFactors:
    """The datasets of some fits. Their noise is Hermitian and mostly zero, and is kept in little space.

    `noise` holds the nonzero elements on and above the diagonals, and `places` where each is in the
    flattened (fit, input, input).
    """

    array: AntennaArray
    columns: dict[str, NDArray]
    places: NDArray[np.uint32]
    noise: NDArray[np.complex64]

    def noise_tiles(self, side: int) -> Iterator[tuple[list[int], NDArray[np.complex64]]]:
        """The first (fit, row, column) and the values of each square that is not all zero."""
        count, n_inputs, _ = self.columns["loadings"].shape
        fit, *upper = np.unravel_index(self.places, (count, n_inputs, n_inputs))
        (tiles, within), shape = np.divmod(np.hstack([upper[::-1], upper]), side), (-(-n_inputs // side),) * 2
        numbers = np.ravel_multi_index((np.tile(fit, 2), *tiles), (count, *shape))
        is_used = np.bincount(numbers) > 0
        values = np.zeros((is_used.sum(), side, side), np.complex64)
        values[(is_used.cumsum() - 1)[numbers], *within] = np.concatenate([self.noise.conj(), self.noise])
        corners = np.transpose(np.unravel_index(np.flatnonzero(is_used), (count, *shape))) * [1, side, side]
        return zip(corners.tolist(), values, strict=True)


def pack_factors(block: Block, fits: Sequence[MatrixFit]) -> list[PackedFactors]:
    """The fits of single hands, then the joint ones, if there are any of each."""
    kinds = ([matrix for matrix in fits if matrix.is_joint == joint] for joint in (False, True))
    return [_pack(block, alike) for alike in kinds if alike]


def _pack(block: Block, fits: Sequence[MatrixFit]) -> PackedFactors:
    times, channels, hands = np.array([matrix.place for matrix in fits]).T
    counts = np.array([matrix.loadings.shape[1] for matrix in fits])
    loadings = np.zeros((len(counts), len(fits[0].loadings), max(1, counts.max())), np.complex64)
    for stored, matrix, count in zip(loadings, fits, counts, strict=True):
        stored[:, :count] = matrix.loadings
    columns = {
        "time_mjd_s": block.times_s[times],
        "frequency_hz": block.frequencies_hz[channels],
        "polarisation": np.array(
            [polarisation_name(block, hand) for hand in hands], f"S{2 + fits[0].is_joint}"
        ),
        "n_factors": counts,
        "loadings": loadings,
    }
    places, noise = [], []
    for number, matrix in enumerate(fits):
        own = np.flatnonzero(matrix.fit.noise.astype(bool))
        row, column = np.divmod(own, len(matrix.loadings))
        upper = row <= column
        places.append(own[upper] + number * matrix.fit.noise.size)
        noise.append(matrix.fit.noise[row[upper], column[upper]])
    return PackedFactors(
        block.array,
        columns,
        np.concatenate(places).astype(np.uint32),
        np.concatenate(noise, dtype=np.complex64),
    )


class FactorFile(NewHDF5):
    """Appends fits. Each dataset's first axis runs over them; loadings are padded with zero columns."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, rdcc_nbytes=0)
        self.file.attrs["format_version"] = FORMAT_VERSION
        self.groups: dict[Any, dict[str, Any]] = {}
        self.waiting: dict[Any, list[PackedFactors]] = {}
        self.n_waiting = 0

    def append(self, factors: PackedFactors) -> None:
        count, n_inputs, _ = factors.columns["loadings"].shape
        if (key := (factors.array.key, n_inputs)) not in self.groups:
            self.groups[key] = self._new_group(factors.array, factors.columns)
        self.waiting.setdefault(key, []).append(factors)
        self.n_waiting += count * n_inputs
        if self.n_waiting > _BUFFERED_INPUTS:
            self._flush()

    def _new_group(self, array: AntennaArray, columns: dict[str, NDArray]) -> dict[str, Any]:
        group, n_inputs = self.file.create_group(f"array{len(self.groups)}"), columns["loadings"].shape[1]
        group.attrs["name"] = array.label
        group["antenna_names"], group["itrf_m"], group["enu_m"] = (
            array.antenna_names,
            array.itrf_m,
            array.enu_m,
        )
        side = n_inputs if n_inputs < 2 * _TILE else _TILE
        chunks = {"loadings": (1, n_inputs, 2), "noise": (1, side, side)}
        return {
            name: group.create_dataset(
                name,
                (0, *values.shape[1:]),
                values.dtype,
                maxshape=(None,) * values.ndim,
                chunks=chunks.get(name, (512,)),
            )
            for name, values in (columns | {"noise": np.empty((0, n_inputs, n_inputs), np.complex64)}).items()
        }

    def _flush(self) -> None:
        waiting, self.waiting, self.n_waiting = self.waiting, {}, 0
        for key, parts in waiting.items():
            datasets, width = self.groups[key], max(part.columns["loadings"].shape[-1] for part in parts)
            noise, first = datasets["noise"], len(datasets["noise"])
            for name in parts[0].columns:
                own = [
                    widened(one, width) if name == "loadings" else one
                    for one in (p.columns[name] for p in parts)
                ]
                values, dataset = np.concatenate(own), datasets[name]
                dataset.resize((first + len(values), *map(max, dataset.shape[1:], values.shape[1:])))
                dataset[(slice(first, None), *(slice(length) for length in values.shape[1:]))] = values
            noise.resize(first + len(values), axis=0)
            for part in parts:
                for (fit, row, column), tile in part.noise_tiles(noise.chunks[-1]):
                    noise.id.write_direct_chunk((first + fit, row, column), tile)
                first += len(part.columns["loadings"])
        self.check()

    def close(self) -> None:
        try:
            self._flush()
        finally:
            super().close()
