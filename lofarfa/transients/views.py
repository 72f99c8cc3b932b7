"""A second look at the data of a trigger: one channel's four products, filtered with its light curve."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.xy_phase import solve_xy_phase
from lofarfa.execution.plan import Series, series_key
from lofarfa.factor.stacks import adjoint, power
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import ingest
from lofarfa.settings.search import SearchSettings
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block, concatenate
from lofarfa.transients.cleaned import read_cleaned
from lofarfa.transients.maps import DEEPEST_NULL, MARGINS_PER_UNIT, ChannelMaps, sampled, samples_per_unit
from lofarfa.transients.residual import Residual, Target, projector, residual_of, scaled
from lofarfa.transients.spectra import Spectra
from lofarfa.transients.triggers import Pulse, light_curve

BEFORE, DURING, AFTER = range(3)
_AROUND = 16  # the least samples on either side, whose noise then costs 2% of a short event's SNR
_UNKNOWN_XY_RAD = 0.5  # a greater error is no longer one that can be propagated
_UNSOLVED_XY_RAD = 0.35  # what observatories' tables leave of the X–Y phase


@dataclass(frozen=True, eq=False)
class View:
    """Matrices are over the feeds that have data, X before Y, and in the units of `Feed.values`.

    Attributes
    ----------
    sums : (3, input, input) hᵀC⁻¹x, for the light curve h moved to before the event, as it is, and after it
    variances : (3,) of an entry of those
    present : (input, input)
    inverse, away : (feed, p, p) W with its nulls, and the projection away from other bursts
    responses, units : (feed, p) and (feed,), as in `Feed`
    level : the measured noise over that of `variances`
    strong : whether the event is a factor in its own right
    """

    array: AntennaArray
    time_s: float
    frequency_hz: float
    subband_hz: float
    n_samples: float
    feeds: list[int]
    sums: NDArray[np.complex64]
    variances: NDArray[np.float64]
    present: NDArray[np.float32]
    inverse: NDArray[np.complex64]
    away: NDArray[np.complex64]
    responses: NDArray[np.float32]
    units: NDArray[np.float64]
    level: float
    strong: bool
    xy_phase: float
    xy_error: float

    @cached_property
    def to_enu(self) -> NDArray[np.float64]:
        return self.array.icrs_to_enu(self.time_s)

    def part(self, matrices: NDArray, row: int, column: int) -> NDArray:
        """One product of (..., input, input) matrices, by the places of its feeds in `feeds`."""
        count = len(self.array)
        return matrices[..., row * count : (row + 1) * count, column * count : (column + 1) * count]

    def wavefronts(self, directions: NDArray) -> NDArray[np.complex64]:
        """(p, direction) of (direction, 3) ICRS vectors."""
        return frames.steering(self.array.enu_m, self.frequency_hz, directions @ self.to_enu.T).astype(
            np.complex64
        )

    def beams(
        self, directions: NDArray, row: int, column: int, when: int = DURING
    ) -> tuple[NDArray, NDArray]:
        """(direction,) the matched filter of one product, and what a source of amount 1 gives it."""
        signatures = self.responses[[row, column], :, None] * self.wavefronts(directions)
        filters = self.inverse[[row, column]] @ signatures
        matched = filters.conj() * signatures
        responses = (matched[0] * (self.part(self.present, row, column) @ matched[1].conj())).sum(axis=0)
        sums = (filters[0].conj() * (self.part(self.sums[when], row, column) @ filters[1])).sum(axis=0)
        return sums, responses.real.clip(1e-6)

    def stokes_i(self, directions: NDArray, when: int = DURING) -> NDArray[np.float64]:
        """(direction,) as in a map: the parallel hands together, with the variance `variances[when]`."""
        sums, responses = np.sum(
            [self.beams(directions, feed, feed, when) for feed in range(len(self.feeds))], axis=0
        )
        least = DEEPEST_NULL**2 * sum(self.part(self.present, f, f).sum() for f in range(len(self.feeds)))
        return sums.real / (self.level * np.sqrt(np.maximum(responses.real, least)))

    def apparent(self, direction: NDArray) -> tuple[NDArray, NDArray]:
        """XX, YY, Re XY and Im XY of the event in the data's units, with variances; NaN if unmeasured."""
        values, variances = np.full((2, 4), np.nan)
        slots = {(place, place): feed for place, feed in enumerate(self.feeds)}
        if len(self.feeds) == 2 and self.part(self.present, 0, 1).any():
            slots[0, 1] = 2
        for (row, column), slot in slots.items():
            (total,), (response,) = self.beams(direction[None], row, column)
            unit, seen = np.sqrt(self.units[row] * self.units[column]), response * self.variances[DURING]
            values[slot], variances[slot] = unit * total.real / seen, (unit * self.level) ** 2 / seen
            if slot == 2:
                values[3], variances[2:] = unit * total.imag / seen, variances[2] / 2
        return values, variances

    def excess(self) -> NDArray[np.complex64]:
        """(input, input) what the event adds, over the noise power, with its X–Y phase taken out."""
        filters = np.zeros(self.present.shape, np.complex64)
        for place, matrix in enumerate(self.away if self.strong else map(_root, self.inverse)):
            self.part(filters, place, place)[...] = matrix * np.exp(1j * self.xy_phase * place)
        return (
            filters
            @ self.sums[DURING]
            @ adjoint(filters)
            / (self.variances[DURING] * np.sqrt(self.n_samples))
        )


def _root(matrix: NDArray) -> NDArray:
    """W^½, which leaves the noise white."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.sqrt(values.clip(0))) @ adjoint(vectors)


def view_of(
    chunks: Sequence[Chunk],
    spectra: Spectra,
    channel: int,
    pulse: Pulse,
    target: Target,
    settings: SearchSettings,
    cross_hands: bool,
) -> View | None:
    """Read one channel around a pulse again. None if there is nothing of it."""
    bank = spectra.bank
    start = pulse.start + pulse.dm * bank.delays[channel]
    if not light_curve(np.arange(spectra.count), start, pulse.width) @ spectra.filled[channel]:
        return None
    around, maps = (
        max(samples_per_unit(spectra.array) / MARGINS_PER_UNIT, _AROUND, 2 * pulse.width),
        spectra.unit_at(channel, start + pulse.width / 2),
    )
    span_s = spectra.time_s(np.array([np.floor(start - around), np.ceil(start + pulse.width + around)]) - 0.5)
    if maps.cleaned:
        alike = (one for one in spectra.units if one.frequency_hz == maps.frequency_hz)
        products = maps.cleaned.polarisations
        kept = (
            (one.cleaned, one.path) for one in alike if one.cleaned and one.cleaned.polarisations == products
        )
        block = read_cleaned(kept, span_s)
        block = block if cross_hands or not block else block.parallel_hands()
    else:
        block = _read(chunks, maps.frequency_hz, span_s, settings, cross_hands)
    if block is None or (residual := residual_of(block, 0, maps.calibration.gains, target)) is None:
        return None
    samples, shift = np.rint((block.times_s - spectra.start_s) / bank.sample_s), np.ceil(pulse.width) + 1
    curves = light_curve(samples, start + shift * np.arange(-1, 2)[:, None], pulse.width).astype(np.float32)
    if not curves[DURING] @ residual.model.weights:
        return None
    return _view(residual, curves, maps)


def _read(
    chunks: Sequence[Chunk], frequency_hz: float, span_s: NDArray, settings: SearchSettings, cross_hands: bool
) -> Block | None:
    def channel_of(chunk: Chunk) -> int | None:
        offsets = np.abs(
            (chunk.frequencies_hz if settings.channels else chunk.subband_frequencies_hz) - frequency_hz
        )
        return int(offsets.argmin()) if offsets.min() < chunk.channel_width_hz / 2 else None

    own = [
        chunk
        for chunk in chunks
        if channel_of(chunk) is not None and chunk.times_s[0] < span_s[1] and chunk.times_s[-1] > span_s[0]
    ]
    if not own or (channel := channel_of(own[0])) is None:
        return None
    series = Series([chunk for chunk in own if series_key(chunk) == series_key(own[0])])
    count = 1 if settings.channels else own[0].channels_per_subband
    cuts = series.cuts(np.arange(*np.searchsorted(series.times_s, span_s)))
    blocks = [
        ingest(
            replace(cut.cut_channels(channel * count, (channel + 1) * count, count), caltable=None),
            cross_hands=cross_hands,
            screen=True,
        )
        for cut in sorted(cuts, key=lambda cut: cut.times_s[0])
    ]
    return sampled(concatenate(blocks), settings) if blocks else None


def _view(residual: Residual, curves: NDArray, maps: ChannelMaps) -> View:
    gains = maps.calibration.gains
    block, model, feeds = residual.block, residual.model, list(residual.feeds.values())
    count, on = len(block.array), np.flatnonzero(curves[DURING])
    times = slice(int(on[0]), int(on[-1]) + 1)
    size = len(feeds) * count
    sums, present = np.zeros((3, size, size), np.complex64), np.zeros((size, size), np.float32)

    def put(row: int, column: int, values: NDArray, has: NDArray) -> None:
        rows, columns = slice(row * count, (row + 1) * count), slice(column * count, (column + 1) * count)
        sums[:, rows, columns] = np.tensordot(curves.astype(np.complex64), values, 1)
        present[rows, columns] = has[0] if len(has) == 1 else np.average(has, 0, curves[DURING])
        if row != column:
            sums[:, columns, rows], present[columns, rows] = (
                adjoint(sums[:, rows, columns]),
                present[rows, columns].T,
            )

    for place, feed in enumerate(feeds):
        put(place, place, feed.values, feed.present)
    xy_phase, xy_error = 0.0, np.inf
    if len(feeds) == 2 and len(block.polarisations) == 4:
        values, has = scaled(block.covariance[:, 0, 2], feeds[0].factors, feeds[1].factors, model.weights)
        model.take_off(values, has)
        put(0, 1, values, has)
        xy_phase, xy_error = _xy_phase(block, gains, np.flatnonzero(model.weights * (curves[DURING] == 0)))
    nulled = [residual.nulled(feed, times) for feed in feeds]
    return View(
        array=block.array,
        time_s=float(np.average(block.times_s, weights=curves[DURING])),
        frequency_hz=residual.frequency_hz,
        subband_hz=maps.calibration.frequency_hz,
        level=maps.level,
        n_samples=float(block.n_samples.max()),
        feeds=list(residual.feeds),
        sums=sums,
        variances=np.vecdot(curves, curves @ model.precision).astype(float),
        present=present,
        inverse=np.array(
            [residual.weighting(f).with_nulls(n).matrix for f, n in zip(feeds, nulled, strict=True)]
        ),
        away=np.array([projector(n[:, f.strong.sum() :]) for f, n in zip(feeds, nulled, strict=True)]),
        responses=np.array([feed.response for feed in feeds]),
        units=np.array([feed.unit for feed in feeds]),
        strong=any(
            power(curves[DURING] @ burst.snr) > count * curves[DURING].sum()
            for f in feeds
            for burst in f.kept
        ),
        xy_phase=xy_phase,
        xy_error=xy_error,
    )


def _xy_phase(block: Block, gains: NDArray, quiet: NDArray) -> tuple[float, float]:
    """And its error, from the times without the event. Calibrated data keep theirs, if it may hold."""
    found = solve_xy_phase((block.at(quiet) if len(quiet) else block).with_gains(gains))
    phase, error = float(found.phase[0]), float(found.error[0])
    if (gains == 1).all() and not (found.known[0] and abs(phase) > 3 * error):
        return 0.0, min(error, _UNSOLVED_XY_RAD) if block.calibrated else np.inf
    return (phase, error) if error < _UNKNOWN_XY_RAD else (0.0, np.inf)
