"""Averages that ignore outliers and NaN."""

from math import ceil, floor

import numpy as np
from numpy.typing import NDArray


def quantile(values: NDArray, share: float, axis: int = 0, *, keepdims: bool = False) -> NDArray:
    """The value nearest to this quantile of what is not NaN, or the mean of two that are equally near.

    NaN where there is nothing. Far quicker than `np.nanquantile` on many short rows.
    """
    ordered, length = np.sort(values, axis=axis), values.shape[axis]
    lead: tuple = (slice(None),) * (axis % ordered.ndim)
    if np.count_nonzero(np.isnan(ordered[(*lead, -1)])):  # NaN is sorted last
        place = share * np.maximum(length - 1 - np.isnan(ordered).sum(axis=axis, keepdims=True), 0)
        nearest = np.concatenate((np.ceil(place - 0.5), np.floor(place + 0.5)), axis).astype(int)
        ordered, low, high = np.take_along_axis(ordered, nearest, axis), 0, 1
    else:
        low, high = ceil(share * (length - 1) - 0.5), floor(share * (length - 1) + 0.5)
    middle = (ordered[(*lead, low)] + ordered[(*lead, high)]) / 2
    return middle[(*lead, None)] if keepdims else middle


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
