"""What a worker does for `calibrate`: solve a unit, and hand it on with the gains that hold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.blocks import apply, solve
from lofarfa.calibration.held_out import (
    Sample,
    take_sample,
)
from lofarfa.calibration.records import succeeded, usable_gains
from lofarfa.execution.step import Done
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.settings.calibrate import CalibrateSettings
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.averaging import average, block_intervals
from lofarfa.sky.block import Block


@dataclass(frozen=True, eq=False)
class Solved:
    """What the leader collects of a unit.

    Attributes
    ----------
    records : (record,) as in `calibration.records`
    handed_on : (feed, antenna) the inputs of which later stages got data
    """

    records: NDArray[np.void]
    sample: Sample | None
    handed_on: NDArray[np.bool_]


def _in_place(array: AntennaArray, records: NDArray) -> NDArray[np.void]:
    """The records, with no sound gain for the inputs that they alone show to be out of place."""
    from lofarfa.calibration.geometry import gather_responses
    from lofarfa.calibration.positions import position_faults

    flat, records = records.ravel(), records.copy()
    responses = gather_responses(array, flat, succeeded(flat) & flat["response_weights"].any(axis=-1))
    for found in position_faults(array, responses, np.ones((2, len(array)), bool)):
        records["sound"][..., found.feed, found.antenna] = False
    return records


@dataclass(frozen=True, eq=False)
class CalibrateTask:
    """Solves a unit.

    Attributes
    ----------
    hands_on : whether a later stage wants the block with its gains
    keeps_sample : whether to keep one interval's data, to try the table on
    examines : whether to measure the X–Y phase and the geometry
    """

    settings: CalibrateSettings
    hands_on: bool
    keeps_sample: bool
    examines: bool

    def __call__(self, incoming: Block) -> Done:
        settings, average_s = self.settings, self.settings.average
        block = average(incoming.with_gains(None), average_s)
        solutions = solve(
            block, settings.mask, settings.factors, diffuse_sky(settings.sky_model), examine=self.examines
        )
        sample = take_sample(block, solutions.records) if self.keeps_sample else None
        handed_on = np.zeros((2, len(block.array)), bool)
        if self.hands_on:
            records = _in_place(block.array, solutions.records) if self.examines else solutions.records
            handed_on |= np.isfinite(usable_gains(records)).any(axis=(0, 1))
            previous = incoming.gains
            if previous is not None:
                previous = previous[
                    block_intervals(incoming, average_s)[:-1], :: incoming.channels_per_subband
                ]
            incoming = apply(incoming, records, average_s, previous)
        return Done(incoming, solutions.rows, Solved(solutions.records.ravel(), sample, handed_on))
