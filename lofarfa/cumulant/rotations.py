"""The step in which FOOBI and FOOBI-2 differ: finding Q that makes each Σ_s Q_sr H_s rank one."""

from dataclasses import dataclass

import numpy as np

from lofarfa.cumulant.hermitian import Coordinates

MAX_STEPS = 200
N_STARTS = 10
_OPENING_SWEEPS = 20


@dataclass(frozen=True)
class JointRotation:
    """Q of shape (R, R); whether its search converged; whether no other Q does as well."""

    matrix: np.ndarray
    converged: bool = True
    unique: bool = True


def by_diagonalisation(eigenmatrices: np.ndarray, signs: np.ndarray) -> JointRotation:
    """FOOBI, for (R, J, J) eigenmatrices H and the signs Σ of their eigenvalues.

    The 2 × 2 minors Φ(X, X) vanish exactly when X has rank one. The R symmetric matrices W that come
    closest to Σ_st W_st Φ(H_s, H_t) = 0 are Q D Qᵀ with D diagonal, so diagonalising them jointly gives Q.
    They are the lowest eigenvectors of the Gram matrix of the Φ(H_s, H_t), which needs only traces.
    """
    from scipy.linalg import eigh

    from lofarfa.cumulant.kernels import minor_gram, sweep

    count = len(signs)
    flat = eigenmatrices.reshape(count, -1).view(float)
    products = (eigenmatrices[:, None] @ eigenmatrices).reshape(count**2, -1).view(float)
    first, second = np.triu_indices(count)
    gram = minor_gram(flat @ flat.T, (products @ products.T).reshape((count,) * 4), first, second)
    # Each Φ(H_s, H_t) scales with both eigenvalues; the least of those sets what counts as zero.
    diagonal = gram.diagonal()
    zero = max(1e-14 * diagonal.max(), 1e-10 * diagonal.min())
    values, vectors = eigh(gram.T, subset_by_index=(0, count), overwrite_a=True, check_finite=False)
    stack = np.empty((count, count, count))
    weights = np.where(first == second, 1, np.sqrt(2))
    stack[first, second] = stack[second, first] = vectors[:, :count] / weights[:, None]
    rotation, converged = sweep(stack, signs, True, MAX_STEPS)
    return JointRotation(signs[:, None] * rotation * signs, converged, bool(values[count] > zero))


def by_off_diagonalisation(eigenmatrices: np.ndarray, signs: np.ndarray) -> JointRotation:
    """FOOBI-2, for (R, J, J) eigenmatrices H whose eigenvalues share one sign.

    Ψ(X, Y) = XY + YX − tr(X) Y − tr(Y) X has Ψ(X, X) = 0 exactly when X has rank one. With
    M_k[s, t] = h(Ψ(H_s, H_t))_k, the orthogonal Q minimises Σ_kr (Qᵀ M_k Q)_rr². That has local minima,
    so the best of several starts is kept.
    """
    from lofarfa.cumulant.kernels import sweep

    count, size = eigenmatrices.shape[:2]
    traces = np.einsum("sii->s", eigenmatrices).real
    half = eigenmatrices[:, None] @ eigenmatrices - traces[:, None, None, None] * eigenmatrices
    stack = Coordinates(size, np.iscomplexobj(half)).pack(half + half.swapaxes(0, 1))
    stack /= np.linalg.norm(stack) or 1
    random = np.random.default_rng(0)
    found = []
    for attempt in range(N_STARTS):
        start = np.linalg.qr(random.standard_normal((count, count)))[0] if attempt else np.eye(count)
        swept = sweep(_rotated(stack, start), np.abs(signs), False, _OPENING_SWEEPS)[0]
        found.append(_descend(stack, start @ swept))
        if found[-1][0] < 1e-28:  # Exact: the stack has unit norm.
            break
    return min(found, key=lambda pair: pair[0])[1]


def _rotated(stack: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Qᵀ M_k Q of every stack[:, :, k]."""
    return rotation.T @ (rotation.T @ stack.reshape(len(stack), -1)).reshape(stack.shape)


def _descend(stack: np.ndarray, rotation: np.ndarray) -> tuple[float, JointRotation]:
    """Levenberg–Marquardt on the diagonals of Qᵀ M_k Q, over one angle per pair. Returns the cost and Q."""
    from lofarfa.cumulant.kernels import ANGLE_TOLERANCE

    count = len(stack)
    identity, each = np.eye(count), np.arange(count)
    first, second = np.triu_indices(count, 1)
    pair = np.zeros((count, count), int)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    slots = (pair[:, :, None] * len(first) + pair[:, None, :]).ravel()
    sense = 2.0 * np.sign(each - each[:, None])[:, :, None]
    current = _rotated(stack, rotation)
    cost, damping, converged = np.sum(current[each, each] ** 2), 1e-3, False
    for _ in range(MAX_STEPS):
        # Diagonal element r moves only with the angles of the pairs that include r.
        slopes = sense * current
        blocks = slopes @ slopes.swapaxes(1, 2)
        normal = np.bincount(slots, blocks.ravel(), len(first) ** 2).reshape(len(first), -1)
        gradient = np.bincount(pair.ravel(), (slopes @ current[each, each, :, None]).ravel())
        ridge = damping * (normal.diagonal().mean() or 1) * np.eye(len(first))
        step = -np.linalg.solve(normal + ridge, gradient)
        # Done when the step, or what it could gain, is lost in rounding.
        if converged := bool(np.abs(step).max() < ANGLE_TOLERANCE or -gradient @ step < 1e-13 * cost):
            break
        skew = np.zeros((count, count))
        skew[second, first], skew[first, second] = step / 2, -step / 2
        trial = rotation @ np.linalg.solve(identity - skew, identity + skew)
        moved = _rotated(stack, trial)
        if (trial_cost := np.sum(moved[each, each] ** 2)) < cost:
            rotation, current, cost, damping = trial, moved, trial_cost, max(damping / 5, 1e-14)
        else:
            damping *= 5
    curvatures = np.linalg.eigvalsh(normal)
    return float(cost), JointRotation(rotation, converged, bool(curvatures[0] > 1e-13 * curvatures[-1]))
