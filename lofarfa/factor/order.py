"""Rules for the number of factors."""

from math import log, sqrt

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.identify import freedom
from lofarfa.factor.kernels import power
from lofarfa.factor.least_squares import LowRank
from lofarfa.factor.maximise import Estimate, Solver, maximise

ORDERS = ("bright", "lrt", "mdl")
_CONTRAST = 8.0  # per antenna, in units of the residual's variance; noise gives 4, a confused sky up to 7
_SHARE = 0.15  # of the sky's energy on the unmasked baselines; patches of the Galaxy give up to 0.13
_IF_EVEN = 0.75  # lowers the bar for a factor with the even amplitudes of a point source
_AFTER_A_MISS = 1.6  # raises it for a factor that would bring dimmer-looking ones with it
_FEW_ANTENNAS = 24  # below this, a few sources together look like noise until all but one are fitted
_FALSE_ALARM = 0.01
_MOST_TESTED = 32


def grow(fit: LowRank, n_factors: int) -> None:
    """Add factors up to this number, or until the fit is exact."""
    while fit.loadings.shape[1] < n_factors and not fit.exact:
        fit.add(fit.candidate())


def grow_bright(fit: LowRank, limit: int, n_samples: float | None) -> LowRank:
    """The fit that ends with the last factor to stand out from all that it leaves behind.

    Sources of like power hide each other, so the search goes on past a dim factor for as long as
    the residual is lopsided towards positive eigenvalues, as sources make it and noise does not.
    """
    p, entries = len(fit.scale), int(fit.weight.sum())
    real = fit.covariance.dtype.kind == "f"
    best, misses, last_ratio = fit.copy(), 0, 0.0
    while (m := fit.loadings.shape[1]) < limit and not fit.exact:
        candidate, energy = fit.candidate(), fit.energy
        # A real matrix holds each of its numbers twice, as a complex one does, but has half as many.
        left = freedom(p, entries, m + 1, real) * (2 if real else 1)
        noise = left / n_samples if n_samples and fit.has_diagonal else 0.0
        ratio = energy / max(energy - candidate.gain, 1e-3 * energy)
        least = max(_CONTRAST * (p - m) / left, -log(1 - _SHARE)) * (_AFTER_A_MISS if misses else 1)
        if p >= _FEW_ANTENNAS and least > log(ratio) > _IF_EVEN * least and _is_even(candidate.column):
            least *= _IF_EVEN
        bright = log(ratio) > least
        hidden = candidate.lopsidedness > 1.5 and (misses < 1 or ratio > 0.97 * last_ratio)
        faint = _only_noise_is_left(energy, ratio, p - m, left, noise)
        if not (bright or faint or hidden or (p < _FEW_ANTENNAS and misses < 4)):
            break
        refined = fit.add(candidate)
        if (
            bright
            or fit.exact
            or log(refined) > least
            or _only_noise_is_left(energy, refined, p - m, left, noise)
        ):
            best, misses = fit.copy(), 0
        else:
            misses += 1
        last_ratio = ratio
    return best


def _is_even(column: NDArray) -> bool:
    """Whether all antennas see a factor alike, as they do a point source. Noise scores 0.5 here."""
    share = power(column)
    return bool(share.sum() ** 2 > 0.8 * len(share) * share.dot(share))


def _only_noise_is_left(energy: float, ratio: float, size: int, left: int, noise: float) -> bool:
    """Whether a factor beats the sample noise, and is most of all that does.

    The factor has `size` free entries and divides the residual's `energy` by `ratio`. After it come `left`
    degrees of freedom, whose energy from sample noise is `noise` (0 if unknown).
    """
    gain, sky = energy - energy / ratio, energy / ratio - noise
    significant = gain > noise / left * (2 * sqrt(size) + 2.5) ** 2
    return noise > 0 and significant and sky < max(gain, 2 * noise * sqrt(2 / left))


def choose_by_likelihood(
    fit: LowRank, limit: int, n_samples: float, rule: str, solver: Solver, tolerance: float
) -> tuple[LowRank, Estimate, bool]:
    """Fit ever more factors until the rule is content. The last value is False if it never was.

    With F = log det R + tr R⁻¹R̂ − log det R̂ − p, the statistic T = 2NF (NF for real data) is χ² with
    s degrees of freedom when the order is right. "lrt" takes the first order that T, with Bartlett's
    correction, does not reject. "mdl" takes the least T − s log N.
    """
    from scipy.special import chdtri

    p, entries = len(fit.scale), int(fit.weight.sum())
    real = fit.covariance.dtype.kind == "f"
    tried = []
    for m in range(min(limit, _MOST_TESTED) + 1):
        grow(fit, m)
        estimate = maximise(fit, solver, tolerance)
        misfit = (1 if real else 2) * (estimate.cost - np.linalg.slogdet(fit.covariance)[1] - p)
        left = freedom(p, entries, m, real)
        if rule == "lrt" and (n_samples - (p + 2 * m) / 3) * misfit <= chdtri(left, _FALSE_ALARM):
            return fit, estimate, True
        tried.append((n_samples * misfit - left * log(n_samples), m, fit.copy(), estimate))
        if rule == "mdl" and min(tried)[1] <= m - 2:
            break
    _, m, fit, estimate = min(tried) if rule == "mdl" else tried[-1]
    return fit, estimate, rule == "mdl" and m < _MOST_TESTED
