"""Putting rows, of one baseline each, into Hermitian matrices."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray


def picked(values: NDArray, products: Sequence[int]) -> NDArray:
    """A copy of `values[..., products]`, and far quicker than that."""
    return values.take(products, axis=-1, mode="clip")


class MatrixScatter:
    """Matrices of a shape (time, channel, product, antenna, antenna), in which each row has its own place.

    `mirrored` gives, for each product, the one whose transpose is its conjugate.
    """

    def __init__(self, shape: tuple[int, ...], mirrored: list[int]) -> None:
        self.shape, self.count, self.mirrored = shape, shape[-1], mirrored
        self.covariance = np.full(np.prod(shape), np.nan, np.complex64)
        self.weights: NDArray | None = None  # made only once the weights turn out to differ
        self.common_weight: NDArray | None = None
        self.filled, self.present = np.zeros((2, *shape[:2]))
        self.planes = np.arange(shape[1] * shape[2]).reshape(shape[1:3]) * self.count**2
        self.mirrored_planes = self.planes[:, mirrored]
        self._taken = np.zeros(shape[0] * self.count**2, bool)  # by time and baseline

    def add(
        self, time: NDArray, first: NDArray, second: NDArray, values: NDArray, weights: NDArray, good: NDArray
    ) -> bool:
        """Take (row, channel, product) values, their weights and the share of each that was not flagged.

        The last two may be one number for all. Returns False, and gives up, if a row's place is taken.
        """
        if not self._claim(time, first, second):
            return False
        self._put_rows(time, first, second, values, weights)
        # Rows of one time mostly come together, so they are summed run by run.
        starts = np.append(0, np.flatnonzero(time[1:] != time[:-1]) + 1)
        if good.ndim:
            best = reduce(np.maximum, good.T).T
            sums = [np.add.reduceat(share, starts, dtype=float) for share in (best, best > 0)]
        else:
            sums = [np.diff(starts, append=len(time))[:, None]] * 2
        np.add.at(self.filled, time[starts], sums[0])
        np.add.at(self.present, time[starts], sums[1])
        return True

    def _claim(self, time: NDArray, first: NDArray, second: NDArray) -> bool:
        places = (time * self.count + np.minimum(first, second)) * self.count + np.maximum(first, second)
        span = self._taken[places.min() : places.max() + 1]
        before = np.count_nonzero(span)
        self._taken[places] = True
        return bool(np.count_nonzero(span) - before == len(places))

    def _put_rows(
        self, time: NDArray, first: NDArray, second: NDArray, values: NDArray, weights: NDArray
    ) -> None:
        origin = time * (self.covariance.size // self.shape[0])
        there = self.planes.reshape(-1, 1) + (origin + first * self.count + second)
        back = self.mirrored_planes.reshape(-1, 1) + (origin + second * self.count + first)
        values = values.transpose(1, 2, 0).reshape(self.planes.size, -1)
        self._put(there, back, values, weights.reshape(-1, self.planes.size).T if weights.ndim else weights)

    def _put(self, there: NDArray, back: NDArray, values: NDArray, weights: NDArray) -> None:
        self.covariance[back] = values.conj()
        self.covariance[there] = values
        if (own := self._weights_for(weights)) is not None:
            own[there] = own[back] = weights

    def _weights_for(self, weights: NDArray) -> NDArray | None:
        """The array that is to hold them, unless they are one number, and the same as all before."""
        if self.weights is None and weights.ndim == 0 and self.common_weight in (None, weights):
            self.common_weight = weights
        elif self.weights is None:
            self.weights = np.full(self.covariance.size, self.common_weight or 0, np.float32)
        return self.weights

    def _shaped(self, flat: NDArray) -> NDArray:
        return flat.reshape(self.shape)

    def result(self) -> tuple[NDArray, NDArray, NDArray]:
        """What `Chunk._read` gives."""
        if self.weights is None:
            weights = np.full((*self.shape[:2], 1, 1, 1), self.common_weight or 1)
        else:
            weights = self._shaped(self.weights)
        return self._shaped(self.covariance), weights, self.filled / self.present.clip(1)


class BaselineMatrices(MatrixScatter):
    """The same, but with each baseline's channels together in memory: far quicker to make rows of again."""

    def _put_rows(
        self, time: NDArray, first: NDArray, second: NDArray, values: NDArray, weights: NDArray
    ) -> None:
        by_baseline = self._shaped(self.covariance).transpose(0, 3, 4, 1, 2)
        mirror = picked(values, self.mirrored)
        by_baseline[time, second, first] = np.conjugate(mirror, out=mirror)
        by_baseline[time, first, second] = values
        if (own := self._weights_for(weights)) is not None:
            by_baseline = self._shaped(own).transpose(0, 3, 4, 1, 2)
            by_baseline[time, second, first] = picked(weights, self.mirrored) if weights.ndim else weights
            by_baseline[time, first, second] = weights

    def _shaped(self, flat: NDArray) -> NDArray:
        return flat.reshape(self.shape[0], *self.shape[3:], *self.shape[1:3]).transpose(0, 3, 4, 1, 2)


class MeanMatrices(MatrixScatter):
    """The same, where rows may share a place: it gets the weighted mean of those that are usable."""

    weights: NDArray

    def __init__(self, shape: tuple[int, ...], mirrored: list[int]) -> None:
        super().__init__(shape, mirrored)
        self.covariance[:], self.weights = 0, np.zeros(self.covariance.size, np.float32)

    def _claim(self, time: NDArray, first: NDArray, second: NDArray) -> bool:
        return True

    def _put(self, there: NDArray, back: NDArray, values: NDArray, weights: NDArray) -> None:
        weights = np.broadcast_to(weights, values.shape)
        weighted = np.where(weights > 0, values * weights, 0)
        for places, own, share in ((there, weighted, 1), (back, weighted.conj(), there != back)):
            np.add.at(self.covariance, places, own * share)
            np.add.at(self.weights, places, weights * share)

    def result(self) -> tuple[NDArray, NDArray, NDArray]:
        with np.errstate(invalid="ignore"):
            self.covariance /= self.weights
        return super().result()
