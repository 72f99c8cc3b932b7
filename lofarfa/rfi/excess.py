"""What matrices hold beyond a reference: R − R_ref ≈ F Fᴴ, on the measured entries."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.low_rank import Candidate, fit_low_rank, grow_low_rank
from lofarfa.factor.rank import edge
from lofarfa.factor.stacks import batches, orthogonal, repeated, widened
from lofarfa.rfi.samples import Samples, Sizes
from lofarfa.rfi.subband import FALSE_ALARM, Subband

#: Added power gives a positive eigenvalue alone; a sky that turns or a gain that drifts gives a pair. This
#: ratio of the two is reached when the added power is as large as the change.
_LOPSIDED = 1.6
_CHI_SQUARED_SIGMAS = 4.0
_TOLERANCE = 1e-3  # of the residual's energy: a tenth of what one factor takes from noise


@dataclass(frozen=True, eq=False)
class Excess:
    """A low-rank fit of each matrix.

    Attributes
    ----------
    loadings : (matrix, input, factor), with orthogonal columns of falling length; spare ones are zero
    residual : what they leave
    ranks, steps : (matrix,) the factors, and the solver's steps
    leftover : (matrix,) the greatest eigenvalue of the residual
    """

    loadings: NDArray[np.complex64]
    residual: Samples
    ranks: NDArray[np.intp]
    steps: NDArray[np.intp]
    leftover: NDArray[np.float64]


def _aspect(subband: Subband, n_samples: NDArray) -> NDArray:
    """√(inputs / samples). Noise has eigenvalues from (1 − this)² − 1 to (1 + this)² − 1."""
    return np.sqrt(subband.used.sum() * (subband.hands >= 0).mean() / n_samples)


def noise_edge(subband: Subband, n_samples: NDArray) -> NDArray:
    """The eigenvalue that thermal noise exceeds with probability `FALSE_ALARM`."""
    aspect = _aspect(subband, n_samples)
    return aspect * (1 + 0.6 * aspect) * edge(float(subband.used.sum()), FALSE_ALARM)


def is_lopsided(subband: Subband, top: NDArray, least: NDArray, n_samples: NDArray) -> NDArray[np.bool_]:
    """Whether the greatest eigenvalue is no half of a pair: the least is noise, or far smaller."""
    aspect = _aspect(subband, n_samples)
    lowest = 1 - (1 - aspect.clip(max=1)) ** 2
    return top > -least * aspect * (2 + aspect) / lowest * np.where(-least < 1.1 * lowest, 1.15, _LOPSIDED)


def exceeds_noise(subband: Subband, sizes: Sizes) -> NDArray[np.bool_]:
    """(matrix,) the χ² test, which is as sensitive to one factor as the rank test, and far cheaper."""
    energies, counts, n_samples = sizes
    scatter = np.sqrt(2 / counts) + np.sqrt(4 / n_samples / subband.used.sum())
    return energies / counts > subband.variance(n_samples) * (1 + _CHI_SQUARED_SIGMAS * scatter)


def follow_excess(subband: Subband, samples: Samples, sky: Samples, start: NDArray) -> Excess:
    """Refit (input, n) factors to each sample less the sky. Where more than noise is left, add others."""
    present = samples.present if samples.present is sky.present else samples.present * sky.present
    residual = Samples(np.empty_like(samples.values), present, samples.n_samples)
    loadings, steps = np.empty((len(samples), *start.shape), np.complex64), np.empty(len(samples), int)
    weights = repeated(present, len(samples))
    for part in batches(len(samples), len(start)):  # so that only a few differences are held at once
        fit = fit_low_rank(samples.values[part] - sky.values, weights[part], start, tolerance=_TOLERANCE)
        loadings[part], residual.values[part], steps[part] = orthogonal(fit.loadings), fit.residual, fit.steps
    of_noise = 2 * residual.rms() * np.sqrt(residual.sizes.counts / subband.used.sum())
    if (more := exceeds_noise(subband, residual.sizes)).any():
        grown = fit_excess(subband, samples[more].minus(sky), loadings[more])
        loadings = widened(loadings, grown.loadings.shape[-1])
        loadings[more], steps[more], of_noise[more] = (
            grown.loadings,
            steps[more] + grown.steps,
            grown.leftover,
        )
        residual.values[more] = grown.residual.values
        residual = replace(residual)  # forgets its sums of squares
    return Excess(loadings, residual, loadings.any(axis=1).sum(axis=1), steps, of_noise)


def fit_excess(subband: Subband, differences: Samples, start: NDArray | None = None) -> Excess:
    """Give each matrix factors for as long as the next stands out from the noise, and is added power.

    They begin with the (matrix, input, n) factors of `start`.
    """
    n_samples = differences.n_samples

    def accept(numbers: NDArray, candidate: Candidate) -> NDArray:
        return is_lopsided(subband, candidate.eigenvalue, candidate.least, n_samples[numbers])

    fit, leftover = grow_low_rank(
        differences.values,
        differences.present,
        subband.variance(n_samples) * (1 + 0.6 * _aspect(subband, n_samples)) ** 2,
        false_alarm=FALSE_ALARM,
        max_rank=subband.most_factors,
        start=start,
        accept=accept,
        tolerance=_TOLERANCE,
    )
    return Excess(
        fit.loadings, Samples(fit.residual, differences.present, n_samples), fit.ranks, fit.steps, leftover
    )
