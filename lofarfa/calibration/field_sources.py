"""Point sources that are in no catalogue.

The gains take up part of any source that the model lacks: 2 / partners of its flux, or more. A free factor
would hold it, but has two unknowns for each antenna. So where antennas have few partners, and above all
where a few outriggers carry most of the weight, even a bright source fails the rank test. Through the gains
it is a plane wave, which stands out in an image, has three unknowns, and cannot stand in for one gain.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.calibrators import SkyModel
from lofarfa.calibration.matrices import WhitenedMatrices, without
from lofarfa.calibration.stack import Stack
from lofarfa.factor.robust import robust_sigma
from lofarfa.factor.stacks import members, outer, power, widened
from lofarfa.sky.frames import SPEED_OF_LIGHT, turns_to_phasors
from lofarfa.sky.imager import baseline_uvw, baseline_values, pixel_directions
from lofarfa.sky.nufft import Imager

_FEW_PARTNERS = 32  # from about so many, what is worth a factor also passes the rank test
_WIDEST = 32  # wavelengths, more than a Dutch field: a wider image would cost far more than the gains
_MOST_SOURCES = 3
_ONSET_SIGMAS = 3.5  # noise gives such a peak in about one image of ten
_FIRST_NULL = 2.405 / (2 * np.pi)  # of the beam of a ring of baselines, times their length in wavelengths
_TOLERANCE = 1e-2  # of an image, which only shows where to start
_TINY = np.finfo(np.float32).tiny ** 0.5


@dataclass(frozen=True, eq=False)
class Coverage(Stack):
    """The baselines, weighted as a source's power is measured on them.

    Attributes
    ----------
    total : (matrix, 1) the sum of those weights
    spread : (matrix, 2, 2) the second moments of u and v, in wavelengths
    calibrators : (matrix, calibrator, 2) the east and north of those that are up; the rest are off the sky
    """

    total: NDArray[np.float32]
    spread: NDArray[np.float64]
    calibrators: NDArray[np.float64]

    def is_clear(self, places: NDArray) -> NDArray[np.bool_]:
        """(matrix, place) whether (matrix, 2, place) east and north are a beam from calibrators and horizon.

        A peak beside a calibrator is an error of that. One at the horizon may be a transmitter, whose wave is
        curved, and an outrigger's gain would follow it.
        """
        beams = _FIRST_NULL / np.sqrt(np.trace(self.spread, axis1=1, axis2=2))[:, None]
        nearest = np.linalg.norm(self.calibrators[..., None] - places[:, None], axis=2).min(axis=1)
        return (nearest > beams) & (np.linalg.norm(places, axis=1) < 1 - beams)


def coverage(sky: SkyModel, gains: NDArray, weights: NDArray) -> Coverage:
    squares, flat = power(gains), sky.positions[..., :2].astype(np.float32)
    pairs = weights * squares[:, None] * squares[..., None]
    rows = pairs.sum(axis=2, keepdims=True)
    total = rows.sum(axis=1) + _TINY
    spread = 2 * flat.mT @ (rows * flat - pairs @ flat) / total[..., None]
    spread = spread + 0.01 * np.eye(2)  # antennas along a line give no direction across it
    return Coverage(total, spread, np.where(sky.fluxes_jy[..., None] > 0, sky.places, 2))


@dataclass(frozen=True, eq=False)
class FieldSources(Stack):
    """Like the free factors they are shrunk: from nothing at an onset, to their full power at twice that.

    Attributes
    ----------
    places : (matrix, 2, source) the east and north of their directions
    powers, onsets : (matrix, source) in the units of the calibrators' powers; zero to fill up
    """

    places: NDArray[np.float64]
    powers: NDArray[np.floating]
    onsets: NDArray[np.floating]

    @classmethod
    def none(cls, count: int) -> "FieldSources":
        return cls(np.zeros((count, 2, 0)), *np.zeros((2, count, 0), np.float32))

    @property
    def counts(self) -> NDArray[np.intp]:
        """(matrix,) those that have power."""
        return np.count_nonzero(self.powers, axis=1)

    @property
    def doubtful_squares(self) -> NDArray[np.floating]:
        """(matrix, 1) the variance they take out of a baseline, as far as they may be peaks of confusion."""
        return np.square(np.minimum(self.powers, 2 * self.onsets)).sum(axis=1, keepdims=True)

    def scaled(self, ratios: NDArray) -> "FieldSources":
        """With powers that are (matrix, 1) times as great."""
        return FieldSources(self.places, *(np.array([self.powers, self.onsets]) * ratios).astype(np.float32))

    def wavefronts(self, sky: SkyModel) -> NDArray[np.complex64]:
        """(matrix, antenna, source)."""
        up = np.sqrt((1 - np.square(self.places).sum(axis=1, keepdims=True)).clip(0))
        return turns_to_phasors(sky.positions @ np.concatenate([self.places, up], axis=1))

    def columns(self, sky: SkyModel) -> NDArray[np.complex64]:
        """Those times the roots of the powers."""
        return self.wavefronts(sky) * np.sqrt(self.powers)[:, None]

    def stepped(self, sky: SkyModel, gains: NDArray, weighted: NDArray, uv: Coverage) -> "FieldSources":
        """A Gauss–Newton step of each on its own, from the weighted residual. One that strays is dropped."""
        signatures = self.wavefronts(sky) * gains[..., None]
        along = signatures.conj() * (weighted @ signatures) / uv.total[..., None]
        fitted = (self.powers + along.real.sum(axis=1)) * (self.onsets > 0)
        moves = np.linalg.solve(uv.spread, sky.positions[..., :2].mT @ along.imag) / np.pi
        places = self.places + moves * ((fitted > 0) / (np.maximum(fitted, self.onsets) + _TINY))[:, None]
        powers, clear = np.minimum(2 * (fitted - self.onsets), fitted).clip(0), uv.is_clear(places)
        return FieldSources(places * clear[:, None], powers * clear, self.onsets * clear)


def _width(positions: NDArray) -> NDArray[np.float64]:
    """Of arrays with these (..., antenna, 3) positions."""
    return np.ptp(positions, axis=-2).max(axis=-1)


def is_compact(matrices: WhitenedMatrices) -> NDArray[np.bool_]:
    """(matrix,) where sources are to be sought."""
    few = matrices.partners < _FEW_PARTNERS
    return few & (_width(matrices.sky.positions) < _WIDEST) if few.any() else few


@lru_cache(maxsize=64)  # the frequencies of a batch
def _imager(positions: bytes, size: int) -> Imager:
    uvw = baseline_uvw(np.frombuffer(positions).reshape(-1, 3), SPEED_OF_LIGHT)
    return Imager(uvw, size, 2 / size, tolerance=_TOLERANCE)


@lru_cache(maxsize=8)
def _pixels(size: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The numbers of those above the horizon, and their (pixel, 2) east and north."""
    enu = pixel_directions(size).reshape(-1, 3)
    up = np.flatnonzero(enu[:, 2] > 0.01)
    return up, enu[up, :2]


def _peaks(positions: NDArray, calibrated: NDArray, uv: Coverage) -> tuple[NDArray, NDArray]:
    """(matrix, 2) the highest clear places in the images of one frequency, and (matrix,) their noise."""
    size = 16 * int(np.ceil(_width(positions) / 4))  # two pixels to the finest fringe
    up, pixels = _pixels(size)
    images = _imager(positions.tobytes(), size).image(2 * baseline_values(calibrated))
    images = images.reshape(len(uv), -1)
    noise = robust_sigma(heights := images[:, up], 1)
    # With such pixels, a source shows over half its power in the nearest.
    rows, columns = np.nonzero(heights > _ONSET_SIGMAS / 2 * noise[:, None])
    neighbours = images.take(rows * size**2 + up[columns] + [[1], [-1], [size], [-size]], mode="clip")
    rows, columns = members((rows, columns), (heights[rows, columns] >= neighbours).all(axis=0))
    peaks = np.zeros_like(heights)
    peaks[rows, columns] = heights[rows, columns] * members(uv, rows).is_clear(pixels[columns, :, None])[:, 0]
    return pixels[peaks.argmax(axis=1)], noise / uv.total[:, 0]


def _brightest(
    sky: SkyModel, gains: NDArray, weighted: NDArray, uv: Coverage
) -> tuple[FieldSources, NDArray]:
    """One source in each weighted residual, which may have no power, and the (matrix, 1) onset there."""
    places, noise = np.empty((len(sky), 2, 1)), np.empty((len(sky), 1), np.float32)
    calibrated, widths = weighted * outer(gains.conj()[:, None]), _width(sky.positions)
    for first in np.unique(widths, return_index=True)[1]:
        own = widths == widths[first]
        places[own, :, 0], noise[own, 0] = _peaks(sky.positions[first], calibrated[own], uv[own])
    found = FieldSources(places, 0 * noise, onsets := _ONSET_SIGMAS * noise)
    for _ in range(2):
        found = replace(found, powers=0 * noise).stepped(sky, gains, weighted, uv)
    return found, onsets


def with_more_sources(
    sources: FieldSources, sky: SkyModel, gains: NDArray, residual: NDArray, weights: NDArray
) -> FieldSources:
    """Add the peaks of the residual one by one, for as long as they have any power and there is room."""
    places, powers, onsets = (
        widened(part, _MOST_SOURCES) for part in (sources.places, sources.powers, sources.onsets)
    )
    rows, uv = np.arange(len(sources)), coverage(sky, gains, weights)
    growing = powers.min(axis=1) == 0
    while growing.any():
        rows, sky, gains, residual, weights, uv = members((rows, sky, gains, residual, weights, uv), growing)
        peaks, onset = _brightest(sky, gains, weights * residual, uv)
        found = peaks.powers[:, 0] > 0
        own, free = rows[found], powers[rows[found]].argmin(axis=1)
        places[own, :, free], powers[own, free] = peaks.places[found, :, 0], peaks.powers[found, 0]
        # The sidelobes of those found before raised the noise that they were measured against.
        onsets[rows] = onset * (powers[rows] > 0)
        residual = without(residual, peaks.columns(sky) * gains[..., None])
        growing = found & (powers[rows].min(axis=1) == 0)
    return FieldSources(places, powers, onsets)
