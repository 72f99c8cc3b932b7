"""The leading eigenpairs of Hermitian matrices, at a small part of the cost of all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, as_stack


class Eigenpairs(NamedTuple):
    values: NDArray  # (..., count), falling
    vectors: NDArray  # (..., p, count), orthonormal
    least: NDArray  # (...) about the most negative eigenvalue


def leading_eigenpairs(
    matrices: NDArray, count: int = 1, *, start: NDArray | None = None, steps: int = 8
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
    lead, p = matrices.shape[:-2], matrices.shape[-1]
    stack = as_stack(matrices)
    if count * steps >= p:
        values, vectors = np.linalg.eigh(stack)
        vectors = vectors[..., : -count - 1 : -1]
    else:
        basis = _krylov_basis(stack, count, start, steps)
        values, vectors = np.linalg.eigh(adjoint(basis) @ (stack @ basis))
        vectors = basis @ vectors[..., : -count - 1 : -1]
    return Eigenpairs(
        values[:, : -count - 1 : -1].reshape(*lead, vectors.shape[-1]),
        vectors.reshape(*lead, *vectors.shape[1:]),
        values[:, 0].reshape(lead),
    )


def _krylov_basis(stack: NDArray, count: int, start: NDArray | None, steps: int) -> NDArray:
    """(n, p, steps × count) an orthonormal basis of S, M S, M² S, ..."""
    n, p, _ = stack.shape
    energies = np.vecdot(stack, stack).real
    # Dividing by the Frobenius norm at each step keeps the powers of M within range.
    shrink = ((energies.sum(axis=1) + np.finfo(stack.dtype).tiny) ** -0.5)[:, None, None]
    blocks = np.empty((steps, n, count, p), stack.dtype)
    if start is None:
        blocks[0] = stack[np.arange(n)[:, None], energies.argsort()[:, -count:]].conj() * shrink
    else:
        blocks[0] = as_stack(start).mT
    for step in range(1, steps):
        np.multiply(blocks[step - 1] @ stack.mT, shrink, out=blocks[step])
        if count > 1:  # else the strongest direction would swamp the others
            blocks[step] = np.linalg.qr(blocks[step].mT)[0].mT
    return np.linalg.qr(blocks.transpose(1, 3, 0, 2).reshape(n, p, steps * count))[0]
