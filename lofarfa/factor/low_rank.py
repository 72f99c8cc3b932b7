"""The masked, weighted low-rank fit: the F that minimises Σ W_ij |R − F Fᴴ|²_ij.

R is (..., p, p), Hermitian and finite, and is best whitened. Its dtype sets the precision. W is real,
symmetric, zero on the diagonal, and broadcasts against R. No fit depends on the others of its stack.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.rank import eigenvalue_threshold, variance_from_least
from lofarfa.factor.secants import RIDGE, GaussNewton, Secants
from lofarfa.factor.stacks import (
    adjoint,
    applied,
    as_stack,
    assign,
    batches,
    cast,
    distinct,
    energy,
    every,
    inner,
    members,
    orthogonal,
    outer,
    power,
    repeated,
    select,
    stacked_weights,
    unstacked,
    with_members,
)


class LowRankFit(NamedTuple):
    loadings: NDArray  # (..., p, m) F
    residual: NDArray  # (..., p, p) W ⊙ (R − F Fᴴ)
    cost: NDArray  # (...) Σ W |R − F Fᴴ|², over both triangles
    steps: NDArray  # (...)
    converged: NDArray  # (...)

    @property
    def ranks(self) -> NDArray:
        """(...) the columns that are not zero."""
        return self.loadings.any(axis=-2).sum(axis=-1)


class Candidate(NamedTuple):
    """The best single factor to add to a fit."""

    column: NDArray  # (..., p, 1)
    explained: NDArray  # (...) the fall in the cost that it brings
    eigenvalue: NDArray  # (...) the greatest of the weighted residual, for the rank test
    least: NDArray  # (...) and its most negative


def weighted_residual(data: NDArray, weights: NDArray, loadings: NDArray) -> NDArray:
    """W ⊙ (R − F Fᴴ)."""
    return weights * (data - loadings @ adjoint(loadings))


def next_factor(residual: NDArray, weights: NDArray) -> Candidate:
    """The leading eigenvector of a weighted residual, at the amplitude that fits best."""
    top, vector, least = leading_eigenpairs(as_stack(residual))
    top, share = top[:, 0], power(vector[..., 0])
    overlap = np.vecdot(share, np.matvec(stacked_weights(weights, residual), share))
    size = np.abs(top) / np.where(overlap, overlap, np.inf)
    candidate = Candidate(vector * np.sqrt(size)[:, None, None], size * np.maximum(top, 0), top, least)
    return unstacked(candidate, residual.shape[:-2])


def factor_step(
    loadings: NDArray, gradient: NDArray, weights: NDArray, ridge: float | NDArray = RIDGE
) -> NDArray:
    """One Gauss–Newton step of (..., p, m) `orthogonal` loadings, for a model that has other terms too.

    `gradient` is the whole model's weighted residual @ loadings. `ridge` damps the step, as a share of
    the mean curvature: one for all, or (..., 1, m).
    """
    ridge = ridge.mT if isinstance(ridge, np.ndarray) else ridge
    return GaussNewton.at(loadings.mT, weights, ridge).step(gradient.mT).mT


def fit_low_rank(
    data: NDArray,
    weights: NDArray,
    start: NDArray,
    *,
    tolerance: float | NDArray = 1e-4,
    max_steps: int = 40,
    ceiling: NDArray | None = None,
) -> LowRankFit:
    """Descend from (..., p, m) loadings by preconditioned L-BFGS. Zero columns stay zero.

    Parameters
    ----------
    start : (..., p, m)
        An earlier fit, perhaps with the column of `next_factor` beside it.
    tolerance : float or (...)
        A fit ends when its cost is forecast to fall by less than this share.
    ceiling : (..., p), optional
        An antenna's Σ|F|² is penalised above this. Surplus factors would else grow without bound.
    """
    stack, weights = np.ascontiguousarray(as_stack(data)), stacked_weights(weights, data)
    count, starts = len(stack), as_stack(start).astype(data.dtype, copy=False)
    fit = LowRankFit(
        np.empty((count, *start.shape[-2:]), data.dtype),
        np.empty(stack.shape, data.dtype),
        np.empty(count, weights.dtype),
        np.zeros(count, int),
        np.ones(count, bool),
    )
    if not (starts.size and count):
        fit.cost[:] = inner(stack, np.multiply(stack, weights, fit.residual))
        return unstacked(fit, data.shape[:-2])
    problem = _Problem(
        stack,
        repeated(weights, count),
        None if ceiling is None else ceiling.reshape(count, 1, -1).astype(weights.dtype),
        np.full(count, np.ravel(tolerance), weights.dtype),
    )
    rows = repeated(orthogonal(starts), count).mT.copy()
    with np.errstate(over="ignore", invalid="ignore"):  # of steps that are then shortened
        if len(parts := batches(count, stack.shape[-1])) == 1:
            _descend(problem, rows, max_steps, fit)
        else:
            for part in parts:
                _descend(members(problem, part), rows[part], max_steps, members(fit, part))
    return unstacked(fit, data.shape[:-2])


class _Point(NamedTuple):
    rows: NDArray  # (n, m, p) the columns of F
    residual: NDArray
    cost: NDArray
    value: NDArray  # the cost with the ceiling's penalty
    downhill: NDArray  # (n, m, p) −¼ of the value's gradient


class _Problem(NamedTuple):
    data: NDArray
    weights: NDArray
    ceiling: NDArray | None
    tolerance: NDArray

    def at(self, rows: NDArray, out: NDArray | None = None) -> _Point:
        """The residual is written to `out`."""
        residual = outer(rows, out)
        np.subtract(self.data, residual, residual)
        residual *= self.weights
        downhill = applied(residual, rows)
        # The cost is ⟨R − F Fᴴ, residual⟩, and the gradient already holds the second term.
        cost = np.abs(inner(self.data, residual) - inner(rows, downhill))
        if self.ceiling is None:
            return _Point(rows, residual, cost, cost, downhill)
        excess = np.maximum(power(rows).sum(axis=1, keepdims=True) - self.ceiling, 0)
        return _Point(rows, residual, cost, cost + energy(excess), downhill - excess * rows)


def _descend(problem: _Problem, rows: NDArray, max_steps: int, fit: LowRankFit) -> None:
    """Fill in `fit`. Each matrix leaves the stack as it ends."""
    places, secants = np.arange(len(rows)), Secants.none(rows)
    guess = GaussNewton.at(rows, distinct(problem.weights))
    problem = problem._replace(weights=cast(problem.weights, rows.dtype))
    rounding = (np.finfo(rows.dtype).eps * energy(rows)) ** 2  # the energy of the model's errors
    here = problem.at(rows, fit.residual)
    stuck: NDArray | bool = False
    for step in range(max_steps + 1):
        direction = secants.step(guess, here.downhill)
        slope = inner(here.downhill, direction)
        # The more steps it has taken, the worse the conditioning, and the more the forecast falls short.
        ends = converged = slope * (2 + step**2 / 8) <= rounding + problem.tolerance * here.value
        if step == max_steps or stuck is not False:
            ends, converged = (
                converged | stuck | (step == max_steps),
                converged | (here.cost < 100 * rounding),
            )
        if count := np.count_nonzero(ends):
            some = slice(None) if count == len(ends) else ends
            done = places[some]
            fit.loadings[done], fit.cost[done] = here.rows[some].mT, here.cost[some]
            fit.steps[done], fit.converged[done] = step, converged[some]
            if len(places) < len(fit.cost):
                fit.residual[done] = here.residual[some]
            if count == len(ends):
                return
            stay = ~ends
            problem, here, guess, secants = members((problem, here, guess, secants), stay)
            places, direction, slope, rounding = members((places, direction, slope, rounding), stay)
        there, stuck = _search(problem, here, direction, slope, rounding)
        secants, here = secants.learn(there.rows - here.rows, here.downhill - there.downhill), there


def _search(
    problem: _Problem, here: _Point, direction: NDArray, slope: NDArray, rounding: NDArray
) -> tuple[_Point, NDArray | bool]:
    """Backtrack until each value falls enough. Also returns (n,) where it never does, or False."""
    there = problem.at(here.rows + direction, here.residual)
    if every(here.value - there.value > 4e-4 * slope):
        return there, False
    resolution = 100 * (np.finfo(slope.dtype).eps * here.value + np.sqrt(rounding * here.value))
    length = np.ones_like(slope)
    for attempt in range(30):
        fall, promised = here.value - there.value, 4 * length * slope
        by_slopes = 2 * length * (slope + inner(there.downhill, direction))  # accurate where values are not
        fall = np.where(np.abs(fall) < resolution, by_slopes, fall)
        if not (short := ~(fall > 1e-4 * promised)).any():
            return there, False
        parabola = np.nan_to_num(0.5 * promised[short] / (promised - fall)[short], nan=0.3)
        length[short] *= parabola.clip(0.1, 0.6) if attempt < 29 else 0
        shorter = here.rows[short] + np.nan_to_num(length[short, None, None] * direction[short])
        assign(there, short, members(problem, short).at(shorter))
    return there, short


def grow_low_rank(
    data: NDArray,
    weights: NDArray,
    variance: ArrayLike,
    *,
    false_alarm: float,
    max_rank: int,
    start: NDArray | None = None,
    accept: Callable[[NDArray, Candidate], NDArray] | None = None,
    tolerance: float = 1e-4,
) -> tuple[LowRankFit, NDArray]:
    """Add factors to each of (n, p, p) matrices for as long as the next passes the rank test.

    Parameters
    ----------
    variance : (n,) or float
        Of a baseline of weight 1. Where the residual shows more noise than this, that is used instead.
    false_alarm : float
        The probability that noise gives a matrix one factor too many.
    start : (n, p, m), optional
        Factors to begin with. They are refitted, and count towards `max_rank`.
    accept : callable, optional
        A further test. From the indices of some matrices and their candidates, it says which may grow.

    Returns
    -------
    The fit, with orthogonal columns of falling length and zeros for spare ones; and (n,) the greatest
    eigenvalue that is left.
    """
    weights, real = stacked_weights(weights, data), data.dtype.kind == "f"
    fit = fit_low_rank(data, weights, data[..., :0] if start is None else start, tolerance=tolerance)
    total = weights.sum(axis=(1, 2)) + np.finfo(data.dtype).tiny
    variance, leftover, active = (
        np.broadcast_to(variance, len(data)),
        np.zeros(len(data)),
        np.arange(len(data)),
    )
    whole = fit
    while True:
        candidate = next_factor(fit.residual, weights)
        leftover[active] = candidate.eigenvalue
        # Factors of like power must not pass for each other's noise, which shows on both sides of zero.
        shown = (fit.cost - candidate.explained) / select(total, active)
        shown = np.minimum(shown, variance_from_least(candidate.least, weights))
        least = eigenvalue_threshold(weights, np.maximum(variance[active], shown), false_alarm, real=real)
        rounding = 10 * np.finfo(data.dtype).eps * power(fit.loadings).sum(axis=(1, 2))
        grows = (candidate.eigenvalue > least + rounding * weights.max(axis=(1, 2))) & (
            fit.loadings.shape[-1] < max_rank
        )
        if accept is not None:
            grows &= accept(active, candidate)
        if not grows.any():
            return whole._replace(loadings=orthogonal(whole.loadings)), leftover
        wider, steps = np.concatenate((fit.loadings, candidate.column), axis=-1)[grows], fit.steps[grows]
        if not grows.all():
            active, data, weights = active[grows], data[grows], select(weights, grows)
        fit = fit_low_rank(data, weights, wider, tolerance=tolerance)
        fit = fit._replace(steps=fit.steps + steps)
        whole = with_members(whole, np.isin(np.arange(len(leftover)), active), fit)
