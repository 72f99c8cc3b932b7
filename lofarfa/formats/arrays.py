"""From settings to the array that they describe."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.antenna_field import field_positions, is_antenna_field
from lofarfa.formats.positions import read_position_table
from lofarfa.formats.text_table import read_text
from lofarfa.settings.common import StationSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.tiles import with_dipoles


def _field_text(path: Path) -> str:
    """The text of an AntennaField.conf, and nothing for any other file."""
    text = "" if path.suffix.lower() == ".npy" else read_text(path, "a table of positions")
    return text if is_antenna_field(text) else ""


def positions_station(path: Path | None) -> str | None:
    """The station that an AntennaField.conf says it is for."""
    if path is None or not (text := _field_text(path)):
        return None
    named = re.search(r"AntennaPositions for (\w+)", text) or re.match(r"(\w+)-AntennaField", path.name)
    return named[1].upper() if named else None


def _antenna_set(station: str, given: str | None) -> str:
    if given:
        return stations.antenna_set_name(given)
    if stations.shares_receivers(station):
        raise InputError(f"nothing says which of {station}'s antennas were used: give --antenna-set")
    return "LBA_INNER"


def _own_array(path: Path, settings: StationSettings) -> AntennaArray:
    stated = positions_station(path)
    name = settings.station or stated or path.stem
    name = stations.known_station(name) or name.strip()
    if stated and stated != name.upper():
        raise InputError(f"{path.name} is for station {stated}, but the data are taken as {name}")
    if text := _field_text(path):
        antenna_set = _antenna_set(name, settings.antenna_set)
        return stations.field_to_array(name, antenna_set, field_positions(text, antenna_set[:3], path.name))
    table = read_position_table(path)
    # Only at a station whose antennas share receivers does the set pick rows or swap X and Y.
    shared = stations.shares_receivers(name)
    antenna_set = _antenna_set(name, settings.antenna_set) if shared or settings.antenna_set else ""
    array = stations.field_to_array(name, antenna_set, table.itrf_m(settings.site))
    return replace(array, antenna_names=table.names) if table.names and not shared else array


def find_array(settings: StationSettings) -> AntennaArray:
    """The antennas in the order of their receivers: from `positions` if given, else from lofarantpos."""
    if settings.positions:
        array = _own_array(settings.positions, settings)
    elif settings.station:
        station = stations.station_name(settings.station)
        array = stations.station_array(station, _antenna_set(station, settings.antenna_set))
    else:
        raise InputError("nothing says which station recorded the data: give --station, or --positions")
    return with_dipoles(array, settings.dipoles) if settings.dipoles and array.antenna_set == "HBA" else array


def antennas_in_use(positions: Path | None, array: AntennaArray) -> NDArray[np.bool_] | None:
    """(antenna,) False where the table of the array's positions says `flagged`; None if it flags none."""
    if positions is None or _field_text(positions):
        return None
    flagged = read_position_table(positions).flagged
    return ~np.array(flagged) if any(flagged) and len(flagged) == len(array) else None
