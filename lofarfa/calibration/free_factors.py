"""The free factors F, which take up interferers, and how many of them there are.

A factor that was either in the model or not would let noise decide between two solutions that are degrees
apart. So factors are shrunk instead. One has no power until the eigenvalue of the weighted residual reaches a
threshold, and then grows smoothly, until at twice the threshold it is the least-squares one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.stack import Stack
from lofarfa.factor.low_rank import factor_step, next_factor
from lofarfa.factor.rank import eigenvalue_threshold
from lofarfa.factor.stacks import applied, orthogonal, power

_FALSE_ALARM = 1e-3  # of the rank test
_WORTH_A_FACTOR = 1 / 8  # the share of the residual's variance at which a factor sets in
_NEGLIGIBLE = 0.03  # of the threshold: such a factor holds a thousandth of that share
_RIDGE = 0.1  # keeps a factor from growing on an antenna whose partners hardly hold it
_TINY = np.finfo(np.float32).tiny


@dataclass(frozen=True, eq=False)
class Shrinkage(Stack):
    """For one set of weights. Its methods take the (matrix,) weighted sum of squares as the `cost`.

    Attributes
    ----------
    slopes : (matrix,) the threshold over the root of the cost; zero if the number of factors is given
    mean_weights : (matrix,)
    """

    slopes: NDArray[np.float32]
    mean_weights: NDArray[np.float32]

    def _eigenvalues(self, factors: NDArray, cost: NDArray) -> tuple[NDArray, NDArray]:
        """(matrix, 1, factor) what each takes out of the weighted residual, and the threshold."""
        taken = power(factors).sum(axis=1, keepdims=True) * self.mean_weights[:, None, None]
        return taken, (self.slopes * np.sqrt(cost))[:, None, None]

    def step(self, factors: NDArray, weighted: NDArray, weights: NDArray, cost: NDArray) -> NDArray:
        """The Gauss–Newton step of orthogonal factors, from the weighted residual."""
        taken, threshold = self._eigenvalues(factors, cost)
        taken = np.maximum(taken, _NEGLIGIBLE * threshold + _TINY)
        left = np.maximum(threshold - taken / 2, 0)
        gradient = applied(weighted, factors.mT).mT - left * factors
        return factor_step(factors, gradient, weights, _RIDGE + left / taken)

    def another(
        self, weighted: NDArray, weights: NDArray, cost: NDArray
    ) -> tuple[NDArray, NDArray[np.bool_]]:
        """The (matrix, antenna, 1) factor to add, and where there is one."""
        candidate, threshold = next_factor(weighted, weights), self.slopes * np.sqrt(cost)
        shares = (2 - 2 * threshold / np.maximum(candidate.eigenvalue, threshold + _TINY)).clip(0, 1)
        return candidate.column * np.sqrt(shares)[:, None, None], shares > _NEGLIGIBLE

    def shares(self, factors: NDArray, cost: NDArray) -> NDArray[np.float32]:
        """(matrix, 1, factor) of the power that least squares would give each."""
        taken, threshold = self._eigenvalues(factors, cost)
        return taken / (np.maximum(taken, threshold + taken / 2) + _TINY)

    def without_faded(self, factors: NDArray, cost: NDArray) -> NDArray:
        """With zeros, at the end, for those that have shrunk to nothing."""
        taken, threshold = self._eigenvalues(factors := orthogonal(factors), cost)
        kept = taken > _NEGLIGIBLE * threshold
        return (factors * kept)[..., : kept.sum(axis=-1).max()]


def shrinkage(weights: NDArray, counts: NDArray, shrinks: NDArray | bool) -> Shrinkage:
    """For weights on so many (matrix,) samples."""
    means = weights.mean(axis=(1, 2))
    of_noise = eigenvalue_threshold(weights, 1 / counts, _FALSE_ALARM) ** 2 / (means + _TINY)
    # The cost includes what the factor would take out of it, which is no noise.
    slopes = np.sqrt(np.maximum(of_noise / (1 + of_noise), _WORTH_A_FACTOR) * means)
    return Shrinkage(slopes.astype(np.float32) * shrinks, means)
