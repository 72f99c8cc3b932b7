"""The steady sky as a Gaussian process in time, and the bright sources, which are fitted at each time.

A sky that only turns changes each visibility at no more than its fringe rate. So a series x of samples has
the covariance C = noise + S·K, with K as smooth as the fringes are slow. C⁻¹x is then the series with the
steady sky taken off, and hᵀC⁻¹x / √(hᵀC⁻¹h) is the SNR of a light curve h, whatever the gaps and the length.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, diagonal
from lofarfa.factor.whitening import SKY_CORRELATION
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.frames import SIDEREAL_RAD_PER_S, SPEED_OF_LIGHT
from lofarfa.threads import runs

_BRIGHTEST_LEFT = (
    0.1 * SKY_CORRELATION
)  # with the catalogue's sources off, little that is compact is brighter
_GAP_ROUNDS = 3
CACHED_ENTRIES = 2**16


def beam_sigma(array: AntennaArray, frequency_hz: float) -> float:
    """σ of the Gaussian that fits the top of the array's beam, in direction cosines."""
    baseline_m = np.sqrt(array.enu_m[:, :2].var(axis=0).sum())  # r.m.s. along one axis
    return float(SPEED_OF_LIGHT / (2 * np.pi * frequency_hz * baseline_m))


def drift_time_s(array: AntennaArray, frequency_hz: float) -> float:
    """In which the sky turns by `beam_sigma`."""
    return beam_sigma(array, frequency_hz) / SIDEREAL_RAD_PER_S


@dataclass(frozen=True, eq=False)
class SteadyModel:
    """C⁻¹ = diag(weights) − leak leakᵀ, for samples in units of their usual noise.

    Attributes
    ----------
    weights : (time,) each sample's share of the usual number of samples; 0 where there are no data
    leak : (time, term) the few slow functions that the steady sky may follow
    """

    weights: NDArray[np.float32]
    leak: NDArray[np.float32]

    @classmethod
    def of(
        cls, times_s: NDArray, n_samples: NDArray, array: AntennaArray, frequency_hz: float
    ) -> "SteadyModel":
        usual = n_samples.max()
        roots, lags = np.sqrt(n_samples / usual), np.subtract.outer(times_s, times_s)
        strength = 2 * usual * (_BRIGHTEST_LEFT * len(array)) ** 2  # its squared SNR in one sample's image
        kernel = strength * np.exp(-0.5 * (lags / drift_time_s(array, frequency_hz)) ** 2)
        # What does not change at all, such as crosstalk, may have any strength.
        values, vectors = np.linalg.eigh((kernel + 1e4 * strength) * np.outer(roots, roots))
        kept = values > 1e-3
        leak = roots[:, None] * vectors[:, kept] * np.sqrt(values[kept] / (1 + values[kept]))
        return cls((roots**2).astype(np.float32), leak.astype(np.float32))

    @property
    def precision(self) -> NDArray[np.float32]:
        """(time, time) C⁻¹."""
        return np.diag(self.weights) - self.leak @ self.leak.T

    def mean(self, values: NDArray[np.complex64], present: NDArray[np.float32]) -> NDArray[np.complex64]:
        """(p, p) over time, of what `take_off` takes."""
        flat = values.reshape(len(values), -1).view(np.float32)
        counts = (
            self.weights.sum() * present[0] if len(present) == 1 else np.tensordot(self.weights, present, 1)
        )
        return (self.weights @ flat).view(np.complex64).reshape(values.shape[1:]) / np.maximum(counts, 1e-30)

    def take_off(self, values: NDArray[np.complex64], present: NDArray[np.float32]) -> NDArray[np.complex64]:
        """Turn (time, p, p) values, zero where not `present`, into C⁻¹x in place. Returns their mean.

        `present` is (1, p, p) if it is the same at all times that have data.
        """
        flat, mean = values.reshape(len(values), -1).view(np.float32), self.mean(values, present)
        values -= mean if len(present) == 1 else mean * present
        inverse = np.divide(1, self.weights, out=np.zeros_like(self.weights), where=self.weights > 0)
        filled = flat
        for _ in range(1 if len(present) == 1 else _GAP_ROUNDS):  # gaps take the steady sky's own values
            steady = (self.leak * inverse[:, None]) @ (self.leak.T @ filled)
            if len(present) > 1:
                gaps = steady.view(np.complex64).reshape(values.shape) * (1 - present)
                filled = flat + gaps.reshape(len(values), -1).view(np.float32)
        flat -= steady
        if len(present) > 1:
            values *= present
        if (self.weights != 1).any():
            flat *= self.weights[:, None]
        return mean


def take_off_sources(values: NDArray[np.complex64], present: NDArray, signatures: NDArray) -> NDArray:
    """Fit (time or 1, p, source) signatures to each of (time, p, p) values, and subtract them in place.

    Returns the (time, source) amounts. Each time has its own, so scintillation goes with the sources.
    """
    count, step = signatures.shape[-1], CACHED_ENTRIES // values[0].size
    amounts, kept = np.empty((len(values), count), np.float32), present.astype(np.complex64, copy=False)
    signatures = np.broadcast_to(signatures, (len(values), *signatures.shape[1:]))
    for times in runs(len(values), step):
        own, weights = signatures[times], slice(None) if len(present) == 1 else times
        pairs = (own[..., :, None].conj() * own[..., None, :]).reshape(*own.shape[:2], -1)
        pairs = np.ascontiguousarray(pairs).view(np.float32)
        sums = (pairs * (present[weights] @ pairs)).sum(axis=1, dtype=float)
        normal = (sums[:, ::2] + sums[:, 1::2]).reshape(-1, count, count)
        diagonal(normal)[...] += 1e-6 * diagonal(normal) + 1e-30  # for sources that are not resolved
        beams = np.vecdot(own.mT, (values[times] @ own).mT).real
        amounts[times] = np.linalg.solve(normal, beams[..., None])[..., 0]
        model = (own * amounts[times, None]) @ adjoint(own)
        model *= kept[weights]
        values[times] -= model
    return amounts
