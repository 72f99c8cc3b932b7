"""Compact sources: points beside the map, each with a free flux and position."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import robust_sigma
from lofarfa.sky import frames, healpix

#: In units of the local noise, which includes confusion.
DETECTION_SNR = 5.0
_STEP = 0.02  # of the resolution: the finite difference in position
_NOISE_PIXELS = 16  # across a region of some 40 beams, whose median gives the local noise
_MOST_NEW = 1000


@dataclass(frozen=True, eq=False)
class CompactSources:
    """At (source, 3) ICRS `directions`. `resolution` is one over the longest baseline in wavelengths.

    Each has three coefficients: its flux, and that times its offset east and north in units of the
    resolution. The operator sees it as three points: itself, and one a step east and a step north.
    """

    resolution: float
    directions: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 3)))

    @cached_property
    def _tangents(self) -> NDArray[np.float64]:
        return frames.tangent_axes(self.directions)[:, :2] * self.resolution

    @property
    def points(self) -> NDArray[np.float64]:
        """(3 × source, 3)."""
        points = self.directions[:, None] + _STEP * np.pad(self._tangents, [(0, 0), (1, 0), (0, 0)])
        return _unit(points.reshape(-1, 3))

    def synthesise(self, coefficients: NDArray) -> NDArray[np.float64]:
        """The fluxes of `points`."""
        return (coefficients.reshape(-1, 3) @ _TO_POINTS).ravel()

    def analyse(self, values: NDArray) -> NDArray[np.float64]:
        """The adjoint of `synthesise`."""
        return (values.reshape(-1, 3) @ _TO_POINTS.T).ravel()

    def moved(self, coefficients: NDArray) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The fitted directions and fluxes, where those are positive. Steps end at a third of a beam."""
        fit = coefficients.reshape(-1, 3)
        kept = fit[:, 0] > 0
        offsets = (fit[kept, 1:] / fit[kept, :1]).clip(-1 / 3, 1 / 3)
        return _unit(self.directions[kept] + (offsets[:, None] @ self._tangents[kept])[:, 0]), fit[kept, 0]


_TO_POINTS = np.array([[_STEP, 0, 0], [-1, 1, 0], [-1, 0, 1]]) / _STEP


def _unit(vectors: NDArray) -> NDArray[np.float64]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def local_noise(image: NDArray, seen: NDArray) -> NDArray[np.float64]:
    """A coarse map of the robust r.m.s. of a (pixel,) image where it is `seen`, nowhere below the whole's."""
    regions = np.where(seen, image, np.nan).reshape(-1, min(_NOISE_PIXELS**2, len(image) // 12))
    enough = np.isfinite(regions).mean(axis=1) > 0.25
    return np.maximum(np.where(enough, robust_sigma(regions, axis=1), 0), robust_sigma(image[seen]))


def find_peaks(image: NDArray, seen: NDArray, taken: NDArray, resolution: float) -> NDArray[np.float64]:
    """(source, 3) the significant peaks of a (pixel,) matched-filter image, clear of `taken` directions."""
    from astropy_healpix import neighbours

    nside, noise = healpix.nside_of(image), local_noise(image, seen)
    pixels = np.flatnonzero(seen & (image > DETECTION_SNR * noise.min()))
    with np.errstate(invalid="ignore"):  # a few pixels have only seven neighbours
        around = neighbours(pixels, nside, order="nested")
    pixels = pixels[((image[pixels] > image[around]) | (around < 0)).all(axis=0)]
    directions = healpix.pixel_directions(nside)[pixels]
    snr = image[pixels] / healpix.interpolate(noise, directions)
    snr[(directions @ taken.T > np.cos(resolution)).any(axis=1)] = 0
    best = np.argsort(-snr)[:_MOST_NEW]
    return directions[best[snr[best] > DETECTION_SNR]]
