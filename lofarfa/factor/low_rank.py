"""The masked, weighted low-rank fit: the F that minimises Σ W_ij |R − F Fᴴ|²_ij.

R is (..., p, p), Hermitian and finite, and is best whitened. Its dtype sets the precision. W is real,
symmetric, zero on the diagonal, and broadcasts against R. No fit depends on the others of its stack.
"""

from collections.abc import Callable
from math import inf, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.factor.eigen import lanczos
from lofarfa.factor.kernels import ADJOINT, kernels
from lofarfa.factor.minimise import Descent, Operator, quasi_newton
from lofarfa.factor.rank import eigenvalue_threshold, variance_from_least
from lofarfa.factor.stacks import (
    adjoint,
    as_stack,
    every,
    orthogonal,
    power,
    select,
    stacked_weights,
    unstacked,
    widened,
    with_members,
)

_RIDGE = 0.02  # of the mean curvature: bounds the step of an antenna whose partners hardly see a factor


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
    stack, all_weights = as_stack(residual), stacked_weights(weights, residual)
    columns, numbers = (
        np.empty((*stack.shape[:2], 1), stack.dtype),
        np.empty((3, len(stack)), all_weights.dtype),
    )
    for index in range(len(stack)):
        top, vector, least = lanczos(stack[index])
        share = power(vector)
        size = abs(top) / (float(share.dot(all_weights[index % len(all_weights)].dot(share))) or inf)
        np.multiply(vector, sqrt(size), columns[index, :, 0])
        numbers[:, index] = size * max(top, 0), top, least
    return unstacked(Candidate(columns, numbers[0], numbers[1], numbers[2]), residual.shape[:-2])


def factor_step(loadings: NDArray, gradient: NDArray, weights: NDArray, ridge: float = _RIDGE) -> NDArray:
    """One Gauss–Newton step of (..., p, m) `orthogonal` loadings, for a model that has other terms too.

    `gradient` is the whole model's weighted residual @ loadings. `ridge` damps the step, as a share of
    the mean curvature.
    """
    return _gauss_newton(loadings, weights, ridge)(gradient)


def _gauss_newton(loadings: NDArray, weights: NDArray, ridge: float, gain: float = 1.0) -> Operator:
    """The step of each loading alone, halved within the span of F, where δF Fᴴ and F δFᴴ add up."""
    conjugate, tiny = loadings.conj(), np.finfo(loadings.dtype).tiny
    share = (loadings * conjugate).real.copy()
    curvature, ones = weights @ share, np.ones((1, share.shape[-2]), share.dtype)
    curvature += (ones @ curvature) * (ridge / share.shape[-2]) + tiny
    root = np.sqrt(gain / curvature).astype(loadings.dtype, copy=False)
    dual = (conjugate * (0.5 / (ones @ share + tiny))).mT

    def apply(gradient: NDArray) -> NDArray:
        step = root * gradient
        step -= loadings @ (dual @ step)
        step *= root
        return step

    return apply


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
    stack, all_weights, starts = as_stack(data), stacked_weights(weights, data), as_stack(start)
    count, ceilings = len(stack), None if ceiling is None else ceiling.reshape(stack.shape[:2])
    fit = LowRankFit(
        np.empty((count, *start.shape[-2:]), data.dtype),
        np.empty(stack.shape, data.dtype),
        np.empty(count, all_weights.dtype),
        np.empty(count, int),
        np.empty(count, bool),
    )
    shares = tolerance.ravel().tolist() if isinstance(tolerance, np.ndarray) else [tolerance]
    for index in range(count):
        limit = None if ceilings is None else ceilings[index]
        cost = _Cost(stack[index], all_weights[index % len(all_weights)], fit.residual[index], limit)
        descent = cost.minimum(starts[index % len(starts)], shares[index % len(shares)], max_steps)
        fit.loadings[index], fit.steps[index], fit.converged[index] = descent
        fit.cost[index] = cost.value
    return unstacked(fit, data.shape[:-2])


class _Cost:
    """Σ W |R − F Fᴴ|² of one matrix, as a function of F flattened. It keeps `residual` up to date.

    The matrices of a stack take turns on bare BLAS. That keeps each in the cache, and is no slower than
    NumPy's batched products for many, and twice as fast for one.
    """

    def __init__(self, data: NDArray, weights: NDArray, residual: NDArray, ceiling: NDArray | None) -> None:
        self.data, self.weights, self.residual, self.ceiling = data, weights, residual, ceiling
        self.blas, self.cast_weights = kernels(data.dtype), weights.astype(data.dtype, copy=False)
        self.value, self.rounding, self.x = 0.0, 0.0, data

    def minimum(self, start: NDArray, tolerance: float, max_steps: int) -> Descent:
        if not every(start[0]) and not every(
            filled := np.logical_or.reduce(start)
        ):  # padding goes last, and stays out
            descent = self.minimum(start[:, filled], tolerance, max_steps)
            return descent._replace(x=widened(descent.x, len(filled)))
        if not start.shape[1]:
            np.multiply(self.data, self.cast_weights, self.residual)
            self.value = np.vdot(self.data, self.residual).real
            return Descent(start, 0, True)
        x = self.blas.orthogonal(start.astype(self.data.dtype, copy=False)).ravel()
        self.rounding = self.blas.eps * self.blas.nrm2(x) ** 2  # the norm of the model's errors
        x, steps, converged = quasi_newton(self, x, self.rounding**2, max_steps, tolerance)
        if x is not self.x:
            self.evaluate(x)
        return Descent(x.reshape(start.shape), steps, converged or self.value < 100 * self.rounding**2)

    @property
    def resolution(self) -> float:
        return 100 * (self.blas.eps * self.value + self.rounding * sqrt(self.value))

    def evaluate(self, x: NDArray) -> tuple[float, NDArray]:
        # BLAS sees each matrix transposed.
        blas, residual, rows = self.blas, self.residual, x.reshape(len(self.data), -1).T
        residual[...] = self.data
        blas.gemm(-1.0, rows, rows, 1.0, residual.T, ADJOINT, 0, 1)
        residual *= self.cast_weights
        gradient = blas.gemm(-4.0, rows, residual.T).T
        # The cost is ⟨R − F Fᴴ, residual⟩, and the gradient already holds the second term.
        value = abs(
            (blas.dotc(self.data.ravel(), residual.ravel()) + blas.dotc(x, gradient.ravel()) / 4).real
        )
        self.x, self.value = x, value
        if self.ceiling is not None:
            excess = np.maximum(np.vecdot(rows.T, rows.T).real - self.ceiling, 0)
            value += excess.dot(excess)
            gradient += 4 * excess[:, None] * rows.T
        return value, gradient.ravel()

    def preconditioner(self, x: NDArray) -> Operator:
        loadings = x.reshape(len(self.data), -1)
        step = _gauss_newton(loadings, self.weights, _RIDGE, 0.25)
        return lambda gradient: step(gradient.reshape(loadings.shape)).ravel()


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
