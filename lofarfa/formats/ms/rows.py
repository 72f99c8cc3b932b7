"""Rows of an MS to covariance matrices."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ms.tables import open_table
from lofarfa.sky.frames import SPEED_OF_LIGHT, turns_to_phasors

_CHUNK_VALUES = 2**18  # visibilities per call into casacore: they stay in cache, and its limits are far off
_SKY_RAD_PER_S = 1e-4  # a little more than the Earth turns


@dataclass(frozen=True)
class Rows:
    """Some rows of a chunk. `time`, `first` and `second` are (row,) places in a block; −1 is no antenna."""

    table: Any
    start: int
    time: NDArray[np.intp]
    first: NDArray[np.intp]
    second: NDArray[np.intp]
    uvw_m: NDArray[np.float64]
    channels: range
    whole_window: bool

    def get(self, column: str) -> NDArray:
        return self.table.getcol(column, self.start, len(self.time))

    def get_channels(self, column: str) -> NDArray:
        """(row, channel, correlation) of the chunk's channels."""
        if self.whole_window:
            return self.get(column)
        corners = [self.channels[0], -1], [self.channels[-1], -1]
        return self.table.getcolslice(column, *corners, [], self.start, len(self.time))


@dataclass(frozen=True, eq=False, kw_only=True)
class MSChunk(Chunk):
    """Part of one spectral window.

    Attributes
    ----------
    runs : (run, 3) the slot, first row and number of rows of each run, by rising slot
    places : for each ANTENNA row, its place in `array`, or −1
    correlations : the products in the order in which they are stored
    channels : which of the window's `n_window_channels` these are
    uvw_sign : +1 for position 1 − position 2
    """

    runs: NDArray[np.int64]
    places: NDArray[np.intp]
    correlations: tuple[str, ...]
    channels: range
    n_window_channels: int
    uvw_sign: int
    data_column: str
    weight_column: str

    @property
    def ms_is_conjugate(self) -> bool:
        return (self.uvw_sign < 0) != self.conjugate

    def cut(self, start: int, stop: int) -> Self:
        part = super().cut(start, stop)
        first, last = np.searchsorted(self.runs[:, 0], [part.slots[0], part.slots[-1] + 1])
        return replace(part, runs=self.runs[first:last])

    def held_open(self) -> AbstractContextManager:
        return open_table(self.path)  # casacore shares a table between all who have it open

    def row_chunks(self, table: Any) -> Iterator[Rows]:
        """The chunk's rows of the open main table, a bounded number at a time."""
        slot, first_row, n_rows = self.runs[np.argsort(self.runs[:, 1])].T
        time = np.repeat(slot - self.slots[0], n_rows)
        start = int(first_row[0])
        if first_row[-1] + n_rows[-1] - start != len(time):
            numbers = np.arange(len(time)) + np.repeat(first_row - (np.cumsum(n_rows) - n_rows), n_rows)
            table, start = table.selectrows(numbers), 0
        step = max(1, _CHUNK_VALUES // (len(self.channels) * len(self.correlations)))
        period = len(time) // len(self)
        if step < 2 * period or (np.bincount(slot - self.slots[0], n_rows) != period).any():
            period = 1
        step -= step % period
        whole = len(self.channels) == self.n_window_channels
        for offset in range(0, len(time), step):
            part = time[offset : offset + step]
            uvw_m = table.getcol("UVW", start + offset, len(part))
            count = period if self._repeats(uvw_m, period) else len(part)
            first, second = (
                np.tile(self.places[table.getcol(name, start + offset, count)], len(part) // count)
                for name in ("ANTENNA1", "ANTENNA2")
            )
            yield Rows(table, start + offset, part, first, second, uvw_m, self.channels, whole)

    def _repeats(self, uvw_m: NDArray, period: int) -> bool:
        """Whether each `period` rows hold every baseline, in the same order, as their UVW shows.

        The antenna columns, which are the slowest to read, are then needed only once.
        """
        count = len(self.array)
        if period == 1 or period not in (count * (count - 1) // 2, count * (count + 1) // 2):
            return False
        drift_m = _SKY_RAD_PER_S * min(self.integration_s, 30) * self.array.baseline_range_m[1]
        steps_m = np.diff(uvw_m.reshape(-1, 3 * period), axis=0)
        return bool(-drift_m < steps_m.min(initial=0) and steps_m.max(initial=0) < drift_m)

    def unphasing(self, rows: Rows, frequencies_hz: NDArray) -> NDArray[np.complex64] | None:
        """(row, channel) factors exp(+2πi w) that undo the phasing of DATA; None if it is to stay phased."""
        if self.phase_centre is not None:
            return None
        return turns_to_phasors(rows.uvw_m[:, 2:] * (frequencies_hz / SPEED_OF_LIGHT))

    def _samples(self, rows: Rows, products: list[int], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        """(row, channel, product) visibilities, NaN where bad, their weights, and the share that is good."""
        data, bad = rows.get_channels(self.data_column), rows.get_channels("FLAG")
        weights = (
            rows.get("WEIGHT")[:, None]
            if self.weight_column == "WEIGHT"
            else rows.get_channels(self.weight_column)
        )
        unusable = rows.get("FLAG_ROW") | (rows.first < 0) | (rows.second < 0)
        if unusable.any():
            bad[unusable] = True
        least, most = weights.min(), weights.max()
        if not 0 < least <= most < np.inf:
            bad |= ~((weights > 0) & (weights < np.inf))
        # Correlators write zeros for what they lost, and not every writer flags them.
        bad |= data == 0
        bad |= ~np.isfinite(data)
        clean = not bad.any()
        if clean and least == most:
            values = _merge(data, products, merged)
            return (
                values if merged == 1 else values / np.float32(merged),
                least * np.float32(merged),
                np.ones(()),
            )
        weights = np.where(bad, np.float32(0), weights)
        totals = _merge(weights, products, merged)
        if not clean:
            data[bad] = 0
        with np.errstate(invalid="ignore", divide="ignore"):
            values = _merge(data * weights, products, merged) * (1 / totals)
        return (
            values,
            totals,
            np.ones(()) if clean else _merge((~bad).astype(np.float32), products, merged) / merged,
        )

    def _read(self, polarisations: tuple[str, ...], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        frequencies_hz = self.frequencies_hz.reshape(-1, merged).mean(axis=1)
        n_antennas, n_channels = len(self.array), len(frequencies_hz)
        shape = (len(self), n_channels, len(polarisations), n_antennas, n_antennas)
        size = int(np.prod(shape))
        covariance = np.full(size, np.nan, np.complex64)
        weights: NDArray | None = None  # made only once the weights turn out to differ
        common = None
        filled, present = np.zeros((2, len(self), n_channels))
        products = [self.correlations.index(name) for name in polarisations]
        # Element [j, i] of XY is the conjugate of element [i, j] of YX.
        planes = np.arange(n_channels * len(products)).reshape(shape[1:3]) * n_antennas**2
        mirrored = planes[:, [polarisations.index(name[::-1]) for name in polarisations]]

        with open_table(self.path) as table:
            for rows in self.row_chunks(table):
                values, totals, good = self._samples(rows, products, merged)
                if (unphasing := self.unphasing(rows, frequencies_hz)) is not None:
                    values *= unphasing[..., None]
                known = (rows.first >= 0) & (rows.second >= 0)
                keep = slice(None) if known.all() else known
                if not known.any():
                    continue
                time, first, second = rows.time[keep], rows.first[keep], rows.second[keep]
                origin = time * (size // len(self))
                there = planes.reshape(-1, 1) + (origin + first * n_antennas + second)
                back = mirrored.reshape(-1, 1) + (origin + second * n_antennas + first)
                if self.uvw_sign < 0:
                    np.conjugate(values, out=values)
                values = values[keep].transpose(1, 2, 0).reshape(planes.size, -1)
                covariance[back] = values.conj()
                covariance[there] = values

                if weights is None and totals.ndim == 0 and common in (None, totals):
                    common = totals
                else:
                    weights = np.full(size, common or 0, np.float32) if weights is None else weights
                    weights[there] = weights[back] = (
                        totals[keep].reshape(-1, planes.size).T if totals.ndim else totals
                    )
                # Rows of one time mostly come together, so they are summed run by run.
                starts = np.append(0, np.flatnonzero(time[1:] != time[:-1]) + 1)
                for total, share in ((filled, good), (present, good > 0)):
                    if good.ndim:
                        sums = np.add.reduceat(share[keep, :, 0], starts, dtype=float)
                    else:
                        sums = np.diff(starts, append=len(time))[:, None]
                    np.add.at(total, time[starts], sums)
        if weights is None:
            return (
                covariance.reshape(shape),
                np.full((*shape[:2], 1, 1, 1), common or 1),
                filled / present.clip(1),
            )
        return covariance.reshape(shape), weights.reshape(shape), filled / present.clip(1)


def _merge(values: NDArray, products: list[int], merged: int) -> NDArray:
    """Pick products from finite (row, channel, correlation) values and sum each `merged` channels.

    One matrix product does both, far quicker than sums along a short middle axis.
    """
    n_rows, _, n_correlations = values.shape
    if merged == 1:  # laid out product by product, as the matrices want them
        return values.T[products].T
    selector = np.tile(np.eye(n_correlations, dtype=values.dtype)[:, products], (merged, 1))
    return (values.reshape(-1, merged * n_correlations) @ selector).reshape(n_rows, -1, len(products))
