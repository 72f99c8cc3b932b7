"""Fits of what varies: in each region, and in longer means that show weaker RFI."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.stacks import adjoint
from lofarfa.rfi.background import Background
from lofarfa.rfi.components import Component, RegionFactors, take_known, take_others
from lofarfa.rfi.excess import Excess, exceeds_noise, fit_excess, follow_excess, noise_edge
from lofarfa.rfi.reference import find_reference
from lofarfa.rfi.samples import Samples, stacked
from lofarfa.rfi.screen import outlying_channels
from lofarfa.rfi.signatures import with_slopes
from lofarfa.rfi.subband import STRONG, Region, Subband, blends_sources
from lofarfa.sky.averaging import interval_bounds

_MOST_PASSES = 5
_WELL_ABOVE_NOISE = 3.0  # times the noise's edge: a factor's own signature is then good to 3%


def _fits(
    subband: Subband, regions: Sequence[Region], excess: Excess, sky: Samples | None = None
) -> list[RegionFactors]:
    block = subband.block
    return [
        RegionFactors(
            region,
            float(block.times_s[region.times].mean()),
            float(subband.frequencies_hz[region.channels].mean()),
            excess.loadings[number, :, : excess.ranks[number]],
            excess.residual[number : number + 1],
            float(excess.leftover[number]),
            int(excess.steps[number]),
            sky,
        )
        for number, region in enumerate(regions)
    ]


def varying_components(background: Background, components: list[Component]) -> list[Component]:
    """The steady components that each region's fit finds anew: the strong, and the clear ones without a name.

    So their flicker and their motion are no excess over the reference, but part of their own factors.
    """
    subband, chosen = background.subband, []
    least = _WELL_ABOVE_NOISE * noise_edge(subband, subband.n_samples.sum(axis=1).max())
    # Where sources blend, the sky's own factors have no lasting shape, and may be as strong as the noise.
    blends = blends_sources(background.array, background.reference.frequency_hz)
    for component in () if subband.block.tracks else components:  # it may have too few inputs for that
        weakest = 1.0 if blends else STRONG * component.named
        if (
            (part := component.steady)
            and part.eigenvalue > least
            and subband.over_noise(part.columns) > weakest
        ):
            chosen.append(component)
    return chosen


def steady_columns(subband: Subband, components: Sequence[Component]) -> NDArray:
    """(input, n) their factors in the reference."""
    none = np.zeros((len(subband.used), 0), np.complex64)
    return np.hstack([none, *(component.steady.columns for component in components if component.steady)])


def _without_trail(background: Background, sky: Samples, trail: Samples, varying: list[Component]) -> Samples:
    """What moves through all integrations leaves a trail in the reference, which their mean residual shows.

    It cannot show the part along the track itself. There, whatever is beyond the steady sky goes.
    """
    columns, steady = steady_columns(background.subband, varying), varying[-1].parts[0].fit
    sky = replace(sky, values=sky.values + trail.values)
    unexplained = steady.residual.values + sky.values - background.reference.matrix.without(columns).values
    track = with_slopes(columns, background.array.enu_m)
    amounts = adjoint(track) @ (unexplained * steady.residual.present)[0] @ track
    return sky.without(track @ amounts, track)


def fit_regions(
    background: Background, regions: Sequence[Region], means: Samples, varying: list[Component]
) -> list[RegionFactors]:
    """The factors of those regions' means that differ from the reference."""
    subband, columns = background.subband, steady_columns(background.subband, varying)
    reference = background.reference
    if (distances := reference.distances) is None or len(distances.energies) < len(means):
        distances = means.distances(reference.matrix)
    changed = np.flatnonzero(exceeds_noise(subband, distances))
    if not len(changed):
        return []
    if columns.size:  # one of them may move, and then no integration is like their mean
        changed = np.flatnonzero(
            np.isin(np.arange(len(regions)), changed) | (2 * means.n_samples > means.n_samples.max())
        )
    means, sky = means if len(changed) == len(means) else means[changed], reference.matrix.without(columns)
    if reference.is_static and columns.size:
        excess = follow_excess(subband, means, sky, columns)
    else:
        excess = fit_excess(subband, means.minus(sky))
    for _ in range(_MOST_PASSES if columns.size and len(changed) > 2 else 0):
        trail = excess.residual.mean()
        if -leading_eigenpairs(trail.values[0]).least < noise_edge(subband, means.n_samples.max()) / 5:
            break
        sky = _without_trail(background, sky, trail, varying)
        excess = fit_excess(subband, means.minus(sky))
    return _fits(subband, [regions[number] for number in changed], excess, sky)


def fit_channels(
    background: Background, integrations: Sequence[Region], fits: Sequence[RegionFactors]
) -> list[RegionFactors]:
    """The factors of single channels over all the integrations that hold none: weak carriers."""
    subband, spectra = background.subband, background.subband.block.spectra
    busy = {id(fit.region) for fit in fits if fit.loadings.size}
    quiet = np.zeros(subband.n_samples.shape, bool)
    for region in integrations:
        quiet[region] = id(region) not in busy
    quiet &= quiet.sum(axis=0) > 1
    if not spectra or quiet.any(axis=0).sum() < 2:
        return []
    means = spectra.time_means(quiet)
    if not len(hot := np.flatnonzero(outlying_channels(subband, means)[0][0])):
        return []
    times = [np.flatnonzero(quiet[:, channel]) for channel in hot]
    regions = [Region(own, np.full(len(own), channel)) for own, channel in zip(times, hot, strict=True)]
    products = subband.without_dead(means.matrices(0 * hot, hot), np.array([own[0] for own in times]))
    differences = subband.means(regions, products).minus(background.reference.matrix)
    return _fits(subband, regions, fit_excess(subband, differences))


def fit_intervals(
    background: Background,
    integrations: Sequence[Region],
    means: Samples,
    fits: Sequence[RegionFactors],
    average_s: float,
) -> list[RegionFactors]:
    """The factors of means over `average_s`, of what the integrations' own fits leave."""
    subband, block = background.subband, background.subband.block
    times_s = block.times_s[[region.times[0] for region in integrations]]
    bounds = interval_bounds(times_s, float(block.durations_s.max()), average_s)
    if not 2 < len(bounds) <= len(times_s):
        return []
    residuals, differences = (
        {id(fit.region): fit.residual for fit in fits},
        means.minus(background.reference.matrix),
    )
    left = stacked([residuals.get(id(r), differences[n : n + 1]) for n, r in enumerate(integrations)])
    spans = [slice(start, stop) for start, stop in pairwise(bounds)]
    intervals = stacked([left[span].mean() for span in spans])
    autos, none = np.ones(intervals.values.shape[:2]), intervals.values[..., :0]
    floor = find_reference(subband, intervals, autos, times_s[bounds[:-1]], none).matrix
    regions = [Region(*map(np.concatenate, zip(*integrations[span], strict=True))) for span in spans]
    return _fits(subband, regions, fit_excess(subband, intervals.minus(floor)))


def separate_bursts(
    background: Background, components: list[Component], fits: Sequence[RegionFactors]
) -> None:
    """Share out the factors of each fit in order of time, adding to `components`."""
    for fit in sorted(fits, key=lambda fit: (not fit.whole, fit.time_s)):
        take_others(background, components, fit, take_known(background, components, fit, fit.loadings))
