"""Where signatures come from: their sky images and directions, and whether those can be believed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.frames import SPEED_OF_LIGHT, enu_direction, steering
from lofarfa.sky.imager import pixel_directions, sky_image
from lofarfa.sky.nufft import pixel_offsets

UNMATCHED, AMBIGUOUS = "unmatched", "ambiguous"
_CHANCE = 0.01
_RIVAL = 0.85  # of the peak
_SIZES = (256, 1024)


@dataclass(frozen=True, eq=False)
class Bearing:
    """The plane wave that best matches one signature.

    Attributes
    ----------
    enu : (3,) its direction
    match : the share of the signature that it explains, 0 to 1
    status : "ok"; "unmatched" if arbitrary phases could match as well; "ambiguous" if another direction does
    image : (size, size) as `sky_image` makes it, scaled so that a plane wave peaks at 1
    """

    enu: NDArray[np.float64]
    match: float
    status: str
    image: NDArray


def wave_matches(basis: NDArray, vectors: NDArray) -> NDArray[np.float64]:
    """The share of each of (antenna, wave) steering vectors that lies in an orthonormal basis."""
    return (np.abs(basis.conj().T @ vectors) ** 2).sum(axis=0) / len(vectors)


def refine_directions(
    basis: NDArray, enu_m: NDArray, frequency_hz: float, enu: NDArray
) -> NDArray[np.float64]:
    """Move (source, 3) directions to the nearest plane waves that best match an orthonormal basis."""
    phase_slopes = (enu_m - enu_m.mean(axis=0)) * (2 * np.pi * frequency_hz / SPEED_OF_LIGHT)
    curvature = phase_slopes[:, :2].T @ phase_slopes[:, :2] / len(enu_m)
    inverse = np.linalg.inv(curvature + np.eye(2))  # the identity bounds steps where nothing is resolved
    enu = np.array(enu)
    for _ in range(4):
        vectors = np.exp(1j * (phase_slopes @ enu.T))
        aligned = (basis @ (basis.conj().T @ vectors)) * vectors.conj()
        gradient = aligned.imag.T @ phase_slopes / aligned.real.sum(axis=0)[:, None]
        enu[:, :2] += (gradient[:, :2] - gradient[:, 2:] * enu[:, :2] / enu[:, 2:].clip(0.1)) @ inverse
        radius = np.hypot(enu[:, 0], enu[:, 1])
        enu[:, :2] /= radius.clip(1)[:, None]
        enu[:, 2] = np.sqrt(1 - radius.clip(max=1) ** 2)
    return enu


def _aperture(enu_m: NDArray, frequency_hz: float) -> float:
    """The array's width in wavelengths."""
    return np.ptp(enu_m[:, :2], axis=0).max() * frequency_hz / SPEED_OF_LIGHT


def _from_peak(image: NDArray, unit: NDArray, enu_m: NDArray, frequency_hz: float) -> tuple[NDArray, float]:
    """The best direction and match of an (antenna, 1) unit signature, given its image."""
    size = len(image)
    north, west = pixel_offsets(size, 2 / size)[list(divmod(int(np.nanargmax(image)), size))]
    # Pixels fall short of the horizon, where most transmitters are, so it gets a search of its own.
    horizon = enu_direction(np.linspace(0, 360, 2 * size, endpoint=False), 0)
    starts = [
        [-west, north, np.sqrt(max(0, 1 - west**2 - north**2))],
        horizon[wave_matches(unit, steering(enu_m, frequency_hz, horizon)).argmax()],
    ]
    enu = refine_directions(unit, enu_m, frequency_hz, np.array(starts))
    matches = wave_matches(unit, steering(enu_m, frequency_hz, enu))
    return enu[matches.argmax()], float(matches.max())


def brightest_direction(signature: NDArray, enu_m: NDArray, frequency_hz: float) -> tuple[NDArray, float]:
    """The east-north-up direction of the plane wave that best matches a signature, and that match."""
    size = int(np.clip(16 * np.ceil(6 * _aperture(enu_m, frequency_hz) / 16), 64, 2048))
    unit = (signature / np.linalg.norm(signature))[:, None]
    return _from_peak(sky_image(unit @ unit.conj().T, enu_m, frequency_hz, size), unit, enu_m, frequency_hz)


def find_bearing(signature: NDArray, enu_m: NDArray, frequency_hz: float, size: int | None = None) -> Bearing:
    """The bearing of a calibrated (antenna, polarisation) signature."""
    common = np.linalg.svd(signature, full_matrices=False)[0][:, 0]
    aperture = _aperture(enu_m, frequency_hz)
    fine = int(np.clip(16 * np.ceil(aperture), *_SIZES))  # eight pixels to a beam
    power = len(common) * np.outer(common, common.conj())
    image = sky_image(power, enu_m, frequency_hz, fine)
    enu, match = _from_peak(image, common[:, None], enu_m, frequency_hz)

    # Of the antennas' arbitrary phases, all but one must line up by chance in one of the sky's beams.
    chance = max(2 * np.pi * aperture**2, 1) * max(1 - match, 0) ** ((len(common) - 1) / 2)
    rivals = pixel_directions(fine)[image > _RIVAL * np.nanmax(image)]
    spread = np.linalg.norm(rivals[:, :2] - enu[:2], axis=1).max(initial=0)
    status = UNMATCHED if chance > _CHANCE else AMBIGUOUS if spread * aperture > 1 else "ok"
    if size and size != fine:
        image = sky_image(power, enu_m, frequency_hz, size)
    return Bearing(enu, match, status, image)
