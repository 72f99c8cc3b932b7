"""The negative log-likelihood per sample, as the solvers see it."""

from math import inf

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.definite import lifted
from lofarfa.factor.kernels import ADJOINT, kernels
from lofarfa.factor.minimise import Operator
from lofarfa.factor.stacks import power

_STRONG = 3.0  # a factor with ‖a‖² above this, in units of the noise, is treated apart when preconditioning


class Discrepancy:
    """f = log det R + tr R⁻¹(R̂ − R), of the (p, m + p) matrix [A Ψ] flattened in Fortran order.

    With a `multiplier` Λ, f gains the augmented Lagrangian ‖(Λ − ρΨ)₊‖²/2ρ of the constraint Ψ ⪰ 0.

    Parameters
    ----------
    covariance : (p, p)
        R̂, in units in which each antenna's noise is near 1. Its dtype sets the precision.
    weight : (p, p) float
        0 where Ψ is free, else 1.
    """

    def __init__(self, covariance: NDArray, weight: NDArray) -> None:
        self.covariance, self.weight = covariance, weight
        self.p = len(covariance)
        self.blas = kernels(covariance.dtype)
        self.mask = (1 - weight).astype(covariance.dtype)
        self.resolution = 100 * self.blas.eps * float(covariance.trace().real)
        self.multiplier: NDArray | None = None
        self.stiffness = 1.0

    def split(self, x: NDArray) -> tuple[NDArray, NDArray]:
        """Views of A and Ψ."""
        both = x.reshape(-1, self.p).T
        return both[:, : -self.p], both[:, -self.p :]

    def evaluate(self, x: NDArray) -> tuple[float, NDArray]:
        loadings, noise = self.split(x)
        gradient = np.empty_like(x)
        value = self._unconstrained(loadings, noise, *self.split(gradient))
        if self.multiplier is not None and value < inf:
            force = self.force(noise)
            value += float(power(force).sum()) / (2 * self.stiffness)
            self.split(gradient)[1][...] -= self.mask * force
        return value, gradient

    def _unconstrained(
        self, loadings: NDArray, noise: NDArray, by_loadings: NDArray, by_noise: NDArray
    ) -> float:
        blas = self.blas
        model = blas.plus_outer(noise, loadings)
        misfit = model - self.covariance
        root, failed = blas.potrf(model, 1, 0, 1)
        if failed:
            return inf
        log_det = 2 * float(np.log(root.diagonal().real).sum())
        inverse = blas.potri(root, 1, 1)[0]
        half = blas.hemm(1.0, inverse, misfit, lower=1)
        slope = blas.hemm(1.0, inverse, half, side=1, lower=1)  # −Φ
        np.multiply(slope, self.mask, out=by_noise)
        if loadings.size:
            by_loadings[...] = blas.gemm(2.0, slope, loadings)
        return log_det - float(half.trace().real)

    def force(self, noise: NDArray) -> NDArray:
        """(Λ − ρΨ)₊: the push that keeps Ψ positive semidefinite, and the next Λ."""
        slack = self.stiffness * noise - self.multiplier
        force = np.zeros_like(slack)
        if not self.blas.potrf(slack, 1, 0)[1]:
            return force
        values, vectors, count, _, _ = self.blas.heevr(slack, range="V", vl=-1e300, vu=0.0, lower=1)
        return self.blas.plus_outer(force, vectors[:, :count] * np.sqrt(np.abs(values[:count])))

    def plain_step(self, gradient: NDArray) -> NDArray:
        """(ΦA, M ⊙ Φ)."""
        step = -0.5 * gradient
        of_noise = self.split(step)[1]
        of_noise += of_noise.conj().T
        return step

    def information(self, x: NDArray) -> Operator:
        """Multiplication by the Fisher information Jᴴ(R⁻ᵀ ⊗ R⁻¹)J of one sample, which is never formed."""
        loadings, noise = self.split(x)
        inverse = np.linalg.inv(self.blas.plus_outer(noise, loadings))
        active = None
        if self.multiplier is not None:
            values, vectors = np.linalg.eigh(self.stiffness * noise - self.multiplier)
            below = np.minimum(values, 0)
            spread = np.abs(values)[:, None] + np.abs(values)
            active = vectors, -self.stiffness * (below[:, None] + below) / spread

        def multiply(step: NDArray) -> NDArray:
            of_loadings, of_noise = self.split(step)
            half = of_loadings @ loadings.conj().T
            change = inverse @ (half + half.conj().T + of_noise) @ inverse
            by_loadings = 2 * change @ loadings
            if active is not None:
                basis, curvature = active
                change += basis @ (curvature * (basis.conj().T @ of_noise @ basis)) @ basis.conj().T
            return join(by_loadings, self.mask * change)

        return multiply

    def preconditioner(self, x: NDArray) -> Operator:
        """A block factorisation of the inverse information, for loadings with orthogonal columns.

        Ψ's block is inverted as M ⊙ (T · T), where T is R with its strong factors cut down. A change
        of A takes with it the change of Ψ that undoes it on the masked baselines. That leaves each
        loading with the information of its unmasked baselines, g = Σ U_ij |a_j|² / ψ, and a step
        in proportion to 1 + 1/g.
        """
        blas, mask = self.blas, self.mask
        gemm = blas.gemm
        loadings, noise = self.split(x)
        m = loadings.shape[1]
        share = power(loadings)
        total = share.sum(axis=0)
        kept = np.minimum(_STRONG / total, 1)
        capped = loadings * np.sqrt(kept)
        metric = blas.plus_outer(noise, capped)
        factor, failed = blas.potrf(metric, 1, 0)
        if failed:
            metric = lifted(metric, 0.1)
            factor = blas.potrf(metric, 1, 0)[0]
        if m:
            white = blas.trsm(1.0, factor, capped, lower=1)
            core = gemm(1.0, white, white, trans_a=ADJOINT)
            filled = core.diagonal().real
            seen = (share.T.dot(self.weight).T / total + 0.01).astype(total.dtype)
            information = seen * (filled / (np.maximum(1 - filled, 0.01) * kept))
            coupling = (1 / (1 + information)).astype(x.dtype)
            root = np.sqrt(1 + 1 / information).astype(x.dtype)
            # Within the span of A, δA Aᴴ and A δAᴴ add up, so half a step is enough.
            left = gemm(-0.5, capped, blas.posv(core, capped.conj().T)[1], 1.0, metric)
            strong = loadings * np.sqrt((1 - kept) / 2) if kept.min() < 1 else None

        def apply(gradient: NDArray) -> NDArray:
            by_loadings, by_noise = self.split(gradient)
            step = np.empty_like(gradient)
            of_loadings, of_noise = self.split(step)
            # The gradient is Hermitian, so one triangle and half its diagonal give half the product.
            triangle = by_noise.copy("F")
            triangle.ravel("F")[:: self.p + 1] *= 0.5
            half = gemm(1.0, metric, blas.trmm(1.0, triangle, metric, lower=1))
            if m:
                pull = 0.5 * by_loadings - coupling * gemm(1.0, by_noise, loadings)
                np.multiply(root, gemm(1.0, left, root * pull), out=of_loadings)
                if strong is not None:
                    of_loadings += gemm(1.0, strong, gemm(1.0, strong, pull, trans_a=ADJOINT))
                half = gemm(-1.0, coupling * of_loadings, loadings, 1.0, half, 0, ADJOINT, 1)
            # Steps must be Hermitian to the last bit: an ill-conditioned R would amplify the rest.
            np.conjugate(half.T, out=of_noise)
            of_noise += half
            of_noise *= mask
            return step

        return apply


def join(loadings: NDArray, noise: NDArray) -> NDArray:
    """The flat vector of A and Ψ."""
    return np.concatenate((loadings.T, noise.T)).ravel()
