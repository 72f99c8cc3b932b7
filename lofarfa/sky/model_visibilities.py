"""What a stage takes out of a block, in a form that is small enough to keep until it is written back."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds


@dataclass(frozen=True, eq=False)
class ModelVisibilities:
    """Each matrix over the inputs of both feeds loses L Rᴴ, which is Hermitian.

    Attributes
    ----------
    left, right : (time, channel, feed, antenna, term)
    flagged : (time, channel) where the data are beyond repair
    """

    left: NDArray[np.complex64]
    right: NDArray[np.complex64]
    flagged: NDArray[np.bool_]

    @classmethod
    def nothing(
        cls, n_times: int, n_channels: int, n_antennas: int, *, flagged: bool = False
    ) -> "ModelVisibilities":
        empty = np.zeros((n_times, n_channels, 2, n_antennas, 0), np.complex64)
        return cls(empty, empty, np.full((n_times, n_channels), flagged))

    @property
    def touched(self) -> NDArray[np.bool_]:
        """(time, channel) where anything is to be done."""
        return self.flagged | self.left.any(axis=(2, 3, 4))

    def conjugated(self) -> "ModelVisibilities":
        return ModelVisibilities(self.left.conj(), self.right.conj(), self.flagged)

    def matrices(self, times: int | slice | NDArray, polarisations: tuple[str, ...]) -> NDArray[np.complex64]:
        """(..., channel, polarisation, antenna, antenna) of some times."""
        row, column = feeds(polarisations).T
        return self.left[times][..., row, :, :] @ self.right[times][..., column, :, :].conj().swapaxes(-1, -2)

    def applied(self, block: Block) -> Block:
        """The block without it. What is flagged becomes missing."""
        if not self.touched.any():
            return block
        covariance = block.covariance.copy()
        for time in np.flatnonzero(self.touched.any(axis=1)):
            covariance[time] -= self.matrices(time, block.polarisations)
        covariance[self.flagged] = np.nan
        return replace(block, covariance=covariance, n_samples=block.n_samples * ~self.flagged)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One cell's (2, antenna, antenna) Stokes I before and after, over the noise. `loss` ranks moments."""

    loss: float
    array: AntennaArray
    time_s: float
    frequency_hz: float
    matrices: NDArray[np.complex64]
    calibrated: bool
