"""Sharing a sum of factors out among its causes.

F Fᴴ fixes only the span of F. If a cause's signature s is known, its own column is F m / ‖m‖ with F m ∝ s,
and the other causes share F N, where N completes m to a unitary matrix. Eigenvectors would instead hand
the stronger cause a part of every weaker one.
"""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import adjoint, orthogonal

_COMPARABLE = 0.1  # of a signature's own power: weaker factors would only follow its errors
_LEAST_FOR_SLOPES = 24  # antennas


def by_feed(columns: NDArray, n_feeds: int) -> NDArray:
    """(input, feed × column): each feed's part of each column on its own."""
    feed = np.arange(len(columns)) * n_feeds // len(columns)
    return np.hstack([columns * (feed == number)[:, None] for number in range(n_feeds)])


def span(columns: NDArray) -> NDArray:
    """An orthonormal basis, without the directions that hold next to nothing."""
    left, values, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, values > 0.1 * values.max(initial=0)]


def family(columns: NDArray, n_feeds: int, positions_m: NDArray | None = None) -> NDArray:
    """A basis of these signatures in any polarisation and, given positions, from up to half a beam away."""
    columns = columns / np.linalg.norm(columns, axis=0)
    if positions_m is not None and len(positions_m) >= _LEAST_FOR_SLOPES:
        slopes = np.tile(positions_m[:, :2] / positions_m[:, :2].std(), (n_feeds, 1))
        columns = np.hstack([columns, columns * slopes[:, :1], columns * slopes[:, 1:]])
    return span(by_feed(columns, n_feeds))


def share_in(basis: NDArray, columns: NDArray) -> NDArray[np.float64]:
    """The part of each column's power that lies in an orthonormal basis."""
    return (np.abs(adjoint(basis) @ columns) ** 2).sum(axis=0) / (np.abs(columns) ** 2).sum(axis=0)


def projected(basis: NDArray, columns: NDArray) -> NDArray:
    """Their part that lies in an orthonormal basis."""
    return basis @ (adjoint(basis) @ columns)


def common(loadings: NDArray, basis: NDArray, least: float) -> NDArray:
    """(input, n) the directions of a basis that have more than `least` of their power in the factors."""
    if not (loadings.size and basis.size):
        return basis[:, :0]
    _, cosines, right = np.linalg.svd(adjoint(np.linalg.qr(loadings)[0]) @ basis, full_matrices=False)
    return basis @ adjoint(right[cosines**2 > least])


def take_out(loadings: NDArray, signatures: NDArray) -> tuple[NDArray, NDArray]:
    """The columns that belong to (input, n) signatures, and the rest. Together they give the same F Fᴴ."""
    count = min(signatures.shape[1], loadings.shape[1])
    if not count:
        return loadings[:, :0], loadings
    loadings = orthogonal(loadings)
    powers = (np.abs(loadings) ** 2).sum(axis=0)[:, None]
    mixing = adjoint(loadings) @ signatures
    weights = np.abs(mixing) ** 2 / powers
    own = np.exp((weights * np.log(powers)).sum(axis=0) / weights.sum(axis=0))
    rotated = loadings @ np.linalg.qr(mixing / powers * (powers > _COMPARABLE * own), mode="complete")[0]
    return rotated[:, :count], orthogonal(rotated[:, count:])


def evenness(signature: NDArray, n_feeds: int, used: NDArray) -> float:
    """The share of the used inputs that a signature fills: 1 for a distant point, 0.5 for noise."""
    power = np.abs(signature.reshape(n_feeds, -1)) ** 2
    feed = power.sum(axis=1).argmax()
    power = power[feed, used.reshape(n_feeds, -1)[feed]]
    return float(power.mean() ** 2 / (power**2).mean())
