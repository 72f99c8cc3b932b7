"""Cleaning a block: take RFI, and any sources that are named, out of it, and keep the rest.

`clean` passes each subband through `clean_subband`, which is the whole method.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import widened
from lofarfa.rfi import flags, report, tracking
from lofarfa.rfi.background import Background, sources_up
from lofarfa.rfi.bursts import (
    fit_channels,
    fit_intervals,
    fit_regions,
    separate_bursts,
    steady_columns,
    varying_components,
)
from lofarfa.rfi.classes import classify_components
from lofarfa.rfi.components import Component
from lofarfa.rfi.gains import find_gains
from lofarfa.rfi.given import given_columns
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.masts import Peak, find_peaks
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.reference import find_reference, steady_factors
from lofarfa.rfi.requests import remove_on_request
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.screen import Screening, screen
from lofarfa.rfi.signatures import any_polarisation
from lofarfa.rfi.steady import separate_steady
from lofarfa.rfi.subband import (
    Region,
    Subband,
    autocorrelations,
    describe_subband,
    split_subbands,
    whiten,
    with_spectra,
)
from lofarfa.rfi.subtraction import component_terms, gather
from lofarfa.settings.common import FitSettings
from lofarfa.sky import frames
from lofarfa.sky.averaging import STEADY_SKY_S, block_intervals
from lofarfa.sky.block import Block, concatenate
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.model_visibilities import BeforeAndAfter, ModelVisibilities, joined
from lofarfa.sky.spectra import joined_in_time


@dataclass(frozen=True, eq=False)
class Cleaning:
    """`change` is in the units of the raw data. `worst` is the snapshot that lost the most."""

    change: ModelVisibilities
    detections: list[Detection] = field(default_factory=list)
    fits: list[dict[str, Any]] = field(default_factory=list)
    worst: BeforeAndAfter | None = None


class Preview(NamedTuple):
    peaks: list[Peak]  # from which `find_masts` picks the masts
    gains: NDArray  # (feed, antenna) of the raw data; NaN if they are unknown


def without_rfi(block: Block, diffuse: DiffuseSky = GALAXY) -> Block:
    """The block as `subtract` leaves it by default."""
    return clean(block, Policy(diffuse=diffuse), FitSettings()).change.applied(block)


def clean(block: Block, policy: Policy, settings: FitSettings) -> Cleaning:
    """Work out what to take from a block's raw data. Gains beside them are used if the sky confirms them."""
    if np.ptp(block.times_s) > STEADY_SKY_S:  # RFI is sought against a sky that stands still
        spans = pairwise(block_intervals(block, STEADY_SKY_S))
        return _joined([clean(block.at(slice(*span)), policy, settings) for span in spans], axis=0)
    block, count, parts = with_spectra(block), len(block.times_s), []
    nearby = [other for other in map(with_spectra, block.nearby) if _layout(other) == _layout(block)]
    whole = concatenate([block, *nearby])
    if nearby and block.spectra:
        whole = replace(
            whole, spectra=joined_in_time([one.spectra for one in (block, *nearby) if one.spectra])
        )
    for number, own in enumerate(split_subbands(whole)):
        given = [] if block.gains is None else [block.gains[count // 2, number]]
        given += [] if policy.gains is None else [policy.gains[number]]
        parts.append(clean_subband(own, given, policy, settings))
    found = _joined(parts, axis=1)
    borrowed_s = {time_s for other in nearby for time_s in other.times_s.tolist()}
    borrowed = {frames.iso_time(time_s) for time_s in borrowed_s}
    return Cleaning(
        found.change.until(count),
        [seen for seen in found.detections if seen.time_s not in borrowed_s],
        [row for row in found.fits if row["time"] not in borrowed],
        found.worst,
    )


def _layout(block: Block) -> Hashable:
    return block.covariance.shape[1:], block.spectra and block.spectra.layout


def _joined(parts: Sequence[Cleaning], axis: int) -> Cleaning:
    """Those of neighbouring times, for axis 0, or subbands, as one."""
    return Cleaning(
        joined([part.change for part in parts], axis),
        [seen for part in parts for seen in part.detections],
        [row for part in parts for row in part.fits],
        max((part.worst for part in parts if part.worst), key=lambda snapshot: snapshot.loss, default=None),
    )


def clean_subband(
    block: Block,
    given_gains: Sequence[NDArray],
    policy: Policy,
    settings: FitSettings,
    faults: tuple[str, ...] = ("samples", "inputs"),
) -> Cleaning:
    """Screen, whiten, find the steady reference, fit factors, measure features, classify, and subtract.

    If there are `faults` of a kind that is still sought, it starts again without them.
    """
    n_times, n_channels = (block.spectra or block).n_samples.shape
    nothing = ModelVisibilities.nothing(n_times, n_channels, len(block.array))
    if (subband := describe_subband(block, settings)) is None:
        return Cleaning(nothing)

    def again_without(found: ModelVisibilities, sought: tuple[str, ...]) -> Cleaning:
        rest = clean_subband(found.applied(block), given_gains, policy, settings, sought)
        return replace(rest, change=rest.change.with_flags_of(flags.passing(found)))

    faults = faults if policy.interference else ()

    # Screen: from here on, the channels of an integration that are alike count as one matrix.
    screening = screen(subband)
    if "samples" in faults and len(corrupt := flags.corrupt_samples(subband, screening)):
        return again_without(replace(nothing, flagged_samples=corrupt), ("inputs",))

    # Whiten, and find the steady reference, its bright factors and the gains.
    background, means, rows = _find_background(subband, screening, given_gains, policy, settings)
    subband = background.subband

    # Fit the factors of whatever differs from the reference, and share all factors out among components.
    given = given_columns(subband, policy)
    known = [Component(any_polarisation(one[:, None], subband.n_feeds), kind="signature") for one in given.T]
    components = separate_steady(background, known, with_galaxy=policy.everything)
    varying = varying_components(background, components)
    fits = fit_regions(background, screening.regions, means, varying)
    if "inputs" in faults and len(jumped := flags.jumped_inputs(background, fits)):
        return again_without(replace(nothing, flagged_inputs=jumped), ())
    fits += fit_channels(background, screening.integrations, fits)
    if policy.average_s:
        fits += fit_intervals(background, screening.integrations, means, fits, policy.average_s)
    separate_bursts(background, components, fits)

    # Measure their features, and classify them.
    classes = classify_components(
        background, [component for component in components if component.parts], varying, policy
    )
    removed = [component for component, found in classes.items() if policy.removes(found.kind)]
    bursts = [c for c, found in classes.items() if policy.bursts and not policy.protects(found.kind)]

    # Subtract those that are RFI, and then what the user has asked for.
    terms = component_terms(background, list(classes), fits, varying, removed, bursts)
    with_sky = {part.fit for component in classes if component not in removed for part in component.parts}
    ruined = flags.ruined_matrices(background, fits, with_sky) & policy.interference
    usable = (subband.n_samples > 0) & ~ruined
    kept = [component for component in classes if component not in removed]
    background = replace(background, steady=steady_columns(subband, list(classes)))
    more, of_sources = remove_on_request(
        background, Region(*np.nonzero(usable)), terms, given, kept, policy, means
    )
    left, right = (
        np.concatenate([widened(first, policy.n_named_terms), rest], axis=-1) if policy.remove else rest
        for first, rest in zip(gather(subband, of_sources), gather(subband, terms + more.terms), strict=True)
    )
    return Cleaning(
        _in_data_units(subband, left, right, ruined),
        report.detections(background, classes, removed, bursts) + more.detections,
        rows + report.fit_rows(subband, fits, ruined) + more.fits,
        report.worst_snapshot(background, left, right, usable) if policy.draws else None,
    )


def preview_subbands(block: Block, policy: Policy, settings: FitSettings) -> list[Preview]:
    """What one snapshot of each subband tells the rest of the run."""
    previews = []
    for own in split_subbands(with_spectra(block)):
        preview = Preview([], np.full((2, len(block.array)), np.nan, complex))
        if subband := describe_subband(own, settings):
            given = [] if own.gains is None else [own.gains[0, 0]]
            background = _find_background(subband, screen(subband), given, policy, settings)[0]
            preview.peaks.extend(find_peaks(background, separate_steady(background, [])))
            if background.gains.confirmed:
                gains = background.gains.values * background.subband.scale
                preview.gains[subband.feeds] = gains.reshape(subband.n_feeds, -1)
        previews.append(preview)
    return previews


def _find_background(
    subband: Subband,
    screening: Screening,
    given_gains: Sequence[NDArray],
    policy: Policy,
    settings: FitSettings,
) -> tuple[Background, Samples, list[dict[str, Any]]]:
    """Also returns the regions' whitened means, and the rows of fits.ecsv."""
    block, integrations, ordinary = subband.block, screening.integrations, slice(len(screening.integrations))
    subband = whiten(subband, integrations, screening.products[ordinary], screening.bandpass)
    means = subband.means(screening.regions, screening.products)
    times_s = block.times_s[[region.times[0] for region in integrations]]
    ground = tracking.ground_factors(subband, means[ordinary], times_s)
    autos = autocorrelations(subband, screening.products[ordinary]) / subband.scale**2
    reference = find_reference(subband, means[ordinary], autos, times_s, ground)
    steady, rows = steady_factors(subband, reference, settings)
    gains = find_gains(subband, reference, steady, given_gains, policy.diffuse, precise=policy.precise)
    sources = sources_up(block.array, reference.time_s, reference.frequency_hz, policy.protect)
    sources = tracking.sources_in_beam(block, reference.time_s, sources)
    turning = dict(zip(times_s.tolist(), ground, strict=True))
    return Background(subband, reference, steady, gains, sources, policy.diffuse, turning), means, rows


def _in_data_units(subband: Subband, left: NDArray, right: NDArray, flagged: NDArray) -> ModelVisibilities:
    """Of whitened (time, channel, input, term) factors."""
    count, n_terms = len(subband.block.array), left.shape[-1]
    scale = (np.sqrt(subband.bandpass)[:, None] * subband.scale)[..., None].astype(np.float32)
    sides = np.zeros((2, *flagged.shape, 2, count, n_terms), np.complex64)
    for side, values in zip(sides, (left, right), strict=True):
        side[:, :, subband.feeds] = (values * scale).reshape(*flagged.shape, subband.n_feeds, count, n_terms)
    return ModelVisibilities(sides[0], sides[1], flagged)
