"""Locate: a near-field map of the emitters that one array has heard."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lofarfa.rfi.linking import DetectionGroup
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.wavefront import ground_map

_FARTHEST = 6  # array widths; an emitter beyond is shown by an arrow


def map_emitters(
    array: AntennaArray, emitters: Sequence[DetectionGroup], extent_m: float | None, size: int
) -> tuple[NDArray, NDArray]:
    """The best match of each (north, east) place to any emitter's phases, and the places' axis in metres."""
    width_m = array.baseline_range_m[1]
    reaches_m = [np.abs(wave.position_m[0]).max() for e in emitters if (wave := e.wave) and wave.is_near]
    reaches_m = [width_m, *(reach for reach in reaches_m if reach < _FARTHEST * width_m)]
    extent_m = extent_m or 1.3 * max(reaches_m)
    axis_m, values = np.linspace(-extent_m, extent_m, size), np.zeros((size, size))
    for emitter in emitters:
        if (seen := emitter.clearest).calibrated is not None:
            values = np.maximum(values, ground_map(seen.calibrated, array, seen.frequency_hz, axis_m))
    return values, axis_m
