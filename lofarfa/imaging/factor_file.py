"""factors.h5: the loadings and the noise of every fit, one group for each array."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.hdf5 import NewHDF5
from lofarfa.sky.array import AntennaArray

FORMAT_VERSION = 1


class FactorFile(NewHDF5):
    """Appends fits. Each dataset's first axis runs over them; loadings are padded with zero columns."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, rdcc_nbytes=0)
        self.file.attrs["format_version"] = FORMAT_VERSION
        self.groups: dict[Any, dict[str, Any]] = {}

    def append(self, array: AntennaArray, columns: dict[str, NDArray]) -> None:
        if array.key not in self.groups:
            group = self.file.create_group(f"array{len(self.groups)}")
            group.attrs["name"] = array.label
            group["antenna_names"], group["itrf_m"], group["enu_m"] = (
                array.antenna_names,
                array.itrf_m,
                array.enu_m,
            )
            self.groups[array.key] = {
                name: group.create_dataset(
                    name,
                    (0, *values.shape[1:]),
                    values.dtype,
                    maxshape=(None,) * values.ndim,
                    chunks=(512,)
                    if values.ndim == 1
                    else (1, len(array), 2 if name == "loadings" else len(array)),
                )
                for name, values in columns.items()
            }
        for name, dataset in self.groups[array.key].items():
            values, shape = columns[name], dataset.shape
            dataset.resize((shape[0] + len(values), *np.maximum(shape[1:], values.shape[1:]).astype(int)))
            dataset[(slice(shape[0], None), *(slice(length) for length in values.shape[1:]))] = values
        self.check()
