"""Covariance matrices made ready for the solver: whitened, with any factors that dwarf the sky found."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.calibrators import SkyModel
from lofarfa.calibration.stack import Stack
from lofarfa.factor.low_rank import fit_low_rank, next_factor
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import diagonal, energy, inner, members, orthogonal, outer
from lofarfa.factor.whitening import SKY_CORRELATION, Whitened, rescaled, rewhiten, whiten_measured
from lofarfa.sky.noise import only, outlier_level
from lofarfa.sky.outliers import row_levels

#: The correlation between antennas that no steady source in the sky brings about.
STRONG = 4 * SKY_CORRELATION
_BASELINES_PER_FACTOR = 6  # of each antenna: three times what a factor's unknowns take
_MOST_STRONG = 6
_WILD = 1e6  # times the usual: samples are cut down to this, so that single precision can square them
_LEAST_PARTNERS = 3


@dataclass(frozen=True, eq=False)
class WhitenedMatrices(Stack):
    """Matrices of one feed each, over the outer product of their `scale`.

    Attributes
    ----------
    data : (matrix, antenna, antenna), zero on the diagonal and where missing
    fitted : the same shape; 1 on the baselines outside the mask that are not `suspect`, else 0
    scale, autos, trusted : as in `factor.whitening.Whitened`
    strong : (matrix, antenna, factor) the factors that were taken out to whiten the data
    suspect : the shape of `data`; samples far above the rest of their row and column, which a start avoids
    n_samples : (matrix,) bandwidth × time
    """

    data: NDArray[np.complex64]
    fitted: NDArray[np.float32]
    scale: NDArray[np.float64]
    autos: NDArray[np.float64]
    trusted: NDArray[np.bool_]
    strong: NDArray[np.complex64]
    suspect: NDArray[np.bool_]
    n_samples: NDArray[np.float64]
    sky: SkyModel

    @cached_property
    def used(self) -> NDArray[np.bool_]:
        """(matrix, antenna) those with baselines to fit."""
        return row_sums(self.fitted) > 0

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        """The shape of `data`: the baselines that were measured."""
        return np.abs(self.data) > 0

    @cached_property
    def guessed(self) -> NDArray[np.bool_]:
        """(matrix, antenna) those whose scale is estimated, among others that have their own."""
        return np.isnan(self.autos) & self.trusted[:, None]

    @cached_property
    def partners(self) -> NDArray[np.float32]:
        """(matrix,) the mean number of baselines of a used antenna."""
        return self.fitted.sum(axis=(1, 2)) / self.used.sum(axis=1).clip(1)

    @property
    def galaxy_fitted(self) -> NDArray[np.floating]:
        """(matrix,) the share of the short baselines that the gains are fitted to."""
        modelled = (self.sky.short & self.present).astype(np.float32)
        return inner(self.fitted, modelled) / modelled.sum(axis=(1, 2)).clip(1)

    @property
    def most_factors(self) -> NDArray[np.float32]:
        """(matrix,) how many factors the baselines fix well."""
        return self.partners // _BASELINES_PER_FACTOR

    @property
    def white(self) -> Whitened:
        return Whitened(self.data, self.fitted, self.scale, self.autos, self.trusted)

    def with_noise(self, noise: NDArray) -> "WhitenedMatrices":
        """Whitened again, by a (matrix, antenna) power in the present units."""
        white, strong = rescaled(self.white, self.strong, noise)
        return WhitenedMatrices(*white, strong, self.suspect, self.n_samples, self.sky)

    def conjugated(self) -> "WhitenedMatrices":
        return replace(self, data=self.data.conj(), strong=self.strong.conj())


def row_sums(matrices: NDArray) -> NDArray[np.float32]:
    """(matrix, antenna) of real matrices or of flags. BLAS is far quicker than a sum along short rows."""
    return np.matvec(matrices.astype(np.float32, copy=False), np.ones(matrices.shape[-1], np.float32))


def ranks(factors: NDArray) -> NDArray[np.intp]:
    """(matrix,) the columns that are not zero."""
    return factors.any(axis=-2).sum(axis=-1)


def with_column(factors: NDArray, column: NDArray) -> NDArray[np.complex64]:
    """With a (matrix, antenna, 1) column in the place of the first that is zero, or at the end."""
    taken = ranks(factors)
    wider = np.concatenate([factors, np.zeros_like(column)], axis=-1)
    wider[np.arange(len(wider)), :, taken] = column[..., 0]
    return wider[..., : taken.max() + 1]


def without(data: NDArray, factors: NDArray) -> NDArray[np.complex64]:
    """R − F Fᴴ."""
    if not factors.size:
        return data
    model = outer(factors.mT)
    return np.subtract(data, model, out=model)


def baselines_to_fit(covariance: NDArray, masks: NDArray) -> NDArray[np.bool_]:
    """The measured baselines outside the masks, between antennas that have enough of those."""
    sizes = np.abs(covariance)
    fitted = (sizes > 0) & (sizes < np.inf) & ~masks
    for _ in range(2):
        if (used := row_sums(fitted) >= _LEAST_PARTNERS).all():
            break
        fitted &= used[:, :, None] & used[:, None]
    return fitted


def with_another_factor(
    matrices: WhitenedMatrices, least_power: float = 0.0
) -> tuple[WhitenedMatrices, NDArray[np.bool_]]:
    """Add the leading factor to the strong ones wherever it has that power and room. Also says where."""
    residual = matrices.fitted * without(matrices.data, matrices.strong)
    least = least_power**2 * matrices.fitted.sum(axis=(1, 2))
    grows = energy(residual) > least
    grows &= ranks(matrices.strong) < np.minimum(
        matrices.used.sum(axis=1) // _BASELINES_PER_FACTOR, _MOST_STRONG
    )
    if not grows.any():
        return matrices, grows
    candidate = next_factor(*members((residual, matrices.fitted), grows))
    grows[grows] = passed = candidate.explained > least[grows] / 2
    if not grows.any():
        return matrices, grows
    part = matrices[grows]
    start = with_column(part.strong, candidate.column[passed])
    strong = orthogonal(fit_low_rank(part.data, part.fitted, start, tolerance=1e-3).loadings)
    white, strong = rewhiten(part.white, strong)
    part = WhitenedMatrices(*white, strong, part.suspect, part.n_samples, part.sky)
    return matrices.updated(grows, part), grows


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _screened(covariance: NDArray, fitted: NDArray) -> tuple[NDArray, NDArray[np.bool_], NDArray[np.bool_]]:
    """Finite covariances that a few corrupt samples cannot spoil, the samples to fit, and the suspect ones.

    A few autocorrelations that are lost are estimated from their rows.
    """
    sizes = np.abs(covariance)
    levels = row_levels(sizes, fitted)
    suspect = fitted & (sizes > float(np.sqrt(outlier_level() / np.log(2))) * levels)
    if suspect.any():
        suspect |= suspect.mT
    used, autos = row_sums(fitted & ~suspect) > 0, diagonal(covariance).real
    usual = median(np.where(used & (autos > 0), autos, np.nan), axis=1, keepdims=True)
    if not (sizes.max(axis=(1, 2)) <= _WILD * usual[:, 0]).all():
        covariance = np.where(np.isfinite(sizes), covariance, 0)
        if (wild := sizes > _WILD * np.fmax(levels, usual[..., None])).any():
            covariance = np.where(wild, np.where(suspect, _WILD * levels, 0), covariance)
    if not used.all():
        pairs = used[:, :, None] & used[:, None]
        covariance, fitted, suspect = covariance * pairs, fitted & pairs, suspect & pairs
    lost = used & ~(diagonal(covariance).real > 0)
    if (lost := lost & (4 * lost.sum(axis=1) < used.sum(axis=1))[:, None]).any():
        rows = median(only(sizes, fitted), axis=-1)
        covariance = covariance.copy()
        diagonal(covariance)[lost] = (usual * (rows / median(rows, axis=1, keepdims=True)) ** 2)[lost]
    return covariance, fitted & ~suspect, suspect


def whitened(covariance: NDArray, fitted: NDArray, n_samples: NDArray, sky: SkyModel) -> WhitenedMatrices:
    """From (matrix, antenna, antenna) covariances, NaN where missing, and their `baselines_to_fit`."""
    measured = diagonal(covariance).real > 0
    covariance, fitted, suspect = _screened(covariance, fitted)
    # Where autocorrelations do not give the scale, it is such that a factor is strong if it dominates.
    white = whiten_measured(covariance, fitted.astype(np.float32), level=STRONG, dtype=np.complex64)
    white.autos[~measured] = np.nan
    matrices = WhitenedMatrices(*white, white.data[..., :0], suspect, n_samples, sky)
    growing = np.ones(len(matrices), bool)
    while growing.any():
        part, grew = with_another_factor(matrices[growing], STRONG)
        matrices = matrices.updated(growing, part) if grew.any() else matrices
        growing[growing] = grew
    return matrices
