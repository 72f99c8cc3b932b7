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

MAX_W_TERMS = 400
_TOLERANCE = 3e-5  # of the kernel, and again of the w expansion: together below 1e-4 of the peak
_OVERSAMPLING = 1.5
_MARGIN = 8  # grid cells kept free for the kernel's wings
_SINGLE_PRECISION_CELLS = 640  # past this, float32 cannot place a sample finely enough
_BATCH_CELLS = 2**18  # grid cells transformed at once, so that the work stays in cache


def pixel_offsets(size: int, pixel: float) -> NDArray[np.float64]:
    """Direction cosine m of each row. The l of each column is its negative: east is left."""
    return (np.arange(size) - size // 2) * pixel


def visibilities_to_image(
    uvw: NDArray, values: NDArray, size: int, pixel: float, *, phased: bool = False
) -> NDArray[np.float32]:
    """Evaluate I(l, m) = Re Σ V exp(−2πi (u l + v m + w (n − n₀))), with n₀ = 1 if `phased`, else 0.

    Parameters
    ----------
    uvw : (3, baseline), in wavelengths
    values : (image, baseline), finite
    size, pixel : the grid of `pixel_offsets`

    Returns
    -------
    (image, size, size), NaN where l² + m² > 1
    """
    length = _fft_length(max(int(_OVERSAMPLING * size), 4 * _MARGIN))
    n_low, chebyshev_x = _depth(size, pixel)
    cells = uvw[:2] * (pixel * length)
    cells -= length * np.rint(cells / length)  # baselines too long for the pixels alias, as in the sum
    flip = np.where(cells[0] < 0, -1.0, 1.0)
    cells *= flip
    w = uvw[2] * flip

    scale = np.abs(values).max(axis=1, keepdims=True, initial=0)
    scale[scale == 0] = 1
    turns = w * ((1 + n_low) / 2 - phased)
    angle = (-2 * np.pi * (turns - np.rint(turns))).astype(np.float32)
    centred = (values * (1 / scale)).astype(np.complex64)
    centred.imag *= flip.astype(np.float32)
    centred *= np.cos(angle) + 1j * np.sin(angle)
    terms = _w_terms(np.pi * (1 - n_low) * w, centred)

    transform = _PlaneTransform(cells, size, length)
    batch = max(1, _BATCH_CELLS // (size * length))
    images = np.empty((len(values), size, size), np.float32)
    for image, samples, factor in zip(images, centred, scale, strict=True):
        # Clenshaw's recurrence, from the last term to the first.
        nearer = further = None
        for stop in range(len(terms), 0, -batch):
            start = max(0, stop - batch)
            planes = transform(terms[start:stop] * samples)
            for order in range(stop - 1, start - 1, -1):
                plane = planes[order - start]
                if further is not None:
                    plane -= further
                if nearer is not None:
                    np.multiply(chebyshev_x, nearer, out=image)
                    plane += image
                    if order:
                        plane += image
                nearer, further = plane, nearer
        np.multiply(nearer, transform.correction * factor.astype(np.float32), out=image)  # type: ignore[arg-type]
        if len(terms) == 1:
            image[np.isnan(chebyshev_x)] = np.nan
    return images


@lru_cache(maxsize=4)
def _depth(size: int, pixel: float) -> tuple[float, NDArray[np.float32]]:
    """The least n on the grid, and each pixel's n mapped to [−1, 1] (NaN off the sky)."""
    squares = pixel_offsets(size, pixel) ** 2
    n_low = float(np.sqrt(max(0.0, 1 - 2 * squares.max())))
    with np.errstate(invalid="ignore", divide="ignore"):
        n = np.sqrt(1 - squares[:, None] - squares)
        return n_low, (2 * (n - n_low) / (1 - n_low) - 1).astype(np.float32)


def _w_terms(z: NDArray, values: NDArray) -> NDArray[np.complex64]:
    """The (term, baseline) Chebyshev coefficients of exp(−i z x) that matter to these values."""
    reach = float(np.abs(z).max(initial=0))
    count = int(reach + 3.5 * reach ** (1 / 3) + 3)
    if count > MAX_W_TERMS:
        raise InputError("the baselines are too far from flat for so wide an image: give a smaller --field")
    nodes = np.pi * (np.arange(count) + 0.5) / count
    to_coefficients = np.cos(np.arange(count)[:, None] * nodes).astype(np.float32) * np.float32(2 / count)
    to_coefficients[0] /= 2
    angle = np.cos(nodes).astype(np.float32)[:, None] * z.astype(np.float32)
    # The cosine is even in x and the sine odd, so one real product yields both sets of coefficients.
    real = to_coefficients @ (np.cos(angle) - np.sin(angle))
    power = values.real**2 + values.imag**2
    matters = (real**2 @ power.T > _TOLERANCE**2 * power.sum(axis=1)).any(axis=1)
    count = int(np.flatnonzero(matters).max(initial=0)) + 1
    return real[:count] * np.where(np.arange(count) % 2, 1j, 1).astype(np.complex64)[:, None]


class _PlaneTransform:
    """Sums over samples at `cells` (u ≥ 0, v) of a grid whose FFT has the given `length`."""

    def __init__(self, cells: NDArray, size: int, length: int) -> None:
        self.size, self.length = size, length
        reach_u, reach_v = (np.abs(cells).max(axis=1, initial=0) / 2).astype(int) * 2 + 2
        self.shape = (int(reach_u) + 2 * _MARGIN, min(length, 2 * int(reach_v + _MARGIN)))
        self.dtype = np.dtype(np.complex64 if max(self.shape) <= _SINGLE_PRECISION_CELLS else np.complex128)
        real = self.dtype.char.lower()
        self.points = (
            ((cells[0] + _MARGIN) * (2 * np.pi / self.shape[0]) - np.pi).astype(real),
            (cells[1] * (2 * np.pi / self.shape[1])).astype(real),
        )
        self.correction = _kernel_correction(size, length, self.dtype)
        self.plans: dict[int, Any] = {}

    def __call__(self, samples: NDArray) -> NDArray:
        """(plane, baseline) to (plane, size, size). Columns are still to be multiplied by `correction`."""
        count, size, length, half = len(samples), self.size, self.length, self.length // 2
        if count not in self.plans:
            self.plans[count] = _spreader(self.shape, count, self.dtype, self.points)
        n_u, n_v = self.shape
        spread = self.plans[count].execute(samples.astype(self.dtype, copy=False)).reshape(count, n_u, n_v)

        padded: NDArray = np.zeros((count, n_u, length), np.complex64)
        padded[..., : n_v // 2] = spread[..., n_v // 2 :]
        padded[..., length - n_v // 2 :] = spread[..., : n_v // 2]
        columns = np.fft.fft(padded, norm="forward", out=padded)
        rows = np.concatenate([columns[..., length - size // 2 :], columns[..., : size - size // 2]], axis=-1)
        rows *= self.correction * np.float32(length * half)

        # Fold the wings that spill past u = 0 and past the Nyquist column back into the half plane.
        rows[:, _MARGIN : 2 * _MARGIN + 1] += rows[:, _MARGIN::-1].conj()
        rows = rows[:, _MARGIN:]
        if (spill := rows.shape[1] - half) > 0:
            rows[:, half - spill + 1 : half + 1] += rows[:, : half - 1 : -1].conj()
            rows = rows[:, : half + 1]
        rows[:, 1::2] *= -1  # moves l = 0 to the middle of each row
        half_plane = np.zeros((count, size, half + 1), np.complex64)
        half_plane[..., : rows.shape[1]] = rows.swapaxes(1, 2)
        first = half - size // 2
        return np.fft.irfft(half_plane)[..., first : first + size]


def _spreader(shape: tuple[int, int], count: int, dtype: np.dtype, points: tuple[NDArray, NDArray]) -> Any:
    import finufft

    plan = finufft.Plan(
        1,
        shape,
        n_trans=count,
        eps=_TOLERANCE,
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
def _kernel_correction(size: int, length: int, dtype: np.dtype) -> NDArray[np.float32]:
    """One over the kernel's Fourier transform at each pixel, measured by spreading single samples."""
    width, probes = 4 * _MARGIN, 8
    offsets = (np.arange(probes) + 0.5) / probes
    points = (offsets * 2 * np.pi / width).astype(dtype.char.lower())
    spread = _spreader((width, width), probes, dtype, (points, points)).execute(np.eye(probes, dtype=dtype))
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
