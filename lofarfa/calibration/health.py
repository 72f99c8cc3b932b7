"""What the amplitudes and the autocorrelations say of each input, and its polarity without a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.band import BandFit
from lofarfa.calibration.changes import HALF_TURN
from lofarfa.calibration.cross_hands import look_swapped
from lofarfa.calibration.faults import (
    DEAD,
    MISFIT,
    NOISY,
    OSCILLATING,
    REVERSED,
    SIGMAS,
    SWAPPED,
    UNSOLVED,
    UNUSABLE,
    WEAK,
    Finding,
)
from lofarfa.calibration.gauge import relative_phases
from lofarfa.calibration.means import SubbandMeans
from lofarfa.calibration.quality import HARMFUL_PHASE, LEAST_AMPLITUDE
from lofarfa.factor.robust import median, robust_sigma

_WEAK = 0.3  # of the typical power; the observatory's own tables go down to 0.36
_NOISY = 2.5  # the SEFD over the typical input's
_VARIES = 2.0  # the factor by which a sound input's power never changes, over time or frequency
_FEW = 0.07  # of the inputs


@dataclass(frozen=True, eq=False)
class InputLevels:
    """(feed, antenna) medians over the band, against the typical input, which has 1.

    Attributes
    ----------
    present, sound : the shares of solutions in which it had data, and of those in which its gain held
    power : its autocorrelation; NaN if there are none
    amplitude, amplitude_error : its gain
    crossed : its gain toward the other polarisation's sky
    """

    present: NDArray[np.float64]
    sound: NDArray[np.float64]
    power: NDArray[np.float64]
    amplitude: NDArray[np.float64]
    amplitude_error: NDArray[np.float64]
    crossed: NDArray[np.float64]


def input_levels(means: SubbandMeans) -> InputLevels:
    amplitudes, counts = np.abs(means.gains), means.offered[..., None]
    with np.errstate(invalid="ignore"):
        present, sound = (
            np.nansum(means.mean(name) * counts, axis=0) / counts.sum(axis=0) for name in ("present", "sound")
        )
    power, errors = np.exp(median(means.mean("log_power"))), median(amplitudes * means.errors)
    return InputLevels(present, sound, power, median(amplitudes), errors, median(means.mean("crossed")))


def _db(power: float) -> str:
    return f"{10 * np.log10(max(power, 1e-9)):+.1f} dB"


def level_faults(means: SubbandMeans, levels: InputLevels) -> Iterator[Finding]:
    power, amplitude, error = levels.power, levels.amplitude, levels.amplitude_error
    absent, unsound = levels.present <= 0.5, levels.sound <= 0.5
    swapped = np.broadcast_to(look_swapped(amplitude, levels.crossed), power.shape)
    # The sky's noise fills a sound input, whose squared gain thus equals its power.
    most, implied = (amplitude + 2 * error) ** 2, np.nan_to_num(power, nan=1)
    no_sky = unsound & (
        (amplitude**2 < implied * LEAST_AMPLITUDE**2)
        | ((amplitude < 3 * error) & (amplitude**2 < implied / 4))
    )
    noisy = power > _NOISY * np.where(no_sky, 1, np.maximum(most, 0.5))
    weak, misfit = (power < _WEAK) | (most < _WEAK), unsound & (amplitude > SIGMAS * error)
    solutions = means.offered.sum(axis=0)
    faulty = (absent | swapped | noisy | no_sky | weak | misfit) & (solutions[:, None] > 0)
    for place in map(tuple, np.argwhere(faulty).tolist()):
        gain = _db(amplitude[place] ** 2)
        if absent[place]:
            fault, reason = DEAD, f"no signal in {1 - levels.present[place]:.0%} of the data"
        elif swapped[place]:
            toward = f"{levels.crossed[place]:.2f} toward the other polarisation and {amplitude[place]:.2f}"
            fault, reason = SWAPPED, f"X and Y are swapped: its gain is {toward} toward its own"
        elif noisy[place]:
            sky = "the sky is lost in it" if no_sky[place] else f"its gain only {gain}"
            fault, reason = NOISY, f"its power is {_db(power[place])} against the typical input's, and {sky}"
        elif no_sky[place]:
            fault, reason = DEAD, "it delivers noise, but does not see the sky"
        elif weak[place]:
            measured = f", its power {_db(power[place])}" if np.isfinite(power[place]) else ""
            fault, reason = WEAK, f"its gain is {gain} against the typical input's{measured}"
        elif solutions[place[0]] == 1:  # once may be the model's fault, or a burst
            fault, reason = UNSOLVED, "it does not fit the only solution"
        else:
            share = 1 - levels.sound[place]
            fault, reason = MISFIT, f"its baselines do not fit the sky in {share:.0%} of the solutions"
        yield Finding(place[0], place[1], fault, reason)


def oscillations(means: SubbandMeans, levels: InputLevels, feed: int, fit: BandFit) -> Iterator[Finding]:
    """Inputs whose power or gain is unsteady, over the band or over time."""
    peaks = np.nan_to_num(means.mean("power")[:, feed] / levels.power[feed])
    wander = median(means.wander[:, feed])
    flicker = median((means.mean("log_power_squared") - means.mean("log_power") ** 2)[:, feed]).clip(0) ** 0.5
    errors = np.fmax(median(means.errors[fit.used | ~fit.used.any(), feed]), median(fit.scatter))
    most_flicker = max(np.log(_VARIES), SIGMAS * median(flicker))
    most_wander = max(HARMFUL_PHASE, SIGMAS * median(wander))
    rises, flickers, wanders = peaks.max(axis=0) > _VARIES**2, flicker > most_flicker, wander > most_wander
    scatters = fit.scatter > np.fmax(HARMFUL_PHASE, SIGMAS * errors)
    for antenna in np.flatnonzero(rises | flickers | wanders | scatters).tolist():
        if rises[antenna]:
            peak = peaks[:, antenna]
            where = f"by {_db(peak.max())} at {means.frequencies_hz[peak.argmax()] / 1e6:.1f} MHz"
            reason = f"its power rises in {(peak > _VARIES**2).sum()} subband(s), {where}"
        elif flickers[antenna]:
            reason = f"its power varies by {_db(np.exp(flicker[antenna]))[1:]} from one interval to the next"
        elif wanders[antenna]:
            reason = f"its gain varies by {min(wander[antenna], 1):.0%} from one interval to the next"
        else:
            reason = f"its phase scatters by {np.degrees(fit.scatter[antenna]):.0f}° about a delay"
        yield Finding(feed, antenna, OSCILLATING, reason)


def reversals(feed: int, fit: BandFit) -> Iterator[Finding]:
    """Without a table, polarity shows only if the other inputs agree in phase once their delays are out."""
    rate = 0 if fit.problem else 2 * np.pi * fit.centre_hz
    offsets = relative_phases(np.exp(1j * (fit.phases - rate * fit.delays_s)))
    if fit.problem and (np.abs(offsets) > np.pi / 4).mean() > _FEW:
        return  # the field has cables of several lengths, and in one subband they pass for anything
    errors = np.hypot(fit.phase_errors, rate * fit.delay_errors_s if rate else 0)
    doubt = " (in so narrow a band, a longer cable would do the same)" if fit.problem else ""
    least = np.maximum(HALF_TURN, SIGMAS * np.fmax(errors, robust_sigma(offsets)))
    for antenna in np.flatnonzero(np.abs(offsets) > least).tolist():
        degrees = np.degrees(offsets[antenna])
        yield Finding(feed, antenna, REVERSED, f"its phase is {degrees:+.0f}° from the other inputs'{doubt}")


def merged(*groups: Sequence[Finding]) -> list[Finding]:
    """By input. A fault that leaves an input without a gain explains all else, and the first such counts."""
    findings = [found for group in groups for found in group]
    fatal: dict[tuple[int, int], Finding] = {}
    for found in findings:
        if found.fault in UNUSABLE:
            fatal.setdefault((found.feed, found.antenna), found)
    kept = [found for found in findings if fatal.get((found.feed, found.antenna), found) is found]
    return sorted(kept, key=lambda found: (found.antenna, found.feed))
