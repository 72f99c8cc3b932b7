"""L-BFGS steps for a stack of loadings, each held as the (m, p) rows that are its columns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import applied, inner, real_view

RIDGE = 0.02  # of the mean curvature: bounds the step of an antenna whose partners hardly see a factor
_MEMORY = 20


class GaussNewton(NamedTuple):
    """The step of each loading alone, halved within the span of F, where δF Fᴴ and F δFᴴ add up."""

    rows: NDArray  # (..., m, p) orthogonal
    dual: NDArray  # (..., p, m) half their pseudo-inverse
    root: NDArray  # (..., m, p) of the inverse curvature

    @classmethod
    def at(
        cls, rows: NDArray, weights: NDArray, ridge: float | NDArray = RIDGE, metric: NDArray | None = None
    ) -> "GaussNewton":
        """For symmetric (..., p, p) weights, and with (..., 1, p) more for each antenna as a partner.

        `ridge` damps the step, as a share of the mean curvature.
        """
        conjugate, tiny = rows.conj() if metric is None else rows.conj() * metric, np.finfo(rows.dtype).tiny
        share = (rows * conjugate).real.copy()
        curvature, ones = applied(weights, share), np.ones((rows.shape[-1], 1), share.dtype)
        curvature += (curvature @ ones) * (ridge / len(ones)) + tiny
        conjugate = conjugate * (0.5 / (share @ ones + tiny))
        return cls(rows, conjugate.mT, (1 / np.sqrt(curvature)).astype(rows.dtype, copy=False))

    def step(self, downhill: NDArray) -> NDArray:
        """From the weighted residual times each row."""
        step = self.root * downhill
        step -= (step @ self.dual) @ self.rows
        step *= self.root
        return step

    def stiffened(self, moved: NDArray, turned: NDArray, least: float) -> NDArray:
        """A step's change of the gradient, raised to show at least that share of this curvature."""
        expected = moved / self.root**2
        shown = inner(moved, turned) / (inner(moved, expected) + np.finfo(moved.dtype).tiny)
        return turned + np.maximum(least - shown, 0)[:, None, None] * expected


class Secants(NamedTuple):
    """What k steps s have shown of the curvature, by the changes y that they made in the gradient.

    The inverse Hessian is (I − TᵀY) H₀ (I − YᵀT) + Tᵀ diag(s · y) T. T is the inverse of the upper triangle
    of S Yᵀ, times S. So a step takes the same few products, however many there were before.
    """

    duals: NDArray  # (n, k, number) T, real
    turns: NDArray  # (n, k, number) Y
    curvatures: NDArray  # (n, k) s · y

    @classmethod
    def none(cls, rows: NDArray) -> "Secants":
        empty = real_view(rows)[:, None][:, :0]
        return cls(empty, empty, np.empty((len(rows), 0)))

    def step(self, guess: GaussNewton, downhill: NDArray) -> NDArray:
        """The quasi-Newton step, with `guess` for H₀."""
        duals, turns, curvatures = self
        if not curvatures.size:
            return guess.step(downhill)
        flat = real_view(downhill)
        along = np.matvec(duals, flat)
        step = guess.step((flat - np.vecmat(along, turns)).view(downhill.dtype).reshape(downhill.shape))
        flat = real_view(step)
        flat += np.vecmat(curvatures * along - np.matvec(turns, flat), duals)
        return flat.view(step.dtype).reshape(step.shape)

    def learn(self, moved: NDArray, turned: NDArray) -> "Secants":
        """With one more step. Where it met no upward curvature, it counts for nothing."""
        moved, turned = real_view(moved)[:, None], real_view(turned)[:, None]
        curvature = np.vecdot(moved, turned)
        dual = moved / np.where(curvature > np.finfo(moved.dtype).tiny, curvature, np.inf)[..., None]
        if not self.curvatures.size:
            return Secants(dual, turned, curvature)
        duals, turns, curvatures = (part[:, 1 - _MEMORY :] for part in self)
        return Secants(
            np.concatenate((duals - (duals @ turned.mT) * dual, dual), axis=1),
            np.concatenate((turns, turned), axis=1),
            np.concatenate((curvatures, curvature), axis=1),
        )
