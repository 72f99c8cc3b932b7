"""Faulty inputs, for simulations."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from lofarfa.sky.block import Block, feeds
from lofarfa.sky.simulation import POLARISATIONS


@dataclass(frozen=True)
class Fault:
    """One of `health.FAULTS` at a feed of an antenna; "swapped" takes both feeds.

    `size` is the power ratio if weak or noisy, the ratio within `band_hz` if oscillating, and the seconds by
    which a delay changed.
    """

    kind: str
    antenna: int
    feed: int = 0
    size: float = 1.0
    band_hz: tuple[float, float] = (0, np.inf)


def with_faults(block: Block, faults: Iterable[Fault]) -> Block:
    """What a block with all four products would have been with these faults."""
    count, (row, column) = len(block.array), feeds(POLARISATIONS).T
    inputs = np.empty((*block.covariance.shape[:2], 2, 2, count, count), complex)
    inputs[:, :, row, column] = block.covariance
    inputs = inputs.swapaxes(3, 4).reshape(*inputs.shape[:2], 2 * count, 2 * count)
    for fault in faults:
        place = fault.feed * count + fault.antenna
        if fault.kind == "swapped":
            pair = [fault.antenna, count + fault.antenna]
            inputs[..., pair, :] = inputs[..., pair[::-1], :]
            inputs[..., pair] = inputs[..., pair[::-1]]
        elif fault.kind in ("noisy", "oscillating"):
            inside = (fault.band_hz[0] <= block.frequencies_hz) & (block.frequencies_hz < fault.band_hz[1])
            inputs[:, inside, place, place] *= fault.size
        else:
            delayed = np.exp(2j * np.pi * fault.size * block.frequencies_hz[:, None])
            gains = {"dead": 0, "weak": abs(fault.size) ** 0.5, "reversed": -1, "delay changed": delayed}
            gain = gains[fault.kind]
            inputs[..., place, :] *= gain
            inputs[..., place] *= np.conj(gain)
    inputs = inputs.reshape(*inputs.shape[:2], 2, count, 2, count).swapaxes(3, 4)
    return replace(block, covariance=inputs[:, :, row, column])
