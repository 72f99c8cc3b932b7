"""Rules for the number of factors."""

from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.identify import freedom
from lofarfa.factor.kernels import middle, power
from lofarfa.factor.least_squares import LowRank
from lofarfa.factor.maximise import Estimate, Solver, maximise

ORDERS = ("bright", "lrt", "mdl")
_CONTRAST = 6.8  # per antenna, in units of the residual's variance; noise gives 4, a confused sky up to 6.5
_SHARE = 0.14  # of the sky's energy on the unmasked baselines; patches of the Galaxy give up to 0.12
_AMPLE_SHARE = 0.24  # enough without that contrast, which the few baselines of a compact array cannot give
_IF_EVEN = 0.75  # lowers the bar for a factor with the even amplitudes of a point source
_AFTER_A_MISS = 1.8  # raises it for a factor that would bring dimmer-looking ones with it
_FEW_ANTENNAS = 24  # below this, a few sources together look like noise until all but one are fitted
_FALSE_ALARM = 0.01
_MOST_TESTED = 20
_ROUGH, _FAR = 1000, 3  # a fit with this much of the tolerance has been seen to halve its misfit, not more


def grow(fit: LowRank, n_factors: int) -> None:
    """Add factors up to this number, or until the fit is exact."""
    while fit.loadings.shape[1] < n_factors and not fit.exact:
        fit.add(fit.candidate(), slack=3 if fit.loadings.shape[1] + 1 == n_factors else 30)


def grow_bright(fit: LowRank, limit: int, n_samples: float | None) -> LowRank:
    """The fit that ends with the last factor to stand out from all that it leaves behind.

    Sources of like power hide each other, so the search goes on past a dim factor for as long as
    the residual is lopsided towards positive eigenvalues, as sources make it and noise does not.
    """
    p, entries = len(fit.scale), int(fit.partners.sum())
    real, few = fit.covariance.dtype.kind == "f", p < _FEW_ANTENNAS
    if n_samples:  # as many factors as samples would fit anything
        limit = min(limit, int(n_samples + 1) // 2)
    best, misses, last_ratio = fit.copy(), 0, 0.0
    while (m := fit.loadings.shape[1]) < limit and not fit.exact:
        candidate, energy = fit.candidate(), fit.energy
        # In units of one entry's variance, the energy is twice the degrees of freedom for real data.
        left = freedom(p, entries, m + 1, real) * (2 if real else 1)
        variance = 1 / n_samples if n_samples and fit.has_diagonal else 0.0
        judge = _Judge(energy, p - m, left, variance, n_samples or inf, real, misses > 0 and not few)
        ratio = energy / max(energy - candidate.gain, 1e-3 * energy)
        score = judge.score(ratio)
        doubtful = _IF_EVEN < score < 3 and not few and not fit.classical
        compactness = _compactness(fit, candidate.column) if doubtful else 1.0
        score *= compactness
        bright = score > 1 or (score > _IF_EVEN and not few and _is_even(candidate.column))
        hidden = candidate.lopsidedness > 1.5 and (misses < 1 or ratio > 0.97 * last_ratio)
        if not (bright or hidden or (few and misses < 4)):
            break
        refined = fit.add(candidate)
        if (
            bright
            or fit.exact
            or compactness * judge.score(refined) > 1
            or (few and judge.leaves_only_noise(refined))
        ):
            best, misses = fit.copy(), 0
        else:
            misses += 1
        last_ratio = ratio
    return best


class _Judge(NamedTuple):
    """Weighs one more factor by the ratio by which it divides the residual's energy."""

    energy: float  # before the factor
    size: int  # the factor's free entries
    left: int  # degrees of freedom after it
    variance: float  # of one entry, from sample noise; 0 if unknown
    n_samples: float
    real: bool
    after_a_miss: bool

    def score(self, ratio: float) -> float:
        """Above 1 for a bright factor. The bar is lower where the residual is sample noise, not sky."""
        noise = min(self.variance * self.left * ratio / self.energy, 1)
        of_noise, of_sky = self._noise_edge() * self.size / self.left, _CONTRAST * self.size / self.left
        bar = of_noise + (1 - noise) * max(min(of_sky, -log(1 - _AMPLE_SHARE)) - of_noise, 0)
        if self.size < _FEW_ANTENNAS:  # the residual's variance is itself uncertain
            bar += (12 if self.real else 6) / self.left
        bar = max(bar, -log(1 - _SHARE) * (1 - noise))
        return log(ratio) / (bar * (_AFTER_A_MISS if self.after_a_miss else 1))

    def leaves_only_noise(self, ratio: float) -> bool:
        """Whether the factor beats the sample noise, and nothing after it does."""
        after, noise = self.energy / ratio, self.variance * self.left
        significant = self.energy - after > self.variance * self.size * self._noise_edge()
        return significant and self.left >= self.size and after < noise * (1 + 4 * sqrt(2 / self.left))

    def _noise_edge(self) -> float:
        """A contrast that noise all but never reaches: the Marchenko–Pastur edge, and its tail."""
        tail = (4.5 if self.real else 2.7) * self.size ** (-2 / 3)
        return (2 + sqrt(self.size / self.n_samples) + tail) ** 2


def _compactness(fit: LowRank, column: NDArray) -> float:
    """1 for a factor that is as strong on long baselines as on short ones; less for diffuse emission.

    The mask shows which baselines are long: those whose antennas share the fewest masked neighbours.
    """
    masked = (1 - fit.weight).astype(np.float32)
    masked /= np.sqrt(len(masked) - fit.partners, dtype=np.float32)
    overlap, fitted = masked.T.dot(masked), fit.weight > 0
    values = overlap[fitted]
    far = fitted & (overlap <= middle(values))
    share = power(column)
    strength = np.vdot(column, (far * fit.residual).dot(column)).real / share.dot(far.dot(share))
    of_a_point = 0.75 + 0.25 * len(values) / fitted.size  # a first estimate favours the short ones a little
    return float(min(max(strength, 0) / (0.82 * of_a_point), 1) ** 4)


def _is_even(column: NDArray) -> bool:
    """Whether all antennas see a factor alike, as they do a point source. Noise scores 0.5 here."""
    share = power(column)
    return bool(share.sum() ** 2 > 0.8 * len(share) * share.dot(share))


def choose_by_likelihood(
    fit: LowRank, limit: int, n_samples: float, rule: str, solver: Solver, tolerance: float
) -> tuple[LowRank, Estimate, bool]:
    """Fit ever more factors until the rule is content. The last value is False if it never was.

    With F = log det R + tr R⁻¹R̂ − log det R̂ − p, the statistic T = 2NF (NF for real data) is χ² with
    s degrees of freedom when the order is right. "lrt" takes the first order that T, with Bartlett's
    correction, does not reject. "mdl" takes the least T − s log N.
    """
    from scipy.special import chdtri

    p, entries = len(fit.scale), int(fit.partners.sum())
    real = fit.covariance.dtype.kind == "f"
    least_cost, most = np.linalg.slogdet(fit.covariance)[1] + p, min(limit, _MOST_TESTED)

    def misfit_of(estimate: Estimate) -> float:
        return (1 if real else 2) * (estimate.cost - least_cost)

    tried = []
    for m in range(most + 1):
        grow(fit, m)
        left = freedom(p, entries, m, real)
        bar = chdtri(left, _FALSE_ALARM) / (n_samples - (p + 2 * m) / 3)
        # Surplus factors converge slowly, and a rough fit is enough to reject most orders.
        if rule == "lrt" and m < most and misfit_of(maximise(fit, solver, _ROUGH * tolerance)) > _FAR * bar:
            continue
        estimate = maximise(fit, solver, tolerance)
        misfit = misfit_of(estimate)
        if rule == "lrt" and misfit <= bar:
            return fit, estimate, True
        tried.append((n_samples * misfit - left * log(n_samples), m, fit.copy(), estimate))
        if rule == "mdl" and min(tried)[1] <= m - 2:
            break
    _, m, fit, estimate = min(tried) if rule == "mdl" else tried[-1]
    return fit, estimate, rule == "mdl" and m < _MOST_TESTED
