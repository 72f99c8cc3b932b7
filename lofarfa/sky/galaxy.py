"""The diffuse radio sky: what the predict asks of a model of it, and a smooth one that is built in."""

from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky import frames

_BOLTZMANN_JY_M2_PER_K = 1380.649
SPECTRAL_INDEX = -2.55  # of the brightness temperature


class DiffuseSky(Protocol):
    """Unpolarised emission over the whole sphere, without the catalogue's `CALIBRATORS`."""

    @property
    def longest_wavelengths(self) -> float:
        """The model has no structure that a longer baseline would see."""

    def pixels(self, frequency_hz: float, wavelengths: float) -> tuple[NDArray, NDArray]:
        """(pixel, 3) ICRS directions and (pixel,) Jy, fine enough for baselines of that length."""


class SmoothGalaxy:
    """The `DiffuseSky` of `temperature_k`."""

    longest_wavelengths = 16.0
    _ALIAS_WAVELENGTHS = 8.0  # the thin disc has faded to 3% on such a baseline

    def pixels(self, frequency_hz: float, wavelengths: float) -> tuple[NDArray, NDArray]:
        # Pixels that are d radians apart repeat the visibilities of short baselines at 1 / d wavelengths.
        count = round(4 * np.pi * np.ceil(wavelengths + self._ALIAS_WAVELENGTHS) ** 2)
        directions, at_60mhz = _patches(count)
        scale = (frequency_hz / 60e6) ** SPECTRAL_INDEX * jy_per_kelvin(frequency_hz, 4 * np.pi / count)
        return directions, at_60mhz * scale


GALAXY = SmoothGalaxy()


def jy_per_kelvin(frequency_hz: float, steradians: float) -> float:
    """The flux of a patch of sky at 1 K, by Rayleigh and Jeans."""
    return 2 * _BOLTZMANN_JY_M2_PER_K * (frequency_hz / frames.SPEED_OF_LIGHT) ** 2 * steradians


def temperature_k(directions: NDArray, frequency_hz: float) -> NDArray[np.float64]:
    """Brightness temperature toward (..., 3) ICRS directions.

    A uniform background, a thick and a thin disc that brighten toward the Galactic centre, the Cygnus
    region and the North Polar Spur. The thin disc is narrow enough to reach beyond 4λ, as the real one does.
    """
    longitude, latitude = frames.galactic_deg(directions)
    longitude = (longitude + 180) % 360 - 180

    def bell(offset_deg: NDArray, width_deg: float) -> NDArray:
        return np.exp(-0.5 * (offset_deg / width_deg) ** 2)

    inner = bell(longitude, 40)
    from_loop = frames.separation_deg(frames.direction(longitude, latitude), frames.direction(-31, 17.5))
    at_60mhz = (
        2800
        + (2200 + 7000 * inner) * bell(latitude, 13)
        + (2000 + 20000 * inner) * bell(latitude, 3)
        + 7000 * bell(longitude - 80, 5) * bell(latitude, 4)
        + 2500 * bell(from_loop - 58, 5) * bell(latitude - 35, 25) * bell(longitude - 25, 30)
    )
    return at_60mhz * (frequency_hz / 60e6) ** SPECTRAL_INDEX


@lru_cache(maxsize=16)
def _patches(count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Directions that tile the sphere evenly (a Fibonacci lattice), and their temperatures at 60 MHz."""
    steps = np.arange(count) + 0.5
    directions = frames.direction(steps * 180 * (3 - 5**0.5), np.degrees(np.arcsin(1 - 2 * steps / count)))
    return directions, temperature_k(directions, 60e6)
