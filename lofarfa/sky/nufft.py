"""The Fourier sum of visibilities over a sky grid, by a non-uniform FFT that keeps the w term.

At one value of n the sum is a plane transform. The image is interpolated, at each pixel's own n, between
planes at Chebyshev nodes; a nearly flat array needs only two or three. The part of w that is linear in u and
v, which is all of it for a flat array on a slope, merely shifts each plane. So only the rest of w decides how
often the visibilities are spread onto the uv grid.

The set-up calls no BLAS on long vectors, since BLAS's threads would then spin on the cores that ours need.
"""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky.frames import turns_to_phasors
from lofarfa.sky.planes import PlaneTransform
from lofarfa.threads import Threads, available_threads, runs

MAX_W_PLANES = 400
_TOLERANCE = 3e-5  # of the kernel, and again of the interpolation in n: together below 1e-4 of the peak
_MOST_SHIFTED, _MOST_SHIFT = 40, 0.15  # planes, and a share of the image; more would cost, not save
_BATCH_CELLS = 2**24  # grid cells held at once
_GROUP_CELLS = 2**17  # small images are made together, up to this many grid cells
_KEPT_TERMS = 2**23  # pixels of all planes, up to which their weights are kept for the next image
_THREAD_PIXELS = 2**19  # of planes: about a millisecond of work, which repays a thread
_SAMPLE_PIXELS = 10  # a sample costs as much to spread as this many pixels to transform
_SHIFT_PIXELS = 2**15  # and setting up shifts, as much as this many
_LARGEST_VALUE = 1e15  # leaves room in single precision for the sums on the way
_LATTICE = 2.0**-23  # depths are whole multiples of this and nodes lie halfway, so that none are equal


def pixel_offsets(size: int, pixel: float) -> NDArray[np.float64]:
    """Direction cosine m of each row. The l of each column is its negative: east is left."""
    return (np.arange(size) - size // 2) * pixel


def visibilities_to_image(
    uvw: NDArray,
    values: NDArray,
    size: int,
    pixel: float,
    *,
    phased: bool = False,
    tolerance: float = _TOLERANCE,
) -> NDArray[np.float32]:
    """Evaluate I(l, m) = Re Σ V exp(−2πi (u l + v m + w (n − n₀))), with n₀ = 1 if `phased`, else 0.

    Large jobs use the threads of `lofarfa.threads`, on which the result does not depend.

    Parameters
    ----------
    uvw : (3, baseline), in wavelengths
    values : (image, baseline), finite
    size, pixel : the grid of `pixel_offsets`
    tolerance : errors stay below about three times this, as a fraction of the peak

    Returns
    -------
    (image, size, size), NaN where l² + m² > 1
    """
    return Imager(uvw, size, pixel, phased, tolerance).image(values)


class Imager:
    """`visibilities_to_image` for baselines that are imaged more than once."""

    def __init__(
        self, uvw: NDArray, size: int, pixel: float, phased: bool = False, tolerance: float = _TOLERANCE
    ) -> None:
        turns = uvw[:2] * pixel
        turns -= np.rint(turns)  # baselines too long for the pixels alias, as they do in the sum
        flip = np.copysign(1.0, turns[0])
        turns *= flip
        w = uvw[2] * flip
        slopes = _slopes(turns, w)
        self._baselines = _Baselines(
            turns, flip.astype(np.float32), w, slopes, w - slopes[0] * turns[0] - slopes[1] * turns[1]
        )
        self._field = _Field(size, pixel, phased, tolerance)
        self._stacks: dict[tuple[int, ...], _WStack] = {}

    def image(self, values: NDArray) -> NDArray[np.float32]:
        values, baselines, field = values.astype(np.complex64, copy=False), self._baselines, self._field
        shares, radians = np.abs(values), 2 * np.pi * field.half
        largest = shares.max(axis=1, keepdims=True, initial=np.finfo(np.float32).tiny)
        if largest.max() > _LARGEST_VALUE:
            return self.image(values / largest) * largest[..., None]
        shares = np.square(shares / largest)
        shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1)  # of Σ |V|², by image
        n_planes = plane_count(radians * baselines.w, shares, field.tolerance)
        may_shift = _shifts_pay(n_planes - 1, baselines, field)
        n_spread = plane_count(radians * baselines.rest, shares, field.tolerance) if may_shift else n_planes
        counts = n_planes, n_spread
        if counts not in self._stacks:
            self._stacks[counts] = _WStack(baselines, field, *counts)
        stack, cells = self._stacks[counts], counts[0] * self._stacks[counts].transform.cells

        images = np.empty((len(values), field.size, field.size), np.float32)
        groups = runs(len(values), _GROUP_CELLS // cells)
        work = counts[0] * images.size + stack.n_spread * values.size * _SAMPLE_PIXELS
        with available_threads(work // _THREAD_PIXELS) as threads:
            # Threads take whole images if there are enough, and if that takes little memory.
            whole = len(groups) >= 2 * threads.count and cells * threads.count < _BATCH_CELLS
            across, within = (threads, Threads()) if whole else (Threads(), threads)
            across.each(lambda own: stack.image(values[own], images[own], within), groups)
        return images


class _Baselines(NamedTuple):
    """With u ≥ 0, for which `flip` is −1 where they were reversed. w = slopes · turns + rest."""

    turns: NDArray[np.float64]  # u and v, per pixel
    flip: NDArray[np.float32]
    w: NDArray[np.float64]
    slopes: NDArray[np.float64]
    rest: NDArray[np.float64]


class _Field(NamedTuple):
    size: int
    pixel: float
    phased: bool
    tolerance: float

    @property
    def half(self) -> float:
        """Half the range of n."""
        return (1 - _depth(self.size, self.pixel)[0]) / 2

    def depths(self, count: int) -> NDArray[np.float64]:
        """n − n₀ of that many planes."""
        return (1 - self.phased - self.half) + self.half * _nodes(count)[0].astype(float)


def _shifts_pay(n_saved: int, baselines: _Baselines, field: _Field) -> bool:
    return n_saved * (field.size**2 + len(baselines.w) * _SAMPLE_PIXELS) > _SHIFT_PIXELS


class _WStack:
    """The sum of `n_planes`. If it pays, they are shifted mixtures of `n_spread` for the rest of w."""

    def __init__(self, baselines: _Baselines, field: _Field, n_planes: int, n_spread: int) -> None:
        if n_planes > MAX_W_PLANES:
            raise InputError(
                "the baselines are too far from flat for so wide an image: give a smaller --field"
            )
        padding = 1.15 if field.half < 0.5 else 1  # errors peak in the corners, if those are on the sky
        transform = partial(PlaneTransform, baselines.turns, field.size, padding, field.tolerance)
        shifts = (baselines.slopes * [-1, 1])[:, None] * field.depths(n_planes)
        shifted = _shifts_pay(n_planes - n_spread, baselines, field) and n_planes <= _MOST_SHIFTED
        shifted = shifted and np.abs(shifts).max() < _MOST_SHIFT * field.size
        self.transform = transform(shifts if shifted else None)
        self.batch = _BATCH_CELLS // max(self.transform.cells, len(baselines.w))
        if shifted and n_spread > self.batch:  # a mixture needs all its planes at once
            shifted, self.transform = False, transform()

        self.field, self.flip, self.n_planes = field, baselines.flip, n_planes
        self.w, self.n_spread = (baselines.rest, n_spread) if shifted else (baselines.w, n_planes)
        self.mixing = _between_nodes(n_spread, n_planes) if shifted else None
        self.first_screens = self._screens(slice(max(1, self.batch)))

    def _screens(self, nodes: slice) -> NDArray[np.complex64]:
        """(node, baseline) factors of the samples."""
        screens = turns_to_phasors(-self.field.depths(self.n_spread)[nodes, None] * self.w)
        screens *= self.transform.boost
        return screens

    def image(self, values: NDArray, images: NDArray, threads: Threads) -> None:
        """Fill (image, size, size) from (image, baseline) values."""
        samples = values[:, None].copy()
        samples.imag *= self.flip
        for nodes in runs(self.n_spread, self.batch):
            screens = self._screens(nodes) if nodes.start else self.first_screens
            add = partial(self._add, images, nodes if self.mixing is None else slice(0, self.n_planes))
            self.transform.transform(samples * screens, self.mixing, add, threads)

    def _add(self, images: NDArray, nodes: slice, rows: slice, planes: NDArray) -> None:
        """The barycentric formula: Σ t P / Σ t over all planes P, with the terms t of `_terms`."""
        size, pixel = self.field[:2]
        strip = rows.start, rows.stop, planes.shape[-1]
        strip_terms = _strip_terms if self.n_planes * size**2 <= _KEPT_TERMS else _strip_terms.__wrapped__
        terms, total = strip_terms(size, pixel, *strip, self.n_planes, nodes.start, nodes.stop)
        planes *= terms
        sums = planes[:, 0]
        for plane in range(1, len(terms)):
            sums += planes[:, plane]
        sums = sums[..., :size]
        if nodes.start:
            sums += images[:, rows]
        np.divide(sums, total, out=images[:, rows])


def plane_count(reaches: NDArray, shares: NDArray, tolerance: float) -> int:
    """How many Chebyshev nodes give exp(i·reach·x) on [−1, 1] to that r.m.s. error over the baselines.

    The mean is weighted by each row of (row, baseline) `shares`. With k nodes the error is 2 |J_k(reach)|,
    which is less than 2 (reach / 2)^k / k!.
    """
    most = float(np.abs(reaches).max())
    enough = int(most + 4 * most ** (1 / 3) + 3)
    if most < tolerance or enough > 50:
        return 1 if most < tolerance else enough
    squares = np.square(reaches / most, dtype=np.float32)
    moments = squares
    for count in range(1, enough):
        mean = max(np.einsum("ib,b->i", shares, moments).tolist())
        if 2 * math.sqrt(mean) * (most / 2) ** count / math.factorial(count) < tolerance:
            return count
        moments = moments * squares
    return enough


def _slopes(turns: NDArray, w: NDArray) -> NDArray[np.float64]:
    """The least-squares fit of w by (2, baseline) turns, which may all lie along a line."""
    (uu, uv), (_, vv) = np.einsum("ib,jb->ij", turns, turns).tolist()
    ridge = 1e-9 * (uu + vv) or 1.0
    uu, vv = uu + ridge, vv + ridge
    return np.array([[vv, -uv], [-uv, uu]]) @ np.einsum("ib,b->i", turns, w) / (uu * vv - uv**2)


@lru_cache(maxsize=4)
def _depth(size: int, pixel: float) -> tuple[float, NDArray[np.float32]]:
    """The least n on the grid, and each pixel's n mapped to [−1, 1] (NaN off the sky)."""
    squares = pixel_offsets(size, pixel) ** 2
    n_low = float(np.sqrt(max(0.0, 1 - 2 * squares.max())))
    quadrant = squares[: size // 2 + 1]
    with np.errstate(invalid="ignore", divide="ignore"):
        n = np.sqrt(1 - quadrant[:, None] - quadrant)
        x = np.rint((2 * (n - n_low) / (1 - n_low) - 1) / _LATTICE) * _LATTICE
    return n_low, np.pad(x.astype(np.float32), (0, size - len(quadrant)), "reflect")


@lru_cache
def _nodes(count: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Chebyshev nodes, and their barycentric weights."""
    angles = np.pi * (np.arange(count) + 0.5) / count
    nodes = (np.floor(np.cos(angles) / _LATTICE) + 0.5) * _LATTICE
    return nodes.astype(np.float32), (np.sin(angles) * (-1) ** np.arange(count)).astype(np.float32)


def _terms(x: NDArray, count: int, chosen: slice = slice(None)) -> NDArray[np.float32]:
    """(node, row, column) weight / (x − node), for some of that many nodes."""
    nodes, weights = (part[chosen, None, None] for part in _nodes(count))
    terms = x - nodes
    return np.divide(weights, terms, out=terms)


@lru_cache(maxsize=32)
def _strip_terms(
    size: int, pixel: float, top: int, bottom: int, width: int, count: int, first: int, stop: int
) -> tuple[NDArray[np.float32], NDArray[np.float32] | float]:
    """`_terms` of some rows and nodes. With the last nodes comes the sum over all, and with others 1."""
    x = np.zeros((bottom - top, width), np.float32)
    x[:, :size] = _depth(size, pixel)[1][top:bottom]
    terms = _terms(x, count, slice(first, stop))
    return terms, (_terms(x, count) if first else terms).sum(axis=0)[:, :size] if stop == count else 1.0


@lru_cache
def _between_nodes(few: int, many: int) -> NDArray[np.float32]:
    """(many, few) interpolation from one set of nodes to another."""
    terms = _terms(_nodes(many)[0][None] + np.float32(_LATTICE / 2), few)[:, 0]
    return np.ascontiguousarray((terms / terms.sum(axis=0)).T)
