"""From a start to the nearest best `GainModel`, by Newton steps and StEFCal in turns."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.calibrators import VARIABLE
from lofarfa.calibration.field_sources import Coverage, FieldSources, coverage, is_compact, with_more_sources
from lofarfa.calibration.fit import (
    LOW_AMPLITUDE,
    MOST_MISFIT,
    TINY,
    GainModel,
    Start,
    amplitude_prior,
    beam_sums,
    damped_inverse,
    less_sky,
    normal_matrix,
    reweighted,
)
from lofarfa.calibration.matrices import WhitenedMatrices, ranks, with_column, without
from lofarfa.calibration.stack import Stack
from lofarfa.calibration.stefcal import information, products, stefcal, unit
from lofarfa.factor.rotation import rotate_out, subspace_match
from lofarfa.factor.stacks import inner, members, orthogonal, power

_STEADY = 0.7  # a model still held if fitting it anew leaves this share of its cost
_MOST_FACTORS = 4  # besides the strong ones
_TAKEN = 0.7  # the share of a calibrator's signature in the factors, above which they hold the calibrator
_ROUGH, _FINE = np.radians([0.75, 0.4])  # r.m.s., of the way that is left to the gains
_SLOWEST = 0.85  # the ratio of one step to the last, by which the way that is left is forecast
_QUICKER = 4  # without factors or short baselines, each step is at most a quarter of the one before
MOST_ROUNDS, _MOST_ROUGH_ROUNDS = 20, 8  # of one descent; only wrong starts need more of the rough ones
_FEW_OUTLIERS = 1e-3  # of the samples: leaving them out wrongly moves the gains by 3% of their errors
_OVERSHOOT = 1.2  # a round that raises the cost by this factor is taken back


def _stepped_gains(
    matrices: WhitenedMatrices, rest: NDArray, sky: NDArray, fit: GainModel, free_amplitudes: bool
) -> NDArray[np.complex64]:
    """Two steps of StEFCal, on the data less the factors.

    Mixing a factor into a calibrator's signature leaves the fit nearly as it is, but makes the amplitudes
    uneven. So they are first held at 1, but for inputs that clearly have less, and then drawn toward 1 by a
    prior with heavy tails. An input that has lost its autocorrelation is free throughout.
    """
    cross, squares = products(rest, sky, fit.weights)
    if free_amplitudes:
        weight = ~matrices.guessed * amplitude_prior(fit.gains)
        return stefcal(cross, squares, fit.gains, steps=2, prior=unit(fit.gains), prior_weight=weight)
    sizes = np.abs(np.matvec(cross, fit.gains)) / (information(squares, fit.gains) + TINY)
    sizes /= sizes.sum(axis=1, keepdims=True) / (sizes > 0).sum(axis=1, keepdims=True).clip(1) + TINY
    held = np.where(((sizes < LOW_AMPLITUDE) | matrices.guessed) & (sizes > 0), sizes, 1)
    return stefcal(cross, squares, unit(fit.gains) * held, steps=2, phase_only=True)


@dataclass(frozen=True, eq=False)
class _Descent(Stack):
    """The `fit` to try next, and what the steps from it need.

    Attributes
    ----------
    inverse, curvature, uv : for the steps of the calibrators' powers, of the Galaxy's, and of any sources
    tolerance, step : (matrix,) root mean squares of the gains: the way that may be left, and the last step
    step_length : (matrix, 1, 1) the share of the factors' and the sources' step that is taken
    """

    matrices: WhitenedMatrices
    fit: GainModel
    inverse: NDArray[np.float32]
    curvature: NDArray[np.float32]
    uv: Coverage | None
    tolerance: NDArray[np.float64]
    step: NDArray[np.float64]
    step_length: NDArray[np.float32]


def _stepped(
    descent: _Descent, fit: GainModel, weighted: NDArray, cost: NDArray, free_amplitudes: bool
) -> GainModel:
    """Take Newton steps of the fluxes and the factors from the weighted residual, then solve the gains."""
    matrices, gains, factors = descent.matrices, fit.gains, fit.factors
    powers = fit.powers + np.matvec(descent.inverse, beam_sums(weighted, fit.signatures(matrices)))
    along = np.vecdot(gains, np.matvec(weighted * matrices.sky.diffuse_jy.conj(), gains)).real
    diffuse = np.maximum(fit.diffuse + along / descent.curvature, 0)
    if factors.size:
        factors = factors + descent.step_length * fit.shrinkage.step(factors, weighted, fit.weights, cost)
    if descent.uv is not None:
        sources = fit.sources.stepped(matrices.sky, gains, descent.step_length * weighted, descent.uv)
        fit = replace(fit, sources=sources)
    fit = replace(fit, powers=matrices.sky.bounded(powers), diffuse=diffuse, factors=factors)
    rest, sky = without(matrices.data, factors), fit.sky(matrices)
    gains = _stepped_gains(matrices, rest, sky, fit, free_amplitudes)
    return replace(fit, gains=gains, residual=less_sky(rest, gains, sky), rounds=fit.rounds + 1)


def _settled(descent: _Descent, best: GainModel, least: NDArray, rounds: int, free: bool) -> GainModel:
    """Step on from `best`, whose cost is `least`. A matrix that has settled waits for no other."""
    fit = descent.fit
    for left in reversed(range(rounds)):
        weighted = fit.weights * fit.residual
        if (worse := ~((cost := inner(fit.residual, weighted)) <= _OVERSHOOT * least)).any():
            fit, cost = fit.updated(worse, best[worse]), np.where(worse, least, cost)
            weighted = fit.weights * fit.residual
            descent.step_length[worse] /= 3
        best, least, fit = fit, cost, _stepped(descent, fit, weighted, cost, free)
        step = np.sqrt(power(fit.gains - best.gains).mean(axis=1))
        ratio = np.clip(step / (descent.step + TINY), 0.5, _SLOWEST)
        descent.step[...] = step
        moving = ~(step * ratio / (1 - ratio) < descent.tolerance)
        if not moving.any():
            break
        if not left:
            fit = fit.updated(moving, best[moving])
        elif not moving.all():
            part = members((replace(descent, fit=fit), best, least), moving)
            fit = fit.updated(moving, _settled(*part, left, free))
            break
    return replace(fit, factors=fit.shrinkage.without_faded(fit.factors, least)) if fit.factors.size else fit


@np.errstate(over="ignore", invalid="ignore")
def _descend(
    matrices: WhitenedMatrices, fit: GainModel, tolerance: float, *, free_amplitudes: bool = False
) -> GainModel:
    """To the nearest best fit with these weights and this many factors."""
    fit = replace(fit, factors=orthogonal(fit.factors))
    inverse = damped_inverse(normal_matrix(fit.signatures(matrices), fit.weights))
    squares = fit.weights * np.square(np.abs(matrices.sky.diffuse_jy))
    curvature = np.vecdot(power(fit.gains), information(squares, fit.gains)) + TINY**0.5
    slow = fit.factors.any(axis=(1, 2)) | (matrices.sky.short & (fit.weights > 0)).any(axis=(1, 2))
    tolerances, step_length = tolerance * np.where(slow, 1, _QUICKER), np.ones((len(fit), 1, 1), np.float32)
    uv = coverage(matrices.sky, fit.gains, fit.weights) if fit.sources.onsets.any() else None
    descent = _Descent(
        matrices, fit, inverse, curvature, uv, tolerances, np.full(len(fit), np.inf), step_length
    )
    rounds = MOST_ROUNDS if free_amplitudes else _MOST_ROUGH_ROUNDS
    end = _settled(descent, fit, np.full(len(fit), np.inf, np.float32), rounds, free_amplitudes)
    # A descent that has run out of rounds is in a flat valley, and may have as far again to go.
    moves = np.abs(end.gains - fit.gains) / (np.abs(end.gains) + TINY**0.5)
    return replace(end, drifts=moves * (end.rounds - fit.rounds == rounds)[:, None])


def _calibrators_out_of_factors(matrices: WhitenedMatrices, fit: GainModel) -> GainModel:
    """Factors that hold a calibrator, such as a flaring Sun, give up that power to it."""
    sky = matrices.sky
    for _ in range(fit.factors.shape[-1]):
        signatures = fit.signatures(matrices) * matrices.used[..., None]
        unbounded = sky.bounded(np.eye(len(VARIABLE), dtype=np.float32)[:, None]).diagonal(0, 0, 2) >= 1
        matches = subspace_match(fit.factors, signatures) * unbounded
        if not (taken := matches.max(axis=1) > _TAKEN).any():
            break
        part, source = fit[taken], matches[taken].argmax(axis=1)
        rotation = rotate_out(part.factors, signatures[taken, :, source, None])
        powers = part.powers + rotation.powers * np.eye(len(VARIABLE), dtype=np.float32)[source]
        fit = fit.updated(
            taken, replace(part, powers=powers, factors=rotation.rest).refreshed(matrices[taken])
        )
    return fit


def _with_more_factors(
    matrices: WhitenedMatrices, fit: GainModel, most: NDArray | int, *, free_amplitudes: bool = False
) -> GainModel:
    """Add factors for as long as they have any power, up to (matrix,) so many."""
    growing = (count := ranks(fit.factors)) < most
    while growing.any():
        part = fit[growing]
        weighted = part.weights * part.residual
        column, wanted = part.shrinkage.another(weighted, part.weights, inner(part.residual, weighted))
        growing[growing] = wanted
        if growing.any():
            part, column = members((part, column), wanted)
            part = replace(
                part, factors=with_column(part.factors, column), residual=without(part.residual, column)
            )
            fit = fit.updated(
                growing, _descend(matrices[growing], part, _ROUGH, free_amplitudes=free_amplitudes)
            )
            growing &= (count < (count := ranks(fit.factors))) & (count < most)
    return fit


def _with_wanted_factors(matrices: WhitenedMatrices, fit: GainModel, n_factors: int | None) -> GainModel:
    """Add any that a finished fit lacks, unless their number is given."""
    if n_factors is not None:
        return fit
    most = np.minimum(ranks(matrices.strong) + _MOST_FACTORS, matrices.most_factors)
    return _with_more_factors(matrices, fit, most, free_amplitudes=True)


def with_field_sources(
    matrices: WhitenedMatrices, fit: GainModel, which: NDArray, positions_m: NDArray, n_factors: int | None
) -> GainModel:
    """Fit anew those of `which` that show further sources, and keep what then fits better.

    A factor that is shrunk may be part of a source, so it has to set in again afterwards.
    """
    if (which := which & is_compact(matrices)).any():
        which &= ranks(fit.factors) <= matrices.most_factors
    if not which.any():
        return fit
    own, first = members((matrices, fit), which)
    full = orthogonal(first.factors * (first.shrinkage.shares(first.factors, first.cost()) >= 1))
    part = replace(first, factors=full[..., : ranks(full).max()]).refreshed(own)
    sources = with_more_sources(part.sources, own.sky, part.gains, part.residual, part.weights)
    which[which] = grown = sources.counts > first.sources.counts
    if not grown.any():
        return fit
    own, first, part = members((own, first, replace(part, sources=sources)), grown)
    part = _descend(own, reweighted(own, part.refreshed(own), positions_m), _FINE, free_amplitudes=True)
    part = _with_wanted_factors(own, part, n_factors)
    better = (part.sources.counts > 0) & (replace(part, weights=first.weights).cost() < first.cost())
    which[which] = better
    return fit.updated(which, part[better]) if better.any() else fit


def follow(
    matrices: WhitenedMatrices, start: Start, positions_m: NDArray, n_factors: int | None
) -> tuple[GainModel, NDArray[np.bool_]]:
    """From the fit of a moment ago: the new fit, and where nothing but the interferers has changed much."""
    fit = start.model(matrices, matrices.fitted, n_factors)
    if matrices.strong.size:  # their own noise alone may change them by more than the sky
        factors = orthogonal(fit.factors)
        step = fit.shrinkage.step(factors, fit.weights * fit.residual, fit.weights, 0 * fit.diffuse)
        strong = np.arange(factors.shape[-1]) < ranks(matrices.strong)[:, None, None]
        fit = replace(fit, factors=factors + strong * step).refreshed(matrices)
    before = reweighted(matrices, fit, positions_m)
    fit = _descend(matrices, before, _QUICKER * _FINE, free_amplitudes=True)
    fit = _with_wanted_factors(matrices, fit, n_factors)
    holds = (fit.cost() > _STEADY * before.cost()) & (before.misfits <= MOST_MISFIT).all(axis=1)
    return with_field_sources(matrices, fit, holds, positions_m, n_factors), holds


def fit_gains(
    matrices: WhitenedMatrices,
    weights: NDArray,
    phases: NDArray,
    positions_m: NDArray,
    n_factors: int | None = None,
    most_added: int = _MOST_FACTORS,
) -> GainModel:
    """From (matrix, antenna) starting phases and rough weights, to the nearest best fit."""
    none = FieldSources.none(len(phases))
    start = Start(phases, 0 * matrices.sky.fluxes_jy, np.zeros(len(phases)), matrices.strong, none)
    fit = _calibrators_out_of_factors(matrices, start.model(matrices, weights, n_factors))
    if n_factors is not None:
        fit = replace(fit, factors=fit.factors[..., :n_factors]).refreshed(matrices)
    rough = reweighted(matrices, _descend(matrices, fit, _ROUGH), positions_m)
    if n_factors is None:
        most = ranks(rough.factors) + np.minimum(most_added, matrices.most_factors)
        fit = _calibrators_out_of_factors(matrices, _with_more_factors(matrices, rough, most))
    else:
        fit = _with_more_factors(matrices, rough, n_factors)
    if (grown := ranks(fit.factors) > ranks(rough.factors)).any():
        fit = fit.updated(grown, reweighted(matrices[grown], fit[grown], positions_m))
    fit = _descend(matrices, fit, _FINE, free_amplitudes=True)
    # What stood out of a rough model need not stand out of this one.
    many = fit.counts.sum(axis=1) < (1 - _FEW_OUTLIERS) * matrices.fitted.sum(axis=(1, 2))
    if (again := many | (fit.misfits > MOST_MISFIT).any(axis=1)).any():
        part = reweighted(own := matrices[again], fit[again], positions_m)
        fit = fit.updated(again, _descend(own, part, _FINE, free_amplitudes=True))
    return fit
