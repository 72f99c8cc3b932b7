"""What changes in one subband: its matrices less the bright sources, the steady sky and strong bursts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.low_rank import fit_low_rank, next_factor
from lofarfa.factor.rank import edge, eigenvalue_threshold
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import adjoint, diagonal, energy, power
from lofarfa.factor.whitening import balance, whiten
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.wavefront import Wavefront, best_plane_wave
from lofarfa.transients.steady import SteadyModel, beam_sigma, drift_time_s, take_off_sources

_BURST_FALSE_ALARM = 1e-6  # that noise gives one sample a factor
_LOPSIDED = 1.5  # added power gives one eigenvalue; the noise of a strong steady source gives a pair, ±
_MOST_NULLED = 1 / 4  # of the antennas
_NULLED_OVER_NOISE = (
    3  # a source this far past the edge of the noise flickers through the errors of the gains
)
_PIECE = 0.1  # of the drift time: so long one null covers a source
_MANY_ANTENNAS = 128  # with more, a null costs under 1% of the SNR
_STEPS = 8  # between samples, which show the noise
_MEAN_MODULUS = np.sqrt(np.pi) / 2  # of complex noise of variance 1
_MOST_DISAGREEMENT = 1.5  # between an input's autocorrelation and its noise
_LEAST_MATCH = 0.5  # of a signature with a plane wave; gains that are 45° off leave more
SAME_PLACE = 2.0  # times `beam_sigma`: about the beam's width


@dataclass(frozen=True, eq=False)
class Burst:
    """A factor that comes and goes, strong enough to pass the rank test in one sample.

    Attributes
    ----------
    vector : (antenna,) of unit length
    snr : (time,) its eigenvalue over the noise of one baseline, with the steady part taken off
    wave : the plane wave that matches it best
    """

    vector: NDArray[np.complex64]
    snr: NDArray[np.float32]
    wave: Wavefront

    @property
    def is_stray(self) -> bool:
        """Whether it is no plane wave."""
        return self.wave.match < _LEAST_MATCH


@dataclass(frozen=True, eq=False)
class Target:
    """What is to be left in the data: all from an ICRS direction, and with `strays` every such burst."""

    direction: NDArray[np.float64]
    strays: bool = False


@dataclass(frozen=True, eq=False)
class Feed:
    """The residual of one parallel hand, in units in which a baseline's noise has variance 1.

    Attributes
    ----------
    values : (time, p, p) C⁻¹x, without the bright sources and `bursts`
    present : (time or 1, p, p)
    steady : (p, p) the mean correlation coefficients, without the bright sources
    whole : (p, p) the same with them: the covariance that sets the noise, less the identity
    factors : (p,) what took the data there: R_ij became f_i R_ij f_j*
    response : (p,) a source of amount 1 adds w_i a_i a_j* w_j; w has a mean square of 1
    unit : what that amount is in the units of the calibrated data
    source_snr : (time, source) like `Burst.snr`, for each of the bright sources
    source_means : (source,) the steady part, in the same units
    strong : (source,) those whose every change is to be nulled
    bursts, kept : those that were subtracted, and those that were left in because they are the target
    """

    values: NDArray[np.complex64]
    present: NDArray[np.float32]
    steady: NDArray[np.complex64]
    whole: NDArray[np.complex64]
    factors: NDArray[np.complex64]
    response: NDArray[np.float32]
    unit: float
    source_snr: NDArray[np.float32]
    source_means: NDArray[np.float32]
    strong: NDArray[np.bool_]
    bursts: list[Burst]
    kept: list[Burst]


@dataclass(frozen=True, eq=False)
class Residual:
    """One channel of a block.

    Attributes
    ----------
    feeds : by the feed's number; only those with data and gains
    sources : the bright ones that are up, with their (time, source, 3) `sources_enu`
    wavefronts : (time, antenna, source) of those
    """

    block: Block
    channel: int
    model: SteadyModel
    feeds: dict[int, Feed]
    sources: tuple[catalogue.Source, ...]
    sources_enu: NDArray[np.float64]
    wavefronts: NDArray[np.complex64]

    @property
    def frequency_hz(self) -> float:
        return float(self.block.frequencies_hz[self.channel])

    @property
    def n_samples(self) -> float:
        """Of a full sample."""
        return float(self.block.n_samples[:, self.channel].max())

    @cached_property
    def mask(self) -> tuple[NDArray[np.bool_], float]:
        """The short baselines, which see the Galaxy, and their greatest length in wavelengths."""
        return choose_mask(self.block.array.enu_m, self.frequency_hz)

    def pieces(self, first: int, stop: int) -> Iterator[slice]:
        """Spans of these times over which one set of nulls serves."""
        times_s = self.block.times_s[first:stop]
        count = int(np.ptp(times_s) / (_PIECE * drift_time_s(self.block.array, self.frequency_hz))) + 1
        edges = np.unique(first + np.arange(count + 1) * len(times_s) // count)
        return (slice(*pair) for pair in pairwise(edges.tolist()))

    def nulled(self, feed: Feed, times: slice) -> NDArray[np.complex64]:
        """(p, k) the strong sources, and the bursts that are on at these times."""
        sources = self.wavefronts[(times.start + times.stop) // 2][:, feed.strong] * feed.response[:, None]
        if len(sources) > _MANY_ANTENNAS:  # the steady sky's fit holds a source's wander at other times too
            drift = (self.wavefronts[-1] - self.wavefronts[0])[:, feed.strong] * feed.response[:, None]
            sources = np.hstack([sources, drift / (np.abs(drift).mean(axis=0) + 1e-6)])
        least = np.sqrt(len(sources))  # a weaker factor is lost in the noise
        bursts = [burst.vector for burst in feed.bursts if np.abs(burst.snr[times]).max() > least]
        return np.column_stack([sources, *bursts])

    def weighting(self, feed: Feed, least: float = 0.0) -> "Weighting":
        """W = R⁻¹, but for eigenvalues of R that are within `least`, or within its noise, of 1."""
        steady = feed.whole
        if feed.kept:  # the target is no part of the noise
            away = projector(np.column_stack([burst.vector for burst in feed.kept]))
            steady = away @ steady @ away
        values, vectors = np.linalg.eigh(steady)
        noise = 2 * np.sqrt(len(values) / self.block.n_samples[:, self.channel].sum())
        # Gaps, or autocorrelations that stand in, can make a matrix that no signal could have.
        is_possible = 1 + values[0] > 0.02 * abs(1 + values[len(values) // 2])
        chosen = (np.abs(values) if is_possible else values) > max(least, noise)
        return Weighting(vectors[:, chosen], vectors[:, chosen] * (values[chosen] / (1 + values[chosen])))


@dataclass(frozen=True, eq=False)
class Weighting:
    """W = I − dual columnsᴴ, of (p, k) each.

    With W = R⁻¹, W ΔR W is the likelihood's score, and aᴴ W ΔR W a the matched filter for the signature a.
    """

    columns: NDArray[np.complex64]
    dual: NDArray[np.complex64]

    @property
    def matrix(self) -> NDArray[np.complex64]:
        return np.eye(len(self.columns), dtype=np.complex64) - self.dual @ adjoint(self.columns)

    def with_nulls(self, nulled: NDArray) -> "Weighting":
        """Once infinite power comes from each of (p, k) signatures."""
        seen = nulled - self.dual @ (adjoint(self.columns) @ nulled)
        dual = seen @ np.linalg.pinv(adjoint(nulled) @ seen, 1e-4, hermitian=True)
        return Weighting(np.hstack([self.columns, seen]), np.hstack([self.dual, dual]))

    def half_change(self, matrices: NDArray) -> NDArray[np.complex64]:
        """(n, p, p) H with W M W = M − H − Hᴴ, in O(p²k)."""
        rows = matrices.reshape(-1, len(self.columns))
        half = (rows @ self.columns).reshape(*matrices.shape[:2], self.columns.shape[1])
        half -= (0.5 * self.dual) @ (adjoint(self.columns) @ half)
        return (half.reshape(len(rows), self.dual.shape[1]) @ adjoint(self.dual)).reshape(matrices.shape)


def projector(columns: NDArray) -> NDArray[np.complex64]:
    """(p, p) away from (p, k) columns."""
    return Weighting(columns[:, :0], columns[:, :0]).with_nulls(columns).matrix


def residual_of(block: Block, channel: int, gains: NDArray, target: Target | None = None) -> Residual | None:
    """Take the steady sky off a channel, given (feed, antenna) gains. None if there is nothing to compare.

    The `target` is left in, however strong.
    """
    array, frequency_hz = block.array, float(block.frequencies_hz[channel])
    rows = block.covariance[:, channel, : block.n_parallel, :: max(len(array) // 12, 1)]  # some show enough
    filled = np.isfinite(rows).sum(axis=-1).max(axis=(1, 2))
    n_samples = block.n_samples[:, channel] * (filled > 1)
    if np.count_nonzero(n_samples) < 2:
        return None
    to_enu, middle = array.icrs_to_enu(block.times_s), len(block.times_s) // 2
    reach = SAME_PLACE * beam_sigma(array, frequency_hz)
    directions = catalogue.directions(block.times_s[middle])
    chosen = (directions @ to_enu[[0, -1], 2].T).max(axis=1) > 0
    if target:
        target_enu = to_enu[middle] @ target.direction
        chosen &= np.linalg.norm((directions @ to_enu[middle].T - target_enu)[:, :2], axis=1) > reach / 2
    sources_enu = directions[chosen] @ to_enu.mT
    wavefronts = frames.turns_to_phasors(
        array.enu_m @ sources_enu.mT * (frequency_hz / frames.SPEED_OF_LIGHT)
    )
    sources = tuple(source for source, up in zip(catalogue.SOURCES, chosen, strict=True) if up)
    model = SteadyModel.of(block.times_s, n_samples, array, frequency_hz)
    residual = Residual(block, channel, model, {}, sources, sources_enu, wavefronts)
    for hand, number in enumerate(feeds(block.polarisations[: block.n_parallel])[:, 0].tolist()):
        if feed := _feed(residual, block.covariance[:, channel, hand], gains[number], n_samples, target):
            residual.feeds[number] = feed
    return residual if residual.feeds else None


def scaled(covariance: NDArray, rows: NDArray, columns: NDArray, weights: NDArray) -> tuple[NDArray, NDArray]:
    """(time, p, p) R_ij r_i c_j*, zero where missing, and `present` as `SteadyModel` takes it."""
    values = np.multiply(
        covariance, np.outer(rows, columns.conj()).astype(np.complex64), dtype=np.complex64, casting="unsafe"
    )
    values[weights == 0] = 0
    ever = np.isnan(values.sum(axis=0))
    if np.isnan(values[:, ever][weights > 0]).all():
        values[:, ever] = 0
        return values, (~ever[None]).astype(np.float32)
    missing = np.isnan(values) | (weights == 0)[:, None, None]
    np.copyto(values, 0, where=missing)
    return values, (~missing).astype(np.float32)


def _feed(
    residual: Residual, covariance: NDArray, gains: NDArray, n_samples: NDArray, target: Target | None
) -> Feed | None:
    model = residual.model
    with np.errstate(invalid="ignore"):
        sizes = 1 / _noise_amplitudes(covariance, n_samples)
        sizes[~np.isfinite(gains) | (gains == 0)] = np.nan
        factors, used = sizes * np.abs(gains) / gains, np.isfinite(sizes)
    if used.sum() < 4:
        return None
    values, present = scaled(covariance, factors, factors, model.weights)
    diagonal(values)[...] = diagonal(present)[...] = 0
    sizes = np.nan_to_num(sizes * np.abs(gains))
    unit = 1 / float(np.mean(sizes[used] ** 2))
    response = (sizes * np.sqrt(unit)).astype(np.float32)

    whole = model.mean(values, present) * np.float32(n_samples.max() ** -0.5)
    signatures = residual.wavefronts * response[:, None]
    amounts = np.zeros((len(values), 0), np.float32)
    if residual.sources:
        amounts = take_off_sources(values, present, signatures) * used.sum()
    usual = np.median(amounts[n_samples > 0], axis=0).clip(0)
    strong = usual > _NULLED_OVER_NOISE * 2 * np.sqrt(used.sum())
    steady = model.take_off(values, present) * np.float32(n_samples.max() ** -0.5)
    factors = factors.astype(np.complex64)
    feed = Feed(
        values,
        present,
        steady,
        whole,
        factors,
        response,
        unit,
        model.precision @ amounts,
        usual,
        strong,
        [],
        [],
    )
    _take_off_bursts(residual, feed, target)
    return feed


def _noise_amplitudes(covariance: NDArray, n_samples: NDArray) -> NDArray[np.float64]:
    """(p,) b with which the noise of R_ij is b_i b_j, for the usual number of samples; NaN without data.

    The autocorrelations give it, if the steps between samples or the sky agree with them. Else the steps do.
    """
    times = np.flatnonzero(n_samples)
    pairs = np.arange(len(times) - 1)[:: max(len(times) // _STEPS, 1)]
    first, second = times[pairs], times[pairs + 1]
    steps = np.abs(covariance[second] - covariance[first])
    steps /= np.sqrt(n_samples.max() * (1 / n_samples[first] + 1 / n_samples[second]))[:, None, None]
    diagonal(steps)[...] = np.nan
    steps = steps[
        np.argsort(np.nansum(steps, axis=(1, 2)) / (steps > 0).sum(axis=(1, 2)))[: (len(steps) + 1) // 2]
    ]
    counts = np.isfinite(steps).sum(axis=0)  # of the quieter half, which holds no bursts
    sizes = np.nan_to_num(np.nansum(steps, axis=0) / counts / _MEAN_MODULUS)
    present = (sizes > 0).astype(np.float32)
    used, autos = present.any(axis=1), median(covariance[first].diagonal(0, 1, 2).real).astype(float)
    amplitudes = np.sqrt(np.where(autos > 0, autos, np.nan) / np.sqrt(n_samples.max()))
    ratios = sizes / np.outer(amplitudes, amplitudes)
    rows = np.where(present > 0, ratios, 0).sum(axis=1)[used] / present.sum(axis=1)[used]
    agree = (np.abs(np.log(rows)) < np.log(_MOST_DISAGREEMENT)).all()
    if not (agree or whiten(covariance[times[len(times) // 2]]).trusted):  # bursts may fill every step
        amplitudes = balance(sizes, present)
    return np.where(used, amplitudes, np.nan)


def _is_target(residual: Residual, burst: Burst, target: Target) -> bool:
    block = residual.block
    offset = burst.wave.enu - block.array.icrs_to_enu(block.times_s.mean()) @ target.direction
    is_near = np.linalg.norm(offset[:2]) < SAME_PLACE * beam_sigma(block.array, residual.frequency_hz)
    return target.strays if burst.is_stray else bool(is_near)


def _take_off_bursts(residual: Residual, feed: Feed, target: Target | None) -> None:
    """Move factors that pass the rank test from `feed.values` into `feed.bursts`, the strongest first.

    The sidelobes of what is weaker stay in the noise. The steady sky's fit is linear, so what it took from
    a burst lies along the burst's own signature, and goes with it.
    """
    values, array = feed.values, residual.block.array
    present = np.broadcast_to(feed.present, values.shape)
    entries, variances = energy(feed.present).clip(1), residual.model.precision.diagonal().clip(1e-6)
    n_used = np.count_nonzero(feed.response)
    least_energy = entries + n_used * edge(float(n_used), _BURST_FALSE_ALARM) ** 2  # what such a factor adds
    unexplained, energies = np.ones(len(values), bool), energy(values) / variances
    while len(feed.bursts) + len(feed.kept) < _MOST_NULLED * n_used:
        time = int(np.argmax((energies - least_energy) * unexplained))
        if not (unexplained[time] and energies[time] > np.broadcast_to(least_energy, len(values))[time]):
            break
        known = [burst.vector for burst in feed.bursts + feed.kept]
        away = projector(np.column_stack([residual.nulled(feed, slice(time, time + 1)), *known]))
        matrix = (away @ values[time] @ away) * present[time]
        candidate = next_factor(matrix, present[time])
        top, least = float(candidate.eigenvalue), float(candidate.least)
        threshold = float(eigenvalue_threshold(present[time], variances[time], _BURST_FALSE_ALARM))
        if max(top, -least) < max(threshold, _LOPSIDED * min(top, -least)):
            unexplained[time] = False
            continue
        if -least > top:
            candidate = next_factor(matrix := -matrix, present[time])
        # The fit takes the sample as it is, since the nulls would bend the signature of a source.
        own = values[time] if top > -least else -values[time]
        column = fit_low_rank(own, present[time], candidate.column).loadings[:, 0]
        if power(away @ column).sum() < power(column).sum() / 2:
            column = candidate.column[:, 0]
        vector = column / np.linalg.norm(column)
        wave = best_plane_wave(vector * (feed.response > 0), array.enu_m, residual.frequency_hz)
        burst = Burst(vector, np.zeros(len(values), np.float32), wave)
        (feed.kept if target and _is_target(residual, burst, target) else feed.bursts).append(burst)
        _fit_again(residual, feed)
        energies = energy(values) / variances
    for burst in feed.kept:
        values += burst.snr[:, None, None] * np.outer(burst.vector, burst.vector.conj()) * feed.present


def _fit_again(residual: Residual, feed: Feed) -> None:
    """The bursts and the sources together, since each source's first fit took up the bursts' sidelobes."""
    bursts, count = feed.bursts + feed.kept, len(residual.sources)
    vectors = np.column_stack([burst.vector for burst in bursts])
    sources = residual.wavefronts * (feed.response / np.linalg.norm(feed.response))[:, None]
    signatures = np.concatenate([sources, np.broadcast_to(vectors, (len(sources), *vectors.shape))], axis=-1)
    amounts = take_off_sources(feed.values, feed.present, signatures)
    feed.source_snr[...] += amounts[:, :count]
    for burst, more in zip(bursts, amounts[:, count:].T, strict=True):
        burst.snr[...] += more
