"""Trying the old and the new table on data that the new one was not made from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.comparison import Comparison, compare
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import ingest, table_gains
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block

_SPARE_SUBBANDS = 8  # with this many, the band fit does not miss one


def choose_test(summaries: NDArray, clean: NDArray) -> tuple[int, bool]:
    """A well-solved record from the middle of the band, and whether the solution can do without it."""
    rows = np.flatnonzero(clean.sum(axis=1) == clean.sum(axis=1).max())
    frequencies_hz = summaries["frequency_hz"][rows]
    low, high = (
        np.quantile(frequencies_hz, 0.3, method="lower"),
        np.quantile(frequencies_hz, 0.7, method="higher"),
    )
    middle = rows[(low <= frequencies_hz) & (frequencies_hz <= high)]
    errors = np.where(clean, summaries["error"], 0).sum(axis=1)[middle]
    chosen = int(middle[np.argsort(errors)[len(middle) // 4]])
    repeated = (frequencies_hz == summaries["frequency_hz"][chosen]).sum() > 1
    return chosen, bool(repeated or len(np.unique(frequencies_hz)) >= _SPARE_SUBBANDS)


def read_again(chunks: Sequence[Chunk], summary: np.void) -> tuple[Chunk, Block]:
    """The raw data of one record, as a block of one matrix for each parallel hand."""
    for chunk in chunks:
        inside = np.flatnonzero(np.abs(chunk.times_s - summary["time_s"]) < summary["duration_s"] / 2)
        if (
            len(inside)
            and (channel := np.isclose(chunk.subband_frequencies_hz, summary["frequency_hz"], 1e-9)).any()
        ):
            break
    span_s = float(summary["duration_s"]) + chunk.integration_s
    block = average(ingest(replace(chunk.cut(inside[0], inside[-1] + 1), caltable=None), span_s), span_s)
    return chunk, replace(
        block,
        covariance=block.covariance[:, channel],
        weights=np.ones((1,) * 5),
        n_samples=block.n_samples[:, channel],
        frequencies_hz=block.frequencies_hz[channel],
    )


def try_tables(chunk: Chunk, block: Block, gains: NDArray, *, independent: bool) -> Comparison:
    """Image the block with the chunk's own table, if it has one, and with (feed, antenna) gains."""
    previous = table_gains(chunk, block.times_s, block.frequencies_hz)
    return compare(block, None if previous is None else previous[0, 0], gains, independent=independent)
