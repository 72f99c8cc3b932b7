"""What is written beside the signatures: their table, and their sky images as a FITS cube."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lofarfa import __version__
from lofarfa.formats.ecsv import Column, append_ecsv
from lofarfa.formats.signatures import Signatures
from lofarfa.sky.frames import azimuth_elevation
from lofarfa.unmixing.bearing import Bearing

_COLUMNS = (
    Column("source", "int64", "from 1, in the order of the signatures and images"),
    Column("signal", "string", "steady (negative kurtosis) or pulsed (positive)"),
    Column("kurtosis", "float64", "in the fourth power of the samples' units"),
    Column("error", "float64", "estimated relative error of the signature"),
    Column("reliable", "bool", "whether the separation as a whole can be trusted"),
    Column("azimuth", "float64", "from north through east", "deg"),
    Column("elevation", "float64", "above the horizon", "deg"),
    Column("match", "float64", "the share of the signature that a plane wave from there explains"),
    Column("direction", "string", "ok, unmatched or ambiguous"),
)


def signal_kind(kurtosis: float) -> str:
    return "pulsed" if kurtosis > 0 else "steady"


def write_signature_table(path: Path, signatures: Signatures, bearings: Sequence[Bearing]) -> None:
    """One row per source. Without `bearings`, the directions are left empty."""
    rows: list[dict[str, object]] = [
        {"source": n, "signal": signal_kind(k), "kurtosis": k, "error": e, "reliable": signatures.reliable}
        for n, (k, e) in enumerate(zip(signatures.kurtoses, signatures.errors, strict=True), 1)
    ]
    for row, bearing in zip(rows, bearings, strict=False):
        azimuth, elevation = np.round(azimuth_elevation(bearing.enu), 3)
        row |= {
            "azimuth": azimuth,
            "elevation": elevation,
            "match": bearing.match,
            "direction": bearing.status,
        }
    path.unlink(missing_ok=True)
    append_ecsv(path, _COLUMNS, rows)


def write_signature_images(path: Path, signatures: Signatures, bearings: Sequence[Bearing]) -> None:
    """(source, size, size), north up and east left. Samples carry no time, so the WCS is horizontal."""
    from astropy.io import fits

    hdu = fits.PrimaryHDU(np.array([bearing.image for bearing in bearings], np.float32))
    size = hdu.data.shape[-1]
    pixel_deg = float(np.degrees(2 / size))
    for number, (kind, value, step) in enumerate([("ALON", 0.0, -pixel_deg), ("ALAT", 90.0, -pixel_deg)], 1):
        axis = {
            "CTYPE": f"{kind}-SIN",
            "CRPIX": size // 2 + 1.0,
            "CRVAL": value,
            "CDELT": step,
            "CUNIT": "deg",
        }
        hdu.header.update({f"{key}{number}": card for key, card in axis.items()})
    hdu.header.update(
        CTYPE3="SOURCE",
        LONPOLE=180.0,
        FREQ=(signatures.frequency_hz, "Hz"),
        RELIABLE=signatures.reliable,
        ORIGIN=f"lofarfa {__version__}",
        COMMENT="World coordinates are azimuth and elevation. A plane wave peaks at 1.",
    )
    hdu.writeto(path, overwrite=True)
