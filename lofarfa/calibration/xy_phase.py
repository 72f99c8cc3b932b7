"""The phase between the X and the Y inputs, from the polarisation that the beam gives the sky.

Gains that are solved for each feed alone leave that phase φ open: XY = exp(iφ) × the model's XY. Near the
zenith the beam hardly polarises, and the error says so.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.calibrators import VARIABLE, SkyModel, sky_model
from lofarfa.calibration.fit import MOST_SAMPLES, damped_inverse, normal_matrix
from lofarfa.calibration.matrices import baselines_to_fit, whitened, without
from lofarfa.factor.stacks import adjoint, diagonal, power
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.noise import fit_noise
from lofarfa.sky.predict import products_to_matrix

#: With a greater error the phase counts as undetermined: it would turn a quarter of U into V.
MOST_ERROR = np.radians(15)
#: The beam's error in XY, as a share of Stokes I, for each unit of its error in flux: 3% high in the sky.
_LEAKAGE = 0.12
#: On station data, the Galaxy's phase repeats to this, and three baselines share each error of its model.
_GALAXY_ERROR, _GALAXY_REDUNDANCY = np.radians(7), 3
#: Around the low band's resonance, coupling spoils that model unless it correlates with the data at 0.6.
_COUPLED_HZ, _MOST_MISFIT = (50e6, 100e6), 0.6**-2 - 1
MOST_SNAPSHOTS = 4  # of each subband of a block: more would share the same errors


@dataclass(frozen=True, eq=False)
class XYPhase:
    """Phases φ and their standard deviations, in radians. The error is infinite where nothing is known."""

    phase: NDArray[np.float64]
    error: NDArray[np.float64]

    @property
    def known(self) -> NDArray[np.bool_]:
        return self.error < MOST_ERROR

    def mean(self, axis: int = 0) -> "XYPhase":
        """The weighted mean. Its error is no less than the scatter shows, nor than the best single one's.

        The beam's and the sky's share of the errors changes only over hours, so averaging does not lower it.
        """
        weights = self.error**-2.0
        phase = np.angle((weights * np.exp(1j * self.phase)).sum(axis=axis, keepdims=True))
        squares = weights * power(np.exp(1j * self.phase) - np.exp(1j * phase))
        with np.errstate(invalid="ignore"):
            scatter = np.sqrt(squares.sum(axis=axis) / weights.sum(axis=axis) / (weights > 0).sum(axis=axis))
        return XYPhase(phase.squeeze(axis), np.fmax(scatter, self.error.min(axis=axis)))


def _phase_of(total: NDArray, variance: NDArray) -> tuple[NDArray, NDArray]:
    """And its error, given the variance of that complex number."""
    error = np.sqrt(variance / 2) / np.abs(total)
    return np.nan_to_num(np.angle(total)), np.where(error > 0, error, np.inf)


def _from_galaxy(
    residual: NDArray, weights: NDArray, model: NDArray, frequencies_hz: NDArray
) -> tuple[NDArray, NDArray]:
    weights = weights * (model != 0)
    total, size, whole = (
        np.vecdot((weights * first).reshape(len(model), -1), second.reshape(len(model), -1))
        for first, second in ((model, residual), (model, model), (residual, residual))
    )
    misfit = (size * whole).real / power(total) - 1
    coupled = (_COUPLED_HZ[0] < frequencies_hz) & (frequencies_hz < _COUPLED_HZ[1])
    # There the model may be wrong altogether, and is only as good as the data show it to be.
    error = np.where(coupled, np.where(misfit < _MOST_MISFIT, 2 * np.sqrt(misfit), np.inf), 1) * _GALAXY_ERROR
    return _phase_of(total, _GALAXY_REDUNDANCY * size.real + 2 * error**2 * power(total))


@np.errstate(invalid="ignore", divide="ignore")
def measure_xy_phase(
    xy: NDArray, masks: NDArray, sky: SkyModel, positions_m: NDArray, frequencies_hz: NDArray
) -> XYPhase:
    """(matrix,) from calibrated (matrix, antenna, antenna) XY in any units, which is NaN where missing."""
    present, wavefronts = np.isfinite(xy), sky.wavefronts
    diagonal(present)[...] = False
    size = np.fmax.reduce(np.abs(xy[:, ::3]), axis=(1, 2), keepdims=True)
    xy = np.nan_to_num((xy * (1 / size)).astype(np.complex64), copy=False, posinf=0, neginf=0)
    noise = fit_noise(xy, present, positions_m, MOST_SAMPLES)
    every = noise.weights(present & ~noise.outliers(xy))
    weights = every * ~masks
    sums = np.vecdot(wavefronts.mT, ((weights * xy) @ wavefronts).mT)
    seen = np.matvec(damped_inverse(normal_matrix(wavefronts, weights)), sums)
    residual = xy - (wavefronts * seen[:, None]) @ adjoint(wavefronts)
    blank = sky.blank()
    blank = np.vecdot(blank.mT, ((weights * residual) @ blank).mT) / weights.sum(axis=(1, 2))[:, None]

    model = sky.cross_jy * ~VARIABLE  # the Sun's bursts have a polarisation of their own
    total = np.vecdot(model, seen)
    leakage = _LEAKAGE * sky.flux_errors * sky.fluxes_jy * (np.abs(total) / power(model).sum(axis=1))[:, None]
    variance = np.vecdot(power(model), leakage**2 + power(blank).mean(axis=1, keepdims=True))
    found = [_phase_of(total, variance), _from_galaxy(residual, every, sky.diffuse_cross_jy, frequencies_hz)]
    return XYPhase(*np.swapaxes(found, 0, 1)).mean()


def solve_xy_phase(block: Block) -> XYPhase:
    """(subband,) of a block that is calibrated, or has its gains beside it.

    Nothing is known without the cross hands of linear feeds, or for an array that tracks a field.
    """
    n_subbands, count = len(block.frequencies_hz) // block.channels_per_subband, len(block.array)
    if block.tracks or block.polarisations != ("XX", "YY", "XY", "YX"):
        return XYPhase(np.zeros(n_subbands), np.full(n_subbands, np.inf))
    picks = np.unique(np.linspace(0, len(block.times_s) - 1, MOST_SNAPSHOTS).round().astype(int))
    block = average(block.at(picks), None)
    found = []
    for channel, hz in enumerate(block.frequencies_hz):
        matrix, size = products_to_matrix(block.covariance[:, channel]), len(picks)
        mask = choose_mask(block.array.enu_m, hz)[0]
        sky = sky_model(block.array, block.times_s, np.full(size, hz), np.zeros(size, int), cross_hands=True)
        white = whitened(
            matrix, baselines_to_fit(matrix, np.tile(mask, (2, 2))), block.n_samples[:, channel], sky
        )
        # Interferers are polarised. Without autocorrelations they cannot be told from the calibrators.
        quiet = without(white.data, white.strong * white.trusted[:, None, None])[:, :count, count:]
        xy = quiet * white.scale[:, :count, None] * white.scale[:, None, count:]
        xy[np.isnan(matrix[:, :count, count:])] = np.nan
        found.append(measure_xy_phase(xy, mask, sky, block.array.enu_m, np.full(size, hz)).mean())
    return XYPhase(np.array([one.phase for one in found]), np.array([one.error for one in found]))
