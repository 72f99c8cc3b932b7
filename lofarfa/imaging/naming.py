"""Turning factors, which are mixtures, into named sources and a remainder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.rotation import rotate_out
from lofarfa.factor.stacks import adjoint, power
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


def _choose(bases: NDArray, vectors: NDArray) -> NDArray[np.intp]:
    """Which (fit, antenna, candidate) plane waves lie in orthonormal bases: the best first, and then −1.

    Each uses up one dimension, so that two candidates within a beam do not share one factor.
    """
    count, n_antennas, n_factors = bases.shape
    coefficients, least = adjoint(bases) @ vectors / np.sqrt(n_antennas), least_match(n_antennas, n_factors)
    chosen, each = np.full((count, min(coefficients.shape[1:])), -1), np.arange(count)
    for step in chosen.T:
        matches = power(coefficients).sum(axis=1)
        best, match = matches.argmax(axis=1), matches.max(axis=1)
        step[:] = np.where(match >= least, best, -1)
        taken = (coefficients[each, :, best] / np.sqrt(np.maximum(match, least))[:, None])[..., None]
        coefficients = coefficients - taken @ (adjoint(taken) @ coefficients) * (step >= 0)[:, None, None]
    return chosen


def name_factors(
    loadings: NDArray, enu_m: NDArray, frequency_hz: float, candidates: dict[str, NDArray]
) -> list[NamedFactor]:
    """Rotate calibrated (antenna, factor) loadings against candidates, given as east-north-up directions.

    Returns one component per factor: the named ones first, each group by falling power.
    """
    known = np.reshape(list(candidates.values()), (1, -1, 3))
    return name_stack(loadings[None], enu_m, frequency_hz, list(candidates), known)[0]


def name_stack(
    loadings: NDArray, enu_m: NDArray, frequency_hz: float, names: Sequence[str], known: NDArray
) -> list[list[NamedFactor]]:
    """`name_factors` of (fit, antenna, factor) loadings, with (fit, candidate, 3) directions."""
    found: list[list[NamedFactor]] = [[] for _ in loadings]
    if loadings.shape[-1] == 0:
        return found
    bases = np.linalg.qr(loadings)[0]
    chosen = _choose(bases, steering(enu_m, frequency_hz, known) * (known[:, None, :, 2] > _LOWEST_SOURCE))
    counts = (chosen >= 0).sum(axis=1)
    for count in set(counts.tolist()):
        alike = np.flatnonzero(counts == count)
        numbers = chosen[alike, :count]
        starts = known[alike[:, None], numbers].reshape(-1, 3)
        waves = nearest_plane_waves(bases[alike.repeat(count)], enu_m, frequency_hz, starts) if count else []
        fitted = np.reshape([wave.enu for wave in waves], (len(alike), count, 3))
        rotation = rotate_out(loadings[alike], steering(enu_m, frequency_hz, fitted))
        for fit, sources, directions, (columns, powers, matches, _, rest) in zip(
            alike, numbers, fitted, zip(*rotation, strict=True), strict=True
        ):
            found[fit] = [
                NamedFactor(
                    names[sources[k]], float(powers[k]), directions[k], float(matches[k]), columns[:, k]
                )
                for k in np.argsort(-powers)
            ] + [_unidentified(signature, enu_m, frequency_hz) for signature in rest.T]
    return found


def _unidentified(signature: NDArray, enu_m: NDArray, frequency_hz: float) -> NamedFactor:
    wave = best_plane_wave(signature, enu_m, frequency_hz)
    return NamedFactor(
        "",
        float(power(signature).mean()),
        wave.enu,
        wave.match,
        signature,
        wave.found and wave.match > _MOSTLY,
    )
