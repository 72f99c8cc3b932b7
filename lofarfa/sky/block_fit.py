"""The factor analysis of a block: mask the short baselines, and fit the bright factors of each matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import FactorFit, fit_factors
from lofarfa.factor.low_rank import weighted_residual
from lofarfa.factor.stacks import power
from lofarfa.factor.whitening import whiten
from lofarfa.settings.common import FitSettings
from lofarfa.sky import frames
from lofarfa.sky.block import Block
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.noise import fit_noise

Place = tuple[int, int, int]  # of a matrix in its block: time, channel and polarisation
_BATCH_ENTRIES = 2**17
_OUTLIER_PROBABILITY = 1e-18  # 8σ: at the mask's edge the Galaxy is not Gaussian, and reaches 6σ


@dataclass(frozen=True, eq=False)
class MatrixFit:
    """The fit of one matrix.

    Attributes
    ----------
    fitted : (input, input) the samples that the factors were fitted to: present, unmasked and sound
    left_out : the rows and the columns of the samples that the fit found corrupt
    outliers : how many samples were left out, before the fit or by it
    """

    place: Place
    mask_wavelengths: float
    fit: FactorFit
    fitted: NDArray[np.bool_]
    left_out: tuple[NDArray[np.intp], ...]
    outliers: int

    @property
    def good(self) -> bool:
        return bool(self.fit.converged)

    @property
    def loadings(self) -> NDArray:
        """(antenna, factor)."""
        return self.fit.loadings[:, : int(self.fit.n_factors)]


def masked_matrices(
    block: Block, wavelengths: float | None, n_factors: int | None = None
) -> Iterator[tuple[Place, NDArray, float]]:
    """Each parallel-hand matrix that holds cross-correlations, with its mask and that mask's length."""
    masks: dict[tuple[int, bytes], tuple[NDArray, float]] = {}
    for time, channel, hand in np.ndindex(*block.covariance.shape[:2], block.n_parallel):
        present = np.isfinite(block.covariance[time, channel, hand])
        if present.sum() == present.trace():
            continue
        if (key := (channel, present.tobytes())) not in masks:
            frequency_hz = float(block.frequencies_hz[channel])
            masks[key] = choose_mask(block.array.enu_m, frequency_hz, wavelengths, n_factors, present)
        yield (time, channel, hand), *masks[key]


def fit_block(block: Block, settings: FitSettings, solver: str = "quasi-newton") -> Iterator[MatrixFit]:
    """Fit each parallel-hand matrix that holds data, in order. The block is already averaged."""
    matrices = masked_matrices(block, settings.mask, settings.factors)
    while batch := list(islice(matrices, max(_BATCH_ENTRIES // len(block.array) ** 2, 1))):
        places, masks, lengths = zip(*batch, strict=True)
        times, channels, hands = np.array(places).T
        covariance, n_samples = block.covariance[times, channels, hands], block.n_samples[times, channels]
        fitted = ~np.array(masks)
        fits, wild = _fit_robustly(covariance, ~fitted, n_samples, block.array.enu_m, settings, solver)
        fitted &= np.isfinite(covariance) & ~wild
        for place, length, fit, samples, corrupt in zip(places, lengths, fits, fitted, wild, strict=True):
            left_out, earlier = (
                np.nonzero(corrupt),
                0 if block.outliers is None else int(block.outliers[place]),
            )
            samples &= fit.used[:, None] & fit.used
            yield MatrixFit(place, length, fit, samples, left_out, earlier + len(left_out[0]) // 2)


def _fit_robustly(
    covariance: NDArray,
    masks: NDArray,
    n_samples: NDArray,
    enu_m: NDArray,
    settings: FitSettings,
    solver: str,
) -> tuple[list[FactorFit], NDArray[np.bool_]]:
    """Fit (n, p, p) matrices without their outliers. Also returns (n, p, p) where those are.

    The greatest are sought before the fit, as each would take a factor, and the rest in its residual.
    """
    fit = partial(fit_factors, n_factors=settings.factors, order=settings.order, solver=solver, workers=1)
    white = whiten(covariance, ~masks, trust=True, dtype=np.complex64)
    wild = _outliers(white.data * white.weights, white.weights, enu_m)
    first = fit(
        np.where(wild, np.nan, covariance) if wild.any() else covariance, mask=masks, n_samples=n_samples
    )
    fits = [first[index] for index in range(len(covariance))]
    weights = white.weights * (~wild & first.used[:, None] & first.used[..., None])
    loadings = (first.loadings / white.scale[..., None]).astype(np.complex64)
    more = _outliers(weighted_residual(white.data, weights, loadings), weights, enu_m)
    wild |= more
    for index in np.flatnonzero(more.any(axis=(1, 2))):
        matrix = np.where(wild[index], np.nan, covariance[index])
        fits[index] = fit(matrix, mask=masks[index], n_samples=n_samples[index])
    return fits, wild


def _outliers(residual: NDArray, weights: NDArray, enu_m: NDArray) -> NDArray[np.bool_]:
    """(n, p, p) the samples that outweigh all others of both their antennas, and that noise cannot explain.

    Lesser ones hardly bend the factors, and leaving one out would cost the matrix its likelihood.
    """
    squares = power(residual)
    wild = squares > squares.sum(axis=-1, keepdims=True) / 2
    wild = wild & wild.mT
    if (some := wild.any(axis=(1, 2))).any():
        wild[some] &= fit_noise(residual[some], weights[some], enu_m, np.inf).outliers(
            residual[some], _OUTLIER_PROBABILITY
        )
    return wild & wild.mT


def sound_data(block: Block, matrix: MatrixFit) -> NDArray:
    """The matrix that was fitted, with NaN for the inputs and the samples that the fit left out."""
    data, used = block.covariance[matrix.place], matrix.fit.used
    if len(matrix.left_out[0]) or not used.all():
        data = np.where(used[:, None] & used, data, np.nan)
        data[matrix.left_out] = np.nan
    return data


def place_row(block: Block, place: Place) -> dict[str, Any]:
    """The columns that say which matrix a table's row is about."""
    time, channel, hand = place
    return {
        "time": frames.iso_time(block.times_s[time]),
        "frequency": float(block.frequencies_hz[channel]),
        "polarisation": block.polarisations[hand],
    }


def fit_row(block: Block, matrix: MatrixFit) -> dict[str, Any]:
    """A row of fits.ecsv."""
    fit = matrix.fit
    return place_row(block, matrix.place) | {
        "mask": round(matrix.mask_wavelengths, 3),
        "n_factors": int(fit.n_factors),
        "iterations": int(fit.iterations),
        "status": "ok" if matrix.good else str(fit.status),
        "method": str(fit.method),
        "fallback": str(fit.status if matrix.good and fit.status != "ok" else fit.fallback),
        "n_antennas": int(fit.used.sum()),
        "outliers": matrix.outliers,
        "log_likelihood": float(fit.log_likelihood),
    }
