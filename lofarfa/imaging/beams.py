"""The element beam of an image, and taking its leakage out of Q, U and V.

An image is a weighted mean over times and subbands, so its beam is the same mean of their Mueller matrices.
That is smooth in the angle from the centre, and is interpolated between nodes that are even in that angle.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.images import BeamCells, SkyImages
from lofarfa.sky import frames
from lofarfa.sky.beam import power_beam
from lofarfa.sky.block import feeds
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.nufft import pixel_offsets
from lofarfa.sky.stokes import LOWEST_CORRECTED, mueller

_CELL_S = 600.0  # in which the sky turns by 2.5°
_CELL_LOG_HZ = 0.08
_NODES = 45  # across: 4° apart over the whole sky
_MOST_PIXELS = 512  # across; a larger image's beam is enlarged from this
_RIDGE = 1e-4  # bounds the inverse of a beam that is singular, as at the horizon


def beam_cells(times_s: NDArray, hz: float, weights: Sequence[float]) -> BeamCells:
    cells: BeamCells = {}
    for time_s, weight in zip(times_s.tolist(), weights, strict=True):
        cell = round(time_s / _CELL_S), round(np.log(hz) / _CELL_LOG_HZ)
        cells[cell] = cells.get(cell, 0) + weight * np.array([1, hz, time_s])
    return cells


def _lmn(offsets: NDArray) -> NDArray:
    """(3, row, column) of pixels at these offsets, with n = 0 off the sky."""
    east, north = np.meshgrid(-offsets, offsets)
    return np.stack([east, north, np.sqrt((1 - east**2 - north**2).clip(0))])


class _Nodes:
    """Directions `lmn` (3, node) across a grid, and bilinear interpolation from them to its pixels."""

    def __init__(self, size: int, pixel: float) -> None:
        self.offsets = offsets = pixel_offsets(size, pixel)
        steps = np.linspace(offsets[0], offsets[-1], min(size, _MOST_PIXELS), dtype=np.float32)
        places = np.linspace(0, len(steps) - 1, size)
        below = places.astype(int).clip(max=len(steps) - 2)
        self.enlarge = (below, (places - below).astype(np.float32)[:, None]) if size > len(steps) else None
        east, north, n = _lmn(steps)
        sines = np.hypot(east, north)
        angles = np.stack([east, north]) * (np.arctan2(sines, n) / sines.clip(np.finfo(np.float32).tiny))
        reach = float(np.abs(angles).max())
        places = ((angles / reach + 1) * ((_NODES - 1) / 2)).astype(np.float32)
        corners = np.floor(places).clip(0, _NODES - 2)
        self.index, self.shares = (corners[0] * _NODES + corners[1]).astype(np.intp), places - corners
        nodes = reach * (np.indices((_NODES, _NODES)).reshape(2, -1) * (2 / (_NODES - 1)) - 1)
        self.lmn = np.vstack([nodes * np.sinc(np.hypot(*nodes) / np.pi), np.cos(np.hypot(*nodes))])

    def to_pixels(self, values: NDArray) -> NDArray[np.float32]:
        """(size, size) of (node,)."""
        a, b, c, d = (
            values[step:].astype(np.float32).take(self.index) for step in (0, 1, _NODES, _NODES + 1)
        )
        low, high = a + (b - a) * self.shares[1], c + (d - c) * self.shares[1]
        plane = low + (high - low) * self.shares[0]
        if self.enlarge:
            below, shares = self.enlarge
            for _ in range(2):
                lines = np.ascontiguousarray(plane.T)
                plane = np.diff(lines, axis=0)[below]
                plane *= shares
                plane += lines[below]
        return plane


_nodes = lru_cache(maxsize=2)(_Nodes)


def finished(images: SkyImages, epoch: Epoch, *, with_beam: bool) -> SkyImages:
    """With four products turned into apparent I, Q, U and V, and with the beam of Stokes I if that is wanted.

    Apparent means that a source's four are all its true ones times that beam.
    """
    polarised = images.planes.shape[1] > 1
    if epoch.feed_mueller is not None:
        inverse = np.linalg.inv(epoch.feed_mueller).astype(np.float32)
        return (
            replace(images, planes=np.einsum("sp,ipyx->isyx", inverse, images.planes))
            if polarised
            else images
        )
    if not (polarised or with_beam):
        return images
    grid, nodes, response = (
        images.grid,
        _nodes(images.grid.size, images.grid.pixel),
        mueller if polarised else power_beam,
    )
    mean: NDArray = np.zeros(())
    for weight, hz, time_s in images.cells.values():
        enu = nodes.lmn.T @ (grid.axes @ images.array.icrs_to_enu(time_s / weight).T)
        mean = mean + response(images.array, enu, hz / weight) * (weight / images.weight)
    hands = feeds([images.lone_hand])[0] if images.lone_hand else [0, 1]
    gains = (mean[..., 0] if polarised else mean)[:, hands].mean(axis=-1)
    beam = np.where(np.isnan(images.planes[0, 0]), np.nan, nodes.to_pixels(gains))
    if not polarised:
        return replace(images, beam=beam)
    return replace(
        images,
        planes=_in_stokes(images, mean / gains.clip(np.finfo(float).tiny)[:, None, None], nodes),
        beam=beam,
    )


def _in_stokes(images: SkyImages, mueller: NDArray, nodes: _Nodes) -> NDArray[np.float32]:
    """The planes through the inverse of (node, 4, 4) matrices. Low down, I is the mean of XX and YY.

    North turns abruptly at the pole, so Q and U are interpolated in a frame that is smooth across the grid.
    """
    grid = images.grid
    inverse = np.linalg.solve(mueller.mT @ mueller + _RIDGE * np.eye(4), mueller.mT)
    turned = (inverse[:, 1] + 1j * inverse[:, 2]) * _north(
        grid, nodes.lmn, frames.icrs_to_itrf(images.time_s)[2]
    )[:, None]
    inverse[:, 1], inverse[:, 2] = turned.real, turned.imag
    planes = np.zeros_like(images.planes)
    for stokes, product in np.ndindex(4, 4):
        planes[:, stokes] += nodes.to_pixels(inverse[:, stokes, product]) * images.planes[:, product]
    north = _north(grid, _lmn(nodes.offsets.astype(np.float32)), np.array([0, 0, 1.0]))
    linear = (planes[:, 1] + 1j * planes[:, 2]) * north.conj()
    planes[:, 1], planes[:, 2] = linear.real, linear.imag
    low = too_low(images)
    planes[:, 0, low], planes[:, 1:, low] = images.planes[:, :2, low].mean(axis=1), np.nan
    return planes


def _north(grid: SkyGrid, lmn: NDArray, pole: NDArray) -> NDArray:
    """exp(2iχ) at (3, ...) directions, for the angle χ from the grid's m axis, carried there, to a pole."""
    east, north, n = own = (grid.axes @ pole).astype(lmn.dtype)
    pull = (np.tensordot(own, lmn, 1) + n) / (1 + lmn[2])
    return np.sign(north - lmn[1] * pull + 1j * (east - lmn[0] * pull)) ** 2


def too_low(images: SkyImages) -> NDArray[np.bool_]:
    """(size, size) where the beam is too weak and too uncertain to be divided out, at the middle time."""
    grid = images.grid
    zenith = (grid.axes @ images.array.icrs_to_enu(images.time_s)[2]).astype(np.float32)
    return (
        np.tensordot(zenith, _lmn(pixel_offsets(grid.size, grid.pixel).astype(np.float32)), 1)
        < LOWEST_CORRECTED
    )
