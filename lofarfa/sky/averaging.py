"""Weighted averages of a block over time and over channels. An average has no gains beside it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.block import Block
from lofarfa.sky.outliers import without_outliers

#: The longest span whose integrations are compared: the sky turns by a quarter of a station's beam in it.
STEADY_SKY_S = 300.0


def interval_bounds(times_s: NDArray, duration_s: float, average_s: float | None) -> NDArray[np.intp]:
    """Where each interval of about `average_s` starts among the integrations, then their count.

    No interval bridges a gap that is longer than itself. None keeps each integration apart.
    """
    per_interval = round((average_s or 0) / duration_s)
    if per_interval <= 1:
        return np.arange(len(times_s) + 1)
    span = (per_interval - 0.5) * duration_s
    bounds = [0]
    while bounds[-1] < len(times_s):
        bounds.append(int(np.searchsorted(times_s, times_s[bounds[-1]] + span)))
    return np.array(bounds)


def block_intervals(block: Block, average_s: float | None) -> NDArray[np.intp]:
    """The `interval_bounds` of a block's times."""
    return interval_bounds(block.times_s, float(block.durations_s.max()), average_s)


def _weighted_mean(covariance: NDArray, weights: NDArray, axis: int) -> tuple[NDArray, NDArray]:
    """The mean of what is not missing, and its total weight."""
    samples, weights = np.moveaxis(covariance, axis, 0), np.moveaxis(weights, axis, 0)
    real, total = covariance.real.dtype, weights.sum(axis=0, dtype=float)
    with np.errstate(invalid="ignore", divide="ignore"):
        if (weights == weights[0]).all() and total.all():
            mean = samples.sum(axis=0)
            mean *= 1 / len(samples)
        else:
            mean = (samples * (weights * (1 / total)).astype(real)).sum(axis=0)
        if np.isfinite(mean.sum()):
            return mean, total
        missing = ~np.isfinite(mean)
        present = np.isfinite(samples := samples[:, missing])
        # Data that are missing throughout, such as a flagged antenna's, need no weights of their own.
        if not present.any():
            return mean, total
        weights = np.broadcast_to(weights, (len(samples), *mean.shape))[:, missing] * present
        total, samples[~present] = np.broadcast_to(total, mean.shape).copy(), 0
        total[missing] = sums = weights.sum(axis=0, dtype=float)
        mean[missing] = (samples * (weights * (1 / sums)).astype(real)).sum(axis=0)
    return mean, total


def average_times(block: Block, bounds: NDArray) -> Block:
    """One time for each interval of `interval_bounds`."""
    if len(bounds) > len(block.times_s):
        return block
    starts, last = bounds[:-1], bounds[1:] - 1
    means = [
        _weighted_mean(block.covariance[start : stop + 1], block.weights[start : stop + 1], axis=0)
        for start, stop in zip(starts, last, strict=True)
    ]
    begin = (block.times_s - block.durations_s / 2)[starts]
    end = (block.times_s + block.durations_s / 2)[last]
    # The sky is where it stood while data came in, which flags can move from the interval's middle.
    samples = block.n_samples.sum(axis=1) + np.finfo(float).eps
    offsets = block.times_s - block.times_s[0]
    centroids = np.add.reduceat(samples * offsets, starts) / np.add.reduceat(samples, starts)
    return replace(
        block,
        covariance=np.stack([mean for mean, _ in means]) if len(means) > 1 else means[0][0][None],
        weights=np.stack(np.broadcast_arrays(*(total for _, total in means))),
        n_samples=np.add.reduceat(block.n_samples, starts),
        times_s=block.times_s[0] + centroids,
        durations_s=end - begin,
        outliers=None if block.outliers is None else np.add.reduceat(block.outliers, starts),
        gains=None,
    )


def average_channels(block: Block) -> Block:
    """One channel for each subband."""
    count = block.channels_per_subband
    if count == 1:
        return block

    def grouped(values: NDArray) -> NDArray:
        return values.reshape(len(values), -1, count, *values.shape[2:])

    covariance, weights = _weighted_mean(grouped(block.covariance), grouped(block.weights), axis=2)
    return replace(
        block,
        covariance=covariance,
        weights=weights,
        n_samples=grouped(block.n_samples).sum(axis=2),
        frequencies_hz=block.frequencies_hz.reshape(-1, count).mean(axis=1),
        channel_width_hz=block.channel_width_hz * count,
        channels_per_subband=1,
        outliers=None if block.outliers is None else grouped(block.outliers).sum(axis=2),
        gains=None,
    )


def average(block: Block, average_s: float | None) -> Block:
    """One matrix for each subband and interval: what a fit takes, calibrated and without outliers."""
    block = without_outliers(average_channels(block.apply_gains()))
    return average_times(block, block_intervals(block, average_s))
