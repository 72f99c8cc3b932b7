"""What the gains and the autocorrelations say of each input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.band import BandFit
from lofarfa.calibration.gauge import relative_phases
from lofarfa.calibration.means import SubbandMeans
from lofarfa.calibration.records import MOST_ERROR, look_swapped
from lofarfa.factor.robust import median, robust_sigma

FAULTS = ("dead", "swapped", "weak", "noisy", "oscillating", "reversed", "delay changed")
#: Inputs with these faults get no gain in a table.
UNUSABLE = ("dead", "swapped")
#: These are found in the phases, mostly against a previous table.
CHANGES = ("reversed", "delay changed")

_WEAK = 0.3  # of the typical power; the observatory's own tables go down to 0.36
_NOISY = 2.5  # noise over the sky's signal, against the typical input's
_NO_SKY = 0.25  # of the amplitude that an input's power implies
_PEAK = 4.0  # power in a subband over the input's usual
_FLICKER = np.log(2)  # standard deviation of the power over time
_UNSTEADY = 0.35  # radians, or relative
_REVERSED = np.radians(135)
_FEW = 0.07  # of the inputs
_PHASE_CHANGE = np.radians(45)
_DELAY_CHANGE_S = 2e-9
_SIGMAS = 4.0


@dataclass(frozen=True)
class Finding:
    """One of `FAULTS` at one input, with the measurement behind it."""

    feed: int
    antenna: int
    fault: str
    reason: str


@dataclass(frozen=True, eq=False)
class Levels:
    """(feed, antenna) medians over the band, against the typical input, which has 1.

    Attributes
    ----------
    present : the share of solutions in which it had data
    power : its autocorrelation; NaN if there are none
    amplitude, amplitude_error : its gain
    crossed : its gain toward the other polarisation's sky
    """

    present: NDArray[np.float64]
    power: NDArray[np.float64]
    amplitude: NDArray[np.float64]
    amplitude_error: NDArray[np.float64]
    crossed: NDArray[np.float64]


def input_levels(means: SubbandMeans) -> Levels:
    amplitudes, counts = np.abs(means.gains), means.offered[..., None]
    n_subbands = np.isfinite(amplitudes).sum(axis=0).clip(1)
    with np.errstate(invalid="ignore"):
        present = np.nansum(means.mean("present") * counts, axis=0) / counts.sum(axis=0)
    return Levels(
        present,
        np.exp(median(means.mean("log_power"))),
        median(amplitudes),
        median(amplitudes * means.errors) / n_subbands**0.25,  # neighbouring subbands err alike
        median(means.mean("crossed")),
    )


def _db(power: float) -> str:
    return f"{10 * np.log10(max(power, 1e-9)):+.1f} dB"


def _level_fault(levels: Levels, swapped: bool, place: tuple[int, int]) -> tuple[str, str] | None:
    power, amplitude, error = levels.power[place], levels.amplitude[place], levels.amplitude_error[place]
    if levels.present[place] <= 0.5:
        return "dead", f"no signal in {1 - levels.present[place]:.0%} of the data"
    if swapped:
        return "swapped", (
            f"X and Y are swapped: its gain is {levels.crossed[place]:.2f} toward the other polarisation "
            f"and {amplitude:.2f} toward its own"
        )
    most = (amplitude + 2 * error) ** 2
    implied = np.nan_to_num(power, nan=1)
    no_sky = most < implied * (0.5 if error > MOST_ERROR * amplitude else _NO_SKY**2)
    if power > _NOISY * (1 if no_sky else max(most, 0.5)):
        sky = "the sky is lost in it" if no_sky else f"its gain only {_db(amplitude**2)}"
        return "noisy", f"its power is {_db(power)} against the typical input's, and {sky}"
    if power < _WEAK or (most < _WEAK and not no_sky):
        measured = f", its power {_db(power)}" if np.isfinite(power) else ""
        return "weak", f"its gain is {_db(amplitude**2)} against the typical input's{measured}"
    return ("dead", "it delivers noise, but does not see the sky") if no_sky else None


def _oscillations(means: SubbandMeans, levels: Levels, feed: int, fit: BandFit) -> Iterator[tuple[int, str]]:
    peaks = np.nan_to_num(means.mean("power")[:, feed] / levels.power[feed])
    wander = median(means.wander[:, feed])
    flicker = median((means.mean("log_power_squared") - means.mean("log_power") ** 2)[:, feed])
    flicker = flicker.clip(0) ** 0.5
    errors = median(means.errors[fit.used | ~fit.used.any(), feed])
    erratic = fit.scatter > np.fmax(_UNSTEADY, _SIGMAS * errors)
    for antenna, peak in enumerate(peaks.T):
        if peak.max() > _PEAK:
            where = f"by {_db(peak.max())} at {means.frequencies_hz[peak.argmax()] / 1e6:.1f} MHz"
            yield antenna, f"its power rises in {(peak > _PEAK).sum()} subband(s), {where}"
        elif flicker[antenna] > max(_FLICKER, _SIGMAS * median(flicker)):
            size = _db(np.exp(flicker[antenna])).removeprefix("+")
            yield antenna, f"its power varies by {size} from one interval to the next"
        elif wander[antenna] > max(_UNSTEADY, _SIGMAS * median(wander)):
            yield antenna, f"its gain varies by {min(wander[antenna], 1):.0%} from one interval to the next"
        elif erratic[antenna] and fit.scatter[antenna] > _SIGMAS * median(fit.scatter):
            yield antenna, f"its phase scatters by {np.degrees(fit.scatter[antenna]):.0f}° about a delay"


def centred(fit: BandFit) -> tuple[NDArray, NDArray]:
    """Delays and phases against those of most inputs, and no longer against the reference antenna."""
    return fit.delays_s - median(fit.delays_s), relative_phases(np.exp(1j * fit.phases))


def _at_zero_frequency(fit: BandFit) -> tuple[NDArray, NDArray]:
    """Phases that no cable explains, against those of most inputs, and their errors."""
    phasors = np.exp(1j * (fit.phases - 2 * np.pi * fit.centre_hz * fit.delays_s))
    errors = np.hypot(fit.phase_errors, 2 * np.pi * fit.centre_hz * fit.delay_errors_s)
    return relative_phases(phasors), errors


def foreign(change: BandFit) -> bool:
    """Whether the previous table says nothing of the station as it is now."""
    return bool(median(np.abs(centred(change)[1])) > _PHASE_CHANGE)


def _changes(change: BandFit) -> Iterator[tuple[int, str, str]]:
    """From the fit to the gains over those of the previous table."""
    (delays_s, phases), (offsets, offset_errors) = centred(change), _at_zero_frequency(change)
    if foreign(change):
        return
    least = max(_PHASE_CHANGE, _SIGMAS * float(robust_sigma(phases)))
    for antenna, (delay_s, phase) in enumerate(zip(delays_s, phases, strict=True)):
        turned = f"its phase at {change.centre_hz / 1e6:.1f} MHz is {np.degrees(phase):+.0f}°"
        turned += " from the previous table's"
        if abs(delay_s) > max(_DELAY_CHANGE_S, _SIGMAS * change.delay_errors_s[antenna]):
            yield antenna, "delay changed", f"its delay is {delay_s * 1e9:+.1f} ns from the previous table's"
            if abs(offsets[antenna]) > _REVERSED + 2 * offset_errors[antenna]:
                degrees = np.degrees(offsets[antenna])
                yield antenna, "reversed", f"beside that delay, its phase has turned by {degrees:+.0f}°"
        elif abs(phase) > _REVERSED:
            yield antenna, "reversed", turned
        elif abs(phase) > max(least, _SIGMAS * change.phase_errors[antenna]):
            delay_ns = phase / (2 * np.pi * change.centre_hz) * 1e9
            yield antenna, "delay changed", f"{turned}, as {delay_ns:+.1f} ns would make it"


def _reversals(fit: BandFit) -> Iterator[tuple[int, str, str]]:
    """Without a table, polarity shows only if the other inputs agree in phase once their delays are out."""
    offsets, errors = (centred(fit)[1], fit.phase_errors) if fit.problem else _at_zero_frequency(fit)
    doubt = " (in so narrow a band, a longer cable would do the same)" if fit.problem else ""
    if fit.problem and (np.abs(offsets) > _PHASE_CHANGE).mean() > _FEW:
        return  # the field has cables of several lengths, and in one subband they pass for anything
    spread = robust_sigma(offsets)
    for antenna in np.flatnonzero(np.abs(offsets) > np.maximum(_REVERSED, _SIGMAS * np.fmax(errors, spread))):
        degrees = np.degrees(offsets[antenna])
        yield int(antenna), "reversed", f"its phase is {degrees:+.0f}° from that of the other inputs{doubt}"


def diagnose(
    means: SubbandMeans, levels: Levels, fits: Sequence[BandFit], changes: Sequence[BandFit] | None
) -> list[Finding]:
    """The faults, by antenna. `fits` are each feed's, and `changes` those against the previous table."""
    swapped, findings = look_swapped(levels.amplitude, levels.crossed), []
    for feed in np.flatnonzero(means.offered.any(axis=0)).tolist():
        faults = {
            a: fault for a in range(len(swapped)) if (fault := _level_fault(levels, swapped[a], (feed, a)))
        }
        others = [(a, "oscillating", reason) for a, reason in _oscillations(means, levels, feed, fits[feed])]
        unsteady = {antenna for antenna, _, reason in others if "power" not in reason}
        phases = _changes(changes[feed]) if changes else _reversals(fits[feed])
        others += [found for found in phases if found[0] not in unsteady]
        findings += [Finding(feed, antenna, *fault) for antenna, fault in faults.items()]
        findings += [
            Finding(feed, *found) for found in others if faults.get(found[0], ("",))[0] not in UNUSABLE
        ]
    return sorted(findings, key=lambda finding: (finding.antenna, finding.feed))
