"""Subtract: take interference, and any sources that are named, out of a block, and keep the rest."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lofarfa.rfi.causes import Judge
from lofarfa.rfi.cleaner import Cleaner
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.subband import Subband, layouts
from lofarfa.rfi.surroundings import Surroundings, subband_of
from lofarfa.rfi.witnesses import Witnesses
from lofarfa.settings.common import FitSettings
from lofarfa.sky.block import Block
from lofarfa.sky.model_visibilities import ModelVisibilities, Snapshot
from lofarfa.sky.separate import fit_row


@dataclass(frozen=True, eq=False)
class Subtraction:
    """`change` is in the units of the uncorrected data. `worst` is the moment that lost the most."""

    change: ModelVisibilities
    detections: list[Detection] = field(default_factory=list)
    fits: list[dict[str, Any]] = field(default_factory=list)
    worst: Snapshot | None = None


def subtract(
    block: Block,
    policy: Policy,
    settings: FitSettings,
    surroundings: Surroundings | None = None,
) -> Subtraction:
    """Work out what to take from a block's raw data.

    The gains beside them matter only where the sky does not give better ones.
    """
    witnesses = Witnesses(block, surroundings or Surroundings(), settings)
    n_times, n_channels = block.n_samples.shape
    width, cleaners = block.channels_per_subband, []
    for number in range(n_channels // width):
        own, nearby = subband_of(block, number), [subband_of(other, number) for other in witnesses.nearby]
        first, prior = number * width, None
        if block.gains is not None:
            prior = block.gains[n_times // 2, first + width // 2]
        covered = policy.covers(own.frequencies_hz, own.channel_width_hz)
        own_policy = policy if covered else replace(policy, signatures=None)
        for layout in layouts(own):
            subband = Subband(own, layout, settings, nearby, prior)
            if len(subband.places):
                judge = Judge(subband, own_policy, witnesses)
                reference = subband.reference_block()
                fits = [fit_row(reference, separation) for separation in subband.separations]
                cleaners.append((first, subband.feeds, subband.places, fits, Cleaner(judge).result()))

    # Feeds that were cleaned apart get terms of their own, which leaves the cross hands as they are.
    most = max((cleaned.left.shape[-1] for *_, cleaned in cleaners), default=0)
    apart = any(feeds[0] == 1 for _, feeds, *_ in cleaners)
    left, right = np.zeros((2, n_times, n_channels, 2, len(block.array), most * (1 + apart)), np.complex64)
    result = Subtraction(ModelVisibilities(left, right, np.zeros((n_times, n_channels), bool)))
    for first, feeds, places, fits, cleaned in cleaners:
        times, channels = places[:, :1], places[:, 1:] + first
        terms = slice(most * feeds[0], most * feeds[0] + cleaned.left.shape[-1])
        shape = (len(places), len(feeds), len(block.array), cleaned.left.shape[-1])
        left[times, channels, feeds, :, terms] = cleaned.left.reshape(shape)
        right[times, channels, feeds, :, terms] = cleaned.right.reshape(shape)
        result.change.flagged[times[cleaned.flagged], channels[cleaned.flagged]] = True
        result.detections.extend(cleaned.detections)
        result.fits.extend(fits + cleaned.fits)
    moments = [cleaned.worst for *_, cleaned in cleaners if cleaned.worst]
    return replace(result, worst=max(moments, key=lambda moment: moment.loss, default=None))
