"""Likelihood fits of a batch, in which matrices of a time series start from the fit of one of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.blocks import Layout
from lofarfa.factor.equations import Solution, State, solve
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

_ALIKE = 0.12  # the energy by which two matrices differ, beyond their noise, over that of either
_LEAST_FOLLOWERS = 4  # fewer do not repay a second pass
_SAMPLED_ROWS = 8
_GATHERED = 8  # entries' worth for each antenna: twice the square of the noise's greatest eigenvalue
_WORTH_A_PASS = 2**16  # entries
_MANY_ANTENNAS = 44


class Climbed(NamedTuple):
    """Where a fit has not converged, its rows are the least-squares start."""

    rows: NDArray  # (n, m, p)
    noise: NDArray  # in the layout
    scale: NDArray  # (n, p) from their units to those of the data
    steps: NDArray
    converged: NDArray


def climb(batch: Batch, rank: int, layout: Layout, tolerance: NDArray, variance: NDArray) -> Climbed:
    """Fit so many factors, of which the batch may hold some or all.

    `tolerance` is (n,), and so is `variance`: that of a whitened entry, or 0 if it is unknown.
    """
    count, p = batch.white.scale.shape
    batch, white = batch._replace(places=np.arange(count)), batch.white
    # With few antennas, what is left undone lies in few parameters, and would show in their errors.
    tolerance = tolerance * min(p / _MANY_ANTENNAS, 1) ** 2
    found = Climbed(
        np.empty((count, rank, p), white.data.dtype),
        np.empty((count, *layout.take(white.data[:0]).shape[1:]), white.data.dtype),
        white.scale.copy(),
        np.zeros(count, int),
        np.zeros(count, bool),
    )

    def from_least_squares(part: Batch) -> Solution:
        (data, weights, scale), start = part.white[:3], widened(orthogonal(part.fit.loadings), rank).mT.copy()
        solution = solve(data, weights, layout, start, tolerance[part.places] * _steepness(part, start))
        rows = np.where(solution.converged[:, None, None], solution.state.rows, start)
        assign(found, part.places, Climbed(rows, solution.noise, scale, *solution[2:]))
        return solution

    def from_leaders(leaders: Batch, states: State, which: NDArray) -> None:
        groups = [followers[place] for place in leaders.places[which]]
        places = np.concatenate(groups)
        whose = slice(which[0], which[0] + 1) if len(which) == 1 else which.repeat(list(map(len, groups)))
        own = members((white.data, white.weights), places)
        theirs, state = members(((leaders.white.data, leaders.white.weights), states), whose)
        if np.count_nonzero(near := _is_near(own, theirs, state.rows, variance[places])):
            (data, weights), places = members((own, places), near)
            warm = solve(
                data, weights, layout, state if len(which) == 1 else members(state, near), tolerance[places]
            )
            assign(found, places, Climbed(warm.state.rows, warm.noise, found.scale[places], *warm[2:]))

    if followers := _followers(white, variance):
        is_leader = np.isin(batch.places, list(followers))
        for part in grow(members(batch, is_leader), rank):
            solution = from_least_squares(part)
            settled = np.flatnonzero(solution.converged)
            # A leader's matrices need no copies if its followers go alone, but few do not repay the calls.
            is_alone = sum(map(len, followers.values())) * p**2 > _WORTH_A_PASS * len(followers)
            for which in settled[:, None] if is_alone or not len(settled) else [settled]:
                from_leaders(part, solution.state, which)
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


def _followers(white: Whitened, variance: NDArray) -> dict[int, NDArray]:
    """Groups of matrices that are alike, under their most central one.

    Likeness is read from a few rows, so the order of the stack does not matter.
    """
    followers: dict[int, NDArray] = {}
    if len(variance) <= _LEAST_FOLLOWERS:
        return followers
    rows = slice(None, None, max(white.scale.shape[1] // _SAMPLED_ROWS, 1))
    sample = real_view(white.data[:, rows] * white.weights[:, rows])
    products = sample @ sample.T
    sizes = products.diagonal()
    signals = sizes - variance * energy(white.weights[:, rows])
    distances = signals[:, None] + signals - 2 * products
    closeness = (_ALIKE * np.minimum.outer(sizes, sizes) - distances.clip(0)).clip(0)
    while True:
        leader = int(closeness.sum(axis=1).argmax())
        if len(alike := np.flatnonzero(closeness[leader])) <= _LEAST_FOLLOWERS:
            return followers
        followers[leader], closeness[alike], closeness[:, alike] = alike[alike != leader], 0, 0


def _is_near(
    own: tuple[NDArray, NDArray], theirs: tuple[NDArray, NDArray], rows: NDArray, variance: NDArray
) -> NDArray:
    """(n,) whether matrices have their leaders' masks, and differ too little to hold other factors.

    `own` and `theirs` are data and weights. A new source could displace the weakest factor only if it had as
    much energy. Of the noise's energy, only what one eigenvector can gather counts.
    """
    weights, difference = distinct(theirs[1]), own[0] - theirs[0]
    difference *= weights
    scattered = 2 * variance * np.maximum(energy(weights) - _GATHERED * rows.shape[-1], 0)
    same_mask = (distinct(own[1]) == weights).all(axis=(1, 2))
    return same_mask & (energy(difference) - scattered < _weakest(rows, weights) / 2)
