"""From the gains of all subbands to a station's calibration."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.band import BandFit, fit_band, fit_lines
from lofarfa.calibration.gauge import aligned, common_phase, phases_of, referenced
from lofarfa.calibration.health import CHANGES, UNUSABLE, Finding, Levels, diagnose, input_levels
from lofarfa.calibration.means import SubbandMeans
from lofarfa.calibration.records import MOST_ERROR
from lofarfa.factor.robust import median


@dataclass(frozen=True, eq=False)
class Calibration:
    """A station's gains and health.

    Attributes
    ----------
    gains : (subband, feed, antenna) the mean over time, NaN where there is none, in the phase of `fits`
    previous : the same from the previous table, if there is one
    fits, changes : of each feed: to the gains, and to their ratio to `previous`
    kept_xy_phase : whether the phase between the feeds is the previous table's; else it is undetermined
    problem : why the fits make no table, or ""
    """

    frequencies_hz: NDArray[np.float64]
    gains: NDArray[np.complex128]
    previous: NDArray[np.complex128] | None
    reference: int
    fits: tuple[BandFit, ...]
    changes: tuple[BandFit, ...] | None
    levels: Levels
    findings: tuple[Finding, ...]
    kept_xy_phase: bool
    problem: str

    def model(self, frequencies_hz: NDArray) -> NDArray[np.complex128]:
        """(frequency, feed, antenna) the fitted gains."""
        return _model(self.fits, frequencies_hz)


def _model(fits: tuple[BandFit, ...], frequencies_hz: NDArray) -> NDArray[np.complex128]:
    return np.stack([fit.gains(frequencies_hz) for fit in fits], axis=1)


def choose_reference(means: SubbandMeans, levels: Levels) -> int:
    """The first antenna that is solved about as often as any, in both feeds, and is ordinary in every way."""
    errors = means.errors[:, means.offered.any(axis=0)]
    coverage = (errors < MOST_ERROR).sum(axis=0).min(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        offsets = [*np.abs(np.log(levels.amplitude)), *np.abs(np.log(levels.power)) / 2]
        oddity = np.fmax.reduce([*offsets, *(1 - levels.present), *median(means.wander)])
    return int(np.argmin(np.where(coverage >= 0.98 * coverage.max(), np.fmax(oddity, 0.15), np.inf)))


def _like_previous(fit: BandFit, frequencies_hz: NDArray, previous: NDArray) -> BandFit:
    """The fit with the delay and phase that the previous table's inputs have in common."""
    ratios = previous * fit.gains(frequencies_hz).conj()
    known = np.isfinite(ratios).any(axis=1)
    (delay_s,), (phase,) = fit_lines((frequencies_hz - fit.centre_hz)[known], common_phase(ratios[known]))
    return replace(fit, delays_s=fit.delays_s + delay_s, phases=np.angle(np.exp(1j * (fit.phases + phase))))


def calibrate_station(means: SubbandMeans, previous: NDArray | None = None) -> Calibration:
    """Fit the band and judge the inputs. `previous` are (subband, feed, antenna) gains, NaN where unknown."""
    frequencies_hz, gains, errors = means.frequencies_hz, means.gains, means.errors
    levels = input_levels(means)
    reference = choose_reference(means, levels)

    def fit_feeds(values: NDArray) -> tuple[BandFit, ...]:
        known = np.where(np.isfinite(values), errors, np.nan)
        return tuple(fit_band(frequencies_hz, values[:, feed], known[:, feed], reference) for feed in (0, 1))

    fits = fit_feeds(gains)
    changes = None if previous is None else fit_feeds(gains * (previous.conj() * np.abs(previous) ** -2.0))
    findings = diagnose(means, levels, fits, changes)
    usable = np.ones(gains.shape[1:])
    for number, finding in enumerate(findings):
        place = finding.feed, finding.antenna
        if finding.fault in UNUSABLE:
            usable[place] = np.nan
        elif previous is not None and finding.fault in CHANGES and (previous[:, *place] == 1).all():
            findings[number] = replace(finding, reason=f"{finding.reason} (that table left it uncorrected)")
    fits = tuple(
        replace(fit, amplitudes=fit.amplitudes * alive) for fit, alive in zip(fits, usable, strict=True)
    )
    model = _model(fits, frequencies_hz)
    tied = previous is not None and bool(np.isfinite(model * previous).any(axis=(0, 2)).all())
    if previous is not None and tied:
        fits = tuple(_like_previous(fit, frequencies_hz, previous[:, feed]) for feed, fit in enumerate(fits))
        model = _model(fits, frequencies_hz)
    problem = next((fit.problem for fit in fits if fit.problem), "")
    gains = np.where(errors < MOST_ERROR, gains, np.nan) * usable
    gains = referenced(gains, reference, previous) if problem else aligned(gains, model)
    return Calibration(
        frequencies_hz, gains, previous, reference, fits, changes, levels, tuple(findings), tied, problem
    )


def in_phase(gains: NDArray, calibration: Calibration, subbands: NDArray) -> NDArray:
    """(record, feed, antenna) gains with zero phase at the reference antenna, and the X–Y phase of the table.

    Where that antenna has no gain, the others keep the phases that they usually have against it.
    """
    usual = calibration.gains[subbands]
    unknown = np.isnan(usual).all(axis=-1, keepdims=True)
    if unknown.any():
        usual = np.where(unknown, calibration.model(calibration.frequencies_hz[subbands]), usual)
    gains = aligned(gains, usual)
    turn = phases_of(np.where(np.isnan(gains), usual, gains)[..., [calibration.reference]]).conj()
    turn = turn[:, :1] if calibration.kept_xy_phase else turn
    return gains * np.where(turn == 0, 1, turn)
