"""Putting rows, of one baseline each, into Hermitian matrices."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray


class Matrices:
    """Matrices of a shape (time, channel, product, antenna, antenna), in which each row has its own place.

    `mirrored` gives, for each product, the one whose transpose is its conjugate.
    """

    def __init__(self, shape: tuple[int, ...], mirrored: list[int]) -> None:
        self.shape, self.count = shape, shape[-1]
        self.covariance = np.full(np.prod(shape), np.nan, np.complex64)
        self.weights: NDArray | None = None  # made only once the weights turn out to differ
        self.common_weight: NDArray | None = None
        self.filled, self.present = np.zeros((2, *shape[:2]))
        self.planes = np.arange(shape[1] * shape[2]).reshape(shape[1:3]) * self.count**2
        self.mirrored_planes = self.planes[:, mirrored]
        self._rows = np.zeros(
            shape[0] * self.count**2, np.int32
        )  # for each baseline and time, its row from 1

    def add(
        self, time: NDArray, first: NDArray, second: NDArray, values: NDArray, weights: NDArray, good: NDArray
    ) -> bool:
        """Take (row, channel, product) values, their weights and the share of each that was not flagged.

        The last two may be one number for all. Returns False, and gives up, if a row's place is taken.
        """
        if not self._claim(time, first, second):
            return False
        origin = time * (self.covariance.size // self.shape[0])
        there = self.planes.reshape(-1, 1) + (origin + first * self.count + second)
        back = self.mirrored_planes.reshape(-1, 1) + (origin + second * self.count + first)
        values = values.transpose(1, 2, 0).reshape(self.planes.size, -1)
        self._put(there, back, values, weights.reshape(-1, self.planes.size).T if weights.ndim else weights)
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
        were_free, numbers = not self._rows[places].any(), np.arange(1, len(places) + 1, dtype=np.int32)
        self._rows[places] = numbers
        return were_free and bool((self._rows[places] == numbers).all())

    def _put(self, there: NDArray, back: NDArray, values: NDArray, weights: NDArray) -> None:
        self.covariance[back] = values.conj()
        self.covariance[there] = values
        if self.weights is None and weights.ndim == 0 and self.common_weight in (None, weights):
            self.common_weight = weights
            return
        if self.weights is None:
            self.weights = np.full(self.covariance.size, self.common_weight or 0, np.float32)
        self.weights[there] = self.weights[back] = weights

    def result(self) -> tuple[NDArray, NDArray, NDArray]:
        """What `Chunk._read` gives."""
        if self.weights is None:
            weights = np.full((*self.shape[:2], 1, 1, 1), self.common_weight or 1)
        else:
            weights = self.weights.reshape(self.shape)
        return self.covariance.reshape(self.shape), weights, self.filled / self.present.clip(1)


class MeanMatrices(Matrices):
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
