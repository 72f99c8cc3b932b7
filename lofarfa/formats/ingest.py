"""Ingest: read a chunk in bounded pieces, look up its gains, and leave out dead inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.factor.robust import median
from lofarfa.formats.caltable import is_caltable, read_caltable
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.h5parm import read_gains
from lofarfa.formats.station_setup import caltable_setup, refuse_foreign_caltable
from lofarfa.sky import stations
from lofarfa.sky.averaging import average_times, interval_bounds
from lofarfa.sky.block import Block, concatenate, feeds
from lofarfa.sky.outliers import Square, is_unsuspicious, without_outliers

# Matrix elements per polarisation that are read at once: these stay in the cache. A piece grows up to the
# second to hold enough integrations for a corrupt sample to stand out among them.
_PIECE_ELEMENTS, _MOST_ELEMENTS, _LEAST_TIMES = 2**18, 2**21, 10
_MOST_MEANS = 5  # of pieces, that are held before they are averaged in turn
# An input with no antenna has only its receiver's noise. Levels are relative to the median input.
_DEAD_POWER = 10 ** (-13 / 10)  # 13 dB less power
_DEAD_VOLTAGE = 10 ** (-10 / 20)  # and 10 dB less of the sky in its cross-correlations
_DEAD_VOLTAGE_ALONE = 10 ** (-30 / 20)  # 30 dB less, where there is no autocorrelation to go by


def table_corrections(chunk: Chunk, times_s: NDArray, frequencies_hz: NDArray) -> NDArray | None:
    """The corrections of the chunk's table, to broadcast to (time, channel, feed, antenna).

    A table that does not go with the data is refused.
    """
    if chunk.caltable is None:
        return None
    if not is_caltable(chunk.caltable):
        names, conjugated = chunk.array.antenna_names, chunk.ms_is_conjugate
        with np.errstate(invalid="ignore", divide="ignore"):
            return 1 / read_gains(chunk.caltable, names, times_s, frequencies_hz, conjugated=conjugated)
    array = stations.with_rcus(chunk.array)
    if array.rcus is None:
        raise InputError(
            f"{chunk.path.name} is not from one LOFAR station, so no CalTable fits it: use an H5parm"
        )
    refuse_foreign_caltable(chunk.caltable, array, chunk.band.mode)
    # A low-band table goes by frequency, so that it serves on either clock.
    band = stations.BandMode(chunk.band.mode, caltable_setup(chunk.caltable).get("clock") == "160")
    subbands = band.subband(frequencies_hz).clip(0, stations.N_SUBBANDS - 1)
    return read_caltable(chunk.caltable).usable_corrections[subbands][None, :, array.rcus.T]


def table_gains(chunk: Chunk, times_s: NDArray, frequencies_hz: NDArray) -> NDArray | None:
    """The gains of the chunk's table, to broadcast to (time, channel, feed, antenna); NaN where unknown."""
    if (corrections := table_corrections(chunk, times_s, frequencies_hz)) is None:
        return None
    with np.errstate(invalid="ignore"):
        return 1 / np.where(corrections == 0, np.nan, corrections)


def input_name(block: Block, feed: int, antenna: int) -> str:
    """Such as "RS509LBA046 X (RCU 92)"."""
    letter = next(name[0] for name in block.polarisations if feeds([name])[0, 0] == feed)
    rcu = "" if block.array.rcus is None else f" (RCU {block.array.rcus[antenna, feed]})"
    return f"{block.array.antenna_names[antenna]} {letter}{rcu}"


def dead_inputs(power: NDArray, cross: Callable[[], NDArray], tracks: bool) -> NDArray[np.bool_] | None:
    """(..., antenna) whose auto- and cross-correlations are both far weaker than the rest.

    `cross` gives the mean size of each one's cross-correlations. Both are NaN where there are none.
    None if every input has its power, which is then all that is looked at.
    """
    if (power.min(axis=-1) > _DEAD_POWER * power.max(axis=-1)).all():
        return None
    if (power > (least := _DEAD_POWER * median(power, -1, keepdims=True))).all():
        return None
    with np.errstate(invalid="ignore"):
        levels = (sizes := cross()) / median(sizes, -1, keepdims=True)
    dead = (power <= least) & (levels <= _DEAD_VOLTAGE)
    # On long baselines, a live station may see next to nothing.
    return dead if tracks else dead | (np.isnan(power) & (levels <= _DEAD_VOLTAGE_ALONE))


def without_dead_inputs(block: Block) -> Block:
    """Make the `dead_inputs` missing, in the block's own arrays, and name them and those without data."""
    parallel = block.covariance[:, :, : block.n_parallel]

    @cache
    def cross() -> NDArray:
        sizes, diagonal = np.abs(parallel), np.arange(len(block.array))
        sizes[..., diagonal, diagonal] = np.nan
        np.copyto(sizes, 0, where=(missing := ~np.isfinite(sizes)))
        with np.errstate(invalid="ignore"):
            return sizes.sum(axis=-1) / (len(diagonal) - np.count_nonzero(missing, axis=-1))

    if (dead := dead_inputs(np.diagonal(parallel, axis1=-2, axis2=-1).real, cross, block.tracks)) is None:
        return block
    parallel_feeds, empty = feeds(block.polarisations[: block.n_parallel])[:, 0], np.isnan(cross())
    in_use = ~empty.all(axis=-1, keepdims=True)
    absent = (((dead | empty) & in_use).sum(axis=(0, 1)) * 2 > in_use.sum(axis=(0, 1))).nonzero()
    names = tuple(
        input_name(block, parallel_feeds[hand], antenna) for hand, antenna in zip(*absent, strict=True)
    )
    for hand, feed in enumerate(parallel_feeds):
        time, channel, antenna = dead[:, :, hand].nonzero()
        for product, (row, column) in enumerate(feeds(block.polarisations)):
            if row == feed:
                block.covariance[time, channel, product, antenna] = np.nan
            if column == feed:
                block.covariance[time, channel, product, :, antenna] = np.nan
    return replace(block, left_out=names)


def _as_given(chunk: Chunk, block: Block) -> Block:
    """With --conjugate."""
    if not chunk.conjugate:
        return block
    spectra = block.spectra and replace(block.spectra, conjugate=not block.spectra.conjugate)
    return replace(block, covariance=block.covariance.conj(), spectra=spectra)


def _squared(block: Block, square: Square | None) -> Block:
    if square is None:
        return block
    weights = np.nan_to_num(square(block.weights)) if block.weights.shape[-1] > 1 else block.weights
    return replace(block, covariance=square(block.covariance), weights=weights)


def _read(chunk: Chunk, bounds: NDArray, *, cross_hands: bool, channels: bool, screen: bool) -> Block:
    """Averaged between those bounds. Halves of matrices are screened and averaged in half the time."""
    block, square = chunk.read_halves(cross_hands=cross_hands, channels=channels)
    block = _as_given(chunk, block)
    if screen and not channels:
        if square and len(bounds) <= len(chunk) and is_unsuspicious(block, square):
            block = replace(block, outliers=np.zeros(block.covariance.shape[:3], np.intp))
        else:
            block, square = without_outliers(_squared(block, square)), None
    return _squared(average_times(block, bounds), square)


def piece_length(chunk: Chunk, channels: bool, elements: int = _PIECE_ELEMENTS) -> int:
    """How many integrations are read at once."""
    n_channels = len(chunk.frequencies_hz if channels else chunk.subband_frequencies_hz)
    return max(1, elements // (n_channels * len(chunk.array) ** 2))


def _mean(block: Block) -> Block:
    return average_times(block, np.array([0, len(block.times_s)]))


def _averaged(chunk: Chunk, bounds: NDArray, read: Callable[..., Block], length: int) -> Iterator[Block]:
    first = 0
    while first < len(bounds) - 1:
        last = max(first + 1, int(np.searchsorted(bounds, bounds[first] + length, side="right")) - 1)
        start, stop = bounds[first], bounds[last]
        if stop - start <= length:
            yield read(chunk.cut(start, stop), bounds[first : last + 1] - start)
        else:  # one interval that is larger than a piece: keep its running mean
            count = -(-(stop - start) // length)
            means: list[Block] = []
            for low, high in pairwise(start + np.arange(count + 1) * (stop - start) // count):
                means.append(read(chunk.cut(low, high), np.array([0, high - low])))
                if len(means) == _MOST_MEANS or high == stop:
                    means = [_mean(concatenate(means))]
            span_s = chunk.times_s[stop - 1] - chunk.times_s[start] + chunk.integration_s
            yield replace(means[0], durations_s=np.array([span_s]))
        first = last


def _joined(pieces: Iterator[Block], n_times: int) -> Block:
    """As `concatenate`, but each piece's covariances are let go before the next is read."""
    first = next(pieces)
    if len(first.times_s) == n_times:
        return first
    covariance = np.empty((n_times, *first.covariance.shape[1:]), first.covariance.dtype)
    rest, start = [], 0
    for piece in chain([first], pieces):
        covariance[start : start + len(piece.times_s)] = piece.covariance
        start += len(piece.times_s)
        rest.append(replace(piece, covariance=covariance[:0]))
    return replace(concatenate(rest), covariance=covariance)


def ingest(
    chunk: Chunk,
    average_s: float | None = None,
    *,
    cross_hands: bool = False,
    channels: bool = False,
    screen: bool = False,
) -> Block:
    """The chunk as one block, averaged to intervals of `average_s`, beside the gains of its table.

    Only the block has to fit in memory: the integrations that are averaged pass through in pieces.
    With `screen`, and unless `channels`, corrupt samples are left out before they can spoil an average.
    """
    read = partial(_read, cross_hands=cross_hands, channels=channels, screen=screen)
    bounds = interval_bounds(chunk.times_s, chunk.integration_s, average_s)
    length = piece_length(chunk, channels)
    if screen and not channels:
        # Without intervals to go by, a piece that is cut short could leave too few for the next.
        wanted = _LEAST_TIMES if len(bounds) <= len(chunk) else len(chunk)
        length = min(max(length, wanted), piece_length(chunk, channels, _MOST_ELEMENTS))
    with chunk.held_open() as opened:
        block = _joined(_averaged(opened, bounds, read, length), len(bounds) - 1)
    return _ingested(chunk, block)


def ingest_spectra(chunk: Chunk) -> Block:
    """Every integration, channel and polarisation. Channels that are stored as rows are left so."""
    if chunk.channels_per_subband > 1 and (block := chunk.read_spectra()):
        return _ingested(chunk, _as_given(chunk, block))
    return ingest(chunk, cross_hands=True, channels=True)


def _ingested(chunk: Chunk, block: Block) -> Block:
    return without_dead_inputs(block).with_gains(table_gains(chunk, block.times_s, block.frequencies_hz))
