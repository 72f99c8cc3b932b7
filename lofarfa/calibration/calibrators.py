"""What is known of the sky at one time and frequency."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky import catalogue, frames, galaxy
from lofarfa.sky.array import AntennaArray, dipole_beam
from lofarfa.sky.mask import baseline_mask

_LEAST_UP, _SURE_UP = np.sin(np.radians([3, 25]))  # of the elevation
_BRIGHT, _LEEWAY = 0.3, 4.0
_PATCHES = 1600  # of the whole sphere: 5° each, enough for baselines of 5 wavelengths
_SMOOTH_WAVELENGTHS = 4.0


@dataclass(frozen=True, eq=False)
class CalibratorSky:
    """The calibrators that are up, by falling rough apparent flux, with their (antenna, source) `vectors`.

    `sure_fluxes_jy` is zero for those so low that a dipole may be deaf to them.
    """

    array: AntennaArray
    frequency_hz: float
    to_enu: NDArray[np.float64]
    names: tuple[str, ...]
    fluxes_jy: NDArray[np.float64]
    sure_fluxes_jy: NDArray[np.float64]
    vectors: NDArray[np.complex64]

    @cached_property
    def limits(self) -> NDArray[np.float32]:
        """(source, source) a source's power may be at most one of the others' times its entry here.

        This keeps a faint calibrator from standing in for a transmitter on the horizon below it. The
        brightest ones, and the Sun, which flares, are limited only by themselves.
        """
        steady = np.array([name != catalogue.SUN.name for name in self.names])
        bright = steady & (self.fluxes_jy >= _BRIGHT * self.fluxes_jy[steady].max(initial=0))
        ratios = _LEEWAY * self.fluxes_jy[:, None] / self.fluxes_jy * bright
        return np.where((bright | ~steady)[:, None], np.eye(len(steady)), ratios).astype(np.float32)

    @cached_property
    def short(self) -> NDArray[np.bool_]:
        """(antenna, antenna) the baselines on which the Galaxy is modelled."""
        return baseline_mask(self.array.enu_m, self.frequency_hz, _SMOOTH_WAVELENGTHS)

    @cached_property
    def diffuse(self) -> NDArray[np.complex64]:
        """(antenna, antenna) a rough covariance of the Galaxy, in Jy; zero on long baselines."""
        patches = galaxy.apparent_patches(self.to_enu, self.frequency_hz, _PATCHES)
        return galaxy.covariance(self.array.enu_m, self.frequency_hz, *patches) * self.short


def calibrator_sky(array: AntennaArray, time_s: float, frequency_hz: float) -> CalibratorSky:
    to_enu = array.icrs_to_enu(time_s)
    enu = catalogue.directions(time_s, catalogue.CALIBRATORS) @ to_enu.T
    fluxes = np.array([source.flux_jy(frequency_hz) for source in catalogue.CALIBRATORS])
    fluxes *= dipole_beam(enu[:, 2])
    order = np.argsort(-fluxes)
    order = order[enu[order, 2] > _LEAST_UP]
    vectors = frames.steering(array.enu_m, frequency_hz, enu[order]).astype(np.complex64)
    high = enu[:, 2] > _SURE_UP
    names = tuple(catalogue.CALIBRATORS[index].name for index in order)
    return CalibratorSky(array, frequency_hz, to_enu, names, fluxes[order], (fluxes * high)[order], vectors)


def calibrators_up(array: AntennaArray, times_s: NDArray) -> list[str]:
    """Those that were up at some of the times."""
    times_s = times_s[:: max(1, len(times_s) // 48)]
    zeniths = array.icrs_to_enu(times_s)[:, 2, :, None]
    highest = (catalogue.directions(times_s, catalogue.CALIBRATORS) @ zeniths).max(axis=(0, 2))
    return [source.name for source, up in zip(catalogue.CALIBRATORS, highest, strict=True) if up > _LEAST_UP]
