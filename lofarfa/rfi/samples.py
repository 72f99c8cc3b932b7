"""Stacks of whitened matrices, one for each time–frequency sample or mean of samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, power, real_view, select


@dataclass(frozen=True, eq=False)
class Samples:
    """Matrices over the inputs of one feed or of both, X before Y, in which each input's noise is about 1.

    Attributes
    ----------
    values : (sample, input, input), zero on the diagonal and where missing
    present : (sample, input, input) float32, 1 where a cross-correlation was measured. If that is the same
        in all samples, it has one only
    n_samples : (sample,) bandwidth × time
    """

    values: NDArray[np.complex64]
    present: NDArray[np.float32]
    n_samples: NDArray[np.float64]

    def __getitem__(self, which: Any) -> "Samples":
        return Samples(self.values[which], select(self.present, which), self.n_samples[which])

    def __len__(self) -> int:
        return len(self.values)

    def total(self, weights: NDArray) -> NDArray[np.float32]:
        """(input, input) the sum of (sample,) weights over the samples that have each entry."""
        weights = weights.astype(np.float32)
        return (
            weights.sum() * self.present[0]
            if len(self.present) == 1
            else np.tensordot(weights, self.present, 1)
        )

    def mean(self, share: NDArray | float = 1.0) -> "Samples":
        """One matrix: the mean weighted by samples, of as much of each as its (sample,) share says."""
        weights = (self.n_samples * share).astype(np.float32)
        total = self.total(weights)
        mean = np.tensordot(weights.astype(np.complex64), self.values, 1)
        mean *= 1 / np.where(total > 0, total, 1)
        return Samples(mean[None], (total > 0).astype(np.float32)[None], weights.sum(dtype=float)[None])

    def minus(self, reference: "Samples") -> "Samples":
        """The differences from one matrix, on the entries that both have."""
        values = self.values - reference.values
        if np.array_equal(self.present, reference.present):
            return Samples(values, self.present, self.n_samples)
        present = self.present * reference.present
        values *= present
        return Samples(values, present, self.n_samples)

    def without(self, loadings: NDArray, right: NDArray | None = None) -> "Samples":
        """Less F Fᴴ, or F Rᴴ, for (sample, input, factor) loadings or (input, factor) ones that all share."""
        if not loadings.shape[-1]:
            return self
        loadings = loadings.astype(np.complex64, copy=False)
        right = loadings if right is None else right.astype(np.complex64, copy=False)
        return Samples(self.values - self.present * (loadings @ adjoint(right)), self.present, self.n_samples)

    def on(self, baselines: NDArray) -> "Samples":
        """With only the entries that are True in an (input, input) matrix."""
        return Samples(self.values * baselines, self.present * baselines, self.n_samples)

    def rms(self) -> NDArray[np.float64]:
        """(sample,) of the measured entries."""
        flat = real_view(self.values)
        return np.sqrt(np.vecdot(flat, flat) / self.present.sum(axis=(1, 2)).clip(1), dtype=float)

    def amounts(self, columns: NDArray) -> tuple[NDArray[np.complex64], NDArray[np.float32]]:
        """(sample, k, k) the least-squares amount of each cₐ c_bᴴ alone, for (input, k) columns c.

        Also returns Σ |cₐ c_bᴴ|² over the measured entries: an amount's variance is an entry's over that.
        """
        columns = columns.astype(np.complex64, copy=False)
        seen = power(columns).T @ self.present @ power(columns)
        return adjoint(columns) @ self.values @ columns / np.where(
            seen > np.finfo(np.float32).tiny ** 0.5, seen, np.inf
        ), seen


def stacked(parts: list[Samples]) -> Samples:
    """Of single matrices."""
    return Samples(*(np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])))
