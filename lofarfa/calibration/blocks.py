"""Calibrate: solve each matrix of a block for its gains, and apply them."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import evidence
from lofarfa.calibration.calibrators import CalibratorSky, calibrator_sky
from lofarfa.calibration.gauge import referenced
from lofarfa.calibration.records import empty_records, look_swapped, succeeded, usable_gains
from lofarfa.calibration.solve import GainFit, crossed_amplitudes, solve_gains, unsolved
from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors
from lofarfa.factor.robust import typical
from lofarfa.sky.averaging import block_intervals
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.separate import Place, masked_matrices, place_row

_LEAST_MASK_WAVELENGTHS = 1.5  # with less, the Galaxy bends phases by tens of degrees


@dataclass(frozen=True, eq=False)
class Solutions:
    """(interval, subband) `records` as in `calibration.records`, and the rows of fits.ecsv."""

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


def _refuse_too_many(n_factors: int, fitted: NDArray, sky: CalibratorSky) -> None:
    partners = fitted.sum(axis=1)
    most = max(0, max_factors(partners[partners > partners.max() / 8]) - len(sky.names))
    if n_factors > most:
        raise InputError(
            f"the unmasked baselines at {sky.frequency_hz / 1e6:.1f} MHz leave room for {most} factors "
            f"beside the calibrators, not {n_factors}: lower --factors or --mask"
        )


def _fit_columns(fit: GainFit, mask_wavelengths: float) -> dict[str, Any]:
    return {
        "mask": round(mask_wavelengths, 3),
        "n_factors": fit.n_factors,
        "iterations": fit.iterations,
        "status": fit.status,
        "method": "least-squares",
        "n_antennas": int(np.isfinite(fit.gains).sum()),
    }


def _solve_subband(
    block: Block,
    records: Any,
    hands: list[tuple[Place, NDArray, float]],
    least_mask: float,
    n_factors: int | None,
) -> list[dict[str, Any]]:
    """Fill in the record of one time and channel, given as its items of `masked_matrices`."""
    time, channel, _ = hands[0][0]
    record, before = records[time, channel], records[time - 1, channel]
    sky = calibrator_sky(block.array, block.times_s[time], float(block.frequencies_hz[channel]))
    rows, fits = [], []
    for place, mask, length in hands:
        feed = feeds(block.polarisations)[place[2], 0]
        if n_factors:
            _refuse_too_many(n_factors, np.isfinite(block.covariance[place]) & ~mask, sky)
        if sky.names and length < least_mask:
            fit = unsolved(evidence.TOO_COMPACT, sky)
        else:
            earlier = before["gains"][feed] if time and succeeded(before)[feed] else None
            fit = solve_gains(block.covariance[place], mask, sky, n_factors, earlier)
        _store(record, feed, fit)
        fits.append(fit)
        rows.append(place_row(block, place) | _fit_columns(fit, length))
    if sum(fit.good for fit in fits) == 2 and len(cross := block.covariance[time, channel, 2:]):
        record["crossed"] = [crossed_amplitudes(cross[feed], mask, sky, fits[1 - feed]) for feed in (0, 1)]
        record["errors"][:, look_swapped(np.abs(record["gains"]), record["crossed"])] = np.pi
    return rows


def solve(block: Block, wavelengths: float | None = None, n_factors: int | None = None) -> Solutions:
    """Solve an averaged block, starting cold in each subband. Cross hands serve to find swapped cables."""
    refuse_tracking(block.phase_centre, block.array.name)
    records = empty_records(block.covariance.shape[:2], len(block.array))
    records["time_s"], records["duration_s"] = block.times_s[:, None], block.durations_s[:, None]
    records["frequency_hz"] = block.frequencies_hz
    least_mask, rows = _LEAST_MASK_WAVELENGTHS if wavelengths is None else 0, []
    for _, hands in groupby(masked_matrices(block, wavelengths), key=lambda matrix: matrix[0][:2]):
        rows += _solve_subband(block, records, list(hands), least_mask, n_factors)
    return Solutions(records, rows)


def apply(block: Block, records: NDArray, average_s: float | None, previous: NDArray | None = None) -> Block:
    """The block, at its own resolution, beside the gains in the records of its intervals and subbands.

    What was not solved is NaN. `previous` gains, (interval, subband, feed, antenna), give the phase
    between the feeds; without them, that is zero at the antenna which is solved most often.
    """
    gains = usable_gains(records)
    gains = referenced(gains, int(np.isfinite(gains).sum(axis=(0, 1, 2)).argmax()), previous)
    lengths = np.diff(block_intervals(block, average_s))
    return block.with_gains(gains.repeat(lengths, axis=0).repeat(block.channels_per_subband, axis=1))


def self_calibrate(block: Block, wavelengths: float | None = None) -> tuple[Block, list[dict[str, Any]]]:
    """An averaged block with its own gains taken out, and the rows of the fits that failed."""
    solutions = solve(block, wavelengths)
    failed = [row for row in solutions.rows if row["status"] != evidence.OK]
    return apply(block, solutions.records, None).apply_gains(), failed
