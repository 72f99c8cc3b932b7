"""Subspaces of signatures, which are columns over the inputs of one feed or of both, X before Y."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.rotation import rotate_out
from lofarfa.factor.stacks import adjoint, power

_COMPARABLE = 0.1  # of a signature's own power: weaker factors would only follow its errors
#: Antennas. Among fewer, the slopes would span almost any signature.
LEAST_FOR_SLOPES = 24


def by_feed(columns: NDArray, n_feeds: int) -> NDArray:
    """(input, feed × column): each feed's part of each column on its own."""
    feed = np.arange(len(columns)) * n_feeds // len(columns)
    return np.hstack([columns * (feed == number)[:, None] for number in range(n_feeds)])


def span(columns: NDArray) -> NDArray:
    """An orthonormal basis, without the directions that hold under 1% of the strongest one's power."""
    left, values, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, values > 0.1 * values.max(initial=0)]


def normalised(columns: NDArray) -> NDArray:
    """At unit length; zero stays zero."""
    lengths = np.linalg.norm(columns, axis=-2, keepdims=True)
    return columns / np.where(lengths > 0, lengths, 1)


def any_polarisation(columns: NDArray, n_feeds: int) -> NDArray:
    """A basis of these signatures, whatever the ratio of their feeds."""
    return span(by_feed(normalised(columns), n_feeds))


def with_slopes(columns: NDArray, positions_m: NDArray) -> NDArray:
    """A basis of these signatures as they would be from up to half a beam away."""
    columns = normalised(columns)
    if len(positions_m) >= LEAST_FOR_SLOPES:
        slopes = np.tile(positions_m[:, :2] / positions_m[:, :2].std(), (len(columns) // len(positions_m), 1))
        columns = np.hstack([columns, columns * slopes[:, :1], columns * slopes[:, 1:]])
    return span(columns)


def share_in(basis: NDArray, columns: NDArray) -> NDArray[np.float64]:
    """The part of each column's power that lies in an orthonormal basis."""
    return power(adjoint(basis) @ normalised(columns)).sum(axis=-2)


def beyond_chance(size: int, count: float, least: float) -> float:
    """A share in `count` of `size` dimensions that an unrelated signature does not reach, or `least`."""
    return float(np.clip((count + 5 * np.sqrt(count)) / size, least, 0.9))


def common(loadings: NDArray, basis: NDArray, least: float) -> NDArray:
    """(input, n) the directions of a basis that have more than `least` of their power in the factors."""
    if not (loadings.size and basis.size):
        return basis[:, :0]
    _, cosines, right = np.linalg.svd(adjoint(np.linalg.qr(loadings)[0]) @ basis, full_matrices=False)
    return basis @ adjoint(right[cosines**2 > least])


def take_out(loadings: NDArray, signatures: NDArray) -> tuple[NDArray, NDArray]:
    """The columns that belong to roughly known signatures, and the rest. Together they give the same F Fᴴ."""
    if not (signatures.shape[-1] and loadings.shape[-1]):
        return loadings[..., :0], loadings
    rotation = rotate_out(loadings, signatures, ignore_below=_COMPARABLE)
    return rotation.taken, rotation.rest
