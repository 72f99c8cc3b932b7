"""Flux density against frequency and time, with its error."""

import math
from dataclasses import dataclass

from lofarfa.sky import frames

#: Outside a published range, the spectral index is taken to be this uncertain.
_INDEX_ERROR = 0.2


@dataclass(frozen=True)
class LogPolynomial:
    """log₁₀ S / Jy = Σ aₙ log₁₀ⁿ (ν / reference), good to the fraction `error` within `range_hz`.

    `epoch` is the year of the measurement, for a source that fades.
    """

    coefficients: tuple[float, ...]
    reference_hz: float
    range_hz: tuple[float, float] = (0.0, math.inf)
    error: float = 0.0
    epoch: float = 2020.0

    def nearest_hz(self, frequency_hz: float) -> float:
        return min(max(frequency_hz, self.range_hz[0]), self.range_hz[1])

    def log_flux(self, frequency_hz: float) -> float:
        """Outside the range it goes on as a power law, since a polynomial would run away."""
        edge_hz = self.nearest_hz(frequency_hz)
        x = math.log10(edge_hz / self.reference_hz)
        value = sum(a * x**n for n, a in enumerate(self.coefficients))
        index = sum(n * a * x ** (n - 1) for n, a in enumerate(self.coefficients) if n)
        return value + index * math.log10(frequency_hz / edge_hz)


@dataclass(frozen=True)
class Spectrum:
    """`pieces` by rising frequency, joined by power laws. The flux falls by `fading_per_year` of itself."""

    pieces: tuple[LogPolynomial, ...]
    fading_per_year: float = 0.0

    def flux_jy(self, frequency_hz: float, time_s: float | None = None) -> float:
        """At the first piece's epoch if no time is given."""
        year = frames.year(time_s) if time_s is not None and self.fading_per_year else self.pieces[0].epoch

        def log_flux(piece: LogPolynomial, hz: float) -> float:
            return piece.log_flux(hz) + (year - piece.epoch) * math.log10(1 - self.fading_per_year)

        below = next((p for p in reversed(self.pieces) if p.range_hz[0] <= frequency_hz), self.pieces[0])
        above = next((p for p in self.pieces if frequency_hz <= p.range_hz[1]), self.pieces[-1])
        if below is above:
            return 10 ** log_flux(below, frequency_hz)
        low_hz, high_hz = below.range_hz[1], above.range_hz[0]
        share = math.log(frequency_hz / low_hz) / math.log(high_hz / low_hz)
        return 10 ** ((1 - share) * log_flux(below, low_hz) + share * log_flux(above, high_hz))

    def error(self, frequency_hz: float) -> float:
        """The standard error, as a fraction of the flux. It grows with the distance from a piece's range."""
        return min(
            math.hypot(piece.error, _INDEX_ERROR * math.log(frequency_hz / piece.nearest_hz(frequency_hz)))
            for piece in self.pieces
        )


def power_law(flux_jy: float, frequency_hz: float = 60e6, index: float = 0.0, error: float = 0.0) -> Spectrum:
    """S ∝ ν^index, through one flux."""
    return Spectrum((LogPolynomial((math.log10(flux_jy), index), frequency_hz, error=error),))
