"""A user's table of antenna positions."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky.array import AntennaArray

_NAMES = (("east", "north", "up"), ("e", "n", "u"), ("x", "y", "z"))
_MAX_BYTES = 2**22
_GEOCENTRIC_M = 6e6


def read_positions(path: Path) -> NDArray[np.float64]:
    """(antenna, 3) east, north and up in metres, from .npy, or from a text, CSV or ECSV table."""
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is missing, or too large for a table of positions; check --positions")
    try:
        values = np.lib.format.open_memmap(path, mode="r") if path.suffix == ".npy" else _columns(path)
        return as_enu(np.asarray(values).astype(float, casting="same_kind"))
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"{path.name} is not a table of positions; give a row of east, north and up in metres per antenna"
        ) from error


def as_enu(positions_m: NDArray) -> NDArray[np.float64]:
    """Positions on a plane get a height of zero, and geocentric (ITRF) ones become local."""
    if positions_m.ndim != 2 or positions_m.shape[1] not in (2, 3) or not np.isfinite(positions_m).all():
        raise InputError(f"positions of shape {positions_m.shape} are not finite rows of east, north and up")
    positions_m = np.pad(positions_m, ((0, 0), (0, 3 - positions_m.shape[1])))
    if np.linalg.norm(positions_m, axis=1).min() > _GEOCENTRIC_M and np.abs(positions_m[:, 2]).min() > 1e4:
        return AntennaArray("the table", ("",) * len(positions_m), positions_m).enu_m
    return positions_m


def _columns(path: Path) -> NDArray:
    """The columns named as coordinates, or else all that hold numbers."""
    from astropy.io import ascii as text_tables

    table = text_tables.read(path, encoding="utf-8-sig", fast_reader=False)
    numeric = {c.name.lower().removesuffix("_m"): c for c in table.itercols() if c.dtype.kind in "iuf"}
    names = next((names for names in _NAMES if set(names[:2]) <= set(numeric)), tuple(numeric))
    columns = [numeric[name] for name in names if name in numeric]
    return np.transpose(
        [np.ma.filled(c.astype(float), np.nan) * (c.unit.to("m") if c.unit else 1) for c in columns]
    )
