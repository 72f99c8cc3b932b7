"""The data around a unit: the seconds before and after it, the subbands beside it, and a much later time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import ingest
from lofarfa.sky.block import Block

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

    nearby: Sequence[Chunk] = ()
    bands: Sequence[Sequence[Chunk]] = ()
    far: Sequence[Chunk] = ()


def peek(chunks: Sequence[Chunk]) -> list[Block]:
    """Uncorrected, with each subband's channels averaged. What cannot be read is its own unit's failure."""
    blocks = []
    for chunk in chunks:
        try:
            blocks.append(ingest(replace(chunk, caltable=None), cross_hands=True))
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
        gains=None if block.gains is None else block.gains[:, part],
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

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        times_s = np.concatenate([chunk.times_s for chunk in chunks])
        self.times_s, self.order = np.unique(times_s, return_index=True)
        self.starts = np.cumsum([0, *(len(chunk) for chunk in chunks)])

    def cuts(self, places: NDArray) -> list[Chunk]:
        numbers = np.sort(self.order[places])
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        breaks = np.flatnonzero((np.diff(numbers) > 1) | (np.diff(owners) > 0)) + 1
        runs = zip(np.split(owners, breaks), np.split(numbers - self.starts[owners], breaks), strict=True)
        return [self.chunks[owner[0]].cut(run[0], run[-1] + 1) for owner, run in runs if len(run)]

    def within(self, unit: Chunk, reach_s: float) -> NDArray[np.intp]:
        ends_s = unit.times_s[0] - reach_s, unit.times_s[-1] + reach_s
        return np.arange(*np.searchsorted(self.times_s, ends_s))

    def around(self, unit: Chunk) -> NDArray[np.intp]:
        """The integrations next to the unit's that make up a sufficient number."""
        elements = len(unit.array) ** 2 * len(self.chunks[0].subband_frequencies_hz)
        wanted = int(np.clip(_NEARBY_ELEMENTS // elements, _FEWEST_TIMES, _WANTED_TIMES)) - len(unit)
        places = self.within(unit, max(_LONGEST_REACH_S, 2.5 * unit.integration_s))
        gaps_s = np.maximum(unit.times_s[0] - self.times_s[places], self.times_s[places] - unit.times_s[-1])
        outside = gaps_s > unit.integration_s / 2
        return places[outside][np.argsort(gaps_s[outside], kind="stable")[: max(0, wanted)]]


class Observation:
    """All chunks of a run, arranged to find any unit's surroundings."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        grouped: dict[Hashable, dict[bytes, list[Chunk]]] = defaultdict(lambda: defaultdict(list))
        for chunk in chunks:
            grouped[self._key(chunk)][chunk.frequencies_hz.tobytes()].append(chunk)
        self.series = {
            key: {channels: _Series(own) for channels, own in bands.items()} for key, bands in grouped.items()
        }

    @staticmethod
    def _key(chunk: Chunk) -> Hashable:
        centre = None if chunk.phase_centre is None else chunk.phase_centre.tobytes()
        return chunk.array.key, chunk.polarisations, centre, chunk.conjugate, type(chunk)

    def surroundings(self, unit: Chunk) -> Surroundings:
        bands = self.series[self._key(unit)]
        own, half_s = bands[unit.frequencies_hz.tobytes()], unit.integration_s / 2
        others = [
            series
            for series in bands.values()
            if series.times_s[0] - half_s < unit.times_s[-1]
            and unit.times_s[0] < series.times_s[-1] + half_s
            and len(series.within(unit, half_s))
        ]
        middles_hz = np.array([series.chunks[0].frequencies_hz.mean() for series in others])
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
