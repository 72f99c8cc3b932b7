"""Point sources at known places: R_n[i, j] ≈ Σ_k C_k[feed i, feed j] h_ki h_kj* a_nki a_nkj*.

a is the steering vector, which is followed from cell to cell; C is the apparent coherency; h is the gain
toward the source. It leaves the common gain only as far as the data demand, since every free number also
takes a share of the noise and of the other sources with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import Cells, adjoint

_ROUNDS = 5
_PACE = 0.65  # of an antenna's own step, since all move at once
_RINGS = 12
_CAUTION = 3.0  # what is left of the sky is not white, so it mimics gains better than noise does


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
        weights = np.tensordot(share, cells.present, 1) * baselines
        self.weights = weights.reshape(shape).swapaxes(1, 2).copy()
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

    def _signatures(self, model: SourceModel) -> NDArray[np.complex64]:
        """(source, feed, antenna) h √C of the parallel hands."""
        powers = np.diagonal(model.coherency, axis1=1, axis2=2).real.clip(0)
        return (model.gains * np.sqrt(powers)[..., None]).astype(np.complex64)

    def _residual(self, signatures: NDArray, source: int) -> NDArray:
        """(feed, antenna, antenna) what the parallel hands leave, weighted and as phased to one source."""
        feeds = np.arange(self.n_feeds)
        outer = signatures[..., None] * signatures[..., None, :].conj()
        model = (outer * self.fringes[source][:, None]).sum(axis=0)
        return self.means[source, feeds, feeds] - self.weights[feeds, feeds] * model

    def _pull(self, signatures: NDArray, source: int) -> tuple[NDArray, NDArray, NDArray]:
        """(feed, antenna) gradient and curvature of a signature, and the (feed,) residual variance."""
        feeds, own = np.arange(self.n_feeds), signatures[source][..., None]
        residual, weights = self._residual(signatures, source), self.weights[feeds, feeds]
        squares = np.abs(residual) ** 2 / np.where(weights > 0, weights, 1)
        variance = squares.sum(axis=(1, 2)) / (weights > 0).sum(axis=(1, 2)).clip(1)
        return (residual @ own)[..., 0], (weights @ np.abs(own) ** 2)[..., 0], variance

    def weigh_by_length(self, gains: NDArray, lengths: NDArray) -> None:
        """Diffuse emission reaches past the mask. Weigh baselines by what is left at their (p, p) length."""
        squares = (np.abs(self._residual(self._signatures(self.powers(gains)), 0)) ** 2).sum(axis=0)
        counts = (self.weights.trace() ** 2).ravel()
        edges = np.quantile(lengths.ravel()[counts > 0], np.arange(1, _RINGS) / _RINGS)
        ring = np.searchsorted(edges, lengths)
        totals = np.bincount(ring.ravel(), counts)
        variances = np.bincount(ring.ravel(), squares.ravel()) / np.where(totals > 0, totals, np.inf)
        if (usual := np.median(variances)) > 0:
            weights = (usual / np.maximum(variances, usual))[ring].astype(np.float32)
            self.weights *= weights
            self.means *= weights

    def common_gains(self, gains: NDArray) -> NDArray:
        """Better (source, feed, antenna) gains that all sources share, from those that are bright."""
        signatures = self._signatures(self.powers(gains))
        powers = (np.abs(signatures) ** 2).sum(axis=(1, 2))
        bright = np.flatnonzero(powers > 0.2 * powers.max())
        for _ in range(_ROUNDS if len(bright) else 0):
            slope, curvature = np.zeros((2, *gains.shape[1:]), np.complex64)
            for source in bright:
                gradient, seen, _ = self._pull(signatures, source)
                slope += gradient * signatures[source].conj()
                curvature += seen * np.abs(signatures[source]) ** 2
            step = 1 + _PACE * slope / np.where(curvature != 0, curvature + 0.05 * curvature.mean(), 1)
            signatures, gains = signatures * step, gains * step
        return gains

    def own_gains(self, common: NDArray, free: Sequence[int], *, held: bool = True) -> SourceModel:
        """Let the free sources have gains of their own, drawn toward the common ones if `held`."""
        model = self.powers(common)
        start = self._signatures(model)
        signatures = start.copy()
        for _ in range(_ROUNDS if held else 4 * _ROUNDS):
            for source in free:
                gradient, seen, variance = self._pull(signatures, source)
                seen = np.where(seen > 0, seen, np.inf)
                wanted = signatures[source] - start[source] + gradient / seen
                chance = _CAUTION * variance * (1 / seen).sum(axis=1) * held
                size = (np.abs(wanted) ** 2).sum(axis=1)
                trust = np.maximum(size - chance, 0) / np.where(size > 0, size, 1)
                signatures[source] += _PACE * (start[source] + trust[:, None] * wanted - signatures[source])
            if np.array_equal(signatures, start):
                return model
        return self.powers(common * np.divide(signatures, start, out=np.ones_like(start), where=start != 0))

    def suppression(self, model: SourceModel, source: int) -> float:
        """A source's eigenvalue over the greatest that is left in its direction, of whatever gains."""
        signatures = self._signatures(model)
        gradient, seen, _ = self._pull(signatures, source)
        before, after = np.linalg.norm(seen * signatures[source]), np.linalg.norm(gradient)
        return float(before / max(after, 1e-6 * before)) if before else np.nan

    def per_cell(self, model: SourceModel, source: int) -> NDArray:
        """(cell, feed, feed) coherencies, which follow scintillation as far as it shows above the noise."""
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
