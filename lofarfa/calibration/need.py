"""Whether a unit needs gains from the sky: the one rule of `image`, `map` and `search`.

Most formats do not say whether they are calibrated. Such data are left as they are if the known sky shows in
them. If it does not, they get gains only if a trial solution recognises the sky, and proves that they were
out of phase.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.gauge import phases_of
from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import adjoint, power
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block
from lofarfa.sky.flux_scale import PRIMARY_CALIBRATORS
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.mask import DEFAULT_WAVELENGTHS, baseline_wavelengths
from lofarfa.sky.predict import predict_diffuse

#: A source shows while the antennas' phases leave it half its power, which errors of 48° r.m.s. do.
_LEAST_COHERENCE = 0.5
_FALSE_TRACE = 1e-3  # the chance that random phases pass for a trace of a source
#: How far through its times and subbands a unit is sampled: the middle first, then nearer the ends.
SHARES = (0.5, 0.1, 0.9)
_INTERFERERS = 3  # that are looked past. Behind more, it takes the trial to see the sky


class Need(Enum):
    """What is known of a unit's need for gains."""

    NONE = auto()  # it shows the sky, or is to be left as it is
    DECLARED = auto()  # by its format, or by the user
    FOUND = auto()  # it passes for calibrated, but shows the sky only with gains
    UNKNOWN = auto()  # it shows no sky that is known, with or without them

    @property
    def solves(self) -> bool:
        return self in (Need.DECLARED, Need.FOUND)


def need_of(
    incoming: Block,
    samples: Iterable[Block],
    wanted: bool | None,
    wavelengths: float | None = None,
    diffuse: DiffuseSky = GALAXY,
) -> Need:
    """`samples` are single intervals of the unit, with any gains taken out. `wanted` is --calibrate."""
    if wanted is not None:
        return Need.DECLARED if wanted else Need.NONE
    if not incoming.calibrated and incoming.gains is None:
        return Need.DECLARED
    if incoming.tracks:
        return Need.NONE
    hidden = []
    for sample in samples:
        if channels := _spread(sample.n_samples[0]):
            if _shows_sky(sample, channels[0], diffuse):
                return Need.NONE
            hidden.append(_subbands(sample, channels))
    for sample in hidden:
        if (coherence := _gain_coherence(sample, wavelengths, diffuse)) is not None:
            return Need.NONE if coherence > _LEAST_COHERENCE else Need.FOUND
    return Need.UNKNOWN


def needs_of(
    incoming: Iterable[Block],
    averaged: Iterable[Block],
    wanted: bool | None,
    wavelengths: float | None = None,
    diffuse: DiffuseSky = GALAXY,
) -> list[Need]:
    """`need_of` each unit, by some intervals of its averaged block."""
    pairs = zip(incoming, averaged, strict=True)
    return [need_of(given, _intervals(block), wanted, wavelengths, diffuse) for given, block in pairs]


def _intervals(block: Block) -> Iterator[Block]:
    for time in _spread(block.n_samples.sum(axis=1)):
        yield block.at(slice(time, time + 1)).parallel_hands()


def _spread(filled: NDArray) -> list[int]:
    """The places at the `SHARES` of those that hold data, each once."""
    places = np.flatnonzero(filled).tolist()
    return list(dict.fromkeys(places[int(share * len(places))] for share in SHARES if places))


def _subbands(sample: Block, channels: list[int]) -> Block:
    return replace(
        sample,
        covariance=sample.covariance[:, channels],
        weights=np.broadcast_to(sample.weights, sample.covariance.shape)[:, channels],
        n_samples=sample.n_samples[:, channels],
        frequencies_hz=sample.frequencies_hz[channels],
        outliers=None,
    )


def _coherence(values: NDArray) -> NDArray[np.float64]:
    """The share of its power that a source keeps under the phases of (..., antenna) values; NaN of none."""
    phases = phases_of(values)
    with np.errstate(invalid="ignore"):
        return power(phases.sum(axis=-1)) / np.count_nonzero(phases, axis=-1) ** 2


@np.errstate(invalid="ignore", over="ignore")
def _shows_sky(sample: Block, channel: int, diffuse: DiffuseSky) -> bool:
    """Whether the antennas are in phase, in one subband, toward a bright source or else the Galaxy.

    The Galaxy is for data in which the bright sources are down, or have been subtracted.
    Each antenna's phase is that of its baselines' sum, once the model's phases are taken out of them.
    """
    array, time_s = sample.array, float(sample.times_s[0])
    hz, data = float(sample.frequencies_hz[channel]), sample.covariance[0, channel]
    data = np.where(np.isfinite(data), data, 0)
    lengths, enu = baseline_wavelengths(array.enu_m, hz), catalogue.directions_enu(array, time_s)
    long, up = lengths > min(DEFAULT_WAVELENGTHS, lengths.mean()), enu[:, 2] > 0
    wavefronts = frames.steering(array.enu_m, hz, enu[up]).astype(data.dtype)
    rests, primary = [], np.array([source in PRIMARY_CALIBRATORS for source in catalogue.SOURCES])[up]
    has_trace = False
    for rest in _without_interferers(data):
        sources = median(_coherence((wavefronts.conj() * ((rest * long) @ wavefronts)).mT))
        if (sources > _LEAST_COHERENCE).any():
            return True
        has_trace |= bool((sources[primary] * len(array) > -np.log(_FALSE_TRACE)).any())
        rests.append(rest)
    galaxy = predict_diffuse(
        array, time_s, hz, diffuse, polarisations=sample.polarisations, wavelengths=DEFAULT_WAVELENGTHS
    )
    sums = np.vecdot((phases_of(galaxy) * (lengths > 0)).astype(data.dtype), rests)
    # Neighbours have like cables, so their baselines flatter raw data. But Cas A and Cyg A leave a trace in
    # those, and then the Galaxy may lose only half as much.
    least = (1 + _LEAST_COHERENCE) / 2 if has_trace else _LEAST_COHERENCE
    return bool((median(_coherence(sums), axis=-1) > least).any())


def _without_interferers(matrices: NDArray) -> Iterator[NDArray]:
    """As they are, and then without their strongest factors, one more each time."""
    yield matrices
    if size := np.abs(matrices).max():
        matrices = matrices / size
        for _ in range(_INTERFERERS):
            values, vectors, _ = leading_eigenpairs(matrices)
            yield (matrices := matrices - (vectors * values[..., None, :]) @ adjoint(vectors))


def _gain_coherence(sample: Block, wavelengths: float | None, diffuse: DiffuseSky) -> float | None:
    """Of the gains that the sky gives. None if most solutions do not recognise it."""
    from lofarfa.calibration.blocks import solve
    from lofarfa.calibration.records import succeeded, usable_gains

    found = solve(sample, wavelengths, None, diffuse)
    if 2 * succeeded(found.records).sum() < max(1, len(found.rows)):
        return None
    return float(median(_coherence(usable_gains(found.records)).ravel()))


def need_notes(needs: Counter[Need]) -> list[str]:
    """From the needs of a run's units."""
    if not (count := needs[Need.FOUND]):
        return []
    where = f" in {count} of {needs.total()} units" * (count < needs.total())
    cure = "--no-calibrate takes them as they are"
    if unknown := needs[Need.UNKNOWN]:
        cure = f"{unknown} showed no known sky and may be raw too, so give --calibrate if all are"
    return [f"the data were out of phase{where}, so they were calibrated on the sky: {cure}"]
