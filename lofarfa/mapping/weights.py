"""The weights of a snapshot's visibilities, from the noise model."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.mapping.operator import SnapshotOperator
from lofarfa.sky.imager import pairs
from lofarfa.sky.noise import fit_noise, outlier_level

#: Gains and beams are known to about this, so no visibility is known better than this share of itself.
_MODEL_ERROR = 0.05
#: Beyond this many wavelengths per unit of nside, a baseline would see the lattice of the pixels.
_LONGEST_PER_NSIDE = 0.7


def usable(view: SnapshotOperator, nside: int) -> NDArray[np.bool_]:
    return (view.snapshot.weights > 0) & (view.subband.lengths < _LONGEST_PER_NSIDE * nside)


def noise_weights(view: SnapshotOperator, residual: NDArray, present: NDArray) -> NDArray[np.float64]:
    """(baseline,) inverse variances of a visibility's real part, given what a model leaves of the data.

    Antennas that fit worse than the rest count for less, and so do outliers.
    """
    if not present.any():
        return np.zeros(len(present))
    snapshot, count = view.snapshot, len(view.subband.array)
    first, second, places = pairs(count)
    relative = np.where(present, snapshot.weights / snapshot.weights.max(), 1)
    matrices = np.zeros((2, count * count))
    matrices[:, places] = np.abs(residual) * np.sqrt(relative), present
    sizes, measured = matrices.reshape(2, count, count)
    noise = fit_noise(sizes, measured, view.subband.array.enu_m, np.inf)
    variance = noise.variance.take(places) / relative + _MODEL_ERROR**2 * np.abs(snapshot.visibilities) ** 2

    squares = present * np.abs(residual) ** 2 / variance
    sums, partners = (
        np.bincount(first, values, count) + np.bincount(second, values, count)
        for values in (squares.clip(max=outlier_level()), present)
    )
    excess = (sums / partners.clip(1) - 1).clip(0)
    return (
        2 * present / (variance * np.maximum(1 + excess[first] + excess[second], squares / outlier_level()))
    )
