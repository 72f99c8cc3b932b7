"""The components of the reference."""

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.rfi.background import Background
from lofarfa.rfi.components import Component, RegionFactors, take_known, take_named, take_others
from lofarfa.rfi.faint_sky import FaintSky, fit_faint_sky
from lofarfa.rfi.samples import Samples

_WELL_FITTED = 0.75
_GALACTIC = 0.25  # a factor is the Galaxy's if the smooth model, which lacks its lumps, gives this much of it


def _fit(
    background: Background, loadings: NDArray, matrix: Samples, faint: FaintSky | None = None
) -> RegionFactors:
    """Faint sources stay in the residual, since one of them may be a factor's other polarisation."""
    reference, left = background.reference, matrix.without(loadings)
    residual, rest = (left.minus(model) for model in faint[:2]) if faint else (left, left)
    leftover = float(leading_eigenpairs(rest.values[0] * background.subband.long).values[0])
    residual = residual.on(background.subband.long)
    return RegionFactors(None, reference.time_s, reference.frequency_hz, loadings, residual, leftover)


def separate_steady(
    background: Background, given: list[Component], *, with_galaxy: bool = False
) -> list[Component]:
    """Share the reference's bright factors out among the `given` components, named sources and others.

    Where there are others, all are refitted beside the faint sky. The Galaxy's factors are part of that, and
    make components only `with_galaxy`.
    """
    matrix, components = background.reference.matrix, list(given)
    fit = _fit(background, background.steady, matrix)
    rest = take_named(background, components, fit, fit.loadings)
    if rest.size and background.gains.confirmed and not with_galaxy:
        galaxy = background.fitted_galaxy
        rest = rest[:, galaxy.on(background.subband.long).amounts(rest)[0][0].diagonal().real < _GALACTIC]
        if rest.size:
            # A source that was given too few factors is better off as a point of the faint sky.
            poor = [
                c for c in components if c.named and (wave := c.parts[0].wave) and wave.match < _WELL_FITTED
            ]
            named = [c.parts[0].columns for c in components if c.named and c not in poor]
            faint, components = fit_faint_sky(background, np.hstack([*named, rest])), [*given, *poor]
            fit = _fit(background, faint.loadings, matrix, faint)
            rest = take_named(background, components, fit, fit.loadings)
    take_others(background, components, fit, take_known(background, given, fit, rest))
    return components
