"""A cold start: which directions in the leading subspace are the calibrators."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.fit import TINY, beam_sums, damped_inverse, normal_matrix
from lofarfa.calibration.matrices import WhitenedMatrices, without
from lofarfa.calibration.recognition import galaxy_products
from lofarfa.calibration.stefcal import unit
from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.stacks import adjoint, applied, outer, power

_RANK = 3
_LIKELIEST = 3  # calibrators that a leading eigenvector is tried as
_STEPS = 3  # with all starts, and as many again with the best
_KEPT = 8
_SAME = 0.5  # phases that share more than half their power are one solution


def alike(phases: NDArray, others: NDArray) -> NDArray[np.bool_]:
    """(..., start, other) whether (..., start, antenna) phases agree, but for noise and a common phase."""
    return power(phases.conj() @ others.mT) > _SAME * phases.shape[-1] ** 2


def _trial_phases(matrices: WhitenedMatrices, weights: NDArray) -> tuple[NDArray, NDArray]:
    """The weighted data, with the strongest directions cut down to the next, and (matrix, start, antenna)."""
    data, strong, sky = weights * without(matrices.data, matrices.strong), matrices.strong, matrices.sky
    values, basis, _ = leading_eigenpairs(data, _RANK, steps=5)
    level = values[:, 1:2].clip(0)
    columns = np.concatenate([basis[..., :1], strong / (np.linalg.norm(strong, axis=1)[:, None] + TINY)], -1)
    changes = np.concatenate([0.75 * (level - values[:, :1]), level.repeat(strong.shape[-1], 1)], axis=1)
    changes /= weights.mean(axis=(1, 2))[:, None]
    data += weights * ((columns * changes[:, None]) @ adjoint(columns))
    # Two directions of about equal strength come out of an eigendecomposition mixed.
    mixed = basis[..., :1] + basis[..., 1:2] * np.array([1, 1j, -1, -1j], np.complex64)
    order = np.argsort(-sky.fluxes_jy, axis=1)[:, None, :_LIKELIEST]
    pairs = (
        (np.concatenate([basis, mixed], axis=-1), np.take_along_axis(sky.wavefronts, order, -1)),
        (strong, sky.wavefronts),
    )
    trials = [unit(leads).mT[:, :, None] * adjoint(wavefronts)[:, None] for leads, wavefronts in pairs]
    return data, np.concatenate([t.reshape(len(t), t.shape[1] * t.shape[2], t.shape[3]) for t in trials], 1)


def quick_phases(matrices: WhitenedMatrices, weights: NDArray) -> NDArray[np.complex64]:
    """(matrix, antenna) the leading eigenvector beside the strong factors, as the calibrator it fits best."""
    data, sky = weights * without(matrices.data, matrices.strong), matrices.sky
    wavefronts, lead = sky.wavefronts, unit(leading_eigenpairs(data).vectors)
    cross = data * outer(adjoint(wavefronts) * np.sqrt(sky.fluxes_jy)[..., None])
    phases = lead * wavefronts.conj()
    for _ in range(_STEPS):
        phases = unit(applied(cross, phases.mT).mT)
    best = beam_sums(cross, phases).argmax(axis=1)
    phases = np.take_along_axis(phases, best[:, None, None], axis=2)[..., 0]
    return np.where(phases == 0, 1, phases)


def galaxy_phases(matrices: WhitenedMatrices) -> NDArray[np.complex64]:
    """(matrix, antenna) those that make the short baselines most like the Galaxy. They need no calibrator."""
    products = galaxy_products(without(matrices.data, matrices.strong), matrices)[0]
    phases = unit(np.linalg.eigh(products)[1][..., -1])
    return np.where(phases == 0, 1, phases)


def starting_phases(matrices: WhitenedMatrices, weights: NDArray) -> tuple[NDArray[np.complex64], NDArray]:
    """(matrix, start, antenna) phases that turn leading directions into calibrators, the best first.

    Each leading eigenvector is tried as each of the likeliest calibrators, and then climbs Σ_k p_k s_kᴴ R s_k
    over phases, with s_k = g ⊙ a_k. The strongest directions are first cut down to the rest, so that one
    interferer cannot outweigh a calibrator that others confirm.

    The (matrix, start) merit is the sum of squares explained, over the most of any start, plus the
    correlation with the Galaxy. It is −∞ for a start that repeats a better one.
    """
    data, phases = _trial_phases(matrices, weights)
    sky, (count, _, n_antennas) = matrices.sky, phases.shape
    wavefronts = np.ascontiguousarray(sky.wavefronts.mT)[:, None]
    normal = normal_matrix(sky.wavefronts, weights)
    inverse = damped_inverse(normal)
    galaxy = galaxy_products(without(matrices.data, matrices.strong), matrices)[0]
    for _ in range(2):
        for _ in range(_STEPS):
            signatures = phases[:, :, None] * wavefronts
            along = (signatures.reshape(count, -1, n_antennas) @ data.mT).reshape(signatures.shape)
            beams = np.vecdot(signatures, along).real
            powers = sky.bounded((beams @ inverse).swapaxes(0, 1)).swapaxes(0, 1)
            explained = np.vecdot(powers, 2 * beams - powers @ normal).clip(0)
            pull = (powers[:, :, None] @ (along * wavefronts.conj()))[:, :, 0]
            phases = unit(pull + phases * (0.3 / n_antennas * explained[..., None]))
        merits = explained / (explained.max(axis=1, keepdims=True) + TINY)
        merits += np.vecdot(phases, phases @ galaxy.mT).real
        ahead = np.argsort(np.argsort(-merits))
        merits[(alike(phases, phases) & (ahead[:, None] < ahead[..., None])).any(axis=-1)] = -np.inf
        best = np.arange(count)[:, None], np.argsort(-merits)[:, :_KEPT]
        phases, merits = phases[best], merits[best]
    return np.where(phases == 0, 1, phases), merits
