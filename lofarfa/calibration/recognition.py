"""The odds that a solution is the sky's.

Gains can turn any one plane wave into any calibrator, and a pair of sources into its mirror image. So a
solution is tested on what the gains were not free to fit: the SNR of the other calibrators, and the Galaxy
on the short baselines. Each has one distribution if the solution is right, and another if it is not. The
second kind was measured on station data that were solved for the wrong hour.
"""

from dataclasses import dataclass
from math import lgamma, log, pi

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.calibrators import VARIABLE
from lofarfa.calibration.descent import MOST_ROUNDS
from lofarfa.calibration.fit import TINY, GainModel, beam_sums, normal_matrix
from lofarfa.calibration.matrices import WhitenedMatrices, row_sums
from lofarfa.calibration.stack import Stack
from lofarfa.calibration.stefcal import unit

#: The odds that a solution needs.
LEAST_ODDS = 1e3
#: The mean and the standard deviation of the correlation with the Galaxy, for right and for wrong solutions.
_RIGHT_CORRELATION, _WRONG_CORRELATION = (0.75, 0.15), (0.07, 0.1)
#: The standard deviation of the logarithm of the brightest calibrator's flux, on the Galaxy's scale.
_RIGHT_FLUX, _WRONG_FLUX = 0.35, 2.0
_GALAXY_HIDDEN = 0.03  # the chance that crosstalk or interference spoils the short baselines
_RESOLVED = 0.15  # sources whose visibilities correlate more than this cannot confirm each other


@dataclass(frozen=True, eq=False)
class Odds(Stack):
    """(matrix,) the logarithm of the odds, and whether the Galaxy adds to them.

    A fit may be part of the way to the right solution, with fair odds but wrong phases. It shows in that the
    fit was `slow`, or that its brightest calibrator is `too_bright` for the Galaxy.
    """

    log_odds: NDArray[np.float64]
    galaxy_seen: NDArray[np.bool_]
    slow: NDArray[np.bool_]
    too_bright: NDArray[np.bool_]

    @property
    def recognised(self) -> NDArray[np.bool_]:
        return self.log_odds > log(LEAST_ODDS)

    @property
    def settled(self) -> NDArray[np.bool_]:
        """Whether a search for rival solutions is needless."""
        confirmed = self.galaxy_seen & ~self.too_bright
        return self.log_odds > log(LEAST_ODDS) * np.where(self.slow, 3, np.where(confirmed, 1, 2))


def _log_student(values: NDArray, mean: NDArray | float, scale: NDArray | float, freedom: int = 4) -> NDArray:
    """The logarithm of Student's density. Its heavy tails stand for all that the model lacks."""
    constant = lgamma((freedom + 1) / 2) - lgamma(freedom / 2) - log(freedom * pi) / 2
    return constant - np.log(scale) - (freedom + 1) / 2 * np.log1p(((values - mean) / scale) ** 2 / freedom)


def galaxy_products(
    data: NDArray, matrices: WhitenedMatrices
) -> tuple[NDArray[np.complex64], NDArray, NDArray]:
    """Compare the short baselines of the data with the Galaxy.

    Amplitudes count by their root, so that neither the shortest baselines nor crosstalk decide.

    Returns
    -------
    Q, for which gᴴ Q g is the correlation of the two after calibration with phases g; (matrix,) the size
    of the data over the model's; and (matrix,) the number of baselines.
    """
    model = matrices.sky.diffuse_jy
    expected = np.abs(model) * (matrices.sky.short & matrices.present)
    seen = np.abs(data) * (chosen := (expected > 0).astype(np.float32))
    total, due = seen.sum(axis=(1, 2)), expected.sum(axis=(1, 2))
    sizes = np.sqrt(seen * expected * (total * due)[:, None, None])
    products = data * model.conj() * (chosen / (sizes + np.float32(TINY**0.5)))
    return products, total / (due + TINY**0.5), row_sums(chosen).sum(axis=1) / 2


def _image_noise(matrices: WhitenedMatrices, fit: GainModel, normal: NDArray) -> NDArray:
    """(matrix,) the r.m.s. of the residual's image. Baselines share confusion, so it averages slowly."""
    blank = matrices.sky.blank() * fit.gains[..., None]
    image = beam_sums(fit.weights * fit.residual, blank) / normal[:, None]
    return np.sqrt(np.maximum((image.astype(float) ** 2).mean(axis=1), 1 / normal))


def odds_of_sky(matrices: WhitenedMatrices, fit: GainModel) -> Odds:
    sky, rows, first = matrices.sky, np.arange(len(fit)), fit.powers.argmax(axis=1)
    overlaps = normal_matrix(fit.signatures(matrices), fit.weights)[rows, first]
    own = overlaps[rows, first].astype(float) + TINY**0.5
    noise = _image_noise(matrices, fit, own)[:, None]
    others = overlaps < _RESOLVED * own[:, None]

    def from_calibrators(per_jy: NDArray) -> NDArray:
        snr, expected = fit.powers / noise, sky.fluxes_jy * per_jy[:, None] / noise
        # Fluxes err by factors, so a calibrator that is missing is further off than its error says.
        full, here = (np.hypot(1, sky.flux_errors * np.sqrt(expected * size)) for size in (expected, snr + 1))
        right = _log_student((snr - expected) / np.minimum(full, here), 0, 1) - np.log(full)
        return ((right - _log_student(snr, 0, 1)) * others).sum(axis=1)

    short = fit.without_points(matrices) if fit.diffuse.any() else fit.residual
    products, galaxy_per_jy, count = galaxy_products(short, matrices)
    correlation = np.vecdot(unit(fit.gains), np.matvec(products, unit(fit.gains))).real
    # Gains that are fitted to those baselines make even noise correlate by about this much.
    fitted = matrices.galaxy_fitted if sky.is_map.any() else 0
    tuned = sky.is_map * fitted * np.sqrt(matrices.used.sum(axis=1) / (count + 1))
    right, wrong = (
        _log_student(correlation, mean, np.sqrt(spread**2 + 0.5 / (count + 1)), freedom=10)
        for mean, spread in (
            _RIGHT_CORRELATION,
            (np.hypot(_WRONG_CORRELATION[0], tuned), _WRONG_CORRELATION[1]),
        )
    )
    ratio = np.log(
        (fit.powers[rows, first] + TINY**0.5) / (galaxy_per_jy * sky.fluxes_jy[rows, first] + TINY**0.5)
    )
    flux = _log_student(ratio, 0, _RIGHT_FLUX) - _log_student(ratio, 0, _WRONG_FLUX)
    # The Sun can outshine its quiet level by any factor, but is never far below it.
    flux = np.where(VARIABLE[first] & (ratio > 0), np.maximum(flux, 0), flux)
    with_galaxy = right - wrong + flux + from_calibrators(galaxy_per_jy)

    steady_jy = sky.fluxes_jy.astype(float) * ~VARIABLE
    per_jy = np.vecdot(steady_jy, fit.powers) / (np.vecdot(steady_jy, steady_jy) + TINY)
    without_galaxy = from_calibrators(per_jy) + log(_GALAXY_HIDDEN)
    seen = (with_galaxy > without_galaxy) & (right > wrong)
    slow, too_bright = fit.rounds >= MOST_ROUNDS, (ratio > 2 * _RIGHT_FLUX) & ~VARIABLE[first]
    return Odds(np.logaddexp(with_galaxy, without_galaxy), seen, slow, too_bright)
