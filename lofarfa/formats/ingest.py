"""Ingest: read a chunk in bounded pieces, look up its gains, and leave out dead inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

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
from lofarfa.sky.outliers import without_outliers

_PIECE_ELEMENTS = 2**17  # matrix elements per polarisation that are read at once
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


def without_dead_inputs(block: Block) -> Block:
    """Make missing the inputs whose auto- and cross-correlations are both far weaker than the rest."""
    parallel = block.covariance[:, :, : block.n_parallel]
    power = np.diagonal(parallel, axis1=-2, axis2=-1).real
    usual = median(power, -1, keepdims=True)
    if (power > _DEAD_POWER * usual).all():
        return block
    cross = np.abs(parallel)
    diagonal = np.arange(len(block.array))
    cross[..., diagonal, diagonal] = np.nan
    present = np.isfinite(cross)
    empty = ~present.any(axis=-1)
    cross = np.where(present, cross, 0).sum(axis=-1) / np.where(empty, np.nan, present.sum(axis=-1))
    with np.errstate(invalid="ignore"):
        cross /= median(cross, -1, keepdims=True)
    dead = (power <= _DEAD_POWER * usual) & (cross <= _DEAD_VOLTAGE)
    if block.phase_centre is None:  # on long baselines, a live station may see next to nothing
        dead |= np.isnan(power) & (cross <= _DEAD_VOLTAGE_ALONE)

    parallel_feeds = feeds(block.polarisations[: block.n_parallel])[:, 0]
    in_use = ~empty.all(axis=-1, keepdims=True)
    absent = (((dead | empty) & in_use).sum(axis=(0, 1)) * 2 > in_use.sum(axis=(0, 1))).nonzero()
    names = tuple(
        input_name(block, parallel_feeds[hand], antenna) for hand, antenna in zip(*absent, strict=True)
    )
    if dead.any():
        keep = np.ones((*dead.shape[:2], 2, len(block.array)))
        keep[:, :, parallel_feeds] = ~dead
        block = replace(block.corrected(keep), calibrated=block.calibrated)
    return replace(block, left_out=names)


def _read(chunk: Chunk, *, cross_hands: bool, channels: bool, screen: bool) -> Block:
    block = chunk.read(cross_hands=cross_hands, channels=channels)
    if chunk.conjugate:
        block = replace(block, covariance=block.covariance.conj())
    return without_outliers(block) if screen and not channels else block


def _piece_length(chunk: Chunk, channels: bool) -> int:
    n_channels = len(chunk.frequencies_hz if channels else chunk.subband_frequencies_hz)
    return max(1, _PIECE_ELEMENTS // (n_channels * len(chunk.array) ** 2))


def _averaged(chunk: Chunk, bounds: NDArray, read: Callable[[Chunk], Block], length: int) -> Iterator[Block]:
    first = 0
    while first < len(bounds) - 1:
        last = max(first + 1, int(np.searchsorted(bounds, bounds[first] + length, side="right")) - 1)
        start, stop = bounds[first], bounds[last]
        if stop - start <= length:
            yield average_times(read(chunk.cut(start, stop)), bounds[first : last + 1] - start)
        else:  # one interval that is larger than a piece: keep its running mean
            mean: list[Block] = []
            for offset in range(start, stop, length):
                piece = read(chunk.cut(offset, min(offset + length, stop)))
                both = concatenate([*mean, average_times(piece, np.array([0, len(piece.times_s)]))])
                mean = [average_times(both, np.array([0, len(both.times_s)]))]
            span_s = chunk.times_s[stop - 1] - chunk.times_s[start] + chunk.integration_s
            yield replace(mean[0], durations_s=np.array([span_s]))
        first = last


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
    if len(bounds) > len(chunk):
        block = read(chunk)
    else:
        with chunk.held_open():
            block = concatenate(list(_averaged(chunk, bounds, read, _piece_length(chunk, channels))))
    return without_dead_inputs(block).with_gains(table_gains(chunk, block.times_s, block.frequencies_hz))


def ingest_pieces(chunk: Chunk) -> Iterator[Block]:
    """Every integration, channel and polarisation, as blocks of a bounded size."""
    length = _piece_length(chunk, channels=True)
    for start in range(0, len(chunk), length):
        yield ingest(
            chunk.for_rows().cut(start, start + length), cross_hands=True, channels=True
        ).apply_gains()
