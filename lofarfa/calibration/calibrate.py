"""`lofarfa calibrate`: gains, a station's table, and the health of its antennas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import decision, status
from lofarfa.calibration.antenna_table import ANTENNAS, SEFDS, antenna_rows, sefd_rows
from lofarfa.calibration.blocks import apply, refuse_tracking, solve
from lofarfa.calibration.calibrators import calibrators_up
from lofarfa.calibration.geometry import gather_responses
from lofarfa.calibration.held_out import (
    Comparison,
    Sample,
    choose_sample,
    compare,
    spread_places,
    take_sample,
)
from lofarfa.calibration.intervals import Intervals, review_intervals
from lofarfa.calibration.means import SubbandMeans, disturbed
from lofarfa.calibration.records import succeeded, widened
from lofarfa.calibration.report import CalibrationResults, write_report
from lofarfa.calibration.station import Calibration, calibrate_station
from lofarfa.calibration.store import Store, write_gains
from lofarfa.calibration.table import NewTable, make_table, table_name, write_table
from lofarfa.errors import InputError, printable
from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Done, Step, Task
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.formats.ingest import table_gains
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.settings.calibrate import CalibrateSettings
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.averaging import average, block_intervals
from lofarfa.sky.block import Block, feeds, parallel
from lofarfa.sky.mirror import MirrorVotes

#: How many units keep a sample and are examined, and how many records test the geometry.
_SAMPLES, _EXAMINED, _GEOMETRY_RECORDS = 16, 64, 48


def calibrate(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Solve gains on the sky, fit a station's table, check its antennas. Options: `CalibrateSettings`."""
    return run_chain({"calibrate": CalibrateSettings.parse(options)}, inputs, output)


@dataclass(frozen=True, eq=False)
class CalibrateTask:
    """Solves a unit.

    Attributes
    ----------
    hands_on : whether a later stage wants the block with its gains
    keeps_sample : whether to keep one interval's data, to try the table on
    examines : whether to measure the X–Y phase and the geometry
    """

    settings: CalibrateSettings
    hands_on: bool
    keeps_sample: bool
    examines: bool

    def __call__(self, incoming: Block) -> Done:
        settings, average_s = self.settings, self.settings.average
        block = average(incoming.with_gains(None), average_s)
        solutions = solve(
            block, settings.mask, settings.factors, diffuse_sky(settings.sky_model), examine=self.examines
        )
        sample = take_sample(block, solutions.records) if self.keeps_sample else None
        if self.hands_on:
            previous = incoming.gains
            if previous is not None:
                previous = previous[
                    block_intervals(incoming, average_s)[:-1], :: incoming.channels_per_subband
                ]
            incoming = apply(incoming, solutions.records, average_s, previous)
        return Done(incoming, solutions.rows, (solutions.records.ravel(), sample))


def _one_array(chunks: Sequence[Chunk]) -> AntennaArray:
    """All the antennas of the inputs, which must be of one field and one band."""
    first = chunks[0]
    arrays = [stations.with_rcus(array) for array in distinct_arrays(chunks)]
    for chunk in chunks:
        refuse_tracking(chunk.phase_centre, chunk.path.name)
    bands = {chunk.band.name for chunk in chunks if arrays[0].rcus is not None}
    if len(labels := sorted({array.label for array in arrays})) > 1 or len(bands) > 1:
        mixed = " and ".join(labels) if len(labels) > 1 else "several bands"
        raise InputError(f"the inputs are of {mixed}: calibrate one at a time")
    if len(arrays) == 1:
        return arrays[0]
    places = {
        name: place for array in arrays for name, place in zip(array.antenna_names, array.itrf_m, strict=True)
    }
    return stations.with_rcus(
        replace(first.array, antenna_names=tuple(places), itrf_m=np.array(list(places.values())), rcus=None)
    )


class CalibrateStep(Step):
    """Streams the units' solutions to disk; all else follows from them in `finish`."""

    cross_hands = True
    settings: CalibrateSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: CalibrateSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        self.average_s = settings.average
        self.imports = ("h5py", "jinja2", *(PLOT_MODULES if settings.plot else ()))
        self.array = _one_array(chunks)
        self.numbers = {name: number for number, name in enumerate(self.array.antenna_names)}
        self.store = Store(run.output.work / "solutions", len(self.array))
        self.places = spread_places(chunks, _SAMPLES), spread_places(chunks, _EXAMINED)
        self.samples: list[Sample] = []
        diffuse_sky(settings.sky_model)  # refuses a bad file before any work
        table = (
            []
            if self.array.rcus is None or chunks[0].metadata.no_caltable
            else [table_name(self.array, chunks[0])]
        )
        self.claim(["gains.h5", "antennas.ecsv", "sefd.ecsv", "report.html", *table])

    def task(self, unit: Chunk) -> Task:
        own = {(time_s, unit.frequencies_hz[0]) for time_s in unit.times_s}
        return CalibrateTask(
            self.settings, self.has_successor, *(bool(own & places) for places in self.places)
        )

    def collect(self, unit: Chunk, result: tuple[NDArray, Sample | None]) -> None:
        records, sample = result
        if sample:
            self.samples.append(replace(sample, record=len(self.store) + sample.record))
        self.store.append(widened(records, self._places(unit.array), len(self.array)))

    def finish(self) -> None:
        """From all the solutions to the health of the inputs, the table, and the decision on it."""
        summaries, first, excluded = self.store.summaries(), self.chunks[0], self._excluded()
        self._refuse_failure(summaries)
        calibration, sample, held_out = self._calibrate(summaries)
        if not (np.isfinite(calibration.gains).any() or calibration.clock.significant):
            raise InputError(
                "no gains and no table: no input fits the sky; check the antenna set and positions"
            )
        intervals = review_intervals(calibration, summaries, self.store.pieces())
        hands = {feeds([name])[0, 0]: name for name in parallel(first.polarisations)}
        has_data = (summaries["status"] != status.code(status.NO_DATA)).any(axis=0)
        letters = {int(feed): name[0] for feed, name in hands.items() if has_data[feed]}
        judged = {} if calibration.clock.significant else letters

        rows = antenna_rows(calibration, judged, excluded)
        problem = decision.why_no_table(calibration, first, len(letters))
        table = None if problem else make_table(calibration, first, excluded)
        comparison = self._compare(calibration, table, sample, held_out) if sample and judged else None
        results = CalibrationResults(
            calibration,
            intervals,
            summaries,
            letters,
            rows,
            table,
            decision.decide(calibration, table, problem, comparison, rows),
            comparison,
            calibrators_up(self.array, summaries["time_s"]),
            printable(first.caltable.name) if first.caltable else "",
            tuple(map(printable, self.run.failures)),
        )

        write_gains(self.folder / "gains.h5", self.store, summaries, calibration, intervals, self.chunks)
        self.run.table(self.folder / "antennas.ecsv", ANTENNAS)(rows)
        self.run.table(self.folder / "sefd.ecsv", SEFDS)(sefd_rows(calibration, judged))
        if table:
            write_table(self.folder, table, self.array, first, summaries["time_s"].min(), results.sources)
        write_report(self.folder / "report.html", results, self.run.runner, plot=self.settings.plot)
        self._reject_fits(summaries, intervals, hands)
        self._record(results)

    def _excluded(self) -> NDArray[np.bool_]:
        """(feed, antenna) the inputs that the user left out."""
        excluded = np.zeros((2, len(self.array)), bool)
        for chunk in {chunk.array.key: chunk for chunk in self.chunks if chunk.excluded is not None}.values():
            excluded[:, self._places(chunk.array)] |= chunk.excluded
        return excluded

    def _places(self, array: AntennaArray) -> NDArray[np.intp]:
        """Of an input's antennas, among all."""
        return np.array([self.numbers[name] for name in array.antenna_names])

    def _refuse_failure(self, summaries: NDArray) -> None:
        statuses = Counter(status.STATUSES[code] for code in summaries["status"].ravel())
        del statuses[status.NO_DATA]
        right, mirrored, votes = statuses[status.OK], statuses[status.MIRRORED], MirrorVotes()
        votes.add(self.chunks[0].path.name, right - mirrored, statuses.total() - right - mirrored)
        votes.refuse_mirrored(self.settings.conjugate)
        if not right:
            raise InputError(f"no gains and no table: {status.explain(statuses)}")

    def _previous(self, frequencies_hz: NDArray) -> NDArray | None:
        """(subband, feed, antenna) the gains of the previous table, at each subband's first time."""
        previous = np.full((len(frequencies_hz), 2, len(self.array)), np.nan, complex)
        firsts = {chunk.frequencies_hz.tobytes(): chunk for chunk in reversed(self.chunks) if chunk.caltable}
        for chunk in firsts.values():
            own = np.isclose(frequencies_hz[:, None], chunk.subband_frequencies_hz, 1e-9).any(axis=1)
            if own.any():
                gains: Any = table_gains(chunk, chunk.times_s[:1], frequencies_hz[own])
                previous[np.ix_(np.flatnonzero(own), np.arange(2), self._places(chunk.array))] = gains[0]
        return previous if firsts else None

    def _calibrate(self, summaries: NDArray) -> tuple[Calibration, Sample | None, bool]:
        """The station's calibration, a sample to try it on, and whether it was made without that sample."""
        usable, frequencies_hz = (
            succeeded(summaries) & ~disturbed(summaries),
            np.unique(summaries["frequency_hz"]),
        )
        previous, examined = (
            self._previous(frequencies_hz),
            usable & summaries["response_weights"].any(axis=-1),
        )
        picks = np.flatnonzero(examined.any(axis=1))
        picks = picks[:: 1 + len(picks) // _GEOMETRY_RECORDS]
        responses = gather_responses(self.array, self.store.pick(picks), examined[picks])
        sample, held_out = choose_sample(self.samples, summaries, usable)
        wanted, means = usable.copy(), SubbandMeans(frequencies_hz, len(self.array))
        if sample and held_out:
            wanted[sample.record] = False
        for span, records in self.store.pieces():
            means.add(records, wanted[span])
        calibration = calibrate_station(self.array, means, responses, sample, previous)
        if (
            sample
            and held_out
            and calibration.problem
            and not means.kept[frequencies_hz == sample.frequency_hz].any()
        ):
            # No table reaches its subband, which is better used than left empty.
            means.add(self.store.read(sample.record, 1), usable[[sample.record]])
            return calibrate_station(self.array, means, responses, sample, previous), sample, False
        return calibration, sample, held_out

    def _compare(
        self, calibration: Calibration, table: NewTable | None, sample: Sample, held_out: bool
    ) -> Comparison:
        subband, places = (
            np.searchsorted(calibration.frequencies_hz, sample.frequency_hz),
            self._places(sample.array),
        )
        new = calibration.gains if calibration.problem else calibration.model(calibration.frequencies_hz)
        new = table.at(sample.frequency_hz) if table else new[subband]
        old = None if calibration.previous is None else calibration.previous[subband][:, places]
        return compare(sample, old, new[:, places], independent=held_out)

    def _reject_fits(self, summaries: NDArray, intervals: Intervals, hands: dict[int, str]) -> None:
        """Make fits.ecsv agree with the report."""
        self.reject_fits(
            {
                (
                    frames.iso_time(summaries["time_s"][row]),
                    float(summaries["frequency_hz"][row]),
                    hands[feed],
                ): status.STATUSES[intervals.statuses[row, feed]]
                for row, feed in np.argwhere(intervals.statuses != summaries["status"])
            }
        )

    def _record(self, results: CalibrationResults) -> None:
        """The run's notes, and its facts for run.yaml."""
        calibration, xy, advice = results.calibration, results.intervals.xy, results.decision
        if calibration.clock.significant:
            self.run.failures.append(f"no CalTable: {advice.reason}")
        elif results.table:
            self.run.notes += [
                f"{advice.advice.lower()}: {advice.reason}",
                f"the table {results.table.validity}",
            ]
        else:
            self.run.notes.append(f"no CalTable: {advice.reason}")
        if results.rows and len(results.feeds) > 1:
            self.run.notes.append(decision.xy_line(calibration, results.intervals))
        self.run.notes += decision.shared_lines(calibration) + decision.fault_lines(results.rows)
        offsets = calibration.changes.offsets if calibration.changes and results.rows else ()
        self.run.facts["calibration"] = {
            "decision": advice.advice,
            "reference_antenna": self.array.antenna_names[calibration.reference],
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
