"""Likelihood fits of a batch, in which matrices of a time series start from the fit of one of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.blocks import Layout
from lofarfa.factor.equations import Solution, solve
from lofarfa.factor.growth import Batch, grow
from lofarfa.factor.identify import freedom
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
from lofarfa.factor.whitening import Whitened

_ALIKE = 0.12  # the energy of two matrices' difference on the unmasked baselines, over that of either
_LEAST_FOLLOWERS = 4  # fewer do not repay a second pass
_SAMPLED_ROWS = 8
_MANY_ANTENNAS = 44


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
    # With few antennas, what is left undone lies in few parameters, and would show in their errors.
    tolerance = tolerance * min(p / _MANY_ANTENNAS, 1) ** 2
    found = Climbed(
        np.empty((count, rank, p), dtype),
        np.empty((count, *layout.take(batch.white.data[:0]).shape[1:]), dtype),
        batch.white.scale.copy(),
        np.zeros(count, int),
        np.zeros(count, bool),
    )

    def from_least_squares(part: Batch) -> Solution:
        white, start = part.white, widened(orthogonal(part.fit.loadings), rank).mT.copy()
        solution = solve(
            white.data, white.weights, layout, start, tolerance[part.places] * _steepness(part, start)
        )
        rows = np.where(solution.converged[:, None, None], solution.state.rows, start)
        assign(found, part.places, Climbed(rows, solution.noise, white.scale, *solution[2:]))
        return solution

    if followers := _followers(batch):
        is_leader = np.isin(batch.places, list(followers))
        for part in grow(members(batch, is_leader), rank):
            solution = from_least_squares(part)
            for index in np.flatnonzero(solution.converged):
                leader, state = members((part.white, solution.state), slice(index, index + 1))
                places = followers[part.places[index]]
                data, weights = members((batch.white.data, batch.white.weights), places)
                if np.count_nonzero(near := _is_near(data, weights, leader, state.rows)):
                    data, places = members((data, places), near)
                    warm = solve(data, leader.weights, layout, state, tolerance[places])
                    assign(
                        found, places, Climbed(warm.state.rows, warm.noise, found.scale[places], *warm[2:])
                    )
        batch = members(batch, ~(found.converged | is_leader))
    if len(batch.places):
        for part in grow(batch, rank):
            from_least_squares(part)
    return found


def _weakest(rows: NDArray, weights: NDArray) -> NDArray:
    """(n,) the least energy that a factor has on the unmasked baselines."""
    shares = power(rows)
    return np.vecdot(shares, shares @ distinct(weights)).min(axis=1, initial=np.inf)


def _steepness(batch: Batch, rows: NDArray) -> NDArray:
    """(n,) about how much flatter than is forecast the likelihood may be: 1 for a few clear factors.

    It is flat where the factors use up most of the baselines, and where the weakest is less than twice the
    greatest eigenvalue of a residual of noise, as a surplus one is.
    """
    weights, p = batch.white.weights, rows.shape[-1]
    entries, real = energy(distinct(weights)), rows.dtype.kind == "f"
    spare = (freedom(p, entries, batch.rank, real) * (2 if real else 1) + 1) / (entries + 1)
    squares = 4 * batch.fit.cost / (p * spare * (_weakest(rows[:, : batch.rank], weights) + 1e-30))
    return spare * np.clip(2 - 2 * np.sqrt(squares), 0.02, 1)


def _followers(batch: Batch) -> dict[int, NDArray]:
    """Groups of matrices that are alike, under their most central one.

    Likeness is read from a few rows, so the order of the stack does not matter.
    """
    followers: dict[int, NDArray] = {}
    white = batch.white
    if len(batch.places) <= _LEAST_FOLLOWERS:
        return followers
    rows = slice(None, None, max(white.scale.shape[1] // _SAMPLED_ROWS, 1))
    sample = real_view(white.data[:, rows] * white.weights[:, rows])
    products = sample @ sample.T
    sizes = products.diagonal()
    closeness = np.maximum(_ALIKE * np.minimum.outer(sizes, sizes) + 2 * products - sizes[:, None] - sizes, 0)
    while True:
        leader = int(closeness.sum(axis=1).argmax())
        if len(alike := np.flatnonzero(closeness[leader])) <= _LEAST_FOLLOWERS:
            return followers
        followers[leader], closeness[alike], closeness[:, alike] = alike[alike != leader], 0, 0


def _is_near(data: NDArray, weights: NDArray, leader: Whitened, rows: NDArray) -> NDArray:
    """(n,) whether matrices have their leader's mask, and differ too little from it to hold other factors.

    A new source could displace the weakest factor only if it had as much energy.
    """
    difference = data - leader.data
    difference *= leader.weights.astype(data.dtype)
    same_mask = (distinct(weights) == leader.weights).all(axis=(1, 2))
    return same_mask & (energy(difference) < _weakest(rows, leader.weights) / 2)
