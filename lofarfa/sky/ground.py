"""Waves from places on the ground."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.frames import SPEED_OF_LIGHT, turns_to_phasors


def ground_response(enu_m: NDArray, frequency_hz: float, points_m: NDArray) -> NDArray[np.complex64]:
    """(point, antenna) conjugate phases of waves from (point, 2) places in the plane of the antennas."""
    plane = np.linalg.lstsq(np.column_stack([enu_m[:, :2], np.ones(len(enu_m))]), enu_m[:, 2])[0]
    points = np.column_stack([points_m, points_m @ plane[:2] + plane[2]])
    squares = (points**2).sum(axis=1)[:, None] + (enu_m**2).sum(axis=1) - 2 * points @ enu_m.T
    return turns_to_phasors(np.sqrt(squares.clip(0)) * (frequency_hz / SPEED_OF_LIGHT))


@lru_cache(maxsize=2)
def ground_grid(positions: bytes, frequency_hz: float) -> tuple[NDArray, NDArray]:
    """Places close enough together that a wave from anywhere on the ground resembles one of theirs.

    Takes the bytes of (antenna, 3) positions, and gives (place, 2) with their `ground_response`.
    """
    enu_m = np.frombuffer(positions).reshape(-1, 3)
    centre, wavelength_m = enu_m[:, :2].mean(axis=0), SPEED_OF_LIGHT / frequency_hz
    radius_m = np.linalg.norm(enu_m[:, :2] - centre, axis=1).max()
    waves = min(radius_m / wavelength_m, 30)
    axis = np.linspace(-1.2, 1.2, int(7 * waves) + 8)
    inside = (axis + 1j * axis[:, None]).ravel()
    rings = np.linspace(0, 1 / 1.2, int(2.5 * waves) + 4)[1:]
    outside = np.exp(2j * np.pi * np.linspace(0, 1, int(22 * waves) + 16, endpoint=False)) / rings[:, None]
    places = radius_m * np.concatenate([inside[np.abs(inside) < 1.2], outside.ravel()])
    points_m = centre + np.column_stack([places.real, places.imag])
    return points_m, ground_response(enu_m, frequency_hz, points_m)
