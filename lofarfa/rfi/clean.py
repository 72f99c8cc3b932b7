"""Cleaning a block: take RFI, and any sources that are named, out of it, and keep the rest.

The whole method is `preparation.prepare`, and then `clean_subband` for each subband.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import widened
from lofarfa.rfi import flags, report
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
from lofarfa.rfi.given import given_columns
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.masts import Peak, find_peaks
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.preparation import Job, Prepared, prepare
from lofarfa.rfi.requests import remove_on_request
from lofarfa.rfi.signatures import any_polarisation
from lofarfa.rfi.steady import separate_steady
from lofarfa.rfi.subband import (
    Region,
    Subband,
    split_subbands,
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
    return clean_together([block], [policy], settings)[0]


def clean_together(
    blocks: Sequence[Block], policies: Sequence[Policy], settings: FitSettings
) -> list[Cleaning]:
    """`clean` for several blocks of one array, none of which spans more than `STEADY_SKY_S`."""
    jobs = [_jobs(block, policy) for block, policy in zip(blocks, policies, strict=True)]
    parts = (clean_subband(*one, settings) for one in prepare([job for own in jobs for job in own], settings))
    return [
        _without_borrowed(block, _joined(list(islice(parts, len(own))), axis=1))
        for block, own in zip(blocks, jobs, strict=True)
    ]


def _jobs(block: Block, policy: Policy) -> list[Job]:
    """One for each subband, with the integrations that the block has borrowed after its own."""
    block, jobs = with_spectra(block), []
    alike = [block, *(other for other in map(with_spectra, block.nearby) if _layout(other) == _layout(block))]
    whole = concatenate(alike)
    if len(alike) > 1 and block.spectra:
        whole = replace(whole, spectra=joined_in_time([one.spectra for one in alike if one.spectra]))
    for number, own in enumerate(split_subbands(whole)):
        given = [] if block.gains is None else [block.gains[len(block.times_s) // 2, number]]
        given += [] if policy.gains is None else [policy.gains[number]]
        jobs.append(Job(own, given, policy, ("samples", "inputs") if policy.interference else ()))
    return jobs


def _without_borrowed(block: Block, found: Cleaning) -> Cleaning:
    borrowed_s = {time_s for other in block.nearby for time_s in other.times_s.tolist()}
    borrowed = {frames.iso_time(time_s) for time_s in borrowed_s}
    return Cleaning(
        found.change.until(len(block.times_s)),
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


def clean_subband(job: Job, prepared: Prepared | None, settings: FitSettings) -> Cleaning:
    """Fit factors, measure their features, classify them, and subtract."""
    if prepared is None:
        return Cleaning(job.with_flags(job.unchanged()))
    screening, means, background, rows = prepared
    subband, policy = background.subband, job.policy

    # Fit the factors of whatever differs from the reference, and share all factors out among components.
    given = given_columns(subband, policy)
    known = [Component(any_polarisation(one[:, None], subband.n_feeds), kind="signature") for one in given.T]
    components = separate_steady(background, known, with_galaxy=policy.everything)
    varying = varying_components(background, components)
    fits = fit_regions(background, screening.regions, means, varying)
    if "inputs" in job.sought and len(jumped := flags.jumped_inputs(background, fits)):
        return clean_subband(*prepare([job.without("inputs", jumped)], settings)[0], settings)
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
        job.with_flags(_in_data_units(subband, left, right, ruined)),
        report.detections(background, classes, removed, bursts) + more.detections,
        rows + report.fit_rows(subband, fits, ruined) + more.fits,
        report.worst_snapshot(background, left, right, usable) if policy.draws else None,
    )


def preview_subbands(block: Block, policy: Policy, settings: FitSettings) -> list[Preview]:
    """What one snapshot of each subband tells the rest of the run."""
    previews = []
    for _, prepared in prepare([replace(job, sought=()) for job in _jobs(block, policy)], settings):
        preview = Preview([], np.full((2, len(block.array)), np.nan, complex))
        if prepared:
            background, subband = prepared.background, prepared.background.subband
            preview.peaks.extend(find_peaks(background, separate_steady(background, [])))
            if background.gains.confirmed:
                gains = background.gains.values * subband.scale
                preview.gains[subband.feeds] = gains.reshape(subband.n_feeds, -1)
        previews.append(preview)
    return previews


def _in_data_units(subband: Subband, left: NDArray, right: NDArray, flagged: NDArray) -> ModelVisibilities:
    """Of whitened (time, channel, input, term) factors."""
    count, n_terms = len(subband.block.array), left.shape[-1]
    scale = (np.sqrt(subband.bandpass)[:, None] * subband.scale)[..., None].astype(np.float32)
    sides = np.zeros((2, *flagged.shape, 2, count, n_terms), np.complex64)
    for side, values in zip(sides, (left, right), strict=True):
        side[:, :, subband.feeds] = (values * scale).reshape(*flagged.shape, subband.n_feeds, count, n_terms)
    return ModelVisibilities(sides[0], sides[1], flagged)
