"""The three images of a sky, as weighted sums that add up over subbands and times."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.grid import SkyGrid

IMAGE_NAMES = ("before", "sources", "residual")


@dataclass(frozen=True, eq=False)
class SkyImages:
    """Stokes I images of the data and of the source subspace.

    Attributes
    ----------
    planes : (2, size, size) the data and the sources, in the data's units per beam
    psf : the point-spread function at the grid's `beam_probes`
    weight : with which these images enter a mean
    span_s, band_hz : the ends of the data's times and frequencies
    frequency_hz : their weighted mean
    """

    array: AntennaArray
    grid: SkyGrid
    planes: NDArray[np.float32]
    psf: NDArray[np.float64]
    weight: float
    span_s: tuple[float, float]
    band_hz: tuple[float, float]
    frequency_hz: float

    def three(self) -> dict[str, NDArray[np.float32]]:
        """By name. The residual is the difference of the others, since imaging is linear."""
        return dict(zip(IMAGE_NAMES, (*self.planes, self.planes[0] - self.planes[1]), strict=True))

    @property
    def time_s(self) -> float:
        return sum(self.span_s) / 2

    def noise(self) -> float:
        """The residual image's robust standard deviation: thermal noise, sidelobes and diffuse emission."""
        step = max(1, self.grid.size // 96)
        residual = self.planes[0, ::step, ::step] - self.planes[1, ::step, ::step]
        residual = residual[np.isfinite(residual)]
        return float(1.4826 * np.median(np.abs(residual - np.median(residual))))


def combine(first: SkyImages | None, second: SkyImages) -> SkyImages:
    """The weighted mean of two sets of images on one grid."""
    if first is None:
        return second
    weight = first.weight + second.weight
    share = second.weight / weight
    planes = second.planes - first.planes
    planes *= np.float32(share)
    planes += first.planes
    return SkyImages(
        first.array,
        first.grid,
        planes,
        first.psf + share * (second.psf - first.psf),
        weight,
        (min(first.span_s[0], second.span_s[0]), max(first.span_s[1], second.span_s[1])),
        (min(first.band_hz[0], second.band_hz[0]), max(first.band_hz[1], second.band_hz[1])),
        first.frequency_hz + share * (second.frequency_hz - first.frequency_hz),
    )
