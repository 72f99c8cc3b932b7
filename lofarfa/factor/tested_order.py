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


def start_of(batch: Batch, index: int) -> Start:
    white = batch.white
    return Start.of(white.data[index], white.weights[index], batch.fit.loadings[index], white.scale[index])


def choose_by_likelihood(
    batch: Batch, limit: int, n_samples: float, rule: str, solver: Solver, tolerance: float
) -> tuple[Estimate, str]:
    """Fit ever more factors to a batch of one, until the rule accepts an order. Returns a status too.

    With F = log det R + tr R⁻¹R̂ − log det R̂ − p, the statistic T = 2NF (NF for real data) is χ² with
    s degrees of freedom when the order is right. "lrt" takes the first order that T, with Bartlett's
    correction, does not reject. "mdl" takes the least T − s log N.
    """
    from scipy.special import chdtri

    start = start_of(batch, 0)
    p, entries, real = len(start.scale), int(start.weight.sum()), start.covariance.dtype.kind == "f"
    least_cost = np.linalg.slogdet(start.covariance)[1] + p + 2 * np.log(start.scale).sum()
    most = min(limit, _MOST_TESTED)

    def misfit_of(estimate: Estimate) -> float:
        return (1 if real else 2) * (estimate.cost[0] + 2 * np.log(estimate.scale).sum() - least_cost)

    tried = []
    for m in range(most + 1):
        (batch,) = grow(batch, m)
        start, left = start_of(batch, 0), freedom(p, entries, m, real)
        bar = chdtri(left, _FALSE_ALARM) / (n_samples - (p + 2 * m) / 3)
        # Surplus factors converge slowly, and a rough fit is enough to reject most orders.
        if rule == "lrt" and m < most and misfit_of(maximise(start, solver, _ROUGH * tolerance)) > _FAR * bar:
            continue
        estimate = maximise(start, solver, tolerance)
        misfit = misfit_of(estimate)
        if rule == "lrt" and misfit <= bar:
            return estimate, "ok"
        tried.append((n_samples * misfit - left * log(n_samples), m, estimate))
        if rule == "mdl" and min(tried)[1] <= m - 2:
            break
    _, m, estimate = min(tried) if rule == "mdl" else tried[-1]
    return estimate, "ok" if rule == "mdl" and m < _MOST_TESTED else "every order rejected"
