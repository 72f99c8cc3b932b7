"""Likelihood fits of a batch, in which matrices of a time series start from the fit of their mean."""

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
    every,
    members,
    orthogonal,
    power,
    real_view,
    widened,
)
from lofarfa.factor.whitening import Whitened

_ALIKE = 0.12  # the energy by which two matrices differ, beyond their noise, over that of either
_LEAST_GROUP = 6  # fewer matrices do not repay the fit of their mean
_MEAN_SLACK = 10  # of its tolerance: a mean is only a start
_FEW_ROUNDS = 4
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

    groups = _groups(white, variance)
    for means in grow(_means(batch, groups), rank) if groups else ():
        places = [groups[place] for place in means.places]
        rough = _MEAN_SLACK * tolerance[[own[0] for own in places]]
        solution = _from_least_squares(means, rank, layout, rough)
        settled, sizes = np.flatnonzero(solution.converged), np.array(list(map(len, places)))
        # A mean that took many rounds lies in a flat valley, which its group would stop too soon to see.
        steepness = _steepness(means, solution.state.rows) * np.minimum(_FEW_ROUNDS / solution.steps, 1) ** 2
        # A mean's matrices need no copies if its group goes alone, but a small one does not repay the calls.
        is_alone = sizes.mean() * p**2 > _WORTH_A_PASS or len(settled) < 2
        for which in settled[:, None] if is_alone else [settled]:
            own = np.concatenate([places[index] for index in which])
            whose = slice(which[0], which[0] + 1) if is_alone else which.repeat(sizes[which])
            theirs, state = members((means.white[:2], solution.state), whose)
            problem, strict = members(white[:2], own), tolerance[own] * steepness[whose]
            if np.count_nonzero(near := _is_near(problem, theirs, state.rows, variance[own])):
                problem, own, strict = members((problem, own, strict), near)
                warm = solve(*problem, layout, state if is_alone else members(state, near), strict)
                assign(found, own, Climbed(warm.state.rows, warm.noise, found.scale[own], *warm[2:]))
    if not every(found.converged):
        for part in grow(members(batch, ~found.converged), rank):
            cold = _from_least_squares(part, rank, layout, tolerance[part.places])
            assign(found, part.places, Climbed(cold.state.rows, cold.noise, part.white.scale, *cold[2:]))
    return found


def _from_least_squares(batch: Batch, rank: int, layout: Layout, tolerance: NDArray) -> Solution:
    start = widened(orthogonal(batch.fit.loadings), rank).mT.copy()
    solution = solve(*batch.white[:2], layout, start, tolerance * _steepness(batch, start))
    np.copyto(solution.state.rows, start, where=~solution.converged[:, None, None])
    return solution


def _means(batch: Batch, groups: list[NDArray]) -> Batch:
    """Of each group, with no factors yet. A mean has less noise than any member, and is nearer to all."""
    white, shares = batch.white, np.zeros((len(groups), len(batch.places)), batch.total.dtype)
    for row, group in zip(shares, groups, strict=True):
        row[group] = 1 / len(group)
    data = (shares @ real_view(white.data)).view(white.data.dtype).reshape(-1, *white.data.shape[1:])
    first = members(white[1:], np.array([group[0] for group in groups]))
    return Batch.of(np.arange(len(groups)), Whitened(data, *first), batch.precision)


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


def _groups(white: Whitened, variance: NDArray) -> list[NDArray]:
    """The places of matrices that are alike.

    Likeness is read from a few rows, so the order of the stack does not matter.
    """
    groups: list[NDArray] = []
    if len(variance) < _LEAST_GROUP:
        return groups
    rows = slice(None, None, max(white.scale.shape[1] // _SAMPLED_ROWS, 1))
    sample = real_view(white.data[:, rows] * white.weights[:, rows])
    products = sample @ sample.T
    sizes = products.diagonal()
    signals = sizes - variance * energy(white.weights[:, rows])
    distances = signals[:, None] + signals - 2 * products
    reach = _ALIKE * np.minimum.outer(sizes, sizes) + np.finfo(sizes.dtype).tiny
    closeness = 1 - distances.clip(0, reach) / reach
    while True:
        central = (np.count_nonzero(closeness, axis=1) + closeness.mean(axis=1)).argmax()
        if len(alike := np.flatnonzero(closeness[central])) < _LEAST_GROUP:
            return groups
        groups.append(alike)
        closeness[alike], closeness[:, alike] = 0, 0


def _is_near(
    own: tuple[NDArray, NDArray], theirs: tuple[NDArray, NDArray], rows: NDArray, variance: NDArray
) -> NDArray:
    """(n,) whether matrices have the masks of their means, and differ too little to hold other factors.

    `own` and `theirs` are data and weights. A new source could displace the weakest factor only if it had as
    much energy. Of the noise's energy, only what one eigenvector can gather counts.
    """
    weights, difference = distinct(theirs[1]), own[0] - theirs[0]
    difference *= weights
    scattered = variance * np.maximum(energy(weights) - _GATHERED * rows.shape[-1], 0)
    same_mask = (distinct(own[1]) == weights).all(axis=(1, 2))
    return same_mask & (energy(difference) - scattered < _weakest(rows, weights) / 2)
