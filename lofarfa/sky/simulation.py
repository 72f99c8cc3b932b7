"""Covariances of a known sky: R = G (sources + diffuse emission + emitters + receiver noise) Gᴴ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import as_stack, diagonal
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.predict import (
    POLARISATIONS,
    matrix_to_products,
    points_matrix,
    predict_diffuse,
    predict_points,
    predict_sources,
    products_to_matrix,
)
from lofarfa.threads import runs

_DIFFUSE_REFRESH_S = 10.0  # the short baselines that see it turn by a thousandth of a fringe in that time
_NODE_SPACING = 1e-3  # of the frequency; between nodes, that sky's longest baseline turns by 0.1 rad
_BATCH_BASELINES = 2**14  # matrices with so many in all are made together, and stay in cache


@dataclass(frozen=True, eq=False, kw_only=True)
class Emitter:
    """A transmitter or a flare. Give one of `point_enu_m`, `direction_enu` and `source`.

    Attributes
    ----------
    power : over an antenna's mean noise, sky included; or, for a `source`, in Jy before the dipole's beam
    span_s, band_hz : when and where it is on
    jones : its field on the X and Y dipoles. None is unpolarised, which takes two factors; a `source` then
        has its own `polarisation`, and passes through the beam's Jones matrix.
    """

    power: float
    point_enu_m: NDArray | None = None
    direction_enu: NDArray | None = None
    source: catalogue.Source | None = None
    span_s: tuple[float, float] = (-np.inf, np.inf)
    band_hz: tuple[float, float] = (0, np.inf)
    jones: tuple[complex, complex] | None = (1.0, 0.8 + 0.6j)

    def is_on(self, time_s: float, frequency_hz: float) -> bool:
        return self.span_s[0] <= time_s < self.span_s[1] and self.band_hz[0] <= frequency_hz < self.band_hz[1]


@dataclass(frozen=True, eq=False, kw_only=True)
class Scene:
    """An array, its faults and its sky. The same seed gives the same data, however they are cut up.

    `gain_spread` scales the errors of the gains. At 1, amplitudes differ by 10%, phases are arbitrary and
    delays differ by 5 ns; at 0 the data are calibrated and in Jy. `receiver_noise` is the range of the
    receivers' noise over the sky's power. `sky_model` is the diffuse sky; without `diffuse`, its power is
    spatially white.
    """

    array: AntennaArray
    sources: tuple[catalogue.Source, ...] = catalogue.SOURCES
    emitters: tuple[Emitter, ...] = ()
    diffuse: bool = True
    sky_model: DiffuseSky = GALAXY
    gain_spread: float = 0.0
    receiver_noise: tuple[float, float] = (0.15, 0.6)
    sample_noise: bool = True
    seed: int = 0

    @cached_property
    def _draws(self) -> NDArray[np.float64]:
        """(quantity, feed, antenna) numbers between −1 and 1."""
        return np.random.default_rng([self.seed, 0]).uniform(-1, 1, (4, 2, len(self.array)))

    @cached_property
    def _backgrounds(self) -> dict[float, dict[float, NDArray]]:
        """The latest refresh's `_background` at each frequency, kept from one block to the next."""
        return {}

    def gains(self, frequency_hz: float | NDArray) -> NDArray[np.complex128]:
        """(..., feed, antenna) at one frequency, or at (..., 1, 1)."""
        amplitude, phase, delay = self._draws[:3] * self.gain_spread
        return np.exp(0.17 * amplitude + 1j * (np.pi * phase + 2 * np.pi * 8.7e-9 * delay * frequency_hz))

    def apparent_jy(self, source: catalogue.Source, time_s: float, frequency_hz: float) -> float:
        """The mean of XX and YY."""
        return float(predict_sources(self.array, time_s, frequency_hz, (source,)).apparent_jy.mean())

    def _background(self, time_s: float, frequency_hz: float) -> NDArray[np.complex64]:
        """The diffuse sky's (input, input) covariance."""
        if (tick := time_s // _DIFFUSE_REFRESH_S) not in self._backgrounds:
            self._backgrounds.clear()
        if frequency_hz not in (latest := self._backgrounds.setdefault(tick, {})):
            where = self.array, (tick + 0.5) * _DIFFUSE_REFRESH_S, frequency_hz, self.sky_model
            products = predict_diffuse(*where, wavelengths=np.inf if self.diffuse else 0.0)
            latest[frequency_hz] = products_to_matrix(products)
        return latest[frequency_hz]

    def _coherencies(self, times_s: NDArray, directions_enu: NDArray, frequency_hz: float) -> NDArray:
        """(time, source, feed, feed) of the sources, toward (time, source, 3)."""
        minutes, index = np.unique(times_s // 60, return_inverse=True)  # sources fade over years
        fluxes = [
            [source.flux_jy(frequency_hz, 60 * minute) for source in self.sources] for minute in minutes
        ]
        shares = np.reshape([(1, *source.polarisation) for source in self.sources], (-1, 4))
        stokes = (np.array(fluxes)[index, :, None] * shares).reshape(-1, 4)
        points = predict_points(self.array, frequency_hz, directions_enu, stokes)
        return points.coherencies.reshape(*directions_enu.shape[:2], 2, 2)

    def _emission(self, emitter: Emitter, time_s: float, frequency_hz: float, noise_jy: float) -> NDArray:
        """The (input, input) covariance of an emitter."""
        power = emitter.power * noise_jy
        if emitter.source is not None:
            enu = self.array.icrs_to_enu(time_s) @ emitter.source.direction(time_s)
            stokes_jy = emitter.power * np.array([1, *emitter.source.polarisation])
            point = predict_points(self.array, frequency_hz, enu, stokes_jy)
            if emitter.jones is None:
                return point.matrix()
            power, vector = float(point.apparent_jy.mean()), point.wavefronts
        elif emitter.direction_enu is not None:
            vector = frames.steering(self.array.enu_m, frequency_hz, np.asarray(emitter.direction_enu)[None])
        else:
            point_m = np.asarray(emitter.point_enu_m, float)[None]
            spreading = 1 / np.linalg.norm(self.array.enu_m - point_m, axis=1, keepdims=True)
            vector = frames.near_steering(self.array.enu_m, frequency_hz, point_m)
            vector *= spreading / np.sqrt((spreading**2).mean())
        coherence = np.eye(2) if emitter.jones is None else np.outer(emitter.jones, np.conj(emitter.jones))
        return np.kron(power * coherence, vector @ vector.conj().T)

    def _add_to_sources(self, matrices: NDArray, places: list[tuple[float, float]], width_hz: float) -> None:
        """Add the diffuse sky, the receivers and the emitters to (place, input, input) covariances."""
        (low, high), count = self.receiver_noise, len(self.array)
        shares = low + (high - low) * (self._draws[3].ravel() + 1) / 2
        for matrix, autos, (time_s, hz) in zip(matrices, diagonal(matrices), places, strict=True):
            matrix += (background := _in_channel(partial(self._background, time_s), hz, width_hz))
            sky_jy = float((background[0, 0] + background[count, count]).real / 2)
            autos += (receivers := sky_jy * shares)
            for emitter in self.emitters:
                if emitter.is_on(time_s, hz):
                    matrix += self._emission(emitter, time_s, hz, sky_jy + receivers.mean())

    def observe(
        self,
        times_s: NDArray,
        frequencies_hz: NDArray,
        integration_s: float = 1.0,
        channel_width_hz: float = 195312.5,
    ) -> Block:
        """A block with all four correlation products."""
        times_s, frequencies_hz = (np.array(axis, float, ndmin=1) for axis in (times_s, frequencies_hz))
        count, n_samples = len(self.array), integration_s * channel_width_hz
        covariance = np.empty((len(times_s), len(frequencies_hz), 4, count, count), complex)
        directions = np.reshape([source.direction(times_s) for source in self.sources], (-1, len(times_s), 3))
        directions = directions.swapaxes(0, 1) @ self.array.icrs_to_enu(times_s).mT
        coherencies = cache(partial(self._coherencies, times_s, directions))

        def at_time(time: int, frequency_hz: float) -> NDArray:
            return coherencies(frequency_hz)[time]

        gains = self.gains(frequencies_hz[:, None, None]).reshape(-1, 2 * count)
        flat = covariance.reshape(-1, *covariance.shape[2:])
        for part in runs(len(flat), _BATCH_BASELINES // count**2):
            times, channels = np.divmod(np.arange(part.start, part.stop), len(frequencies_hz))
            places = list(zip(times_s[times].tolist(), frequencies_hz[channels].tolist(), strict=True))
            apparent = [
                _in_channel(partial(at_time, time), hz, channel_width_hz)
                for time, (_, hz) in zip(times.tolist(), places, strict=True)
            ]
            wavefronts = frames.steering(
                self.array.enu_m, frequencies_hz[channels, None, None], directions[times]
            )
            matrices = points_matrix(wavefronts, np.array(apparent))
            self._add_to_sources(matrices, places, channel_width_hz)
            if self.sample_noise:
                seeds = ([self.seed, round(time_s * 1e3), round(hz)] for time_s, hz in places)
                matrices = sample_covariance(matrices, n_samples, *map(np.random.default_rng, seeds))
            if self.gain_spread:
                matrices *= gains[channels, :, None] * gains[channels, None].conj()
            matrix_to_products(matrices, out=flat[part])
        return Block(
            covariance=covariance,
            weights=np.ones((*covariance.shape[:2], 1, 1, 1)),
            n_samples=np.full(covariance.shape[:2], n_samples),
            times_s=times_s,
            durations_s=np.full(len(times_s), integration_s),
            frequencies_hz=frequencies_hz,
            channel_width_hz=channel_width_hz,
            polarisations=POLARISATIONS,
            array=self.array,
        )


def _in_channel(spectrum: Callable[[float], NDArray], frequency_hz: float, width_hz: float) -> NDArray:
    """A smooth function of frequency. Narrow channels interpolate it between nodes that they share."""
    if width_hz > frequency_hz * _NODE_SPACING / 4:
        return spectrum(frequency_hz)
    node, share = divmod(math.log(frequency_hz) / _NODE_SPACING, 1)
    below, above = (spectrum(math.exp((node + step) * _NODE_SPACING)) for step in (0, 1))
    return below * (1 - share) + above * share


def sample_covariance(covariance: NDArray, n_samples: float, *generators: "np.random.Generator") -> NDArray:
    """What a correlator finds from that many Gaussian samples: a Wishart draw, after Bartlett.

    Each matrix of the (..., input, input) covariance takes one generator.
    """
    from scipy.linalg import blas, lapack

    count, n_samples = covariance.shape[-1], max(1, int(n_samples))
    rank, stack = min(count, n_samples), as_stack(covariance)
    draws = np.zeros(stack.shape, complex)
    for triangle, generator in zip(draws, generators, strict=True):
        triangle[:, :rank] = generator.standard_normal((count, 2 * rank), np.float32).view(np.complex64)
    degrees = n_samples - np.arange(rank, dtype=float)
    diagonal(draws)[:, :rank] = np.sqrt(2 * np.array([own.standard_gamma(degrees) for own in generators]))
    # A draw is (L T)(L T)ᴴ, and replaces its T. LAPACK sees the transposes, and reads one triangle of each.
    for matrix, triangle in zip(stack, draws, strict=True):
        factor, failed = lapack.zpotrf(matrix.T)
        if failed:
            raise np.linalg.LinAlgError("the covariance is not positive definite")
        root = blas.ztrmm(math.sqrt(0.5 / n_samples), triangle.T, factor, overwrite_b=True)
        half = lapack.zlauum(root[::-1, ::-1], lower=True, overwrite_c=True)[0].T[::-1, ::-1]
        np.add(half, half.conj().T, out=triangle)
    diagonal(draws)[:] /= 2
    return draws.reshape(covariance.shape)
