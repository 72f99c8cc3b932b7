"""The gains through which signatures become directions: those that came with the data, or the sky's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.blocks import solve_together
from lofarfa.calibration.records import usable_gains
from lofarfa.calibration.stefcal import unit
from lofarfa.calibration.xy_phase import solve_xy_phase
from lofarfa.factor.stacks import power
from lofarfa.rfi.reference import Reference, reference_block
from lofarfa.rfi.signatures import by_feed, share_in
from lofarfa.rfi.subband import Subband
from lofarfa.sky import catalogue, frames
from lofarfa.sky.galaxy import DiffuseSky

#: The best calibrator's match, which is about exp(−σ²) for phase errors σ: 55°, 20° and 10°.
_FAIR, _GOOD, _PRECISE = 0.4, 0.88, 0.97
_LOWEST_CALIBRATOR_DEG = 15.0


@dataclass(frozen=True, eq=False)
class WavefrontGains:
    """What turns a signature into a direction.

    Attributes
    ----------
    values : (input,) in whitened units, and zero where unknown
    match : how well a point source matches its wave through them; zero if no calibrator confirms them
    solved : whether they were solved on a sky, which bends them toward what its model lacks
    """

    values: NDArray[np.complex128]
    match: float = 0.0
    solved: bool = False

    @property
    def confirmed(self) -> bool:
        return self.match > 0

    @property
    def phases(self) -> NDArray[np.complex128]:
        return unit(self.values)


def _claimed(subband: Subband, given: NDArray | None) -> NDArray:
    """The gains if the data are as calibrated as they say; of raw data, only the phases."""
    if given is None:
        return (subband.used / subband.scale if subband.block.calibrated else subband.used).astype(complex)
    return subband.used * np.nan_to_num(given[subband.feeds].ravel()) / subband.scale


def _calibrator_matches(
    subband: Subband, reference: Reference, steady: NDArray, claims: list[NDArray]
) -> list[float]:
    """How well, through each set of gains, the best calibrator matches the worse feed's steady factors."""
    array = subband.block.array
    enu = catalogue.directions_enu(array, reference.time_s, catalogue.CALIBRATORS)
    enu = enu[enu[:, 2] > np.sin(np.radians(_LOWEST_CALIBRATOR_DEG))]
    if not (len(enu) and steady.size):
        return [0.0] * len(claims)
    waves = np.tile(frames.steering(array.enu_m, reference.frequency_hz, enu), (subband.n_feeds, 1))
    shares = share_in(
        np.linalg.qr(steady)[0], unit(np.array(claims))[..., None] * by_feed(waves, subband.n_feeds)
    )
    matches = shares.reshape(len(claims), subband.n_feeds, -1).max(axis=2).min(axis=1)
    return (matches * (matches > 3 * steady.shape[1] / subband.used.sum())).tolist()


def claimed_gains(
    subband: Subband, reference: Reference, steady: NDArray, given: Sequence[NDArray], *, precise: bool
) -> tuple[WavefrontGains, bool]:
    """The best of some `given` (feed, antenna) gains and of none at all, and whether they will do.

    An array that tracks has no calibrators to go by.
    """
    claims = [_claimed(subband, own) for own in (*given, None)]
    if subband.block.tracks:
        return WavefrontGains(claims[0]), True
    matches = _calibrator_matches(subband, reference, steady, claims)
    claimed, match = claims[int(np.argmax(matches))], max(matches)
    if match > (_PRECISE if precise else _GOOD):
        return WavefrontGains(claimed, _GOOD, solved=claimed is not claims[-1]), True
    claimed = claimed if match else next((own for own in claims if own.any()), claimed)
    return WavefrontGains(claimed, min(match, _GOOD) * (match > _FAIR)), False


def solved_gains(
    cases: Sequence[tuple[Subband, Reference, WavefrontGains]], diffuse: DiffuseSky
) -> Iterator[WavefrontGains]:
    """Solve each reference on the sky. Where that fails, its claimed gains stay."""
    blocks = [reference_block(subband, reference).parallel_hands() for subband, reference, _ in cases]
    for (subband, _, claimed), found in zip(cases, solve_together(blocks, diffuse=diffuse), strict=True):
        solved = np.nan_to_num(usable_gains(found.records)[0, 0, subband.feeds]).astype(complex)
        unsolved = np.repeat(~solved.any(axis=1), solved.shape[1]) & claimed.confirmed
        typical = np.abs(claimed.values).sum() / max(1, np.count_nonzero(claimed.values))
        values = np.where(unsolved, claimed.values / (typical or 1), solved.ravel())
        yield WavefrontGains(values, _GOOD, solved=True) if solved.any() else claimed


def find_xy_phase(
    subband: Subband, reference: Reference, gains: WavefrontGains, others: NDArray
) -> tuple[float, float]:
    """And its error, in radians. `others` are the (input, n) steady factors that are no named source."""
    if not (gains.confirmed and subband.has_cross_hands):
        return 0.0, np.inf
    autos, values = reference.autos - power(others).sum(axis=1), gains.values.reshape(2, -1)
    sky = reference_block(subband, replace(reference, matrix=reference.matrix.without(others), autos=autos))
    found = solve_xy_phase(sky.with_gains(np.where(values != 0, values, np.nan)))
    return float(found.phase[0]), float(found.error[0])
