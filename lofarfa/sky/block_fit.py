"""The factor analysis of a block: mask the short baselines, and fit the bright factors of each matrix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import FactorFit, fit_factors
from lofarfa.factor.low_rank import weighted_residual
from lofarfa.factor.stacks import adjoint, orthogonal, power
from lofarfa.factor.whitening import whiten
from lofarfa.settings.common import FitSettings
from lofarfa.sky import frames
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.noise import fit_noise
from lofarfa.sky.predict import matrix_to_products, products_to_matrix

Place = tuple[int, int, int]  # of a matrix in its block: time, channel and polarisation
#: The polarisation of a fit of both feeds together, in a `Place`.
JOINT = -1
_BATCH_ENTRIES = 2**17
_STATE_SIGMAS = 3.0  # for the second polarisation of a signature that is already found
_OUTLIER_PROBABILITY = 1e-18  # 8σ: at the mask's edge the Galaxy is not Gaussian, and reaches 6σ


@dataclass(frozen=True, eq=False)
class MatrixFit:
    """The fit of one matrix.

    Attributes
    ----------
    fitted : (input, input) the samples that the factors were fitted to: present, unmasked and sound
    left_out : the rows and the columns of the samples that the fit found corrupt
    outliers : how many samples were left out, before the fit or by it
    least_power : for a joint fit, what a column of one feed's loadings must have to be more than noise
    """

    place: Place
    mask_wavelengths: float
    fit: FactorFit
    fitted: NDArray[np.bool_]
    left_out: tuple[NDArray[np.intp], ...]
    outliers: int
    least_power: float = 0.0

    @property
    def good(self) -> bool:
        return bool(self.fit.converged)

    @property
    def is_joint(self) -> bool:
        return self.place[2] == JOINT

    @property
    def loadings(self) -> NDArray:
        """(input, factor). The inputs of a joint fit are all X, then all Y."""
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


def fit_block(
    block: Block, settings: FitSettings, solver: str = "quasi-newton", *, joint: bool = False
) -> Iterator[MatrixFit]:
    """Fit each parallel-hand matrix that holds data, in order. The block is already averaged.

    With `joint`, both feeds are fitted as one matrix wherever there are cross hands. An unpolarised source
    is then two factors, so a fixed number of them is doubled.
    """
    matrices = masked_matrices(block, settings.mask, settings.factors)
    for is_joint, alike in groupby(
        _joined(block, matrices) if joint else matrices, lambda one: one[0][2] == JOINT
    ):
        n_feeds = 1 + is_joint
        n_factors = settings.factors and n_feeds * settings.factors
        fit: Callable[..., FactorFit] = partial(
            fit_factors, n_factors=n_factors, order=settings.order, solver=solver, workers=1
        )
        if is_joint and n_factors is None and settings.order == "bright":
            fit = _fit_jointly
        while batch := list(islice(alike, max(_BATCH_ENTRIES // (n_feeds * len(block.array)) ** 2, 1))):
            yield from _fit_batch(block, batch, fit, completes=n_factors is None)


def _fit_jointly(covariance: NDArray, *, mask: NDArray, n_samples: NDArray) -> FactorFit:
    """Least squares on (..., 2p, 2p) matrices, with the bright factors of both hands alone.

    So no source is lost that Stokes I would find. A wholly polarised signal is in both hands but is one
    factor, so factors far weaker than the hands' weakest are given up again.
    """
    fit, count = partial(fit_factors, solver="least-squares", workers=1), covariance.shape[-1] // 2
    fits = []
    for index in np.ndindex(covariance.shape[:-2]):
        matrix, masked, samples = covariance[index], mask[index], np.asarray(n_samples)[index]
        parallel = np.stack([matrix[:count, :count], matrix[count:, count:]])
        hands = fit(parallel, mask=masked[:count, :count], n_samples=samples)
        powers = power(hands.loadings).sum(axis=1)
        joint = fit(matrix, int(hands.n_factors.sum()), mask=masked, n_samples=samples)
        kept = int((power(joint.loadings).sum(axis=0) > powers[powers > 0].min(initial=np.inf) / 2).sum())
        fits.append(joint if kept == joint.n_factors else fit(matrix, kept, mask=masked, n_samples=samples))
    return FactorFit.stack(fits, covariance.shape[:-2]) if covariance.ndim > 2 else fits[0]


def _joined(
    block: Block, matrices: Iterable[tuple[Place, NDArray, float]]
) -> Iterator[tuple[Place, NDArray, float]]:
    for (time, channel), group in groupby(matrices, lambda one: one[0][:2]):
        _, masks, lengths = zip(*(hands := list(group)), strict=True)
        cross = block.covariance[time, channel, block.n_parallel :]
        if len(hands) == len(cross) == 2 and (np.abs(cross[0]) > 0)[~masks[0]].any():
            yield (time, channel, JOINT), np.tile(masks[0] | masks[1], (2, 2)), max(lengths)
        else:
            yield from hands


def _matrix(values: NDArray, place: Place) -> NDArray:
    if place[2] != JOINT:
        return values[place]
    matrix, own = products_to_matrix(values[place[:2]]), np.arange(values.shape[-1])
    matrix[own + len(own), own] = matrix[own, own + len(own)].conj()  # lossy compression makes them differ
    return matrix


def _fit_batch(
    block: Block,
    batch: Sequence[tuple[Place, NDArray, float]],
    fit: Callable[..., FactorFit],
    *,
    completes: bool,
) -> Iterator[MatrixFit]:
    places, masks, lengths = zip(*batch, strict=True)
    covariance, fitted = np.array([_matrix(block.covariance, place) for place in places]), ~np.array(masks)
    n_samples = np.array([block.n_samples[place[:2]] for place in places])
    fits, wild = _fit_robustly(covariance, ~fitted, n_samples, block.array.enu_m, fit)
    fitted &= np.isfinite(covariance) & ~wild
    for number, (place, one, samples) in enumerate(zip(places, fits, fitted, strict=True)):
        left_out, own = np.nonzero(wild[number]), place[:2] if place[2] == JOINT else place
        earlier = 0 if block.outliers is None else int(block.outliers[own].sum())
        samples &= one.used[:, None] & one.used
        matrix = MatrixFit(place, lengths[number], one, samples, left_out, earlier + len(left_out[0]) // 2)
        if matrix.is_joint and matrix.loadings.size:
            # The weakest factor keeps half its power in one feed or the other.
            matrix = replace(matrix, least_power=float(power(matrix.loadings).sum(axis=0).min() / 4))
        is_open = completes and matrix.least_power and matrix.good
        yield _with_both_states(matrix, covariance[number], masks[number]) if is_open else matrix


def _with_both_states(matrix: MatrixFit, covariance: NDArray, mask: NDArray) -> MatrixFit:
    """Add the weaker polarisation of each source that has only its stronger one among a joint fit's factors.

    Without it, a source near the threshold would look wholly polarised. It is sought along the signatures
    that are known already, where far less of it is significant.
    """
    loadings, fitted = matrix.loadings, matrix.fitted
    signatures = orthogonal(np.hstack(np.split(loadings, 2)))
    sizes = power(signatures).sum(axis=0)
    basis = np.kron(np.eye(2), (signatures / np.sqrt(sizes + (sizes == 0)))[:, sizes > matrix.least_power])
    if (missing := basis.shape[1] - loadings.shape[1]) <= 0:
        return matrix
    residual = np.where(fitted, covariance - loadings @ adjoint(loadings), 0)
    filled = fitted.sum() / matrix.fit.used.sum() ** 2
    values, vectors = np.linalg.eigh(adjoint(basis) @ residual @ basis / filled)
    sigma = np.sqrt(power(residual).sum() / fitted.sum() / filled)
    kept = (np.arange(len(values)) >= len(values) - missing) & (values > _STATE_SIGMAS * sigma)
    added = basis @ (vectors[:, kept] * np.sqrt(values[kept]))
    loadings, noise = np.hstack([loadings, added]), matrix.fit.noise - added @ adjoint(added) * mask
    return replace(
        matrix,
        fit=replace(matrix.fit, loadings=loadings, noise=noise, n_factors=np.asarray(loadings.shape[1])),
    )


def _fit_robustly(
    covariance: NDArray,
    masks: NDArray,
    n_samples: NDArray,
    enu_m: NDArray,
    fit: Callable[..., FactorFit],
) -> tuple[list[FactorFit], NDArray[np.bool_]]:
    """Fit (n, p, p) matrices without their outliers. Also returns (n, p, p) where those are.

    The greatest are sought before the fit, as each would take a factor, and the rest in its residual.
    """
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


def feed_loadings(block: Block, matrix: MatrixFit) -> dict[int, NDArray]:
    """The (antenna, factor) loadings of each feed that the fit holds."""
    if matrix.is_joint:
        return dict(enumerate(np.split(matrix.loadings, 2)))
    return {int(feeds([block.polarisations[matrix.place[2]]])[0, 0]): matrix.loadings}


def fitted_baselines(block: Block, fits: Iterable[MatrixFit]) -> NDArray[np.bool_]:
    """(time, channel, antenna, antenna) those that all fits of a time and channel used, if it has any."""
    count = len(block.array)
    fitted = np.zeros((*block.covariance.shape[:2], count, count), bool)
    for place, own in groupby(fits, lambda matrix: matrix.place[:2]):
        fitted[place] = np.all(
            [one.fitted[:count, :count] & one.fitted[-count:, -count:] for one in own], axis=0
        )
    return fitted


def sound_block(block: Block, fits: Iterable[MatrixFit]) -> Block:
    """With NaN for all that these fits do not hold: other matrices, and the inputs and samples left out."""
    unsound = np.ones(block.covariance.shape, bool)
    for matrix in fits:
        dropped = ~(matrix.fit.used[:, None] & matrix.fit.used)
        dropped[matrix.left_out] = True
        if matrix.is_joint:
            unsound[matrix.place[:2]] = matrix_to_products(dropped)
        else:
            unsound[matrix.place] = dropped
    return replace(block, covariance=np.where(unsound, np.nan, block.covariance)) if unsound.any() else block


def polarisation_name(block: Block, hand: int) -> str:
    return (
        "+".join(name[0] for name in block.polarisations[:2]) if hand == JOINT else block.polarisations[hand]
    )


def place_row(block: Block, place: Place) -> dict[str, Any]:
    """The columns that say which matrix a table's row is about."""
    time, channel, hand = place
    return {
        "time": frames.iso_time(block.times_s[time]),
        "frequency": float(block.frequencies_hz[channel]),
        "polarisation": polarisation_name(block, hand),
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
