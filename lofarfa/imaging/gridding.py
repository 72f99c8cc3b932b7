"""From visibilities to images on the celestial sphere."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.imaging.images import SkyImages, combine
from lofarfa.imaging.visibilities import Visibilities
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.imager import baseline_sum, baseline_uvw, uniform_weights
from lofarfa.sky.nufft import visibilities_to_image

#: Baselines, over all times and subbands, that share one transform.
BATCH_BASELINES = 2**17


def make_images(samples: Iterable[Visibilities], grid: SkyGrid, settings: ImageSettings) -> SkyImages:
    """The weighted mean images of one or more samples, each placed on the sky as the Earth stood then."""
    return reduce(combine, (_image_batch(batch, grid, settings) for batch in _batches(samples)))


def _batches(samples: Iterable[Visibilities]) -> Iterator[list[Visibilities]]:
    batch: list[Visibilities] = []
    for sample in samples:
        if batch and (len(batch) + 1) * sample.data.shape[-1] > BATCH_BASELINES:
            yield batch
            batch = []
        batch.append(sample)
    yield batch


def _image_batch(samples: Sequence[Visibilities], grid: SkyGrid, settings: ImageSettings) -> SkyImages:
    positions_m = [sample.array.icrs_m(sample.time_s) @ grid.axes.T for sample in samples]
    uvw = [baseline_uvw(at, sample.frequency_hz) for at, sample in zip(positions_m, samples, strict=True)]
    values, weights = zip(*(sample.stokes_i() for sample in samples), strict=True)
    if settings.weighting == "uniform":
        cell = 1 / (grid.size * grid.pixel)
        weights = tuple(uniform_weights(*pair, cell) for pair in zip(uvw, weights, strict=True))
    sums = np.array([weight.sum() for weight in weights])
    weighted = np.concatenate(values, axis=1) * (np.concatenate(weights) / sums.sum())
    times_s, half_s, frequencies_hz, half_hz = np.array(
        [(s.time_s, s.duration_s / 2, s.frequency_hz, s.width_hz / 2) for s in samples]
    ).T
    return SkyImages(
        samples[0].array,
        grid,
        visibilities_to_image(
            np.concatenate(uvw, axis=1), weighted, grid.size, grid.pixel, phased=grid.phased
        ),
        _point_spread(samples, positions_m, weights, grid.beam_probes()) / sums.sum(),
        float(sums.sum()),
        (float((times_s - half_s).min()), float((times_s + half_s).max())),
        (float((frequencies_hz - half_hz).min()), float((frequencies_hz + half_hz).max())),
        float(sums @ frequencies_hz / sums.sum()),
    )


def _point_spread(
    samples: Sequence[Visibilities],
    positions_m: Sequence[NDArray],
    weights: Sequence[NDArray],
    probes: NDArray,
) -> NDArray[np.float64]:
    """It barely changes within a batch, so each subband's middle time stands for the others."""
    subbands: dict[Any, list[int]] = defaultdict(list)
    for number, sample in enumerate(samples):
        subbands[sample.frequency_hz, sample.array.key].append(number)
    psf = np.zeros(len(probes))
    for (frequency_hz, _), numbers in subbands.items():
        coverage = np.sum([weights[number] for number in numbers], axis=0)
        psf += baseline_sum(coverage, positions_m[numbers[len(numbers) // 2]], frequency_hz, probes)
    return psf
