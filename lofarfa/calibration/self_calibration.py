"""Blocks with their own gains taken out, for the verbs that calibrate raw data as they go."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.blocks import apply, solve_together
from lofarfa.calibration.examined import Examination, Examined, holds_any
from lofarfa.calibration.faults import EXCHANGED, MISPLACED
from lofarfa.calibration.geometry import Responses, clock_lags_s, gather_responses
from lofarfa.calibration.positions import position_faults
from lofarfa.calibration.records import has_responses
from lofarfa.execution.run import Antenna
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.galaxy import GALAXY, DiffuseSky


class SelfCalibrated(NamedTuple):
    """`failed` are the rows of its fits that failed."""

    block: Block
    failed: list[dict[str, Any]]
    examined: Examined


def drop_out_of_place(
    array: AntennaArray, records: NDArray, known: frozenset[Antenna]
) -> tuple[Responses | None, frozenset[Antenna]]:
    """Mark as not sound the `known` antennas, and the inputs whose position a unit's records put in doubt.

    Returns the records' responses, if they have any, and the antennas that are certainly out of place.
    """
    antennas = [(array.name, name) for name in array.antenna_names]
    certain = {antenna for antenna in known if antenna[0] == array.name}
    responses = None
    if (wanted := has_responses(records.ravel())).any():
        responses = gather_responses(array, records.ravel(), wanted)
        for found in position_faults(array, responses, np.ones((2, len(array)), bool)):
            records["sound"][..., found.feed, found.antenna] = False
            if found.fault in (EXCHANGED, MISPLACED):
                certain.add(antennas[found.antenna])
    records["sound"][..., [antenna in known for antenna in antennas]] = False
    return responses, frozenset(certain)


def self_calibrate(
    blocks: Sequence[Block],
    examination: Examination,
    wavelengths: float | None = None,
    diffuse: DiffuseSky = GALAXY,
) -> list[SelfCalibrated]:
    """Averaged blocks of one array."""
    results, examine = [], [holds_any(block, examination.places) for block in blocks]
    found = solve_together(blocks, wavelengths, None, diffuse, examine=examine)
    for block, own in zip(blocks, found, strict=True):
        responses, antennas = drop_out_of_place(block.array, own.records, examination.out_of_place)
        examined = Examined(clock_lags_s(responses) if responses else np.empty((0, 2)), antennas)
        failed = [row for row in own.rows if row["status"] != status.OK]
        results.append(SelfCalibrated(apply(block, own.records, None).apply_gains(), failed, examined))
    return results
