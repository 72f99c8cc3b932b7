"""The likelihood of R = AAᴴ + Ψ, its score, and the rotation that makes A unique."""

from math import log, pi

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.factor.identify import unmasked
from lofarfa.factor.kernels import kernels
from lofarfa.factor.stacks import power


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
    blas = kernels(np.result_type(loadings, noise, float))
    if not loadings.shape[1]:
        return loadings
    if noise.ndim == 1 and noise.min() > 0:
        white = loadings / np.sqrt(noise)[:, None]
    else:
        root, failed = blas.potrf(noise if noise.ndim == 2 else np.diag(noise), 1, 0)
        if failed:
            raise InputError("the noise is not positive definite; leave out antennas that have none")
        white = blas.trsm(1.0, root, loadings, lower=1)
    # An SVD, unlike the eigenvectors of AᴴΨ⁻¹A, keeps weak factors accurate beside very strong ones.
    rotated = loadings.dot(blas.gesvd(white, 1, 0)[2].conj().T)
    first = np.where(power(rotated[0]) > 0, rotated[0], 1)
    return rotated * (np.abs(first) / first)
