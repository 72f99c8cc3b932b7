"""Voltage samples in .npy and HDF5 files, read a block at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.cumulant.samples import NEEDS_VOLTAGES, holds_covariances
from lofarfa.errors import InputError
from lofarfa.formats.hdf5 import NewHDF5

_USUAL_NAMES = ("voltages", "samples", "data")
_IQ_FIELDS = ({"r", "i"}, {"re", "im"}, {"real", "imag"}, {"i", "q"}, {"f0", "f1"})
_VISIBILITY_SUFFIXES = (".ms", ".uvh5", ".uvfits")
_GAP_SAMPLES = 64


@dataclass(frozen=True)
class VoltageFile:
    """An open file as (rows, N) samples; `voltages[:, start:stop]` reads a block.

    With two polarisations, rows are X and Y of each antenna in turn. Runs of zeros in every row, which
    recorders write for lost packets, read as NaN.

    Attributes
    ----------
    stored : the memory map or dataset
    axes : its axes in the order antenna, polarisation (if any), time, I/Q (if any)
    frequency_hz, positions_m, station, antenna_set : what an HDF5 file says of itself, if anything
    """

    stored: Any
    axes: tuple[int, ...]
    has_iq_axis: bool
    frequency_hz: float | None = None
    positions_m: np.ndarray | None = None
    station: str = ""
    antenna_set: str = ""

    @property
    def _sizes(self) -> list[int]:
        return [self.stored.shape[axis] for axis in self.axes[: len(self.axes) - self.has_iq_axis]]

    @property
    def shape(self) -> tuple[int, int]:
        return int(np.prod(self._sizes[:-1])), self._sizes[-1]

    @property
    def has_polarisation_axis(self) -> bool:
        return len(self._sizes) == 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(complex if self.has_iq_axis or self.stored.dtype.kind in "cV" else float)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows, times = index
        time_axis = self.axes[len(self._sizes) - 1]
        try:
            block = np.asarray(self.stored[(slice(None),) * time_axis + (times,)])
        except OSError as error:
            raise InputError(f"the samples cannot be read ({error}); copy or export them again") from error
        single = tuple(set(range(block.ndim)) - set(self.axes))
        block = block.transpose(single + self.axes)[(0,) * len(single)]
        if block.dtype.names:
            real, imaginary = block.dtype.names
            if imaginary.lower() in ("r", "re", "real") or real.lower() == "q":
                real, imaginary = imaginary, real
            block = np.stack([block[real], block[imaginary]], axis=-1)
        if block.ndim > len(self._sizes):
            block = np.array(block, float, order="C").view(complex)
        else:
            block = np.array(block, self.dtype, order="C")
        block = block.reshape(self.shape[0], -1)
        if not block[0].all():
            edges = np.flatnonzero(np.diff(~block.any(axis=0), prepend=False, append=False)).reshape(-1, 2)
            for start, stop in edges[edges[:, 1] - edges[:, 0] >= _GAP_SAMPLES]:
                block[:, start:stop] = np.nan
        return block[rows]


@contextmanager
def open_voltages(path: Path | str, dataset: str | None = None) -> Iterator[VoltageFile]:
    """Open a .npy or HDF5 file of voltages without reading them.

    Time is the longest axis, and axes of length one are ignored. Values are complex, real, or I and Q:
    two fields of a record, or an axis of length two. Complex values may have one more axis of length
    two, for the polarisations. `dataset` picks among several in an HDF5 file.
    """
    import h5py

    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist; give a .npy or HDF5 file of voltage samples")
    if _is_visibility_file(path):
        raise InputError(f"{path} holds visibilities: {NEEDS_VOLTAGES}")
    with ExitStack() as stack:
        try:
            if path.is_file() and h5py.is_hdf5(path):
                stored, facts = _from_hdf5(stack.enter_context(h5py.File(path, "r")), dataset)
            else:
                stored, facts = np.lib.format.open_memmap(path, mode="r"), {}
            voltages = VoltageFile(*_layout(stored), **facts)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{path} is not a whole, readable .npy or HDF5 file; save the samples with numpy.save or h5py"
            ) from error
        yield voltages


def write_voltages(path: Path, samples: np.ndarray, **facts: Any) -> None:
    """Write (rows, N) samples as HDF5, with `facts` (such as frequency_hz and positions_m) beside them."""
    with NewHDF5(path) as new:
        file = new.file
        file["voltages"] = samples
        for name, value in facts.items():
            (file if np.ndim(value) else file.attrs)[name] = value


def _is_visibility_file(path: Path) -> bool:
    """Measurement Sets, other visibility formats, and a station's correlator files or folders of them."""
    if path.is_dir():
        return (path / "table.dat").exists() or any(
            _is_visibility_file(child) for child in path.iterdir() if child.suffix and not child.is_symlink()
        )
    name = path.name.lower()
    return name.endswith(_VISIBILITY_SUFFIXES) or (name.endswith(".dat") and ("xst" in name or "acc" in name))


def _from_hdf5(file: Any, wanted: str | None) -> tuple[Any, dict[str, Any]]:
    """The dataset of samples, and the facts recorded on it, its group or the file."""
    import h5py

    found: dict[str, Any] = {}
    file.visititems(lambda name, item: found.update({name: item} if isinstance(item, h5py.Dataset) else {}))
    if "Data/visdata" in found or any(name.upper().startswith("XST") for name in found):
        raise InputError(f"these are visibilities: {NEEDS_VOLTAGES}")
    if wanted is None:
        arrays = [name for name, item in found.items() if item.ndim > 1]
        largest = max((found[name].size for name in arrays), default=0)
        large = [name for name in arrays if 10 * found[name].size > largest]
        names = [name for name in large if name.lower().rpartition("/")[2] in _USUAL_NAMES] or large
    else:
        names = [wanted] if isinstance(file.get(wanted), h5py.Dataset) else []
    if len(names) != 1:
        listed = ", ".join(list(names or found)[:8]) or "none"
        raise InputError(f"no single dataset is clearly the samples; choose with --dataset from: {listed}")
    if "vis" in names[0].lower().rpartition("/")[2][:3]:
        raise InputError(f"{names[0]} holds visibilities: {NEEDS_VOLTAGES}")
    stored = file[names[0]]
    said = {**file.attrs, **stored.parent.attrs, **stored.attrs}
    for group in (file, stored.parent):
        said |= {name: group[name][()] for name in ("frequency_hz", "positions_m") if name in group}
    facts: dict[str, Any] = {
        name: np.asarray(said[name]).astype(kind).item()
        for name, kind in (("frequency_hz", float), ("station", str), ("antenna_set", str))
        if name in said
    }
    if "positions_m" in said:
        facts["positions_m"] = np.asarray(said["positions_m"], float)
    return stored, facts


def _layout(stored: Any) -> tuple[Any, tuple[int, ...], bool]:
    """The array, its axes in the order of `VoltageFile.axes`, and whether the last of them is I/Q."""
    shape, names = stored.shape, stored.dtype.names
    if names and {name.lower() for name in names} not in _IQ_FIELDS:
        raise InputError(f"fields {', '.join(names)} are not I and Q; name them real and imag")
    if any(
        part.kind not in "iufc" for part in [stored.dtype[name] for name in names or ()] or [stored.dtype]
    ):
        raise InputError(f"values of type {stored.dtype} are not samples; save them as numbers")
    if not names and holds_covariances(stored):
        raise InputError(f"these are covariance matrices or visibilities: {NEEDS_VOLTAGES}")
    *others, time = sorted((axis for axis, size in enumerate(shape) if size != 1), key=shape.__getitem__) or [
        0
    ]
    iq = []
    if stored.dtype.kind in "iuf" and len(others) > 1:
        iq = [axis for axis in others if shape[axis] == 2][-1:]
    rows = sorted(set(others) - set(iq), key=lambda axis: (-shape[axis], axis))
    if not rows or 0 in shape or [shape[axis] for axis in rows[1:]] not in ([], [2]):
        raise InputError(
            f"shape {shape} is not that of one channel's voltages; save (antennas, samples), "
            "with further axes of length two only for polarisation and I/Q"
        )
    if shape[time] < 2 * shape[rows[0]]:
        raise InputError(
            f"shape {shape} does not show which axis is time; give far more samples than antennas"
        )
    return stored, (*rows, time, *iq), bool(iq)
