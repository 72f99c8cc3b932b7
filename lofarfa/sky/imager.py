"""DFT images of covariance matrices: I(s) = Σ W_ij R_ij a_i* a_j / Σ W_ij, over i ≠ j.

A source of power P at s gives I(s) = P.
"""

from functools import lru_cache, partial
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.settings.common import MAX_SIZE
from lofarfa.sky.frames import SPEED_OF_LIGHT, steering, turns_to_phasors
from lofarfa.sky.nufft import Imager, pixel_offsets

_MOST_KEPT = 600  # antennas whose `Imager` is kept for the next call: about 20 MB


@lru_cache(maxsize=8)
def pairs(n_antennas: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """Each baseline i < j as i, j and its place in a flattened matrix."""
    first, second = np.triu_indices(n_antennas, 1)
    return first, second, first * n_antennas + second


def baseline_values(matrices: NDArray) -> NDArray:
    """(..., antenna, antenna) to (..., baseline), in the order of `pairs`."""
    return matrices.reshape(*matrices.shape[:-2], -1).take(pairs(matrices.shape[-1])[2], axis=-1)


def baseline_uvw(positions_m: NDArray, frequency_hz: float) -> NDArray[np.float64]:
    """(3, baseline) r_i − r_j in wavelengths, in the order of `pairs`."""
    first, second, _ = pairs(len(positions_m))
    scaled = np.ascontiguousarray(positions_m.T) * (frequency_hz / SPEED_OF_LIGHT)
    return scaled.take(first, axis=1) - scaled.take(second, axis=1)


def pixel_directions(size: int, pixel: float | None = None) -> NDArray[np.float64]:
    """(size, size, 3) east, north and up of each pixel of `sky_image`; up is NaN below the horizon."""
    north = pixel_offsets(size, pixel or 2 / size)
    east, north = np.meshgrid(-north, north)
    with np.errstate(invalid="ignore"):
        return np.stack([east, north, np.sqrt(1 - north**2 - east**2)], axis=-1)


def _per_matrix(frequencies_hz: NDArray, stack: tuple[int, ...]) -> NDArray:
    try:
        return np.broadcast_to(frequencies_hz, stack).ravel()
    except ValueError:
        raise InputError(
            f"the frequencies have shape {frequencies_hz.shape}; give one that broadcasts to {stack}"
        ) from None


def sky_image(covariance: ArrayLike, positions_m: ArrayLike, frequency_hz: ArrayLike, size: int) -> NDArray:
    """Image the whole sky, without the autocorrelations, to 1e-4 of the peak.

    Stacks and large images use as many threads as BLAS has.

    Parameters
    ----------
    covariance : (..., antenna, antenna), Hermitian, NaN where missing
    positions_m : (antenna, 3) east, north, up. The array may be tilted or uneven.
    frequency_hz : one frequency, or an array that broadcasts to the stack
    size : pixels across

    Returns
    -------
    (..., size, size), NaN below the horizon. Pixel [y, x] looks toward
    east = (size // 2 − x) · 2 / size and north = (y − size // 2) · 2 / size, so that
    `imshow(image, origin="lower")` has north up and east left.

    Examples
    --------
    >>> positions = np.random.default_rng(0).uniform(-30, 30, (20, 3)) * [1, 1, 0.01]
    >>> a = steering(positions, 60e6, pixel_directions(64)[40, 10][None])
    >>> image = sky_image(3 * a @ a.conj().T, positions, 60e6, 64)
    >>> divmod(int(np.nanargmax(image)), 64), round(float(np.nanmax(image)), 2)
    ((40, 10), 3.0)
    """
    covariance, positions_m = np.asarray(covariance), np.asarray(positions_m, float)
    frequencies = np.asarray(frequency_hz, float)
    n_antennas = len(positions_m)
    if positions_m.shape != (n_antennas, 3) or covariance.shape[-2:] != (n_antennas, n_antennas):
        raise InputError(
            f"covariance {covariance.shape} and positions {positions_m.shape} must be (..., p, p) and (p, 3)"
        )
    if not (np.isfinite(positions_m).all() and np.isfinite(frequencies).all() and (frequencies > 0).all()):
        raise InputError("positions must be finite and frequencies positive")
    if n_antennas < 2 or not covariance.size:
        raise InputError("an image takes at least one matrix, of two antennas or more")
    if not (isinstance(size, Integral) and 2 <= size <= MAX_SIZE):
        raise InputError(f"an image has a whole number of pixels across, from 2 to {MAX_SIZE}, not {size!r}")

    stack = covariance.shape[:-2]
    values = baseline_values(covariance.reshape(-1, n_antennas, n_antennas)).astype(np.complex64, copy=False)
    empty = None
    if (present := np.isfinite(values)).all():
        values *= 1 / values.shape[-1]
    else:
        counts = present.sum(axis=-1, keepdims=True, dtype=np.float32)
        values, empty = np.where(present, values, 0) * (1 / np.maximum(counts, 1)), counts[:, 0] == 0
    imager = partial(_imager if n_antennas <= _MOST_KEPT else _imager.__wrapped__, positions_m.tobytes())
    if frequencies.ndim == 0:
        images = imager(float(frequencies), size).image(values)
    else:
        frequencies = _per_matrix(frequencies, stack)
        images = np.empty((len(values), size, size), np.float32)
        for frequency in np.unique(frequencies):
            chosen = frequencies == frequency
            images[chosen] = imager(frequency, size).image(values[chosen])
    if empty is not None:
        images[empty] = np.nan
    return images.reshape(*stack, size, size)


@lru_cache(maxsize=4)
def _imager(positions_m: bytes, frequency_hz: float, size: int) -> Imager:
    """For a station, setting one up costs half as much as an image."""
    return Imager(baseline_uvw(np.frombuffer(positions_m).reshape(-1, 3), frequency_hz), int(size), 2 / size)


def direct_sum(matrices: NDArray, positions_m: NDArray, frequency_hz: float, directions: NDArray) -> NDArray:
    """aᴴ R a toward a few (source, 3) directions, for finite (..., antenna, antenna) R: (..., source)."""
    vectors = steering(positions_m, frequency_hz, directions)
    return (vectors.conj() * (matrices @ vectors)).real.sum(axis=-2)


def baseline_sum(values: NDArray, positions_m: NDArray, frequency_hz: float, directions: NDArray) -> NDArray:
    """(..., source) Re Σ V a_i* a_j over finite (..., baseline) values: an image at a few directions.

    It is in single precision.
    """
    n_antennas, real = len(positions_m), np.isrealobj(values)
    matrices = np.zeros((*values.shape[:-1], n_antennas**2), np.float32 if real else np.complex64)
    matrices[..., pairs(n_antennas)[2]] = values
    matrices = matrices.reshape(*values.shape[:-1], n_antennas, -1)
    vectors = turns_to_phasors(positions_m @ directions.T * (frequency_hz / SPEED_OF_LIGHT))
    parts = vectors.view(np.float32)  # real and imaginary, in turn
    sums = (parts * (matrices @ (parts if real else vectors)).view(np.float32)).sum(axis=-2, dtype=float)
    return sums[..., ::2] + sums[..., 1::2]


def cell_weights(uvw: NDArray, weights: NDArray, cell: float) -> NDArray:
    """For each of (baseline,) weights, the sum of those in its uv cell, `cell` wavelengths wide."""
    u, v = np.rint(uvw[:2] / cell).astype(np.int64)
    _, index = np.unique(np.abs(u * (2 * np.abs(v).max() + 1) + v), return_inverse=True)  # ±(u, v) are one
    return np.bincount(index, weights)[index]
