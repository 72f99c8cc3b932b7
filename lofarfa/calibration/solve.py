"""Gains from covariance matrices, against the calibrators that are up and beside unknown interferers."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.calibrators import VARIABLE, SkyModel
from lofarfa.calibration.fit import LOW_AMPLITUDE, GainModel, fit_gains, follow, noise_weights
from lofarfa.calibration.gains import Gains, in_data_units, per_jy, unsolved
from lofarfa.calibration.gauge import relative_phases
from lofarfa.calibration.lost_samples import refilled
from lofarfa.calibration.matrices import (
    WhitenedMatrices,
    baselines_to_fit,
    ranks,
    row_sums,
    whitened,
    with_another_factor,
    without,
)
from lofarfa.calibration.quality import Quality, input_quality
from lofarfa.calibration.recognition import LEAST_ODDS, Odds, odds_of_sky
from lofarfa.calibration.stack import Stack
from lofarfa.calibration.start import alike, galaxy_phases, quick_phases, starting_phases
from lofarfa.calibration.stefcal import unit
from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.rank import eigenvalue_threshold
from lofarfa.factor.robust import robust_sigma
from lofarfa.factor.stacks import energy
from lofarfa.factor.whitening import SKY_CORRELATION
from lofarfa.sky.mirror import vote

_DEPTHS, _TRIES = 3, 2  # of a cold search: factors taken out beforehand, and starts for each
_FALSE_ALARM = 1e-4  # that noise is taken for a signal
_MOST_GALAXY_FITTED = 0.1  # the share of its baselines; with more, a fit would keep what that start gave it
_FLARING = 10  # times its quiet level, from which the Sun may be a transmitter
_MOST_DISAGREEMENT = 2  # of two solutions' phases, in units of their errors
_HIDDEN = 0.1  # the sky's share of the sum of squares, below which interference hides it


@dataclass(frozen=True, eq=False)
class _Attempt(Stack):
    matrices: WhitenedMatrices
    fit: GainModel
    quality: Quality
    odds: Odds


@dataclass(frozen=True, eq=False)
class _Solver:
    positions_m: NDArray[np.float64]
    n_factors: int | None

    def rough_weights(self, matrices: WhitenedMatrices) -> NDArray[np.float32]:
        """Before there is a model, all the sky counts as confusion."""
        return (
            noise_weights(matrices, without(matrices.data, matrices.strong), self.positions_m)
            * matrices.fitted
        )

    def attempt(
        self, matrices: WhitenedMatrices, weights: NDArray, phases: NDArray, tried: int = 0
    ) -> _Attempt:
        """Each start that was tried before is one more chance for a wrong solution, and lowers the odds."""
        if (rough := ~matrices.trusted).any():
            # Without autocorrelations the scale is rough, and the calibrators alone give a better one.
            part = matrices[rough]
            gains = fit_gains(part, weights[rough], phases[rough], self.positions_m, most_added=0).gains
            matrices = matrices.updated(rough, part.with_noise(np.abs(gains).clip(LOW_AMPLITUDE) ** 2))
        fit = fit_gains(matrices, weights, phases, self.positions_m, self.n_factors)
        odds = odds_of_sky(matrices, fit)
        odds = replace(odds, log_odds=odds.log_odds - np.log(1 + tried))
        return _Attempt(matrices, fit, input_quality(matrices, fit), odds)

    def best_start(self, matrices: WhitenedMatrices, tried: int = 0) -> _Attempt:
        """Follow up the most promising starts, until one is beyond doubt. `tried` others came before."""
        weights = self.rough_weights(matrices)
        if tried or matrices.sky.is_map.any():
            return _unless_transmitter(self, self.thorough_start(matrices, weights, tried))
        best = self.attempt(matrices, weights, quick_phases(matrices, weights))
        if (again := ~(best.odds.settled & best.odds.galaxy_seen)).any():
            best = _better(best, again, self.thorough_start(matrices[again], weights[again], tried))
        return _unless_transmitter(self, best)

    def thorough_start(self, matrices: WhitenedMatrices, weights: NDArray, tried: int) -> _Attempt:
        phases, merits = starting_phases(matrices, weights)
        best = self.attempt(matrices, weights, phases[:, 0], tried)
        if (again := matrices.sky.is_map).any():
            rival = self.attempt(matrices[again], weights[again], galaxy_phases(matrices[again]))
            best = _better(best, again, rival)
        for start in range(1, _TRIES):
            if (again := ~best.odds.settled & np.isfinite(merits[:, start])).any():
                best = _better(
                    best,
                    again,
                    self.attempt(matrices[again], weights[again], phases[again, start], tried + start),
                )
        return best

    def search(self, matrices: WhitenedMatrices) -> _Attempt:
        """From a cold start.

        An interferer a few times as strong as the calibrators spoils the starts. So where a matrix
        stays in doubt, its leading factor is taken out exactly, and the rest is searched again. The last
        start is from the Galaxy, for calibrators that it outshines. The fit must then be free to leave it.
        """
        best, given = self.best_start(matrices), matrices
        if (doubtful := ~best.odds.settled).any():
            doubtful[doubtful] = ~_only_noise(matrices[doubtful])
        pending = doubtful
        for depth in range(1, _DEPTHS + 1):
            # One factor is all that can hide in a calibrator.
            odds = replace(best.odds, too_bright=best.odds.too_bright & (depth == 1))
            if not (pending := pending & ~odds.settled).any():
                break
            deeper, grew = with_another_factor(matrices[pending])
            matrices = matrices.updated(pending, deeper)
            pending[pending] = grew
            if pending.any():
                best = _better(best, pending, self.best_start(matrices[pending], depth * _TRIES))
        if (again := doubtful & ~best.odds.recognised).any():
            again &= given.galaxy_fitted < _MOST_GALAXY_FITTED
        if again.any():
            part = given[again]
            rival = self.attempt(part, self.rough_weights(part), galaxy_phases(part), (_DEPTHS + 1) * _TRIES)
            best = _better(best, again, rival)
        return best


def _better(best: _Attempt, which: NDArray[np.bool_], rival: _Attempt) -> _Attempt:
    """With a rival for some of the matrices, wherever it has the greater odds."""
    wins, which = rival.odds.log_odds > best.odds.log_odds[which], which.copy()
    which[which] = wins
    return best.updated(which, rival[wins]) if wins.any() else best


def _only_noise(matrices: WhitenedMatrices) -> NDArray[np.bool_]:
    """Whether not even one factor passes the rank test, on the short and the long baselines together."""
    present = matrices.present.astype(np.float32)
    variance = energy(matrices.data) / present.sum(axis=(1, 2))
    largest = leading_eigenpairs(matrices.data).values[:, 0]
    return largest < eigenvalue_threshold(present, variance, _FALSE_ALARM)


def _hidden(matrices: WhitenedMatrices) -> NDArray[np.bool_]:
    """Whether strong factors are nearly all that the long baselines hold."""
    whole, rest = (
        matrices.fitted * data for data in (matrices.data, without(matrices.data, matrices.strong))
    )
    return energy(rest) < _HIDDEN * energy(whole)


def _unless_transmitter(solver: _Solver, best: _Attempt) -> _Attempt:
    """A transmitter below the Sun can pass for a flare, and then sets the phases. So the rest must agree."""
    sky, powers = best.matrices.sky, best.fit.powers
    quiet = np.fmax(per_jy(sky, powers), best.fit.diffuse) * (sky.fluxes_jy @ VARIABLE)
    flaring = powers @ VARIABLE > np.maximum(_FLARING * quiet, powers @ ~VARIABLE)
    if not (flaring := flaring & (sky.fluxes_jy @ ~VARIABLE > 0)).any():
        return best
    first = best[flaring]
    part, sky = first.matrices, first.matrices.sky
    if (weak := ranks(part.strong) == 0).any():
        part = part.updated(weak, with_another_factor(part[weak])[0])
    sunless = replace(sky, wavefronts=sky.wavefronts * ~VARIABLE, fluxes_jy=sky.fluxes_jy * ~VARIABLE)
    rival = solver.best_start(replace(part, sky=sunless))
    offsets = relative_phases(np.where(rival.quality.sound, first.fit.gains * rival.fit.gains.conj(), np.nan))
    disagrees = robust_sigma(offsets / rival.quality.errors, 1) > _MOST_DISAGREEMENT
    wins = rival.odds.recognised & (disagrees | ~first.odds.recognised)
    flaring[flaring] = wins
    return best.updated(flaring, rival[wins]) if wins.any() else best


def _cold(solver: _Solver, matrices: WhitenedMatrices) -> tuple[_Attempt, NDArray[np.intp]]:
    """The best attempts and their statuses."""
    best = solver.search(matrices)
    statuses = np.where(best.odds.recognised, status.code(status.OK), status.code(status.UNRECOGNISED))
    if (failed := ~best.odds.recognised).any():
        statuses[failed & _hidden(matrices)] = status.code(status.INTERFERENCE)
        statuses[failed & _only_noise(matrices)] = status.code(status.ONLY_NOISE)
    doubtful = (failed | ~best.odds.galaxy_seen) & (statuses != status.code(status.ONLY_NOISE))
    if doubtful.any():
        mirrored = solver.best_start(matrices[doubtful].conjugated()).odds.log_odds
        for number, log_odds in zip(np.flatnonzero(doubtful), mirrored, strict=True):
            if vote(np.exp(best.odds.log_odds[number]), np.exp(log_odds), LEAST_ODDS, LEAST_ODDS) < 0:
                statuses[number] = status.code(status.MIRRORED)
    return best, statuses


def _with_lost_samples(solver: _Solver, best: _Attempt, statuses: NDArray, masks: NDArray) -> _Attempt:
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
    solver: _Solver, matrices: WhitenedMatrices, phases: NDArray
) -> tuple[_Attempt, NDArray[np.intp]]:
    """From earlier phases. Where those no longer hold, from a cold start."""
    best = solver.attempt(matrices, matrices.fitted / np.float32(SKY_CORRELATION**2), phases)
    best, statuses = _unless_transmitter(solver, best), np.full(len(matrices), status.code(status.OK))
    same = alike(unit(best.fit.gains)[:, None], phases[:, None])[:, 0, 0]
    if (lost := ~(same & best.odds.recognised)).any():
        found, statuses[lost] = _cold(solver, matrices[lost])
        best = best.updated(lost, found)
    return best, statuses


def _warm(solver: _Solver, matrices: WhitenedMatrices, earlier: Gains, with_responses: NDArray) -> Gains:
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
        found = found.updated(
            changed,
            in_data_units(
                best.matrices, best.fit, best.quality, statuses, with_responses[changed], solver.positions_m
            ),
        )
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
    n_factors : the columns of F. By default, as many as help the gains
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
    solver = _Solver(positions_m, n_factors)
    with_responses = np.broadcast_to(with_responses, len(able))[able]
    if earlier is not None:
        return result.updated(able, _warm(solver, matrices, earlier[able], with_responses))
    best, statuses = _cold(solver, matrices)
    best = _with_lost_samples(solver, best, statuses, masks[which])
    return result.updated(
        able, in_data_units(best.matrices, best.fit, best.quality, statuses, with_responses, positions_m)
    )
