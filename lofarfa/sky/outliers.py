"""Corrupt samples, found without a model of the sky.

Whatever reaches the antennas, from the sky or a transmitter, shows on all of an input's baselines. A sample
is corrupt if it stands alone: it jumps for a moment while its neighbours do not, or it is larger than any
correlation can be. What is steady and possible is left to the jobs' own fits.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import median
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.noise import outlier_level

_MOST_TIMES = 16  # that are searched together: among them, a jump of 15 σ still shows
_LEAST_TIMES = 3  # to tell which sample jumped
_MOST_PARTNERS = 48  # whose median gives an input's level
_MOST_SHARE = 0.05  # of a matrix: if more jumps at once, it is a signal
_AUTOCORRELATION_ERROR = 2.0  # the factor by which lossy compression may leave them wrong


def without_outliers(block: Block) -> Block:
    """The block with its corrupt samples missing, and counted in `outliers`. It is searched only once."""
    if block.outliers is not None:
        return block
    covariance, counts = block.covariance, np.zeros(block.covariance.shape[:3], np.intp)
    n_times = len(covariance)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        for times in np.array_split(np.arange(n_times), -(-n_times // _MOST_TIMES)):
            span = slice(times[0], times[-1] + 1)
            # Dishes resolve the Sun, so that its bursts do reach only some of their baselines.
            for search in (
                (_impossible,) if block.tracks or len(times) < _LEAST_TIMES else (_jumps, _impossible)
            ):
                if (wild := search(covariance[span], block.at(span))) is not None and wild.any():
                    covariance = covariance.copy() if covariance is block.covariance else covariance
                    covariance[span][wild] = np.nan
                    counts[span] += (wild.sum(axis=(-1, -2)) + np.trace(wild, axis1=-2, axis2=-1)) // 2
    return replace(block, covariance=covariance, outliers=counts)


def row_levels(sizes: NDArray) -> NDArray:
    """(..., antenna, antenna) what each entry would be, going by the medians of its row and its column.

    An input that hardly sees the sky still has its noise, so none counts as weaker than the typical one.
    """
    step = -(-sizes.shape[-1] // _MOST_PARTNERS)
    rows, columns = (median(side[..., ::step], -1, keepdims=True) for side in (sizes, sizes.mT))
    typical = median(rows, -2, keepdims=True)
    typical[typical == 0] = np.nan
    return np.maximum(rows / typical, 1) * np.maximum(columns.mT, typical)


def _jumps(covariance: NDArray, block: Block) -> NDArray[np.bool_] | None:
    """The samples that leave their own course in time by more than noise would."""
    steps = np.ascontiguousarray(np.diff(covariance, axis=0))
    parts, count = steps.view(steps.real.dtype), np.array(len(steps))
    squares = np.einsum("t...,t...->...", parts, parts)
    if np.isnan(squares).any():
        missing = np.isnan(steps)
        steps[missing], count = 0, count - missing.sum(axis=0)
        squares = np.einsum("t...,t...->...", parts, parts)
    variance = (squares[..., ::2] + squares[..., 1::2]) / (2 * count).astype(squares.dtype)
    usual = row_levels(variance)
    if not (suspect := variance > outlier_level() * usual).any():
        return None
    samples = covariance[:, suspect].astype(complex)
    courses = median(samples.real) + 1j * median(samples.imag)
    offsets = np.abs(samples - courses) ** 2
    # A burst in one integration raises all its baselines, and so each time has a level of its own too.
    levels = np.pad(row_levels(np.abs(steps))[:, suspect].astype(float), ((1, 1), (0, 0)), "edge")
    noise = np.fmax(np.fmax(usual[suspect], median(offsets)), np.fmin(levels[:-1], levels[1:]) ** 2 / 2)
    # An autocorrelation follows every drift of its gain, and counts only if it doubles.
    is_auto = np.equal(*suspect.nonzero()[-2:])
    wild = np.zeros(covariance.shape, bool)
    wild[:, suspect] = offsets > np.maximum(
        outlier_level() / np.log(2) * noise, is_auto * np.abs(courses) ** 2
    )
    return wild & (wild.sum(axis=(-1, -2), keepdims=True) <= max(2, _MOST_SHARE * len(block.array) ** 2))


def _impossible(covariance: NDArray, block: Block) -> NDArray[np.bool_] | None:
    """The samples that no covariance matrix can hold. One integration's limits screen all."""
    sizes = np.abs(covariance)
    fullest = int(block.n_samples.sum(axis=1).argmax())
    if not (sizes > _largest_possible(sizes[fullest], block)).any():
        return None
    return sizes > _largest_possible(sizes, block)


def _largest_possible(sizes: NDArray, block: Block) -> NDArray:
    """For (..., channel, polarisation, antenna, antenna) moduli: the geometric mean of the autocorrelations.

    Noise alone makes a cross-correlation 1/√N of that mean, which gives a limit where they are absent, and
    one on the autocorrelations themselves. What is ordinary for its row and column is always possible.
    """
    usual = row_levels(sizes) / np.float32(np.sqrt(np.log(2)))
    largest = (
        _AUTOCORRELATION_ERROR
        * np.sqrt(block.n_samples.max(axis=0), dtype=sizes.dtype)[:, None, None, None]
        * usual
    )
    row, column = feeds(block.polarisations).T
    hands, inputs = slice(block.n_parallel), np.arange(len(block.array))
    autos = sizes[..., hands, inputs, inputs]
    roots = np.full((*autos.shape[:-2], 2, len(inputs)), np.nan, sizes.dtype)
    roots[..., row[hands], :] = np.sqrt(_AUTOCORRELATION_ERROR * autos)
    own = largest[..., hands, inputs, inputs]
    largest = np.fmin(largest, roots[..., row, :, None] * roots[..., column, None, :])
    largest[..., hands, inputs, inputs] = own * np.maximum(own / median(autos, -1, keepdims=True), 1)
    return np.maximum(largest, np.float32(np.sqrt(outlier_level())) * usual)
