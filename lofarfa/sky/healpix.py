"""HEALPix maps, nested and in Galactic coordinates, and the diffuse sky that they make."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.sky import catalogue, frames, galaxy

_PIXELS_PER_FRINGE = 4  # their mean lowers a visibility by 10% or less
_COARSEST_NSIDE = 32
_PAINTED_DEG = 7.0  # holds a source in a map of 5° resolution


def nside_of(values: NDArray) -> int:
    return math.isqrt(values.shape[-1] // 12)


def pixel_steradians(nside: int) -> float:
    return np.pi / (3 * nside**2)


def nside_for(least: float) -> int:
    """The first power of 2 from there. Pixels are then about 1 / nside radians apart."""
    return 2 ** math.ceil(math.log2(max(least, 1)))


@cache
def galactic_to_icrs() -> NDArray[np.float64]:
    return erfa.s2c(*erfa.g2icrs(*erfa.c2s(np.eye(3)))).T


@cache
def pixel_directions(nside: int) -> NDArray[np.float64]:
    """(pixel, 3) ICRS unit vectors."""
    from astropy_healpix import healpix_to_xyz

    first = np.stack(healpix_to_xyz(_first_quarter(nside), nside, order="nested"), axis=-1)
    turns = galactic_to_icrs() @ erfa.rz(-np.pi / 2 * np.arange(4), np.eye(3))
    return (first[:, None] @ turns.mT).reshape(-1, 3)


def _first_quarter(nside: int) -> NDArray[np.int64]:
    """(3, pixel) of one face in each row. The other three are that one turned about the Galactic pole."""
    return nside**2 * np.array([[0], [4], [8]]) + np.arange(nside**2)


def refinement(nside: int) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """(pixel, 4) `interpolation` at the pixels of twice the nside."""
    pixels, weights = interpolation(nside, pixel_directions(2 * nside)[_first_quarter(2 * nside)])
    rows, places = np.divmod(np.moveaxis(pixels, 0, -1).astype(np.int32)[:, None], 4 * nside**2)
    turned = rows * 4 * nside**2 + (places + nside**2 * np.arange(4, dtype=np.int32)[:, None, None]) % (
        4 * nside**2
    )
    return turned.reshape(-1, 4), np.moveaxis(weights, 0, -1)[:, None].repeat(4, axis=1).reshape(-1, 4)


def interpolation(nside: int, directions: NDArray) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """(4, ...) the pixels around (..., 3) ICRS directions, and their bilinear weights."""
    from astropy.units import rad
    from astropy_healpix import bilinear_interpolation_weights

    longitude, latitude = erfa.c2s(directions @ galactic_to_icrs())
    return bilinear_interpolation_weights(
        longitude % (2 * np.pi) * rad, latitude * rad, nside, order="nested"
    )


def interpolate(values: NDArray, directions: NDArray) -> NDArray[np.float64]:
    """A map's values toward (..., 3) ICRS directions."""
    pixels, weights = interpolation(nside_of(values), directions)
    return (values[pixels] * weights).sum(axis=0)


def degraded(values: NDArray, nside: int) -> NDArray:
    """The mean in coarser pixels. A map that is no finer stays as it is."""
    return values.reshape(12 * nside**2, -1).mean(axis=1) if nside < nside_of(values) else values


@dataclass(frozen=True, eq=False)
class MapPlane:
    """(pixel,) `kelvin` at one frequency, and the index of the power law that takes it to others."""

    kelvin: NDArray[np.floating]
    frequency_hz: float
    spectral_index: float = galaxy.SPECTRAL_INDEX


@dataclass(frozen=True, eq=False)
class MappedSky:
    """The `DiffuseSky` of one or more maps without blanks. The nearest in frequency holds."""

    planes: tuple[MapPlane, ...]

    @property
    def longest_wavelengths(self) -> float:
        return min(nside_of(plane.kelvin) for plane in self.planes) / 2

    def pixels(self, frequency_hz: float, wavelengths: float) -> tuple[NDArray, NDArray]:
        plane = min(self.planes, key=lambda plane: abs(math.log(plane.frequency_hz / frequency_hz)))
        kelvin = degraded(plane.kelvin, nside_for(max(_PIXELS_PER_FRINGE * wavelengths, _COARSEST_NSIDE)))
        nside, scale = nside_of(kelvin), (frequency_hz / plane.frequency_hz) ** plane.spectral_index
        return pixel_directions(nside), kelvin * (
            scale * galaxy.jy_per_kelvin(frequency_hz, pixel_steradians(nside))
        )


def painted_over(kelvin: NDArray, sources: Iterable[catalogue.Source]) -> NDArray:
    """The map with a disc around each source filled in from the pixels that border it."""
    nside, kelvin = nside_of(kelvin), kelvin.copy()
    directions, edge_deg = pixel_directions(nside), _PAINTED_DEG + 1.5 * np.degrees(1 / nside)
    for source in sources:
        distance_deg = frames.separation_deg(directions, source.direction(0.0))
        disc, border = distance_deg < _PAINTED_DEG, (distance_deg >= _PAINTED_DEG) & (distance_deg < edge_deg)
        weights = (1 - directions[disc] @ directions[border].T) ** -2.0
        kelvin[disc] = weights @ kelvin[border] / weights.sum(axis=1)
    return kelvin
