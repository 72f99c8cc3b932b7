"""Sharing a sum of factors out among its causes.

F Fᴴ fixes only the span of F. If a cause's signature s is known, its own column is F m / ‖m‖ with F m ∝ s,
and the other causes share F N, where N completes m to a unitary matrix. Eigenvectors would instead hand
the stronger cause a part of every weaker one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, orthogonal, power


class Rotation(NamedTuple):
    """Factors F, rotated against k known signatures s."""

    columns: NDArray  # (..., p, k) each source's own column, F m / ‖m‖
    powers: NDArray  # (..., k) the P for which P s sᴴ is the source's part of F Fᴴ
    matches: NDArray  # (..., k) the share of each signature's power that lies in the factors
    taken: NDArray  # (..., p, min(k, m)) all sources together: F Fᴴ = taken takenᴴ + rest restᴴ
    rest: NDArray  # (..., p, m − k) orthogonal, of falling length


def rotate_out(loadings: NDArray, signatures: NDArray, *, ignore_below: float = 0.0) -> Rotation:
    """Rotate (..., p, k) signatures out of (..., p, m) loadings, which may be padded with zero columns.

    Each signature takes one dimension, however poor its match: choose them by `subspace_match` first.
    Factors with less than `ignore_below` of a source's own power are no part of it: they would only follow
    the errors of its signature.
    """
    loadings, strengths, overlaps, shares = _overlaps(loadings, signatures)
    tiny, matches = np.finfo(shares.dtype).tiny, shares.sum(axis=-2)
    mixing = overlaps / strengths
    if ignore_below:
        logarithms = np.log(np.where(strengths < np.inf, strengths, 1))
        own = np.exp((shares * logarithms).sum(axis=-2) / (matches + tiny))
        mixing = mixing * (strengths > ignore_below * own[..., None, :])
    squares = power(mixing).sum(axis=-2)
    squares = np.where(squares > 0, squares, np.inf)
    rotated, count = loadings @ np.linalg.qr(mixing, mode="complete")[0], signatures.shape[-1]
    columns = loadings @ (mixing / np.sqrt(squares)[..., None, :])
    rest = orthogonal(rotated[..., count:])
    return Rotation(columns, matches**2 / squares, matches, rotated[..., :count], rest)


def subspace_match(loadings: NDArray, signatures: NDArray) -> NDArray:
    """(..., k) the share of each (..., p, k) signature's power in the span of (..., p, m) loadings."""
    return _overlaps(loadings, signatures)[3].sum(axis=-2)


def _overlaps(loadings: NDArray, signatures: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Orthogonal loadings F, each ‖f‖² (infinite for padding), Fᴴ s, and the share of each s along each f."""
    loadings = orthogonal(loadings)
    strengths = power(loadings).sum(axis=-2)[..., None]
    rounding = (10 * np.finfo(loadings.dtype).eps) ** 2 * strengths[..., :1, :]
    strengths = np.where(strengths > rounding, strengths, np.inf)
    overlaps, norms = adjoint(loadings) @ signatures, power(signatures).sum(axis=-2, keepdims=True)
    return loadings, strengths, overlaps, power(overlaps / np.sqrt(strengths)) / np.where(norms > 0, norms, 1)
