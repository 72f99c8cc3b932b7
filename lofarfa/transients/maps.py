"""The first pass: a unit becomes maps of the SNR of a change, one for each sample and channel.

The maps lie on the grid of `sky.imager`, which is fixed to the ground. They wait in the run's private folder
until the second pass has searched them.
"""

import pickle
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.need import Need
from lofarfa.execution.step import Done
from lofarfa.factor.robust import robust_sigma
from lofarfa.factor.stacks import diagonal
from lofarfa.settings.search import SearchSettings
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.averaging import average_channels, average_times, block_intervals
from lofarfa.sky.block import Block, concatenate
from lofarfa.sky.imager import baseline_uvw, baseline_values, pairs, pixel_directions
from lofarfa.sky.nufft import visibilities_to_image
from lofarfa.threads import runs
from lofarfa.transients.cleaned import keep_cleaned
from lofarfa.transients.gains import SubbandGains, calibration_of
from lofarfa.transients.residual import Residual, Weighting, residual_of
from lofarfa.transients.steady import CACHED_ENTRIES, beam_sigma
from lofarfa.transients.transmitters import Transmitter, steady_transmitters

_PIXEL = 0.75  # of `beam_sigma`: a source between pixels loses 5% of its SNR, on average
_LOBE_PIXELS = 2.5  # the radius of what is put back: just under the width of the beam
DEEPEST_NULL = 0.2  # of the usual response; below it, a map's errors would pass for noise
_LEAST_WEIGHTED = 0.2  # of the noise: to weight down a weaker steady factor gains under 1% of SNR
_TOLERANCE = 1e-2  # of a map's peak, which is noise
LARGEST = 1e4  # SNR that half precision holds, with room to spare
MARGINS_PER_UNIT = 8  # with such margins, an event at the edge of a unit loses 5% of its SNR or so
_LEAST_ALONE = 8  # samples, whose own mean costs a short event 6% of its SNR
_PROBES = 2000  # pixels, whose scatter gives a map's noise to 3%
_LEAST_NOISE = 0.9  # of the thermal noise that the number of samples gives
TOO_SHORT = "fewer than two samples to compare: give a time series of the same subband"
_NOISIER = 1.15  # five times that error


@dataclass(frozen=True, eq=False)
class ChannelMaps:
    """What is known of one channel of a unit, besides the (time + 1, size, size) maps in the file `path`.

    Attributes
    ----------
    precision : (time, fitted time) the covariance of a pixel's samples with those at `fitted_s`, which are
        its own from `first` on, and around them any that the plan lent
    noise : of one sample, as apparent Stokes I in the units of the calibrated data
    level : that over the thermal noise
    bursts_enu, strays : (burst, 3) where strong bursts were put back, and (burst,) which are no plane wave
    transmitters : steady RFI
    confusion : the scatter of the steady sky's map, which is the last in the file
    cleaned : as `keep_cleaned` returns it, if the data are not as in the inputs
    """

    path: Path
    size: int
    frequency_hz: float
    width_hz: float
    times_s: NDArray[np.float64]
    fitted_s: NDArray[np.float64]
    first: int
    precision: NDArray[np.float32]
    noise: float
    level: float
    calibration: SubbandGains
    bursts_enu: NDArray[np.float64]
    strays: NDArray[np.bool_]
    transmitters: list[Transmitter]
    confusion: float
    cleaned: Block | None = None

    def load(self) -> NDArray[np.float16]:
        return np.load(self.path, mmap_mode="r")


def samples_per_unit(array: AntennaArray) -> int:
    """Enough to tell the longest event from the steady sky, where memory allows."""
    return 256 if len(array) <= 128 else 64


def map_size(array: AntennaArray, frequency_hz: float) -> int:
    """Pixels across the sky."""
    return max(8 * int(np.ceil(2 / (_PIXEL * beam_sigma(array, frequency_hz)) / 8)), 32)


def _rows_and_columns(enu: NDArray, size: int) -> tuple[NDArray, NDArray]:
    """(...) each, not rounded, of (..., 3) directions. Those at the horizon get a place above it."""
    radius = np.hypot(enu[..., 0], enu[..., 1])
    scale = size / 2 / np.maximum(radius / (1 - 2 / size), 1)
    return size // 2 + enu[..., 1] * scale, size // 2 - enu[..., 0] * scale


def to_pixels(enu: NDArray, size: int) -> NDArray[np.intp]:
    """(...) places in a flattened map of (..., 3) directions."""
    row, column = _rows_and_columns(enu, size)
    return (np.rint(row) * size + np.rint(column)).astype(np.intp)


@lru_cache(maxsize=4)
def sky_pixels(size: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The places that `to_pixels` can give, and their (pixel, 3) directions."""
    enu = pixel_directions(size).reshape(-1, 3)
    places = np.flatnonzero(enu[:, 2] > 0)
    return places, enu[places]


def map_noise(maps: NDArray) -> NDArray:
    """(map,) the robust scatter of (map, size, size) maps over the sky."""
    places = sky_pixels(maps.shape[-1])[0]
    return robust_sigma(maps.reshape(len(maps), -1)[:, places[:: len(places) // _PROBES + 1]], axis=1)


def scores(weighting: Weighting, response: NDArray, matrices: NDArray) -> NDArray[np.complex64]:
    """(n, baseline + 1) w W M W w of (n, p, p) matrices M: twice each baseline, then the trace."""
    count = len(response)
    first, second, _ = pairs(count)
    factors = (2 * response[first] * response[second]).astype(np.complex64)
    rows = np.empty((len(matrices), len(first) + 1), np.complex64)
    for part in runs(len(matrices), CACHED_ENTRIES // count**2):
        half = weighting.half_change(matrices[part])
        mirrored = half.reshape(len(half), -1).take(second * count + first, axis=1).conj()
        left = np.subtract(matrices[part], half, out=half)
        rows[part, :-1] = (baseline_values(left) - mirrored) * factors
        rows[part, -1] = (2 * diagonal(left) - diagonal(matrices[part])).real @ response**2
    return rows


def beamform(values: NDArray, array: AntennaArray, frequency_hz: float, size: int) -> NDArray[np.float32]:
    """(n, size, size) aᴴ M a, of `scores`; 0 below the horizon."""
    images = visibilities_to_image(
        baseline_uvw(array.enu_m, frequency_hz), values[:, :-1], size, 2 / size, tolerance=_TOLERANCE
    )
    images += values[:, -1:, None].real
    np.copyto(images, 0, where=np.isnan(images[0]))
    return images


def snr_maps(residual: Residual, first: int, stop: int, size: int) -> tuple[NDArray[np.float32], float]:
    """(time, size, size) C⁻¹x toward each pixel over its noise, and that noise in the data's units."""
    array, feeds = residual.block.array, list(residual.feeds.values())
    weightings = [residual.weighting(feed, _LEAST_WEIGHTED) for feed in feeds]
    fills = [feed.present.mean(axis=0).sum() / np.count_nonzero(feed.response) ** 2 for feed in feeds]
    maps, noises = np.empty((stop - first, size, size), np.float32), []
    for times in residual.pieces(first, stop):
        changes, powers = [], []
        for feed, weighting in zip(feeds, weightings, strict=True):
            weighting = weighting.with_nulls(residual.nulled(feed, times))
            changes += [scores(weighting, feed.response, feed.values[times])]
            # The noise of a beam is its own power.
            powers += [
                scores(weighting, feed.response, feed.whole + np.eye(len(array), dtype=np.float32)[None])
            ]
        images = beamform(
            np.vstack([*powers, sum(changes[1:], changes[0])]), array, residual.frequency_hz, size
        )
        variance = np.tensordot(np.array(fills, np.float32), images[: len(feeds)] ** 2, 1)
        usual = float(np.median(variance[variance > 0][:: max(size // 32, 1)]))
        noises.append(np.mean([feed.unit for feed in feeds]) / np.sqrt(usual))
        scale = np.maximum(variance, DEEPEST_NULL**2 * usual) ** -0.5
        np.multiply(images[len(feeds) :], scale, out=maps[times.start - first : times.stop - first])
    return maps, float(np.median(noises))


def _put_back(maps: NDArray, enu: NDArray, snr: NDArray) -> None:
    """Add a (time,) light curve at (time or 1, 3) directions, as a main lobe without sidelobes.

    The lobe has one top and no edge, so a source peaks at its own place as the sky turns over the pixels.
    """
    size, steps = maps.shape[-1], np.mgrid[-2:3, -2:3].reshape(2, 1, -1)
    exact = np.array(_rows_and_columns(enu, size))[..., None]
    rows, columns = around = np.rint(exact).astype(np.intp) + steps
    lobe = (1 - ((around - exact) ** 2).sum(axis=0) / _LOBE_PIXELS**2).clip(0)
    places = (rows * size + columns).clip(0, size**2 - 1)
    maps.reshape(len(maps), -1)[np.arange(len(maps))[:, None], places] += snr[:, None] * lobe


def _restore(maps: NDArray, residual: Residual, own: slice) -> None:
    """Put back the bright sources' changes and the bursts, scaled down if need be to fit half precision."""
    for feed in residual.feeds.values():
        noise = 1 + feed.source_means / np.sqrt(residual.n_samples)  # each source adds to its own
        paths = [*residual.sources_enu[own].swapaxes(0, 1), *(burst.wave.enu[None] for burst in feed.bursts)]
        curves = [*(feed.source_snr / noise).T, *(burst.snr for burst in feed.bursts)]
        for enu, snr in zip(paths, curves, strict=True):
            _put_back(
                maps, enu, snr[own] / np.sqrt(len(residual.feeds)) / max(np.abs(snr).max() / LARGEST, 1)
            )


def steady_map(residual: Residual, size: int) -> NDArray[np.float32]:
    """(1, size, size) the steady sky on the long baselines, as the SNR that it would have in one sample."""
    feeds, long = list(residual.feeds.values()), ~residual.mask[0]
    weights = np.array([np.outer(feed.response, feed.response) * feed.present.any(axis=0) for feed in feeds])
    total = (np.array([feed.steady for feed in feeds]) * weights * long).sum(axis=0)
    scale = np.sqrt(residual.n_samples * (weights**2).sum()) / max((weights**2 * long).sum(), 1)
    values = np.append(2 * scale * baseline_values(total), 0)[None]
    image = beamform(values, residual.block.array, residual.frequency_hz, size)
    for feed in feeds:
        means = (
            feed.source_means / (1 + feed.source_means / np.sqrt(residual.n_samples)) / np.sqrt(len(feeds))
        )
        for enu, mean in zip(residual.sources_enu[len(residual.sources_enu) // 2], means, strict=True):
            _put_back(image, enu[None], mean[None])
    return image


def _weighted(maps: NDArray, precision: NDArray, own: slice) -> tuple[NDArray, float]:
    """Scale maps in place by their measured noise. Returns their precision then, and the usual noise."""
    variances, excess = precision.diagonal()[own], np.ones(len(precision), np.float32)
    levels = map_noise(maps) / np.sqrt(variances.clip(1e-6))
    usual = max(float(np.median(levels[variances > 0])), _LEAST_NOISE)
    excess[own] = np.where(levels > _NOISIER * usual, levels / usual, 1)
    maps *= (1 / (usual * excess[own] ** 2))[:, None, None]
    return precision[own] / np.outer(excess[own], excess), usual


def sampled(block: Block, settings: SearchSettings) -> Block:
    """At the resolution of the search, with the gains still in the data."""
    block = block if settings.channels else average_channels(block)
    return average_times(block, block_intervals(block, settings.average))


def _with_neighbours(block: Block, settings: SearchSettings) -> tuple[Block, slice]:
    """A block at the search's resolution between those that the plan lends it, and its own times there."""
    own = sampled(block.parallel_hands(), settings)
    parts = [own, *(sampled(other.parallel_hands(), settings) for other in block.nearby)]
    whole = concatenate(sorted(parts, key=lambda part: part.times_s[0]))
    first = int(np.searchsorted(whole.times_s, own.times_s[0]))
    return whole, slice(first, first + len(own.times_s))


class MapResult(NamedTuple):
    """The file that lists a unit's maps, why some channels have none, its votes on a mirror, its need."""

    path: Path
    problems: list[str]
    votes: int
    need: Need


@dataclass(frozen=True)
class ResidualTask:
    """Makes the maps of a unit. `path` is to list them. `is_cleaned` if it is no longer as in the inputs."""

    settings: SearchSettings
    size: int
    path: Path
    is_cleaned: bool = False

    def __call__(self, incoming: Block) -> Done:
        cleaned = sampled(incoming, self.settings) if self.is_cleaned else None
        # What the plan lends has not been cleaned, so a unit that can do without it does.
        is_alone = cleaned and len(cleaned.times_s) >= _LEAST_ALONE
        block, own = _with_neighbours(replace(incoming, nearby=()) if is_alone else incoming, self.settings)
        calibrations, need = calibration_of(incoming, self.settings)
        made, rows = [], []
        for channel, calibration in enumerate(calibrations):
            residual = residual_of(block, channel, calibration.gains)
            rows.append(_row(block, own, channel, residual, calibration))
            if residual is None or not residual.model.weights[own].any():
                continue
            maps, noise = snr_maps(residual, own.start, own.stop, self.size)
            precision, level = _weighted(maps, residual.model.precision, own)
            _restore(maps, residual, own)
            path = self.path.with_name(f"{self.path.name}_{channel}.npy")
            steady = steady_map(residual, self.size)
            np.save(path, np.concatenate([maps, steady]).clip(-6 * LARGEST, 6 * LARGEST).astype(np.float16))
            bursts = [burst for feed in residual.feeds.values() for burst in feed.bursts]
            made.append(
                ChannelMaps(
                    path,
                    self.size,
                    residual.frequency_hz,
                    block.channel_width_hz,
                    block.times_s[own],
                    block.times_s,
                    own.start,
                    precision,
                    noise * level,
                    level,
                    calibration,
                    np.reshape([burst.wave.enu for burst in bursts], (-1, 3)),
                    np.array([burst.is_stray for burst in bursts], bool),
                    steady_transmitters(residual),
                    float(map_noise(steady)[0]),
                    cleaned and keep_cleaned(cleaned, channel, path),
                )
            )
        self.path.write_bytes(pickle.dumps(made))
        problems = [row["status"] for row in rows if row["status"] != "ok"]
        votes = min(one.votes for one in calibrations)
        return Done(incoming, rows, MapResult(self.path, problems, votes, need))


def load_maps(path: Path) -> list[ChannelMaps]:
    """What a `ResidualTask` of this run left in the run's private folder, wherever that has been moved to."""
    return [replace(maps, path=path.with_name(maps.path.name)) for maps in pickle.loads(path.read_bytes())]


def _row(
    block: Block, own: slice, channel: int, residual: Residual | None, calibration: SubbandGains
) -> dict[str, Any]:
    """Of fits.ecsv."""
    feeds = list(residual.feeds.values()) if residual else []
    return {
        "time": frames.iso_time(block.times_s[own].mean()),
        "frequency": float(block.frequencies_hz[channel]),
        "polarisation": "+".join(block.polarisations),
        "n_factors": max((len(feed.bursts) for feed in feeds), default=0),
        "status": "ok" if residual else calibration.problem or TOO_SHORT,
        "method": "least-squares",
        "n_antennas": max((np.count_nonzero(feed.response) for feed in feeds), default=0),
    }
