"""Where signatures come from: their sky images and directions, and whether those can be believed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.frames import SPEED_OF_LIGHT, steering
from lofarfa.sky.imager import pixel_directions, sky_image
from lofarfa.sky.naming import refine_directions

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


def find_bearing(signature: NDArray, enu_m: NDArray, frequency_hz: float, size: int | None = None) -> Bearing:
    """The bearing of a calibrated (antenna, polarisation) signature."""
    common = np.linalg.svd(signature, full_matrices=False)[0][:, 0]
    aperture = np.ptp(enu_m[:, :2], axis=0).max() * frequency_hz / SPEED_OF_LIGHT
    fine = int(np.clip(16 * np.ceil(aperture), *_SIZES))  # eight pixels to a beam
    power = len(common) * np.outer(common, common.conj())
    image = sky_image(power, enu_m, frequency_hz, fine)
    # The search starts from this fine image, since coarse pixels stop short of sources on the horizon.
    pixels = pixel_directions(fine)
    start = np.nan_to_num(pixels.reshape(-1, 3)[[np.nanargmax(image)]])
    (enu,) = refine_directions(common[:, None], enu_m, frequency_hz, start)
    match = float(np.abs(common.conj() @ steering(enu_m, frequency_hz, enu[None])[:, 0]) ** 2 / len(common))

    # Of the antennas' arbitrary phases, all but one must line up by chance in one of the sky's beams.
    chance = max(2 * np.pi * aperture**2, 1) * max(1 - match, 0) ** ((len(common) - 1) / 2)
    rivals = pixels[image > _RIVAL * np.nanmax(image)]
    spread = np.linalg.norm(rivals[:, :2] - enu[:2], axis=1).max(initial=0)
    status = UNMATCHED if chance > _CHANCE else AMBIGUOUS if spread * aperture > 1 else "ok"
    if size not in (None, fine):
        image = sky_image(power, enu_m, frequency_hz, size or fine)
    return Bearing(enu, match, status, image)
