"""Spatial filtering, and the eigendecompositions that factor analysis is measured against."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError


def spatial_filter(loadings: NDArray) -> NDArray:
    """P = I − A(AᴴA)⁻¹Aᴴ, which removes the factors: P R Pᴴ is free of them.

    Parameters
    ----------
    loadings : (..., p, m)
        Zero columns are ignored, so a padded stack can be given as it is.

    Returns
    -------
    (..., p, p)

    Examples
    --------
    >>> spatial_filter(np.array([[1.0], [1.0]])).round(3)
    array([[ 0.5, -0.5],
           [-0.5,  0.5]])
    """
    norms = np.linalg.norm(loadings, axis=-2, keepdims=True)
    unit = loadings / np.where(norms > 0, norms, 1)
    inverse = np.linalg.pinv(unit, rtol=10 * np.finfo(unit.dtype).eps)
    return np.eye(loadings.shape[-2], dtype=unit.dtype) - unit @ inverse


def attenuation(estimate: NDArray, truth: NDArray) -> NDArray:
    """E = ‖P AAᴴ P‖ / ‖AAᴴ‖: what is left of the true factors after the filter of the estimated ones.

    Parameters
    ----------
    estimate, truth : (..., p, m)
        Their orders may differ.
    """
    left = spatial_filter(estimate) @ truth
    after, before = (np.linalg.norm(part.conj().mT @ part, axis=(-2, -1)) for part in (left, truth))
    return after / before


def evd_loadings(covariance: NDArray, n_factors: int, noise: NDArray | None = None) -> NDArray:
    """Loadings from the leading eigenvectors of R̂, or of R̂ whitened with a known noise covariance.

    Parameters
    ----------
    covariance : (..., p, p)
    noise : (..., p, p), optional
        Without it the noise is taken to be white, with the mean power of the other eigenvalues.

    Returns
    -------
    (..., p, m)
    """
    p = covariance.shape[-1]
    if not 0 <= n_factors < p:
        raise InputError(f"{p} antennas cannot show {n_factors} factors; ask for 0 to {p - 1}")
    if noise is not None:
        root = np.linalg.cholesky(noise)
        inverse = np.linalg.inv(root)
        covariance = inverse @ covariance @ inverse.conj().mT
    values, vectors = np.linalg.eigh(covariance.astype(np.promote_types(covariance.dtype, float), copy=False))
    values, vectors = values[..., ::-1], vectors[..., ::-1]
    level = values[..., n_factors:].mean(axis=-1, keepdims=True) if noise is None else 1
    loadings = (
        vectors[..., :n_factors] * np.sqrt(np.maximum(values[..., :n_factors] - level, 0))[..., None, :]
    )
    return loadings if noise is None else root @ loadings
