"""How well a fit holds for each input: the error of its gain, and whether that gain can be used."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.faults import SIGMAS
from lofarfa.calibration.field_sources import FieldSources
from lofarfa.calibration.fit import LOW_AMPLITUDE, MOST_MISFIT, TINY, GainModel, amplitude_prior, row_normals
from lofarfa.calibration.matrices import STRONG, WhitenedMatrices, ranks, row_sums
from lofarfa.calibration.recognition import galaxy_products
from lofarfa.calibration.stack import Stack
from lofarfa.calibration.stefcal import information, unit
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import diagonal, power
from lofarfa.sky.noise import OUTLIER_PROBABILITY, outlier_level

#: A phase that is this far off takes 7% of the input's power out of a beam. Less is no fault.
HARMFUL_PHASE = np.radians(15)
#: An input whose whitened gain is below this has 16 times the typical SEFD, and only adds noise.
LEAST_AMPLITUDE = 0.25
#: Beyond this many radians, errors are far from Gaussian.
MOST_ERROR = 0.4
_LEAST_NEIGHBOURS = 4
_UNEVEN = 0.7  # the scatter of a factor's power over its mean: 0 for a plane wave, and 1 for noise
_MOST_PARTNERS = 48  # on which the redundancy is sampled
_LEAST_ERROR = 1e-3  # of a converged fit
_DETECTED = (-2 * np.log(OUTLIER_PROBABILITY)) ** -0.5  # the error of a gain that noise alone cannot mimic


@dataclass(frozen=True, eq=False)
class Quality(Stack):
    """What a fit says of each input.

    Attributes
    ----------
    errors : (matrix, antenna) standard deviations of the phase in radians, and of the relative amplitude
    redundancy : (matrix, antenna) by which confusion, being alike on its baselines, raises that variance
    sound : (matrix, antenna) whether the input sees the sky, and its baselines fit the model
    """

    errors: NDArray[np.float32]
    redundancy: NDArray[np.floating]
    sound: NDArray[np.bool_]


def _redundancy(matrices: WhitenedMatrices, fit: GainModel, model: NDArray) -> NDArray:
    """(matrix, antenna) how much less its noise averages down than that of independent baselines would.

    Confusion comes from where the Galaxy is bright, so it is alike on two baselines of an antenna as far
    as the Galaxy correlates their other ends. And where the gains rest on the Galaxy's model, they take up
    its errors, which no residual then shows.
    """
    sky, some = matrices.sky, slice(None, None, -(-model.shape[-1] // _MOST_PARTNERS))
    signal = np.sqrt(fit.weights) * model
    own = np.vecdot(signal[..., some], signal[..., some]).real + TINY**0.5
    shared = np.vecdot(signal[..., some], signal @ sky.diffuse_jy[..., some]).real
    redundancy = 1 + (shared / (own * (sky.total_jy[:, None] + TINY**0.5))).clip(0)
    galaxy = np.vecdot(fit.weights[..., some], power(fit.diffuse[:, None, None] * sky.diffuse_jy[..., some]))
    redundancy *= 1 + 2 * (galaxy.sum(axis=1) / own.sum(axis=1)).clip(0, 1)[:, None] ** 2
    thermal = matrices.trusted * fit.weights.sum(axis=(1, 2)) / (fit.counts.sum(axis=1) * matrices.n_samples)
    return redundancy - np.minimum(thermal, 1)[:, None] * (redundancy - 1)


def _degenerate_signal(fit: GainModel, model: NDArray, shares: NDArray) -> NDArray[np.float32]:
    """(matrix, antenna) the part of an input's signal that its own entries in the factors could fit too.

    It is the Schur complement's loss, in the normal equations of that input's baselines.
    """
    overlaps = (fit.weights * model) @ (fit.gains.conj()[..., None] * fit.factors)
    normals = row_normals(fit.factors, fit.weights)
    diagonal(normals)[...] = diagonal(normals) / shares.clip(0.001, 0.999) + TINY**0.5
    return np.vecdot(overlaps, np.linalg.solve(normals, overlaps[..., None])[..., 0]).real * power(fit.gains)


def _mixing_variances(
    fit: GainModel, signal: NDArray, variances: NDArray, shares: NDArray, measured: NDArray
) -> NDArray:
    """(matrix, antenna) of the phases, from a factor that is mixed into the brightest calibrator's signature.

    That changes all gains at once, most where the factor is strongest. Only the rest of the sky and the prior
    on the amplitudes resist it. That prior knows something only of inputs whose autocorrelation was
    `measured`. `variances` are those of each phase alone.
    """
    squares = power(fit.gains)
    brightest = fit.powers.max(axis=1, keepdims=True) ** 2 * information(fit.weights, fit.gains) * squares
    curvatures = (1 - brightest / signal).clip(0) / variances + measured * amplitude_prior(fit.gains)
    moves = power(fit.factors) / squares.clip(LEAST_AMPLITUDE**2)[..., None] * (fit.counts > 0)[..., None]
    return np.matvec(moves, shares[:, 0] / (np.vecmat(curvatures, moves) + TINY**0.5))


def input_quality(matrices: WhitenedMatrices, fit: GainModel, redundancy: NDArray | None = None) -> Quality:
    """The errors follow from the noise model, scaled by each input's own residual and the doubtful sources.

    They grow where the factors can stand in for the gains, and where the descent did not converge.
    The `redundancy` changes slowly, and may be that of a moment ago.
    """
    counts, squares = fit.counts, np.vecdot(fit.weights, np.square(np.abs(fit.residual)))
    shares = fit.shrinkage.shares(fit.factors, squares.sum(axis=1))
    n_factors = np.maximum(shares.sum(axis=(1, 2)), ranks(matrices.strong))
    # The fit's unknowns leave this share of the noise in the residual, and of the signal to the gains.
    spare = 1 - 2 * (1 + n_factors) / matrices.partners
    free = spare.clip(0.05)[:, None]
    if (doubtful := fit.sources.doubtful_squares).any():
        squares = squares + doubtful * information(fit.weights, fit.gains) * power(fit.gains)
    variances = squares / (free * counts.clip(1))
    # An input with few baselines may fit well by chance.
    variances = np.fmax(variances, median(np.where(counts > 0, variances, np.nan), axis=1, keepdims=True))
    model = fit.sky(matrices)
    signal = information(fit.weights * np.square(np.abs(model)), fit.gains) * power(fit.gains) + TINY**0.5
    redundancy = _redundancy(matrices, fit, model) if redundancy is None else redundancy
    phase_variances = variances * redundancy / (2 * free * signal) + TINY**0.5
    if fit.factors.size:
        # The factors take their share at both ends of each baseline.
        left = (1 - _degenerate_signal(fit, model, shares) / signal).clip(0.03) ** 2
        phase_variances *= np.maximum(free / left, 1)
        measured = matrices.trusted[:, None] & ~matrices.guessed
        phase_variances += _mixing_variances(fit, signal, phase_variances, shares, measured)
    # Few degrees of freedom measure the noise poorly. This is Student's t over the Gaussian, at 5 σ.
    student = 1 + (SIGMAS**2 + 1) / (4 * (spare * counts.sum(axis=1)).clip(1))
    errors = np.sqrt(phase_variances + fit.drifts**2) * student[:, None]

    amplitudes = np.abs(fit.gains)
    sees_sky = (errors < np.where(amplitudes < LOW_AMPLITUDE, _DETECTED, MOST_ERROR)) & (
        amplitudes > LEAST_AMPLITUDE
    )
    # The median of k sound baselines passes 2 + 20 / k less than once in a thousand.
    most = np.maximum(MOST_MISFIT, 2 + 20 / counts.clip(1))
    misfit = (fit.misfits > most) & (variances * counts > HARMFUL_PHASE**2 * signal)
    return Quality(errors.clip(_LEAST_ERROR, np.pi).astype(np.float32), redundancy, sees_sky & ~misfit)


@np.errstate(invalid="ignore")
def galaxy_matches(matrices: WhitenedMatrices, fit: GainModel) -> NDArray[np.float32]:
    """(matrix, antenna) the mean cosine of its short baselines against the Galaxy; NaN with too few."""
    products, phases = galaxy_products(fit.without_points(matrices), matrices)[0], unit(fit.gains)
    matches = (phases.conj() * np.matvec(products, phases)).real / row_sums(sizes := np.abs(products))
    return np.where(row_sums(sizes > 0) >= _LEAST_NEIGHBOURS, matches, np.nan)


def mean_baselines_m(fit: GainModel, positions_m: NDArray) -> NDArray[np.float64]:
    """(matrix, antenna, 3) to each antenna, from the partners that its gain is measured against."""
    return positions_m - fit.weights @ positions_m.astype(np.float32) / (
        row_sums(fit.weights)[..., None] + TINY
    )


def responses(
    matrices: WhitenedMatrices, fit: GainModel
) -> tuple[NDArray[np.complex64], NDArray[np.float32]]:
    """(matrix, antenna, calibrator) each input's whitened gain toward each calibrator alone.

    Also (matrix, calibrator) one over their variance, for the typical input. Factors may have taken up the
    very errors of geometry that these gains are to show. So only those are taken off that cannot have: the
    strong ones, and any that rival a calibrator but reach the antennas unevenly, as a near transmitter does.
    """
    shares = power(fit.factors)
    means = shares.mean(axis=1, keepdims=True)
    near = (2 * means > fit.powers.max(axis=1)[:, None, None]) & (
        shares.std(axis=1, keepdims=True) > _UNEVEN * means
    )
    strong = fit.factors * ((means > STRONG) | near)
    bare = replace(fit, powers=0 * fit.powers, factors=strong, sources=FieldSources.none(len(fit)))
    rest = bare.refreshed(matrices).residual
    # A baseline that is truly short holds far more of the Galaxy than all the calibrators could give.
    most = 2 * fit.powers.sum(axis=1)[:, None, None]
    weights = fit.weights * (fit.weights * (np.square(np.abs(rest)) - most**2) < outlier_level())
    signatures = fit.signatures(matrices)
    normals = row_normals(signatures, weights)
    seen = information(weights, fit.gains)
    normals += (0.01 * seen + TINY**0.5)[..., None, None] * np.eye(signatures.shape[-1], dtype=np.float32)
    sums = np.linalg.solve(normals, ((weights * rest) @ signatures)[..., None])[..., 0]
    sums *= matrices.sky.wavefronts.conj()
    usual = median(np.where(matrices.used, seen, np.nan), axis=1, keepdims=True) + TINY**0.5
    # A calibrator that is not where the model has it shows in each row, though its fitted power is low.
    shown = median(np.where(matrices.used[..., None], power(sums), np.nan), axis=1) - MOST_MISFIT / usual
    powers = np.maximum(fit.powers, np.sqrt(shown.clip(0)))
    weights = np.where(usual * powers**2 > _LEAST_ERROR, usual * powers**2, 0)
    return sums / np.where(weights > 0, powers, np.inf)[:, None], weights
