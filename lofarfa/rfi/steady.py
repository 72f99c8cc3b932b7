"""The components of the reference."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.low_rank import fit_low_rank
from lofarfa.rfi.background import Background
from lofarfa.rfi.components import Component, Fit, take_known, take_named, take_others
from lofarfa.rfi.diffuse import predict_galaxy
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.sources import SourceFit
from lofarfa.sky import frames
from lofarfa.sky.noise import fit_noise

_ROUNDS = 3


def _beside_the_sources(background: Background, rest: Samples, loadings: NDArray) -> tuple[NDArray, Samples]:
    """Refit factors together with the named sources, so that they hold nothing of those that are faint.

    Returns them with the residual.
    """
    subband, enu = background.subband, np.array(list(background.sources.values()))
    steering = frames.steering(background.array.enu_m, background.reference.frequency_hz, enu)[None]
    gains = np.tile(background.gains.values.reshape(subband.n_feeds, -1), (len(enu), 1, 1))
    for _ in range(_ROUNDS):
        model = SourceFit(rest.without(loadings), steering, subband.long).powers(gains)
        unexplained = rest.without(*model.factors(steering))
        left = unexplained.without(loadings).values[0]
        noise = fit_noise(left, rest.present[0], background.array.enu_m, rest.n_samples[0])
        weights = noise.weights(rest.present[0])
        loadings = fit_low_rank(
            unexplained.values[0], weights, loadings, tolerance=1e-3, max_steps=10
        ).loadings
    return loadings, unexplained.without(loadings)


def _fit(background: Background, loadings: NDArray, residual: Samples) -> Fit:
    reference, leftover = background.reference, float(leading_eigenpairs(residual.values[0]).values[0])
    return Fit(None, reference.time_s, reference.frequency_hz, loadings, residual, leftover)


def separate_steady(background: Background, components: list[Component]) -> None:
    """Share the reference's bright factors out among named sources and others, adding to `components`."""
    loadings = background.steady
    residual = background.reference.matrix.on(background.subband.long).without(loadings)
    fit = _fit(background, loadings, residual)
    loadings = take_named(background, components, fit, loadings)
    if loadings.size and background.gains.confirmed and background.sources:
        rest = residual.without(loadings, -loadings).minus(predict_galaxy(background))
        fit = _fit(background, *_beside_the_sources(background, rest, loadings))
        loadings = fit.loadings
    loadings = take_known(
        background, [component for component in components if component.kind], fit, loadings
    )
    take_others(background, components, fit, loadings)
