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
from lofarfa.factor.stacks import adjoint, as_stack, orthogonal, power, real_view, select, stacked_weights

_RIDGE = 0.02  # of the mean curvature: bounds the step of an antenna whose partners hardly see a factor
_MOST_HALVINGS = 20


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
    values, vector, least = leading_eigenpairs(residual)
    top, share = values[..., 0], power(vector)
    seen = (share.mT @ weights @ share)[..., 0, 0]
    size = np.abs(top) / np.where(seen > 0, seen, np.inf)
    column = vector * np.sqrt(size, dtype=top.dtype)[..., None, None]
    return Candidate(column, size * np.maximum(top, 0), top, least)


def factor_step(loadings: NDArray, gradient: NDArray, weights: NDArray, ridge: float = _RIDGE) -> NDArray:
    """One Gauss–Newton step of (..., p, m) `orthogonal` loadings, for a model that has other terms too.

    `gradient` is the whole model's weighted residual @ loadings. `ridge` damps the step, as a share of
    the mean curvature.
    """
    return _precondition(*_curvature(loadings, weights, ridge), gradient)


def _curvature(loadings: NDArray, weights: NDArray, ridge: float) -> tuple[NDArray, NDArray]:
    """Each loading's curvature to the power −½, and the columns at length √½."""
    share, tiny = power(loadings), np.finfo(loadings.dtype).tiny
    curvature = weights @ share
    curvature += curvature.sum(axis=-2, keepdims=True) * (ridge / share.shape[-2])
    root = np.where(curvature > 0, curvature, np.inf) ** -0.5
    return root, loadings * (2 * share.sum(axis=-2, keepdims=True) + tiny) ** -0.5


def _precondition(root: NDArray, basis: NDArray, gradient: NDArray) -> NDArray:
    """The step of each loading alone, halved within the span of F, where δF Fᴴ and F δFᴴ add up."""
    step = root * gradient
    step -= basis @ (adjoint(basis) @ step)
    step *= root
    return step


def fit_low_rank(
    data: NDArray,
    weights: NDArray,
    start: NDArray,
    *,
    tolerance: float = 1e-4,
    max_steps: int = 40,
    ceiling: NDArray | None = None,
) -> LowRankFit:
    """Descend from (..., p, m) loadings by preconditioned BFGS. Zero columns stay zero.

    Parameters
    ----------
    start : (..., p, m)
        An earlier fit, perhaps with the column of `next_factor` beside it.
    tolerance : float
        A fit ends when its cost is forecast to fall by less than this share.
    ceiling : (..., p), optional
        An antenna's Σ|F|² is penalised above this. Surplus factors would else grow without bound.
    """
    lead, stack = data.shape[:-2], as_stack(data)
    loadings = orthogonal(as_stack(start).astype(data.dtype, copy=False))
    if len(loadings) != len(stack):
        loadings = np.broadcast_to(loadings, (len(stack), *loadings.shape[1:]))
    limit = None if ceiling is None else ceiling.reshape(len(stack), -1)
    fit = _descend(stack, stacked_weights(weights, data), loadings, limit, tolerance, max_steps)
    return fit if len(lead) == 1 else LowRankFit(*(part.reshape(lead + part.shape[1:]) for part in fit))


def _evaluate(
    data: NDArray, weights: NDArray, loadings: NDArray, ceiling: NDArray | None
) -> tuple[NDArray, NDArray, NDArray]:
    """The weighted residual, the cost, and minus a quarter of its gradient."""
    misfit = loadings @ adjoint(loadings)
    np.subtract(data, misfit, out=misfit)
    residual = misfit * weights
    cost, pull = np.vecdot(real_view(misfit), real_view(residual)), residual @ loadings
    if ceiling is not None:
        excess = np.maximum(np.vecdot(loadings, loadings).real - ceiling, 0).astype(cost.dtype)
        cost += np.vecdot(excess, excess)
        pull -= excess[..., None] * loadings
    return residual, cost, pull


def _descend(
    data: NDArray, weights: NDArray, x: NDArray, ceiling: NDArray | None, tolerance: float, max_steps: int
) -> LowRankFit:
    """BFGS on all matrices in step. Each leaves the batch when it is done.

    The inverse Hessian is the preconditioner plus Σ (s uᵀ + u sᵀ), with one pair of vectors for each step.
    """
    root, basis = _curvature(x, weights, _RIDGE)
    weights = weights.astype(data.dtype, copy=False)
    residual, cost, pull = _evaluate(data, weights, x, ceiling)
    eps, size = np.finfo(data.dtype).eps, np.vecdot(real_view(x), real_view(x))
    floor = (eps * size) ** 2  # the cost of the rounding errors
    slack = 100 * eps * (cost + size * np.sqrt(np.abs(cost)))  # and what they do to the cost
    slope, direction = real_view(pull), real_view(_precondition(root, basis, pull))
    pairs = np.empty((len(x), 0, slope.shape[1]), slope.dtype)
    active, finished = np.arange(len(x)), []
    stuck: np.bool_ | NDArray = np.False_
    for step in range(max_steps + 1):
        # The more steps it has taken, the worse the conditioning, and the more the forecast falls short.
        converged = np.vecdot(slope, direction) * (2 + step**2 / 8) <= tolerance * cost + floor
        done = converged | stuck | (step == max_steps)
        if done.any():
            fit = LowRankFit(x, residual, cost, np.full(len(x), step), converged)
            if done.all():
                finished.append((active, fit))
                break
            finished.append((active[done], LowRankFit(*(part[done] for part in fit))))
            state = active, data, x, root, basis, cost, floor, slack, slope, direction, pairs
            active, data, x, root, basis, cost, floor, slack, slope, direction, pairs = (
                part[~done] for part in state
            )
            weights, ceiling = select(weights, ~done), None if ceiling is None else ceiling[~done]
        move = direction
        for halvings in range(_MOST_HALVINGS + 1):
            trial = x + move.view(x.dtype).reshape(x.shape)
            residual, new_cost, pull = _evaluate(data, weights, trial, ceiling)
            if (better := new_cost <= cost + slack).all():
                break
            move = np.where(better[:, None], move, move * 0.3 if halvings < _MOST_HALVINGS - 1 else 0)
        stuck = ~move.any(axis=1)
        new_slope, new_direction = real_view(pull), real_view(_precondition(root, basis, pull))
        new_direction += _correction(pairs, new_slope)
        pair = _bfgs_pair(move, slope - new_slope, direction - new_direction)
        pairs = np.concatenate((pairs, pair), axis=1)
        x, cost, slope, direction = trial, new_cost, new_slope, new_direction + _correction(pair, new_slope)
    return _gathered(finished)


def _bfgs_pair(move: NDArray, change: NDArray, image: NDArray) -> NDArray:
    """(n, 2, number) s and u, from a step, the gradient's change, and the inverse Hessian times that."""
    curvature = np.vecdot(move, change)
    curvature = np.where(curvature > 0, curvature, np.inf)[:, None]
    partner = ((0.5 + 0.5 * np.vecdot(change, image)[:, None] / curvature) * move - image) / curvature
    return np.concatenate((move[:, None], partner[:, None]), axis=1)


def _correction(pairs: NDArray, slope: NDArray) -> NDArray:
    """Σ (s uᵀ + u sᵀ) times a vector."""
    along = np.vecdot(pairs, slope[:, None]).reshape(len(pairs), -1, 2)[..., ::-1]
    return (along.reshape(len(pairs), 1, -1) @ pairs)[:, 0]


def _gathered(finished: list[tuple[NDArray, LowRankFit]]) -> LowRankFit:
    """Fits of parts of a stack, each with its indices, as one."""
    if len(finished) == 1:
        return finished[0][1]
    count = sum(len(index) for index, _ in finished)
    widest = max((fit for _, fit in finished), key=lambda fit: fit.loadings.shape[-1])
    whole = LowRankFit(*(np.zeros((count, *part.shape[1:]), part.dtype) for part in widest))
    for index, fit in finished:
        whole.loadings[index, :, : fit.loadings.shape[-1]] = fit.loadings
        for target, part in zip(whole[1:], fit[1:], strict=True):
            target[index] = part
    return whole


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
    finished: list[tuple[NDArray, LowRankFit]] = []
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
            whole = _gathered([*finished, (active, fit)])
            return whole._replace(loadings=orthogonal(whole.loadings)), leftover
        wider, steps = np.concatenate((fit.loadings, candidate.column), axis=-1), fit.steps[grows]
        if not grows.all():
            finished.append((active[~grows], LowRankFit(*(part[~grows] for part in fit))))
            active, data, weights, wider = active[grows], data[grows], select(weights, grows), wider[grows]
        fit = fit_low_rank(data, weights, wider, tolerance=tolerance)
        fit = fit._replace(steps=fit.steps + steps)
