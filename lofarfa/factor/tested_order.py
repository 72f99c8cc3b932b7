"""The number of factors by the likelihood: the ratio test, and the minimum description length."""

from math import log

import numpy as np

from lofarfa.factor.growth import Batch, grow
from lofarfa.factor.identify import freedom
from lofarfa.factor.likelihood import Estimate
from lofarfa.factor.maximise import Solver, Start, maximise

_FALSE_ALARM = 0.01  # that the likelihood-ratio test rejects the right order
_MOST_TESTED = 20
_ROUGH, _FAR = 1000, 3  # a fit with this much of the tolerance has been seen to halve its misfit, not more
_OF_PENALTY = 0.05  # the tolerance with which description lengths are compared, in one factor's penalty


def choose_by_likelihood(
    batch: Batch, limit: int, n_samples: float, rule: str, solver: Solver, tolerance: float
) -> tuple[Estimate, str]:
    """Fit ever more factors to a batch of one, until the rule accepts an order. Returns a status too.

    With F = log det R + tr R⁻¹R̂ − log det R̂ − p, the statistic T = 2NF (NF for real data) is χ² with
    s degrees of freedom when the order is right. "lrt" takes the first order that T, with Bartlett's
    correction, does not reject. "mdl" takes the least T − s log N. Surplus factors converge slowly, so an
    order that is passed over, or rejected by far, is only fitted roughly.
    """
    from scipy.special import chdtri

    (data,), (weights,), (scale,) = batch.white[:3]
    p, entries, real = len(scale), int(weights.sum()), data.dtype.kind == "f"
    least_cost, most = np.linalg.slogdet(data)[1] + p + 2 * np.log(scale).sum(), min(limit, _MOST_TESTED)
    rough = _ROUGH * tolerance
    if rule == "mdl":
        rough = min(max(_OF_PENALTY * p * log(n_samples) / n_samples, tolerance), rough)

    def misfit(estimate: Estimate) -> float:
        return (1 if real else 2) * (estimate.cost[0] + 2 * np.log(estimate.scale).sum() - least_cost)

    tried = []
    for m in range(most + 1):
        (batch,) = grow(batch, m)
        start = Start.of(batch.white.data[0], weights, batch.fit.loadings[0], batch.white.scale[0])
        estimate, left = maximise(start, solver, rough), freedom(p, entries, m, real)
        if rule == "mdl":
            tried.append((n_samples * misfit(estimate) - left * log(n_samples), m, start))
            if min(tried)[1] <= m - 2:
                break
            continue
        bar = chdtri(left, _FALSE_ALARM) / (n_samples - (p + 2 * m) / 3)
        if misfit(estimate) <= _FAR * bar and misfit(estimate := maximise(start, solver, tolerance)) <= bar:
            return estimate, "ok"
    if rule == "lrt" or min(tried)[1] == _MOST_TESTED:
        return estimate, "every order rejected"
    return maximise(min(tried)[2], solver, tolerance), "ok"
