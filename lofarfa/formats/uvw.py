"""UVW from antenna positions, and the sign that a file gives it."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

_SIGN_ROWS = 64
_MOST_ROTATION_RAD = np.radians(3)  # between stored and expected UVW; a century's precession is 1.4°


def antenna_uvw_m(array: AntennaArray, time_s: Any, centre: NDArray) -> NDArray[np.float64]:
    """(..., antenna, 3) positions along u, v and w for a phase centre."""
    return array.icrs_m(time_s) @ frames.tangent_axes(centre).swapaxes(-1, -2)


def with_pole(uvw_m: NDArray, centre: NDArray, pole: NDArray) -> NDArray[np.float64]:
    """The same UVW, with v toward another pole than that of ICRS."""
    turn = np.arctan2(*(frames.tangent_axes(centre) @ pole)[:2])
    return uvw_m @ np.array([[np.cos(turn), np.sin(turn), 0], [-np.sin(turn), np.cos(turn), 0], [0, 0, 1]])


def sample_rows(n_rows: int) -> NDArray[np.intp]:
    """A few rows, in steps of the golden ratio, which do not fall in with the period of the baselines."""
    return np.unique((np.arange(_SIGN_ROWS) * (5**0.5 - 1) / 2 % 1 * n_rows).astype(int))


def matching_sign(path: Path, stored_m: NDArray, *expected_m: NDArray) -> int:
    """The sign that makes any (row, 3) expected UVW into the stored. Rows that are zero do not count.

    Two thirds must agree: a few antennas may have been moved, but the sign may not be in doubt.
    """
    usable = stored_m.any(axis=1) & expected_m[0].any(axis=1)
    most_m = _MOST_ROTATION_RAD * np.linalg.norm(stored_m, axis=1)
    for own_m, sign in product(expected_m, (1, -1)):
        agrees = (np.linalg.norm(stored_m - sign * own_m, axis=1) < most_m)[usable]
        if 3 * agrees.sum() > 2 * len(agrees):
            return sign
    raise InputError(
        f"{path.name}: UVW does not follow from the antenna positions, times and phase centre with "
        "either sign, so the sky cannot be placed: mend whichever is wrong (chgcentre recomputes UVW)"
    )
