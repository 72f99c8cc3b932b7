"""One plane of a map, from its snapshots to all that is published of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa import __version__
from lofarfa.formats.sky_map import MapTable
from lofarfa.mapping.assess import Validation, estimate_errors, validate
from lofarfa.mapping.catalogue import catalogue_rows
from lofarfa.mapping.deconvolve import deconvolve, seen_pixels
from lofarfa.mapping.operator import Operator
from lofarfa.mapping.snapshots import BRIGHT
from lofarfa.mapping.solver import MapSolver
from lofarfa.mapping.spectrum import PowerLaw
from lofarfa.sky import frames, galaxy, healpix

#: An array measures the sky's contrast with the ground and its own receivers, which the model takes as cold.
ZERO_LEVEL_ERROR_K = 300.0
#: Until the sky has turned, the errors of the beam cannot be told from its largest structure. Real stations
#: then err by this share of the mean temperature, and by as much in the spectral index.
_STILL_SKY_ERROR = 0.5


@dataclass(frozen=True, eq=False)
class Plane:
    """A map at `spectrum.frequency_hz`.

    Attributes
    ----------
    kelvin, error_k : (pixel,) NaN where the sky was not seen
    coverage_s : (pixel,) the time of observation, weighted by the beam, in the mean of the subbands
    sources : the rows of catalogue.ecsv
    prior_k : the regularisation, as the r.m.s. that it allows the coarsest structure
    """

    kelvin: NDArray[np.float64]
    error_k: NDArray[np.float64]
    coverage_s: NDArray[np.float64]
    spectrum: PowerLaw
    sources: list[dict[str, Any]]
    resolution_deg: float
    prior_k: float
    n_snapshots: int
    converged: bool
    validation: Validation | None

    def table(self) -> MapTable:
        columns = {
            "TEMPERATURE": (self.kelvin, "K"),
            "ERROR": (self.error_k, "K"),
            "COVERAGE": (self.coverage_s, "s"),
        }
        cards = {
            "FREQ": (self.spectrum.frequency_hz, "[Hz]"),
            "SPINDEX": (self.spectrum.index, "of the temperature"),
            "SPINDERR": self.spectrum.index_error,
            "SCALEERR": (self.spectrum.scale_error, "fraction; part of ERROR"),
            "ZEROERR": (ZERO_LEVEL_ERROR_K, "[K] of the zero level; not part of ERROR"),
            "RESOLUT": (self.resolution_deg, "[deg] wavelength over the longest baselines"),
            "REMOVED": ",".join(source.name for source in BRIGHT),
            "ORIGIN": f"lofarfa {__version__}",
        }
        return columns, cards

    def facts(self) -> dict[str, Any]:
        """For run.yaml."""
        return {
            "frequency_hz": self.spectrum.frequency_hz,
            "subbands": len(self.spectrum.frequencies_hz),
            "snapshots": self.n_snapshots,
            "nside": healpix.nside_of(self.kelvin),
            "resolution_deg": self.resolution_deg,
            "spectral_index": [self.spectrum.index, self.spectrum.index_error],
            "flux_scale_error": self.spectrum.scale_error,
            "prior_k": self.prior_k,
            "converged": self.converged,
            "validation": self.validation and vars(self.validation),
        }


def make_plane(operator: Operator, spectrum: PowerLaw) -> Plane:
    """Deconvolve, estimate the errors, measure the sources, and predict what is left out."""
    operator.spectrum = spectrum.fluxes
    solver, seen = deconvolve(operator, spectrum), seen_pixels(operator)
    converged = solver.converged
    per_kelvin = galaxy.jy_per_kelvin(spectrum.frequency_hz, healpix.pixel_steradians(operator.nside))
    kelvin = np.where(seen, _pixel_fluxes(solver) / per_kelvin, np.nan)
    errors = estimate_errors(solver, seen)
    sources = catalogue_rows(solver, spectrum, errors.sources)
    coverage_s = operator.total(lambda view: view.sight.beam * view.snapshot.duration_s)[: operator.n_pixels]
    still = _STILL_SKY_ERROR * _stillness(operator)
    spectrum.index_error = float(np.hypot(spectrum.index_error, still))
    return Plane(
        kelvin,
        np.hypot(
            np.hypot(errors.pixels / per_kelvin, spectrum.scale_error * kelvin), still * np.nanmean(kelvin)
        ),
        coverage_s * seen / len(np.unique(spectrum.frequencies_hz)),
        spectrum,
        sources,
        float(np.degrees(solver.sources.resolution)),
        float(solver.amplitude / per_kelvin),
        len(operator),
        converged,
        validate(solver),
    )


def _stillness(operator: Operator) -> float:
    """1 for snapshots at one sidereal time, and 0 for snapshots that are spread around the day."""
    east = np.array(operator.each(lambda view: view.snapshot.icrs_to_enu[0]))
    return float((east.mean(axis=0) ** 2).sum())


def _pixel_fluxes(solver: MapSolver) -> NDArray[np.float64]:
    """The diffuse sky, and each compact source as a Gaussian that the array would hardly resolve."""
    diffuse, compact = np.split(solver.coefficients, [solver.scales.size])
    directions, fluxes = solver.sources.moved(compact)
    nodes, weights = np.polynomial.hermite_e.hermegauss(7)
    offsets = np.reshape(np.meshgrid(nodes, nodes), (2, -1)).T * solver.sources.resolution / 4
    points = directions[:, None] + offsets @ frames.tangent_axes(directions)[:, :2]
    pixels, shares = healpix.interpolation(solver.operator.nside, points)
    shares = shares * np.outer(fluxes, np.outer(weights, weights) / weights.sum() ** 2)
    sources = np.bincount(pixels.ravel(), shares.ravel(), solver.operator.n_pixels)
    return solver.scales.synthesise(diffuse) + sources
