"""From visibilities to images on the celestial sphere."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.imaging.beams import beam_cells
from lofarfa.imaging.images import SkyImages, combine
from lofarfa.imaging.visibilities import Visibilities
from lofarfa.imaging.weighting import image_weights
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.imager import baseline_sum, baseline_uvw
from lofarfa.sky.nufft import visibilities_to_image

if TYPE_CHECKING:
    from lofarfa.mapping.restore import Deconvolution

#: Baselines, over all times and subbands, that share one transform.
BATCH_BASELINES = 2**17


class _Placed(NamedTuple):
    """A sample with its antennas along the grid's axes, its baselines, and their values and weights."""

    sample: Visibilities
    positions_m: NDArray[np.float64]
    uvw: NDArray[np.float64]
    values: NDArray[np.complex64]
    weights: NDArray[np.float64]


class Gridder:
    """Adds up samples, each placed as the Earth stood at its time. A deconvolution gets them too."""

    def __init__(
        self, grid: SkyGrid, settings: ImageSettings, deconvolution: "Deconvolution | None" = None
    ) -> None:
        self.grid, self.settings, self.deconvolution = grid, settings, deconvolution
        self.batch: list[_Placed] = []
        self.done: list[SkyImages] = []

    def add(self, sample: Visibilities) -> None:
        """It is passed over if it lacks a product that is needed, or if none of its baselines has weight."""
        if self.settings.polarised and not sample.is_polarised:
            return
        positions_m = sample.array.icrs_m(sample.time_s) @ self.grid.axes.T
        uvw = baseline_uvw(positions_m, sample.frequency_hz)
        values, weights = sample.products() if self.settings.polarised else sample.stokes_i()
        weights = image_weights(sample, uvw, weights, self.grid, self.settings)
        if weights.any():
            if (len(self.batch) + 1) * len(weights) > BATCH_BASELINES:
                self._transform()
            self.batch.append(_Placed(sample, positions_m, uvw, values, weights))
            if self.deconvolution:
                own = sample.stokes_i()[0][0, 0], weights, sample.slots[: len(sample.hands)]
                self.deconvolution.add(sample.array, sample.time_s, sample.frequency_hz, *own)

    def _transform(self) -> None:
        if self.batch:
            self.done, self.batch = [combine([*self.done, _image_batch(self.batch, self.grid)])], []

    def images(self) -> SkyImages | None:
        """The weighted mean of all that were added."""
        self._transform()
        if not (self.done and self.deconvolution):
            return next(iter(self.done), None)
        beam_deg = self.grid.fit_beam(self.done[0].psf)
        return replace(self.done[0], restored=self.deconvolution.restored(self.grid, beam_deg))


def make_images(samples: Iterable[Visibilities], grid: SkyGrid, settings: ImageSettings) -> SkyImages | None:
    gridder = Gridder(grid, settings)
    for sample in samples:
        gridder.add(sample)
    return gridder.images()


def _image_batch(batch: Sequence[_Placed], grid: SkyGrid) -> SkyImages:
    samples, _, uvw, values, weights = zip(*batch, strict=True)
    sums = np.array([weight.sum() for weight in weights])
    total, shares = sums.sum(), sums / sums.sum()
    weighted = np.concatenate(values, axis=-1)
    weighted *= (np.concatenate(weights) / total).astype(np.float32)
    planes = visibilities_to_image(
        np.concatenate(uvw, axis=1),
        weighted.reshape(-1, weighted.shape[-1]),
        grid.size,
        grid.pixel,
        phased=grid.phased,
    )
    times_s, half_s, frequencies_hz, half_hz, scale_errors = np.array(
        [
            (s.time_s, s.duration_s / 2, s.frequency_hz, s.width_hz / 2, s.scaling.images.error)
            for s in samples
        ]
    ).T
    return SkyImages(
        samples[0].array,
        grid,
        planes.reshape(2, -1, grid.size, grid.size),
        _point_spread(batch, grid.beam_probes()) / total,
        float(total),
        (float((times_s - half_s).min()), float((times_s + half_s).max())),
        (float((frequencies_hz - half_hz).min()), float((frequencies_hz + half_hz).max())),
        float(shares @ frequencies_hz),
        all(sample.scaling.in_jansky for sample in samples),
        float(shares @ scale_errors),
        np.stack([sample.over_hands(sample.signals) for sample in samples], axis=-1) @ shares,
        frozenset(hand for sample in samples for hand in sample.hands),
        frozenset(name for sample in samples for name in sample.scaling.images.calibrators),
        beam_cells(times_s, frequencies_hz, sums.tolist()),
    )


def _point_spread(batch: Sequence[_Placed], probes: NDArray) -> NDArray[np.float64]:
    """It barely changes within a batch, so each subband's middle time stands for the others."""
    subbands: dict[Any, list[_Placed]] = defaultdict(list)
    for placed in batch:
        subbands[placed.sample.frequency_hz, placed.sample.array.key].append(placed)
    psf = np.zeros(len(probes))
    for (frequency_hz, _), own in subbands.items():
        coverage = np.sum([placed.weights for placed in own], axis=0)
        size = coverage.max()  # weights can be past the range of single precision
        psf += size * baseline_sum(coverage / size, own[len(own) // 2].positions_m, frequency_hz, probes)
    return psf
