"""LOFAR stations: which antenna feeds which receiver unit (RCU), and which frequency a subband has."""

import difflib
import re
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky.array import AntennaArray

N_SUBBANDS = 512
ANTENNA_SETS = ("LBA_INNER", "LBA_OUTER", "LBA_SPARSE_EVEN", "LBA_SPARSE_ODD", "HBA")
#: RCU mode -> the band's name, the frequency of subband 0 and the clock, in Hz.
MODES = {
    1: ("10_90", 0.0, 200e6),
    2: ("30_90", 0.0, 200e6),
    3: ("10_90", 0.0, 200e6),
    4: ("30_90", 0.0, 200e6),
    5: ("110_190", 100e6, 200e6),
    6: ("170_230", 160e6, 160e6),
    7: ("210_250", 200e6, 200e6),
}
SLOW_CLOCK_HZ = 160e6
_MOST_DRIFT_M = 2.0  # between ETRS and ITRF, which part by 2.5 cm a year since 1989
_POSITION_ERROR_M = 0.1
_FIELD_RADIUS_M = 50.0  # holds every antenna of a field
_SITE_RADIUS_M = 5e3  # how far off a site's coordinates may be when they are given roughly


@dataclass(frozen=True)
class BandMode:
    """An RCU mode. Only the low band leaves a choice of clock."""

    mode: int
    slow_clock: bool = False

    @property
    def clock_hz(self) -> float:
        return SLOW_CLOCK_HZ if self.slow_clock and self.mode < 5 else MODES[self.mode][2]

    @property
    def name(self) -> str:
        """As in the name of its CalTable. Stations have one low-band table for both filters."""
        return MODES[self.mode][0] if self.mode >= 5 else "10_70" if self.slow_clock else "10_90"

    @property
    def width_hz(self) -> float:
        """Of a subband."""
        return self.clock_hz / (2 * N_SUBBANDS)

    def frequency_hz(self, subband: Any) -> Any:
        """The centre of one subband, or of an array of them."""
        return MODES[self.mode][1] + subband * self.width_hz

    def subband(self, frequency_hz: Any) -> Any:
        """The subband, or array of them, that holds a frequency."""
        return np.rint((frequency_hz - MODES[self.mode][1]) / self.width_hz).astype(int)


def subband_width_hz(mode: int) -> float:
    return BandMode(mode).width_hz


def subband_frequency_hz(subband: Any, mode: int) -> Any:
    return BandMode(mode).frequency_hz(subband)


def subband_number(frequency_hz: Any, mode: int) -> Any:
    return BandMode(mode).subband(frequency_hz)


def band_of(frequencies_hz: NDArray, channel_width_hz: float, clock_hz: float | None = None) -> BandMode:
    """The band of some channels. Modes 5 and 6 overlap, so without a clock their width tells."""
    middle_hz = float(frequencies_hz.mean())
    if clock_hz is None:
        halvings = np.log2(BandMode(6).width_hz / channel_width_hz / np.array([1, len(frequencies_hz)]))
        slow = bool(np.isclose(halvings, halvings.round(), rtol=0, atol=1e-3).any())
    else:
        slow = clock_hz == SLOW_CLOCK_HZ
    for band in (BandMode(3, slow_clock=True), BandMode(6)) if slow else ():
        if 0 <= band.subband(middle_hz) < N_SUBBANDS:
            return band
    return BandMode(usual_mode(middle_hz))


def usual_mode(frequency_hz: float) -> int:
    """The RCU mode that a frequency is usually observed in."""
    return 3 if frequency_hz < 100e6 else 5 if frequency_hz < 200e6 else 7


@cache
def _database() -> Any:
    from lofarantpos.db import LofarAntennaDatabase

    return LofarAntennaDatabase()


@cache
def _fields() -> dict[str, tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Each field's centre and `pqr_to_itrf`. The whole database takes twenty times as long to load."""
    from lofarantpos import db

    share = Path(db.__file__).with_name("share") / "lofarantpos"
    rotations = db.parse_csv(share / "rotation_matrices.dat", db.RotationMatrix)
    by_name = {row.station + row.field: row.matrix for row in rotations}
    centres = db.parse_csv(share / "etrs-phase-centres.csv", db.PhaseCentre)
    return {  # a core station's whole high band is turned as its first half is
        (name := row.station + row.field): (row.etrs, by_name[f"{name}0" if f"{name}0" in by_name else name])
        for row in centres
    }


@cache
def _names() -> list[str]:
    return sorted({field[:5] for field in _fields()})


def known_station(text: str) -> str | None:
    """The proper name of a station given in any letter case or by its number alone; None if there is none."""
    wanted = re.sub(r"(?<=\d)_?[LH]BA[01]?$", "", text.strip().upper())
    return next((name for name in _names() if wanted == name or wanted.zfill(4) == "0" + name[2:]), None)


def station_name(text: str) -> str:
    """As `known_station`, but an unknown one is refused."""
    if name := known_station(text):
        return name
    close = difflib.get_close_matches(text.strip().upper(), _names(), n=1)
    hint = f"did you mean {close[0]}?" if close else "names look like CS002 or SE607."
    raise InputError(f"unknown station {text!r}: {hint} For another array, give --positions")


def antenna_set_name(text: str) -> str:
    """The proper name of an antenna set. A station correlates all its tiles in every HBA set."""
    name = re.sub("[- ]", "_", text.strip().upper())
    if name.startswith("HBA"):
        return "HBA"
    if (name := name if name.startswith("LBA") else f"LBA_{name}") not in ANTENNA_SETS:
        raise InputError(f"unknown antenna set {text!r}: use one of {', '.join(ANTENNA_SETS)}")
    return name


def shares_receivers(station: str) -> bool:
    """Whether 96 low-band antennas share 96 RCUs, half at a time, as at the Dutch stations."""
    return re.fullmatch(r"[CR]S\d{3}", station) is not None


def field_to_array(station: str, antenna_set: str, field_itrf_m: NDArray) -> AntennaArray:
    """Pick an antenna set's antennas, in the order of their RCUs, from all of a field's.

    A field of 48 is taken to be the set itself. Where every antenna has its own receivers, all the
    low-band sets are the whole field, which such a station calls LBA_INNER.
    """
    slots = numbers = np.arange(len(field_itrf_m))
    outer = np.zeros(len(slots), bool)
    if antenna_set.startswith("LBA") and not shares_receivers(station):
        antenna_set = "LBA_INNER"
    elif antenna_set.startswith("LBA"):
        if len(slots) not in (48, 96):
            raise InputError(f"{station} needs 96 positions, or the 48 of {antenna_set}, not {len(slots)}")
        slots = slots[:48]
        outer = {
            "LBA_INNER": slots < 0,
            "LBA_OUTER": slots >= 0,
            "LBA_SPARSE_EVEN": slots % 2 == 1,
            "LBA_SPARSE_ODD": slots % 2 == 0,
        }[antenna_set]
        numbers = slots + 48 * outer
    rcus = 2 * slots[:, None] + (np.arange(2) ^ outer[:, None])  # outer antennas have Y on the even input
    names = tuple(f"{station}{antenna_set[:3]}{number:03d}" for number in numbers)
    return AntennaArray(station, names, field_itrf_m[numbers % len(field_itrf_m)], antenna_set, rcus)


@cache
def station_array(station: str, antenna_set: str) -> AntennaArray:
    """A station's array. Positions are ETRS, which is within a metre of ITRF and has the same shape."""
    station, antenna_set = station_name(station), antenna_set_name(antenna_set)
    return field_to_array(station, antenna_set, _database().antenna_etrs(station + antenna_set[:3]))


def dipole_offsets_m(station: str, field: str) -> NDArray[np.float64] | None:
    """(tile, 16, 3) from each tile's centre to its dipoles, if the field (HBA, HBA0 or HBA1) is known."""
    if station + field not in _fields():
        return None
    dipoles_m = _database().hba_dipole_etrs(station + field).reshape(-1, 16, 3)
    return dipoles_m - dipoles_m.mean(axis=1, keepdims=True)


def superterp_array(n_stations: int) -> AntennaArray:
    """The LBA_OUTER fields of the innermost 2 to 12 core stations as one array, as AARTFAAC has them."""
    numbers = (2, 3, 4, 5, 6, 7, 1, 11, 13, 17, 21, 32)[:n_stations]
    fields = [station_array(f"CS{number:03d}", "LBA_OUTER") for number in numbers]
    names = tuple(name for field in fields for name in field.antenna_names)
    return AntennaArray(f"AARTFAAC-{n_stations}", names, np.concatenate([field.itrf_m for field in fields]))


def matching_places(itrf_m: NDArray, places_m: NDArray) -> NDArray[np.intp] | None:
    """The place at which each antenna stands, if one shift of them all brings every one to a place."""
    shifts_m = itrf_m[0] - places_m
    lengths_m = np.linalg.norm(shifts_m, axis=1)
    for shift_m in shifts_m[lengths_m.argsort()[: max(1, (lengths_m < _MOST_DRIFT_M).sum())]]:
        distances_m = np.linalg.norm(itrf_m[:, None] - shift_m - places_m, axis=-1)
        if distances_m.min(axis=1).max() < _POSITION_ERROR_M:
            return distances_m.argmin(axis=1)
    return None


def with_rcus(array: AntennaArray, station: str | None = None) -> AntennaArray:
    """The array with its antenna set and RCUs, if its layout shows it to be (part of) a LOFAR station.

    In the high band, an antenna is a tile or one of its dipoles.
    """
    if array.rcus is not None:
        return array
    if not (name := known_station(station or array.name)):
        return array
    sets = ANTENNA_SETS if shares_receivers(name) else ("LBA_INNER", "HBA")
    for antenna_set, per_antenna in [*((own, 1) for own in sets), ("HBA", 16)]:
        known = station_array(name, antenna_set)
        places_m = known.itrf_m if per_antenna == 1 else _database().hba_dipole_etrs(f"{name}HBA")
        if known.rcus is not None and (places := matching_places(array.itrf_m, places_m)) is not None:
            return replace(array, name=name, antenna_set=antenna_set, rcus=known.rcus[places // per_antenna])
    return array


@lru_cache(maxsize=64)
def antenna_field(array: AntennaArray, band: str) -> str | None:
    """The LOFAR antenna field of a band, LBA or HBA, that the array stands in, such as IE613LBA.

    It is found by position, so that files need not name their station. An array over several fields, as
    AARTFAAC is, gets the one nearest to its centre: all of the core's fields are oriented alike.
    """
    names, centres_m = list(_fields()), np.array([centre for centre, _ in _fields().values()])
    distances_m = np.linalg.norm(array.itrf_m[:, None] - centres_m, axis=-1)
    named = known_station(array.name) or re.search("LOFAR|AARTFAAC", array.name, re.IGNORECASE)
    if np.median(distances_m.min(axis=1)) > (_SITE_RADIUS_M if named else _FIELD_RADIUS_M):
        return None
    nearest_first = np.linalg.norm(array.centre_itrf_m - centres_m, axis=1).argsort()
    return next(names[index] for index in nearest_first if band in names[index])


def pqr_to_itrf(field: str) -> NDArray[np.float64]:
    """(3, 3) rotation from a field's own frame: P and Q in its plane, roughly east and north, and R up."""
    return _fields()[field][1]


def n_rcus(array: AntennaArray) -> int:
    """How many receiver units the array's station has."""
    if not known_station(array.name):
        return 2 * len(array)
    return 96 if shares_receivers(array.name) else 192
