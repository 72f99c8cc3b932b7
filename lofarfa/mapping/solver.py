"""Regularised least squares for the map and its compact sources, by conjugate gradients.

The coefficients z minimise (v − A S z)ᵀ Q (v − A S z) + zᵀ Λ z. S makes the points' fluxes of them, and Λ is
the inverse of the prior's covariance.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.mapping.compact import CompactSources
from lofarfa.mapping.operator import Operator, SnapshotOperator
from lofarfa.mapping.prior import Multiresolution

#: The fractional fall in χ² below which two steps running end a solve: on the way, and at the end.
ROUGH, FINE = 5e-3, 3e-4
_MOST_STEPS = 500
_SOURCE_DAMPING = 1e-4  # keeps sources finite where the data cannot tell them apart


class MapSolver:
    """The state of one fit.

    Attributes
    ----------
    coefficients : those of `scales`, then those of `sources`
    amplitude : the prior's r.m.s. at the coarsest scale, in flux per pixel. The smaller, the smoother
    sensitivity : (point,) the diagonal of Aᵀ Q A
    steps, converged : how many steps all solves took, and whether the last one settled
    """

    def __init__(self, operator: Operator, resolution: float) -> None:
        self.operator, self.scales, self.sources = (
            operator,
            Multiresolution(operator.nside),
            CompactSources(resolution),
        )
        self.coefficients = np.zeros(self.scales.size)
        self._synthesised: tuple[NDArray, NDArray] = np.empty(0), np.empty(0)
        self.amplitude, self.steps, self.converged = np.inf, 0, False

    def fluxes(self, coefficients: NDArray | None = None) -> NDArray[np.float32]:
        """(point,) S z, by default of the solution."""
        if coefficients is None:  # one array for one solution, so that the snapshots know it again
            if self._synthesised[0] is not self.coefficients:
                self._synthesised = self.coefficients, self.fluxes(self.coefficients)
            return self._synthesised[1]
        diffuse, compact = coefficients[: self.scales.size], coefficients[self.scales.size :]
        return np.concatenate(
            [self.scales.synthesise(diffuse), self.sources.synthesise(compact)], dtype=np.float32
        )

    def analyse(self, values: NDArray) -> NDArray[np.float64]:
        """Sᵀ of (point,) values."""
        pixels, points = values[: self.operator.n_pixels], values[self.operator.n_pixels :]
        return np.concatenate([self.scales.analyse(pixels), self.sources.analyse(points)])

    def set_weights(self, weights: Callable[[SnapshotOperator], NDArray]) -> None:
        """Give each snapshot the weights that a function finds for it."""

        def weigh(view: SnapshotOperator) -> NDArray:
            view.set_weights(weights(view))
            lengths, values = view.subband.lengths, view.weights.astype(float)
            sample = slice(None, None, max(1, len(values) // 1024))
            responses = self.scales.responses(lengths[sample], values[sample] * sample.step)
            return np.array([np.count_nonzero(values), values.sum(), values @ lengths**2, *responses])

        self._count, total, squares, *responses = np.sum(self.operator.each(weigh), axis=0)
        if not total > 0:
            raise InputError("the baselines that have data are too long for the map's pixels: raise --nside")
        self._responses, self.mean_square_length = np.array(responses) / total, squares / total
        self._update_diagonal()

    def set_sources(self, directions: NDArray, fluxes: NDArray) -> None:
        """Replace the compact sources."""
        self.sources = CompactSources(self.sources.resolution, directions)
        self.operator.set_extra_points(self.sources.points)
        self.coefficients = np.append(self.coefficients[: self.scales.size], np.outer(fluxes, [1, 0, 0]))
        self._update_diagonal()

    def _update_diagonal(self) -> None:
        """An estimate of that of Sᵀ Aᵀ Q A S."""
        self.sensitivity = self.operator.total(lambda view: view.response**2 * view.weights.sum(dtype=float))
        pixels, points = np.split(self.sensitivity, [self.operator.n_pixels])
        diffuse = self.scales.analyse(pixels) * self.scales.spread(self._responses)
        diffuse[0] = diffuse[1:49].sum()  # the mean is the sum of the coarsest map's pixels
        offset = 2 * (np.pi * self.sources.resolution) ** 2 * self.mean_square_length
        self.diagonal = np.append(
            diffuse, np.outer(points[::3].clip(pixels.max() * 1e-6), [1, offset, offset])
        )

    @property
    def precisions(self) -> NDArray[np.float64]:
        """Λ."""
        compact = _SOURCE_DAMPING * self.diagonal[self.scales.size :]
        return np.append(self.scales.precisions / self.amplitude**2, compact)

    def amplitude_of_data(self) -> float:
        """That at which the prior's sky would have all the power that the data have."""
        power = sum(self.operator.each(lambda view: view.weights @ np.abs(view.snapshot.visibilities) ** 2))
        maps = slice(1, self.scales.size)
        return float(np.sqrt(power / (self.diagonal[maps] / self.scales.precisions[maps]).sum()))

    def residual_image(self) -> NDArray[np.float64]:
        """(point,) Aᵀ Q (v − A S z). At the solution, it is the matched filter for one more source."""
        fluxes, chi_squares = self.fluxes(), np.zeros(len(self.operator))

        def residual(view: SnapshotOperator) -> NDArray:
            values = view.residual(fluxes)
            chi_squares[view.number] = view.weights @ np.abs(values) ** 2
            return values

        image = self.operator.image(residual)
        self._chi_square = min(chi_squares.sum(), 2 * self._count)  # no more than a good fit will have
        return image

    def normal_image(self, coefficients: NDArray) -> NDArray[np.float64]:
        """(point,) Aᵀ Q A S z."""
        return self.operator.normal_image(self.fluxes(coefficients))

    def solve(self, tolerance: float = FINE) -> None:
        """Go on from the present coefficients."""
        gradient = self.analyse(self.residual_image()) - self.precisions * self.coefficients
        self.coefficients = self.coefficients + self.inverse(gradient, tolerance, self._chi_square)

    def inverse(
        self, right_side: NDArray, tolerance: float, chi_square: float | None = None
    ) -> NDArray[np.float64]:
        """(Sᵀ Aᵀ Q A S + Λ)⁻¹ times a vector. The tolerance is a share of χ², or else of its fall so far."""
        precisions = self.precisions
        preconditioner = 1 / (self.diagonal + precisions)
        solution, rest = np.zeros_like(right_side), right_side.copy()
        direction = preconditioner * rest
        size, earlier_fall = rest @ direction, np.inf
        for _ in range(_MOST_STEPS):
            if not size > 0:
                break
            product = self.analyse(self.normal_image(direction)) + precisions * direction
            step = size / (direction @ product)
            solution += step * direction
            rest -= step * product
            self.steps += 1
            fall = step * size
            self.converged = bool(max(earlier_fall, fall) < tolerance * (chi_square or solution @ right_side))
            if self.converged:
                break
            scaled = preconditioner * rest
            earlier_size, size, earlier_fall = size, rest @ scaled, fall
            direction = scaled + (size / earlier_size) * direction
        return solution
