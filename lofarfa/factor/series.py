"""Likelihood fits of a batch, in which matrices of a time series start from the fit of one of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.blocks import Layout
from lofarfa.factor.equations import Solution, solve
from lofarfa.factor.growth import Batch, grow
from lofarfa.factor.stacks import (
    assign,
    distinct,
    energy,
    members,
    orthogonal,
    power,
    real_view,
    widened,
)

_ALIKE = 0.12  # the energy of two matrices' difference on the unmasked baselines, over that of either
_LEAST_FOLLOWERS = 4  # fewer do not repay a second pass
_SAMPLED_ROWS = 8


class Climbed(NamedTuple):
    """Where a fit has not converged, its rows are the least-squares start."""

    rows: NDArray  # (n, m, p)
    noise: NDArray  # in the layout
    scale: NDArray  # (n, p) from their units to those of the data
    steps: NDArray
    converged: NDArray


def climb(batch: Batch, rank: int, layout: Layout, tolerance: NDArray) -> Climbed:
    """Fit so many factors, of which the batch may hold some or all. `tolerance` is (n,)."""
    count, p = batch.white.scale.shape
    batch, dtype = batch._replace(places=np.arange(count)), batch.white.data.dtype
    found = Climbed(
        np.empty((count, rank, p), dtype),
        np.empty((count, *layout.take(batch.white.data[:0]).shape[1:]), dtype),
        batch.white.scale.copy(),
        np.zeros(count, int),
        np.zeros(count, bool),
    )

    def from_least_squares(part: Batch) -> Solution:
        white, start = part.white, widened(orthogonal(part.fit.loadings), rank).mT.copy()
        solution = solve(white.data, white.weights, layout, start, tolerance[part.places] * _clearance(part, start))
        rows = np.where(solution.converged[:, None, None], solution.state.rows, start)
        assign(found, part.places, Climbed(rows, solution.noise, white.scale, *solution[2:]))
        return solution

    leaders = _leaders(batch)
    waiting = leaders != batch.places
    if waiting.any():
        is_followed = np.isin(batch.places, leaders[waiting])
        for part in grow(members(batch, is_followed), rank):
            solution = from_least_squares(part)
            places, whose = np.nonzero((leaders[:, None] == part.places[None]) & waiting[:, None])
            data, weights = members((batch.white.data, batch.white.weights), places)
            near = solution.converged[whose] & _is_near(data, weights, part, solution, whose)
            if near.any():
                data, weights, places, whose = members((data, weights, places, whose), near)
                warm = solve(data, weights, layout, members(solution.state, whose), tolerance[places])
                assign(found, places, Climbed(warm.state.rows, warm.noise, found.scale[places], *warm[2:]))
        batch = members(batch, ~(found.converged | is_followed))
    if len(batch.places):
        for part in grow(batch, rank):
            from_least_squares(part)
    return found


def _weakest(rows: NDArray, weights: NDArray) -> NDArray:
    """(n,) the least energy that a factor has on the unmasked baselines."""
    shares = power(rows)
    return np.vecdot(shares, shares @ distinct(weights)).min(axis=1, initial=np.inf)


def _clearance(batch: Batch, rows: NDArray) -> NDArray:
    """(n,) 1 if the weakest factor is twice the greatest eigenvalue of a residual of noise, and less below.

    A surplus factor lies in a valley that is that much flatter than it is forecast.
    """
    edges = 4 * batch.fit.cost / rows.shape[-1]  # squared, as an energy is
    ratios = np.sqrt(edges / (_weakest(rows[:, : batch.rank], batch.white.weights) + 1e-30))
    return np.clip(2 - 2 * ratios, 0.02, 1)


def _leaders(batch: Batch) -> NDArray:
    """(n,) for each matrix, one that is like it and central among its like; or itself.

    Likeness is read from a few rows, so the order of the stack does not matter.
    """
    leaders, white = batch.places.copy(), batch.white
    if len(leaders) <= _LEAST_FOLLOWERS:
        return leaders
    rows = slice(None, None, max(white.scale.shape[1] // _SAMPLED_ROWS, 1))
    sample = real_view(white.data[:, rows] * white.weights[:, rows])
    products = sample @ sample.T
    sizes = products.diagonal()
    closeness = np.maximum(_ALIKE * np.minimum.outer(sizes, sizes) + 2 * products - sizes[:, None] - sizes, 0)
    while (
        len(alike := np.flatnonzero(closeness[leader := closeness.sum(axis=1).argmax()])) > _LEAST_FOLLOWERS
    ):
        leaders[alike], closeness[alike], closeness[:, alike] = leader, 0, 0
    return leaders


def _is_near(data: NDArray, weights: NDArray, led: Batch, solution: Solution, whose: NDArray) -> NDArray:
    """(n,) whether matrices have their leaders' masks, and differ too little to hold other factors.

    A new source could displace the weakest factor only if it had as much energy.
    """
    weakest, theirs = _weakest(solution.state.rows, led.white.weights), distinct(led.white.weights)
    difference = led.white.data[whose]
    difference -= data
    difference *= weights
    same_mask = (distinct(weights) == (theirs if len(theirs) == 1 else theirs[whose])).all(axis=(1, 2))
    return same_mask & (energy(difference) < weakest[whose] / 2)
