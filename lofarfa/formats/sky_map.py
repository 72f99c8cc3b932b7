"""HEALPix maps in FITS files: those that `map` writes, and those that --sky-model reads."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky import catalogue, galaxy, healpix
from lofarfa.sky.galaxy import GALAXY, DiffuseSky

#: A table of a map's file: its columns by name, each with its unit, and its own header cards.
MapTable = tuple[Mapping[str, tuple[NDArray, str]], Mapping[str, Any]]

_LARGEST_NSIDE = 2048  # of a file
_FINEST_NSIDE, _COARSEST_NSIDE = 256, 16  # of the model made from it
_UNSEEN = -1e30  # HEALPix marks blank pixels with −1.6375e30
_KELVIN = {"": 1.0, "unknown": 1.0, "k": 1.0, "kelvin": 1.0, "mk": 1e-3}
_LEAST_LIKENESS = 0.5  # a sky correlates with the built-in Galaxy at 0.9, and in a wrong frame at under 0.3


def write_sky_map(path: Path, tables: Sequence[MapTable]) -> None:
    """One extension for each table. Maps are nested and Galactic, with NaN where they are blank."""
    from astropy.io import fits

    extensions = []
    for number, (columns, cards) in enumerate(tables, 1):
        table = fits.BinTableHDU.from_columns(
            [fits.Column(name, "E", unit, array=values) for name, (values, unit) in columns.items()],
            name="MAP",
            ver=number,
        )
        table.header.update(
            PIXTYPE="HEALPIX",
            ORDERING="NESTED",
            COORDSYS=("G", "Galactic"),
            NSIDE=healpix.nside_of(table.data),
            FIRSTPIX=0,
            LASTPIX=len(table.data) - 1,
            INDXSCHM="IMPLICIT",
            OBJECT="FULLSKY",
            **cards,
        )
        extensions.append(table)
    fits.HDUList([fits.PrimaryHDU(), *extensions]).writeto(path, overwrite=True)


def diffuse_sky(path: Path | None) -> DiffuseSky:
    """What --sky-model names, or the built-in Galaxy. A process reads a file once."""
    if path is None:
        return GALAXY
    if not path.is_file():
        raise InputError(f"--sky-model takes a HEALPix FITS file, and {path} is not a file")
    return _read_sky(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=2)
def _read_sky(path: Path, _changed_ns: int) -> DiffuseSky:
    from astropy.io import fits

    try:
        with warnings.catch_warnings(action="ignore"), fits.open(path) as file:
            tables = [hdu for hdu in file if isinstance(hdu, fits.BinTableHDU) and "NSIDE" in hdu.header]
            planes = tuple(_plane(table, {**file[0].header, **table.header}) for table in tables)
    except InputError as error:
        raise InputError(f"{path.name} {error}") from None
    except (OSError, ValueError, TypeError, IndexError, EOFError, fits.VerifyError):
        raise InputError(f"{path.name} is damaged or no FITS file: --sky-model takes a HEALPix map") from None
    if not planes:
        raise InputError(f"{path.name} holds no HEALPix map: give --sky-model a FITS table that has NSIDE")
    return healpix.MappedSky(planes)


def _plane(table: Any, header: Mapping[str, Any]) -> healpix.MapPlane:
    """The built-in Galaxy, scaled to the map, fills its blanks, and tells a frequency that it lacks."""
    frame = str(header.get("COORDSYS", "")).strip().upper()
    kelvin = _in_galactic_pixels(_nested_kelvin(table, header), frame or "G")
    smooth = galaxy.temperature_k(healpix.pixel_directions(healpix.nside_of(kelvin)), 60e6)
    seen = np.isfinite(kelvin)
    if not (seen.any() and (ratio := float(np.median(kelvin[seen] / smooth[seen]))) > 0):
        raise InputError("is blank, or mostly not above 0 K: --sky-model takes the sky's whole temperature")
    if (
        not frame
        and not np.corrcoef(kelvin[seen].clip(max=ratio * smooth.max()), smooth[seen])[0, 1] > _LEAST_LIKENESS
    ):
        raise InputError("has no COORDSYS, and does not look Galactic: set COORDSYS to G, C or E")
    removed = str(header.get("REMOVED", "")).split(",")
    held = [s for s in catalogue.CALIBRATORS if s.ra_dec_deg and s.name not in removed]
    return healpix.MapPlane(
        healpix.painted_over(np.where(seen, kelvin, ratio * smooth), held),
        _frequency_hz(header) or 60e6 * ratio ** (1 / galaxy.SPECTRAL_INDEX),
        float(header.get("SPINDEX", galaxy.SPECTRAL_INDEX)),
    )


def _nested_kelvin(table: Any, header: Mapping[str, Any]) -> NDArray[np.float64]:
    from astropy_healpix import HEALPix

    nside, ordering = int(header["NSIDE"]), str(header.get("ORDERING", "")).strip().upper()
    if not (1 <= nside <= _LARGEST_NSIDE and nside == healpix.nside_for(nside)):
        raise InputError(f"has NSIDE {nside}: resample it to a power of 2 up to {_LARGEST_NSIDE}")
    if not ordering.startswith(("RING", "NEST")):
        raise InputError("does not say how its pixels are ordered: set ORDERING to RING or NESTED")
    columns = {column.name.upper(): column for column in table.columns}
    pixels = table.data[columns.pop("PIXEL").name].ravel() if "PIXEL" in columns else slice(None)
    column = columns.get("TEMPERATURE", table.columns[len(table.columns) - len(columns)])
    if (unit := re.split("[_ ]", (column.unit or "").strip().lower())[0]) not in _KELVIN:
        raise InputError(f"is in {column.unit}: convert it to K")
    kelvin = np.full(12 * nside**2, np.nan)
    kelvin[pixels] = table.data[column.name].ravel()
    kelvin[~((kelvin > _UNSEEN) & (kelvin < np.inf))] = np.nan
    if ordering.startswith("RING"):
        kelvin = kelvin[HEALPix(nside).nested_to_ring(np.arange(len(kelvin)))]
    return healpix.degraded(kelvin, _FINEST_NSIDE) * _KELVIN[unit]


def _in_galactic_pixels(kelvin: NDArray, frame: str) -> NDArray[np.float64]:
    to_galactic, nside = healpix.galactic_to_icrs().T, healpix.nside_of(kelvin)
    if frame.startswith("G"):
        to_frame = to_galactic
    elif frame.startswith(("C", "Q", "EQ", "ICRS", "FK5")):
        to_frame = np.eye(3)
    elif frame.startswith("E"):
        to_frame = erfa.ecm06(erfa.DJ00, 0.0)
    else:
        raise InputError(f"has COORDSYS {frame!r}: set it to G, C or E")
    if to_frame is to_galactic and nside >= _COARSEST_NSIDE:
        return kelvin
    # `interpolate` takes the map for Galactic, so it gets the directions that have the wanted coordinates.
    directions = healpix.pixel_directions(max(nside, _COARSEST_NSIDE))
    return healpix.interpolate(kelvin, directions @ to_frame.T @ to_galactic)


def _frequency_hz(header: Mapping[str, Any]) -> float | None:
    """A bare number is in Hz, or in MHz if it is too small for that."""
    from astropy import units

    for key in ("FREQ", "FREQUENCY", "RESTFREQ", "RESTFRQ"):
        if key in header:
            value = units.Quantity(header[key])
            if not 0 < value.value < np.inf:
                raise InputError(f"has {key} {header[key]}: set it to the map's frequency in Hz")
            bare = value.unit == units.one
            return float(value.value * (1e6 if value.value < 1e5 else 1) if bare else value.to_value("Hz"))
    return None
