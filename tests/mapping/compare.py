"""A map's file against the published sky."""

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table

from tests.independent_sky import CAS_A, CYG_A, diffuse_kelvin, pixel_directions


def read_map(folder, plane=1):
    return Table.read(folder / "map.fits", hdu=plane, mask_invalid=False)


def read_catalogue(folder):
    return Table.read(folder / "catalogue.ecsv")


def smoothed_pair(folder):
    """Our map and the published one, smoothed to 10°, north of the equator and 15° from Cas A and Cyg A."""
    table, centres = read_map(folder), pixel_directions(8)
    centres = centres[centres[:, 2] > 0]
    for source in (CAS_A, CYG_A):
        place = SkyCoord(*source.ra_dec_deg, unit="deg").cartesian.xyz.value
        centres = centres[centres @ place < np.cos(np.radians(15))]
    ours, nside = np.array(table["TEMPERATURE"], float), table.meta["NSIDE"]
    seen = np.isfinite(ours)
    kernel = np.exp((centres @ pixel_directions(nside)[seen].T - 1) / np.radians(10 / 2.355) ** 2)
    kernel = kernel[kernel.max(axis=1) > 0.9]
    theirs = diffuse_kelvin(table.meta["FREQ"], nside)
    return tuple(kernel @ values[seen] / kernel.sum(axis=1) for values in (ours, theirs))
