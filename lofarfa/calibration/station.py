"""From the mean gains of all subbands to a station's calibration and the health of its inputs."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import health
from lofarfa.calibration.band import BandFit, fit_band
from lofarfa.calibration.changes import Changes, find_changes, own_changes, turned_alike
from lofarfa.calibration.faults import SWAPPED, UNSOLVED, UNUSABLE, Finding
from lofarfa.calibration.gauge import aligned, referenced
from lofarfa.calibration.geometry import ClockError, Responses, clock_lags_s
from lofarfa.calibration.held_out import Sample
from lofarfa.calibration.means import SubbandMeans
from lofarfa.calibration.positions import position_faults
from lofarfa.factor.robust import median
from lofarfa.sky.array import AntennaArray


@dataclass(frozen=True, eq=False)
class Calibration:
    """A station's gains and health.

    Attributes
    ----------
    gains, sefd_jy : (subband, feed, antenna) means over time, NaN where there are none. The gains have the
        phase of `fits`
    previous : the same from the previous table, if there is one
    usable : (feed, antenna) False for inputs whose faults no gain mends
    fits : of each feed. Phases and delays count from those of the `reference` antenna
    problem : why the fits do not fix the delays, or ""
    """

    array: AntennaArray
    frequencies_hz: NDArray[np.float64]
    gains: NDArray[np.complex128]
    sefd_jy: NDArray[np.float64]
    previous: NDArray[np.complex128] | None
    usable: NDArray[np.bool_]
    reference: int
    fits: tuple[BandFit, ...]
    levels: health.InputLevels
    changes: Changes | None
    clock: ClockError
    findings: tuple[Finding, ...]
    problem: str

    def model(self, frequencies_hz: NDArray) -> NDArray[np.complex128]:
        """(frequency, feed, antenna) the fitted gains."""
        return np.stack([fit.gains(frequencies_hz) for fit in self.fits], axis=1)

    @property
    def used(self) -> NDArray[np.bool_]:
        """(subband, feed) those that the fits rest on."""
        return np.column_stack([fit.used for fit in self.fits])

    @property
    def band_hz(self) -> tuple[float, float]:
        """Their lowest and highest frequency."""
        used_hz = self.frequencies_hz[self.used.any(axis=1) | ~self.used.any()]
        return float(used_hz[0]), float(used_hz[-1])


def _usable(array: AntennaArray, findings: list[Finding]) -> NDArray[np.bool_]:
    usable = np.ones((2, len(array)), bool)
    for found in findings:
        usable[found.feed, found.antenna] &= found.fault not in (*UNUSABLE, UNSOLVED)
    return usable


def _choose_reference(means: SubbandMeans, levels: health.InputLevels, faulty: list[int]) -> int:
    """The first antenna that is solved about as often as any, in both feeds, and is ordinary in every way."""
    coverage = means.sound[:, means.offered.any(axis=0)].sum(axis=0).min(axis=0)
    coverage[faulty] = 0
    with np.errstate(invalid="ignore", divide="ignore"):
        offsets = [*np.abs(np.log(levels.amplitude)), *np.abs(np.log(levels.power)) / 2]
        oddity = np.fmax.reduce([*offsets, *(1 - levels.present), *median(means.wander)])
    return int(np.argmin(np.where(coverage >= 0.98 * coverage.max(), np.fmax(oddity, 0.15), np.inf)))


def calibrate_station(
    array: AntennaArray,
    means: SubbandMeans,
    responses: Responses,
    sample: Sample | None,
    previous: NDArray | None,
) -> Calibration:
    """Find the inputs that have no gain, fit the band to the others, and look for changes.

    `previous` are (subband, feed, antenna) gains, NaN where unknown.
    """
    frequencies_hz, gains, levels = means.frequencies_hz, means.gains, health.input_levels(means)
    clock = ClockError.of(clock_lags_s(responses))
    by_level = list(health.level_faults(means, levels))
    # A misplaced antenna's gain may look weak, but one without signal, or with swapped cables, has no place.
    first = [one for one in by_level if one.fault == SWAPPED or levels.present[one.feed, one.antenna] <= 0.5]
    rest = [one for one in by_level if one not in first]
    ratios = gains * (np.nan if previous is None else previous.conj() * np.abs(previous) ** -2.0)
    by_place = (
        []
        if clock.significant
        else position_faults(array, responses, _usable(array, first), turned_alike(ratios), sample)
    )
    findings = health.merged(first, by_place, rest)
    usable = _usable(array, findings)
    reference = _choose_reference(means, levels, [found.antenna for found in findings])

    errors = np.where(means.sound & usable, means.errors, np.nan)
    weights = np.nan_to_num(np.fmax(median(errors, axis=2), median(errors.ravel())) ** -2.0) * (
        errors > 0
    ).any(axis=2)
    centre_hz = float(np.average(frequencies_hz, weights=weights.sum(axis=1) + np.finfo(float).tiny))

    def fit_feeds(values: NDArray, hz: NDArray = frequencies_hz) -> tuple[BandFit, ...]:
        known = np.where(np.isfinite(values), errors, np.nan)
        return tuple(fit_band(hz, values[:, f], known[:, f], reference, centre_hz) for f in (0, 1))

    fits, solved = fit_feeds(gains), np.flatnonzero(means.offered.any(axis=0)).tolist()
    problem = next((fits[feed].problem for feed in solved if fits[feed].problem), "")
    unsteady = [found for feed in solved for found in health.oscillations(means, levels, feed, fits[feed])]
    changes = None
    if np.isfinite(ratios).any():
        # Where the band does not fix the delays, the previous ones stand.
        lines = fit_feeds(ratios, np.full_like(frequencies_hz, centre_hz) if problem else frequencies_hz)
        changes = find_changes(array, lines, float(frequencies_hz[weights.any(axis=1)].std()))
    if changes and not changes.foreign:
        turned = [_with_history(found, previous) for found in own_changes(changes)]
    else:
        turned = [found for feed in solved for found in health.reversals(feed, fits[feed])]
    drifting = {(one.feed, one.antenna) for one in unsteady if "power" not in one.reason}
    findings = health.merged(
        findings, unsteady, [one for one in turned if (one.feed, one.antenna) not in drifting]
    )

    gains = np.where(np.isfinite(errors), gains, np.nan)
    gains = aligned(
        referenced(gains, reference), np.stack([fit.gains(frequencies_hz) for fit in fits], axis=1)
    )
    sefd_jy = np.where(usable, np.exp(means.mean("log_sefd")), np.nan)
    return Calibration(
        array,
        frequencies_hz,
        gains,
        sefd_jy,
        previous,
        usable,
        reference,
        fits,
        levels,
        changes,
        clock,
        tuple(findings),
        problem,
    )


def _with_history(found: Finding, previous: NDArray | None) -> Finding:
    if previous is not None and (previous[:, found.feed, found.antenna] == 1).all():
        return replace(found, reason=f"{found.reason} (that table left it uncorrected)")
    return found
