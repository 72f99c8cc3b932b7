"""Dishes and beamformed stations: their field stands still in the data, and the ground turns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.low_rank import grow_low_rank
from lofarfa.factor.stacks import orthogonal, power
from lofarfa.rfi.background import Background
from lofarfa.rfi.components import Component, Part
from lofarfa.rfi.features import Features
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import any_polarisation, share_in
from lofarfa.rfi.sources import SourceFit, SourceModel
from lofarfa.rfi.subband import FALSE_ALARM, Subband
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.bandwidth import beam_width
from lofarfa.sky.block import Block
from lofarfa.sky.catalogue import Source
from lofarfa.sky.imager import baseline_uvw, baseline_values
from lofarfa.sky.nufft import visibilities_to_image

_LEAST_TIMES = 6  # to tell what turns with the ground
_LEAST_TURNING = 0.002  # the variance of a baseline's fringe
_MOST_MISFIT = 0.3
_LEAST_EXPLAINED = 0.6  # of all that varies
_MOST_PIXELS = 768
_FEW_ANTENNAS = 12  # match almost any signature to some place in their field
_MOST_ALIKE = 0.3  # the mean square of a source's fringes as seen from the field


def _ground_fixed_factors(subband: Subband, integrations: Samples, turns: NDArray) -> NDArray[np.complex64]:
    """(input, factor) F of R_n = S + (z_n ⊙ F)(z_n ⊙ F)ᴴ, for (integration, input) turns z.

    S is free, so nothing that the array tracks can get into F. There are no factors unless they account for
    most of what varies, which a source far from the field, with fringe rates of its own, does not allow.
    """
    share = (integrations.n_samples / integrations.n_samples.sum()).astype(np.float32)
    fringes = (turns[:, :, None] * turns[:, None].conj()).astype(np.complex64) * integrations.present
    moving, changes = (
        part.minus(part.mean()).values for part in (replace(integrations, values=fringes), integrations)
    )
    turning = np.tensordot(share, power(moving), 1)
    none = np.zeros((len(turning), 0), np.complex64)
    if (typical := turning.mean()) < _LEAST_TURNING:
        return none
    along = np.tensordot(share.astype(np.complex64), changes * moving.conj(), 1)
    turns_enough = (turning > 0.03 * typical).astype(np.float32)
    along *= turns_enough / np.where(turns_enough, turning, 1)
    energy = power(along).sum()
    variance = 0.02**2 * energy / turns_enough.sum()
    fit, _ = grow_low_rank(
        along[None], turns_enough, variance, false_alarm=FALSE_ALARM, max_rank=subband.most_factors
    )
    loadings = fit.loadings[0]
    explained = (turning * power(loadings @ loadings.conj().T)).sum()
    noise = power(np.diff(changes, axis=0)).sum(axis=(1, 2)).mean() / 2
    varying = max(share @ power(changes).sum(axis=(1, 2)) - noise, noise)
    return (
        loadings
        if fit.cost[0] < _MOST_MISFIT**2 * energy and explained > _LEAST_EXPLAINED * varying
        else none
    )


def ground_factors(subband: Subband, integrations: Samples, times_s: NDArray) -> NDArray:
    """(integration, input, factor) what turns with the ground in all of them, if the array tracks."""
    block, none = subband.block, np.zeros((*integrations.values.shape[:2], 0), np.complex64)
    if block.phase_centre is None or len(times_s) < _LEAST_TIMES:
        return none
    offsets_m = block.array.icrs_m(times_s) - block.array.icrs_m(times_s.mean())
    turns = frames.steering(offsets_m, block.frequencies_hz.mean(), -block.phase_centre[None])[..., 0]
    turns = np.tile(turns, subband.n_feeds)
    ground = (turns[..., None] * _ground_fixed_factors(subband, integrations, turns)).astype(np.complex64)
    if not ground.size:
        return none
    # What some integrations lack is a burst, and is better measured against those.
    amounts = [integrations[[n]].amounts(own[:, :1])[0].real.item() for n, own in enumerate(ground)]
    return ground if np.quantile(amounts, 0.2) > 0.4 else none


def sources_in_beam(block: Block, time_s: float, sources: dict[Source, NDArray]) -> dict[Source, NDArray]:
    """Of these sources and their directions, those that the array can hear well: all, unless it tracks."""
    if block.phase_centre is None:
        return sources
    centre = block.array.icrs_to_enu(time_s) @ block.phase_centre
    reach = 2 * beam_width(block.array, float(block.frequencies_hz.mean())) + 0.01
    return {source: enu for source, enu in sources.items() if np.linalg.norm(enu - centre) < reach}


def _in_field(background: Background, part: Part, steady: Sequence[Part]) -> bool | None:
    """The phases are taken as they are, and relative to the field's brightest factor."""
    array, centre, n_feeds = (
        background.array,
        background.subband.block.phase_centre,
        background.subband.n_feeds,
    )
    assert centre is not None
    signatures = part.columns[:, 0].reshape(n_feeds, -1)
    feed = np.linalg.norm(signatures, axis=1).argmax()
    options = [background.gains.values.reshape(n_feeds, -1)[feed]]
    if (
        steady
        and (own := np.hstack([p.columns for p in steady]).reshape(n_feeds, len(array), -1)[feed]).any()
    ):
        options.append(orthogonal(own)[:, 0])
    calibrated = [signatures[feed] * np.exp(-1j * np.angle(gains)) for gains in options]
    if len(array) < _FEW_ANTENNAS:
        return any(abs(np.sign(one).sum()) > 0.9 * np.count_nonzero(one) for one in calibrated) or None
    best = np.max(
        [field_match(one, array, part.fit.time_s, part.fit.frequency_hz, centre) for one in calibrated]
    )
    if best > max(0.4, 10 / len(array)):
        return True
    return False if len(options) > 1 and np.isfinite(best) else None


def with_field_features(
    background: Background,
    component: Component,
    features: Features,
    steady: Sequence[Part],
) -> Features:
    """Add what stands in for a direction if the array tracks."""
    part = component.strongest
    if not background.subband.block.tracks:
        return features
    if component.steady:  # what stands still in the data is in the field
        return replace(features, in_field=True)
    turning = background.ground.get(part.fit.time_s, part.columns[:, :0])
    if (
        turning.size
        and share_in(any_polarisation(turning, background.subband.n_feeds), part.columns[:, :1]) > 0.5
    ):
        return replace(features, ground_fixed=True, in_field=False)
    return replace(features, in_field=_in_field(background, part, steady))


def fit_beside_field(fit: SourceFit, n_removed: int) -> SourceModel | str:
    """Off a dish's axis gains are arbitrary, and only fringes tell the sources from the field, the last."""
    if power(fit.fringes[:n_removed, -1]).mean(axis=(1, 2)).max() > _MOST_ALIKE:
        return "its fringes are too like the field's"
    parallel = np.ascontiguousarray(fit.means[:, fit.feeds, fit.feeds])
    return fit.own_gains(leading_eigenpairs(parallel).vectors[..., 0], range(len(parallel)), held=False)


def field_match(
    signature: NDArray, array: AntennaArray, time_s: float, frequency_hz: float, centre: NDArray
) -> float:
    """How well the phases of an (antenna,) signature match any plane wave from within the beam, 0 to 1.

    A field with more pixels than can be searched gives NaN.
    """
    uvw = baseline_uvw(array.icrs_m(time_s) @ frames.tangent_axes(centre).T, frequency_hz)
    width = min(2 * beam_width(array, frequency_hz), 1.4)
    size = 16 * int(width * 6 * np.abs(uvw[:2]).max() / 16 + 2)
    if size > _MOST_PIXELS:
        return np.nan
    phases = np.sign(signature)
    values = baseline_values(np.outer(phases, phases.conj()))
    image = visibilities_to_image(uvw, values[None] / np.abs(values).sum(), size, width / size, phased=True)
    return float(np.nanmax(image))
