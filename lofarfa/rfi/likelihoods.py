"""How likely each feature of a component is, under each model of what made it.

A feature that was not measured has the same likelihood under all models. docs/interference.md lists them.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.rfi.features import Features
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.beam import element_beam
from lofarfa.sky.catalogue import Source
from lofarfa.sky.frames import SPEED_OF_LIGHT
from lofarfa.sky.predict import brightness_to_stokes, stokes_to_brightness
from lofarfa.sky.wavefront import Wavefront, aperture_wavelengths

#: The chance that a measurement is off by far more than its error, or that confirmed gains are wrong.
BLUNDER = 0.01
#: Over the noise: ten times Cas A overhead. Brighter events are rare, as in a Euclidean universe.
BRIGHTEST_SKY = 0.1
_REFRACTION = 0.01  # direction cosines, by which the ionosphere and smooth errors of the gains move a source
_IONOSPHERIC_SPEED = 4e-4  # the same per second
_BEAM_ERROR = 0.1  # of a fractional polarisation at the zenith; twice that at the horizon
_CARRIER_HZ = 10e3
_DISPERSION = 8.3e15 * 300  # s Hz²: a pulse at a dispersion measure of 300 crosses Δν in this × Δν / ν³

_ELEVATIONS = np.radians(np.arange(0.25, 90, 0.5))
#: Where things are, as weights on those elevations.
ANYWHERE = np.cos(_ELEVATIONS)
IN_THE_BEAM = ANYWHERE * np.minimum(_ELEVATIONS / np.radians(10), 1) ** 3
ON_THE_HORIZON = np.exp(-0.5 * (_ELEVATIONS / np.radians(4)) ** 2)
MOSTLY_LOW = ANYWHERE * (1 + 4 * np.exp(-_ELEVATIONS / np.radians(20)))

#: States of polarisation as (linear, circular, probability). Each is taken at all angles and in both hands.
States = tuple[tuple[float, float, float], ...]
NATURAL: States = (
    (0, 0, 0.6),
    (0, 0.3, 0.09),
    (0, 0.6, 0.09),
    (0, 0.85, 0.07),
    (0, 1, 0.11),
    (0.3, 0, 0.035),
    (0.6, 0, 0.004),
    (0.95, 0, 0.001),
)
MAN_MADE: States = (
    (1, 0, 0.55),
    (0.95, 0.3, 0.15),
    (0.8, 0.6, 0.1),
    (0, 1, 0.05),
    (0.6, 0, 0.05),
    (0, 0, 0.1),
)
ANY_STATE: States = (
    (1, 0, 0.2),
    (0.87, 0.5, 0.25),
    (0.5, 0.87, 0.15),
    (0.6, 0, 0.15),
    (0.3, 0.4, 0.15),
    (0, 0, 0.1),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditions:
    """What holds for all components of a subband.

    Attributes
    ----------
    sources : the named sources that can be heard, with their east, north and up
    protect : those of them that are never RFI
    pulsars : as `pulsars_up` gives them
    gain_match : how well a point source matches its wave through the gains; zero if no calibrator tells
    xy_error : of the X–Y phase, in radians
    galaxy_power : that of the Galaxy's strongest factor beyond the mask, over the noise
    """

    array: AntennaArray
    frequency_hz: float
    sources: dict[Source, NDArray] = field(default_factory=dict)
    protect: tuple[Source, ...] = ()
    pulsars: dict[str, NDArray] = field(default_factory=dict)
    tracks: bool = False
    gain_match: float = 0.9
    xy_error: float = np.inf
    galaxy_power: float = 0.0

    @property
    def has_like_beams(self) -> bool:
        """Whether all elements have one beam, which the model knows."""
        return not (self.array.beamformer or self.array.unknown_beam)


def normal(offset: ArrayLike, sigma: float, dimensions: int = 1) -> NDArray:
    """A Gaussian density, with tails three times as wide for blunders."""
    narrow, wide = (
        np.exp(-0.5 * (np.asarray(offset) / width) ** 2) / (np.sqrt(2 * np.pi) * width) ** dimensions
        for width in (sigma, 3 * sigma)
    )
    return (1 - BLUNDER) * narrow + BLUNDER * wide


def _logit(share: float) -> float:
    return float(np.log(np.clip(share, 1e-3, 1) / max(1 - share, 1e-3)))


def _at_least(share: float, expected: float) -> float:
    """The density of a share that is about as large as expected, or larger."""
    return float(normal(min(_logit(share) - _logit(expected), 0), 0.8)) / 2


def shapes(features: Features, conditions: Conditions) -> dict[str, float]:
    """Of the signature, for a `point`, a wave along several `paths`, a `patch`, and `no wave`.

    Its match to a wave tells as far as the gains are right, and else the evenness of its amplitudes does.
    """
    noise, wave = features.noise_share, features.wave
    if conditions.tracks or not conditions.has_like_beams:  # each element hears its own sidelobes' sky
        return dict.fromkeys(("point", "paths", "patch"), 1.0) | {"no wave": 0.0}
    even = _at_least(features.evenness, 0.9 / (1 + noise * (2 - noise)))
    even /= float(normal(_logit(features.evenness), 1.5))
    if wave is None or np.isnan(wave.match):
        even = 1 if np.isnan(features.evenness) else even
        return {
            "point": even,
            "paths": (1 + even) / 2,
            "patch": 1.0,
            "no wave": 1.0 if wave is None else BLUNDER,
        }
    none, patch = (
        float(normal(_logit(wave.match) - _logit(usual), sigma)) for usual, sigma in ((0.17, 0.7), (0.4, 1))
    )
    point = _at_least(wave.match, (1 - noise) * (conditions.gain_match or 0.8))
    point += (BLUNDER if conditions.gain_match else 0.3) * none * even
    return {"point": point, "paths": (2 * point + patch) / 3, "patch": patch, "no wave": none}


def direction(wave: Wavefront | None, weights: NDArray | None) -> float:
    """Of its direction cosines, for `weights` on the elevations. None is what a chance match gives."""
    if wave is None or weights is None:
        return 1 / np.pi
    radius = float(np.hypot(*wave.parameters[:2]))
    sigma = float(np.sqrt(wave.direction_variance / 2 + (0.3 * _REFRACTION) ** 2))
    density = weights @ normal(min(radius, 1 + sigma) - np.cos(_ELEVATIONS), sigma) / weights.sum()
    return float(density / (2 * np.pi * max(radius, sigma)))


def _grazing(wave: Wavefront) -> float:
    """1 at the horizon, where refraction, trees and the other antennas bend a wave, and 0 from 20° up."""
    return float(np.exp(-((wave.elevation_deg / 8) ** 2)))


def position_error(wave: Wavefront, conditions: Conditions) -> float:
    """By how much each direction cosine of a source may be off."""
    beam = 1 / (1 + aperture_wavelengths(conditions.array.enu_m, conditions.frequency_hz))
    return float(
        np.sqrt(
            wave.direction_variance / 2 + (_REFRACTION * (1 + 2 * _grazing(wave))) ** 2 + (0.1 * beam) ** 2
        )
    )


def at_source(wave: Wavefront | None, enu: NDArray, conditions: Conditions) -> float:
    """Of its direction cosines, for a source at `enu`. Gains on the wrong source shift the sky."""
    if wave is None:
        return 1 / np.pi
    offset = np.hypot(*(wave.parameters[:2] - enu[:2]))
    return float(normal(offset, position_error(wave, conditions), 2)) + 0.1 * BLUNDER / np.pi


def sag_rad(wave: Wavefront | None, conditions: Conditions) -> float:
    """The phase by which the wavefront bends between the array's centre and its edge."""
    sag_m = 0 if wave is None else wave.parameters[2] * conditions.array.baseline_range_m[1] ** 2 / 8
    return float(2 * np.pi * sag_m * conditions.frequency_hz / SPEED_OF_LIGHT)


def curvatures(wave: Wavefront | None, conditions: Conditions) -> dict[str, float]:
    """Of its curvature, for what is `far`, `near`, or has `any`."""
    if wave is None:
        return {"far": 1.0, "near": 1.0, "any": 1.0}
    if not wave.is_near:
        return {"far": 1.0, "near": 0.05, "any": 1.0}
    return {
        "far": BLUNDER * (1 + 20 * _grazing(wave)) / (1 + sag_rad(wave, conditions) ** 2),
        "near": 1.0,
        "any": 2 * BLUNDER / wave.match,
    }


@cache
def _brightnesses(states: States) -> tuple[NDArray, NDArray]:
    """(state, 2, 2) the states at all angles and in both hands, and their probabilities."""
    stokes, probabilities = [], []
    for linear, circular, probability in states:
        angles = np.linspace(0, 2 * np.pi, 1 + int(36 * linear), endpoint=False)
        own = [(1, linear * np.cos(a), linear * np.sin(a), v) for a in angles for v in {circular, -circular}]
        stokes += own
        probabilities += [probability / len(own)] * len(own)
    return stokes_to_brightness(stokes), np.array(probabilities)


def polarisation(features: Features, conditions: Conditions, states: States, through_beam: float) -> float:
    """Of its polarisation, over the states, and over what is unknown of the X–Y phase and of the beam.

    `through_beam` is the chance that the beam's model changes a state rightly; else it arrives as it is.
    """
    errors, wave = np.array(features.polarisation_error), features.wave
    if np.isinf(errors).all():
        return 1.0
    brightness, probabilities = _brightnesses(states)
    has_direction = wave is not None and np.isfinite(errors[0])
    beam_error = 2.5 * _BEAM_ERROR
    if wave is not None and has_direction:
        beam_error = _BEAM_ERROR * (1 + (1 - wave.enu[2]) ** 2)
        if through_beam:
            up = max(wave.enu[2], 0.1)
            enu = np.append(wave.enu[:2] * np.sqrt((1 - up**2) / max(1 - wave.enu[2] ** 2, 1e-9)), up)
            jones = element_beam(conditions.array, enu, conditions.frequency_hz)
            brightness = np.concatenate([jones @ brightness @ jones.conj().T, brightness])
            probabilities = np.concatenate([through_beam * probabilities, (1 - through_beam) * probabilities])
    stokes = brightness_to_stokes(brightness)
    stokes = stokes / np.maximum(stokes[:, :1], 1e-12)
    balance, cross = stokes[:, 1], stokes[:, 2] + 1j * stokes[:, 3]
    sigmas, measured = np.hypot(errors, beam_error), features.polarisation
    if not has_direction:  # the feeds' own signatures give their coherence alone
        coherences = np.abs(cross) / np.sqrt(np.maximum(1 - balance**2, 1e-12))
        coherences[np.abs(balance) > 0.99] = 1
        return float(probabilities @ normal(coherences - min(np.hypot(*measured[1:]), 1), sigmas[1]))
    densities = probabilities * np.exp(-0.5 * ((balance - measured[0]) / sigmas[0]) ** 2)
    if np.isinf(errors[1]):
        return float(densities.sum()) + 1e-3 * BLUNDER
    phases = np.radians(np.arange(-180, 180, 10))
    weights = np.exp(-0.5 * (phases / np.hypot(conditions.xy_error, 0.05)) ** 2)
    weights = (1 - BLUNDER) * weights / weights.sum() + BLUNDER / len(phases)
    offsets = np.abs(cross[:, None] - complex(*measured[1:]) * np.exp(1j * phases))
    return float(densities @ np.exp(-0.5 * (offsets / sigmas[1]) ** 2) @ weights) + 1e-3 * BLUNDER


def brightness(features: Features, brightest: float, slope: float = 1.5) -> float:
    """Of its power, relative to RFI's, which may be anything."""
    return min(1.0, (brightest / features.power) ** slope)


def motions(features: Features) -> dict[str, float]:
    """Of its speed, for what stands `still` on the sky or the ground, and for an aircraft or a satellite."""
    if np.isinf(features.speed_error):
        return {"still": 1.0, "moving": 1.0}
    sigma = float(np.hypot(features.speed_error, _IONOSPHERIC_SPEED))
    speeds = np.geomspace(1e-3, 0.05, 20)  # from an aircraft 200 km away to one overhead
    moving = float(
        np.mean(1 / (np.pi * (speeds**2 + sigma**2)) * np.exp(-(features.speed**2) / (speeds**2 + sigma**2)))
    )
    return {"still": float(normal(features.speed, sigma, 2)) + 0.1 * BLUNDER * moving, "moving": moving}


def carrier(features: Features, conditions: Conditions) -> float:
    """Of its bandwidth, for the sky, relative to RFI. A dispersed pulse is narrow too, but does not stay."""
    crossing_s = _DISPERSION * features.bandwidth_hz / conditions.frequency_hz**3
    has_lines = conditions.frequency_hz > 1e9
    if has_lines or not features.duration_s > crossing_s:
        return 1.0
    return float(np.clip(0.1 * BLUNDER * (features.bandwidth_hz / _CARRIER_HZ) ** 2, 0.1 * BLUNDER, 1))
