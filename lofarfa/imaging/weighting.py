"""The weight of each baseline in an image."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.imaging.visibilities import Visibilities
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.imager import baseline_uvw, cell_weights


def image_weights(
    sample: Visibilities, weights: NDArray, grid: SkyGrid, settings: ImageSettings
) -> NDArray[np.float64]:
    """From the input's (baseline,) weights: cut, even out in uv, taper, and weigh by the noise."""
    if settings.min_baseline or settings.taper or settings.scheme != "natural":
        weights = _shaped(weights, grid, settings, sample)
    variance = sample.over_hands(sample.variance * sample.scaling.images.jy_per_unit) / len(sample.hands)
    if sample.scaling.by_noise and variance > 0 and (total := weights.sum()) > 0:
        weights = weights * (1 / total)
        weights *= 1 / (
            weights @ weights * variance
        )  # their sum is the inverse variance of the sample's image
    return weights


def _shaped(weights: NDArray, grid: SkyGrid, settings: ImageSettings, sample: Visibilities) -> NDArray:
    uvw = baseline_uvw(sample.array.icrs_m(sample.time_s) @ grid.axes.T, sample.frequency_hz)
    if settings.min_baseline:
        weights = weights * (np.hypot(uvw[0], uvw[1]) >= settings.min_baseline)
    if settings.scheme != "natural" and weights.any():
        totals = cell_weights(uvw, weights, 1 / (grid.size * grid.pixel))
        if settings.scheme == "briggs":
            strength = (5 * 10 ** -(settings.robust or 0)) ** 2 * weights.sum() / (weights @ totals)
            totals = 1 + strength * totals
        weights = np.divide(weights, totals, out=np.zeros(len(weights)), where=totals > 0)
    if settings.taper:
        squares = (uvw[0] ** 2 + uvw[1] ** 2) * (np.pi * np.radians(settings.taper)) ** 2
        weights = weights * np.exp(-squares / (4 * np.log(2)))
    return weights
