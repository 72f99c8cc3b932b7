"""`lofarfa image`: fit the bright factors of each unit, then image the data with and without them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from lofarfa.calibration.status import MIRRORED, UNRECOGNISED
from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.journal import fingerprint
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.runner import Failure
from lofarfa.execution.step import Step, Task
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.names import sky_key
from lofarfa.imaging import tables
from lofarfa.imaging.combining import write_epochs
from lofarfa.imaging.epochs import Epoch, find_epochs
from lofarfa.imaging.factor_file import FactorFile
from lofarfa.imaging.fitting import CURE, FitTask, load_fitted
from lofarfa.imaging.images import IMAGE_NAMES
from lofarfa.imaging.snapshots import SNAPSHOT_NAMES, Snapshots
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import catalogue
from lofarfa.sky.mirror import MirrorVotes, mirror_message


def image(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Isolate the bright sources, and image the sky with and without them. Options: `ImageSettings`.

    The pipeline is `ImageStep`.
    """
    settings = ImageSettings.parse(options)
    if settings.watch:
        from lofarfa.imaging.watch import watch

        return watch(inputs, output, settings)
    return run_chain({"image": settings}, inputs, output)


class ImageStep(Step):
    """Two passes. Workers fit each unit (`fitting.fit_unit`); `finish` then images what they stored."""

    settings: ImageSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: ImageSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        self.measures = catalogue.find_sources(settings.light_curve)
        self.average_s = settings.interval_s
        self.imports = ("h5py", "astropy.io.fits", *(PLOT_MODULES if settings.plot else ()))
        self.epochs = find_epochs(chunks, settings)
        self.claim(self._file_names())
        self.snapshots = Snapshots(run, folder, chunks, self.epochs, settings) if settings.snapshots else None
        self.store = run.output.work / "fitted"
        self.store.mkdir(exist_ok=True)
        self.fitted: dict[Epoch, list[tuple[Path, int]]] = defaultdict(list)
        self.votes, self.unsolved, self.named = MirrorVotes(), Counter[str](), set[str]()
        self.factors: FactorFile | None = None
        self.add_sources = run.table(folder / "sources.ecsv", tables.SOURCES)
        if settings.light_curve:
            self.add_light_curves = run.table(folder / "light_curves.ecsv", tables.LIGHT_CURVES)

    def _file_names(self) -> list[str]:
        plot, snapshots = self.settings.plot, self.settings.snapshots
        each = [f"{name}.fits" for name in IMAGE_NAMES] + ["summary.png"] * plot
        names = [Path(epoch.name, name).as_posix() for epoch in self.epochs for name in each]
        return [*names, "factors.h5", *SNAPSHOT_NAMES * snapshots, *["movie.gif"] * (snapshots and plot)]

    def task(self, unit: Chunk) -> Task:
        where = (unit.path, sky_key(unit), unit.slots[0], unit.times_s[0], unit.frequencies_hz.tolist())
        return FitTask(self.settings, self.store / fingerprint((where, unit.array.antenna_names), []))

    def collect(self, unit: Chunk, result: Path) -> None:
        fitted, key = load_fitted(result), sky_key(unit)
        for epoch in (epoch for epoch in self.epochs if epoch.key == key):
            if count := sum(sample.data.shape[-1] for sample in fitted.samples if epoch.holds(sample.time_s)):
                self.fitted[epoch].append((result, count))
                if self.snapshots:
                    self.snapshots.add(unit, result, epoch)
        self.votes.add(unit.path.name, fitted.votes, fitted.unsolved.total() - fitted.unsolved[MIRRORED])
        self.unsolved += fitted.unsolved
        self.named.update(row["source"] for row in fitted.sources)
        self.add_sources(fitted.sources)
        if fitted.light_curves:
            self.add_light_curves(fitted.light_curves)
        if fitted.factors:
            self.factors = self.factors or self.run.enter_context(
                closing(FactorFile(self.folder / "factors.h5"))
            )
            self.factors.append(fitted.factors)

    def finish(self) -> None:
        self.votes.refuse_mirrored(self.settings.conjugate)
        self._refuse_nothing_fitted()
        self._write_epochs()
        if self.snapshots:
            self.snapshots.write()
        self._add_notes()

    def _refuse_nothing_fitted(self) -> None:
        if self.fitted:
            return
        if not self.unsolved:
            raise InputError("nothing to image: the data are all flagged, or no fit succeeded")
        ((reason, _),) = self.unsolved.most_common(1)
        if reason == MIRRORED:
            raise InputError(mirror_message(self.chunks[0].path.name, self.settings.conjugate))
        check = "check the station, antenna set, subband and time, or " * (reason == UNRECOGNISED)
        raise InputError(f"the data could not be calibrated on the sky ({reason}): {check}{CURE}")

    def _write_epochs(self) -> None:
        results = list(write_epochs(self.run, self.fitted, self.folder, self.settings))
        failed = {
            e: result for e, result in zip(self.fitted, results, strict=True) if isinstance(result, Failure)
        }
        if len(failed) == len(results):
            raise InputError(next(iter(failed.values())).message)
        self.run.failures += [f"{epoch.name}: {failure.message}" for epoch, failure in failed.items()]
        self.run.facts["images"] = [result for result in results if not isinstance(result, Failure)]

    def _add_notes(self) -> None:
        notes = self.run.notes
        for reason, _ in self.unsolved.most_common(1):
            count = self.unsolved.total()
            notes.append(f"{count} fits could not be calibrated ({reason}) and are not imaged: {CURE}")
        if empty := sorted(epoch.name for epoch in self.epochs if epoch not in self.fitted):
            notes.append(f"no images, for want of usable data: {', '.join(empty)}")
        if self.named <= {"unidentified"} and not all(epoch.grid.phased for epoch in self.epochs):
            notes.append(
                "no known source was found: if one is up, check the station, subband and time, "
                "and give raw data --calibrate or --caltable"
            )
