"""One amplitude, delay and phase for each input: g(ν) = a exp(i (φ + 2π τ (ν − ν₀)))."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.gauge import common_phase, phases_of, relative_phases
from lofarfa.factor.robust import median, robust_sigma
from lofarfa.sky import frames

LEAST_SUBBANDS = 4
MOST_DELAY_ERROR_S = 1e-9  # 11° at 30 MHz from the middle of the data
_MOST_DELAY_S = 600e-9  # 150 m of cable
_CURVES = 2  # the polynomials beyond the line that show its errors
_MOST_TRIALS = 4096
_OUTLYING_SUBBAND = 3.0  # its scatter over its errors, against the median subband's
_MOST_SCATTER = 0.5  # radians, of the median input in a subband
_LEAST_ODDS = 25.0  # χ² by which a delay must beat those that fit a whole turn more into a gap


@dataclass(frozen=True, eq=False)
class BandFit:
    """The fit of one polarisation. Arrays are (antenna,), NaN for inputs without a fit.

    Attributes
    ----------
    phases, phase_errors : in radians at `centre_hz`. Phases and delays count from the reference antenna's
    scatter : of each input's phases about its line, in radians
    used : (subband,) False for those that had no gains or were rejected
    problem : why the delays cannot be trusted, or ""
    """

    centre_hz: float
    amplitudes: NDArray[np.float64]
    delays_s: NDArray[np.float64]
    phases: NDArray[np.float64]
    delay_errors_s: NDArray[np.float64]
    phase_errors: NDArray[np.float64]
    scatter: NDArray[np.float64]
    used: NDArray[np.bool_]
    problem: str

    def gains(self, frequencies_hz: NDArray) -> NDArray[np.complex128]:
        """(frequency, antenna)."""
        offsets_hz = (frequencies_hz - self.centre_hz)[:, None]
        return self.amplitudes * np.exp(1j * (self.phases + 2 * np.pi * offsets_hz * self.delays_s))


def _line(offsets_hz: NDArray, delays_s: NDArray, phases: NDArray | float = 0.0) -> NDArray[np.complex64]:
    """(offset, delay) phasors."""
    return frames.turns_to_phasors(offsets_hz[:, None] * delays_s + phases / (2 * np.pi))


def _trial_delays_s(offsets_hz: NDArray) -> NDArray:
    """Eight to a turn across the band, short of the delays that the spacing of the subbands aliases."""
    most_s = min(_MOST_DELAY_S, 0.5 / np.diff(offsets_hz).min())
    count = int(min(_MOST_TRIALS, np.ceil(8 * most_s * np.ptp(offsets_hz))))
    return np.arange(-count, count + 1) * (most_s / count)


def _regress(offsets_hz: NDArray, angles: NDArray, weights: NDArray) -> tuple[NDArray, ...]:
    """Slopes as delays, and intercepts, of (subband, input) angles; then the variances of both."""
    x = 2 * np.pi * offsets_hz[:, None]
    total = weights.sum(axis=0) + np.finfo(float).tiny
    mean_x, mean_y = (weights * x).sum(axis=0) / total, (weights * angles).sum(axis=0) / total
    spread = (weights * (x - mean_x) ** 2).sum(axis=0)
    spread = np.where(((weights > 0).sum(axis=0) > 1) & (spread > 0), spread, np.inf)
    slopes = (weights * (x - mean_x) * angles).sum(axis=0) / spread
    return slopes, mean_y - slopes * mean_x, 1 / spread, 1 / total + mean_x**2 / spread


def fit_lines(offsets_hz: NDArray, phasors: NDArray) -> tuple[NDArray, NDArray]:
    """The delays and phases that best match (subband, input) weighted phasors, however often those wrap."""
    delays_s = np.zeros(phasors.shape[1])
    if np.ptp(offsets_hz) > 0:
        trials_s = _trial_delays_s(offsets_hz)
        sums = phasors.T.astype(np.complex64) @ _line(offsets_hz, -trials_s)
        delays_s = trials_s[np.abs(sums).argmax(axis=1)]
    phases = np.angle((phasors * _line(offsets_hz, -delays_s)).sum(axis=0))
    angles = np.angle(phasors * _line(offsets_hz, delays_s, phases).conj())
    slopes, intercepts, _, _ = _regress(offsets_hz, angles, np.abs(phasors))
    return delays_s + slopes, phases + intercepts


def _excess_variance(offsets_hz: NDArray, angles: NDArray, weights: NDArray) -> float:
    """By how much the variances of a line exceed those for independent subbands.

    Confusion and coupling change slowly with frequency, so neighbouring subbands err alike. The line takes
    up such errors unseen, but the next few polynomials get as much of them, and those can be measured.
    """
    if len(np.unique(offsets_hz)) < LEAST_SUBBANDS or not (fitted := (weights > 0).mean(axis=0) > 0.5).any():
        return 1.0
    powers = np.vander(offsets_hz / np.ptp(offsets_hz), min(len(offsets_hz), 2 + _CURVES), increasing=True)
    curves = np.linalg.qr(powers * np.sqrt(weights.mean(axis=1))[:, None])[0][:, 2:]
    return max(1.0, float(robust_sigma((curves.T @ (np.sqrt(weights) * angles)[:, fitted]).ravel())) ** 2)


def _problem(offsets_hz: NDArray, weights: NDArray, delay_error_s: float) -> str:
    """Given the typical input's weights, which are inverse variances, in the subbands that were used."""
    if len(offsets_hz) < LEAST_SUBBANDS:
        count = f"{len(offsets_hz)} subband" + "s" * (len(offsets_hz) != 1)
        return f"{count} gave usable gains, and delays take {LEAST_SUBBANDS} or more, spread over the band"
    span = f"{len(offsets_hz)} subbands over {np.ptp(offsets_hz) / 1e6:.1f} MHz"
    if not delay_error_s < MOST_DELAY_ERROR_S:
        return f"{span} fix the delays to only {delay_error_s * 1e9:.1f} ns; observe a wider band"
    # Each trial is a coarse step plus a fine one, so that their sums are one product of two small matrices.
    coarse_s = _trial_delays_s(offsets_hz)
    most_s, side = coarse_s[-1], int(np.ceil(np.sqrt(2 * len(coarse_s))))
    fine_s = np.arange(side) * most_s / (side**2 - 1)
    fine, coarse = (np.exp(2j * np.pi * offsets_hz[:, None] * steps_s) for steps_s in (fine_s, side * fine_s))
    losses = 2 * (weights.sum() - np.abs((weights * coarse.T) @ fine).ravel())
    rivals = losses[1:-1][(losses[1:-1] < losses[:-2]) & (losses[1:-1] <= losses[2:])]
    if (rivals < _LEAST_ODDS).any():
        return f"{span} leave gaps that hide whole turns of phase; fill them in"
    return ""


def fit_band(
    frequencies_hz: NDArray, gains: NDArray, errors: NDArray, reference: int, centre_hz: float
) -> BandFit:
    """A robust fit to (subband, antenna) gains, each subband with a phase of its own, at rising frequencies.

    Subbands are weighted by how well they fit, and rejected if they fit far worse than the rest. Within
    those that stay, outliers are weighted down. Errors are NaN where there is no gain.
    If all frequencies are `centre_hz`, the delays are zero.
    """
    valid = np.isfinite(errors)
    phasors, errors = (
        phases_of(np.where(valid, gains, 0).astype(np.complex64)),
        np.where(valid, errors, np.nan),
    )
    floor = median(errors, axis=1)[:, None]  # an input's own estimate is noisy, and may be too small
    errors = np.maximum(errors, floor)
    weights = np.nan_to_num(np.maximum(errors, median(floor)) ** -2.0)
    used = np.asarray(valid.any(axis=1))
    offsets_hz = frequencies_hz - centre_hz

    turned, rows = phasors * phasors[:, [reference]].conj(), used if used.any() else ~used
    for _ in range(2):  # against the reference antenna, then against all
        delays_s, phases = fit_lines(offsets_hz[rows], (weights * turned)[rows])
        turned = phasors * common_phase(phasors * _line(offsets_hz, delays_s, phases).conj()).conj()
    for _ in range(4):
        products = phasors * _line(offsets_hz, delays_s, phases).conj()
        angles = np.where(valid, relative_phases(products), np.nan)
        misfit = robust_sigma(angles / errors, axis=1)
        usual = np.fmax(median(misfit), 1.0)
        used = (misfit < _OUTLYING_SUBBAND * usual) & (robust_sigma(angles, axis=1) < _MOST_SCATTER)
        variances = (errors * np.fmax(misfit, usual)[:, None]) ** 2
        weights = np.nan_to_num(used[:, None] / (variances + (angles / 3) ** 2))
        slopes, intercepts, delay_variances, phase_variances = _regress(
            offsets_hz, np.nan_to_num(angles), weights
        )
        delays_s, phases = delays_s + slopes, phases + intercepts

    counts = (weights > 0).sum(axis=0)
    fitted = np.where(counts >= max(1, min(used.sum(), 3), used.sum() // 4), 1, np.nan)
    total = np.where(counts > 0, weights.sum(axis=0), np.nan)
    sizes = np.log(np.where(weights > 0, np.abs(gains), np.nan))
    sizes -= median(sizes - median(sizes), axis=1)[:, None]
    near = np.nan_to_num(weights / (1 + (sizes - median(sizes)) ** 2 / (9 * variances)))
    sizes = (near * np.nan_to_num(sizes)).sum(axis=0) / np.where(counts > 0, near.sum(axis=0), np.nan)
    sizes *= fitted
    excess = _excess_variance(offsets_hz[used], np.nan_to_num(angles[used]), weights[used])
    delay_errors_s = np.sqrt(excess * np.where(delay_variances > 0, delay_variances, np.inf)) * fitted
    return BandFit(
        centre_hz,
        np.exp(sizes - median(sizes)),
        (delays_s - delays_s[reference]) * fitted,
        np.angle(np.exp(1j * (phases - phases[reference]))) * fitted,
        delay_errors_s,
        np.sqrt(excess * phase_variances) * fitted,
        np.sqrt((weights * np.nan_to_num(angles) ** 2).sum(axis=0) / total),
        used,
        _problem(offsets_hz[used], median(weights[used], axis=1) / excess, float(median(delay_errors_s))),
    )
