"""The signatures file: HDF5 that `unmix` writes and `subtract` reads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lofarfa.errors import InputError
from lofarfa.formats.hdf5 import NewHDF5

FORMAT = "lofarfa signatures 1"
_ARRAYS = ("mixing", "kurtoses", "errors", "positions_m", "input_rows")
_SCALARS = ("frequency_hz", "n_polarisations", "station", "antenna_set")


@dataclass(frozen=True)
class Signatures:
    """How each interferer appears across the array.

    Attributes
    ----------
    mixing : (rows, sources) complex
        Unit columns a, with voltages x = A s + n, so that a source adds a aᴴ to E[x xᴴ]. They include
        the receivers' gains. Rows are the antennas in order, and with two polarisations X and Y of
        each antenna in turn.
    kurtoses : (sources,)
    errors : (sources,)
        Estimated relative error of each column.
    problems : tuple of str
        Why the signatures cannot be trusted; empty if they can.
    frequency_hz, positions_m
        Centre frequency and (antennas, 3) east, north, up; None where unknown.
    n_polarisations : int
        Rows per antenna, 1 or 2.
    station, antenna_set : str
        Empty where unknown.
    input_rows : (rows,)
        The voltage file's row for each of `mixing`. Only a station's outer antennas, which have Y on the
        even receiver, make the two orders differ.
    """

    mixing: np.ndarray
    kurtoses: np.ndarray
    errors: np.ndarray
    problems: tuple[str, ...] = ()
    frequency_hz: float | None = None
    positions_m: np.ndarray | None = None
    n_polarisations: int = 1
    station: str = ""
    antenna_set: str = ""
    input_rows: np.ndarray | None = None

    @property
    def reliable(self) -> bool:
        return not self.problems


def write_signatures(path: Path, signatures: Signatures) -> None:
    """Write arrays as datasets and the rest as attributes; what is unknown is left out."""
    with NewHDF5(path) as new:
        file = new.file
        file.attrs["format"] = FORMAT
        file.attrs["reliable"] = signatures.reliable
        file.attrs["problems"] = "\n".join(signatures.problems)
        for names, store in ((_ARRAYS, file), (_SCALARS, file.attrs)):
            for name in names:
                if (value := getattr(signatures, name)) is not None:
                    store[name] = value


def read_signatures(path: Path) -> Signatures:
    """Read a file of `write_signatures`. The caller decides what to do about `reliable`."""
    import h5py

    cure = "give the signatures.h5 that `lofarfa unmix` wrote"
    try:
        with h5py.File(path, "r") as file:
            if str(file.attrs.get("format")) != FORMAT:
                raise InputError(f"{path} is not a signatures file; {cure}")
            fields = {name: file[name][()] for name in _ARRAYS if name in file}
            fields |= {name: np.asarray(file.attrs[name]).item() for name in _SCALARS if name in file.attrs}
            signatures = Signatures(**fields, problems=tuple(file.attrs["problems"].splitlines()))
    except (OSError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing, damaged or not HDF5; {cure}") from error
    mixing = signatures.mixing
    if mixing.ndim != 2 or mixing.dtype.kind not in "fc" or not np.isfinite(mixing).all():
        raise InputError(f"{path} holds no finite (rows, sources) mixing matrix; {cure}")
    return signatures
