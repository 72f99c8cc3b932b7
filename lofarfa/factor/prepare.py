"""From a raw matrix to a scaled problem: which antennas count, and whether a likelihood exists."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.kernels import kernels, power
from lofarfa.factor.least_squares import LowRank, balance

NOT_HERMITIAN = "not Hermitian"
RUINED = "ruined autocorrelations"
_WANTED_PARTNERS = 6  # an antenna that flags leave with fewer would limit the automatic order


class Hopeless(Exception):
    """A matrix that cannot be fitted. The message is its status."""


class Problem(NamedTuple):
    start: LowRank  # of the used antennas, without factors
    used: NDArray
    fallback: str  # why there is no likelihood; empty if there is one


def prepare(matrix: NDArray, fitted: NDArray, n_factors: int | None, n_samples: float | None) -> Problem:
    """Leave out dead antennas, scale the rest alike, and judge the autocorrelations.

    Parameters
    ----------
    matrix : (p, p)
        NaN where missing.
    fitted : (p, p) bool
        The unmasked baselines.
    """
    precision = float(np.finfo(matrix.dtype if matrix.dtype.kind in "fc" else float).eps)
    # The adjoint of a Hermitian matrix in C order is the same matrix in Fortran order.
    matrix = np.asfortranarray(matrix.T.conj(), complex if matrix.dtype.kind == "c" else float)
    precision = max(precision, kernels(matrix.dtype).eps)
    used, fallback = np.ones(len(matrix), bool), ""
    if not (np.isfinite(matrix.sum()) and matrix.diagonal().all()):
        matrix, measured, used = _measured_part(matrix, fitted, n_factors)
        fitted = fitted[used][:, used] & measured
        if not measured.all():
            fallback = "flagged baselines" if measured.diagonal().all() else "no autocorrelations"
    weight = fitted.T.astype(float, order="F")
    variance = matrix.diagonal().real
    if variance.min() > 0:
        start = _scaled(matrix, weight, np.sqrt(variance), True, precision)
        if fallback:
            possible = power(start.covariance).max() < 1.001
        else:
            root, failed = start.blas.potrf(start.covariance, 1, 0)
            few = n_samples is not None and n_samples < len(matrix)
            if not (failed or few or root.diagonal().real.min() ** 2 < max(2 * precision, 1e-11)):
                return Problem(start, used, "")
            fallback = "fewer samples than antennas"
            possible = start.blas.least_eigenvalue(start.covariance) > -1e-5 * len(matrix)
        if possible:
            return Problem(start, used, fallback)
    fallback = fallback if fallback == "no autocorrelations" else RUINED
    return Problem(without_diagonal(matrix, weight, np.ones(len(matrix)), precision), used, fallback)


def without_diagonal(matrix: NDArray, weight: NDArray, scale: NDArray, precision: float) -> LowRank:
    """A start that takes each antenna's scale from its cross-correlations."""
    crossed = matrix.copy(order="F")
    np.fill_diagonal(crossed, 0)
    start = _scaled(crossed, weight, balance(crossed, weight), False, precision)
    start.scale = start.scale * scale
    return start


def diagonal_misleads(fit: LowRank) -> bool:
    """Whether the autocorrelations are out of step with both the cross-correlations and their residual.

    On a sound array the cross-correlations follow the autocorrelations, within a factor of about 1.5.
    """
    partners = fit.partners
    if fit.exact or len(partners) < 16 or not partners.all():
        return False
    for matrix in (fit.residual, fit.covariance):
        rows = np.sort(np.einsum("ij,ij->j", power(matrix), fit.weight) / partners)
        sixth = len(rows) // 6
        if rows[-1 - sixth] <= 3 * rows[sixth]:
            return False
    return True


def _scaled(
    matrix: NDArray, weight: NDArray, scale: NDArray, has_diagonal: bool, precision: float
) -> LowRank:
    inverse = 1 / scale
    scaled = matrix * np.multiply.outer(inverse, inverse).T
    skew = (scaled - scaled.conj().T).ravel("K")
    blas = kernels(matrix.dtype)
    asymmetry = blas.nrm2(skew) / max(blas.nrm2(scaled.ravel("K")), 1)
    if not asymmetry < 1e-3:
        raise Hopeless(NOT_HERMITIAN)
    if asymmetry > blas.eps:
        scaled = np.asfortranarray((scaled + scaled.conj().T) / 2)
    return LowRank(scaled, weight, scale, has_diagonal, precision)


def _measured_part(
    matrix: NDArray, fitted: NDArray, n_factors: int | None
) -> tuple[NDArray, NDArray, NDArray]:
    """The used antennas' matrix with zeros in its gaps, where it is measured, and which those are."""
    measured = np.isfinite(matrix)
    matrix = np.where(measured, matrix, np.where(measured.T, matrix.conj().T, 0))
    measured |= measured.T
    np.fill_diagonal(measured, matrix.diagonal() != 0)
    used = np.count_nonzero(matrix, axis=0) > 0
    while used.any():
        possible = (fitted & used).sum(axis=1)
        partners = (fitted & measured & used).sum(axis=1)
        wanted = np.minimum(
            n_factors or _WANTED_PARTNERS, np.median(partners[used]) / (1 if n_factors else 2)
        )
        thin = used & (partners < possible) & (partners < max(wanted, 1))
        if not thin.any():
            return np.asfortranarray(matrix[used][:, used]), measured[used][:, used], used
        used &= ~thin
    raise Hopeless("no data")
