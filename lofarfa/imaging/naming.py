"""Turning factors, which are mixtures, into named sources and a remainder."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.rotation import rotate_out
from lofarfa.sky.frames import steering
from lofarfa.sky.mirror import least_match
from lofarfa.sky.wavefront import best_plane_wave, nearest_plane_waves

_MOSTLY = 0.5  # of its power is in the plane wave, if a factor is to have a position
_LOWEST_SOURCE = np.sin(np.radians(5))  # lower down the dipoles hardly see the sky, and transmitters stand


@dataclass(frozen=True, eq=False)
class NamedFactor:
    """One rotated factor.

    Attributes
    ----------
    name : of a catalogue source, or "" if it is unidentified
    power : apparent, per antenna, in the units of the data
    enu : (3,) the fitted direction
    match : the share of a plane wave from there that lies in the factors, 0 to 1
    signature : (antenna,) its column of the rotated loadings
    is_plane_wave : False if `enu` is only the best of poor matches, and no position on the sky
    """

    name: str
    power: float
    enu: NDArray[np.float64]
    match: float
    signature: NDArray[np.complexfloating]
    is_plane_wave: bool = True


def _choose(basis: NDArray, vectors: NDArray) -> list[int]:
    """Which (antenna, candidate) plane waves lie in an orthonormal basis, the best first.

    Each uses up one dimension, so that two candidates within a beam do not share one factor.
    """
    coefficients, least = basis.conj().T @ vectors / np.sqrt(len(basis)), least_match(*basis.shape)
    chosen: list[int] = []
    while len(chosen) < min(coefficients.shape):
        matches = (np.abs(coefficients) ** 2).sum(axis=0)
        if matches[best := int(matches.argmax())] < least:
            break
        chosen.append(best)
        taken = coefficients[:, [best]] / np.sqrt(matches[best])
        coefficients = coefficients - taken @ (taken.conj().T @ coefficients)
    return chosen


def name_factors(
    loadings: NDArray, enu_m: NDArray, frequency_hz: float, candidates: dict[str, NDArray]
) -> list[NamedFactor]:
    """Rotate calibrated (antenna, factor) loadings against candidates, given as east-north-up directions.

    Returns one component per factor: the named ones first, each group by falling power.
    """
    if loadings.shape[1] == 0:
        return []
    basis = np.linalg.qr(loadings)[0]
    names = [name for name, enu in candidates.items() if enu[2] > _LOWEST_SOURCE]
    known = np.array([candidates[name] for name in names]).reshape(-1, 3)
    chosen = _choose(basis, steering(enu_m, frequency_hz, known))
    waves = nearest_plane_waves(basis, enu_m, frequency_hz, known[chosen]) if chosen else []
    fitted = np.reshape([wave.enu for wave in waves], (-1, 3))
    rotation = rotate_out(loadings, steering(enu_m, frequency_hz, fitted))
    named = [
        NamedFactor(names[index], float(power), enu, float(match), signature)
        for index, power, enu, match, signature in zip(
            chosen, rotation.powers, fitted, rotation.matches, rotation.columns.T, strict=True
        )
    ]
    named.sort(key=lambda component: -component.power)
    return named + [_unidentified(signature, enu_m, frequency_hz) for signature in rotation.rest.T]


def _unidentified(signature: NDArray, enu_m: NDArray, frequency_hz: float) -> NamedFactor:
    wave = best_plane_wave(signature, enu_m, frequency_hz)
    power = float(np.mean(np.abs(signature) ** 2))
    return NamedFactor("", power, wave.enu, wave.match, signature, wave.found and wave.match > _MOSTLY)
