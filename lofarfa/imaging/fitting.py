"""The first pass of `image`: calibrate a unit, fit its factors, and name and measure its sources."""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lofarfa.calibration.blocks import self_calibrate
from lofarfa.calibration.status import MIRRORED
from lofarfa.execution.step import Done
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.factor_file import PackedFactors, pack_factors
from lofarfa.imaging.light_curves import light_curve_rows
from lofarfa.imaging.sources import name_sources
from lofarfa.imaging.visibilities import Visibilities, fitted_visibilities
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import catalogue
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block
from lofarfa.sky.block_fit import fit_block, fit_row

CURE = "give --caltable, or --no-calibrate to image the data as they are"


@dataclass(frozen=True, eq=False)
class Fitted:
    """What the fits of one unit give.

    Attributes
    ----------
    sources, light_curves : rows of those tables
    votes : how many more fits show the sky the right way round than mirrored
    unsolved : why self-calibrations failed
    """

    samples: list[Visibilities]
    factors: PackedFactors | None
    sources: list[dict[str, Any]]
    light_curves: list[dict[str, Any]]
    votes: int
    unsolved: Counter[str]


def fit_unit(incoming: Block, settings: ImageSettings) -> tuple[Fitted, list[dict[str, Any]]]:
    """The fits of a block, and their rows of fits.ecsv."""
    block, unsolved = average(incoming.parallel_hands(), settings.interval_s), list[dict[str, Any]]()
    if settings.calibrates(block.calibrated):
        block, unsolved = self_calibrate(block, settings.mask)
    fits = list(fit_block(block, settings))
    good = [matrix for matrix in fits if matrix.good]
    samples = list(fitted_visibilities(block, good))
    sources, votes = name_sources(block, good)
    light_curves = list(light_curve_rows(block, samples, catalogue.find_sources(settings.light_curve)))

    reasons = Counter(row["status"] for row in unsolved)
    rows = [row | {"status": f"not calibrated: {row['status']}; {CURE}"} for row in unsolved]
    rows += [fit_row(block, matrix) for matrix in fits]
    fitted = Fitted(
        samples, pack_factors(block, good), sources, light_curves, votes - reasons[MIRRORED], reasons
    )
    return fitted, rows


@dataclass(frozen=True)
class FitTask:
    """Fits a unit, and leaves what the second pass needs in the file `path`, which is its result."""

    settings: ImageSettings
    path: Path

    def __call__(self, incoming: Block) -> Done:
        fitted, rows = fit_unit(incoming, self.settings)
        with self.path.open("wb") as file:
            pickle.dump(fitted, file, pickle.HIGHEST_PROTOCOL)
        return Done(incoming, rows, self.path)


def load_fitted(path: Path) -> Fitted:
    """What a `FitTask` of this run left in the run's private folder."""
    with path.open("rb") as file:
        return pickle.load(file)


def load_samples(paths: Sequence[Path], epoch: Epoch) -> Iterator[Visibilities]:
    """Those of an epoch, one unit at a time."""
    return (sample for path in paths for sample in load_fitted(path).samples if epoch.holds(sample.time_s))
