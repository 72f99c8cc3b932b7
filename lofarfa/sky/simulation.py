"""Covariances of a known sky: R = G (sources + diffuse emission + emitters + receiver noise) Gᴴ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import diagonal
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.predict import (
    POLARISATIONS,
    PointSources,
    matrix_to_products,
    predict_diffuse,
    predict_points,
    predict_sources,
    products_to_matrix,
)

_DIFFUSE_REFRESH_S = 10.0  # the short baselines that see it turn by a thousandth of a fringe in that time
_NODE_SPACING = 1e-3  # of the frequency; between nodes, that sky's longest baseline turns by 0.1 rad
_NO_BEAM = np.eye(2, dtype=complex)[None]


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

    def gains(self, frequency_hz: float) -> NDArray[np.complex128]:
        """(feed, antenna)."""
        amplitude, phase, delay = self._draws[:3] * self.gain_spread
        return np.exp(0.17 * amplitude + 1j * (np.pi * phase + 2 * np.pi * 8.7e-9 * delay * frequency_hz))

    def apparent_jy(self, source: catalogue.Source, time_s: float, frequency_hz: float) -> float:
        """The mean of XX and YY."""
        return float(predict_sources(self.array, time_s, frequency_hz, (source,)).apparent_jy.mean())

    def _background(self, time_s: float, frequency_hz: float) -> NDArray[np.complex64]:
        """The diffuse sky's products."""
        if (tick := time_s // _DIFFUSE_REFRESH_S) not in self._backgrounds:
            self._backgrounds.clear()
        if frequency_hz not in (latest := self._backgrounds.setdefault(tick, {})):
            where = self.array, (tick + 0.5) * _DIFFUSE_REFRESH_S, frequency_hz, self.sky_model
            latest[frequency_hz] = predict_diffuse(*where, wavelengths=np.inf if self.diffuse else 0.0)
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
                return products_to_matrix(point.products())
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

    def _matrix(self, sky: NDArray, sky_jy: float, time_s: float, frequency_hz: float) -> NDArray:
        """The (input, input) covariance of the sky's products, the receivers and the emitters."""
        low, high = self.receiver_noise
        receivers = sky_jy * (low + (high - low) * (self._draws[3].ravel() + 1) / 2)
        covariance = products_to_matrix(sky)
        diagonal(covariance)[:] += receivers
        for emitter in self.emitters:
            if emitter.is_on(time_s, frequency_hz):
                covariance += self._emission(emitter, time_s, frequency_hz, sky_jy + receivers.mean())
        return covariance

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

        gains = [self.gains(frequency_hz).ravel() for frequency_hz in frequencies_hz]
        for time, time_s in enumerate(times_s.tolist()):
            for channel, hz in enumerate(frequencies_hz.tolist()):
                background = _in_channel(partial(self._background, time_s), hz, channel_width_hz)
                apparent = _in_channel(partial(at_time, time), hz, channel_width_hz)
                wavefronts = frames.steering(self.array.enu_m, hz, directions[time])
                sky = PointSources(directions[time], wavefronts, _NO_BEAM, apparent).products() + background
                matrix = self._matrix(sky, float(background[:2, 0, 0].real.mean()), time_s, hz)
                if self.sample_noise:
                    generator = np.random.default_rng([self.seed, round(time_s * 1e3), round(hz)])
                    matrix = sample_covariance(matrix, n_samples, generator)
                matrix *= np.outer(gains[channel], gains[channel].conj())
                covariance[time, channel] = matrix_to_products(matrix)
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


def sample_covariance(covariance: NDArray, n_samples: float, generator: "np.random.Generator") -> NDArray:
    """What a correlator finds from that many Gaussian samples: a Wishart draw, after Bartlett."""
    from scipy.linalg import blas, cholesky, lapack

    count, n_samples = len(covariance), max(1, int(n_samples))
    rank = min(count, n_samples)
    normals = generator.standard_normal((count, 2 * rank), np.float32).view(np.complex64)
    triangle = np.zeros((count, count), complex)
    triangle[:, :rank] = normals
    diagonal(triangle)[:rank] = np.sqrt(2 * generator.gamma(n_samples - np.arange(rank)))
    # The draw is (L T)(L T)ᴴ. LAPACK sees the transposes, and reads only one triangle of each.
    factor = cholesky(covariance.T, check_finite=False)
    root = blas.ztrmm(math.sqrt(0.5 / n_samples), triangle.T, factor, overwrite_b=True)
    half = lapack.zlauum(root[::-1, ::-1], lower=True, overwrite_c=True)[0].T[::-1, ::-1]
    diagonal(sample := half + half.conj().T)[:] /= 2
    return sample
