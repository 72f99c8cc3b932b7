"""Least squares on the unmasked baselines: min ‖U ⊙ (R̂ − AAᴴ)‖², one factor after another."""

from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.kernels import ADJOINT, kernels, middle, power
from lofarfa.factor.minimise import Operator, quasi_newton

_LANCZOS_STEPS = 7


class Candidate(NamedTuple):
    """The best single factor to add."""

    column: NDArray  # (p,)
    gain: float  # the fall in energy that it brings
    lopsidedness: float  # the residual's greatest eigenvalue over minus its least; 1 for noise


class LowRank:
    """A growing low-rank fit, in units in which each antenna's noise is near 1.

    Parameters
    ----------
    covariance : (p, p)
        Double precision, Fortran order, zero where missing, and divided by `scale` on both sides.
    weight : (p, p) float
        1 on the baselines to fit, else 0.
    scale : (p,)
    has_diagonal : bool
        Whether the autocorrelations can be trusted.
    precision : float
        The relative rounding error of the data.
    """

    def __init__(
        self, covariance: NDArray, weight: NDArray, scale: NDArray, has_diagonal: bool, precision: float
    ) -> None:
        self.covariance, self.weight, self.scale = covariance, weight, scale
        self.has_diagonal, self.precision = has_diagonal, precision
        self.blas = kernels(covariance.dtype)
        self.partners = weight.sum(axis=0)
        self.classical = self.partners.min() == len(weight) - 1  # every baseline is fitted
        self.steps = 0
        self._select = weight.astype(covariance.dtype, copy=False)
        self._ceiling: NDArray | None = None
        self.set(covariance[:, :0])
        self._total = self.energy

    def copy(self) -> "LowRank":
        """The fit as it stands. Arrays are shared, as none is ever changed in place."""
        twin = object.__new__(LowRank)
        twin.__dict__.update(self.__dict__)
        return twin

    def set(self, loadings: NDArray) -> None:
        """Take these (p, m) loadings, and update the residual and its energy."""
        self.loadings = loadings
        self.residual = self.blas.plus_outer(self.covariance, loadings, -1.0)
        flat = self.residual.ravel("F")
        if self.classical:
            flat[:: len(loadings) + 1] = 0
        else:
            self.residual *= self._select
        self.energy = self.blas.dotc(flat, flat).real

    @property
    def _floor(self) -> float:
        """The energy of the rounding errors, in the data or in the arithmetic."""
        return max(0.1 * self.precision**2, 100 * self.blas.eps**2) * self._total

    @property
    def exact(self) -> bool:
        """Whether nothing but rounding error is left."""
        return self.energy <= self._floor

    @property
    def resolution(self) -> float:
        return 100 * self.blas.eps * sqrt(self.energy * self._total)

    def candidate(self) -> Candidate:
        """The residual's leading eigenvector, by the Lanczos method, at its best amplitude."""
        blas, residual = self.blas, self.residual
        p = len(residual)
        basis = np.empty((p, min(_LANCZOS_STEPS, p)), residual.dtype, order="F")
        # A start from the data turns with the antennas' phases, so that they cannot affect the result.
        vector = residual[:, self._row_energies().argmax()]
        norm, previous, diagonal, beside = blas.nrm2(vector), vector, [], []
        for step in range(basis.shape[1]):
            current = np.multiply(vector, 1 / norm, out=basis[:, step])
            vector = blas.gemv(1.0, residual, current, -norm if step else 0.0, previous)
            diagonal.append(blas.dotc(current, vector).real)
            blas.axpy(current, vector, p, -diagonal[-1])
            norm, previous = blas.nrm2(vector), current
            beside.append(norm)
            if norm * norm < 1e-12 * self.energy:
                break
        values, vectors, _ = blas.stev(diagonal, beside[:-1] or [0.0])
        vector = basis[:, : len(values)].dot(vectors[:, -1])
        share = power(vector)
        top, bottom, seen = float(values[-1]), float(values[0]), float(share.dot(self.weight.dot(share)))
        if top <= 0 or seen <= 0:
            return Candidate(vector * sqrt(sqrt(self.energy) / p), 0.0, 0.0)
        return Candidate(vector * sqrt(top / seen), top * top / seen, top / max(-bottom, 1e-3 * top))

    def add(self, candidate: Candidate, slack: float = 1.7) -> float:
        """Take one more factor, and refine all enough to see the next. Returns the energy's ratio.

        The antennas' weights may be left wrong by a factor of `slack`.
        """
        before = self.energy
        self.set(np.concatenate((self.loadings.T, candidate.column[None])).T)
        self._refine(0.02, 40)
        ratio = before / max(self.energy, self._floor)
        for _ in range(2):
            if not self._rebalance(slack):
                break
            self._refine(0.02, 40)
        return ratio

    def _refine(self, relative: float, max_steps: int) -> bool:
        """Descend until the fall still to come is below this part of the energy. True if it is."""
        if not self.loadings.shape[1]:
            return True
        start = self.blas.orthogonal(self.loadings).ravel("F")
        descent = quasi_newton(self, start, 0.01 * self._floor, max_steps, relative)
        self.steps += descent.steps
        if not np.may_share_memory(descent.x, self.loadings):  # not the point evaluated last
            self.evaluate(descent.x)
        return descent.converged or self.exact

    def polish(self) -> bool:
        """Converge. No antenna's factors may outgrow its power, which surplus ones would."""
        if self.has_diagonal:
            self._ceiling = self.covariance.diagonal().real
        else:
            so_far = power(self.loadings).sum(axis=1)
            self._ceiling = np.maximum(4 * np.abs(self.covariance).max(axis=0), 2 * so_far)
        return any(self._refine(1e-4 / max(self.partners.sum(), 1), 60) for _ in range(30))

    def evaluate(self, x: NDArray) -> tuple[float, NDArray]:
        loadings = x.reshape((len(self.scale), -1), order="F")
        self.set(loadings)
        value, gradient = self.energy, self.blas.gemm(-4.0, self.residual, loadings)
        if self._ceiling is not None:
            excess = np.maximum(power(loadings).sum(axis=1) - self._ceiling, 0)
            value += excess.dot(excess)
            gradient += 4 * excess[:, None] * loadings
        return value, gradient.ravel("F")

    def preconditioner(self, x: NDArray) -> Operator:
        """Gauss–Newton for each loading alone, halved within the span of A, where δA Aᴴ and A δAᴴ add up."""
        gemm, shape = self.blas.gemm, self.loadings.shape
        share = power(self.loadings)
        total = share.sum(axis=0)
        root = 0.5 / np.sqrt(share.T.dot(self.weight).T + 0.01 * total)
        basis = self.loadings / np.sqrt(total)

        def apply(gradient: NDArray) -> NDArray:
            step = root * gradient.reshape(shape, order="F")
            step = gemm(-0.5, basis, gemm(1.0, basis, step, trans_a=ADJOINT), 1.0, step)
            return (root * step).ravel("F")

        return apply

    def _residual_level(self) -> NDArray:
        """(p,) the size of each antenna's residuals. One that is fitted exactly counts as small, not 0."""
        rows = self._row_energies() / np.maximum(self.partners, 1)
        return np.maximum(rows, 0.05 * middle(rows)) / (sqrt(rows.mean()) or 1)

    def _row_energies(self) -> NDArray:
        parts = self.residual.T.view(float)
        return np.vecdot(parts, parts)

    def _rebalance(self, slack: float) -> bool:
        """Weigh antennas by their noise again, if strong factors have made that differ from their power."""
        if self.has_diagonal:
            noise = self.covariance.diagonal().real - power(self.loadings).sum(axis=1)
            if noise.min() > 1 / slack and noise.max() < slack:
                return False
            if self.exact and (noise < 10 * self.precision * self.covariance.diagonal().real).any():
                return False  # there is no noise to weigh by
            # Until the fit is complete the difference may be too small, or negative.
            noise = np.maximum(np.abs(noise), 1.7 * self._residual_level())
            # A factor that takes over one antenna must not give it all the weight.
            share = noise / self.covariance.diagonal().real
            noise *= np.maximum(1e-2 * middle(share) / share, 1)
        elif self.exact or self.energy > 0.01 * self._total:
            return False
        else:
            noise = self._residual_level()
        change = np.sqrt(noise)
        self.scale = self.scale * change
        self.covariance = self.covariance * np.multiply.outer(1 / change, 1 / change).T
        self._total = self.blas.nrm2((self.covariance * self._select).ravel("K")) ** 2
        self.set(np.asfortranarray(self.loadings / change[:, None]))
        return True


def balance(matrix: NDArray, weight: NDArray) -> NDArray:
    """(p,) amplitudes b with which every row of matrix / (b bᵀ) has a mean modulus of 1 where weighted."""
    size = np.abs(matrix) * weight
    partners = np.maximum(weight.sum(axis=0), 1)
    empty = ~size.any(axis=0)
    amplitude = np.sqrt(size.max(axis=0)) + empty
    for _ in range(100):
        change = size.dot(1 / amplitude) / (partners * amplitude) + empty
        amplitude *= change ** (2 / 3)
        if np.abs(change - 1).max() < 1e-8:
            break
    if empty.any() and not empty.all():
        amplitude[empty] = np.median(amplitude[~empty])
    return amplitude
