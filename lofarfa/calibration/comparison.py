"""The sky through two sets of gains."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky import catalogue
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.imager import direct_sum, sky_image

_SIZE = 256
_LEAST_UP = 0.17  # 10°


@dataclass(frozen=True, eq=False)
class Comparison:
    """Images of one subband and interval, first with the old gains and then with the new.

    Attributes
    ----------
    images : (2, size, size), as `sky_image` makes them
    directions : east, north and up of the calibrators that are well above the horizon
    contrasts : their brightness in each image, over its standard deviation
    independent : whether the new gains were found without these data
    """

    time_s: float
    frequency_hz: float
    images: NDArray[np.float32]
    directions: dict[str, NDArray]
    contrasts: dict[str, list[float]]
    independent: bool


def compare(block: Block, old: NDArray | None, new: NDArray, *, independent: bool) -> Comparison:
    """For a block of one time and channel, and (feed, antenna) gains. Both images use the same inputs."""
    array, time_s, frequency_hz = block.array, float(block.times_s[0]), float(block.frequencies_hz[0])
    gains = np.stack([np.where(np.isnan(new), np.nan, 1 if old is None else np.nan_to_num(old, nan=1)), new])
    with np.errstate(invalid="ignore"):
        corrections = 1 / gains[:, feeds(block.polarisations)[:, 0]]
    hands = block.covariance[0, 0] * corrections[..., None] * corrections[..., None, :].conj()
    counts = np.isfinite(hands).sum(axis=1) * ~np.eye(len(array), dtype=bool)
    matrices = np.where(counts > 0, np.nansum(hands, axis=1) / counts.clip(1), np.nan)
    images = sky_image(matrices, array.enu_m, frequency_hz, _SIZE)
    enu = catalogue.directions_enu(array, time_s, catalogue.CALIBRATORS)
    peaks = direct_sum(np.nan_to_num(matrices), array.enu_m, frequency_hz, enu)
    peaks /= (counts > 0).sum(axis=(1, 2))[:, None]
    contrasts = peaks / np.nanstd(images.astype(float), axis=(1, 2))[:, None]
    shown = {source.name: n for n, source in enumerate(catalogue.CALIBRATORS) if enu[n, 2] > _LEAST_UP}
    return Comparison(
        time_s,
        frequency_hz,
        images,
        {name: enu[number] for name, number in shown.items()},
        {name: contrasts[:, number].round(2).tolist() for name, number in shown.items()},
        independent,
    )
