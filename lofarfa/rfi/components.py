"""Components: a subband's factors, rotated so that each set has one origin, and followed through time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import orthogonal, power
from lofarfa.rfi.background import Background
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import (
    LEAST_FOR_SLOPES,
    beyond_chance,
    common,
    share_in,
    take_out,
    with_slopes,
)
from lofarfa.rfi.subband import Region
from lofarfa.sky import frames
from lofarfa.sky.wavefront import Wavefront

#: Shares of a signature's power: in one that was seen before; in a subspace that it belongs to; and in a
#: catalogue source's, whose gains may be poor.
_SAME, _RELATED, _NAMED = 0.7, 0.5, 0.3
_UNCHANGED = 0.99
_SMEARED = 0.25  # motion, bandwidth and size give a source further factors, at most this strong


@dataclass(frozen=True, eq=False)
class RegionFactors:
    """The factors of one matrix: the mean of a `region`, or the reference if that is None.

    Attributes
    ----------
    loadings : (input, factor)
    residual : one matrix, and `leftover` its greatest eigenvalue
    sky : if the fit is `whole`, what was taken off the matrix first: the reference less what varies in it
    """

    region: Region | None
    time_s: float
    frequency_hz: float
    loadings: NDArray
    residual: Samples
    leftover: float
    steps: int = 0
    sky: Samples | None = None

    @property
    def whole(self) -> bool:
        """Whether the steady components that vary are wholly in it, and not only their excess."""
        return self.sky is not None

    def noise_share(self, eigenvalue: float) -> float:
        """The share of a factor's power that is the entries' noise, or its own products with the noise."""
        partners = self.residual.present[0].sum(axis=1)
        size = np.count_nonzero(partners)
        variance = self.residual.rms()[0] ** 2 * size**2 / partners.sum()
        return float(min(size * (variance / eigenvalue + 1 / self.residual.n_samples[0]) / eigenvalue, 0.9))


@dataclass(frozen=True, eq=False)
class Part:
    """A component's (input, n) `columns` in one fit."""

    fit: RegionFactors
    columns: NDArray
    wave: Wavefront | None

    @cached_property
    def eigenvalue(self) -> float:
        return float(power(self.columns[:, 0]).sum())


@dataclass(eq=False)
class Component:
    """One source or interferer.

    Attributes
    ----------
    first_basis : (input, n) spans its signatures, until it is `followed`
    kind : its class, if that is known beforehand
    named : whether it was found at the place of a named source
    """

    first_basis: NDArray
    parts: list[Part] = field(default_factory=list)
    kind: str | None = None
    named: bool = False
    followed: Callable[[], NDArray] | None = None

    @property
    def basis(self) -> NDArray:
        """(input, n) spans its signatures. Most components never meet another fit that would need it."""
        return self.followed() if self.followed else self.first_basis

    @property
    def steady(self) -> Part | None:
        """Its part in the reference."""
        return self.parts[0] if self.parts and self.parts[0].fit.region is None else None

    @property
    def strongest(self) -> Part:
        return max(self.parts, key=lambda part: part.eigenvalue)


def _with_smear(background: Background, own: NDArray, rest: NDArray) -> tuple[NDArray, NDArray]:
    """Move to a source's own columns the weak factors that its smear would give."""
    if len(background.array) < LEAST_FOR_SLOPES:  # shapes tell nothing, so it must be far weaker
        is_smear = power(rest).sum(axis=0) < _SMEARED**2 * power(own).sum()
        return orthogonal(np.hstack([own, rest[:, is_smear]])), rest[:, ~is_smear]
    if rest.size:
        around = with_slopes(own, background.array.enu_m)
        least = beyond_chance(len(own), max(around.shape[1], rest.shape[1]), _RELATED)
        smear, others = take_out(rest, common(rest, around, least))
        if smear.size and power(smear).sum() < _SMEARED * power(own).sum():
            return orthogonal(np.hstack([own, smear])), others
    return orthogonal(own), rest


def _take(background: Background, loadings: NDArray, basis: NDArray, least: float) -> tuple[NDArray, NDArray]:
    """The factors of whatever has its signatures in this basis, and the rest."""
    count = max(loadings.shape[1] / background.subband.n_feeds, basis.shape[1] / 2)
    anchor = common(loadings, basis, beyond_chance(len(background.array), count, least))
    own, rest = take_out(loadings, anchor)
    if own.size and rest.size:  # its other polarisation may have just missed the basis
        other, rest = take_out(rest, common(rest, background.in_any_polarisation(own[:, :1]), _SAME))
        own = np.hstack([own, other])
    return _with_smear(background, own, rest) if own.size else (own, rest)


def _main(columns: NDArray) -> NDArray:
    """Without the smear."""
    strengths = power(columns).sum(axis=0)
    return columns[:, strengths > _SMEARED * strengths[0]]


def anchor(background: Background, part: Part) -> NDArray:
    """(input, n) what a part's columns should span. Its wave pins that down better than the fit does."""
    own, wave = part.columns, part.wave
    if not (wave and wave.found and wave.match > _RELATED):
        return own
    ideal = common(
        own, background.in_each_feed(wave.signature(background.array, part.fit.frequency_hz)), _NAMED
    )
    return np.hstack([ideal, take_out(own, ideal)[1]])


def _add_part(
    background: Background, component: Component, fit: RegionFactors, own: NDArray, wave: Wavefront | None
) -> None:
    component.parts.append(Part(fit, own, wave))
    if component.kind is None:
        seen = [_main(part.columns) for part in {component.strongest: 0, component.parts[-1]: 0}]
        component.followed = cache(partial(background.in_any_polarisation, np.hstack(seen)))


def _moved_from(
    background: Background, components: list[Component], fit: RegionFactors, own: NDArray
) -> Component | None:
    """The component that was within half a beam of these factors a moment ago."""
    reach_s = 2.5 * float(background.subband.block.durations_s.max())
    for component in reversed(components):
        last = component.parts[-1] if component.parts else None
        if last and last.fit.region is not None and 0 < fit.time_s - last.fit.time_s < reach_s:
            around = with_slopes(_main(last.columns), background.array.enu_m)
            if share_in(around, own[:, :1])[0] > beyond_chance(len(around), around.shape[1], _RELATED):
                return component
    return None


def take_known(
    background: Background, components: list[Component], fit: RegionFactors, loadings: NDArray
) -> NDArray:
    """Give known components their part of a fit's loadings, the best match first. Returns the rest."""
    if not (components and loadings.size):
        return loadings
    for component in reversed(components):  # most often, one goes on as it was
        if (
            component.parts
            and not component.named
            and (share_in(component.basis, loadings) > _UNCHANGED).all()
        ):
            component.parts.append(Part(fit, loadings, component.parts[-1].wave))
            return loadings[:, :0]
    basis = np.linalg.qr(loadings)[0]
    shares = np.array([share_in(basis, component.basis).sum() for component in components])
    for number in np.argsort(-shares, kind="stable")[: np.count_nonzero(shares > _RELATED)]:
        component = components[number]
        own, rest = _take(background, loadings, component.basis, _RELATED if component.kind else _SAME)
        # What outshines a named source may be something else that passes it, and is classified apart.
        if own.size and not (
            component.named and power(own).sum() > 2 * power(component.parts[0].columns).sum()
        ):
            loadings = rest
            wave = component.parts[-1].wave if component.parts else background.fit_wave(own, fit.frequency_hz)
            if component.parts and wave and wave.found and not wave.is_near:
                wave = background.fit_wave(own, fit.frequency_hz, wave.enu)
            _add_part(background, component, fit, own, wave)
    return loadings


def take_named(
    background: Background, components: list[Component], fit: RegionFactors, loadings: NDArray
) -> NDArray:
    """Add a component for each named source that the loadings hold. Returns the rest."""
    if not (background.gains.confirmed and background.sources and loadings.size):
        return loadings
    enu = np.array(list(background.sources.values()))
    waves = frames.steering(background.array.enu_m, fit.frequency_hz, enu)
    bases, basis = [background.in_each_feed(wave) for wave in waves.T], np.linalg.qr(loadings)[0]
    shares = np.array([share_in(basis, own).sum() for own in bases])
    for number in np.argsort(-shares.round(2), kind="stable")[: np.count_nonzero(shares > _NAMED)]:
        if any(c.kind and share_in(c.basis, bases[number]).max() > _RELATED for c in components):
            continue  # the user gave its signature
        own, rest = _take(background, loadings, bases[number], _NAMED)
        wave = background.fit_wave(own, fit.frequency_hz, enu[number]) if own.size else None
        # Something else may stand within the beam of the source's place.
        if wave and share_in(bases[number], own[:, :1])[0] > _SAME * wave.match:
            components.append(Component(bases[number], named=True))
            _add_part(background, components[-1], fit, own, wave)
            loadings = rest
    return loadings


def take_others(
    background: Background, components: list[Component], fit: RegionFactors, loadings: NDArray
) -> None:
    """Share out all the loadings, the strongest first. Origins of like power mix in the eigenvectors, so
    each factor is turned toward its own wave, if it has one."""
    while loadings.size:
        column, own = loadings[:, :1], loadings[:, :0]
        wave = background.fit_wave(column, fit.frequency_hz)
        if wave and wave.found:
            basis = background.in_each_feed(wave.signature(background.array, fit.frequency_hz))
            own, rest = _take(background, loadings, basis, _RELATED)
        if not own.size:
            own, rest = _take(background, loadings, background.in_any_polarisation(column), _SAME)
        if not own.size:
            own, rest = column, loadings[:, 1:]
        if wave and wave.found and loadings.shape[1] > 1:
            wave = background.fit_wave(own, fit.frequency_hz, None if wave.is_near or rest.size else wave.enu)
        if not (component := _moved_from(background, components, fit, own)):
            components.append(component := Component(own))
        _add_part(background, component, fit, own, wave)
        loadings = rest
