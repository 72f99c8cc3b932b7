"""Which data share a sky, and so a set of images."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lofarfa.formats.chunk import Chunk
from lofarfa.formats.names import file_stamp, safe_name, sky_key
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.grid import SkyGrid, choose_grid


@dataclass(frozen=True, eq=False)
class Epoch:
    """The data of one `sky_key` from `start_s` until before `stop_s`. A run's only one has no name."""

    name: str
    key: Any
    start_s: float
    stop_s: float
    grid: SkyGrid
    in_jansky: bool

    @property
    def unit(self) -> str:
        """Of the images, as a figure gives it."""
        return "Jy/beam" if self.in_jansky else "data units per beam"

    def holds(self, time_s: float) -> bool:
        return self.start_s <= time_s < self.stop_s


def _spans(times_s: np.ndarray, most_s: float) -> list[np.ndarray]:
    """Cut sorted times at long gaps, then into equal parts that are short enough."""
    parts = []
    for run in np.split(times_s, np.flatnonzero(np.diff(times_s) > most_s) + 1):
        count = int(np.ceil((run[-1] - run[0]) / most_s)) or 1
        parts += np.split(run, np.searchsorted(run, np.linspace(run[0], run[-1], count + 1)[1:-1]))
    return [part for part in parts if len(part)]


def find_epochs(chunks: Sequence[Chunk], settings: ImageSettings) -> list[Epoch]:
    """All-sky data share a grid, about their middle zenith, for `settings.span`; tracked fields always do."""
    groups: dict[Any, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        groups[sky_key(chunk)].append(chunk)
    found = []
    for key, members in groups.items():
        array = max((member.array for member in members), key=lambda array: array.baseline_range_m[1])
        centre, highest_hz = members[0].phase_centre, max(member.frequencies_hz.max() for member in members)
        times_s = members[0].times_s
        for member in members[1:]:
            if not np.array_equal(member.times_s, times_s):
                times_s = np.union1d(times_s, member.times_s)
        spans = _spans(times_s, settings.span if centre is None else np.inf)
        edges = [-np.inf, *((a[-1] + b[0]) / 2 for a, b in itertools.pairwise(spans)), np.inf]
        in_jansky = (
            all(member.in_jansky and member.caltable is None for member in members) and not settings.calibrate
        )
        for span, start_s, stop_s in zip(spans, edges[:-1], edges[1:], strict=True):
            grid = choose_grid(
                array,
                centre,
                (span[0] + span[-1]) / 2,
                highest_hz,
                size=settings.size,
                field_deg=settings.field,
            )
            name = file_stamp(span[0] - members[0].integration_s / 2).removesuffix(".000")
            if len(groups) > 1:
                name += "_" + safe_name(array.label)
            found.append(Epoch(name, key, start_s, stop_s, grid, in_jansky))

    if len(found) == 1:
        return [replace(found[0], name="")]
    seen: Counter[str] = Counter()
    for number, epoch in enumerate(found):
        seen[epoch.name] += 1
        if seen[epoch.name] > 1:
            found[number] = replace(epoch, name=f"{epoch.name}_{seen[epoch.name]}")
    return found
