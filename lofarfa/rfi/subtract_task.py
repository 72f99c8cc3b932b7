"""What workers do for `lofarfa subtract`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.execution.step import Done
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.search import Search
from lofarfa.sky.block import Block
from lofarfa.sky.model_visibilities import ModelVisibilities, Snapshot


@dataclass(frozen=True, eq=False)
class Subtracted:
    """`flagged` is (time, channel). `change` is None where the unit stays as it is."""

    change: ModelVisibilities | None
    detections: list[Detection]
    flagged: NDArray[np.bool_]
    worst: Snapshot | None


@dataclass(frozen=True, eq=False)
class SubtractTask:
    search: Search
    hands_on: bool  # whether another stage wants the cleaned block

    def __call__(self, block: Block) -> Done:
        found = self.search(block)
        change = found.change
        if self.hands_on:
            block = change.applied(block)
        result = Subtracted(
            change if change.touched.any() else None, found.detections, change.flagged, found.worst
        )
        return Done(block, found.fits, result)
