"""Rules for the number of factors."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import compress
from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.growth import Batch, reweighted, with_factor
from lofarfa.factor.identify import freedom
from lofarfa.factor.low_rank import Candidate
from lofarfa.factor.rank import edge
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import members, power

ORDERS = ("bright", "lrt", "mdl")
_CONTRAST = 6.8  # per antenna, in units of the residual's variance; noise gives 4, a confused sky up to 6.5
_SHARE = 0.14  # of the sky's energy on the unmasked baselines; patches of the Galaxy give up to 0.12
_AMPLE_SHARE = 0.24  # enough without that contrast, which the few baselines of a compact array cannot give
_IF_EVEN = 0.75  # lowers the bar for a factor with the even amplitudes of a point source
_FEW_ANTENNAS = 24  # below this, a few sources together look like noise until all but one are fitted
_LOPSIDED = 1.5  # the residual's greatest eigenvalue over minus its least; noise gives 1
_BRIGHT_FALSE_ALARM = 1e-5  # that noise alone gives a bright factor


def grow_bright(batch: Batch, limits: NDArray, n_samples: NDArray) -> Iterator[Batch]:
    """The fits that end with the last factor to stand out from all that it leaves behind, by rank.

    `limits` and `n_samples` are indexed by the batch's places.
    """
    searches = {
        place: _BrightSearch(batch, index, int(limits[place]), float(n_samples[place]))
        for index, place in enumerate(batch.places.tolist())
    }
    by_rank = [batch]
    while True:
        active, exact = [searches[place] for place in batch.places.tolist()], batch.exact.tolist()
        room = [batch.rank < search.limit and not done for search, done in zip(active, exact, strict=True)]
        if not any(room):
            break
        candidates = batch.candidates()
        tried = [
            room[index] and search.tries(batch, candidates, index) for index, search in enumerate(active)
        ]
        if not any(tried):
            break
        grows = np.array(tried)
        wider = with_factor(members(batch, grows), candidates.column[grows])
        ratios = batch.fit.cost[grows] / np.maximum(wider.fit.cost, wider.floor)
        batch = reweighted(wider)
        for search, ratio, done in zip(
            compress(active, tried), ratios.tolist(), batch.exact.tolist(), strict=True
        ):
            search.settle(batch.rank, ratio, done)
        by_rank.append(batch)
    for rank in sorted({search.rank for search in searches.values()}):
        batch = by_rank[rank]
        yield members(batch, np.array([searches[place].rank == rank for place in batch.places.tolist()]))


class _BrightSearch:
    """One matrix's search for its last bright factor.

    Sources of like power hide each other, so it goes on past a dim factor for as long as the residual
    is lopsided towards positive eigenvalues, as sources make it and noise does not.
    """

    def __init__(self, batch: Batch, index: int, limit: int, n_samples: float) -> None:
        self.p, self.entries = batch.white.scale.shape[-1], int(batch.white.weights[index].sum())
        self.real, self.few = batch.white.data.dtype.kind == "f", self.p < _FEW_ANTENNAS
        # As many factors as samples would fit anything.
        self.limit = min(limit, int(n_samples + 1) // 2) if n_samples else limit
        self.n_samples = n_samples or inf
        self.variance = 1 / self.n_samples if batch.white.trusted[index] else 0.0
        self.rank, self.misses, self.last_ratio = 0, 0, 0.0

    def tries(self, batch: Batch, candidates: Candidate, index: int) -> bool:
        """Whether the next factor is worth fitting."""
        cost, column, few = float(batch.fit.cost[index]), candidates.column[index, :, 0], self.few
        # In units of one entry's variance, the cost is twice the degrees of freedom for real data.
        left = freedom(self.p, self.entries, batch.rank + 1, self.real) * (2 if self.real else 1)
        self.test = _BrightnessTest(cost, self.p - batch.rank, left, self.variance, self.n_samples, self.real)
        ratio = cost / max(cost - float(candidates.explained[index]), 1e-3 * cost)
        score, self.compactness = self.test.score(ratio), 1.0
        if _IF_EVEN < score < 3 and not few and self.entries < self.p * (self.p - 1):
            self.compactness = _compactness(batch.fit.residual[index], batch.white.weights[index], column)
        score *= self.compactness
        self.bright = score > 1 or (score > _IF_EVEN and not few and _is_even(column))
        lopsided = candidates.eigenvalue[index] > max(-_LOPSIDED * candidates.least[index], 0)
        hidden = lopsided and (self.misses < 1 or ratio > 0.97 * self.last_ratio)
        self.last_ratio = ratio
        return bool(self.bright or hidden or (few and self.misses < 4))

    def settle(self, rank: int, ratio: float, exact: bool) -> None:
        """Keep that factor or count it as a miss, now that it has divided the cost by this ratio."""
        bright = self.bright or exact or self.compactness * self.test.score(ratio) > 1
        if bright or (self.few and self.test.leaves_only_noise(ratio)):
            self.rank, self.misses = rank, 0
        else:
            self.misses += 1


class _BrightnessTest(NamedTuple):
    """Weighs one more factor by the ratio by which it divides the cost."""

    cost: float  # before the factor
    size: int  # the factor's free entries
    left: int  # degrees of freedom after it
    variance: float  # of one entry, from sample noise; 0 if unknown
    n_samples: float
    real: bool

    def score(self, ratio: float) -> float:
        """Above 1 for a bright factor. The bar is lower where the residual is sample noise, not sky."""
        noise = min(self.variance * self.left * ratio / self.cost, 1)
        of_noise, of_sky = self._noise_edge() * self.size / self.left, _CONTRAST * self.size / self.left
        bar = of_noise + (1 - noise) * max(min(of_sky, -log(1 - _AMPLE_SHARE)) - of_noise, 0)
        if self.size < _FEW_ANTENNAS:  # the residual's variance is itself uncertain
            bar += (12 if self.real else 6) / self.left
        bar = max(bar, -log(1 - _SHARE) * (1 - noise))
        return log(ratio) / bar

    def leaves_only_noise(self, ratio: float) -> bool:
        """Whether the factor beats the sample noise, and nothing after it does."""
        after, noise = self.cost / ratio, self.variance * self.left
        significant = self.cost - after > self.variance * self.size * self._noise_edge()
        return significant and self.left >= self.size and after < noise * (1 + 4 * sqrt(2 / self.left))

    def _noise_edge(self) -> float:
        """A contrast that noise all but never reaches: the rank test's, at the Marchenko–Pastur edge."""
        return (edge(self.size, _BRIGHT_FALSE_ALARM, real=self.real) + sqrt(self.size / self.n_samples)) ** 2


def _compactness(residual: NDArray, weights: NDArray, column: NDArray) -> float:
    """1 for a factor that is as strong on long baselines as on short ones; less for diffuse emission."""
    fitted = weights > 0
    far = _far_baselines(np.packbits(fitted).tobytes(), len(weights))
    share = power(column)
    strength = np.vdot(column, (far * residual).dot(column)).real / share.dot(far.dot(share))
    of_a_point = 0.75 + 0.25 * np.count_nonzero(fitted) / fitted.size  # a first estimate favours short ones
    return float(min(max(strength, 0) / (0.82 * of_a_point), 1) ** 4)


@lru_cache(4)
def _far_baselines(bits: bytes, p: int) -> NDArray:
    """The longer half of the unmasked baselines: their antennas share the fewest masked neighbours."""
    fitted = np.unpackbits(np.frombuffer(bits, np.uint8), count=p * p).reshape(p, p) > 0
    masked = (~fitted).astype(np.float32)
    masked /= np.sqrt(np.vecdot(masked, masked))
    overlap = masked.T.dot(masked)
    return (fitted & (overlap <= median(overlap[fitted]))).astype(np.float32)


def _is_even(column: NDArray) -> bool:
    """Whether all antennas see a factor alike, as they do a point source. Noise scores 0.5 here."""
    share = power(column)
    return bool(share.sum() ** 2 > 0.8 * len(share) * share.dot(share))
