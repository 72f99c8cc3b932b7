"""FOOBI as the paper writes it, sharing no code with the package: a reference for tests and timing."""

from itertools import combinations, combinations_with_replacement

import numpy as np


def literal_cumulant(samples):
    x = samples - samples.mean(axis=1, keepdims=True)
    covariance, pseudo = x @ x.conj().T / x.shape[1], x @ x.T / x.shape[1]
    return (
        np.einsum("in,jn,kn,ln->ijkl", x, x.conj(), x.conj(), x) / x.shape[1]
        - np.einsum("ij,kl->ijkl", covariance, covariance.conj())
        - np.einsum("ik,jl->ijkl", covariance, covariance.conj())
        - np.einsum("il,jk->ijkl", pseudo, pseudo.conj())
    )


def phi(x, y):
    both = np.multiply.outer(x, y.conj()) + np.multiply.outer(y, x.conj())
    return both - both.transpose(0, 2, 1, 3)


def literal_foobi(tensor, n_sources):
    """The mixing matrix, through the explicit J⁴ × R(R+1)/2 matrix P and its SVD. One sign of kurtosis."""
    size = len(tensor)
    values, vectors = np.linalg.eigh(tensor.reshape(size**2, size**2))
    eigenmatrices = []
    for index in np.argsort(-np.abs(values))[:n_sources]:
        matrix = vectors[:, index].reshape(size, size)  # Hermitian, but for a phase
        eigenmatrices.append(matrix * np.sqrt(abs(values[index]) / np.trace(matrix @ matrix)))

    pairs = list(combinations_with_replacement(range(n_sources), 2))
    weights = [1 if s == t else np.sqrt(2) for s, t in pairs]
    p = np.array(
        [
            w * phi(eigenmatrices[s], eigenmatrices[t]).ravel()
            for (s, t), w in zip(pairs, weights, strict=True)
        ]
    ).T
    kernel = np.linalg.svd(p, full_matrices=False)[2][-n_sources:]
    kernel = (kernel / np.sqrt(np.sum(kernel**2, axis=1, keepdims=True) + 0j)).real  # real, but for a phase
    stack = np.zeros((n_sources,) * 3)
    for (s, t), w, column in zip(pairs, weights, kernel.T, strict=True):
        stack[:, s, t] = stack[:, t, s] = column / w

    columns = []
    for matrix in np.tensordot(joint_diagonaliser(stack).T, eigenmatrices, 1):
        columns.append(np.linalg.svd(matrix)[0][:, 0])
    return np.transpose(columns)


def joint_diagonaliser(stack):
    """Cardoso and Souloumiac's Jacobi method: each angle from the top eigenvector of a 2 × 2 matrix."""
    result = np.eye(stack.shape[1])
    for _ in range(200):
        largest = 0
        for p, q in combinations(range(len(result)), 2):
            parts = np.array([stack[:, p, p] - stack[:, q, q], 2 * stack[:, p, q]])
            x, y = np.linalg.eigh(parts @ parts.T)[1][:, 1]
            angle = np.arctan2(y * np.copysign(1, x), abs(x)) / 2
            rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            stack[:, :, [p, q]] = stack[:, :, [p, q]] @ rotation
            stack[:, [p, q]] = rotation.T @ stack[:, [p, q]]
            result[:, [p, q]] = result[:, [p, q]] @ rotation
            largest = max(largest, abs(angle))
        if largest < 1e-12:
            break
    return result
