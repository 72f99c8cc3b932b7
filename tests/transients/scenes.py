"""Events of known truth, in real files and in simulated skies. The benchmark uses them too."""

from dataclasses import dataclass, replace

import numpy as np
from astropy.table import Table

from lofarfa.calibration.blocks import apply, solve
from lofarfa.calibration.xy_phase import solve_xy_phase
from lofarfa.formats.ingest import ingest
from lofarfa.formats.inputs import open_input
from lofarfa.formats.ms.writer import write_ms
from lofarfa.formats.xst import write_station_file
from lofarfa.settings.common import InputSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.averaging import average
from lofarfa.sky.flux_scale import solve_scale
from lofarfa.sky.predict import predict_points, predict_sources
from lofarfa.transients.steady import beam_sigma
from tests.calibrators import measure_calibrators, without_xy_phase

CS501 = {"station": "CS501", "antenna_set": "LBA_OUTER"}
START_S = frames.parse_time("2020-11-11T17:00:00")
FWHM = np.sqrt(8 * np.log(2))


@dataclass(frozen=True)
class Flare:
    """`start_s` is when it begins at `top_hz`. Its flux is in Jy."""

    direction: np.ndarray
    start_s: float
    duration_s: float
    flux: float
    dm: float = 0.0
    top_hz: float = 60e6
    polarisation: tuple = (0, 0, 0)

    def products(self, block, channel=0):
        """(time, product, p, p) for perfect gains."""
        hz, added = block.frequencies_hz[channel], np.zeros(block.covariance[:, channel].shape, complex)
        start_s = self.start_s + 4.148808e15 * self.dm * (hz**-2 - self.top_hz**-2)
        ends = block.times_s + block.durations_s / 2
        shares = np.minimum(ends, start_s + self.duration_s) - np.maximum(ends - block.durations_s, start_s)
        for time in np.flatnonzero(shares > 1e-3):
            enu = block.array.icrs_to_enu(block.times_s[time]) @ self.direction
            stokes = self.flux * shares[time] / block.durations_s[time] * np.array([1, *self.polarisation])
            added[time] = predict_points(block.array, hz, enu, stokes).products(block.polarisations)
        return added


def toward(array, time_s, azimuth, elevation):
    return frames.enu_direction(azimuth, elevation) @ array.icrs_to_enu(time_s)


def with_gains(products, gains):
    """Of (..., 4, p, p) products and (feed, antenna) gains."""
    return products * gains[[0, 1, 0, 1], :, None] * gains[[0, 1, 1, 0], None, :].conj()


def ideal_snr(block, added):
    """Of (time, product, p, p) additions to a channel, if the steady sky were known and the noise white."""
    autos = np.median(block.covariance[:, 0, :2].diagonal(0, -2, -1).real, axis=0)
    white = added[:, :2] / np.sqrt(autos[..., None] * autos[:, None]) * (1 - np.eye(len(block.array)))
    return float(np.sqrt(block.n_samples.max() * np.nansum(np.abs(white) ** 2)))


def add_flares(source, folder, count, rng, snr=10.0, duration=1):
    """Copy a real CS501 file with flares at random times, evenly over the sky above 30°.

    Returns each with its flux on the calibrators' scale, and the beam's width in degrees.
    """
    block = ingest(open_input(source, InputSettings(**CS501))[0], cross_hands=True)
    mean = average(block, 10)
    solved = apply(mean, solve(mean).records, None)
    gains = without_xy_phase(solved, solve_xy_phase(solved)).gains[0, 0]
    scale = solve_scale(measure_calibrators(mean.with_gains(gains).apply_gains()))
    gains = np.nan_to_num(gains) / np.sqrt(scale.jy_per_unit if scale else np.ones(2))[:, None]
    covariance, flares = block.covariance.astype(complex), []
    for _ in range(count if gains.any(axis=1).all() else 0):
        start_s = block.times_s[rng.integers(len(block.times_s) - duration + 1)] - 0.5
        direction = toward(
            block.array, start_s, rng.uniform(0, 360), np.degrees(np.arcsin(rng.uniform(0.5, 1)))
        )
        added = with_gains(Flare(direction, start_s, duration, 1.0).products(block), gains)
        flux = snr / ideal_snr(block, added)
        covariance[:, 0] += flux * added
        flares.append(Flare(direction, start_s, duration, flux, top_hz=block.frequencies_hz[0]))
    write_station_file(folder / source.name, [replace(block, covariance=covariance)])
    return flares, FWHM * np.degrees(beam_sigma(block.array, block.frequencies_hz[0]))


def matches(table, flare, within_deg):
    """The rows that are this flare."""
    if not len(table):
        return table
    apart = frames.separation_deg(frames.direction(table["ra"], table["dec"]), flare.direction)
    delays_s = 4.148808e15 * flare.dm * (table["frequency"] ** -2.0 - flare.top_hz**-2)
    late_s = np.array([frames.parse_time(time) for time in table["time"]]) - flare.start_s - delays_s
    return table[(apart < within_deg) & (np.abs(late_s - flare.duration_s / 2) < flare.duration_s / 2 + 1)]


def pulls(row, flare):
    """Its errors toward east and north, and in flux, over the stated ones."""
    east, north, _ = np.degrees(
        frames.tangent_axes(flare.direction) @ frames.direction(row["ra"], row["dec"])
    )
    return east / row["ra_error"], north / row["dec_error"], (row["flux"] - flare.flux) / row["flux_error"]


def scintillation(block, index, seed):
    """(time, product, p, p) what the bright sources add, as each flickers by `index` in some ten seconds."""
    hz, added = block.frequencies_hz[0], np.zeros(block.covariance[:, 0].shape, complex)
    periods_s, phases = np.random.default_rng(seed).uniform(
        [[[8]], [[0]]], [[[90]], [[7]]], (2, 8, len(catalogue.SOURCES))
    )
    for time, time_s in enumerate(block.times_s):
        flicker = np.sin(2 * np.pi * (time_s - START_S) / periods_s + phases).sum(axis=0) / 2
        sources = predict_sources(block.array, time_s, hz)
        brightness = sources.brightness_jy * np.expm1(index * flicker - index**2 / 2)[:, None, None]
        added[time] = replace(sources, brightness_jy=brightness).products()
    return added


def simulate(folder, scene, frequencies_hz, seconds, flares=(), index=0.0, start_s=START_S, raw=False):
    """Write one file for each subband: an MS, or a station file if `raw`. Returns each flare's ideal SNR."""
    folder.mkdir(parents=True, exist_ok=True)
    squares = np.zeros(len(flares))

    def blocks(hz):
        for first in range(0, seconds, 32):
            block = scene.observe(start_s + 0.5 + np.arange(first, min(first + 32, seconds)), hz)
            gains = scene.gains(hz)
            added = [with_gains(flare.products(block), gains) for flare in flares]
            squares[:] += [ideal_snr(block, one) ** 2 for one in added]
            added += [with_gains(scintillation(block, index, scene.seed), gains)] if index else []
            yield replace(
                block,
                covariance=block.covariance + np.sum(added, axis=0)[..., None, :, :, :]
                if added
                else block.covariance,
            )

    for hz in frequencies_hz:
        if raw:
            stamp = f"{frames.to_datetime(start_s):%Y%m%d_%H%M%S}"
            write_station_file(folder / f"{stamp}_sb{round(hz / 195312.5)}_xst.dat", blocks(hz))
        else:
            write_ms(folder / f"{hz / 1e6:.2f}MHz_{start_s:.0f}.ms", blocks(hz), start_s + seconds / 2)
    return np.sqrt(squares)


def read(folder, name):
    return Table.read(folder / f"{name}.ecsv")
