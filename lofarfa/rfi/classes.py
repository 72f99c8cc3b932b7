"""Giving each component of a subband its class."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from lofarfa.rfi import tracking
from lofarfa.rfi.background import Background, pulsars_up
from lofarfa.rfi.bursts import steady_columns
from lofarfa.rfi.classify import Classification, classify
from lofarfa.rfi.components import Component, Part
from lofarfa.rfi.faint_sky import galaxy_power
from lofarfa.rfi.features import Features, measure
from lofarfa.rfi.gains import find_xy_phase
from lofarfa.rfi.likelihoods import Conditions
from lofarfa.rfi.masts import FALSE_MAST, Peak, is_mast, remains
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.subband import STRONG

_GLARE = 1e-3


def classify_components(
    background: Background, components: list[Component], varying: list[Component], policy: Policy
) -> dict[Component, Classification]:
    """The steady components come first, since a burst may be no more than a change in those that stay."""
    subband, frequency_hz = background.subband, background.reference.frequency_hz
    others = steady_columns(subband, [component for component in components if not component.named])
    conditions = Conditions(
        array=background.array,
        frequency_hz=frequency_hz,
        sources=background.sources,
        protect=policy.protect,
        pulsars=pulsars_up(background.array, background.reference.time_s),
        tracks=subband.block.tracks,
        gain_match=background.gains.match,
        galaxy_power=galaxy_power(background) if others.size else 0.0,
    )
    masts = [
        mast for mast in policy.masts if abs(mast.frequency_hz - frequency_hz) < subband.channel_width_hz
    ]
    xy_phase = cache(partial(find_xy_phase, subband, background.reference, background.gains, others))
    classes: dict[Component, Classification] = {}
    sky: list[Part] = []
    for component in sorted(components, key=lambda c: (c.steady is None, -c.strongest.eigenvalue)):
        if component.kind:
            classes[component] = Classification(component.kind)
            continue
        if name := _plainly_named(background, component):
            classes[component] = Classification(name)
            sky += [component.parts[0]] * (component not in varying)
            continue
        if not component.named and _is_in_glare(component, classes):
            classes[component] = Classification("variable")
            continue
        features = measure(background, component, components, sky)
        features = replace(features, ground_fixed=is_mast(masts, features.wave, features.power))
        features = tracking.with_field_features(background, component, features, sky)
        found = classify(features, conditions, policy.odds)
        if _may_hang_on_xy_phase(features, found, policy):
            phase, error = xy_phase()
            balance, *cross = features.polarisation
            turned = complex(*cross) * np.exp(-1j * phase)
            features = replace(features, polarisation=(balance, turned.real, turned.imag))
            found = classify(features, replace(conditions, xy_error=error), policy.odds)
        classes[component] = found
        if component.steady and not found.is_rfi and component not in varying:
            sky.append(component.steady)
    return classes | _remains_of_rfi(background, classes, masts, policy)


def _plainly_named(background: Background, component: Component) -> str | None:
    """The steady source that a component is, if it is high, sharp, at its place and not too bright."""
    part, subband = component.parts[0], background.subband
    if (
        component.named
        and len(component.parts) == 1
        and part.wave
        and part.wave.match > background.gains.match
    ):
        for source, enu in background.sources.items():
            is_there = np.linalg.norm(enu - part.wave.enu) < background.beam / 10
            if is_there and enu[2] > 0.5 and subband.over_noise(part.columns) < STRONG:
                return source.name
    return None


def _is_in_glare(component: Component, classes: dict[Component, Classification]) -> bool:
    """Whether it is so much weaker than a source beside it that it may be that source's size or smear."""
    part = component.strongest
    sky = (other for c, found in classes.items() if not found.is_rfi for other in c.parts)
    return any(other.fit is part.fit and part.eigenvalue < _GLARE * other.eigenvalue for other in sky)


def _may_hang_on_xy_phase(features: Features, found: Classification, policy: Policy) -> bool:
    """It tells linear from circular, which changes the odds by a few hundred at most."""
    is_measured = np.isfinite(features.polarisation_error).all()
    return bool(is_measured and abs(np.log10(found.odds / policy.odds + 1e-30)) < 2.5)


def _remains_of_rfi(
    background: Background, classes: dict[Component, Classification], masts: list[Peak], policy: Policy
) -> dict[Component, Classification]:
    """Masts that are too faint to be factors, and the other polarisation of steady RFI.

    Nothing is taken within a beam of a source that may flare.
    """
    known = [(mast.wave, mast.power, Classification("ground-fixed", 1 / FALSE_MAST)) for mast in masts]
    for component, found in classes.items():
        if (
            found.is_rfi
            and (part := component.steady)
            and part.wave
            and part.wave.match > background.gains.match
        ):
            known.insert(0, (part.wave, background.subband.over_noise(part.columns), found))
    spared = [
        enu for source, enu in background.sources.items() if source.variable or source in policy.protect
    ]
    known = [
        one for one in known if all(np.hypot(*(enu - one[0].enu)[:2]) > background.beam for enu in spared)
    ]
    if not (known and background.gains.confirmed):
        return {}
    # A factor that is no clear wave may hold some of a mast.
    waves = {
        c for c in classes if c.steady and c.steady.wave and c.steady.wave.match > background.gains.match
    }
    explained = steady_columns(
        background.subband, [c for c in classes if classes[c].is_rfi or c.named or c in waves]
    )
    components = remains(background, [one[:2] for one in known], explained)
    return {component: one[2] for component, one in zip(components, known, strict=True) if component}
