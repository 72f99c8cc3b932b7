"""Data that an earlier stage has changed, kept on disk for the second look: the inputs do not hold them."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.block import Block, concatenate


def _file(maps_path: Path) -> Path:
    return maps_path.with_stem(f"{maps_path.stem}_cleaned")


def keep_cleaned(block: Block, channel: int, maps_path: Path) -> Block:
    """Save one channel beside its maps. Returns all of it but the matrices."""
    own = slice(channel, channel + 1)
    np.save(_file(maps_path), block.covariance[:, own])
    return replace(
        block,
        covariance=block.covariance[:, own, :, :0, :0].copy(),
        weights=np.ones((len(block.times_s), 1, len(block.polarisations), 1, 1), np.float32),
        n_samples=block.n_samples[:, own],
        frequencies_hz=block.frequencies_hz[own],
        channels_per_subband=1,
        outliers=None if block.outliers is None else block.outliers[:, own],
        gains=None,
        nearby=(),
        spectra=None,
    )


def read_cleaned(kept: Iterable[tuple[Block, Path]], span_s: NDArray) -> Block | None:
    """What `keep_cleaned` saved of one channel within a span of time. None if there is nothing."""
    parts, last_s = [], span_s[0]
    for block, maps_path in sorted(kept, key=lambda pair: pair[0].times_s[0]):
        times = slice(*np.searchsorted(block.times_s, [last_s, span_s[1]], side="right"))
        if times.start < times.stop:
            matrices = np.array(np.load(_file(maps_path), mmap_mode="r")[times])
            parts.append(replace(block.at(times), covariance=matrices))
            last_s = parts[-1].times_s[-1]
    return concatenate(parts) if parts else None
