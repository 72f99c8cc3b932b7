"""The leading eigenpairs of Hermitian matrices, at a small part of the cost of all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.kernels import ADJOINT, kernels
from lofarfa.factor.stacks import adjoint, as_stack, unstacked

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
        pairs = _leading_pair(stack, starts, steps)
    else:
        basis = _block_krylov(stack, count, starts, steps)
        values, vectors = np.linalg.eigh(adjoint(basis) @ (stack @ basis))
        leading = slice(None, -count - 1, -1)
        pairs = Eigenpairs(values[:, leading], basis @ vectors[..., leading], values[:, 0])
    return unstacked(pairs, matrices.shape[:-2])


def _leading_pair(stack: NDArray, starts: NDArray | None, steps: int) -> Eigenpairs:
    vectors, extremes = (
        np.zeros((*stack.shape[:2], 1), stack.dtype),
        np.zeros((len(stack), 2), stack.real.dtype),
    )
    for index in range(len(stack)):
        found = lanczos(stack[index], None if starts is None else starts[index, :, 0], steps)
        extremes[index, 0], vectors[index, :, 0], extremes[index, 1] = found
    return Eigenpairs(extremes[:, :1], vectors, extremes[:, 1])


def lanczos(
    matrix: NDArray, start: NDArray | None = None, steps: int = _STEPS
) -> tuple[float, NDArray, float]:
    """One matrix's greatest eigenvalue, its unit vector, and its least eigenvalue."""
    blas, matrix = kernels(matrix.dtype), np.ascontiguousarray(matrix)
    gemv, axpy, nrm2 = blas.gemv, blas.axpy, blas.nrm2
    if start is None:
        rows = matrix.view(matrix.real.dtype)
        start = matrix[:, np.vecdot(rows, rows).argmax()]
    basis = np.zeros((len(matrix), min(steps, len(matrix))), matrix.dtype, order="F")
    vector, diagonal, beside = start, [], []
    norm, size = nrm2(start), 0.0
    if not norm > 0:
        return 0.0, np.eye(len(matrix), 1, dtype=matrix.dtype)[:, 0], 0.0
    for step, column in enumerate(basis.T):
        axpy(vector, column, len(column), 1 / norm)
        vector = matrix.dot(column)
        along = gemv(1.0, basis, vector, trans=ADJOINT)
        norm = nrm2(vector := gemv(-1.0, basis, along, 1.0, vector))
        diagonal.append(along.item(step).real)
        beside.append(norm)
        size = max(size, abs(diagonal[-1]), norm)
        if norm <= _EXHAUSTED * size:
            break
    values, vectors, _ = blas.stev(diagonal, beside[:-1] or [0.0])
    vector = gemv(1.0, basis[:, : len(values)], vectors[:, -1])
    return values.item(-1), vector, values.item(0)


def _block_krylov(stack: NDArray, count: int, starts: NDArray | None, steps: int) -> NDArray:
    """(n, p, at most steps × count) an orthonormal basis of S, M S, M² S, ..."""
    if starts is None:
        strongest = np.vecdot(stack, stack).real.argsort()[:, -count:]
        starts = np.take_along_axis(stack, strongest[:, None], axis=2)
    blocks = [np.linalg.qr(starts.astype(stack.dtype, copy=False))[0]]
    for _ in range(steps - 1):  # each made orthonormal, or the strongest direction would swamp the others
        blocks.append(np.linalg.qr(stack @ blocks[-1])[0])
    return np.linalg.qr(np.concatenate(blocks, axis=2))[0]
