"""Averages that ignore outliers and NaN."""

import numpy as np
from numpy.typing import NDArray


def median(values: NDArray, axis: int = 0) -> NDArray:
    """Of what is not NaN; NaN where there is nothing. Far quicker than `np.nanmedian` on many short rows."""
    ordered, counts = np.sort(values, axis=axis), (~np.isnan(values)).sum(axis=axis, keepdims=True)
    middles = ((counts - 1) // 2).clip(0), counts // 2
    low, high = (np.take_along_axis(ordered, place, axis) for place in middles)
    return ((low + high) / 2).squeeze(axis)


def robust_sigma(offsets: NDArray, axis: int = 0) -> NDArray:
    """The standard deviation of Gaussian offsets about zero, from their median size."""
    return 1.48 * median(np.abs(offsets), axis)


def typical(values: NDArray) -> float:
    """The mean of the middle half of what is not NaN; NaN if there is nothing."""
    ordered = np.sort(values[np.isfinite(values)])
    quarter = len(ordered) // 4
    return float(ordered[quarter : len(ordered) - quarter].mean()) if len(ordered) else np.nan
