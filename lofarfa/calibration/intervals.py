"""Each interval's solution beside the station's calibration: which to reject, and the X–Y phase of all."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.band import fit_lines
from lofarfa.calibration.gauge import aligned, common_phase, phases_of, wrapped
from lofarfa.calibration.means import agree, disturbed
from lofarfa.calibration.quality import HARMFUL_PHASE
from lofarfa.calibration.records import succeeded, usable_gains
from lofarfa.calibration.station import Calibration
from lofarfa.calibration.xy_phase import XYPhase

_MOST_COLUMNS = 200  # of the history
_USELESS_XY_ERROR = np.pi / 4


@dataclass(frozen=True, eq=False)
class StationXY:
    """The phase that the gains of a `Calibration` leave in XY, at `centre_hz`, with its error and delay."""

    centre_hz: float
    phase: float
    error: float
    delay_s: float

    def at(self, frequencies_hz: NDArray) -> NDArray[np.float64]:
        return self.phase + 2 * np.pi * self.delay_s * (frequencies_hz - self.centre_hz)


@dataclass(frozen=True, eq=False)
class Intervals:
    """What became of all solutions.

    Attributes
    ----------
    statuses : (record, feed) indices of `status.STATUSES`, with the rejections
    xy : None if the X–Y phase is undetermined
    history : (column, feed, antenna) the mean phase of consecutive records against the fits; NaN if none
    history_s : (column,) their mean time
    """

    statuses: NDArray[np.uint8]
    xy: StationXY | None
    history: NDArray[np.float64]
    history_s: NDArray[np.float64]


def _subbands(calibration: Calibration, records: NDArray) -> NDArray[np.intp]:
    return np.searchsorted(calibration.frequencies_hz, records["frequency_hz"])


def _gains_and_means(calibration: Calibration, records: NDArray) -> tuple[NDArray, NDArray]:
    """(record, feed, antenna) the gains that hold, and those of their subband: its mean, or else the fit."""
    usual = calibration.gains[_subbands(calibration, records)]
    if (unknown := np.isnan(usual).all(axis=-1, keepdims=True)).any():
        usual = np.where(unknown, calibration.model(records["frequency_hz"]), usual)
    return np.where(calibration.usable, usable_gains(records), np.nan), usual.astype(np.complex64)


def _station_xy(calibration: Calibration, summaries: NDArray, found: XYPhase) -> StationXY | None:
    """A line through the (record,) phases."""
    if not (known := np.isfinite(found.error)).any():
        return None
    centre_hz, phases, errors = calibration.fits[0].centre_hz, found.phase[known], found.error[known]
    offsets_hz, subbands = np.unique(summaries["frequency_hz"][known] - centre_hz, return_inverse=True)
    sums = np.zeros((len(offsets_hz), 1), complex)
    np.add.at(sums[:, 0], subbands, np.exp(1j * phases) / errors**2)
    delay_s = float(fit_lines(offsets_hz, sums)[0][0])
    mean = XYPhase(phases - 2 * np.pi * delay_s * offsets_hz[subbands], errors).mean()
    return (
        StationXY(centre_hz, float(mean.phase), float(mean.error), delay_s)
        if mean.error < _USELESS_XY_ERROR
        else None
    )


def review_intervals(
    calibration: Calibration, summaries: NDArray, pieces: Iterable[tuple[slice, NDArray]]
) -> Intervals:
    """One more pass over the records, which come in `pieces`."""
    count, phases = len(summaries), summaries["xy_phase"].astype(float)
    agrees = np.zeros(summaries["status"].shape, bool)
    columns = np.arange(count) * min(count, _MOST_COLUMNS) // count
    history = np.zeros((columns[-1] + 1, *calibration.usable.shape), complex)
    model = calibration.model(calibration.frequencies_hz).conj().astype(np.complex64)
    for span, records in pieces:
        gains, usual = _gains_and_means(calibration, records)
        products = phases_of(gains * usual.conj())
        agrees[span], turns = agree(products), common_phase(products)
        phases[span] += np.angle(turns[:, 0, 0] * turns[:, 1, 0].conj())
        from_fits = phases_of(gains * turns.conj() * model[_subbands(calibration, records)])
        own, starts = np.unique(columns[span], return_index=True)
        history[own] += np.add.reduceat(from_fits, starts)

    statuses = summaries["status"].copy()
    statuses[succeeded(summaries) & ~(agrees & calibration.used[_subbands(calibration, summaries)])] = (
        status.code(status.DISAGREES)
    )
    statuses[disturbed(summaries)] = status.code(status.DISTURBED)
    errors = np.where((statuses == status.code(status.OK)).all(axis=1), summaries["xy_error"], np.inf)
    return Intervals(
        statuses,
        _station_xy(calibration, summaries, XYPhase(phases, errors.astype(float))),
        np.where(history != 0, np.angle(history), np.nan),
        np.bincount(columns, summaries["time_s"]) / np.bincount(columns),
    )


def final_gains(
    calibration: Calibration, intervals: Intervals, span: slice, records: NDArray
) -> tuple[NDArray, NDArray]:
    """(record, feed, antenna) gains for an H5parm, NaN where they cannot be trusted, and their errors.

    Those of a rejected solution stay as far as the band's fit agrees with them.

    X has zero phase at the reference antenna. Y has the X–Y phase; failing that the previous table's at that
    antenna, or zero. Where it has no gain, the others keep the phases that they usually have against it.
    """
    (gains, usual), reference = _gains_and_means(calibration, records), [calibration.reference]
    if calibration.clock.significant:
        return gains * np.nan, records["errors"]
    gains, errors = aligned(gains, usual), records["errors"]
    if not calibration.problem and (rejected := intervals.statuses[span] != records["status"]).any():
        model = calibration.model(records["frequency_hz"])
        offsets = np.abs(wrapped(np.angle(aligned(gains, model)) - np.angle(model)))
        offsets = np.where(rejected[..., None], offsets, 0)
        gains[offsets > HARMFUL_PHASE], errors = np.nan, np.fmax(errors, offsets)
    turns = phases_of(np.where(np.isnan(gains), usual, gains)[..., reference]).conj()
    turns[turns == 0] = 1
    if intervals.xy:
        turns[:, 1] = turns[:, 0] * np.exp(-1j * intervals.xy.at(records["frequency_hz"]))[:, None]
    elif calibration.previous is not None:
        x, y = calibration.previous[_subbands(calibration, records)][..., reference].swapaxes(0, 1)
        turns[:, 1] *= np.exp(1j * np.nan_to_num(np.angle(y * x.conj())))
    return gains * turns, errors
