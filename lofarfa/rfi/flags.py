"""What cannot be subtracted, and is flagged: a corrupt sample, an input whose gain jumps, a ruined matrix."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import median, quantile
from lofarfa.factor.stacks import power
from lofarfa.rfi.background import Background
from lofarfa.rfi.components import RegionFactors
from lofarfa.rfi.screen import Screening
from lofarfa.rfi.subband import Subband
from lofarfa.sky.block import feeds
from lofarfa.sky.model_visibilities import ModelVisibilities
from lofarfa.sky.noise import outlier_level
from lofarfa.sky.outliers import without_outliers

_LEAST_JUMP = {
    False: 0.2,
    True: 10.0,
}  # of a gain, by whether the array tracks: then its phase may be anything
_ALONE = 3.0  # times the change of the typical input, and times the noise
_LEAST_ANTENNAS = 12  # for the median of an input's baselines to mean anything
_RUINED = 4.0  # times the usual residual


def corrupt_samples(subband: Subband, screening: Screening) -> NDArray[np.intp]:
    """(n, 6) as in `ModelVisibilities`. They are sought in the regions' means, then in their samples."""
    block, regions, products = subband.block, screening.regions, screening.products
    times = np.array([region.times[0] for region in regions])
    means = replace(
        block,
        covariance=products[:, None],
        weights=np.ones((len(times), 1, 1, 1, 1)),
        n_samples=np.array([[subband.n_samples[region].sum()] for region in regions]),
        times_s=block.times_s[times],
        durations_s=block.durations_s[times],
        gains=None,
        spectra=None,
    )
    screened, found = without_outliers(means), [np.zeros((0, 6), np.intp)]
    if screened.covariance is not means.covariance:
        wild = np.isnan(screened.covariance[:, 0]) & ~np.isnan(products)
        samples = lru_cache(1)(lambda number: subband.products(regions[number]))
        for number, hand, row, column in np.argwhere(wild):
            (times, channels), (feed, other) = regions[number], feeds(block.polarisations)[hand]
            if (feed, row) > (other, column):  # the conjugate of another
                continue
            values = samples(number)[:, hand, row, column].astype(complex)
            offsets = power(values - median(values.real) - 1j * median(values.imag))
            outlying = offsets > outlier_level() * median(offsets) / np.log(2)
            places = np.column_stack([times, channels, np.tile([feed, row, other, column], (len(times), 1))])
            found.append(places[outlying] if outlying.any() else places)
    return np.concatenate(found)


def passing(faults: ModelVisibilities) -> ModelVisibilities:
    """Without the baselines that are wrong throughout. No fit uses those, but they are no RFI either."""
    samples, n_times = faults.flagged_samples, len(faults.flagged)
    _, baseline = np.unique(samples[:, 2:], axis=0, return_inverse=True)
    counts = np.bincount(np.unique(np.column_stack([baseline, samples[:, 0]]), axis=0)[:, 0])
    return replace(faults, flagged_samples=samples[counts[baseline] < max(n_times, 2)])


def jumped_inputs(background: Background, fits: Sequence[RegionFactors]) -> NDArray[np.intp]:
    """(n, 4) as in `ModelVisibilities`: inputs whose correlations alone have changed, and by much."""
    subband, found = background.subband, [np.zeros((0, 4), np.intp)]

    def typical_sizes(values: NDArray, present: NDArray) -> NDArray:
        return median(np.where(parallel * present > 0, np.abs(values), np.nan), -1)[0]

    parallel = np.kron(
        np.eye(subband.n_feeds, dtype=np.float32), np.ones((len(background.array),) * 2, np.float32)
    )
    for fit in fits if len(background.array) >= _LEAST_ANTENNAS else ():
        rows = np.vecdot(fit.residual.values[0], fit.residual.values[0]).real
        if fit.region is None or rows.max() < _ALONE**2 * median(rows[rows > 0] if rows.any() else rows):
            continue
        sky = typical_sizes(background.reference.matrix.values, background.reference.matrix.present)
        left = typical_sizes(fit.residual.values, fit.residual.present)
        jumped = (
            (left > _ALONE * median(left))
            & (left > _LEAST_JUMP[subband.block.tracks] * sky)
            & (left / sky > _ALONE * median(left / sky))
        )
        for feed, antenna in np.argwhere(jumped.reshape(subband.n_feeds, -1)):
            own = np.tile([subband.feeds[feed], antenna], (len(fit.region.times), 1))
            found.append(np.column_stack([*fit.region, own]))
    return np.concatenate(found)


def ruined_matrices(
    background: Background, fits: Sequence[RegionFactors], with_sky: set[RegionFactors]
) -> NDArray[np.bool_]:
    """(time, channel) where far more is left than noise, and more than the sky itself holds.

    A sky that moves or scintillates changes the data by less than that. Nothing goes from an integration in
    which a fit is `with_sky`, since what is left there may be part of the event.
    """
    subband = background.subband
    levels, sizes = np.where(subband.n_samples > 0, 1.0, np.nan), np.zeros(subband.n_samples.shape)
    for fit in fits:
        if fit.region is not None and fit.whole:
            sizes[fit.region] = fit.residual.rms()[0]
            levels[fit.region] = fit.residual.rms()[0] * np.sqrt(fit.residual.n_samples[0])
    ruined = levels > _RUINED * max(float(quantile(levels.ravel(), 0.25)), 1)
    ruined &= sizes > background.reference.matrix.rms()[0]
    for fit in with_sky:
        if fit.region is not None:
            ruined[fit.region.times] = False
    return ruined
