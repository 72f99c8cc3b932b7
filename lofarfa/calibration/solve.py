"""Gains from one covariance matrix, against the calibrators that are up and beside unknown interferers."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import evidence
from lofarfa.calibration.calibrators import CalibratorSky
from lofarfa.calibration.descent import TINY, energy, squared
from lofarfa.calibration.records import MOST_ERROR
from lofarfa.calibration.scaling import scale_matrix
from lofarfa.calibration.search import Attempt, follow_on, search
from lofarfa.factor.robust import typical

LEAST_ANTENNAS = 12
_USUAL_SHARE = 0.015  # of an antenna's power
_DROWNED = 3.0  # the factors' power over the calibrators', above which a failure is put down to them


@dataclass(frozen=True, eq=False)
class GainFit:
    """The gains of one polarisation, which hold only if `status` is "ok".

    Attributes
    ----------
    gains : (antenna,) NaN where there are no data. Their typical amplitude is 1, their common phase arbitrary
    errors : (antenna,) one standard deviation of the phase in radians, and of the relative amplitude
    powers : (source,) apparent, in the units of the data once corrected
    noise : (antenna,) the autocorrelations without strong interferers; NaN if they cannot be used
    interference : the free factors' power over the calibrators'
    galaxy : as in `evidence.Evidence`
    """

    status: str
    gains: NDArray[np.complex128]
    errors: NDArray[np.float64]
    powers: NDArray[np.float64]
    noise: NDArray[np.float64]
    n_factors: int = 0
    iterations: int = 0
    interference: float = np.nan
    galaxy: float = np.nan

    @property
    def good(self) -> bool:
        return self.status == evidence.OK


def unsolved(status: str, sky: CalibratorSky) -> GainFit:
    empty = np.full(len(sky.array), np.nan)
    return GainFit(status, empty + 0j, empty, np.full(len(sky.names), np.nan), empty.copy())


def _with_autocorrelations(covariance: NDArray, attempt: Attempt) -> NDArray:
    """With the autocorrelations that an attempt's amplitudes imply, for calibrators of a usual share."""
    model, scaled = attempt.model, attempt.scaled
    noise = squared(model.gains).clip(0.25) * (model.powers.sum() / _USUAL_SHARE)
    autos = noise + squared(model.factors).sum(axis=1)
    covariance = covariance.astype(complex)
    covariance[scaled.used, scaled.used] = autos * scaled.scale**2
    return covariance


def solve_gains(
    covariance: NDArray,
    mask: NDArray,
    sky: CalibratorSky,
    n_factors: int | None = None,
    earlier: NDArray | None = None,
) -> GainFit:
    """Fit R = G A P Aᴴ Gᴴ + F Fᴴ + Ψ, with Ψ free on the mask.

    Parameters
    ----------
    covariance : (antenna, antenna), NaN where missing. The autocorrelations may be absent
    mask : (antenna, antenna) bool, True on the diagonal and the short baselines
    n_factors : the columns of F. By default, as many as would bend the gains
    earlier : (antenna,) good gains of a moment ago, which are tried before a cold start
    """
    if not sky.names:
        return unsolved(evidence.NO_CALIBRATOR, sky)
    if (scaled := scale_matrix(covariance, mask, LEAST_ANTENNAS)) is None:
        return unsolved(evidence.TOO_FEW, sky)
    warm = None if earlier is None else follow_on(scaled, sky, n_factors, earlier)
    best = warm or search(scaled, sky, n_factors)
    fit = unsolved(best.found.status, sky)
    if np.isfinite(best.scaled.autos).all():
        fit.noise[scaled.used] = best.scaled.scale**2
    elif fit.good and (
        rescaled := scale_matrix(_with_autocorrelations(covariance, best), mask, LEAST_ANTENNAS)
    ):
        # The scale was rough, and a second pass gains from the amplitudes of the first.
        again = search(rescaled, sky, n_factors, rounds=1)
        best = again if again.found.status == evidence.OK else best

    model, status = best.model, fit.status
    interference = energy(model.factors) / (len(model.gains) * float(model.powers.sum()) + float(TINY))
    if status == evidence.UNCONFIRMED or (status == evidence.ONLY_NOISE and scaled.strong.size):
        mirrored = replace(
            scaled, data=scaled.data.conj(), short=scaled.short.conj(), strong=scaled.strong.conj()
        )
        if search(mirrored, sky, n_factors, rounds=1).found.status == evidence.OK:
            status = evidence.MIRRORED
        elif scaled.strong.size and (np.isfinite(scaled.autos).all() or interference > _DROWNED):
            status = evidence.INTERFERENCE
    fit.gains[scaled.used], fit.errors[scaled.used] = model.gains * best.scaled.scale, best.errors
    size = typical(np.abs(fit.gains)) or np.nan
    return replace(
        fit,
        status=status,
        gains=fit.gains * (1 / size),
        powers=model.powers * np.float64(size**2),
        n_factors=model.factors.shape[1],
        iterations=best.steps,
        interference=interference,
        galaxy=best.found.galaxy,
    )


def crossed_amplitudes(
    cross: NDArray, mask: NDArray, sky: CalibratorSky, other: GainFit
) -> NDArray[np.float64]:
    """(antenna,) the gain with which each input of one polarisation sees the sky of the `other`.

    `cross` is their covariance with the other's inputs. It is a tenth or so, and 1 where cables are swapped.
    """
    weights = np.isfinite(cross) & ~mask & (other.errors < MOST_ERROR)
    signatures = sky.vectors * np.nan_to_num(other.gains)[:, None]
    model = (sky.vectors * other.powers) @ signatures.conj().T * weights
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.abs((np.where(weights, cross, 0) * model.conj()).sum(axis=1)) / squared(model).sum(axis=1)
