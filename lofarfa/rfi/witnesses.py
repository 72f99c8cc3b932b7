"""Asking other subbands and times about a factor. Nothing is read or fitted until a question needs it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import noise_edge
from lofarfa.rfi.subband import Subband, joined
from lofarfa.rfi.surroundings import BROAD_HZ, Surroundings, nearest_beside, peek, subband_of
from lofarfa.settings.common import FitSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.averaging import average_channels
from lofarfa.sky.block import Block, concatenate
from lofarfa.sky.wavefront import Wavefront

_FAINTEST = 0.15  # of its power here, that still counts as the same event in another subband
_SIGMAS = 4.0
_MOVED = 0.2  # what is left of a source's match to its earlier signature


class Witnesses:
    """For one uncorrected block."""

    def __init__(self, block: Block, surroundings: Surroundings, settings: FitSettings) -> None:
        self.block, self.surroundings, self.settings = block, surroundings, settings
        self.nearby = peek(surroundings.nearby)
        self._opened: dict[tuple[float, bytes], Subband] = {}

    @cached_property
    def _bands(self) -> list[Block]:
        bands = [peek(chunks) for chunks in self.surroundings.bands]
        if len(self.block.frequencies_hz) > self.block.channels_per_subband:
            bands.append([average_channels(self.block), *self.nearby])
        wholes = [concatenate(blocks) for blocks in bands if blocks]
        return [subband_of(whole, number) for whole in wholes for number in range(len(whole.frequencies_hz))]

    def _beside(self, own: Subband) -> Iterator[Subband]:
        frequencies_hz = np.array([band.frequencies_hz[0] for band in self._bands])
        low_hz, high_hz = own.frequencies_hz.min() - 1, own.frequencies_hz.max() + 1
        for number in nearest_beside(frequencies_hz, low_hz, high_hz):
            key = (frequencies_hz[number], own.layout.tobytes())
            if key not in self._opened:
                if len(self._opened) > 3:
                    del self._opened[next(iter(self._opened))]
                self._opened[key] = Subband(self._bands[number], own.layout, self.settings)
            if len(self._opened[key].places):
                yield self._opened[key]

    def broad(self, own: Subband, time_s: float | None, power: float, wave: Wavefront | None) -> bool | None:
        """Whether other subbands show a burst at that time, or a steady factor; None if they cannot tell."""
        answers = []
        for other in self._beside(own):
            answer = _shows(other, time_s, power, wave)
            is_close = abs(other.frequency_hz - own.frequency_hz) < BROAD_HZ
            if answer and not is_close:
                return True
            answers.append(answer)
        return False if False in answers and True not in answers else None

    @cached_property
    def _far(self) -> Sequence[Block]:
        return peek(self.surroundings.far)

    def ground_fixed(self, own: Subband, column: NDArray, wave: Wavefront) -> bool:
        """Whether a plane wave is as strong at a time by which the sky has taken its direction elsewhere."""
        if not self.surroundings.far:
            return False
        then, now = own.array.icrs_to_enu(np.array([self.surroundings.far[0].times_s[0], own.time_s]))
        sources = catalogue.directions(self.surroundings.far[0].times_s[0]) @ then.T
        enu = np.vstack([wave.enu, then @ now.T @ wave.enu, sources[sources[:, 2] > 0]])
        vectors = frames.steering(own.array.enu_m, own.frequency_hz, enu)
        overlaps = np.abs(vectors[:, 0].conj() @ vectors[:, 1:]) ** 2
        if overlaps.max() > _MOVED * len(vectors) ** 2 or not self._far:
            return False
        channel = np.abs(self._far[0].frequencies_hz - own.frequency_hz).argmin()
        later = joined(self._far[0].covariance[0, channel], own.layout) / np.outer(own.scale, own.scale)
        model = np.outer(column, column.conj()) * (own.long & np.isfinite(later))
        amount = np.vdot(model, np.nan_to_num(later)).real / (np.vdot(model, model).real or np.inf)
        return bool(0.5 < amount < 2)


def _shows(other: Subband, time_s: float | None, power: float, wave: Wavefront | None) -> bool | None:
    cells = other.reference
    if time_s is not None:
        cell = int(np.abs(other.times_s - time_s).argmin())
        if abs(other.times_s[cell] - time_s) > other.block.durations_s[0] / 2 or len(other.cells) < 2:
            return None
        cells, size = other.cells[[cell]].minus(other.reference), int(other.used.sum())
        bursts = bool(other.bursts[cell])
        least_seen = noise_edge(size) / np.sqrt(cells.n_samples[0])
        if not bursts and _FAINTEST * power * len(other.array) > least_seen:
            return False
        if wave is None or other.gains is None:
            return bursts or None
    elif wave is None or other.gains is None:
        return None
    cells = cells.on(other.long)
    there = max(
        float(cells.power_along(part).real[0] * (np.abs(part) ** 2).sum() / len(other.array))
        for part in other.wave_by_feed(other.gains, wave, other.frequency_hz).T
    )
    noise = _SIGMAS * float(cells.rms()[0]) / np.sqrt(cells.present.sum() / other.n_feeds**2)
    if there > max(_FAINTEST * power, min(noise, _SIGMAS / np.sqrt(cells.n_samples[0]) / len(other.array))):
        return True
    return False if power > 2 * noise else None
