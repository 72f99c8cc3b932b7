"""An array of antennas on the Earth."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.sky import frames

MAX_ANTENNAS = 2048


@dataclass(frozen=True, eq=False)
class AntennaArray:
    """Antennas in the order of a covariance's rows.

    Attributes
    ----------
    name : the station or telescope
    antenna_names, itrf_m : (antenna,) and (antenna, 3)
    antenna_set : such as LBA_OUTER, at a LOFAR station
    rcus : (antenna, 2) receiver units of X and Y, at a LOFAR station
    diameter_m : of one element; 0 for a dipole
    feed_azimuths_deg : where the X and Y dipoles point, from north through east. A LOFAR antenna field has
        its own orientation, and does not use this
    beamformer : of an element that is itself a steered array, as in NenuFAR: its voltage array factor for
        (direction, 3) east-north-up vectors and a frequency
    unknown_beam : whether its elements are steered in a way that is not modelled, as whole HBA tiles are
    """

    name: str
    antenna_names: tuple[str, ...]
    itrf_m: NDArray[np.float64]
    antenna_set: str = ""
    rcus: NDArray[np.intp] | None = None
    diameter_m: float = 0.0
    feed_azimuths_deg: tuple[float, float] = (90.0, 0.0)
    beamformer: Callable[[NDArray, float], NDArray] | None = None
    unknown_beam: bool = False

    def __post_init__(self) -> None:
        if not 2 <= len(self) <= MAX_ANTENNAS:
            raise InputError(f"{self.name} has {len(self)} antennas; lofarfa takes 2 to {MAX_ANTENNAS}")
        if not (np.abs(np.linalg.norm(self.itrf_m, axis=1) - 6.37e6) < 5e4).all():
            raise InputError(f"{self.name}'s antennas are not on the Earth: positions must be ITRF metres")

    def __len__(self) -> int:
        return len(self.itrf_m)

    @property
    def label(self) -> str:
        return f"{self.name} {self.antenna_set}".strip()

    @cached_property
    def key(self) -> tuple[str, tuple[str, ...], bytes]:
        """Equal for arrays with the same antennas in the same order."""
        return self.name, self.antenna_names, np.rint(self.itrf_m).tobytes()

    @cached_property
    def centre_itrf_m(self) -> NDArray[np.float64]:
        return self.itrf_m.mean(axis=0)

    @cached_property
    def itrf_to_enu(self) -> NDArray[np.float64]:
        return frames.tangent_axes(frames.direction(*frames.geodetic(self.centre_itrf_m)[:2]))

    @cached_property
    def enu_m(self) -> NDArray[np.float64]:
        """(antenna, 3) east, north and up from the centre."""
        return (self.itrf_m - self.centre_itrf_m) @ self.itrf_to_enu.T

    @cached_property
    def baseline_range_m(self) -> tuple[float, float]:
        """The shortest and the longest baseline."""
        squares = (self.enu_m**2).sum(axis=1)
        squares = squares[:, None] + squares - 2 * self.enu_m @ self.enu_m.T
        longest = squares.max()
        np.fill_diagonal(squares, np.inf)
        return float(np.sqrt(max(squares.min(), 0))), float(np.sqrt(longest))

    def icrs_to_enu(self, time_s: ArrayLike) -> NDArray[np.float64]:
        """(..., 3, 3) rotations. The last row is the zenith, in ICRS."""
        return self.itrf_to_enu @ frames.icrs_to_itrf(time_s)

    def icrs_m(self, time_s: ArrayLike) -> NDArray[np.float64]:
        """(..., antenna, 3) offsets from the centre, along the axes of the sky."""
        return self.enu_m @ self.icrs_to_enu(time_s)


def refuse_tracking(name: str, tracks: bool, cure: str) -> None:
    """For the jobs that need an array over which the whole sky drifts."""
    if tracks:
        raise InputError(
            f"{name} has dishes or beamformed stations, which track and do not see the whole sky: {cure}"
        )
