"""The factor analysis of a batch of matrices, from whitening to the result in the units of the data."""

from collections.abc import Iterator
from math import isnan, nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.growth import Batch, converged, grow
from lofarfa.factor.identify import max_factors
from lofarfa.factor.kernels import lifted
from lofarfa.factor.likelihood import canonical_rotation, per_sample
from lofarfa.factor.maximise import MARGIN, SOLVERS, Estimate, maximise, start_of
from lofarfa.factor.order import choose_by_likelihood, grow_bright
from lofarfa.factor.prepare import RUINED, Group, groups, whitened
from lofarfa.factor.result import FactorFit
from lofarfa.factor.stacks import energy, every, members
from lofarfa.factor.whitening import uneven, whiten_measured

NOT_HERMITIAN = "not Hermitian"
_SHORTFALL = 0.1  # of the log-likelihood from its maximum, as forecast
_ASSUMED_SAMPLES = 3e6  # for the stopping rule alone, when the number is not given


class Estimator(NamedTuple):
    """The arguments of `fit_factors` that all matrices share."""

    n_factors: int | None
    order: str
    solver: str  # a key of SOLVERS, or "least-squares"

    def tolerance(self, n_samples: float) -> float:
        """In the log-likelihood per sample."""
        tolerance = _SHORTFALL / max(n_samples or _ASSUMED_SAMPLES, 1e3)
        # A second source of like power leaves a single factor a nearly flat direction.
        return tolerance / 5 if self.n_factors == 1 else tolerance


def fit_batch(matrices: NDArray, unmasked: NDArray, n_samples: NDArray, how: Estimator) -> list[FactorFit]:
    """Fit (n, p, p) matrices on their unmasked baselines. Failure is reported, not raised.

    `n_samples` is (n,), and 0 where unknown.
    """
    fits: dict[int, FactorFit] = {}
    precision = max(
        np.finfo(matrices.dtype if matrices.dtype.kind in "fc" else float).eps, np.finfo(float).eps
    )
    for group in groups(matrices, unmasked, how.n_factors):
        for place, fit in _fit_group(group, n_samples[group.members], how, float(precision)):
            fits[group.members[place]] = fit
    return [fits[index] for index in range(len(matrices))]


def _fit_group(
    group: Group, n_samples: NDArray, how: Estimator, precision: float
) -> Iterator[tuple[int, FactorFit]]:
    """Each matrix's place in the group with its fit, in any order."""
    places, real = np.arange(len(n_samples)), group.matrices.dtype.kind == "f"
    if not group.used.any():
        yield from ((place, _failure(group, "no data")) for place in places)
        return
    white, fallbacks, hermitian = whitened(group, n_samples, precision)
    batch, counts = Batch.of(places, white, precision), n_samples.tolist()
    limits = np.array(
        [max_factors(partners, real=real) for partners in np.vecdot(white.weights, white.weights)]
    )
    pending = hermitian & (limits >= (len(group.used) > 3 if how.n_factors is None else how.n_factors))
    by_test = how.n_factors is None and how.order != "bright" and how.solver in SOLVERS
    for place in places.tolist():
        if not pending[place]:
            yield place, _failure(group, "too few baselines" if hermitian[place] else NOT_HERMITIAN)
        elif by_test and not fallbacks[place]:
            pending[place], count = False, counts[place]
            one, solver = members(batch, places == place), SOLVERS[how.solver]
            estimate, status = choose_by_likelihood(
                one, limits[place], count, how.order, solver, how.tolerance(count)
            )
            yield place, _result(estimate, group.used, how.n_factors, count, "", status)
    if not np.count_nonzero(pending):
        return
    for part in _least_squares_starts(
        members(batch, pending), group, fallbacks, how.n_factors, limits, n_samples
    ):
        likely = np.array([how.solver in SOLVERS and not fallbacks[place] for place in part.places.tolist()])
        if not every(likely):
            rest = converged(members(part, ~likely))
            for index, place in enumerate(rest.places):
                yield (
                    place,
                    _result(_masked_residual(rest, index), group.used, how.n_factors, 0, fallbacks[place]),
                )
        for index, place in enumerate(part.places.tolist()):
            if likely[index]:
                estimate = maximise(start_of(part, index), SOLVERS[how.solver], how.tolerance(counts[place]))
                yield place, _result(estimate, group.used, how.n_factors, counts[place], "")


def _least_squares_starts(
    batch: Batch,
    group: Group,
    fallbacks: list[str],
    n_factors: int | None,
    limits: NDArray,
    n_samples: NDArray,
) -> Iterator[Batch]:
    """Rough fits, in batches of one rank. Ruined autocorrelations are set aside, and noted in `fallbacks`."""
    p = batch.white.scale.shape[-1]
    for part in grow_bright(batch, limits, n_samples) if n_factors is None else grow(batch, n_factors):
        white = part.white
        # A given order may leave sources in the residual, which says nothing against the autocorrelations.
        # Nor need the variables of classical factor analysis, or any real ones, be alike at all.
        ruined = np.array([bool(fallbacks[place]) for place in part.places.tolist()])
        if n_factors is None:
            ruined |= energy(white.weights) < p * (p - 1)
        if np.count_nonzero(ruined) and white.data.dtype.kind == "c":
            ruined &= white.trusted & ~part.exact & uneven(part.fit.residual, white.weights)
            if (
                np.count_nonzero(ruined)
                and (ruined := ruined & uneven(white.data * white.weights, white.weights)).any()
            ):
                places = part.places[ruined]
                for place in places:
                    fallbacks[place] = RUINED
                again = whiten_measured(group.matrices[places], group.weights[places], level=1, trust=False)
                again = again._replace(data=(again.data + again.data.conj().mT) / 2)
                retry = Batch.of(places, again, batch.precision)
                yield from _least_squares_starts(retry, group, fallbacks, n_factors, limits, n_samples)
                part = members(part, ~ruined)
        if len(part.places):
            yield part


def _masked_residual(batch: Batch, index: int) -> Estimate:
    """The least-squares estimate: Ψ is what the factors leave of the masked baselines."""
    start, fit = start_of(batch, index), batch.fit
    noise = start.noise()
    noise[(start.covariance == 0) | (start.weight > 0)] = 0  # not measured, or not masked
    noise = np.asfortranarray(noise + noise.conj().T) * 0.5
    # An unknown diagonal is filled until Ψ is well clear of singular, so that it can whiten.
    spread = 0.0 if batch.white.trusted[index] else np.linalg.norm(noise) + fit.cost[index] ** 0.5
    noise = lifted(noise, max(float(spread) / len(noise) ** 0.5, MARGIN))
    return Estimate(start.loadings, noise, start.scale, nan, fit.steps[index], fit.converged[index])


def _result(
    estimate: Estimate,
    used: NDArray,
    n_factors: int | None,
    n_samples: float,
    fallback: str,
    status: str = "ok",
) -> FactorFit:
    """In the units of the data, and with the antennas that were left out."""
    scale, found = estimate.scale, estimate.loadings.shape[1]
    order = found if n_factors is None else n_factors
    loadings = canonical_rotation(estimate.loadings, estimate.noise) * scale[:, None]
    if estimate.noise.ndim == 1:
        noise = np.diag((estimate.noise * scale**2).astype(loadings.dtype))
    else:
        noise = estimate.noise * np.multiply.outer(scale, scale).T
    if len(noise) < len(used) or found < order:
        loadings, noise = _embedded(loadings, noise, used, order)
    cost = estimate.cost + 2 * np.log(scale).sum()
    return FactorFit.of(
        loadings,
        noise,
        order,
        estimate.converged,
        (n_samples or 1) * per_sample(cost, len(scale), noise.dtype.kind == "f"),
        estimate.steps,
        "least-squares" if isnan(estimate.cost) else "likelihood",
        status if estimate.converged else "not converged",
        used,
        fallback,
    )


def _failure(group: Group, status: str) -> FactorFit:
    p, dtype = len(group.used), group.matrices.dtype
    nothing = np.zeros((p, 0), dtype), np.zeros((p, p), dtype)
    return FactorFit.of(*nothing, 0, False, nan, 0, "least-squares", status, np.zeros(p, bool), "")


def _embedded(loadings: NDArray, noise: NDArray, used: NDArray, order: int) -> tuple[NDArray, NDArray]:
    all_loadings = np.zeros((len(used), order), noise.dtype)
    all_loadings[used, : loadings.shape[1]] = loadings
    all_noise = np.zeros((len(used), len(used)), noise.dtype)
    all_noise[np.ix_(used, used)] = noise
    return all_loadings, all_noise
