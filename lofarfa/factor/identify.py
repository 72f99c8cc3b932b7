"""How many factors a mask leaves room for."""

from math import sqrt
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import diagonal

Count = TypeVar("Count", int, NDArray)


def degrees_of_freedom(mask: NDArray, n_factors: int, *, real: bool = False) -> int:
    """Measured numbers less free parameters. A fit needs more than none.

    With k masked pairs, s = (p − m)² − p − 2k for complex data and s = ((p − m)² − p − m)/2 − k
    for real data.

    Parameters
    ----------
    mask : (p, p) bool
        True where the noise covariance is free. The diagonal always is.
    n_factors : int
        m.
    """
    return freedom(len(mask), int(unmasked(mask).sum()), n_factors, real)


def unmasked(mask: NDArray) -> NDArray:
    """(..., p, p) bool: the pairs that only the factors explain. Symmetric, and False on the diagonal."""
    mask = np.asarray(mask, bool)
    either = mask | mask.mT
    diagonal(either)[...] = True
    return ~either


def freedom(p: int, entries: Count, m: int, real: bool) -> Count:
    """The degrees of freedom of m factors fitted to so many entries, counting both triangles."""
    return entries // 2 - p * m + m * (m - 1) // 2 if real else entries - 2 * p * m + m * m


def max_factors(partners: NDArray, *, real: bool = False) -> int:
    """The largest order with positive degrees of freedom that determines every antenna's loadings.

    Parameters
    ----------
    partners : (p,) int
        Each antenna's number of measured, unmasked baselines. Its m loadings need m of them.
    """
    if not len(partners):
        return 0
    counts = partners.tolist()
    p, entries = len(counts), int(sum(counts))
    # The smaller root of the degrees of freedom, a quadratic in m; the loop settles the rounding.
    half = p + 0.5 * real
    m = min(int(half - sqrt(half * half - entries)) + 1, int(min(counts)))
    while m > 0 and freedom(p, entries, m, real) <= 0:
        m -= 1
    return m
