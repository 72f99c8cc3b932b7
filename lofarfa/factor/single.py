"""The fit of one matrix."""

from dataclasses import dataclass
from math import nan

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.identify import max_factors
from lofarfa.factor.kernels import lifted
from lofarfa.factor.least_squares import LowRank
from lofarfa.factor.likelihood import canonical_rotation, per_sample
from lofarfa.factor.maximise import MARGIN, SOLVERS, Estimate, maximise
from lofarfa.factor.order import choose_by_likelihood, grow, grow_bright
from lofarfa.factor.prepare import RUINED, Hopeless, diagonal_misleads, prepare, without_diagonal
from lofarfa.factor.result import FactorFit

UNIDENTIFIED = "too few baselines"
_SHORTFALL = 0.1  # of the log-likelihood from its maximum, as forecast
_ASSUMED_SAMPLES = 3e6  # for the stopping rule alone, when the number is not given


@dataclass(frozen=True)
class Settings:
    n_factors: int | None
    order: str
    solver: str  # a key of SOLVERS, or "least-squares"


def fit_one(matrix: NDArray, fitted: NDArray, n_samples: float | None, settings: Settings) -> FactorFit:
    """Fit a (p, p) matrix on the (p, p) unmasked baselines. Failure is reported, not raised."""
    try:
        return _fit(matrix, fitted, n_samples, settings)
    except Hopeless as reason:
        p, dtype = len(matrix), np.result_type(matrix, float)
        nothing = np.zeros((p, 0), dtype), np.zeros((p, p), dtype)
        return FactorFit.of(*nothing, 0, False, nan, 0, "least-squares", str(reason), np.zeros(p, bool), "")


def _fit(matrix: NDArray, fitted: NDArray, n_samples: float | None, settings: Settings) -> FactorFit:
    fit, used, fallback = prepare(matrix, fitted, settings.n_factors, n_samples)
    real = matrix.dtype.kind != "c"
    limit = max_factors(fit.partners, real=real)
    if limit < (settings.n_factors or 0) or (settings.n_factors is None and not limit and len(matrix) > 3):
        raise Hopeless(UNIDENTIFIED)
    tolerance = _SHORTFALL / max(n_samples or _ASSUMED_SAMPLES, 1e3)
    if settings.n_factors == 1:  # a second source of like power leaves a nearly flat direction
        tolerance /= 5
    likelihood = not fallback and settings.solver in SOLVERS
    status = "ok"

    if likelihood and n_samples and settings.n_factors is None and settings.order != "bright":
        solver = SOLVERS[settings.solver]
        fit, estimate, content = choose_by_likelihood(
            fit, limit, n_samples, settings.order, solver, tolerance
        )
        status = status if content else "every order rejected"
    else:
        fit = _grown(fit, settings.n_factors, limit, n_samples)
        # A given order may leave sources in the residual, so it cannot convict the autocorrelations
        # of costing the likelihood. Nor need variables that are not antennas be alike at all.
        doubt = fallback or (settings.n_factors is None and not fit.classical)
        if doubt and fit.has_diagonal and not real and diagonal_misleads(fit):
            fit = without_diagonal(fit.covariance, fit.weight, fit.scale, fit.precision)
            fit, fallback, likelihood = _grown(fit, settings.n_factors, limit, n_samples), RUINED, False
        estimate = maximise(fit, SOLVERS[settings.solver], tolerance) if likelihood else _least_squares(fit)

    found = estimate.loadings.shape[1]
    order = found if settings.n_factors is None else settings.n_factors
    loadings = canonical_rotation(estimate.loadings, estimate.noise) * fit.scale[:, None]
    if estimate.noise.ndim == 1:
        noise = np.diag((estimate.noise * fit.scale**2).astype(loadings.dtype))
    else:
        noise = estimate.noise * np.multiply.outer(fit.scale, fit.scale).T
    if len(noise) < len(used) or found < order:
        loadings, noise = _embedded(loadings, noise, used, order)
    cost = estimate.cost + 2 * np.log(fit.scale).sum()
    return FactorFit.of(
        loadings,
        noise,
        order,
        estimate.converged,
        (n_samples or 1) * per_sample(cost, len(fit.scale), real),
        estimate.steps,
        "likelihood" if likelihood else "least-squares",
        status if estimate.converged else "not converged",
        used,
        fallback,
    )


def _grown(fit: LowRank, n_factors: int | None, limit: int, n_samples: float | None) -> LowRank:
    if n_factors is None:
        return grow_bright(fit, limit, n_samples)
    grow(fit, n_factors)
    return fit


def _least_squares(fit: LowRank) -> Estimate:
    converged = fit.polish()
    noise = fit.blas.plus_outer(fit.covariance, fit.loadings, -1.0) - fit.residual
    noise[(fit.covariance == 0) | (fit.weight > 0)] = 0  # not measured, or not masked
    noise = np.asfortranarray(noise + noise.conj().T) / 2
    # An unknown diagonal is filled until Ψ is well clear of singular, so that it can whiten.
    spread = 0.0 if fit.has_diagonal else fit.blas.nrm2(noise.ravel("F")) + fit.energy**0.5
    least = max(spread / len(noise) ** 0.5, MARGIN)
    return Estimate(fit.loadings, lifted(noise, least), nan, fit.steps, converged)


def _embedded(loadings: NDArray, noise: NDArray, used: NDArray, order: int) -> tuple[NDArray, NDArray]:
    all_loadings = np.zeros((len(used), order), noise.dtype)
    all_loadings[used, : loadings.shape[1]] = loadings
    all_noise = np.zeros((len(used), len(used)), noise.dtype)
    all_noise[np.ix_(used, used)] = noise
    return all_loadings, all_noise
