"""Corrupt samples, found without a model of the sky.

Whatever reaches the antennas, from the sky or a transmitter, shows on all of an input's baselines. A sample
is corrupt if it stands alone: it jumps for a moment while its neighbours do not, or it is larger than any
correlation can be. What is steady and possible is left to the jobs' own fits.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import median
from lofarfa.factor.stacks import diagonal
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.noise import only, outlier_level

_MOST_TIMES = 16  # that are searched together: among them, a jump of 15 σ still shows
_LEAST_TIMES = 3  # to tell which sample jumped
_MOST_PARTNERS = 48  # whose median gives an input's level
_SAMPLE = 255  # entries whose median gives a matrix's level
_TILE = 2**16  # elements that stay in the cache
_MOST_SHARE = 0.05  # of a matrix: if more jumps at once, it is a signal
_AUTOCORRELATION_ERROR = 2.0  # the factor by which lossy compression may leave them wrong

#: Makes matrices of (..., channel, polarisation, 1, baseline) values.
Square = Callable[[NDArray], NDArray]


def without_outliers(block: Block) -> Block:
    """The block with its corrupt samples missing, and counted in `outliers`. It is searched only once."""
    if block.outliers is not None:
        return block
    covariance, counts = block.covariance, np.zeros(block.covariance.shape[:3], np.intp)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        for span, own in _spans(block):
            for search in (_jumps, _impossible) if _shows_jumps(own) else (_impossible,):
                if (wild := search(covariance[span], own)) is not None and wild.any():
                    covariance = covariance.copy() if covariance is block.covariance else covariance
                    covariance[span][wild] = np.nan
                    counts[span] += (wild.sum(axis=(-1, -2)) + np.trace(wild, axis1=-2, axis2=-1)) // 2
    return replace(block, covariance=covariance, outliers=counts)


def is_unsuspicious(block: Block, square: Square) -> bool:
    """Whether `without_outliers` would find nothing, for a block that holds only half of each matrix."""
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        return not _may_be_impossible(block.covariance, block, square) and not any(
            _shows_jumps(own) and _suspects(own.covariance, square)[0].any() for _, own in _spans(block)
        )


def _spans(block: Block) -> Iterator[tuple[slice, Block]]:
    n_times = len(block.times_s)
    count = -(-n_times // _MOST_TIMES)
    for span in starmap(slice, pairwise(n_times * number // count for number in range(count + 1))):
        yield span, block if count == 1 else block.at(span)


def _shows_jumps(block: Block) -> bool:
    """Dishes resolve the Sun, so that its bursts do reach only some of their baselines."""
    return not block.tracks and len(block.times_s) >= _LEAST_TIMES


def row_levels(sizes: NDArray, present: NDArray | None = None) -> NDArray:
    """(..., antenna, antenna) what each entry would be, going by the medians of its row and its column.

    An input that hardly sees the sky still has its noise, so none counts as weaker than the typical one.
    With `present`, only those entries count, and the matrices are symmetric.
    """
    step = -(-sizes.shape[-1] // _MOST_PARTNERS)
    if present is None:
        rows, columns = (median(side[..., ::step], -1, keepdims=True) for side in (sizes, sizes.mT))
    else:
        rows = columns = median(only(sizes[..., ::step], present[..., ::step]), -1, keepdims=True)
    typical = median(rows, -2, keepdims=True)
    typical[typical == 0] = np.nan
    return np.maximum(rows / typical, 1) * np.maximum(columns.mT, typical)


def _tiles(covariance: NDArray) -> Iterator[NDArray]:
    """(time, element) pieces, in the order of the elements."""
    flat, length = covariance.reshape(len(covariance), -1), _TILE // len(covariance)
    return (flat[:, start : start + length] for start in range(0, flat.shape[1], length))


def _flicker(samples: NDArray) -> NDArray:
    """(element,) the variance that the steps of (time, element) samples show."""
    steps = np.ascontiguousarray(samples[1:] - samples[:-1])
    parts, count = steps.view(steps.real.dtype), np.array(len(steps))
    squares = np.einsum("te,te->e", parts, parts)
    if np.isnan(squares).any():
        missing = np.isnan(steps)
        steps[missing], count = 0, count - missing.sum(axis=0)
        squares = np.einsum("te,te->e", parts, parts)
    return (squares[::2] + squares[1::2]) / (2 * count).astype(squares.dtype)


def _suspects(covariance: NDArray, square: Square = np.asarray) -> tuple[NDArray[np.bool_], NDArray]:
    """(channel, polarisation, antenna, antenna) whether each flickers too much, and its usual variance."""
    variance = np.concatenate([_flicker(tile) for tile in _tiles(covariance)])
    usual = row_levels(variance := square(variance.reshape(covariance.shape[1:])))
    return variance > outlier_level() * usual, usual


def _jumps(covariance: NDArray, block: Block) -> NDArray[np.bool_] | None:
    """The samples that leave their own course in time by more than noise would."""
    suspect, usual = _suspects(covariance)
    if not suspect.any():
        return None
    samples = covariance[:, suspect].astype(complex)
    courses = median(samples.real) + 1j * median(samples.imag)
    offsets = np.abs(samples - courses) ** 2
    # A burst in one integration raises all its baselines, and so each time has a level of its own too.
    levels = np.pad(
        row_levels(np.nan_to_num(np.abs(np.diff(covariance, axis=0)), copy=False))[:, suspect].astype(float),
        ((1, 1), (0, 0)),
        "edge",
    )
    noise = np.fmax(np.fmax(usual[suspect], median(offsets)), np.fmin(levels[:-1], levels[1:]) ** 2 / 2)
    # An autocorrelation follows every drift of its gain, and counts only if it doubles.
    is_auto = np.equal(*suspect.nonzero()[-2:])
    wild = np.zeros(covariance.shape, bool)
    wild[:, suspect] = offsets > np.maximum(
        outlier_level() / np.log(2) * noise, is_auto * np.abs(courses) ** 2
    )
    return wild & (wild.sum(axis=(-1, -2), keepdims=True) <= max(2, _MOST_SHARE * len(block.array) ** 2))


def _may_be_impossible(covariance: NDArray, block: Block, square: Square = np.asarray) -> bool:
    """One integration's limits screen all: first those of its typical entry, which are the lowest."""
    parts = covariance.view(covariance.real.dtype)
    peaks = square(np.abs(np.fmax(np.fmax.reduce(parts), -np.fmin.reduce(parts)).view(covariance.dtype)))
    fullest = square(covariance[block.n_samples.sum(axis=1).argmax()])
    rows, columns = np.divmod(np.arange(_SAMPLE) * 7919 % len(block.array) ** 2, len(block.array))
    typical = median(np.abs(fullest[..., rows, columns]), -1)[..., None, None]
    if (typical > 0).all() and not (peaks > _largest_possible(fullest, typical, block)).any():
        return False
    return bool((peaks > _largest_possible(fullest, row_levels(np.abs(fullest)), block)).any())


def _impossible(covariance: NDArray, block: Block) -> NDArray[np.bool_] | None:
    """The samples that no covariance matrix can hold."""
    if not _may_be_impossible(np.ascontiguousarray(covariance), block):
        return None
    sizes = np.abs(covariance)
    return sizes > _largest_possible(covariance, row_levels(sizes), block)


def _largest_possible(covariance: NDArray, levels: NDArray, block: Block) -> NDArray:
    """The moduli of (..., channel, polarisation, antenna, antenna): the autocorrelations' geometric mean.

    Noise alone makes a cross-correlation 1/√N of that mean, which gives a limit where they are absent, and
    one on the autocorrelations themselves. What is ordinary by the median `levels` is always possible.
    """
    usual = levels / np.float32(np.sqrt(np.log(2)))
    roots_of_n = np.sqrt(block.n_samples.max(axis=0), dtype=usual.dtype)[:, None, None, None]
    of_noise = _AUTOCORRELATION_ERROR * roots_of_n * usual
    (row, column), hands = feeds(block.polarisations).T, slice(block.n_parallel)
    autos = np.abs(diagonal(covariance)[..., hands, :])
    roots = np.full((*autos.shape[:-2], 2, autos.shape[-1]), np.nan, usual.dtype)
    roots[..., row[hands], :] = np.sqrt(_AUTOCORRELATION_ERROR * autos)
    largest = roots[..., row, :, None] * roots[..., column, None, :]
    np.fmin(largest, of_noise, out=largest)
    own = diagonal(of_noise)[..., hands, :]
    diagonal(largest)[..., hands, :] = own * np.maximum(own / median(autos, -1, keepdims=True), 1)
    return np.maximum(largest, np.float32(np.sqrt(outlier_level())) * usual, out=largest)
