"""One set of gains for each channel of a unit, and the flux scale that goes with them.

Gains that changed within a unit would move the steady sky, which is far brighter than what is sought.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.blocks import apply, solve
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
class Calibration:
    """Of one subband of a unit.

    Attributes
    ----------
    gains : (feed, antenna), NaN where unknown
    problem : why there are none; empty if there are
    calibrators : the `CALIBRATOR_SAMPLE`s of the calibrated data
    powers : (feed,) their typical autocorrelation
    """

    gains: NDArray[np.complex64]
    problem: str
    frequency_hz: float
    calibrators: NDArray[np.void]
    powers: NDArray[np.float64]


def calibration_of(block: Block, settings: SearchSettings) -> list[Calibration]:
    """For each channel of the search: from the gains beside a block, or else from the sky."""
    filled = np.flatnonzero(block.n_samples.any(axis=1))
    middle_s = block.times_s[filled[len(filled) // 2] if len(filled) else 0]
    first = int(
        np.searchsorted(block.times_s, min(middle_s - _SOLVED_S / 2, block.times_s[-1] - _SOLVED_S + 0.01))
    )
    stop = int(np.searchsorted(block.times_s, block.times_s[first] + _SOLVED_S))
    mean = average(block.parallel_hands().with_gains(None).at(slice(first, stop)), 2 * _SOLVED_S)
    n_subbands, per_subband = len(mean.frequencies_hz), block.channels_per_subband
    gains, problems = np.ones((n_subbands, 2, len(block.array)), np.complex64), [""] * n_subbands
    has_gains = block.calibrated or block.gains is not None
    if not has_gains if settings.calibrate is None else settings.calibrate:
        solutions = solve(mean)
        gains[:] = apply(mean, solutions.records, None).gains[0]  # type: ignore[index]
        for row in solutions.rows:
            if row["status"] != status.OK:
                subband = int(np.abs(mean.frequencies_hz - row["frequency"]).argmin())
                problems[subband] = f"not calibrated: {row['status']}; {CURE}"
    elif block.gains is not None:
        given = block.gains[:, per_subband // 2 :: per_subband]
        known = np.isfinite(given).sum(axis=-1)
        nearness = -np.abs(block.times_s - middle_s)[:, None, None] / (np.ptp(block.times_s) + 1)
        gains[:] = np.take_along_axis(given, (known + nearness).argmax(axis=0)[None, ..., None], 0)[0]
        problems = ["" if np.isfinite(own).any() else "not calibrated: no gains are known" for own in gains]
    calibrated = mean.with_gains(gains).apply_gains()
    samples, powers = _calibrators(calibrated), np.full((n_subbands, 2), np.nan)
    autos = calibrated.covariance[0].diagonal(0, -2, -1).real
    powers[:, feeds(mean.polarisations)[:, 0]] = median(autos, -1)
    found = [
        Calibration(
            gains[number], problems[number], hz, samples[samples["frequency_hz"] == hz], powers[number]
        )
        for number, hz in enumerate(mean.frequencies_hz.tolist())
    ]
    return [one for one in found for _ in range(per_subband if settings.channels else 1)]


def _calibrators(block: Block) -> NDArray[np.void]:
    """As `image` measures them: beside whatever other factors the block holds, such as RFI."""
    settings = ImageSettings()
    fits = [matrix for matrix in fit_block(block, settings, "least-squares") if matrix.good]
    found = find_sources(block, fits, None, settings)
    if found.photometry is None or found.beam is None:
        return np.empty(0, CALIBRATOR_SAMPLE)
    return calibrator_samples(block, found.photometry, found.beam)


class Scales:
    """The flux scale of each subband, from the calibrators of the units so far."""

    _MOST_UNITS = 256  # of a subband: more tell no more

    def __init__(self) -> None:
        self._seen: dict[float, list[Calibration]] = {}
        self._in_jansky: set[float] = set()

    def add(self, calibrations: Iterable[Calibration], in_jansky: bool) -> None:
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
