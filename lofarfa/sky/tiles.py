"""High-band tiles of 4 × 4 dipoles. For an all-sky view, a station switches on one dipole in each."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray

#: The stations' standard choices, by the names that operators use: one hexadecimal digit per tile.
PATTERNS = {
    "generic_int_201512": "053183cfadb5cc52a8035140b6249ef375df565cf711e949"
    "393d7e7e28801422cf576ac33c7460591aab5b797644f41f",
    "generic_core_201512": "0a43e0553da3c27f6e75790f" * 2,
    "generic_remote_201512": "0dc4bb7827b2a26383171fd1b1c7af82cd9d455c559bfc2f",
    "generic_international_station_20091110": "f0f39fe2034ea85fc02b3cc1544863053b328fd83291e880"
    "cd0bf3c3d3a50a164a3f3e0c070c73d073f4e43849c0e93b",
    "effelsberg_elements_20091110": "14dfb9e1f082b3e0243002ccccfbef75103a1b0cc1670a96"
    "feb7207cf8d3763fb14b818f4056c0cf37e83cc298e256c0",
}


def dipole_numbers(text: str, station: str, n_tiles: int) -> NDArray[np.intp] | None:
    """(tile,) the dipole, 0 to 15, that `--dipoles` names; None for whole tiles."""
    text = text.strip().lower().replace("-", "_")
    if text == "tiles":
        return None
    if text == "generic":
        kind = "core" if station.startswith("CS") else "remote" if n_tiles <= 48 else "int"
        text = f"generic_{kind}_201512"
    text = PATTERNS.get(text, text)
    if len(text) > 2 and re.fullmatch("[0-9a-f]+", text):
        numbers = [int(digit, 16) for digit in text]
    else:
        words = re.findall(r"[^\s,;\[\]]+", text)
        numbers = [int(word) if re.fullmatch("[0-9]{1,2}", word) else 16 for word in words]
    if len(numbers) not in (1, n_tiles) or max(numbers) > 15:
        raise InputError(
            f"--dipoles takes 'tiles', 'generic', or a dipole from 0 to 15 for each of {station}'s "
            f"{n_tiles} tiles, not {text[:40]!r}"
        )
    return np.broadcast_to(numbers, n_tiles)


def with_dipoles(array: AntennaArray, dipoles: str, field: str = "HBA") -> AntennaArray:
    """The array of a field's tile centres, moved to the dipoles that were on."""
    numbers = dipole_numbers(dipoles, array.name, len(array))
    if numbers is None:
        return replace(array, unknown_beam=True)
    offsets_m = stations.dipole_offsets_m(array.name, field)
    if offsets_m is None or len(offsets_m) != len(array):
        raise InputError(
            f"how the {len(array)} tiles of {array.name} are turned is not known: "
            "list the dipoles' own positions in --positions, and give --dipoles tiles"
        )
    return replace(array, itrf_m=array.itrf_m + offsets_m[np.arange(len(array)), numbers])
