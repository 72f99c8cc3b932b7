"""FITS images with a celestial WCS."""

from pathlib import Path

import numpy as np

from lofarfa import __version__
from lofarfa.sky import frames
from lofarfa.sky.images import SkyImages


def write_images(prefix: Path | str, images: SkyImages, *, in_jansky: bool, weighting: str) -> None:
    """Write `prefix` + before.fits, sources.fits and residual.fits."""
    from astropy.io import fits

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
        ("TELESCOP", ascii(array.name)[1:-1][:68]),
        ("INSTRUME", array.antenna_set),
        *((f"OBSGEO-{axis}", float(metres)) for axis, metres in zip("XYZ", array.centre_itrf_m, strict=True)),
        ("ORIGIN", f"lofarfa {__version__}"),
    ]
    hdu = fits.PrimaryHDU(np.empty((1, 1, grid.size, grid.size), ">f4"))
    hdu.header.extend(cards, strip=False, end=True)
    header = hdu.header.tostring().encode("ascii")
    padding = bytes(-hdu.data.nbytes % 2880)
    for name, plane in images.three().items():  # they share one header, and making it costs more than they do
        hdu.data[...] = plane
        with Path(f"{prefix}{name}.fits").open("wb") as file:
            file.writelines([header, hdu.data, padding])
