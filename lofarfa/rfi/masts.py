"""Masts: emitters that stay in their place while the sky turns, found in a sample of the whole run.

One snapshot cannot tell a faint transmitter from a source. Snapshots that are hours apart can.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import comb

import numpy as np
from numpy.typing import NDArray

from lofarfa.rfi.background import Background
from lofarfa.rfi.components import Component, Part, RegionFactors
from lofarfa.rfi.faint_sky import fit_faint_sky
from lofarfa.rfi.signatures import by_feed
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.wavefront import Wavefront

_MOST_EPOCHS = 12
_LEAST_GAP_S = 600.0  # the sky turns by 2.5°
#: The chance that the peaks of a subband give a mast where there is none.
FALSE_MAST = 0.01
_SIGMAS = 3.0
_FADING = 4.0  # a mast's power changes by up to this factor


@dataclass(frozen=True, eq=False)
class Peak:
    """A steady wave that is no named source, and its power over the noise.

    Another of its place lies within `reach`, in direction cosines. One that is found to recur is a mast.
    """

    time_s: float
    frequency_hz: float
    wave: Wavefront
    power: float
    reach: float

    def is_at(self, wave: Wavefront) -> bool:
        return bool(np.hypot(*(wave.parameters - self.wave.parameters)[:2]) < self.reach)


def choose_epochs(times_s: NDArray) -> NDArray[np.intp]:
    """The places, among rising times, of the snapshots to compare. None if the sky hardly turns."""
    gap_s, places = max(_LEAST_GAP_S, np.ptp(times_s) / _MOST_EPOCHS), [0]
    if len(times_s) <= _MOST_EPOCHS:
        gap_s = _LEAST_GAP_S
    while (place := int(np.searchsorted(times_s, times_s[places[-1]] + gap_s))) < len(times_s):
        places.append(place)
    return np.array(places * (len(places) > 1), np.intp)


def find_peaks(background: Background, components: Sequence[Component]) -> list[Peak]:
    """Among the reference's components, and in the image of what they leave."""
    subband, reference = background.subband, background.reference
    parts = [component.steady for component in components if component.steady]
    loadings = np.hstack([background.steady[:, :0], *(part.columns for part in parts)])
    found = fit_faint_sky(background, loadings).peaks if background.gains.confirmed else []
    for component in components:
        if (part := component.steady) and part.wave and part.wave.found and not component.named:
            found.append((part.wave, subband.over_noise(part.columns)))
    return [
        Peak(reference.time_s, reference.frequency_hz, wave, power, reach)
        for wave, power in found
        for reach in [
            np.clip(_SIGMAS * np.sqrt(wave.direction_variance), background.beam / 8, background.beam / 3)
        ]
        if power > 0
    ]


def find_masts(array: AntennaArray, epochs: Sequence[Sequence[Peak]]) -> list[Peak]:
    """Of one subband's peaks in each epoch, those that recur in their place more often than chance allows."""
    peaks = sorted((peak for epoch in epochs for peak in epoch), key=lambda peak: -peak.power)
    masts: list[Peak] = []
    to_enu = {peak.time_s: array.icrs_to_enu(peak.time_s) for peak in peaks}
    for rank, peak in enumerate(peaks, 1):
        if any(mast.is_at(peak.wave) for mast in masts):
            continue
        seen = [peak]
        for other in (other for other in peaks[rank:] if peak.is_at(other.wave)):
            # A source that could have been there at both times shows nothing.
            on_sky = np.array([peak.wave.enu @ to_enu[one.time_s] for one in seen]) @ to_enu[other.time_s].T
            if (np.linalg.norm(on_sky - peak.wave.enu, axis=1) > 3 * peak.reach).all():
                seen.append(other)
        rivals = sum(other.power >= seen[-1].power for other in peaks)
        chance = min(rivals / len(epochs) * peak.reach**2, 1)
        if (
            len(seen) > 1
            and rivals * comb(len(epochs) - 1, len(seen) - 1) * chance ** (len(seen) - 1) < FALSE_MAST
        ):
            masts.append(peak)
    return masts


def is_mast(masts: Sequence[Peak], wave: Wavefront | None, power: float) -> bool:
    """Whether a wave comes from a mast's place, and is no brighter than that can be."""
    return wave is not None and any(mast.is_at(wave) and power < _FADING * mast.power for mast in masts)


def remains(
    background: Background, waves: Sequence[tuple[Wavefront, float]], explained: NDArray
) -> Iterator[Component | None]:
    """What the reference holds of each known wave beyond the (input, n) factors that are `explained`.

    Only the coherency is fitted, and so this reaches far below the rank test. Each wave comes with the power
    that it is known to have; what is much brighter is something else.
    """
    subband, reference = background.subband, background.reference
    rest = reference.matrix.minus(background.fitted_galaxy).without(explained).on(subband.long)
    for wave, known_power in waves:
        wavefront = np.tile(wave.signature(background.array, reference.frequency_hz), subband.n_feeds)
        signatures = by_feed((background.gains.values * wavefront)[:, None], subband.n_feeds)
        (coherency,), (seen,) = rest.amounts(signatures)
        values, vectors = np.linalg.eigh(coherency)
        error = rest.rms()[0] / np.sqrt(seen.max())
        columns = (signatures @ vectors * np.sqrt(values.clip(0)))[:, values > _SIGMAS * error][:, ::-1]
        if not (columns.size and subband.over_noise(columns) < _FADING * known_power):
            yield None
            continue
        rest = rest.without(columns)
        leftover = float(error * np.linalg.norm(signatures, axis=0).max() ** 2)
        fit = RegionFactors(None, reference.time_s, reference.frequency_hz, columns, rest, leftover)
        yield Component(columns, [Part(fit, columns, wave)])
