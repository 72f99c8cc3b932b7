"""A batch of stored rows: which of their samples are usable, and their means over channels."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

_BATCH_VALUES = 2**18  # visibilities that are worked on at once: they stay in the cache, and repay the calls
_MANY_CHANNELS = 32


class StoredRows(NamedTuple):
    """(row, channel, correlation) as stored. `weights` may have one channel. The others get overwritten."""

    data: NDArray[np.complex64]
    flags: NDArray[np.bool_]
    weights: NDArray[np.floating]


class Samples(NamedTuple):
    """The same, with `data` zero where `bad`, which is None if none is. `weights` may be one number."""

    data: NDArray[np.complex64]
    bad: NDArray[np.bool_] | None
    weights: NDArray[np.floating]

    def usable_weights(self) -> NDArray[np.floating]:
        """Zero where a sample is bad."""
        return self.weights if self.bad is None else np.where(self.bad, np.float32(0), self.weights)

    def mean_weights(self) -> NDArray[np.floating]:
        """(row, correlation) over the channels, or one number."""
        if not (weights := self.usable_weights()).ndim:
            return weights
        return _sums(weights, weights.shape[1])[:, 0] / np.float32(weights.shape[1])


def batches(n_rows: int, cell: tuple[int, ...]) -> Iterator[slice]:
    """For rows that each have a cell of this shape."""
    step = max(1, _BATCH_VALUES // int(np.prod(cell)))
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def both_parts(truths: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Where something holds of the real and the imaginary part, which alternate in a contiguous array."""
    return truths.view(np.uint16) == 0x0101


def is_zero(data: NDArray[np.complexfloating]) -> NDArray[np.bool_]:
    """`data == 0` for contiguous data, and several times as quick."""
    return both_parts(data.view(data.real.dtype) == 0)


def screened(stored: StoredRows) -> Samples:
    """A sample is bad if it is flagged, has no weight, or is zero or not finite."""
    data, bad, weights = stored
    least, most = weights.min(), weights.max()
    if not 0 < least <= most < np.inf:
        bad |= ~((weights > 0) & (weights < np.inf))
    bad |= is_zero(data)  # correlators write zeros for what they lost, and not every writer flags them
    parts = data.reshape(-1).view(np.float32)
    with np.errstate(all="ignore"):
        if not np.isfinite(parts @ parts):
            bad |= ~np.isfinite(data)
    weights = np.asarray(least) if least == most else weights
    if not bad.any():
        return Samples(data, None, weights)
    np.copyto(data, 0, where=bad)
    return Samples(data, bad, weights)


def _sums(values: NDArray, merged: int) -> NDArray:
    """Of each `merged` channels of finite (row, channel, correlation) values, in single precision.

    Matrix products are far quicker than sums along a short middle axis.
    """
    if merged == 1:
        return values
    parts = values.view(np.float32) if values.dtype.kind == "c" else values.astype(np.float32, copy=False)
    width = parts.shape[2]
    if merged >= _MANY_CHANNELS:
        sums = np.ones(merged, np.float32) @ parts.reshape(-1, merged, width)
    else:
        sums = parts.reshape(-1, merged * width) @ np.tile(np.eye(width, dtype=np.float32), (merged, 1))
    return sums.view(np.result_type(values, np.float32)).reshape(len(values), -1, values.shape[2])


class Column:
    """An array that is filled some rows at a time. `whole` is one number for as long as all have the same."""

    whole: NDArray

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, axis: int) -> None:
        self.shape, self.dtype, self.axis = shape, dtype, axis

    def put(self, rows: slice, values: NDArray | np.generic) -> None:
        """Rows come in order, and are the first axis of `values`."""
        if not rows.start:
            self.whole = np.asarray(values.flat[0], self.dtype)
        if not self.whole.ndim and (values.ndim or values != self.whole):
            self.whole = np.full(self.shape, self.whole, self.dtype)
        if self.whole.ndim:
            np.moveaxis(self.whole, self.axis, 0)[rows] = values


class ChannelMeans:
    """Weighted means of each `merged` channels, for some of the stored products.

    Attributes
    ----------
    values, weights : (channel, product, row) the means, NaN where there is nothing, and their total weights
    shares : (channel, row) of the samples that are usable, in the product that has most
    """

    def __init__(self, n_rows: int, n_channels: int, products: list[int], merged: int) -> None:
        self.products, self.merged = products, merged
        self.values = np.empty((n_channels // merged, len(products), n_rows), np.complex64)
        self.weights = Column(self.values.shape, np.float32, axis=2)
        self.shares = Column(self.values.shape[::2], np.float32, axis=1)

    def _picked(self, values: NDArray) -> NDArray:
        """(row, channel, product), laid out as `self.values` is."""
        return np.moveaxis(np.stack([values[..., product].T for product in self.products], axis=1), 2, 0)

    def add(self, rows: slice, samples: Samples) -> None:
        (data, bad, weights), merged = samples, self.merged
        counts = np.array(merged, np.float32) if bad is None else self._picked(_sums(~bad, merged))
        if weights.ndim and weights.shape[1] > 1 and merged > 1:
            weights = samples.usable_weights()
            data, divisors = data * weights, self._picked(_sums(weights, merged))
            totals = divisors
        else:
            divisors, totals = counts, (self._picked(weights) if weights.ndim else weights) * counts
            totals = totals if bad is None else np.where(counts > 0, totals, np.float32(0))
        sums, own = _sums(data, merged), self.values[..., rows]
        for place, product in enumerate(self.products):
            own[:, place] = sums[..., product].T
        if merged > 1:
            with np.errstate(invalid="ignore", divide="ignore"):
                own *= 1 / (np.moveaxis(divisors, 0, 2) if divisors.ndim else divisors)
        elif bad is not None:
            np.copyto(own, np.nan, where=np.moveaxis(counts, 0, 2) == 0)
        self.weights.put(rows, totals)
        self.shares.put(
            rows, np.float32(1) if bad is None else reduce(np.maximum, counts.T).T / np.float32(merged)
        )
