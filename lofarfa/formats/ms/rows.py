"""The rows of an MS that make up a chunk."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.baselines import BaselineChunk, Fetch
from lofarfa.formats.chunk import Subtract
from lofarfa.formats.ms.tables import open_table
from lofarfa.formats.samples import StoredRows
from lofarfa.formats.scatter import Baselines
from lofarfa.sky.model_visibilities import ModelVisibilities

_SKY_RAD_PER_S = 1e-4  # a little more than the Earth turns


@dataclass
class MainTable:
    """Ranges of the rows of an open table. `channels` are a slice, or None for all.

    `last` are the UVW and the antennas of the last integration that was read: the antenna columns are the
    slowest to read, and the next one most likely has the same.
    """

    table: Any
    last: tuple[NDArray, NDArray, NDArray] | None = None

    def get(self, name: str, start: int, count: int, channels: slice | None = None) -> NDArray:
        if channels is None:
            return self.table.getcol(name, start, count)
        return self.table.getcolslice(name, *_corners(channels), [], start, count)

    def get_into(self, out: NDArray[np.complex64], name: str, start: int, channels: slice | None) -> NDArray:
        if channels is None and self.table.coldatatype(name) == "complex":
            self.table.getcolnp(name, out, start, len(out))
        else:
            out[...] = self.get(name, start, len(out), channels)
        return out

    def put(self, name: str, start: int, values: NDArray, channels: slice | None) -> None:
        if channels is None:
            self.table.putcol(name, values, start, len(values))
        else:
            self.table.putcolslice(name, values, *_corners(channels), [], start, len(values))


def _corners(channels: slice) -> tuple[list[int], list[int]]:
    return [channels.start, -1], [channels.stop - 1, -1]


@dataclass(frozen=True, eq=False, kw_only=True)
class MSChunk(BaselineChunk):
    """Part of one spectral window.

    Attributes
    ----------
    runs : (run, 3) the slot, first row and number of rows of each run, by rising slot
    places : for each ANTENNA row, its place in `array`, or −1
    n_window_channels : of the whole spectral window
    opened : the main table, within `held_open`
    """

    runs: NDArray[np.int64]
    places: NDArray[np.intp]
    n_window_channels: int
    data_column: str
    weight_column: str
    opened: MainTable | None = None

    @property
    def ms_is_conjugate(self) -> bool:
        return (self.uvw_sign < 0) != self.conjugate

    def cut(self, start: int, stop: int) -> Self:
        part = super().cut(start, stop)
        first, last = np.searchsorted(self.runs[:, 0], [part.slots[0], part.slots[-1] + 1])
        return replace(part, runs=self.runs[first:last])

    @property
    def stored_channels(self) -> slice | None:
        """As `MainTable` takes them."""
        is_whole = len(self.channels) == self.n_window_channels
        return None if is_whole else slice(self.channels.start, self.channels.stop)

    @contextmanager
    def held_open(self) -> Iterator[Self]:
        with open_table(self.path) as table:
            yield replace(self, opened=MainTable(table))

    def copy_to(self, target: Path) -> None:
        from lofarfa.formats.ms.update import copy_ms

        copy_ms(self.path, target, self.data_column)

    def changed_copy(self, target: Path) -> AbstractContextManager[Subtract]:
        from lofarfa.formats.ms.update import changed_copy

        return changed_copy(target, self.data_column)

    def check_new_column(self, name: str, job: str, *, overwrite: bool) -> None:
        from lofarfa.formats.ms.update import check_new_column

        check_new_column(self.path, name, self.data_column, job, overwrite=overwrite)

    def write_new_column(self, name: str, job: str, changes: Iterable[tuple[Any, ModelVisibilities]]) -> None:
        from lofarfa.formats.ms.update import write_new_column

        write_new_column(self.path, name, self.data_column, job, changes)

    def find_rows(self, main: MainTable) -> tuple[Baselines, MainTable, int]:
        """The chunk's rows, a table in which they follow one another, and the first one's number there."""
        slot, first_row, n_rows = self.runs[np.argsort(self.runs[:, 1])].T
        time = np.repeat(slot - self.slots[0], n_rows)
        start = int(first_row[0])
        if first_row[-1] + n_rows[-1] - start != len(time):
            numbers = np.arange(len(time)) + np.repeat(first_row - (np.cumsum(n_rows) - n_rows), n_rows)
            main, start = MainTable(main.table.selectrows(numbers)), 0
        uvw_m, count, period = main.get("UVW", start, len(time)), len(self.array), len(time) // len(self)

        def antennas(n_rows: int) -> list[NDArray]:
            return [self.places[main.get(name, start, n_rows)] for name in ("ANTENNA1", "ANTENNA2")]

        has_all = period in (count * (count - 1) // 2, count * (count + 1) // 2)
        is_grid = (
            has_all and (np.diff(slot) >= 0).all() and (np.bincount(slot - slot[0], n_rows) == period).all()
        )
        if is_grid and self._is_drift(np.diff(uvw_m.reshape(len(self), -1), axis=0)):
            last = main.last
            is_known = last and len(last[0]) == period and self._is_drift(uvw_m[:period] - last[0])
            first, second = last[1:] if last and is_known else antennas(period)
            main.last = uvw_m[-period:], first, second
        else:
            first, second = antennas(len(time))
        return Baselines(time, first, second, uvw_m[:, 2], len(self), count), main, start

    def _is_drift(self, steps_m: NDArray) -> bool:
        """Whether these steps of UVW, from one integration to the next, are those of the same baselines."""
        drift_m = _SKY_RAD_PER_S * min(self.integration_s, 30) * self.array.baseline_range_m[1]
        return bool(-drift_m < steps_m.min(initial=0) and steps_m.max(initial=0) < drift_m)

    def flags(self, main: MainTable, start: int, count: int) -> NDArray[np.bool_]:
        """(row, channel, correlation), with those of whole rows."""
        flags = main.get("FLAG", start, count, self.stored_channels)
        if (flagged := main.get("FLAG_ROW", start, count)).any():
            flags[flagged] = True
        return flags

    def _fetch(self, main: MainTable, start: int, part: slice, out: NDArray) -> StoredRows:
        rows, channels = (start + part.start, len(out)), self.stored_channels
        if self.weight_column == "WEIGHT":
            weights = main.get("WEIGHT", *rows)[:, None]
        else:
            weights = main.get(self.weight_column, *rows, channels)
        data = main.get_into(out, self.data_column, rows[0], channels)
        return StoredRows(data, self.flags(main, *rows), weights)

    @contextmanager
    def _open_rows(self) -> Iterator[tuple[Baselines, Fetch]]:
        with nullcontext(self) if self.opened else self.held_open() as chunk:
            assert chunk.opened
            rows, main, start = self.find_rows(chunk.opened)
            yield rows, partial(self._fetch, main, start)

    def _refuse_unlike_repeats(self) -> None:
        with open_table(self.path) as table:
            rows, main, start = self.find_rows(MainTable(table))
            if len(np.unique([main.get(name, start, len(rows)) for name in ("FEED1", "FEED2")])) > 1:
                raise InputError(
                    f"{self.path.name} has several feeds per antenna: select one, with taql's FEED1 and FEED2"
                )
