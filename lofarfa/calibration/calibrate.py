"""`lofarfa calibrate`: gains, a station's table, and the health of its antennas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import status
from lofarfa.calibration.antenna_table import ANTENNAS, antenna_rows
from lofarfa.calibration.blocks import apply, refuse_tracking, solve
from lofarfa.calibration.calibrators import calibrators_up
from lofarfa.calibration.held_out import (
    Comparison,
    Sample,
    choose_sample,
    compare,
    sample_places,
    take_sample,
)
from lofarfa.calibration.means import SubbandMeans, disturbed
from lofarfa.calibration.records import succeeded, widened
from lofarfa.calibration.report import Results, fault_summary, write_report
from lofarfa.calibration.station import Calibration, calibrate_station
from lofarfa.calibration.store import Store, write_gains
from lofarfa.calibration.table import table_name, write_table
from lofarfa.errors import InputError, printable
from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Done, Step, Task
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.formats.ingest import table_gains
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.settings.calibrate import CalibrateSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.averaging import average, block_intervals
from lofarfa.sky.block import Block, parallel
from lofarfa.sky.mirror import MirrorVotes


def calibrate(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Solve gains on the sky, fit a station's table, judge its antennas. Options: `CalibrateSettings`."""
    return run_chain({"calibrate": CalibrateSettings.parse(options)}, inputs, output)


@dataclass(frozen=True, eq=False)
class CalibrateTask:
    """Solves a unit.

    Attributes
    ----------
    hands_on : whether a later stage wants the block with its gains
    keeps_sample : whether to keep one interval's data, to try the table on
    """

    settings: CalibrateSettings
    hands_on: bool
    keeps_sample: bool

    def __call__(self, incoming: Block) -> Done:
        average_s = self.settings.average
        block = average(incoming.with_gains(None), average_s)
        solutions = solve(block, self.settings.mask, self.settings.factors)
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
    bands = {max(4, chunk.band_mode) for chunk in chunks} if arrays[0].rcus is not None else {0}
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
        self.sample_places, self.samples = sample_places(chunks), list[Sample]()
        table = [] if self.array.rcus is None else [table_name(self.array, chunks[0])]
        self.claim(["gains.h5", "antennas.ecsv", "report.html", *table])

    def task(self, unit: Chunk) -> Task:
        keeps = any((time_s, unit.frequencies_hz[0]) in self.sample_places for time_s in unit.times_s)
        return CalibrateTask(self.settings, self.has_successor, keeps)

    def collect(self, unit: Chunk, result: tuple[NDArray, Sample | None]) -> None:
        records, sample = result
        if sample:
            self.samples.append(replace(sample, record=len(self.store) + sample.record))
        self.store.append(widened(records, self._places(unit.array), len(self.array)))

    def finish(self) -> None:
        """From all the solutions to the table, the health of the inputs and the report."""
        summaries, first = self.store.summaries(), self.chunks[0]
        self._refuse_failure(summaries)
        usable = succeeded(summaries) & ~disturbed(summaries)
        sample, held_out = choose_sample(self.samples, summaries, usable)
        means, calibration = self._fit_station(summaries, usable, sample if held_out else None)
        if held_out and calibration.problem and sample and not self._has_gains(calibration, sample):
            held_out = False  # no table reaches its subband, which is better used than left empty
            means, calibration = self._fit_station(summaries, usable, None)
        comparison = self._compare(calibration, sample, held_out) if sample else None

        hands = list(parallel(first.polarisations))
        conjugated = first.ms_is_conjugate
        write_gains(
            self.folder / "gains.h5",
            self.store,
            summaries,
            self.array,
            hands,
            calibration,
            conjugated=conjugated,
        )
        rows = antenna_rows(self.array, hands, calibration)
        self.run.table(self.folder / "antennas.ecsv", ANTENNAS)(rows)
        sources, table = calibrators_up(self.array, summaries["time_s"]), ""
        problem = calibration.problem if self.array.rcus is not None else "the array is not a LOFAR station"
        if not problem:
            table = write_table(
                self.folder, self.array, first, calibration, summaries["time_s"].min(), sources
            ).name
        previous = printable(first.caltable.name) if first.caltable else ""
        results = Results(
            self.array,
            calibration,
            summaries,
            means.kept,
            rows,
            comparison,
            sources,
            table,
            problem,
            previous,
            tuple(map(printable, self.run.failures)),
        )
        write_report(self.folder / "report.html", results, plot=self.settings.plot)
        self.run.notes += [f"no CalTable: {problem}"] * bool(problem) + results.cautions + fault_summary(rows)
        self.run.facts["calibration"] = {
            "reference_antenna": self.array.antenna_names[calibration.reference],
            "xy_phase": "from the previous table" if calibration.kept_xy_phase else "undetermined",
            "contrast_old_and_new": comparison.contrasts if comparison else {},
        }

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

    def _fit_station(
        self, summaries: NDArray, usable: NDArray, left_out: Sample | None
    ) -> tuple[SubbandMeans, Calibration]:
        wanted = usable.copy()
        if left_out:
            wanted[left_out.record] = False
        means = SubbandMeans(np.unique(summaries["frequency_hz"]), len(self.array))
        for span, records in self.store.pieces():
            means.add(records, wanted[span])
        return means, calibrate_station(means, self._previous(means.frequencies_hz))

    def _has_gains(self, calibration: Calibration, sample: Sample) -> bool:
        return bool(np.isfinite(calibration.gains[calibration.frequencies_hz == sample.frequency_hz]).any())

    def _compare(self, calibration: Calibration, sample: Sample, held_out: bool) -> Comparison:
        subband, places = (
            np.searchsorted(calibration.frequencies_hz, sample.frequency_hz),
            self._places(sample.array),
        )
        new = calibration.gains if calibration.problem else calibration.model(calibration.frequencies_hz)
        old = None if calibration.previous is None else calibration.previous[subband][:, places]
        return compare(sample, old, new[subband][:, places], independent=held_out)
