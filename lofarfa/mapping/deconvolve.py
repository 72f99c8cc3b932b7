"""The whole fit of a map: its weights, compact sources, spectrum and regularisation, all from the data."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.mapping.compact import find_peaks
from lofarfa.mapping.horizon import LOWEST_DEG, project_out_horizon
from lofarfa.mapping.operator import Operator, SnapshotOperator
from lofarfa.mapping.snapshots import SiderealBins, SubbandCoverage
from lofarfa.mapping.solver import FINE, ROUGH, MapSolver
from lofarfa.mapping.weights import noise_weights, usable
from lofarfa.settings.map import FINEST_NSIDE
from lofarfa.sky import healpix
from lofarfa.sky.array import refuse_tracking
from lofarfa.sky.imager import pairs

#: Takes each subband's measured flux of the sky and its inverse variance, and gives the flux to go on with.
SpectrumFit = Callable[[NDArray, NDArray], NDArray]
#: Says which baselines of a snapshot to use.
Selection = Callable[[SnapshotOperator], NDArray | bool]

_COARSEST_NSIDE = 32
_LEAST_BASELINES = 66  # of 12 antennas; the bright sources alone take 15 numbers of a snapshot
_SAMPLE = 48  # snapshots, which fix the regularisation as well as more would
_HELD_OUT = 8  # one antenna in so many
_FIRST_MISFIT = 0.3  # of the data, before there is a model
_AMPLITUDE_STEP, _MOST_TRIALS = 2.5, 8
_SIGNIFICANT = 1.01  # each step toward a rougher map must predict so much better
_MOST_ROUNDS = 6


def refuse_unfit(chunk: Chunk) -> None:
    """Refuse an input that does not see the whole sky."""
    refuse_tracking(chunk.path.name, chunk.tracks, "deconvolve it with WSClean")
    if chunk.array.unknown_beam:
        raise InputError(
            f"{chunk.path.name} has steered tiles, whose beam is not modelled: "
            "observe with one dipole of each, and give --dipoles"
        )


def resolution(subbands: Sequence[SubbandCoverage]) -> float:
    """In radians at the zenith: one over the length that only the outlying 1% of baselines exceed."""
    return 1 / max(float(np.percentile(subband.lengths, 99)) for subband in subbands)


def choose_nside(subbands: Sequence[SubbandCoverage], bins: SiderealBins) -> int:
    """Two pixels or more across that resolution, unless the data are far too few to fill so many."""
    if max(bins.n_baselines[subband.key] for subband in subbands) < _LEAST_BASELINES:
        name = subbands[0].array.label
        raise InputError(f"{name} has data on under {_LEAST_BASELINES} baselines: too few to deconvolve")
    wanted = min(2 / resolution(subbands), np.sqrt(bins.n_visibilities(subbands)))
    return min(max(healpix.nside_for(wanted), _COARSEST_NSIDE), FINEST_NSIDE)


def seen_pixels(operator: Operator) -> NDArray[np.bool_]:
    pixels, lowest = operator.directions[:, : operator.n_pixels], np.sin(np.radians(LOWEST_DEG))
    seen = np.zeros(operator.n_pixels, bool)
    for zenith in operator.each(lambda view: view.snapshot.icrs_to_enu[2].astype(np.float32)):
        seen |= zenith @ pixels > lowest
    return seen


def deconvolve(operator: Operator, fit_spectrum: SpectrumFit) -> MapSolver:
    """Fit the sky to a sample of the data, choose the regularisation on the rest, and then fit all."""
    solver = MapSolver(operator, max(resolution(operator.subbands), 1 / operator.nside))
    seen, operator.rough = seen_pixels(operator), True

    def training(view: SnapshotOperator) -> NDArray[np.bool_]:
        return is_sampled(operator, view) & ~held_out_antennas(view)

    def refine(kept: Selection, tolerance: float) -> None:
        for _ in range(_MOST_ROUNDS):
            changed = _refit_spectrum(solver, fit_spectrum) | _refit_sources(solver, seen)
            reweigh(solver, kept)
            solver.solve(tolerance)
            if not changed:
                break

    solver.set_weights(lambda view: _first_weights(view, operator.nside) * training(view))
    solver.amplitude = solver.amplitude_of_data() / _AMPLITUDE_STEP**2
    solver.solve(ROUGH)
    _admit(solver, training)
    refine(training, ROUGH)
    _cross_validate(solver)
    if len(operator) > _SAMPLE:
        _admit(solver, _everything)
    operator.rough = False
    refine(_everything, FINE)
    return solver


def _first_weights(view: SnapshotOperator, nside: int) -> NDArray[np.float64]:
    return noise_weights(view, _FIRST_MISFIT * view.snapshot.visibilities, usable(view, nside))


def _admit(solver: MapSolver, kept: Selection) -> None:
    """Weigh these data, leave out what stands on their horizon, and solve."""
    reweigh(solver, kept)
    solver.operator.each(partial(project_out_horizon, fluxes=solver.fluxes()))
    solver.solve(ROUGH)


def _everything(_: SnapshotOperator) -> bool:
    return True


def is_sampled(operator: Operator, view: SnapshotOperator) -> bool:
    """Whether the snapshot is one of a sample that is spread evenly over all."""
    return view.number * _SAMPLE % len(operator) < _SAMPLE


def held_out_antennas(view: SnapshotOperator, which: int = _HELD_OUT - 1) -> NDArray[np.bool_]:
    """(baseline,) those of every eighth antenna, starting with antenna `which`."""
    first, second, _ = pairs(len(view.subband.array))
    return (first % _HELD_OUT == which) | (second % _HELD_OUT == which)


def reweigh(solver: MapSolver, kept: Selection) -> None:
    """Weigh the data by what the present model leaves of them. Those that are not `kept` get no weight."""
    fluxes, nside = solver.fluxes(), solver.operator.nside

    def weights(view: SnapshotOperator) -> NDArray:
        present, chosen = usable(view, nside), kept(view)
        return noise_weights(view, view.residual(fluxes), present) * chosen if np.any(chosen) else 0 * present

    solver.set_weights(weights)


def _refit_spectrum(solver: MapSolver, fit_spectrum: SpectrumFit) -> bool:
    """Scale the sky to each subband's data. Returns whether that changed by more than the map is known."""
    operator, fluxes = solver.operator, solver.fluxes()
    if len(operator.subbands) == 1:
        return False

    def products(view: SnapshotOperator) -> tuple:
        if not view.weights.any():
            return view.snapshot.subband, 0, 0
        weighted = view.weighted(model := view.forward(fluxes))
        return (
            view.snapshot.subband,
            np.vdot(weighted, view.snapshot.visibilities).real,
            np.vdot(weighted, model).real,
        )

    numbers, *columns = zip(*operator.each(products), strict=True)
    cross, squares = (np.bincount(numbers, column, len(operator.subbands)) for column in columns)
    ratios = np.divide(cross, squares, out=np.ones(len(cross)), where=squares > 0)
    earlier = operator.spectrum
    operator.spectrum = fit_spectrum(earlier * ratios, squares / earlier**2)
    return bool(np.ptp(operator.spectrum / earlier) > 0.02)


def _refit_sources(solver: MapSolver, seen: NDArray) -> bool:
    """Move the compact sources to their fitted places, and add any new ones. Returns whether there are."""
    directions, fluxes = solver.sources.moved(solver.coefficients[solver.scales.size :])
    snapshot = solver.operator.snapshots[len(solver.operator) // 2]
    taken = np.concatenate([directions, snapshot.bright_enu @ snapshot.icrs_to_enu])
    new = find_peaks(matched_filter(solver, solver.residual_image()), seen, taken, solver.sources.resolution)
    if len(new) or len(solver.sources.directions):
        solver.set_sources(np.concatenate([directions, new]), np.append(fluxes, np.zeros(len(new))))
    return len(new) > len(directions) / 10


def matched_filter(solver: MapSolver, image: NDArray) -> NDArray[np.float64]:
    """(pixel,) of a (point,) `Operator.image`, scaled so that thermal noise is the same all over the sky."""
    image, sensitivity = image[: solver.operator.n_pixels], solver.sensitivity[: solver.operator.n_pixels]
    return np.divide(image, np.sqrt(sensitivity), out=np.zeros(len(image)), where=sensitivity > 0)


def _cross_validate(solver: MapSolver) -> None:
    """Leave the solver at the prior's amplitude that best predicts the antennas that are held out.

    Whole antennas are held out, and not single baselines or times, because errors of the gains repeat there.
    """
    trials: dict[int, tuple[float, NDArray]] = {0: (_held_out_misfit(solver), solver.coefficients)}
    start, best = solver.amplitude, 0
    for direction in (-1, 1):
        while best + direction not in trials and len(trials) < _MOST_TRIALS:
            trial = best + direction
            solver.amplitude, solver.coefficients = start * _AMPLITUDE_STEP**trial, trials[best][1]
            solver.solve(ROUGH / 3)
            trials[trial] = _held_out_misfit(solver) * _SIGNIFICANT**trial, solver.coefficients
            best = min(best, trial, key=lambda step: trials[step][0])
    below, least, above = (trials.get(best + step, trials[best])[0] for step in (-1, 0, 1))
    vertex = (below - above) / (2 * (below + above - 2 * least)) if min(below, above) > least else 0
    solver.amplitude, solver.coefficients = start * _AMPLITUDE_STEP ** (best + vertex), trials[best][1]


def _held_out_misfit(solver: MapSolver) -> float:
    """It is weighted by the data's own variance, which no model has a part in."""
    fluxes, nside = solver.fluxes(), solver.operator.nside

    def misfit(view: SnapshotOperator) -> float:
        if not view.weights.any():
            return 0.0
        weights = noise_weights(view, view.snapshot.visibilities, usable(view, nside)) * held_out_antennas(
            view
        )
        return weights @ np.abs(view.residual(fluxes)) ** 2

    return sum(solver.operator.each(misfit))
