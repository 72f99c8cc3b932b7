"""Weighted least squares for R = G (A P Aᴴ + d D) Gᴴ + F Fᴴ on the baselines outside the mask.

G holds the gains, A the wavefronts of the calibrators and of any field sources, and P their powers. D is the
Galaxy, of amplitude d, and F are free factors. R is whitened, so sound inputs have gains of about unit
amplitude.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.field_sources import FieldSources
from lofarfa.calibration.free_factors import Shrinkage, shrinkage
from lofarfa.calibration.matrices import WhitenedMatrices, row_sums, without
from lofarfa.calibration.stack import Stack
from lofarfa.factor.stacks import applied, inner, outer
from lofarfa.sky.noise import CORRUPT_PROBABILITY, fit_noise, outlier_level

TINY = np.finfo(np.float32).tiny
_AMPLITUDE_SPREAD = 0.12  # of the gain over the root of the noise power, among sound inputs
LOW_AMPLITUDE = 1 - 4 * _AMPLITUDE_SPREAD
MOST_MISFIT = np.float32(3)  # the median of 40 sound baselines passes this once in a million
MOST_SAMPLES = 1e12  # their thermal noise is at the rounding errors of single precision


@dataclass(frozen=True, eq=False)
class GainModel(Stack):
    """A model of whitened matrices.

    Attributes
    ----------
    gains : (matrix, antenna)
    powers, diffuse : (matrix, calibrator) P, and (matrix,) d per jansky
    factors : (matrix, antenna, factor), with zero columns to fill up
    sources : those of the field, which count among A and P
    residual : (matrix, antenna, antenna) what the model leaves of the data
    weights, counts : inverse variances from the noise model, and (matrix, antenna) how many are not zero
    misfits : (matrix, antenna) the variance of each input's residual, over the noise model's
    drifts : (matrix, antenna) how far the last descent moved each gain, if it did not converge; else zero
    outliers, rounds : (matrix,) the corrupt samples among those left out, and the rounds of the descent
    """

    gains: NDArray[np.complex64]
    powers: NDArray[np.float32]
    diffuse: NDArray[np.float32]
    factors: NDArray[np.complex64]
    sources: FieldSources
    residual: NDArray[np.complex64]
    weights: NDArray[np.float32]
    counts: NDArray[np.float32]
    shrinkage: Shrinkage
    misfits: NDArray[np.float32]
    drifts: NDArray[np.float32]
    outliers: NDArray[np.intp]
    rounds: NDArray[np.intp]

    def signatures(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        """(matrix, antenna, calibrator) G A."""
        return matrices.sky.wavefronts * self.gains[..., None]

    def points(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        """(matrix, antenna, source) A √P, of the calibrators and then the field's sources."""
        points = matrices.sky.wavefronts * np.sqrt(self.powers)[:, None]
        if not self.sources.powers.size:
            return points
        return np.concatenate([points, self.sources.columns(matrices.sky)], axis=-1)

    def sky(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        """A P Aᴴ + d D."""
        model = outer(self.points(matrices).mT)
        if self.diffuse.any():
            model += self.diffuse[:, None, None] * matrices.sky.diffuse_jy
        return model

    def without_points(self, matrices: WhitenedMatrices) -> NDArray[np.complex64]:
        """The data less the calibrators, the other sources and the factors."""
        points = self.points(matrices) * self.gains[..., None]
        return without(matrices.data, np.concatenate([points, self.factors], axis=-1))

    def refreshed(self, matrices: WhitenedMatrices) -> "GainModel":
        """With the residual of its other fields."""
        rest = without(matrices.data, self.factors)
        if self.powers.any() or self.diffuse.any() or self.sources.powers.any():
            rest = less_sky(rest, self.gains, self.sky(matrices))
        return replace(self, residual=rest)

    def cost(self) -> NDArray[np.float32]:
        """(matrix,) the weighted sum of squares."""
        return inner(self.residual, self.weights * self.residual)


def less_sky(data: NDArray, gains: NDArray, sky: NDArray) -> NDArray[np.complex64]:
    """R − G M Gᴴ."""
    model = outer(gains[:, None])
    model *= sky
    return np.subtract(data, model, out=model)


def beam_sums(matrices: NDArray, signatures: NDArray) -> NDArray[np.float32]:
    """(matrix, source) sᴴ R s, for (matrix, antenna, source) signatures."""
    rows = np.ascontiguousarray(signatures.mT)
    return np.vecdot(rows, applied(matrices, rows)).real


def noise_weights(matrices: WhitenedMatrices, residual: NDArray, positions_m: NDArray) -> NDArray[np.float32]:
    """Inverse variances of all baselines outside the mask."""
    n_samples = np.where(matrices.trusted, matrices.n_samples, MOST_SAMPLES)
    return fit_noise(residual, matrices.fitted, positions_m, n_samples).weights(
        matrices.fitted + matrices.suspect
    )


def reweighted(matrices: WhitenedMatrices, fit: GainModel, positions_m: NDArray) -> GainModel:
    """With the noise model of its residual. Outliers get no weight, and inputs that fit badly get less.

    All the baselines of such an input may be far off, so they count as outliers only against its own level.
    """
    weights, sizes = noise_weights(matrices, fit.residual, positions_m), np.abs(fit.residual)
    squares, counts = weights * np.square(sizes), row_sums(weights > 0)
    # The median of the last `counts` in order, since those without weight are zero.
    middle = squares.shape[-1] - 1 - (counts.astype(np.intp)[..., None] - [1, 0]).clip(0) // 2
    misfits = np.take_along_axis(np.sort(squares), middle, -1).sum(axis=-1) / np.float32(2 * np.log(2))
    if (misfits > MOST_MISFIT).any():
        shares = MOST_MISFIT / np.maximum(misfits, MOST_MISFIT)
        pairs = shares[:, :, None] * shares[:, None]
        weights *= pairs
        squares *= np.where(matrices.suspect, 1, pairs)
    corrupt = np.zeros(len(fit), np.intp)
    if len(places := np.flatnonzero(squares > outlier_level())):
        owners = places // squares[0].size
        # Confusion has a long tail where the Galactic plane lies across a baseline. It seldom reaches half
        # the calibrators' power, and what is called corrupt must pass all of it.
        excess = sizes.flat[places] / (fit.powers.sum(axis=1)[owners] + TINY**0.5)
        weights.flat[places[excess > 0.5]] = 0
        outliers = (excess > 1) & (squares.flat[places] > outlier_level(CORRUPT_PROBABILITY))
        counts, corrupt = row_sums(weights > 0), np.bincount(owners[outliers], minlength=len(fit)) // 2
    return replace(
        fit,
        weights=weights,
        counts=counts,
        shrinkage=shrinkage(weights, counts.sum(axis=1), fit.shrinkage.slopes > 0),
        misfits=misfits,
        outliers=corrupt,
    )


_pairs = cache(np.triu_indices)


def normal_matrix(signatures: NDArray, weights: NDArray) -> NDArray[np.float32]:
    """(matrix, source, source) of the powers: Re Σ W_ij s_ik s_jk* s_il* s_jl."""
    count = signatures.shape[-1]
    first, second = _pairs(count)
    pairs = np.multiply(signatures[..., first], signatures[..., second].conj(), order="C").view(np.float32)
    sums = np.einsum("mak,mak->mk", weights @ pairs, pairs)
    normal = np.empty((len(sums), count, count), np.float32)
    normal[:, first, second] = normal[:, second, first] = sums[:, ::2] + sums[:, 1::2]
    return normal


def row_normals(columns: NDArray, weights: NDArray) -> NDArray[np.complex64]:
    """(matrix, antenna, column, column) Σ_j W_ij c_jk c_jl*, for a fit of each input's baselines alone."""
    pairs = np.multiply(columns[..., None], columns.conj()[..., None, :], order="C")
    sums = weights @ pairs.reshape(*columns.shape[:2], -1).view(np.float32)
    return sums.view(np.complex64).reshape(pairs.shape)


def amplitude_prior(gains: NDArray) -> NDArray[np.float32]:
    """The weight that draws whitened gains toward amplitude 1. Its tails are heavy.

    Only the amplitude feels it, and half of a complex gain's variance is the amplitude's.
    """
    return 1 / (2 * (_AMPLITUDE_SPREAD**2 + (np.abs(gains) - 1) ** 2))


def damped_inverse(normal: NDArray) -> NDArray[np.float32]:
    """It stays finite for sources that are down, or not resolved from each other."""
    largest = normal.max(axis=(1, 2), keepdims=True)
    return np.linalg.inv(normal + np.eye(normal.shape[-1], dtype=np.float32) * (0.02 * largest + TINY**0.5))


@dataclass(frozen=True, eq=False)
class Start(Stack):
    """The first five fields of a `GainModel`."""

    gains: NDArray
    powers: NDArray
    diffuse: NDArray
    factors: NDArray
    sources: FieldSources

    def model(self, matrices: WhitenedMatrices, weights: NDArray, n_factors: int | None) -> GainModel:
        """With rough weights."""
        counts, none = row_sums(weights > 0), np.zeros(len(self), int)
        return GainModel(
            self.gains.astype(np.complex64),
            self.powers.astype(np.float32),
            self.diffuse.astype(np.float32),
            self.factors.astype(np.complex64),
            self.sources,
            matrices.data,
            weights,
            counts,
            shrinkage(weights, counts.sum(axis=1), n_factors is None),
            np.ones(counts.shape, np.float32),
            0 * counts,
            none,
            none,
        ).refreshed(matrices)
