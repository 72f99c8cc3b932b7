"""The bright sources of the low-frequency sky."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray


@dataclass(frozen=True)
class Source:
    """A source at J2000 `ra_dec_deg`, or the Sun if that is None.

    Fluxes are rough. They serve simulations and starting values; apparent powers are always fitted.
    """

    name: str
    ra_dec_deg: tuple[float, float] | None
    flux_60mhz_jy: float = 0.0
    spectral_index: float = 0.0

    def direction(self, time_s: ArrayLike) -> NDArray[np.float64]:
        """(..., 3) ICRS unit vectors."""
        if self.ra_dec_deg is None:
            return frames.sun_direction(time_s)
        return np.broadcast_to(frames.direction(*self.ra_dec_deg), (*np.shape(time_s), 3))

    def flux_jy(self, frequency_hz: float) -> float:
        return self.flux_60mhz_jy * (frequency_hz / 60e6) ** self.spectral_index


CAS_A = Source("Cas A", (350.85, 58.815), 19000, -0.75)
CYG_A = Source("Cyg A", (299.86815, 40.73392), 18500, -0.55)
TAU_A = Source("Tau A", (83.63308, 22.0145), 1900, -0.25)
VIR_A = Source("Vir A", (187.70593, 12.39112), 2500, -0.85)
SUN = Source("Sun", None, 7000, 2.0)
CALIBRATORS = (CAS_A, CYG_A, TAU_A, VIR_A, SUN)
SOURCES = (
    *CALIBRATORS,
    Source("Sgr A", (266.41684, -29.00781), 4000, -0.3),
    Source("Cen A", (201.36506, -43.01911), 4000, -0.7),
)


def directions(time_s: ArrayLike, sources: tuple[Source, ...] = SOURCES) -> NDArray[np.float64]:
    """(..., source, 3) ICRS unit vectors."""
    return np.stack([source.direction(time_s) for source in sources], axis=-2)


def directions_enu(array: AntennaArray, time_s: float, sources: tuple[Source, ...] = SOURCES) -> NDArray:
    """(source, 3) east, north and up at an array."""
    return directions(time_s, sources) @ array.icrs_to_enu(time_s).T


def split_names(texts: Iterable[str]) -> list[str]:
    """Names may be joined by commas. The comma of a position stays."""
    return [word for text in texts for word in (text.split(",") if text.strip()[:1].isalpha() else [text])]


def find_sources(texts: Iterable[str]) -> tuple[Source, ...]:
    """Those of a repeated option, each once."""
    return tuple(dict.fromkeys(map(find_source, split_names(texts))))


def find_source(text: str) -> Source:
    """A catalogue source by name, however spaced or capitalised, or a position "RA,DEC" in degrees."""
    for source in SOURCES:
        if re.sub(r"[\s_-]", "", text).lower() == source.name.replace(" ", "").lower():
            return source
    try:
        ra, dec = (float(part) for part in text.split(","))
    except ValueError:
        ra = dec = np.nan
    if not (np.isfinite(ra) and abs(dec) <= 90):
        names = ", ".join(source.name for source in SOURCES)
        raise InputError(f"unknown source {text!r}: give J2000 RA,DEC in degrees, or one of {names}")
    return Source(f"{ra % 360:g},{dec:g}", (ra % 360, dec))
