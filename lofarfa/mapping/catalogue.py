"""catalogue.ecsv: the bright sources as the snapshots measured them, and the compact sources of the map."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.ecsv import Column
from lofarfa.mapping.compact import DETECTION_SNR
from lofarfa.mapping.horizon import LOWEST_DEG
from lofarfa.mapping.operator import SnapshotOperator
from lofarfa.mapping.snapshots import BRIGHT
from lofarfa.mapping.solver import MapSolver
from lofarfa.mapping.spectrum import PowerLaw
from lofarfa.sky import catalogue, frames, healpix
from lofarfa.sky.stokes import beam_toward

UNIDENTIFIED = "unidentified"
COLUMNS = (
    Column("source", "string", f"the name of a known source, or {UNIDENTIFIED}"),
    Column("ra", "float64", "fitted, ICRS", "deg"),
    Column("dec", "float64", "fitted, ICRS", "deg"),
    Column("position_error", "float64", "standard error along each axis", "deg"),
    Column("frequency", "float64", "of the map's plane", "Hz"),
    Column("flux", "float64", "Stokes I, corrected for the beam", "Jy"),
    Column("flux_error", "float64", "standard error: noise, confusion, the beam and the flux scale", "Jy"),
    Column("snr", "float64", "the flux over the noise and the confusion alone"),
    Column("in_map", "bool", "whether map.fits holds the source; the brightest are taken off the snapshots"),
)
_KNOWN_SNR = 3.0  # for a source whose place is known beforehand
_RIDGE_CONTRAST = 0.03  # of the Galaxy's own peaks over its flux in a beam: confusion where it is bright
_MATCH_SIGMAS = 3.0
_FAINT_NAMES_DEG = 3.0  # with a coarser resolution, those sources are below the confusion


@dataclass(frozen=True, eq=False)
class _Measured:
    """A source. The scatters are the errors of the mean over its snapshots, in Jy and in radians."""

    direction: NDArray[np.float64]
    flux_jy: float
    known: catalogue.Source | None = None
    offset: float = 0.0
    flux_scatter: float = 0.0
    position_scatter: float = 0.0


def catalogue_rows(solver: MapSolver, spectrum: PowerLaw, noise_jy: NDArray) -> list[dict[str, Any]]:
    """The significant sources by falling flux, given the (pixel,) noise of a compact source's flux."""
    compact = solver.sources.moved(solver.coefficients[solver.scales.size :])
    sources = [*_bright_sources(solver, spectrum.frequency_hz), *map(_Measured, *compact)]
    if not sources:
        return []
    directions, fluxes_jy = np.array([s.direction for s in sources]), np.array([s.flux_jy for s in sources])
    highest, beam_errors = _best_view(solver, directions)
    ridges_jy = (
        _RIDGE_CONTRAST * _diffuse_per_beam(solver, directions, highest) * [not s.known for s in sources]
    )
    noise_jy = np.hypot(healpix.interpolate(noise_jy, directions), ridges_jy)
    snrs = fluxes_jy / noise_jy
    relative = np.hypot(beam_errors, spectrum.scale_error)
    flux_errors = np.hypot(np.hypot(noise_jy, [s.flux_scatter for s in sources]), relative * fluxes_jy)

    # Refraction and the gains' phase slopes move all sources, by as much as they move the brightest.
    steady = np.array([bool(s.known and not s.known.variable) for s in sources]) & (snrs > 3 * DETECTION_SNR)
    astrometry = np.sqrt(np.mean([s.offset**2 / 2 for s in sources], where=steady)) if steady.any() else 0
    fit_errors = 1 / (np.pi * np.sqrt(2 * solver.mean_square_length) * snrs * highest)
    position_errors = np.hypot(np.hypot(fit_errors, [s.position_scatter for s in sources]), astrometry)

    rows = []
    for number in np.argsort(-fluxes_jy):
        source, (ra, dec) = sources[number], frames.ra_dec(directions[number])
        if snrs[number] > (_KNOWN_SNR if source.known else DETECTION_SNR) and highest[number] > np.sin(
            np.radians(LOWEST_DEG)
        ):
            known = source.known or _identify(
                source.direction, position_errors[number], solver.sources.resolution
            )
            rows.append(
                {
                    "source": known.name if known else UNIDENTIFIED,
                    "ra": round(float(ra), 4),
                    "dec": round(float(dec), 4),
                    "position_error": round(float(np.degrees(position_errors[number])), 4),
                    "frequency": spectrum.frequency_hz,
                    "flux": round(float(fluxes_jy[number]), 2),
                    "flux_error": round(float(flux_errors[number]), 2),
                    "snr": round(float(snrs[number]), 1),
                    "in_map": source.known is None,
                }
            )
    return rows


def _bright_sources(solver: MapSolver, frequency_hz: float) -> list[_Measured]:
    """Each one's mean over the snapshots, weighted by the noise and by how well the beam is known."""
    fluxes = solver.fluxes()

    def measure(view: SnapshotOperator) -> NDArray:
        """(source, 7) the weight, the flux at the map's frequency, the offset, and the ICRS direction."""
        snapshot, up, hz = view.snapshot, view.bright_up, view.subband.frequency_hz
        fit, enu = view.fit_free(view.misfit(fluxes))[0][: up.sum()], snapshot.bright_enu[up]
        apparent = fit[:, 0] + snapshot.bright_flux[up]
        expected, in_map = np.array([(s.flux_jy(hz), s.flux_jy(frequency_hz)) for s in BRIGHT])[up].T
        beam = view.beam_toward(enu)
        response = (beam * expected / in_map).clip(np.finfo(float).eps)
        variance = (
            view.bright_variances
            + (beam_toward(view.subband.array, enu, hz).errors[:, 0] * beam * expected) ** 2
        )
        weights = np.divide(response**2, variance, out=np.zeros(len(enu)), where=view.bright_variances > 0)
        values = np.zeros((len(BRIGHT), 7))
        values[up] = np.column_stack(
            [weights, apparent / response, fit[:, 1:] / response[:, None], enu @ snapshot.icrs_to_enu]
        )
        return values

    found = []
    for source, values in zip(BRIGHT, np.swapaxes(solver.operator.each(measure), 0, 1), strict=True):
        if not (total := values[:, 0].sum()):
            continue
        shares, samples = values[:, 0] / total, values[:, 1:]
        if (mean := shares @ samples)[0] > 0:
            scatter = np.sqrt(shares**2 @ (samples - mean) ** 2 / max(1 - shares @ shares, 0.5))
            offset, centre = mean[1:3] / mean[0], mean[3:] / np.linalg.norm(mean[3:])
            direction = centre + offset @ frames.tangent_axes(centre)[:2]
            direction /= np.linalg.norm(direction)
            found.append(
                _Measured(
                    direction, mean[0], source, np.hypot(*offset), scatter[0], scatter[1:3].mean() / mean[0]
                )
            )
    return found


def _best_view(solver: MapSolver, directions: NDArray) -> tuple[NDArray, NDArray]:
    """(source,) the sine of its highest elevation, and the beam's least fractional error toward it."""

    def look(view: SnapshotOperator) -> tuple[NDArray, NDArray]:
        enu = directions @ view.snapshot.icrs_to_enu.T
        return enu[:, 2], beam_toward(view.subband.array, enu, view.subband.frequency_hz).errors[:, 0]

    ups, errors = np.swapaxes(solver.operator.each(look), 0, 1)
    best = ups.argmax(axis=0), np.arange(len(directions))
    return ups[best], errors[best]


def _diffuse_per_beam(solver: MapSolver, directions: NDArray, highest: NDArray) -> NDArray[np.float64]:
    """(source,) the map's flux in the array's beam, which widens toward the horizon."""
    diffuse = solver.scales.synthesise(solver.coefficients[: solver.scales.size])
    pixels = solver.sources.resolution**2 / healpix.pixel_steradians(solver.operator.nside) / highest
    return healpix.interpolate(diffuse, directions) * pixels


def _identify(direction: NDArray, error: float, resolution: float) -> catalogue.Source | None:
    """The known source at that place. An extended one may have its peak half a beam off."""
    faint = catalogue.FAINT_SOURCES if np.degrees(resolution) < _FAINT_NAMES_DEG else ()
    known = [
        source for source in (*catalogue.ALL_SOURCES, *faint) if source.ra_dec_deg and source not in BRIGHT
    ]
    distances = np.radians(frames.separation_deg(catalogue.directions(0.0, tuple(known)), direction))
    return (
        known[distances.argmin()]
        if distances.min() < np.clip(_MATCH_SIGMAS * error, resolution / 2, resolution)
        else None
    )
