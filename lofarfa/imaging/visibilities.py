"""The data of one time and subband beside their fitted factors: all that imaging needs of a block."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lofarfa.imaging.scaling import ScaleGroup, Scaling
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds, parallel
from lofarfa.sky.imager import baseline_values

#: The feeds of XX, YY, XY and YX, or of RR, LL, RL and LR.
_FEEDS = ((0, 0), (1, 1), (0, 1), (1, 0))


@dataclass(frozen=True, eq=False)
class Visibilities:
    """One interval and subband, in the polarisations whose fit succeeded.

    Attributes
    ----------
    polarisations, slots : their names, and their places among XX, YY, XY and YX
    data : (polarisation, baseline) in the order of `sky.imager.pairs`, NaN where missing or left out
    weights : broadcasts to `data`
    loadings : (antenna, factor) by feed; empty for data that are too sparse to be fitted
    variance : (feed,) of a baseline's residual, NaN if it was not measured
    signals : (2, source, feed) the apparent values of the measured sources, and their errors
    scaling : known once the whole run is fitted. The arrays above stay in the data's units
    """

    array: AntennaArray
    subband: ScaleGroup
    time_s: float
    duration_s: float
    frequency_hz: float
    width_hz: float
    polarisations: tuple[str, ...]
    slots: list[int]
    data: NDArray[np.complex64]
    weights: NDArray[np.floating]
    loadings: dict[int, NDArray[np.complex64]]
    variance: NDArray[np.float64]
    signals: NDArray[np.float64]
    scaling: Scaling = field(default_factory=Scaling)

    @property
    def hands(self) -> tuple[str, ...]:
        return parallel(self.polarisations)

    @property
    def is_polarised(self) -> bool:
        return len(self.slots) == len(_FEEDS)

    def over_hands(self, values: NDArray) -> NDArray:
        """The scaled mean of (..., feed) values, over the parallel hands that there are."""
        own = self.slots[: len(self.hands)]
        return values[..., own] @ (self.scaling.images.jy_per_unit[own] / len(own))

    def _scaled(self, count: int) -> NDArray[np.complex64]:
        """(2, polarisation, baseline) the data and the factors, in the first so many polarisations."""
        values = np.zeros((2, count, self.data.shape[-1]), np.complex64)
        values[0] = self.data[:count]
        for model, slot in zip(values[1], self.slots if self.loadings else (), strict=False):
            row, column = _FEEDS[slot]
            model[:] = baseline_values(self.loadings[row] @ self.loadings[column].conj().T)
        values *= self.scaling.images.factors[self.slots[:count], None].astype(np.complex64)
        return values

    def stokes_i(self) -> tuple[NDArray[np.complex64], NDArray[np.float64]]:
        """(2, 1, baseline) the data and the factors as the mean of the parallel hands, and their weights.

        As in WSClean, the mean counts as much as its hands would if all had the least weight.
        """
        count = len(self.hands)
        data, weights, slots = self.data[:count], self.weights[:count], self.slots[:count]
        scales = (self.scaling.images.jy_per_unit[slots] / count).astype(np.float32)
        mean = (scales @ data.view(np.float32)).view(np.complex64)
        if self.loadings and np.isfinite(mean.view(np.float32)).all():
            own = [self.loadings[slot] * scale**0.5 for slot, scale in zip(slots, scales, strict=True)]
            loadings = np.hstack(own)
            values = np.stack([mean, baseline_values(loadings @ loadings.conj().T)])[:, None]
            return values, np.full(len(mean), weights.min(axis=0).astype(float) * count)
        values, present = self._scaled(count), np.isfinite(data)
        counts = present.sum(axis=0)
        least = np.where(present, weights, np.inf).min(axis=0)
        means = np.where(present, values, 0).sum(axis=1, keepdims=True) / counts.clip(1).astype(np.float32)
        return means, np.where(counts > 0, least, 0) * counts

    def products(self) -> tuple[NDArray[np.complex64], NDArray[np.float64]]:
        """(2, 4, baseline) whose images are XX, YY, Re XY and Im XY, and the weights that they share."""
        values, present = self._scaled(len(_FEEDS)), np.isfinite(self.data).all(axis=0)
        xy, yx = values[:, 2], values[:, 3]
        values[:, 2], values[:, 3] = (xy + yx) / 2, (xy - yx) / 2j
        values[..., ~present] = 0
        return values, np.where(present, 2.0 * self.weights.min(axis=0), 0).astype(float)


def block_visibilities(
    block: Block,
    place: tuple[int, int],
    subband: ScaleGroup,
    loadings: dict[int, NDArray],
    variance: NDArray,
    signals: NDArray,
) -> Visibilities | None:
    """Of one time and channel; None if they hold no baseline."""
    time, channel = place
    data = baseline_values(block.covariance[place]).astype(np.complex64, copy=False)
    kept = np.flatnonzero(np.isfinite(data).any(axis=1))
    if len(kept) < len(_FEEDS):
        kept = kept[kept < block.n_parallel]
    if not len(kept):
        return None
    weights = np.broadcast_to(block.weights, (*block.covariance.shape[:3], *block.weights.shape[3:]))[place][
        kept
    ]
    polarisations = tuple(block.polarisations[hand] for hand in kept)
    return Visibilities(
        block.array,
        subband,
        float(block.times_s[time]),
        float(block.durations_s[time]),
        float(block.frequencies_hz[channel]),
        block.channel_width_hz,
        polarisations,
        [_FEEDS.index((row, column)) for row, column in feeds(polarisations).tolist()],
        data if len(kept) == len(data) else data[kept],
        weights[:, 0] if weights[0].size == 1 else baseline_values(weights).astype(np.float32),
        {feed: values.astype(np.complex64) for feed, values in loadings.items()},
        variance,
        signals,
    )
