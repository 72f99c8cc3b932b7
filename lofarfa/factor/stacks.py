"""Small operations on stacks of matrices."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Record = TypeVar("Record")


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
    rotated = (precise @ np.linalg.eigh(adjoint(precise) @ precise)[1][..., ::-1].copy()).astype(
        loadings.dtype
    )
    if not every(filled := np.logical_or.reduce(loadings, -2)):  # padding must not turn into rounding error
        rotated *= np.arange(filled.shape[-1]) < filled.sum(axis=-1)[..., None, None]
    return rotated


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
    return record if len(lead) == 1 else _mapped(lambda stack: stack.reshape(lead + stack.shape[1:]), record)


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
    """Some members of a named tuple or dataclass of stacks, nested or not, by (n,) flags or by indices."""
    if which.dtype == bool and every(which):
        return record
    return _mapped(lambda stack: stack[which], record)


def with_members(record: Record, which: NDArray, new: Record) -> Record:
    """A copy in which those members are replaced. Last axes that differ in length are padded with 0."""
    if which.dtype == bool and every(which):
        return new

    def replaced(stack: NDArray, part: NDArray) -> NDArray:
        width = max(stack.shape[-1], part.shape[-1])
        whole = stack.copy() if stack.ndim == 1 else widened(stack, width)
        whole[which] = part if stack.ndim == 1 else widened(part, width)
        return whole

    return _mapped(replaced, record, new)


def widened(stack: NDArray, width: int) -> NDArray:
    """A copy whose last axis is padded with zeros to this length."""
    whole = np.zeros((*stack.shape[:-1], width), stack.dtype)
    whole[..., : stack.shape[-1]] = stack
    return whole


def _mapped(change: Callable[..., NDArray], record: Any, *others: Any) -> Any:
    """The record with each of its stacks changed. What is no stack stays as it is."""
    if isinstance(record, np.ndarray):
        return change(record, *others) if record.ndim else record
    names = (
        [field.name for field in fields(record)] if is_dataclass(record) else getattr(record, "_fields", ())
    )
    parts = {name: _mapped(change, *(getattr(one, name) for one in (record, *others))) for name in names}
    return type(record)(**parts) if parts else record
