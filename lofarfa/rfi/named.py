"""Removing sources by name."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import Cells, extremes
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.sources import SourceFit, SourceModel
from lofarfa.rfi.subband import Subband
from lofarfa.sky import catalogue, frames
from lofarfa.sky.mask import DEFAULT_WAVELENGTHS
from lofarfa.sky.wavefront import Wavefront

_MOST_ALIKE = 0.3  # the mean square of a source's fringes as seen from the field
_LEAST_UP = 0.05


@dataclass(frozen=True, eq=False)
class Removal:
    """`terms` are pairs of (cell, input, n) L and R, in units of the noise."""

    terms: list[tuple[NDArray, NDArray]] = field(default_factory=list)
    detections: list[Detection] = field(default_factory=list)
    fits: list[dict[str, Any]] = field(default_factory=list)


def _steering(subband: Subband, members: NDArray, directions: NDArray) -> NDArray:
    """(cell, antenna, source) of (source, 3) ICRS directions."""
    times_s, number = np.unique(subband.times_s[members], return_inverse=True)
    if subband.block.phase_centre is not None:
        directions = directions - subband.block.phase_centre
    delays_s = subband.array.icrs_m(times_s) @ directions.T / frames.SPEED_OF_LIGHT
    return frames.turns_to_phasors(delays_s[number] * subband.frequencies_hz[members, None, None])


def _beside_field(fit: SourceFit, n_removed: int) -> SourceModel | str:
    """Off a dish's axis gains are arbitrary, and only fringes tell a source from the field, the last."""
    if (np.abs(fit.fringes[:n_removed, -1]) ** 2).mean(axis=(1, 2)).max() > _MOST_ALIKE:
        return "its fringes are too like the field's"
    feeds = np.arange(fit.n_feeds)
    parallel = fit.means[:, feeds, feeds]
    vectors = extremes(np.ascontiguousarray(parallel).reshape(-1, *parallel.shape[2:]))[1]
    return fit.own_gains(vectors.reshape(parallel.shape[:3]), range(len(parallel)), held=False)


def _model(subband: Subband, fit: SourceFit, n_removed: int) -> SourceModel | str:
    """The fit, or why there is none."""
    if subband.tracks:
        return _beside_field(fit, n_removed)
    if subband.gains is None:
        return "the gains are unknown"
    gains = np.tile(subband.gains.reshape(subband.n_feeds, -1), (fit.steering.shape[2], 1, 1))
    enu_m = subband.array.enu_m
    fit.weigh_by_length(gains, np.linalg.norm(enu_m[:, None] - enu_m, axis=-1))
    if subband.mask_wavelengths >= DEFAULT_WAVELENGTHS:  # or else free gains would follow the Galaxy
        gains = fit.common_gains(gains)
    return fit.own_gains(gains, range(n_removed))


def remove_named(
    subband: Subband, cells: Cells, usable: NDArray, intervals: NDArray, policy: Policy
) -> Removal:
    """Fit the sources to go, beside the others that are up, in each of the (cell,) intervals."""
    block, n_feeds, removal = subband.block, subband.n_feeds, Removal()
    to_enu = subband.array.icrs_to_enu(subband.time_s)
    removed = [s for s in policy.remove if to_enu[2] @ s.direction(subband.time_s) > 0]
    if not removed:
        return removal
    others = [s for s in (*policy.protect, *catalogue.SOURCES) if s not in removed]
    directions = catalogue.directions(subband.time_s, (*removed, *dict.fromkeys(others)))
    if block.phase_centre is None:
        is_removed = np.arange(len(directions)) < len(removed)
        directions = directions[is_removed | (directions @ to_enu[2] > _LEAST_UP)]
    else:
        directions = np.vstack([directions[: len(removed)], block.phase_centre])
    left, right = np.zeros((2, *cells.values.shape[:2], len(removed), n_feeds), np.complex64)
    for interval in np.unique(intervals[usable]):
        members = np.flatnonzero(usable & (intervals == interval))
        steering = _steering(subband, members, directions)
        fit = SourceFit(cells if len(members) == len(cells) else cells[members], steering, subband.long)
        model = _model(subband, fit, len(removed))
        if isinstance(model, str):
            when = frames.iso_time(subband.times_s[members].mean())
            status = f"named sources were not removed: {model}"
            removal.fits.append({"time": when, "frequency": subband.frequency_hz, "status": status})
            continue
        for number, source in enumerate(removed):
            if model.coherency[number].trace().real <= 0:
                continue
            pair = model.factors(number, steering, fit.per_cell(model, number))
            left[members, :, number], right[members, :, number] = pair
            powers = np.vecdot(pair[1], pair[0]).real / subband.used.sum()
            times = subband.places[members, 0]
            east, north, _ = to_enu @ directions[number]
            wave = Wavefront(np.array([east, north, 0]), np.zeros((3, 3)), np.nan, np.inf)
            suppression = fit.suppression(model, number)
            for time in np.unique(times):
                power = powers[times == time].mean(axis=0)
                seen = Detection(
                    time_s=float(block.times_s[time]),
                    frequency_hz=float(block.frequencies_hz.mean()),
                    bandwidth_hz=float((times == time).sum() * block.channel_width_hz),
                    kind=source.name,
                    removed=True,
                    steady=True,
                    power=float(power @ subband.scale**2),
                    over_noise=float(power.sum()),
                    suppression=suppression,
                    wave=wave,
                )
                removal.detections.append(seen)
    removal.terms.append((left.reshape(*left.shape[:2], -1), right.reshape(*left.shape[:2], -1)))
    return removal
