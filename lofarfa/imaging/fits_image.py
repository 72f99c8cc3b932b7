"""FITS images with a celestial WCS."""

import re
from typing import Any

import numpy as np

from lofarfa import __version__
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.images import SkyImages
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import frames

_LONGEST_TEXT = 34  # fits a card even if all of it is quotation marks, which are doubled


class ImageWriter:
    """Writes images of one epoch. It reuses its header, since a new one costs a sixth of a snapshot."""

    def __init__(self, epoch: Epoch, settings: ImageSettings) -> None:
        from astropy.io import fits

        self.epoch, self.settings = epoch, settings
        self.hdu = fits.PrimaryHDU(np.empty((1, 1, epoch.grid.size, epoch.grid.size), ">f4"))
        self.cards: dict[str, Any] = {}

    def write(self, prefix: str, images: SkyImages) -> None:
        """Write `prefix` + before.fits, sources.fits and residual.fits."""
        cards = self._cards(images)
        if not self.cards:
            self.hdu.header.update(cards)
        for key, known in self.cards.items():
            if (card := cards[key]) != known:
                self.hdu.header.cards[key].value = card[0] if isinstance(card, tuple) else card
        self.cards = cards
        for name, plane in images.three().items():
            self.hdu.data[...] = plane
            self.hdu.writeto(f"{prefix}{name}.fits", output_verify="ignore", overwrite=True)

    def _cards(self, images: SkyImages) -> dict[str, Any]:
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
        return {
            f"{key}{number}": value
            for number, axis in enumerate(axes, 1)
            for key, value in zip(("CTYPE", "CRPIX", "CRVAL", "CDELT", "CUNIT"), axis, strict=True)
        } | {
            "BUNIT": (
                "JY/BEAM" if self.epoch.in_jansky else "UNCALIB",
                "UNCALIB: the input's units per beam",
            ),
            "BMAJ": major,
            "BMIN": minor,
            "BPA": angle,
            "NOISE": (images.noise(), "robust standard deviation of the residual"),
            "WEIGHT": self.settings.weighting,
            "RADESYS": "ICRS",
            "EQUINOX": 2000.0,
            "LONPOLE": 180.0,
            "SPECSYS": "TOPOCENT",
            "TIMESYS": "UTC",
            "DATE-OBS": frames.iso_time(images.span_s[0]),
            "DATE-END": frames.iso_time(images.span_s[1]),
            "END_UTC": (frames.iso_time(images.span_s[1]), "the same, for PySE and TraP"),
            "MJD-OBS": images.span_s[0] / 86400,
            "MJD-END": images.span_s[1] / 86400,
            "TELESCOP": _header_text(array.name),
            "INSTRUME": _header_text(array.antenna_set),
            **{
                f"OBSGEO-{axis}": metres
                for axis, metres in zip("XYZ", array.centre_itrf_m.tolist(), strict=True)
            },
            "ORIGIN": f"lofarfa {__version__}",
        }


def _header_text(text: str) -> str:
    """FITS allows only printable ASCII."""
    return re.sub(r"[^ -~]", "?", text)[:_LONGEST_TEXT]
