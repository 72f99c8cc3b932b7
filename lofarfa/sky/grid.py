"""The grid of an image on the celestial sphere, and its beam."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.bandwidth import beam_width

_SMALLEST, _LARGEST = 256, 4096  # default sizes
_PIXELS_PER_BEAM = 3
_PROBE_ANGLES = np.arange(6) * np.pi / 6
_PROBE_RADII = np.geomspace(0.2, 40, 20)  # in units of one over the longest baseline


@dataclass(frozen=True, eq=False)
class SkyGrid:
    """An orthographic (SIN) projection about the ICRS unit vector `centre`, with north up and east left.

    `pixel` and `resolution` (one over the longest baseline in wavelengths) are in direction cosines.
    `phased` is true for an array that tracks the centre, and false for one that the sky drifts over.
    """

    centre: NDArray[np.float64]
    size: int
    pixel: float
    resolution: float
    phased: bool = False

    @cached_property
    def axes(self) -> NDArray[np.float64]:
        """The rotation from ICRS to l, m and n."""
        return frames.tangent_axes(self.centre)

    @property
    def whole_sky(self) -> bool:
        return self.size * self.pixel > 1.999

    def at(self, array: AntennaArray, time_s: float) -> "SkyGrid":
        """The grid of a snapshot: about the zenith of that time, unless the array tracks."""
        return self if self.phased else replace(self, centre=array.icrs_to_enu(time_s)[2])

    def to_pixels(self, directions: NDArray) -> NDArray[np.float64]:
        """(..., 2) column and row of (..., 3) ICRS directions; NaN on the far side of the sky."""
        lmn = directions @ self.axes.T
        return np.where(lmn[..., 2:] > 0, lmn[..., :2] * [-1, 1] / self.pixel + self.size // 2, np.nan)

    def beam_probes(self) -> NDArray[np.float64]:
        """(probe, 3) offsets in l, m and n at which `fit_beam` wants the point-spread function."""
        radii = _PROBE_RADII * self.resolution
        spokes = np.stack([np.sin(_PROBE_ANGLES), np.cos(_PROBE_ANGLES), 0 * _PROBE_ANGLES], axis=-1)
        return (spokes[:, None] * radii[:, None]).reshape(-1, 3)

    def fit_beam(self, psf: NDArray) -> tuple[float, float, float]:
        """The ellipse through the half-power points: major and minor width and position angle, in degrees."""
        spokes = psf.reshape(len(_PROBE_ANGLES), -1)
        below = spokes < 0.5
        outer = np.where(below.any(axis=1), below.argmax(axis=1), len(_PROBE_RADII) - 1).clip(1)
        inside, outside = (spokes[np.arange(len(outer)), outer + step] for step in (-1, 0))
        share = np.divide(inside - 0.5, inside - outside, out=np.ones(len(outer)), where=inside > outside)
        radii = _PROBE_RADII[outer - 1] + np.diff(_PROBE_RADII)[outer - 1] * share.clip(0, 1)
        # On an ellipse, 1 / r² = mean − |wave| cos 2(angle − position angle).
        mean, wave = np.mean(radii**-2), -2 * np.mean(radii**-2 * np.exp(2j * _PROBE_ANGLES))
        major, minor = (
            math.degrees(2 * self.resolution / math.sqrt(max(value, _PROBE_RADII[-1] ** -2)))
            for value in (mean - abs(wave), mean + abs(wave))
        )
        return major, minor, (math.degrees(np.angle(wave)) / 2 + 90) % 180 - 90


def choose_grid(
    array: AntennaArray,
    phase_centre: NDArray | None,
    time_s: float,
    highest_hz: float,
    *,
    size: int | None = None,
    field_deg: float | None = None,
) -> SkyGrid:
    """A grid with three pixels per beam or more. It spans the sky, or the main lobe of a tracking array."""
    phased = phase_centre is not None
    centre = array.icrs_to_enu(time_s)[2] if phase_centre is None else phase_centre
    resolution = frames.SPEED_OF_LIGHT / highest_hz / array.baseline_range_m[1]
    if field_deg is not None:
        width = 2 * float(np.sin(np.radians(field_deg / 2)))
    elif phased:
        width = min(beam_width(array, highest_hz), (size or _LARGEST // 2) * resolution / _PIXELS_PER_BEAM)
    else:
        width = 2.0
    size = size or int(np.clip(16 * np.ceil(_PIXELS_PER_BEAM * width / resolution / 16), _SMALLEST, _LARGEST))
    return SkyGrid(centre, size, width / size, resolution, phased)
