"""The array, the phase centres and the sign of UVW of an MS."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.baselines import with_feed_angles
from lofarfa.formats.ms.tables import open_table
from lofarfa.formats.uvw import antenna_uvw_m, matching_sign, sample_rows
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

_FIXED_FRAMES = ("J2000", "ICRS")
_LOCAL_FRAMES = ("AZEL", "AZELNE", "AZELGEO", "AZELNEGEO")
_UNKNOWN_ANTENNAS = "is damaged: its rows name antennas that its ANTENNA table lacks; copy it again"


def read_array(ms: Path, used_rows: NDArray) -> tuple[AntennaArray, NDArray[np.intp]]:
    """The antennas that have rows and a position, and for each ANTENNA row its place among them, or −1."""
    with open_table(ms, "ANTENNA") as table:
        if used_rows.max() >= table.nrows():
            raise InputError(f"{ms.name} {_UNKNOWN_ANTENNAS}")
        names, positions, diameters = (table.getcol(name) for name in ("NAME", "POSITION", "DISH_DIAMETER"))
    with open_table(ms, "OBSERVATION") as table:
        telescope = table.getcell("TELESCOPE_NAME", 0).strip() if table.nrows() else ""
    rows = used_rows[np.linalg.norm(positions[used_rows], axis=1) > 0]
    places = np.full(len(positions), -1)
    places[rows] = np.arange(len(rows))
    used_names = tuple(names[row] for row in rows)
    if len(set(used_names)) < len(rows):
        used_names = tuple(f"{names[row]}#{row}" for row in rows)
    diameter_m = float(np.nan_to_num(diameters[rows]).min(initial=np.inf))
    array = AntennaArray(telescope or ms.stem, used_names, positions[rows], diameter_m=diameter_m)
    return with_feed_angles(array, _feed_angles_rad(ms, rows)), places


def _feed_angles_rad(ms: Path, antennas: NDArray) -> NDArray[np.float64]:
    """(antenna, 2) of X and Y. Empty unless the FEED table, which we need for nothing else, gives them."""
    with suppress(InputError, ValueError), open_table(ms, "FEED") as table:
        if table.nrows():
            order = [table.getcell("POLARIZATION_TYPE", 0).index(feed) for feed in "XY"]
            return table.getcol("RECEPTOR_ANGLE")[np.isin(table.getcol("ANTENNA_ID"), antennas)][:, order]
    return np.empty((0, 2))


class Fields:
    """The phase centres of an MS."""

    def __init__(self, ms: Path, array: AntennaArray) -> None:
        self.ms, self.array = ms, array
        with open_table(ms, "FIELD") as table:
            self.angles_deg = np.degrees(table.getcol("PHASE_DIR")[:, 0])
            measure = table.getcolkeywords("PHASE_DIR").get("MEASINFO", {})
            if "VarRefCol" in measure:
                by_code = dict(zip(measure["TabRefCodes"], measure["TabRefTypes"], strict=True))
                self.frames = [by_code.get(code, str(code)) for code in table.getcol(measure["VarRefCol"])]
            else:
                self.frames = [measure.get("Ref", "J2000")] * table.nrows()

    def is_fixed(self, field: int) -> bool:
        return self.frames[field] in _FIXED_FRAMES

    def direction(self, field: int, time_s: float) -> NDArray[np.float64]:
        """The ICRS unit vector of a field."""
        if not 0 <= field < len(self.frames):
            raise InputError(f"{self.ms.name} is damaged: its rows name field {field}, which it lacks")
        frame = self.frames[field]
        if frame in _FIXED_FRAMES:
            return frames.direction(*self.angles_deg[field])
        if frame in _LOCAL_FRAMES:
            return frames.enu_direction(*self.angles_deg[field]) @ self.array.icrs_to_enu(time_s)
        if frame == "SUN":
            return frames.sun_direction(time_s)
        raise InputError(
            f"{self.ms.name} has a phase centre in {frame}: shift it to J2000 with DP3 or chgcentre"
        )


def uvw_sign(table: Any, fields: Fields, places: NDArray) -> int:
    """+1 if UVW is position 1 − position 2, and −1 if it is 2 − 1, which makes R the conjugate of DATA."""
    with table.selectrows(sample_rows(table.nrows()).tolist()) as sample:
        stored, times_s, field, first, second = (
            sample.getcol(name) for name in ("UVW", "TIME", "FIELD_ID", "ANTENNA1", "ANTENNA2")
        )
    if min(first.min(), second.min()) < 0:
        raise InputError(f"{fields.ms.name} {_UNKNOWN_ANTENNAS}")
    first, second = places[first], places[second]
    expected = np.zeros_like(stored)
    known: dict[tuple[int, float], NDArray] = {}
    for row in np.flatnonzero((first >= 0) & (second >= 0)):
        if (key := (field[row], times_s[row])) not in known:
            known[key] = antenna_uvw_m(fields.array, key[1], fields.direction(*key))
        expected[row] = known[key][first[row]] - known[key][second[row]]
    return matching_sign(fields.ms, stored, expected)
