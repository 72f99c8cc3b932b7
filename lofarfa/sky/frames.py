"""Frames and time. Times are UTC in seconds since MJD 0, as in a Measurement Set.

A rotation named `a_to_b` maps column vectors: its rows are the axes of b, written in a.
"""

from datetime import UTC, datetime, timedelta

import erfa
import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError

SIDEREAL_RAD_PER_S = 7.2921e-5
SPEED_OF_LIGHT = 299_792_458.0
_MJD_ZERO = datetime(1858, 11, 17, tzinfo=UTC)
_TT_MINUS_UTC_S = 69.184  # only precession and the Sun use it, and a minute moves neither


def parse_time(text: str) -> float:
    """MJD seconds of an ISO 8601 time; one without a time zone is UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{text!r} is not a time: give --start as 2020-11-11T13:07:07") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _MJD_ZERO).total_seconds()


def to_datetime(time_s: float) -> datetime:
    """The UTC moment of MJD seconds, to the millisecond."""
    return _MJD_ZERO + timedelta(milliseconds=round(float(time_s) * 1e3))


def iso_time(time_s: float) -> str:
    """Such as 2020-11-11T13:07:07.500."""
    return to_datetime(time_s).replace(tzinfo=None).isoformat(timespec="milliseconds")


def year(time_s: float) -> float:
    """The Julian epoch, such as 2020.86."""
    return float(erfa.epj(erfa.DJM0, time_s / erfa.DAYSEC))


def icrs_to_itrf(time_s: ArrayLike) -> NDArray[np.float64]:
    """(..., 3, 3) rotations from the sky to the Earth.

    UT1 − UTC, polar motion and aberration are left out. They stay below 40″ together, and so no
    table has to be downloaded.
    """
    mjd = np.asarray(time_s, float) / erfa.DAYSEC
    return erfa.c2t00b(erfa.DJM0, mjd + _TT_MINUS_UTC_S / erfa.DAYSEC, erfa.DJM0, mjd, 0.0, 0.0)


def sun_direction(time_s: ArrayLike) -> NDArray[np.float64]:
    """(..., 3) ICRS unit vectors toward the Sun."""
    earth, _, _ = erfa.ufunc.epv00(erfa.DJM0, (np.asarray(time_s, float) + _TT_MINUS_UTC_S) / erfa.DAYSEC)
    return -earth["p"] / np.linalg.norm(earth["p"], axis=-1, keepdims=True)


def jupiter_direction(time_s: ArrayLike) -> NDArray[np.float64]:
    """(..., 3) ICRS unit vectors toward Jupiter."""
    mjd = np.asarray(time_s, float) / erfa.DAYSEC
    offset = erfa.plan94(erfa.DJM0, mjd, 5)["p"] - erfa.plan94(erfa.DJM0, mjd, 3)["p"]
    return offset / np.linalg.norm(offset, axis=-1, keepdims=True)


def direction(ra_deg: ArrayLike, dec_deg: ArrayLike) -> NDArray[np.float64]:
    """(..., 3) unit vectors of right ascension and declination, or of any longitude and latitude."""
    return erfa.s2c(np.radians(ra_deg), np.radians(dec_deg))


def ra_dec(vectors: ArrayLike) -> tuple[NDArray, NDArray]:
    """The inverse of `direction`, in degrees, with right ascension in [0, 360)."""
    ra, dec = np.degrees(erfa.c2s(vectors))
    return ra % 360, dec


def galactic_deg(vectors: ArrayLike) -> NDArray[np.float64]:
    """(2, ...) Galactic longitude and latitude of (..., 3) ICRS vectors."""
    return np.degrees(erfa.icrs2g(*erfa.c2s(vectors)))


def enu_direction(azimuth_deg: ArrayLike, elevation_deg: ArrayLike) -> NDArray[np.float64]:
    """(..., 3) east, north, up. Azimuth runs from north through east."""
    return direction(90 - np.asarray(azimuth_deg), elevation_deg)


def azimuth_elevation(enu: ArrayLike) -> tuple[NDArray, NDArray]:
    """The inverse of `enu_direction`, in degrees."""
    angle, elevation = ra_dec(enu)
    return (90 - angle) % 360, elevation


def separation_deg(first: ArrayLike, second: ArrayLike) -> NDArray[np.float64]:
    """The angle between (..., 3) vectors."""
    return np.degrees(erfa.sepp(first, second))


def tangent_axes(centre: NDArray) -> NDArray[np.float64]:
    """(..., 3, 3) rotations whose rows point east, north and along the unit vector `centre`."""
    longitude, latitude = erfa.c2s(centre)
    east = erfa.s2c(longitude + np.pi / 2, 0.0)
    return np.stack([east, erfa.s2c(longitude, latitude + np.pi / 2), centre], axis=-2)


def geodetic(itrf_m: ArrayLike) -> tuple[NDArray, NDArray, NDArray]:
    """WGS84 longitude and latitude in degrees, and height in metres."""
    longitude, latitude, height = erfa.gc2gd(erfa.WGS84, itrf_m)
    return np.degrees(longitude), np.degrees(latitude), height


def steering(
    positions_m: NDArray, frequency_hz: float | NDArray, directions: NDArray
) -> NDArray[np.complex128]:
    """a_j = exp(+2πi ν r_j·s / c): (..., antenna, source) of (..., antenna, 3) and (..., source, 3)."""
    return np.exp((2j * np.pi * frequency_hz / SPEED_OF_LIGHT) * (positions_m @ directions.swapaxes(-1, -2)))


def phasors(angles: NDArray[np.float32]) -> NDArray[np.complex64]:
    """exp(i·angles) in single precision, several times as fast as `np.exp`."""
    values = np.empty(angles.shape, np.complex64)
    values.real, values.imag = np.cos(angles), np.sin(angles)
    return values


def turns_to_phasors(turns: NDArray[np.float64]) -> NDArray[np.complex64]:
    """exp(2πi·turns), accurate to single precision however many whole turns there are."""
    return phasors((2 * np.pi * (turns - np.rint(turns))).astype(np.float32))


def near_steering(positions_m: NDArray, frequency_hz: float, points_m: NDArray) -> NDArray[np.complex128]:
    """(antenna, point) phases of spherical waves. For distant points it tends to `steering`."""
    distance = np.linalg.norm(positions_m[:, None] - points_m, axis=-1) - np.linalg.norm(points_m, axis=-1)
    return np.exp((-2j * np.pi * frequency_hz / SPEED_OF_LIGHT) * distance)
