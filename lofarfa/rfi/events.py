"""Classifying an event that was found in an image, and may be too faint to be a factor."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.low_rank import grow_low_rank
from lofarfa.factor.stacks import adjoint, power
from lofarfa.rfi.background import pulsars_up, sources_up
from lofarfa.rfi.classify import Classification, classify
from lofarfa.rfi.features import Features, evenness, polarisation_along
from lofarfa.rfi.likelihoods import Conditions
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import by_feed
from lofarfa.rfi.subband import FALSE_ALARM
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.catalogue import Source
from lofarfa.sky.wavefront import Wavefront, fit_wavefront


def classify_event(
    excess: NDArray,
    present: NDArray,
    array: AntennaArray,
    time_s: float,
    frequency_hz: float,
    direction_enu: NDArray,
    *,
    xy_error: float = np.inf,
    protect: tuple[Source, ...] = (),
    **known: Any,
) -> Classification:
    """The class of what a matrix holds toward a direction, and the odds that it is RFI.

    Parameters
    ----------
    excess : (input, input) over one feed or both, X before Y: the event's samples less the others. It is
        over the noise power, and the gains are taken out
    present : (input, input) True where it was measured; False on the diagonal, and on absent cross hands
    xy_error : of the X–Y phase, in radians
    known : other fields of `Features`, such as `dispersed`, `speed` and `speed_error`, or `ground_fixed`
    """
    weights, n_feeds = present.astype(np.float32), len(excess) // len(array)
    data = Samples(np.where(present, excess, 0).astype(np.complex64)[None], weights[None], np.ones(1))
    has_cross_hands, used = bool(present[: len(array), len(array) :].any()), present.any(axis=1)
    fit, _ = grow_low_rank(data.values, weights, 0.0, false_alarm=FALSE_ALARM, max_rank=2, tolerance=1e-3)
    columns, sigma = fit.loadings[0], float(np.sqrt(fit.cost[0] / weights.sum()))
    wave = Wavefront(np.append(direction_enu[:2], 0), np.zeros((3, 3)), np.nan, np.inf)
    signatures = used.reshape(n_feeds, -1) * wave.signature(array, frequency_hz)
    toward = by_feed(signatures.reshape(-1, 1), n_feeds)
    powers = data.amounts(toward)[0][0].diagonal().real
    features = Features(power=max(float(powers.max()), sigma / len(array)), noise_share=0.0, evenness=np.nan)
    # The factors are the event only if they give most of what is seen in its direction.
    given = power(adjoint(columns) @ toward).sum(axis=1) / (used.sum() / n_feeds) ** 2
    if given.sum() > 0.5 * powers.sum() > 0:
        columns = columns[:, given > 0.1 * given.max()]
        rows, eigenvalue = columns.T.reshape(-1, len(array)), float(power(columns[:, 0]).sum())
        wave = fit_wavefront(rows, array, frequency_hz)
        signatures = used.reshape(n_feeds, -1) * wave.signature(array, frequency_hz)
        features = Features(
            power=eigenvalue * n_feeds / used.sum(),
            noise_share=min(used.sum() ** 3 * sigma**2 / weights.sum() / eigenvalue**2, 0.9),
            evenness=evenness(rows[power(rows).sum(axis=1).argmax()]),
        )
    else:  # its position is as good as its SNR makes it
        data, slopes = (
            data.without(columns),
            2 * np.pi * frequency_hz / frames.SPEED_OF_LIGHT * array.enu_m[:, :2],
        )
        covariance, variance = np.zeros((3, 3)), (sigma / features.power) ** 2 / weights.sum()
        covariance[:2, :2] = variance * np.linalg.pinv(slopes.T @ slopes / len(array))
        wave = replace(wave, covariance=covariance)
    measured = polarisation_along(data, signatures, sigma, has_cross_hands) if n_feeds == 2 else {}
    conditions = Conditions(
        array=array,
        frequency_hz=frequency_hz,
        sources=sources_up(array, time_s, frequency_hz, protect),
        protect=protect,
        pulsars=pulsars_up(array, time_s),
        xy_error=xy_error,
    )
    return classify(replace(features, wave=wave, **measured | known), conditions)
