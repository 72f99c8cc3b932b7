"""How much of the sky an array images, and how much bandwidth one covariance may span."""

import itertools

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.frames import SPEED_OF_LIGHT

_MOST_SMEARING_TURNS = 0.2  # across a subband, on the longest baseline, at the image's edge
_MOST_FRACTIONAL_WIDTH = 0.01
_BLOCK_ELEMENTS = 2**21  # of one integration of one polarisation


def sees_whole_sky(array: AntennaArray, frequency_hz: float) -> bool:
    """False for dishes and beamformed stations, which are imaged around their phase centre."""
    wavelength_m = SPEED_OF_LIGHT / frequency_hz
    shortest_m, longest_m = array.baseline_range_m
    diameter_m = min(array.diameter_m, shortest_m)  # some writers give a dipole the size of its station
    return diameter_m < min(6.0, 4 * wavelength_m) and longest_m < 1000 * wavelength_m


def beam_width(array: AntennaArray, frequency_hz: float) -> float:
    """About the width of an element's main lobe, in direction cosines: at most 1."""
    return min(1.0, 1.2 * SPEED_OF_LIGHT / frequency_hz / max(array.diameter_m, 1e-3))


def split_window(array: AntennaArray, frequencies_hz: NDArray, width_hz: float) -> list[tuple[range, int]]:
    """Cut a spectral window into ranges of channels, each with its number of channels per subband.

    A subband is narrow enough for a source to keep one signature across it, and bridges no gap.
    """
    middle_hz = float(frequencies_hz.mean())
    reach = 1.0 if sees_whole_sky(array, middle_hz) else beam_width(array, middle_hz) / 2
    widest_hz = min(
        _MOST_SMEARING_TURNS * SPEED_OF_LIGHT / (array.baseline_range_m[1] * reach),
        _MOST_FRACTIONAL_WIDTH * middle_hz,
    )
    gaps = np.flatnonzero(np.abs(np.diff(frequencies_hz)) > 1.5 * width_hz) + 1
    edges = [0, *gaps.tolist(), len(frequencies_hz)]
    parts = []
    for start, stop in itertools.pairwise(edges):
        n_subbands = -(-(stop - start) // max(1, int(widest_hz / width_hz)))
        count = -(-(stop - start) // n_subbands)
        step = count * max(1, min(32, _BLOCK_ELEMENTS // (count * len(array) ** 2)))
        whole = stop - (stop - start) % count
        parts += [(range(first, min(first + step, whole)), count) for first in range(start, whole, step)]
        if whole < stop:
            parts.append((range(whole, stop), stop - whole))
    return parts
