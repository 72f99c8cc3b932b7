"""The sources of a unit: its factors by name, and the photometry of those and of the requested positions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import orthogonal, power
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.imaging.naming import NamedFactor, name_stack
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block
from lofarfa.sky.block_fit import MatrixFit, feed_loadings, fitted_baselines
from lofarfa.sky.flux_scale import BRIGHT_SOURCES, source_beams
from lofarfa.sky.mirror import handedness
from lofarfa.sky.photometry import SAME_LOBE, Photometry, measure_sources, without_diffuse
from lofarfa.sky.stokes import Beam, feed_beam

_STRONG = 2.0  # a factor's power over a baseline's noise, above which its sidelobes outweigh a flux's error


@dataclass(frozen=True, eq=False)
class Factor:
    """One rotated factor of one hand. Its signature is that of `_signature`.

    `apparent` (4,) is what the photometry finds toward an unidentified plane wave.
    """

    time: int
    channel: int
    feed: int
    component: NamedFactor
    apparent: NDArray[np.float64] | None = None


@dataclass(frozen=True, eq=False)
class UnitSources:
    """In the data's units.

    Attributes
    ----------
    sources : those measured: any bright ones, then the requested ones
    directions : (time, source, 3) ICRS
    photometry, beam : with the axes (time, channel, source); None if there are no sources
    votes : how many more fits show the sky the right way round than mirrored
    """

    sources: tuple[catalogue.Source, ...]
    directions: NDArray[np.float64]
    photometry: Photometry | None
    beam: Beam | None
    factors: list[Factor]
    votes: int


def measured_sources(tracks: bool, settings: ImageSettings) -> tuple[catalogue.Source, ...]:
    """The bright sources are outside the field of an array that tracks."""
    return tuple(
        dict.fromkeys((*(() if tracks else BRIGHT_SOURCES), *catalogue.find_sources(settings.light_curve)))
    )


def find_sources(
    block: Block, fits: Sequence[MatrixFit], feed_mueller: NDArray | None, settings: ImageSettings
) -> UnitSources:
    """Name the factors of a block's good fits. Then measure the sources, beside the factors that are none."""
    sources = measured_sources(block.tracks, settings)
    directions = (
        catalogue.directions(block.times_s, sources) if sources else np.empty((len(block.times_s), 0, 3))
    )
    factors, votes = _name(block, fits, directions)
    if not (sources and fits):
        return UnitSources(sources, directions, None, None, factors, votes)
    usable, others = fitted_baselines(block, fits), _other_signatures(block, factors)
    if settings.sky_model and feed_mueller is None:
        block = without_diffuse(block, diffuse_sky(settings.sky_model), usable)
    photometry = measure_sources(block, directions, usable=usable, others=others)
    shape = photometry.apparent.shape[:3]
    beam = source_beams(block, directions) if feed_mueller is None else feed_beam(feed_mueller, shape)
    factors = [_measured(block, factor, directions, others, photometry) for factor in factors]
    return UnitSources(sources, directions, photometry, beam, factors, votes)


class _Hand(NamedTuple):
    """One feed of a fit, with the loadings of the antennas that it `used`."""

    matrix: MatrixFit
    feed: int
    used: NDArray[np.bool_]
    loadings: NDArray


def _hands(block: Block, matrix: MatrixFit) -> Iterator[_Hand]:
    """An unpolarised source is two joint factors, but one in each feed."""
    for feed, loadings in feed_loadings(block, matrix).items():
        if matrix.is_joint:
            loadings = orthogonal(loadings)
            loadings = loadings[:, power(loadings).sum(axis=0) > matrix.least_power]
        yield _Hand(matrix, feed, used := np.asarray(loadings.any(axis=1)), loadings[used])


def _name(block: Block, fits: Sequence[MatrixFit], directions: NDArray) -> tuple[list[Factor], int]:
    hands = [hand for matrix in fits for hand in _hands(block, matrix)]
    all_components, votes = _unnamed(hands) if block.tracks else _named(block, hands, directions)
    factors = []
    for (matrix, feed, used, _), components in zip(hands, all_components, strict=True):
        time, channel, _ = matrix.place
        scatter = 0 if all(component.name for component in components) else _scatter(block, matrix, feed)
        for component in components:
            signature = _signature(block, channel, component, used, scatter)
            factors.append(Factor(time, channel, feed, replace(component, signature=signature)))
    return factors, votes


def _unnamed(hands: Sequence[_Hand]) -> tuple[list[list[NamedFactor]], int]:
    nowhere = np.full(3, np.nan)
    return [
        [NamedFactor("", float(power(one).mean()), nowhere, np.nan, one, False) for one in hand.loadings.T]
        for hand in hands
    ], 0


def _named(block: Block, hands: Sequence[_Hand], directions: NDArray) -> tuple[list[list[NamedFactor]], int]:
    """Each hand's components, and the sum of the votes. Hands that are alike are named together."""
    names = [source.name for source in catalogue.SOURCES]
    known = directions[:, : len(names)] @ block.array.icrs_to_enu(block.times_s).mT
    groups: dict[Any, list[int]] = defaultdict(list)
    for number, hand in enumerate(hands):
        groups[hand.matrix.place[1], hand.used.tobytes(), hand.loadings.shape].append(number)
    found: dict[int, list[NamedFactor]] = {}
    votes = 0
    for (channel, *_), numbers in groups.items():
        scene = block.array.enu_m[hands[numbers[0]].used], block.frequencies_hz[channel]
        loadings = np.array([hands[number].loadings for number in numbers])
        own = known[[hands[number].matrix.place[0] for number in numbers]]
        found.update(zip(numbers, name_stack(loadings, *scene, names, own), strict=True))
        for one, enu in zip(loadings, own, strict=True):
            votes += handedness(one, *scene, dict(zip(names, enu, strict=True)))
    return [found[number] for number in range(len(hands))], votes


def _scatter(block: Block, matrix: MatrixFit, feed: int) -> float:
    """The r.m.s. of what a fit leaves on one feed's unmasked baselines."""
    time, channel, hand = matrix.place
    loadings, own = feed_loadings(block, matrix)[feed], slice(len(block.array))
    if matrix.is_joint:
        hand, own = feed, slice(feed * len(block.array), (feed + 1) * len(block.array))
    residual = block.covariance[time, channel, hand] - loadings @ loadings.conj().T
    return float(np.sqrt(power(residual[matrix.fitted[own, own]].astype(complex)).mean()))


def _signature(block: Block, channel: int, component: NamedFactor, used: NDArray, scatter: float) -> NDArray:
    """What stands for a factor in the photometry: (antenna,) at unit mean power, or empty for nothing.

    The signature of a weak factor is partly noise: it would take flux from sources and hide their errors.
    """
    if not component.name and component.power > _STRONG * scatter:
        signature = np.zeros(len(used), np.complex64)
        signature[used] = component.signature / np.sqrt(component.power)
        return signature
    if not component.name and component.is_plane_wave:
        return frames.steering(block.array.enu_m, block.frequencies_hz[channel], component.enu[None])[:, 0]
    return np.empty(0, np.complex64)


def _other_signatures(block: Block, factors: Sequence[Factor]) -> NDArray[np.complex64]:
    """(time, channel, antenna, other) of the factors that have one, padded with zeros."""
    counts, placed = np.zeros(block.covariance.shape[:2], int), []
    for factor in (factor for factor in factors if len(factor.component.signature)):
        placed.append((factor, counts[factor.time, factor.channel]))
        counts[factor.time, factor.channel] += 1
    others = np.zeros((*counts.shape, len(block.array), counts.max()), np.complex64)
    for factor, column in placed:
        others[factor.time, factor.channel, :, column] = factor.component.signature
    return others


def _measured(
    block: Block, factor: Factor, directions: NDArray, others: NDArray, photometry: Photometry
) -> Factor:
    """An unidentified plane wave gets the flux of the requested position that it is at, or else its own."""
    component, place = factor.component, (factor.time, factor.channel)
    if component.name or not component.is_plane_wave:
        return factor
    own = component.enu @ block.array.icrs_to_enu(block.times_s[factor.time])
    wavefronts = block.steering(*place, np.vstack([own, directions[factor.time]]))
    shares = power(component.signature.conj() @ wavefronts[:, 1:]) / len(wavefronts) ** 2
    if shares.max() > SAME_LOBE:
        is_requested = shares.argmax() >= len(BRIGHT_SOURCES)
        return replace(factor, apparent=photometry.apparent[place][shares.argmax()] if is_requested else None)
    shares = power(wavefronts[:, 0].conj() @ others[place]) / len(wavefronts) ** 2
    fitted = np.isfinite(photometry.others[place]).any(axis=1)
    return replace(factor, apparent=shares[fitted] @ photometry.others[place][fitted])
