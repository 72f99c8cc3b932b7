"""Dishes and beamformed stations: their field stands still in the data, and the ground turns."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import Cells, fit_excess
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.bandwidth import beam_width
from lofarfa.sky.imager import baseline_uvw, baseline_values
from lofarfa.sky.nufft import visibilities_to_image

_LEAST_TURNING = 0.002  # the variance of a baseline's fringe
_MOST_MISFIT = 0.3
_LEAST_EXPLAINED = 0.6  # of all that varies
_MOST_PIXELS = 768


def ground_fixed_factors(cells: Cells, turns: NDArray) -> NDArray[np.complex64]:
    """(input, factor) F of R_n = S + (z_n ⊙ F)(z_n ⊙ F)ᴴ, for one cell per time and (cell, input) turns z.

    S is free, so nothing that the array tracks can get into F. There are no factors unless they account for
    most of what varies, which a source far from the field, with fringe rates of its own, does not allow.
    """
    share = (cells.n_samples / cells.n_samples.sum()).astype(np.float32)
    fringes = (turns[:, :, None] * turns[:, None].conj()).astype(np.complex64) * cells.present
    everything = np.ones(len(cells))
    fringes = Cells(fringes, cells.present, cells.n_samples)
    moving, changes = (part.minus(part.mean(everything)).values for part in (fringes, cells))
    turning = np.tensordot(share, np.abs(moving) ** 2, 1)
    none = np.zeros((len(turning), 0), np.complex64)
    if (typical := turning.mean()) < _LEAST_TURNING:
        return none
    along = np.tensordot(share.astype(np.complex64), changes * moving.conj(), 1)
    turns_enough = (turning > 0.03 * typical).astype(np.float32)
    along *= turns_enough / np.where(turns_enough, turning, 1)
    ground = Cells(along[None], turns_enough[None], cells.n_samples.sum()[None])
    fit = fit_excess(ground, 0.02 * ground.rms())
    loadings = fit.loadings[0]
    explained = (turning * np.abs(loadings @ loadings.conj().T) ** 2).sum()
    noise = (np.abs(np.diff(changes, axis=0)) ** 2).sum(axis=(1, 2)).mean() / 2
    varying = max(share @ (np.abs(changes) ** 2).sum(axis=(1, 2)) - noise, noise)
    good = fit.rms[0] < _MOST_MISFIT * ground.rms()[0] and explained > _LEAST_EXPLAINED * varying
    return loadings if good else none


def field_match(
    signature: NDArray, array: AntennaArray, time_s: float, frequency_hz: float, centre: NDArray
) -> float:
    """How well the phases of an (antenna,) signature match any plane wave from within the beam, 0 to 1.

    A field with more pixels than can be searched gives NaN.
    """
    uvw = baseline_uvw(array.icrs_m(time_s) @ frames.tangent_axes(centre).T, frequency_hz)
    width = min(2 * beam_width(array, frequency_hz), 1.4)
    size = 16 * int(width * 6 * np.abs(uvw[:2]).max() / 16 + 2)
    if size > _MOST_PIXELS:
        return np.nan
    phases = np.sign(signature)
    values = baseline_values(np.outer(phases, phases.conj()))
    image = visibilities_to_image(uvw, values[None] / np.abs(values).sum(), size, width / size, phased=True)
    return float(np.nanmax(image))
