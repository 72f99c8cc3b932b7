"""One subband over some seconds: its matrices, their quiet level, and its steady factors and gains."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.blocks import solve
from lofarfa.calibration.records import usable_gains
from lofarfa.factor.excess import Cells, fit_excess, quiet_cells, refine
from lofarfa.factor.least_squares import balance
from lofarfa.factor.rotation import by_feed, share_in
from lofarfa.rfi.tracking import ground_fixed_factors
from lofarfa.settings.common import FitSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.separate import Separation, separate
from lofarfa.sky.wavefront import Wavefront

_CONFUSION = 0.003  # what faint sources add to a dipole pair's cross-correlation, over the noise
_PARTNER = 0.1  # a source whose second polarisation is weaker than this is one factor
_FAIR_PHASES, _GOOD_PHASES = 0.4, 0.93  # the match of the best calibrator
_MOST_FOR_LIKELIHOOD = 128  # antennas; beyond, holding Ψ positive takes seconds
_MOST_PASSES = 4
_LEAST_TIMES = 6  # to tell what turns with the ground


def layouts(block: Block) -> list[NDArray[np.intp]]:
    """Which polarisations make up each matrix: all four together, or else each parallel hand alone."""
    if len(block.polarisations) == 4 and np.isfinite(block.covariance[:, :, 2:]).any():
        return [np.array([[0, 2], [3, 1]])]
    return [np.array([[hand]]) for hand in range(block.n_parallel)]


def joined(covariance: NDArray, layout: NDArray) -> NDArray[np.complex64]:
    """(..., polarisation, antenna, antenna) to (..., input, input)."""
    count = covariance.shape[-1]
    whole = np.empty((*covariance.shape[:-3], len(layout), count, len(layout), count), np.complex64)
    for (row, column), hand in np.ndenumerate(layout):
        whole[..., row, :, column, :] = covariance[..., hand, :, :]
    return whole.reshape(*whole.shape[:-4], len(layout) * count, -1)


def phase_corrections(gains: NDArray) -> NDArray:
    """What takes out their phases alone; zero where the gain is."""
    return np.exp(-1j * np.angle(gains)) * (gains != 0)


class Subband:
    """The cells of `block` come first, by time and then channel; `nearby` blocks only add to the sky.

    All is in units of `scale`, the (input,) amplitude of the noise. `prior` is the (feed, antenna) gain that
    a table or an earlier stage claims.

    Attributes
    ----------
    places : (own cell, 2) time and channel in the block. Cells without data are left out
    times_s, frequencies_hz : (cell,). `time_s` and `frequency_hz` are those of the reference
    reference : the mean of the cells, without what varies
    bursts : (cell,) whether it holds more than the quietest. `is_still` if no cell differs at all
    steady : (input, factor) the bright factors of the reference
    ground : (cell, input, factor) what turns with the ground, in an array that tracks
    """

    def __init__(
        self,
        block: Block,
        layout: NDArray,
        settings: FitSettings,
        nearby: Sequence[Block] = (),
        prior: NDArray | None = None,
    ) -> None:
        self.block, self.array, self.layout, self.prior = block, block.array, layout, prior
        self.n_feeds, self.feeds = len(layout), feeds(block.polarisations)[layout.diagonal(), 0]
        self.tracks = block.phase_centre is not None
        self._gather([block, *nearby])
        if not len(self.places):
            return
        count = len(self.array)
        present = self.cells.present.any(axis=0)
        self.used = np.asarray(present.any(axis=0))
        either = np.asarray(present.reshape(self.n_feeds, count, self.n_feeds, count).any(axis=(0, 2)))
        mask, self.mask_wavelengths = choose_mask(
            self.array.enu_m, float(block.frequencies_hz.mean()), settings.mask, settings.factors, either
        )
        self.long = np.tile(~mask, (self.n_feeds, self.n_feeds))
        self.ground = self._find_ground()
        self._find_reference()
        self.separations = self._separate(settings)
        self.steady = self._joined_factors()
        self._scale_to_noise()

    def _gather(self, blocks: Sequence[Block]) -> None:
        size = self.n_feeds * len(self.array)
        parts = [joined(block.covariance, self.layout).reshape(-1, size, size) for block in blocks]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        autos = np.diagonal(values, axis1=1, axis2=2).real.copy()
        present = np.isfinite(values)
        present[:, np.arange(size), np.arange(size)] = False
        values[~present] = 0
        n_samples = np.concatenate([block.n_samples.ravel() for block in blocks])
        filled = present.any(axis=(1, 2)) & (n_samples > 0)
        self.places = np.argwhere(filled[: len(parts[0])].reshape(self.block.n_samples.shape))
        times_s = np.concatenate([np.repeat(b.times_s, len(b.frequencies_hz)) for b in blocks])
        frequencies_hz = np.concatenate([np.tile(b.frequencies_hz, len(b.times_s)) for b in blocks])
        self.times_s, self.frequencies_hz = times_s[filled], frequencies_hz[filled]
        cells = Cells(values, present.astype(np.float32), n_samples)
        self.cells, self.autos = (cells, autos) if filled.all() else (cells[filled], autos[filled])
        if not len(self.places):
            return
        self.autos[~(self.autos > 0)] = np.nan
        low = np.sort(self.autos, axis=0)[np.isfinite(self.autos).sum(axis=0) // 4, np.arange(size)]
        used = present.any(axis=(0, 1))
        self.has_autos = bool(np.isfinite(low[used]).all())
        self.scale = np.ones(size)
        if self.has_autos:
            self._rescale(np.sqrt(np.where(used, low, 1)))
        else:
            by_size = np.argsort(np.abs(self.cells.values).sum(axis=(1, 2)))
            self._rescale(self._noise_of(self.cells[[by_size[len(by_size) // 4]]]))

    def _noise_of(self, residual: Cells) -> NDArray:
        """(input,) amplitudes of the noise, from a cell that holds little else."""
        level = np.hypot(residual.n_samples[0] ** -0.5, _CONFUSION * (not self.tracks))
        return balance(residual.values[0].astype(complex), residual.present[0]) / np.sqrt(level)

    def _rescale(self, by: NDArray) -> None:
        self.scale = self.scale * by
        self.cells.values[...] *= np.outer(1 / by, 1 / by).astype(np.float32)
        self.autos = self.autos / by**2

    def least_rms(self, cells: Cells) -> NDArray:
        """(cell,) the noise that the number of samples guarantees. Without autocorrelations it is a guess."""
        return (0.9 if self.has_autos else 0.3) / np.sqrt(cells.n_samples)

    def _find_ground(self) -> NDArray:
        times_s, number = np.unique(self.times_s, return_inverse=True)
        if self.block.phase_centre is None or len(times_s) < _LEAST_TIMES:
            return np.zeros((*self.autos.shape, 0), np.complex64)
        offsets_m = self.array.icrs_m(times_s) - self.array.icrs_m(times_s.mean())
        turns = frames.steering(offsets_m, self.frequencies_hz.mean(), -self.block.phase_centre[None])[..., 0]
        turns = np.tile(turns, self.n_feeds)
        ground = turns[number, :, None] * ground_fixed_factors(self.cells.grouped(number), turns)
        # What some cells lack is a burst, and is better measured against those.
        if ground.size and np.quantile(self.cells.power_along(ground[..., 0]).real, 0.2) < 0.4:
            return ground[..., :0]
        return ground

    def _find_reference(self) -> None:
        cells = self.cells.without(self.ground)
        least_rms = self.least_rms(cells)
        quiet, self.is_still = quiet_cells(cells, least_rms)
        self.reference = cells.mean(quiet)
        varying = self.ground[..., :0]
        for _ in range(0 if self.is_still else _MOST_PASSES):
            excess = fit_excess(cells.minus(self.reference), least_rms, self.reference)
            none_is_quiet = excess.ranks[quiet].all()
            quiet |= (excess.ranks <= 2) & (excess.rms < 2 * least_rms)
            varying = excess.loadings
            self.reference = cells.without(varying).mean(quiet)
            if not none_is_quiet:  # else something moves through all cells, and leaves the mean by degrees
                break
        self.bursts = np.asarray(varying.any(axis=(1, 2)))
        weights = cells.n_samples * quiet
        self.time_s = float(np.average(self.times_s, weights=weights))
        self.frequency_hz = float(np.average(self.frequencies_hz, weights=weights))
        autos = self.autos - sum((np.abs(part) ** 2).sum(axis=2) for part in (varying, self.ground))
        weights = weights[:, None] * np.isfinite(autos)
        with np.errstate(invalid="ignore"):
            self.reference_autos = (np.nan_to_num(autos) * weights).sum(axis=0) / weights.sum(axis=0)

    def reference_block(self) -> Block:
        """The reference's parallel hands, as the other stages take them."""
        count = len(self.array)
        whole = np.where(self.reference.present[0] > 0, self.reference.values[0], np.nan)
        np.fill_diagonal(whole, self.reference_autos)
        hands = np.arange(self.n_feeds)
        return replace(
            self.block,
            covariance=whole.reshape(self.n_feeds, count, self.n_feeds, count)[hands, :, hands][None, None],
            weights=np.ones((1, 1, 1, 1, 1)),
            n_samples=self.reference.n_samples[None],
            times_s=np.array([self.time_s]),
            durations_s=self.block.durations_s.sum()[None],
            frequencies_hz=np.array([self.frequency_hz]),
            channels_per_subband=1,
            gains=None,
            polarisations=tuple(self.block.polarisations[hand] for hand in self.layout.diagonal()),
        )

    def _separate(self, settings: FitSettings) -> list[Separation]:
        """Least squares will do, unless it lets a strong factor run away on a few antennas."""
        block = self.reference_block()
        if settings.order == "bright":
            separations = list(separate(block, settings, "least-squares"))
            powers = [np.abs(column) ** 2 for one in separations for column in one.loadings.T]
            runs_away = any(power.mean() > max(0.025, 2.5 * np.median(power)) for power in powers)
            if not runs_away or len(self.array) > _MOST_FOR_LIKELIHOOD:
                return separations
        return list(separate(block, settings))

    def _joined_factors(self) -> NDArray:
        """Factors over both feeds, from each feed's own and the cross hands: one if polarised, else two."""
        count = len(self.array)
        parts = [np.zeros((count, 0), complex)] * self.n_feeds
        for separation in self.separations:
            if separation.good:
                parts[separation.place[2]] = separation.loadings[:, separation.loadings.any(axis=0)]
        long = self.reference.on(self.long)
        if self.n_feeds == 1 or not (total := sum(part.shape[1] for part in parts)):
            return np.vstack(parts).astype(np.complex64)
        first, second = parts
        split, coherence = first.shape[1], np.eye(total, dtype=complex)
        if 0 < split < total:
            cross, weights = long.values[0, :count, count:], long.present[0, :count, count:]
            normal = np.einsum(
                "ia,ic,ij,jb,jd->abcd", first.conj(), first, weights, second, second.conj(), optimize=True
            )
            data = first.conj().T @ cross @ second
            normal = normal.reshape(data.size, data.size)
            sizes = np.sqrt(normal.diagonal().real)
            solved = np.linalg.lstsq(normal / np.outer(sizes, sizes), data.ravel() / sizes, rcond=1e-4)[0]
            coherence[split:, :split] = (solved / sizes).reshape(data.shape).conj().T
        values, vectors = np.linalg.eigh(coherence)
        stacked = np.zeros((2 * count, total), complex)
        stacked[:count, :split], stacked[count:, split:] = parts
        start = stacked @ (vectors * np.sqrt(values.clip(0)))[:, values > _PARTNER]
        return refine(long, start[None], 8)[0][0]

    def _scale_to_noise(self) -> None:
        """Strong steady factors are no part of the noise, and some autocorrelations tell nothing of it."""
        noise = self.reference_autos - (np.abs(self.steady) ** 2).sum(axis=1)
        self.has_autos &= not any(separation.fit.fallback for separation in self.separations)
        self.has_autos &= bool((noise[self.used] > 0).all())
        if self.has_autos:
            by = np.sqrt(np.where(self.used, noise, 1))
            if 0.8 < by.min() <= by.max() < 1.25:
                return
        else:
            by = self._noise_of(self.reference.on(self.long).without(self.steady[None]))
        self._rescale(by)
        self.reference.values[...] /= np.outer(by, by)
        self.reference_autos = self.reference_autos / by**2
        self.steady, self.ground = self.steady / by[:, None], self.ground / by[:, None]

    def plane_waves(self, gains: NDArray, enu: NDArray, frequency_hz: float) -> NDArray:
        """(input, source) signatures of (source, 3) directions, in both feeds."""
        vectors = frames.steering(self.array.enu_m, frequency_hz, enu)
        return gains[:, None] * np.tile(vectors, (self.n_feeds, 1))

    def wave_by_feed(self, gains: NDArray, wave: Wavefront, frequency_hz: float) -> NDArray:
        """(input, feed) the signature of a wave in each feed alone."""
        signature = gains * np.tile(wave.signature(self.array, frequency_hz), self.n_feeds)
        return by_feed(signature[:, None], self.n_feeds)

    @cached_property
    def claimed_gains(self) -> NDArray:
        """(input,) the gains if the data are as calibrated as they say; of raw data, only the phases."""
        if self.prior is None:
            return (self.used / self.scale if self.block.calibrated else self.used).astype(complex)
        return self.used * np.nan_to_num(self.prior[self.feeds].ravel()) / self.scale

    @cached_property
    def claim_match(self) -> float:
        """How well, with those gains, the best calibrator matches the worse feed's steady factors."""
        enu = catalogue.directions_enu(self.array, self.time_s, catalogue.CALIBRATORS)
        enu = enu[enu[:, 2] > np.sin(np.radians(15))]
        if not (len(enu) and self.steady.size and self.claimed_gains.any()):
            return 0.0
        waves = self.plane_waves(self.claimed_gains, enu, self.frequency_hz)
        basis = np.linalg.qr(self.steady)[0]
        with np.errstate(invalid="ignore"):
            matches = share_in(basis, by_feed(waves, self.n_feeds)).reshape(self.n_feeds, -1).max(axis=1)
        chance = 3 * self.steady.shape[1] / self.used.sum()
        return float(np.nanmin(matches)) * bool(np.nanmin(matches) > chance)

    @cached_property
    def solved_gains(self) -> NDArray | None:
        """(input,) gains from the sky itself, zero where unknown. None if no solution is believed."""
        gains = np.nan_to_num(usable_gains(solve(self.reference_block()).records)[0, 0, self.feeds].ravel())
        return gains if gains.any() else None

    @cached_property
    def gains(self) -> NDArray | None:
        """(input,) the best that the sky bears out, or None. Those of an array that tracks are unknown."""
        if self.tracks:
            return None
        if self.claim_match > _GOOD_PHASES:
            return self.claimed_gains
        solved, fair = self.solved_gains, self.claim_match > _FAIR_PHASES
        if solved is None:
            return self.claimed_gains if fair else None
        unsolved = np.repeat(~solved.reshape(self.n_feeds, -1).any(axis=1), len(self.array))
        typical = np.abs(self.claimed_gains).sum() / max(1, np.count_nonzero(self.claimed_gains))
        return np.where(unsolved & fair, self.claimed_gains / (typical or 1), solved)
