"""factors.h5: the loadings and the noise of every fit, one group for each array and kind of fit."""

from collections.abc import Sequence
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
_BUFFER_BYTES = 2**20  # a write to HDF5 costs as much as a fit, however small it is


@dataclass(frozen=True, eq=False)
class PackedFactors:
    """The datasets of some fits. Their noise is Hermitian and mostly zero, and is kept in little space.

    `nonzero` has a bit for each element of the (fit, input, input) noise, which is set for those that
    `noise` holds: the nonzero ones on and above the diagonal.
    """

    array: AntennaArray
    columns: dict[str, NDArray]
    nonzero: NDArray[np.uint8]
    noise: NDArray[np.complex64]

    def datasets(self) -> dict[str, NDArray]:
        count, n_inputs, _ = self.columns["loadings"].shape
        noise = np.zeros((count, n_inputs, n_inputs), np.complex64)
        kept = np.unpackbits(self.nonzero, count=noise.size).view(bool).reshape(noise.shape)
        noise.mT[kept] = self.noise.conj()
        noise[kept] = self.noise
        return self.columns | {"noise": noise}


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
    noise = np.array([matrix.fit.noise for matrix in fits], np.complex64)
    kept = np.triu(noise != 0)
    return PackedFactors(block.array, columns, np.packbits(kept), noise[kept])


class FactorFile(NewHDF5):
    """Appends fits. Each dataset's first axis runs over them; loadings are padded with zero columns."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, rdcc_nbytes=0)
        self.file.attrs["format_version"] = FORMAT_VERSION
        self.groups: dict[Any, dict[str, Any]] = {}
        self.waiting: dict[Any, list[dict[str, NDArray]]] = {}

    def append(self, factors: PackedFactors) -> None:
        columns = factors.datasets()
        key = factors.array.key, columns["loadings"].shape[1]
        if key not in self.groups:
            self.groups[key] = self._new_group(factors.array, columns)
        self.waiting.setdefault(key, []).append(columns)
        if (
            sum(one["noise"].nbytes for all_alike in self.waiting.values() for one in all_alike)
            > _BUFFER_BYTES
        ):
            self._flush()

    def _new_group(self, array: AntennaArray, columns: dict[str, NDArray]) -> dict[str, Any]:
        group, n_inputs = self.file.create_group(f"array{len(self.groups)}"), columns["loadings"].shape[1]
        group.attrs["name"] = array.label
        group["antenna_names"], group["itrf_m"], group["enu_m"] = (
            array.antenna_names,
            array.itrf_m,
            array.enu_m,
        )
        chunks = {"loadings": (1, n_inputs, 2), "noise": (1, n_inputs, n_inputs)}
        return {
            name: group.create_dataset(
                name,
                (0, *values.shape[1:]),
                values.dtype,
                maxshape=(None,) * values.ndim,
                chunks=chunks.get(name, (512,)),
            )
            for name, values in columns.items()
        }

    def _flush(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for key, parts in waiting.items():
            width = max(part["loadings"].shape[-1] for part in parts)
            for name, dataset in self.groups[key].items():
                own = [widened(part[name], width) if name == "loadings" else part[name] for part in parts]
                values, shape = np.concatenate(own) if len(own) > 1 else own[0], dataset.shape
                dataset.resize((shape[0] + len(values), *np.maximum(shape[1:], values.shape[1:]).astype(int)))
                dataset[(slice(shape[0], None), *(slice(length) for length in values.shape[1:]))] = values
        self.check()

    def close(self) -> None:
        try:
            self._flush()
        finally:
            super().close()
