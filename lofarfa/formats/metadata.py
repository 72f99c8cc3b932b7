"""What an input says that no job computes with, but that the files made from it must keep."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

TOPOCENTRIC = 5  # casacore's code of that spectral frame


@dataclass(frozen=True, eq=False, kw_only=True)
class Metadata:
    """What is empty is not known.

    Attributes
    ----------
    clock_hz : of a LOFAR station
    spectral_frame : as MEAS_FREQ_REF codes it
    telescope : the input's own TELESCOPE_NAME
    no_caltable : why a station would have no use for a CalTable made of these data
    names, itrf_m, mounts : (antenna, ...) of all that the input lists, with or without data
    feed_angles_rad : (antenna, 2) of the two feeds, X or R first; NaN where it gives none
    """

    clock_hz: float | None = None
    spectral_frame: int = TOPOCENTRIC
    telescope: str = ""
    no_caltable: str = ""
    names: tuple[str, ...] = ()
    itrf_m: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 3)))
    mounts: tuple[str, ...] = ()
    feed_angles_rad: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 2)))

    @property
    def antennas(self) -> dict[str, NDArray[np.float64]]:
        return dict(zip(self.names, self.itrf_m, strict=True))
