"""Rows, of one baseline each, to Hermitian matrices and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.samples import batches


def mirrored_places(rows: NDArray, columns: NDArray, count: int) -> NDArray[np.intp]:
    """(count, count) places among some elements, then their mirror images, then one for what is absent."""
    numbers, places = np.arange(len(rows)), np.full((count, count), 2 * len(rows))
    places[columns, rows] = numbers + len(rows)
    places[rows, columns] = numbers
    return places


def _mirrored(polarisations: Sequence[str]) -> list[int]:
    """Element [j, i] of XY is the conjugate of element [i, j] of YX."""
    return [polarisations.index(name[::-1]) for name in polarisations]


@lru_cache(maxsize=4)
def _places(first: bytes, second: bytes, count: int) -> NDArray[np.intp] | None:
    """The `mirrored_places` of baselines. None if one comes twice, or has no antenna."""
    rows, columns = np.frombuffer(first, np.intp), np.frombuffer(second, np.intp)
    numbers, places = np.arange(len(rows)), mirrored_places(rows, columns, count)
    mirrors = numbers + len(rows) * (rows != columns)
    is_sound = (places[rows, columns] == numbers).all() and (places[columns, rows] == mirrors).all()
    return places if is_sound and min(rows.min(), columns.min()) >= 0 else None


@dataclass(frozen=True, eq=False)
class Baselines:
    """The rows of some integrations.

    Attributes
    ----------
    time, w_m : (row,) the place in a block, and the w by which each was phased
    first, second : places in the array, or −1 for no antenna. They are (row,); or, if the times come in order
        and all have the same baselines, they may be (baseline,)
    """

    time: NDArray[np.intp]
    first: NDArray[np.intp]
    second: NDArray[np.intp]
    w_m: NDArray[np.float64]
    n_times: int
    n_antennas: int

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def ends(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """(row,) `first` and `second`."""
        count = len(self) // len(self.first)
        return np.tile(self.first, count), np.tile(self.second, count)

    @cached_property
    def known(self) -> NDArray[np.bool_]:
        """(row,) whether both antennas are in the array."""
        return np.tile((self.first >= 0) & (self.second >= 0), len(self) // len(self.first))

    @cached_property
    def pairs(self) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        """(baseline,) `first` and `second`, if the rows are a grid of times and distinct baselines."""
        count, extra = divmod(len(self), self.n_times)
        if extra or (self.time.reshape(-1, count) != np.arange(self.n_times)[:, None]).any():
            return None
        first, second = self.first[:count], self.second[:count]
        if (self.first.reshape(-1, count) != first).any() or (self.second.reshape(-1, count) != second).any():
            return None
        is_sound = _places(first.tobytes(), second.tobytes(), self.n_antennas) is not None
        return (first, second) if is_sound else None

    @cached_property
    def has_repeats(self) -> bool:
        """Whether some rows share a time and a baseline."""
        if self.pairs:
            return False
        time, first, second = (place[self.known] for place in (self.time, *self.ends))
        taken = np.zeros((self.n_times, self.n_antennas, self.n_antennas), bool)
        taken[time, np.minimum(first, second), np.maximum(first, second)] = True
        return bool(np.count_nonzero(taken) < len(time))

    def grid(self, values: NDArray) -> NDArray:
        """(time, channel, polarisation, 1, baseline) of (channel, polarisation, row), given `pairs`."""
        return np.moveaxis(values.reshape(*values.shape[:2], self.n_times, 1, -1), 2, 0)

    def square(self, grid: NDArray, polarisations: Sequence[str], missing: float = np.nan) -> NDArray:
        """(..., polarisation, antenna, antenna) of values that are laid out as a `grid`."""
        assert self.pairs
        count, places = grid.shape[-1], _places(*(end.tobytes() for end in self.pairs), self.n_antennas)
        matrices = np.empty((*grid.shape[:-2], self.n_antennas, self.n_antennas), grid.dtype)
        for part in batches(len(grid), grid.shape[1:]):
            own = grid[part][..., 0, :]
            both = np.empty((*own.shape[:-1], 2 * count + 1), grid.dtype)
            both[..., :count], both[..., -1] = own, missing
            for place, other in enumerate(_mirrored(polarisations)):
                np.conjugate(own[..., other, :], out=both[..., place, count:-1])
            both.take(np.asarray(places), axis=-1, mode="wrap", out=matrices[part])
        return matrices

    def matrices(self, values: NDArray, polarisations: Sequence[str], missing: float) -> NDArray:
        """(time, channel, polarisation, antenna, antenna) of (channel, polarisation, row) values.

        Rows that share a place are added up, and `missing` must then be zero.
        """
        if self.pairs:
            return self.square(self.grid(values), polarisations, missing)
        shape, mirrored = (self.n_times, *values.shape[:2]), _mirrored(polarisations)
        matrices = np.full((*shape, self.n_antennas, self.n_antennas), missing, values.dtype)
        time, first, second = (place[self.known] for place in (self.time, *self.ends))
        values = np.moveaxis(values, 2, 0)[self.known]
        there: Any = np.s_[time, :, :, first, second]
        back: Any = np.s_[time, :, :, second, first]
        if self.has_repeats:
            np.add.at(matrices, back, values[..., mirrored].conj() * (first != second)[:, None, None])
            np.add.at(matrices, there, values)
        else:
            matrices[back], matrices[there] = values[..., mirrored].conj(), values
        return matrices

    def take(self, matrices: NDArray, part: slice) -> list[NDArray]:
        """For each polarisation, (row, channel) of some rows, from contiguous matrices of all the times."""
        size, (_, n_channels, n_products) = self.n_antennas**2, matrices.shape[:3]
        first, second = (end[part].clip(0) for end in self.ends)
        index = self.time[part] * (n_channels * n_products * size) + first * self.n_antennas + second
        index = index[:, None] + np.arange(n_channels) * (n_products * size)
        return [matrices.reshape(-1)[own * size :].take(index, mode="wrap") for own in range(n_products)]
