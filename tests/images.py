"""Reading our images as a user would: through Astropy and their WCS alone."""

import warnings

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

CAS_A = SkyCoord(350.85, 58.815, unit="deg")
CYG_A = SkyCoord(299.86815, 40.73392, unit="deg")


class Sky:
    def __init__(self, path):
        data, self.header = fits.getdata(path, header=True)
        self.values = data[0, 0].astype(float)
        with warnings.catch_warnings(action="ignore"):
            self.wcs = WCS(self.header).celestial
        rows, columns = np.indices(self.values.shape)
        self.coordinates = SkyCoord(*self.wcs.wcs_pix2world(columns, rows, 0), unit="deg")

    def distance(self, source):
        return self.coordinates.separation(source).deg

    def peak_near(self, source, within=10):
        """The row and column, the distance in degrees and the value of the brightest pixel nearby."""
        distance = self.distance(source)
        place = np.unravel_index(
            np.nanargmax(np.where(distance < within, self.values, np.nan)), distance.shape
        )
        return place, distance[place], self.values[place]

    def at(self, source):
        return self.values.flat[np.nanargmin(self.distance(source))]

    def galactic_excess(self, avoid=(CAS_A, CYG_A)):
        """How much brighter the Galactic plane is than the rest of the sky, away from bright sources."""
        clear = np.all([self.distance(source) > 12 for source in avoid], axis=0) & np.isfinite(self.values)
        latitude = np.abs(self.coordinates.galactic.b.deg)
        return self.values[clear & (latitude < 5)].mean() - self.values[clear & (latitude > 25)].mean()


def table(path):
    return Table.read(path, format="ascii.ecsv")
