"""Tables and GeoJSON of detections and emitters."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.columns import TIME
from lofarfa.formats.ecsv import Column
from lofarfa.rfi.linking import Detection, DetectionGroup
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.wavefront import Wavefront

_BEARING_M = 5000.0

_NUMBER = Column("emitter", "int64", "shared by the detections of one transmitter")
_CLASS = Column("class", "string", "why it is interference or sky, or a source's name")
_ODDS = Column("odds", "float64", "that it is RFI, against the sky; empty for what the user named")
_POWER = Column("power", "float64", "per input, in the units of the data as they are stored")
_OVER_NOISE = Column("over_noise", "float64", "the same over an input's noise", "dB")
_PLACE = (
    Column(
        "azimuth",
        "float64",
        "from north through east; empty if it is no wave, or the gains are unknown",
        "deg",
    ),
    Column("azimuth_error", "float64", "one standard deviation, as are all errors", "deg"),
    Column("elevation", "float64", "above the horizon", "deg"),
    Column("match", "float64", "the share of its power that is in the fitted wave"),
    Column("distance", "float64", "along the ground from the array's centre; empty if too far to tell", "m"),
    Column("distance_error", "float64", "", "m"),
    Column("east", "float64", "of the array's centre", "m"),
    Column("east_error", "float64", "", "m"),
    Column("north", "float64", "of the array's centre", "m"),
    Column("north_error", "float64", "", "m"),
    Column("longitude", "float64", "WGS84", "deg"),
    Column("latitude", "float64", "WGS84", "deg"),
)
DETECTIONS = (
    TIME,
    Column("frequency", "float64", "of the channels that hold it", "Hz"),
    Column("bandwidth", "float64", "of those channels", "Hz"),
    _NUMBER,
    _CLASS,
    _ODDS,
    Column("steady", "bool", "whether it is in the quietest integrations too"),
    _POWER,
    _OVER_NOISE,
    Column(
        "suppression",
        "float64",
        "its power over that of the strongest pattern left that is not known to be sky",
        "dB",
    ),
    *_PLACE,
    Column("input", "string", "the file"),
)
EMITTERS = (
    _NUMBER,
    _CLASS,
    _ODDS,
    Column("n_detections", "int64", "integrations × subbands"),
    Column("start", "string", "UTC of the first"),
    Column("end", "string", "UTC of the last"),
    Column("time", "string", "UTC of the strongest"),
    Column("frequency", "float64", "of the strongest", "Hz"),
    Column("frequency_low", "float64", "", "Hz"),
    Column("frequency_high", "float64", "", "Hz"),
    _POWER,
    _OVER_NOISE,
    *_PLACE,
    Column("array", "string", "that heard it"),
)


def longitude_latitude(array: AntennaArray, east_north_m: NDArray) -> list:
    """(..., 2) WGS84 degrees of places on the ground."""
    angles = frames.geodetic(array.centre_itrf_m + east_north_m @ array.itrf_to_enu[:2])[:2]
    return np.stack(angles, axis=-1).round(7).tolist()


def _decibels(ratio: float) -> float | None:
    return round(float(10 * np.log10(ratio)), 1) if ratio > 0 else None


def _odds(seen: Detection) -> float | None:
    return float(f"{seen.odds:.3g}") if np.isfinite(seen.odds) else None


def _place(array: AntennaArray, wave: Wavefront | None) -> dict[str, Any]:
    if wave is None:
        return {}
    azimuth, error = wave.azimuth_deg
    values = {
        "azimuth": azimuth,
        "azimuth_error": error,
        "elevation": wave.elevation_deg,
        "match": wave.match,
    }
    globe = {}
    if wave.is_near:
        position, covariance = wave.position_m
        outward = position / np.linalg.norm(position)
        values |= {"distance": position @ outward, "distance_error": np.sqrt(outward @ covariance @ outward)}
        values |= dict(zip(("east", "north"), position, strict=True))
        values |= dict(zip(("east_error", "north_error"), np.sqrt(covariance.diagonal()), strict=True))
        globe = dict(zip(("longitude", "latitude"), longitude_latitude(array, position), strict=True))
    return {key: round(float(value), 4) for key, value in values.items() if np.isfinite(value)} | globe


def detection_rows(
    detections: Sequence[Detection], emitters: Sequence[DetectionGroup], name: str
) -> list[dict[str, Any]]:
    """One for each time, frequency and emitter: an emitter that takes several factors has their sum."""
    groups: dict[tuple[float, float, DetectionGroup], list[Detection]] = {}
    for seen, emitter in zip(detections, emitters, strict=True):
        groups.setdefault((seen.time_s, seen.frequency_hz, emitter), []).append(seen)
    rows, places = [], {}
    for (time_s, frequency_hz, emitter), group in sorted(groups.items(), key=lambda item: item[0][:2]):
        seen = max(group, key=lambda seen: seen.power)
        if seen.wave not in places:
            places[seen.wave] = _place(emitter.array, seen.wave)
        rows.append(
            {
                "time": frames.iso_time(time_s),
                "frequency": frequency_hz,
                "bandwidth": seen.bandwidth_hz,
                "emitter": emitter.number,
                "class": seen.kind,
                "odds": _odds(seen),
                "steady": seen.steady,
                "power": sum(seen.power for seen in group),
                "over_noise": _decibels(sum(seen.over_noise for seen in group)),
                "suppression": _decibels(seen.suppression),
                "input": name,
            }
            | places[seen.wave]
        )
    return rows


def emitter_row(emitter: DetectionGroup) -> dict[str, Any]:
    strongest = emitter.strongest
    return {
        "emitter": emitter.number,
        "class": strongest.kind,
        "odds": _odds(strongest),
        "n_detections": emitter.count,
        "start": frames.iso_time(emitter.span_s[0]),
        "end": frames.iso_time(emitter.span_s[1]),
        "time": frames.iso_time(strongest.time_s),
        "frequency": strongest.frequency_hz,
        "frequency_low": emitter.band_hz[0],
        "frequency_high": emitter.band_hz[1],
        "power": strongest.power,
        "over_noise": _decibels(strongest.over_noise),
        "array": emitter.array.label,
    } | _place(emitter.array, emitter.wave)


def _geometry(emitter: DetectionGroup) -> dict[str, Any] | None:
    if (wave := emitter.wave) is None:
        return None
    if wave.is_near:
        return {"type": "Point", "coordinates": longitude_latitude(emitter.array, wave.position_m[0])}
    line_m = np.outer([0, _BEARING_M], frames.enu_direction(wave.azimuth_deg[0], 0)[:2])
    return {"type": "LineString", "coordinates": longitude_latitude(emitter.array, line_m)}


def write_geojson(path: Path, emitters: Sequence[DetectionGroup]) -> None:
    """A point for each position, a line from the array for each bearing, and no geometry for the rest."""
    features = [
        {"type": "Feature", "geometry": _geometry(emitter), "properties": emitter_row(emitter)}
        for emitter in emitters
    ]
    path.write_text(
        json.dumps({"type": "FeatureCollection", "features": features}, indent=1), encoding="utf-8"
    )


def write_ground_map(path: Path, values: NDArray, axis_m: NDArray, array: AntennaArray) -> None:
    """A FITS image of (north, east) values, in metres from the array's centre."""
    from astropy.io import fits

    header = fits.Header({"BUNIT": "", "TELESCOP": ascii(array.label)[1:-1][:68]})
    for number, name in enumerate(("EAST", "NORTH"), 1):
        axis = {"CTYPE": name, "CUNIT": "m", "CRPIX": 1.0, "CRVAL": axis_m[0], "CDELT": axis_m[1] - axis_m[0]}
        header.update({f"{key}{number}": value for key, value in axis.items()})
    header.update(zip(("OBSGEO-X", "OBSGEO-Y", "OBSGEO-Z"), array.centre_itrf_m.tolist(), strict=True))
    fits.writeto(path, values.astype(np.float32), header, overwrite=True)
