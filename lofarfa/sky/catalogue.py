"""The bright sources of the low-frequency sky."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.spectrum import LogPolynomial, Spectrum, power_law

_EPHEMERIDES = {"Sun": frames.sun_direction, "Jupiter": frames.jupiter_direction}


@dataclass(frozen=True)
class Source:
    """A point source at J2000 `ra_dec_deg`, or the Sun or Jupiter if that is None.

    Attributes
    ----------
    spectrum : None if no flux is known
    variable : whether it flares, so that its spectrum is no more than its quiet level
    polarisation : Stokes Q, U and V over I
    """

    name: str
    ra_dec_deg: tuple[float, float] | None
    spectrum: Spectrum | None = None
    variable: bool = False
    polarisation: tuple[float, float, float] = (0.0, 0.0, 0.0)

    def direction(self, time_s: ArrayLike) -> NDArray[np.float64]:
        """(..., 3) ICRS unit vectors."""
        if self.ra_dec_deg is None:
            return _EPHEMERIDES[self.name](time_s)
        return np.full((*np.shape(time_s), 3), self._fixed_direction)

    @cached_property
    def _fixed_direction(self) -> NDArray[np.float64]:
        return frames.direction(*self.ra_dec_deg or (np.nan, np.nan))

    def flux_jy(self, frequency_hz: float, time_s: float | None = None) -> float:
        """Stokes I, or 0 if it is not known. The time matters to a source that fades."""
        return 0.0 if self.spectrum is None else self.spectrum.flux_jy(frequency_hz, time_s)

    def flux_error(self, frequency_hz: float) -> float:
        """The standard error of `flux_jy`, as a fraction of it. Infinite if the flux varies or is unknown."""
        return np.inf if self.spectrum is None or self.variable else self.spectrum.error(frequency_hz)


def _perley_butler(low_mhz: float, *coefficients: float) -> Spectrum:
    """From Perley & Butler 2017, ApJS 230, 7."""
    return Spectrum((LogPolynomial(coefficients, 1e9, (low_mhz * 1e6, 4e9), error=0.1),))


CAS_A = Source(
    "Cas A",
    (350.85, 58.815),
    Spectrum(
        (
            # A fit to the table that OVRO-LWA calibrates with.
            LogPolynomial((4.3138, -0.6662, -0.1937, 1.1732), 50e6, (20e6, 87e6), error=0.1, epoch=2023.5),
            # Perley & Butler's, which they give from 200 MHz. LOFAR station data agree at 120 MHz.
            LogPolynomial((3.3584, -0.7518, -0.035, -0.071), 1e9, (120e6, 4e9), error=0.1, epoch=2016.0),
        ),
        fading_per_year=0.0075,
    ),
)
#: Its spectrum is from Baars et al. 1977, A&A 61, 99. It anchors the flux scale.
CYG_A = Source(
    "Cyg A",
    (299.86815, 40.73392),
    Spectrum((LogPolynomial((4.695, 0.085, -0.178), 1e6, (20e6, 2e9), error=0.05),)),
)
TAU_A = Source("Tau A", (83.63308, 22.0145), _perley_butler(50, 2.9516, -0.217, -0.047, -0.067))
VIR_A = Source("Vir A", (187.70593, 12.39112), _perley_butler(50, 2.4466, -0.8116, -0.048))
HYDRA_A = Source(
    "Hydra A", (139.52362, -12.09554), _perley_butler(50, 1.7795, -0.9176, -0.084, -0.0139, 0.030)
)
HER_A = Source("Her A", (252.78395, 4.99259), _perley_butler(200, 1.8298, -1.0247, -0.0951))
SUN = Source("Sun", None, power_law(7000, 60e6, 2.0), variable=True)
JUPITER = Source("Jupiter", None, variable=True)
#: These two are extended, so that their flux depends on the array.
SGR_A = Source("Sgr A", (266.41684, -29.00781), power_law(4000, 60e6, -0.3, error=0.5))
CEN_A = Source("Cen A", (201.36506, -43.01911), power_law(4000, 60e6, -0.7, error=0.5))

CALIBRATORS = (CAS_A, CYG_A, TAU_A, VIR_A, SUN)
#: Those that stand out in one snapshot of a station.
SOURCES = (*CALIBRATORS, SGR_A, CEN_A)
#: Every source that has a name.
ALL_SOURCES = (*SOURCES, HYDRA_A, HER_A, JUPITER)
#: Known by position alone, to name what a map finds at a resolution of a few degrees or better.
FAINT_SOURCES = (
    Source("3C 48", (24.422, 33.160)),
    Source("Per A", (49.951, 41.512)),
    Source("For A", (50.674, -37.208)),
    Source("3C 123", (69.268, 29.671)),
    Source("Pic A", (79.957, -45.779)),
    Source("3C 147", (85.651, 49.852)),
    Source("IC 443", (94.3, 22.6)),
    Source("3C 196", (123.400, 48.217)),
    Source("3C 273", (187.278, 2.052)),
    Source("3C 286", (202.785, 30.509)),
    Source("3C 295", (212.836, 52.203)),
    Source("3C 353", (260.117, -0.980)),
    Source("3C 380", (277.382, 48.746)),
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
    for source in ALL_SOURCES:
        if re.sub(r"[\s_-]", "", text).lower() == source.name.replace(" ", "").lower():
            return source
    try:
        ra, dec = (float(part) for part in text.split(","))
    except ValueError:
        ra = dec = np.nan
    if not (np.isfinite(ra) and abs(dec) <= 90):
        names = ", ".join(source.name for source in ALL_SOURCES)
        raise InputError(f"unknown source {text!r}: give J2000 RA,DEC in degrees, or one of {names}")
    return Source(f"{ra % 360:g},{dec:g}", (ra % 360, dec))
