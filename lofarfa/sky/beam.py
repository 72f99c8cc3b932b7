"""The element beam: the 2 × 2 Jones matrix of a pair of dipoles.

LOFAR's dipoles follow Hamaker's model. In the frame of the antenna field, with θ from its normal and φ from
the X dipole, the response to the field along θ̂ and φ̂ is

    Σₖ [[cos kφ, −sin kφ], [sin kφ, cos kφ]] · diag(Pₖ(θ, ν), Qₖ(θ, ν)),    k = 1, −3,

where P and Q are polynomials that scripts/fit_beam.py fitted. Any other array has short horizontal dipoles
a quarter of a wavelength above the ground.
"""

import json
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray

_HIGH_BAND_HZ = 100e6
_X_DIPOLE_FROM_P = np.radians(225)


def element_beam(array: AntennaArray, directions_enu: ArrayLike, frequency_hz: float) -> NDArray:
    """The response of the X and Y dipoles (rows) to a field along north and east on the sky (columns).

    Parameters
    ----------
    directions_enu : (..., 3) unit vectors: east, north and up at the array

    Returns
    -------
    (..., 2, 2) complex Jones matrices, close to unitary at the zenith and zero below the horizon
    """
    directions = np.asarray(directions_enu, float)
    flat = directions.reshape(-1, 3)
    band = _band(frequency_hz)
    to_pqr = _enu_to_pqr(array, band)
    sky_axes = _north_and_east(flat, pole=array.itrf_to_enu[:, 2])
    if to_pqr is None:
        jones = _plain_dipoles(array.feed_azimuths_deg, flat[:, 2], sky_axes)
    else:
        jones = _hamaker(_polynomials(band, float(frequency_hz)), flat @ to_pqr.T, sky_axes @ to_pqr.T)
    if array.beamformer:
        jones *= array.beamformer(flat, frequency_hz)[:, None, None]
    jones[flat[:, 2] <= 0] = 0
    return jones.reshape(*directions.shape[:-1], 2, 2)


def power_beam(array: AntennaArray, directions_enu: ArrayLike, frequency_hz: float) -> NDArray[np.float64]:
    """(..., feed) XX and YY of an unpolarised source of 1 Jy. Their mean is the beam of Stokes I."""
    jones = element_beam(array, directions_enu, frequency_hz)
    return (jones.real**2 + jones.imag**2).sum(axis=-1)


def beam_name(array: AntennaArray, frequency_hz: float) -> str:
    """Which beam `element_beam` takes, for a header or a report."""
    if field := stations.antenna_field(array, _band(frequency_hz)):
        return f"Hamaker, {field}"
    return "plain dipoles, X at azimuth {:g} and Y at {:g} degrees".format(*array.feed_azimuths_deg)


def feed_azimuths_deg(array: AntennaArray, frequency_hz: float) -> tuple[float, float]:
    """Where the X and Y dipoles point: as in the LOFAR field that the array stands in, or as it states."""
    if (to_pqr := _enu_to_pqr(array, _band(frequency_hz))) is None:
        return array.feed_azimuths_deg
    x, y = frames.azimuth_elevation(
        frames.direction(np.degrees(_X_DIPOLE_FROM_P) + np.array([0, 90]), 0) @ to_pqr
    )[0]
    return float(x), float(y)


def _band(frequency_hz: float) -> str:
    return "LBA" if frequency_hz < _HIGH_BAND_HZ else "HBA"


@lru_cache(maxsize=8)
def _enu_to_pqr(array: AntennaArray, band: str) -> NDArray[np.float64] | None:
    field = stations.antenna_field(array, band)
    return None if field is None else (array.itrf_to_enu @ stations.pqr_to_itrf(field)).T


def _north_and_east(directions: NDArray, pole: NDArray) -> NDArray[np.float64]:
    """(2, direction, 3) the axes of the sky. At the pole itself, they are those of the meridian below it."""
    east = directions @ np.array([[0, pole[2], -pole[1]], [-pole[2], 0, pole[0]], [pole[1], -pole[0], 0]])
    length = np.sqrt(np.einsum("ij,ij->i", east, east))
    at_pole = length < 1e-9
    east[at_pole], length[at_pole] = (1, 0, 0), 1
    east /= length[:, None]
    return np.stack([np.cross(directions, east), east])


def _plain_dipoles(azimuths_deg: tuple[float, float], up: NDArray, sky_axes: NDArray) -> NDArray:
    projections = (sky_axes @ frames.enu_direction(azimuths_deg, 0).T).transpose(1, 2, 0)
    return (projections * np.sin(np.pi / 2 * up)[:, None, None]).astype(complex)


@cache
def _fits() -> dict:
    return json.loads(Path(__file__).with_name("hamaker.json").read_text())


@lru_cache(maxsize=1024)
def _polynomials(band: str, frequency_hz: float) -> NDArray[np.complex128]:
    """(harmonic, θ̂ or φ̂, power of θ / 90°). Outside the band, the beam is that of its edge."""
    fit = _fits()[band]
    coefficients = np.array(fit["coefficients"]) @ [1, 1j]
    return coefficients @ np.interp(frequency_hz, fit["range_hz"], (-1, 1)) ** np.arange(5)


def _hamaker(polynomials: NDArray, pqr: NDArray, sky_axes: NDArray) -> NDArray[np.complex128]:
    p, q, r = pqr.T
    theta, azimuth = np.arccos(np.clip(r, 0, 1)), np.arctan2(q, p)
    cos, sin = np.cos(azimuth), np.sin(azimuth)
    first, third = polynomials @ np.vander(theta / (np.pi / 2), 5, increasing=True).T * (r > 0)
    turn = (cos + 1j * sin) * np.exp(-1j * _X_DIPOLE_FROM_P)
    turn_third = (turn * turn * turn).conj()
    # (feed, direction) responses to θ̂ and to φ̂
    along, along_third = np.stack([turn.real, turn.imag]), np.stack([turn_third.real, turn_third.imag])
    to_theta = along * first[0] + along_third * third[0]
    to_phi = (along * first[1] + along_third * third[1])[::-1] * [[-1], [1]]
    # (north or east, direction) the sky's axes along θ̂ and φ̂
    axis_p, axis_q, axis_r = sky_axes.transpose(2, 0, 1)
    on_theta = (axis_p * cos + axis_q * sin) * r - axis_r * np.hypot(p, q)
    on_phi = axis_q * cos - axis_p * sin
    return (to_theta[:, None] * on_theta + to_phi[:, None] * on_phi).transpose(2, 0, 1)
