"""The odds that an antenna stands somewhere else than is listed, from its gains toward the calibrators.

Two bright calibrators fix an antenna's place along the line between them. Across that line a move passes for
a longer cable, and only the faint calibrators and the Galaxy show it. So each calibrator counts by how well
the other antennas agree on it, and the likelihood of a place is searched, not linearised: it has many peaks.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.faults import SIGMAS, SUSPECT_SIGMAS
from lofarfa.calibration.fit import TINY
from lofarfa.calibration.geometry import Responses
from lofarfa.calibration.quality import HARMFUL_PHASE
from lofarfa.factor.robust import median, quantile, robust_sigma
from lofarfa.factor.stacks import power
from lofarfa.sky import frames

#: The Galaxy dominates on baselines up to this length.
GALAXY_WAVELENGTHS = 4.0
#: Coupling turns a sound antenna's phase differently toward each calibrator, however long one observes.
#: With this standard deviation, a difference between two calibrators is a fault from `HARMFUL_PHASE` on.
_COUPLING_PHASE = HARMFUL_PHASE / (4 * 2**0.5)
_SEARCH_WAVELENGTHS, _STEP_WAVELENGTHS, _STEPS = 3.0, 0.1, 4
_USUAL_MOVE_WAVELENGTHS = 2.0  # of places that fit alike, this prior picks the nearest
_NEAR_WAVELENGTHS = 0.25  # a smaller move hardly changes the Galaxy's visibilities
_LEAST_MATCH_SCATTER = 0.05  # the Galaxy's model is no better
_MOST_ERROR_RATIO = 2.0  # between the middle of a compact field and its typical antenna
_USUAL_SPREAD = 1.5  # of the sound antennas' variances, over their median
_ENOUGH_PARTNERS = 128  # to count the share of long baselines


def without_refraction(responses: Responses, places_m: NDArray) -> Responses:
    """Less a plane of phase for each solution and calibrator. The ionosphere moves a low one visibly."""
    trust = responses.robust_weights
    design = np.column_stack([np.ones(len(places_m)), places_m[:, :2] / np.abs(places_m).max()])
    normals = (design.T * (trust * power(responses.means[..., 0]))[:, None]) @ design + 1e-3 * np.eye(3)
    # Each plane's noise is held to that of a phase: a calibrator that is lost in the noise gets none.
    shrunk = responses.turns / (1 + SIGMAS / (responses.weights.sum(axis=1, keepdims=True)))
    return responses.less(design @ np.linalg.solve(normals, design.T @ (trust[..., None] * shrunk)))


def weighted_by_antenna(responses: Responses, places_m: NDArray) -> Responses:
    """With a weight for each antenna.

    One in the middle of a compact field has few long baselines. Its gain errs more, and they also tell the
    calibrators apart less well. A wrong position raises the error too, which must not excuse it.
    """
    ratios = np.fmin(responses.errors / median(responses.errors, axis=1, keepdims=True), _MOST_ERROR_RATIO)
    ratios = ratios.clip(1)  # what long baselines gain, coupling and the ionosphere take
    others_m = places_m[:: 1 + len(places_m) // _ENOUGH_PARTNERS]
    lengths_m = np.hypot(*(places_m[:, None, axis] - others_m[:, axis] for axis in (0, 1)))
    partners = (lengths_m > min(GALAXY_WAVELENGTHS * responses.wavelength_m, lengths_m.mean())).sum(axis=1)
    shares = np.clip(partners / median(partners), _MOST_ERROR_RATIO**-2, 1).astype(np.float32)
    return replace(responses, weights=responses.weights * (shares / ratios**2)[..., None] + TINY**0.5)


def _with_true_weights(responses: Responses, live: NDArray) -> Responses:
    """With weights by which the (antenna,) `live` scatter as they should, in each solution and over all.

    Confusion is alike in both feeds, in neighbouring subbands and over minutes, so it averages down far more
    slowly than noise would. An antenna's amplitudes show its own noise wherever it stands.
    """
    weights, sizes = responses.weights, np.abs(responses.values)
    free = np.where(sizes > 0, 1 - weights / responses.totals, np.nan).clip(1e-6)
    squares = weights * power(responses.values - responses.means) / free
    weights = weights / np.fmax(median(squares, axis=1, keepdims=True) / np.log(2, dtype=np.float32), 1)

    sizes = sizes - np.vecdot(weights, sizes)[..., None] / weights.sum(axis=-1, keepdims=True)
    squares = (weights * sizes**2).sum(axis=(0, 2))
    weights = weights / np.maximum(squares / (_USUAL_SPREAD * median(squares[live]) + TINY), 1)[:, None]

    responses = replace(responses, weights=weights)
    variances = (weights * (1 - weights / responses.totals) * power(responses.means)).sum(axis=0)[live] / 2
    scores = (weights * responses.turns).sum(axis=0)[live] / np.sqrt(variances.clip(0) + TINY)
    sound = np.abs(scores) <= SUSPECT_SIGMAS * robust_sigma(scores)
    weights = weights / np.maximum((scores**2 * sound).sum(axis=0) / sound.sum(axis=0, dtype=np.float32), 1)
    return replace(responses, weights=weights / (1 + 2 * _COUPLING_PHASE**2 * weights.sum(axis=0)))


def usual_matches(responses: Responses) -> tuple[NDArray, NDArray, NDArray]:
    """(antenna,) how well the short baselines match the Galaxy; the usual match, and its scatter."""
    matches = median(responses.galaxy_matches)
    return matches, (usual := median(matches)), np.fmax(robust_sigma(matches - usual), _LEAST_MATCH_SCATTER)


def _galaxy_odds(responses: Responses) -> NDArray[np.float32]:
    """(antenna,) the logarithm of the odds that a match is not from the listed place, and so anything."""
    matches, usual, sigma = usual_matches(responses)
    # Student's density with 4 degrees of freedom: a neighbour's fault spoils a match too.
    return np.nan_to_num(np.log(sigma / 0.375) + 2.5 * np.log1p(((usual - matches).clip(0) / sigma) ** 2 / 4))


@dataclass(frozen=True, eq=False)
class PlaceOdds:
    """The logarithm of the odds that an antenna is d from its listed place: Re Σ terms (e^(−i slopes·d) − 1).

    There is a term for each solution and pair of calibrators. The gain of each solution is free.

    Attributes
    ----------
    terms, slopes : (antenna, term), and (term, 3) radians per metre
    due : what the terms are on average, for an antenna in its place
    galaxy : (antenna,) what its short baselines add, if d is large enough to change them
    """

    terms: NDArray[np.complex64]
    slopes: NDArray[np.float32]
    due: NDArray[np.float32]
    galaxy: NDArray[np.float32]

    @classmethod
    def of(cls, responses: Responses, live: NDArray) -> Self:
        responses, seen = _with_true_weights(responses, live), np.asarray(responses.values.any(axis=1))
        solution, first, second = np.nonzero(np.triu(seen[:, :, None] & seen[:, None], 1))
        shares = responses.weights * np.sqrt(2 / (responses.totals + TINY))
        terms, due = (
            (weighted[solution, :, first] * weighted[solution, :, second].conj()).T.copy()
            for weighted in (
                (shares * responses.values).astype(np.complex64),
                shares * np.abs(responses.means),
            )
        )
        slopes = responses.wave_vectors[solution, first] - responses.wave_vectors[solution, second]
        return cls(terms, slopes.astype(np.float32), due, _galaxy_odds(responses))

    @property
    def most(self) -> NDArray[np.float32]:
        """(antenna,) what no place can exceed."""
        return (np.abs(self.terms) - self.terms.real).sum(axis=1) + self.galaxy.clip(0)

    def turns(self, offsets_m: NDArray) -> NDArray[np.complex64]:
        """(..., term) for (..., 3) offsets."""
        return frames.phasors(offsets_m.astype(np.float32) @ self.slopes.T)

    def peaks_m(self, wavelength_m: float) -> NDArray[np.float64]:
        """(2, antenna, 3) the offsets on the ground that fit best: beside the listed place, and elsewhere."""
        terms, prior = self.terms, (_USUAL_MOVE_WAVELENGTHS * wavelength_m) ** -2
        steps = np.arange(-_SEARCH_WAVELENGTHS, _SEARCH_WAVELENGTHS + 1e-9, _STEP_WAVELENGTHS)
        grid = np.stack(np.meshgrid(steps, steps, [0.0]), axis=-1).reshape(-1, 3)
        radii = np.linalg.norm(grid, axis=1)
        grid_m = np.float32(wavelength_m) * grid[(radii > _NEAR_WAVELENGTHS) & (radii <= steps[-1])]
        merits = _real_products(terms, self.turns(grid_m))
        merits -= prior * np.vecdot(grid_m, grid_m)
        # Climb from the listed place and from the best other. No curvature exceeds this one.
        offsets_m = np.stack([np.zeros((len(terms), 3)), grid_m[merits.argmax(axis=1)]])
        slopes = self.slopes * np.array([1, 1, 0], np.float32)
        inverse = np.linalg.inv((np.abs(terms)[:, None] * slopes.T) @ slopes + 2 * prior * np.eye(3))
        for _ in range(_STEPS):
            gradients = (terms * self.turns(offsets_m).conj()).imag @ slopes - 2 * prior * offsets_m
            offsets_m += np.matvec(inverse, gradients)
        return offsets_m

    def best_places(self, wavelength_m: float, live: NDArray) -> tuple[NDArray, NDArray, float]:
        """The (antenna, 3) best offsets; −log of the chance that noise makes each fit so well; and a scale.

        That chance falls exponentially with the odds. The scale is the length of this tail among the `live`
        antennas, which is over 1 where the noise is not Gaussian.
        """
        offsets_m = self.peaks_m(wavelength_m)
        turns, squares = self.turns(offsets_m), np.vecdot(offsets_m, offsets_m) / wavelength_m**2
        odds = np.vecdot(turns - 1, self.terms).real - squares / _USUAL_MOVE_WAVELENGTHS**2
        scale = max(1, float(quantile(odds.max(axis=0)[live], 0.75) / np.log(4)))
        odds = odds / scale + self.galaxy * np.minimum(squares / _NEAR_WAVELENGTHS**2, 1)
        # For an antenna in its place the odds are Gaussian, with the mean −loss and the variance 2 loss.
        loss = np.maximum(np.vecdot(1 - turns.real, self.due) / scale, odds)
        significance = np.where(odds > 0, (odds + loss) ** 2 / (4 * loss + TINY), 0)
        return offsets_m[odds.argmax(axis=0), np.arange(len(self.terms))], significance.max(axis=0), scale

    def at_others(self, places_m: NDArray, able: NDArray) -> NDArray[np.float32]:
        """(antenna, antenna) the odds, if it is `able`, that the first stands at the other's place."""
        turns = self.turns(places_m)
        odds = _real_products(self.terms * turns, turns)
        odds += np.where(able, self.galaxy - self.terms.real.sum(axis=1), -np.inf)[:, None]
        np.fill_diagonal(odds, -np.inf)
        return odds


def _real_products(first: NDArray, second: NDArray) -> NDArray[np.float32]:
    """Re(first secondᴴ)."""
    return first.view(np.float32) @ second.view(np.float32).T
