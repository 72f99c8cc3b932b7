"""Point sources at known places: R_n[i, j] ≈ Σ_k C_k[feed i, feed j] h_ki h_kj* a_nki a_nkj*.

a is the steering vector, which is followed from sample to sample; C is the apparent coherency; h is the gain
toward the source. It leaves the common gain only as far as the data demand, since every free number also
takes a share of the noise and of the other sources with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.stefcal import information, stefcal, unit
from lofarfa.factor.stacks import power, real_view
from lofarfa.rfi.samples import Samples
from lofarfa.sky.noise import fit_noise

_ROUNDS = 3
_STILL_RAD = 0.12  # a mean over this much phase loses 0.06% of a source on the longest baseline
_CAUTION = 3.0  # what is left of the sky is not white, so it mimics gains better than noise does


@dataclass(frozen=True, eq=False)
class SourceModel:
    """`gains` h is (source, feed, antenna) and `coherency` C is (source, feed, feed)."""

    gains: NDArray
    coherency: NDArray

    def factors(self, steering: NDArray, coherency: NDArray | None = None) -> tuple[NDArray, NDArray]:
        """(sample, input, source × feed) L and R, whose L Rᴴ is the sources.

        `steering` is (sample, antenna, source), and another `coherency` may differ from sample to sample.
        """
        n_feeds, coherency = self.gains.shape[1], self.coherency if coherency is None else coherency
        vectors = self.gains.transpose(1, 2, 0) * steering[:, None]
        left = vectors[..., None] * np.moveaxis(coherency, -2, -3)[..., None, :, :]
        right = vectors[..., None] * np.eye(n_feeds)[:, None, None]
        shape = len(steering), n_feeds * steering.shape[1], -1
        return left.reshape(shape), right.reshape(shape)

    def __getitem__(self, sources: slice) -> "SourceModel":
        return SourceModel(self.gains[sources], self.coherency[sources])

    @property
    def signatures(self) -> NDArray[np.complex64]:
        """(source, feed, antenna) h √C of the parallel hands."""
        powers = self.coherency.diagonal(0, 1, 2).real.clip(0)
        return (self.gains * np.sqrt(powers)[..., None]).astype(np.complex64)


def _still_runs(steering: NDArray) -> list[slice]:
    """Runs of (sample, antenna, source) vectors over which no fringe turns enough to matter."""
    steps_rad = np.ptp(np.angle(steering[1:] * steering[:-1].conj()), axis=1).max(axis=1)
    numbers = np.cumsum(np.append(0, steps_rad)) // _STILL_RAD
    return [slice(*run) for run in pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1), len(steering)])]


class SourceFit:
    """Least squares over samples, through the mean of the data as phased to each source.

    Parameters
    ----------
    steering : (sample, antenna, source)
    baselines : (input, input) bool, those to fit
    steady : (input, input) a model of the other sky, which is the same in all samples
    """

    def __init__(
        self, samples: Samples, steering: NDArray, baselines: NDArray, steady: NDArray | float = 0
    ) -> None:
        _, n_antennas, n_sources = steering.shape
        self.samples, self.steering, self.baselines = samples, steering, baselines
        self.n_feeds = n_feeds = samples.values.shape[1] // n_antennas
        self.feeds, shape = np.arange(n_feeds), (n_feeds, n_antennas, n_feeds, n_antennas)
        share = (samples.n_samples / samples.n_samples.sum()).astype(np.float32)
        # Both are (feed, feed, antenna, antenna). The means are weighted, and have the source in front.
        weights = samples.total(share) * baselines
        self.weights = weights.reshape(shape).swapaxes(1, 2).copy()
        self.means = np.zeros((n_sources, *self.weights.shape), np.complex64)
        runs, flat, other = _still_runs(steering), real_view(samples.values), steady * weights
        vectors = np.stack([unit(np.tensordot(share[run], steering[run], 1)).T for run in runs], axis=1)
        for run, own in zip(runs, vectors.swapaxes(0, 1), strict=True):
            total = (share[run] @ flat[run]).view(np.complex64).reshape(weights.shape)
            total -= share[run].sum() * other
            phases = own.conj()[:, :, None] * own[:, None]
            self.means += phases[:, None, None] * np.ascontiguousarray(total.reshape(shape).swapaxes(1, 2))
        self.means *= self.weights > 0
        share = np.array([share[run].sum() for run in runs])
        relative = vectors[None] * vectors[:, None].conj()
        #: (source, other, antenna, antenna) how the other source looks in this one's mean
        self.fringes = (relative.swapaxes(2, 3) * share) @ relative.conj()

    def powers(self, gains: NDArray) -> SourceModel:
        """The coherencies that go with (source, feed, antenna) gains."""
        single = gains.astype(np.complex64)
        outer = single[:, :, None, :, None] * single[:, None, :, None, :].conj()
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

    @property
    def _parallel_weights(self) -> NDArray:
        return self.weights[self.feeds, self.feeds]

    def _residual(self, signatures: NDArray, source: int) -> NDArray:
        """(feed, antenna, antenna) what the parallel hands leave, weighted and as phased to one source."""
        outer = signatures[..., None] * signatures[..., None, :].conj()
        model = (outer * self.fringes[source][:, None]).sum(axis=0)
        return self.means[source, self.feeds, self.feeds] - self._parallel_weights * model

    def weigh_by_noise(self, gains: NDArray, positions_m: NDArray) -> None:
        """Diffuse emission reaches past the mask. Weigh the baselines by the noise model of what is left."""
        weights = self._parallel_weights
        residual = self._residual(self.powers(gains).signatures, 0) / np.where(weights > 0, weights, 1)
        variance = fit_noise(residual, weights, positions_m, np.inf).variance.mean(axis=0)
        relative = np.minimum(np.median(variance) / variance, 1).astype(np.float32)
        self.weights *= relative
        self.means *= relative

    def common_gains(self, gains: NDArray) -> NDArray:
        """Better (source, feed, antenna) gains that all sources share."""
        for _ in range(_ROUNDS - 1):
            fluxes = self.powers(gains).coherency.diagonal(0, 1, 2).real.clip(0).astype(np.float32)
            cross = np.einsum("sf,sfij->fij", fluxes, self.means[:, self.feeds, self.feeds])
            model = np.einsum("sf,kf,skij->fij", fluxes, fluxes, self.fringes.real, optimize=True)
            shared = stefcal(cross, self._parallel_weights * model, gains[0].astype(np.complex64), steps=4)
            gains = np.broadcast_to(shared * (gains[0] != 0), gains.shape)
        return gains

    def own_gains(self, common: NDArray, free: Sequence[int], *, held: bool = True) -> SourceModel:
        """Let the free sources have gains of their own, drawn toward the common ones if `held`."""
        model, weights = self.powers(common), self._parallel_weights
        start, signatures = model.signatures, model.signatures
        for _ in range(_ROUNDS if held else 4 * _ROUNDS):
            for source in free:
                own, residual = signatures[source], self._residual(signatures, source)
                alone = residual + weights * (own[..., None] * own[..., None, :].conj())
                solved = stefcal(alone, weights, own, steps=4)
                # The Wiener estimate of the departure from the common gains, whose size the data tell.
                squares = power(residual) / np.where(weights > 0, weights, 1)
                variance = squares.sum(axis=(1, 2)) / (weights > 0).sum(axis=(1, 2)).clip(1)
                seen = information(weights, own)
                chance = _CAUTION * held * variance * (1 / np.where(seen > 0, seen, np.inf)).sum(axis=1)
                size = power(solved - start[source]).sum(axis=1)
                trust = np.maximum(size - chance, 0) / np.where(size > 0, size, 1)
                signatures[source] = start[source] + trust[:, None] * (solved - start[source])
            if np.array_equal(signatures, start):
                return model
        return self.powers(common * np.divide(signatures, start, out=np.ones_like(start), where=start != 0))

    def suppression(self, model: SourceModel, source: int) -> float:
        """A source's eigenvalue over the greatest that is left in its direction, of whatever gains."""
        own = model.signatures[source]
        before = np.linalg.norm(information(self._parallel_weights, own) * own)
        after = np.linalg.norm(np.matvec(self._residual(model.signatures, source), own))
        return float(before / max(after, 1e-6 * before)) if before else np.nan

    @cached_property
    def _parallel_samples(self) -> list[Samples]:
        """Each feed's, on the baselines to fit."""
        whole, count = self.samples, self.steering.shape[1]
        parts = [
            np.s_[..., feed * count : (feed + 1) * count, feed * count : (feed + 1) * count]
            for feed in self.feeds
        ]
        return [
            Samples(whole.values[part], whole.present[part], whole.n_samples).on(
                self.baselines[part].astype(np.float32)
            )
            for part in parts
        ]

    def per_sample(self, model: SourceModel, source: int) -> NDArray:
        """(sample, feed, feed) coherencies, which follow scintillation as far as it shows above the noise."""
        coherency = np.tile(model.coherency[source], (len(self.samples), 1, 1))
        for feed, (gains, samples) in enumerate(
            zip(model.gains[source], self._parallel_samples, strict=True)
        ):
            vectors = (gains * self.steering[..., source]).astype(np.complex64)
            along = np.vecdot(vectors, np.matvec(samples.values, vectors)).real
            seen = np.broadcast_to(samples.present @ power(gains) @ power(gains), len(samples))
            powers = along / np.where(seen > 0, seen, np.inf)
            changes = (powers - np.average(powers, weights=samples.n_samples)) * (seen > 0)
            if (size := np.average(changes**2 * seen, weights=samples.n_samples)) > 0:
                coherency[:, feed, feed] += changes * max(0, 1 - _CAUTION / samples.n_samples.mean() / size)
        return coherency
