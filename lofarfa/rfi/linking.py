"""Detections, and the emitters that they add up to."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk
from lofarfa.rfi.classify import RFI_CLASSES
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.frames import SPEED_OF_LIGHT
from lofarfa.sky.spectra import Spectra
from lofarfa.sky.wavefront import Wavefront

_UNNAMED = {*RFI_CLASSES, "transient", "steady", "doubtful"}
_SAME_WAVE = 0.5  # the overlap of two wavefronts that are half a beam apart
_SAME_SIGNATURE = 0.7
_REMEMBERED = 200  # emitters, the most lately seen, that a detection is compared with
_REMEMBERED_SUBBANDS = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Detection:
    """One component in one integration of one subband.

    Attributes
    ----------
    kind : a class of `rfi.classify`, or a source's name
    power, over_noise : per input, in the units of the data and over the noise
    odds : that it is RFI, against the sky
    suppression, left : its power over that of the strongest pattern left which may be RFI, and
        that pattern's over the noise
    signature : (input,) over the noise
    calibrated : (feed, antenna) the same without the phases of the gains, if those are known
    """

    time_s: float
    frequency_hz: float
    bandwidth_hz: float
    kind: str
    removed: bool
    steady: bool
    power: float
    over_noise: float
    suppression: float
    odds: float = np.nan
    left: float = 0.0
    signature: NDArray | None = None
    wave: Wavefront | None = None
    calibrated: NDArray | None = None

    def channels_of(self, unit: Chunk | Block | Spectra) -> NDArray[np.bool_]:
        """(channel,) those that hold it."""
        return (
            np.abs(unit.frequencies_hz - self.frequency_hz)
            <= max(self.bandwidth_hz, unit.channel_width_hz) / 2
        )


@dataclass(eq=False)
class DetectionGroup:
    """The detections of one emitter. `strongest` is the greatest, and `clearest` the best placed."""

    number: int
    array: AntennaArray
    strongest: Detection
    clearest: Detection
    span_s: tuple[float, float]
    band_hz: tuple[float, float]
    count: int = 0
    #: The best wave of each subband. Within one, errors of the gains repeat, and do not average down.
    waves: dict[tuple[int, bool], Wavefront] = field(default_factory=dict)
    #: By whether the wave is curved. That is believed if about half the detections show it.
    _votes: Counter[bool] = field(default_factory=Counter)
    _best: dict[bool, Detection] = field(default_factory=dict)
    _last: tuple[float, float] | None = None

    def add(self, seen: Detection) -> None:
        self.count += (seen.time_s, seen.frequency_hz) != self._last
        self._last = (seen.time_s, seen.frequency_hz)
        self.span_s = min(self.span_s[0], seen.time_s), max(self.span_s[1], seen.time_s)
        low_hz, high_hz = seen.frequency_hz - seen.bandwidth_hz / 2, seen.frequency_hz + seen.bandwidth_hz / 2
        self.band_hz = min(self.band_hz[0], low_hz), max(self.band_hz[1], high_hz)
        if seen.over_noise > self.strongest.over_noise:
            self.strongest = seen
        if seen.wave is not None:
            is_near = seen.wave.is_near
            self._votes[is_near] += 1
            self._best[is_near] = max(self._best.get(is_near, seen), seen, key=lambda one: _clarity(one.wave))
            self.clearest = self._best[3 * self._votes[True] > self._votes[False] * 2]
            subband = round(seen.frequency_hz / 2e5), is_near
            if subband in self.waves or len(self.waves) < _REMEMBERED_SUBBANDS:
                self.waves[subband] = max(self.waves.get(subband, seen.wave), seen.wave, key=_clarity)

    @property
    def wave(self) -> Wavefront | None:
        """The mean over subbands. Its error is no less than their scatter, nor than half the best one's."""
        if (best := self.clearest.wave) is None:
            return None
        waves = [wave for wave in self.waves.values() if wave.is_near == best.is_near]
        if len(waves) < 2:
            return best
        weights = np.array([1 / wave.direction_variance for wave in waves])
        weights /= weights.sum()
        parameters = np.array([wave.parameters for wave in waves])
        mean = weights @ parameters
        stated = np.tensordot(weights, [wave.covariance for wave in waves], 1)
        scatter = ((parameters - mean).T * weights) @ (parameters - mean)
        share = max(float(weights @ weights), 0.25)  # faults of the antennas repeat in all subbands
        return Wavefront(mean, share * (stated + scatter), best.match, best.significance)

    def likeness(self, seen: Detection) -> float:
        """Above 1 if the detection is this emitter's."""
        own = self.clearest
        if seen.kind not in _UNNAMED or own.kind not in _UNNAMED or seen.removed != own.removed:
            return 2.0 * (seen.kind == own.kind and seen.removed == own.removed)
        if seen.wave is not None and own.wave is not None:
            frequency_hz = min(seen.frequency_hz, 15 * SPEED_OF_LIGHT / self.array.baseline_range_m[1])
            first, second = (wave.signature(self.array, frequency_hz) for wave in (seen.wave, own.wave))
            if (overlap := abs(np.vdot(first, second) / len(first)) ** 2) > _SAME_WAVE:
                return float(overlap / _SAME_WAVE)
        mine, other = self.strongest.signature, seen.signature
        if mine is None or other is None or mine.shape != other.shape:
            return 0.0
        # Feeds count apart, so that a change of polarisation makes no new emitter.
        mine, other = (np.reshape(v, (-1, len(self.array))) / np.linalg.norm(v) for v in (mine, other))
        return float(np.abs(np.vecdot(mine, other)).sum() ** 2 / _SAME_SIGNATURE)


def _clarity(wave: Wavefront | None) -> tuple[bool, float]:
    return (wave.match > 0.5, -wave.direction_variance) if wave else (False, -np.inf)


class Linker:
    """Gives each detection an emitter: an earlier one from the same place or with the same signature."""

    def __init__(self) -> None:
        self.emitters: list[DetectionGroup] = []
        self._recent: dict[int, DetectionGroup] = {}

    def link(self, array: AntennaArray, detections: list[Detection]) -> list[DetectionGroup]:
        """The emitters of one unit's detections."""
        by_component: dict[tuple[str, int], DetectionGroup] = {}
        for seen in sorted(detections, key=lambda seen: (seen.time_s, seen.frequency_hz, -seen.over_noise)):
            key = (seen.kind, id(seen.signature))
            by_component[key] = by_component.get(key) or self._find(array, seen)
            by_component[key].add(seen)
        return [by_component[seen.kind, id(seen.signature)] for seen in detections]

    def _find(self, array: AntennaArray, seen: Detection) -> DetectionGroup:
        scores = {own: own.likeness(seen) for own in self._recent.values() if own.array.key == array.key}
        emitter = max(scores, key=scores.__getitem__, default=None)
        if emitter is None or scores[emitter] <= 1:
            span_s, band_hz = (seen.time_s, seen.time_s), (seen.frequency_hz, seen.frequency_hz)
            emitter = DetectionGroup(len(self.emitters) + 1, array, seen, seen, span_s, band_hz)
            self.emitters.append(emitter)
        self._recent.pop(emitter.number, None)
        self._recent[emitter.number] = emitter
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return emitter
