"""Stacks of positive definite matrices. One that is not gets NaN, and the rest go on."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, diagonal, every

_SMALL = 24  # above this size, matrix products invert far more quickly than LAPACK does
_MANY = 8  # matrices, which repay the calls of one more halving


def cholesky(stack: NDArray) -> NDArray:
    """(n, p, p) the lower triangular roots."""
    try:
        return np.linalg.cholesky(stack)
    except np.linalg.LinAlgError:
        if len(stack) == 1:
            return np.full_like(stack, np.nan)
        return np.concatenate([cholesky(matrix[None]) for matrix in stack])


def pivots(stack: NDArray) -> NDArray:
    """(n, p) the variance of each variable that the earlier ones do not explain."""
    return cholesky(stack).diagonal(0, 1, 2).real ** 2


def inverse(stack: NDArray, out: NDArray) -> NDArray:
    """Write the inverses of well-conditioned matrices to `out`, and return (n,) their log determinants."""
    if stack.shape[-1] <= (_SMALL if len(stack) < _MANY else _SMALL // 2):
        log_det = np.log(pivots(stack)).sum(axis=1)
        if not every(definite := np.isfinite(log_det)):
            stack = np.where(definite[:, None, None], stack, np.eye(stack.shape[-1]))
        out[...] = np.linalg.inv(stack)
        return log_det
    half = stack.shape[-1] // 2
    top, corner, bottom = out[:, :half, :half], out[:, :half, half:], out[:, half:, half:]
    log_det = inverse(stack[:, :half, :half], top)
    across = top @ -stack[:, :half, half:]
    log_det += inverse(stack[:, half:, half:] + stack[:, half:, :half] @ across, bottom)
    np.conjugate(np.matmul(across, bottom, corner).mT, out[:, half:, :half])
    top += across @ out[:, half:, :half]
    return log_det


def whitened_rows(stack: NDArray, rows: NDArray) -> NDArray:
    """(n, m, p) L⁻¹ times each row, where L Lᴴ is the matrix: the border of the bordered matrix's root."""
    count, m, p = rows.shape
    bordered = np.zeros((count, p + m, p + m), np.result_type(stack, rows, float))
    bordered[:, :p, :p], bordered[:, p:, :p] = stack, rows.conj()
    diagonal(bordered)[:, p:] = np.finfo(float).max
    return adjoint(cholesky(bordered)[:, p:, :p]).mT


def shortfall(stack: NDArray, least: NDArray | float) -> NDArray:
    """(n,) what must be added to each diagonal so that no eigenvalue is below `least`."""
    shifted, missing = stack.copy(), np.zeros(len(stack))
    diagonal(shifted)[...] -= np.asarray(least)[..., None]
    if not every(definite := pivots(shifted)[:, -1] > 0):
        missing[~definite] = -np.linalg.eigvalsh(shifted[~definite])[:, 0]
    return missing.clip(0)


def lifted(matrix: NDArray, least: float) -> NDArray:
    """One matrix, with its `shortfall` made good."""
    return matrix + (shortfall(matrix[None], least) * np.eye(len(matrix))).astype(matrix.dtype)
