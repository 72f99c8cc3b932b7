"""What the cross hands say of swapped cables, once both feeds have their gains."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.calibrators import SkyModel
from lofarfa.calibration.gains import Gains
from lofarfa.factor.stacks import adjoint


def crossed_amplitudes(cross: NDArray, masks: NDArray, sky: SkyModel, other: Gains) -> NDArray[np.float64]:
    """(matrix, antenna) the gain with which each input of one feed sees the sky of the `other`.

    `cross` is their covariance with the other's inputs. It is a tenth or so, and 1 where cables are swapped.
    """
    weights = np.isfinite(cross) & ~masks & other.sound[:, None]
    signatures = sky.wavefronts * np.nan_to_num(other.gains).astype(np.complex64)[..., None]
    size = other.powers.max(axis=1, keepdims=True)
    model = (
        (sky.wavefronts * (other.powers / size).astype(np.float32)[:, None]) @ adjoint(signatures) * weights
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.abs(np.vecdot(model, np.where(weights, cross, 0))) / (size * np.vecdot(model, model).real)


def look_swapped(amplitudes: NDArray, crossed: NDArray) -> NDArray[np.bool_]:
    """(..., antenna) whether each live input sees mainly the other feed's sky, from (..., feed, antenna)."""
    absent = np.isnan(amplitudes + crossed)
    return (((crossed > 0.5) & (amplitudes < 0.5)) | absent).all(axis=-2) & ~absent.all(axis=-2)
