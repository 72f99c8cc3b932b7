"""The noise model that all jobs share: the variance of each baseline's residual.

It is thermal noise, which is the same on all baselines of whitened data, plus confusion: the sky that no
model holds, which falls with the baseline's length. Weights, outliers, ranks and errors all follow from it.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.factor.robust import median

#: The chance that a sound sample is taken for an outlier.
OUTLIER_PROBABILITY = 1e-6
_RING_BASELINES = 96  # their median gives a variance to 15%
_MOST_RINGS = 16


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise of a stack of matrices over the inputs of one feed or of both, X before Y.

    Attributes
    ----------
    thermal : (...) the variance that the number of samples gives
    levels : (..., feed, feed, ring) the whole variance, in rings of baselines of rising length
    rings : (antenna, antenna) the ring of each baseline
    """

    thermal: NDArray[np.floating]
    levels: NDArray[np.floating]
    rings: NDArray[np.intp]

    @cached_property
    def variance(self) -> NDArray[np.floating]:
        """(..., input, input) E|residual|²."""
        n_inputs = self.levels.shape[-2] * len(self.rings)
        by_feed = self.levels.take(self.rings, axis=-1)
        return by_feed.swapaxes(-2, -3).reshape(*self.levels.shape[:-3], n_inputs, n_inputs)

    @property
    def confusion(self) -> NDArray[np.floating]:
        """(..., input, input) the part of the variance that averaging over seconds does not lower."""
        return self.variance - self.thermal[..., None, None]

    def weights(self, present: NDArray) -> NDArray[np.floating]:
        """(..., input, input) inverse variances, and zero where a sample is not `present`."""
        return np.divide(present, self.variance, dtype=self.levels.dtype)

    def outliers(self, residual: NDArray, probability: float = OUTLIER_PROBABILITY) -> NDArray[np.bool_]:
        """(..., input, input) the samples that noise reaches with less than that probability."""
        return np.abs(residual) > np.sqrt(self.variance * outlier_level(probability))


def outlier_level(probability: float = OUTLIER_PROBABILITY) -> float:
    """The |residual|² over the variance that complex Gaussian noise passes with that probability.

    The variance is itself a median of one ring, so the tail is Student's and not the exponential.
    """
    effective = _RING_BASELINES * np.log(2) ** 2  # a mean of so many is as good as that median
    return float(effective * (probability ** (-1 / effective) - 1))


@lru_cache(maxsize=8)
def _rings(positions: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """(ring, member) places of baselines in a flattened matrix, and the (antenna, antenna) ring of each."""
    positions_m = np.frombuffer(positions).reshape(-1, 3)
    first, second = np.triu_indices(len(positions_m), 1)
    order = np.argsort(np.linalg.norm(positions_m[first] - positions_m[second], axis=1), kind="stable")
    count = int(np.clip(len(order) // _RING_BASELINES, 1, _MOST_RINGS))
    size = len(order) // count
    rings = np.zeros((len(positions_m),) * 2, np.intp)
    rings[first[order], second[order]] = np.minimum(np.arange(len(order)) // size, count - 1)
    members = (first * len(positions_m) + second)[order[: count * size]].reshape(count, size)
    # A few hundred baselines fix a ring's level as well as any use needs.
    return members[:, :: max(1, size // (4 * _RING_BASELINES))], rings + rings.T


def fit_noise(residual: NDArray, present: NDArray, positions_m: NDArray, n_samples: ArrayLike) -> Noise:
    """Measure the noise in what a model leaves of whitened data. Outliers do not move it.

    Parameters
    ----------
    residual : (..., input, input), Hermitian, over one feed's inputs or both feeds'
    present : broadcasts to it; nonzero on the samples to use
    positions_m : (antenna, 3)
    n_samples : (...) bandwidth × time. No variance is below its inverse. Give infinity where the data
        could not be whitened with their autocorrelations.
    """
    n_antennas, stack = len(positions_m), residual.shape[:-2]
    n_feeds = residual.shape[-1] // n_antennas
    members, rings = _rings(np.ascontiguousarray(positions_m, float).tobytes())
    row, column = np.divmod(members, n_antennas)
    starts = n_antennas * np.arange(n_feeds)
    places = (starts[:, None, None, None] + row) * residual.shape[-1] + starts[:, None, None] + column

    def gather(matrices: NDArray) -> NDArray:
        return matrices.reshape(*matrices.shape[:-2], -1).take(places, axis=-1)

    sizes = np.where(gather(np.asarray(present)) != 0, np.abs(gather(residual)), np.nan)
    levels = median(sizes, axis=-1) ** 2 / np.log(2, dtype=sizes.dtype)
    # A ring that the mask has all but emptied takes the level of the next longer one.
    few = np.isfinite(sizes).sum(axis=-1) < min(_RING_BASELINES, members.shape[1]) // 8
    usual = (
        median(sizes.reshape(*sizes.shape[:-2], -1), axis=-1) ** 2 / np.log(2) if few[..., -1].any() else 0
    )
    for ring in reversed(range(len(members)) if few.any() else ()):
        usual = levels[..., ring] = np.where(few[..., ring], usual, levels[..., ring])
    levels = np.fmax(levels, levels.swapaxes(-2, -3)) if n_feeds > 1 else levels
    thermal = np.broadcast_to(1 / np.asarray(n_samples, float), stack).astype(sizes.dtype)
    least = np.maximum(thermal, np.finfo(sizes.dtype).tiny ** 0.5)
    return Noise(thermal, np.fmax(levels, least[..., None, None, None]), rings)
