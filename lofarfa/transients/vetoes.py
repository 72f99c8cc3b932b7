"""Why a trigger is no transient: RFI, scintillation, or a sidelobe of something stronger."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.rfi.classify import Classification
from lofarfa.rfi.events import classify_event
from lofarfa.sky import catalogue, frames
from lofarfa.transients.maps import LARGEST, ChannelMaps, to_pixels
from lofarfa.transients.residual import SAME_PLACE
from lofarfa.transients.spectra import Spectra
from lofarfa.transients.steady import beam_sigma
from lofarfa.transients.triggers import COARSE, VARYING, Trigger
from lofarfa.transients.views import DURING, View

_SIDELOBE_ERROR = 1.5  # of the mean sidelobe, 1/p: what errors of the gains and the nulls add
_DEEPEST_SCINTILLATION = 4.0  # times the steady flux: what saturated scintillation adds 1% of the time
_LOWEST_SKY = np.sin(np.radians(10))  # lower down, what is steady is a transmitter
_FIRST_SIDELOBES, _LEAK = 4.0, 0.01  # beams, and the share of a nulled source that shows within them
_STEADY_SIGMAS = 5.0  # over the confusion, for a steady source to count as one


@dataclass(frozen=True)
class Veto:
    """A class, as `subtract` names those of RFI, and the reason in words."""

    kind: str
    reason: str


def _hz(spectra: Spectra, trigger: Trigger) -> float:
    return float(spectra.bank.frequencies_hz[trigger.pulse.channels].mean())


def middle_s(spectra: Spectra, trigger: Trigger) -> float:
    """The middle of a pulse, in the middle of its band."""
    bank, pulse = spectra.bank, trigger.pulse
    return float(
        spectra.time_s(pulse.start + pulse.dm * bank.delay(_hz(spectra, trigger)) + (pulse.width - 1) / 2)
    )


def beams_apart(spectra: Spectra, trigger: Trigger, others_enu: NDArray) -> NDArray[np.float64]:
    """(...) from a trigger to (..., 3) directions at the array, where 1 is about the beam's width."""
    enu = spectra.array.icrs_to_enu(middle_s(spectra, trigger)) @ trigger.direction
    reach = SAME_PLACE * beam_sigma(spectra.array, _hz(spectra, trigger))
    return np.linalg.norm((others_enu - enu)[..., :2], axis=-1) / reach


def source_at(spectra: Spectra, trigger: Trigger, beams: float = 0.75) -> catalogue.Source | None:
    """The named source that a trigger cannot be told from."""
    enu = catalogue.directions_enu(spectra.array, middle_s(spectra, trigger), catalogue.ALL_SOURCES)
    apart = np.where(enu[:, 2] > 0, beams_apart(spectra, trigger, enu), np.inf)
    return catalogue.ALL_SOURCES[apart.argmin()] if apart.min() < beams else None


def overlap(spectra: Spectra, first: Trigger, second: Trigger) -> float:
    """The correlation of two triggers' filters in time and frequency."""
    one, other = (trigger.pulse.shares(spectra.bank, spectra.count) for trigger in (first, second))
    return float(np.vdot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-6))


def restored_share(spectra: Spectra, trigger: Trigger, *, waves: bool = True) -> float:
    """The share of its channels in which a trigger is a burst that was put back without sidelobes.

    Without `waves`, only bursts count that match no plane wave, and so have no true place.
    """
    found = []
    for maps, _ in _in_its_channels(spectra, trigger):
        enu = maps.bursts_enu if waves else maps.bursts_enu[maps.strays]
        found.append(len(enu) and beams_apart(spectra, trigger, enu).min() < 0.5)
    return float(np.mean(found))


def is_sidelobe(spectra: Spectra, trigger: Trigger, stronger: Trigger, threshold: float) -> bool:
    """Whether noise is enough to explain a trigger, once a stronger one's sidelobe is taken off."""
    if (
        not (shared := overlap(spectra, trigger, stronger))
        or source_at(spectra, stronger, 1.5) in catalogue.SOURCES
    ):
        return False
    offset = spectra.array.icrs_to_enu(middle_s(spectra, trigger)) @ (stronger.direction - trigger.direction)
    path_m = spectra.array.enu_m @ offset / frames.SPEED_OF_LIGHT
    phases = 2j * np.pi * np.outer(spectra.bank.frequencies_hz[trigger.pulse.channels], path_m)
    level = np.mean(np.abs(np.exp(phases).mean(axis=1)) ** 2) + _SIDELOBE_ERROR / len(path_m)
    # What was not put back as a burst is below the edge of the noise in each sample.
    samples = (stronger.pulse.channels.stop - stronger.pulse.channels.start) * max(stronger.pulse.width, 1)
    spread = min(
        stronger.snr, 4 * np.sqrt(len(spectra.array) * samples) * (1 - restored_share(spectra, stronger))
    )
    return bool(spread and trigger.snr - spread * shared * level < COARSE * threshold)


def classify_views(views: Sequence[View], direction: NDArray, dispersed: bool) -> Classification:
    """By the classifier of `subtract`: on the strongest channel if it has a factor, else on all."""
    snrs = [view.stokes_i(direction[None])[0] / np.sqrt(view.variances[DURING]) for view in views]
    best = max(zip(views, snrs, strict=True), key=lambda pair: (pair[0].strong, pair[1]))[0]
    alike = [best] if best.strong else [view for view in views if view.feeds == best.feeds]
    excess = 0.0
    for view in alike:  # each turned until its wavefront is that of the best
        turns = np.tile(
            (best.wavefronts(direction[None]) * view.wavefronts(direction[None]).conj())[:, 0],
            len(best.feeds),
        )
        excess += view.excess() * np.outer(turns, turns.conj()) / len(alike)
    return classify_event(
        np.asarray(excess),
        best.present > 0,
        best.array,
        best.time_s,
        best.frequency_hz,
        best.to_enu @ direction,
        xy_error=max(view.xy_error for view in alike),
        dispersed=dispersed,
    )


def as_rfi(found: Classification, up: float) -> Veto | None:
    """What is in doubt is kept, unless it is so low that the dipoles hardly hear the sky there."""
    if found.is_rfi:
        return Veto(found.kind, found.reason)
    is_low = up < _LOWEST_SKY and found.odds > 1
    return Veto("horizon", "below 10 degrees, and likelier to be RFI than not") if is_low else None


def _in_its_channels(spectra: Spectra, trigger: Trigger) -> Iterator[tuple[ChannelMaps, float]]:
    """The maps of each channel that has data, and the share of their time that the trigger fills."""
    pulse = trigger.pulse
    for channel, start in enumerate(pulse.starts(spectra.bank), pulse.channels.start):
        if spectra.filled[channel].any():
            maps = spectra.unit_at(channel, start + pulse.width / 2)
            yield maps, min(pulse.width / len(maps.fitted_s), 1)


def _steady_toward(spectra: Spectra, trigger: Trigger, direction: NDArray) -> tuple[float, float]:
    """The steady sky and its confusion in a trigger's channels, in the units of `Trigger.height`."""
    found = []
    for maps, _ in _in_its_channels(spectra, trigger):
        enu = spectra.array.icrs_to_enu(maps.fitted_s[len(maps.fitted_s) // 2]) @ direction
        found.append((maps.load()[-1].flat[to_pixels(enu, maps.size)], maps.confusion))
    steady, confusion = np.mean(found, axis=0)
    return float(steady), float(confusion)


def scintillation(spectra: Spectra, trigger: Trigger, threshold: float) -> Veto | None:
    """A steady source scintillates all the time, and seldom by more than it holds.

    Either is enough for a veto. The Sun's bursts are wanted, so there a small size is not enough if the span
    is long enough to show that the Sun is otherwise steady.
    """
    source, height = source_at(spectra, trigger), trigger.height
    if source in catalogue.SOURCES and not source.variable:
        return Veto("scintillation", f"scintillation of {source.name}")
    up = spectra.array.icrs_to_enu(middle_s(spectra, trigger))[2] @ trigger.direction
    if trigger.pulse.dm or height > LARGEST / 2 or not (source or up > _LOWEST_SKY):
        return None
    steady, confusion = _steady_toward(spectra, trigger, trigger.direction)
    if source not in catalogue.SOURCES:  # whose medians the map holds, and not their means
        steady -= height * np.mean([duty for _, duty in _in_its_channels(spectra, trigger)])
    flickers = trigger.scatter > VARYING and trigger.snr < threshold * trigger.scatter
    if source and source.spectrum:  # it is there, even if the confusion hides it
        steady = max(steady, confusion)
    elif not steady > confusion * (1 if flickers else _STEADY_SIGMAS):
        return None
    small = height < steady and (np.isnan(trigger.scatter) or not (source and source.variable))
    if not (small or (flickers and height < _DEEPEST_SCINTILLATION * steady)):
        return None
    name = source.name if source else "a steady source"
    return Veto("scintillation", f"scintillation of {name}, by {height / steady:.0%}")


def beside_bright_source(spectra: Spectra, trigger: Trigger) -> Veto | None:
    """No null is perfect, so a small share of a source that wanders shows in its first sidelobes."""
    source = source_at(spectra, trigger, _FIRST_SIDELOBES)
    if trigger.pulse.dm or source not in catalogue.SOURCES:
        return None
    steady, _ = _steady_toward(spectra, trigger, source.direction(middle_s(spectra, trigger)))
    return Veto("sidelobe", f"a sidelobe of {source.name}") if trigger.height < _LEAK * steady else None
