"""Eigenvalues of the quadricovariance: those of greatest magnitude, and how many stand above the noise."""

import numpy as np

NEGLIGIBLE = 1e-11  # Of the largest eigenvalue: what rounding leaves of a zero.
DISTORTING = 0.15  # Of the weakest source's eigenvalue: a source above this must not be left out.
_MOST_BURSTS = 4
_BURST_MARGIN = 6
_DENSE_SIZE = 150
_SPARE_VECTORS = 10


def all_eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors (columns) of a symmetric matrix, by falling magnitude."""
    values, vectors = np.linalg.eigh(matrix)
    order = np.argsort(-np.abs(values))
    return values[order], vectors[:, order]


def dominant_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """At least `count` eigenpairs by falling magnitude; those beyond `count` may be rough.

    Large matrices use subspace iteration, for as long as that is cheaper than the full decomposition.
    """
    size, width = len(matrix), count + _SPARE_VECTORS
    if size > max(_DENSE_SIZE, 3 * width):
        image = matrix @ np.random.default_rng(0).standard_normal((size, width))
        for _ in range(2 * size // width):
            basis = np.linalg.qr(image)[0]
            image = matrix @ basis
            values, rotation = all_eigenpairs(basis.T @ image)
            vectors, image = basis @ rotation, image @ rotation
            misfit = np.linalg.norm((image - vectors * values)[:, :count])
            if misfit <= NEGLIGIBLE * abs(values[0]) + 1e-6 * abs(values[count]):
                return values, vectors
    return all_eigenpairs(matrix)


def noise_level(noise: np.ndarray, signal: np.ndarray) -> float:
    """The largest eigenvalue that sampling noise makes outside the orthonormal columns of `signal`.

    `noise` holds (draws, D, D) samples of it. Leaving the signal's directions out matters: a pulsed
    source's own kurtosis is so uncertain that it would hide every steady source.
    """
    norms = []
    for draw in noise:
        outside = draw - signal @ (signal.T @ draw)
        outside -= (outside @ signal) @ signal.T
        if len(draw) <= _DENSE_SIZE or not outside.any():
            values = np.linalg.eigvalsh(outside)
        else:
            from scipy.sparse.linalg import eigsh

            start = np.random.default_rng(0).standard_normal(len(draw))
            values = eigsh(outside, 1, v0=start, tol=1e-2, return_eigenvectors=False)
        norms.append(np.abs(values).max())
    return float(np.mean(norms))


def count_significant(values: np.ndarray, vectors: np.ndarray, noise: np.ndarray) -> int:
    """How many of all the eigenvalues of K are sources: its rank, or with `noise` those above ‖K₁ − K₂‖₂.

    K₁ and K₂ come from two halves of the record, so their difference is twice the noise in K. It is
    measured again outside the sources found so far, until no more appear. An eigenvalue so near the last
    source's that leaving it out would distort the signatures needs only 1.5 times the noise. Both margins
    grow as the space that is left shrinks, because the noise is then known less well.

    A burst that falls in one half differs between them by its whole size, and would pass for noise. So an
    eigenvalue also counts if it towers over the noise that is left without it and its neighbours.
    """
    magnitudes = np.abs(values)
    rank = int(np.sum(magnitudes > NEGLIGIBLE * magnitudes[0]))
    if not len(noise):
        return rank
    count = 0
    while count < rank:
        near = magnitudes > DISTORTING * magnitudes[count - 1] if count else False
        margin = np.where(near, 1.5, 2) + 16 / (len(values) - count) ** 2
        above = int(np.sum((magnitudes > margin * noise_level(noise, vectors[:, :count]))[:rank]))
        if above <= count and (ahead := count + min(_MOST_BURSTS, (len(values) - count) // 4)) > count:
            burst_margin = _BURST_MARGIN + 100 / (len(values) - ahead) ** 2
            level = burst_margin * noise_level(noise, vectors[:, :ahead])
            above = int(np.sum(magnitudes[:rank] > level))
        if above <= count:
            break
        count = above
    return count
