"""Taking the beam out: Stokes parameters in the IAU's frame, from apparent XX, YY, Re XY and Im XY."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import diagonal
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.beam import beam_name, element_beam
from lofarfa.sky.predict import stokes_to_brightness

#: The sine of the elevation below which station data show fluxes that are off by a factor of 2.
LOWEST_TRUSTED = np.sin(np.radians(28))
#: Below this one, the beam is not divided out of images, and Q, U and V are not solved for.
LOWEST_CORRECTED = np.sin(np.radians(10))
_WEAKEST_TRUSTED = 0.1  # of the zenith's response: less is a sidelobe of a beamformer
#: The beam's standard errors in I, Q, U and V, over I, high in the sky. LOFAR's are measured.
_LOFAR_ERRORS = np.array([0.05, 0.06, 0.06, 0.03])
_OTHER_ERRORS = np.array([0.2, 0.15, 0.15, 0.06])
_UNTRUSTED_ERRORS = np.array([0.5, 0.3, 0.3, 0.15])


def mueller(array: AntennaArray, directions_enu: NDArray, frequency_hz: float) -> NDArray[np.float64]:
    """(..., 4, 4) the maps from I, Q, U and V to apparent XX, YY, Re XY and Im XY."""
    jones = element_beam(array, directions_enu, frequency_hz)
    products = jones[..., [0, 1, 0], :, None] * jones[..., [0, 1, 1], None, :].conj()
    rows = products.reshape(*products.shape[:-2], 4) @ stokes_to_brightness(np.eye(4)).reshape(4, 4).T
    return np.concatenate([rows.real, rows[..., 2:, :].imag], axis=-2)


@dataclass(frozen=True, eq=False)
class Beam:
    """The element beam toward some directions.

    Attributes
    ----------
    mueller : (..., 4, 4)
    trusted : (...) whether it is good enough for a flux to be published
    errors : (..., 4) what its errors add to I, Q, U and V, as fractions of I
    corrects : (...) whether it can be inverted for Q, U and V
    """

    mueller: NDArray[np.float64]
    trusted: NDArray[np.bool_]
    errors: NDArray[np.float64]
    corrects: NDArray[np.bool_]


def beam_toward(array: AntennaArray, directions_enu: NDArray, frequency_hz: float) -> Beam:
    matrices, up = mueller(array, directions_enu, frequency_hz), directions_enu[..., 2]
    gains = matrices[..., :2, 0].mean(axis=-1)
    trusted = (up > LOWEST_TRUSTED) & (gains > _WEAKEST_TRUSTED) & (not array.unknown_beam)
    errors = _LOFAR_ERRORS if beam_name(array, frequency_hz).startswith("Hamaker") else _OTHER_ERRORS
    corrects = (up > LOWEST_CORRECTED) & (gains > 0)
    return Beam(matrices, trusted, np.where(trusted[..., None], errors, _UNTRUSTED_ERRORS), corrects)


def feed_beam(feed_mueller: NDArray, shape: tuple[int, ...]) -> Beam:
    """Where the beam is not known: the same (4, 4) matrix toward so many directions, never trusted."""
    return Beam(
        np.broadcast_to(feed_mueller, (*shape, 4, 4)),
        np.zeros(shape, bool),
        np.zeros((*shape, 4)),
        np.ones(shape, bool),
    )


@dataclass(frozen=True, eq=False)
class Stokes:
    """(..., 4) I, Q, U and V, NaN where unknown, with standard errors from the fit alone and in all."""

    values: NDArray[np.float64]
    fit_errors: NDArray[np.float64]
    errors: NDArray[np.float64]


@np.errstate(invalid="ignore", divide="ignore")
def to_stokes(
    apparent: NDArray, covariance: NDArray, beam: Beam, scale_error: NDArray | float = 0.0
) -> Stokes:
    """Of (..., 4) apparent values and their (..., 4, 4) covariance, with a flux scale's fractional error.

    Where some of the four are NaN, I is that of an unpolarised source in the parallel hands.
    """
    known = np.isfinite(apparent)
    whole = (known.all(axis=-1) & beam.corrects)[..., None, None]
    hands = known & (np.arange(4) < 2)
    gains = (beam.mueller[..., 0] * hands).sum(axis=-1, keepdims=True)
    inverse = np.full((*apparent.shape, 4), np.nan)
    inverse[..., 0, :] = hands / np.where(gains > 0, gains, np.nan)
    if whole.any():
        inverse = np.where(whole, np.linalg.inv(np.where(whole, beam.mueller, np.eye(4))), inverse)
    values = (inverse @ np.nan_to_num(apparent)[..., None])[..., 0]
    variances = diagonal(inverse @ np.nan_to_num(covariance) @ inverse.mT).clip(0)
    systematic = (values[..., :1] * beam.errors) ** 2 + (values * np.expand_dims(scale_error, -1)) ** 2
    return Stokes(values, np.sqrt(variances), np.sqrt(variances + systematic))
