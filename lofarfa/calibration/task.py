"""What a worker does for `calibrate`: solve a unit, and hand it on with the gains that hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.blocks import apply, solve_together
from lofarfa.calibration.examined import Examination, holds_any
from lofarfa.calibration.held_out import Sample, take_sample
from lofarfa.calibration.records import usable_gains
from lofarfa.calibration.self_calibration import drop_out_of_place
from lofarfa.execution.step import Done, Task
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.settings.calibrate import CalibrateSettings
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


@dataclass(frozen=True, eq=False)
class CalibrateTask:
    """Solves units.

    Attributes
    ----------
    hands_on : whether a later stage wants the blocks with their gains
    sampled : (place, 2) times and frequencies. Their units keep one interval's data, to try the table on
    examination : its units measure the X–Y phase and the geometry
    """

    settings: CalibrateSettings
    hands_on: bool
    sampled: NDArray[np.float64]
    examination: Examination

    def __call__(self, incoming: Block) -> Done:
        return self.together([incoming])[0]

    def together(self, incoming: Sequence[Block], _tasks: Sequence[Task] = ()) -> list[Done]:
        """The tasks of all units are alike."""
        settings, dones = self.settings, []
        blocks = [average(block.with_gains(None), settings.average) for block in incoming]
        examine = [holds_any(block, self.examination.places) for block in blocks]
        found = solve_together(
            blocks, settings.mask, settings.factors, diffuse_sky(settings.sky_model), examine=examine
        )
        for onward, block, solutions in zip(incoming, blocks, found, strict=True):
            sample = take_sample(block, solutions.records) if holds_any(block, self.sampled) else None
            handed_on = np.zeros((2, len(block.array)), bool)
            if self.hands_on:
                records = solutions.records.copy()
                drop_out_of_place(block.array, records, self.examination.out_of_place)
                handed_on |= np.isfinite(usable_gains(records)).any(axis=(0, 1))
                if (previous := onward.gains) is not None:
                    firsts = block_intervals(onward, settings.average)[:-1]
                    previous = previous[firsts, :: onward.channels_per_subband]
                onward = apply(onward, records, settings.average, previous)
            dones.append(Done(onward, solutions.rows, Solved(solutions.records.ravel(), sample, handed_on)))
        return dones
