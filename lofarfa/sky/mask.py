"""Masks of the short baselines, on which diffuse emission counts as noise."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors

DEFAULT_WAVELENGTHS = 4.0
_LIGHT_M_PER_S = 299_792_458.0


def baseline_mask(positions_m: ArrayLike, frequency_hz: ArrayLike, wavelengths: float = DEFAULT_WAVELENGTHS) -> NDArray:
    x = np.asarray(positions_m, float)
    length_m = np.linalg.norm(x[:, None] - x, axis=-1)
    limit_m = wavelengths * _LIGHT_M_PER_S / np.asarray(frequency_hz, float)
    return (length_m < limit_m[..., None, None]) | np.eye(len(x), dtype=bool)


def choose_mask(positions_m, frequency_hz, wavelengths=None, n_factors=None, present=None):
    for length in np.arange(4, -0.1, -0.25) if wavelengths is None else [wavelengths]:
        mask = baseline_mask(positions_m, frequency_hz, length)
        free = ~mask if present is None else (~mask & present)[present.any(1)]
        partners = free.sum(1)
        if not len(partners):
            return mask, float(length)
        if wavelengths is None:
            if length == 0 or (partners.min() >= 0.15 * len(partners) and max_factors(partners) >= (n_factors or 1)):
                return mask, float(length)
        elif max_factors(partners) >= (n_factors or 1):
            return mask, float(length)
    raise InputError("the mask is too long")
