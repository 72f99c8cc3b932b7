"""FITS images and cubes with a celestial WCS."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa import __version__
from lofarfa.imaging.beams import too_low
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.images import IMAGE_NAMES, SkyImages, combine
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import frames
from lofarfa.sky.beam import beam_name

_STOKES_CODES = {None: 1.0, "RR": -1.0, "LL": -2.0, "XX": -5.0, "YY": -6.0}
_LONGEST_TEXT = 68  # what a card holds, with quotation marks counted twice
_CORRECTED = "whether the element beam is divided out"
_RECORD_BYTES = 2880
_STRIP_PIXELS = 2**18


def image_names(settings: ImageSettings, *, of_epoch: bool = False) -> list[str]:
    """Of the images that a snapshot gets, or an epoch whose beam is known."""
    names = [*IMAGE_NAMES, *["restored"] * (of_epoch and settings.deconvolve)]
    return [*names, *(f"{name}_corrected" for name in names if settings.beam_corrected), *["beam"] * of_epoch]


@dataclass(frozen=True, eq=False)
class ImageWriter:
    """Writes images of one epoch."""

    epoch: Epoch
    settings: ImageSettings

    def write(self, prefix: str, images: SkyImages, *, with_beam: bool = False) -> None:
        """Write `prefix` + before.fits, sources.fits, residual.fits, and what else is asked for."""
        cards = self._cards(images, images.frequency_hz, images.band_hz[1] - images.band_hz[0])
        for name, planes, own in self._planes(images, with_beam):
            _write(f"{prefix}{name}.fits", planes[:, None], cards | own)

    def write_cube(self, prefix: str, channels: Mapping[int, SkyImages]) -> SkyImages:
        """The same for the epoch's channels; those without data are NaN. Returns the mean over the band."""
        from astropy.io import fits

        mean, edges_hz = combine(channels.values()), self.epoch.edges_hz
        cards = self._cards(mean, float(edges_hz[:2].mean()), float(edges_hz[1] - edges_hz[0]))
        cards["CASAMBM"] = (True, "each plane's beam is in the table BEAMS")
        beams = _beam_table(channels, len(edges_hz) - 1)
        for each in zip(*(self._planes(images, True) for images in channels.values()), strict=True):
            name, first, own = each[0]
            cube = np.full((len(first), len(edges_hz) - 1, *first.shape[1:]), np.nan, np.float32)
            for number, (_, planes, _) in zip(channels, each, strict=True):
                cube[:, number] = planes
            _write(f"{prefix}{name}.fits", cube, cards | own)
            fits.append(f"{prefix}{name}.fits", beams.data, beams.header, verify=False)
        return mean

    def _planes(self, images: SkyImages, with_beam: bool) -> Iterator[tuple[str, NDArray, dict[str, Any]]]:
        """Each file's name, its (polarisation, size, size) values and its own cards."""
        sky = images.three() | ({} if images.restored is None else {"restored": images.restored[None]})
        yield from ((name, planes, {}) for name, planes in sky.items())
        if images.beam is not None and self.settings.beam_corrected:
            beam = np.where(too_low(images) | ~(images.beam > 0), np.nan, images.beam)
            own = {"PBCOR": (True, _CORRECTED)}
            yield from ((f"{name}_corrected", planes / beam, own) for name, planes in sky.items())
        if images.beam is not None and with_beam:
            yield "beam", images.beam[None], {"BUNIT": ""}

    def _cards(self, images: SkyImages, frequency_hz: float, width_hz: float) -> dict[str, Any]:
        grid, array, settings = images.grid, images.array, self.settings
        major, minor, angle = grid.fit_beam(images.psf)
        ra, dec = (float(value) for value in frames.ra_dec(grid.centre))
        pixel_deg, middle = float(np.degrees(grid.pixel)), grid.size // 2 + 1.0
        axes = [
            ("RA---SIN", middle, ra, -pixel_deg, "deg"),
            ("DEC--SIN", middle, dec, pixel_deg, "deg"),
            ("FREQ", 1.0, frequency_hz, width_hz, "Hz"),
            ("STOKES", 1.0, _STOKES_CODES[images.lone_hand], 1.0, ""),
        ]
        cards: dict[str, Any] = {
            f"{key}{number}": value
            for number, axis in enumerate(axes, 1)
            for key, value in zip(("CTYPE", "CRPIX", "CRVAL", "CDELT", "CUNIT"), axis, strict=True)
        } | {
            "BUNIT": ("JY/BEAM" if images.in_jansky else "UNCALIB", "UNCALIB: the input's units per beam"),
            "BMAJ": major,
            "BMIN": minor,
            "BPA": angle,
            "NOISE": (images.noise(), "robust standard deviation of the residual"),
            "PBCOR": (False, _CORRECTED),
            "WEIGHT": settings.scheme,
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
        if images.calibrators:
            cards["FLUXCAL"] = _header_text(", ".join(sorted(images.calibrators)))
            cards["FLUXERR"] = (round(images.scale_error, 4), "fractional standard error of the flux scale")
        if self.epoch.feed_mueller is None and (images.calibrators or images.beam is not None):
            cards["BEAMMOD"] = _header_text(beam_name(array, images.frequency_hz))
        if settings.polarised and self.epoch.feed_mueller is None:
            cards["POLCCONV"] = ("IAU", "Q > 0 is north, U > 0 north-east")
        optional = {
            "ROBUST": (
                (settings.robust or 0.0) if settings.scheme == "briggs" else None,
                "Briggs' parameter",
            ),
            "TAPER": (settings.taper, "[deg] width of the Gaussian taper"),
            "MINUV": (settings.min_baseline, "[wavelengths] shortest baseline"),
        }
        return cards | {key: card for key, card in optional.items() if card[0] is not None}


def _write(path: str, values: NDArray, cards: dict[str, Any]) -> None:
    """The pixels follow the header in strips, whose bytes are swapped while they are in the cache."""
    lines = (_card(key, *(card if isinstance(card, tuple) else (card,))) for key, card in cards.items())
    header, pixels = "".join([_layout(values.shape), *lines, "END"]), values.reshape(-1)
    with Path(path).open("wb") as file:
        file.write(header.encode() + b" " * (-len(header) % _RECORD_BYTES))
        for start in range(0, len(pixels), _STRIP_PIXELS):
            file.write(pixels[start : start + _STRIP_PIXELS].astype(">f4").data)
        file.write(bytes(-file.tell() % _RECORD_BYTES))


@lru_cache(maxsize=8)
def _layout(shape: tuple[int, ...]) -> str:
    """The cards with which the header of such an image begins."""
    from astropy.io import fits

    return fits.PrimaryHDU(np.broadcast_to(np.float32(0), shape)).header.tostring(
        endcard=False, padding=False
    )


@lru_cache(maxsize=256, typed=True)
def _card(key: str, value: Any, comment: str = "") -> str:
    """Few cards change between snapshots, and a whole new header costs as much as a small one of those."""
    from astropy.io import fits

    return fits.Card(key, value, comment).image


def _beam_table(channels: Mapping[int, SkyImages], count: int) -> Any:
    """As CASA and CARTA read it, with each plane's weighted frequency and noise besides."""
    from astropy.io import fits

    values = np.full((count, 5), np.nan)
    for number, images in channels.items():
        values[number] = *images.grid.fit_beam(images.psf), images.frequency_hz, images.noise()
    n_stokes = next(iter(channels.values())).planes.shape[1]
    major, minor, angle, frequency_hz, noise = np.tile(values, (n_stokes, 1)).T
    stokes, channel = np.divmod(np.arange(n_stokes * count), count)
    columns = [
        ("BMAJ", "E", "arcsec", 3600 * major),
        ("BMIN", "E", "arcsec", 3600 * minor),
        ("BPA", "E", "deg", angle),
        ("CHAN", "J", None, channel),
        ("POL", "J", None, stokes),
        ("FREQ", "D", "Hz", frequency_hz),
        ("NOISE", "E", None, np.where(stokes == 0, noise, np.nan)),
    ]
    rows = fits.FITS_rec.from_columns([fits.Column(*column[:3], array=column[3]) for column in columns])
    return fits.BinTableHDU(rows, fits.Header({"NCHAN": count, "NPOL": n_stokes}), "BEAMS")


def _header_text(text: str) -> str:
    """FITS allows only printable ASCII."""
    text = re.sub(r"[^ -~]", "?", text)[:_LONGEST_TEXT]
    return text[: _LONGEST_TEXT // 2] if "'" in text else text
