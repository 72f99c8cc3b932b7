"""What the solver hands back, in the units of the data."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.calibrators import VARIABLE, SkyModel
from lofarfa.calibration.field_sources import FieldSources
from lofarfa.calibration.fit import TINY, GainModel, Start
from lofarfa.calibration.gauge import relative_phases
from lofarfa.calibration.matrices import WhitenedMatrices, ranks
from lofarfa.calibration.quality import MOST_ERROR, Quality, galaxy_matches, mean_baselines_m, responses
from lofarfa.calibration.stack import Stack
from lofarfa.factor.robust import median, typical
from lofarfa.factor.stacks import power

_MOST_TYPICAL_ERROR = np.radians(15)  # gains that are fitted to noise seem to have 20° or more


@dataclass(frozen=True, eq=False)
class Gains(Stack):
    """The gains of matrices of one feed each. They hold only where the status is "ok".

    Attributes
    ----------
    statuses : (matrix,) indices of `status.STATUSES`
    gains : (matrix, antenna) NaN where there are no data. The typical amplitude is 1, the common phase any
    errors : (matrix, antenna) one standard deviation of the phase in radians, and of the relative amplitude
    noise : (matrix, antenna) the autocorrelations without strong interferers; NaN if they cannot be used
    powers : (matrix, calibrator) apparent, in the units of the data once corrected
    interference : (matrix,) the free factors' power over the calibrators'
    redundancy, sound : as in `quality.Quality`
    responses, response_weights, galaxy_matches, mean_baselines_m : from `quality`; zero or NaN unless wanted
    jy : (matrix,) the power of a source of 1 Jy at the zenith, in those units
    diffuse, factors, sources : as in `fit.GainModel`
    outliers, rounds : (matrix,) as there too
    """

    statuses: NDArray[np.intp]
    gains: NDArray[np.complex128]
    errors: NDArray[np.float64]
    noise: NDArray[np.float64]
    powers: NDArray[np.float64]
    interference: NDArray[np.float64]
    redundancy: NDArray[np.floating]
    sound: NDArray[np.bool_]
    responses: NDArray[np.complex64]
    response_weights: NDArray[np.float32]
    galaxy_matches: NDArray[np.float64]
    mean_baselines_m: NDArray[np.float64]
    jy: NDArray[np.float64]
    diffuse: NDArray[np.float64]
    factors: NDArray[np.complexfloating]
    sources: FieldSources
    outliers: NDArray[np.intp]
    rounds: NDArray[np.intp]

    @property
    def good(self) -> NDArray[np.bool_]:
        return self.statuses == status.code(status.OK)

    @property
    def n_factors(self) -> NDArray[np.intp]:
        return ranks(self.factors)

    def checked_by(self, other: "Gains") -> "Gains":
        """With errors that reach to another solution of the same data, where both are good."""
        both = self.good & other.good
        offsets = relative_phases(
            np.where(both[:, None] & other.sound, self.gains * other.gains.conj(), np.nan)
        )
        errors = np.fmax(self.errors, np.abs(offsets))
        bent = both & ~(median(errors, axis=1) < _MOST_TYPICAL_ERROR)
        return replace(
            self,
            statuses=np.where(bent, status.code(status.INTERFERENCE), self.statuses),
            errors=errors,
            sound=self.sound & (errors < MOST_ERROR) & (other.sound | ~both[:, None]),
        )

    def as_start(self, matrices: WhitenedMatrices) -> Start:
        """For later matrices of the same inputs."""
        gains = self.gains / matrices.scale
        sizes = median(np.abs(gains), axis=1, keepdims=True)
        powers = self.powers * sizes**2 * (matrices.sky.fluxes_jy > 0)
        diffuse = self.diffuse * sizes[:, 0] ** 2
        factors = self.factors[..., : self.n_factors.max()] / matrices.scale[..., None]
        sources = self.sources.scaled(sizes**2)
        return Start(np.where(np.isnan(gains), 1, gains / sizes), powers, diffuse, factors, sources)


def unsolved(statuses: NDArray, sky: SkyModel) -> Gains:
    count, n_antennas, n_sources = sky.wavefronts.shape
    empty, none = np.full((count, n_antennas), np.nan), np.zeros(count, int)
    powers, unknown = np.full((count, n_sources), np.nan), np.full(count, np.nan)
    return Gains(
        statuses,
        gains=empty + 0j,
        errors=empty,
        noise=empty,
        powers=powers,
        interference=unknown,
        redundancy=empty,
        sound=empty > 0,
        responses=0 * sky.wavefronts,
        response_weights=0 * sky.fluxes_jy,
        galaxy_matches=empty,
        mean_baselines_m=np.zeros((count, n_antennas, 3)),
        jy=unknown,
        diffuse=unknown,
        factors=np.zeros((count, n_antennas, 0), complex),
        sources=FieldSources.none(count),
        outliers=none,
        rounds=none,
    )


@np.errstate(invalid="ignore", divide="ignore")
def per_jy(sky: SkyModel, powers: NDArray) -> NDArray[np.float64]:
    """(matrix,) the flux scale of the steady calibrators; NaN if none is seen."""
    weights = ~VARIABLE * sky.fluxes_jy / sky.flux_errors**2
    scale = np.vecdot(weights, powers) / np.vecdot(weights, sky.fluxes_jy)
    return np.where(scale > 0, scale, np.nan)


def in_data_units(
    matrices: WhitenedMatrices,
    fit: GainModel,
    quality: Quality,
    statuses: NDArray,
    with_responses: NDArray,
    positions_m: NDArray,
) -> Gains:
    toward, toward_weights = np.zeros_like(matrices.sky.wavefronts), np.zeros_like(fit.powers)
    matches, baselines_m = np.full(fit.gains.shape, np.nan), np.zeros((*fit.gains.shape, 3))
    if (wanted := with_responses & (statuses == status.code(status.OK))).any():
        part = matrices[wanted], fit[wanted]
        baselines_m[wanted] = mean_baselines_m(part[1], positions_m)
        (toward[wanted], toward_weights[wanted]), matches[wanted] = responses(*part), galaxy_matches(*part)
    used = np.where(matrices.used, 1, np.nan)
    gains, errors = fit.gains * matrices.scale * used, quality.errors * used
    sizes = np.array([typical(np.abs(row)) or np.nan for row in gains])[:, None]
    is_map = matrices.sky.is_map
    from_map = is_map * fit.diffuse * np.abs(matrices.sky.diffuse_jy).mean(axis=(1, 2)) if is_map.any() else 0
    too_noisy = (statuses == status.code(status.OK)) & ~(median(errors, axis=1) < _MOST_TYPICAL_ERROR)
    return Gains(
        np.where(too_noisy, status.code(status.TOO_FAINT), statuses),
        gains * (1 / sizes),
        errors,
        np.where(matrices.trusted[:, None] & np.isfinite(matrices.autos), matrices.scale**2 * used, np.nan),
        fit.powers * sizes**2,
        power(fit.factors).sum(axis=(1, 2))
        / (matrices.used.sum(axis=1) * (fit.powers.sum(axis=1, dtype=float) + from_map) + TINY),
        quality.redundancy,
        quality.sound,
        toward,
        toward_weights,
        matches,
        baselines_m,
        per_jy(matrices.sky, fit.powers) * sizes[:, 0] ** 2,
        fit.diffuse * sizes[:, 0] ** 2,
        fit.factors * matrices.scale[..., None],
        fit.sources.scaled(sizes**2),
        fit.outliers,
        fit.rounds,
    )
