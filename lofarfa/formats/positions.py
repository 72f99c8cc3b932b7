"""A user's table of antenna positions: ITRF, geodetic, or east, north and up from a site."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError, one_line
from lofarfa.formats.text_table import number, numbers, read_table, read_text
from lofarfa.sky import frames
from lofarfa.sky.array import MAX_ANTENNAS, AntennaArray

_WHAT = "a table of positions"
_NO_HEADER = "head its columns x,y,z (ITRF), or east,north,up, or longitude,latitude,height"
_GEOCENTRIC_M = 6e6  # a little less than the Earth's radius
_HIGHEST_SITE_M = 1e4
_SMALLEST_ARRAY_M, _LARGEST_LOCAL_M = 0.1, 1e5
_STEEPEST_SLOPE = np.tan(np.radians(11))  # of the ground under an array
_UP = "up|u|z|height|h|altitude|alt|elevation|elev"
#: The names of each frame's three columns. A table that has several is read in the first of these.
_FRAMES = {
    "itrf": tuple(f"(itrf|etrs|ecef){axis}|{axis}(itrf|etrs|ecef)" for axis in "xyz"),
    "local": ("east|e", "north|n", _UP),
    "xyz": ("x", "y", "z"),
    "geodetic": ("longitude|long|lon|lng", "latitude|lat", _UP),
}
_METRES = {"": 1, "m": 1, "metre": 1, "meter": 1, "km": 1e3, "cm": 1e-2, "mm": 1e-3, "ft": 0.3048}
_DEGREES = {"": 1, "deg": 1, "degree": 1, "°": 1, "rad": 180 / np.pi}
_TRUE = ("true", "t", "yes", "y", "1", "1.0")
_LABEL = "name|antenna(name|id)?|ant|id|label"


@dataclass(frozen=True, eq=False)
class PositionTable:
    """(antenna, 3) `xyz_m` are ITRF if `is_geocentric`, else east, north and up. `site` may be empty."""

    xyz_m: NDArray[np.float64]
    names: tuple[str, ...] = ()
    site: str = ""
    flagged: tuple[bool, ...] = ()

    @property
    def is_geocentric(self) -> bool:
        return _is_geocentric(self.xyz_m)

    def itrf_m(self, site: str | None) -> NDArray[np.float64]:
        if self.is_geocentric:
            return self.xyz_m
        if not (site := site or self.site):
            raise InputError("positions east, north and up need their origin: give --site, as 52.91N,6.87E")
        longitude, latitude, height = parse_site(site)
        axes = frames.tangent_axes(frames.direction(longitude, latitude))
        return _geocentric(np.array([longitude, latitude, height])) + self.xyz_m @ axes


def parse_site(text: str) -> tuple[float, float, float]:
    """Longitude, latitude and height of "52.91N,6.87E,50". The letters leave no doubt of order or sign."""
    angle = r"(\d+(?:\.\d*)?) ?°? ?([NSEW])[,; ]*"
    found = re.fullmatch(rf"{angle}{angle}(?:(-?\d{{1,4}}(?:\.\d*)?) ?M?)?", text.strip().upper())
    if found:
        said = {found[2]: float(found[1]), found[4]: float(found[3])}
        latitude = said.get("N", -said.get("S", np.nan))
        longitude = said.get("E", -said.get("W", np.nan))
        if abs(latitude) <= 90 and abs(longitude) <= 360:
            return longitude, latitude, float(found[5] or 0)
    raise InputError(f"{text!r} is not a site: give degrees with letters, and any height, as 52.91N,6.87E,50")


def site_text(array: AntennaArray) -> str:
    """The array's centre, as `parse_site` takes it."""
    east, north, height = map(float, frames.geodetic(array.centre_itrf_m))
    return f"{abs(north):.6f}{'NS'[north < 0]},{abs(east):.6f}{'EW'[east < 0]},{round(height)}"


def _geocentric(geodetic: NDArray) -> NDArray[np.float64]:
    return erfa.gd2gc(erfa.WGS84, *np.radians(geodetic.T[:2]), geodetic.T[2])


def _is_geocentric(xyz_m: NDArray) -> bool:
    """A map's northing is as large as the Earth's radius too, but comes with a small height."""
    return bool(
        np.linalg.norm(xyz_m, axis=1).min() > _GEOCENTRIC_M and np.abs(xyz_m[:, 2]).min() > _HIGHEST_SITE_M
    )


def _three_columns(values: NDArray) -> NDArray[np.float64]:
    if values.ndim != 2 or values.shape[1] not in (2, 3) or not len(values) or not np.isfinite(values).all():
        raise InputError(f"positions of shape {values.shape} are not finite rows of east, north and up")
    return np.pad(values, ((0, 0), (0, 3 - values.shape[1])))


def as_enu(positions_m: NDArray) -> NDArray[np.float64]:
    """Positions on a plane get a height of zero, and geocentric (ITRF) ones become local."""
    positions_m = _three_columns(positions_m)
    if _is_geocentric(positions_m):
        return AntennaArray("the table", ("",) * len(positions_m), positions_m).enu_m
    return positions_m


def read_positions(path: Path) -> NDArray[np.float64]:
    """(antenna, 3) east, north and up in metres, for uses that need no place on the Earth."""
    return as_enu(read_position_table(path).xyz_m)


def read_position_table(path: Path) -> PositionTable:
    """From .npy, or from text, CSV or ECSV. Rows are in the order of the inputs."""
    names: list[str]
    flags: list[str]
    is_binary = path.suffix.lower() == ".npy"
    text = "" if is_binary else read_text(path, _WHAT)
    try:
        if is_binary:
            values = np.lib.format.open_memmap(path, mode="r")[: MAX_ANTENNAS + 1]
            frame, values, names, flags = "xyz", np.asarray(values).astype(float, casting="same_kind"), [], []
        else:
            frame, values, names, flags = _parse(text)
        xyz_m = _checked(frame, _three_columns(values))
    except (ValueError, TypeError, IndexError, OSError) as error:
        raise InputError(f"{path.name} is not {_WHAT}: {one_line(error, 300)}") from None
    site = re.search(r"^[# -]*(?:meta: )?[{\"]?site *[:=] *'?([^\n}'\"]*[^\n}'\",;\t ])", text, re.I | re.M)
    is_named = len(set(names)) == len(xyz_m) and all(names)
    return PositionTable(
        xyz_m,
        tuple(names) if is_named else (),
        site[1] if site else "",
        tuple(flag.lower() in _TRUE for flag in flags),
    )


def _checked(frame: str, values: NDArray) -> NDArray[np.float64]:
    if len(values) > MAX_ANTENNAS:
        raise ValueError(f"lofarfa takes at most {MAX_ANTENNAS} antennas")
    if len(np.unique(values, axis=0)) < len(values):
        raise ValueError("two rows have the same position; give one row per antenna, with all its decimals")
    if frame == "geodetic":
        if (np.abs(values[:, :2]) > [360, 90]).any():
            raise ValueError("longitude and latitude must be in degrees")
        return _geocentric(values)
    if not _is_geocentric(values):
        extent = np.ptp(values, axis=0)
        if frame == "itrf" or np.abs(values).max() > _LARGEST_LOCAL_M:
            raise ValueError("these are neither ITRF metres nor metres from a site nearby")
        if frame == "xyz" and extent[2] > _STEEPEST_SLOPE * extent[:2].max():
            raise ValueError("x, y and z are neither ITRF nor level; if local, name them east, north and up")
    return values


def _find(header: list[str], names: str, units: dict[str, float]) -> tuple[int, float] | None:
    """The column that has one of the names, and the scale of the unit that follows it."""
    for column, cell in enumerate(header):
        words = re.findall(r"[^\W_]+|°", cell.lower())
        for split in range(len(words), 0, -1):
            if re.fullmatch(names, "".join(words[:split])):
                unit = "".join(words[split:]).removeprefix("in").removesuffix("s")
                if unit in units:
                    return column, units[unit]
    return None


def _columns(header: list[str]) -> tuple[str, list[tuple[int, float]]] | None:
    for frame, names in _FRAMES.items():
        angles = _DEGREES if frame == "geodetic" else _METRES
        found = [_find(header, *pair) for pair in zip(names, (angles, angles, _METRES), strict=True)]
        if found[0] and found[1]:
            if not found[2] and any(re.match(rf"({names[2]})[\W_]", cell.lower()) for cell in header):
                raise ValueError("the heights are in an unknown unit; use metres")
            return frame, [column for column in found if column]
    return None


def _without_footer(table: Any) -> Any:
    """Without the notes under a table, and a spreadsheet's summary."""
    while len(table) > 1:
        first, *others = table[-1]
        is_note = not any(others) and not first[-1:].isdigit()
        if not (is_note or first.lower().rstrip(":") in ("total", "sum", "mean", "average")):
            break
        table = table[:-1]
    return table


def _parse(text: str) -> tuple[str, NDArray[np.float64], list[str], list[str]]:
    """The frame, the coordinates, and any names and flags."""
    if text.startswith("# %ECSV"):
        from astropy.table import Table

        table = Table.read(text.splitlines(), format="ascii.ecsv")
        header = [f"{column.name} ({column.unit or ''})" for column in table.itercols()]
    else:
        header, table = read_table(text, lambda cells: _columns(cells) is not None)
        if not header:
            return _parse_bare(table)
        table = _without_footer(table)
        for line, row in zip(table.meta["lines"], table.iterrows(), strict=False):
            if any(row[len(header) :]):
                raise ValueError(f"line {line} has more cells than the header; quote text with separators")
    if not (found := _columns(header)):
        raise ValueError(_NO_HEADER)
    values = np.column_stack([numbers(table, column) * scale for column, scale in found[1]])
    inputs = _find(header, "input|idx", {"": 1})
    order = np.argsort(numbers(table, inputs[0]), kind="stable") if inputs else np.arange(len(table))
    names, flags = (
        [str(cell) for cell in table.columns[own[0]][order]] if own and own[0] < len(table.columns) else []
        for own in (_find(header, _LABEL, {"": 1}), _find(header, "flag(ged)?", {"": 1}))
    )
    return found[0], values[order], names, flags


def _parse_bare(table: Any) -> tuple[str, NDArray[np.float64], list[str], list[str]]:
    """With no header, each row is two or three numbers, perhaps after a name."""
    cells = [column.tolist() for column in table.itercols() if any(column)]
    values = np.array([[number(cell, table.meta["decimal_comma"]) for cell in column] for column in cells]).T
    is_named = bool(np.isnan(values[:, 0]).all())
    xyz = values[:, is_named:]
    if xyz.shape[1] not in (2, 3) or not np.isfinite(xyz).all():
        raise ValueError(_NO_HEADER)
    is_numbered = not is_named and len(xyz) > 2 and (np.diff(xyz[:, 0]) == 1).all()
    if is_numbered or np.ptp(xyz[:, :2], axis=0).max() < _SMALLEST_ARRAY_M:  # those may be degrees
        raise ValueError(_NO_HEADER)
    return "xyz", xyz, cells[0] if is_named else [], []
