"""Weighted least squares for R = G (A P Aᴴ + d D) Gᴴ + F Fᴴ on the baselines outside the mask.

G holds the gains, A the calibrators' wavefronts and P their powers. D is the Galaxy, of amplitude d, and F
are free factors. R is whitened, so sound inputs have gains of about unit amplitude.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import free_factors
from lofarfa.calibration.calibrators import VARIABLE
from lofarfa.calibration.matrices import WhitenedMatrices, ranks, with_column, without
from lofarfa.calibration.stack import Stack
from lofarfa.calibration.stefcal import information, products, stefcal, unit
from lofarfa.factor.robust import median
from lofarfa.factor.rotation import rotate_out, subspace_match
from lofarfa.factor.stacks import adjoint, orthogonal, power, real_view
from lofarfa.sky.noise import fit_noise, outlier_level

TINY = np.finfo(np.float32).tiny
_AMPLITUDE_SPREAD = 0.12  # of the gain over the root of the noise power, among sound inputs
LOW_AMPLITUDE = 1 - 4 * _AMPLITUDE_SPREAD
MOST_MISFIT = np.float32(3)  # the median of 40 sound baselines passes this once in a million
_STEADY = 0.7  # a model still held if fitting it anew leaves this share of its cost
_MOST_FACTORS = 4  # besides the strong ones
_TAKEN = 0.7  # the share of a calibrator's signature in the factors, above which they hold the calibrator
_ROUGH, _FINE = np.radians([1.5, 0.4])  # the r.m.s. of the gains' last step
_QUICKER = 4  # without factors or short baselines, each step is at most a quarter of the one before
_MOST_ROUNDS = 20
MOST_SAMPLES = 1e12  # their thermal noise is at the rounding errors of single precision
_OVERSHOOT = 1.2  # a round that raises the cost by this factor is taken back


@dataclass(frozen=True, eq=False)
class GainModel(Stack):
    """A model of whitened matrices.

    Attributes
    ----------
    gains : (matrix, antenna)
    powers, diffuse : (matrix, calibrator) P, and (matrix,) d per jansky
    factors : (matrix, antenna, factor), with zero columns to fill up
    weights : (matrix, antenna, antenna) inverse variances from the noise model
    shrinkage : (matrix,) as in `free_factors`, for those weights; zero if the number of factors is given
    misfits : (matrix, antenna) the variance of each input's residual, over the noise model's
    outliers, rounds : (matrix,) the samples that were left out, and the rounds of the descent so far
    """

    gains: NDArray[np.complex64]
    powers: NDArray[np.float32]
    diffuse: NDArray[np.float32]
    factors: NDArray[np.complex64]
    weights: NDArray[np.float32]
    shrinkage: NDArray[np.float32]
    misfits: NDArray[np.float32]
    outliers: NDArray[np.intp]
    rounds: NDArray[np.intp]

    def signatures(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        """(matrix, antenna, calibrator) G A."""
        return matrices.sky.wavefronts * self.gains[..., None]

    def sky(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        """A P Aᴴ + d D."""
        wavefronts = matrices.sky.wavefronts
        model = (wavefronts * self.powers[:, None]) @ adjoint(wavefronts)
        if self.diffuse.any():
            model += self.diffuse[:, None, None] * matrices.sky.diffuse_jy
        return model

    def without_points(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        """The data less the calibrators and the factors."""
        points = self.signatures(matrices) * np.sqrt(self.powers)[:, None]
        return without(matrices.data, np.concatenate([points, self.factors], axis=-1))

    def residual(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        residual = self.without_points(matrices)
        if self.diffuse.any():
            residual -= through(self.gains * np.sqrt(self.diffuse)[:, None], matrices.sky.diffuse_jy)
        return residual


def through(gains: NDArray, model: NDArray) -> NDArray:
    """G M Gᴴ."""
    return gains[..., :, None] * model * gains.conj()[..., None, :]


def inner(first: NDArray, second: NDArray) -> NDArray[np.float32]:
    """(matrix,) Re Σ first* second."""
    return np.vecdot(real_view(first), real_view(second))


def beam_sums(matrices: NDArray, signatures: NDArray) -> NDArray[np.float32]:
    """(matrix, source) sᴴ R s, for (matrix, antenna, source) signatures."""
    return np.vecdot(signatures.mT, (matrices @ signatures).mT).real


def noise_weights(matrices: WhitenedMatrices, residual: NDArray, positions_m: NDArray) -> NDArray[np.float32]:
    """Inverse variances of all baselines outside the mask."""
    n_samples = np.where(matrices.trusted, matrices.n_samples, MOST_SAMPLES)
    return fit_noise(residual, matrices.fitted, positions_m, n_samples).weights(
        matrices.fitted + matrices.suspect
    )


def _reweighted(
    matrices: WhitenedMatrices, fit: GainModel, positions_m: NDArray, residual: NDArray | None = None
) -> GainModel:
    """With the noise model of its residual. Outliers get no weight, and inputs that fit badly get less.

    All the baselines of such an input may be far off, so they count as outliers only against its own level.
    """
    residual = fit.residual(matrices) if residual is None else residual
    weights = noise_weights(matrices, residual, positions_m)
    squares = weights * power(residual)
    misfits = np.nan_to_num(median(np.where(weights > 0, squares, np.nan), axis=-1)) / np.float32(np.log(2))
    if (misfits > MOST_MISFIT).any():
        shares = MOST_MISFIT / np.maximum(misfits, MOST_MISFIT)
        pairs = shares[:, :, None] * shares[:, None]
        weights *= pairs
        squares *= np.where(matrices.suspect, 1, pairs)
    if (outliers := squares > outlier_level()).any():
        # Confusion has a long tail where the Galactic plane lies across a baseline, but stays below this.
        outliers &= np.abs(residual) > fit.powers.sum(axis=1)[:, None, None] / 2
    weights[outliers] = 0
    return replace(
        fit,
        weights=weights,
        shrinkage=free_factors.shrinkage(weights) * (fit.shrinkage > 0),
        misfits=misfits,
        outliers=np.count_nonzero(outliers, axis=(1, 2)) // 2,
    )


def normal_matrix(signatures: NDArray, weights: NDArray) -> NDArray[np.float32]:
    """(matrix, source, source) of the powers: Re Σ W_ij s_ik s_jk* s_il* s_jl."""
    count = signatures.shape[-1]
    pairs = (signatures[..., None] * signatures.conj()[..., None, :]).reshape(*signatures.shape[:-1], -1)
    sums = (weights @ pairs.view(np.float32)).view(np.complex64)
    return np.vecdot(sums.mT, pairs.mT).real.reshape(-1, count, count)


def damped_inverse(normal: NDArray) -> NDArray[np.float32]:
    """It stays finite for sources that are down, or not resolved from each other."""
    largest = normal.max(axis=(1, 2), keepdims=True)
    return np.linalg.inv(normal + np.eye(normal.shape[-1], dtype=np.float32) * (0.02 * largest + TINY**0.5))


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
        # Only the amplitude feels this prior, and half of a complex gain's variance is the amplitude's.
        weight = ~matrices.guessed / (2 * (_AMPLITUDE_SPREAD**2 + (np.abs(fit.gains) - 1) ** 2))
        return stefcal(cross, squares, fit.gains, steps=2, prior=unit(fit.gains), prior_weight=weight)
    sizes = np.abs(np.matvec(cross, fit.gains)) / (information(squares, fit.gains) + TINY)
    sizes /= sizes.sum(axis=1, keepdims=True) / (sizes > 0).sum(axis=1, keepdims=True).clip(1) + TINY
    held = np.where(((sizes < LOW_AMPLITUDE) | matrices.guessed) & (sizes > 0), sizes, 1)
    return stefcal(cross, squares, unit(fit.gains) * held, steps=2, phase_only=True)


@np.errstate(over="ignore", invalid="ignore")
def _descend(
    matrices: WhitenedMatrices, fit: GainModel, tolerance: float, *, free_amplitudes: bool = False
) -> GainModel:
    """Take Newton steps of the fluxes and the factors, then solve the gains, until those settle."""
    inverse = damped_inverse(normal_matrix(fit.signatures(matrices), fit.weights))
    galaxy = matrices.sky.diffuse_jy
    curvature = np.vecdot(power(fit.gains), information(fit.weights * power(galaxy), fit.gains)) + TINY**0.5
    if not (fit.factors.size or (matrices.sky.short * fit.weights).any()):
        tolerance *= _QUICKER
    best = fit = replace(fit, factors=orthogonal(fit.factors))
    least, pace = np.full(len(fit), np.inf), np.ones((len(fit), 1, 1), np.float32)
    rest, sky = without(matrices.data, fit.factors), fit.sky(matrices)
    for rounds in range(1, _MOST_ROUNDS + 1):  # noqa: B007
        outer = fit.gains[:, :, None] * fit.gains.conj()[:, None]
        residual = rest - outer * sky
        weighted = fit.weights * residual
        if (worse := ~((cost := inner(residual, weighted)) <= _OVERSHOOT * least)).any():
            fit = fit.updated(worse, best[worse])
            pace[worse] /= 3
            rest, sky = without(matrices.data, fit.factors), fit.sky(matrices)
            continue
        best, least, factors = fit, cost, fit.factors
        powers = fit.powers + np.matvec(inverse, beam_sums(weighted, fit.signatures(matrices)))
        diffuse = np.maximum(fit.diffuse + inner(outer * galaxy, weighted) / curvature, 0)
        if factors.size:
            thresholds = fit.shrinkage * np.sqrt(cost)
            factors = factors + pace * free_factors.stepped(factors, weighted, fit.weights, thresholds)
            rest = without(matrices.data, factors)
        fit = replace(fit, powers=matrices.sky.bounded(powers), diffuse=diffuse, factors=factors)
        sky = fit.sky(matrices)
        fit = replace(fit, gains=_stepped_gains(matrices, rest, sky, fit, free_amplitudes))
        if (power(fit.gains - best.gains).mean(axis=1) < tolerance**2).all():
            best = fit
            break
    factors = free_factors.without_faded(best.factors, fit.weights, fit.shrinkage * np.sqrt(least))
    return replace(best, factors=factors, rounds=best.rounds + rounds)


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
        fit = fit.updated(taken, replace(part, powers=powers, factors=rotation.rest))
    return fit


def _another_factor(fit: GainModel, residual: NDArray) -> tuple[NDArray, NDArray[np.bool_], NDArray]:
    """The best factor to add, whether it has any power, and the present cost."""
    weighted = fit.weights * residual
    cost = inner(residual, weighted)
    return *free_factors.another(weighted, fit.weights, fit.shrinkage * np.sqrt(cost)), cost


def _with_more_factors(
    matrices: WhitenedMatrices, fit: GainModel, n_factors: int | None, most_added: int
) -> GainModel:
    """Add factors up to that number or, without one, for as long as they are wanted."""
    most = ranks(fit.factors) + np.minimum(most_added, matrices.most_factors)
    growing = (count := ranks(fit.factors)) < (most := most if n_factors is None else n_factors)
    while growing.any():
        part = fit[growing]
        column, wanted, _ = _another_factor(part, part.residual(matrices[growing]))
        growing[growing] = wanted = wanted | (n_factors is not None)
        if growing.any():
            part = replace(part, factors=with_column(part.factors, column))[wanted]
            fit = fit.updated(growing, _descend(matrices[growing], part, _ROUGH))
            growing &= (count < (count := ranks(fit.factors))) & (count < most)
    return fit


def starting_fit(
    gains: NDArray, powers: NDArray, diffuse: NDArray, factors: NDArray, weights: NDArray
) -> GainModel:
    none = np.zeros(len(gains), int)
    gains, factors = gains.astype(np.complex64), factors.astype(np.complex64)
    powers, diffuse = powers.astype(np.float32), diffuse.astype(np.float32)
    ones = np.ones(gains.shape, np.float32)
    return GainModel(gains, powers, diffuse, factors, weights, ones[:, 0], ones, none, none)


def follow(
    matrices: WhitenedMatrices, start: GainModel, positions_m: NDArray, n_factors: int | None
) -> tuple[GainModel, NDArray, NDArray[np.bool_]]:
    """From the fit of a moment ago: the new fit, its residual, and where nothing has changed much."""
    residual = start.residual(matrices)
    start = replace(start, shrinkage=start.shrinkage * (n_factors is None))
    start = _reweighted(matrices, start, positions_m, residual)
    before = inner(residual, start.weights * residual)
    fit = _descend(matrices, start, _QUICKER * _FINE, free_amplitudes=True)
    _, wanted, cost = _another_factor(fit, residual := fit.residual(matrices))
    wanted &= (n_factors is None) & (ranks(fit.factors) < np.minimum(_MOST_FACTORS, matrices.most_factors))
    steady = (cost > _STEADY * before) & (start.misfits <= MOST_MISFIT).all(axis=1)
    return fit, residual, steady & ~wanted


def fit_gains(
    matrices: WhitenedMatrices,
    weights: NDArray,
    phases: NDArray,
    positions_m: NDArray,
    n_factors: int | None = None,
    most_added: int = _MOST_FACTORS,
) -> GainModel:
    """From (matrix, antenna) starting phases and rough weights, to the nearest best fit."""
    fit = starting_fit(phases, 0 * matrices.sky.fluxes_jy, np.zeros(len(phases)), matrices.strong, weights)
    fit = replace(fit, shrinkage=free_factors.shrinkage(weights) * (n_factors is None))
    fit = _calibrators_out_of_factors(matrices, fit)
    fit = _descend(matrices, replace(fit, factors=fit.factors[..., :n_factors]), _ROUGH)
    rough = _reweighted(matrices, fit, positions_m)
    fit = _with_more_factors(matrices, rough, n_factors, most_added)
    if n_factors is None:
        fit = _calibrators_out_of_factors(matrices, fit)
    if (grown := ranks(fit.factors) > ranks(rough.factors)).any():
        fit = fit.updated(grown, _reweighted(matrices[grown], fit[grown], positions_m))
    fit = _descend(matrices, fit, _FINE, free_amplitudes=True)
    # What stood out of a rough model need not stand out of this one.
    if (again := (fit.outliers > 0) | (fit.misfits > MOST_MISFIT).any(axis=1)).any():
        part = _reweighted(matrices[again], fit[again], positions_m)
        fit = fit.updated(again, _descend(matrices[again], part, _FINE, free_amplitudes=True))
    return fit
