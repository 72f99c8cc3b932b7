"""The sky as a sum of maps of all resolutions, each of them white noise of its own strength.

That is a Gaussian prior with a power-law spectrum, and the mean is free. In these terms the regularisation
is diagonal and the normal equations are nearly so, which is why conjugate gradients need few steps.
"""

from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky import healpix

_COARSEST_NSIDE = 2
_POWER_SPECTRUM_INDEX = -2.5  # of C_l, as of Galactic synchrotron emission


@cache
def _refinement(nside: int) -> tuple[Any, Any]:
    """The sparse matrix that interpolates a map to twice its nside, and its transpose."""
    from scipy.sparse import csr_array

    pixels, weights = healpix.refinement(nside)
    starts = np.arange(0, pixels.size + 1, 4, np.int32)
    matrix = csr_array((weights.ravel(), pixels.ravel(), starts))
    return matrix, matrix.T


class Multiresolution:
    """Coefficients are the mean, then the pixels of each map from the coarsest to `nside`."""

    def __init__(self, nside: int) -> None:
        self.nside = nside
        self._nsides = 2 ** np.arange(_COARSEST_NSIDE.bit_length() - 1, nside.bit_length())
        self._counts = [1, *12 * self._nsides**2]
        self.size = sum(self._counts)
        self._parts = [slice(*ends) for ends in pairwise(accumulate(self._counts, initial=0))]
        #: (coefficient,) the prior's inverse variances, for a unit variance at the coarsest scale
        self.precisions = np.repeat(
            [0, *(self._nsides / _COARSEST_NSIDE) ** -(_POWER_SPECTRUM_INDEX + 2)], self._counts
        )

    def synthesise(self, coefficients: NDArray) -> NDArray[np.float64]:
        """(pixel,) the map."""
        mean, values, *finer = (coefficients[part] for part in self._parts)
        for nside, detail in zip(self._nsides.tolist(), finer, strict=False):
            values = _refinement(nside)[0] @ values + detail
        return values + mean

    def analyse(self, values: NDArray) -> NDArray[np.float64]:
        """The adjoint of `synthesise`."""
        maps = [values]
        for nside in self._nsides[-2::-1].tolist():
            maps.append(_refinement(nside)[1] @ maps[-1])
        return np.concatenate([[values.sum()], *maps[::-1]])

    def responses(self, lengths: NDArray, weights: NDArray) -> NDArray[np.float64]:
        """(scale,) Σ w |V|² of one coefficient's bump on baselines of these lengths, over that of one pixel.

        It is rough: each bump is round, and its transform has the wings that the horizon gives it.
        """
        variances = (healpix.pixel_steradians(1) / self._nsides**2 - healpix.pixel_steradians(self.nside)) / 4
        return (
            (1 + 2 * np.pi**2 * variances[:, None] * lengths**2) ** -2
            @ weights
            * (self.nside / self._nsides) ** 2
        )

    def spread(self, per_scale: NDArray) -> NDArray[np.float64]:
        """(coefficient,) of one value for each scale, with 1 for the mean."""
        return np.repeat([1, *per_scale], self._counts)
