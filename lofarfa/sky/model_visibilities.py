"""What a stage takes out of a block, in a form that is small enough to keep until it is written back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds


@dataclass(frozen=True, eq=False)
class ModelVisibilities:
    """Each matrix over the inputs of both feeds loses L Rᴴ, which is Hermitian, or is flagged.

    Attributes
    ----------
    left, right : (time, channel, feed, antenna, term)
    flagged : (time, channel) whole matrices
    flagged_inputs : (n, 4) time, channel, feed and antenna
    flagged_samples : (n, 6) time, channel, and the feed and antenna of the row and of the column. Each stands
        for its conjugate too
    """

    left: NDArray[np.complex64]
    right: NDArray[np.complex64]
    flagged: NDArray[np.bool_]
    flagged_inputs: NDArray[np.intp] = field(default_factory=lambda: np.zeros((0, 4), np.intp))
    flagged_samples: NDArray[np.intp] = field(default_factory=lambda: np.zeros((0, 6), np.intp))

    @classmethod
    def nothing(
        cls, n_times: int, n_channels: int, n_antennas: int, *, flagged: bool = False
    ) -> "ModelVisibilities":
        empty = np.zeros((n_times, n_channels, 2, n_antennas, 0), np.complex64)
        return cls(empty, empty, np.full((n_times, n_channels), flagged))

    @property
    def has_flags(self) -> NDArray[np.bool_]:
        """(time, channel) where anything is flagged."""
        some = self.flagged.copy()
        for places in (self.flagged_inputs, self.flagged_samples):
            some[places[:, 0], places[:, 1]] = True
        return some

    @property
    def touched(self) -> NDArray[np.bool_]:
        """(time, channel) where anything is to be done."""
        return self.has_flags | self.left.any(axis=(2, 3, 4))

    def conjugated(self) -> "ModelVisibilities":
        return replace(self, left=self.left.conj(), right=self.right.conj())

    def until(self, n_times: int) -> "ModelVisibilities":
        """The first times."""
        whole = self.left[:n_times], self.right[:n_times], self.flagged[:n_times]
        return ModelVisibilities(
            *whole, *(p[p[:, 0] < n_times] for p in (self.flagged_inputs, self.flagged_samples))
        )

    def with_flags_of(self, other: "ModelVisibilities") -> "ModelVisibilities":
        return replace(
            self,
            flagged=self.flagged | other.flagged,
            flagged_inputs=np.concatenate([self.flagged_inputs, other.flagged_inputs]),
            flagged_samples=np.concatenate([self.flagged_samples, other.flagged_samples]),
        )

    def flags(self, times: int | slice | NDArray, polarisations: tuple[str, ...]) -> NDArray[np.bool_]:
        """(..., channel, polarisation, antenna, antenna) of some times, as `matrices` lays them out."""
        numbers, (_, n_channels, _, count, _) = np.arange(len(self.flagged))[times], self.left.shape
        flags = np.zeros((np.size(numbers), n_channels, 2, 2, count, count), bool)
        for own, time in zip(flags, np.atleast_1d(numbers), strict=True):
            own[self.flagged[time]] = True
            _, channel, feed, antenna = self.flagged_inputs[self.flagged_inputs[:, 0] == time].T
            own[channel, feed, :, antenna, :] = own[channel, :, feed, :, antenna] = True
            _, channel, feed, row, other, column = self.flagged_samples[self.flagged_samples[:, 0] == time].T
            own[channel, feed, other, row, column] = own[channel, other, feed, column, row] = True
        first, second = feeds(polarisations).T
        return flags[:, :, first, second].reshape(*np.shape(numbers), n_channels, -1, count, count)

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
        for time in np.flatnonzero(self.has_flags.any(axis=1)):
            covariance[time][self.flags(time, block.polarisations)] = np.nan
        return replace(block, covariance=covariance, n_samples=block.n_samples * ~self.flagged)


def side_by_side(parts: Sequence[ModelVisibilities]) -> ModelVisibilities:
    """Those of neighbouring ranges of channels, as one."""
    if len(parts) == 1:
        return parts[0]
    most = max(part.left.shape[-1] for part in parts)
    firsts = np.cumsum([0, *(part.flagged.shape[1] for part in parts[:-1])])

    def padded(factors: NDArray) -> NDArray:
        return np.pad(factors, [(0, 0)] * 4 + [(0, most - factors.shape[-1])])

    def moved(places: NDArray, first: int) -> NDArray:
        return places + first * (np.arange(places.shape[1]) == 1)

    return ModelVisibilities(
        np.concatenate([padded(part.left) for part in parts], axis=1),
        np.concatenate([padded(part.right) for part in parts], axis=1),
        np.concatenate([part.flagged for part in parts], axis=1),
        np.concatenate(
            [moved(part.flagged_inputs, first) for part, first in zip(parts, firsts, strict=True)]
        ),
        np.concatenate(
            [moved(part.flagged_samples, first) for part, first in zip(parts, firsts, strict=True)]
        ),
    )


@dataclass(frozen=True, eq=False)
class BeforeAndAfter:
    """One sample's (2, antenna, antenna) Stokes I before and after, over the noise. `loss` ranks them."""

    loss: float
    array: AntennaArray
    time_s: float
    frequency_hz: float
    matrices: NDArray[np.complex64]
    calibrated: bool
