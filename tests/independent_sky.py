"""Observations of a sky and through a beam that lofarfa's own model has no part in.

The beam is EveryBeam's, the diffuse sky is the Global Sky Model of Zheng et al. in LOFARFA_DATA/sky, the
coordinates are Astropy's, and the sum is direct. A test that calls this is skipped if a part is absent.

    sky = IndependentSky(station_array("IE613", "LBA_INNER"), gains=random_gains(96), xy_phase_deg=20)
    block = sky.observe(times_s, [60e6])
    sky.write_ms(tmp_path / "a.ms", times_s, [60e6])
"""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import ITRS, EarthLocation, SkyCoord, get_sun
from astropy.io import fits
from astropy.time import Time
from astropy.utils import iers
from astropy_healpix import HEALPix
from lofarantpos.db import LofarAntennaDatabase
from scipy.ndimage import map_coordinates

from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block

LIGHT = 299792458.0
MAP_MHZ = (41, 60, 120)


@dataclass(frozen=True)
class Point:
    """A source with I, Q, U and V in Jy at 60 MHz, on during `span_s`. Without a position it is the Sun."""

    name: str
    ra_dec_deg: tuple[float, float] | None
    stokes_jy: tuple[float, float, float, float]
    index: float = 0.0
    span_s: tuple[float, float] = (-np.inf, np.inf)

    def stokes(self, hz):
        return np.multiply(self.stokes_jy, (hz / 60e6) ** self.index)

    def direction(self, time_s):
        return _icrs(self, 0.0 if self.ra_dec_deg else time_s)


#: Power laws within 5% of the published spectra from 40 to 130 MHz, around 2020.
CAS_A = Point("Cas A", (350.85, 58.815), (18700, 0, 0, 0), -0.68)
CYG_A = Point("Cyg A", (299.86815, 40.73392), (19000, 0, 0, 0), -0.57)
TAU_A = Point("Tau A", (83.63308, 22.0145), (1870, 0, 0, 0), -0.37)
VIR_A = Point("Vir A", (187.70593, 12.39112), (2320, 0, 0, 0), -0.70)
SUN = Point("Sun", None, (6800, 0, 0, 0), 2.0)
BRIGHT = (CAS_A, CYG_A, TAU_A, VIR_A, SUN)


def everybeam(band, hz, theta, phi):
    """(..., 2, 2) Hamaker's model of "LBA" or "HBA": rows X and Y, columns θ̂ and φ̂."""
    python = (
        Path(os.environ.get("LOFARFA_PEERS", Path(__file__).parent.parent / ".peers")) / "tools/bin/python"
    )
    if not any(python.parent.parent.glob("lib/*/site-packages/everybeam*")):
        pytest.skip("EveryBeam is not installed")
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "question.npy"), Path(folder, "answer.npy")
        np.save(question, np.array(np.broadcast_arrays(hz, theta, phi), float))
        script = Path(__file__).with_name("everybeam_peer.py")
        subprocess.run([python, script, band, question, answer], check=True, timeout=200)
        return np.load(answer)


_beam_tables = {}


def _tabulate(frequencies_hz):
    """EveryBeam at every degree of θ and every second degree of φ, in one call for each band."""
    theta, phi = np.radians(np.mgrid[0:91, 0:361:2]) * (1 - 1e-9)
    for band in ("LBA", "HBA"):
        if new := [hz for hz in frequencies_hz if hz not in _beam_tables and _band(hz) == band]:
            tables = everybeam(band, np.reshape(new, (-1, 1, 1)), theta, phi)
            _beam_tables.update(zip(new, tables, strict=True))


def _band(hz):
    return "LBA" if hz < 100e6 else "HBA"


@cache
def _pqr_to_itrf(field):
    matrices = LofarAntennaDatabase().pqr_to_etrs
    return matrices.get(field, matrices.get(field + "0"))


def jones(station, hz, directions_itrf):
    """(direction, 2, 2) the response of X and Y to north and east. Zero below the field's plane."""
    _tabulate([hz])
    to_itrf = _pqr_to_itrf(station + _band(hz))
    p, q, r = (directions_itrf @ to_itrf).T
    theta, azimuth = np.arccos(np.clip(r, -1, 1)), np.arctan2(q, p)
    place = [np.degrees(theta), (np.degrees(azimuth) - 225) % 360 / 2]
    entries = [map_coordinates(entry, place, order=1) for entry in _beam_tables[hz].reshape(91, 181, 4).T.mT]
    theta_hat = np.column_stack([r * np.cos(azimuth), r * np.sin(azimuth), -np.sin(theta)])
    phi_hat = np.column_stack([-np.sin(azimuth), np.cos(azimuth), 0 * r])
    east = np.cross([0, 0, 1], directions_itrf)
    east /= np.linalg.norm(east, axis=1, keepdims=True)
    sky_axes = np.stack([np.cross(directions_itrf, east), east], axis=2)
    return np.transpose(entries).reshape(-1, 2, 2) @ (
        np.stack([theta_hat, phi_hat], 1) @ to_itrf.T @ sky_axes
    )


def published_map_path(mhz):
    path = Path(os.environ.get("LOFARFA_DATA", "absent"), "sky", f"gsm2016_{mhz}MHz.fits")
    if not path.exists():
        pytest.skip(f"sky/{path.name} is not in LOFARFA_DATA")
    return path


@cache
def pixel_directions(nside):
    """(pixel, 3) ICRS unit vectors of a nested Galactic HEALPix map."""
    longitude, latitude = HEALPix(nside, "nested").healpix_to_lonlat(np.arange(12 * nside**2))
    return SkyCoord(l=longitude, b=latitude, frame="galactic").icrs.cartesian.xyz.value.T


@cache
def _painted_map(mhz, nside, painted):
    """With those sources painted over, within 7°, from the ring around each."""
    kelvin = fits.getdata(published_map_path(mhz))["TEMPERATURE"].ravel().astype(float)
    directions = pixel_directions(64)
    for source in painted:
        distance = np.degrees(np.arccos(directions @ _icrs(source, 0.0)))
        hole, ring = distance < 7, (distance >= 7) & (distance < 8.5)
        weights = (1 - directions[hole] @ directions[ring].T) ** -2.0
        kelvin[hole] = weights @ kelvin[ring] / weights.sum(axis=1)
    if nside <= 64:
        return kelvin.reshape(12 * nside**2, -1).mean(axis=1)
    places = HEALPix(nside, "nested").healpix_to_lonlat(np.arange(12 * nside**2))
    return HEALPix(64, "nested").interpolate_bilinear_lonlat(*places, kelvin)


def diffuse_kelvin(hz, nside=64, painted=(CAS_A, CYG_A)):
    """The nested Galactic map, without those sources: a power law through the nearest two maps."""
    low, high = MAP_MHZ[:2] if hz < 60e6 else MAP_MHZ[1:]
    share = np.log(hz / 1e6 / low) / np.log(high / low)
    return _painted_map(low, nside, painted) ** (1 - share) * _painted_map(high, nside, painted) ** share


def kelvin_toward(hz, directions):
    """`diffuse_kelvin` toward (..., 3) ICRS directions."""
    place = SkyCoord(*np.moveaxis(directions, -1, 0), representation_type="cartesian").galactic.spherical
    return HEALPix(64, "nested").interpolate_bilinear_lonlat(place.lon, place.lat, diffuse_kelvin(hz))


def _time(time_s):
    return Time(time_s / 86400, format="mjd", scale="utc")


@lru_cache(maxsize=4096)
def icrs_to_itrf(time_s):
    """The rotation nearest to Astropy's transformation, which also holds the aberration."""
    axes = SkyCoord(*np.vstack([np.eye(3), -np.eye(3)]).T, representation_type="cartesian")
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        moved = SkyCoord(axes.spherical.lon, axes.spherical.lat).transform_to(ITRS(obstime=_time(time_s)))
    columns = moved.cartesian.xyz.value
    return (columns[:, :3] - columns[:, 3:]) / 2


@lru_cache(maxsize=4096)
def _icrs(source, time_s):
    place = SkyCoord(*source.ra_dec_deg, unit="deg") if source.ra_dec_deg else get_sun(_time(time_s))
    vector = place.cartesian.xyz.value
    return vector / np.linalg.norm(vector)


def random_gains(n_antennas, seed=0, amplitude=0.1, phase_rad=np.pi):
    """(feed, antenna) gains. The first antenna's phases are zero, so that they hold no X–Y phase."""
    random = np.random.default_rng(seed)
    phases = random.uniform(-phase_rad, phase_rad, (2, n_antennas))
    return np.exp(amplitude * random.standard_normal((2, n_antennas)) + 1j * (phases - phases[:, :1]))


@dataclass(frozen=True, eq=False)
class IndependentSky:
    """A LOFAR array under the published sky.

    Attributes
    ----------
    station : whose dipoles the array has; by default its own, and CS002's for AARTFAAC
    gains : (feed, antenna), or a function of the time and the frequency that gives them
    xy_phase_deg : added to the phase of XY
    receiver_noise : each input's noise over the diffuse sky's power
    painted : the sources that are taken out of the published map, which also holds Tau A and Vir A
    noise : whether to add the scatter of a finite number of samples
    """

    array: AntennaArray
    sources: tuple[Point, ...] = BRIGHT
    diffuse: bool = True
    gains: object = None
    xy_phase_deg: float = 0.0
    receiver_noise: float = 0.3
    noise: bool = True
    seed: int = 0
    station: str | None = None
    painted: tuple[Point, ...] = (CAS_A, CYG_A)

    def true_gains(self, time_s, hz):
        """(feed, antenna), with the X–Y phase."""
        gains = self.gains(time_s, hz) if callable(self.gains) else self.gains
        ones = np.ones((2, len(self.array)))
        return (ones if gains is None else gains) * np.exp([[1j * np.radians(self.xy_phase_deg)], [0]])

    def coherency(self, source, time_s, hz):
        """(2, 2) the apparent XX, XY, YX and YY of a source, in Jy."""
        direction = icrs_to_itrf(time_s) @ source.direction(time_s)
        return self._coherencies(direction[None], source.stokes(hz)[None], hz)[0]

    def jones(self, hz, directions_itrf):
        station = self.station or ("CS002" if "AARTFAAC" in self.array.name else self.array.name)
        return jones(station, hz, directions_itrf)

    def _coherencies(self, directions, stokes, hz):
        i, q, u, v = stokes.T
        brightness = np.array([[i + q, u + 1j * v], [u - 1j * v, i - q]]).transpose(2, 0, 1)
        beam = self.jones(hz, directions)
        return beam @ brightness @ beam.conj().mT

    def _sum(self, icrs, stokes, time_s, hz):
        """(2p, 2p), all X before all Y."""
        centre = self.array.itrf_m.mean(axis=0)
        longitude, latitude, _ = EarthLocation.from_geocentric(*centre, unit=units.m).geodetic
        directions = icrs @ icrs_to_itrf(time_s).T
        up = directions @ SkyCoord(longitude, latitude).cartesian.xyz.value > 0
        coherencies = self._coherencies(directions[up], stokes[up], hz).astype(np.complex64)
        angles = ((self.array.itrf_m - centre) @ directions[up].T * (2 * np.pi * hz / LIGHT)).astype(
            np.float32
        )
        waves = np.cos(angles) + 1j * np.sin(angles)
        xx, xy, yy = ((waves * coherencies[:, i, j]) @ waves.conj().T for i, j in ((0, 0), (0, 1), (1, 1)))
        return np.block([[xx, xy], [xy.conj().T, yy]]).astype(complex)

    def _diffuse(self, time_s, hz):
        # HEALPix pixels alias on baselines of about nside wavelengths; the map has structure up to 12.
        positions = self.array.itrf_m
        longest = np.linalg.norm(positions[:, None] - positions, axis=-1).max() * hz / LIGHT
        nside = 2 ** int(np.ceil(np.log2(longest + 12))) if self.diffuse else 8
        kelvin = diffuse_kelvin(hz, nside, self.painted)
        jy = 2 * 1380.649 * kelvin * (np.pi / 3 / nside**2) * (hz / LIGHT) ** 2
        return self._sum(pixel_directions(nside), np.outer(jy, [1, 0, 0, 0]), time_s, hz)

    def matrix(self, time_s, hz):
        """(2p, 2p) in Jy, before gains and scatter. Without `diffuse`, that sky's power is white noise."""
        matrix = self._diffuse(time_s, hz)
        power = matrix.diagonal().real.mean()
        if not self.diffuse:
            matrix = power * np.eye(len(matrix), dtype=complex)
        if on := [source for source in self.sources if source.span_s[0] <= time_s < source.span_s[1]]:
            icrs = np.array([source.direction(time_s) for source in on])
            matrix += self._sum(icrs, np.array([source.stokes(hz) for source in on]), time_s, hz)
        return (matrix + matrix.conj().T) / 2 + self.receiver_noise * power * np.eye(len(matrix))

    def observe(self, times_s, frequencies_hz, integration_s=1.0, channel_width_hz=195312.5):
        """A block with XX, YY, XY and YX."""
        times_s, frequencies_hz = (np.array(axis, float, ndmin=1) for axis in (times_s, frequencies_hz))
        _tabulate(frequencies_hz)
        count, n_samples = len(self.array), integration_s * channel_width_hz
        covariance = np.empty((len(times_s), len(frequencies_hz), 4, count, count), complex)
        for time, channel in np.ndindex(covariance.shape[:2]):
            time_s, hz = times_s[time], frequencies_hz[channel]
            matrix = self.matrix(time_s, hz)
            if self.noise:  # the Wishart distribution, for many samples
                random = np.random.default_rng([self.seed, round(time_s * 1e3), round(hz)])
                normal = random.standard_normal((2 * count, 4 * count)).view(complex)
                root = np.linalg.cholesky(matrix)
                matrix = matrix + root @ (normal + normal.conj().T) @ root.conj().T / (2 * n_samples**0.5)
            gains = self.true_gains(time_s, hz).ravel()
            quarters = (matrix * np.outer(gains, gains.conj())).reshape(2, count, 2, count)
            covariance[time, channel] = quarters[[0, 1, 0, 1], :, [0, 1, 1, 0]]
        return Block(
            covariance=covariance,
            weights=np.ones((*covariance.shape[:2], 1, 1, 1)),
            n_samples=np.full(covariance.shape[:2], n_samples),
            times_s=times_s,
            durations_s=np.full(len(times_s), integration_s),
            frequencies_hz=frequencies_hz,
            channel_width_hz=channel_width_hz,
            polarisations=("XX", "YY", "XY", "YX"),
            array=self.array,
        )

    def write_ms(self, path, times_s, frequencies_hz, integration_s=1.0, channel_width_hz=195312.5):
        """Write one spectral window, phased to the zenith of the middle time. Returns the path."""
        block = self.observe(times_s, frequencies_hz, integration_s, channel_width_hz)
        write_ms(Path(path), [block], float(block.times_s.mean()))
        return path
