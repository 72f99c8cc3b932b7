"""Solving each matrix of some blocks for its gains, and putting those beside the data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.calibrators import SkyModel, calibrators_up, sky_model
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
from lofarfa.factor.stacks import batches, members
from lofarfa.sky.array import AntennaArray, refuse_tracking
from lofarfa.sky.averaging import block_intervals
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.block_fit import masked_matrices, place_row
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.mask import baseline_wavelengths
from lofarfa.sky.predict import POLARISATIONS

_LEAST_MASK_WAVELENGTHS = 1.5  # with less, the Galaxy bends phases by tens of degrees
_COUPLED_WAVELENGTHS = 1.0


@dataclass(frozen=True, eq=False)
class Solutions:
    """(interval, subband) `records` as in `calibration.records`, and the rows of fits.ecsv."""

    records: NDArray[np.void]
    rows: list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class _Snapshots:
    """The intervals and subbands of some blocks, in one row.

    Attributes
    ----------
    covariance : (snapshot, polarisation, antenna, antenna)
    records : (snapshot,) which the solution fills in
    series : (snapshot,) one number for each subband of each block
    examined : (snapshot,) those that also give the X–Y phase and the gains toward each calibrator
    """

    array: AntennaArray
    covariance: NDArray[np.complexfloating]
    n_samples: NDArray[np.float64]
    records: NDArray[np.void]
    series: NDArray[np.intp]
    examined: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class _Hands(Stack):
    """Parallel-hand matrices that hold data: their snapshots, polarisations, feeds and masks."""

    snapshots: NDArray[np.intp]
    products: NDArray[np.intp]
    feeds: NDArray[np.intp]
    masks: NDArray[np.bool_]


def _snapshots(blocks: Sequence[Block], examine: Sequence[bool]) -> _Snapshots:
    array, shapes = blocks[0].array, [block.n_samples.shape for block in blocks]
    records = empty_records((sum(times * channels for times, channels in shapes),), len(array))
    owners = np.repeat(np.arange(len(blocks)), np.prod(shapes, axis=1))
    times, channels = np.concatenate([np.indices(shape).reshape(2, -1) for shape in shapes], axis=1)
    times_before, channels_before = (np.cumsum(shapes, axis=0) - shapes)[owners].T
    series = channels_before + channels
    records["time_s"] = np.concatenate([block.times_s for block in blocks])[times_before + times]
    records["duration_s"] = np.concatenate([block.durations_s for block in blocks])[times_before + times]
    records["frequency_hz"] = np.concatenate([block.frequencies_hz for block in blocks])[series]
    steps = -(-np.array(shapes)[owners, 0] // MOST_SNAPSHOTS)
    matrices = [block.covariance.reshape(-1, *block.covariance.shape[2:]) for block in blocks]
    return _Snapshots(
        array,
        np.concatenate(matrices) if len(blocks) > 1 else matrices[0],
        np.concatenate([block.n_samples.ravel() for block in blocks]),
        records,
        series,
        np.array(examine)[owners] & (times % steps == 0),
    )


def _refuse_too_many(n_factors: int, snapshots: _Snapshots, hands: _Hands, sky: SkyModel) -> None:
    for number, snapshot in enumerate(hands.snapshots):
        present = np.isfinite(snapshots.covariance[snapshot, hands.products[number]])
        partners = (present & ~hands.masks[number]).sum(axis=1)
        most = max_factors(partners[partners > partners.max() / 8]) - int((sky.fluxes_jy[number] > 0).sum())
        if n_factors > max(0, most):
            raise InputError(
                f"the unmasked baselines at {snapshots.records['frequency_hz'][snapshot] / 1e6:.1f} MHz "
                f"leave room for {max(0, most)} factors beside the calibrators, not {n_factors}: "
                "lower --factors or --mask"
            )


def _batches(chosen: NDArray[np.bool_], n_antennas: int) -> Iterator[NDArray[np.bool_]]:
    numbers = np.cumsum(chosen) - 1
    parts = batches(int(numbers[-1]) + 1, n_antennas)
    return (chosen & (part.start <= numbers) & (numbers < part.stop) for part in parts)


def _solve_hands(snapshots: _Snapshots, hands: _Hands, sky: SkyModel, n_factors: int | None) -> Gains:
    """The first time of each subband and feed starts cold, and later times from the latest good gains."""
    found = unsolved(np.full(len(hands), status.code(status.NO_DATA)), sky)
    series, n_antennas = 2 * snapshots.series[hands.snapshots] + hands.feeds, len(snapshots.array)
    latest = np.full(series.max() + 1, -1)

    def solve_batch(batch: NDArray[np.bool_], earlier: Gains | None) -> Gains:
        part = hands[batch]
        gains = solve_gains(
            snapshots.covariance[part.snapshots, part.products],
            part.masks,
            snapshots.n_samples[part.snapshots],
            sky[batch],
            snapshots.array.enu_m,
            n_factors=n_factors,
            earlier=earlier,
            with_responses=snapshots.examined[part.snapshots],
        )
        latest[series[batch][gains.good]] = np.flatnonzero(batch)[gains.good]
        return found.updated(batch, gains)

    first = np.zeros(len(hands), bool)
    first[np.unique(series, return_index=True)[1]] = True
    for batch in (*_batches(first, n_antennas), *_batches(~first, n_antennas)):
        known = latest[series] >= 0
        if (warm := batch & known).any():
            found = solve_batch(warm, members(found, latest[series[warm]]))
        if (cold := batch & ~known).any():
            found = solve_batch(cold, None)
    return found


@np.errstate(over="ignore")  # a failed fit may have gains of next to nothing
def _record(records: NDArray, hands: _Hands, found: Gains) -> None:
    columns = {
        "status": found.statuses,
        "interference": found.interference,
        "error": median(found.errors, axis=1),
        "gains": found.gains,
        "galaxy_matches": found.galaxy_matches,
        "mean_baselines_m": found.mean_baselines_m.mT,
        "sound": found.sound,
        "responses": found.responses.mT,
        "response_weights": found.response_weights,
        "sefd_jy": found.noise / (np.abs(found.gains) ** 2 * found.jy[:, None] + np.finfo(float).tiny),
        "errors": found.errors,
        "levels": found.noise / median(found.noise, axis=1, keepdims=True),
    }
    for name, values in columns.items():
        records[name][hands.snapshots, hands.feeds] = values


def _find_swapped(snapshots: _Snapshots, hands: _Hands, sky: SkyModel, found: Gains) -> None:
    """Fill in "crossed" where both feeds were solved, and mark swapped antennas as not sound."""
    records = snapshots.records
    for batch in _batches(np.asarray(succeeded(records).all(axis=-1))[hands.snapshots], len(snapshots.array)):
        part = hands[batch]
        cross = snapshots.covariance[part.snapshots, 3 - part.feeds]
        crossed = crossed_amplitudes(cross, part.masks, sky.wavefronts[batch], found[batch])
        records["crossed"][part.snapshots, 1 - part.feeds] = crossed
    swapped = look_swapped(np.abs(records["gains"]), records["crossed"])
    records["sound"] &= ~swapped[..., None, :]


def _find_xy_phase(snapshots: _Snapshots, hands: _Hands, sky: SkyModel) -> None:
    """In those of the examined times at which both feeds were solved."""
    records, positions_m = snapshots.records, snapshots.array.enu_m
    chosen = (snapshots.examined & succeeded(records).all(axis=-1))[hands.snapshots] & (hands.feeds == 0)
    for batch in _batches(chosen, len(positions_m)):
        own = hands.snapshots[batch]
        with np.errstate(invalid="ignore"):
            corrections = 1 / usable_gains(records[own])
        xy = snapshots.covariance[own, 2] * corrections[:, 0, :, None] * corrections[:, 1, None].conj()
        found = measure_xy_phase(
            xy, hands.masks[batch], sky[batch], positions_m, records["frequency_hz"][own]
        )
        records["xy_phase"][own], records["xy_error"][own] = found.phase, found.error


def _solve(
    snapshots: _Snapshots,
    hands: _Hands,
    polarisations: Sequence[str],
    n_factors: int | None,
    diffuse: DiffuseSky,
) -> Gains:
    """Fill in the records."""
    records, own = snapshots.records, hands.snapshots
    xy_phase = bool(snapshots.examined.any()) and polarisations == POLARISATIONS
    times_s, frequencies_hz = records["time_s"][own], records["frequency_hz"][own]
    sky = sky_model(snapshots.array, times_s, frequencies_hz, hands.feeds, diffuse, cross_hands=xy_phase)
    if n_factors:
        _refuse_too_many(n_factors, snapshots, hands, sky)
    _record(records, hands, found := _solve_hands(snapshots, hands, sky, n_factors))
    if len(polarisations) == 4:
        _find_swapped(snapshots, hands, sky, found)
    if xy_phase:
        _find_xy_phase(snapshots, hands, sky)
    return found


def solve_together(
    blocks: Sequence[Block],
    wavelengths: float | None = None,
    n_factors: int | None = None,
    diffuse: DiffuseSky = GALAXY,
    *,
    examine: Sequence[bool] = (),
) -> list[Solutions]:
    """Solve averaged blocks of one array. Any cross hands show swapped cables.

    To `examine` a block is to fill in the X–Y phase and the responses too, for a few of its times.
    """
    array, polarisations = blocks[0].array, blocks[0].polarisations
    for block in blocks:
        refuse_tracking(array.name, block.tracks, "calibrate them with DP3")
    examine = examine or [False] * len(blocks)
    if any(block.polarisations != polarisations for block in blocks):
        pairs = zip(blocks, examine, strict=True)
        return [solve(block, wavelengths, n_factors, diffuse, examine=own) for block, own in pairs]
    snapshots = _snapshots(blocks, examine)
    records, starts = snapshots.records, np.cumsum([0, *(block.n_samples.size for block in blocks)])
    solutions = [
        Solutions(records[start : start + block.n_samples.size].reshape(block.n_samples.shape), [])
        for start, block in zip(starts, blocks, strict=False)
    ]
    matrices = [(n, *one) for n, block in enumerate(blocks) for one in masked_matrices(block, wavelengths)]
    if not matrices:
        return solutions
    owners, places, masks, lengths = (np.array(column) for column in zip(*matrices, strict=True))
    times, channels, products = places.T
    n_channels = np.array([len(block.frequencies_hz) for block in blocks])
    own = starts[owners] + times * n_channels[owners] + channels
    hands, wide = _Hands(own, products, feeds(polarisations)[products, 0], masks), np.ones(len(own), bool)
    if wavelengths is None and diffuse is not GALAXY:
        # A map holds the short baselines too, but for those that coupling between antennas spoils.
        lengths = np.minimum(lengths / 2, _COUPLED_WAVELENGTHS)
        masks &= baseline_wavelengths(array.enu_m, records["frequency_hz"][own]) <= lengths[:, None, None]
    elif wavelengths is None and not (wide := lengths >= _LEAST_MASK_WAVELENGTHS).all():
        problem = status.TOO_COMPACT if calibrators_up(array, records["time_s"]) else status.NO_CALIBRATOR
        records["status"][own, hands.feeds] = status.code(problem)
    counts = np.zeros((len(own), 3), int)
    if wide.any():
        found = _solve(snapshots, hands[wide], polarisations, n_factors, diffuse)
        counts[wide] = np.transpose([found.n_factors, found.rounds, found.outliers])

    codes = records["status"][own, hands.feeds]
    solved = np.isfinite(records["gains"][own, hands.feeds]).sum(axis=1)
    for number, (owner, place, _, _) in enumerate(matrices):
        block, (rank, rounds, outliers) = blocks[owner], counts[number].tolist()
        row = {
            "mask": round(float(lengths[number]), 3),
            "n_factors": rank,
            "iterations": rounds,
            "status": status.STATUSES[codes[number]],
            "method": "least-squares",
            "n_antennas": int(solved[number]),
            "outliers": outliers + (0 if block.outliers is None else int(block.outliers[place])),
        }
        solutions[owner].rows.append(place_row(block, place) | row)
    return solutions


def solve(
    block: Block,
    wavelengths: float | None = None,
    n_factors: int | None = None,
    diffuse: DiffuseSky = GALAXY,
    *,
    examine: bool = False,
) -> Solutions:
    """`solve_together`, for one block."""
    return solve_together([block], wavelengths, n_factors, diffuse, examine=[examine])[0]


def apply(block: Block, records: NDArray, average_s: float | None, previous: NDArray | None = None) -> Block:
    """The block, at its own resolution, beside the gains in the records of its intervals and subbands.

    What was not solved is NaN. `previous` gains, (interval, subband, feed, antenna), give the phase
    between the feeds; without them, that is zero at the antenna which is solved most often.
    """
    gains = usable_gains(records)
    gains = referenced(gains, int(np.isfinite(gains).sum(axis=(0, 1, 2)).argmax()), previous)
    lengths = np.diff(block_intervals(block, average_s))
    return block.with_gains(gains.repeat(lengths, axis=0).repeat(block.channels_per_subband, axis=1))
