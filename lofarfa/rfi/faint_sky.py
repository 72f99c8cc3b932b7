"""The sky that is no bright factor: the Galaxy beyond the mask, and faint sources.

A free factor takes along the part of the sky that resembles it. With that sky modelled, it does not.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.low_rank import LowRankFit, fit_low_rank
from lofarfa.factor.robust import median, robust_sigma
from lofarfa.factor.stacks import adjoint, power
from lofarfa.rfi.background import Background
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import normalised, span
from lofarfa.sky import frames
from lofarfa.sky.imager import pixel_directions, sky_image
from lofarfa.sky.mask import distances_m
from lofarfa.sky.noise import fit_noise
from lofarfa.sky.wavefront import Wavefront, nearest_plane_waves

_ROUNDS = 2
_PEAK_SIGMAS = 4.5  # noise gives such a peak in one image of 300
_RESOLVED = 0.65  # of a source's signature, that is unlike the factors; else it may be their own smear
_COMPACT = 0.7  # of a point's flux, that the longer half of the baselines see at least
_SECOND_NULL = 2.2  # beams from a source
_SETTLED_RAD = 0.03  # of phase: an error that costs a source a thousandth of its flux
_MOST_PEAKS = 10  # in each round
_pixels = lru_cache(maxsize=2)(pixel_directions)


class FaintSky(NamedTuple):
    galaxy: Samples  # one matrix, on all baselines
    model: Samples  # the same with the sources
    loadings: NDArray  # (input, n) the bright factors, refitted beside it
    peaks: list[tuple[Wavefront, float]]  # the sources that have no name, with their power over the noise


def galaxy_power(background: Background) -> float:
    """The power, over the noise, of the strongest factor that the Galaxy gives beyond the mask."""
    subband, count = background.subband, len(background.array)
    if subband.block.tracks:
        return 0.0
    galaxy = background.fitted_galaxy.values[0] if background.gains.confirmed else background.galaxy
    return float(leading_eigenpairs(galaxy[:count, :count] * subband.long[:count, :count]).values[0] / count)


def _peaks(background: Background, weighted: NDArray, weights: NDArray, known: NDArray) -> list[Wavefront]:
    """The points in the Stokes I image of a weighted residual, half a beam or more from those `known`."""
    array, frequency_hz, beam = background.array, background.reference.frequency_hz, background.beam
    gains, shape = background.gains.values.astype(np.complex64), (background.subband.n_feeds, len(array)) * 2
    matrix = np.trace((weighted * np.outer(gains.conj(), gains)).reshape(shape), axis1=0, axis2=2)
    size = int(np.clip(16 * np.ceil(0.4 / beam), 32, 1024))
    image = sky_image(matrix, array.enu_m, frequency_hz, size)
    bright = image > _PEAK_SIGMAS * robust_sigma(image.ravel())
    if not bright.any():
        return []
    places = _pixels(size)[bright][np.argsort(-image[bright])]
    places = places[(np.linalg.norm(places[:, None, :2] - known[:, :2], axis=2) > beam / 2).all(axis=1)]
    peaks = np.zeros((0, 3))
    while len(places) and len(peaks) < _MOST_PEAKS:
        peaks = np.vstack([peaks, places[0]])
        places = places[np.linalg.norm(places[:, :2] - places[0, :2], axis=1) > beam]
    lengths, weights = distances_m(array.enu_m), weights[: len(array), : len(array)]
    far = lengths > median(lengths[weights > 0] if weights.any() else lengths.ravel())
    wavefronts = frames.steering(array.enu_m, frequency_hz, peaks).astype(np.complex64)
    seen, seen_far = matrix @ wavefronts / weights.sum(), (matrix * far) @ wavefronts / (weights * far).sum()
    fluxes, fluxes_far = (np.vecdot(wavefronts.T, own.T).real for own in (seen, seen_far))
    if not (compact := fluxes_far > _COMPACT * fluxes).any():
        return []
    peaks, bases = peaks[compact], normalised(seen).T[compact, :, None]
    waves = nearest_plane_waves(bases, array.enu_m, frequency_hz, peaks, _SETTLED_RAD)
    return [
        wave
        for wave, peak in zip(waves, peaks, strict=True)
        if np.hypot(*(wave.parameters[:2] - peak[:2])) < beam / 2
    ]


def _coherencies(signatures: NDArray, loadings: NDArray, weighted: NDArray, weights: NDArray) -> NDArray:
    """(source, feed, feed) of (feed, antenna, source) signatures, in a residual that the factors have left.

    That holds only the part of each source which is unlike them. One that is not resolved gets nothing.
    """
    n_feeds, count, n_sources = signatures.shape
    bases = [span(own) for own in normalised(loadings).reshape(n_feeds, count, -1)]
    unlike = np.array(
        [own - basis @ (adjoint(basis) @ own) for own, basis in zip(signatures, bases, strict=True)]
    )
    unlike *= power(unlike).sum(axis=1, keepdims=True) > _RESOLVED * power(signatures).sum(
        axis=1, keepdims=True
    )
    products = (unlike.conj()[..., None] * unlike[..., None, :]).reshape(n_feeds, count, -1)
    products = products.astype(np.complex64, order="C")
    weighted, weights = (
        matrix.reshape(n_feeds, count, n_feeds, count).swapaxes(1, 2)
        for matrix in (weighted, weights.astype(np.float32, copy=False))
    )
    seen = (weights.mT @ products[:, None].view(np.float32)).view(np.complex64)
    normal = (products.conj() * seen).sum(axis=2)
    data = (unlike.conj()[:, None] * (weighted @ unlike)).sum(axis=2)
    normal = normal.reshape(n_feeds, n_feeds, n_sources, n_sources)
    return np.matvec(np.linalg.pinv(normal, 1e-3, hermitian=True), data).transpose(2, 0, 1)


def fit_faint_sky(background: Background, loadings: NDArray, skip: ArrayLike = ()) -> FaintSky:
    """Fit faint sources and the reference's bright factors in turn, but no source at directions to `skip`."""
    subband, array, reference = background.subband, background.array, background.reference
    data, gains = reference.matrix.on(subband.long), background.gains.values.reshape(subband.n_feeds, -1, 1)
    galaxy = background.fitted_galaxy
    noise = fit_noise(
        data.minus(galaxy).without(loadings).values[0], data.present[0], array.enu_m, data.n_samples[0]
    )
    weights, skipped = noise.weights(data.present[0]), np.reshape(skip, (-1, 3))
    enu = np.reshape(list(background.sources.values()), (-1, 3))
    enu = enu[(np.linalg.norm(enu[:, None] - skipped, axis=2) > background.beam / 2).all(axis=1)]
    waves: list[Wavefront] = []
    points, powers = np.zeros_like(data.values[0]), np.zeros(len(enu) + _ROUNDS * _MOST_PEAKS)

    def refit(start: NDArray) -> LowRankFit:
        rest = data.values[0] - (galaxy.values[0] + points) * data.present[0]
        return fit_low_rank(rest, weights, start, tolerance=1e-3, max_steps=10)

    fit = refit(loadings)
    # The first round is for the named sources, whose sidelobes would hide the rest.
    for number in range(_ROUNDS + 1):
        found = _peaks(background, fit.residual, weights, np.vstack([enu, skipped])) if number else []
        if number > 1:  # so faint, and so near a source that goes, a peak cannot be told from its errors
            offsets = (np.linalg.norm((skipped - wave.enu)[:, :2], axis=1) for wave in found)
            found = list(compress(found, ((own > _SECOND_NULL * background.beam).all() for own in offsets)))
        if number and not (found or waves):
            break
        waves, enu = waves + found, np.vstack([enu, *(wave.enu for wave in found)])
        if len(enu):
            signatures = (gains * frames.steering(array.enu_m, reference.frequency_hz, enu)).astype(
                np.complex64
            )
            coherencies = _coherencies(signatures, fit.loadings, fit.residual, weights)
            products = signatures[:, None] * coherencies.transpose(1, 2, 0)[:, :, None] @ adjoint(signatures)
            points += products.swapaxes(1, 2).reshape(points.shape)
            powers[: len(enu)] += (coherencies.diagonal(0, 1, 2).real * power(gains).mean(axis=(1, 2))).max(
                axis=1
            )
        galaxy = galaxy if number else background.fit_galaxy(fit.loadings)
        fit = refit(fit.loadings)
    model = replace(galaxy, values=galaxy.values + points * galaxy.present)
    peaks = zip(waves, powers[len(enu) - len(waves) :].tolist(), strict=False)
    return FaintSky(galaxy, model, fit.loadings, list(peaks))


def trusted_model(background: Background, faint: FaintSky) -> Samples:
    """The model, with the Galaxy scaled by its correlation with the data beyond the mask.

    Near one bright source, a smooth Galaxy can be further from the truth than none.
    """
    galaxy, points = faint.galaxy.values, faint.model.values - faint.galaxy.values
    left = (background.reference.matrix.without(faint.loadings).values - points) * background.subband.long
    long = galaxy * background.subband.long
    correlation = np.vdot(long, left).real / (np.linalg.norm(long) * np.linalg.norm(left) or 1)
    return replace(faint.model, values=points + np.float32(max(correlation, 0)) * galaxy)
