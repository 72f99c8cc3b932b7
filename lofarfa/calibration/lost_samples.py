"""Filling in a few lost samples from their neighbours in the uv plane.

To lose 1% of the samples moves the gains by a tenth of their errors, as it takes away the confusion on those
baselines. In a filled array, baselines that differ by under a wavelength share about half of that confusion,
and kriging brings it back. Thermal noise is not shared, and stays lost.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.fit import GainModel
from lofarfa.calibration.matrices import WhitenedMatrices, row_sums
from lofarfa.calibration.quality import Quality
from lofarfa.calibration.stefcal import unit
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import power

_NEIGHBOURS = 12
_CONFUSION_WIDTH = 0.35  # the r.m.s. direction cosine of the squared element beam
_MOST_SHARED = 0.85  # of the residual's variance: coupling makes each baseline's sky its own
_LEAST_MOVE = np.radians(0.15)  # that is worth the work
_MOST_LOST = 0.03  # of the samples
_MOST_DISTANCES = 2**22  # from lost samples to the others. Larger arrays have gains that hardly move


def _kriged(wanted: NDArray, places: NDArray, values: NDArray) -> NDArray[np.complex128]:
    """At (lost,) places u + iv, from values at others. Those show how much of them is shared."""
    near = np.argpartition(np.abs(wanted[:, None] - places), _NEIGHBOURS)[:, :_NEIGHBOURS]
    points, values = np.concatenate([wanted[:, None], places[near]], axis=1), values[near]
    shapes = np.exp(-2 * (np.pi * _CONFUSION_WIDTH) ** 2 * power(points[..., None] - points[:, None]))
    between = shapes[:, 1:, 1:] - np.eye(_NEIGHBOURS)
    alike = np.vdot(values, np.matvec(between, values)).real
    shared = np.clip(
        alike / ((between**2).sum() * power(values).mean() + np.finfo(float).tiny), 0, _MOST_SHARED
    )
    weights = np.linalg.solve(shared * between + np.eye(_NEIGHBOURS), shared * shapes[:, 1:, :1])[..., 0]
    return np.vecdot(weights, values)


def refilled(
    matrices: WhitenedMatrices, fit: GainModel, quality: Quality, masks: NDArray
) -> tuple[WhitenedMatrices, NDArray[np.bool_]]:
    """Those matrices whose gains a few lost samples may have moved, with these filled in. Also says which."""
    pairs = quality.sound[:, :, None] & quality.sound[:, None] & ~masks
    lost = pairs & (fit.weights == 0)
    n_lost, n_all = (row_sums(chosen).sum(axis=1, dtype=float) for chosen in (lost, pairs))
    moves = median(quality.errors, axis=1) * np.sqrt(n_lost / n_all.clip(1))
    wanted = (moves > _LEAST_MOVE) & (n_lost < _MOST_LOST * n_all) & (n_lost * n_all < 2 * _MOST_DISTANCES)
    if not wanted.any():
        return matrices, wanted
    part, own, lost = matrices[wanted], fit[wanted], lost[wanted]
    # The model itself, since a wild sample leaves nothing of it in the residual's precision.
    models = -own.refreshed(replace(part, data=np.zeros_like(part.data))).residual
    data = part.data.copy()
    for number, (kept, phases) in enumerate(zip(pairs[wanted] & ~lost, unit(own.gains), strict=True)):
        plane = (part.sky.positions[number, :, :2] @ [1, 1j]).astype(np.complex64)
        uv, turns, gaps = plane[:, None] - plane, np.outer(phases, phases.conj()), np.triu(lost[number])
        confusion = _kriged(uv[gaps], uv[kept], (own.residual[number] * turns.conj())[kept])
        data[number][gaps] = values = models[number][gaps] + confusion * turns[gaps]
        data[number].T[gaps] = values.conj()
    fitted, suspect = np.maximum(part.fitted, lost), part.suspect & ~lost
    return replace(part, data=data, fitted=fitted, suspect=suspect), wanted
