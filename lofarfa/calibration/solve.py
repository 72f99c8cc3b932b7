"""Gains from covariance matrices, against the calibrators that are up and beside unknown interferers."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.calibrators import SkyModel
from lofarfa.calibration.descent import follow
from lofarfa.calibration.gains import Gains, in_data_units, unsolved
from lofarfa.calibration.lost_samples import refilled
from lofarfa.calibration.matrices import (
    WhitenedMatrices,
    baselines_to_fit,
    ranks,
    row_sums,
    whitened,
)
from lofarfa.calibration.quality import input_quality
from lofarfa.calibration.search import Attempt, Solver, solve_cold, unless_transmitter
from lofarfa.calibration.start import alike
from lofarfa.calibration.stefcal import unit
from lofarfa.factor.whitening import SKY_CORRELATION


def _with_lost_samples(solver: Solver, best: Attempt, statuses: NDArray, masks: NDArray) -> Attempt:
    """Solved once more, by the steps that whole data would take. Only measured samples give the errors."""
    sound = best.quality.sound & (statuses == status.code(status.OK))[:, None]
    filled, which = refilled(best.matrices, best.fit, replace(best.quality, sound=sound), masks)
    if not which.any():
        return best
    first, second = best[which], solver.best_start(filled)
    same = alike(unit(first.fit.gains)[:, None], unit(second.fit.gains)[:, None])[:, 0, 0]
    same &= second.odds.recognised
    second = replace(first, matrices=second.matrices, fit=replace(second.fit, outliers=first.fit.outliers))
    return best.updated(which, first.updated(same, second[same]) if same.any() else first)


def _from_phases(
    solver: Solver, matrices: WhitenedMatrices, phases: NDArray
) -> tuple[Attempt, NDArray[np.intp]]:
    """From earlier phases. Where those no longer hold, from a cold start."""
    best = solver.attempt(matrices, matrices.fitted / np.float32(SKY_CORRELATION**2), phases)
    best, statuses = unless_transmitter(solver, best), np.full(len(matrices), status.code(status.OK))
    same = alike(unit(best.fit.gains)[:, None], phases[:, None])[:, 0, 0]
    if (lost := ~(same & best.odds.recognised)).any():
        found, statuses[lost] = solve_cold(solver, matrices[lost])
        best = best.updated(lost, found)
    return best, statuses


def _as_gains(solver: Solver, best: Attempt, statuses: NDArray, with_responses: NDArray) -> Gains:
    return in_data_units(best.matrices, best.fit, best.quality, statuses, with_responses, solver.positions_m)


def _warm(solver: Solver, matrices: WhitenedMatrices, earlier: Gains, with_responses: NDArray) -> Gains:
    """Where the whole earlier model still fits, it needs no new test. Elsewhere only its phases are kept."""
    start = earlier.as_start(matrices)
    found = unsolved(np.full(len(matrices), status.code(status.OK)), matrices.sky)
    if (steady := matrices.trusted & (ranks(matrices.strong) <= ranks(start.factors))).any():
        part = matrices[steady]
        fit, holds = follow(part, start[steady], solver.positions_m, solver.n_factors)
        quality = input_quality(part, fit, earlier.redundancy[steady])
        found = found.updated(
            steady,
            in_data_units(
                part, fit, quality, found.statuses[steady], with_responses[steady], solver.positions_m
            ),
        )
        steady[steady] = holds
    if (changed := ~(steady & found.good)).any():
        best, statuses = _from_phases(solver, matrices[changed], unit(start.gains[changed]))
        found = found.updated(changed, _as_gains(solver, best, statuses, with_responses[changed]))
    return found


def solve_gains(
    covariance: NDArray,
    masks: NDArray,
    n_samples: NDArray,
    sky: SkyModel,
    positions_m: NDArray,
    *,
    n_factors: int | None = None,
    earlier: Gains | None = None,
    with_responses: NDArray | bool = False,
) -> Gains:
    """Fit R = G (A P Aᴴ + d D) Gᴴ + F Fᴴ + Ψ to each matrix, with Ψ free on its mask.

    Parameters
    ----------
    covariance : (matrix, antenna, antenna), NaN where missing. The autocorrelations may be absent
    masks : the same shape, True on the diagonal and the short baselines
    n_samples : (matrix,) bandwidth × time
    n_factors : the columns of F. By default, as many as help the gains; that fit also checks any other
    earlier : good gains of a moment ago, which are tried before a cold start
    with_responses : (matrix,) where to measure those
    """
    fitted = baselines_to_fit(covariance, masks)
    up = sky.fluxes_jy.any(axis=1) | sky.is_map
    enough = (row_sums(fitted) > 0).sum(axis=1) >= status.LEAST_ANTENNAS
    result = unsolved(np.where(up, status.code(status.TOO_FEW), status.code(status.NO_CALIBRATOR)), sky)
    if not (able := up & enough).any():
        return result
    which = slice(None) if able.all() else able
    matrices = whitened(covariance[which], fitted[which], n_samples[which], sky[able])
    with_responses = np.broadcast_to(with_responses, len(able))[able]

    def solved(solver: Solver) -> Gains:
        if earlier is not None:
            return _warm(solver, matrices, earlier[able], with_responses)
        best, statuses = solve_cold(solver, matrices)
        best = _with_lost_samples(solver, best, statuses, masks[which])
        return _as_gains(solver, best, statuses, with_responses)

    found = solved(Solver(positions_m, n_factors))
    if n_factors is not None:
        # The gains take up an interferer that has no factor, and the residual does not show by how much.
        found = found.checked_by(solved(Solver(positions_m, None)))
    return result.updated(able, found)
