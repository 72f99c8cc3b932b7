"""Three ways downhill: preconditioned L-BFGS, steepest descent and Fisher scoring."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.kernels import kernels

Operator = Callable[[NDArray], NDArray]
_MEMORY = 20


class Objective(Protocol):
    """A function of a flat vector. Complex entries count as pairs of real ones."""

    @property
    def resolution(self) -> float:
        """Differences of the value below this are lost in rounding."""

    def evaluate(self, x: NDArray) -> tuple[float, NDArray]:
        """The value, infinite outside the domain, and the gradient."""

    def preconditioner(self, x: NDArray) -> Operator:
        """A positive definite approximation of the inverse Hessian."""


class ScoredObjective(Objective, Protocol):
    def information(self, x: NDArray) -> Operator:
        """The expected Hessian."""


class SteepObjective(Objective, Protocol):
    def plain_step(self, gradient: NDArray) -> NDArray:
        """The direction of steepest descent."""


class Descent(NamedTuple):
    x: NDArray
    steps: int
    converged: bool


class _Point(NamedTuple):
    x: NDArray
    value: float
    gradient: NDArray
    length: float


def _search(objective: Objective, start: _Point, direction: NDArray, length: float = 1.0) -> _Point | None:
    """Backtrack along a direction until the value falls enough. None if it never does."""
    dot = kernels(direction.dtype).dotc
    slope = dot(start.gradient, direction).real
    for _ in range(30):
        x = start.x + (direction if length == 1 else length * direction)
        value, gradient = objective.evaluate(x)
        change = value - start.value
        if abs(change) < objective.resolution:  # slopes stay accurate where values do not
            change = 0.5 * length * (slope + dot(gradient, direction).real)
        if -inf < change < 1e-4 * length * slope:
            return _Point(x, value, gradient, length)
        parabola = -0.5 * length * slope / (change - length * slope) if length * slope < change < inf else 0.3
        length *= min(max(parabola, 0.1), 0.6)
    return None


def quasi_newton(objective: Objective, x: NDArray, tolerance: float, max_steps: int) -> Descent:
    """L-BFGS, until the fall still to come is below `tolerance`."""
    blas = kernels(x.dtype)
    dot, axpy, size = blas.dotc, blas.axpy, len(x)
    here = _Point(x, *objective.evaluate(x), 1.0)
    precondition = objective.preconditioner(x)
    history: list[tuple[NDArray, NDArray, float]] = []
    last_forecast = inf
    for step in range(max_steps):
        direction, weights = -here.gradient, []
        for moved, turned, curvature in reversed(history):
            weights.append(dot(moved, direction).real / curvature)
            axpy(turned, direction, size, -weights[-1])
        direction = precondition(direction)
        for moved, turned, curvature in history:
            axpy(moved, direction, size, weights.pop() - dot(turned, direction).real / curvature)
        # The more steps it has taken, the worse the conditioning, and the more the forecast falls short.
        forecast = -0.5 * dot(here.gradient, direction).real * (1 + (step / 4) ** 2)
        if forecast <= tolerance:
            return Descent(here.x, step, True)
        # While each step takes off most of what is left, the last needs no evaluation.
        rate, last_forecast = max(forecast / last_forecast, 0.2), forecast
        if step > 1 and rate < 0.3 and forecast * rate < tolerance:
            return Descent(here.x + direction, step + 1, True)
        there = _search(objective, here, direction)
        if there is None:
            return Descent(here.x, step + 1, False)
        moved, turned = there.x - here.x, there.gradient - here.gradient
        curvature = dot(moved, turned).real
        if curvature > 0:
            history = [*history[1 - _MEMORY :], (moved, turned, curvature)]
        here = there
    return Descent(here.x, max_steps, False)


def steepest_descent(objective: SteepObjective, x: NDArray, tolerance: float, max_steps: int) -> Descent:
    """Steps along the gradient, each as long as a line search allows."""
    dot = kernels(x.dtype).dotc
    here = _Point(x, *objective.evaluate(x), 0.5)
    precondition = objective.preconditioner(x)  # only to measure the distance from the minimum
    for step in range(max_steps):
        if step % 5 == 0 and dot(here.gradient, precondition(here.gradient)).real <= tolerance:
            return Descent(here.x, step, True)
        there = _search(objective, here, objective.plain_step(here.gradient), 2 * here.length)
        if there is None:
            return Descent(here.x, step + 1, False)
        here = there
    return Descent(here.x, max_steps, False)


def scoring(objective: ScoredObjective, x: NDArray, tolerance: float, max_steps: int) -> Descent:
    """Newton steps with the Fisher information for a Hessian, solved by conjugate gradients."""
    dot = kernels(x.dtype).dotc
    here = _Point(x, *objective.evaluate(x), 1.0)
    for step in range(max_steps):
        direction = _solve(objective.information(here.x), objective.preconditioner(here.x), -here.gradient)
        if -dot(here.gradient, direction).real * (1 + step) <= tolerance:
            return Descent(here.x, step, True)
        there = _search(objective, here, direction)
        if there is None:
            return Descent(here.x, step + 1, False)
        here = there
    return Descent(here.x, max_steps, False)


def _solve(multiply: Operator, precondition: Operator, residual: NDArray) -> NDArray:
    dot = kernels(residual.dtype).dotc
    solution, direction = np.zeros_like(residual), precondition(residual)
    size = first = dot(residual, direction).real
    for _ in range(50):
        product = multiply(direction)
        curvature = dot(direction, product).real
        if size <= 1e-4 * first or curvature <= 0:
            break
        solution += size / curvature * direction
        residual = residual - size / curvature * product
        smoothed = precondition(residual)
        size, previous = dot(residual, smoothed).real, size
        direction = smoothed + size / previous * direction
    return solution
