"""The first pass of `image`: calibrate a unit, fit its factors, and name and measure its sources."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.examined import Examination, Examined
from lofarfa.calibration.need import Need, needs_of
from lofarfa.calibration.status import MIRRORED
from lofarfa.calibration.xy_phase import MOST_ERROR, solve_xy_phase
from lofarfa.execution.step import Done
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import diagonal
from lofarfa.formats.caltable import is_caltable
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.h5parm import xy_phase_error_deg
from lofarfa.formats.names import sky_key
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.imaging.epochs import feed_mueller
from lofarfa.imaging.factor_file import PackedFactors, pack_factors
from lofarfa.imaging.packing import save
from lofarfa.imaging.rows import Row, table_rows
from lofarfa.imaging.scaling import ScaleGroup, ScaleLevels, Scalings
from lofarfa.imaging.sources import UnitSources, find_sources
from lofarfa.imaging.visibilities import Visibilities, block_visibilities
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.block_fit import MatrixFit, feed_loadings, fit_blocks, fit_row, sound_block
from lofarfa.sky.flux_scale import CALIBRATOR_SAMPLE, PRIMARY_CALIBRATORS, calibrator_samples

CURE = "give --caltable, or --no-calibrate to image the data as they are"
_XY_SIGMAS = 3.0
_XY_LEAKAGE = 0.01  # of Stokes I: far less than the beam's error leaves in any case
TOO_SPARSE = "too few baselines"


@dataclass(frozen=True, eq=False)
class Origin:
    """What a block does not say: the fields of its `ScaleGroup`s, and its `Epoch.feed_mueller`.

    `xy_error` is that of the X–Y phase in its table, in radians, or None if that holds none.
    """

    sky: Any
    setup: Any
    in_jansky: bool
    feed_mueller: NDArray | None
    xy_error: float | None

    @classmethod
    def of(cls, unit: Chunk, *, recalibrated: bool = False) -> "Origin":
        """`recalibrated` says that an earlier stage puts its own gains in place of the table's."""
        # Station files hold sums, which grow with the integration.
        setup = (str(unit.caltable), unit.mode and (unit.mode, unit.integration_s))
        table = None if recalibrated else unit.caltable
        error_deg = xy_phase_error_deg(table) if table and not is_caltable(table) else None
        xy_error = None if error_deg is None else float(np.radians(error_deg))
        return cls(sky_key(unit), setup, unit.in_jansky, feed_mueller(unit), xy_error)


@dataclass(frozen=True, eq=False)
class Overview:
    """What the leader needs of a unit's fits.

    Attributes
    ----------
    samples : the time, the polarisations and the number of baselines of each
    levels : of each channel that has samples
    votes : how many more fits show the sky the right way round than mirrored
    failed, unsolved : why fits failed, and why self-calibrations did
    examined : what self-calibration showed of the geometry; None if there was none
    need : the unit's, for gains from the sky
    """

    samples: list[tuple[float, tuple[str, ...], int]]
    factors: list[PackedFactors]
    levels: dict[ScaleGroup, ScaleLevels]
    votes: int
    failed: Counter[str]
    unsolved: Counter[str]
    examined: Examined | None = None
    need: Need = Need.NONE


@dataclass(frozen=True, eq=False)
class Fitted:
    """What the second pass needs of them, in the data's units.

    Attributes
    ----------
    samples : by (time, channel)
    powers : (channel, feed) the typical autocorrelations, NaN where they are absent or ruined
    """

    samples: dict[tuple[int, int], Visibilities]
    sources: UnitSources
    powers: NDArray[np.float64]
    phase_centre: NDArray[np.float64] | None

    def scaled(self, scalings: Scalings) -> "Fitted":
        samples = {place: replace(one, scaling=scalings[one.subband]) for place, one in self.samples.items()}
        return replace(self, samples=samples)

    def rows(self, settings: ImageSettings) -> dict[str, list[Row]]:
        return table_rows(self.samples, self.sources, self.powers, self.phase_centre, settings)


def fit_units(
    incoming: Sequence[Block], origins: Sequence[Origin], settings: ImageSettings, examination: Examination
) -> Iterator[tuple[Overview, Fitted, list[Row]]]:
    """The fits of each of some blocks of one array, and their rows of fits.ecsv."""
    blocks = [
        average(block if settings.polarised else block.parallel_hands(), settings.interval_s)
        for block in incoming
    ]
    diffuse = diffuse_sky(settings.sky_model)
    needs = needs_of(incoming, blocks, settings.calibrate, settings.mask, diffuse)
    raw = [number for number, need in enumerate(needs) if need.solves]
    unsolved: dict[int, list[Row]] = {}
    examined: dict[int, Examined] = {}
    if raw:
        from lofarfa.calibration.self_calibration import self_calibrate

        own = [blocks[number] for number in raw]
        solved = self_calibrate(own, examination, settings.mask, diffuse)
        for number, result in zip(raw, solved, strict=True):
            blocks[number], unsolved[number], examined[number] = result
    for number, fits in enumerate(fit_blocks(blocks, settings, joint=settings.polarised)):
        origin = origins[number]
        if needs[number] is Need.FOUND:  # its scale is not that of any units which were left as they are
            origin = replace(origin, setup=(origin.setup, Need.FOUND))
        if number in unsolved:
            origin = replace(origin, in_jansky=False, xy_error=None)
        elif incoming[number].gains is not None:
            origin = replace(origin, in_jansky=False)
        overview, fitted, rows = _measure(blocks[number], fits, unsolved.get(number), origin, settings)
        yield replace(overview, examined=examined.get(number), need=needs[number]), fitted, rows


def _measure(
    block: Block,
    fits: Sequence[MatrixFit],
    unsolved: list[Row] | None,
    origin: Origin,
    settings: ImageSettings,
) -> tuple[Overview, Fitted, list[Row]]:
    """`unsolved` are the rows of the block's self-calibrations that failed; None if it needed none."""
    is_raw, unsolved = unsolved is not None, unsolved or []
    good = [matrix for matrix in fits if matrix.good]
    rows = [row | {"status": f"not calibrated: {row['status']}; {CURE}"} for row in unsolved]
    rows += [fit_row(block, matrix) for matrix in fits]

    sparse = [] if good else [matrix for matrix in fits if matrix.fit.status == TOO_SPARSE]
    block = block if fits and len(sparse) == len(fits) else sound_block(block, good)
    sources = find_sources(block, good, origin.feed_mueller, settings)
    reference = _reference(block) if is_raw and settings.polarised else ""
    subbands = [
        ScaleGroup(origin.sky, origin.setup, origin.in_jansky, round(hz, -2), reference)
        for hz in block.frequencies_hz.tolist()
    ]
    samples, powers = _samples(block, good or sparse, subbands, sources), _powers(block, good or sparse)
    levels = _levels(block, sources, powers, _xy_phases(block, sources, origin, settings))
    reasons = Counter(row["status"] for row in unsolved)
    overview = Overview(
        [(sample.time_s, sample.polarisations, sample.data.shape[-1]) for sample in samples.values()],
        pack_factors(block, good),
        {subbands[channel]: levels[channel] for _, channel in samples},
        sources.votes - reasons[MIRRORED],
        Counter(str(matrix.fit.status) for matrix in fits if not matrix.good),
        reasons,
    )
    return overview, Fitted(samples, sources, powers, block.phase_centre), rows


def _xy_phases(
    block: Block, sources: UnitSources, origin: Origin, settings: ImageSettings
) -> Sequence[tuple[float, float] | None]:
    """Each channel's `ScaleLevels.xy_phase`."""
    if not (settings.polarised and origin.feed_mueller is None and sources.photometry):
        return [None] * len(block.frequencies_hz)
    if origin.xy_error is not None:
        return [(0.0, origin.xy_error)] * len(block.frequencies_hz)
    if origin.in_jansky and ((bounds := _xy_phase_bounds(sources)) < MOST_ERROR).all():
        return [(0.0, bound / _XY_SIGMAS) for bound in bounds.tolist()]
    found = solve_xy_phase(block)
    return list(zip(found.phase.tolist(), found.error.tolist(), strict=True))


@np.errstate(invalid="ignore", divide="ignore")
def _xy_phase_bounds(sources: UnitSources) -> NDArray[np.float64]:
    """(channel,) the largest phase that Cas A and Cyg A could hide; infinite if their XY is not the beam's.

    It is far quicker than solving, but near the zenith the beam gives them too little XY to tell.
    """
    assert sources.photometry
    assert sources.beam
    own = [sources.sources.index(source) for source in PRIMARY_CALIBRATORS]
    apparent, response = sources.photometry.apparent[:, :, own], sources.beam.mueller[..., 0][:, :, own]
    expected = response[..., 2:] * (apparent[..., :2].sum(-1) / response[..., :2].sum(-1))[..., None]
    allowed = _XY_SIGMAS * sources.photometry.errors[:, :, own, 2:].mean(axis=-1)
    allowed = np.maximum(allowed, _XY_LEAKAGE * apparent[..., 0])
    misses = (np.abs(apparent[..., 2:] - expected) > allowed[..., None]).any(axis=(0, 2, 3))
    bounds = np.fmin.reduce(allowed / np.linalg.norm(expected, axis=-1), axis=(0, 2), initial=np.inf)
    return np.where(misses, np.inf, bounds)


def _reference(block: Block) -> str:
    """The antenna at which gains from the sky have no X–Y phase: the first of those solved most often."""
    solved = np.isfinite(block.covariance[:, :, : block.n_parallel]).any(axis=-1)
    return block.array.antenna_names[solved.sum(axis=(0, 1, 2)).argmax()]


def _samples(
    block: Block, fits: Sequence[MatrixFit], subbands: Sequence[ScaleGroup], sources: UnitSources
) -> dict[tuple[int, int], Visibilities]:
    loadings: dict[tuple[int, int], dict[int, NDArray]] = {}
    for matrix in fits:
        loadings.setdefault(matrix.place[:2], {}).update(feed_loadings(block, matrix) if matrix.good else {})
    shape = block.covariance.shape[:2]
    variance, signals = np.full((*shape, 2), np.nan), np.zeros((*shape, 2, len(sources.sources), 2))
    if photometry := sources.photometry:
        variance = photometry.variance
        signals = np.nan_to_num(np.stack([photometry.apparent, photometry.errors], axis=2)[..., :2])
    samples = {
        place: block_visibilities(block, place, subbands[place[1]], own, variance[place], signals[place])
        for place, own in loadings.items()
    }
    return {place: sample for place, sample in samples.items() if sample}


def _powers(block: Block, fits: Sequence[MatrixFit]) -> NDArray[np.float64]:
    """(channel, feed) the typical autocorrelation, where a fit has found those sound."""
    sound = np.zeros(block.covariance.shape[:2], bool)
    for matrix in fits:
        sound[matrix.place[:2]] |= "autocorrelations" not in str(matrix.fit.fallback)
    autos = median(diagonal(block.covariance[:, :, : block.n_parallel]).real, axis=-1)
    powers = np.full((len(block.frequencies_hz), 2), np.nan)
    powers[:, feeds(block.polarisations[: block.n_parallel])[:, 0]] = median(
        np.where(sound[..., None], autos, np.nan)
    )
    return powers


def _levels(block: Block, sources: UnitSources, powers: NDArray, phases: Sequence[Any]) -> list[ScaleLevels]:
    """For each channel, which has its `ScaleLevels.xy_phase` among `phases`."""
    calibrators, scatter = np.empty(0, CALIBRATOR_SAMPLE), np.full_like(powers, np.nan)
    if sources.photometry and sources.beam and not block.tracks:
        calibrators = calibrator_samples(block, sources.photometry, sources.beam)
        scatter = np.sqrt(median(sources.photometry.variance))
    return [
        ScaleLevels(
            calibrators[calibrators["frequency_hz"] == hz], powers[channel], scatter[channel], phases[channel]
        )
        for channel, hz in enumerate(block.frequencies_hz)
    ]


@dataclass(frozen=True, eq=False)
class FitTask:
    """Fits a unit, and leaves what the second pass needs in the file `path`, whose name is its result."""

    settings: ImageSettings
    origin: Origin
    path: Path
    examination: Examination

    def __call__(self, incoming: Block) -> Done:
        return self.together([incoming], [self])[0]

    def together(self, blocks: Sequence[Block], tasks: Sequence["FitTask"]) -> list[Done]:
        done, origins = [], [task.origin for task in tasks]
        results = fit_units(blocks, origins, self.settings, self.examination)
        for block, task, (overview, fitted, rows) in zip(blocks, tasks, results, strict=True):
            save(task.path, overview, fitted)
            done.append(Done(block, rows, task.path.name))
        return done
