"""Comparing mixing matrices, whose columns have no order and no scale."""

import numpy as np


def match_columns(reference: np.ndarray, estimate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column of `reference`, the index of its partner in `estimate` and their relative distance.

    Partners maximise the sum of squared correlations. The distance is that left by the best complex
    scale, the sine of their angle. A column with no partner gets index −1 and distance 1.
    """
    from scipy.optimize import linear_sum_assignment

    reference, estimate = (columns / np.linalg.norm(columns, axis=0) for columns in (reference, estimate))
    overlap = reference.T @ estimate.conj()
    matched, partners = linear_sum_assignment(np.abs(overlap) ** 2, maximize=True)
    index, distance = np.full(len(overlap), -1), np.ones(len(overlap))
    index[matched] = partners
    fitted = estimate[:, partners] * overlap[matched, partners]
    distance[matched] = np.linalg.norm(reference[:, matched] - fitted, axis=0)
    return index, distance


def mixing_error(truth: np.ndarray, estimate: np.ndarray) -> float:
    """‖A − Â‖ / ‖A‖ (Frobenius) after the best order and complex scale of the columns of Â."""
    norms = np.linalg.norm(truth, axis=0)
    return float(np.linalg.norm(norms * match_columns(truth, estimate)[1]) / np.linalg.norm(norms))
