"""Hermitian matrices that are zero outside a mask, in the layout that the mask makes cheapest.

Antennas that no chain of masked baselines joins, such as those of two stations, share no noise. Ψ then
falls into blocks, and so do its inverse and its products. Each layout holds a stack in one array, so that
sums and inner products need not know which it is.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import definite, stacks

_LEAST_BLOCK = 40  # antennas; smaller ones cost more in calls than they save


class Whole:
    """One block: (n, p, p). Loadings are (n, m, p) rows."""

    outer = staticmethod(stacks.outer)
    applied = staticmethod(stacks.applied)
    shortfall = staticmethod(definite.shortfall)
    whitened_rows = staticmethod(definite.whitened_rows)

    def each(self, function: Callable[..., object], *stacks: NDArray) -> None:
        """Call a function of (n, b, b) stacks on each block."""
        function(*stacks)

    def take(self, matrices: NDArray) -> NDArray:
        """From (n, p, p). It may be a view."""
        return matrices

    def dense(self, stack: NDArray) -> NDArray:
        return stack

    def adjoint(self, stack: NDArray) -> NDArray:
        return np.conjugate(stack.mT, order="C")

    def diagonal(self, p: int) -> tuple:
        """The index of each matrix's diagonal."""
        return slice(None), np.arange(p), np.arange(p)

    def inverse(self, stack: NDArray) -> tuple[NDArray, NDArray]:
        """And (n,) the log determinants, NaN for what is not positive definite."""
        out = np.empty_like(stack)
        return out, definite.inverse(stack, out)


class Diagonal:
    """Blocks of one antenna, as in classical factor analysis: (n, p)."""

    adjoint: Callable[..., NDArray] = np.conjugate

    def outer(self, rows: NDArray) -> NDArray:
        return np.vecdot(rows.mT, rows.mT)

    def applied(self, stack: NDArray, rows: NDArray) -> NDArray:
        return stack[:, None] * rows

    def shortfall(self, stack: NDArray, least: NDArray) -> NDArray:
        return (least - stack.real.min(axis=1)).clip(0)

    def whitened_rows(self, stack: NDArray, rows: NDArray) -> NDArray:
        return rows / np.sqrt(stack.real[:, None])

    def take(self, matrices: NDArray) -> NDArray:
        return matrices.diagonal(0, 1, 2).copy()

    def dense(self, stack: NDArray) -> NDArray:
        matrices = np.zeros((*stack.shape, stack.shape[1]), stack.dtype)
        stacks.diagonal(matrices)[...] = stack
        return matrices

    def diagonal(self, p: int) -> tuple:
        return (...,)

    def inverse(self, stack: NDArray) -> tuple[NDArray, NDArray]:
        return 1 / stack, np.log(stack.real).sum(axis=1)


class Blocks:
    """Several blocks, one after another: (n, Σ b²)."""

    def __init__(self, groups: list[NDArray]) -> None:
        self.groups, self.p = groups, sum(map(len, groups))
        self.ends = list(accumulate(len(group) ** 2 for group in groups))
        self.places = np.concatenate([(self.p * group[:, None] + group).ravel() for group in groups])
        self.order = np.concatenate(groups).argsort()
        self._diagonal = np.flatnonzero(self.places % (self.p + 1) == 0)[self.order]

    def _squares(self, stack: NDArray) -> list[NDArray]:
        sizes = zip(self.ends, map(len, self.groups), strict=True)
        return [stack[:, end - size**2 : end].reshape(-1, size, size) for end, size in sizes]

    def _by_rows(self, function: Callable[..., NDArray], stack: NDArray, rows: NDArray) -> NDArray:
        pairs = zip(self._squares(stack), self.groups, strict=True)
        parts = [function(square, rows.take(group, 2)) for square, group in pairs]
        return np.concatenate(parts, axis=2).take(self.order, 2)

    def outer(self, rows: NDArray) -> NDArray:
        out = np.empty((len(rows), self.ends[-1]), rows.dtype)
        for square, group in zip(self._squares(out), self.groups, strict=True):
            stacks.outer(rows.take(group, 2), square)
        return out

    def applied(self, stack: NDArray, rows: NDArray) -> NDArray:
        return self._by_rows(stacks.applied, stack, rows)

    def whitened_rows(self, stack: NDArray, rows: NDArray) -> NDArray:
        return self._by_rows(definite.whitened_rows, stack, rows)

    def each(self, function: Callable[..., object], *stacks: NDArray) -> None:
        for squares in zip(*map(self._squares, stacks), strict=True):
            function(*squares)

    def shortfall(self, stack: NDArray, least: NDArray) -> NDArray:
        return np.max([definite.shortfall(square, least) for square in self._squares(stack)], axis=0)

    def take(self, matrices: NDArray) -> NDArray:
        return matrices.reshape(-1, self.p**2).take(self.places, 1)

    def dense(self, stack: NDArray) -> NDArray:
        matrices = np.zeros((len(stack), self.p, self.p), stack.dtype)
        for matrix, values in zip(matrices, stack, strict=True):
            matrix.ravel()[self.places] = values
        return matrices

    def adjoint(self, stack: NDArray) -> NDArray:
        out = np.empty_like(stack)
        self.each(lambda square, result: np.conjugate(square.mT, result), stack, out)
        return out

    def diagonal(self, p: int) -> tuple:
        return slice(None), self._diagonal

    def inverse(self, stack: NDArray) -> tuple[NDArray, NDArray]:
        out = np.empty_like(stack)
        return out, np.sum(list(map(definite.inverse, self._squares(stack), self._squares(out))), axis=0)


Layout = Whole | Diagonal | Blocks


def layout_of(masks: NDArray) -> Layout:
    """One that holds all of these (n, p, p) symmetric masks, which are True on the diagonal."""
    mask = masks[0] if len(masks) == 1 else np.logical_or.reduce(masks)
    if np.count_nonzero(mask) == len(mask):
        return Diagonal()
    return Whole() if len(mask) < 2 * _LEAST_BLOCK else _layout(np.packbits(mask).tobytes(), len(mask))


@lru_cache(16)
def _layout(bits: bytes, p: int) -> Layout:
    mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=p * p).reshape(p, p).astype(bool)
    free, groups = np.ones(p, bool), [np.zeros(0, int)]
    while free.any():
        if min(len(groups[-1]), free.sum()) >= _LEAST_BLOCK:
            groups.append(np.zeros(0, int))
        reached = np.flatnonzero(free)[:1]
        while len(reached):
            free[reached], groups[-1] = False, np.concatenate((groups[-1], reached))
            reached = np.flatnonzero(mask[reached].any(axis=0) & free)
    return Whole() if len(groups) == 1 else Blocks([np.sort(group) for group in groups])
