"""`lofarfa map`: add up the snapshots by sidereal time, put them in Jy, and deconvolve each plane."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa.calibration.examined import GeometryCheck
from lofarfa.calibration.need import Need, need_notes
from lofarfa.calibration.status import MIRRORED
from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain
from lofarfa.execution.run import Outcome, PathLike, Paths, Run
from lofarfa.execution.step import Step, Task
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.sky_map import diffuse_sky, write_sky_map
from lofarfa.mapping.catalogue import COLUMNS
from lofarfa.mapping.deconvolve import choose_nside, refuse_unfit
from lofarfa.mapping.figure import draw_map
from lofarfa.mapping.operator import Operator
from lofarfa.mapping.plane import Plane, make_plane
from lofarfa.mapping.snapshots import SiderealBins, SubbandCoverage
from lofarfa.mapping.spectrum import PowerLaw, scale_on_diffuse_sky, split_band
from lofarfa.mapping.task import MapTask, Reduced
from lofarfa.plots.captions import array_text, utc_text
from lofarfa.plots.figures import PLOT_MODULES
from lofarfa.settings.common import usable_cores
from lofarfa.settings.map import MapSettings
from lofarfa.sky.flux_scale import Scale, solve_scale
from lofarfa.sky.mirror import MirrorVotes, mirror_message

_UNCALIBRATED = (
    "check the station, antenna set, subband and time, and give raw data --calibrate or --caltable"
)


def map_sky(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Make one deconvolved map of the sky, in kelvin. Options: `MapSettings`. The pipeline is `MapStep`."""
    return run_chain({"map": MapSettings.parse(options)}, inputs, output)


class MapStep(Step):
    """Workers reduce each unit (`task.MapTask`), `collect` adds those up, and `finish` solves for the sky."""

    settings: MapSettings

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: MapSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        for chunk in chunks:
            refuse_unfit(chunk)
        count = len({hz for chunk in chunks for hz in chunk.subband_frequencies_hz.tolist()})
        if (settings.channels_out or 1) > count:
            raise InputError(f"the inputs hold {count} subbands: lower --channels-out")
        self.diffuse, self.average_s = diffuse_sky(settings.sky_model), settings.average
        self.imports = (
            "astropy.io.fits",
            "astropy_healpix",
            "scipy.sparse",
            *PLOT_MODULES * settings.plot,
        )
        self.claim(["map.fits", *["map.png"] * settings.plot])
        self.add_sources = run.table(folder / "catalogue.ecsv", COLUMNS)
        self.bins = SiderealBins(run.output.work)
        self.calibrators: dict[Any, list] = defaultdict(list)
        self.not_in_jansky: set[Any] = set()
        self.geometry = GeometryCheck(run, chunks)
        self.votes, self.unsolved = MirrorVotes(), Counter[str]()
        self.needs = Counter[Need]()

    def task(self, unit: Chunk) -> Task:
        wanted = self.settings.subtract
        return MapTask(
            self.settings,
            "subtract" not in self.follows if wanted is None else wanted,
            self.geometry.examination,
        )

    def collect(self, unit: Chunk, result: Reduced) -> None:
        subbands = {hz: SubbandCoverage(unit.array, hz) for hz, _ in result.sums}
        for (hz, sidereal_bin), sums in result.sums.items():
            self.bins.add(subbands[hz], sidereal_bin, sums)
        for hz, subband in subbands.items():
            self.calibrators[subband.key].append(result.calibrators[result.calibrators["frequency_hz"] == hz])
            if result.has_own_scale or not unit.in_jansky:
                self.not_in_jansky.add(subband.key)
        self.votes.add(unit.path.name, result.votes, result.unsolved.total() - result.unsolved[MIRRORED])
        self.geometry.add(unit, result.examined)
        self.needs[result.need] += 1
        self.unsolved += result.unsolved

    def review(self) -> None:
        self.votes.refuse_mirrored(self.settings.conjugate)
        self.run.notes += [*need_notes(self.needs), *self.geometry.review()]

    def finish(self) -> None:
        self._account_for_unsolved()
        scales = self._flux_scales()
        frequencies_hz = np.unique([subband.frequency_hz for subband in scales])
        planes = [
            self._plane({s: scale for s, scale in scales.items() if s.frequency_hz in group})
            for group in split_band(frequencies_hz, self.settings.channels_out)
        ]
        write_sky_map(self.folder / "map.fits", [plane.table() for plane in planes])
        self.add_sources(row for plane in planes for row in plane.sources)
        self.run.facts["map"] = [plane.facts() for plane in planes]
        if len(planes) == 1 and (check := planes[0].validation):
            self.run.notes.append(
                f"with {check.left_out} left out, the map predicts {check.explained:.0%} of their power"
            )
        if self.settings.plot:
            shown = planes[(len(planes) - 1) // 2]
            draw_map(self.folder / "map.png", shown, self._title(shown))

    def _account_for_unsolved(self) -> None:
        reason = self.unsolved.most_common(1)[0][0] if self.unsolved else None
        if self.bins.subbands and reason:
            self.run.notes.append(
                f"{self.unsolved.total()} fits could not be calibrated ({reason}) and are not mapped"
            )
        elif reason == MIRRORED:
            raise InputError(mirror_message(self.chunks[0].path.name, self.settings.conjugate))
        elif reason:
            raise InputError(
                f"the data could not be calibrated on the sky ({reason}): give --caltable or --sky-model"
            )
        elif not self.bins.subbands:
            raise InputError("nothing to map: the data are all flagged")

    def _flux_scales(self) -> dict[SubbandCoverage, Scale]:
        """Each subband's: as its inputs declare, or from the calibrators, or else from the diffuse sky."""
        scales, lost = {}, []
        for key, subband in sorted(self.bins.subbands.items()):
            scale = solve_scale(np.concatenate(self.calibrators[key])) or scale_on_diffuse_sky(
                subband, self.bins.some_of(subband), self.diffuse
            )
            if scale is None:
                lost.append(f"{subband.array.label} at {subband.frequency_hz / 1e6:.2f} MHz")
            else:
                scales[subband] = scale if key in self.not_in_jansky else Scale(np.ones(2), 0, ("the input",))
        if not scales:
            raise InputError(f"the data show neither a calibrator nor the Galaxy: {_UNCALIBRATED}")
        self.run.failures += [
            f"{name} shows neither a calibrator nor the Galaxy, and is not mapped" for name in lost
        ]
        self.run.facts["flux_scale_from"] = sorted(
            {name for scale in scales.values() for name in scale.calibrators}
        )
        return scales

    def _plane(self, scales: dict[SubbandCoverage, Scale]) -> Plane:
        subbands, settings = list(scales), self.settings
        snapshots = self.bins.snapshots({subband: scale.jy_per_unit for subband, scale in scales.items()})
        nside, threads = choose_nside(subbands, self.bins), settings.workers or usable_cores()
        operator = Operator(subbands, snapshots, settings.nside or nside, self.run.output.work, threads)
        spectrum = PowerLaw(*np.array([(s.frequency_hz, scale.error) for s, scale in scales.items()]).T)
        plane = make_plane(operator, spectrum)
        where = f"{spectrum.frequency_hz / 1e6:.2f} MHz"
        if not plane.converged:
            self.run.failures.append(f"the map at {where} did not converge")
        return plane

    def _title(self, plane: Plane) -> str:
        names = ", ".join(dict.fromkeys(array_text(chunk.array) for chunk in self.chunks))
        first, last = (
            utc_text(end(float(end(chunk.times_s)) for chunk in self.chunks))[:16] for end in (min, max)
        )
        span = first if first == last else f"{first} to {last}"
        return f"{names}   {plane.spectrum.frequency_hz / 1e6:.2f} MHz   {span} UTC"
