"""Integrations without their bright sources, added up by sidereal time.

The sky is the same at the same sidereal time. So any number of days makes no more snapshots than one does.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.mapping.spool import Spool
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.imager import baseline_uvw, pairs

#: They scintillate, flare or move, so each snapshot has its own flux and position for them.
BRIGHT = catalogue.CALIBRATORS
_BINS_PER_FRINGE = 4  # of the longest baseline; the beam then widens by under 2%


@dataclass(frozen=True, eq=False)
class SubbandCoverage:
    """The baselines of an array at one frequency."""

    array: AntennaArray
    frequency_hz: float

    @property
    def key(self) -> tuple[float, Any]:
        return self.frequency_hz, self.array.key

    @cached_property
    def uvw(self) -> NDArray[np.float32]:
        """(3, baseline) east, north and up in wavelengths."""
        return baseline_uvw(self.array.enu_m, self.frequency_hz).astype(np.float32)

    @cached_property
    def lengths(self) -> NDArray[np.float32]:
        return np.linalg.norm(self.uvw, axis=0)

    def fringes(self, directions_enu: NDArray) -> NDArray[np.complex64]:
        """(source, baseline) the visibilities of sources of unit apparent flux."""
        turns = directions_enu @ self.array.enu_m.T * (self.frequency_hz / frames.SPEED_OF_LIGHT)
        wavefronts, (first, second, _) = frames.turns_to_phasors(turns), pairs(len(self.array))
        return wavefronts.take(first, axis=1) * wavefronts.conj().take(second, axis=1)

    def sidereal_bin(self, time_s: float) -> int:
        longest = self.array.baseline_range_m[1] * self.frequency_hz / frames.SPEED_OF_LIGHT
        count = np.ceil(2 * np.pi * _BINS_PER_FRINGE * max(longest, 4))
        return int(erfa.era00(erfa.DJM0, time_s / erfa.DAYSEC) / (2 * np.pi) * count)


@dataclass(frozen=True, eq=False)
class Sums:
    """Weighted sums over the integrations of one subband and sidereal bin, in the units of the data.

    Attributes
    ----------
    visibilities, weights : (feed, baseline), without the bright sources
    bright : (feed, source) the apparent fluxes that were taken off
    time_s, icrs_to_enu, bright_enu : (), (3, 3) and (source, 3), weighted by all of `weights`
    duration_s : their plain sum
    """

    visibilities: NDArray[np.complex64]
    weights: NDArray[np.float32]
    bright: NDArray[np.float64]
    time_s: float
    icrs_to_enu: NDArray[np.float64]
    bright_enu: NDArray[np.float64]
    duration_s: float

    @property
    def mean_time_s(self) -> float:
        return self.time_s / self.weights.sum(dtype=float)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))


def without_bright_sources(
    subband: SubbandCoverage, time_s: float, duration_s: float, data: NDArray, weights: NDArray
) -> Sums:
    """One integration of (feed, baseline) data, NaN where missing, and weights that broadcast to them.

    The sources must be off before the sky turns under them. This fit need not be exact, since the solver
    corrects it beside the diffuse sky.
    """
    present = np.isfinite(data)
    data, weights = np.where(present, data, 0).astype(np.complex64), (weights * present).astype(np.float32)
    to_enu = subband.array.icrs_to_enu(time_s)
    enu = catalogue.directions(time_s, BRIGHT) @ to_enu.T
    up = enu[:, 2] > 0
    fringes, fluxes = subband.fringes(enu[up]).view(np.float32), np.zeros((2, len(BRIGHT)))
    # Diffuse emission falls about as the square of the baseline's length, in power.
    weighted = fringes * (weights / weights.max() * subband.lengths**2).repeat(2, axis=1)[:, None]
    fluxes[:, up] = (
        np.linalg.pinv(weighted @ fringes.T, hermitian=True, rtol=1e-4)
        @ (weighted @ data.view(np.float32)[..., None])
    )[..., 0]
    data -= (fluxes[:, up].astype(np.float32) @ fringes).view(np.complex64)
    totals = weights.sum(axis=1, dtype=float)
    total = totals.sum()
    return Sums(
        data * weights,
        weights,
        fluxes * totals[:, None],
        total * time_s,
        total * to_enu,
        total * enu,
        duration_s,
    )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Stokes I of one subband and sidereal bin.

    Attributes
    ----------
    subband : its place among the observation's
    visibilities, weights : (baseline,), without the bright sources. A weight is 0 where data are missing
    feeds : (2,) the share of X and of Y in them
    bright_enu, bright_flux : (source, 3) and (source,): where `BRIGHT` are, and what was taken off
    """

    subband: int
    time_s: float
    duration_s: float
    icrs_to_enu: NDArray[np.float64]
    visibilities: NDArray[np.complex64]
    weights: NDArray[np.float32]
    feeds: NDArray[np.float64]
    bright_enu: NDArray[np.float64]
    bright_flux: NDArray[np.float64]


def _stokes_i(number: int, sums: Sums, scales: NDArray) -> Snapshot | None:
    """The mean of the feeds, on the baselines that both have; or one alone, if it has twice the data."""
    totals = sums.weights.sum(axis=1, dtype=float)
    counts = np.count_nonzero(sums.weights, axis=1) * np.isfinite(scales)
    used = counts > counts.max() / 2
    weights, per_feed = sums.weights[used], scales[used, None] / used.sum()
    if not (used.any() and (present := weights.all(axis=0)).any()):
        return None
    inverse = np.divide(1, weights, out=np.zeros(weights.shape), where=present)
    left, _, right = np.linalg.svd(sums.icrs_to_enu)
    return Snapshot(
        number,
        sums.mean_time_s,
        sums.duration_s,
        left @ right,
        (sums.visibilities[used] * inverse * per_feed).sum(axis=0).astype(np.complex64),
        np.divide(
            used.sum() ** 2, inverse.sum(axis=0), out=np.zeros(len(present), np.float32), where=present
        ),
        used / used.sum(),
        sums.bright_enu / np.linalg.norm(sums.bright_enu, axis=1, keepdims=True),
        (sums.bright[used] / totals[used, None] * per_feed).sum(axis=0),
    )


class SiderealBins:
    """The `Sums` of a whole observation. What memory does not hold goes into `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self.subbands: dict[Any, SubbandCoverage] = {}
        #: For each subband, the most baselines that any of its bins has.
        self.n_baselines: dict[Any, int] = {}
        self._sums = Spool[Sums](folder)

    def add(self, subband: SubbandCoverage, sidereal_bin: int, sums: Sums) -> None:
        self.subbands.setdefault(subband.key, subband)
        count = int(np.count_nonzero(sums.weights, axis=1).max())
        self.n_baselines[subband.key] = max(count, self.n_baselines.get(subband.key, 0))
        key = subband.key, sidereal_bin
        self._sums[key] = self._sums[key] + sums if key in self._sums else sums

    def n_visibilities(self, subbands: Iterable[SubbandCoverage]) -> int:
        """About how many those subbands have in all their bins."""
        keys = {subband.key for subband in subbands}
        return sum(self.n_baselines[key] for key, _ in self._sums if key in keys)

    def some_of(self, subband: SubbandCoverage, count: int = 8) -> list[Sums]:
        """Up to so many of a subband's bins, spread evenly."""
        keys = sorted(key for key in self._sums if key[0] == subband.key)
        return [self._sums[key] for key in keys[:: -(-len(keys) // count)]]

    def snapshots(self, scales: Mapping[SubbandCoverage, NDArray]) -> Iterator[Snapshot]:
        """Of these subbands in order, each times its (feed,) scale. NaN leaves a feed out."""
        numbers = {subband.key: number for number, subband in enumerate(scales)}
        factors = list(scales.values())
        for number, _, key in sorted(
            (numbers[key[0]], key[1], key) for key in self._sums if key[0] in numbers
        ):
            if snapshot := _stokes_i(number, self._sums[key], factors[number]):
                yield snapshot
