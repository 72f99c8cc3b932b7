"""The search for the sky's own solution among all that fit, from a cold start, and why it may fail."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.calibrators import VARIABLE
from lofarfa.calibration.descent import fit_gains, with_field_sources
from lofarfa.calibration.fit import LOW_AMPLITUDE, GainModel, noise_weights
from lofarfa.calibration.gains import per_jy
from lofarfa.calibration.gauge import relative_phases
from lofarfa.calibration.matrices import (
    WhitenedMatrices,
    ranks,
    with_another_factor,
    without,
)
from lofarfa.calibration.quality import Quality, input_quality
from lofarfa.calibration.recognition import LEAST_ODDS, Odds, odds_of_sky
from lofarfa.calibration.stack import Stack
from lofarfa.calibration.start import galaxy_phases, quick_phases, starting_phases
from lofarfa.calibration.stefcal import unit
from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.rank import eigenvalue_threshold
from lofarfa.factor.robust import robust_sigma
from lofarfa.factor.stacks import energy
from lofarfa.sky.mirror import vote

_DEPTHS, _TRIES = 3, 2  # of a cold search: factors taken out beforehand, and starts for each
_FALSE_ALARM = 1e-4  # that noise is taken for a signal
_MOST_GALAXY_FITTED = 0.1  # the share of its baselines; with more, a fit would keep what that start gave it
_FLARING = 10  # times its quiet level, from which the Sun may be a transmitter
_MOST_DISAGREEMENT = 2  # of two solutions' phases, in units of their errors
_CLEARLY_BETTER = 10  # a ratio of odds
_HIDDEN = 0.1  # the sky's share of the sum of squares, below which interference hides it


@dataclass(frozen=True, eq=False)
class Attempt(Stack):
    matrices: WhitenedMatrices
    fit: GainModel
    quality: Quality
    odds: Odds


@dataclass(frozen=True, eq=False)
class Solver:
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
    ) -> Attempt:
        """Each start that was tried before is one more chance for a wrong solution, and lowers the odds."""
        if (rough := ~matrices.trusted).any():
            # Without autocorrelations the scale is rough, and the calibrators alone give a better one.
            part = matrices[rough]
            gains = fit_gains(part, weights[rough], phases[rough], self.positions_m, most_added=0).gains
            matrices = matrices.updated(rough, part.with_noise(np.abs(gains).clip(LOW_AMPLITUDE) ** 2))
        fit = fit_gains(matrices, weights, phases, self.positions_m, self.n_factors)
        odds = odds_of_sky(matrices, fit)
        odds = replace(odds, log_odds=odds.log_odds - np.log(1 + tried))
        fit = with_field_sources(matrices, fit, odds.recognised, self.positions_m, self.n_factors)
        return Attempt(matrices, fit, input_quality(matrices, fit), odds)

    def best_start(self, matrices: WhitenedMatrices, tried: int = 0) -> Attempt:
        """Follow up the most promising starts, until one is beyond doubt. `tried` others came before."""
        weights = self.rough_weights(matrices)
        if tried or matrices.sky.is_map.any():
            return unless_transmitter(self, self.thorough_start(matrices, weights, tried))
        best = self.attempt(matrices, weights, quick_phases(matrices, weights))
        if (again := ~(best.odds.settled & best.odds.galaxy_seen)).any():
            best = _better(best, again, self.thorough_start(matrices[again], weights[again], tried))
        return unless_transmitter(self, best)

    def thorough_start(self, matrices: WhitenedMatrices, weights: NDArray, tried: int) -> Attempt:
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

    def search(self, matrices: WhitenedMatrices) -> Attempt:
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


def _better(best: Attempt, which: NDArray[np.bool_], rival: Attempt) -> Attempt:
    """With a rival for some of the matrices, wherever it has the greater odds.

    With more strong factors than a recognised solution it needs far greater ones: they may be needless.
    """
    deeper = ranks(rival.matrices.strong) > ranks(best.matrices.strong)[which]
    least = best.odds.log_odds[which] + (deeper & best.odds.recognised[which]) * np.log(_CLEARLY_BETTER)
    wins, which = rival.odds.log_odds > least, which.copy()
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


def unless_transmitter(solver: Solver, best: Attempt) -> Attempt:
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
    rival = solver.best_start(part := replace(part, sky=sunless))
    if (lost := ~rival.odds.recognised).any():  # even a transmitter's phases are a fair start
        own = part[lost]
        rival = _better(
            rival, lost, solver.attempt(own, solver.rough_weights(own), unit(first.fit.gains[lost]))
        )
    offsets = relative_phases(np.where(rival.quality.sound, first.fit.gains * rival.fit.gains.conj(), np.nan))
    disagrees = robust_sigma(offsets / rival.quality.errors, 1) > _MOST_DISAGREEMENT
    wins = rival.odds.recognised & (disagrees | ~first.odds.recognised)
    flaring[flaring] = wins
    return best.updated(flaring, rival[wins]) if wins.any() else best


def solve_cold(solver: Solver, matrices: WhitenedMatrices) -> tuple[Attempt, NDArray[np.intp]]:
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
