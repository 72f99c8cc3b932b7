"""The leading eigenpairs of Hermitian matrices, at a small part of the cost of all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, as_stack, diagonal, every, unstacked

_STEPS = 7
_EXHAUSTED = 1e-4  # a new Lanczos vector this short, beside the matrix, is mostly rounding error


class Eigenpairs(NamedTuple):
    values: NDArray  # (..., count), falling
    vectors: NDArray  # (..., p, count), orthonormal
    least: NDArray  # (...) about the most negative eigenvalue


def leading_eigenpairs(
    matrices: NDArray, count: int = 1, *, start: NDArray | None = None, steps: int = _STEPS
) -> Eigenpairs:
    """The greatest eigenvalues with their vectors, by Rayleigh–Ritz in a block Krylov subspace.

    An eigenvalue that stands clear of the rest is accurate. One at the edge of the noise comes out a few
    percent low, which can only make a rank test more careful.

    Parameters
    ----------
    matrices : (..., p, p)
        Finite. The result has their precision.
    start : (..., p, count), optional
        A warm start. By default, the columns with most energy: they turn with the phases of the inputs, so
        that those cannot affect the result.
    steps : int
        Products with the matrix, for each vector.
    """
    stack, starts = as_stack(matrices), None if start is None else as_stack(start)
    if count == 1:
        pairs = _lanczos(stack, None if starts is None else starts[..., 0], steps)
    else:
        basis = _block_krylov(stack, count, starts, steps)
        values, vectors = np.linalg.eigh(adjoint(basis) @ (stack @ basis))
        leading = slice(None, -count - 1, -1)
        pairs = Eigenpairs(values[:, leading], basis @ vectors[..., leading], values[:, 0])
    return unstacked(pairs, matrices.shape[:-2])


def _lanczos(stack: NDArray, vectors: NDArray | None, steps: int) -> Eigenpairs:
    """For one eigenpair of each matrix, from (n, p) vectors."""
    stack, (count, p), real = np.ascontiguousarray(stack), stack.shape[:2], stack.real.dtype
    if vectors is None:
        rows = stack.view(real)
        vectors = stack[np.arange(count), np.vecdot(rows, rows).argmax(axis=1)].conj()
    steps, tiny = min(steps, p), real.type(np.finfo(real).tiny ** 0.5)
    basis, reduced = np.empty((count, steps, p), stack.dtype), np.zeros((count, steps, steps), stack.dtype)
    lengths = np.empty((steps, count, 1), real)
    vectors = vectors.astype(stack.dtype, order="C")[:, None]
    for step, length in enumerate(lengths):
        parts, known = vectors.view(real), basis[:, : step + 1]
        np.sqrt(np.vecdot(parts, parts), length)
        newest = basis[:, step : step + 1]
        np.divide(parts, (length + tiny)[..., None], newest.view(real))
        vectors = newest @ stack.mT
        along = np.vecdot(known, vectors, out=reduced[:, step, : step + 1])
        if step + 1 < steps:
            vectors -= along[:, None] @ known
    # The real part of that lower triangle is tridiagonal, for as long as new vectors come.
    small, lengths = reduced.real, lengths[..., 0].T
    lengths[:, 0] = np.where(lengths[:, 0], np.inf, 0)
    sizes = np.maximum.accumulate(np.abs(small).max(axis=2), axis=1)
    if not (every(fresh := lengths[:, 1:] > _EXHAUSTED * sizes[:, :-1]) and every(lengths[:, 0])):
        spent = np.pad(~np.logical_and.accumulate(fresh, axis=1), [(0, 0), (1, 0)])
        small[spent], basis[spent], basis[lengths[:, 0] == 0, 0, 0] = 0, 0, 1
        first = small[:, :1, 0]  # a value within the spectrum, which must not tie with its top
        diagonal(small)[...] += spent * (first - 1e-6 * np.abs(first) - tiny)
    values, mixtures = np.linalg.eigh(small)
    return Eigenpairs(values[:, -1:], basis.mT @ mixtures[..., -1:], values[:, 0])


def _block_krylov(stack: NDArray, count: int, starts: NDArray | None, steps: int) -> NDArray:
    """(n, p, at most steps × count) an orthonormal basis of S, M S, M² S, ..."""
    if starts is None:
        strongest = np.vecdot(stack, stack).real.argsort()[:, -count:]
        starts = np.take_along_axis(stack, strongest[:, None], axis=2)
    blocks = [np.linalg.qr(starts.astype(stack.dtype, copy=False))[0]]
    for _ in range(steps - 1):  # each made orthonormal, or the strongest direction would swamp the others
        blocks.append(np.linalg.qr(stack @ blocks[-1])[0])
    return np.linalg.qr(np.concatenate(blocks, axis=2))[0]
