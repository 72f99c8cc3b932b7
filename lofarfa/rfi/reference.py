"""The steady reference: what the quietest integrations of a subband hold, and its bright factors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.low_rank import fit_low_rank
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import power
from lofarfa.factor.whitening import SKY_CORRELATION
from lofarfa.rfi.excess import exceeds_noise, fit_excess, is_lopsided, noise_edge
from lofarfa.rfi.samples import Samples, Sizes
from lofarfa.rfi.subband import STRONG, Subband, blends_sources
from lofarfa.settings.common import FitSettings
from lofarfa.sky.block import Block
from lofarfa.sky.block_fit import MatrixFit, fit_blocks, fit_row
from lofarfa.sky.mask import DEFAULT_WAVELENGTHS

_MOST_ROUNDS = 8
_MOST_PASSES = 4
_OUTLYING = 1.9  # times the usual rms of a difference
_FLICKER_SIGMAS = 8.0  # a source's measured power scatters by 1/√N of itself
_PARTNER = 0.1  # a second polarisation that is weaker than this, and than Cas A, is no factor
_MOST_FOR_LIKELIHOOD = 128  # antennas; beyond, holding Ψ positive takes seconds


@dataclass(frozen=True, eq=False)
class Reference:
    """The mean of the integrations, without what varies.

    Attributes
    ----------
    matrix : one matrix, which holds at `time_s` and `frequency_hz`
    autos : (input,) its autocorrelations; NaN where they are missing or not trusted
    is_static : whether most integrations hold nothing more
    distances : of all the integrations from it, if those are known already
    """

    matrix: Samples
    autos: NDArray[np.float64]
    time_s: float
    frequency_hz: float
    is_static: bool
    distances: Sizes | None = None


def _flicker_energies(mean: Samples, integrations: Samples) -> NDArray:
    """(integration,) the sum of squares that the mean's strongest factor may have made with the noise.

    That is what lies in its row and its column, as far as noise can explain it, unless its power has risen.
    """
    (strength,), vector, _ = leading_eigenpairs(mean.values[0])
    if integrations.present is mean.present:
        images = np.matvec(integrations.values, vector[:, 0]) - mean.values[0] @ vector[:, 0]
    else:
        images = np.matvec(integrations.minus(mean).values, vector[:, 0])
    rises = np.vecdot(vector[:, 0], images).real
    is_chance = rises < 0.5 * _FLICKER_SIGMAS * strength / np.sqrt(integrations.n_samples)
    along = 2 * np.vecdot(images, images).real - rises**2
    expected = 2 * (1 + strength) * (len(vector) + strength * _FLICKER_SIGMAS) / integrations.n_samples
    return np.minimum(along, expected) * is_chance


def _quiet(
    subband: Subband, integrations: Samples, mean: Samples, distances: Sizes
) -> tuple[NDArray[np.bool_], bool]:
    """(integration,) those that hold nothing beyond the mean of the chosen, and whether none holds more.

    RFI only ever adds power, so this finds the floor even where most integrations are above it. It starts
    from the `mean` of all, and their `distances` from that.
    """
    quiet, alike, part = np.ones(len(integrations), bool), True, integrations
    for number in range(_MOST_ROUNDS):
        if quiet.sum() < 2:
            break
        if number:
            part = integrations[quiet]
            distances = part.distances(mean := part.mean())
        # A mean that holds an integration shares its noise.
        n_samples = part.n_samples
        apart = distances._replace(n_samples=n_samples / (1 - n_samples / mean.n_samples).clip(1e-3))
        if not exceeds_noise(subband, apart).any():
            break
        levels = apart.rms() * np.sqrt(n_samples)
        beyond_flicker = apart._replace(energies=apart.energies - _flicker_energies(mean, part))
        if (found := exceeds_noise(subband, beyond_flicker)).any():
            values, vectors, least = leading_eigenpairs(part[found].minus(mean).values)
            top, vectors, own = values[:, 0], vectors[..., 0], n_samples[found]
            flicker = _FLICKER_SIGMAS * np.vecdot(vectors, vectors @ mean.values[0].T).real / np.sqrt(own)
            edges = noise_edge(subband, own) * np.sqrt(
                subband.variance(own) * own / (subband.hands >= 0).mean()
            )
            found[found] = (top > np.maximum(edges, flicker)) & is_lopsided(subband, top, least, own)
        # What has no low rank is no burst, but must not spoil the mean either.
        found |= levels > _OUTLYING * max(np.median(levels), 1)
        alike &= not found.any()
        if found.all() or not found.any():
            break
        quiet[quiet] = ~found
    return quiet, alike


def find_reference(
    subband: Subband, integrations: Samples, autos: NDArray, times_s: NDArray, known: NDArray
) -> Reference:
    """From whitened integrations at these times, with their (integration, input) autocorrelations.

    (integration, input, n) factors that are `known` to vary are no part of it.
    """
    integrations, autos = integrations.without(known), autos - power(known).sum(axis=2)
    distances = integrations.distances(matrix := integrations.mean())
    quiet, alike = _quiet(subband, integrations, matrix, distances)
    matrix, is_static = matrix if alike else integrations.mean(quiet), alike or bool(0.5 < quiet.mean() < 1)
    varying = known[..., :0]
    for _ in range(0 if alike else _MOST_PASSES):
        if not (changed := exceeds_noise(subband, integrations.distances(matrix))).any():
            break
        excess = fit_excess(subband, integrations[changed].minus(matrix))
        varying = np.zeros((*autos.shape, excess.loadings.shape[-1]), np.complex64)
        varying[changed] = excess.loadings
        none_is_quiet = varying[quiet].any(axis=(1, 2)).all()
        sound = excess.residual.rms() ** 2 * excess.residual.n_samples < _OUTLYING**2
        quiet[changed] |= (excess.ranks <= 2) & sound
        quiet |= ~changed
        matrix = integrations.without(varying).mean(quiet)
        if not none_is_quiet:  # else something moves through all integrations, and leaves the mean by degrees
            break
    weights = integrations.n_samples * quiet
    time_s = float(np.average(times_s, weights=weights))
    autos = autos - power(varying).sum(axis=2)
    weights = weights[:, None] * (np.isfinite(autos) & subband.has_autos)
    with np.errstate(invalid="ignore"):
        autos = (np.nan_to_num(autos) * weights).sum(axis=0) / weights.sum(axis=0)
    frequency_hz = float(subband.block.frequencies_hz.mean())
    return Reference(
        matrix, autos, time_s, frequency_hz, is_static, distances if alike and not known.size else None
    )


def reference_block(subband: Subband, reference: Reference) -> Block:
    """The reference as the other jobs take it."""
    block, count = subband.block, len(subband.block.array)
    whole = np.where(reference.matrix.present[0] > 0, reference.matrix.values[0], np.nan)
    np.fill_diagonal(whole, reference.autos)
    rows, columns = np.nonzero(subband.hands >= 0)
    order = np.argsort(subband.hands[rows, columns])
    rows, columns = rows[order], columns[order]
    return replace(
        block,
        covariance=whole.reshape(subband.n_feeds, count, subband.n_feeds, count)[rows, :, columns][
            None, None
        ],
        weights=np.ones((1, 1, 1, 1, 1)),
        n_samples=reference.matrix.n_samples[None],
        times_s=np.array([reference.time_s]),
        durations_s=block.durations_s.sum()[None],
        frequencies_hz=np.array([reference.frequency_hz]),
        spectra=None,
        gains=None,
        polarisations=tuple(block.polarisations[hand] for hand in subband.hands[rows, columns]),
    )


def _needs_likelihood(block: Block, fits: Sequence[MatrixFit]) -> bool:
    """Whether least squares has let a factor run away on a few antennas, beside strong RFI."""
    powers = [(own.mean(), median(own)) for fit in fits for own in power(fit.loadings.T)]
    return (
        any(mean > max(STRONG / 2, 2.5 * usual) for mean, usual in powers)
        and any(usual > STRONG for _, usual in powers)
        and len(block.array) <= _MOST_FOR_LIKELIHOOD
        and not blends_sources(block.array, block.frequencies_hz[0])
    )


def _join_feeds(subband: Subband, long: Samples, parts: list[NDArray]) -> NDArray:
    """Factors over both feeds, from each feed's own and the cross hands: one if polarised, else two."""
    count, split, total = len(parts[0]), parts[0].shape[1], sum(part.shape[1] for part in parts)
    apart = np.zeros((len(parts) * count, total), np.complex64)
    apart[:count, :split] = parts[0]
    apart[count:, split:] = parts[-1][: len(apart) - count, : total - split]
    if not (subband.has_cross_hands and total):
        return apart
    (first, second), coherence = parts, np.eye(total, dtype=complex)
    if 0 < split < total:
        cross, weights = long.values[0, :count, count:], long.present[0, :count, count:]
        left, right = (part.conj()[:, :, None] * part[:, None] for part in (first, second.conj()))
        normal = np.tensordot(left, np.tensordot(weights, right, 1), (0, 0)).swapaxes(1, 2)
        data = first.conj().T @ cross @ second
        normal = normal.reshape(data.size, data.size)
        sizes = np.sqrt(normal.diagonal().real)
        solved = np.linalg.lstsq(normal / np.outer(sizes, sizes), data.ravel() / sizes, rcond=1e-4)[0]
        coherence[split:, :split] = (solved / sizes).reshape(data.shape).conj().T
    values, vectors = np.linalg.eigh(coherence)
    start = apart @ (vectors * np.sqrt(values.clip(0)))
    start = start[:, (values > _PARTNER) | (power(start).sum(axis=0) > SKY_CORRELATION * count)]
    return fit_low_rank(long.values[0], long.present[0], start, tolerance=1e-3, max_steps=10).loadings


def steady_factors(
    cases: Sequence[tuple[Subband, Reference]], settings: FitSettings
) -> Iterator[tuple[NDArray, list[dict[str, Any]]]]:
    """(input, factor) each reference's bright factors, and their rows of fits.ecsv."""
    blocks, is_quick = [reference_block(*case).parallel_hands() for case in cases], settings.order == "bright"
    all_fits = fit_blocks(blocks, settings, "least-squares" if is_quick else "quasi-newton")
    for (subband, reference), block, fits in zip(cases, blocks, all_fits, strict=True):
        if is_quick and _needs_likelihood(block, fits):
            (fits,) = fit_blocks([block], settings)
        parts = [np.zeros((len(block.array), 0), complex)] * subband.n_feeds
        for fit in fits:
            if fit.good:
                parts[fit.place[2]] = fit.loadings[:, fit.loadings.any(axis=0)]
        factors = _join_feeds(subband, reference.matrix.on(subband.long), parts)
        # Beyond a shortened mask, what the fit leaves out is the Galaxy, and is not corrupt.
        sound = {"outliers": 0} if subband.mask_wavelengths < DEFAULT_WAVELENGTHS else {}
        yield factors, [fit_row(block, fit) | sound for fit in fits]
