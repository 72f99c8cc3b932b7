"""Model visibilities as rows, in a file's own order, sign and phasing."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.baselines import BaselineChunk
from lofarfa.formats.samples import batches
from lofarfa.formats.scatter import Baselines
from lofarfa.sky.model_visibilities import ModelVisibilities

_MODEL_ELEMENTS = 2**16  # per polarisation, that are made at once: they stay in the cache

Unit = TypeVar("Unit", bound=BaselineChunk)


class Piece(NamedTuple, Generic[Unit]):
    """Some times and channels of a unit. The others are laid out as a block's covariance.

    Attributes
    ----------
    matrices : what is to be taken out, in the file's sign
    lost : what is to be flagged; None if nothing is
    ruined : (time, channel) where that goes for every row and product of the file
    """

    chunk: Unit
    matrices: NDArray[np.complex64]
    lost: NDArray[np.bool_] | None
    ruined: NDArray[np.bool_]

    def by_row(self, rows: Baselines) -> Iterator[tuple[slice, NDArray, NDArray | None]]:
        """Batches of its rows, with (row, channel, correlation) what they lose and where they are flagged."""
        chunk = self.chunk
        cell = len(chunk.channels), len(chunk.correlations)
        products = [chunk.correlations.index(name) for name in chunk.polarisations]
        for part in batches(len(rows), cell):
            removed, known = np.zeros((part.stop - part.start, *cell), np.complex64), rows.known[part, None]
            phasing = chunk.unphasing(-rows.w_m[part, None], chunk.frequencies_hz)
            phasing = phasing * (known / np.float32(chunk.scale**2))
            for product, values in zip(products, rows.take(self.matrices, part), strict=True):
                np.multiply(values, phasing, out=removed[..., product])
            bad = None
            if self.lost is not None:
                bad = np.zeros(removed.shape, bool)
                bad[..., products] = np.stack(rows.take(self.lost, part), axis=-1) & known[..., None]
                bad |= self.ruined[rows.time[part]][..., None]
            yield part, removed, bad


def pieces(unit: Unit, change: ModelVisibilities) -> Iterator[Piece[Unit]]:
    """Those that hold all of a change."""
    touched, has_flags = change.touched, change.has_flags
    change = change.conjugated() if unit.uvw_sign < 0 else change
    edges = np.flatnonzero(np.diff(touched.any(axis=1), prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        some = np.flatnonzero(touched[start:stop].any(axis=0)).tolist()
        channels = slice(some[0], some[-1] + 1)
        step = max(1, _MODEL_ELEMENTS // ((some[-1] + 1 - some[0]) * len(unit.array) ** 2))
        for first in range(start, stop, step):
            where = times, _ = slice(first, min(first + step, stop)), channels
            own = ModelVisibilities(change.left[where], change.right[where], change.flagged[where])
            lost = change.flags(times, unit.polarisations)[:, channels] if has_flags[times].any() else None
            yield Piece(
                unit.cut(times.start, times.stop).cut_channels(channels.start, channels.stop, 1),
                np.ascontiguousarray(own.matrices(slice(None), unit.polarisations), np.complex64),
                None if lost is None else np.ascontiguousarray(lost),
                own.flagged,
            )
