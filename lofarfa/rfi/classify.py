"""The classifier: the odds that a component is RFI, from the likelihood of everything that it could be."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from lofarfa.rfi import likelihoods as of
from lofarfa.rfi.features import Features
from lofarfa.rfi.likelihoods import BLUNDER, BRIGHTEST_SKY, Conditions
from lofarfa.rfi.subband import blends_sources, filled_wavelengths
from lofarfa.settings.subtract import DEFAULT_ODDS
from lofarfa.sky import catalogue

#: The classes that are removed, and their meanings.
RFI_CLASSES = {
    "near-field": "a curved wavefront",
    "horizon": "a plane wave from the horizon",
    "polarised": "a linearly polarised wave from above the horizon, such as a reflection",
    "moving": "moves faster than the sky",
    "narrow-band": "a carrier: narrow, and lasting",
    "ground-fixed": "stays in its place while the sky turns",
    "strong": "far stronger than anything in the sky",
    "scattered": "one of many strong waves, as the ionosphere returns them",
    "local": "no wave from any one place",
    "off-field": "a burst from outside the field of view",
    "signature": "given with --signatures",
}
#: What comes from above the horizon gets its class from the feature that speaks most against the sky.
_BY_FEATURE = {
    "polarisation": "polarised",
    "motion": "moving",
    "bandwidth": "narrow-band",
    "history": "ground-fixed",
    "brightness": "strong",
    "company": "scattered",
    "field": "off-field",
}
_ALOFT = "aloft"
_RFI_PRIOR = 2.5
_PULSAR_PRIOR = 0.03  # each, against a burst from anywhere else on the sky
_CROWD = 3  # components of like power at once


@dataclass(frozen=True)
class Classification:
    """`kind` is a key of `RFI_CLASSES`, a class of the sky, or a source's name. `odds` are RFI : sky."""

    kind: str
    odds: float = np.nan

    @property
    def is_rfi(self) -> bool:
        return self.kind in RFI_CLASSES

    @property
    def reason(self) -> str:
        return RFI_CLASSES.get(self.kind, "")


class _Hypothesis(NamedTuple):
    kind: str
    prior: float
    likelihoods: dict[str, float]

    @property
    def weight(self) -> float:
        return self.prior * prod(self.likelihoods.values())


def _hypotheses(features: Features, conditions: Conditions) -> Iterator[_Hypothesis]:
    """What the component could be. The priors favour RFI far less than real data do."""
    wave = features.wave if features.wave and features.wave.found else None
    shape, curvature = of.shapes(features, conditions), of.curvatures(wave, conditions)
    motion = of.motions(features)
    natural = of.polarisation(features, conditions, of.NATURAL, through_beam=0.9)
    man_made = of.polarisation(features, conditions, of.MAN_MADE, through_beam=0.5)
    any_state = of.polarisation(features, conditions, of.ANY_STATE, through_beam=0)

    # A point on the sky, and the named sources.
    point = {
        "shape": shape["point"],
        "direction": of.direction(wave, of.IN_THE_BEAM),
        "curvature": curvature["far"],
        "polarisation": natural,
        "motion": motion["still"],
        "bandwidth": of.carrier(features, conditions),
        "history": BLUNDER**2 if features.ground_fixed else 1.0,
        "brightness": of.brightness(features, BRIGHTEST_SKY),
        "company": BLUNDER if features.n_companions >= _CROWD else 1.0,
        "field": 0.1 * BLUNDER if features.in_field is False else 1.0,
    }
    if features.in_field:
        yield _Hypothesis(
            "steady" if features.steady else "in-field",
            BLUNDER**-features.steady,
            point | {"brightness": 1, "company": 1},
        )
    else:
        yield _Hypothesis("steady" if features.steady else "transient", 1, point)
    for source, enu in conditions.sources.items():
        there = point | {"direction": of.at_source(wave, enu, conditions)}
        if source.variable or source in conditions.protect:
            there |= {"brightness": 1.0, "bandwidth": 1.0, "field": 1.0}
            there["polarisation"] = natural if source == catalogue.SUN else any_state
            there["motion"] = max(motion["still"], BLUNDER * motion["moving"])  # its bursts jump about
            yield _Hypothesis(source.name if wave else "doubtful", np.clip(3 * enu[2], BLUNDER, 0.5), there)
        elif wave:  # a tile's beam makes a source far brighter, but not near the horizon
            there |= {"brightness": of.brightness(features, max(enu[2], 0.03) ** 2, 3), "company": 1.0}
            yield _Hypothesis(source.name, 1 if features.steady else BLUNDER, there)
    for name, enu in conditions.pulsars.items() if wave and not features.steady else ():
        there = point | {"direction": of.at_source(wave, enu, conditions), "polarisation": any_state}
        yield _Hypothesis(name, _PULSAR_PRIOR, there)

    # What is no point: diffuse emission and confusion, and small changes in the steady sources.
    vague = {
        "shape": (shape["patch"] + shape["no wave"]) / 2,
        "direction": of.direction(wave, of.ANYWHERE),
        "curvature": curvature["any"],
        "polarisation": natural + any_state * (0.05 if np.isfinite(features.polarisation_error[0]) else 1),
        "motion": (motion["still"] + motion["moving"]) / 2,
        "history": point["history"],
    }
    if features.steady:
        brightest = max(
            2 * conditions.galaxy_power, BRIGHTEST_SKY * (0.02 if conditions.has_like_beams else 1)
        )
        steady = dict(vague)
        if blends_sources(conditions.array, conditions.frequency_hz):
            # A factor may hold all the sky within a beam, and each feed's holds another part of it.
            in_beam = 1 / (1 + filled_wavelengths(conditions.array, conditions.frequency_hz) ** 2)
            brightest, steady["polarisation"] = max(brightest, BRIGHTEST_SKY, in_beam), natural + any_state
        yield _Hypothesis("steady", 5, steady | {"brightness": of.brightness(features, brightest, 3)})
    # A factor at the edge of the noise has a sixth of its power from it, and may be nothing else.
    yield _Hypothesis("noise", (12 * features.noise_share) ** 6, vague | {"shape": shape["no wave"]})
    if features.like_steady:
        alike = {"shape": max(shape.values()), "curvature": curvature["far"], "motion": motion["still"]}
        yield _Hypothesis("variable", 30, vague | alike)

    # RFI.
    rfi = dict.fromkeys(point, 1.0) | {"shape": shape["paths"], "curvature": curvature["far"]}
    rfi |= {"polarisation": (man_made + any_state) / 2, "motion": motion["still"]}
    rfi["field"] = BLUNDER if features.in_field else 1.0
    prior = (_RFI_PRIOR if features.wave else 1) * (BLUNDER**2 if features.dispersed else 1)
    aloft = {
        "direction": of.direction(wave, of.MOSTLY_LOW),
        "polarisation": man_made,
        "motion": vague["motion"],
    }
    yield _Hypothesis(_ALOFT, 1.5 * prior, rfi | aloft)
    if wave:
        yield _Hypothesis("horizon", prior, rfi | {"direction": of.direction(wave, of.ON_THE_HORIZON)})
        low = (of.direction(wave, of.ON_THE_HORIZON) + aloft["direction"]) / 2
        yield _Hypothesis("near-field", 0.5 * prior, rfi | {"direction": low, "curvature": curvature["near"]})
    local = {"shape": shape["no wave"], "direction": of.direction(wave, None), "curvature": curvature["any"]}
    yield _Hypothesis("local", 0.5 * prior, rfi | local | {"motion": vague["motion"]})


def _protected_at(features: Features, conditions: Conditions) -> str | None:
    wave = features.wave
    if wave is None or not wave.found or of.sag_rad(wave, conditions) > np.pi:
        return None
    for source, enu in conditions.sources.items():
        offset = np.hypot(*(wave.parameters[:2] - enu[:2]))
        if source in conditions.protect and offset < 3 * of.position_error(wave, conditions):
            return source.name
    return None


def classify(features: Features, conditions: Conditions, least_odds: float = DEFAULT_ODDS) -> Classification:
    """A class of RFI if the odds for that are at least `least_odds`; `doubtful` if they are above even."""
    hypotheses = list(_hypotheses(features, conditions))
    rfi = [one for one in hypotheses if one.kind in (*RFI_CLASSES, _ALOFT)]
    sky = [one for one in hypotheses if one not in rfi]
    odds = sum(one.weight for one in rfi) / max(sum(one.weight for one in sky), np.finfo(float).tiny ** 0.5)
    if name := _protected_at(features, conditions):
        return Classification(name, odds)
    if odds < least_odds:
        return Classification("doubtful" if odds > 1 else max(sky, key=lambda one: one.weight).kind, odds)
    best = max(rfi, key=lambda one: one.weight)
    if best.kind == _ALOFT and features.wave and not features.wave.found:
        return Classification("local", odds)
    if best.kind != _ALOFT:
        return Classification(best.kind, odds)
    telling = max(_BY_FEATURE, key=lambda name: best.likelihoods[name] / sky[0].likelihoods[name])
    return Classification(_BY_FEATURE[telling], odds)
