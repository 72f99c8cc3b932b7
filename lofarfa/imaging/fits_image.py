"""FITS images with a celestial WCS.

The header is formatted here because importing Astropy costs a quarter of the main job's time, and its
header objects a third of a snapshot's. The tests have Astropy verify the files.
"""

import re
from pathlib import Path

import numpy as np

from lofarfa import __version__
from lofarfa.imaging.images import SkyImages
from lofarfa.sky import frames

_BLOCK = 2880


def write_images(prefix: Path | str, images: SkyImages, *, in_jansky: bool, weighting: str) -> None:
    """Write `prefix` + before.fits, sources.fits and residual.fits."""
    grid, array = images.grid, images.array
    major, minor, angle = grid.fit_beam(images.psf)
    ra, dec = (float(value) for value in frames.ra_dec(grid.centre))
    pixel_deg, middle = float(np.degrees(grid.pixel)), grid.size // 2 + 1.0
    axes = [
        ("RA---SIN", middle, ra, -pixel_deg, "deg"),
        ("DEC--SIN", middle, dec, pixel_deg, "deg"),
        ("FREQ", 1.0, images.frequency_hz, images.band_hz[1] - images.band_hz[0], "Hz"),
        ("STOKES", 1.0, 1.0, 1.0, ""),
    ]
    cards: list[tuple] = [
        (f"{key}{number}", value)
        for number, axis in enumerate(axes, 1)
        for key, value in zip(("CTYPE", "CRPIX", "CRVAL", "CDELT", "CUNIT"), axis, strict=True)
    ]
    cards += [
        ("BUNIT", "JY/BEAM" if in_jansky else "UNCALIB", "UNCALIB: the input's units per beam"),
        ("BMAJ", major),
        ("BMIN", minor),
        ("BPA", angle),
        ("NOISE", images.noise(), "robust standard deviation of the residual"),
        ("WEIGHT", weighting),
        ("RADESYS", "ICRS"),
        ("EQUINOX", 2000.0),
        ("LONPOLE", 180.0),
        ("SPECSYS", "TOPOCENT"),
        ("TIMESYS", "UTC"),
        ("DATE-OBS", frames.iso_time(images.span_s[0])),
        ("DATE-END", frames.iso_time(images.span_s[1])),
        ("END_UTC", frames.iso_time(images.span_s[1]), "the same, for PySE and TraP"),
        ("MJD-OBS", images.span_s[0] / 86400),
        ("MJD-END", images.span_s[1] / 86400),
        ("TELESCOP", array.name),
        ("INSTRUME", array.antenna_set),
        *((f"OBSGEO-{axis}", float(metres)) for axis, metres in zip("XYZ", array.centre_itrf_m, strict=True)),
        ("ORIGIN", f"lofarfa {__version__}"),
    ]
    shape = [(f"NAXIS{number}", length) for number, length in enumerate((grid.size, grid.size, 1, 1), 1)]
    start = [("SIMPLE", True), ("BITPIX", -32), ("NAXIS", 4), *shape]
    header = ("".join(_card(*card) for card in start + cards) + "END").encode("ascii")
    for name, plane in images.three().items():
        with Path(f"{prefix}{name}.fits").open("wb") as file:
            file.write(header + b" " * (-len(header) % _BLOCK))
            file.write(plane.astype(">f4").data)
            file.write(bytes(-plane.nbytes % _BLOCK))


def _card(key: str, value: str | float, comment: str = "") -> str:
    """One line of a header. Text is cut to fit, and what is not printable ASCII becomes "?"."""
    if isinstance(value, str):
        text = re.sub(r"[^ -~]", "?", value)[:34].replace("'", "''")
        field = f"'{text:<8}'"
    elif isinstance(value, bool):
        field = f"{'FT'[value]:>20}"
    else:
        field = f"{value:>#20.16G}" if isinstance(value, float) else f"{value:>20}"
    return f"{key:<8}= {field}{comment and ' / '}{comment}"[:80].ljust(80)
