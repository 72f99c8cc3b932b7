"""Point sources at known places: R_n[i, j] ≈ Σ_k C_k[feed i, feed j] h_ki h_kj* a_nki a_nkj*.

a is the steering vector, which is followed from cell to cell; C is the apparent coherency; h is the gain
toward the source. It leaves the common gain only as far as the data demand, since every free number also
takes a share of the noise and of the other sources with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.interference.excess import Cells, adjoint

_ROUNDS = 6
_CAUTION = 2.0  # what is left of the sky is not white, so it mimics gains better than noise does


@dataclass(frozen=True, eq=False)
class SourceModel:
    """`gains` h is (source, feed, antenna) and `coherency` C is (source, feed, feed)."""

    gains: NDArray
    coherency: NDArray

    def factors(
        self, source: int, steering: NDArray, coherency: NDArray | None = None
    ) -> tuple[NDArray, ...]:
        """(cell, input, feed) L and R, whose L Rᴴ is one source, for (cell, antenna, source) steering."""
        n_feeds = self.gains.shape[1]
        vectors = self.gains[source] * steering[:, None, :, source]
        right = (vectors[..., None] * np.eye(n_feeds)[:, None]).reshape(len(steering), -1, n_feeds)
        return right @ (self.coherency[source] if coherency is None else coherency), right

    def covariance(self, steering: NDArray) -> NDArray:
        """(cell, input, input) of all sources."""
        parts = [self.factors(source, steering) for source in range(len(self.gains))]
        left, right = (np.concatenate(side, axis=-1) for side in zip(*parts, strict=True))
        return (left @ adjoint(right)).astype(np.complex64)


class SourceFit:
    """Least squares over cells, through the mean of the data as phased to each source.

    Parameters
    ----------
    steering : (cell, antenna, source)
    baselines : (input, input) bool, those to fit
    """

    def __init__(self, cells: Cells, steering: NDArray, baselines: NDArray) -> None:
        count, n_antennas, n_sources = steering.shape
        self.cells, self.steering, self.baselines = cells, steering, baselines
        self.n_feeds = n_feeds = cells.values.shape[1] // n_antennas
        shape = (n_feeds, n_antennas, n_feeds, n_antennas)
        share = (cells.n_samples / cells.n_samples.sum()).astype(np.float32)
        vectors = np.ascontiguousarray(steering.transpose(2, 0, 1), np.complex64)
        # Both are (feed, feed, antenna, antenna), and the means have the source in front.
        self.weights = (
            (np.tensordot(share, cells.present, 1) * baselines).reshape(shape).swapaxes(1, 2).copy()
        )
        self.means = np.empty((n_sources, *self.weights.shape), np.complex64)
        values = cells.values.reshape(count, *shape)
        for mean, own in zip(self.means, vectors, strict=True):
            phases = (own.conj() * share[:, None])[:, :, None] * own[:, None]
            mean[:] = (values * phases[:, None, :, None]).sum(axis=0).swapaxes(1, 2) * (self.weights > 0)
        relative = vectors[None] * vectors[:, None].conj()
        #: (source, other, antenna, antenna) how the other source looks in this one's mean
        self.fringes = (relative.swapaxes(2, 3) * share) @ relative.conj()

    def _outer(self, gains: NDArray) -> NDArray:
        gains = gains.astype(np.complex64)
        return gains[:, :, None, :, None] * gains[:, None, :, None, :].conj()

    def powers(self, gains: NDArray) -> SourceModel:
        """The coherencies that go with (source, feed, antenna) gains."""
        outer = self._outer(gains)
        flat = (len(gains), self.n_feeds, self.n_feeds, -1)
        weighted = outer * self.weights
        normal = np.array(
            [
                np.vecdot(own, (weighted * fringes[:, None, None]).reshape(flat))
                for own, fringes in zip(outer.reshape(flat), self.fringes, strict=True)
            ]
        ).transpose(2, 3, 0, 1)
        data = np.vecdot(outer.reshape(flat), self.means.reshape(flat)).transpose(1, 2, 0)
        solved = np.linalg.pinv(normal, 1e-3, hermitian=True) @ data[..., None]
        return SourceModel(gains, solved[..., 0].transpose(2, 0, 1))

    def own_gains(self, common: NDArray, free: Sequence[int], *, held: bool = True) -> SourceModel:
        """Let the free sources have gains of their own, drawn toward the common ones if `held`."""
        model, feeds = self.powers(common), np.arange(self.n_feeds)
        weights, means = self.weights[feeds, feeds], self.means[:, feeds, feeds]
        powers = model.coherency[:, feeds, feeds].real.clip(0)[..., None]
        gains = start = (common * np.sqrt(powers)).astype(np.complex64)
        for _ in range(_ROUNDS if held else 4 * _ROUNDS):
            outer, gains = gains[..., None] * gains[..., None, :].conj(), gains.copy()
            for source in free:
                residual = means[source] - weights * (outer * self.fringes[source][:, None]).sum(axis=0)
                own = gains[source]
                seen = (weights @ np.abs(own[..., None]) ** 2)[..., 0]
                seen = np.where(seen > 0, seen, np.inf)
                wanted = own - start[source] + (residual @ own[..., None])[..., 0] / seen
                variance = (np.abs(residual) ** 2).sum(axis=(1, 2)) / weights.sum(axis=(1, 2)).clip(1)
                chance = _CAUTION * variance * (1 / seen).sum(axis=1) * held
                size = (np.abs(wanted) ** 2).sum(axis=1)
                trust = np.maximum(size - chance, 0) / np.where(size > 0, size, 1)
                own += 0.6 * (start[source] + trust[:, None] * wanted - own)
            if np.array_equal(gains, start):
                return model
        return self.powers(np.where(powers > 0, gains / np.sqrt(np.where(powers > 0, powers, 1)), common))

    def suppression(self, model: SourceModel, source: int) -> float:
        """A source's eigenvalue over the greatest that is left in its direction, of whatever gains."""
        feeds = np.arange(self.n_feeds)
        parts = (self._outer(model.gains) * model.coherency[..., None, None])[:, feeds, feeds]
        weights, gains = self.weights[feeds, feeds], model.gains[source][..., None]
        residual = self.means[source, feeds, feeds] - weights * (parts * self.fringes[source][:, None]).sum(
            axis=0
        )
        before, after = (np.linalg.norm(matrix @ gains) for matrix in (weights * parts[source], residual))
        return float(before / max(after, 1e-6 * before))

    def per_cell(self, model: SourceModel, source: int) -> NDArray:
        """(cell, feed, feed) coherencies, which follow scintillation as far as it stands out from the noise."""
        coherency = np.tile(model.coherency[source], (len(self.cells), 1, 1))
        n_antennas = self.steering.shape[1]
        for feed, gains in enumerate(model.gains[source]):
            part = slice(feed * n_antennas, (feed + 1) * n_antennas)
            cells = Cells(
                self.cells.values[:, part, part], self.cells.present[:, part, part], self.cells.n_samples
            )
            powers = cells.on(self.baselines[part, part]).power_along(gains * self.steering[..., source]).real
            changes = (powers - np.average(powers, weights=cells.n_samples)) * (cells.n_samples > 0)
            seen = np.abs(gains) ** 2 @ self.weights[feed, feed] @ np.abs(gains) ** 2
            if (size := np.average(changes**2, weights=cells.n_samples) * seen) > 0:
                coherency[:, feed, feed] += changes * max(0, 1 - _CAUTION / cells.n_samples.mean() / size)
        return coherency
