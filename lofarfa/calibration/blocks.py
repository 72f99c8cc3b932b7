"""Solving each matrix of a block for its gains, and putting those beside the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.calibrators import SkyModel, sky_model
from lofarfa.calibration.cross_hands import crossed_amplitudes, look_swapped
from lofarfa.calibration.gains import Gains, unsolved
from lofarfa.calibration.gauge import referenced
from lofarfa.calibration.records import empty_records, succeeded, usable_gains
from lofarfa.calibration.solve import solve_gains
from lofarfa.calibration.stack import Stack
from lofarfa.calibration.xy_phase import MOST_SNAPSHOTS, measure_xy_phase
from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import members
from lofarfa.sky.averaging import block_intervals
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.block_fit import masked_matrices, place_row
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.mask import baseline_wavelengths
from lofarfa.sky.predict import POLARISATIONS

_LEAST_MASK_WAVELENGTHS = 1.5  # with less, the Galaxy bends phases by tens of degrees
_COUPLED_WAVELENGTHS = 1.0
_BATCH_ELEMENTS = 2**16  # of all matrices that are solved together, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class Solutions:
    """(interval, subband) `records` as in `calibration.records`, and the rows of fits.ecsv."""

    records: NDArray[np.void]
    rows: list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class _Hands(Stack):
    """The parallel-hand matrices that hold data: their times, channels, hands and feeds, masks and skies.

    Those that are `examined` also give the X–Y phase and the gains toward each calibrator.
    """

    places: NDArray[np.intp]
    feeds: NDArray[np.intp]
    masks: NDArray[np.bool_]
    mask_wavelengths: NDArray[np.float64]
    sky: SkyModel
    examined: NDArray[np.bool_]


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
    latest = np.full(series.max() + 1, -1)

    def solve_batch(batch: NDArray[np.bool_], earlier: Gains | None) -> Gains:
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
            with_responses=part.examined,
        )
        latest[series[batch][gains.good]] = np.flatnonzero(batch)[gains.good]
        return found.updated(batch, gains)

    first = np.isin(np.arange(len(hands)), np.unique(series, return_index=True)[1])
    for batch in (*_batches(wanted & first, len(block.array)), *_batches(wanted & ~first, len(block.array))):
        known = latest[series] >= 0
        if (warm := batch & known).any():
            found = solve_batch(warm, members(found, latest[series[warm]]))
        if (cold := batch & ~known).any():
            found = solve_batch(cold, None)
    return found


def _find_swapped(block: Block, hands: _Hands, found: Gains, records: NDArray) -> None:
    """Fill in "crossed" where both feeds were solved, and mark swapped antennas as not sound."""
    both = np.zeros(records.shape, int)
    np.add.at(both, tuple(hands.places[:, :2].T), found.good)
    for batch in _batches(both[*hands.places[:, :2].T] == 2, len(block.array)):
        part, (times, channels, _) = hands[batch], hands.places[batch].T
        cross = block.covariance[times, channels, block.n_parallel + 1 - part.feeds]
        crossed = crossed_amplitudes(cross, part.masks, part.sky, found[batch])
        records["crossed"][times, channels, 1 - part.feeds] = crossed
    swapped = look_swapped(np.abs(records["gains"]), records["crossed"])
    records["sound"] &= ~swapped[..., None, :]


def _find_xy_phase(block: Block, hands: _Hands, records: NDArray) -> None:
    """In those of the examined times at which both feeds were solved."""
    times, channels = hands.places[:, :2].T
    chosen = hands.examined & (hands.feeds == 0) & succeeded(records[times, channels]).all(axis=-1)
    for batch in _batches(chosen, len(block.array)):
        part, place = hands[batch], (times[batch], channels[batch])
        with np.errstate(invalid="ignore"):
            corrections = 1 / usable_gains(records[place])
        xy = block.covariance[*place, 2] * corrections[:, 0, :, None] * corrections[:, 1, None].conj()
        found = measure_xy_phase(xy, part.masks, part.sky, block.array.enu_m, block.frequencies_hz[place[1]])
        records["xy_phase"][place], records["xy_error"][place] = found.phase, found.error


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
            "outliers": int(
                found.outliers[number] + (0 if block.outliers is None else block.outliers[*place])
            ),
        }
        for number, place in enumerate(hands.places.tolist())
    ]


def solve(
    block: Block,
    wavelengths: float | None = None,
    n_factors: int | None = None,
    diffuse: DiffuseSky = GALAXY,
    *,
    examine: bool = False,
) -> Solutions:
    """Solve an averaged block. Any cross hands show swapped cables.

    To `examine` it is to fill in the X–Y phase and the responses too, for a few of its times.
    """
    refuse_tracking(block.phase_centre, block.array.name)
    records = empty_records(block.covariance.shape[:2], len(block.array))
    records["time_s"], records["duration_s"] = block.times_s[:, None], block.durations_s[:, None]
    records["frequency_hz"] = block.frequencies_hz
    xy_phase = examine and block.polarisations == POLARISATIONS
    if not (matrices := list(masked_matrices(block, wavelengths))):
        return Solutions(records, [])
    places, masks, lengths = (np.array(column) for column in zip(*matrices, strict=True))
    if on_map := wavelengths is None and diffuse is not GALAXY:
        # A map holds the short baselines too, but for those that coupling between antennas spoils.
        lengths = np.minimum(lengths / 2, _COUPLED_WAVELENGTHS)
        short = baseline_wavelengths(block.array.enu_m, block.frequencies_hz[places[:, 1]])
        masks &= short <= lengths[:, None, None]
    times, channels, own = places[:, 0], places[:, 1], feeds(block.polarisations)[places[:, 2], 0]
    sky = sky_model(
        block.array, block.times_s[times], block.frequencies_hz[channels], own, diffuse, cross_hands=xy_phase
    )
    examined = examine & np.isin(times, np.unique(times)[:: -(-len(block.times_s) // MOST_SNAPSHOTS)])
    hands = _Hands(places, own, masks, lengths, sky, examined)
    if n_factors:
        _refuse_too_many(n_factors, block, hands)
    compact = (
        (lengths < _LEAST_MASK_WAVELENGTHS)
        & (wavelengths is None and not on_map)
        & hands.sky.fluxes_jy.any(axis=1)
    )
    found = _solve_hands(block, hands, ~compact, n_factors)

    columns = {
        "status": found.statuses,
        "interference": found.interference,
        "error": median(found.errors, axis=1),
        "gains": found.gains,
        "galaxy_matches": found.galaxy_matches,
        "arms_m": found.arms_m.mT,
        "sound": found.sound,
        "responses": found.responses.mT,
        "response_weights": found.response_weights,
        "sefd_jy": found.noise / (np.abs(found.gains) ** 2 * found.jy[:, None] + np.finfo(float).tiny),
        "errors": found.errors,
        "levels": found.noise / median(found.noise, axis=1, keepdims=True),
    }
    for name, values in columns.items():
        records[name][times, channels, own] = values
    if len(block.polarisations) == 4:
        _find_swapped(block, hands, found, records)
    if xy_phase:
        _find_xy_phase(block, hands, records)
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


def self_calibrate(
    block: Block, wavelengths: float | None = None, diffuse: DiffuseSky = GALAXY
) -> tuple[Block, list[dict[str, Any]]]:
    """An averaged block with its own gains taken out, and the rows of the fits that failed."""
    solutions = solve(block, wavelengths, None, diffuse)
    failed = [row for row in solutions.rows if row["status"] != status.OK]
    return apply(block, solutions.records, None).apply_gains(), failed
