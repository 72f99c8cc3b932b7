"""`lofarfa image`: fit the bright factors of each unit, then image the data with and without them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from lofarfa.calibration.examined import GeometryCheck
from lofarfa.calibration.need import Need, need_notes
from lofarfa.calibration.status import MIRRORED, UNRECOGNISED
from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.journal import fingerprint
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.runner import Failure
from lofarfa.execution.step import Step, Task
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.names import sky_key
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.imaging.combining import Written, epoch_shares, write_epochs
from lofarfa.imaging.epochs import Epoch, find_epochs
from lofarfa.imaging.factor_file import FactorFile
from lofarfa.imaging.fits_image import image_names
from lofarfa.imaging.fitting import CURE, FitTask, Origin, Overview
from lofarfa.imaging.light_curves import LIGHT_CURVE_FIGURES, LightCurves
from lofarfa.imaging.packing import load
from lofarfa.imaging.rows import UNIDENTIFIED, Row
from lofarfa.imaging.scaling import ScaleGroup, ScaleLevels, Scalings, scale_notes, scale_rows, solve_scalings
from lofarfa.imaging.snapshots import Snapshots, snapshot_names
from lofarfa.imaging.stored import Stored, stored_parts
from lofarfa.imaging.summary import draw_overview
from lofarfa.imaging.tables import FLUX_SCALE, source_tables
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.plots.sky import GRID_MODULES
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
    """Two passes. Workers fit the units (`fitting.fit_units`); `finish` scales and images the fits."""

    settings: ImageSettings
    task_imports = ("finufft",)

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: ImageSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        self.measures = catalogue.find_sources(settings.light_curve)
        diffuse_sky(settings.sky_model)  # refuses a bad map before any work
        self.average_s, self.cross_hands = settings.interval_s, settings.polarised
        # Beside snapshots, the worker that draws the summary has time to load Matplotlib itself.
        figures = (
            ("lofarfa.plots.raster",)
            if settings.snapshots
            else (*PLOT_MODULES, *GRID_MODULES * settings.grid)
        )
        self.imports = (
            "h5py",
            "astropy.io.fits",
            *figures * settings.plot,
            *["lofarfa.mapping.restore", "astropy_healpix", "scipy.sparse"] * settings.deconvolve,
        )
        if settings.deconvolve:
            self._refuse_undeconvolvable()
        self.epochs = find_epochs(chunks, settings)
        self.claim(self._file_names())
        self.tables = {
            name: run.table(folder / name, columns) for name, columns in source_tables(settings).items()
        }
        self.snapshots = Snapshots(run, folder, chunks, self.epochs, settings) if settings.snapshots else None
        self.light_curves = LightCurves(chunks, self.measures) if self.measures and settings.plot else None
        self.store = run.output.work / "fitted"
        self.store.mkdir(exist_ok=True)
        self.factors: FactorFile | None = None
        self.stored: dict[Epoch, list[Stored]] = defaultdict(list)
        self.levels: dict[ScaleGroup, list[ScaleLevels]] = defaultdict(list)
        self.geometry = GeometryCheck(run, chunks)
        self.votes, self.has_names = MirrorVotes(), False
        self.needs = Counter[Need]()
        self.unsolved, self.bad_fits, self.products = (
            Counter[str](),
            Counter[str](),
            Counter[tuple[str, ...]](),
        )

    def _refuse_undeconvolvable(self) -> None:
        from lofarfa.mapping.deconvolve import refuse_unfit

        for chunk in self.chunks:
            refuse_unfit(chunk)

    def _file_names(self) -> Iterator[str]:
        settings, suffix = self.settings, self.settings.plot_format
        for epoch in self.epochs:
            names = image_names(settings, of_epoch=epoch.feed_mueller is None)
            files = [f"{name}.fits" for name in names] + [f"summary.{suffix}"] * settings.plot
            yield from (Path(epoch.name, name).as_posix() for name in files)
        yield from ("factors.h5", "flux_scale.ecsv", *snapshot_names(settings))
        if settings.plot:
            figures = [*LIGHT_CURVE_FIGURES * bool(self.measures), *["overview"] * (len(self.epochs) > 1)]
            yield from [f"{name}.{suffix}" for name in figures] + ["movie.gif"] * settings.snapshots

    def task(self, unit: Chunk) -> Task:
        where = (unit.path, sky_key(unit), unit.slots[0], unit.times_s[0], unit.frequencies_hz.tolist())
        path = self.store / fingerprint((where, unit.array.antenna_names), [])
        return FitTask(
            self.settings,
            Origin.of(unit, recalibrated="calibrate" in self.follows),
            path,
            self.geometry.examination,
        )

    def collect(self, unit: Chunk, result: str) -> None:
        path, key = self.store / result, sky_key(unit)
        overview: Overview = load(path, body=False)
        for part in stored_parts(unit, path, overview, [epoch for epoch in self.epochs if epoch.key == key]):
            self.stored[part.epoch].append(part)
        for subband, levels in overview.levels.items():
            self.levels[subband].append(levels)
        unsolved = overview.unsolved
        self.votes.add(unit.path.name, overview.votes, unsolved.total() - unsolved[MIRRORED])
        self.geometry.add(unit, overview.examined)
        self.needs[overview.need] += 1
        self.unsolved += unsolved
        self.bad_fits += overview.failed
        self.products.update(polarisations for _, polarisations, _ in overview.samples)
        for factors in overview.factors:
            self.factors = self.factors or self.run.enter_context(
                closing(FactorFile(self.folder / "factors.h5"))
            )
            self.factors.append(factors)

    def review(self) -> None:
        self.votes.refuse_mirrored(self.settings.conjugate)
        self.run.notes += [*need_notes(self.needs), *self.geometry.review()]

    def finish(self) -> None:
        self._refuse_nothing_to_image()
        # Data that are too sparse to fit are imaged only where there is nothing else.
        stored = {
            epoch: [one for one in units if one.is_fitted] or units for epoch, units in self.stored.items()
        }
        scalings = solve_scalings(self.levels, self.settings)
        if not all(subband.tracks for subband in scalings):
            self.run.table(self.folder / "flux_scale.ecsv", FLUX_SCALE)(scale_rows(scalings))
        written = self._write_images(stored, scalings)
        self._draw_run(list(written.values()))
        self.run.facts["images"] = [one.entry for one in written.values()]
        self.run.notes += [*self._notes(stored, written), *scale_notes(scalings, self.settings)]

    def _refuse_nothing_to_image(self) -> None:
        if self.stored and self.settings.polarised and not any(len(names) == 4 for names in self.products):
            products = " and ".join(self.products.most_common(1)[0][0])
            raise InputError(
                f"--stokes IQUV needs all four correlation products, and only {products} could be used"
            )
        if self.stored:
            return
        ((reason, _),) = (self.unsolved or self.bad_fits or Counter(["no gains"])).most_common(1)
        if not self.unsolved:
            raise InputError(f"nothing to image: there are data, but no fit succeeded ({reason})")
        if reason == MIRRORED:
            raise InputError(mirror_message(self.chunks[0].path.name, self.settings.conjugate))
        check = "check the station, antenna set, subband and time, or " * (reason == UNRECOGNISED)
        raise InputError(f"the data could not be calibrated on the sky ({reason}): {check}{CURE}")

    def _add_rows(self, rows: Mapping[str, list[Row]]) -> None:
        for name, add in self.tables.items():
            add(rows.get(name, ()))
        self.has_names |= any(
            row["source"] != UNIDENTIFIED and "power" in row for row in rows.get("sources.ecsv", ())
        )
        if self.light_curves:
            self.light_curves.add(rows.get("light_curves.ecsv", ()))

    def _write_images(
        self, stored: Mapping[Epoch, Sequence[Stored]], scalings: Scalings
    ) -> dict[Epoch, Written]:
        """The epochs and the snapshots share one pass, so that neither leaves a core idle."""
        shares = list(epoch_shares(stored, scalings, self.folder, self.run.output.work, self.settings))
        snapshots = self.snapshots.jobs(stored, scalings) if self.snapshots else []
        made = self.run.runner.map([*shares, *snapshots], len(shares) + len(snapshots), "Images")
        results = dict(write_epochs(zip(shares, made, strict=False), self._add_rows))
        if self.snapshots:
            self.snapshots.collect(zip(snapshots, made, strict=False))
        next(made, None)  # lets the workers go
        failures = {epoch: result.message for epoch, result in results.items() if isinstance(result, Failure)}
        if not (
            written := {epoch: result for epoch, result in results.items() if isinstance(result, Written)}
        ):
            raise InputError(
                next(iter(failures.values()), "no baseline has weight: lower --min-baseline or --taper")
            )
        self.run.failures += [f"{epoch.name}: {message}" for epoch, message in failures.items()]
        return written

    def _draw_run(self, written: Sequence[Written]) -> None:
        """The figures that span all epochs."""
        suffix = self.settings.plot_format
        if len(thumbnails := [one.thumbnail for one in written if one.thumbnail]) > 1:
            draw_overview(self.folder / f"overview.{suffix}", thumbnails, [one.unit for one in written])
        if self.light_curves:
            self.light_curves.draw(self.folder, suffix)

    def _notes(
        self, stored: Mapping[Epoch, Sequence[Stored]], written: Mapping[Epoch, Written]
    ) -> Iterator[str]:
        for reason, _ in self.unsolved.most_common(1):
            yield f"{self.unsolved.total()} fits could not be calibrated ({reason}) and are left out: {CURE}"
        if empty := sorted(epoch.name for epoch in self.epochs if epoch not in written):
            yield f"no images, for want of usable data: {', '.join(empty)}"
        if sparse := [epoch for epoch in written if not stored[epoch][0].is_fitted]:
            yield "too few baselines to fit factors: before.fits is the dirty image; sources.fits is empty"
        for names, count in self.products.items():
            share = f"{count} of {self.products.total()} intervals have only {' and '.join(names)}"
            if self.settings.polarised and len(names) < 4:
                yield f"{share}, and are left out of the images of I, Q, U and V"
            elif len(names) == 1 and names != ("I",):
                yield f"{share}, which is Stokes I only for an unpolarised sky"
        if self.settings.polarised and any(epoch.feed_mueller is not None for epoch in written):
            yield "the beam is not known, so Q, U and V are in the frame of the feeds, with their leakage"
        if not (self.has_names or all(epoch.grid.phased or epoch in sparse for epoch in written)):
            yield (
                "no known source was found: if one is up, check the station, subband and time, "
                "and give raw data --calibrate or --caltable"
            )
