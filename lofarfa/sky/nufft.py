"""The Fourier sum of visibilities over a sky grid, by a non-uniform FFT that keeps the w term.

The factor exp(−2πi w n) is expanded in Chebyshev polynomials of n. Each term is then a plane
transform, and a nearly flat array needs only two or three. FINUFFT spreads the samples; the FFT
skips the empty part of the uv grid and, since the image is real, half of the rest.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky.frames import turns_to_phasors

MAX_W_TERMS = 400
_TOLERANCE = 3e-5  # of the kernel, and again of the w expansion: together below 1e-4 of the peak
_OVERSAMPLING = 1.5
_MARGIN = 6  # grid cells kept free for the kernel's wings
_SINGLE_PRECISION_CELLS = 640  # past this, float32 cannot place a sample finely enough
_BATCH_CELLS = 2**23  # grid cells held at once
_STRIP_CELLS = 2**17  # pixels finished at once, so that they stay in cache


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
    n_low, chebyshev_x = _depth(size, pixel)
    padding = _OVERSAMPLING * (1.15 if n_low else 1)  # errors peak in the corners, if those are on the sky
    length = _fft_length(max(int(padding * size), 32))
    cells = uvw[:2] * (pixel * length)
    if np.abs(cells).max() > length / 2:  # baselines too long for the pixels alias, as they do in the sum
        cells -= length * np.rint(cells / length)
    flip = np.copysign(1.0, cells[0])
    cells *= flip
    w = uvw[2] * flip

    scales = np.abs(values).max(axis=1, keepdims=True)
    scales[scales == 0] = 1
    centred = (values * (1 / scales)).astype(np.complex64)
    centred.imag *= flip.astype(np.float32)
    centred *= turns_to_phasors(w * (phased - (1 + n_low) / 2))
    terms = _w_terms(np.pi * (1 - n_low) * w, centred, tolerance)

    transform = _PlaneTransform(cells, size, length, tolerance)
    batch = max(1, _BATCH_CELLS // (transform.shape[0] * length))
    strip = max(16, _STRIP_CELLS // (min(batch, len(terms)) * length))
    images = np.empty((len(values), size, size), np.float32)
    carried = np.empty((2, size, size), np.float32) if batch < len(terms) else None
    for image, samples, scale in zip(images, centred, scales, strict=True):
        correction = transform.correction * scale.astype(np.float32)
        for stop in range(len(terms), 0, -batch):
            start = max(0, stop - batch)
            columns = transform.along_v(terms[start:stop] * samples)
            for rows in (slice(first, first + strip) for first in range(0, size, strip)):
                earlier = [] if carried is None or stop == len(terms) else list(carried[:, rows])
                sums = _clenshaw(transform.along_u(columns[..., rows]), start, chebyshev_x[rows], earlier)
                if start == 0:
                    np.multiply(sums[-1], correction, out=image[rows])
                elif carried is not None:
                    carried[:, rows] = sums if len(sums) == 2 else [0 * sums[0], sums[0]]
        if len(terms) == 1:
            image[np.isnan(chebyshev_x)] = np.nan
    return images


def _clenshaw(planes: NDArray, first_order: int, x: NDArray, earlier: list[NDArray]) -> list[NDArray]:
    """Carry a Chebyshev sum down through some terms. Takes and returns its last two values."""
    twice_x = x + x
    for order in reversed(range(first_order, first_order + len(planes))):
        plane = planes[order - first_order]
        if earlier:
            plane = plane + earlier[-1] * (twice_x if order else x)
        if len(earlier) == 2:
            plane -= earlier[0]
        earlier = [*earlier[-1:], plane]
    return earlier


@lru_cache(maxsize=4)
def _depth(size: int, pixel: float) -> tuple[float, NDArray[np.float32]]:
    """The least n on the grid, and each pixel's n mapped to [−1, 1] (NaN off the sky)."""
    squares = pixel_offsets(size, pixel) ** 2
    n_low = float(np.sqrt(max(0.0, 1 - 2 * squares.max())))
    with np.errstate(invalid="ignore", divide="ignore"):
        n = np.sqrt(1 - squares[:, None] - squares)
        return n_low, (2 * (n - n_low) / (1 - n_low) - 1).astype(np.float32)


def _w_terms(z: NDArray, values: NDArray, tolerance: float) -> NDArray[np.complex64]:
    """The (term, baseline) Chebyshev coefficients of exp(−i z x) that matter to these values."""
    reach = float(np.abs(z).max(initial=0))
    count = int(reach + 3.5 * reach ** (1 / 3) + 3)
    if count > MAX_W_TERMS:
        raise InputError("the baselines are too far from flat for so wide an image: give a smaller --field")
    nodes, to_coefficients, factors = _chebyshev(count)
    # The real part is even in x and the imaginary part odd, so their sum yields both sets of coefficients.
    angle = nodes * z.astype(np.float32)
    angle += np.float32(np.pi / 4)
    real = to_coefficients @ np.cos(angle, out=angle)
    power = values.real**2 + values.imag**2
    matters = (real**2 @ power.T > tolerance**2 * power.sum(axis=1)).any(axis=1)
    count = int(np.flatnonzero(matters).max(initial=0)) + 1
    return real[:count] * factors[:count]


@lru_cache
def _chebyshev(count: int) -> tuple[NDArray, NDArray, NDArray]:
    """The nodes, the map from values over √2 there to coefficients, and 1 or i for even and odd terms."""
    orders = np.arange(count)[:, None]
    angles = np.pi * (orders + 0.5) / count
    to_coefficients = np.cos(orders * angles.T) * np.where(orders, 2, 1) * (np.sqrt(2) / count)
    factors = np.where(orders % 2, 1j, 1)
    return np.cos(angles).astype(np.float32), to_coefficients.astype(np.float32), factors.astype(np.complex64)


class _PlaneTransform:
    """Sums over samples at `cells` (u ≥ 0, v) of a grid whose FFT has the given `length`."""

    def __init__(self, cells: NDArray, size: int, length: int, tolerance: float) -> None:
        self.size, self.length, self.tolerance = size, length, tolerance
        reach_u, reach_v = (np.abs(cells).max(axis=1, initial=0) / 2).astype(int) * 2 + 2
        self.shape = (int(reach_u) + 2 * _MARGIN, min(length, 2 * int(reach_v + _MARGIN)))
        self.dtype = np.dtype(np.complex64 if max(self.shape) <= _SINGLE_PRECISION_CELLS else np.complex128)
        real = self.dtype.char.lower()
        self.points = (
            ((cells[0] + _MARGIN) * (2 * np.pi / self.shape[0]) - np.pi).astype(real),
            (cells[1] * (2 * np.pi / self.shape[1])).astype(real),
        )
        self.correction = _kernel_correction(size, length, self.dtype, tolerance)
        self.plans: dict[int, Any] = {}

    def along_v(self, samples: NDArray) -> NDArray:
        """Spread (plane, baseline) samples and transform the grid's columns: (plane, u, image row)."""
        count, size, length, half = len(samples), self.size, self.length, self.length // 2
        if count not in self.plans:
            self.plans[count] = _spreader(self.shape, count, self.dtype, self.points, self.tolerance)
        n_u, n_v = self.shape
        spread = self.plans[count].execute(samples.astype(self.dtype, copy=False)).reshape(count, n_u, n_v)

        # Fold the wings that spill past u = 0 and past the Nyquist column back into the half plane.
        mirror = -np.arange(n_v)
        spread[:, _MARGIN : 2 * _MARGIN + 1] += spread[:, _MARGIN::-1, mirror].conj()
        spread = spread[:, _MARGIN:]
        if (spill := spread.shape[1] - half) > 0:
            spread[:, half - spill + 1 : half + 1] += spread[:, : half - 1 : -1, mirror].conj()
            spread = spread[:, : half + 1]
        spread[:, 1::2] *= -1  # moves l = 0 to the middle of each row

        padded: NDArray = np.zeros((*spread.shape[:2], length), np.complex64)
        padded[..., : n_v // 2] = spread[..., n_v // 2 :]
        padded[..., length - n_v // 2 :] = spread[..., : n_v // 2]
        np.fft.fft(padded, norm="forward", out=padded)
        columns = np.concatenate(
            [padded[..., length - size // 2 :], padded[..., : size - size // 2]], axis=-1
        )
        columns *= (self.correction * np.float32(length * half)).astype(np.complex64)
        return columns

    def along_u(self, columns: NDArray) -> NDArray:
        """Finish some image rows: (plane, row, size), still to be multiplied by `correction`."""
        count, n_u, n_rows = columns.shape
        half_plane = np.zeros((count, n_rows, self.length // 2 + 1), np.complex64)
        half_plane[..., :n_u] = columns.swapaxes(1, 2)
        first = self.length // 2 - self.size // 2
        return np.fft.irfft(half_plane)[..., first : first + self.size]


def _spreader(
    shape: tuple[int, int], count: int, dtype: np.dtype, points: tuple[NDArray, NDArray], tolerance: float
) -> Any:
    import finufft

    plan = finufft.Plan(
        1,
        shape,
        n_trans=count,
        eps=tolerance,
        dtype=dtype.name,
        nthreads=1,
        upsampfac=_OVERSAMPLING,
        spreadinterponly=1,
        spread_sort=0,
        allow_tol_too_small=1,
        showwarn=0,
    )
    plan.setpts(*points)
    return plan


@lru_cache(maxsize=16)
def _kernel_correction(size: int, length: int, dtype: np.dtype, tolerance: float) -> NDArray[np.float32]:
    """One over the kernel's Fourier transform at each pixel, measured by spreading single samples."""
    width, probes = 32, 8
    offsets = (np.arange(probes) + 0.5) / probes
    points = (offsets * 2 * np.pi / width).astype(dtype.char.lower())
    spread = _spreader((width, width), probes, dtype, (points, points), tolerance).execute(
        np.eye(probes, dtype=dtype)
    )
    profiles = spread.real.sum(axis=2, dtype=np.float64)
    distance = np.arange(width) - width // 2 - offsets[:, None]
    wings = profiles != 0
    waves = np.cos(2 * np.pi * pixel_offsets(size, 1 / length)[:, None] * distance[wings])
    return (np.sqrt(profiles.sum() * probes) / (waves @ profiles[wings])).astype(np.float32)


@lru_cache
def _fft_length(least: int) -> int:
    """The smallest even product of 2, 3 and 5 that is at least `least`."""
    products = (2**a * 3**b * 5**c for a in range(1, 15) for b in range(6) for c in range(4))
    return min(product for product in products if product >= least)
