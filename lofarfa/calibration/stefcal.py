"""StEFCal (Salvini & Wijnholds 2014): the gains g that minimise Σ W_ij |V_ij − g_i M_ij g_j*|².

The data V and the model M enter only through two products. Sums of those over times, channels or sources
give the gains that all of them share.
"""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import power


def unit(values: NDArray) -> NDArray:
    """The phases alone; zero stays zero."""
    sizes = np.abs(values)
    return values * (1 / (sizes + np.finfo(sizes.dtype).tiny))


def products(data: NDArray, model: NDArray, weights: NDArray) -> tuple[NDArray, NDArray]:
    """W V M* and W |M|², element by element, of (..., antenna, antenna) arrays that hold no NaN."""
    return data * (weights * model.conj()), weights * np.square(np.abs(model))


def information(squares: NDArray, gains: NDArray) -> NDArray:
    """(..., antenna) one over the variance of each complex gain, if the weights are inverse variances."""
    return np.matvec(squares, power(gains))


def stefcal(
    cross: NDArray,
    squares: NDArray,
    gains: NDArray,
    *,
    steps: int = 6,
    phase_only: bool = False,
    prior: NDArray | None = None,
    prior_weight: NDArray | float = 0.0,
) -> NDArray:
    """Iterate from (..., antenna) gains. An antenna without baselines keeps its gain, or takes the prior.

    Parameters
    ----------
    cross, squares : (..., antenna, antenna) from `products`, zero on the diagonal
    steps : an even number, since every second step is averaged with the one before
    phase_only : keep the amplitudes as they are
    prior, prior_weight : (..., antenna) gains to draw toward, and one over their variance
    """
    amplitudes = np.abs(gains)
    pull = 0 if prior is None else prior_weight * prior
    for step in range(steps):
        along = np.matvec(cross, gains) + pull
        if phase_only:
            new = np.where(along != 0, unit(along) * amplitudes, gains)
        else:
            curvature = information(squares, gains) + prior_weight
            new = np.divide(along, curvature, out=gains.astype(along.dtype), where=curvature > 0)
        gains = 0.5 * (new + gains) if step % 2 else new
    return unit(gains) * amplitudes if phase_only else gains
