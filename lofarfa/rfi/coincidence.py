"""What only several subbands can show of a burst: that it is broad, or that it is a dispersed pulse.

Each unit is cleaned alone. Its result then waits until the other subbands have had the time to show the same.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk
from lofarfa.rfi.linking import Detection, DetectionGroup
from lofarfa.rfi.policy import Policy
from lofarfa.sky.block import Block
from lofarfa.sky.model_visibilities import ModelVisibilities
from lofarfa.sky.spectra import Spectra

_WINDOW_S = 300.0  # a pulse at a dispersion measure of 100 takes this long from 80 to 35 MHz
_BROAD_HZ = 0.5e6
_LEAST_SUBBANDS = 3  # two would fit any sweep
_MOST_ONSETS = 30  # in a subband and window; more would fit a sweep by chance


@dataclass(eq=False)
class Waiting:
    """A unit's detections with their groups. Its `change` waits too if a pulse could be in it."""

    unit: Chunk
    detections: list[Detection]
    groups: list[DetectionGroup]
    change: ModelVisibilities | None


def may_be_pulse(seen: Detection) -> bool:
    """Whether it goes for nothing but its polarisation, which a pulsar can have too."""
    return seen.removed and seen.kind == "polarised" and not seen.steady


def swept(bursts: list[Detection], integration_s: float) -> set[Detection]:
    """Of the bursts from one place, those whose onsets in their subbands follow ν⁻²."""
    runs: dict[float, list[list[Detection]]] = defaultdict(list)
    for seen in sorted(bursts, key=lambda seen: seen.time_s):
        own = runs[round(seen.frequency_hz, -4)]
        if not own or seen.time_s - own[-1][-1].time_s > 1.5 * integration_s:
            own.append([])
        own[-1].append(seen)
    if len(runs) < _LEAST_SUBBANDS or max(map(len, runs.values())) > _MOST_ONSETS:
        return set()
    high_hz, low_hz = max(runs), min(runs)
    found: set[Detection] = set()
    for first, last in product(runs[high_hz], runs[low_hz]):
        delay_s, hits = last[0].time_s - first[0].time_s, []
        for hz, own in runs.items():
            due_s = first[0].time_s + delay_s * (hz**-2 - high_hz**-2) / (low_hz**-2 - high_hz**-2)
            hits += [run for run in own if abs(run[0].time_s - due_s) < 1.1 * integration_s][:1]
        if delay_s > 1.5 * integration_s and len(hits) >= max(_LEAST_SUBBANDS, 0.75 * len(runs)):
            found.update(*hits)
    return found


class Coincidence:
    """Holds the units' results in order of time, and gives them back with their final classes."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._waiting: deque[Waiting] = deque()
        self._bursts: dict[DetectionGroup, list[Detection]] = defaultdict(list)

    def add(self, item: Waiting) -> Iterator[Waiting]:
        """Returns those that have waited long enough."""
        self._waiting.append(item)
        for seen, group in zip(item.detections, item.groups, strict=True):
            if may_be_pulse(seen):
                self._bursts[group].append(seen)
        return self.release(item.unit.times_s[0] - _WINDOW_S)

    def release(self, before_s: float = np.inf) -> Iterator[Waiting]:
        while self._waiting and self._waiting[0].unit.times_s[-1] < before_s:
            yield self._settled(self._waiting.popleft())

    def _settled(self, item: Waiting) -> Waiting:
        unit, pulses, detections = item.unit, set(), []
        for group in self._bursts.keys() & set(item.groups):
            self._bursts[group] = [s for s in self._bursts[group] if s.time_s > unit.times_s[0] - _WINDOW_S]
            pulses |= swept(self._bursts[group], unit.integration_s)
        for seen, group in zip(item.detections, item.groups, strict=True):
            if seen in pulses and item.change:
                give_back(item.change, unit.times_s, unit, seen, self._policy)
                seen = replace(seen, kind="dispersed", removed=False, suppression=np.nan, odds=np.nan)
            elif seen.kind == "transient" and np.ptp(group.band_hz) > _BROAD_HZ:
                seen = replace(seen, kind="broadband")
            detections.append(seen)
        return replace(item, detections=detections)


def give_back(
    change: ModelVisibilities,
    times_s: NDArray,
    channels: Chunk | Block | Spectra,
    pulse: Detection,
    policy: Policy,
) -> None:
    """Undo the change where a pulse is, but for named sources. Other RFI there stays too: the lesser harm."""
    time = np.abs(times_s - pulse.time_s).argmin()
    change.left[time, pulse.channels_of(channels), ..., policy.n_named_terms :] = 0
