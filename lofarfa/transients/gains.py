"""One set of gains for each channel of a unit, and the flux scale that goes with them.

Gains that changed within a unit would move the steady sky, which is far brighter than what is sought.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.blocks import apply, solve
from lofarfa.calibration.need import SHARES, Need, need_of
from lofarfa.factor.robust import median
from lofarfa.imaging.sources import find_sources
from lofarfa.settings.image import ImageSettings
from lofarfa.settings.search import SearchSettings
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.block_fit import fit_block
from lofarfa.sky.flux_scale import CALIBRATOR_SAMPLE, Scale, borrow_scale, calibrator_samples, solve_scale

_SOLVED_S = 10.0  # of a unit's middle: long enough for the gains, and too short for the sky to smear
CURE = "give --caltable, or run calibrate before search in a recipe"


@dataclass(frozen=True, eq=False)
class SubbandGains:
    """Of one subband of a unit.

    Attributes
    ----------
    gains : (feed, antenna), NaN where unknown
    problem : why there are none; empty if there are
    calibrators : the `CALIBRATOR_SAMPLE`s of the calibrated data
    powers : (feed,) their typical autocorrelation
    votes : how many more of the unit's fits show the sky the right way round than mirrored
    """

    gains: NDArray[np.complex64]
    problem: str
    frequency_hz: float
    calibrators: NDArray[np.void]
    powers: NDArray[np.float64]
    votes: int


def calibration_of(block: Block, settings: SearchSettings) -> tuple[list[SubbandGains], Need]:
    """For each channel of the search: from the sky if the block needs that, or else from those beside it."""
    first, for_need, for_gains = tee(_means(block), 3)
    mean = next(first)
    gains, problems = _given(block, float(mean.times_s[0]))
    given = None if block.gains is None else gains
    need = need_of(block, (one.with_gains(given).apply_gains() for one in for_need), settings.calibrate)
    found = _solved(for_gains) if need.solves else _measured(mean, gains, problems)
    count = block.channels_per_subband if settings.channels else 1
    return [one for one in found for _ in range(count)], need


def _means(block: Block) -> Iterator[Block]:
    """Around the block's middle, and then, if it is long enough, nearer its ends."""
    is_long = np.ptp(block.times_s) > 2 * _SOLVED_S
    return (_mean_around(block, share) for share in (SHARES if is_long else SHARES[:1]))


def _mean_around(block: Block, share: float) -> Block:
    """The raw parallel hands over some seconds, at that share of the way through the times that have data."""
    filled, times_s = np.flatnonzero(block.n_samples.any(axis=1)), block.times_s
    middle_s = times_s[filled[int(share * len(filled))] if len(filled) else 0]
    first = int(np.searchsorted(times_s, min(middle_s - _SOLVED_S / 2, times_s[-1] - _SOLVED_S + 0.01)))
    stop = int(np.searchsorted(times_s, times_s[first] + _SOLVED_S))
    return average(block.parallel_hands().with_gains(None).at(slice(first, stop)), 2 * _SOLVED_S)


def _given(block: Block, time_s: float) -> tuple[NDArray, list[str]]:
    """(subband, feed, antenna) the most complete gains beside a block, near a time; and why any are not."""
    count = block.channels_per_subband
    given = (
        np.ones((1, len(block.frequencies_hz), 2, len(block.array))) if block.gains is None else block.gains
    )
    given = given[:, count // 2 :: count]
    lateness = np.abs(block.times_s[: len(given)] - time_s)[:, None, None] / (np.ptp(block.times_s) + 1)
    best = (np.isfinite(given).sum(axis=-1) - lateness).argmax(axis=0)
    gains = np.take_along_axis(given, best[None, ..., None], 0)[0]
    return gains, ["" if np.isfinite(own).any() else "not calibrated: no gains are known" for own in gains]


def _solved(means: Iterable[Block]) -> list[SubbandGains]:
    """Each subband from the first mean in which RFI does not spoil it."""
    found: list[SubbandGains] = []
    for mean in means:
        solutions, problems = solve(mean), [""] * len(mean.frequencies_hz)
        for row in solutions.rows:
            if row["status"] != status.OK:
                subband = int(np.abs(mean.frequencies_hz - row["frequency"]).argmin())
                problems[subband] = f"not calibrated: {row['status']}; {CURE}"
        gains = apply(mean, solutions.records, None).gains
        assert gains is not None
        tried = _measured(mean, gains[0], problems)
        found = [
            new if old.problem and not new.problem else old
            for old, new in zip(found or tried, tried, strict=True)
        ]
        if not any(one.problem for one in found):
            break
    return found


def _measured(mean: Block, gains: NDArray, problems: list[str]) -> list[SubbandGains]:
    """With the calibrators as `image` measures them: beside whatever other factors there are, such as RFI."""
    block, settings = mean.with_gains(gains.astype(np.complex64)).apply_gains(), ImageSettings()
    fits = [matrix for matrix in fit_block(block, settings, "least-squares") if matrix.good]
    sources, samples = find_sources(block, fits, None, settings), np.empty(0, CALIBRATOR_SAMPLE)
    if sources.photometry and sources.beam:
        samples = calibrator_samples(block, sources.photometry, sources.beam)
    powers = np.full((len(gains), 2), np.nan)
    powers[:, feeds(block.polarisations)[:, 0]] = median(block.covariance[0].diagonal(0, -2, -1).real, -1)
    return [
        SubbandGains(
            gains[number].astype(np.complex64),
            problems[number],
            hz,
            samples[samples["frequency_hz"] == hz],
            powers[number],
            sources.votes - (status.MIRRORED in problems[number]),
        )
        for number, hz in enumerate(block.frequencies_hz.tolist())
    ]


class RunningFluxScale:
    """The flux scale of each subband, from the calibrators of the units so far."""

    _MOST_UNITS = 256  # of a subband: more tell no more

    def __init__(self) -> None:
        self._seen: dict[float, list[SubbandGains]] = {}
        self._in_jansky: set[float] = set()

    def add(self, calibrations: Iterable[SubbandGains], in_jansky: bool) -> None:
        """`in_jansky` if the data say so, and no gains have been taken out of them."""
        for one in {one.frequency_hz: one for one in calibrations}.values():
            seen = self._seen.setdefault(one.frequency_hz, [])
            seen[:] = [*seen[:: 1 + (len(seen) >= self._MOST_UNITS)], replace(one, gains=one.gains[:, :0])]
            if in_jansky and (one.gains == 1).all():
                self._in_jansky.add(one.frequency_hz)

    def solve(self) -> dict[float, Scale]:
        """By frequency. Empty if no subband shows a calibrator."""
        own = {
            hz: Scale(np.ones(2))
            if hz in self._in_jansky
            else solve_scale(np.concatenate([c.calibrators for c in seen]))
            for hz, seen in self._seen.items()
        }
        powers = {hz: median(np.array([one.powers for one in seen])) for hz, seen in self._seen.items()}
        known = [(hz, powers[hz], scale) for hz, scale in own.items() if scale]
        return {hz: scale or borrow_scale(hz, powers[hz], known) for hz, scale in own.items() if known}
