"""Separate: mask the short baselines and fit the bright factors of each matrix of a block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import FactorFit, fit_factors
from lofarfa.settings.common import FitSettings
from lofarfa.sky import frames
from lofarfa.sky.block import Block
from lofarfa.sky.mask import choose_mask

Place = tuple[int, int, int]  # of a matrix in its block: time, channel and polarisation


@dataclass(frozen=True, eq=False)
class Separation:
    """The fit of one matrix."""

    place: Place
    mask_wavelengths: float
    fit: FactorFit

    @property
    def good(self) -> bool:
        return bool(self.fit.converged)

    @property
    def loadings(self) -> NDArray:
        """(antenna, factor)."""
        return self.fit.loadings[:, : int(self.fit.n_factors)]


def masked_matrices(
    block: Block, wavelengths: float | None, n_factors: int | None = None
) -> Iterator[tuple[Place, NDArray, float]]:
    """Each parallel-hand matrix that holds cross-correlations, with its mask and that mask's length."""
    masks: dict[tuple[int, bytes], tuple[NDArray, float]] = {}
    for time, channel, hand in np.ndindex(*block.covariance.shape[:2], block.n_parallel):
        present = np.isfinite(block.covariance[time, channel, hand])
        if present.sum() == present.trace():
            continue
        if (key := (channel, present.tobytes())) not in masks:
            frequency_hz = float(block.frequencies_hz[channel])
            masks[key] = choose_mask(block.array.enu_m, frequency_hz, wavelengths, n_factors, present)
        yield (time, channel, hand), *masks[key]


def separate(block: Block, settings: FitSettings, solver: str = "quasi-newton") -> Iterator[Separation]:
    """Fit each parallel-hand matrix that holds data. The block is already averaged."""
    for place, mask, wavelengths in masked_matrices(block, settings.mask, settings.factors):
        fit = fit_factors(
            block.covariance[place],
            settings.factors,
            mask=mask,
            n_samples=block.n_samples[place[:2]],
            order=settings.order,
            solver=solver,
            workers=1,
        )
        yield Separation(place, wavelengths, fit)


def place_row(block: Block, place: Place) -> dict[str, Any]:
    """The columns that say which matrix a table's row is about."""
    time, channel, hand = place
    return {
        "time": frames.iso_time(block.times_s[time]),
        "frequency": float(block.frequencies_hz[channel]),
        "polarisation": block.polarisations[hand],
    }


def fit_row(block: Block, separation: Separation) -> dict[str, Any]:
    """A row of fits.ecsv."""
    fit = separation.fit
    return place_row(block, separation.place) | {
        "mask": round(separation.mask_wavelengths, 3),
        "n_factors": int(fit.n_factors),
        "iterations": int(fit.iterations),
        "status": "ok" if separation.good else str(fit.status),
        "method": str(fit.method),
        "fallback": str(fit.status if separation.good and fit.status != "ok" else fit.fallback),
        "n_antennas": int(fit.used.sum()),
        "log_likelihood": float(fit.log_likelihood),
    }
