"""Two-dimensional Fourier sums of samples in the uv plane, on a square of pixels.

A plane is P(y, x) = Re Σ V exp(2πi (u x − v y)), with x and y counted from pixel `size // 2`, and u ≥ 0 and v
in turns per pixel. FINUFFT spreads the samples onto a grid. The FFT skips the empty part of the grid and,
since the plane is real, half of the rest. Along an axis whose pixels are much finer than the fringes, it
makes coarse pixels, and matrix products interpolate them.
"""

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.frames import turns_to_phasors
from lofarfa.threads import Threads, runs

_OVERSAMPLING = 1.5
_MARGIN = 4  # grid cells kept free for the kernel's wings
_TILE_CELLS = 512  # across; past this, float32 cannot place a sample finely enough
_STRIP_CELLS = 2**18  # transformed at once, so that they stay in cache
_FEW_SAMPLES = 1000  # their errors do not average out, and a wider kernel costs them next to nothing
_KEPT_SAMPLES = 2**16  # a plan for more is not kept, since it holds on to them
_BLOCK = 24  # pixels that one matrix interpolates
_MOST_COARSE = 15  # coarse pixels to a block; with more, the longer FFT is cheaper
_TAPS, _KAISER_BETA = 8, 16.4  # a Kaiser–Bessel kernel that errs by 1e-5 at that oversampling
_PLANNING = threading.Lock()  # FINUFFT's plans swap the process's warning filters while they are made


class _Axis:
    """The FFT along one axis, which makes `count` pixels, `step` fine ones apart, from the `first`.

    If they are `coarse`, (plane, window, block) `matrices` take them to the fine ones, shifted.
    """

    def __init__(self, turns: NDArray, size: int, padding: float, shifts: NDArray | None) -> None:
        most = float(np.abs(turns).max())
        self.per_block = max(1, math.ceil(2 * _OVERSAMPLING * most * _BLOCK))
        self.coarse = shifts is not None or (self.per_block <= _MOST_COARSE and size > 6 * _BLOCK)
        step, self.first, self.count = 1.0, -(size // 2), size
        reach = padding * size / 2  # out to which the pixels are accurate
        if self.coarse:
            step, offsets = _BLOCK / self.per_block, [0.0] if shifts is None else shifts.tolist()
            starts = [(offset + self.first) / step for offset in offsets]
            self.first = math.floor(min(starts)) - (_TAPS // 2 - 1)
            window = math.ceil(max(starts) + (_BLOCK - 1) / step) + _TAPS // 2 - self.first
            self.matrices = _interpolation([start - self.first for start in starts], step, window)
            self.count = (size - 1) // _BLOCK * self.per_block + window
            reach = (reach + max(map(abs, offsets))) / step + _TAPS / 4
        self.length = _fft_length(max(int(2 * _OVERSAMPLING * reach), self.count, 32))
        self.cells = turns * (step * self.length)
        self.reach = max(int(most * step * self.length) + _MARGIN, 2 * _MARGIN)  # of the grid

    def taper(self) -> NDArray[np.float32]:
        """What the interpolation multiplies each sample by: the Fourier transform of its kernel."""
        angles = self.cells.astype(np.float32) * (math.pi * _TAPS / self.length)
        root = np.sqrt(_KAISER_BETA**2 - angles * angles)
        return np.exp(root - _KAISER_BETA) / root

    def windows(self, coarse: NDArray[np.float32], axis: int) -> NDArray[np.float32]:
        """(..., block, row, column) views of contiguous (..., row, column) pixels, cut along that axis."""
        shape, window = list(coarse.shape[-2:]), self.matrices.shape[1]
        n_blocks, shape[axis] = (shape[axis] - window) // self.per_block + 1, window
        strides = *coarse.strides[:-2], coarse.strides[axis] * self.per_block, *coarse.strides[-2:]
        return np.ndarray((*coarse.shape[:-2], n_blocks, *shape), np.float32, coarse, strides=strides)


class _Tile(NamedTuple):
    """A part of the grid, its samples, and their places in it as FINUFFT takes them."""

    v: slice
    u: slice
    samples: NDArray | None  # None for all
    points: tuple[NDArray, NDArray]


class PlaneTransform:
    """Sums over samples at (2, sample) `turns`, accurate out to `padding` times the size.

    With (2, plane) `shifts`, each plane is evaluated at x and y plus its own.
    """

    def __init__(
        self, turns: NDArray, size: int, padding: float, tolerance: float, shifts: NDArray | None = None
    ) -> None:
        self.size, self.tolerance = size, tolerance / 4 if turns.shape[1] < _FEW_SAMPLES else tolerance
        x, y = (_Axis(turns[n], size, padding, None if shifts is None else shifts[n]) for n in (0, 1))
        self.x, self.y = x, y
        self.shape = 2 * y.reach + 1, _MARGIN + max(x.reach + 1, 3 * _MARGIN)
        self.tiles = _tiles(y.cells + y.reach, x.cells + _MARGIN, self.shape)
        #: What the samples are to be multiplied by.
        self.boost = 1 / math.prod((axis.taper() for axis in (x, y) if axis.coarse), start=np.float32(1))
        #: One buffer of this shape holds a grid, then its transform along v, then its coarse pixels.
        self.room = max(self.shape[0], y.count), max(self.shape[1], y.coarse * -(-x.count // 2))
        self.cells = math.prod(self.room)

    def transform(
        self,
        samples: NDArray[np.complex64],
        mixing: NDArray | None,
        take: Callable[[slice, NDArray], None],
        threads: Threads,
    ) -> None:
        """The planes of (image, grid, sample) values, or their sums with (plane, grid) `mixing`.

        `take` gets them strip by strip: some rows, and their (image, plane, row, column) values, with
        `size` columns or a few more.
        """
        x, y, (n_images, n_grids) = self.x, self.y, samples.shape[:2]
        grids = np.zeros((n_images * n_grids, *self.room), np.complex64)
        flat = samples.reshape(len(grids), -1)
        threads.each(lambda part: self._spread(flat[part], grids[part]), threads.shares(len(grids)))
        columns = grids[..., _MARGIN : self.shape[1]]
        step = max(24, _STRIP_CELLS // (len(grids) * y.length) // 4 * 4)
        threads.each(lambda part: self._along_v(columns[..., part]), runs(columns.shape[-1], step))

        def finish(rows: slice) -> None:
            values = self._along_u(columns[:, rows]).reshape(n_images, n_grids, -1, x.count)
            take(rows, self._refine(values, rows))

        strips = runs(y.count, max(8, _STRIP_CELLS // (len(grids) * x.length) // 4 * 4))
        if not y.coarse:
            threads.each(finish, strips)
            return
        coarse = grids.view(np.float32)
        threads.each(lambda rows: self._along_u(columns[:, rows], coarse[:, rows, : x.count]), strips)
        n_planes = n_grids if mixing is None else len(mixing)

        def interpolate(rows: slice) -> None:
            first, last = rows.start // _BLOCK * y.per_block, (rows.stop - 1) // _BLOCK * y.per_block
            own: NDArray = coarse[:, first : last + y.matrices.shape[1]].reshape(n_images, n_grids, -1)
            own = (own.copy() if mixing is None else mixing @ own).reshape(
                n_images, n_planes, -1, coarse.shape[-1]
            )
            tall = y.matrices.mT[:, None] @ y.windows(own, -2)[..., : x.count]
            take(rows, self._refine(tall.reshape(n_images, n_planes, -1, x.count), rows))

        blocks = max(2, _STRIP_CELLS // (n_images * n_planes * self.size * _BLOCK))
        threads.each(interpolate, runs(self.size, blocks * _BLOCK))

    def _spread(self, samples: NDArray, grids: NDArray) -> None:
        """Add (grid, sample) values to (grid, v, u)."""
        for tile in self.tiles:
            own = grids[:, tile.v, tile.u]
            made = _spreader if len(tile.points[0]) <= _KEPT_SAMPLES else _spreader.__wrapped__
            spread = made(own.shape, self.tolerance, threading.get_ident())
            own += spread(
                tile.points, samples if tile.samples is None else samples.take(tile.samples, axis=1)
            )
        grids = grids[:, : self.shape[0]]
        grids[..., _MARGIN : 2 * _MARGIN + 1] += grids[:, ::-1, _MARGIN::-1].conj()  # the wings at u < 0

    def _along_v(self, columns: NDArray) -> None:
        """Turn (grid, v, u) into (grid, row, u), in place."""
        length, reach, count = self.y.length, self.y.reach, self.y.count
        ramp, correction = _corrections(self.y.first, count, length, self.tolerance)
        padded: NDArray = np.zeros((len(columns), length, columns.shape[-1]), np.complex64)
        np.multiply(
            columns[:, reach : 2 * reach + 1], ramp[: reach + 1, None].conj(), out=padded[:, : reach + 1]
        )
        padded[:, -reach:] += columns[:, :reach] * ramp[reach:0:-1, None]
        np.fft.fft(padded, axis=1, norm="forward", out=padded)
        rows = padded[:, :count].view(np.float32)
        np.multiply(rows, correction[:, None] / 2, out=columns[:, :count].view(np.float32))

    def _along_u(self, columns: NDArray, out: NDArray | None = None) -> NDArray[np.float32]:
        """The real FFT of (..., u). Wings past the Nyquist frequency fold back."""
        length, half, n_u = self.x.length, self.x.length // 2, columns.shape[-1]
        ramp, correction = _corrections(self.x.first, self.x.count, length, self.tolerance)
        padded = np.zeros((*columns.shape[:-1], max(n_u, half + 1)), np.complex64)
        np.multiply(columns, ramp[:n_u], out=padded[..., :n_u])
        if n_u > half:
            padded[..., length - n_u + 1 : half + 1] += padded[..., : half - 1 : -1].conj()
        return np.multiply(np.fft.irfft(padded[..., : half + 1])[..., : self.x.count], correction, out=out)

    def _refine(self, values: NDArray[np.float32], rows: slice) -> NDArray[np.float32]:
        """The fine columns of (image, plane, row, column) values, which start with those rows."""
        height = rows.stop - rows.start
        if not self.x.coarse:
            return values[:, :, :height]
        windows = self.x.windows(values, -1)[..., :height, :]
        fine = np.empty((*values.shape[:2], height, windows.shape[2], _BLOCK), np.float32)
        np.matmul(windows, self.x.matrices[:, None], out=fine.swapaxes(2, 3))
        return fine.reshape(*fine.shape[:3], -1)


def _interpolation(starts: list[float], step: float, window: int) -> NDArray[np.float32]:
    """(plane, coarse, fine) weights for a block whose first pixel lies at each plane's start."""
    distances = np.arange(window)[:, None] - np.arange(_BLOCK) / step
    angles = distances.astype(np.float32).ravel() - np.array(starts, np.float32)[:, None]
    angles *= 2 * _KAISER_BETA / _TAPS
    squares = _KAISER_BETA**2 - angles * angles
    root = np.sqrt(np.maximum(squares, 1))
    # The asymptotic series of the Bessel function I₀, which is good wherever the kernel counts.
    bessel = np.exp(root - _KAISER_BETA + 0.125 / (root - 0.519)) / np.sqrt(root * (np.pi * _TAPS**2 / 2))
    bessel[squares < 0] = 0
    return bessel.reshape(len(starts), window, _BLOCK)


@lru_cache(maxsize=32)
def _corrections(first: int, count: int, length: int, tolerance: float) -> tuple[NDArray, NDArray]:
    """The ramp over cells that starts an FFT at that pixel, and what each pixel is then multiplied by."""
    pixels = np.abs(first + np.arange(count)) / length
    distances, weights = _spreading_kernel(tolerance)
    response = np.cos(2 * np.pi * np.minimum(pixels, 0.5)[:, None] * distances) @ weights
    return turns_to_phasors(first / length * np.arange(length)), (length / response).astype(np.float32)


def _tiles(v: NDArray, u: NDArray, shape: tuple[int, int]) -> list[_Tile]:
    """Those that hold samples, of a grid with samples at these cells."""

    def tile(samples: NDArray | None, *corner: int) -> _Tile:
        spans = [
            slice(max(0, min(start - _MARGIN, end - 4 * _MARGIN)), min(end, start + side + _MARGIN))
            for start, end in zip(corner, shape, strict=True)
        ]
        along_v, along_u = (
            ((cells - (span.start + span.stop) / 2) * (2 * np.pi / (span.stop - span.start)))
            for cells, span in zip(
                (v, u) if samples is None else (v[samples], u[samples]), spans, strict=True
            )
        )
        return _Tile(spans[0], spans[1], samples, (along_v.astype(np.float32), along_u.astype(np.float32)))

    if (side := max(shape)) <= _TILE_CELLS:
        return [tile(None, 0, 0)]
    side = _TILE_CELLS // 2
    across = shape[1] // side + 1
    numbers = (v * (1 / side)).astype(np.uint16) * across + (u * (1 / side)).astype(np.uint16)
    members = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    return [
        tile(samples, number // across * side, number % across * side)
        for number, samples in enumerate(members)
        if len(samples)
    ]


def finufft_plan(
    kind: int, shape: tuple[int, ...], tolerance: float, oversampling: float, **options: int
) -> Any:
    """A plan of one thread, in single precision, for grids of that (grid, v, u) shape."""
    import finufft

    with _PLANNING:
        return finufft.Plan(
            kind,
            shape[1:],
            n_trans=shape[0],
            eps=tolerance,
            dtype=np.complex64,
            nthreads=1,
            upsampfac=oversampling,
            allow_tol_too_small=1,
            showwarn=0,
            **options,
        )


class _Spreader:
    """Spreads (grid, sample) values. For a station, placing the points costs nearly as much."""

    def __init__(self, shape: tuple[int, ...], tolerance: float) -> None:
        # A kernel made for a little less oversampling is as wide, and errs half as much at the image's edge.
        self.plan = finufft_plan(
            1, shape, 1.5 * tolerance, 0.98 * _OVERSAMPLING, spreadinterponly=1, spread_sort=0
        )
        self.points: tuple[NDArray, ...] = ()

    def __call__(self, points: tuple[NDArray, NDArray], samples: NDArray) -> NDArray[np.complex64]:
        if points is not self.points:
            self.plan.setpts(*points)
            self.points = points
        return self.plan.execute(samples)


@lru_cache(maxsize=32)
def _spreader(shape: tuple[int, ...], tolerance: float, thread: int) -> _Spreader:
    """A plan holds its points, so each thread has its own."""
    return _Spreader(shape, tolerance)


@lru_cache
def _spreading_kernel(tolerance: float) -> tuple[NDArray, NDArray]:
    """Distances in cells, and weights that integrate the kernel over them, from spreading single samples."""
    width, probes = 32, 8
    offsets = (np.arange(probes) + 0.5) / probes
    points = (offsets * 2 * np.pi / width).astype(np.float32)
    spread = _Spreader((probes, width, width), tolerance)
    profiles = spread((points, points), np.eye(probes, dtype=np.complex64)).real.sum(axis=2, dtype=np.float64)
    distance = np.arange(width) - width // 2 - offsets[:, None]
    return distance[profiles != 0], profiles[profiles != 0] / np.sqrt(profiles.sum() * probes)


@lru_cache
def _fft_length(least: int) -> int:
    """The smallest even product of 2, 3 and 5 that is at least `least`."""
    products = (2**a * 3**b * 5**c for a in range(1, 15) for b in range(6) for c in range(4))
    return min(product for product in products if product >= least)
