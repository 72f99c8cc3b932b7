"""The data around a unit: the seconds before and after it, the subbands beside it, and a much later time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.stretch import Stretch
from lofarfa.sky.block import Block
from lofarfa.stages.ingest import ingest

BROAD_HZ = 0.5e6  # what spans less is no sign of a natural event
_WANTED_TIMES, _FEWEST_TIMES = 12, 4
_NEARBY_ELEMENTS = 2**20
_LONGEST_REACH_S, _FAR_S = 30.0, 3600.0


@dataclass(frozen=True, eq=False)
class Surroundings:
    """Descriptions only: a worker reads what it comes to need.

    Attributes
    ----------
    nearby : more integrations of the same channels
    bands : for each of a few other frequencies, its integrations around the unit's
    far : one integration of the same channels, as long before or after as there is, up to an hour
    """

    nearby: Sequence[Stretch] = ()
    bands: Sequence[Sequence[Stretch]] = ()
    far: Sequence[Stretch] = ()


def peek(stretches: Sequence[Stretch]) -> list[Block]:
    """Uncorrected, with each subband's channels averaged. What cannot be read is its own unit's failure."""
    blocks = []
    for stretch in stretches:
        try:
            blocks.append(ingest(replace(stretch, caltable=None), cross_hands=True))
        except (InputError, OSError):
            continue
    return blocks


def subband_of(block: Block, number: int) -> Block:
    """The channels of one subband."""
    part = slice(number * block.channels_per_subband, (number + 1) * block.channels_per_subband)
    return replace(
        block,
        covariance=block.covariance[:, part],
        weights=block.weights[:, part] if block.weights.shape[1] > 1 else block.weights,
        n_samples=block.n_samples[:, part],
        frequencies_hz=block.frequencies_hz[part],
        corrections=None if block.corrections is None else block.corrections[:, part],
    )


def nearest_beside(frequencies_hz: NDArray, low_hz: float, high_hz: float) -> list[int]:
    """The places of the nearest frequency on each side of a band, and a little way off if possible."""
    chosen = []
    for gaps in (low_hz - frequencies_hz, frequencies_hz - high_hz):
        if (gaps >= BROAD_HZ).any():
            chosen.append(int(np.where(gaps >= BROAD_HZ, gaps, np.inf).argmin()))
        elif (gaps > 0).any():
            chosen.append(int(gaps.argmax()))
    return chosen


class _Series:
    """The integrations of one set of channels, from however many files, in order of time."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self.stretches = stretches
        times_s = np.concatenate([stretch.times_s for stretch in stretches])
        self.times_s, self.order = np.unique(times_s, return_index=True)
        self.starts = np.cumsum([0, *(len(stretch) for stretch in stretches)])

    def cuts(self, places: NDArray) -> list[Stretch]:
        numbers = np.sort(self.order[places])
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        breaks = np.flatnonzero((np.diff(numbers) > 1) | (np.diff(owners) > 0)) + 1
        runs = zip(np.split(owners, breaks), np.split(numbers - self.starts[owners], breaks), strict=True)
        return [self.stretches[owner[0]].cut(run[0], run[-1] + 1) for owner, run in runs if len(run)]

    def within(self, unit: Stretch, reach_s: float) -> NDArray[np.intp]:
        ends_s = unit.times_s[0] - reach_s, unit.times_s[-1] + reach_s
        return np.arange(*np.searchsorted(self.times_s, ends_s))

    def around(self, unit: Stretch) -> NDArray[np.intp]:
        """The integrations next to the unit's that make up a sufficient number."""
        elements = len(unit.array) ** 2 * len(self.stretches[0].subband_frequencies_hz)
        wanted = int(np.clip(_NEARBY_ELEMENTS // elements, _FEWEST_TIMES, _WANTED_TIMES)) - len(unit)
        places = self.within(unit, max(_LONGEST_REACH_S, 2.5 * unit.integration_s))
        gaps_s = np.maximum(unit.times_s[0] - self.times_s[places], self.times_s[places] - unit.times_s[-1])
        outside = gaps_s > unit.integration_s / 2
        return places[outside][np.argsort(gaps_s[outside], kind="stable")[: max(0, wanted)]]


class Observation:
    """All stretches of a run, arranged to find any unit's surroundings."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        grouped: dict[Hashable, dict[bytes, list[Stretch]]] = defaultdict(lambda: defaultdict(list))
        for stretch in stretches:
            grouped[self._key(stretch)][stretch.frequencies_hz.tobytes()].append(stretch)
        self.series = {
            key: {channels: _Series(own) for channels, own in bands.items()} for key, bands in grouped.items()
        }

    @staticmethod
    def _key(stretch: Stretch) -> Hashable:
        centre = None if stretch.phase_centre is None else stretch.phase_centre.tobytes()
        return stretch.array.key, stretch.polarisations, centre, stretch.conjugate, type(stretch)

    def surroundings(self, unit: Stretch) -> Surroundings:
        bands = self.series[self._key(unit)]
        own, half_s = bands[unit.frequencies_hz.tobytes()], unit.integration_s / 2
        others = [
            series
            for series in bands.values()
            if series.times_s[0] - half_s < unit.times_s[-1]
            and unit.times_s[0] < series.times_s[-1] + half_s
            and len(series.within(unit, half_s))
        ]
        middles_hz = np.array([series.stretches[0].frequencies_hz.mean() for series in others])
        beside = nearest_beside(middles_hz, unit.frequencies_hz.min(), unit.frequencies_hz.max())
        ends = own.within(unit, _FAR_S)[[0, -1]]
        return Surroundings(
            own.cuts(own.around(unit)),
            [
                series.cuts(np.concatenate([series.within(unit, half_s), series.around(unit)]))
                for series in (others[number] for number in beside)
            ],
            own.cuts(ends[[np.abs(own.times_s[ends] - unit.times_s.mean()).argmax()]]),
        )
