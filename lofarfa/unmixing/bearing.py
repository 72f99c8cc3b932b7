"""Where signatures come from: their sky images and directions, and whether those can be believed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.imager import pixel_directions, sky_image
from lofarfa.sky.wavefront import aperture_wavelengths, best_plane_wave

UNMATCHED, AMBIGUOUS = "unmatched", "ambiguous"
_GRATING_LOBE = 0.85  # of the peak: errors of the gains can make such a lobe the highest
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
    aperture = aperture_wavelengths(enu_m, frequency_hz)
    fine = int(np.clip(16 * np.ceil(aperture), *_SIZES))  # eight pixels to a beam
    power = len(common) * np.outer(common, common.conj())
    image = sky_image(power, enu_m, frequency_hz, fine)
    wave = best_plane_wave(common, enu_m, frequency_hz)
    lobes = pixel_directions(fine)[image > _GRATING_LOBE * np.nanmax(image)]
    spread = np.linalg.norm(lobes[:, :2] - wave.enu[:2], axis=1).max(initial=0)
    status = UNMATCHED if not wave.found else AMBIGUOUS if spread * aperture > 1 else "ok"
    if size and size != fine:
        image = sky_image(power, enu_m, frequency_hz, size)
    return Bearing(wave.enu, wave.match, status, image)
