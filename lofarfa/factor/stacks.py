"""Small operations on stacks of matrices."""

from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Record = TypeVar("Record", bound=tuple)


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
    precise = loadings.astype(np.promote_types(loadings.dtype, float), copy=False)  # FᴴF squares the range
    return (precise @ np.linalg.eigh(adjoint(precise) @ precise)[1][..., ::-1].copy()).astype(
        loadings.dtype, copy=False
    )


def diagonal(matrices: NDArray) -> NDArray:
    """(..., p) a writable view of each diagonal."""
    return np.einsum("...ii->...i", matrices)


def as_stack(matrices: NDArray) -> NDArray:
    """(..., rows, columns) with exactly one leading axis."""
    return (
        matrices if matrices.ndim == 3 else matrices.reshape(prod(matrices.shape[:-2]), *matrices.shape[-2:])
    )


def unstacked(record: Record, lead: tuple[int, ...]) -> Record:
    """A named tuple of stacks, with these leading axes in place of the one."""
    if len(lead) == 1:
        return record
    parts: list[Any] = [part.reshape(lead + part.shape[1:]) for part in record]
    return type(record)(*parts)


def every(flags: NDArray) -> bool:
    """`flags.all()`, in a quarter of the time on a few."""
    return np.count_nonzero(flags) == flags.size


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
    return stack.ravel().view(stack.real.dtype).reshape(len(stack), -1 if stack.size else 0)


def energy(stack: NDArray) -> NDArray:
    """(n,) each member's sum of squares."""
    flat = real_view(stack)
    return np.vecdot(flat, flat)


def members(record: Record, which: NDArray) -> Record:
    """Of a named tuple of stacks, nested or not, the members for which (n,) `which` is True."""
    if every(which):
        return record
    parts: list[Any] = [
        members(part, which) if isinstance(part, tuple) else part[which] if np.ndim(part) else part
        for part in record
    ]
    return type(record)(*parts)


def with_members(record: Record, which: NDArray, new: Record) -> Record:
    """A copy in which those members are replaced."""
    if every(which):
        return new
    parts: list[Any] = []
    for part, replacement in zip(record, new, strict=True):
        if isinstance(part, tuple):
            part = with_members(part, which, replacement)
        elif np.ndim(part):
            part = part.copy()
            part[which] = replacement
        parts.append(part)
    return type(record)(*parts)
