"""The data of one time and subband beside their fitted factors: all that imaging needs of a block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.block_fit import MatrixFit, sound_data
from lofarfa.sky.imager import baseline_values


@dataclass(frozen=True, eq=False)
class Visibilities:
    """One interval and subband, in the polarisations whose fit succeeded.

    Attributes
    ----------
    data : (polarisation, baseline) in the order of `sky.imager.pairs`, NaN where missing or left out
    weights : broadcasts to `data`
    loadings : (antenna, factor) for each polarisation
    """

    array: AntennaArray
    time_s: float
    duration_s: float
    frequency_hz: float
    width_hz: float
    polarisations: tuple[str, ...]
    data: NDArray[np.complex64]
    weights: NDArray[np.floating]
    loadings: tuple[NDArray[np.complex64], ...]

    def stokes_i(self) -> tuple[NDArray[np.complex64], NDArray[np.float64]]:
        """(2, baseline) the data and the factors, each as the mean of the parallel hands, and their weights.

        As in WSClean, the mean counts as much as its hands would if all had the least weight.
        """
        factors = [baseline_values(loadings @ loadings.conj().T) for loadings in self.loadings]
        values, present = np.stack([self.data, factors]), np.isfinite(self.data)
        if present.all():
            weights = self.weights.min(axis=0).astype(float) * len(self.data)
            return values.mean(axis=1), np.broadcast_to(weights, self.data.shape[1:])
        counts = present.sum(axis=0)
        least = np.where(present, self.weights, np.inf).min(axis=0)
        means = np.where(present, values, 0).sum(axis=1) / counts.clip(1).astype(np.float32)
        return means, np.where(counts > 0, least, 0) * counts


def fitted_visibilities(block: Block, fits: Sequence[MatrixFit]) -> Iterator[Visibilities]:
    """Of each time and subband that has some of these fits, which come in the order of the block."""
    all_weights = np.broadcast_to(block.weights, (*block.covariance.shape[:3], *block.weights.shape[3:]))
    for (time, channel), group in groupby(fits, key=lambda matrix: matrix.place[:2]):
        own = list(group)
        hands = [matrix.place[2] for matrix in own]
        data = np.stack([baseline_values(sound_data(block, matrix)) for matrix in own], dtype=np.complex64)
        weights = all_weights[time, channel, hands]
        if np.isfinite(data).any():
            yield Visibilities(
                block.array,
                float(block.times_s[time]),
                float(block.durations_s[time]),
                float(block.frequencies_hz[channel]),
                block.channel_width_hz,
                tuple(block.polarisations[hand] for hand in hands),
                data,
                weights[:, 0] if weights[0].size == 1 else baseline_values(weights).astype(np.float32),
                tuple(matrix.loadings.astype(np.complex64) for matrix in own),
            )
