"""The likelihood of R = AAᴴ + Ψ, its score, and the rotation that makes A unique."""

from math import log, pi
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.factor.blocks import Diagonal, Layout, Whole
from lofarfa.factor.identify import unmasked
from lofarfa.factor.stacks import applied, inner

_LEAST_NOISE = 1e-3  # the Woodbury identity divides by the noise, so it cannot reach the boundary


class Estimate(NamedTuple):
    """Fits of a stack of whitened matrices."""

    rows: NDArray  # (n, m, p) the columns of A, in the canonical rotation
    noise: NDArray  # Ψ, in the layout
    layout: Layout
    scale: NDArray  # (n, p) back to the units of the data
    cost: NDArray  # (n,) log det R + tr R⁻¹R̂; NaN where there is no likelihood
    steps: NDArray
    converged: NDArray


def model_covariance(loadings: NDArray, noise: NDArray) -> NDArray:
    """R = AAᴴ + Ψ, from A (..., p, m) and Ψ (..., p, p)."""
    return loadings @ loadings.conj().mT + noise


def log_likelihood(covariance: NDArray, loadings: NDArray, noise: NDArray, n_samples: float = 1) -> NDArray:
    """l = −N (p log π + log det R + tr R⁻¹R̂); for real data, −N/2 (p log 2π + log det R + tr R⁻¹R̂).

    Parameters
    ----------
    covariance : (..., p, p)
    loadings : (..., p, m)
    noise : (..., p, p)
    n_samples : float
    """
    model = model_covariance(loadings, noise)
    amplitude = np.sqrt(np.einsum("...ii->...i", model).real)
    scale = amplitude[..., :, None] * amplitude[..., None, :]
    log_det = np.linalg.slogdet(model / scale)[1] + 2 * np.log(amplitude).sum(axis=-1)
    trace = np.einsum("...ii->...", np.linalg.solve(model / scale, covariance / scale)).real
    real = np.isrealobj(covariance) and np.isrealobj(model)
    return n_samples * per_sample(log_det + trace, model.shape[-1], real)


def per_sample(cost: NDArray, p: int, real: bool) -> NDArray:
    """One sample's log-likelihood, from cost = log det R + tr R⁻¹R̂."""
    return -(p * log(2 * pi) + cost) / 2 if real else -(p * log(pi) + cost)


def fisher_score(
    covariance: NDArray, loadings: NDArray, noise: NDArray, mask: NDArray | None = None, n_samples: float = 1
) -> tuple[NDArray, NDArray]:
    """The gradient of the log-likelihood, (N ΦA, N M ⊙ Φ), where Φ = R⁻¹(R̂ − R)R⁻¹.

    For complex data these are ∂l/∂A* and ∂l/∂Ψ*; for real data, ∂l/∂A and 2 ∂l/∂Ψ.

    Returns
    -------
    (..., p, m) and (..., p, p)
    """
    model = model_covariance(loadings, noise)
    inverse = np.linalg.inv(model)
    slope = n_samples * inverse @ (covariance - model) @ inverse
    free = np.eye(model.shape[-1], dtype=bool) if mask is None else ~unmasked(mask)
    return slope @ loadings, slope * free


def canonical_rotation(loadings: NDArray, noise: NDArray) -> NDArray:
    """Rotate A so that AᴴΨ⁻¹A is diagonal and falling, and A's first row is real and not negative.

    Parameters
    ----------
    loadings : (p, m)
    noise : (p, p), positive definite; or its diagonal, (p,)
    """
    rows, layout = loadings.T[None], Whole() if noise.ndim == 2 else Diagonal()
    with np.errstate(all="ignore"):
        white = layout.whitened_rows(noise[None], rows)
    if not np.isfinite(white).all():
        raise InputError("the noise is not positive definite; leave out antennas that have none")
    return canonical_rows(rows, white)[0].T


def canonical_rows(rows: NDArray, white: NDArray) -> NDArray:
    """The canonical rotation of (n, m, p) rows, given those of Ψ^(−½) A."""
    if not rows.size:
        return rows
    # An SVD, unlike the eigenvectors of AᴴΨ⁻¹A, keeps weak factors accurate beside very strong ones.
    return _phased(np.linalg.svd(white.mT, full_matrices=False)[2].conj() @ rows)


def _phased(rows: NDArray) -> NDArray:
    first = np.where(rows[..., :1], rows[..., :1], 1)
    return rows * (np.abs(first) / first)


def evaluated(
    covariance: NDArray, rows: NDArray, noise: NDArray, layout: Layout, scale: NDArray, steps: NDArray
) -> Estimate:
    """Whitened fits with their likelihood, in the precision of the covariance, by the Woodbury identity.

    Only those whose Ψ is well clear of singular count as converged.
    """
    rows, noise = rows.astype(covariance.dtype), (noise + layout.adjoint(noise)).astype(covariance.dtype)
    noise *= 0.5
    with np.errstate(all="ignore"):
        inverse, log_det = layout.inverse(noise)
    clear = np.isfinite(log_det) & (
        inverse[layout.diagonal(scale.shape[1])].real.max(axis=1) < 1 / _LEAST_NOISE
    )
    inverse[~clear] = 0
    duals = layout.applied(inverse, rows)
    strengths, rotation = np.linalg.eigh(rows.conj() @ duals.mT)
    rotation, core = rotation.mT[:, ::-1].copy(), 1 + strengths[:, ::-1]
    rows, duals = rotation @ rows, rotation @ duals
    of_factors = np.log(core) - np.vecdot(duals, applied(covariance, duals)).real / core
    cost = log_det + inner(inverse, layout.take(covariance)) + of_factors.sum(axis=1)
    return Estimate(_phased(rows), noise, layout, scale, cost, steps, clear)
