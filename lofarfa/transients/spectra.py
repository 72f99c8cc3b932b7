"""The maps of a span of time as dynamic spectra: (channel, time) samples toward fixed places on the sky."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.frames import SIDEREAL_RAD_PER_S
from lofarfa.transients.bank import Bank
from lofarfa.transients.maps import ChannelMaps, to_pixels

_STEP_PIXELS = 0.25  # the sky turns by this much before its places on the maps are looked up again


@dataclass(frozen=True, eq=False)
class Spectra:
    """`count` samples of the bank's grid, of which the first is at `start_s`."""

    array: AntennaArray
    bank: Bank
    start_s: float
    count: int
    units: Sequence[ChannelMaps]

    def time_s(self, sample: float | NDArray) -> NDArray:
        return np.asarray(self.start_s + sample * self.bank.sample_s)

    @cached_property
    def size(self) -> int:
        return max(maps.size for maps in self.units)

    @cached_property
    def _places(self) -> list[tuple[ChannelMaps, int, NDArray, NDArray]]:
        """Each unit's channel, those of its times that lie within the span, and their samples."""
        found = []
        for maps in self.units:
            samples = np.rint((maps.times_s - self.start_s) / self.bank.sample_s).astype(np.intp)
            inside = np.flatnonzero((samples >= 0) & (samples < self.count))
            channel = int(np.abs(self.bank.frequencies_hz - maps.frequency_hz).argmin())
            samples, first = np.unique(samples[inside], return_index=True)
            if len(samples):
                found.append((maps, channel, inside[first], samples))
        return found

    @cached_property
    def variances(self) -> NDArray[np.float32]:
        """(channel, start, width) of the sum of so many samples, for widths from 0 to twice the bank's."""
        widths = np.arange(2 * self.bank.widths[-1] + 1)
        table = np.zeros((len(self.bank.frequencies_hz), self.count, len(widths)), np.float32)
        for maps, channel, times, samples in self._places:
            sums = np.pad(maps.precision[times].astype(float).cumsum(0).cumsum(1), (1, 0))
            starts = np.arange(max(samples[0] - widths[-1], 0), samples[-1] + 1)
            fitted = np.rint((maps.fitted_s - self.start_s) / self.bank.sample_s)
            ends = starts[:, None], np.minimum(starts[:, None] + widths, self.count)
            (top, bottom), (left, right) = (
                [np.searchsorted(own, end) for end in ends] for own in (samples, fitted)
            )
            table[channel, starts] += (
                sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
            )
        return table

    @cached_property
    def filled(self) -> NDArray[np.bool_]:
        """(channel, time) where there are data."""
        return self.variances[..., 1] > 0

    @cached_property
    def norms(self) -> list[list[NDArray]]:
        return self.bank.norms(self.variances[..., self.bank.widths])

    def toward(self, directions: NDArray) -> NDArray[np.float32]:
        """(channel, time, direction) for (direction, 3) ICRS unit vectors; 0 without data or sky."""
        values = np.zeros((len(self.bank.frequencies_hz), self.count, len(directions)), np.float32)
        step = max(int(_STEP_PIXELS * 2 / self.size / SIDEREAL_RAD_PER_S / self.bank.sample_s), 1)
        # The steps are counted from the middle, where the places of a search are those of the pixels.
        numbers = np.rint((np.arange(self.count) - self.count // 2) / step).astype(int)
        looked_up: dict[tuple[int, int], NDArray] = {}
        for maps, channel, times, samples in self._places:
            flat = maps.load().reshape(-1, maps.size**2)
            for number in np.unique(numbers[samples]).tolist():
                if (key := (number, maps.size)) not in looked_up:
                    enu = directions @ self.array.icrs_to_enu(self.time_s(self.count // 2 + number * step)).T
                    looked_up[key] = np.where(enu[:, 2] > 0, to_pixels(enu, maps.size), 0)
                part, places = numbers[samples] == number, looked_up[key]
                low, high = places[places > 0].min(initial=places.max()), places.max() + 1
                rows = np.asarray(flat[times[part], low:high]).take(np.maximum(places - low, 0), axis=1)
                rows[:, places == 0] = 0
                values[channel, samples[part]] += rows
        return values

    def leave_out(self, values: NDArray, taken: NDArray[np.bool_]) -> None:
        """Make (channel, time, pixel) spectra what they would be without some (channel, time) samples.

        The steady sky's fit took up a part of a strong event, which would else leave ripples around it.
        """
        for maps, channel, times, samples in self._places:
            if (own := taken[channel, samples]).any():
                columns = maps.precision[np.ix_(times, maps.first + times[own])]
                amounts = np.linalg.pinv(columns[own], 1e-4, hermitian=True) @ values[channel, samples[own]]
                values[channel, samples] -= columns @ amounts
        values[taken] = 0

    def unit_at(self, channel: int, sample: float) -> ChannelMaps:
        """That of a channel which is nearest in time."""
        own = [
            (np.abs(samples - sample).min(), maps)
            for maps, number, _, samples in self._places
            if number == channel
        ]
        return min(own, key=lambda pair: pair[0])[1]
