"""From visibilities to images on the celestial sphere.

The Earth turns slowly, so a fringe at any time of a series can be interpolated from a few times. Each sample
is shared out among those, with the interpolation's weights, and only they are transformed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.imaging.beams import beam_cells
from lofarfa.imaging.images import SkyImages, combine
from lofarfa.imaging.visibilities import Visibilities
from lofarfa.imaging.weighting import image_weights
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.frames import SIDEREAL_RAD_PER_S, SPEED_OF_LIGHT
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.imager import baseline_sum, baseline_uvw
from lofarfa.sky.nufft import visibilities_to_image

if TYPE_CHECKING:
    from lofarfa.mapping.restore import Deconvolution

#: Baselines, over all times and subbands, that share one transform.
BATCH_BASELINES = 2**18
#: A series is kept short enough to be held, and for the point-spread function to barely change in it.
_SERIES_SAMPLES, _SERIES_VALUES, _SERIES_S = 32, 2**22, 1200.0
_TOLERANCE = 3e-5  # of the interpolation, on the fastest fringe


class _Weighted(NamedTuple):
    """A sample's (2, polarisation, baseline) values times their `shares`, which add up to 1, of `weight`."""

    sample: Visibilities
    values: NDArray[np.complex64]
    shares: NDArray[np.float32]
    weight: float


class _Series(NamedTuple):
    """Samples of one array and subband, as (3, baseline) and (plane, baseline). `images` has no planes."""

    uvw: NDArray[np.float64]
    values: NDArray[np.complex64]
    images: SkyImages


class Gridder:
    """Adds up samples, each placed as the Earth stood at its time. A deconvolution gets them too.

    It is quickest if those of one subband follow each other.
    """

    def __init__(
        self, grid: SkyGrid, settings: ImageSettings, deconvolution: "Deconvolution | None" = None
    ) -> None:
        self.grid, self.settings, self.deconvolution = grid, settings, deconvolution
        self.series: list[_Weighted] = []
        self.batch: list[_Series] = []
        self.done: list[SkyImages] = []

    def add(self, sample: Visibilities) -> None:
        """It is passed over if it lacks a product that is needed, or if none of its baselines has weight."""
        if self.settings.polarised and not sample.is_polarised:
            return
        values, weights = sample.products() if self.settings.polarised else sample.stokes_i()
        weights = image_weights(sample, weights, self.grid, self.settings)
        if not (weight := float(weights.sum())) > 0:
            return
        if self.series and not self._continues(sample):
            self.end_series()
        shares = (weights * (1 / weight)).astype(np.float32)
        values *= shares
        self.series.append(_Weighted(sample, values, shares, weight))
        if self.deconvolution:
            own = sample.stokes_i()[0][0, 0], weights, sample.slots[: len(sample.hands)]
            self.deconvolution.add(sample.array, sample.time_s, sample.frequency_hz, *own)

    def _continues(self, sample: Visibilities) -> bool:
        first = self.series[0].sample
        return (
            (sample.frequency_hz, sample.array.key) == (first.frequency_hz, first.array.key)
            and abs(sample.time_s - first.time_s) <= _SERIES_S
            and len(self.series) < min(_SERIES_SAMPLES, _SERIES_VALUES / sample.data.size)
        )

    def end_series(self) -> None:
        """Let go of the samples so far. Call it before turning to another gridder."""
        if not self.series:
            return
        if sum(series.uvw.shape[1] for series in self.batch) > BATCH_BASELINES:
            self._transform()
        self.batch.append(_series(self.series, self.grid))
        self.series = []

    def _transform(self) -> None:
        grid, (uvw, values, parts) = self.grid, zip(*self.batch, strict=True)
        mean, self.batch = combine(parts), []
        for own, part in zip(values, parts, strict=True) if len(parts) > 1 else ():
            own *= np.float32(part.weight / mean.weight)
        planes = visibilities_to_image(
            _joined(uvw), _joined(values), grid.size, grid.pixel, phased=grid.phased
        )
        self.done = [combine([*self.done, replace(mean, planes=planes.reshape(2, -1, *planes.shape[1:]))])]

    def images(self) -> SkyImages | None:
        """The weighted mean of all that were added."""
        self.end_series()
        if self.batch:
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


def _joined(parts: Sequence[NDArray]) -> NDArray:
    return np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]


def _fringe_rate(sample: Visibilities, grid: SkyGrid) -> float:
    """The most, in rad/s, on any baseline and pixel."""
    reach = min(grid.size * grid.pixel, np.sqrt(2)) if grid.phased else 1.0
    wavelengths = sample.array.baseline_range_m[1] * sample.frequency_hz / SPEED_OF_LIGHT
    # The phase is a sinusoid in time, which adds a few harmonics of the Earth's rotation.
    return (2 * np.pi * wavelengths * reach + 4) * SIDEREAL_RAD_PER_S


def _interpolation(times_s: NDArray, rate: float) -> tuple[NDArray, NDArray] | None:
    """Chebyshev's nodes for fringes of that rate, and the (node, time) weights; None if they are no fewer."""
    half_s = max(float(times_s.max() - times_s.min()) / 2, 1e-3)
    count, error = 1, rate * half_s
    while error > _TOLERANCE and count < len(times_s):
        count += 1
        error *= rate * half_s / (2 * count)
    if count == len(times_s):
        return None
    orders, middle_s = np.arange(count), times_s.min() + half_s
    nodes, places = np.pi * (orders + 0.5) / count, np.arccos(((times_s - middle_s) / half_s).clip(-1, 1))
    weights = (2 * np.cos(np.outer(nodes, orders)) @ np.cos(np.outer(orders, places)) - 1) / count
    return middle_s + half_s * np.cos(nodes), weights


def _series(members: Sequence[_Weighted], grid: SkyGrid) -> _Series:
    samples, weights = [one.sample for one in members], np.array([one.weight for one in members])
    first, shares = samples[0], weights / weights.sum()
    times_s, half_s, half_hz, scale_errors = np.array(
        [(s.time_s, s.duration_s / 2, s.width_hz / 2, s.scaling.images.error) for s in samples]
    ).T
    nodes_s, frequency_hz, coverage = times_s, first.frequency_hz, members[0].shares
    values = members[0].values.reshape(-1, len(coverage))
    if len(members) > 1:
        nodes_s, mixing = _interpolation(times_s, _fringe_rate(first, grid)) or (
            times_s,
            np.eye(len(times_s)),
        )
        stack = np.stack([one.values.reshape(values.shape).view(np.float32) for one in members], axis=1)
        values = ((mixing * shares).astype(np.float32) @ stack).view(np.complex64).reshape(len(values), -1)
        coverage = shares.astype(np.float32) @ np.array([one.shares for one in members])
    positions_m = first.array.icrs_m(nodes_s) @ grid.axes.T
    images = SkyImages(
        first.array,
        grid,
        np.empty(0, np.float32),
        baseline_sum(coverage, positions_m[len(nodes_s) // 2], frequency_hz, grid.beam_probes()),
        float(weights.sum()),
        (float((times_s - half_s).min()), float((times_s + half_s).max())),
        (frequency_hz - float(half_hz.max()), frequency_hz + float(half_hz.max())),
        frequency_hz,
        all(sample.scaling.in_jansky for sample in samples),
        float(shares @ scale_errors),
        np.stack([sample.over_hands(sample.signals) for sample in samples], axis=-1) @ shares,
        frozenset(hand for sample in samples for hand in sample.hands),
        frozenset(name for sample in samples for name in sample.scaling.images.calibrators),
        beam_cells(times_s, frequency_hz, weights.tolist()),
    )
    return _Series(_joined([baseline_uvw(one, frequency_hz) for one in positions_m]), values, images)
