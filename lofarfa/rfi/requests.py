"""What `--signatures`, `--method project` and `--remove` take beyond the components that are RFI."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.rfi.background import Background
from lofarfa.rfi.bursts import steady_columns
from lofarfa.rfi.components import Component
from lofarfa.rfi.given import remove_weak
from lofarfa.rfi.named import Removal, remove_named
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.subband import Region
from lofarfa.rfi.subtraction import Term, gather, projection_terms
from lofarfa.sky.averaging import block_intervals


def remove_on_request(
    background: Background,
    region: Region,
    terms: list[Term],
    given: NDArray,
    kept: list[Component],
    policy: Policy,
    means: Samples,
) -> tuple[Removal, list[Term]]:
    """From a region that has already lost the `terms`. `kept` are the components that stay.

    The terms of the sources to `remove` are returned apart.
    `means` are the whitened integrations, which are the samples themselves if there is one channel.
    """
    subband, more, of_sources = background.subband, Removal(), []
    if given.size:
        taken = gather(subband, terms)[0][region]
        rest = subband.samples(region).without(taken).without(steady_columns(subband, kept))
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
            is_whole = subband.n_samples.size == len(own.times) == len(subband.block.times_s)
            in_order = is_whole and (np.diff(subband.block.times_s) > 0).all()
            samples = means if in_order else subband.samples(own)
            named = remove_named(background, own, samples.without(taken[own]), kept, policy)
            of_sources += named.terms
            more.detections.extend(named.detections)
            more.fits.extend(named.fits)
    return more, of_sources
