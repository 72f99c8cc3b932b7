"""`lofarfa calibrate`: gains, a station's table, and the health of its antennas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import evidence
from lofarfa.calibration.antenna_table import ANTENNAS, antenna_rows
from lofarfa.calibration.blocks import apply, refuse_tracking, solve
from lofarfa.calibration.calibrators import calibrators_up
from lofarfa.calibration.check import choose_test, read_again, try_tables
from lofarfa.calibration.comparison import Comparison
from lofarfa.calibration.records import succeeded, usable_gains, widened
from lofarfa.calibration.report import Account, fault_summary, write_report
from lofarfa.calibration.spectra import Spectra, disturbed
from lofarfa.calibration.station import Calibration, calibrate_station
from lofarfa.calibration.store import Store, write_gains
from lofarfa.calibration.table import band_mode, write_table
from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Done, Step, Task
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.formats.ingest import table_gains
from lofarfa.settings.calibrate import CalibrateSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block, parallel
from lofarfa.sky.mirror import mirror_message


def calibrate(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Solve gains on the sky, fit a station's table, judge its antennas. Options: `CalibrateSettings`."""
    return run_chain({"calibrate": CalibrateSettings.parse(options)}, inputs, output)


@dataclass(frozen=True, eq=False)
class CalibrateTask:
    """Solves a unit. `unit` is given if a later stage wants the corrected block."""

    settings: CalibrateSettings
    unit: Chunk | None

    def __call__(self, incoming: Block) -> Done:
        block = average(incoming.with_gains(None), self.settings.average)
        solutions = solve(block, self.settings.mask, self.settings.factors)
        if self.unit is not None:
            previous = table_gains(self.unit, block.times_s, block.frequencies_hz)
            incoming = apply(incoming, solutions.records, self.settings.average, previous)
        return Done(incoming, solutions.rows, solutions.records.ravel())


def _one_array(chunks: Sequence[Chunk]) -> AntennaArray:
    """All the antennas of the inputs, which must be of one field and one band."""
    first = chunks[0]
    arrays = [stations.with_rcus(array) for array in distinct_arrays(chunks)]
    for chunk in chunks:
        refuse_tracking(chunk.phase_centre, chunk.path.name)
    bands = {max(4, band_mode(chunk)) for chunk in chunks} if arrays[0].rcus is not None else {0}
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
    """Streams the units' solutions to disk; all else follows from them at the end."""

    imports = ("h5py", "jinja2")
    cross_hands = True
    settings: CalibrateSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: CalibrateSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        self.average_s = settings.average
        self.array = _one_array(chunks)
        self.numbers = {name: number for number, name in enumerate(self.array.antenna_names)}
        self.store = Store(run.output.work / "solutions", len(self.array))

    def task(self, unit: Chunk) -> Task:
        return CalibrateTask(self.settings, unit if self.has_successor else None)

    def _places(self, chunk: Chunk) -> NDArray[np.intp]:
        if chunk.array.antenna_names == self.array.antenna_names:
            return np.arange(len(self.array))
        return np.array([self.numbers[name] for name in chunk.array.antenna_names])

    def collect(self, unit: Chunk, result: NDArray) -> None:
        self.store.append(widened(result, self._places(unit), len(self.array)))

    def _refuse_failure(self, summaries: NDArray) -> None:
        statuses = Counter(evidence.STATUSES[code] for code in summaries["status"].ravel())
        if statuses[evidence.MIRRORED] > max(statuses[evidence.OK], statuses.total() // 10):
            raise InputError(mirror_message(self.chunks[0].path.name, self.settings.conjugate))
        if not statuses[evidence.OK]:
            del statuses[evidence.NO_DATA]
            raise InputError(f"no gains and no table: {evidence.explain(statuses)}")

    def _previous(self, frequencies_hz: NDArray) -> NDArray | None:
        """(subband, feed, antenna) the gains of the previous table, at each subband's first time."""
        previous = np.full((len(frequencies_hz), 2, len(self.array)), np.nan, complex)
        firsts = {chunk.frequencies_hz.tobytes(): chunk for chunk in reversed(self.chunks) if chunk.caltable}
        for chunk in firsts.values():
            own_hz = chunk.subband_frequencies_hz
            for frequency_hz in frequencies_hz[np.isclose(frequencies_hz[:, None], own_hz, 1e-9).any(axis=1)]:
                gains: Any = table_gains(chunk, chunk.times_s[:1], np.array([frequency_hz]))
                previous[np.searchsorted(frequencies_hz, frequency_hz)][:, self._places(chunk)] = gains[0, 0]
        return previous if firsts else None

    def _calibrate(self, summaries: NDArray) -> tuple[Spectra, Calibration, Comparison]:
        """Make the table without one interval, if it can be spared, and try it on that."""
        wanted = succeeded(summaries) & ~disturbed(summaries)
        test, spared = choose_test(summaries, wanted)
        record, test_feeds = self.store.read(test, 1), wanted[[test]]
        wanted[test] &= not spared
        spectra = Spectra(np.unique(summaries["frequency_hz"]), len(self.array))
        for span, records in self.store.pieces():
            spectra.add(records, wanted[span])
        previous = self._previous(spectra.frequencies_hz)
        calibration = calibrate_station(spectra, previous)
        subband = np.searchsorted(spectra.frequencies_hz, record["frequency_hz"])
        gains = (
            calibration.gains[subband] if calibration.problem else calibration.model(record["frequency_hz"])
        )[0]
        if not np.isfinite(gains).any():  # no table reaches its subband, which is better used than left empty
            spectra.add(record, test_feeds)
            calibration, gains, spared = calibrate_station(spectra, previous), usable_gains(record)[0], False
        chunk, block = read_again(self.chunks, record[0])
        return (
            spectra,
            calibration,
            try_tables(chunk, block, gains[:, self._places(chunk)], independent=spared),
        )

    def finish(self) -> None:
        summaries, first = self.store.summaries(), self.chunks[0]
        self._refuse_failure(summaries)
        spectra, calibration, comparison = self._calibrate(summaries)
        hands = list(parallel(first.polarisations))
        write_gains(
            self.folder / "gains.h5",
            self.store,
            summaries,
            self.array,
            hands,
            calibration,
            conjugated=first.ms_is_conjugate,
        )
        rows = antenna_rows(self.array, hands, calibration)
        self.run.table(self.folder / "antennas.ecsv", ANTENNAS)(rows)

        sources, table = calibrators_up(self.array, summaries["time_s"]), None
        problem = calibration.problem if self.array.rcus is not None else "the array is not a LOFAR station"
        if not problem:
            table = write_table(
                self.folder, self.array, first, calibration, summaries["time_s"].min(), sources
            )
        account = Account(
            self.array,
            calibration,
            summaries,
            spectra.kept,
            rows,
            comparison,
            sources,
            table.name if table else "",
            problem,
            first.caltable.name if first.caltable else "",
            tuple(self.run.failures),
        )
        write_report(self.folder / "report.html", account)
        self.run.notes += [f"no CalTable: {problem}"] * bool(problem) + account.cautions + fault_summary(rows)
        self.run.facts["calibration"] = {
            "reference_antenna": self.array.antenna_names[calibration.reference],
            "xy_phase": "from the previous table" if calibration.kept_xy_phase else "undetermined",
            "contrast_old_and_new": comparison.contrasts,
        }
