"""The rules that tell interference from the sky. What no rule convicts is kept."""

from collections.abc import Callable
from dataclasses import dataclass

from lofarfa.sky.wavefront import Wavefront

#: Below this the dipoles hardly hear the sky, and a flat array cannot tell elevations apart.
HORIZON_DEG = 10.0
LOW_DEG = 30.0  # up to here come reflections from aircraft, meteors and the ionosphere
_UNEVEN = 0.55
_BRIGHTER_THAN_LOW_SKY = 0.02  # of an antenna's noise; Cas A overhead gives about 0.01
STRONG = 0.1
_OVERWHELMING = 0.3
_POLARISED, _PARTLY_POLARISED = 0.9, 0.6
_POINT = 0.85  # a match that no piece of the Galaxy reaches
_FIRST_LINE_HZ = 1e9  # from here up, the sky has bright spectral lines

#: The classes that are removed, and their meanings.
INTERFERENCE = {
    "near-field": "a curved wavefront",
    "horizon": "a plane wave from the horizon",
    "low": "a burst, or more than the sky can give, from low in the sky",
    "narrow-band": "absent from neighbouring channels or subbands",
    "ground-fixed": "does not move with the sky",
    "local": "no wave from any one place",
    "strong": "far stronger than anything in the sky",
    "off-field": "a burst from outside the field of view",
    "signature": "given with --signatures",
}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of one factor. The functions read more data, so they are called only where needed.

    Attributes
    ----------
    steady : whether it is there in the quietest integrations too
    power : per antenna, over the noise
    evenness : the share of the antennas that it fills
    coherence : between the feeds: 1 if it is fully polarised, and 0 where that was not measured
    wave : None where the phases of the antennas are unknown
    curved : whether its wavefront bends more than the ionosphere or wrong gains could make it
    clear : whether it stands so far above the noise and the faint sky that its shape can be believed
    galactic : whether the Galaxy could give that much power, from there if its direction is known
    sun_in_view : whether the Sun or Jupiter could be its cause
    narrow : whether most channels of its own subband lack it
    broad : whether other subbands show it at the same time; None if there are none to ask
    ground_fixed : whether it is still there when a source would have moved on
    """

    steady: bool
    power: float
    evenness: float
    coherence: float
    clear: bool
    galactic: bool
    sun_in_view: bool
    narrow: bool
    wave: Wavefront | None = None
    curved: bool = False
    broad: Callable[[], bool | None] = lambda: None
    ground_fixed: Callable[[], bool] = lambda: False


def _by_direction(seen: Evidence, wave: Wavefront) -> str:
    elevation = wave.elevation_deg
    man_made = seen.narrow or seen.curved or seen.coherence > _PARTLY_POLARISED or wave.match > _POINT
    if seen.steady and seen.galactic and not man_made:
        return "steady"
    if wave.is_near and wave.match > 0.4 and (elevation < LOW_DEG or seen.curved):
        return "near-field"
    if elevation < HORIZON_DEG:
        return "horizon" if wave.match > 0.5 else "local"
    if seen.narrow:
        return "narrow-band"
    if not seen.steady:
        if elevation < LOW_DEG and wave.match < 0.4:
            return "local"
        if (broad := seen.broad()) is not None:
            return "broadband" if broad else "narrow-band"
        return "low" if elevation < LOW_DEG else "high"
    if elevation < LOW_DEG and seen.power > _BRIGHTER_THAN_LOW_SKY:
        return "broadband" if seen.broad() else "low"
    if seen.clear and wave.match < 0.3 and seen.evenness < _UNEVEN and seen.coherence > _POLARISED:
        return "local"
    return "ground-fixed" if wave.match > 0.7 and seen.ground_fixed() else "steady"


def judge_all_sky(seen: Evidence) -> str:
    """The class of a factor that is no protected source, for an array that sees the whole sky."""
    if seen.wave is not None and seen.wave.found:
        return _by_direction(seen, seen.wave)
    if seen.narrow:
        return "narrow-band"
    # Diffuse emission is uneven too, but it is steady, unpolarised and faint.
    unlike_galaxy = not seen.steady or seen.coherence > _POLARISED or not seen.galactic
    uneven = seen.clear and seen.evenness < _UNEVEN
    no_wave = seen.wave is not None and seen.wave.match < 0.3 and (seen.clear or not seen.steady)
    if unlike_galaxy and (uneven or no_wave):
        return "local"
    if seen.power > _OVERWHELMING and not seen.sun_in_view:
        return "strong"
    return "narrow-band" if not seen.steady and seen.broad() is False else "doubtful"


def judge_tracked(seen: Evidence, frequency_hz: float, in_field: bool | None) -> str:
    """The class of a burst, for dishes and beamformed stations. `in_field` is None if that is unknown."""
    if seen.narrow and frequency_hz < _FIRST_LINE_HZ and not seen.sun_in_view:
        return "narrow-band"
    if in_field:
        return "in-field"
    if seen.sun_in_view:
        return "doubtful"
    if in_field is False:
        return "off-field"
    if not seen.narrow and seen.coherence > _POLARISED and seen.power > STRONG:
        return "strong"
    return "doubtful"
