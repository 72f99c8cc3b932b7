"""Least-squares fits of a batch of whitened matrices, built up one factor at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.low_rank import Candidate, LowRankFit, fit_low_rank, next_factor
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import energy, every, members, with_members
from lofarfa.factor.whitening import Whitened, rescaled, residual_levels, row_powers

_ROUGH = 0.02  # of the cost: a fit this close to its minimum shows the next factor


class Batch(NamedTuple):
    """Matrices with fits of one rank. No array is ever changed in place."""

    places: NDArray  # (n,) by which the caller knows them
    white: Whitened
    fit: LowRankFit  # `steps` counts those of all ranks
    total: NDArray  # (n,) the cost with no factors
    precision: float  # the relative rounding error of the data

    @classmethod
    def of(cls, places: NDArray, white: Whitened, precision: float) -> "Batch":
        """With no factors yet."""
        residual, count = white.data * white.weights, len(places)
        total = energy(residual)
        fit = LowRankFit(white.data[..., :0], residual, total, np.zeros(count, int), np.ones(count, bool))
        return cls(places, white, fit, total, precision)

    @property
    def rank(self) -> int:
        return self.fit.loadings.shape[-1]

    @property
    def floor(self) -> NDArray:
        """(n,) the cost of the rounding errors, in the data or in the arithmetic."""
        return max(0.1 * self.precision**2, 1000 * float(np.finfo(self.total.dtype).eps) ** 2) * self.total

    @property
    def exact(self) -> NDArray:
        """(n,) whether nothing but rounding error is left."""
        return self.fit.cost <= self.floor

    def candidates(self) -> Candidate:
        return next_factor(self.fit.residual, self.white.weights)


def grow(batch: Batch, n_factors: int) -> Iterator[Batch]:
    """Add factors up to this number. Matrices that are fitted exactly with fewer come out earlier."""
    while batch.rank < n_factors:
        if np.count_nonzero(exact := batch.exact):
            if every(exact):
                break
            yield members(batch, exact)
            batch = members(batch, ~exact)
        slack = 10 if batch.rank + 1 == n_factors else 30
        batch = reweighted(with_factor(batch, batch.candidates().column), slack)
    yield batch


def with_factor(batch: Batch, columns: NDArray) -> Batch:
    """With (n, p, 1) more loadings, and all roughly fitted."""
    return _refitted(batch, np.concatenate((batch.fit.loadings, columns), axis=-1))


def _refitted(
    batch: Batch, start: NDArray, tolerance: float | NDArray = _ROUGH, ceiling: NDArray | None = None
) -> Batch:
    white = batch.white
    fit = fit_low_rank(white.data, white.weights, start, tolerance=tolerance, max_steps=60, ceiling=ceiling)
    fit = LowRankFit(fit.loadings, fit.residual, fit.cost, fit.steps + batch.fit.steps, fit.converged)
    return Batch(batch.places, white, fit, batch.total, batch.precision)


def reweighted(batch: Batch, slack: float = 1.7) -> Batch:
    """Whiten and fit again where strong factors have left some antenna's noise off 1 by more than `slack`."""
    for _ in range(2):
        left = batch.white.autos - np.vecdot(batch.fit.loadings, batch.fit.loadings).real
        if every(near := (left > 1 / slack) & (left < slack)) and every(batch.white.trusted):
            break
        exact = batch.exact
        noiseless = exact & (left < 10 * batch.precision * batch.white.autos).any(axis=-1)
        off = ~near.all(axis=-1) & ~noiseless
        dominated = ~exact & (batch.fit.cost <= 0.01 * batch.total)
        if not (which := np.where(batch.white.trusted, off, dominated)).any():
            break
        batch = with_members(batch, which, _rewhitened(members(batch, which), left[which]))
    return batch


def _rewhitened(batch: Batch, left: NDArray) -> Batch:
    """`left` is what the factors leave of the autocorrelations. Until all are fitted it may be negative."""
    white, levels = batch.white, residual_levels(row_powers(batch.fit.residual, batch.white.weights))
    noise = np.maximum(np.abs(left), 1.7 * levels)
    # A factor that takes over one antenna must not give it all the weight.
    noise = np.maximum(noise, 1e-2 * median(noise / white.autos, -1, keepdims=True) * white.autos)
    white, loadings = rescaled(white, batch.fit.loadings, np.where(white.trusted[:, None], noise, levels))
    total = energy(white.data * white.weights)
    return _refitted(Batch(batch.places, white, batch.fit, total, batch.precision), loadings)


def converged(batch: Batch) -> Batch:
    """Fitted well within the noise. No antenna's factors may outgrow its power, as surplus ones would."""
    if not batch.rank:
        return batch
    white, loadings = batch.white, batch.fit.loadings
    ceiling = white.autos
    if not white.trusted.all():
        stand_in = np.maximum(4 * np.abs(white.data).max(axis=-1), 2 * np.vecdot(loadings, loadings).real)
        ceiling = np.where(white.trusted[:, None], ceiling, stand_in)
    tolerance, which = (
        1e-4 / np.maximum(white.weights.sum(axis=(1, 2), dtype=float), 1),
        np.ones(len(loadings), bool),
    )
    for _ in range(30):  # each round renews the preconditioner
        part = members(batch, which)
        batch = with_members(
            batch, which, _refitted(part, part.fit.loadings, tolerance[which], ceiling[which])
        )
        if not (which := ~(batch.fit.converged | batch.exact)).any():
            break
    return batch._replace(fit=batch.fit._replace(converged=~which))
