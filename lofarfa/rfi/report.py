"""What is reported of a cleaned subband: its detections, its rows of fits.ecsv, and its worst snapshot."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import power
from lofarfa.rfi.background import Background
from lofarfa.rfi.classify import Classification
from lofarfa.rfi.components import Component, Part, RegionFactors
from lofarfa.rfi.excess import noise_edge
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.subband import Region, Subband
from lofarfa.sky import frames
from lofarfa.sky.model_visibilities import BeforeAndAfter

BEYOND_REPAIR = "flagged: more is left than noise and the sky explain"


def _parts_by_time(
    subband: Subband, component: Component, with_steady: bool
) -> dict[int, list[tuple[NDArray, Part]]]:
    """Each integration's parts, with their channels. The steady part counts only where it is alone."""
    by_time = defaultdict(list)
    for part in component.parts:
        if (region := part.fit.region) is not None:
            for time in np.unique(region.times).tolist():
                by_time[time].append((region.channels[region.times == time], part))
    if component.steady and with_steady:
        for time, filled in enumerate(subband.n_samples > 0):
            if filled.any() and time not in by_time:
                by_time[time].append((np.flatnonzero(filled), component.steady))
    return by_time


def _left_over(subband: Subband, classes: Mapping[Component, Classification]) -> dict[RegionFactors, float]:
    """The greatest eigenvalue that each fit leaves of RFI or of what may be RFI, and at least the noise's."""
    left: dict[RegionFactors, float] = {}
    for component, found in classes.items():
        for part in component.parts:
            fit = part.fit
            noise = 0.5 * float(noise_edge(subband, fit.residual.n_samples)[0])
            left[fit] = max(
                left.get(fit, 0), fit.leftover, noise, part.eigenvalue * (found.kind == "doubtful")
            )
    return left


def detections(
    background: Background,
    classes: Mapping[Component, Classification],
    removed: Collection[Component],
    bursts: Collection[Component],
) -> list[Detection]:
    """One for each component and integration in which it goes, is in doubt, or stays as a burst."""
    subband, block, made = background.subband, background.subband.block, []
    left = _left_over(subband, classes)
    for component, found in classes.items():
        if found.kind == "noise" and component not in (*removed, *bursts):
            continue
        steady, signature, goes = component.steady, component.strongest.columns[:, 0], component in removed
        calibrated = background.calibrated(signature[:, None]) if component.strongest.wave else None
        by_time = _parts_by_time(subband, component, goes or found.kind == "doubtful")
        for time, parts in by_time.items():
            channels = np.unique(np.concatenate([own for own, _ in parts]))
            powers = sum(len(own) * power(part.columns).sum(axis=1) for own, part in parts) / len(channels)
            part = max((part for _, part in parts), key=lambda part: part.eigenvalue)
            is_removed = goes or (component in bursts and part is not steady)
            if (
                steady
                and not goes
                and found.kind != "doubtful"
                and abs(part.eigenvalue / steady.eigenvalue - 1) < 0.2
            ):
                continue  # a steady source that was fitted anew
            floor = max(left[part.fit], left[steady.fit] if steady else 0)
            is_whole = len(channels) == np.count_nonzero(subband.n_samples[time])
            detection = Detection(
                time_s=float(block.times_s[time]),
                frequency_hz=float(
                    (subband.frequencies_hz if is_whole else subband.frequencies_hz[channels]).mean()
                ),
                bandwidth_hz=len(channels) * subband.channel_width_hz,
                kind=found.kind,
                odds=found.odds,
                removed=is_removed,
                steady=steady is not None or len(by_time) == len(block.times_s) > 1,
                power=float(powers @ subband.scale**2 / subband.used.sum()),
                over_noise=float(np.sum(powers) / subband.used.sum()),
                suppression=part.eigenvalue / floor if is_removed else np.nan,
                left=floor * subband.n_feeds / subband.used.sum(),
                signature=signature,
                wave=part.wave if part.wave and part.wave.found else None,
                calibrated=calibrated,
            )
            made.append(detection)
    return made


def fit_rows(subband: Subband, fits: Sequence[RegionFactors], flagged: NDArray) -> list[dict[str, Any]]:
    """A row of fits.ecsv for each integration."""
    block = subband.block
    ranks, steps = np.zeros((2, len(block.times_s)), int)
    for fit in fits:
        if fit.region is not None:
            np.maximum.at(ranks, fit.region.times, fit.loadings.shape[1])
            np.maximum.at(steps, fit.region.times, fit.steps)
    shared = {
        "frequency": float(subband.frequencies_hz.mean()),
        "polarisation": " ".join(
            block.polarisations[hand] for hand in np.sort(subband.hands[subband.hands >= 0])
        ),
        "mask": round(subband.mask_wavelengths, 3),
        "method": "least-squares",
        "n_antennas": int(subband.used.reshape(subband.n_feeds, -1).any(axis=0).sum()),
    }
    return [
        shared
        | {
            "time": frames.iso_time(block.times_s[time]),
            "n_factors": int(ranks[time]),
            "iterations": int(steps[time]),
        }
        | {"status": BEYOND_REPAIR if flagged[time].any() else "ok"}
        for time in np.flatnonzero(subband.n_samples.any(axis=1))
    ]


def worst_snapshot(
    background: Background, left: NDArray, right: NDArray, usable: NDArray
) -> BeforeAndAfter | None:
    """Of the (time, channel) usable samples, the one that loses the most L Rᴴ. None if the array tracks."""
    subband, block = background.subband, background.subband.block
    if block.tracks or not usable.any():
        return None
    losses = np.where(usable, np.abs(np.vecdot(right, left).sum(axis=2)), -1)
    time, channel = np.unravel_index(losses.argmax(), losses.shape)
    sample, count = subband.samples(Region(np.array([time]), np.array([channel]))), len(block.array)
    both, phases = np.zeros((2, count, count), np.complex64), background.gains.phases.astype(np.complex64)
    for feed in range(subband.n_feeds):
        own = slice(feed * count, (feed + 1) * count)
        before = replace(sample, values=sample.values[:, own, own], present=sample.present[:, own, own])
        after = before.without(left[time, channel, own], right[time, channel, own])
        turns = np.outer(phases[own].conj(), phases[own] / subband.n_feeds)
        both += np.concatenate([before.values, after.values]) * turns
    return BeforeAndAfter(
        float(losses[time, channel]),
        block.array,
        float(block.times_s[time]),
        float(subband.frequencies_hz[channel]),
        both,
        background.gains.confirmed,
    )
