"""A cold start: which directions in the leading subspace are the calibrators."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.descent import TINY, allowed, damped_inverse, squared, unit
from lofarfa.calibration.evidence import GalaxyTest

_RANK = 3
_STEPS = 6
_LIKELIEST = 3  # calibrators that a leading direction is tried as
_KEPT = 8  # starts that climb on after the first half of the steps
_SAME = 0.5


def leading_subspace(data: NDArray, count: int) -> tuple[NDArray, NDArray]:
    """About the largest eigenvalues of a Hermitian matrix, falling, with their (antenna, count) vectors."""
    shift = np.sqrt(squared(data).sum() / len(data)) + TINY
    shifted = data * (1 / shift) + np.eye(len(data), dtype=np.float32)
    basis = shifted[:, np.linspace(0, len(data) - 1, min(count + 3, len(data))).astype(int)]
    for _ in range(2):
        basis = np.linalg.qr(shifted @ (shifted @ (shifted @ basis)))[0]
    values, rotation = np.linalg.eigh(basis.conj().T @ data @ basis)
    return values[::-1][:count], basis @ rotation[:, ::-1][:, :count]


def alike(phases: NDArray, others: NDArray) -> NDArray[np.bool_]:
    """(row, other) whether rows of phases are the same solution, but for noise and a common phase."""
    return squared(phases.conj() @ others.T) > _SAME * phases.shape[-1] ** 2


def _levelled(data: NDArray, weights: NDArray, strong: NDArray) -> tuple[NDArray, NDArray]:
    """The data with the strongest directions cut down to the next, and (antenna, lead) their phases."""
    values, basis = leading_subspace(data, _RANK)
    level = max(values[1], 0)
    columns = np.concatenate([basis[:, :1], strong / (np.linalg.norm(strong, axis=0) + TINY)], axis=1)
    changes = np.array([0.75 * (level - values[0])] + [level] * strong.shape[1], np.float32) / weights.mean()
    # Two directions of about equal strength come out of an eigendecomposition mixed.
    mixed = basis[:, :1] + basis[:, 1:2] * np.array([1, 1j, -1, -1j], np.complex64)
    leads = unit(np.concatenate([basis, mixed], axis=1))
    return data + weights * ((columns * changes) @ columns.conj().T), leads


def start_powers(data: NDArray, phases: NDArray, vectors: NDArray, limits: NDArray, gram: NDArray) -> NDArray:
    """(start, source) the powers that fit best with (start, antenna) phases for gains."""
    signatures = phases[:, :, None] * vectors
    return allowed((signatures.conj() * (data @ signatures)).real.sum(axis=1) @ damped_inverse(gram), limits)


def candidates(
    data: NDArray,
    weights: NDArray,
    strong: NDArray,
    vectors: NDArray,
    limits: NDArray,
    gram: NDArray,
    test: GalaxyTest,
) -> tuple[NDArray[np.complex64], NDArray[np.float32], NDArray[np.float32]]:
    """Different phases that turn leading directions into calibrators, the most promising first.

    Each leading eigenvector is tried as each of the likeliest calibrators, and then climbs
    Σ_k p_k s_kᴴ C s_k over phases, with s_k = g ⊙ a_k. The strongest directions are first cut down to the
    rest, so that one interferer cannot outweigh a calibrator that others confirm.

    Parameters
    ----------
    data : (antenna, antenna) without the `strong` (antenna, factor) factors
    vectors : (antenna, source), the likely brightest first
    limits : as in `CalibratorSky`
    gram : (source, source) the sum of `descent.overlaps`

    Returns
    -------
    (start, antenna) phases, (start, source) powers, and (start,) a merit: the sum of squares explained over
    the most of any start, plus the correlation with the Galaxy.
    """
    levelled, leads = _levelled(data, weights, strong)
    n_antennas, conjugate = len(vectors), vectors.conj()[:, None]
    trials = leads[:, :, None] * conjugate[..., :_LIKELIEST], unit(strong)[:, :, None] * conjugate
    gains = np.concatenate([trial.reshape(n_antennas, -1) for trial in trials], axis=1)
    inverse = damped_inverse(gram)
    for step in range(1, _STEPS + 1):
        signatures = gains[:, :, None] * vectors[:, None]
        along = (levelled @ signatures.reshape(n_antennas, -1)).reshape(signatures.shape) * conjugate
        along = along.transpose(1, 0, 2)
        beams = (gains.conj().T[:, None] @ along)[:, 0].real
        powers = allowed(beams @ inverse, limits)
        scores = (powers * (2 * beams - powers @ gram)).sum(axis=1).clip(0)
        gains = unit((along @ powers[:, :, None])[:, :, 0].T + gains * (0.3 * scores / n_antennas))
        if step % (_STEPS // 2) == 0:
            merits = scores / (scores.max() + TINY) + test.correlation(gains)
            order = np.argsort(-merits)
            order = order[~np.tril(alike(gains.T[order], gains.T[order]), -1).any(axis=1)][:_KEPT]
            gains, merits = gains[:, order], merits[order]
    return gains.T, start_powers(data, gains.T, vectors, limits, gram), merits
