"""Features: what is measured of a component, for `rfi.classify`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import power
from lofarfa.rfi.background import Background
from lofarfa.rfi.components import Component, Part
from lofarfa.rfi.signatures import any_polarisation, beyond_chance, by_feed, share_in, with_slopes
from lofarfa.sky.predict import brightness_to_stokes
from lofarfa.sky.wavefront import Wavefront, nearest_plane_waves

_WELL_MATCHED = 0.5  # from here the wave, which has no noise, is the better signature
_ONE_FEED = 0.05  # a feed with less of the power shows no signature of its own
_UNKNOWN = (np.inf, np.inf, np.inf)


@dataclass(frozen=True, kw_only=True)
class Features:
    """What is known of one component. The defaults say that nothing is.

    Attributes
    ----------
    power : per antenna, in the stronger feed, over the noise
    noise_share : the share of its signature's power that is noise and confusion
    evenness : the share of the antennas that it fills: 1 for a distant point, 0.5 for noise
    steady : whether it is there in the quietest integrations too
    wave : None where the gains are unknown
    polarisation, polarisation_error : (XX − YY, 2 Re XY, 2 Im XY) / (XX + YY), as the dipoles see it
    speed, speed_error : of its direction cosines, per second
    bandwidth_hz : infinite if it fills the subband
    duration_s : how long it stays in the same channels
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
    like_steady: bool = False
    ground_fixed: bool = False
    in_field: bool | None = None


def evenness(signature: NDArray) -> float:
    """Of the (antenna,) signature of one feed. Antennas where it is zero do not count."""
    shares = power(signature[signature != 0])
    return float(shares.mean() ** 2 / (shares**2).mean())


def _feed_signatures(background: Background, part: Part) -> NDArray:
    """(feed, antenna) each feed's leading signature, with its power."""
    left, values, _ = np.linalg.svd(
        part.columns.reshape(background.subband.n_feeds, len(background.array), -1), False
    )
    return left[..., 0] * values[:, :1] * background.subband.used.reshape(len(left), -1)


def _polarisation(background: Background, part: Part, signatures: NDArray) -> dict:
    """Measured in the data themselves, so that a second polarisation counts even if it is no factor."""
    subband, wave, strengths = background.subband, part.wave, power(signatures).sum(axis=1)
    has_wave = wave is not None and wave.found and wave.match > _WELL_MATCHED
    if wave is not None and has_wave:
        phases = background.gains.phases.reshape(subband.n_feeds, -1)
        has_wave = bool(phases.any(axis=1).all())
        signatures = (
            phases * wave.signature(background.array, part.fit.frequency_hz) if has_wave else signatures
        )
    if subband.n_feeds < 2 or not (has_wave or strengths.min() > _ONE_FEED * strengths.max()):
        return {}
    data = part.fit.residual.without(part.columns, -part.columns)
    (coherency,), (seen,) = data.amounts(by_feed(signatures.reshape(-1, 1), 2))
    powers, errors = (
        coherency.diagonal().real,
        part.fit.residual.rms()[0] / np.sqrt(seen.diagonal().clip(1e-30)),
    )
    if has_wave and powers.sum() > 0:
        stokes = brightness_to_stokes(coherency)
        values, error = stokes[1:] / stokes[0], float(errors.mean() / stokes[0])
        balance_error = error
    elif powers.min() > 0:  # each feed's signature has a scale of its own
        coherence = coherency[0, 1] / np.sqrt(powers.prod())
        values, error = (
            np.array([0, coherence.real, coherence.imag]),
            np.sqrt(part.fit.noise_share(part.eigenvalue)),
        )
        balance_error = np.inf
    else:
        return {}
    cross_error = error if subband.has_cross_hands else np.inf
    return {
        "polarisation": tuple(values.tolist()),
        "polarisation_error": (balance_error, cross_error, cross_error),
    }


def _motion(background: Background, component: Component) -> dict:
    """From the ratios of its signatures at neighbouring times, in which the gains cancel."""
    block = background.subband.block
    parts = sorted((p for p in component.parts if p.fit.whole), key=lambda part: part.eigenvalue)
    by_time = dict(sorted({part.fit.time_s: part for part in parts}.items()))
    steps_s = np.diff(list(by_time))
    if block.tracks or not len(steps_s):
        return {}
    feed = power(component.strongest.columns).reshape(background.subband.n_feeds, -1).sum(axis=1).argmax()
    signatures = np.array([_feed_signatures(background, part)[feed] for part in by_time.values()])
    ratios = (signatures[1:] * signatures[:-1].conj())[steps_s < 1.5 * steps_s.min()]
    sums = ratios.sum(axis=1, keepdims=True)
    ratio = (ratios * sums.conj() / np.where(sums != 0, np.abs(sums), 1) ** 2).sum(axis=0)
    if not ratio.any():
        return {}
    (step,) = nearest_plane_waves(
        ratio[:, None] / np.linalg.norm(ratio), block.array.enu_m, block.frequencies_hz.mean(), np.eye(3)[2:]
    )
    speed, error = np.hypot(*step.parameters[:2]), np.sqrt(step.direction_variance / 2)
    return {"speed": float(speed / steps_s.min()), "speed_error": float(error / steps_s.min())}


def _extent(background: Background, component: Component) -> dict:
    """Its bandwidth at its strongest time, and how long it stays in those channels."""
    block, strongest = background.subband.block, component.strongest
    if component.steady or strongest.fit.region is None:
        return {"duration_s": float(block.durations_s.sum())}
    held = np.zeros(block.n_samples.shape, bool)
    for part in component.parts:
        held[part.fit.region] = True
    times, channels = strongest.fit.region
    count = held[times].sum(axis=1).max()
    return {
        "bandwidth_hz": float(count * block.channel_width_hz)
        if 2 * count < len(block.frequencies_hz)
        else np.inf,
        "duration_s": float(block.durations_s @ held[:, channels[len(channels) // 2]]),
    }


def _is_like_steady(background: Background, part: Part, steady: list[Part]) -> bool:
    """Scintillation, motion and drifting gains change a source by less than it holds."""
    stronger = [other.columns for other in steady if part.eigenvalue < 0.5 * power(other.columns).sum()]
    if not stronger:
        return False
    around = with_slopes(
        any_polarisation(np.hstack(stronger), background.subband.n_feeds), background.array.enu_m
    )
    return bool(
        share_in(around, part.columns[:, :1])[0] > min(beyond_chance(len(around), around.shape[1], 0.35), 0.7)
    )


def measure(background: Background, component: Component, steady: list[Part]) -> Features:
    """The features of a component, at its strongest. `steady` are the parts of the reference that stay."""
    part = component.strongest
    signatures = _feed_signatures(background, part)
    return Features(
        power=background.subband.over_noise(part.columns),
        noise_share=part.fit.noise_share(part.eigenvalue),
        evenness=evenness(signatures[power(signatures).sum(axis=1).argmax()]),
        steady=component.steady is not None,
        wave=part.wave,
        like_steady=not component.steady and _is_like_steady(background, part, steady),
        **_polarisation(background, part, signatures),
        **_motion(background, component),
        **_extent(background, component),
    )
