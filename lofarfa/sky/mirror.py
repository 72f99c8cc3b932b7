"""The test for conjugated data, which mirror the sky through the zenith.

Each fit scores how well the known sky shows in its data, and in their conjugate, and votes. A run is refused
if the votes for a mirror outnumber the others by more than chance allows.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.sky.frames import steering

_LOWEST_SOURCE = np.sin(np.radians(15))  # lower down, a transmitter on the horizon can pass for a source
_LEAST_MATCH = 0.3  # a source keeps this share of its power under phase errors of 60° r.m.s.
_SIGMAS = 5.0
_FALSE_VOTES = 0.1  # the most that interference brings about, per fit
_BURST_VOTES = 2  # one burst of interference votes in both polarisations


def vote(score: ArrayLike, mirrored_score: ArrayLike, threshold: float, margin: float = 2.0) -> int:
    """+1 for the true sky, −1 for a mirrored one, 0 for neither, from the scores of one or more sources.

    A score counts if it passes the threshold and `margin` times its rival. One for the true sky settles it.
    """
    right, mirrored = np.asarray(score), np.asarray(mirrored_score)
    if (right > np.maximum(threshold, margin * mirrored)).any():
        return 1
    return -int((mirrored > np.maximum(threshold, margin * right)).any())


def least_match(n_antennas: int, n_factors: int) -> float:
    """The share of a source's plane wave that factors must hold: far more than of an arbitrary one."""
    return max(_LEAST_MATCH, (n_factors + _SIGMAS * np.sqrt(n_factors)) / n_antennas)


def handedness(loadings: NDArray, enu_m: NDArray, frequency_hz: float, sources: dict[str, NDArray]) -> int:
    """The vote of calibrated (antenna, factor) loadings, given the east-north-up directions of sources."""
    high = np.array([enu for enu in sources.values() if enu[2] > _LOWEST_SOURCE])
    n_antennas, n_factors = loadings.shape
    if not (len(high) and n_factors):
        return 0
    basis, vectors = np.linalg.qr(loadings)[0], steering(enu_m, frequency_hz, high)
    right, mirrored = (np.abs(basis.conj().T @ np.stack([vectors, vectors.conj()])) ** 2).sum(axis=1)
    return vote(right, mirrored, least_match(n_antennas, n_factors) * n_antennas)


def mirror_message(name: str, conjugated: bool) -> str:
    cure = "drop --conjugate" if conjugated else "its data are conjugated, so add --conjugate"
    return f"{name} shows a mirrored sky, with the bright sources opposite their places: {cure}"


@dataclass
class MirrorVotes:
    """The votes of a run, by input."""

    sums: Counter[str] = field(default_factory=Counter)
    abstentions: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, votes: int, abstentions: int = 0) -> None:
        """Count the sum of some fits' votes, and the fits that recognised no sky at all."""
        self.sums[name] += votes
        self.abstentions[name] += abstentions

    def refuse_mirrored(self, conjugated: bool) -> None:
        """Raise an InputError for the first input that is mirrored. `conjugated` is --conjugate."""
        allowed = _BURST_VOTES if self.sums.total() > 0 else 0
        for name, votes in self.sums.items():
            if -votes > allowed + _FALSE_VOTES * self.abstentions[name]:
                raise InputError(mirror_message(name, conjugated))
