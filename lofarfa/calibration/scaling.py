"""Scaling a covariance matrix to unit noise, and finding the factors that dwarf the sky."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.descent import energy, fit_factors_alone, leading_factor, orthogonal, squared
from lofarfa.factor.kernels import middle

_STRONG = 0.04  # of an antenna's noise; a dipole gets 0.01 to 0.02 from Cas A
_MOST_STRONG = 6
_LEAST_PARTNERS = 3


@dataclass(frozen=True, eq=False)
class Scaled:
    """The `used` antennas' covariance over the outer product of their `scale`.

    Attributes
    ----------
    data, weights : the long baselines and 1 for each, else zero
    short : the masked baselines, else zero
    strong : (used antenna, factor) far brighter than a calibrator usually is
    autos : the autocorrelations, which are 1 but for the strong factors; NaN if the scale is not theirs
    """

    used: NDArray[np.intp]
    scale: NDArray[np.float64]
    data: NDArray[np.complex64]
    weights: NDArray[np.float32]
    short: NDArray[np.complex64]
    strong: NDArray[np.complex64]
    autos: NDArray[np.float32]

    @cached_property
    def rest(self) -> NDArray[np.complex64]:
        """The data without the strong factors."""
        if not self.strong.size:
            return self.data
        return self.data - self.weights * (self.strong @ self.strong.conj().T)


def _spread(values: NDArray) -> float:
    logarithms = np.log(values)
    return middle(np.abs(logarithms - middle(logarithms)))


def _row_levels(data: NDArray, weights: NDArray) -> NDArray:
    return np.sqrt(squared(data).sum(axis=1) / weights.sum(axis=1))


def with_another_factor(scaled: Scaled, least_power: float = 0.0) -> Scaled | None:
    """With the rest's leading factor among the strong ones; None if it is weaker, or there is no room."""
    weights, rest = scaled.weights, scaled.rest
    least = least_power**2 * weights.sum()
    if energy(rest) <= least or scaled.strong.shape[1] >= min(_MOST_STRONG, len(rest) // 6):
        return None
    factor, explained = leading_factor(rest, weights)
    if explained <= least / 2:
        return None
    start = np.concatenate([scaled.strong, factor], axis=1)
    strong = orthogonal(fit_factors_alone(scaled.data, weights, start))
    scaled = replace(scaled, strong=strong)
    # The noise is what they leave of the autocorrelations, unless that is lost in their own error.
    levels, left = _row_levels(scaled.rest, weights), scaled.autos - squared(strong).sum(axis=1)
    if left.min() > 0 and _spread(left) < 2 * _spread(levels) + 0.1:
        change, autos = np.sqrt(left), scaled.autos / left
    else:
        change, autos = _scale_from_levels(levels, _STRONG / 3), scaled.autos * np.nan
    inverse = np.outer(1 / change, 1 / change)
    return replace(
        scaled,
        scale=scaled.scale * change,
        data=scaled.data * inverse,
        short=scaled.short * inverse,
        strong=strong / change[:, None],
        autos=autos,
    )


def _scale_from_levels(levels: NDArray, level: float) -> NDArray:
    """The scale that brings every antenna's mean cross-correlation to about that level."""
    return levels.clip(1e-3 * middle(levels)) / (level * middle(levels)) ** 0.5


def scale_matrix(covariance: NDArray, mask: NDArray, least_antennas: int) -> Scaled | None:
    """None if too few antennas have long baselines.

    The sky's noise reaches all antennas alike, so an autocorrelation tells the amplitude of a gain. Where
    they are absent, or ruined by compression, the mean cross-correlation of each antenna stands in.
    """
    present = np.isfinite(covariance) & (covariance != 0)
    long = present & ~mask
    used = np.flatnonzero(long.sum(axis=1) >= _LEAST_PARTNERS)
    if len(used) < len(covariance):
        used = used[long[used][:, used].sum(axis=1) >= _LEAST_PARTNERS]
        covariance, present, long = (matrix[used][:, used] for matrix in (covariance, present, long))
    if len(used) < least_antennas or not long.any(axis=1).all():
        return None
    whole, weights = np.where(present, covariance, 0).astype(complex, copy=False), long.astype(np.float32)
    levels, autos = _row_levels(whole * weights, weights), whole.diagonal().real
    has_autos = bool((autos > 0).all()) and _spread(levels / np.sqrt(autos)) < _spread(levels) + 0.08
    # Without them, the scale is such that a factor counts as strong if it dominates.
    scale = np.sqrt(autos) if has_autos else _scale_from_levels(levels, 1.2 * _STRONG)
    whole = (whole * np.outer(1 / scale, 1 / scale)).astype(np.complex64)
    np.fill_diagonal(whole, 0)
    data, autos = whole * weights, np.full(len(used), 1 if has_autos else np.nan, np.float32)
    scaled = Scaled(used, scale, data, weights, whole - data, np.zeros((len(used), 0), np.complex64), autos)
    while deeper := with_another_factor(scaled, _STRONG):
        scaled = deeper
    return scaled
