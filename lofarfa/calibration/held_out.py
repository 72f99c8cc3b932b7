"""Trying the old and the new table on an interval that the new one was not made from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.records import succeeded, usable_gains
from lofarfa.sky import catalogue
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.imager import direct_sum, sky_image

_SPARE_SUBBANDS = 8  # with this many, the band fit does not miss one
_SIZE = 256
#: The images use so many, from the middle of the array: any station's, and about what their pixels resolve.
MOST_ANTENNAS = 192
_LOWEST_SOURCE = np.sin(np.radians(10))


@dataclass(frozen=True, eq=False)
class Sample:
    """The raw parallel hands of one interval and subband, which a task keeps for the comparison.

    Attributes
    ----------
    record : its number among the unit's records, and once collected among the run's
    covariance, feeds : (hand, antenna, antenna), and the (hand,) feed of each
    gains : (feed, antenna) its own solution
    """

    record: int
    array: AntennaArray
    time_s: float
    frequency_hz: float
    covariance: NDArray[np.complex64]
    feeds: NDArray[np.intp]
    gains: NDArray[np.complex64]


@dataclass(frozen=True, eq=False)
class Comparison:
    """Images of a sample, first with the old gains and then with the new.

    Attributes
    ----------
    images : (2, size, size), as `sky_image` makes them
    directions : east, north and up of the calibrators that are well above the horizon
    contrasts : their brightness in each image, over its standard deviation
    independent : whether the new gains were found without these data
    """

    sample: Sample
    images: NDArray[np.float32]
    directions: dict[str, NDArray]
    contrasts: dict[str, list[float]]
    independent: bool


def _middle_record(summaries: NDArray, usable: NDArray) -> int:
    """Of the records with the most (record, feed) usable solutions, a precise one from mid-band."""
    rows = np.flatnonzero(usable.sum(axis=1) == usable.sum(axis=1).max())
    frequencies_hz = summaries["frequency_hz"][rows]
    low = np.quantile(frequencies_hz, 0.3, method="lower")
    high = np.quantile(frequencies_hz, 0.7, method="higher")
    middle = rows[(low <= frequencies_hz) & (frequencies_hz <= high)]
    errors = np.where(usable, summaries["error"], 0).sum(axis=1)[middle]
    return int(middle[np.argsort(errors)[len(middle) // 4]])


def take_sample(block: Block, records: NDArray) -> Sample:
    """From an averaged block and its (interval, subband) records."""
    number = _middle_record(records.ravel(), succeeded(records.ravel()))
    time, channel = np.unravel_index(number, records.shape)
    return Sample(
        number,
        block.array,
        float(block.times_s[time]),
        float(block.frequencies_hz[channel]),
        block.covariance[time, channel, : block.n_parallel].astype(np.complex64),
        feeds(block.polarisations[: block.n_parallel])[:, 0],
        usable_gains(records[time, channel]),
    )


def choose_sample(
    samples: Sequence[Sample], summaries: NDArray, usable: NDArray
) -> tuple[Sample | None, bool]:
    """The sample to compare on, if any was solved, and whether the table can be made without it."""
    numbers = [sample.record for sample in samples]
    if not usable[numbers].any():
        return None, False
    sample = samples[_middle_record(summaries[numbers], usable[numbers])]
    frequencies_hz = summaries["frequency_hz"][usable.sum(axis=1) >= usable[sample.record].sum()]
    repeated = (frequencies_hz == sample.frequency_hz).sum() > 1
    return sample, bool(repeated or len(np.unique(frequencies_hz)) >= _SPARE_SUBBANDS)


def compare(sample: Sample, old: NDArray | None, new: NDArray, *, independent: bool) -> Comparison:
    """Image a sample through two sets of (feed, antenna) gains. Both images use the same inputs."""
    array, frequency_hz = sample.array, sample.frequency_hz
    inner = np.sort(np.argsort(np.linalg.norm(array.enu_m, axis=1))[:MOST_ANTENNAS])
    places_m, covariance = array.enu_m[inner], sample.covariance[:, inner[:, None], inner]
    gains = np.stack([np.ones_like(new) if old is None else np.nan_to_num(old, nan=1), new])[..., inner]
    known = np.isfinite(gains[1, sample.feeds])
    present = np.isfinite(covariance) & known[:, :, None] & known[:, None] & ~np.eye(len(inner), dtype=bool)
    counts = present.sum(axis=0, dtype=np.float32)
    shares = np.where(present, covariance, 0) * (1 / counts.clip(1))
    corrections = (1 / np.where(known, gains[:, sample.feeds], 1)).astype(np.complex64)
    matrices = np.einsum("hij,thi,thj->tij", shares, corrections, corrections.conj())
    enu = catalogue.directions_enu(array, sample.time_s, catalogue.CALIBRATORS)
    peaks = direct_sum(matrices, places_m, frequency_hz, enu) / np.count_nonzero(counts)
    matrices[:, counts == 0] = np.nan
    images = sky_image(matrices, places_m, frequency_hz, _SIZE)
    contrasts = peaks / np.nanstd(images.astype(float), axis=(1, 2))[:, None]
    shown = {source.name: n for n, source in enumerate(catalogue.CALIBRATORS) if enu[n, 2] > _LOWEST_SOURCE}
    return Comparison(
        sample,
        images,
        {name: enu[number] for name, number in shown.items()},
        {name: contrasts[:, number].round(2).tolist() for name, number in shown.items()},
        independent,
    )
