"""The class of a component, from its features. It is kept unless that is a class of RFI."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.rfi.features import Features
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.catalogue import Source
from lofarfa.sky.wavefront import Wavefront, aperture_wavelengths

RFI_CLASSES = {
    "near-field": "a curved wavefront",
    "horizon": "a plane wave from the horizon",
    "polarised": "a strongly polarised wave from above the horizon, such as a reflection",
    "narrow-band": "missing from most channels of its subband",
    "ground-fixed": "does not move with the sky",
    "local": "no wave from any one place",
    "strong": "far stronger than anything in the sky",
    "off-field": "a burst from outside the field of view",
    "signature": "given with --signatures",
}

_HORIZON_DEG, _LOW_DEG = 10.0, 30.0
_REFRACTION = 0.02  # direction cosines, by which the ionosphere and poor gains move a source
_POLARISED = 0.8
_BRIGHT = 0.1  # of the noise; Cas A overhead gives about 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditions:
    """What holds for all components of a subband.

    Attributes
    ----------
    sources : the named sources that can be heard, with their east, north and up
    protect : those of them that are never RFI, however bright
    """

    array: AntennaArray
    frequency_hz: float
    sources: dict[Source, NDArray]
    protect: tuple[Source, ...] = ()
    tracks: bool = False
    mask_wavelengths: float = 4.0


def _source_at(features: Features, wave: Wavefront, conditions: Conditions) -> str | None:
    reach = _REFRACTION + 0.3 / aperture_wavelengths(conditions.array.enu_m, conditions.frequency_hz)
    for source, enu in conditions.sources.items():
        plausible = (
            source.variable or source in conditions.protect or features.power < _BRIGHT or enu[2] > 0.26
        )
        plausible &= enu[2] > _REFRACTION or wave.elevation_deg < _HORIZON_DEG
        if plausible and np.linalg.norm((wave.enu - enu)[:2]) < reach:
            return source.name
    return None


def classify(features: Features, conditions: Conditions) -> str:
    """A key of `RFI_CLASSES`, a class of the sky, or a source's name."""
    wave, narrow = features.wave, np.isfinite(features.bandwidth_hz)
    polarised = np.linalg.norm(features.polarisation) - min(*features.polarisation_error, 1) > _POLARISED
    may_flare = any(source.variable or source in conditions.protect for source in conditions.sources)
    sky = "steady" if features.steady else "transient"
    if features.ground_fixed:
        return "ground-fixed"
    if features.like_steady:
        return "variable"
    if conditions.tracks:
        if features.in_field or may_flare:
            return "steady" if features.steady else "in-field" if features.in_field else "doubtful"
        if narrow or features.in_field is False:
            return "narrow-band" if narrow else "off-field"
        return "strong" if polarised and features.power > _BRIGHT else "doubtful"
    compact = conditions.mask_wavelengths < 2
    galactic = features.steady and (compact or not polarised) and features.power < _BRIGHT * (1 + 4 * compact)
    galactic |= features.steady and features.power < 0.025 * _BRIGHT
    if wave and wave.found:
        if wave.is_near and wave.match > 0.4 and wave.elevation_deg < _LOW_DEG and not galactic:
            return "near-field"
        if name := _source_at(features, wave, conditions):
            return name
        if galactic and wave.match < 0.85 and features.power < 0.2 * _BRIGHT:
            return sky
        if wave.elevation_deg < _HORIZON_DEG:
            return "horizon" if wave.match > 0.5 else "local"
        if narrow or polarised:
            return "narrow-band" if narrow else "polarised"
        is_low = features.steady and wave.elevation_deg < _LOW_DEG
        return "strong" if is_low and features.power > 0.2 * _BRIGHT else sky
    if not galactic and features.noise_share < 0.3 and (wave or features.evenness < 0.55):
        return "local"
    if narrow or (features.power > 3 * _BRIGHT and not may_flare):
        return "narrow-band" if narrow else "strong"
    return "doubtful"
