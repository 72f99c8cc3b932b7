"""Averages that ignore outliers and NaN."""

from math import ceil, floor

import numpy as np
from numpy.typing import NDArray


def quantile(values: NDArray, share: float, axis: int = 0, *, keepdims: bool = False) -> NDArray:
    """The value nearest to this quantile of what is not NaN, or the mean of two that are equally near.

    NaN where there is nothing. Far quicker than `np.nanquantile` on many short rows.
    """
    ordered, missing = np.sort(values, axis=axis), np.isnan(values)
    if np.count_nonzero(missing):
        place = share * ((~missing).sum(axis=axis, keepdims=True) - 1).clip(0)
        nearest = np.ceil(place - 0.5), np.floor(place + 0.5)
        low, high = (np.take_along_axis(ordered, index.astype(int), axis).squeeze(axis) for index in nearest)
    else:
        place = share * (values.shape[axis] - 1)
        low, high = ordered.take(ceil(place - 0.5), axis), ordered.take(floor(place + 0.5), axis)
    return np.expand_dims((low + high) / 2, axis) if keepdims else (low + high) / 2


def median(values: NDArray, axis: int = 0, *, keepdims: bool = False) -> NDArray:
    """Of what is not NaN; NaN where there is nothing."""
    return quantile(values, 0.5, axis, keepdims=keepdims)


def robust_sigma(offsets: NDArray, axis: int = 0) -> NDArray:
    """The standard deviation of Gaussian offsets about zero, from their median size."""
    return 1.48 * median(np.abs(offsets), axis)


def typical(values: NDArray) -> float:
    """The mean of the middle half of what is not NaN; NaN if there is nothing."""
    ordered = np.sort(values[np.isfinite(values)])
    quarter = len(ordered) // 4
    return float(ordered[quarter : len(ordered) - quarter].mean()) if len(ordered) else np.nan
