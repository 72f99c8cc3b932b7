"""The rows of an MS that make up a chunk."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.baselines import BaselineChunk, Baselines, StoredRows
from lofarfa.formats.chunk import Subtract
from lofarfa.formats.ms.tables import open_table
from lofarfa.sky.model_visibilities import ModelVisibilities

_CHUNK_VALUES = 2**18  # visibilities per call into casacore: they stay in cache, and its limits are far off
_SKY_RAD_PER_S = 1e-4  # a little more than the Earth turns


@dataclass(frozen=True)
class Rows(Baselines):
    """Consecutive rows of an open table."""

    table: Any
    start: int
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
class MSChunk(BaselineChunk):
    """Part of one spectral window.

    Attributes
    ----------
    runs : (run, 3) the slot, first row and number of rows of each run, by rising slot
    places : for each ANTENNA row, its place in `array`, or −1
    n_window_channels : of the whole spectral window
    """

    can_copy = True

    runs: NDArray[np.int64]
    places: NDArray[np.intp]
    n_window_channels: int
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

    def changed_copy(self, target: Path) -> AbstractContextManager[Subtract]:
        from lofarfa.formats.ms.update import changed_copy

        return changed_copy(self.path, target, self.data_column)

    def check_new_column(self, name: str, job: str, *, overwrite: bool) -> None:
        from lofarfa.formats.ms.update import check_new_column

        check_new_column(self.path, name, self.data_column, job, overwrite=overwrite)

    def write_new_column(self, name: str, job: str, changes: Iterable[tuple[Any, ModelVisibilities]]) -> None:
        from lofarfa.formats.ms.update import write_new_column

        write_new_column(self.path, name, self.data_column, job, changes)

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
            yield Rows(part, first, second, uvw_m[:, 2], table, start + offset, self.channels, whole)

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

    def _samples(self) -> Iterator[tuple[Baselines, StoredRows]]:
        with open_table(self.path) as table:
            for rows in self.row_chunks(table):
                flags = rows.get_channels("FLAG")
                if (flagged := rows.get("FLAG_ROW")).any():
                    flags[flagged] = True
                per_row = self.weight_column == "WEIGHT"
                weights = rows.get("WEIGHT")[:, None] if per_row else rows.get_channels(self.weight_column)
                yield rows, StoredRows(rows.get_channels(self.data_column), flags, weights)

    def _refuse_unlike_repeats(self) -> None:
        with open_table(self.path) as table:
            used = (rows.get(name) for rows in self.row_chunks(table) for name in ("FEED1", "FEED2"))
            if len({feed for own in used for feed in np.unique(own).tolist()}) > 1:
                raise InputError(
                    f"{self.path.name} has several feeds per antenna: select one, with taql's FEED1 and FEED2"
                )
