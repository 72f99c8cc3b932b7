"""Image: from a block and its fits to images on the celestial sphere."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from lofarfa.imaging.images import SkyImages, combine
from lofarfa.sky.block import Block
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.imager import baseline_uvw, baseline_values, direct_sum, pairs, uniform_weights
from lofarfa.sky.nufft import visibilities_to_image
from lofarfa.sky.separate import Separation

_BATCH_SAMPLES = 2**17  # visibilities that share one transform


@dataclass(frozen=True, eq=False)
class StokesI:
    """One time and channel of a block.

    `values` (2, baseline) are the data and the sources, each the mean of the parallel hands, and are zero
    where the (baseline,) `weights` are.
    """

    time: int
    channel: int
    values: NDArray[np.complexfloating]
    weights: NDArray[np.float64]


def stokes_i(block: Block, separations: Sequence[Separation]) -> Iterator[StokesI]:
    """Join the polarisations of the fits given, which come in the order of the block."""
    first, second, _ = pairs(len(block.array))
    all_weights = np.broadcast_to(block.weights, (*block.covariance.shape[:3], *block.weights.shape[3:]))
    for (time, channel), hands in groupby(separations, key=lambda separation: separation.place[:2]):
        values, least, counts = np.zeros((2, len(first)), complex), np.inf, np.zeros(len(first))
        for hand in hands:
            data, weights = baseline_values(block.covariance[hand.place]), all_weights[hand.place]
            weights = weights[0] if weights.size == 1 else baseline_values(weights)
            model = baseline_values(hand.loadings @ hand.loadings.conj().T)
            present = np.isfinite(data)
            if not hand.fit.used.all():
                present &= hand.fit.used[first] & hand.fit.used[second]
            if not present.all():
                data, model = np.where(present, data, 0), np.where(present, model, 0)
                weights = np.where(present, weights, np.inf)
            values[0] += data
            values[1] += model
            least = np.minimum(least, weights)
            counts += present
        if counts.any():
            # As in WSClean, the mean counts as much as its hands would if all had the least weight.
            values *= 1 / counts.clip(1)
            yield StokesI(time, channel, values, np.where(counts > 0, least, 0) * counts)


def _hermitian(values: NDArray, n_antennas: int) -> NDArray:
    """Matrices whose quadratic forms are the real sums over (..., baseline) values."""
    matrices = np.zeros((*values.shape[:-1], n_antennas**2), np.complex64)
    matrices[..., pairs(n_antennas)[2]] = values
    return matrices.reshape(*values.shape[:-1], n_antennas, n_antennas)


def _weights(sample: StokesI, uvw: NDArray, grid: SkyGrid, uniform: bool) -> NDArray:
    return uniform_weights(uvw, sample.weights, 1 / (grid.size * grid.pixel)) if uniform else sample.weights


def _image_batch(block: Block, samples: Sequence[StokesI], grid: SkyGrid, uniform: bool) -> SkyImages:
    times, channels = np.array([(sample.time, sample.channel) for sample in samples]).T
    frequencies_hz = block.frequencies_hz[channels]
    positions_m = block.array.icrs_m(block.times_s[times]) @ grid.axes.T
    uvw = [baseline_uvw(*scene) for scene in zip(positions_m, frequencies_hz, strict=True)]
    weights = np.array([_weights(*pair, grid, uniform) for pair in zip(samples, uvw, strict=True)])
    total = weights.sum()
    weights /= total
    values = np.concatenate(
        [sample.values * weight for sample, weight in zip(samples, weights, strict=True)], axis=1
    )
    planes = visibilities_to_image(
        np.concatenate(uvw, axis=1), values, grid.size, grid.pixel, phased=block.phase_centre is not None
    )

    # The beam barely changes within a block, so each channel's middle time stands for the others.
    psf = np.zeros(len(probes := grid.beam_probes()))
    for channel in np.unique(channels).tolist():
        chosen = np.flatnonzero(channels == channel)
        coverage = _hermitian(weights[chosen].sum(axis=0), len(block.array))
        psf += direct_sum(
            coverage, positions_m[chosen[len(chosen) // 2]], block.frequencies_hz[channel], probes
        )
    half_s, half_hz = block.durations_s[times] / 2, block.channel_width_hz / 2
    return SkyImages(
        block.array,
        grid,
        planes,
        psf,
        float(total),
        (float((block.times_s[times] - half_s).min()), float((block.times_s[times] + half_s).max())),
        (float(frequencies_hz.min() - half_hz), float(frequencies_hz.max() + half_hz)),
        float(weights.sum(axis=1) @ frequencies_hz),
    )


def image(block: Block, samples: Sequence[StokesI], grid: SkyGrid, *, uniform: bool = False) -> SkyImages:
    """The mean images of one or more samples, each placed on the sky as the Earth stood at its time."""
    step = max(1, _BATCH_SAMPLES // len(samples[0].weights))
    batches = (samples[start : start + step] for start in range(0, len(samples), step))
    return reduce(combine, (_image_batch(block, batch, grid, uniform) for batch in batches))


def brightness(block: Block, sample: StokesI, directions: NDArray) -> NDArray[np.float64]:
    """(2, source) what naturally weighted images of the data and the sources hold at ICRS directions."""
    matrices = _hermitian(sample.values * (sample.weights / sample.weights.sum()), len(block.array))
    offsets = directions if block.phase_centre is None else directions - block.phase_centre
    positions_m = block.array.icrs_m(block.times_s[sample.time])
    return direct_sum(matrices, positions_m, block.frequencies_hz[sample.channel], offsets)
