"""Features: what is measured of a component, for `rfi.classify`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import power
from lofarfa.factor.whitening import SKY_CORRELATION
from lofarfa.rfi.background import Background
from lofarfa.rfi.components import Component, Part
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import any_polarisation, beyond_chance, by_feed, share_in, with_slopes
from lofarfa.sky.predict import brightness_to_stokes
from lofarfa.sky.wavefront import Wavefront, nearest_plane_waves

_WELL_MATCHED = 0.5  # from here the wave, which has no noise, is the better signature
_ONE_FEED = 0.05  # a feed with less of the power shows no signature of its own
_WELL_SEEN = 0.5  # of what an even signature shows on the fitted baselines: no station's gains give less
_UNKNOWN = (np.inf, np.inf, np.inf)


@dataclass(frozen=True, kw_only=True)
class Features:
    """What is known of one component. The defaults say that nothing is.

    Attributes
    ----------
    power : per antenna, in the stronger feed, over the noise
    noise_share : the share of its signature's power that is noise and confusion
    evenness : the share of the antennas that it fills: 1 for a distant point, 0.5 for noise
    steady : whether it is in the quietest integrations too, with at least half its power
    wave : None where the gains are unknown
    polarisation, polarisation_error : (XX − YY, 2 Re XY, 2 Im XY) / (XX + YY), as the dipoles see it
    speed, speed_error : of its direction cosines, per second
    bandwidth_hz : infinite if it fills the subband
    duration_s : how long it is certain to have stayed in the same channels
    dispersed : whether it sweeps through the band as ν⁻²
    n_companions : how many other components of like power there are at the same time, named sources apart
    like_steady : whether it is a small change in the steady sources, as from scintillation or drifting gains
    ground_fixed : whether it stayed in its place while the sky turned away
    in_field : for an array that tracks, whether it comes from within the beam; None if that is unknown
    """

    power: float
    noise_share: float
    evenness: float
    steady: bool = False
    wave: Wavefront | None = None
    polarisation: tuple[float, float, float] = (0.0, 0.0, 0.0)
    polarisation_error: tuple[float, float, float] = _UNKNOWN
    speed: float = 0.0
    speed_error: float = np.inf
    bandwidth_hz: float = np.inf
    duration_s: float = 0.0
    dispersed: bool = False
    n_companions: int = 0
    like_steady: bool = False
    ground_fixed: bool = False
    in_field: bool | None = None


def evenness(signature: NDArray) -> float:
    """Of the (antenna,) signature of one feed. Antennas where it is zero do not count."""
    shares = power(signature[signature != 0])
    return float(shares.mean() ** 2 / (shares**2).mean())


def _power(background: Background, part: Part) -> float:
    """Over the noise, as far as the fitted baselines show it.

    Where an array hardly resolves the sky, a factor can grow without bound on a few antennas whose baselines
    are all masked. That is no sign of a strong source.
    """
    subband, present = background.subband, part.fit.residual.present[0]
    shares = power(part.columns).sum(axis=1) / power(part.columns).sum()
    seen = shares @ present @ shares * subband.used.sum() ** 2 / part.fit.residual.sizes.counts[0]
    return subband.over_noise(part.columns) * min(
        1.0, float(seen / _WELL_SEEN) ** 0.5 + np.finfo(np.float32).eps
    )


def _feed_signatures(background: Background, part: Part) -> NDArray:
    """(feed, antenna) each feed's leading signature, with its power."""
    left, values, _ = np.linalg.svd(
        part.columns.reshape(background.subband.n_feeds, len(background.array), -1), False
    )
    return left[..., 0] * values[:, :1] * background.subband.used.reshape(len(left), -1)


def polarisation_along(data: Samples, signatures: NDArray, sigma: float, has_cross_hands: bool) -> dict:
    """Fields of `Features`, for the (feed, antenna) signatures of a wave in one matrix with noise `sigma`."""
    (coherency,), (seen,) = data.amounts(by_feed(signatures.reshape(-1, 1), 2))
    total, *others = brightness_to_stokes(coherency)
    if not (total > 0 and seen.diagonal().all()):
        return {}
    error = float(sigma / np.sqrt(seen.diagonal().mean()) / total)
    cross_error = error if has_cross_hands else np.inf
    return {
        "polarisation": tuple(np.divide(others, total).tolist()),
        "polarisation_error": (error, *[cross_error] * 2),
    }


def _polarisation(background: Background, part: Part, others: list[Part], signatures: NDArray) -> dict:
    """Measured in the data themselves, so that a second polarisation counts even if it is no factor."""
    subband, wave, fit = background.subband, part.wave, part.fit
    if subband.n_feeds < 2:
        return {}
    data, phases = fit.residual.without(part.columns, -part.columns), background.gains.phases.reshape(2, -1)
    if wave and wave.found and wave.match > _WELL_MATCHED and phases.any(axis=1).all():
        signatures = phases * wave.signature(background.array, fit.frequency_hz)
        basis = any_polarisation(signatures.reshape(-1, 1), 2)
        for other in others:  # a faint second polarisation may have been taken for a component of its own
            if other.fit is fit and share_in(basis, other.columns[:, :1])[0] > _WELL_MATCHED / 2:
                data = data.without(other.columns, -other.columns)
        return polarisation_along(data, signatures, fit.residual.rms()[0], subband.has_cross_hands)
    # Each feed's own signature has a scale and a phase of its own, which leaves their coherence.
    strengths, (coherency,) = (
        power(signatures).sum(axis=1),
        data.amounts(by_feed(signatures.reshape(-1, 1), 2))[0],
    )
    powers = coherency.diagonal().real
    if not (subband.has_cross_hands and strengths.min() > _ONE_FEED * strengths.max() and powers.min() > 0):
        return {}
    coherence, error = (
        abs(coherency[0, 1]) / np.sqrt(powers.prod()),
        np.sqrt(fit.noise_share(part.eigenvalue)),
    )
    return {"polarisation": (0.0, float(coherence), 0.0), "polarisation_error": (np.inf, error, error)}


def _is_on_track(background: Background, part: Part, other: Part) -> bool:
    """Whether another part is where this one could have moved to, a moment earlier or later."""
    step_s = abs(other.fit.time_s - part.fit.time_s)
    if not (part.wave and other.wave and min(part.wave.match, other.wave.match) > _WELL_MATCHED):
        return False
    is_near = np.hypot(*(other.wave.parameters - part.wave.parameters)[:2]) < background.beam
    is_alike = abs(np.log10(other.eigenvalue / part.eigenvalue)) < 1
    return bool(is_near and is_alike and 0 < step_s < 1.5 * background.subband.block.durations_s.max())


def _motion(background: Background, component: Component, others: list[Part]) -> dict:
    """From the ratios of its signatures at neighbouring times, in which the gains cancel."""
    block = background.subband.block
    strongest = component.strongest
    parts = [*component.parts, *(other for other in others if _is_on_track(background, strongest, other))]
    parts = sorted((part for part in parts if part.fit.whole), key=lambda part: part.eigenvalue)
    by_time = dict(sorted({part.fit.time_s: part for part in parts}.items()))
    steps_s = np.diff(list(by_time))
    if block.tracks or not len(steps_s):
        return {}
    signatures = np.array([_feed_signatures(background, part) for part in by_time.values()])
    ratios = (signatures[1:] * signatures[:-1].conj())[steps_s < 1.5 * steps_s.min()].reshape(
        -1, len(block.array)
    )
    sums = ratios.sum(axis=1, keepdims=True)
    ratio = (ratios * sums.conj() / np.where(sums != 0, np.abs(sums), 1)).sum(axis=0)
    if not ratio.any():
        return {}
    (step,) = nearest_plane_waves(
        ratio[:, None] / np.linalg.norm(ratio),
        block.array.enu_m * [1, 1, 0],
        background.reference.frequency_hz,
        np.eye(3)[2:],
    )
    speed, error = np.hypot(*step.parameters[:2]), np.sqrt(step.direction_variance / 2)
    return {"speed": float(speed / steps_s.min()), "speed_error": float(error / steps_s.min())}


def _extent(background: Background, component: Component) -> dict:
    """Its bandwidth at its strongest time, and how long it stays in those channels."""
    subband, block, strongest = background.subband, background.subband.block, component.strongest
    if component.steady or strongest.fit.region is None:
        return {}
    held = np.zeros(subband.n_samples.shape, bool)
    for part in component.parts:
        held[part.fit.region] = True
    times, channels = strongest.fit.region
    count = held[times].sum(axis=1).max()
    return {
        "bandwidth_hz": float(count * subband.channel_width_hz)
        if 2 * count < len(subband.frequencies_hz)
        else np.inf,
        "duration_s": float(block.durations_s[held[:, channels[len(channels) // 2]]][2:].sum()),
    }


def _is_like_steady(background: Background, part: Part, steady: list[Part]) -> bool:
    """Scintillation, motion and drifting gains change a source by no more than about what it holds."""
    stronger = [other.columns for other in steady if part.eigenvalue < 1.5 * power(other.columns).sum()]
    stronger = stronger[: max(1, len(background.array) // 8)]  # more would span almost any signature
    if not stronger:
        return False
    around = with_slopes(
        any_polarisation(np.hstack(stronger), background.subband.n_feeds), background.array.enu_m
    )
    return bool(
        share_in(around, part.columns[:, :1])[0] > min(beyond_chance(len(around), around.shape[1], 0.35), 0.7)
    )


def _companions(background: Background, part: Part, others: list[Part]) -> int:
    """How many other parts share its fit, with its power to a factor of ten, and a tenth of Cas A's."""
    own = background.subband.over_noise(part.columns)
    least = 0.1 * max(own, SKY_CORRELATION)
    return sum(
        other.fit is part.fit and least < background.subband.over_noise(other.columns) < 10 * own
        for other in others
    )


def measure(
    background: Background, component: Component, components: Sequence[Component], steady: list[Part]
) -> Features:
    """The features of one of the components, at its strongest. `steady` are the steady parts that stay."""
    part = component.parts[0] if component.named else component.strongest
    others = [other for c in components if not c.named for other in c.parts if other is not part]
    signatures = _feed_signatures(background, part)
    return Features(
        power=_power(background, part),
        noise_share=part.fit.noise_share(part.eigenvalue),
        evenness=evenness(signatures[power(signatures).sum(axis=1).argmax()]),
        steady=component.steady is not None and part.eigenvalue < 2 * component.steady.eigenvalue,
        wave=part.wave,
        like_steady=not component.steady and _is_like_steady(background, part, steady),
        n_companions=_companions(background, part, others),
        **_polarisation(background, part, others, signatures),
        **_motion(background, component, others),
        **_extent(background, component),
    )
