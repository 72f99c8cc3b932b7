"""The rows that `convert` writes. Those of an input that has rows never become matrices."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import dead_inputs, ingest, piece_length, table_corrections
from lofarfa.formats.ms.writer import Rows, rows_of, stored_products
from lofarfa.formats.samples import is_zero
from lofarfa.sky.block import feeds, parallel
from lofarfa.sky.spectra import Spectra


def ingested_rows(chunk: Chunk) -> Iterator[Rows]:
    """Every integration, channel and polarisation, calibrated and without dead inputs, in bounded pieces."""
    length = piece_length(chunk, channels=True)
    with chunk.held_open() as opened:
        for start in range(0, len(chunk), length):
            piece = opened.cut(start, start + length)
            if stored := piece.read_rows():
                corrections = _corrections(piece, stored[0])
                yield _corrected(piece, _in_order(piece, *stored), corrections)
            else:
                yield from rows_of(ingest(piece, cross_hands=True, channels=True).apply_gains())


def has_cross_correlations(rows: Rows, n_antennas: int) -> bool:
    return rows.flags is None or not rows.flags[:, np.not_equal(*np.triu_indices(n_antennas))].all()


def _in_order(chunk: Chunk, spectra: Spectra, weights: NDArray) -> Rows:
    """With the baselines, products, sign and scale of `Rows`."""
    names, count = stored_products(chunk.polarisations), len(chunk.array)
    data, flags = spectra.values, None if spectra.present is None else ~spectra.present
    w_m = np.zeros(data.shape[:2]) if spectra.w_m is None else spectra.w_m
    low, high = np.minimum(spectra.first, spectra.second), np.maximum(spectra.first, spectra.second)
    places, swapped = low * (2 * count - 1 - low) // 2 + high, spectra.first > spectra.second
    size = count * (count + 1) // 2

    def arranged(values: NDArray, missing: float) -> NDArray:
        whole = np.full((len(values), size, *values.shape[2:-1], len(names)), missing, values.dtype)
        for step, rows in ((1, ~swapped), (-1, swapped)):
            products = [spectra.correlations.index(name[::step]) for name in names]
            whole[:, places[rows]] = values[:, rows].take(products, axis=-1, mode="wrap")
        return whole

    if swapped.any() or list(spectra.correlations) != names or not np.array_equal(places, np.arange(size)):
        data[:, swapped] = data[:, swapped].conj()
        flags = arranged(np.zeros(data.shape, bool) if flags is None else flags, True)
        data, weights = arranged(data, 0), arranged(weights, 0)
        w_m, own_m = np.zeros(data.shape[:2]), w_m
        w_m[:, places] = np.where(swapped, -own_m, own_m)
    if spectra.conjugate == chunk.conjugate:
        data, w_m = np.conjugate(data, out=data), -w_m
    if spectra.scale != 1:
        data *= np.float32(spectra.scale)
    return Rows(chunk.times_s, np.full(len(chunk), chunk.integration_s), data, flags, weights, w_m)


def _cross_sizes(spectra: Spectra, hands: tuple[str, ...], used: NDArray) -> NDArray:
    """(time, channel, hand, antenna) mean sizes of cross-correlations among (hand, antenna) `used` inputs."""
    sizes = np.abs(spectra.values).take([spectra.correlations.index(name) for name in hands], -1, mode="wrap")
    counted = used[:, spectra.first] & used[:, spectra.second] & (spectra.first != spectra.second)
    sizes *= counted.T[:, None]
    sums = np.zeros((2, len(sizes), spectra.n_antennas, *sizes.shape[2:]), np.float32)
    for ends in (spectra.first, spectra.second):
        order = np.argsort(ends, kind="stable")
        antennas, starts = np.unique(ends[order], return_index=True)
        for antenna, rows in zip(antennas, np.split(order, starts[1:]), strict=True):
            sums[0, :, antenna] += (own := sizes[:, rows]).sum(axis=1)
            sums[1, :, antenna] += np.count_nonzero(own, axis=1)
    with np.errstate(invalid="ignore"):
        return np.moveaxis(sums[0] / sums[1], 1, 3)


def _corrections(chunk: Chunk, spectra: Spectra) -> NDArray | None:
    """To broadcast to (time, channel, feed, antenna): the table's, and zero for what is left out."""
    hands = parallel(chunk.polarisations)
    own_feeds = feeds(hands)[:, 0]
    used = np.ones((2, len(chunk.array)), bool) if chunk.excluded is None else ~chunk.excluded
    autos = spectra.autocorrelations(hands)
    power = np.where((autos != 0) & used[own_feeds], autos, np.nan)
    cross = partial(_cross_sizes, spectra, hands, used[own_feeds])
    dead = dead_inputs(power, cross, chunk.tracks)
    table = table_corrections(chunk, chunk.times_s, chunk.frequencies_hz)
    if dead is not None and dead.any():
        used = np.tile(used, (*dead.shape[:2], 1, 1))
        used[:, :, own_feeds] &= ~dead
    if table is not None:
        return np.where(used & np.isfinite(table), table, 0)
    return None if used.all() else used


def _corrected(chunk: Chunk, rows: Rows, corrections: NDArray | None) -> Rows:
    if corrections is None:
        return rows
    shape = (*rows.data.shape[::2], 2, len(chunk.array))
    by_antenna = np.broadcast_to(corrections, shape).transpose(2, 0, 3, 1).astype(np.complex64, order="C")
    first, second = np.triu_indices(len(chunk.array))
    for product, (row, column) in enumerate(feeds(stored_products(chunk.polarisations))):
        rows.data[..., product] *= by_antenna[row].conj().take(first, axis=1) * by_antenna[column].take(
            second, axis=1
        )
    return rows._replace(flags=is_zero(rows.data))
