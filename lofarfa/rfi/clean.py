"""Cleaning a block: take RFI, and any sources that are named, out of it, and keep the rest.

`clean` passes each subband through `clean_subband`, which is the whole method.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from lofarfa.rfi.classify import Conditions, classify
from lofarfa.rfi.components import Component, Part
from lofarfa.rfi.features import measure
from lofarfa.rfi.gains import find_gains
from lofarfa.rfi.given import given_columns, remove_weak
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.named import Removal, remove_named
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.reference import find_reference, steady_factors
from lofarfa.rfi.screen import screen
from lofarfa.rfi.signatures import any_polarisation
from lofarfa.rfi.steady import separate_steady
from lofarfa.rfi.subband import (
    Region,
    Subband,
    autocorrelations,
    describe_subband,
    mean_products,
    split_subbands,
    whiten,
)
from lofarfa.rfi.subtraction import Term, component_terms, gather, projection_terms
from lofarfa.settings.common import FitSettings
from lofarfa.sky import frames
from lofarfa.sky.averaging import block_intervals
from lofarfa.sky.block import Block, concatenate
from lofarfa.sky.model_visibilities import ModelVisibilities, Snapshot, side_by_side


@dataclass(frozen=True, eq=False)
class Cleaning:
    """`change` is in the units of the raw data. `worst` is the snapshot that lost the most."""

    change: ModelVisibilities
    detections: list[Detection] = field(default_factory=list)
    fits: list[dict[str, Any]] = field(default_factory=list)
    worst: Snapshot | None = None


def without_rfi(block: Block) -> Block:
    """The block as `subtract` leaves it by default."""
    return clean(block, Policy(), FitSettings()).change.applied(block)


def clean(block: Block, policy: Policy, settings: FitSettings) -> Cleaning:
    """Work out what to take from a block's raw data. Gains beside them are used if the sky confirms them."""
    count, parts = len(block.times_s), []
    nearby = [other for other in block.nearby if other.covariance.shape[1:] == block.covariance.shape[1:]]
    for channels, own in split_subbands(concatenate([block, *nearby])):
        middle = (count // 2, (channels.start + channels.stop) // 2)
        parts.append(
            clean_subband(own, None if block.gains is None else block.gains[middle], policy, settings)
        )
    borrowed_s = {time_s for other in nearby for time_s in other.times_s.tolist()}
    borrowed = {frames.iso_time(time_s) for time_s in borrowed_s}
    snapshots = [part.worst for part in parts if part.worst]
    return Cleaning(
        side_by_side([part.change for part in parts]).until(count),
        [seen for part in parts for seen in part.detections if seen.time_s not in borrowed_s],
        [row for part in parts for row in part.fits if row["time"] not in borrowed],
        max(snapshots, key=lambda snapshot: snapshot.loss, default=None),
    )


def clean_subband(
    block: Block,
    given_gains: NDArray | None,
    policy: Policy,
    settings: FitSettings,
    faults: tuple[str, ...] = ("samples", "inputs"),
) -> Cleaning:
    """Screen, whiten, find the steady reference, fit factors, measure features, classify, and subtract.

    If there are `faults` of a kind that is still sought, it starts again without them.
    """
    nothing = ModelVisibilities.nothing(len(block.times_s), len(block.frequencies_hz), len(block.array))
    if (subband := describe_subband(block, settings)) is None:
        return Cleaning(nothing)

    def again_without(found: ModelVisibilities, sought: tuple[str, ...]) -> Cleaning:
        rest = clean_subband(found.applied(block), given_gains, policy, settings, sought)
        return replace(rest, change=rest.change.with_flags_of(flags.passing(found)))

    faults = faults if policy.interference else ()

    # Screen: from here on, the channels of an integration that are alike count as one matrix.
    integrations, runs = screen(subband)
    regions, ordinary = integrations + runs, slice(len(integrations))
    products = mean_products(block, regions)
    if "samples" in faults and len(corrupt := flags.corrupt_samples(subband, regions, products)):
        return again_without(replace(nothing, flagged_samples=corrupt), ("inputs",))

    # Whiten, and find the steady reference, its bright factors and the gains.
    subband = whiten(subband, integrations, products[ordinary])
    means, times_s = subband.means(regions, products), block.times_s[[r.times[0] for r in integrations]]
    ground = tracking.ground_factors(subband, means[ordinary], times_s)
    autos = autocorrelations(subband, products[ordinary]) / subband.scale**2
    reference = find_reference(subband, means[ordinary], autos, times_s, ground)
    steady, rows = steady_factors(subband, reference, settings)
    gains = find_gains(subband, reference, steady, given_gains, precise=policy.precise)
    sources = sources_up(block.array, reference.time_s, reference.frequency_hz, policy.protect)
    sources = tracking.sources_in_beam(block, reference.time_s, sources)
    background = Background(subband, reference, steady, gains, sources, policy.diffuse)

    # Fit the factors of whatever differs from the reference, and share all factors out among components.
    given = given_columns(subband, policy)
    components = [
        Component(any_polarisation(one[:, None], subband.n_feeds), kind="signature") for one in given.T
    ]
    separate_steady(background, components)
    varying = varying_components(background, components)
    fits = fit_regions(background, regions, means, varying)
    if "inputs" in faults and len(jumped := flags.jumped_inputs(background, fits)):
        return again_without(replace(nothing, flagged_inputs=jumped), ())
    fits += fit_channels(background, integrations, fits)
    if policy.average_s:
        fits += fit_intervals(background, integrations, means[ordinary], fits, policy.average_s)
    separate_bursts(background, components, fits)

    # Measure their features, and classify them.
    kinds = _classify(background, components, policy, dict(zip(times_s.tolist(), ground, strict=True)))
    removed = [component for component, kind in kinds.items() if policy.removes(kind)]
    detections = [
        seen for c, kind in kinds.items() for seen in report.detections(background, c, kind, c in removed)
    ]

    # Subtract those that are RFI, and then what the user has named.
    terms = component_terms(background, components, removed, varying, fits)
    with_sky = {part.fit for component in kinds if component not in removed for part in component.parts}
    ruined = flags.ruined_matrices(background, fits, with_sky) & policy.interference
    usable = (block.n_samples > 0) & ~ruined
    kept = steady_columns(subband, [component for component in kinds if component not in removed])
    more = _remove_on_request(background, Region(*np.nonzero(usable)), terms, given, kept, policy)
    left, right = gather(subband, terms + more.terms)
    return Cleaning(
        _in_data_units(subband, left, right, ruined),
        detections + more.detections,
        rows + report.fit_rows(subband, fits, ruined) + more.fits,
        report.worst_snapshot(background, left, right, usable),
    )


def _classify(
    background: Background, components: list[Component], policy: Policy, ground: dict[float, NDArray]
) -> dict[Component, str]:
    """The steady components come first, since a burst may be no more than a change in those that stay."""
    subband = background.subband
    conditions = Conditions(
        array=background.array,
        frequency_hz=background.reference.frequency_hz,
        sources=background.sources,
        protect=policy.protect,
        tracks=subband.block.tracks,
        mask_wavelengths=subband.mask_wavelengths,
    )
    kinds: dict[Component, str] = {}
    sky: list[Part] = []
    for component in sorted((c for c in components if c.parts), key=lambda c: c.steady is None):
        features = measure(background, component, sky)
        features = tracking.with_field_features(background, component, features, sky, ground)
        kinds[component] = component.kind or classify(features, conditions)
        if component.steady and not policy.removes(kinds[component]):
            sky.append(component.steady)
    return kinds


def _remove_on_request(
    background: Background, region: Region, terms: list[Term], given: NDArray, kept: NDArray, policy: Policy
) -> Removal:
    """What `--signatures`, `--method project` and `--remove` take beyond the terms of the components."""
    subband, more = background.subband, Removal()
    if given.size:
        taken = gather(subband, terms)[0][region]
        rest = subband.samples(region).without(taken).without(kept)
        weak, detections = remove_weak(background, given, region, rest, taken)
        more = Removal([weak], detections)
    terms = terms + more.terms
    if policy.project:
        more.terms.extend(projection_terms(subband, terms))
    if policy.remove:
        taken = gather(subband, terms)[0]
        bounds = block_intervals(subband.block, policy.average_s) if policy.average_s else [0]
        intervals = np.searchsorted(bounds, region.times, side="right")
        for interval in np.unique(intervals):
            own = Region(*(axis[intervals == interval] for axis in region))
            named = remove_named(background, own, subband.samples(own).without(taken[own]), policy)
            more = Removal(
                more.terms + named.terms, more.detections + named.detections, more.fits + named.fits
            )
    return more


def _in_data_units(subband: Subband, left: NDArray, right: NDArray, flagged: NDArray) -> ModelVisibilities:
    """Of whitened (time, channel, input, term) factors."""
    count, n_terms = len(subband.block.array), left.shape[-1]
    scale = (np.sqrt(subband.bandpass)[:, None] * subband.scale)[..., None].astype(np.float32)
    sides = np.zeros((2, *flagged.shape, 2, count, n_terms), np.complex64)
    for side, values in zip(sides, (left, right), strict=True):
        side[:, :, subband.feeds] = (values * scale).reshape(*flagged.shape, subband.n_feeds, count, n_terms)
    return ModelVisibilities(sides[0], sides[1], flagged)
