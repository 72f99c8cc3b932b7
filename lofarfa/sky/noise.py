"""The noise model that all jobs share: the variance of each baseline's residual.

It is thermal noise, which is the same on all baselines of whitened data, plus confusion: the sky that no
model holds, which falls with the baseline's length. Weights, outliers, ranks and errors all follow from it.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import log

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.factor.robust import median
from lofarfa.sky.mask import distances_m

#: The chance that a sound sample is taken for an outlier.
OUTLIER_PROBABILITY = 1e-6
#: A sample is called corrupt only at 8σ: near the mask's edge the Galaxy is not Gaussian, and reaches 6σ.
CORRUPT_PROBABILITY = 1e-18
_RING_BASELINES = 96  # their median gives a variance to 15%
_MOST_RINGS = 16
_MOST_MEMBERS = 16 * _RING_BASELINES  # fix a level to 4%: jagged weights would raise far sidelobes


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise of a stack of matrices over the inputs of one feed or of both, X before Y.

    Attributes
    ----------
    levels : (..., feed, feed, ring) the whole variance, in rings of baselines of rising length
    rings : (antenna, antenna) the ring of each baseline
    """

    levels: NDArray[np.floating]
    rings: NDArray[np.intp]

    @cached_property
    def variance(self) -> NDArray[np.floating]:
        """(..., input, input) E|residual|²."""
        return self._spread(self.levels)

    def _spread(self, levels: NDArray) -> NDArray:
        n_inputs = levels.shape[-2] * len(self.rings)
        by_feed = levels.take(self.rings, axis=-1, mode="wrap")  # which spares the check of each index
        return by_feed.swapaxes(-2, -3).reshape(*levels.shape[:-3], n_inputs, n_inputs)

    def weights(self, present: NDArray) -> NDArray[np.floating]:
        """(..., input, input) inverse variances, and zero where a sample is not `present`."""
        return np.multiply(present, self._spread(1 / self.levels), dtype=self.levels.dtype)

    def outliers(self, residual: NDArray, probability: float = OUTLIER_PROBABILITY) -> NDArray[np.bool_]:
        """(..., input, input) the samples that noise reaches with less than that probability."""
        return np.abs(residual) > self._spread(np.sqrt(self.levels * outlier_level(probability)))


def outlier_level(probability: float = OUTLIER_PROBABILITY) -> float:
    """The |residual|² over the variance that complex Gaussian noise passes with that probability.

    The variance is itself a median of one ring, so the tail is Student's and not the exponential.
    """
    effective = _RING_BASELINES * log(2) ** 2  # a mean of so many is as good as that median
    return effective * (probability ** (-1 / effective) - 1)


def only(values: NDArray, chosen: NDArray[np.bool_]) -> NDArray:
    """Real values with NaN for the others, as `median` takes them. Far quicker than `np.where`."""
    ones = chosen.astype(values.dtype)
    with np.errstate(invalid="ignore"):
        return values * np.divide(ones, ones, out=ones)


@lru_cache(maxsize=4)
def _rings(positions: bytes, n_feeds: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """(feed, feed, ring, member) places in a flattened matrix, and the (antenna, antenna) ring of each."""
    lengths = distances_m(np.frombuffer(positions).reshape(-1, 3))
    n_antennas, most = len(lengths), _MOST_RINGS * _MOST_MEMBERS
    if n_antennas * (n_antennas - 1) // 2 <= most:
        first, second = np.triu_indices(n_antennas, 1)
    else:  # a sample that takes each antenna as often, with partners at all steps along the list
        first = np.arange(most) % n_antennas
        steps = 1 + (np.arange(most) * (5**0.5 - 1) / 2 % 1 * (n_antennas - 1)).astype(np.intp)
        first, second = np.sort([first, (first + steps) % n_antennas], axis=0)
    count = int(np.clip(len(first) // _RING_BASELINES, 1, _MOST_RINGS))
    members = np.argsort(lengths[first, second], kind="stable")[: len(first) - len(first) % count]
    row, column = first[members].reshape(count, -1), second[members].reshape(count, -1)
    rings = np.zeros(lengths.shape, np.uint8)
    for edge in lengths[row[1:, 0], column[1:, 0]]:
        rings += lengths >= edge
    starts = n_antennas * np.arange(n_feeds)
    rows, columns = starts[:, None, None, None] + row, starts[:, None, None] + column
    return rows * (n_feeds * n_antennas) + columns, rings.astype(np.intp)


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
    places, rings = _rings(np.ascontiguousarray(positions_m, float).tobytes(), n_feeds)

    def gather(matrices: NDArray) -> NDArray:
        return matrices.reshape(*matrices.shape[:-2], -1).take(places, axis=-1)

    sizes = only(np.abs(gather(residual)), gather(np.asarray(present)) != 0)
    levels = median(sizes, axis=-1) ** 2 / np.log(2, dtype=sizes.dtype)
    # A ring that the mask has all but emptied takes the level of the next longer one.
    if (few := np.isfinite(sizes).sum(axis=-1) < min(_RING_BASELINES, places.shape[-1]) // 8).any():
        count = places.shape[-2]
        if few[..., -1].any():
            usual = median(sizes.reshape(*sizes.shape[:-2], -1), axis=-1, keepdims=True) ** 2 / np.log(2)
            levels = np.concatenate([levels, usual.astype(levels.dtype)], axis=-1)
        longer = np.minimum.accumulate(np.where(few, count, np.arange(count))[..., ::-1], axis=-1)[..., ::-1]
        levels = np.take_along_axis(levels, longer, axis=-1)
    levels = np.fmax(levels, levels.swapaxes(-2, -3)) if n_feeds > 1 else levels
    thermal = np.broadcast_to(1 / np.asarray(n_samples, float), stack).astype(sizes.dtype)
    least = np.maximum(thermal, np.finfo(sizes.dtype).tiny ** 0.5)
    return Noise(np.fmax(levels, least[..., None, None, None]), rings)
