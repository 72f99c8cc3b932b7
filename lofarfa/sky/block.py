"""The one data type that travels through the stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.frames import steering
from lofarfa.sky.spectra import Spectra

_FEEDS = {"X": 0, "R": 0, "I": 0, "Y": 1, "L": 1}


def feeds(polarisations: Sequence[str]) -> NDArray[np.intp]:
    """(polarisation, 2) the feed, 0 or 1, of the row's and of the column's antenna."""
    return np.array([(_FEEDS[name[0]], _FEEDS[name[-1]]) for name in polarisations])


def parallel(polarisations: Sequence[str]) -> tuple[str, ...]:
    """Those that correlate a feed with its like, such as XX and YY."""
    return tuple(name for name in polarisations if name[0] == name[-1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """Covariance matrices R[i, j] = E[x_i x_j*] of one array, over neighbouring times and channels.

    Attributes
    ----------
    covariance : (time, channel, polarisation, antenna, antenna), NaN where missing
    weights : broadcasts to `covariance`. The input's own, summed when averaging; of any scale
    n_samples : (time, channel), bandwidth × the time that holds data
    times_s, durations_s : (time,), the middle in MJD seconds, and the length
    frequencies_hz : (channel,), each `channel_width_hz` wide
    channels_per_subband : how many neighbouring channels are narrow enough to share one fit
    polarisations : the parallel hands, such as XX and YY, then any cross hands XY and YX
    phase_centre : None if the sky drifts over the array. Else the ICRS unit vector that it tracks
    calibrated : False for a station's raw data
    gains : (time, channel, feed, antenna) of a table or an earlier stage, NaN where unknown. They stand
        beside the data, and `apply_gains` takes them out
    outliers : (time, channel, polarisation) how many samples `sky.outliers` left out; None before it looks
    nearby : integrations of the same subbands just before and after, which the plan lends to a unit that
        is too short to be its own reference
    spectra : for a stage that asks for them, the channels of which `covariance` holds each subband's mean
    left_out : the inputs that were dead or had no data
    """

    covariance: NDArray[np.complexfloating]
    weights: NDArray[np.floating]
    n_samples: NDArray[np.float64]
    times_s: NDArray[np.float64]
    durations_s: NDArray[np.float64]
    frequencies_hz: NDArray[np.float64]
    channel_width_hz: float
    polarisations: tuple[str, ...]
    array: AntennaArray
    channels_per_subband: int = 1
    phase_centre: NDArray[np.float64] | None = None
    calibrated: bool = True
    gains: NDArray[np.complexfloating] | None = None
    outliers: NDArray[np.intp] | None = None
    nearby: tuple["Block", ...] = ()
    spectra: Spectra | None = None
    left_out: tuple[str, ...] = ()

    @property
    def n_parallel(self) -> int:
        return len(parallel(self.polarisations))

    def parallel_hands(self) -> "Block":
        """Without the cross hands."""
        count = self.n_parallel
        return replace(
            self,
            covariance=self.covariance[:, :, :count],
            weights=self.weights[:, :, :count],
            polarisations=self.polarisations[:count],
            outliers=None if self.outliers is None else self.outliers[:, :, :count],
        )

    @property
    def tracks(self) -> bool:
        """Whether the array follows a field, as dishes and beamformed stations do."""
        return self.phase_centre is not None

    def at(self, times: slice | NDArray) -> "Block":
        """Some of the times."""
        names = [name for name in (*_PER_TIME, "gains") if getattr(self, name) is not None]
        spectra = self.spectra and self.spectra.at(times)
        return replace(self, spectra=spectra, **{name: getattr(self, name)[times] for name in names})

    def offsets(self, directions: NDArray) -> NDArray[np.float64]:
        """(..., 3) what sets the phases of ICRS directions: themselves, less any phase centre."""
        return directions if self.phase_centre is None else directions - self.phase_centre

    def steering(self, time: int, channel: int, directions: NDArray) -> NDArray[np.complex128]:
        """(antenna, source) signatures, for perfect gains, of (source, 3) ICRS directions."""
        positions_m = self.array.icrs_m(self.times_s[time])
        return steering(positions_m, self.frequencies_hz[channel], self.offsets(directions))

    def with_gains(self, gains: NDArray | None) -> "Block":
        """The same data, beside gains that broadcast to (time, channel, feed, antenna), or beside none."""
        shape = (*self.covariance.shape[:2], 2, len(self.array))
        return replace(self, gains=None if gains is None else np.broadcast_to(gains, shape))

    def apply_gains(self) -> "Block":
        """The calibrated data, if gains stand beside them. Inputs without a gain become missing."""
        if self.gains is None:
            return self
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.corrected(1 / self.gains)

    def corrected(self, corrections: NDArray) -> "Block":
        """R′[i, j] = c_i R[i, j] c_j*, for corrections that broadcast to (time, channel, feed, antenna).

        An input whose correction is zero or not finite becomes missing.
        """
        corrections = np.where(np.isfinite(corrections) & (corrections != 0), corrections, np.nan)
        corrections = corrections.astype(self.covariance.dtype)
        row, column = feeds(self.polarisations).T
        covariance = self.covariance * corrections[..., row, :, None]
        covariance *= corrections[..., column, None, :].conj()
        return replace(self, covariance=covariance, gains=None, calibrated=True)


_PER_TIME = ("covariance", "weights", "n_samples", "times_s", "durations_s", "outliers")


def concatenate(blocks: Sequence[Block]) -> Block:
    """Blocks of the same channels, one after another in time, without gains or spectra."""
    if len(blocks) == 1:
        return blocks[0]
    shape = np.broadcast_shapes(*(block.weights.shape[1:] for block in blocks))
    blocks = [replace(b, weights=np.broadcast_to(b.weights, (len(b.times_s), *shape))) for b in blocks]
    parts = {name: [getattr(block, name) for block in blocks] for name in _PER_TIME}
    joined: dict[str, Any] = {
        name: None if any(one is None for one in own) else np.concatenate(own) for name, own in parts.items()
    }
    return replace(blocks[0], gains=None, spectra=None, **joined)
