"""Turning factors, which are mixtures, into named sources and a remainder."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.bearings import brightest_direction, refine_directions, wave_matches
from lofarfa.sky.frames import steering

_LEAST_MATCH = 0.3
_LEAST_UP = 0.09  # 5°: lower down the dipoles are deaf, and what matches is a transmitter
_MIRROR_LEAST_UP = 0.26  # 15°


@dataclass(frozen=True, eq=False)
class Component:
    """One rotated factor.

    Attributes
    ----------
    name : of a catalogue source, or "" if it is unidentified
    power : apparent, per antenna, in the units of the data
    enu : (3,) the fitted direction
    match : the share of a plane wave from there that lies in the factors, 0 to 1
    signature : (antenna,) its column of the rotated loadings
    """

    name: str
    power: float
    enu: NDArray[np.float64]
    match: float
    signature: NDArray[np.complex128]


def _threshold(n_antennas: int, n_factors: int) -> float:
    """Five standard deviations above the match of an arbitrary direction."""
    return max(_LEAST_MATCH, (n_factors + 5 * np.sqrt(n_factors)) / n_antennas)


def _complement(columns: NDArray) -> NDArray:
    return np.linalg.qr(columns, mode="complete")[0][:, columns.shape[1] :]


def name_factors(
    loadings: NDArray, enu_m: NDArray, frequency_hz: float, candidates: dict[str, NDArray]
) -> list[Component]:
    """Rotate calibrated (antenna, factor) loadings against candidates, given as east-north-up directions.

    Returns one component per factor: the named ones first, each group by falling power.
    """
    n_antennas, n_factors = loadings.shape
    if n_factors == 0:
        return []
    basis, triangle = np.linalg.qr(loadings)
    names = [name for name, enu in candidates.items() if enu[2] > _LEAST_UP]
    known = np.array([candidates[name] for name in names]).reshape(-1, 3)
    coefficients = basis.conj().T @ steering(enu_m, frequency_hz, known) / np.sqrt(n_antennas)

    # Each name uses up one dimension, so that two candidates within a beam do not share one factor.
    chosen: list[int] = []
    while len(chosen) < min(n_factors, len(names)):
        matches = (np.abs(coefficients) ** 2).sum(axis=0)
        best = int(matches.argmax())
        if matches[best] < _threshold(n_antennas, n_factors):
            break
        chosen.append(best)
        taken = coefficients[:, [best]] / np.sqrt(matches[best])
        coefficients = coefficients - taken @ (taken.conj().T @ coefficients)

    named, remainder = [], loadings
    if chosen:
        fitted = refine_directions(basis, enu_m, frequency_hz, known[chosen])
        vectors = steering(enu_m, frequency_hz, fitted)
        mixing = np.linalg.lstsq(triangle, basis.conj().T @ vectors)[0]
        lengths = np.linalg.norm(mixing, axis=0)
        signatures = loadings @ (mixing / lengths)
        powers = np.abs((vectors.conj() * signatures).mean(axis=0)) ** 2
        named = [
            Component(names[index], float(power), enu, float(match), signature)
            for index, power, enu, match, signature in zip(
                chosen, powers, fitted, wave_matches(basis, vectors), signatures.T, strict=True
            )
        ]
        remainder = loadings @ _complement(mixing)
    left, values, _ = np.linalg.svd(remainder, full_matrices=False)
    unnamed = [
        Component(
            "",
            float(value**2 / n_antennas),
            *brightest_direction(vector, enu_m, frequency_hz),
            vector * value,
        )
        for vector, value in zip(left.T, values, strict=True)
    ]
    return sorted(named, key=lambda component: -component.power) + unnamed


def handedness(loadings: NDArray, enu_m: NDArray, frequency_hz: float, candidates: dict[str, NDArray]) -> int:
    """+1 if bright sources are where they should be, −1 if they are mirrored through the zenith, else 0."""
    high = np.array([enu for enu in candidates.values() if enu[2] > _MIRROR_LEAST_UP])
    if not (len(high) and loadings.shape[1]):
        return 0
    basis, vectors = np.linalg.qr(loadings)[0], steering(enu_m, frequency_hz, high)
    right, mirrored = wave_matches(basis, vectors), wave_matches(basis, vectors.conj())
    threshold = _threshold(*loadings.shape)
    if ((right > threshold) & (right > 2 * mirrored)).any():
        return 1
    return -int(((mirrored > threshold) & (mirrored > 2 * right)).any())
