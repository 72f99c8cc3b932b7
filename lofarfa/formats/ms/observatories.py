"""A TELESCOPE_NAME that CASA knows: its `listobs` fails on any other."""

import numpy as np

from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

#: Some that CASA knows, all over the world, with their longitude and latitude in degrees.
OBSERVATORIES = {
    "LOFAR": (6.87, 52.91),
    "SKA-LOW": (116.76, -26.82),
    "HERA": (21.43, -30.72),
    "LWA1": (-107.63, 34.07),
    "OVRO_MMA": (-118.28, 37.23),
    "DRAO": (-119.62, 49.32),
    "GBT": (-79.84, 38.43),
    "ALMA": (-67.75, -23.02),
    "GMRT": (74.05, 19.09),
    "FAST": (106.86, 25.65),
    "ATCA": (149.55, -30.31),
}
_OTHERS = {"ASKAP", "ATA", "DSA2000", "EVLA", "GB", "MEERKAT", "MWA", "OVRO-LWA", "SKA-MID", "VLA", "WSRT"}


def observatory(array: AntennaArray, stated: str) -> str:
    """The name that the input stated if it is among these, and else the nearest observatory."""
    if stated.upper() in {*OBSERVATORIES, *_OTHERS}:
        return stated
    closeness = frames.direction(*np.transpose(list(OBSERVATORIES.values()))) @ array.centre_itrf_m
    return list(OBSERVATORIES)[closeness.argmax()]
