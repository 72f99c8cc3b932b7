"""Whitening: scaling each input so that its noise power is about 1.

The autocorrelations give that power where they can be trusted. Where they are absent, or ruined (as by
compression), the size of each input's cross-correlations stands in, since the sky reaches all alike.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lofarfa.factor.low_rank import fit_low_rank, next_factor, weighted_residual
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import cast, diagonal, every, power

SKY_CORRELATION = 0.01  # between two dipoles: about the share of their power that Cas A gives
_MOST_SCATTER = 3.0  # of the correlated power of sound inputs, between the quantiles at ±1σ
_LEAST_TO_COMPARE = 16  # inputs; fewer do not show their scatter
_TRIAL_FACTORS = 3


class Whitened(NamedTuple):
    """Covariances over the outer product of `scale`."""

    data: NDArray  # (..., p, p), masked baselines included; zero on the diagonal and where missing
    weights: NDArray  # (..., p, p) as given, but zero on the diagonal and where missing
    scale: NDArray  # (..., p) the noise's amplitude, in double precision and the units of the data
    autos: NDArray  # (..., p) the whitened autocorrelations; NaN where missing
    trusted: NDArray  # (...) whether the scale comes from them


def whiten(
    covariance: NDArray,
    weights: NDArray | None = None,
    *,
    level: ArrayLike = SKY_CORRELATION,
    trust: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Whitened:
    """Scale each matrix to unit noise.

    Parameters
    ----------
    covariance : (..., p, p)
        NaN or zero where missing.
    weights : (..., p, p), optional
        Of the baselines that will be fitted, such as `~mask`. Only these are compared with the
        autocorrelations, or stand in for them.
    level : (...)
        The mean modulus that the cross-correlations are given where they stand in.
    trust : (...) bool, optional
        Whether to use the autocorrelations, where all are positive. By default, unless they mislead.
    dtype : optional
        Of the whitened data. By default that of the covariance.
    """
    present = np.isfinite(covariance) & (covariance != 0)
    data = np.where(present, covariance, 0)
    diagonal(present)[...] = False
    weights = present if weights is None else present * weights
    return whiten_measured(data, weights, level=level, trust=trust, dtype=dtype)


def whiten_measured(
    covariance: NDArray,
    weights: NDArray,
    *,
    level: ArrayLike = SKY_CORRELATION,
    trust: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Whitened:
    """`whiten` for finite matrices, each with its weights, which are zero on the diagonal and in the gaps."""
    dtype = np.result_type(covariance if dtype is None else dtype, np.float32)
    autos = covariance.diagonal(0, -2, -1).real.astype(float)
    known = autos > 0
    if every(known):
        trusted, scale = np.ones(autos.shape[:-1], bool), np.sqrt(autos)
    else:
        trusted = np.asarray((known | ~covariance.any(axis=-1)).all(axis=-1))
        autos, scale = np.where(known, autos, np.nan), np.sqrt(np.where(known, autos, 1))
    white = scaled(covariance, scale, dtype)
    diagonal(white)[...] = 0
    weights = cast(weights, white.real.dtype)
    if trust is None:
        trusted[trusted] = ~_mislead_despite_factors(white[trusted], weights[trusted])
    else:
        trusted &= np.asarray(trust)
    if not every(trusted):
        crossed, levels = covariance[~trusted], np.broadcast_to(level, trusted.shape)[~trusted, None]
        diagonal(crossed)[...] = 0
        scale[~trusted] = balance(crossed, weights[~trusted]) / np.sqrt(levels)
        white[~trusted] = scaled(crossed, scale[~trusted], dtype)
    return Whitened(white, weights, scale, autos / scale**2, trusted)


def rewhiten(
    white: Whitened, loadings: NDArray, *, level: ArrayLike = SKY_CORRELATION
) -> tuple[Whitened, NDArray]:
    """Whiten by what strong (..., p, m) factors leave, as they are no part of the noise.

    Returns the loadings in the new units too. The autocorrelations lose their trust if what is left of them
    is lost in their own error. `level` is the rms that the residual is then given.
    """
    residual = weighted_residual(white.data, white.weights, loadings)
    rows, left = row_powers(residual, white.weights), white.autos - power(loadings).sum(axis=-1)
    left = np.where(np.isfinite(left), left, 1)
    trusted = white.trusted & (left > 0).all(axis=-1)
    after = _scatter(rows / np.where(left > 0, left, 1))
    trusted &= ~(after > np.maximum(_MOST_SCATTER, _scatter(rows)))
    noise = np.where(trusted[..., None], left, residual_levels(rows) / np.asarray(level)[..., None])
    return rescaled(white._replace(trusted=trusted), loadings, noise)


def rescaled(white: Whitened, loadings: NDArray, noise: NDArray) -> tuple[Whitened, NDArray]:
    """Data and loadings in the units in which this (..., p) noise power is 1."""
    change = np.sqrt(noise)
    data = scaled(white.data, change, white.data.dtype)
    white = white._replace(data=data, scale=white.scale * change, autos=white.autos / noise)
    return white, (loadings / change[..., None]).astype(loadings.dtype, copy=False)


def row_powers(weighted: NDArray, weights: NDArray) -> NDArray:
    """(..., p) each input's mean |E|², from W ⊙ E; NaN if it has no baselines."""
    total = np.vecdot(weights, weights)
    return np.vecdot(weighted, weighted).real / np.where(total, total, np.float64(np.nan))


def residual_levels(rows: NDArray) -> NDArray:
    """(..., p) n with |E_ij| ≈ √(n_i n_j), from `row_powers`. An input that is fitted exactly is not 0."""
    typical = median(rows, -1, keepdims=True)
    rows = np.where(np.isnan(rows), typical, np.maximum(rows, 0.05 * typical))
    rows = np.where(rows > 0, rows, 1)
    return rows / np.sqrt(rows.mean(axis=-1, keepdims=True))


def uneven(weighted: NDArray, weights: NDArray) -> NDArray:
    """(...) whether the inputs' whitened cross-correlations differ more than those of a sound array do."""
    return _scatter(row_powers(weighted, weights)) > _MOST_SCATTER


def balance(matrices: NDArray, weights: NDArray) -> NDArray:
    """(..., p) amplitudes b with which every row of matrix / (b bᵀ) has a weighted mean modulus of 1."""
    size = np.abs(matrices).astype(float) * weights
    empty = ~size.any(axis=-1)
    partners = weights.sum(axis=-1) + empty
    amplitude = np.sqrt(size.max(axis=-1)) + empty
    for _ in range(100):
        change = (size @ (1 / amplitude)[..., None])[..., 0] / (partners * amplitude) + empty
        amplitude *= change ** (2 / 3)
        if np.abs(change - 1).max(initial=0) < 1e-8:
            break
    typical = median(np.where(empty, np.nan, amplitude), -1, keepdims=True)
    return np.where(empty & (typical > 0), typical, amplitude)


def scaled(data: NDArray, scale: NDArray, dtype: np.dtype) -> NDArray:
    """(..., p, p) data over the outer product of (..., p) scales."""
    precise = np.promote_types(data.dtype, dtype)
    inverse = (1 / scale).astype(np.finfo(precise).dtype, copy=False)
    # Real and imaginary parts as real numbers, which spares casting the factors.
    factors = inverse[..., :, None] * inverse.repeat(1 + (precise.kind == "c"), axis=-1)[..., None, :]
    factors *= np.ascontiguousarray(data, precise).view(inverse.dtype)
    return factors.view(precise).astype(dtype, copy=False)


def _scatter(rows: NDArray) -> NDArray:
    """(...) the ratio of the quantiles at ±1σ; 1 if there are too few inputs to tell."""
    ratios = []
    for ordered in np.sort(rows).reshape(-1, rows.shape[-1]):
        count = int(ordered.searchsorted(np.nan))
        low, high = ordered.item(count // 6), ordered.item(count - 1 - count // 6)
        ratios.append(high / low if count >= _LEAST_TO_COMPARE and low > 0 else 1.0)
    return np.array(ratios).reshape(rows.shape[:-1])


def _mislead_despite_factors(data: NDArray, weights: NDArray) -> NDArray:
    """(n,) whether matrices are `uneven`, and stay so without the few factors that near emitters would be."""
    doubt = uneven(data * weights, weights)
    loadings, residual = data[doubt][..., :0], data[doubt] * weights[doubt]
    while doubt.any() and loadings.shape[-1] < _TRIAL_FACTORS:
        start = np.concatenate((loadings, next_factor(residual, weights[doubt]).column), axis=-1)
        fit = fit_low_rank(data[doubt], weights[doubt], start, tolerance=0.02)
        rows, left = row_powers(fit.residual, weights[doubt]), 1 - power(fit.loadings).sum(axis=-1)
        whitened = rows / np.where(left > 0, left, np.nan)
        doubt[doubt] = still = (_scatter(rows) > _MOST_SCATTER) & (
            (_scatter(whitened) > _MOST_SCATTER) | (left <= 0).any(axis=-1)
        )
        loadings, residual = fit.loadings[still], fit.residual[still]
    return doubt
