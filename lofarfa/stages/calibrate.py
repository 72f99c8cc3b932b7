"""Calibrate: solve each matrix of a block for its gains, and apply them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors
from lofarfa.sky.averaging import block_intervals
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.gains import evidence
from lofarfa.sky.gains.calibrators import calibrator_sky
from lofarfa.sky.gains.gauge import referenced
from lofarfa.sky.gains.records import empty_records, look_swapped, succeeded, usable_gains
from lofarfa.sky.gains.robust import typical
from lofarfa.sky.gains.solve import GainFit, crossed_amplitudes, solve_gains, unsolved
from lofarfa.sky.mask import choose_mask
from lofarfa.stages.separate import place_row

_LEAST_MASK_WAVELENGTHS = 1.5  # with less, the Galaxy bends phases by tens of degrees


@dataclass(frozen=True, eq=False)
class Solutions:
    """(interval, subband) `records` as in `sky.gains.records`, and the rows of fits.ecsv."""

    records: NDArray[np.void]
    rows: list[dict[str, Any]]


def refuse_tracking(phase_centre: NDArray | None, name: str) -> None:
    if phase_centre is not None:
        raise InputError(
            f"{name} has dishes or beamformed stations, which do not see the calibrators all over the sky: "
            "calibrate them with DP3"
        )


def _store(record: np.void, feed: int, fit: GainFit) -> None:
    record["status"][feed] = evidence.STATUSES.index(fit.status)
    record["interference"][feed], record["error"][feed] = fit.interference, typical(fit.errors)
    record["gains"][feed], record["errors"][feed] = fit.gains, fit.errors
    record["levels"][feed] = fit.noise / typical(fit.noise)


def _most_factors(fitted: NDArray, n_calibrators: int) -> int:
    partners = fitted.sum(axis=1)
    return max(0, max_factors(partners[partners > partners.max() / 8]) - n_calibrators)


def _solve_subband(
    block: Block,
    time: int,
    channel: int,
    records: Any,
    masks: dict,
    wavelengths: float | None,
    n_factors: int | None,
) -> list[dict[str, Any]]:
    """Fill in their record. `masks` keeps those that were chosen for earlier matrices."""
    frequency_hz, matrices = float(block.frequencies_hz[channel]), block.covariance[time, channel]
    record, before = records[time, channel], records[time - 1, channel]
    sky = calibrator_sky(block.array, block.times_s[time], frequency_hz)
    rows, good = [], []
    for hand, (feed, _) in enumerate(feeds(block.polarisations[: block.n_parallel])):
        present = np.isfinite(matrices[hand])
        if present.sum() == present.trace():
            continue
        if (key := (channel, present.tobytes())) not in masks:
            masks[key] = choose_mask(block.array.enu_m, frequency_hz, wavelengths, None, present)
        mask, length = masks[key]
        if n_factors and n_factors > (most := _most_factors(present & ~mask, len(sky.names))):
            raise InputError(
                f"the unmasked baselines at {frequency_hz / 1e6:.1f} MHz leave room for {most} factors "
                f"beside the calibrators, not {n_factors}: lower --factors or --mask"
            )
        if sky.names and wavelengths is None and length < _LEAST_MASK_WAVELENGTHS:
            fit = unsolved(evidence.TOO_COMPACT, sky)
        else:
            earlier = before["gains"][feed] if time and succeeded(before)[feed] else None
            fit = solve_gains(matrices[hand], mask, sky, n_factors, earlier)
        _store(record, feed, fit)
        good += [fit] * fit.good
        rows.append(
            place_row(block, (time, channel, hand))
            | {"mask": round(length, 3), "n_factors": fit.n_factors, "iterations": fit.iterations}
            | {
                "status": fit.status,
                "method": "least-squares",
                "n_antennas": int(np.isfinite(fit.gains).sum()),
            }
        )
    if len(good) == 2 and len(matrices) == 4:
        record["crossed"] = [
            crossed_amplitudes(matrices[2 + feed], mask, sky, good[1 - feed]) for feed in (0, 1)
        ]
        record["errors"][:, look_swapped(np.abs(record["gains"]), record["crossed"])] = np.pi
    return rows


def solve(block: Block, wavelengths: float | None = None, n_factors: int | None = None) -> Solutions:
    """Solve an averaged block, starting cold in each subband. Cross hands serve to find swapped cables."""
    refuse_tracking(block.phase_centre, block.array.name)
    records = empty_records(block.covariance.shape[:2], len(block.array))
    records["time_s"], records["duration_s"] = block.times_s[:, None], block.durations_s[:, None]
    records["frequency_hz"] = block.frequencies_hz
    masks: dict = {}
    rows = [
        row
        for time, channel in np.ndindex(records.shape)
        for row in _solve_subband(block, time, channel, records, masks, wavelengths, n_factors)
    ]
    return Solutions(records, rows)


def apply(block: Block, records: NDArray, average_s: float | None, previous: NDArray | None = None) -> Block:
    """The block, at its own resolution, corrected with the records of its intervals and subbands.

    What was not solved becomes missing. `previous` gains, (interval, subband, feed, antenna), give the phase
    between the feeds; without them, that is zero at the antenna which is solved most often.
    """
    gains = usable_gains(records)
    gains = referenced(gains, int(np.isfinite(gains).sum(axis=(0, 1, 2)).argmax()), previous)
    lengths = np.diff(block_intervals(block, average_s))
    with np.errstate(invalid="ignore"):
        return block.corrected((1 / gains).repeat(lengths, axis=0).repeat(block.channels_per_subband, axis=1))


def self_calibrate(block: Block, wavelengths: float | None = None) -> tuple[Block, list[dict[str, Any]]]:
    """An averaged block with its own gains taken out, and the rows of the fits that failed."""
    solutions = solve(block, wavelengths)
    return apply(block, solutions.records, None), [
        row for row in solutions.rows if row["status"] != evidence.OK
    ]
