"""What a station was doing when it wrote a file that has no header.

Options come first, then the iLiSA sidecar, the file's name and the CalTable.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.formats.caltable import is_caltable, read_caltable
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray

_SET = r"(LBA[_-](?:INNER|OUTER|SPARSE[_-](?:EVEN|ODD))|HBA)"
_IN_NAMES = {
    "station": r"(?<![A-Z])((?:CS|RS|DE|FR|SE|UK|PL|IE|LV|BG|IT)\d{3})(?!\d)",
    "antenna_set": _SET,
    "subband": r"(?<![A-Z])sb_?(\d{1,3})(?!\d)",
    "mode": r"(?<![A-Z])(?:mode|rcu|spw)_?([1-7])(?!\d)",
    "integration": r"(?<![A-Z])int(\d{1,5})(?!\d)",
}
_IN_SIDECARS = {
    "antenna_set": r"--antennaset=" + _SET,
    "band": r"--band=0?(\d{2,3}_\d{2,3})",
    "mode": r"--(?:rcu)?mode=([1-7])(?!\d)",
    "subband": r"--xcsubband=(\d{1,3})(?!\d)",
    "integration": r"--integration=(\d{1,5})(?!\d)",
}


@dataclass(frozen=True)
class Setup:
    """`time_s` is the one in the file's name; `subband` is None where nothing gives it."""

    array: AntennaArray
    mode: int
    subband: int | None
    integration_s: float
    time_s: float


def _search(patterns: dict[str, str], text: str) -> dict[str, str]:
    found = {key: re.findall(pattern, text, re.IGNORECASE) for key, pattern in patterns.items()}
    return {key: values[-1] for key, values in found.items() if values}


def _sidecar(path: Path) -> dict[str, str]:
    sidecar = path.with_suffix(".h")
    if not sidecar.is_file():
        return {}
    with sidecar.open(encoding="utf-8-sig", errors="replace") as file:
        return _search(_IN_SIDECARS, file.read(2**16))


def caltable_setup(path: Path | None) -> dict[str, str]:
    """The station, antenna set and mode that a CalTable's header or name says it is for."""
    if path is None or not is_caltable(path):
        return {}
    header = read_caltable(path).header
    named = _search(_IN_NAMES | {"station": r"CalTable[-_](?:[A-Z]{2})?(\d{3})(?!\d)"}, path.name)
    stated = _search(
        {"station": r"Station=(\w{3,5})\b", "antenna_set": "AntennaSet=" + _SET, "mode": r"Mode=([1-7])$"},
        " ".join(
            f"{key}={header.get(f'Observation.{key}', '')}" for key in ("Station", "AntennaSet", "Mode")
        ),
    )
    return {
        key: value for key, value in (named | stated).items() if key in ("station", "antenna_set", "mode")
    }


def _antenna_set(station: str, said: dict[str, Any]) -> str | None:
    if "antenna_set" in said:
        return stations.antenna_set_name(said["antenna_set"])
    if "mode" not in said:
        return None
    if int(said["mode"]) >= 5:
        return "HBA"
    return "LBA_OUTER" if int(said["mode"]) <= 2 and stations.shares_receivers(station) else "LBA_INNER"


def refuse_foreign_caltable(path: Path, array: AntennaArray, mode: int) -> None:
    """Refuse a CalTable that was made for other antennas or another band."""
    said = caltable_setup(path)
    if "station" in said and not array.name.endswith(said["station"].upper()[-3:]):
        raise InputError(
            f"{path.name} is for station {said['station']}, but the data are taken as {array.name}"
        )
    n_rcus = read_caltable(path).corrections.shape[1]
    if n_rcus != (wanted := stations.n_rcus(array)):
        raise InputError(
            f"{path.name}: a CalTable of the wrong size: {n_rcus} RCUs, but {array.name} has {wanted}"
        )
    antenna_set = _antenna_set(array.name, said)
    if antenna_set not in (None, array.antenna_set):
        raise InputError(f"{path.name} is for {antenna_set}, but the data are taken as {array.antenna_set}")
    if mode >= 5 and int(said.get("mode", mode)) != mode:
        raise InputError(f"{path.name} is for mode {said['mode']}, but the data are taken as mode {mode}")


def _time_s(path: Path, start: str | None) -> float:
    stamp = re.search(r"\d{8}[_T]\d{6}", path.name)
    if not (text := start or (stamp and stamp[0].replace("_", "T"))):
        raise InputError(f"{path.name}: its name has no YYYYMMDD_HHMMSS time: give --start")
    return frames.parse_time(text)


def find_setup(path: Path, settings: InputSettings) -> Setup:
    own = _search(_IN_NAMES, path.name) | _sidecar(path)
    if settings.subband is not None and int(own.get("subband", settings.subband)) != settings.subband:
        raise InputError(
            f"{path.name} holds subband {own['subband']}, not {settings.subband}: drop --subband"
        )
    for mode in (7, 6, 5):
        if own.get("band") == stations.MODES[mode][0]:
            own.setdefault("mode", str(mode))
    given = {key: value for key in _IN_NAMES if (value := getattr(settings, key)) is not None}
    table = caltable_setup(settings.caltable)
    said: dict[str, Any] = table | own | given
    if "station" not in said:
        raise InputError(f"{path.name} does not say which station recorded it: give --station")
    station = stations.station_name(said["station"])

    # A mode cannot tell a sparse set from the others, so any set that is named goes before it.
    named = [source for source in (given, own, table) if "antenna_set" in source]
    implied = [source for source in (given, own, table) if "mode" in source]
    antenna_set = _antenna_set(station, (named + implied + [{}])[0])
    if antenna_set is None and stations.shares_receivers(station):
        raise InputError(
            f"{path.name} does not say which of {station}'s antennas it used: give --antenna-set"
        )
    array = stations.station_array(station, antenna_set or "LBA_INNER")
    high_band = array.antenna_set == "HBA"
    stated = (own | given).get("mode")
    if stated and (int(stated) >= 5) != high_band:
        raise InputError(
            f"{path.name}: mode {stated} does not go with {array.antenna_set}: check the options"
        )
    mode = int(stated or (max(5, int(table.get("mode", 5))) if high_band else 3))

    subband = int(said["subband"]) if "subband" in said else None
    integration_s = float(said.get("integration", 1))
    if not (subband is None or 0 < subband < stations.N_SUBBANDS) or integration_s <= 0:
        raise InputError(f"{path.name}: its name or sidecar gives an impossible subband or integration time")
    return Setup(array, mode, subband, integration_s, _time_s(path, settings.start))
