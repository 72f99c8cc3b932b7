"""What stands on the horizon of a snapshot, where a transmitter cannot be told from the sky.

The beam is faint there, so the map would need a very bright source to explain it. It is left out instead.
"""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import robust_sigma
from lofarfa.mapping.compact import DETECTION_SNR
from lofarfa.mapping.operator import SnapshotOperator
from lofarfa.sky import frames

#: Sky that is never this high counts as unseen: the beam is under 5% there, and hardly known.
LOWEST_DEG = 10.0
_MOST_PEAKS = 4


def project_out_horizon(view: SnapshotOperator, fluxes: NDArray) -> None:
    """Free the flux and position of the significant peaks that a model leaves around the horizon."""
    if not view.weights.any():
        return
    misfit, count = view.misfit(fluxes), 8 * int(np.pi * view.subband.lengths.max() + 8)
    ring = frames.enu_direction(np.arange(count) * 360 / count, np.c_[[0, LOWEST_DEG]]).reshape(-1, 3)
    while len(view.horizon_enu) < _MOST_PEAKS:
        image = view.rough_image(ring, view.weighted(misfit)) / np.sqrt(view.weights.sum(dtype=float))
        if not image.max() > DETECTION_SNR * np.maximum(1, robust_sigma(image)):
            break
        view.add_horizon_peak(ring[image.argmax()])
