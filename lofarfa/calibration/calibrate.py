"""`lofarfa calibrate`: gains, a station's table, and the health of its antennas."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.examined import Examination, spread_places
from lofarfa.calibration.held_out import Sample
from lofarfa.calibration.records import widened
from lofarfa.calibration.store import Store
from lofarfa.calibration.task import CalibrateTask, Solved
from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Step, Task
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.settings.calibrate import CalibrateSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray, refuse_tracking

#: The least and the most units that keep a sample, the size of those together, and the units to examine.
_SAMPLES, _SAMPLED_BASELINES, _EXAMINED = (3, 16), 2**19, 64


def calibrate(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Solve gains on the sky, fit a station's table, check its antennas. Options: `CalibrateSettings`."""
    return run_chain({"calibrate": CalibrateSettings.parse(options)}, inputs, output)


def _one_array(chunks: Sequence[Chunk]) -> AntennaArray:
    """All the antennas of the inputs, which must be of one field and one band."""
    first = chunks[0]
    arrays = [stations.with_rcus(array) for array in distinct_arrays(chunks)]
    for chunk in chunks:
        refuse_tracking(chunk.path.name, chunk.tracks, "calibrate them with DP3")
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


def _table_name(array: AntennaArray, chunk: Chunk) -> str:
    """As a station wants it. `chunk` is any of the data."""
    return f"CalTable-{array.name[-3:]}-{array.antenna_set}-{chunk.band.name}.dat"


class CalibrateStep(Step):
    """Streams the units' solutions to disk; all else follows from them in `conclusion.py`."""

    cross_hands = True
    task_imports = ("finufft", "lofarantpos.db", "numpy.polynomial")
    settings: CalibrateSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: CalibrateSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        self.average_s = settings.average
        self.imports = ("h5py", "lofarfa.calibration.conclusion", *(PLOT_MODULES if settings.plot else ()))
        self.array = _one_array(chunks)
        self.numbers = {name: number for number, name in enumerate(self.array.antenna_names)}
        self.store = Store(run.output.work / "solutions", len(self.array))
        n_samples = int(np.clip(_SAMPLED_BASELINES // len(self.array) ** 2, *_SAMPLES))
        self.sampled = spread_places(chunks, n_samples)
        self.examination = Examination(spread_places(chunks, _EXAMINED), run.out_of_place)
        self.handed_on = np.zeros((2, len(self.array)), bool)
        self.samples: list[Sample] = []
        diffuse_sky(settings.sky_model)  # refuses a bad file before any work
        has_table = self.array.rcus is not None and not chunks[0].metadata.no_caltable
        self.table_name = _table_name(self.array, chunks[0]) if has_table else ""
        self.claim(["gains.h5", "antennas.ecsv", "sefd.ecsv", "report.html", *[self.table_name] * has_table])

    def task(self, unit: Chunk) -> Task:
        return CalibrateTask(self.settings, self.has_successor, self.sampled, self.examination)

    def collect(self, unit: Chunk, result: Solved) -> None:
        if sample := result.sample:
            self.samples.append(replace(sample, record=len(self.store) + sample.record))
        places = self.places(unit.array)
        self.handed_on[:, places] |= result.handed_on
        self.store.append(widened(result.records, places, len(self.array)))

    def review(self) -> None:
        from lofarfa.calibration.conclusion import review

        self.reviewed = review(self)

    def finish(self) -> None:
        from lofarfa.calibration.conclusion import conclude

        conclude(self, *self.reviewed)

    def places(self, array: AntennaArray) -> NDArray[np.intp]:
        """Of an input's antennas, among all."""
        return np.array([self.numbers[name] for name in array.antenna_names])
