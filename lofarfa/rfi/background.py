"""What is known of a subband before any factor is explained: its reference, its gains, and what is up."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.stefcal import unit
from lofarfa.rfi.gains import WavefrontGains
from lofarfa.rfi.reference import Reference
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import any_polarisation, by_feed, normalised, share_in, span
from lofarfa.rfi.subband import STRONG, Subband
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.catalogue import Source
from lofarfa.sky.galaxy import DiffuseSky
from lofarfa.sky.predict import predict_diffuse
from lofarfa.sky.wavefront import (
    Wavefront,
    aperture_wavelengths,
    best_plane_wave,
    fit_wavefront,
    nearest_plane_waves,
)

_JUPITER_BELOW_HZ = 45e6  # its bursts end at 40 MHz
_REFRACTION = 0.02  # the sine of the depression from which a source is still heard
_GALAXY_WAVELENGTHS = 7.0  # on longer baselines it is fainter than the confusion, and slow to predict
_GALAXY_REFRESH_S = 90.0  # its fringes on those baselines turn by up to 0.14 radians in half that time
_CLEAR_MATCH, _SHARP_MATCH = 0.3, 0.85  # arbitrary phases give about 8 / antennas
#: J2000 degrees of the pulsars with the brightest pulses at low frequencies. Most are so near that
#: Faraday rotation within a subband leaves much of their linear polarisation.
_PULSARS = {
    "B0329+54": (53.248, 54.579),
    "B0531+21": (83.633, 22.014),
    "B0809+74": (123.748, 74.485),
    "B0823+26": (126.714, 26.623),
    "B0834+06": (129.274, 6.171),
    "B0950+08": (148.289, 7.927),
    "B1133+16": (174.013, 15.854),
    "B1237+25": (189.919, 24.897),
    "B1508+55": (227.357, 55.526),
    "B1919+21": (290.437, 21.884),
    "B1929+10": (293.058, 10.993),
}


@dataclass(frozen=True)
class _ByKey:
    """An array and a sky as the key of a cache. Each unit brings its own copy of the array."""

    key: Hashable
    array: AntennaArray = field(compare=False)
    sky: DiffuseSky = field(compare=False)


@lru_cache(maxsize=4)
def _galaxy(at: _ByKey, time_s: float, frequency_hz: float, polarisations: tuple[str, ...]) -> NDArray:
    return predict_diffuse(
        at.array, time_s, frequency_hz, at.sky, polarisations=polarisations, wavelengths=_GALAXY_WAVELENGTHS
    )


def sources_up(
    array: AntennaArray, time_s: float, frequency_hz: float, protect: tuple[Source, ...] = ()
) -> dict[Source, NDArray]:
    """East, north and up of the named sources that can be heard. Those to `protect` come first."""
    named = [s for s in catalogue.ALL_SOURCES if s != catalogue.JUPITER or frequency_hz < _JUPITER_BELOW_HZ]
    sources = tuple(dict.fromkeys((*protect, *named)))
    places = zip(sources, catalogue.directions_enu(array, time_s, sources), strict=True)
    return {source: enu for source, enu in places if enu[2] > -_REFRACTION}


def pulsars_up(array: AntennaArray, time_s: float) -> dict[str, NDArray]:
    """East, north and up of those of `_PULSARS` that are above the horizon."""
    places = frames.direction(*np.transpose(list(_PULSARS.values()))) @ array.icrs_to_enu(time_s).T
    return {name: enu for name, enu in zip(_PULSARS, places, strict=True) if enu[2] > 0}


@dataclass(frozen=True, eq=False)
class Background:
    """Everything here is in whitened units.

    Attributes
    ----------
    steady : (input, n) the reference's bright factors
    sources : as `sources_up` gives them
    ground : for each time, the (input, n) factors that turn with the ground, in an array that tracks
    """

    subband: Subband
    reference: Reference
    steady: NDArray
    gains: WavefrontGains
    sources: dict[Source, NDArray]
    diffuse: DiffuseSky
    ground: dict[float, NDArray]

    @property
    def array(self) -> AntennaArray:
        return self.subband.block.array

    @property
    def beam(self) -> float:
        """The array's resolution, in direction cosines."""
        return 1 / (1 + aperture_wavelengths(self.array.enu_m, self.reference.frequency_hz))

    @cached_property
    def galaxy(self) -> NDArray[np.complex64]:
        """(input, input) the predicted diffuse sky, through perfect gains, over its own power."""
        time_s = _GALAXY_REFRESH_S * round(self.reference.time_s / _GALAXY_REFRESH_S)
        polarisations = self.subband.block.polarisations
        products = _galaxy(
            _ByKey((self.array.key, id(self.diffuse)), self.array, self.diffuse),
            time_s,
            self.reference.frequency_hz,
            polarisations,
        )
        return self.subband.joined(products / products[0, 0, 0].real)

    def fit_galaxy(self, loadings: NDArray) -> Samples:
        """One matrix: the diffuse sky through the gains, in amounts that fit what bright factors leave."""
        gains, data = self.gains.values.astype(np.complex64), self.reference.matrix.without(loadings)
        model, count = self.galaxy * np.outer(gains, gains.conj()) * data.present[0], len(self.array)
        model, values = (own.reshape((self.subband.n_feeds, count) * 2) for own in (model, data.values[0]))
        sizes, amounts = (np.vecdot(model, own).sum(axis=1) for own in (model, values))
        amounts /= np.where(sizes.real > 0, sizes.real, np.inf)
        roots = np.sqrt(amounts.diagonal().real.clip(0))
        model *= (unit(amounts) * np.outer(roots, roots))[:, None, :, None]  # the X–Y phase is free
        return Samples(model.reshape(data.values.shape), data.present, data.n_samples)

    @cached_property
    def fitted_galaxy(self) -> Samples:
        """The same beside the `steady` factors."""
        return self.fit_galaxy(self.steady)

    def calibrated(self, columns: NDArray) -> NDArray:
        """(column × feed, antenna) of (input, column) signatures, without the phases of the gains."""
        return (columns.T * self.gains.phases.conj()).reshape(-1, len(self.array))

    def in_each_feed(self, wavefront: NDArray) -> NDArray:
        """(input, feed) a basis of an (antenna,) wavefront's signatures."""
        signature = self.gains.phases * np.tile(wavefront, self.subband.n_feeds)
        return span(by_feed(signature[:, None], self.subband.n_feeds))

    def in_any_polarisation(self, columns: NDArray) -> NDArray:
        """A basis of (input, n) signatures. The gains carry one feed's signature over to the other."""
        n_feeds, columns = self.subband.n_feeds, normalised(columns)
        if not (self.gains.confirmed and n_feeds == 2):
            return any_polarisation(columns, n_feeds)
        rows = self.calibrated(columns).reshape(-1, n_feeds, len(self.array))
        strongest = rows[np.arange(len(rows)), np.linalg.norm(rows, axis=2).argmax(axis=1)]
        carried = normalised(by_feed(self.gains.phases[:, None] * np.tile(strongest.T, (2, 1)), 2))
        own = any_polarisation(columns, n_feeds)
        return np.linalg.qr(np.hstack([own, span(carried[:, share_in(own, carried) < 0.3])]))[0]

    def fit_wave(
        self, columns: NDArray, frequency_hz: float, near: NDArray | None = None
    ) -> Wavefront | None:
        """The wave of (input, n) factors: any, or the plane one `near` a direction. None without gains.

        Gains that no calibrator confirms are believed only where they show a clear wave.
        """
        rows = self.calibrated(columns)
        size = np.linalg.norm(rows)
        if self.subband.block.tracks or size**2 <= 0.1 * np.linalg.norm(columns) ** 2:
            return None
        if near is None and not (self.gains.confirmed or self.subband.over_noise(columns) > STRONG):
            wave = best_plane_wave(rows, self.array.enu_m, frequency_hz)  # the ground is slow to search
        elif near is None:
            wave = fit_wavefront(rows, self.array, frequency_hz)
        else:
            (wave,) = nearest_plane_waves(rows.T / size, self.array.enu_m, frequency_hz, near[None])
        if wave.is_near and not self.gains.confirmed and wave.match < _SHARP_MATCH:
            wave = best_plane_wave(rows, self.array.enu_m, frequency_hz)  # the gains may be what bends it
        return wave if self.gains.confirmed or (wave.found and wave.match > _CLEAR_MATCH) else None
