"""One snapshot of the published sky with point sources, and what a perfect restoration of it would be."""

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from scipy.signal import fftconvolve

from lofarfa.sky import frames
from tests import independent_sky
from tests.independent_sky import BRIGHT, IndependentSky, Point

TIME_S, HZ = frames.parse_time("2020-11-11T17:00:00"), 60e6


def sky_with_sources(array, count, faintest_jy=30.0, seed=0, bright=BRIGHT):
    """The sources are over 12° up, and their fluxes span a factor of 100, with N(>S) ∝ 1/S."""
    random = np.random.default_rng(seed)
    enu = frames.enu_direction(
        random.uniform(0, 360, count), np.degrees(np.arcsin(random.uniform(0.2, 1, count)))
    )
    places = np.transpose(frames.ra_dec(enu @ array.icrs_to_enu(TIME_S))).tolist()
    fluxes = (faintest_jy / random.uniform(0.01, 1, count)).tolist()
    points = (Point("", tuple(place), (jy, 0, 0, 0)) for place, jy in zip(places, fluxes, strict=True))
    return IndependentSky(array, (*bright, *points), seed=seed)


def write_snapshot(sky, path):
    return sky.write_ms(path, TIME_S, HZ)


def restoration_error(sky, path):
    """An image less the apparent sky through the image's own Gaussian beam, at the pixels over 15° up."""
    image, header = fits.getdata(path, header=True)
    image, wcs = image.squeeze(), WCS(header).celestial
    pixel_deg = header["CDELT2"]
    sigmas = np.array([header["BMAJ"], header["BMIN"]]) / pixel_deg / np.sqrt(8 * np.log(2))
    sine, cosine = np.sin(np.radians(header["BPA"])), np.cos(np.radians(header["BPA"]))

    def beam(west, north):
        along, across = north * cosine - west * sine, north * sine + west * cosine
        return np.exp(-0.5 * ((along / sigmas[0]) ** 2 + (across / sigmas[1]) ** 2))

    rows, columns = np.indices(image.shape)
    ra, dec = wcs.wcs_pix2world(columns, rows, 0)
    to_itrf, inside = independent_sky.icrs_to_itrf(TIME_S), np.isfinite(ra + dec)
    directions = frames.direction(ra[inside], dec[inside])
    up = np.zeros(image.shape)
    up[inside] = directions @ to_itrf.T @ sky.array.itrf_to_enu[2]
    power = (np.abs(sky.jones(HZ, directions @ to_itrf.T)) ** 2).sum(axis=(1, 2)) / 2
    fluxes = np.zeros(image.shape)
    fluxes[inside] = independent_sky.kelvin_toward(HZ, directions) * power * (up[inside] > 0)
    fluxes *= 2 * 1380.649 * (HZ / 299792458) ** 2 * np.radians(pixel_deg) ** 2 / up.clip(0.05)
    reach = np.arange(-(half := int(5 * sigmas[0])), half + 1)
    truth = fftconvolve(fluxes, beam(reach, reach[:, None]), "same")
    for source in sky.sources:
        if (apparent_jy := sky.coherency(source, TIME_S, HZ).trace().real / 2) > 0:
            column, row = wcs.wcs_world2pix(*frames.ra_dec(source.direction(TIME_S)), 0)
            truth += apparent_jy * beam(columns - column, rows - row)
    return (image - truth)[up > np.sin(np.radians(15))]
