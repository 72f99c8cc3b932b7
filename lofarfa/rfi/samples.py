"""Stacks of whitened matrices, one for each time–frequency sample or mean of samples."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, applied, energy, outer, power, real_view, select
from lofarfa.sky.model_visibilities import outer_products

_PIECE = 2**17  # real numbers that are worked on at once: they stay in the cache


class Sizes(NamedTuple):
    """Of each of some `Samples`: its sum of squares, the entries in that, and its bandwidth × time."""

    energies: NDArray
    counts: NDArray
    n_samples: NDArray[np.float64]

    def rms(self) -> NDArray[np.float64]:
        return np.sqrt(self.energies / self.counts, dtype=float)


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
        n_samples, flat = weights.sum(dtype=float)[None], real_view(self.values)
        if len(self.present) == 1:
            weights, present, scale = weights / (n_samples[0] or 1), self.present, None
        else:
            total = self.total(weights)[None]
            present, scale = (total > 0).astype(np.float32), 1 / np.where(total > 0, total, 1)
        mean = (weights.astype(np.float32) @ flat).view(np.complex64).reshape(present.shape)
        return Samples(mean if scale is None else mean * scale, present, n_samples)

    def minus(self, reference: "Samples") -> "Samples":
        """The differences from one matrix, on the entries that both have."""
        values = self.values - reference.values
        if self.present is reference.present:
            return Samples(values, self.present, self.n_samples)
        present = self.present * reference.present
        values *= present
        return Samples(values, present, self.n_samples)

    def without(self, loadings: NDArray, right: NDArray | None = None) -> "Samples":
        """Less F Fᴴ, or F Rᴴ, for (sample, input, factor) loadings or (input, factor) ones that all share."""
        if not loadings.shape[-1]:
            return self
        loadings = loadings.astype(np.complex64, copy=False)
        if right is None:
            model = outer(loadings.reshape(-1, *loadings.shape[-2:]).mT)
        else:
            model = outer_products(loadings, right.astype(np.complex64, copy=False))
        if model.size < self.values.size:
            return Samples(self.values - self.present * model, self.present, self.n_samples)
        model = model.reshape(self.values.shape)
        model *= self.present
        return Samples(np.subtract(self.values, model, model), self.present, self.n_samples)

    def on(self, baselines: NDArray) -> "Samples":
        """With only the entries that are True in an (input, input) matrix."""
        return Samples(self.values * baselines, self.present * baselines, self.n_samples)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(energy(self.values), energy(self.present).clip(1), self.n_samples)

    def distances(self, reference: "Samples") -> Sizes:
        """The `sizes` of the differences from one matrix, which are not kept."""
        if self.present is not reference.present:
            return self.minus(reference).sizes
        flat, (other,), energies = real_view(self.values), real_view(reference.values), np.zeros(len(self))
        step = max(1, _PIECE // len(self) // 16) * 16
        piece = np.empty((len(self), step), np.float32)
        for start in range(0, len(other), step):
            own = other[start : start + step]
            differences = np.subtract(flat[:, start : start + step], own, piece[:, : len(own)])
            energies += np.vecdot(differences, differences)
        return Sizes(energies, energy(self.present).clip(1), self.n_samples)

    def rms(self) -> NDArray[np.float64]:
        """(sample,) of the measured entries."""
        return self.sizes.rms()

    def amounts(self, columns: NDArray) -> tuple[NDArray[np.complex64], NDArray[np.float32]]:
        """(sample, k, k) the least-squares amount of each cₐ c_bᴴ alone, for (input, k) columns c.

        Also returns Σ |cₐ c_bᴴ|² over the measured entries: an amount's variance is an entry's over that.
        """
        columns = columns.astype(np.complex64, copy=False)
        seen = power(columns).T @ self.present @ power(columns)
        return adjoint(columns) @ applied(self.values, columns.T[None]).mT / np.where(
            seen > np.finfo(np.float32).tiny ** 0.5, seen, np.inf
        ), seen


def stacked(parts: list[Samples]) -> Samples:
    """Of single matrices."""
    return Samples(
        *(
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("values", "present", "n_samples")
        )
    )
