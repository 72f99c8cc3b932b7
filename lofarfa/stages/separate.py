"""Separate: mask the short baselines and fit the bright factors of each matrix of a block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import FactorFit, fit_factors
from lofarfa.settings.common import FitSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.naming import handedness, name_factors


@dataclass(frozen=True, eq=False)
class Separation:
    """The fit of one matrix: `place` is its time, channel and polarisation in the block."""

    place: tuple[int, int, int]
    mask_wavelengths: float
    fit: FactorFit

    @property
    def good(self) -> bool:
        return bool(self.fit.converged)

    @property
    def loadings(self) -> NDArray:
        """(antenna, factor)."""
        return self.fit.loadings[:, : int(self.fit.n_factors)]


def separate(block: Block, settings: FitSettings, solver: str = "quasi-newton") -> Iterator[Separation]:
    """Fit each parallel-hand matrix that holds data. The block is already averaged."""
    masks: dict[tuple[int, bytes], tuple[NDArray, float]] = {}
    for place in np.ndindex(*block.covariance.shape[:2], block.n_parallel):
        time, channel, hand = (int(index) for index in place)
        covariance = block.covariance[place]
        present = np.isfinite(covariance)
        if present.sum() == present.trace():
            continue
        key = (channel, present.tobytes())
        if key not in masks:
            masks[key] = choose_mask(
                block.array.enu_m,
                float(block.frequencies_hz[channel]),
                settings.mask,
                settings.factors,
                present,
            )
        mask, wavelengths = masks[key]
        fit = fit_factors(
            covariance,
            settings.factors,
            mask=mask,
            n_samples=block.n_samples[time, channel],
            order=settings.order,
            solver=solver,
            workers=1,
        )
        yield Separation((time, channel, hand), float(wavelengths), fit)


def place_row(block: Block, place: tuple[int, int, int]) -> dict[str, Any]:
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


def name_sources(block: Block, separations: list[Separation]) -> tuple[list[dict[str, Any]], int]:
    """The rows of sources.ecsv, and how many more fits show the sky the right way round than mirrored."""
    rows, votes = [], 0
    to_enu = block.array.icrs_to_enu(block.times_s)
    known = catalogue.directions(block.times_s) @ to_enu.swapaxes(-1, -2)
    for separation in separations:
        time, channel, _ = separation.place
        where, used = place_row(block, separation.place), separation.fit.used
        loadings = separation.loadings[used]
        if (
            block.phase_centre is not None
        ):  # the catalogue is outside the beam, and plane waves are not the model
            rows += [
                where | {"source": "unidentified", "power": float(p)}
                for p in (np.abs(loadings) ** 2).mean(axis=0)
            ]
            continue
        candidates = {source.name: enu for source, enu in zip(catalogue.SOURCES, known[time], strict=True)}
        scene = (loadings, block.array.enu_m[used], block.frequencies_hz[channel], candidates)
        votes += handedness(*scene)
        for component in name_factors(*scene):
            angles = (*frames.ra_dec(component.enu @ to_enu[time]), *frames.azimuth_elevation(component.enu))
            rows.append(
                where
                | {
                    "source": component.name or "unidentified",
                    "power": component.power,
                    "match": round(component.match, 3),
                }
                | {
                    key: round(float(angle), 3)
                    for key, angle in zip(("ra", "dec", "azimuth", "elevation"), angles, strict=True)
                }
            )
    return rows, votes
