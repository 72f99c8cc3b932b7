"""What a stage takes out of a block, in a form that is small enough to keep until it is written back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, widened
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
        return outer_products(self.left[times][..., row, :, :], self.right[times][..., column, :, :])

    def _changes(self, polarisations: tuple[str, ...]) -> Iterator[tuple[int, NDArray, NDArray]]:
        """Each time that is touched, its channels that are, and their matrices: NaN where flagged."""
        (row, column), touched, has_flags = feeds(polarisations).T, self.touched, self.has_flags
        for time in np.flatnonzero(touched.any(axis=1)).tolist():
            channels = np.flatnonzero(touched[time])
            left, right = self.left[time, channels], self.right[time, channels]
            matrices = outer_products(left[:, row], right[:, column])
            if has_flags[time].any():
                matrices[self.flags(time, polarisations)[channels]] = np.nan
            yield time, channels, matrices

    def applied(self, block: Block) -> Block:
        """The block without it. What is flagged becomes missing."""
        if not len(times := np.flatnonzero(self.touched.any(axis=1))):
            return block
        covariance, changes = block.covariance.copy(), self._changes(block.polarisations)
        if block.spectra is None:
            for time, channels, matrices in changes:
                is_run = channels[-1] - channels[0] < len(channels)
                covariance[time, slice(channels[0], channels[-1] + 1) if is_run else channels] -= matrices
            return replace(block, covariance=covariance, n_samples=block.n_samples * ~self.flagged)
        spectra = replace(block.spectra.less(changes), n_samples=block.spectra.n_samples * ~self.flagged)
        covariance[times] = np.where(np.isnan(covariance[times]), np.nan, spectra.averaged(times))
        n_samples = spectra.n_samples.reshape(*block.n_samples.shape, -1).sum(axis=2)
        return replace(block, covariance=covariance, n_samples=n_samples, spectra=spectra)


def outer_products(left: NDArray, right: NDArray) -> NDArray:
    """L Rᴴ of (..., row, term) and (..., column, term)."""
    if left.shape[-1] == 1:  # NumPy would not hand this to BLAS, and is slow at it
        left, right = widened(left, 2), widened(right, 2)
    return left @ adjoint(right)


def joined(parts: Sequence[ModelVisibilities], axis: int) -> ModelVisibilities:
    """Those of neighbouring ranges of times, for axis 0, or of channels, for axis 1, as one."""
    if len(parts) == 1:
        return parts[0]
    most = max(part.left.shape[-1] for part in parts)
    firsts = np.cumsum([0, *(part.flagged.shape[axis] for part in parts[:-1])])

    def moved(places: list[NDArray]) -> NDArray:
        along = np.arange(places[0].shape[1]) == axis
        return np.concatenate([own + first * along for own, first in zip(places, firsts, strict=True)])

    return ModelVisibilities(
        np.concatenate([widened(part.left, most) for part in parts], axis=axis),
        np.concatenate([widened(part.right, most) for part in parts], axis=axis),
        np.concatenate([part.flagged for part in parts], axis=axis),
        moved([part.flagged_inputs for part in parts]),
        moved([part.flagged_samples for part in parts]),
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
