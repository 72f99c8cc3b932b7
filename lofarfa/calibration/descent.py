"""Least squares on the unmasked baselines, for C = G A P Aᴴ Gᴴ + F Fᴴ.

G holds the gains, A the calibrators' steering vectors, P their powers and F the free factors. C is scaled
to unit noise, and so the gains have about unit amplitude. Single precision is far below the noise.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_STEP = 0.65  # of a row's own Newton step: all rows move at once, which doubles the stiffest mode
_MOMENTUM = 0.25
_MOST_STEPS = 40
_OVERSHOOT = 1.1  # a step that raises the cost by this factor is taken back, and the pace halved
_AMPLITUDE_SPREAD = 0.12  # of gains over the root of the noise, between healthy inputs
_RIDGE = 0.1  # keeps a factor from growing on an antenna whose partners hardly hold it
TINY = np.finfo(np.float32).tiny


@dataclass(frozen=True, eq=False)
class Model:
    """`vectors` (antenna, source), `gains` (antenna,), `powers` (source,), `factors` (antenna, factor)."""

    vectors: NDArray[np.complex64]
    gains: NDArray[np.complex64]
    powers: NDArray[np.float32]
    factors: NDArray[np.complex64]
    limits: NDArray[np.float32]  # as in `CalibratorSky`

    @property
    def signatures(self) -> NDArray[np.complex64]:
        return self.vectors * self.gains[:, None]

    @property
    def loadings(self) -> NDArray[np.complex64]:
        """[G A √P  F], whose outer product is the model."""
        return np.concatenate([self.signatures * np.sqrt(self.powers), self.factors], axis=1)

    def residual(self, data: NDArray, weights: NDArray) -> NDArray[np.complex64]:
        """For 0/1 weights, and data that are zero where those are."""
        loadings = self.loadings
        return data - weights * (loadings @ loadings.conj().T)


def squared(values: NDArray) -> NDArray:
    return np.abs(values) ** 2


def energy(values: NDArray) -> float:
    """The sum of squares."""
    return float(np.vdot(values, values).real)


def unit(values: NDArray) -> NDArray:
    """The phases alone; zero stays zero."""
    return values * (1 / (np.abs(values) + TINY))


def overlaps(vectors: NDArray, weights: NDArray) -> NDArray[np.float32]:
    """(antenna, source, source) Re Σ_j W_ij a_ik a_jk* a_il* a_jl, from which all curvatures follow."""
    products = (vectors[:, :, None] * vectors.conj()[:, None]).reshape(len(vectors), -1)
    sums = (weights @ products.view(np.float32)).view(np.complex64)
    return (products * sums.conj()).real.reshape(len(vectors), vectors.shape[1], vectors.shape[1])


def damped_inverse(gram: NDArray) -> NDArray:
    """It stays finite for sources that are not resolved from each other."""
    return np.linalg.inv(gram + np.diag(0.02 * gram.diagonal()))


def allowed(powers: NDArray, limits: NDArray) -> NDArray:
    """(..., source) powers, brought within zero and their limits."""
    powers = np.maximum(powers, 0)
    return np.minimum(powers, (limits * powers[..., None, :]).max(axis=-1))


def curvatures(overlap: NDArray, powers: NDArray) -> NDArray:
    """(antenna,) the sum of squares of each row of the calibrators' model."""
    return overlap.reshape(len(overlap), -1) @ (powers[:, None] * powers).ravel()


def leading_factor(residual: NDArray, weights: NDArray) -> tuple[NDArray[np.complex64], float]:
    """The (antenna, 1) factor of about the largest eigenvalue, and the sum of squares that it explains."""
    energies = squared(residual).sum(axis=1)
    vector = residual[:, energies.argmax()] + residual[:, len(residual) // 2]
    shift = np.sqrt(2 * energies.mean())  # masking makes negative eigenvalues of that size
    for _ in range(4):
        for _ in range(2):
            vector = (residual @ vector) * (1 / (shift + TINY)) + vector
        vector *= 1 / (np.linalg.norm(vector) + TINY)
    value, shares = max(np.vdot(vector, residual @ vector).real, 0), squared(vector)
    seen = max(shares @ weights @ shares, _RIDGE * weights.mean())
    return (vector * np.sqrt(value / seen))[:, None], float(value**2 / seen)


def orthogonal(factors: NDArray) -> NDArray:
    """The same F Fᴴ from orthogonal columns, the strongest first."""
    if factors.shape[1] < 2:
        return factors
    return factors @ np.linalg.eigh(factors.conj().T @ factors)[1][:, ::-1]


def _factor_step(factors: NDArray, gradient: NDArray, weights: NDArray) -> NDArray:
    curvature = weights @ squared(factors)
    return gradient * (_STEP / (curvature + _RIDGE * curvature.max(axis=0) + TINY))


def fit_factors_alone(data: NDArray, weights: NDArray, factors: NDArray) -> NDArray[np.complex64]:
    """Refine factors until their steps are small beside what they leave."""
    best = factors = orthogonal(factors)
    velocity, pace, least = np.zeros_like(factors), 1.0, np.inf
    for _ in range(_MOST_STEPS):
        residual = data - weights * (factors @ factors.conj().T)
        if not (cost := energy(residual)) < _OVERSHOOT * least:
            factors, velocity, pace = best, 0 * velocity, pace / 2
            continue
        best, least = factors, cost
        step = _factor_step(factors, residual @ factors, weights)
        velocity = pace * step + _MOMENTUM * velocity
        factors = factors + velocity
        if squared(step).sum(axis=0) @ squared(factors).sum(axis=0) < 1e-4 * cost:
            break
    return best


def _with_prior(step: NDArray, gains: NDArray, variances: NDArray) -> NDArray:
    """Blend the step in amplitude, whose noise has these variances, with one toward 1."""
    size = np.abs(gains) + 1e-6  # of amplitudes near 1
    share = variances / (variances + _AMPLITUDE_SPREAD**2 + (size - 1) ** 2)
    radial = (step * gains.conj()).real / size
    return step + gains * (share * (_STEP * (1 - size) - radial) / size)


def refine(
    data: NDArray, weights: NDArray, overlap: NDArray, model: Model, *, amplitudes: bool, tolerance: float
) -> tuple[Model, int]:
    """Descend from a model. Returns the new one, and the steps taken.

    Mixing a factor into a calibrator's signature leaves the fit nearly as it is, but makes the amplitudes
    uneven. So they are first held, and with `amplitudes` drawn toward 1 by a heavy-tailed prior.
    `tolerance` is the root mean square of the gains' last step.
    """
    vectors, conjugate = model.vectors, model.vectors.conj()
    best = gains, powers, factors = model.gains, model.powers, orthogonal(model.factors)
    (n_antennas, n_sources), held = vectors.shape, np.abs(gains)
    gram = overlap.sum(axis=0)
    inverse = _STEP * damped_inverse(gram)
    n_baselines = float(weights.sum())
    velocity, factor_velocity, pace, least = 0 * gains, 0 * factors, 1.0, np.inf
    for steps in range(1, _MOST_STEPS + 1):
        columns = np.concatenate([vectors * gains[:, None], factors], axis=1)
        scaled = columns.copy()
        scaled[:, :n_sources] *= powers
        residual = data - weights * (scaled @ columns.conj().T)
        if not (cost := energy(residual)) < _OVERSHOOT * least:
            (gains, powers, factors), pace = best, pace / 2
            velocity, factor_velocity = 0 * gains, 0 * factors
            continue
        best, least = (gains, powers, factors), cost
        gradients = residual @ columns
        along = gradients[:, :n_sources] * conjugate
        # The noise's share keeps steps finite where the calibrators fade to nothing.
        curvature = curvatures(overlap, powers) + (cost / n_baselines + TINY)
        step = (along @ powers) * (_STEP / curvature)
        if amplitudes:
            step = _with_prior(step, gains, (0.5 * cost / n_baselines) / curvature)
        powers = allowed(powers + pace * (inverse @ (gains.conj() @ along).real), model.limits)
        moved = gains + pace * step + _MOMENTUM * velocity
        moved = moved if amplitudes else unit(moved) * held
        velocity, gains = moved - gains, moved
        if factors.shape[1]:
            factor_step = _factor_step(factors, gradients[:, n_sources:], weights)
            factor_velocity = pace * factor_step + _MOMENTUM * factor_velocity
            factors = factors + factor_velocity
        if steps > 2 and energy(velocity) < (pace * tolerance) ** 2 * n_antennas:
            return Model(vectors, gains, powers, factors, model.limits), steps
    return Model(vectors, *best, model.limits), _MOST_STEPS
