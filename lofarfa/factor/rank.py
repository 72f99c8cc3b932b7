"""The rank test: could noise alone have given so great an eigenvalue?

The matrix tested is W ⊙ E, where the entries of E are independent noise of variance σ²/W. So W is 0 or 1
for a mask, and may be any inverse variance if σ² is 1. The greatest eigenvalue then follows the Tracy–Widom
law, here in the form of Chiani's shifted gamma distribution, whose far tail errs on the careful side.
"""

from functools import lru_cache
from math import sqrt
from statistics import NormalDist
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Size = TypeVar("Size", float, NDArray)
#: Shape, scale and shift of that gamma distribution, for real and for complex matrices.
_GAMMA = {True: (46.446, 0.186054, 9.84801), False: (79.6595, 0.101037, 9.81961)}


def eigenvalue_threshold(
    weights: NDArray, variance: ArrayLike, probability: float, *, real: bool = False
) -> NDArray:
    """(...) the eigenvalue of W ⊙ E that noise exceeds with this probability.

    Parameters
    ----------
    weights : (..., p, p)
    variance : (...)
        σ², the mean of |E|² on a baseline of weight 1. It is 1/N for a whitened matrix of N samples.
    """
    unit, size = _spectrum(weights)
    return np.sqrt(variance) * unit * edge(size, probability, real=real)


def edge(size: Size, probability: float, *, real: bool = False) -> Size:
    """What the greatest eigenvalue of a full matrix of noise exceeds with this probability, over σ √size."""
    return 2 + _tracy_widom(probability, real) * size ** (-2 / 3)


@lru_cache
def _tracy_widom(probability: float, real: bool) -> float:
    shape, scale, shift = _GAMMA[real]
    normal = -NormalDist().inv_cdf(probability)
    return (
        scale * shape * (1 - 1 / (9 * shape) + normal / sqrt(9 * shape)) ** 3 - shift
    )  # Wilson and Hilferty


def variance_from_least(least: NDArray, weights: NDArray) -> NDArray:
    """(...) the σ² that would give this most negative eigenvalue. Sources add only positive ones."""
    unit, size = _spectrum(weights)
    return (least / (unit * edge(size, 0.5))) ** 2


def _spectrum(weights: NDArray) -> tuple[NDArray, NDArray]:
    """Half the edge of the noise's spectrum for σ = 1, and the size of a full matrix that scatters alike.

    With row sums r the edge is 2 √(Σr³/Σr²), to second order in their differences.
    """
    rows = weights.sum(axis=-1, dtype=float) + 1e-100
    squares = np.vecdot(rows, rows)
    return np.sqrt(np.vecdot(rows, rows * rows) / squares), np.maximum(rows.sum(axis=-1) ** 2 / squares, 2)
