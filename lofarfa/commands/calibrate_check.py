"""Trying the old and the new table on data that the new one was not made from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.stretch import Stretch
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block
from lofarfa.sky.gains.comparison import Comparison, compare
from lofarfa.stages.ingest import ingest, table_gains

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


def read_again(stretches: Sequence[Stretch], summary: np.void) -> tuple[Stretch, Block]:
    """The raw data of one record, as a block of one matrix for each parallel hand."""
    for stretch in stretches:
        inside = np.flatnonzero(np.abs(stretch.times_s - summary["time_s"]) < summary["duration_s"] / 2)
        if (
            len(inside)
            and (channel := np.isclose(stretch.subband_frequencies_hz, summary["frequency_hz"], 1e-9)).any()
        ):
            break
    span_s = float(summary["duration_s"]) + stretch.integration_s
    block = average(ingest(replace(stretch.cut(inside[0], inside[-1] + 1), caltable=None), span_s), span_s)
    return stretch, replace(
        block,
        covariance=block.covariance[:, channel],
        weights=np.ones((1,) * 5),
        n_samples=block.n_samples[:, channel],
        frequencies_hz=block.frequencies_hz[channel],
        corrections=None,
    )


def try_tables(stretch: Stretch, block: Block, gains: NDArray, *, independent: bool) -> Comparison:
    """Image the block with the stretch's own table, if it has one, and with (feed, antenna) gains."""
    previous = table_gains(stretch, block.times_s, block.frequencies_hz)
    return compare(block, None if previous is None else previous[0, 0], gains, independent=independent)
