"""How good a map is: its errors, and how well it predicts data that were left out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.mapping.compact import local_noise
from lofarfa.mapping.deconvolve import held_out_antennas, is_sampled, matched_filter, reweigh
from lofarfa.mapping.operator import SnapshotOperator
from lofarfa.mapping.solver import ROUGH, MapSolver
from lofarfa.mapping.weights import noise_weights, usable
from lofarfa.sky import healpix

_PROBE_POINTS, _MOST_PROBES = 2**18, 8  # pixels × snapshots × probes
_SENSITIVITY_BINS = 12
_FOLDS = 5  # one in so many spans of sidereal time is left out


@dataclass(frozen=True, eq=False)
class Errors:
    """(pixel,) standard errors in the solver's flux: of the map, and of a compact source at that place."""

    pixels: NDArray[np.float64]
    sources: NDArray[np.float64]


def estimate_errors(solver: MapSolver, seen: NDArray) -> Errors:
    """By solving for random data and skies, drawn from the noise model and the prior.

    The errors change slowly with the sensitivity, so pixels of like sensitivity pool their draws.
    """
    operator, pixels = solver.operator, slice(solver.operator.n_pixels)
    count = int(np.clip(_PROBE_POINTS // (operator.n_pixels * len(operator)), 1, _MOST_PROBES))
    map_variance, filter_variance = np.zeros((2, operator.n_pixels))
    for probe in range(count):

        def noise(view: SnapshotOperator, probe: int = probe) -> NDArray:
            normal = np.random.default_rng([probe, 1, view.number]).standard_normal(2 * len(view.weights))
            sigmas = np.divide(
                1, np.sqrt(view.weights), out=np.zeros(len(view.weights)), where=view.weights > 0
            )
            return normal.view(complex) * sigmas

        image, precisions = operator.image(noise), solver.precisions
        from_prior = np.sqrt(precisions) * np.random.default_rng([probe, 0]).standard_normal(len(precisions))
        error = solver.inverse(solver.analyse(image) + from_prior, ROUGH / 2)
        map_variance += solver.fluxes(error)[pixels].astype(float) ** 2 / count
        filter_variance += matched_filter(solver, image - solver.normal_image(error)) ** 2 / count

    # The filter's variance under the model is also its response to a source. The real scatter is local.
    sensitivity = solver.sensitivity[pixels].clip(solver.sensitivity[pixels][seen].min())
    scatter = local_noise(matched_filter(solver, solver.residual_image()), seen)
    scatter = healpix.interpolate(scatter, healpix.pixel_directions(operator.nside))
    return Errors(
        np.sqrt(_pooled(map_variance, sensitivity, seen)),
        scatter / (_pooled(filter_variance, sensitivity, seen) * np.sqrt(sensitivity)),
    )


def _pooled(variances: NDArray, sensitivity: NDArray, seen: NDArray) -> NDArray[np.float64]:
    order = np.flatnonzero(seen)[np.argsort(sensitivity[seen])]
    groups, logs = np.array_split(order, _SENSITIVITY_BINS), np.log(sensitivity)
    return np.interp(
        logs, [logs[group].mean() for group in groups], [variances[group].mean() for group in groups]
    )


@dataclass(frozen=True)
class Validation:
    """How a map of the other data predicts those `left_out`, once the bright sources are off.

    Attributes
    ----------
    explained : the share of their visibilities' power
    rms_jy, rms_fitted_jy : of a visibility's residual in them, and in the data that were fitted
    """

    left_out: str
    explained: float
    rms_jy: float
    rms_fitted_jy: float


def validate(solver: MapSolver) -> Validation | None:
    """Solve afresh without a fifth of the snapshots, or some of a lone one's antennas. The fit is lost."""
    operator = solver.operator
    zeniths = np.array(operator.each(lambda view: view.snapshot.icrs_to_enu[2]))
    order = np.argsort(np.argsort(np.arctan2(zeniths[:, 1], zeniths[:, 0]), kind="stable"))
    spans = order * min(len(order), 2 * _FOLDS) // len(order)
    snapshots_out = spans % _FOLDS == min(len(order) - 1, _FOLDS // 2)

    def left_out(view: SnapshotOperator) -> NDArray[np.bool_]:
        return held_out_antennas(view, 0) if len(order) == 1 else snapshots_out[view.number]

    operator.rough = True
    reweigh(solver, lambda view: is_sampled(operator, view) & ~left_out(view))
    solver.coefficients = np.zeros_like(solver.coefficients)
    solver.solve()
    fluxes = solver.fluxes()

    def sums(view: SnapshotOperator) -> NDArray:
        if not is_sampled(operator, view):
            return np.zeros((3, 2))
        present, misfit = usable(view, operator.nside), view.misfit(fluxes)
        view.set_weights(noise_weights(view, misfit, present))
        squares = np.abs([view.snapshot.visibilities, view.fit_free(misfit)[1], present]).astype(float) ** 2
        return squares @ np.transpose([present & left_out(view), present & ~left_out(view)])

    data, residual, counts = np.sum(operator.each(sums), axis=0)
    if not (counts.all() and data.all()):
        return None
    what = "one antenna in eight" if len(order) == 1 else f"{snapshots_out.sum()} of {len(order)} snapshots"
    rms_jy, rms_fitted_jy = np.sqrt(residual / counts).tolist()
    return Validation(what, float(1 - residual[0] / data[0]), rms_jy, rms_fitted_jy)
