"""The factor analysis of a block: mask the short baselines, and fit the bright factors of each matrix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor import FactorFit, fit_factors
from lofarfa.factor.stacks import adjoint, as_stack, diagonal, orthogonal, power
from lofarfa.factor.whitening import whiten
from lofarfa.settings.common import FitSettings
from lofarfa.sky import frames
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.noise import CORRUPT_PROBABILITY, fit_noise
from lofarfa.sky.predict import matrix_to_products, products_to_matrix

Place = tuple[int, int, int]  # of a matrix in its block: time, channel and polarisation
#: The polarisation of a fit of both feeds together, in a `Place`.
JOINT = -1
_BATCH_ENTRIES, _CACHED_ENTRIES = 2**19, 2**16  # of matrices that are fitted, and searched, together
_STATE_SIGMAS = 3.0  # for the second polarisation of a signature that is already found
_NOWHERE = (np.empty(0, np.intp),) * 2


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


class _Masked(NamedTuple):
    block: Block
    place: Place
    mask: NDArray
    mask_wavelengths: float


def masked_matrices(
    block: Block, wavelengths: float | None, n_factors: int | None = None
) -> Iterator[tuple[Place, NDArray, float]]:
    """Each parallel-hand matrix that holds cross-correlations, with its mask and that mask's length."""
    masks: dict[tuple[int, bytes], tuple[NDArray, float]] = {}
    for time, channel, hand in np.ndindex(*block.covariance.shape[:2], block.n_parallel):
        present = np.isfinite(block.covariance[time, channel, hand])
        if np.count_nonzero(present) == np.count_nonzero(present.diagonal()):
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
    yield from fit_blocks([block], settings, solver, joint=joint)[0]


def fit_blocks(
    blocks: Sequence[Block], settings: FitSettings, solver: str = "quasi-newton", *, joint: bool = False
) -> list[list[MatrixFit]]:
    """`fit_block` for each of several blocks of one array, which is quicker than one by one."""
    matrices: list[_Masked] = []
    for block in blocks:
        own = masked_matrices(block, settings.mask, settings.factors)
        matrices += [_Masked(block, *one) for one in (_joined(block, own) if joint else own)]
    fits: dict[Block, list[MatrixFit]] = {block: [] for block in blocks}
    for is_joint, alike in groupby(matrices, lambda one: one.place[2] == JOINT):
        n_feeds = 1 + is_joint
        n_factors = settings.factors and n_feeds * settings.factors
        fit: Callable[..., FactorFit] = partial(
            fit_factors, n_factors=n_factors, order=settings.order, solver=solver, workers=1
        )
        if is_joint and n_factors is None and settings.order == "bright":
            fit = _fit_jointly
        while batch := list(islice(alike, max(_BATCH_ENTRIES // (n_feeds * len(blocks[0].array)) ** 2, 1))):
            for one, matrix in zip(batch, _fit_batch(batch, fit, completes=n_factors is None), strict=True):
                fits[one.block].append(matrix)
    return [fits[block] for block in blocks]


def _fit_jointly(covariance: NDArray, *, mask: NDArray, n_samples: NDArray) -> FactorFit:
    """Least squares on (..., 2p, 2p) matrices, with the bright factors of both hands alone.

    So no source is lost that Stokes I would find. A wholly polarised signal is in both hands but is one
    factor, so factors far weaker than the hands' weakest are given up again.
    """
    fit, count = partial(fit_factors, solver="least-squares", workers=1), covariance.shape[-1] // 2
    matrices, samples = as_stack(covariance), np.ravel(n_samples)
    masks = np.broadcast_to(mask, matrices.shape)
    parallel = np.stack([matrices[:, :count, :count], matrices[:, count:, count:]], axis=1)
    hands = fit(parallel, mask=masks[:, None, :count, :count], n_samples=samples[:, None])
    powers, orders = power(hands.loadings).sum(axis=-2), hands.n_factors.sum(axis=1)
    least = powers.min(axis=(1, 2), where=powers > 0, initial=np.inf) / 2
    fits: dict[int, FactorFit] = {}
    for order in set(orders.tolist()):
        alike = np.flatnonzero(orders == order)
        joint = fit(matrices[alike], order, mask=masks[alike], n_samples=samples[alike])
        kept = (power(joint.loadings).sum(axis=1) > least[alike, None]).sum(axis=1)
        for number, (index, fewer) in enumerate(zip(alike.tolist(), kept.tolist(), strict=True)):
            fits[index] = joint[number]
            if fewer != fits[index].n_factors:
                fits[index] = fit(matrices[index], fewer, mask=masks[index], n_samples=samples[index])
    ordered = [fits[index] for index in range(len(matrices))]
    return FactorFit.stack(ordered, covariance.shape[:-2]) if covariance.ndim > 2 else fits[0]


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
    batch: Sequence[_Masked], fit: Callable[..., FactorFit], *, completes: bool
) -> Iterator[MatrixFit]:
    blocks, _, masks, lengths = zip(*batch, strict=True)
    covariance = np.array([_matrix(one.block.covariance, one.place) for one in batch])
    mask = masks[0] if all(one is masks[0] for one in masks) else np.array(masks)
    n_samples = np.array([one.block.n_samples[one.place[:2]] for one in batch])
    fitted = np.isfinite(covariance) & ~mask
    fits, wild = _fit_robustly(covariance, mask, fitted, n_samples, blocks[0].array.enu_m, fit)
    for number, ((block, place, *_), one, samples) in enumerate(zip(batch, fits, fitted, strict=True)):
        left_out, own = wild.get(number, _NOWHERE), place[:2] if place[2] == JOINT else place
        earlier = 0 if block.outliers is None else int(block.outliers[own].sum())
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
    mask: NDArray,
    fitted: NDArray,
    n_samples: NDArray,
    enu_m: NDArray,
    fit: Callable[..., FactorFit],
) -> tuple[list[FactorFit], dict[int, tuple[NDArray, ...]]]:
    """Fit (n, p, p) matrices without their outliers, and return the rows and columns of those by matrix.

    The greatest are sought before the fit, as each would take a factor, and the rest in its residual.
    Outliers become NaN in `covariance`, and all that the fits do not use becomes False in `fitted`.
    """
    scale = _amplitudes(covariance, fitted)
    found: dict[int, NDArray] = {}

    def leave_out(loadings: NDArray) -> Iterator[int]:
        for index, wild in _outliers(covariance, loadings, fitted, scale, enu_m):
            covariance[index, wild], fitted[index, wild] = np.nan, False
            found[index] = found.get(index, False) | wild
            yield index

    list(leave_out(covariance[..., :0]))
    first = fit(covariance, mask=mask, n_samples=n_samples)
    first = replace(first, noise=first.noise.astype(covariance.dtype, copy=False))  # a unit's are all held
    fits = [first[index] for index in range(len(covariance))]
    if not first.used.all():
        fitted &= first.used[:, None] & first.used[..., None]
    for index in leave_out(first.loadings):
        own_mask = mask if mask.ndim == 2 else mask[index]
        fits[index] = fit(covariance[index], mask=own_mask, n_samples=n_samples[index])
        fitted[index] &= np.outer(fits[index].used, fits[index].used)
    return fits, {index: np.nonzero(wild) for index, wild in found.items()}


def _amplitudes(covariance: NDArray, fitted: NDArray) -> NDArray:
    """(n, p) of the noise. Cross-correlations stand in for autocorrelations that are missing."""
    autos = diagonal(covariance).real
    if ((autos > 0) | ~fitted.any(axis=-1)).all():
        return np.sqrt(np.where(autos > 0, autos, 1))
    return whiten(covariance, fitted, trust=True, dtype=np.complex64).scale


def _outliers(
    covariance: NDArray, loadings: NDArray, fitted: NDArray, scale: NDArray, enu_m: NDArray
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """The matrices that have outliers in what factors leave of them, each with (p, p) where those are.

    They are the samples that outweigh all others of both their antennas, and that noise cannot explain.
    Lesser ones hardly bend the factors, and leaving one out would cost the matrix its likelihood.
    """
    step = max(1, _CACHED_ENTRIES // covariance[0].size)
    loadings, inverse = loadings.astype(covariance.dtype), (1 / scale).astype(covariance.real.dtype)
    for start in range(0, len(covariance), step):
        part = slice(start, start + step)
        residual = covariance[part]
        sizes = np.abs(residual - loadings[part] @ adjoint(loadings[part]) if loadings.size else residual)
        np.copyto(sizes, 0, where=~fitted[part])
        sizes *= inverse[part, :, None]
        sizes *= inverse[part, None]
        halves = np.sqrt(np.vecdot(sizes, sizes) / 2)
        for index in np.flatnonzero((sizes.max(axis=-1) > halves).sum(axis=-1) > 1).tolist():
            own = sizes[index]
            if (wild := (own > halves[index, :, None]) & (halves[index] < own.T)).any():
                present = fitted[start + index] & (covariance[start + index] != 0)
                wild &= fit_noise(own, present, enu_m, np.inf).outliers(own, CORRUPT_PROBABILITY)
                if (wild := wild & wild.T).any():
                    yield start + index, wild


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
        fitted[place] = True
        for one in own:
            fitted[place] &= one.fitted[:count, :count] & one.fitted[-count:, -count:]
    return fitted


def sound_block(block: Block, fits: Iterable[MatrixFit]) -> Block:
    """With NaN for all that these fits do not hold: other matrices, and the inputs and samples left out."""
    covariance, absent = block.covariance, np.ones(block.covariance.shape[:3], bool)
    for matrix in fits:
        place = matrix.place[:2] if matrix.is_joint else matrix.place
        absent[place] = False
        if len(matrix.left_out[0]) or not matrix.fit.used.all():
            dropped = ~np.outer(matrix.fit.used, matrix.fit.used)
            dropped[matrix.left_out] = True
            covariance = covariance.copy() if covariance is block.covariance else covariance
            covariance[place][matrix_to_products(dropped) if matrix.is_joint else dropped] = np.nan
    return replace(
        block,
        covariance=np.where(absent[..., None, None], np.nan, covariance) if absent.any() else covariance,
    )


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
