"""Small operations on stacks of matrices."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Record = TypeVar("Record")
BATCH_ENTRIES = 2**18  # matrices that are worked on together stay in the cache
_LONGEST_BATCH = 128
_FEW_COLUMNS = 5  # up to which BLAS is quicker on one at a time
_ONE_AND_I = np.array([[1], [1j]], np.complex64)


def adjoint(matrices: NDArray) -> NDArray:
    """The conjugate transpose of each matrix."""
    return matrices.conj().mT


def power(values: NDArray) -> NDArray:
    """|values|²."""
    return (values * values.conj()).real


def outer(rows: NDArray, out: NDArray | None = None) -> NDArray:
    """(n, p, p) F Fᴴ, from the (n, m, p) rows that are the columns of F."""
    count, m, p = rows.shape
    if rows.dtype.kind == "f":
        return rows.mT @ rows.copy() if out is None else np.matmul(rows.mT, rows.copy(), out)
    # For so thin a product, the real one on interleaved parts is twice as quick.
    real = rows.real.dtype
    right = (
        np.multiply(rows.conj()[:, :, None], _ONE_AND_I, order="C").view(real).reshape(count, 2 * m, 2 * p)
    )
    product = np.matmul(rows.mT.copy().view(real), right, None if out is None else out.view(real))
    return product.view(rows.dtype)


def applied(matrices: NDArray, rows: NDArray) -> NDArray:
    """(..., m, p) each of (..., p, p) matrices times each of its (..., m, p) rows."""
    return (
        np.matvec(matrices[..., None, :, :], rows) if rows.shape[-2] <= _FEW_COLUMNS else rows @ matrices.mT
    )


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
    if weights.shape != data.shape and weights.size > data.shape[-1] ** 2:
        weights = np.broadcast_to(weights, data.shape)
    return distinct(as_stack(weights)).astype(data.real.dtype, copy=False)


def distinct(stack: NDArray) -> NDArray:
    """The stack, or its first member alone if that was broadcast to the others."""
    return stack if stack.strides[0] else stack[:1]


def repeated(stack: NDArray, count: int) -> NDArray:
    """The inverse of `distinct`."""
    return stack if len(stack) == count else np.broadcast_to(stack, (count, *stack.shape[1:]))


def cast(stack: NDArray, dtype: DTypeLike) -> NDArray:
    """In this type, and still broadcast if it was."""
    return stack if stack.dtype == dtype else repeated(distinct(stack).astype(dtype), len(stack))


def batches(count: int, p: int) -> list[slice]:
    """Parts of about equal length, of a stack of so many p × p matrices."""
    parts = -(-count // min(max(BATCH_ENTRIES // p**2, 1), _LONGEST_BATCH))
    return [slice(part * count // parts, (part + 1) * count // parts) for part in range(parts)]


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


def inner(stack: NDArray, other: NDArray) -> NDArray:
    """(n,) the real inner product of each pair of members."""
    shape = len(stack), prod(stack.shape[1:])
    return np.vecdot(stack.reshape(shape), other.reshape(shape)).real


def members(record: Record, which: NDArray | slice) -> Record:
    """Some members of a tuple or dataclass of stacks, nested or not, by flags, indices or a slice."""
    if isinstance(which, slice):
        return _mapped(lambda stack: stack[which], record)
    if which.dtype == bool and every(which):
        return record
    places = np.flatnonzero(which) if which.dtype == bool else which

    def chosen(stack: NDArray) -> NDArray:
        is_shared = stack.ndim > 2 and len(stack) > 1 and not stack.strides[0]
        return repeated(stack[:1], len(places)) if is_shared else stack[places]

    return _mapped(chosen, record)


def assign(record: Record, which: NDArray, new: Record) -> None:
    """Replace some members of a named tuple of stacks, in place."""
    _mapped(lambda stack, part: stack.__setitem__(which, part), record, new)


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


def _mapped(change: Callable[..., NDArray | None], record: Any, *others: Any) -> Any:
    """The record with each of its stacks changed. What is no stack stays as it is."""
    if isinstance(record, np.ndarray):
        return change(record, *others) if record.ndim else record
    if type(record) is tuple:
        return tuple(_mapped(change, *parts) for parts in zip(record, *others, strict=True))
    if not (names := _field_names(kind := type(record))):  # type: ignore[arg-type]
        return record
    if others:
        return kind(*[_mapped(change, *[getattr(one, name) for one in (record, *others)]) for name in names])
    return kind(*[_mapped(change, getattr(record, name)) for name in names])


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else getattr(kind, "_fields", ())
