"""What a station was doing when it wrote a file that has no header.

The file's name, its iLiSA sidecar and the options must agree. The CalTable fills in what they leave open.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.formats.arrays import find_array, positions_station
from lofarfa.formats.caltable import is_caltable, read_caltable
from lofarfa.formats.text_table import read_text
from lofarfa.settings.base import flag
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray

_STATION = r"(?<![A-Z])((?:CS|RS|DE|FR|SE|UK|PL|IE|LV|BG|IT)\d{3})(?!\d)"
_SET = r"(?<![A-Z])(LBA[_-](?:INNER|OUTER|SPARSE[_-](?:EVEN|ODD))|HBA)(?![A-Z])"
_IN_NAMES = {
    "station": _STATION,
    "antenna_set": _SET,
    "dipoles": r"(?<![A-Z])(tiles)(?![A-Z])",
    "band": r"(?<!\d)([13]0_[79]0|110_190|170_230|210_250)(?!\d)",
    "clock": r"(?<![A-Z])cl(?:oc)?k[_-]?(160|200)(?!\d)",
    "subband": r"(?<![A-Z])(?:sb|subband)[_-]?(\d{1,4})(?!\d)",
    "mode": r"(?<![A-Z])(?:rcumode|mode|rcu|spw)[_-]?([1-7]|357)(?!\d)",
    "integration": r"(?<![A-Z])int(\d{1,5}(?:\.\d{1,6})?)(?!\d)",
}
_IN_SIDECARS = {
    "station": r"station_id\W+" + _STATION,
    "antenna_set": r"--antennaset[=\s]+" + _SET,
    "dipoles": r"septonconf\W+([0-9a-f]{48,96})\b",
    "band": r"--band[=\s]+0?(\d{2,3}_\d{2,3})",
    "clock": r"--clock[=\s]+(160|200)(?!\d)",
    "mode": r"--(?:rcu)?mode[=\s]+([1-7])(?!\d)",
    "subband": r"--xcsubband[=\s]+(\d{1,4})(?!\d)",
    "integration": r"--integration[=\s]+(\d{1,5}(?:\.\d{1,6})?)(?!\d)",
}
_PROPER: dict[str, Any] = {
    "station": lambda name: stations.known_station(name) or name,
    "antenna_set": stations.antenna_set_name,
    "dipoles": str.lower,
    "subband": int,
    "mode": int,
    "clock": int,
    "integration": float,
}
_BANDS = {band: mode for mode, (band, _, _) in stations.MODES.items() if mode >= 5}


@dataclass(frozen=True)
class Setup:
    """`time_s` is when the first slot began; `subband` is None where nothing gives it."""

    array: AntennaArray
    band: stations.BandMode
    subband: int | None
    integration_s: float
    time_s: float


def is_sweep(path: Path) -> bool:
    """Whether the name is an ACC file's."""
    return re.search(r"(?<![a-z])acc(?![a-z])", path.name.lower()) is not None


def _search(patterns: dict[str, str], text: str) -> dict[str, str]:
    """The last value of each pattern. A high band is given as its mode, and a low one as its clock."""
    found = {key: re.findall(pattern, text, re.IGNORECASE) for key, pattern in patterns.items()}
    said = {key: values[-1] for key, values in found.items() if values}
    if (band := said.pop("band", None)) in _BANDS:
        said.setdefault("mode", str(_BANDS[band]))
    elif band and band.endswith(("_70", "_90")):
        said.setdefault("clock", "160" if band.endswith("_70") else "200")
    if len({_BANDS.get(band) for band in found.get("band", [])}) > 1:
        said["mode"] = "357"
    return said


def sidecar_path(path: Path) -> Path:
    """Where a station file's sidecar is, or would be."""
    return path.with_suffix(".H" if path.with_suffix(".H").is_file() else ".h")


def _sidecar(path: Path) -> dict[str, str]:
    if not (sidecar := sidecar_path(path)).is_file():
        return {}
    return _search(_IN_SIDECARS, re.sub(r"(?m)^[ \t]*#.*", "", read_text(sidecar, "a sidecar")))


def is_other_subband(path: Path, subband: int | None) -> bool:
    """Whether an XST file's name or sidecar says that it holds another subband than the one asked for."""
    if subband is None or is_sweep(path):
        return False
    said = {
        int(own["subband"]) for own in (_search(_IN_NAMES, path.name), _sidecar(path)) if "subband" in own
    }
    return bool(said) and subband not in said


def checked_band(path: Path, mode: int, clock_mhz: int | None) -> stations.BandMode:
    band = stations.BandMode(mode, clock_mhz == stations.SLOW_CLOCK_HZ / 1e6)
    if clock_mhz not in (None, band.clock_hz / 1e6):
        raise InputError(
            f"{path.name}: mode {mode} has no clock of {clock_mhz} MHz: check --mode and --clock"
        )
    return band


def caltable_setup(path: Path | None) -> dict[str, str]:
    """The station, antenna set, mode and clock that a CalTable's header or name says it is for."""
    if path is None or not is_caltable(path):
        return {}
    header = read_caltable(path).header
    named = _search({"station": r"CalTable[-_](?:[A-Z]{2})?(\d{3})(?!\d)"}, path.name)
    stated = _search(
        {
            "station": r"Station=([A-Z]{2}\d{3}|\d{3});",
            "antenna_set": "AntennaSet=" + _SET,
            "mode": r"Mode=([1-7]);",
            "band": r"Band=(\d{2,3}_\d{2,3});",
        },
        "".join(f"{key.removeprefix('Observation.')}={value};" for key, value in header.items()),
    )
    said = _search(_IN_NAMES, path.name) | named | stated
    return {key: value for key, value in said.items() if key in ("station", "antenna_set", "mode", "clock")}


def _antenna_set(station: str, said: dict[str, Any]) -> str | None:
    """The set that is named, or else the one that the mode implies."""
    if "antenna_set" in said:
        name = stations.antenna_set_name(said["antenna_set"])
    elif "mode" in said:
        name = "HBA" if int(said["mode"]) >= 5 else "LBA_OUTER" if int(said["mode"]) <= 2 else "LBA_INNER"
    else:
        return None
    return name if name == "HBA" or stations.shares_receivers(station) else "LBA_INNER"


def refuse_foreign_caltable(path: Path, array: AntennaArray, mode: int) -> None:
    """Refuse a CalTable that was made for other antennas or another band."""
    said = caltable_setup(path)
    if "station" in said and not array.name.upper().endswith(said["station"][-3:]):
        raise InputError(
            f"{path.name} is for station {said['station']}, but the data are taken as {array.name}: "
            "check --station and --caltable"
        )
    n_rcus = read_caltable(path).corrections.shape[1]
    if n_rcus != (wanted := stations.n_rcus(array)):
        raise InputError(
            f"{path.name}: a CalTable of the wrong size: {n_rcus} RCUs, but {array.name} has {wanted}: "
            "give that station's table"
        )
    antenna_set = _antenna_set(array.name, said)
    if array.antenna_set and antenna_set not in (None, array.antenna_set):
        raise InputError(
            f"{path.name} is for {antenna_set}, but the data are taken as {array.antenna_set}: "
            "check --antenna-set and --caltable"
        )
    if mode >= 5 and int(said.get("mode", mode)) != mode:
        raise InputError(
            f"{path.name} is for mode {said['mode']}, but the data are taken as mode {mode}: "
            "check --mode and --caltable"
        )


def named_time_s(path: Path) -> float | None:
    """The YYYYMMDD_HHMMSS in a file's name."""
    stamp = re.search(r"(?<!\d)(20\d{6})[_T-](\d{6})(?!\d)", path.name)
    try:
        return frames.parse_time(f"{stamp[1]}T{stamp[2]}" if stamp else "")
    except InputError:
        return None


def start_time_s(start: str) -> float:
    """What --start says."""
    if not re.search(r"\d:\d|\d[T_ ]\d{4}", start) or not 3e9 < frames.parse_time(start) < 9e9:
        raise InputError(f"--start takes a date and a time, as 2020-11-11T13:07:07, not {start!r}")
    return frames.parse_time(start)


def _time_s(path: Path, start: str | None, integration_s: float) -> float:
    """When the first slot began. A station names an XST file when that slot ends, and a sweep at its end."""
    if (named_s := named_time_s(path)) is None:
        if not start:
            raise InputError(f"{path.name}: its name has no YYYYMMDD_HHMMSS time: give --start")
        return start_time_s(start)
    began_s = named_s - integration_s * (stations.N_SUBBANDS if is_sweep(path) else 1)
    # Other programs may name an XST file for its start, which --start can confirm.
    possible_s = [began_s] if is_sweep(path) else [began_s, named_s]
    if start and min(abs(frames.parse_time(start) - time_s) for time_s in possible_s) >= 1:
        raise InputError(
            f"{path.name} began at {frames.iso_time(began_s)} by its name: drop --start, or rename the file"
        )
    return frames.parse_time(start) if start else began_s


def _agreed(path: Path, settings: InputSettings) -> dict[str, Any]:
    """What the name, the sidecar and the options say. One option must not relabel a folder of other data."""
    given = {key: value for key in _PROPER if (value := getattr(settings, key)) is not None}
    said: dict[str, Any] = {}
    sources = {"its name": _search(_IN_NAMES, path.name), "its sidecar": _sidecar(path), "": given}
    for source, values in sources.items():
        for key, text in values.items():
            value = _PROPER[key](text)
            if said.setdefault(key, value) != value and not (key == "mode" and max(said[key], value) < 5):
                raise InputError(
                    f"{path.name} has {key.replace('_', ' ')} {said[key]}, but {source or flag(key)} says "
                    f"{value}: drop or mend the wrong one"
                )
            said[key] = value
    if said.get("mode") == 357:
        raise InputError(f"{path.name} has several bands at once (mode 357): record one band at a time")
    return said


def find_setup(path: Path, settings: InputSettings) -> Setup:
    said, table = _agreed(path, settings), caltable_setup(settings.caltable)
    station = said.get("station") or positions_station(settings.positions)
    if not (station or settings.positions):
        if "station" not in table:
            raise InputError(f"{path.name} does not say which station recorded it: give --station")
        station = stations.station_name(table["station"])

    # A mode cannot tell a sparse set from the others, but the table can.
    antenna_set, tabled = _antenna_set(station or "", said), _antenna_set(station or "", table)
    if not antenna_set or ("antenna_set" not in said and antenna_set != "HBA" and "SPARSE" in (tabled or "")):
        antenna_set = tabled
    high_band = antenna_set == "HBA"
    if "mode" in said and (said["mode"] >= 5) != high_band:
        raise InputError(
            f"{path.name}: mode {said['mode']} does not go with {antenna_set}: check the options"
        )
    mode = said.get("mode") or (int(table.get("mode", 0)) if high_band else 3)
    if high_band and mode not in _BANDS.values():
        raise InputError(f"{path.name} does not say which band it holds: give --mode 5, 6 or 7")
    array = find_array(
        replace(settings, station=station, antenna_set=antenna_set, dipoles=said.get("dipoles"))
    )
    if high_band and "dipoles" not in said and stations.known_station(array.name):
        raise InputError(
            f"{path.name} does not say which dipoles of the tiles were on: give --dipoles tiles for all, "
            "--dipoles generic for the usual all-sky choice, or each tile's dipole"
        )

    subband, integration_s = said.get("subband"), said.get("integration", 1.0)
    if not (subband is None or (mode < 5) <= subband < stations.N_SUBBANDS) or integration_s <= 0:
        raise InputError(
            f"{path.name}: its name or sidecar gives an impossible subband or integration time: mend that"
        )
    band = checked_band(path, mode, said.get("clock"))
    return Setup(array, band, subband, integration_s, _time_s(path, settings.start, integration_s))
