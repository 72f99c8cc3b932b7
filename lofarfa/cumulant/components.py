"""Whitening, reduction to principal components, and the way back to the whole array."""

from dataclasses import dataclass

import numpy as np

from lofarfa.cumulant.samples import N_GROUPS, VoltageSamples, blocks_of, contrasts, grouped_runs
from lofarfa.errors import InputError

_NULL = 1e-12  # Of the largest eigenvalue: above what single-precision rounding leaves of a zero.


@dataclass(frozen=True)
class Components:
    """Components y = `forward` x, strongest first; a signature b of y is `backward` b at the sensors."""

    forward: np.ndarray
    backward: np.ndarray

    def __len__(self) -> int:
        return len(self.forward)

    def leading(self, count: int) -> "Components":
        return Components(self.forward[:count], self.backward[:, :count])


def principal_components(covariance: np.ndarray, whiten: bool) -> Components:
    """The principal components of a (J, J) covariance, without its null directions.

    To `whiten` is to give them unit power. The sensors are then levelled first, so that the choice of
    components does not depend on the gains.
    """
    power = covariance.diagonal().real
    if not np.isfinite(power).all():
        raise InputError("the power of the samples overflows; scale them down")
    live = power > _NULL**2 * power.max()
    if not live.any():
        raise InputError("the samples are constant, so they hold no signal; check the recording")
    level = np.sqrt(power) * live if whiten else np.ones(len(power))
    inverse = np.divide(1, level, out=np.zeros(len(level)), where=level > 0)
    values, vectors = np.linalg.eigh(covariance * inverse * inverse[:, None])
    keep = np.flatnonzero(values > _NULL * values[-1])[::-1]
    vectors = vectors[:, keep]
    scale = np.sqrt(values[keep] if whiten else values[-1])
    return Components((vectors / scale * inverse[:, None]).conj().T, vectors * scale * level[:, None])


def signatures_outside(
    samples: VoltageSamples,
    mean: np.ndarray,
    n_samples: int,
    components: Components,
    columns: np.ndarray,
    kurtoses: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each signature that the kept components miss, and three draws of its sampling noise.

    The sky and uneven receiver noise tilt the principal components away from the signatures, however long
    the record. Cross-cumulants with the beams u_r = b_rᴴ y are blind to both. For the rest e of the
    samples, which is uncorrelated with y, and with g_tr = b_tᴴ b_r::

        cum(e, u_r*, u_r*, u_r) = Σ_t (missing part of a_t) κ_t |g_tr|² g_tr

    Parameters
    ----------
    columns, kurtoses : (components, R) unit signatures b, and their (R,) kurtoses

    Returns
    -------
    (J, R) and (3, J, R)
    """
    beamformer = columns.conj().T @ components.forward
    shape = (N_GROUPS, len(mean), len(beamformer))
    cubic, plain, pseudo = np.zeros((3, *shape), beamformer.dtype)
    counts = np.zeros((N_GROUPS, 1, 1))
    for group, run in grouped_runs((block - mean for block in blocks_of(samples)), n_samples):
        beams = (beamformer @ run).T
        cubic[group] += run @ (beams.conj() * np.abs(beams) ** 2)
        plain[group] += run @ beams.conj()
        pseudo[group] += run @ beams
        counts[group] += run.shape[1]
    power, pseudo_power = (np.einsum("rj,gjr->r", beamformer, sums) / n_samples for sums in (plain, pseudo))
    cross = cubic - 2 * plain * power - pseudo * pseudo_power.conj()
    cross -= components.backward @ (components.forward @ cross)
    overlap = columns.conj().T @ columns
    missing = cross @ np.linalg.pinv(kurtoses[:, None] * np.abs(overlap) ** 2 * overlap)
    return missing.sum(axis=0) / n_samples, contrasts(missing / counts)
