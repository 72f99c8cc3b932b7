"""Cutting the maps of a run into overlapping spans of time, each of which holds whole events."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lofarfa.formats.chunk import Chunk
from lofarfa.settings.search import SearchSettings
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.flux_scale import Scale
from lofarfa.transients.bank import Bank
from lofarfa.transients.events import SpanJob

_OWN_SAMPLES, _OWN_REACHES = 512, 3  # the least that a span answers for, besides its margins
_GAP_SAMPLES = 16  # a longer pause in a subband's data ends a scan


@dataclass(frozen=True, eq=False)
class Mapped:
    """A unit whose maps are listed in `path`. Times are those of its first and last samples."""

    path: Path
    array: AntennaArray
    sample_s: float
    first_s: float
    last_s: float
    frequencies_hz: frozenset[float]


def sample_s(chunk: Chunk, settings: SearchSettings) -> float:
    return max(round((settings.average or 0) / chunk.integration_s), 1) * chunk.integration_s


def bank_for(units: Sequence[Mapped], settings: SearchSettings) -> Bank:
    frequencies_hz = sorted(frozenset().union(*(unit.frequencies_hz for unit in units)), reverse=True)
    return Bank(np.array(frequencies_hz), units[0].sample_s, settings.max_dm, settings.longest)


def scans(units: Sequence[Mapped]) -> Iterator[list[Mapped]]:
    """The units of one array and resolution that overlap in time, or continue each other's subbands."""
    grouped = defaultdict(list)
    for unit in sorted(units, key=lambda unit: unit.first_s):
        grouped[unit.array.key, round(np.log(unit.sample_s), 2)].append(unit)
    for own in grouped.values():
        scan, end_s, bands = list[Mapped](), -np.inf, frozenset[float]()
        for unit in own:
            pause = (unit.first_s - end_s) / unit.sample_s
            if scan and pause > (_GAP_SAMPLES if bands & unit.frequencies_hz else 0.5):
                yield scan
                scan, bands = [], frozenset()
            scan.append(unit)
            end_s, bands = max(end_s, unit.last_s), bands | unit.frequencies_hz
        yield scan


def span_job(
    scan: Sequence[Mapped],
    own_s: tuple[float, float],
    chunks: Sequence[Chunk],
    scales: Mapping[float, Scale],
    settings: SearchSettings,
) -> SpanJob:
    """The search for the events of a scan within `own_s`."""
    reach_s, step_s = bank_for(scan, settings).reach_s, scan[0].sample_s
    low_s, high_s = own_s[0] - reach_s, own_s[1] + reach_s
    units = [unit for unit in scan if unit.first_s <= high_s and unit.last_s >= low_s]
    first_s = units[0].first_s + max(np.ceil((low_s - units[0].first_s) / step_s), 0) * step_s
    span_s = first_s, min(high_s, max(unit.last_s for unit in units))
    array = units[0].array
    near = []
    for chunk in chunks:
        start, stop = np.searchsorted(chunk.times_s, [low_s - reach_s, high_s + reach_s]).tolist()
        if start < stop and chunk.array.key == array.key:
            near.append(chunk.cut(start, stop))
    paths = [unit.path for unit in units]
    return SpanJob(array, bank_for(units, settings), span_s, own_s, paths, near, settings, scales)


def plan_spans(
    units: Sequence[Mapped], settings: SearchSettings
) -> list[tuple[list[Mapped], tuple[float, float]]]:
    """Each span's scan and own times. Their number does not depend on the workers."""
    spans = []
    for scan in scans(units):
        first_s, step_s = scan[0].first_s, scan[0].sample_s
        length_s = max(unit.last_s for unit in scan) + step_s - first_s
        most_s = max(_OWN_SAMPLES * step_s, _OWN_REACHES * bank_for(scan, settings).reach_s)
        edges = first_s - step_s / 2 + np.linspace(0, length_s, int(np.ceil(length_s / most_s)) + 1)
        spans += [(scan, own_s) for own_s in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)]
    return spans
