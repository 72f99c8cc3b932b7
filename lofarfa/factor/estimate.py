"""The factor analysis of a batch of matrices, from whitening to the result in the units of the data."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.blocks import layout_of
from lofarfa.factor.growth import Batch, converged, grow
from lofarfa.factor.identify import max_factors
from lofarfa.factor.likelihood import Estimate, canonical_rows, evaluated, per_sample
from lofarfa.factor.maximise import MARGIN, SOLVERS, Start, maximise
from lofarfa.factor.order import grow_bright
from lofarfa.factor.prepare import RUINED, Group, groups, in_precision, whitened
from lofarfa.factor.result import FactorFit
from lofarfa.factor.series import climb
from lofarfa.factor.stacks import distinct, energy, every, members, widened
from lofarfa.factor.tested_order import choose_by_likelihood
from lofarfa.factor.whitening import scaled, uneven, whiten_measured

NOT_HERMITIAN = "not Hermitian"
_SHORTFALL = 0.1  # of the log-likelihood from its maximum, as forecast
_ASSUMED_SAMPLES = 3e6  # for the stopping rule alone, when the number is not given
_FINEST_IN_SINGLE = 1e-10  # the least tolerance that single precision can meet

#: Places in a stack, with their fits; or with a call that gives them, for a matrix that will take long.
Piece = tuple[NDArray, FactorFit | Callable[[], FactorFit]]


class Estimator(NamedTuple):
    """The arguments of `fit_factors` that all matrices share."""

    n_factors: int | None
    order: str
    solver: str  # a key of SOLVERS, or "least-squares"

    def tolerance(self, n_samples: NDArray) -> NDArray:
        """In the log-likelihood per sample."""
        tolerance = _SHORTFALL / np.maximum(np.where(n_samples, n_samples, _ASSUMED_SAMPLES), 1e3)
        # A second source of like power leaves a single factor a nearly flat direction.
        return tolerance / 5 if self.n_factors == 1 else tolerance


def fit_batch(matrices: NDArray, unmasked: NDArray, n_samples: NDArray, how: Estimator) -> Iterator[Piece]:
    """Fit (n, p, p) matrices on their unmasked baselines. Failure is reported, not raised.

    `n_samples` is (n,), and 0 where unknown.
    """
    stored = np.finfo(matrices.dtype if matrices.dtype.kind in "fc" else float)
    precision = float(max(stored.eps, np.finfo(float).eps))
    for group in groups(matrices, unmasked, how.n_factors):
        if not group.used.any():
            yield group.members, _failure(group, len(group.members), "no data")
            continue
        for places, fit in _GroupFit(group, n_samples[group.members], how, precision).pieces():
            yield group.members[places], fit


class _GroupFit:
    """The fits of a group. All that it holds for each matrix is indexed by the places of a `Batch`."""

    def __init__(self, group: Group, n_samples: NDArray, how: Estimator, precision: float) -> None:
        self.group, self.n_samples, self.how, self.precision = group, n_samples, how, precision
        self.white, self.fallbacks, self.weak = whitened(group, n_samples, precision)
        self.tolerance, self.real = how.tolerance(n_samples), group.matrices.dtype.kind == "f"
        partners = distinct(group.weights).sum(axis=-1)
        self.limits = np.resize([max_factors(own, real=self.real) for own in partners], len(n_samples))

    def pieces(self) -> Iterator[Piece]:
        how, group = self.how, self.group
        likely = (self.fallbacks == "") & (how.solver in SOLVERS)
        # Single precision serves if the sources are weak, and the data or the stopping rule ask no more.
        single = self.weak & np.where(likely, self.tolerance > _FINEST_IN_SINGLE, self.precision > 1e-10)
        wanted = len(group.used) > 3 if how.n_factors is None else how.n_factors
        for is_likely, is_single in sorted(set(zip(likely.tolist(), single.tolist(), strict=True))):
            which = (likely == is_likely) & (single == is_single)
            places = np.flatnonzero(which)
            white, hermitian = in_precision(members(self.white, which), is_single)
            if not every(sound := hermitian & (self.limits[places] >= wanted)):
                status = np.where(hermitian[~sound], "too few baselines", NOT_HERMITIAN)
                yield places[~sound], _failure(group, len(status), status)
            if np.count_nonzero(sound):
                batch = Batch.of(places[sound], members(white, sound), self.precision)
                yield from self._by_likelihood(batch) if is_likely else self._by_least_squares(batch)

    def _by_likelihood(self, batch: Batch) -> Iterator[Piece]:
        how = self.how
        if how.n_factors is None and how.order != "bright":
            yield from ((one, partial(self._tested, one)) for one in batch.places[:, None])
        elif how.n_factors is not None:
            yield from self._maxima(batch, how.n_factors)
        else:
            for part in self._least_squares_starts(batch):
                is_likely = self.fallbacks[part.places[0]] == ""
                yield from self._maxima(part, part.rank) if is_likely else [self._masked_residual(part)]

    def _by_least_squares(self, batch: Batch) -> Iterator[Piece]:
        return map(self._masked_residual, self._least_squares_starts(batch))

    def _least_squares_starts(self, batch: Batch) -> Iterator[Batch]:
        """Rough fits, in batches of one rank. Ruined autocorrelations are set aside, as a fallback."""
        p, n_factors, group = batch.white.scale.shape[-1], self.how.n_factors, self.group
        limits, counts = self.limits, self.n_samples
        for part in grow_bright(batch, limits, counts) if n_factors is None else grow(batch, n_factors):
            white = part.white
            # A given order may leave sources in the residual, which says nothing against the
            # autocorrelations. Nor need the variables of classical factor analysis, or real ones, be alike.
            ruined = self.fallbacks[part.places] != ""
            if n_factors is None:
                ruined |= energy(distinct(white.weights)) < p * (p - 1)
            if np.count_nonzero(ruined) and not self.real:
                ruined &= white.trusted & ~part.exact & uneven(part.fit.residual, white.weights)
                if ruined.any():
                    ruined &= uneven(white.data * white.weights, white.weights)
                if len(places := part.places[ruined]):
                    self.fallbacks[places] = RUINED
                    matrices, weights = members((group.matrices, group.weights), places)
                    again, _ = in_precision(whiten_measured(matrices, weights, level=1, trust=False), False)
                    yield from self._least_squares_starts(Batch.of(places, again, batch.precision))
                    part = members(part, ~ruined)
            if len(part.places):
                yield part

    def _maxima(self, batch: Batch, rank: int) -> Iterator[Piece]:
        """All at once, but for those that need more care."""
        if self.how.solver != "quasi-newton":
            for part in grow(batch, rank):
                yield from self._careful(part.places, part.fit.loadings, part.white.scale)
            return
        layout, counts = layout_of(distinct(batch.white.weights) == 0), self.n_samples[batch.places]
        tolerance = self.tolerance[batch.places] * (2 if self.real else 1)
        climbed = climb(batch, rank, layout, tolerance, 1 / np.where(counts, counts, np.inf))
        if np.count_nonzero(done := climbed.converged):
            places, (rows, noise, scale, steps, _) = members((batch.places, climbed), done)
            estimate = evaluated(self._covariance(places, scale), rows, noise, layout, scale, steps)
            done[done.copy()] = estimate.converged
            if len(places := places[estimate.converged]):
                yield places, self._result(members(estimate, estimate.converged), places)
        if not every(done):
            yield from self._careful(batch.places[~done], climbed.rows[~done].mT, climbed.scale[~done])

    def _covariance(self, places: NDArray, scale: NDArray) -> NDArray:
        """In double precision, and in these units."""
        data, first = self.white.data, self.white.scale[places]
        data = data if len(places) == len(data) else data[places]
        return data if every(first == scale) else scaled(data, scale / first, data.dtype)

    def _careful(self, places: NDArray, loadings: NDArray, scale: NDArray) -> Iterator[Piece]:
        """Each matrix alone, later."""
        covariance, solver = self._covariance(places, scale), SOLVERS[self.how.solver]
        for index, place in enumerate(places):
            start = Start.of(covariance[index], self.white.weights[place], loadings[index], scale[index])
            yield places[[index]], self._later(partial(maximise, start, solver, self.tolerance[place]), place)

    def _later(self, estimate: Callable[[], Estimate], place: int) -> Callable[[], FactorFit]:
        rest = self.group.used, self.how.n_factors, self.n_samples[[place]], self.fallbacks[[place]]
        return lambda: _result(estimate(), *rest)

    def _tested(self, places: NDArray) -> FactorFit:
        (place,), how = places, self.how
        count, tolerance = float(self.n_samples[place]), float(self.tolerance[place])
        white, _ = in_precision(members(self.white, places), single=False)
        batch = Batch.of(places, white, self.precision)
        estimate, status = choose_by_likelihood(
            batch, self.limits[place], count, how.order, SOLVERS[how.solver], tolerance
        )
        return self._result(estimate, places, status)

    def _masked_residual(self, batch: Batch) -> Piece:
        """The least-squares estimate: Ψ is what the factors leave of the masked baselines."""
        white, fit = (batch := converged(batch))[1:3]
        free = (white.weights == 0) & (white.data != 0)
        layout = layout_of(free | np.eye(free.shape[-1], dtype=bool))
        rows = fit.loadings.mT.astype(self.group.matrices.dtype, order="C")
        noise = (layout.take(white.data) - layout.outer(rows)) * layout.take(free)
        noise = (noise + layout.adjoint(noise)) * 0.5
        # An unknown diagonal is filled until Ψ is well clear of singular, so that it can whiten.
        spread = np.where(white.trusted, 0, np.sqrt(energy(noise)) + np.sqrt(fit.cost))
        least = np.maximum(spread / rows.shape[-1] ** 0.5, MARGIN)
        noise[layout.diagonal(rows.shape[-1])] += layout.shortfall(noise, least)[:, None]
        rows, cost = canonical_rows(rows, layout.whitened_rows(noise, rows)), np.full(len(rows), np.nan)
        estimate = Estimate(rows, noise, layout, white.scale, cost, fit.steps, fit.converged)
        return batch.places, self._result(estimate, batch.places)

    def _result(self, estimate: Estimate, places: NDArray, status: str = "ok") -> FactorFit:
        used, n_factors = self.group.used, self.how.n_factors
        return _result(estimate, used, n_factors, self.n_samples[places], self.fallbacks[places], status)


def _result(
    estimate: Estimate,
    used: NDArray,
    n_factors: int | None,
    n_samples: NDArray,
    fallbacks: NDArray,
    status: str = "ok",
) -> FactorFit:
    """In the units of the data, and with the antennas that were left out."""
    rows, noise, layout, scale, cost, steps, has_converged = estimate
    (count, found, p), real = rows.shape, noise.dtype.kind == "f"
    order = found if n_factors is None else n_factors
    loadings = widened(rows.mT * scale[..., None], order)
    noise = layout.dense(noise * layout.outer(scale[:, None]))
    if p < len(used):
        loadings, noise = _embedded(loadings, noise, used)
    return FactorFit(
        loadings,
        noise,
        np.full(count, order),
        has_converged,
        np.where(n_samples, n_samples, 1) * per_sample(cost + 2 * np.log(scale).sum(axis=1), p, real),
        steps,
        np.where(np.isnan(cost), "least-squares", "likelihood"),
        np.where(has_converged, status, "not converged"),
        used[None].repeat(count, axis=0),
        fallbacks.astype(str),
    )


def _failure(group: Group, count: int, status: NDArray | str) -> FactorFit:
    p, dtype = len(group.used), group.matrices.dtype
    nothing = np.zeros((count, p, 0), dtype), np.zeros((count, p, p), dtype)
    numbers = (np.full(count, value) for value in (0, False, np.nan, 0, "least-squares", status))
    return FactorFit(*nothing, *numbers, np.zeros((count, p), bool), np.full(count, ""))  # type: ignore[call-arg]


def _embedded(loadings: NDArray, noise: NDArray, used: NDArray) -> tuple[NDArray, NDArray]:
    all_loadings = np.zeros((len(noise), len(used), loadings.shape[-1]), noise.dtype)
    all_loadings[:, used] = loadings
    all_noise = np.zeros((len(noise), len(used), len(used)), noise.dtype)
    all_noise[:, np.outer(used, used)] = noise.reshape(len(noise), -1)
    return all_loadings, all_noise
