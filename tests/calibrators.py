"""Steps of calibration on a bare block, which the verbs take as parts of larger ones."""

import numpy as np

from lofarfa.sky import catalogue
from lofarfa.sky.flux_scale import BRIGHT_SOURCES, calibrator_samples, source_beams
from lofarfa.sky.photometry import measure_sources


def measure_calibrators(block):
    """The `CALIBRATOR_SAMPLE`s of an averaged, calibrated block."""
    directions = catalogue.directions(block.times_s, BRIGHT_SOURCES)
    return calibrator_samples(block, measure_sources(block, directions), source_beams(block, directions))


def without_xy_phase(block, found):
    """The block beside gains that also take out a (subband,) phase, wherever that is known."""
    turns = np.exp(-1j * np.where(found.known, found.phase, 0)).repeat(block.channels_per_subband)
    gains = np.stack([np.ones_like(turns), turns], axis=-1)[..., None]
    return block.with_gains(gains if block.gains is None else block.gains * gains)
