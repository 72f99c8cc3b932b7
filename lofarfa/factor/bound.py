"""The Fisher information of the factor model, and its constrained Cramér–Rao bound."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors, unmasked
from lofarfa.factor.likelihood import canonical_rotation, model_covariance

MAX_PARAMETERS = 6000  # the information matrix is dense


@dataclass(frozen=True)
class Bound:
    """The least variances E|estimate − truth|² of an unbiased estimate in the canonical rotation.

    Attributes
    ----------
    loadings : (p, m)
    noise : (p, p), zero outside the mask
    covariance : (n, n), of the real parameters in the order of `parameter_vector`
    """

    loadings: NDArray
    noise: NDArray
    covariance: NDArray


class _Parameters:
    """Parameter k moves the entry (row_k, column_k) of [A Ψ] by unit_k, and its mirror image in Ψ."""

    def __init__(self, loadings: NDArray, noise: NDArray, mask: NDArray | None) -> None:
        if np.ndim(loadings) != 2 or np.shape(noise) != (len(loadings),) * 2:
            raise InputError("the loadings and noise do not match; give one (p, m) and one (p, p) matrix")
        p, m = loadings.shape
        self.real = np.isrealobj(loadings) and np.isrealobj(noise)
        self.fitted = unmasked(np.zeros((p, p)) if mask is None else mask)
        of_loadings = np.tile(np.arange(p), m), np.repeat(np.arange(m), p)
        above = np.nonzero(np.triu(~self.fitted, 1))
        units = (1.0,) if self.real else (1.0, 1j)
        groups = [(*of_loadings, unit) for unit in units] + [(np.arange(p), m + np.arange(p), 1.0)]
        groups += [(above[0], m + above[1], unit) for unit in units]
        self.row = np.concatenate([group[0] for group in groups])
        self.column = np.concatenate([group[1] for group in groups])
        self.unit = np.concatenate([np.full(len(group[0]), group[2]) for group in groups])


def parameter_vector(loadings: NDArray, noise: NDArray, mask: NDArray | None = None) -> NDArray:
    """The real parameters θ: Re vec A, Im vec A, diag Ψ, then Re and Im of Ψ's masked upper triangle by rows.

    Real data have no imaginary parts.
    """
    theta = _Parameters(loadings, noise, mask)
    return (np.hstack((loadings, noise))[theta.row, theta.column] / theta.unit).real


def fisher_information(
    loadings: NDArray, noise: NDArray, mask: NDArray | None = None, n_samples: float = 1
) -> NDArray:
    """F_kl = N tr(R⁻¹ ∂_k R R⁻¹ ∂_l R), or half that for real data, for θ as in `parameter_vector`.

    Every ∂_k R has the form x yᴴ + y xᴴ, so the trace needs only inner products under R⁻¹.

    Parameters
    ----------
    loadings : (p, m)
    noise : (p, p)
    mask : (p, p) bool, optional
    """
    theta = _Parameters(loadings, noise, mask)
    if len(theta.row) > MAX_PARAMETERS:
        raise InputError(
            f"the model has {len(theta.row)} parameters; use fewer antennas or a shorter mask, "
            f"for at most {MAX_PARAMETERS}"
        )
    p, m = loadings.shape
    vectors = np.hstack((loadings, np.eye(p)))
    inner = vectors.conj().T @ np.linalg.solve(model_covariance(loadings, noise), vectors)
    x, y = m + theta.row, theta.column
    unit = np.where(x == y, 0.5, theta.unit)
    mixed = inner[np.ix_(y, x)] * unit
    trace = mixed * mixed.T + inner[np.ix_(y, y)] * (inner[np.ix_(x, x)] * np.outer(unit.conj(), unit)).T
    return n_samples * (1 if theta.real else 2) * trace.real


def cramer_rao_bound(
    loadings: NDArray, noise: NDArray, mask: NDArray | None = None, n_samples: float = 1
) -> Bound:
    """cov θ ≥ U (UᵀFU)⁻¹ Uᵀ, where U spans the changes that keep A in the canonical rotation.

    Parameters
    ----------
    loadings : (p, m)
        The true A, in any rotation. The bound is for `canonical_rotation(loadings, noise)`.
    noise : (p, p)
        The true Ψ, positive definite.
    mask : (p, p) bool, optional
    """
    theta = _Parameters(loadings, noise, mask)
    p, m = loadings.shape
    if m > (most := max_factors(theta.fitted.sum(axis=1), real=theta.real)):
        raise InputError(f"this mask identifies at most {most} factors, not {m}; there is no finite bound")
    # Work in units of the noise, so that antennas of any scale are equally accurate.
    loadings = canonical_rotation(loadings, noise)
    amplitude = np.sqrt(noise.diagonal().real)
    loadings, noise = loadings / amplitude[:, None], noise / np.outer(amplitude, amplitude)
    information = fisher_information(loadings, noise, mask, n_samples)
    jacobian = _constraint_jacobian(loadings, noise, theta)
    # With the constraints' Jacobian J as a border, that is the corner of the inverse.
    jacobian = jacobian * (information.diagonal().mean() / np.linalg.norm(jacobian, axis=1, keepdims=True))
    bordered = np.block([[information, jacobian.T], [jacobian, np.zeros((len(jacobian),) * 2)]])
    size = amplitude[theta.row] * np.concatenate((np.ones(m), amplitude))[theta.column]
    covariance = np.linalg.inv(bordered)[: len(size), : len(size)] * np.outer(size, size)
    variance = np.zeros((p, m + p))
    np.add.at(variance, (theta.row, theta.column), covariance.diagonal())
    return Bound(variance[:, :m], variance[:, m:] + np.triu(variance[:, m:], 1).T, covariance)


def _constraint_jacobian(loadings: NDArray, noise: NDArray, theta: _Parameters) -> NDArray:
    """Derivatives of the upper triangle of AᴴΨ⁻¹A and of the imaginary part of A's first row."""
    m = loadings.shape[1]
    white = np.linalg.solve(noise, loadings)
    # With B = Ψ⁻¹A, the change of AᴴΨ⁻¹A is Bᴴ δA + δAᴴ B − Bᴴ δΨ B.
    left = white[theta.row].conj() * np.where(theta.column == m + theta.row, 0.5, theta.unit)[:, None]
    right = np.vstack((np.eye(m), -white))[theta.column]
    first, second = np.triu_indices(m, 1)
    change = (left[:, first] * right[:, second] + (left[:, second] * right[:, first]).conj()).T
    if theta.real:
        return change
    phases = (theta.row == 0) & (theta.column == np.arange(m)[:, None]) & (theta.unit == 1j)
    return np.vstack((change.real, change.imag, phases))
