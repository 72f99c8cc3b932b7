"""Small operations on stacks of matrices."""

from math import prod

import numpy as np
from numpy.typing import NDArray


def adjoint(matrices: NDArray) -> NDArray:
    """The conjugate transpose of each matrix."""
    return matrices.conj().mT


def power(values: NDArray) -> NDArray:
    """|values|²."""
    return (values * values.conj()).real


def orthogonal(loadings: NDArray) -> NDArray:
    """The same F Fᴴ, from (..., p, m) orthogonal columns of falling length."""
    if loadings.shape[-1] < 2:
        return loadings
    precise = loadings.astype(np.result_type(loadings, float), copy=False)  # the product squares the range
    return (precise @ np.linalg.eigh(-adjoint(precise) @ precise)[1]).astype(loadings.dtype, copy=False)


def diagonal(matrices: NDArray) -> NDArray:
    """(..., p) a writable view of each diagonal."""
    return np.einsum("...ii->...i", matrices)


def as_stack(matrices: NDArray) -> NDArray:
    """(..., rows, columns) with exactly one leading axis."""
    return matrices.reshape(prod(matrices.shape[:-2]), *matrices.shape[-2:])


def stacked_weights(weights: NDArray, data: NDArray) -> NDArray:
    """Real weights for `as_stack(data)`, in its precision: (n, p, p), or (1, p, p) if all share them."""
    weights = weights.astype(data.real.dtype, copy=False)
    if weights.shape != data.shape and weights.size > data.shape[-1] ** 2:
        weights = np.broadcast_to(weights, data.shape)
    return as_stack(weights)


def select(stack: NDArray, which: NDArray) -> NDArray:
    """Some members of a stack. A stack of one is shared by all, and stays whole."""
    return stack if len(stack) == 1 else stack[which]


def real_view(stack: NDArray) -> NDArray:
    """(n, number) each member as a real vector, so that `vecdot` is the real inner product."""
    return np.ascontiguousarray(stack).reshape(len(stack), prod(stack.shape[1:])).view(stack.real.dtype)
