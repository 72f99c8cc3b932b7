"""Putting each subband in Jy, and joining the subbands of a plane with a spectral index."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.mapping.snapshots import SubbandCoverage, Sums
from lofarfa.sky import galaxy
from lofarfa.sky.flux_scale import Scale
from lofarfa.sky.galaxy import DiffuseSky
from lofarfa.sky.imager import baseline_values
from lofarfa.sky.mask import DEFAULT_WAVELENGTHS
from lofarfa.sky.predict import predict_diffuse

_OWN_SHARE = 0.5  # of a flux scale's error; the subbands share the rest
_INDEX_SPREAD = 0.3  # of the spectral index over the sky and the bands
_DIFFUSE_SCALE_ERROR = 0.3  # published maps differ by 13%, and the beam's errors add to that
_LEAST_CORRELATION = (
    0.5  # of calibrated data with a model of the Galaxy, which real stations reach at 0.6 to 0.97
)


def scale_on_diffuse_sky(subband: SubbandCoverage, bins: Sequence[Sums], sky: DiffuseSky) -> Scale | None:
    """For a subband without calibrators: from its short baselines, or None if they do not show that sky."""
    cross, model_squares, data_squares = np.zeros((3, 2))
    for sums in bins:
        weights = sums.weights * (subband.lengths < DEFAULT_WAVELENGTHS).astype(float)
        matrices = predict_diffuse(
            subband.array,
            sums.mean_time_s,
            subband.frequency_hz,
            sky,
            polarisations=("XX", "YY"),
            wavelengths=DEFAULT_WAVELENGTHS,
        )
        model = baseline_values(matrices)
        data = np.divide(sums.visibilities, weights, out=np.zeros(weights.shape, complex), where=weights > 0)
        cross += np.vecdot(model, weights * data).real
        model_squares += np.vecdot(model, weights * model).real
        data_squares += np.vecdot(data, weights * data).real
    shown = cross > _LEAST_CORRELATION * np.sqrt(model_squares * data_squares)
    jy_per_unit = np.divide(model_squares, cross, out=np.full(2, np.nan), where=shown)
    return Scale(jy_per_unit, _DIFFUSE_SCALE_ERROR, ("the diffuse sky",)) if shown.any() else None


@dataclass(eq=False)
class PowerLaw:
    """The sky's temperature as ν^index, over subbands whose flux scales have the fractional `scale_errors`.

    Calling it is a `deconvolve.SpectrumFit`, which updates the index.
    """

    frequencies_hz: NDArray[np.float64]
    scale_errors: NDArray[np.float64]
    index: float = galaxy.SPECTRAL_INDEX
    index_error: float = _INDEX_SPREAD

    @property
    def frequency_hz(self) -> float:
        """That of the map."""
        low, high = self.frequencies_hz.min(), self.frequencies_hz.max()
        return float(low if low == high else np.exp(np.log(self.frequencies_hz).mean()))

    @property
    def scale_error(self) -> float:
        """The subbands share their calibrators and their beam, so their errors do not average down."""
        return float(np.median(self.scale_errors))

    @property
    def fluxes(self) -> NDArray[np.float64]:
        """(subband,) relative to the map's. Flux is temperature times ν²."""
        return (self.frequencies_hz / self.frequency_hz) ** (self.index + 2)

    def __call__(self, measured: NDArray, precisions: NDArray) -> NDArray[np.float64]:
        """What a subband has beyond the power law is the error of its flux scale, as far as noise allows."""
        own = (_OWN_SHARE * self.scale_errors) ** 2
        usable = (measured > 0) & (precisions > 0)
        noise = np.divide(1, precisions * measured**2, out=np.full(len(measured), np.inf), where=usable)
        weights, logs = 1 / (noise + own), np.log(np.where(usable, measured, 1))
        if not usable.any():
            return self.fluxes
        design = np.vander(np.log(self.frequencies_hz / self.frequency_hz), 2)
        prior = np.diag([_INDEX_SPREAD**-2, 0])
        covariance = np.linalg.inv(design.T * weights @ design + prior)
        fit = covariance @ (design.T * weights @ logs + prior @ [galaxy.SPECTRAL_INDEX + 2, 0])
        self.index, self.index_error = float(fit[0] - 2), float(np.sqrt(covariance[0, 0]))
        return self.fluxes * np.exp((logs - design @ fit) * weights * own)


def split_band(frequencies_hz: NDArray, count: int | None) -> list[NDArray]:
    """Rising frequencies in that many planes, or else in planes of at most an octave: one power law holds."""
    if count:
        return np.array_split(frequencies_hz, min(count, len(frequencies_hz)))
    octaves = np.log2(frequencies_hz / frequencies_hz[0])
    count = max(1, int(np.ceil(octaves[-1])))
    ends = np.searchsorted(octaves, octaves[-1] * np.arange(1, count) / count, side="right")
    return [group for group in np.split(frequencies_hz, ends) if len(group)]
