"""From raw matrices to whitened problems: which antennas count, and whether a likelihood exists."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.kernels import kernels
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import adjoint, diagonal, energy, every, power
from lofarfa.factor.whitening import Whitened, whiten_measured

RUINED = "ruined autocorrelations"
_ABSENT = "no autocorrelations"
_WANTED_PARTNERS = 6  # an antenna that flags leave with fewer would limit the automatic order
_STORED_TO = 1e-3  # the relative error that storage may have left in a correlation


class Group(NamedTuple):
    """The matrices of a stack that have the same antennas in use, with only those antennas."""

    members: NDArray  # (n,) their places in the stack
    used: NDArray  # (all antennas,) bool
    matrices: NDArray  # (n, p, p) in double precision, zero where missing
    measured: NDArray | None  # (n, p, p) bool; None if everything is
    weights: NDArray  # (n, p, p) 1 on the measured, unmasked baselines


def groups(matrices: NDArray, unmasked: NDArray, n_factors: int | None) -> Iterator[Group]:
    """Sort (n, p, p) matrices, NaN where missing, by the antennas that they have enough baselines for."""
    matrices = matrices.astype(complex if matrices.dtype.kind == "c" else float, order="C", copy=False)
    if every(np.isfinite(matrices.view(float))) and every(diagonal(matrices)):
        everyone = np.ones(matrices.shape[-1], bool)
        yield Group(np.arange(len(matrices)), everyone, matrices, None, unmasked.astype(float, order="C"))
        return
    measured = np.isfinite(matrices)
    matrices = np.where(measured, matrices, 0)
    if (mirrored := measured.mT & ~measured).any():
        matrices, measured = np.where(mirrored, adjoint(matrices), matrices), measured | mirrored
    diagonal(measured)[...] = diagonal(matrices) != 0
    used = _used(np.asarray(matrices.any(axis=-1)), measured, unmasked, n_factors)
    for pattern in {row.tobytes(): row for row in used}.values():
        members, kept = np.flatnonzero((used == pattern).all(axis=1)), np.flatnonzero(pattern)
        part, has, wanted = (a[members].take(kept, 1).take(kept, 2) for a in (matrices, measured, unmasked))
        yield Group(members, pattern, part, None if has.all() else has, (wanted & has).astype(float))


def _used(alive: NDArray, measured: NDArray, unmasked: NDArray, n_factors: int | None) -> NDArray:
    """(n, p) the live antennas, but for those that flags leave with too few baselines."""
    while (flagged := unmasked & ~measured & alive[:, None] & alive[..., None]).any():
        partners = (unmasked & measured & alive[:, None]).sum(axis=-1)
        typical = median(np.where(alive, partners, np.nan), -1, keepdims=True)
        wanted = np.minimum(n_factors, typical) if n_factors else np.minimum(_WANTED_PARTNERS, typical / 2)
        thin = flagged.any(axis=-1) & (partners < np.maximum(wanted, 1))
        if not thin.any():
            break
        alive = alive & ~thin
    return alive


def whitened(group: Group, n_samples: NDArray, precision: float) -> tuple[Whitened, list[str], NDArray]:
    """Whiten a group, by its autocorrelations wherever a covariance matrix could have them.

    Also returns why each matrix has no likelihood (empty if it has), and (n,) whether it is Hermitian.
    `n_samples` is 0 where unknown, and `precision` is the relative rounding error of the data.
    """
    trust = np.minimum.reduce(group.matrices.diagonal(0, 1, 2).real, 1) > 0
    white, hermitian = _hermitian(whiten_measured(group.matrices, group.weights, level=1, trust=trust))
    fallbacks = []
    for index, data in enumerate(white.data):
        fallback, possible = "", trust[index]
        if group.measured is not None and not group.measured[index].all():
            fallback = "flagged baselines" if group.measured[index].diagonal().all() else _ABSENT
            possible = possible and power(data).max() < 1 + _STORED_TO
        elif possible:
            fallback, possible = _singularity(data, n_samples[index], precision)
        fallbacks.append(fallback if possible or fallback == _ABSENT else RUINED)
        trust[index] = possible
    if not every(white.trusted == trust):
        white, hermitian = _hermitian(whiten_measured(group.matrices, group.weights, level=1, trust=trust))
    return white, fallbacks, hermitian


def _singularity(data: NDArray, n_samples: float, precision: float) -> tuple[str, bool]:
    """Why one whitened matrix has no likelihood, and whether it is positive semidefinite at all."""
    blas, correlation = kernels(data.dtype), data.copy().T
    correlation.ravel("F")[:: len(data) + 1] = 1
    root, failed = blas.potrf(correlation, 1, 0)
    if not (
        failed or 0 < n_samples < len(data) or root.diagonal().real.min() ** 2 < max(2 * precision, 1e-11)
    ):
        return "", True
    return "fewer samples than antennas", blas.least_eigenvalue(correlation) > -1e-5 * len(data)


def _hermitian(white: Whitened) -> tuple[Whitened, NDArray]:
    """With both triangles exactly alike, and (n,) whether they nearly were."""
    skew = np.conjugate(white.data.mT, order="C")
    skew -= white.data
    asymmetry = energy(skew) / (energy(white.data) + white.scale.shape[-1])
    if not every(asymmetry < np.finfo(float).eps ** 2):
        white = white._replace(data=(white.data + adjoint(white.data)) * 0.5)
    return white, asymmetry < _STORED_TO**2
