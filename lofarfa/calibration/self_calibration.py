"""Blocks with their own gains taken out, for the verbs that calibrate raw data as they go."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.blocks import apply, solve_together
from lofarfa.calibration.examined import Examined, holds_any
from lofarfa.calibration.faults import EXCHANGED, MISPLACED
from lofarfa.calibration.geometry import Responses, clock_lags_s, gather_responses
from lofarfa.calibration.positions import position_faults
from lofarfa.calibration.records import has_responses
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.galaxy import GALAXY, DiffuseSky


class SelfCalibrated(NamedTuple):
    """`failed` are the rows of its fits that failed."""

    block: Block
    failed: list[dict[str, Any]]
    examined: Examined


def drop_out_of_place(array: AntennaArray, records: NDArray) -> tuple[Responses | None, tuple[str, ...]]:
    """Mark as not sound the inputs whose position a unit's records put in doubt.

    Returns their responses, if they have any, and the antennas that are certainly out of place.
    """
    if not (wanted := has_responses(records.ravel())).any():
        return None, ()
    responses = gather_responses(array, records.ravel(), wanted)
    findings = position_faults(array, responses, np.ones((2, len(array)), bool))
    for found in findings:
        records["sound"][..., found.feed, found.antenna] = False
    return responses, tuple(
        array.antenna_names[found.antenna] for found in findings if found.fault in (EXCHANGED, MISPLACED)
    )


def self_calibrate(
    blocks: Sequence[Block], places: NDArray, wavelengths: float | None = None, diffuse: DiffuseSky = GALAXY
) -> list[SelfCalibrated]:
    """Averaged blocks of one array. Those that hold the `places` of a `GeometryCheck` are examined."""
    results, examine = [], [holds_any(block, places) for block in blocks]
    found = solve_together(blocks, wavelengths, None, diffuse, examine=examine)
    for block, own in zip(blocks, found, strict=True):
        responses, names = drop_out_of_place(block.array, own.records)
        examined = Examined(clock_lags_s(responses) if responses else np.empty((0, 2)), names)
        failed = [row for row in own.rows if row["status"] != status.OK]
        results.append(SelfCalibrated(apply(block, own.records, None).apply_gains(), failed, examined))
    return results
