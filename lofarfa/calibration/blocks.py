"""Solving each matrix of a block for its gains, and putting those beside the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.calibrators import SkyModel, sky_model
from lofarfa.calibration.cross_hands import crossed_amplitudes
from lofarfa.calibration.gauge import referenced
from lofarfa.calibration.records import empty_records, look_swapped, usable_gains
from lofarfa.calibration.solve import Gains, solve_gains, unsolved
from lofarfa.calibration.stack import Stack
from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors
from lofarfa.factor.robust import median
from lofarfa.sky.averaging import block_intervals
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.block_fit import masked_matrices, place_row
from lofarfa.sky.galaxy import GALAXY, DiffuseSky

_LEAST_MASK_WAVELENGTHS = 1.5  # with less, the Galaxy bends phases by tens of degrees
_BATCH_ELEMENTS = 2**16  # of all matrices that are solved together, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class Solutions:
    """(interval, subband) `records` as in `calibration.records`, and the rows of fits.ecsv."""

    records: NDArray[np.void]
    rows: list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class _Hands(Stack):
    """The parallel-hand matrices that hold data: their times, channels, hands and feeds, masks and skies."""

    places: NDArray[np.intp]
    feeds: NDArray[np.intp]
    masks: NDArray[np.bool_]
    mask_wavelengths: NDArray[np.float64]
    sky: SkyModel


def refuse_tracking(phase_centre: NDArray | None, name: str) -> None:
    if phase_centre is not None:
        raise InputError(
            f"{name} has dishes or beamformed stations, which do not see the calibrators all over the sky: "
            "calibrate them with DP3"
        )


def _refuse_too_many(n_factors: int, block: Block, hands: _Hands) -> None:
    for place, mask, fluxes_jy in zip(hands.places, hands.masks, hands.sky.fluxes_jy, strict=True):
        partners = (np.isfinite(block.covariance[*place]) & ~mask).sum(axis=1)
        most = max(0, max_factors(partners[partners > partners.max() / 8]) - int(np.count_nonzero(fluxes_jy)))
        if n_factors > most:
            raise InputError(
                f"the unmasked baselines at {block.frequencies_hz[place[1]] / 1e6:.1f} MHz leave room for "
                f"{most} factors beside the calibrators, not {n_factors}: lower --factors or --mask"
            )


def _batches(chosen: NDArray[np.bool_], n_antennas: int) -> Iterator[NDArray[np.bool_]]:
    numbers = (np.cumsum(chosen) - 1) // max(1, _BATCH_ELEMENTS // n_antennas**2)
    return (chosen & (numbers == number) for number in range(numbers[-1] + 1))


def _solve_hands(block: Block, hands: _Hands, wanted: NDArray[np.bool_], n_factors: int | None) -> Gains:
    """The first time of each subband and feed starts cold, and later times from the latest good gains."""
    found = unsolved(np.full(len(hands), status.code(status.TOO_COMPACT)), hands.sky)
    series = 2 * hands.places[:, 1] + hands.feeds
    latest = np.full((series.max() + 1, len(block.array)), np.nan, complex)

    def solve_batch(batch: NDArray[np.bool_], earlier: NDArray | None) -> Gains:
        part, (times, channels, products) = hands[batch], hands.places[batch].T
        covariance, n_samples = block.covariance[times, channels, products], block.n_samples[times, channels]
        gains = solve_gains(
            covariance,
            part.masks,
            n_samples,
            part.sky,
            block.array.enu_m,
            n_factors=n_factors,
            earlier=earlier,
        )
        latest[series[batch][gains.good]] = gains.gains[gains.good]
        return found.updated(batch, gains)

    first = np.isin(np.arange(len(hands)), np.unique(series, return_index=True)[1])
    for batch in (*_batches(wanted & first, len(block.array)), *_batches(wanted & ~first, len(block.array))):
        known = np.isfinite(latest[series]).any(axis=1)
        if (warm := batch & known).any():
            found = solve_batch(warm, latest[series[warm]])
        if (cold := batch & ~known).any():
            found = solve_batch(cold, None)
    return found


def _find_swapped(block: Block, hands: _Hands, found: Gains, records: NDArray) -> None:
    """Fill in "crossed" where both feeds were solved, and mark the gains of swapped antennas as unknown."""
    both = np.zeros(records.shape, int)
    np.add.at(both, tuple(hands.places[:, :2].T), found.good)
    for batch in _batches(both[*hands.places[:, :2].T] == 2, len(block.array)):
        part, (times, channels, _) = hands[batch], hands.places[batch].T
        cross = block.covariance[times, channels, block.n_parallel + 1 - part.feeds]
        crossed = crossed_amplitudes(cross, part.masks, part.sky, found[batch])
        records["crossed"][times, channels, 1 - part.feeds] = crossed
    swapped = look_swapped(np.abs(records["gains"]), records["crossed"])
    records["errors"] = np.where(swapped[..., None, :], np.pi, records["errors"])


def _rows(block: Block, hands: _Hands, found: Gains) -> list[dict[str, Any]]:
    """Of fits.ecsv."""
    return [
        place_row(block, tuple(place))
        | {
            "mask": round(float(hands.mask_wavelengths[number]), 3),
            "n_factors": int(found.n_factors[number]),
            "iterations": int(found.rounds[number]),
            "status": status.STATUSES[found.statuses[number]],
            "method": "least-squares",
            "n_antennas": int(np.isfinite(found.gains[number]).sum()),
            "outliers": 0 if block.outliers is None else int(block.outliers[*place]),
        }
        for number, place in enumerate(hands.places.tolist())
    ]


def solve(
    block: Block, wavelengths: float | None = None, n_factors: int | None = None, diffuse: DiffuseSky = GALAXY
) -> Solutions:
    """Solve an averaged block. Its cross hands, if it has them, serve to find swapped cables."""
    refuse_tracking(block.phase_centre, block.array.name)
    records = empty_records(block.covariance.shape[:2], len(block.array))
    records["time_s"], records["duration_s"] = block.times_s[:, None], block.durations_s[:, None]
    records["frequency_hz"] = block.frequencies_hz
    if not (matrices := list(masked_matrices(block, wavelengths))):
        return Solutions(records, [])
    places, masks, lengths = (np.array(column) for column in zip(*matrices, strict=True))
    times, channels, own = places[:, 0], places[:, 1], feeds(block.polarisations)[places[:, 2], 0]
    sky = sky_model(block.array, block.times_s[times], block.frequencies_hz[channels], own, diffuse)
    hands = _Hands(places, own, masks, lengths, sky)
    if n_factors:
        _refuse_too_many(n_factors, block, hands)
    compact = (lengths < _LEAST_MASK_WAVELENGTHS) & (wavelengths is None) & hands.sky.fluxes_jy.any(axis=1)
    found = _solve_hands(block, hands, ~compact, n_factors)

    columns = {
        "status": found.statuses,
        "interference": found.interference,
        "error": median(found.errors, axis=1),
        "gains": found.gains,
        "errors": found.errors,
        "levels": found.noise / median(found.noise, axis=1, keepdims=True),
    }
    for name, values in columns.items():
        records[name][times, channels, own] = values
    if len(block.polarisations) == 4:
        _find_swapped(block, hands, found, records)
    return Solutions(records, _rows(block, hands, found))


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
    failed = [row for row in solutions.rows if row["status"] != status.OK]
    return apply(block, solutions.records, None).apply_gains(), failed
