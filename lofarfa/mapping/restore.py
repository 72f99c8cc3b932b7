"""A restored image from the map's solver: its sky through a Gaussian beam, plus the dirty residual."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from lofarfa.mapping.deconvolve import choose_nside, deconvolve
from lofarfa.mapping.operator import Operator, SnapshotOperator
from lofarfa.mapping.snapshots import SiderealBins, SubbandCoverage, without_bright_sources
from lofarfa.mapping.solver import MapSolver
from lofarfa.mapping.spectrum import PowerLaw
from lofarfa.mapping.spool import Spool
from lofarfa.mapping.weights import usable
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.nufft import visibilities_to_image

_FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
_BEAM_REACH = 4.0  # standard deviations, in the image and in its transform


class Deconvolution:
    """Takes the samples of one all-sky image, in any units. What memory does not hold goes into `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._bins = folder, SiderealBins(folder)
        self._image_weights = Spool[SimpleNamespace](folder)

    def add(
        self,
        array: AntennaArray,
        time_s: float,
        frequency_hz: float,
        values: NDArray,
        image_weights: NDArray,
        feeds: Sequence[int] = (0, 1),
    ) -> None:
        """(baseline,) the mean of those feeds' parallel hands, and the weights that it is imaged with."""
        data = np.full((2, len(values)), np.nan, np.complex64)
        data[list(feeds)] = np.where(image_weights > 0, values, np.nan)
        subband = self._bins.subbands.get((frequency_hz, array.key)) or SubbandCoverage(array, frequency_hz)
        sidereal_bin = subband.sidereal_bin(time_s)
        self._bins.add(subband, sidereal_bin, without_bright_sources(subband, time_s, 0, data, np.ones(1)))
        key = subband.key, sidereal_bin
        earlier = self._image_weights[key].values if key in self._image_weights else 0
        self._image_weights[key] = SimpleNamespace(values=earlier + image_weights)

    def restored(self, grid: SkyGrid, beam_deg: tuple[float, float, float]) -> NDArray[np.float32]:
        """(size, size) apparent Stokes I per beam, given the beam's major and minor width and its angle.

        Each subband's flux is free, so the bandpass need not be known.
        """
        subbands = list(self._bins.subbands.values())
        snapshots = self._bins.snapshots(dict.fromkeys(subbands, np.ones(2)))
        operator = Operator(subbands, snapshots, choose_nside(subbands, self._bins), self._folder)
        frequencies_hz = np.array([subband.frequency_hz for subband in subbands])
        solver = deconvolve(operator, PowerLaw(frequencies_hz, np.ones(len(subbands))))
        return self._image(solver, grid, beam_deg)

    def _weights(self, view: SnapshotOperator, nside: int) -> NDArray[np.float64]:
        key = view.subband.key, view.subband.sidereal_bin(view.snapshot.time_s)
        return self._image_weights[key].values * usable(view, nside)

    def _image(self, solver: MapSolver, grid: SkyGrid, beam_deg: tuple[float, float, float]) -> NDArray:
        operator, fluxes = solver.operator, solver.fluxes()
        total = sum(operator.each(lambda view: self._weights(view, operator.nside).sum()))
        residual = np.zeros((grid.size, grid.size), np.float32)
        directions, apparent = [operator.directions.T], [np.zeros(len(fluxes))]

        def add(view: SnapshotOperator) -> None:
            weights, snapshot = self._weights(view, operator.nside) / total, view.snapshot
            fit, rest = view.fit_free(view.misfit(fluxes))
            uvw = grid.axes @ snapshot.icrs_to_enu.T @ view.subband.uvw
            residual[...] += visibilities_to_image(uvw, (weights * rest)[None], grid.size, grid.pixel)[0]
            apparent[0][view.up] += weights.sum() * view.response * fluxes[view.up]
            fit[: view.bright_up.sum(), 0] += snapshot.bright_flux[view.bright_up]
            centres, reach = view.free_enu @ snapshot.icrs_to_enu, solver.sources.resolution / 3
            offsets = np.divide(fit[:, 1:], fit[:, :1], out=np.zeros((len(fit), 2)), where=fit[:, :1] != 0)
            directions.append(
                centres + (offsets.clip(-reach, reach)[:, None] @ frames.tangent_axes(centres)[:, :2])[:, 0]
            )
            apparent.append(weights.sum() * fit[:, 0])

        operator.each(add)
        return residual + through_beam(np.concatenate(directions), np.concatenate(apparent), grid, beam_deg)


def through_beam(
    directions: NDArray, fluxes: NDArray, grid: SkyGrid, beam_deg: tuple[float, float, float]
) -> NDArray[np.float32]:
    """(size, size) sources at (source, 3) ICRS directions, each as a Gaussian whose peak is its flux."""
    import finufft

    major, minor = np.radians(beam_deg[:2]) / (_FWHM_PER_SIGMA * grid.pixel)  # in pixels
    finer = int(np.ceil(_BEAM_REACH / (np.pi * minor)))  # pixels that are too large only sample the image
    size = 2 * int(np.ceil(grid.size / 2 + _BEAM_REACH * major))
    places = grid.to_pixels(directions) - grid.size // 2
    shown = (np.abs(places) < size / 2).all(axis=1) & (fluxes != 0)
    columns, rows = np.ascontiguousarray(2 * np.pi / size * places[shown].T)
    strengths = fluxes[shown].astype(complex)
    modes = finufft.nufft2d1(
        rows,
        columns,
        strengths,
        (finer * size,) * 2,
        eps=1e-6,
        isign=-1,
        modeord=1,
        nthreads=1,
        upsampfac=1.25,
    )

    north = np.fft.fftfreq(finer * size, 1 / finer)[:, None]
    east, angle = -north.T, np.radians(beam_deg[2])
    along, across = east * np.sin(angle) + north * np.cos(angle), east * np.cos(angle) - north * np.sin(angle)
    modes *= (
        2 * np.pi * major * minor * np.exp(-2 * np.pi**2 * ((major * along) ** 2 + (minor * across) ** 2))
    )
    image = np.fft.ifft2(modes.reshape(finer, size, finer, size).sum(axis=(0, 2))).real
    return np.roll(image, grid.size // 2, axis=(0, 1))[: grid.size, : grid.size].astype(np.float32)
