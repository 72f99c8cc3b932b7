"""Steady RFI. It cannot trigger, and the matched filter weights it down, but it is listed with the vetoes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.low_rank import next_factor
from lofarfa.factor.stacks import power
from lofarfa.factor.whitening import SKY_CORRELATION
from lofarfa.rfi.classify import Classification
from lofarfa.rfi.events import classify_event
from lofarfa.sky.mask import DEFAULT_WAVELENGTHS
from lofarfa.sky.wavefront import best_plane_wave
from lofarfa.transients.residual import Residual

_LEAST_POWER = SKY_CORRELATION / 2  # with the catalogue's sources off, the sky gives long baselines less
_GALAXY_POWER = 0.3  # and this to those of a compact array


@dataclass(frozen=True, eq=False)
class Transmitter:
    """`enu` is the direction that matches it best, and `snr` its eigenvalue over the noise of one sample."""

    found: Classification
    enu: NDArray[np.float64]
    snr: float


def steady_transmitters(residual: Residual) -> list[Transmitter]:
    """The strongest factor of the steady part, if that is RFI and no burst."""
    block, hz = residual.block, residual.frequency_hz
    feeds, count = list(residual.feeds.values()), len(block.array)
    long, wavelengths = ~residual.mask[0], residual.mask[1]
    weights = np.array([long * feed.present.any(axis=0) for feed in feeds], np.float32)
    candidates = next_factor(np.array([feed.steady for feed in feeds]) * weights, weights)
    best = int(candidates.explained.argmax())
    column = candidates.column[best, :, 0]
    strength = float(power(column).sum())
    if strength < count * (_LEAST_POWER if wavelengths >= DEFAULT_WAVELENGTHS else _GALAXY_POWER):
        return []
    snr = strength * np.sqrt(residual.n_samples)
    for burst in feeds[best].bursts:
        if power(np.vdot(burst.vector, column)) > strength / 2 and np.ptp(burst.snr) > snr:
            return []
    whole, present = np.zeros((2, len(feeds), count, len(feeds), count), np.complex64)
    for place, feed in enumerate(feeds):
        whole[place, :, place], present[place, :, place] = feed.steady, weights[place]
    enu, shape = best_plane_wave(column, block.array.enu_m, hz).enu, (len(feeds) * count, -1)
    time_s = float(block.times_s.mean())
    found = classify_event(
        whole.reshape(shape), present.reshape(shape) != 0, block.array, time_s, hz, enu, steady=True
    )
    return [Transmitter(found, enu, float(snr))] if found.is_rfi else []
