"""Maximum likelihood for one matrix, by steps that always climb, and with Ψ positive semidefinite."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.blocks import Diagonal, Whole
from lofarfa.factor.classical import ClassicalCost
from lofarfa.factor.definite import lifted, shortfall
from lofarfa.factor.kernels import kernels
from lofarfa.factor.likelihood import Estimate, canonical_rotation
from lofarfa.factor.minimise import Descent, quasi_newton, scoring, steepest_descent
from lofarfa.factor.objective import Discrepancy, join
from lofarfa.factor.stacks import power
from lofarfa.threads import one_thread

MARGIN = 1e-9  # Ψ's least eigenvalue, in units of the noise: enough for rounding not to turn it negative


class Solver(NamedTuple):
    descend: Callable[[Any, NDArray, float, int], Descent]
    steps_per_round: int  # each round renews the preconditioner and the constraint's multiplier
    rounds: int
    woodbury: bool  # whether it can do without R⁻¹ as a matrix


SOLVERS = {
    "quasi-newton": Solver(quasi_newton, 25, 60, True),
    "scoring": Solver(scoring, 20, 60, False),
    "steepest-ascent": Solver(steepest_descent, 500, 200, True),
}


class Start(NamedTuple):
    """One whitened matrix with its least-squares loadings, in Fortran order."""

    covariance: NDArray
    weight: NDArray  # 0 where Ψ is free, else 1
    loadings: NDArray
    scale: NDArray

    @classmethod
    def of(cls, covariance: NDArray, weight: NDArray, loadings: NDArray, scale: NDArray) -> "Start":
        hermitian = np.asfortranarray(covariance + covariance.conj().T) * 0.5
        filled = loadings[:, loadings.any(axis=0)].astype(covariance.dtype)
        return cls(hermitian, weight.T.astype(float), filled, scale)

    def noise(self) -> NDArray:
        """What the factors leave on the mask."""
        noise = kernels(self.covariance.dtype).plus_outer(self.covariance, self.loadings, -1.0)
        noise *= 1 - self.weight
        return noise


def maximise(start: Start, solver: Solver, tolerance: float) -> Estimate:
    """Climb to within `tolerance` per sample of the likelihood's maximum.

    Fits that stay clear of the constraint on Ψ, and are well enough conditioned for single precision, end
    in the first round. The rest go on in double precision with an augmented Lagrangian.
    """
    blas = kernels(start.covariance.dtype)
    with one_thread():
        loadings = blas.orthogonal(start.loadings)
        if solver.woodbury and loadings.size and np.count_nonzero(start.weight == 0) == len(loadings):
            estimate = _classical(start, loadings, solver, tolerance)
            if estimate is not None:
                return estimate
        return _masked(start, loadings, solver, tolerance)


def _estimate(start: Start, loadings: NDArray, noise: NDArray, *numbers: float) -> Estimate:
    """A stack of one. `numbers` are the cost, the steps and whether it has converged."""
    rows, layout = canonical_rotation(loadings, noise).T, Whole() if noise.ndim == 2 else Diagonal()
    noise, cost, steps, converged = (np.array([one]) for one in (noise.astype(rows.dtype), *numbers))
    return Estimate(rows[None], noise, layout, start.scale[None], cost, steps, converged)


def _masked(start: Start, loadings: NDArray, solver: Solver, tolerance: float) -> Estimate:
    covariance = start.covariance
    x, steps, converged = join(loadings, start.noise()), 0, False
    if tolerance > 1e-10 and covariance.trace().real < 3 * len(covariance):
        single = np.complex64 if covariance.dtype.kind == "c" else np.float32
        objective = Discrepancy(covariance.astype(single), start.weight)
        quick, steps, converged = solver.descend(
            objective, _inside(objective, x.astype(single)), tolerance, solver.steps_per_round
        )
        loadings, noise = _parts(objective, quick)
        if not shortfall(noise[None], 1e-3).any():
            loadings, noise = loadings.astype(covariance.dtype), noise.astype(covariance.dtype)
            x = x if converged else join(loadings, noise)
        else:
            converged = False
    if not converged:
        objective = Discrepancy(covariance, start.weight)
        x, more, converged = _constrained(objective, _inside(objective, x), solver, tolerance)
        loadings, noise = _parts(objective, x)
        noise, steps = lifted(noise, MARGIN), steps + more
    return _estimate(start, loadings, noise, _cost(covariance, loadings, noise), steps, converged)


def _classical(start: Start, loadings: NDArray, solver: Solver, tolerance: float) -> Estimate | None:
    """For diagonal noise. None if the maximum lies where some antenna has no noise."""
    objective = ClassicalCost(start.covariance)
    noise = np.maximum(objective.total - power(loadings).sum(axis=1), 0.1)
    x, steps, converged = np.concatenate((loadings.ravel("F"), noise)), 0, False
    if objective.allows(x):
        x, steps, converged = solver.descend(objective, x, tolerance / 10, 2 * solver.steps_per_round)
    loadings, noise = objective.split(x)
    cost = objective.evaluate(x)[0]
    return _estimate(start, loadings, noise, cost, steps, True) if converged and cost < inf else None


def _inside(objective: Discrepancy, x: NDArray) -> NDArray:
    """Move a start, in place, well inside the constraint."""
    noise = objective.split(x)[1]
    noise[...] = lifted(noise, 0.1)
    return x


def _parts(objective: Discrepancy, x: NDArray) -> tuple[NDArray, NDArray]:
    loadings, noise = objective.split(x)
    noise = noise + noise.conj().T
    noise *= 0.5 * objective.mask
    return loadings, np.asfortranarray(noise)


def _constrained(objective: Discrepancy, x: NDArray, solver: Solver, tolerance: float) -> Descent:
    blas = objective.blas
    objective.multiplier = np.zeros_like(objective.covariance)
    steps, previous = 0, inf
    for _ in range(solver.rounds):
        loadings, noise = _parts(objective, x)
        x = join(blas.orthogonal(loadings), noise)
        # Slow progress means a long flat valley, along which the forecast sees too little.
        strict = tolerance / (20 + 2 * min(steps, 200))
        x, more, converged = solver.descend(objective, x, strict, 2 * solver.steps_per_round)
        steps += more
        if more == 1 and not converged:  # not one step downhill is to be had
            break
        noise = objective.split(x)[1]
        force = objective.force(noise)
        # How far Ψ is from the boundary that holds it, and what stepping onto that would cost.
        gap = float(np.sqrt(power(force - objective.multiplier).sum())) / objective.stiffness
        if converged and gap * (float(force.trace().real) + len(noise) * gap) <= tolerance / 4:
            return Descent(x, steps, True)
        if converged and gap > 0.25 * previous:
            objective.stiffness *= 4
        objective.multiplier, previous = force, gap
    return Descent(x, steps, False)


def _cost(covariance: NDArray, loadings: NDArray, noise: NDArray) -> float:
    blas = kernels(covariance.dtype)
    model = blas.plus_outer(noise, loadings)
    misfit = covariance - model
    root = blas.potrf(model, 1, 1, 1)[0]
    log_det = 2 * float(np.log(root.diagonal().real).sum())
    triangle = blas.potri(root, 1, 1)[0]
    trace = 2 * blas.dotc(triangle.ravel("F"), misfit.ravel("F")) - triangle.diagonal().dot(misfit.diagonal())
    return log_det + float(trace.real) + len(covariance)
