"""The three images of a sky, as weighted means that add up over subbands and times."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import median, robust_sigma
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.grid import SkyGrid

IMAGE_NAMES = ("before", "sources", "residual")
#: The element beam is averaged over cells of time and frequency. Each has the sums of its data's weights,
#: and of those times their frequencies and their times.
BeamCells = dict[tuple[int, int], NDArray[np.float64]]


@dataclass(frozen=True, eq=False)
class SkyImages:
    """Images of the data and of the source subspace. All means are with the images' weights.

    Attributes
    ----------
    planes : (2, polarisation, size, size) the data and the sources, per beam: Stokes I, or four that are
        XX, YY, Re XY and Im XY until `beams.finished` makes them I, Q, U and V
    psf : the point-spread function at the grid's `beam_probes`
    weight : with which these images enter a mean
    span_s, band_hz : the ends of the data's times and frequencies
    frequency_hz, scale_error : the mean frequency, and the mean fractional error of the flux scale
    signals : (2, source) the mean apparent flux of the measured sources, and its error
    hands, calibrators : the parallel hands in the images, and the sources that set their scale
    beam : (size, size) the element beam of Stokes I, once `beams.finished` has found it
    restored : (size, size) the deconvolved data in Stokes I, if they are wanted
    """

    array: AntennaArray
    grid: SkyGrid
    planes: NDArray[np.float32]
    psf: NDArray[np.float64]
    weight: float
    span_s: tuple[float, float]
    band_hz: tuple[float, float]
    frequency_hz: float
    in_jansky: bool
    scale_error: float
    signals: NDArray[np.float64]
    hands: frozenset[str]
    calibrators: frozenset[str]
    cells: BeamCells
    beam: NDArray[np.float32] | None = None
    restored: NDArray[np.float32] | None = None

    def three(self) -> dict[str, NDArray[np.float32]]:
        """(polarisation, size, size) by name. The residual is a difference, since imaging is linear."""
        return dict(zip(IMAGE_NAMES, (*self.planes, self.planes[0] - self.planes[1]), strict=True))

    @property
    def time_s(self) -> float:
        return sum(self.span_s) / 2

    @property
    def unit(self) -> str:
        """As a figure gives it."""
        return "Jy/beam" if self.in_jansky else "data units per beam"

    @property
    def lone_hand(self) -> str | None:
        """Such as YY, if the images are of that alone and so not of Stokes I."""
        return next(iter(self.hands)) if len(self.hands) == 1 and "I" not in self.hands else None

    def noise(self) -> float:
        """The first residual's robust standard deviation: thermal noise, sidelobes and diffuse emission."""
        step = max(1, self.grid.size // 96)
        residual = self.planes[0, 0, ::step, ::step] - self.planes[1, 0, ::step, ::step]
        residual = residual[np.isfinite(residual)]
        return float(robust_sigma(residual - median(residual)))


def combine(all_images: Iterable[SkyImages]) -> SkyImages:
    """The weighted mean of one or more sets of images on one grid."""
    return reduce(_mean, all_images)


def _mean(first: SkyImages, second: SkyImages) -> SkyImages:
    weight = first.weight + second.weight
    share = second.weight / weight
    planes = second.planes - first.planes
    planes *= np.float32(share)
    planes += first.planes
    return SkyImages(
        first.array,
        first.grid,
        planes,
        first.psf + share * (second.psf - first.psf),
        weight,
        (min(first.span_s[0], second.span_s[0]), max(first.span_s[1], second.span_s[1])),
        (min(first.band_hz[0], second.band_hz[0]), max(first.band_hz[1], second.band_hz[1])),
        first.frequency_hz + share * (second.frequency_hz - first.frequency_hz),
        first.in_jansky and second.in_jansky,
        first.scale_error + share * (second.scale_error - first.scale_error),
        first.signals + share * (second.signals - first.signals),
        first.hands | second.hands,
        first.calibrators | second.calibrators,
        first.cells | {cell: sums + first.cells.get(cell, 0) for cell, sums in second.cells.items()},
    )
