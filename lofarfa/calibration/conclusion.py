"""From all the solutions of a run to the health of the inputs, the table, and the decision on it."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import decision, status
from lofarfa.calibration.antenna_table import ANTENNAS, SEFDS, antenna_rows, sefd_rows
from lofarfa.calibration.calibrators import calibrators_up
from lofarfa.calibration.faults import EXCHANGED, MISPLACED
from lofarfa.calibration.gains_file import write_gains
from lofarfa.calibration.geometry import gather_responses
from lofarfa.calibration.held_out import Comparison, Sample, choose_sample, compare
from lofarfa.calibration.intervals import Intervals, review_intervals
from lofarfa.calibration.means import SubbandMeans, disturbed
from lofarfa.calibration.records import has_responses, succeeded
from lofarfa.calibration.report import CalibrationResults, draw_and_write_report, figure_jobs, write_report
from lofarfa.calibration.station import Calibration, calibrate_station
from lofarfa.calibration.table import NewTable, make_table, write_table
from lofarfa.errors import InputError, printable
from lofarfa.execution.runner import Failure
from lofarfa.formats.ingest import table_gains
from lofarfa.sky import frames
from lofarfa.sky.block import feeds, parallel
from lofarfa.sky.mirror import MirrorVotes

if TYPE_CHECKING:
    from lofarfa.calibration.calibrate import CalibrateStep

_GEOMETRY_RECORDS = 48  # that test the clock and the positions


def review(step: "CalibrateStep") -> tuple[NDArray, Calibration, Sample | None, bool]:
    """The records' summaries and what `_calibrate` makes of them, unless that ends the run."""
    summaries = step.store.summaries()
    _refuse_failure(step, summaries)
    calibration, sample, held_out = _calibrate(step, summaries)
    if not (np.isfinite(calibration.gains).any() or calibration.clock.significant):
        raise InputError("no gains and no table: no input fits the sky; check the antenna set and positions")
    _check_later_stages(step, calibration)
    return summaries, calibration, sample, held_out


def conclude(
    step: "CalibrateStep", summaries: NDArray, calibration: Calibration, sample: Sample | None, held_out: bool
) -> None:
    """Write the results."""
    first, excluded = step.chunks[0], _excluded(step)
    intervals = review_intervals(calibration, summaries, step.store.pieces())
    hands = {feeds([name])[0, 0]: name for name in parallel(first.polarisations)}
    has_data = (summaries["status"] != status.code(status.NO_DATA)).any(axis=0)
    letters = {int(feed): name[0] for feed, name in hands.items() if has_data[feed]}
    tested = {} if calibration.clock.significant else letters

    rows = antenna_rows(calibration, tested, excluded)
    problem = decision.why_no_table(calibration, first, len(letters))
    table = None if problem else make_table(step.table_name, calibration, first, excluded)
    comparison = _compare(step, calibration, table, sample, held_out) if sample and tested else None
    results = CalibrationResults(
        calibration,
        intervals,
        summaries,
        letters,
        rows,
        table,
        decision.decide(calibration, table, problem, comparison, rows),
        comparison,
        calibrators_up(step.array, summaries["time_s"]),
        printable(first.caltable.name) if first.caltable else "",
        tuple(map(printable, step.run.failures)),
    )

    write_gains(step.folder / "gains.h5", step.store, summaries, calibration, intervals, step.chunks)
    step.run.table(step.folder / "antennas.ecsv", ANTENNAS)(rows)
    step.run.table(step.folder / "sefd.ecsv", SEFDS)(sefd_rows(calibration, tested))
    if table:
        write_table(step.folder, table, step.array, first, summaries["time_s"].min(), results.sources)
    _report(step, results)
    _reject_fits(step, summaries, intervals, hands)
    _record(step, results)


def _excluded(step: "CalibrateStep") -> NDArray[np.bool_]:
    """(feed, antenna) the inputs that the user left out."""
    excluded = np.zeros((2, len(step.array)), bool)
    for chunk in {chunk.array.key: chunk for chunk in step.chunks if chunk.excluded is not None}.values():
        excluded[:, step.places(chunk.array)] |= chunk.excluded
    return excluded


def _refuse_failure(step: "CalibrateStep", summaries: NDArray) -> None:
    statuses = Counter(status.STATUSES[code] for code in summaries["status"].ravel())
    del statuses[status.NO_DATA]
    right, mirrored, votes = statuses[status.OK], statuses[status.MIRRORED], MirrorVotes()
    votes.add(step.chunks[0].path.name, right - mirrored, statuses.total() - right - mirrored)
    votes.refuse_mirrored(step.settings.conjugate)
    if not right:
        raise InputError(f"no gains and no table: {status.explain(statuses)}")


def _check_later_stages(step: "CalibrateStep", calibration: Calibration) -> None:
    """They got each unit's own gains, before the run as a whole showed an error of geometry."""
    if step.has_successor and calibration.clock.significant:
        raise InputError(f"{calibration.clock.message}: mend the times")
    used = {
        (step.array.name, step.array.antenna_names[found.antenna])
        for found in calibration.findings
        if found.fault in (EXCHANGED, MISPLACED) and step.handed_on[found.feed, found.antenna]
    }
    step.run.start_again_without(used)


def _previous(step: "CalibrateStep", frequencies_hz: NDArray) -> NDArray | None:
    """(subband, feed, antenna) the gains of the previous table, at each subband's first time."""
    previous = np.full((len(frequencies_hz), 2, len(step.array)), np.nan, complex)
    firsts = {chunk.frequencies_hz.tobytes(): chunk for chunk in reversed(step.chunks) if chunk.caltable}
    for chunk in firsts.values():
        own = np.isclose(frequencies_hz[:, None], chunk.subband_frequencies_hz, 1e-9).any(axis=1)
        if own.any():
            gains: Any = table_gains(chunk, chunk.times_s[:1], frequencies_hz[own])
            previous[np.ix_(np.flatnonzero(own), np.arange(2), step.places(chunk.array))] = gains[0]
    return previous if firsts else None


def _calibrate(step: "CalibrateStep", summaries: NDArray) -> tuple[Calibration, Sample | None, bool]:
    """The station's calibration, a sample to try it on, and whether it was made without that sample."""
    usable = succeeded(summaries) & ~disturbed(summaries)
    frequencies_hz = np.unique(summaries["frequency_hz"])
    previous, examined = _previous(step, frequencies_hz), usable & has_responses(summaries)
    picks = np.flatnonzero(examined.any(axis=1))
    picks = picks[:: 1 + len(picks) // _GEOMETRY_RECORDS]
    responses = gather_responses(step.array, step.store.pick(picks), examined[picks])
    sample, held_out = choose_sample(step.samples, summaries, usable)
    wanted, means = usable.copy(), SubbandMeans(frequencies_hz, len(step.array))
    if sample and held_out:
        wanted[sample.record] = False
    for span, records in step.store.pieces():
        means.add(records, wanted[span])
    calibration = calibrate_station(step.array, means, responses, sample, previous)
    if (
        sample
        and held_out
        and calibration.problem
        and not means.kept[frequencies_hz == sample.frequency_hz].any()
    ):
        # No table reaches its subband, which is better used than left empty.
        means.add(step.store.read(sample.record, 1), usable[[sample.record]])
        return calibrate_station(step.array, means, responses, sample, previous), sample, False
    return calibration, sample, held_out


def _compare(
    step: "CalibrateStep", calibration: Calibration, table: NewTable | None, sample: Sample, held_out: bool
) -> Comparison:
    subband = np.searchsorted(calibration.frequencies_hz, sample.frequency_hz)
    places = step.places(sample.array)
    new = calibration.gains if calibration.problem else calibration.model(calibration.frequencies_hz)
    new = table.at(sample.frequency_hz) if table else new[subband]
    old = None if calibration.previous is None else calibration.previous[subband][:, places]
    return compare(sample, old, new[:, places], independent=held_out)


def _report(step: "CalibrateStep", results: CalibrationResults) -> None:
    """Its figures are drawn beside the later stages, or else by the workers."""
    path, run = step.folder / "report.html", step.run
    if step.settings.plot and step.has_successor:
        run.later(path.name, partial(draw_and_write_report, path, results))
        return
    jobs = figure_jobs(results) if step.settings.plot else {}
    pngs = dict(zip(jobs, run.runner.map(jobs.values(), len(jobs), "Drawing"), strict=True)) if jobs else {}
    failures = {
        f"{path.name} has no figures: {png.message}" for png in pngs.values() if isinstance(png, Failure)
    }
    run.failures += sorted(failures)
    write_report(path, results, {} if failures else pngs)


def _reject_fits(
    step: "CalibrateStep", summaries: NDArray, intervals: Intervals, hands: dict[int, str]
) -> None:
    """Make fits.ecsv agree with the report."""
    step.reject_fits(
        {
            (
                frames.iso_time(summaries["time_s"][row]),
                float(summaries["frequency_hz"][row]),
                hands[feed],
            ): status.STATUSES[intervals.statuses[row, feed]]
            for row, feed in np.argwhere(intervals.statuses != summaries["status"])
        }
    )


def _record(step: "CalibrateStep", results: CalibrationResults) -> None:
    """The run's notes, and its facts for run.yaml."""
    calibration, xy, advice = results.calibration, results.intervals.xy, results.decision
    if calibration.clock.significant:
        step.run.failures.append(f"no CalTable: {advice.reason}")
    elif results.table:
        step.run.notes += [
            f"{advice.advice.lower()}: {advice.reason}",
            f"the table {results.table.validity}",
        ]
    else:
        step.run.notes.append(f"no CalTable: {advice.reason}")
    if results.rows and len(results.feeds) > 1:
        step.run.notes.append(decision.xy_line(calibration, results.intervals))
    step.run.notes += decision.clock_lines(calibration.clock, advice)
    step.run.notes += decision.shared_lines(calibration) + decision.fault_lines(results.rows)
    offsets = calibration.changes.offsets if calibration.changes and results.rows else ()
    step.run.facts["calibration"] = {
        "decision": advice.advice,
        "reference_antenna": step.array.antenna_names[calibration.reference],
        "xy_phase": "solved" if xy else "undetermined",
        "xy_phase_deg": _degrees(xy.phase) if xy else None,
        "xy_phase_error_deg": _degrees(xy.error) if xy else None,
        "clock_ahead_s": round(calibration.clock.ahead_s, 1),
        "clock_error_s": round(float(calibration.clock.error_s), 1),
        "shared_changes_deg": {offset.name: _degrees(offset.phase) for offset in offsets},
        "contrast_old_and_new": results.comparison.contrasts if results.comparison else {},
    }


def _degrees(radians: float) -> float:
    return round(float(np.degrees(radians)), 2)
