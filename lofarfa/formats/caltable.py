"""LOFAR station calibration tables: an optional text header, then complex128 corrections [subband, rcu]."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky.stations import N_SUBBANDS

_MAX_BYTES = 2**23
_MOST_CORRECTION = 1e9
_PREFIX = "CalTableHeader."
#: In the header's comment, before the numbers of RCUs that have no correction.
UNSOLVED = "unsolved RCUs:"


@dataclass(frozen=True, eq=False)
class CalTable:
    """`corrections` (subband, rcu) are c = 1/g, or 0 if unusable. A `header` key is "Observation.Station"."""

    corrections: NDArray[np.complex128]
    header: dict[str, str]

    @cached_property
    def usable_corrections(self) -> NDArray[np.complex128]:
        """Zero too for the RCUs that the header lists as unsolved. A station wants 1 for those."""
        listed = re.search(rf"{UNSOLVED}([\d ]+)", self.header.get("Comment", ""))
        rcus = np.arange(self.corrections.shape[1])
        unsolved = np.isin(rcus.astype(str), listed[1].split() if listed else []) & (
            self.corrections == 1
        ).all(axis=0)
        return np.where(unsolved, 0, self.corrections)


def is_caltable(path: Path) -> bool:
    """Whether a file given to --caltable is a station table; the other kind is an H5parm."""
    return path.suffix.lower() not in (".h5", ".hdf5", ".h5parm")


def read_caltable(path: Path) -> CalTable:
    if not path.is_file():
        raise InputError(f"{path}: no such CalTable")
    status = path.stat()
    if status.st_size > _MAX_BYTES:
        raise InputError(f"{path.name}: {status.st_size} bytes is too large for a CalTable")
    return _read(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
@np.errstate(invalid="ignore")
def _read(path: Path, _modified: int, _size: int) -> CalTable:
    content = path.read_bytes()
    header = {}
    if found := re.match(rb".{0,8}?HeaderStart(.*?)HeaderStop\r?\n", content, re.DOTALL):
        lines = (line.partition("=") for line in found[1].decode("utf-8", "replace").splitlines())
        header = {key.strip().removeprefix(_PREFIX): value.strip() for key, equals, value in lines if equals}
        content = content[found.end() :]
    n_rcus, extra = divmod(len(content), N_SUBBANDS * 16)
    if n_rcus == 0 or n_rcus % 2 or content[len(content) - extra :].strip(b"\r\n"):
        raise InputError(
            f"{path.name}: a CalTable of the wrong size: {len(content)} bytes of data are not "
            f"{N_SUBBANDS} subbands of 96 or 192 RCUs; copy it again, in binary mode"
        )
    corrections = np.frombuffer(content, "<c16", N_SUBBANDS * n_rcus).reshape(N_SUBBANDS, n_rcus)
    size = np.maximum(np.abs(corrections.real), np.abs(corrections.imag))
    plausible = (size > 1 / _MOST_CORRECTION) & (size < _MOST_CORRECTION)
    if plausible.sum() <= 0.5 * (size > 0).sum():
        raise InputError(f"{path.name} holds no plausible corrections: it is damaged, or is no CalTable")
    return CalTable(corrections if plausible.all() else np.where(plausible, corrections, 0), header)


def write_caltable(path: Path, table: CalTable) -> None:
    lines = [f"{_PREFIX}{key} = {' '.join(value.split())}" for key, value in table.header.items()]
    header = "\n".join(["HeaderStart", *lines, "HeaderStop", ""])
    path.write_bytes(header.encode("ascii", "replace") + table.corrections.astype("<c16").tobytes())
