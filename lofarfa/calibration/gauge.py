"""The phase that all gains of a polarisation share, which the sky does not show."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import power


def phases_of(values: NDArray) -> NDArray[np.complex128]:
    """Unit phasors, and zero for what is NaN or zero."""
    sizes = np.abs(values)
    known = sizes > 0
    return np.where(known, values, 0) * (1 / np.where(known, sizes, 1))


def wrapped(angles: NDArray) -> NDArray[np.float64]:
    """Between −π and π."""
    return (angles + np.pi) % (2 * np.pi) - np.pi


def common_phase(values: NDArray) -> NDArray[np.complex128]:
    """The phasor that most of the last axis has, whatever the outliers; 1 if all are NaN."""
    phases = phases_of(values)
    centre = phases_of(phases.sum(axis=-1, keepdims=True))
    for _ in range(3):
        centre = phases_of((phases * (1 / (0.1 + power(phases - centre)))).sum(axis=-1, keepdims=True))
    return np.where(centre == 0, 1, centre)


def relative_phases(values: NDArray) -> NDArray[np.float64]:
    """In radians, against the phase that most of the last axis has."""
    return np.angle(values * common_phase(values).conj())


def aligned(gains: NDArray, template: NDArray) -> NDArray:
    """(..., antenna) gains, turned to agree best with a template."""
    return gains * common_phase(template * gains.conj())


def referenced(gains: NDArray, reference: int, previous: NDArray | None = None) -> NDArray:
    """(..., feed, antenna) gains with zero phase at the reference antenna, wherever that has a gain.

    With `previous` gains, the second feed instead keeps their phase against the first.
    """
    tied = np.zeros((*gains.shape[:-2], 1, 1), bool)
    if previous is not None:
        tied = np.isfinite(gains * previous).any(axis=-1, keepdims=True).all(axis=-2, keepdims=True)
        gains = np.where(tied, aligned(gains, previous), gains)
    turn = phases_of(gains[..., [reference]]).conj()
    turn = np.where(tied, turn[..., :1, :], turn)
    return gains * np.where(turn == 0, 1, turn)
