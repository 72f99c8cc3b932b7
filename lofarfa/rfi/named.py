"""Removing sources by name."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.rfi.background import Background
from lofarfa.rfi.bursts import steady_columns
from lofarfa.rfi.components import Component
from lofarfa.rfi.faint_sky import fit_faint_sky, trusted_model
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.sources import SourceFit, SourceModel
from lofarfa.rfi.subband import Region, Subband
from lofarfa.rfi.subtraction import Term
from lofarfa.rfi.tracking import fit_beside_field
from lofarfa.sky import catalogue, frames
from lofarfa.sky.mask import DEFAULT_WAVELENGTHS
from lofarfa.sky.wavefront import Wavefront

_LEAST_UP = 0.05


@dataclass(frozen=True, eq=False)
class Removal:
    terms: list[Term] = field(default_factory=list)
    detections: list[Detection] = field(default_factory=list)
    fits: list[dict[str, Any]] = field(default_factory=list)


def _steering(subband: Subband, region: Region, directions: NDArray) -> NDArray:
    """(sample, antenna, source) of (source, 3) ICRS directions."""
    block = subband.block
    times, number = np.unique(region.times, return_inverse=True)
    delays_s = block.array.icrs_m(block.times_s[times]) @ block.offsets(directions).T / frames.SPEED_OF_LIGHT
    return frames.turns_to_phasors(delays_s[number] * subband.frequencies_hz[region.channels, None, None])


def _model(background: Background, fit: SourceFit, n_removed: int) -> SourceModel | str:
    """The fit, or why there is none."""
    subband = background.subband
    if subband.block.tracks:
        return fit_beside_field(fit, n_removed)
    if not background.gains.confirmed:
        return "the gains are unknown"
    gains = np.tile(background.gains.values.reshape(subband.n_feeds, -1), (fit.steering.shape[2], 1, 1))
    fit.weigh_by_noise(gains, background.array.enu_m)
    if subband.mask_wavelengths >= DEFAULT_WAVELENGTHS or background.gains.solved:
        gains = fit.common_gains(gains)  # good gains are not let follow the Galaxy of a compact array
    return fit.own_gains(gains, range(n_removed))


def _is_at(wave: Wavefront | None, directions_enu: NDArray, beam: float) -> bool:
    return wave is not None and bool(
        (np.linalg.norm((directions_enu - wave.enu)[:, :2], axis=1) < beam / 2).any()
    )


def remove_named(
    background: Background, region: Region, samples: Samples, kept: list[Component], policy: Policy
) -> Removal:
    """Fit the sources to go to a region's cleaned samples, beside the others that are up."""
    subband, block, time_s = background.subband, background.subband.block, background.reference.time_s
    to_enu, removal = block.array.icrs_to_enu(time_s), Removal()
    removed = [source for source in policy.remove if to_enu[2] @ source.direction(time_s) > 0]
    if not removed:
        return removal
    others = [source for source in (*policy.protect, *catalogue.SOURCES) if source not in removed]
    directions = catalogue.directions(time_s, (*removed, *dict.fromkeys(others)))
    if block.phase_centre is None:
        is_removed = np.arange(len(directions)) < len(removed)
        directions = directions[is_removed | (directions @ to_enu[2] > _LEAST_UP)]
    else:
        directions = np.vstack([directions[: len(removed)], block.phase_centre])
    steering = _steering(subband, region, directions)
    other_sky: NDArray | float = 0
    if background.gains.confirmed:
        skip = directions[: len(removed)] @ to_enu.T
        faint = fit_faint_sky(background, background.steady, skip)
        unnamed = [
            c for c in kept if c.steady and not c.named and not _is_at(c.steady.wave, skip, background.beam)
        ]
        columns = steady_columns(subband, unnamed)
        other_sky = trusted_model(background, faint).without(columns, -columns).values[0]
    fit = SourceFit(samples, steering, subband.long, other_sky)
    if isinstance(model := _model(background, fit, len(removed)), str):
        when, status = (
            frames.iso_time(block.times_s[region.times].mean()),
            f"named sources were not removed: {model}",
        )
        removal.fits.append({"time": when, "frequency": background.reference.frequency_hz, "status": status})
        return removal
    for number, source in enumerate(removed):
        if model.coherency[number].trace().real <= 0:
            continue
        own = slice(number, number + 1)
        left, right = model[own].factors(steering[..., own], fit.per_sample(model, number)[:, None])
        removal.terms.append(Term(region, left, right))
        powers = np.vecdot(right, left).real / subband.used.sum()
        wave = Wavefront(to_enu @ directions[number] * [1, 1, 0], np.zeros((3, 3)), np.nan, np.inf)
        suppression = fit.suppression(model, number)
        for time in np.unique(region.times):
            power = powers[region.times == time].mean(axis=0)
            detection = Detection(
                time_s=float(block.times_s[time]),
                frequency_hz=float(subband.frequencies_hz.mean()),
                bandwidth_hz=float((region.times == time).sum() * subband.channel_width_hz),
                kind=source.name,
                removed=True,
                steady=True,
                power=float(power @ subband.scale**2),
                over_noise=float(power.sum()),
                suppression=suppression,
                wave=wave,
            )
            removal.detections.append(detection)
    return removal
