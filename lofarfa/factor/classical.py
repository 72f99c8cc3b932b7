"""The negative log-likelihood per sample for diagonal noise, in O(p²m)."""

from math import inf, sqrt

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.kernels import ADJOINT, kernels
from lofarfa.factor.minimise import Operator

_LEAST_NOISE = 1e-3  # the Woodbury identity divides by the noise, so it cannot reach the boundary


class ClassicalCost:
    """f = log det R + tr R⁻¹R̂, of the (p, m + 1) matrix [A diag Ψ] flattened in Fortran order.

    R is never formed: by the Woodbury identity R⁻¹ = Ψ⁻¹ − B (Ψ⁻¹A)ᴴ, with B = Ψ⁻¹A (I + AᴴΨ⁻¹A)⁻¹ = R⁻¹A.

    Parameters
    ----------
    covariance : (p, p)
        R̂, in units in which each antenna's noise is near 1.
    """

    def __init__(self, covariance: NDArray) -> None:
        self.covariance, self.total = covariance, covariance.diagonal().real
        self.blas = kernels(covariance.dtype)
        trace = float(self.total.sum())
        self.resolution, self._longest = 1e3 * self.blas.eps * trace, 10 * sqrt(trace)

    def split(self, x: NDArray) -> tuple[NDArray, NDArray]:
        """Views of A and of Ψ's diagonal."""
        p = len(self.total)
        return x[:-p].reshape((p, -1), order="F"), x[-p:].real

    def _woodbury(self, loadings: NDArray, noise: NDArray) -> tuple[NDArray, NDArray, float]:
        """Ψ⁻¹A, B and log det R, which is infinite if rounding has spoilt it."""
        white = loadings / noise[:, None]
        core = self.blas.gemm(1.0, loadings, white, trans_a=ADJOINT) + np.eye(white.shape[1])
        root, solved, failed = self.blas.posv(core, white.conj().T)
        log_det = inf if failed else np.log(noise).sum() + 2 * np.log(root.diagonal().real).sum()
        return white, solved.conj().T, float(log_det)

    def allows(self, x: NDArray) -> bool:
        """Whether the identity is accurate here."""
        loadings, noise = self.split(x)
        return bool(noise.min() > _LEAST_NOISE and self.blas.nrm2(loadings.ravel("F")) < self._longest)

    def evaluate(self, x: NDArray) -> tuple[float, NDArray]:
        if not self.allows(x):
            return inf, x
        loadings, noise = self.split(x)
        white, dual, log_det = self._woodbury(loadings, noise)
        product = self.blas.gemm(1.0, self.covariance, dual)
        inner = white.dot(product.conj().T.dot(dual))
        own, cross = self.total / noise, np.vecdot(white, product).real
        by_loadings = 2 * (dual + inner - product / noise[:, None])
        by_noise = (1 - own + 2 * cross) / noise - np.vecdot(white, dual + inner).real
        return log_det + float((own - cross).sum()), np.concatenate((by_loadings.ravel("F"), by_noise))

    def plain_step(self, gradient: NDArray) -> NDArray:
        """(ΦA, diag Φ)."""
        step = -gradient
        self.split(step)[0][...] /= 2
        return step

    def preconditioner(self, x: NDArray) -> Operator:
        """Scoring steps for each ψ alone, and for A: δA = (R − ½ AC⁻¹Aᴴ) ΦA C⁻¹, with C = AᴴR⁻¹A."""
        loadings, noise = self.split(x)
        white, dual, _ = self._woodbury(loadings, noise)
        adjoint, identity = loadings.conj().T, np.eye(loadings.shape[1])
        inverse = self.blas.posv(adjoint.dot(dual) + 1e-9 * identity, identity)[1]
        within = loadings.dot(identity - inverse / 2)
        of_noise = (1 / noise - np.vecdot(white, dual).real) ** -2

        def apply(gradient: NDArray) -> NDArray:
            by_loadings, by_noise = self.split(gradient)
            pull = by_loadings.dot(inverse / 2)
            step = noise[:, None] * pull + within.dot(adjoint.dot(pull))
            return np.concatenate((step.ravel("F"), of_noise * by_noise))

        return apply
