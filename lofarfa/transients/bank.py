"""The bank of matched filters: boxcars in time and in frequency, along the sweep of a dispersion measure.

Channels are summed in a binary tree, as in the fast dispersion measure transform, but along exact tracks:
each band holds every distinct part of its parent's tracks. Every band of the tree is searched, so that
narrow events and broad ones are both matched.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

DISPERSION_S = 4.148808e15  # times DM in pc/cm³, over the squared frequency in Hz
MOST_SAMPLES = 64  # of a boxcar
_MOST_TRACKS = 1024
_LEAST_SHARE = 1 / 8


def inverse_sigma(variance: NDArray, n_samples: float) -> NDArray:
    """Of a filter over so many samples; 0 where the steady sky takes nearly all, and leaves only errors."""
    return np.where(variance > _LEAST_SHARE * n_samples, variance, np.inf) ** -0.5


@dataclass(frozen=True, eq=False)
class ChannelRange:
    """Neighbouring channels, with the (track, channel) delays in samples after the first of them.

    Attributes
    ----------
    searched : the tracks whose whole delays differ, by rising delay
    halves : each with the (track,) number of its own part of each track, and that part's delay
    """

    channels: slice
    tracks: NDArray[np.intp]
    searched: NDArray[np.intp]
    halves: tuple[tuple["ChannelRange", NDArray, NDArray], ...]

    @classmethod
    def of(cls, first: int, tracks: NDArray) -> "ChannelRange":
        count, halves = tracks.shape[1], []
        for part in (slice(0, count // 2), slice(count // 2, count)) if count > 1 else ():
            delays = tracks[:, part.start]
            own, numbers = np.unique(tracks[:, part] - delays[:, None], axis=0, return_inverse=True)
            halves.append((cls.of(first + part.start, own), numbers.ravel(), delays))
        # Of the tracks with one whole delay, the middle one is nearest to all.
        order = np.lexsort((tracks.sum(axis=1), tracks[:, -1]))
        _, starts, counts = np.unique(tracks[order, -1], return_index=True, return_counts=True)
        return cls(slice(first, first + count), tracks, order[starts + counts // 2], tuple(halves))

    def __iter__(self) -> Iterator["ChannelRange"]:
        for half, _, _ in self.halves:
            yield from half
        yield self

    def sums(self, spectra: NDArray) -> Iterator[NDArray]:
        """For each band in turn, the (track, time, ...) sums of (channel, time, ...) spectra."""
        if not self.halves:
            yield spectra[self.channels]
            return
        parts = []
        for half, _, _ in self.halves:
            for last in half.sums(spectra):
                yield last
            parts.append(last)
        (_, upper, _), (_, lower, delays) = self.halves
        total, length = parts[0][upper], spectra.shape[1]
        for row, number, delay in zip(total, lower.tolist(), delays.tolist(), strict=True):
            row[: max(length - delay, 0)] += parts[1][number, delay:]
        yield total


@dataclass(frozen=True, eq=False)
class Bank:
    """The filters for channels of falling frequency, on a regular grid of times."""

    frequencies_hz: NDArray[np.float64]
    sample_s: float
    max_dm: float
    longest_s: float

    @cached_property
    def delays(self) -> NDArray[np.float64]:
        """(channel,) after the first, in samples, for a DM of 1."""
        return self.delay(self.frequencies_hz)

    def delay(self, frequency_hz: NDArray | float) -> NDArray[np.float64]:
        return DISPERSION_S * (np.power(frequency_hz, -2.0) - self.frequencies_hz[0] ** -2.0) / self.sample_s

    @cached_property
    def widths(self) -> list[int]:
        """In samples."""
        return [
            2**k for k in range(int(np.log2(np.clip(self.longest_s / self.sample_s, 1, MOST_SAMPLES)) + 1.01))
        ]

    @cached_property
    def tree(self) -> ChannelRange:
        count = min(int(np.ceil(self.max_dm * self.delays[-1])), _MOST_TRACKS)
        tracks = np.rint(np.outer(np.linspace(0, self.max_dm, count + 1), self.delays)).astype(np.intp)
        return ChannelRange.of(0, np.unique(tracks, axis=0))

    @property
    def reach_s(self) -> float:
        """The most time that one event may span."""
        return (self.max_dm * self.delays[-1] + 2 * self.widths[-1]) * self.sample_s

    @cached_property
    def trials(self) -> float:
        """Filters for each sample and direction. Those within half a width of each other count once."""
        spacings = [max(width // 2, 1) for width in self.widths]
        return sum(-(-len(band.searched) // step) / step for band in self.tree for step in spacings)

    def boxcars(self, band: ChannelRange, sums: NDArray) -> Iterator[tuple[int, NDArray, NDArray]]:
        """For each width: itself, the tracks that are tried, and their (track, start, ...) boxcar sums."""
        tracks = band.searched
        boxes = sums[tracks]
        for width in self.widths:
            if width > 2:
                tracks, boxes = tracks[::2], boxes[::2]
            if width > 1:
                boxes, earlier = boxes.copy(), boxes
                boxes[:, : -width // 2] += earlier[:, width // 2 :]
            yield width, tracks, boxes

    def norms(self, variances: NDArray) -> list[list[NDArray]]:
        """1/σ of each (band, width, track, start), from each channel's (time, width) `variances`."""
        found = []
        for band, sums in zip(self.tree, self.tree.sums(variances), strict=True):
            own = [
                sums[band.searched[:: max(width // 2, 1)], :, number]
                for number, width in enumerate(self.widths)
            ]
            count = band.tracks.shape[1]
            found.append(
                [
                    inverse_sigma(part, width * count)[..., None]
                    for part, width in zip(own, self.widths, strict=True)
                ]
            )
        return found

    def snrs(
        self, spectra: NDArray, norms: list[list[NDArray]]
    ) -> Iterator[tuple[ChannelRange, int, NDArray, NDArray]]:
        """Each band and width, with its tracks and their (track, start, pixel) SNRs."""
        for band, sums, own in zip(self.tree, self.tree.sums(spectra), norms, strict=True):
            for (width, tracks, boxes), norm in zip(self.boxcars(band, sums), own, strict=True):
                yield band, width, tracks, boxes * norm
