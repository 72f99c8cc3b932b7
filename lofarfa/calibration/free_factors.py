"""The free factors F, which take up interferers, and how many of them there are.

A factor that was either in the model or not would let noise decide between two solutions that are degrees
apart. So factors are shrunk instead. One has no power until the eigenvalue of the weighted residual reaches a
threshold, and then grows smoothly, until far above that threshold it is the least-squares one.
"""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.low_rank import factor_step, next_factor
from lofarfa.factor.rank import eigenvalue_threshold
from lofarfa.factor.stacks import orthogonal, power

_FALSE_ALARM = 1e-3  # of the rank test
_WORTH_A_FACTOR = 1 / 8  # the share of the residual's variance at which a factor sets in
_NEGLIGIBLE = 0.03  # of the threshold: such a factor holds a thousandth of that share
_RIDGE = 0.1  # keeps a factor from growing on an antenna whose partners hardly hold it


def shrinkage(weights: NDArray) -> NDArray[np.float32]:
    """(matrix,) the threshold, over the root of the residual's weighted sum of squares."""
    of_noise = eigenvalue_threshold(weights, 1 / np.count_nonzero(weights, axis=(1, 2)), _FALSE_ALARM)
    return np.maximum(of_noise, np.sqrt(_WORTH_A_FACTOR * weights.mean(axis=(1, 2)))).astype(np.float32)


def _eigenvalues(factors: NDArray, weights: NDArray) -> NDArray[np.float32]:
    """(matrix, 1, factor) what each takes out of the weighted residual."""
    return power(factors).sum(axis=1, keepdims=True) * weights.mean(axis=(1, 2), keepdims=True)


def stepped(factors: NDArray, weighted: NDArray, weights: NDArray, thresholds: NDArray) -> NDArray:
    """The Gauss–Newton step of orthogonal factors, from the weighted residual and (matrix,) thresholds."""
    threshold = thresholds[:, None, None]
    taken = np.maximum(_eigenvalues(factors, weights), _NEGLIGIBLE * threshold + np.finfo(np.float32).tiny)
    left = (threshold - taken / 2).clip(0)
    return factor_step(factors, weighted @ factors - left * factors, weights, _RIDGE + left / taken)


def another(weighted: NDArray, weights: NDArray, thresholds: NDArray) -> tuple[NDArray, NDArray[np.bool_]]:
    """The (matrix, antenna, 1) factor to add, and where there is one."""
    candidate = next_factor(weighted, weights)
    shares = 1 - (thresholds / candidate.eigenvalue.clip(thresholds + np.finfo(np.float32).tiny)) ** 2
    return candidate.column * np.sqrt(shares)[:, None, None], shares > _NEGLIGIBLE


def without_faded(factors: NDArray, weights: NDArray, thresholds: NDArray) -> NDArray:
    """With zeros, at the end, for those that have shrunk to nothing."""
    factors = orthogonal(factors)
    kept = _eigenvalues(factors, weights) > _NEGLIGIBLE * thresholds[:, None, None]
    return (factors * kept)[..., : kept.sum(axis=-1).max()]
