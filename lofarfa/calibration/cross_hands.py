"""What the cross hands say of swapped cables, once both feeds have their gains."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.gains import Gains
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import adjoint


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def crossed_amplitudes(
    cross: NDArray, masks: NDArray, wavefronts: NDArray, other: Gains
) -> NDArray[np.float64]:
    """(matrix, antenna) the gain with which each input of one feed sees the sky of the `other`.

    `cross` is their covariance with the other's inputs. It is a tenth or so, and 1 where cables are swapped.
    """
    weights = ~masks & other.sound[:, None]
    if not np.isfinite(cross.sum()):
        weights &= (present := np.isfinite(cross))
        cross = np.where(present, cross, 0)
    signatures = wavefronts * np.where(other.sound, other.gains, 0).astype(np.complex64)[..., None]
    size = other.powers.max(axis=1, keepdims=True)
    model = (wavefronts * (other.powers / size).astype(np.float32)[:, None]) @ adjoint(signatures)
    model *= weights
    return np.abs(np.vecdot(model, cross)) / (size * np.vecdot(model, model).real)


def look_swapped(amplitudes: NDArray, crossed: NDArray) -> NDArray[np.bool_]:
    """(..., antenna) whether each live input sees mainly the other feed's sky, from (..., feed, antenna)."""
    absent = np.isnan(amplitudes + crossed)
    swapped = (((crossed > 0.5) & (amplitudes < 0.5)) | absent).all(axis=-2) & ~absent.all(axis=-2)
    # The beam polarises low calibrators, so that a swapped input keeps much of its gain. Both feeds together
    # still tell, as long as the typical antenna sees less than half of the other feed's sky.
    telling = median(crossed.prod(axis=-2), axis=-1, keepdims=True) < 0.5**2
    return swapped | (telling & (crossed > np.maximum(amplitudes, 0.5)).all(axis=-2))
