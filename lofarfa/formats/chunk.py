"""What every reader offers: a description of data that can be cut up, sent to a worker and read there."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.copying import copy_tree
from lofarfa.formats.metadata import Metadata
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds, parallel
from lofarfa.sky.frames import iso_time
from lofarfa.sky.model_visibilities import ModelVisibilities
from lofarfa.sky.outliers import Square
from lofarfa.sky.spectra import Spectra

#: What `Chunk.census` counts.
USABLE, FLAGGED, NO_WEIGHT, EMPTY = "are usable", "are flagged", "have weight 0", "are zero or not finite"
#: Takes model visibilities out of one chunk of a copy.
Subtract = Callable[[Any, ModelVisibilities], None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Chunk(ABC):
    """Consecutive integrations of neighbouring channels of one input. It holds no visibilities.

    Fields mean what they do in `Block`. Besides those:

    Attributes
    ----------
    slots : (time,) where each integration is in the file, in the reader's own numbering
    mode : the RCU mode, if the input or the user says
    in_jansky : whether the input declares that scale
    caltable, conjugate : what ingest is to apply; `read` gives the data as they are stored
    excluded : (feed, antenna) the inputs that the user leaves out
    """

    path: Path
    array: AntennaArray
    slots: NDArray[np.intp]
    times_s: NDArray[np.float64]
    integration_s: float
    frequencies_hz: NDArray[np.float64]
    channel_width_hz: float
    polarisations: tuple[str, ...] = ("XX", "YY", "XY", "YX")
    channels_per_subband: int = 1
    phase_centre: NDArray[np.float64] | None = None
    mode: int | None = None
    calibrated: bool = True
    in_jansky: bool = False
    caltable: Path | None = None
    conjugate: bool = False
    metadata: Metadata = field(default_factory=Metadata)
    excluded: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.times_s)

    def __str__(self) -> str:
        return f"{self.path.name} at {self.frequencies_hz.mean() / 1e6:.3f} MHz, {iso_time(self.times_s[0])}"

    @property
    def subband_frequencies_hz(self) -> NDArray[np.float64]:
        return self.frequencies_hz.reshape(-1, self.channels_per_subband).mean(axis=1)

    @property
    def tracks(self) -> bool:
        return self.phase_centre is not None

    @property
    def band(self) -> stations.BandMode:
        """The one in which a LOFAR station would have observed this."""
        if self.mode:
            return stations.BandMode(self.mode, self.metadata.clock_hz == stations.SLOW_CLOCK_HZ)
        return stations.band_of(self.frequencies_hz, self.channel_width_hz, self.metadata.clock_hz)

    @property
    def sidecars(self) -> list[Path]:
        """The files beside the input that belong beside a copy of it."""
        return []

    @property
    def ms_is_conjugate(self) -> bool:
        """Whether DATA is the conjugate of the ingested covariance, here or in an MS made by `convert`."""
        return True

    def cut(self, start: int, stop: int) -> Self:
        """Some of the integrations."""
        return replace(self, slots=self.slots[start:stop], times_s=self.times_s[start:stop])

    def cut_channels(self, start: int, stop: int, per_subband: int) -> Self:
        """Some of the channels."""
        return replace(self, frequencies_hz=self.frequencies_hz[start:stop], channels_per_subband=per_subband)

    def held_open(self) -> AbstractContextManager[Self]:
        """A context with the same chunk, of which reading many cuts is cheaper."""
        return nullcontext(self)

    def copy_to(self, target: Path) -> None:
        """Copy the whole input, in its own format."""
        copy_tree(self.path, target)

    @abstractmethod
    def changed_copy(self, target: Path) -> AbstractContextManager[Subtract]:
        """A context with the function that changes such a copy."""

    def check_new_column(self, name: str, job: str, *, overwrite: bool) -> None:
        """Refuse a column that `write_new_column` could not write, or may not replace."""
        raise InputError(f"{self.path.name} is no MS, and has no columns: drop --column to get a copy")

    def write_new_column(self, name: str, job: str, changes: Iterable[tuple[Any, ModelVisibilities]]) -> None:
        """Add a column to the input itself, with model visibilities taken out of its chunks."""
        raise NotImplementedError

    def read(self, *, cross_hands: bool = False, channels: bool = False) -> Block:
        """All the integrations. Unless `channels`, those of each subband are averaged."""
        form = self._form(cross_hands, channels)
        return self._block(*form, *self._read(*form))

    def read_halves(self, *, cross_hands: bool, channels: bool) -> tuple[Block, Square | None]:
        """As `read`, but where half of each matrix is stored it may be left so, with what fills it."""
        return self.read(cross_hands=cross_hands, channels=channels), None

    def _form(self, cross_hands: bool, channels: bool) -> tuple[tuple[str, ...], int]:
        """The polarisations to read, and how many channels to merge."""
        polarisations = self.polarisations if cross_hands else parallel(self.polarisations)
        return polarisations, 1 if channels else self.channels_per_subband

    def read_spectra(self) -> Block | None:
        """As `read` with cross hands, and beside it the channels as rows. None unless they are stored so."""
        return None

    def read_rows(self) -> tuple[Spectra, NDArray] | None:
        """Those rows alone, and their (time, baseline, correlation) weights: the mean over the channels."""
        return None

    def _block(
        self,
        polarisations: tuple[str, ...],
        merged: int,
        covariance: NDArray,
        weights: NDArray,
        filled: NDArray,
    ) -> Block:
        if self.excluded is not None:
            row, column = feeds(polarisations).T
            covariance[:, :, self.excluded[row, :, None] | self.excluded[column, None, :]] = np.nan
        n_samples = filled * (self.integration_s * self.channel_width_hz * merged)
        return Block(
            covariance=covariance,
            weights=weights,
            n_samples=np.broadcast_to(n_samples, covariance.shape[:2]),
            times_s=self.times_s,
            durations_s=np.full(len(self), self.integration_s),
            frequencies_hz=self.frequencies_hz if merged == 1 else self.subband_frequencies_hz,
            channel_width_hz=self.channel_width_hz * merged,
            channels_per_subband=self.channels_per_subband // merged,
            polarisations=polarisations,
            array=self.array,
            phase_centre=self.phase_centre,
            calibrated=self.calibrated,
        )

    def census(self) -> Counter[str]:
        """How many stored cross-correlations of the parallel hands are usable, and why the others are not."""
        first, second = np.triu_indices(len(self.array), 1)
        usable = np.isfinite(self._read(parallel(self.polarisations), 1)[0][..., first, second])
        return Counter({USABLE: int(usable.sum()), EMPTY: int((~usable).sum())})

    @abstractmethod
    def _read(self, polarisations: tuple[str, ...], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        """A block's covariance and weights, with `merged` channels to one, and how full each is.

        The last is (time, channel): the share of bandwidth × time that was not flagged.
        """


def distinct_arrays(chunks: Iterable[Chunk]) -> list[AntennaArray]:
    """Each array once, in the order of first appearance."""
    return list({chunk.array.key: chunk.array for chunk in chunks}.values())
