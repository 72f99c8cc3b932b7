"""The array, the phase centres and the sign of UVW of an MS."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.baselines import with_feed_angles
from lofarfa.formats.metadata import Metadata
from lofarfa.formats.ms.observatories import OBSERVATORIES
from lofarfa.formats.ms.tables import CLOCK_COLUMN, open_table
from lofarfa.formats.uvw import antenna_uvw_m, matching_sign, sample_rows, with_pole
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import feeds

#: For each frame that is fixed on the sky, its longitude and latitude to those of ICRS, in radians.
_FIXED_FRAMES: dict[str, Callable[[float, float], Any]] = {
    "J2000": lambda *angles: angles,
    "ICRS": lambda *angles: angles,
    "GALACTIC": erfa.g2icrs,
    "B1950": lambda *angles: erfa.fk45z(*angles, 1950.0),
}
_LOCAL_FRAMES = ("AZEL", "AZELNE", "AZELGEO", "AZELNEGEO")
_UNKNOWN_ANTENNAS = "is damaged: its rows name antennas that its ANTENNA table lacks; copy it again"


def read_array(ms: Path, used_rows: NDArray) -> tuple[AntennaArray, NDArray[np.intp], Metadata]:
    """The antennas that have rows and a position, and for each ANTENNA row its place among them, or −1."""
    with open_table(ms, "ANTENNA") as table:
        if used_rows.max() >= table.nrows():
            raise InputError(f"{ms.name} {_UNKNOWN_ANTENNAS}")
        names, stations, mounts, positions, diameters = (
            table.getcol(name) for name in ("NAME", "STATION", "MOUNT", "POSITION", "DISH_DIAMETER")
        )
    with open_table(ms, "OBSERVATION") as table:
        telescope = table.getcell("TELESCOPE_NAME", 0).strip() if table.nrows() else ""
        clock_mhz = (
            table.getcell(CLOCK_COLUMN, 0) if table.nrows() and CLOCK_COLUMN in table.colnames() else 0
        )
    rows = used_rows[np.linalg.norm(positions[used_rows], axis=1) > 0]
    places = np.full(len(positions), -1)
    places[rows] = np.arange(len(rows))
    if len({names[row] for row in rows}) < len(rows):
        names = [f"{name}#{row}" for row, name in enumerate(names)]
    # The antennas of one station carry its name, and TELESCOPE_NAME that of the observatory.
    station, *others = {stations[row].strip() for row in rows} or {""}
    name = station if station and not others and telescope in OBSERVATORIES else telescope or ms.stem
    diameter_m = float(np.nan_to_num(diameters[rows]).min(initial=np.inf))
    array = AntennaArray(name, tuple(names[row] for row in rows), positions[rows], diameter_m=diameter_m)
    metadata = Metadata(
        clock_hz=clock_mhz * 1e6 if clock_mhz in (160, 200) else None,
        telescope=telescope,
        names=tuple(names),
        itrf_m=positions,
        mounts=tuple(mounts),
        feed_angles_rad=_feed_angles_rad(ms, len(names)),
    )
    return with_feed_angles(array, metadata.feed_angles_rad[rows]), places, metadata


def _feed_angles_rad(ms: Path, n_antennas: int) -> NDArray[np.float64]:
    """(antenna, 2). NaN unless the FEED table, which we need for nothing else, gives them."""
    angles_rad = np.full((n_antennas, 2), np.nan)
    with suppress(InputError, KeyError, IndexError), open_table(ms, "FEED") as table:
        if table.nrows():
            order = feeds(table.getcell("POLARIZATION_TYPE", 0))[:, 0]
            angles_rad[table.getcol("ANTENNA_ID")[:, None], order] = table.getcol("RECEPTOR_ANGLE")
    return angles_rad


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

    def pole(self, field: int) -> NDArray[np.float64]:
        """The ICRS unit vector toward north in a field's own frame."""
        return erfa.s2c(*_FIXED_FRAMES.get(self.frames[field], _FIXED_FRAMES["ICRS"])(0, np.pi / 2))

    def direction(self, field: int, time_s: float) -> NDArray[np.float64]:
        """The ICRS unit vector of a field."""
        if not 0 <= field < len(self.frames):
            raise InputError(f"{self.ms.name} is damaged: its rows name field {field}, which it lacks")
        frame = self.frames[field]
        if frame in _FIXED_FRAMES:
            return erfa.s2c(*_FIXED_FRAMES[frame](*np.radians(self.angles_deg[field])))
        if frame in _LOCAL_FRAMES:
            return frames.enu_direction(*self.angles_deg[field]) @ self.array.icrs_to_enu(time_s)
        if frame in ("APP", "JTRUE", "JMEAN"):  # they differ by less than a minute of arc
            return frames.direction(*self.angles_deg[field]) @ erfa.pnm00b(erfa.DJM0, time_s / erfa.DAYSEC)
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
    expected = np.zeros((2, *stored.shape))  # v points north in J2000, or in the frame of the field
    known: dict[tuple[int, float], NDArray] = {}
    for row in np.flatnonzero((first >= 0) & (second >= 0)):
        if (key := (field[row], times_s[row])) not in known:
            centre = fields.direction(*key)
            uvw_m = antenna_uvw_m(fields.array, key[1], centre)
            known[key] = np.stack([uvw_m, with_pole(uvw_m, centre, fields.pole(key[0]))])
        expected[:, row] = known[key][:, first[row]] - known[key][:, second[row]]
    return matching_sign(fields.ms, stored, *expected)
