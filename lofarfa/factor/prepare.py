"""From raw matrices to whitened problems: which antennas count, and whether a likelihood exists."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.definite import pivots
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import adjoint, cast, diagonal, energy, every, members, power
from lofarfa.factor.whitening import Whitened, whiten_measured

RUINED = "ruined autocorrelations"
_ABSENT = "no autocorrelations"
_WANTED_PARTNERS = 6  # an antenna that flags leave with fewer would limit the automatic order
_WEAK = 0.25  # where every antenna has more than this share of power to itself, sources count as weak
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
        yield Group(np.arange(len(matrices)), everyone, matrices, None, cast(unmasked, float))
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


def whitened(group: Group, n_samples: NDArray, precision: float) -> tuple[Whitened, NDArray, NDArray]:
    """Whiten a group, by its autocorrelations wherever a covariance matrix could have them.

    Those matrices keep their diagonal of 1. Also returns (n,) why each matrix has no likelihood (empty if it
    has), and whether its sources are weak. `n_samples` is 0 where unknown, and `precision` is the relative
    rounding error of the data.
    """
    trust = np.minimum.reduce(group.matrices.diagonal(0, 1, 2).real, 1) > 0
    white, p = whiten_measured(group.matrices, group.weights, level=1, trust=trust), group.matrices.shape[-1]
    fallbacks, weak, whole = np.full(len(trust), "", object), np.zeros(len(trust), bool), trust.copy()
    if group.measured is not None and (gaps := ~group.measured.all(axis=(1, 2))).any():
        greatest = power(white.data[gaps]).max(axis=(1, 2))
        fallbacks[gaps] = np.where(diagonal(group.measured)[gaps].all(axis=1), "flagged baselines", _ABSENT)
        trust[gaps] &= greatest < 1 + _STORED_TO
        weak[gaps], whole[gaps] = greatest < _WEAK, False
    diagonal(white.data)[white.trusted] = 1
    own = np.ones(len(trust))
    own[whole] = pivots(members(white.data, whole)).min(axis=1)
    weak |= whole & (own > _WEAK)
    singular = whole & ((n_samples > 0) & (n_samples < p) | ~(own >= max(2 * precision, 1e-11)))
    if np.count_nonzero(singular):
        fallbacks[singular], shifted = "fewer samples than antennas", white.data[singular]
        diagonal(shifted)[...] += 1e-5 * p
        trust[singular] = pivots(shifted)[:, -1] > 0
    if not every(trust):
        fallbacks[~trust & (fallbacks != _ABSENT)] = RUINED
    if not every(white.trusted == trust):
        white = whiten_measured(group.matrices, group.weights, level=1, trust=trust)
        diagonal(white.data)[trust] = 1
    return white, fallbacks, weak & trust


def in_precision(white: Whitened, single: bool) -> tuple[Whitened, NDArray]:
    """With both triangles alike to rounding, and (n,) whether they nearly were."""
    data = (
        white.data.astype(np.complex64 if white.data.dtype.kind == "c" else np.float32)
        if single
        else white.data
    )
    skew = np.conjugate(data.mT, order="C")
    skew -= data
    asymmetry = energy(skew) / np.maximum(energy(data), data.shape[-1])
    if not every(asymmetry < np.finfo(data.dtype).eps ** 2):
        data = data + 0.5 * skew
    return white._replace(data=data, weights=cast(white.weights, data.real.dtype)), asymmetry < _STORED_TO**2
