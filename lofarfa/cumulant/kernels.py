"""Compiled inner loops. Import this module where it is used: Numba is slow to load."""

from collections.abc import Callable

import numpy as np
from numba import njit

ANGLE_TOLERANCE = 1e-12


def _compiled(*, fastmath: bool) -> Callable[[Callable], Callable]:
    def compile_function(function: Callable) -> Callable:
        try:
            return njit(cache=True, nogil=True, fastmath=fastmath)(function)
        except RuntimeError:  # neither the installation nor the home folder can hold a cache
            return njit(nogil=True, fastmath=fastmath)(function)

    return compile_function


@_compiled(fastmath=True)
def pack_outer_products(real: np.ndarray, imaginary: np.ndarray, out: np.ndarray) -> None:
    """Fill column n of `out` (D, N) with h(x xᴴ) of sample n. Real data have no rows in `imaginary`."""
    size, length = real.shape
    n_pairs = size * (size - 1) // 2
    root = np.sqrt(2.0)
    pair = size
    for i in range(size):
        for j in range(i, size):
            target, weight = (out[i], 1.0) if i == j else (out[pair], root)
            a, c = real[i], real[j]
            if len(imaginary) == 0:
                for n in range(length):
                    target[n] = weight * a[n] * c[n]
            else:
                b, d = imaginary[i], imaginary[j]
                for n in range(length):
                    target[n] = weight * (a[n] * c[n] + b[n] * d[n])
                if i != j:
                    target = out[pair + n_pairs]
                    for n in range(length):
                        target[n] = root * (b[n] * c[n] - a[n] * d[n])
            pair += i != j


@_compiled(fastmath=True)
def moment_to_cumulant(
    fourth: np.ndarray,
    covariance: np.ndarray,
    pseudo: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Turn the lower triangle of Ê[z zᵀ] into all of K, in place, by taking off its Gaussian part."""
    size = len(rows)
    mean = np.array([(weights[p] * covariance[rows[p], columns[p]]).real for p in range(size)])
    for p in range(size):
        i, j = rows[p], columns[p]
        for q in range(p + 1):
            k, m = rows[q], columns[q]
            direct = covariance[i, k] * covariance[m, j] + pseudo[i, m] * np.conj(pseudo[j, k])
            crossed = covariance[i, m] * covariance[k, j] + pseudo[i, k] * np.conj(pseudo[j, m])
            paired = weights[p] * (np.conj(weights[q]) * direct + weights[q] * crossed)
            fourth[p, q] -= mean[p] * mean[q] + paired.real / 2
    for tile in range(0, size, 16):
        for q in range(tile, size):
            for p in range(tile, min(tile + 16, q)):
                fourth[p, q] = fourth[q, p]


@_compiled(fastmath=False)
def minor_gram(inner: np.ndarray, traces: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """G = PᴴP over the pairs (`first`, `second`), from g_st and traces[s,u,v,t] = Re tr(H_s H_u H_t H_v)."""
    size = len(first)
    weights = np.where(first == second, 2.0, np.sqrt(8.0))
    gram = np.empty((size, size))
    for a in range(size):
        s, t = first[a], second[a]
        for b in range(size):
            u, v = first[b], second[b]
            products = inner[s, u] * inner[t, v] + inner[s, v] * inner[t, u]
            gram[a, b] = weights[a] * weights[b] * (products - 2 * traces[s, u, v, t])
    return gram


@_compiled(fastmath=True)
def _mix(left: np.ndarray, right: np.ndarray, cosine: float, upper: float, lower: float) -> None:
    """(left, right) ← (left, right) [cosine, upper; lower, cosine]."""
    for k in range(len(left)):
        left[k], right[k] = cosine * left[k] + lower * right[k], upper * left[k] + cosine * right[k]


@_compiled(fastmath=False)
def sweep(stack: np.ndarray, signs: np.ndarray, diagonalise: bool, n_sweeps: int) -> tuple[np.ndarray, bool]:
    """Jacobi sweeps over the symmetric matrices stack[:, :, k], in place: W ← VᵀWV.

    They empty the off-diagonals or, without `diagonalise`, the diagonals. A pair of unlike `signs` takes
    a hyperbolic rotation. Returns V and whether the last sweep left it unchanged.
    """
    size = len(stack)
    transposed = np.eye(size)
    for _ in range(n_sweeps):
        largest = 0.0
        for p in range(size):
            for q in range(p + 1, size):
                like = signs[p] * signs[q]
                alpha = beta = gamma = 0.0
                for k in range(stack.shape[2]):
                    d, o = stack[p, p, k] - like * stack[q, q, k], 2 * stack[p, q, k]
                    alpha, beta, gamma = alpha + d * d, beta + d * o, gamma + o * o
                if alpha + gamma == 0:
                    continue
                if like > 0:
                    sense = 1.0 if diagonalise else -1.0
                    angle = np.arctan2(2 * sense * beta, sense * (alpha - gamma)) / 4
                    cosine, upper, lower = np.cos(angle), -np.sin(angle), np.sin(angle)
                else:
                    angle = np.arctanh(min(max(-2 * beta / (alpha + gamma), -0.99), 0.99)) / 4
                    cosine, upper, lower = np.cosh(angle), np.sinh(angle), np.sinh(angle)
                largest = max(largest, abs(angle))
                _mix(stack[p].reshape(-1), stack[q].reshape(-1), cosine, upper, lower)
                for r in range(size):
                    _mix(stack[r, p], stack[r, q], cosine, upper, lower)
                _mix(transposed[p], transposed[q], cosine, upper, lower)
        if largest < ANGLE_TOLERANCE:
            return transposed.T, True
    return transposed.T, False
