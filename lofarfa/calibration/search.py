"""From cold starts to the model that the sky bears out best."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration import descent, evidence
from lofarfa.calibration.calibrators import CalibratorSky
from lofarfa.calibration.descent import TINY, Model, energy, squared, unit
from lofarfa.calibration.scaling import Scaled, with_another_factor
from lofarfa.calibration.start import alike, candidates, start_powers
from lofarfa.factor.kernels import middle

_MOST_FACTORS = 4  # besides the strong ones
_FACTOR_OVER_NOISE = 6.5  # explained squares per antenna, in residual variances; noise alone gives 4 or less
_FACTOR_OVER_SOURCES = 0.02  # a factor that explains less than this share of theirs bends no gain
_TAKEN = 0.7  # the share of a calibrator's signature in the factors, above which they have taken it
_RIVALLING = 0.6  # a factor's power over the brightest calibrator's
_DEAF = 0.55  # an amplitude that no interferer's pull explains
_GALAXY_PASSES, _AT_REST = 5, 0.997  # the mean cosine of the phases' last change
_FACTOR_PRICE = 1.15  # by how much a factor must lower the residual variance to be preferred
_ROUNDS, _TRIES = 4, 2
_RIVAL, _LAST_RESORT = 0.2, 0.5  # starts this close in merit are tried after a good fit, and after a bad one
_ROUGH, _FINE = 0.015, 0.004
_MOST_TYPICAL_ERROR = 0.25  # radians; gains fitted to noise seem to have 0.35 or more


@dataclass(frozen=True, eq=False)
class Attempt:
    """A model of `scaled`, the (used antenna,) relative errors of its gains, and what speaks for it."""

    scaled: Scaled
    model: Model
    errors: NDArray[np.float64]
    found: evidence.Evidence
    steps: int


def _handed_over(model: Model) -> Model:
    """Factors that have taken a calibrator's signature, such as a flaring Sun's, give it their power."""
    factors, powers, signatures = model.factors, model.powers.copy(), model.signatures
    while factors.shape[1]:
        gram = factors.conj().T @ factors
        mixing = np.linalg.solve(gram + np.diag(1e-5 * gram.diagonal() + TINY), factors.conj().T @ signatures)
        shares = squared(factors @ mixing).sum(axis=0) / squared(model.gains).sum()
        shares *= model.limits.diagonal() == 1
        source = shares.argmax()
        if shares[source] < _TAKEN:
            break
        powers[source] += shares[source] / squared(mixing[:, source]).sum()
        factors = factors @ np.linalg.qr(mixing[:, [source]], mode="complete")[0][:, 1:]
    return replace(model, powers=powers, factors=factors)


def _held_amplitudes(model: Model, residual: NDArray, overlap: NDArray) -> Model:
    """Amplitudes of 1, but for antennas that hardly see the sky, whose rows a factor would else cancel."""
    pull = ((residual @ model.signatures) * model.vectors.conj()) @ model.powers
    estimates = model.gains + pull / (descent.curvatures(overlap, model.powers) + TINY)
    sizes = np.abs(estimates) / (np.abs(estimates).mean() + TINY)
    return replace(model, gains=np.where(sizes < _DEAF, unit(estimates) * sizes, unit(model.gains)))


def _rivals(model: Model) -> NDArray[np.complex64]:
    """The factors that are about as strong as the brightest calibrator, or stronger."""
    factors = descent.orthogonal(model.factors)
    return factors[:, squared(factors).mean(axis=0) > _RIVALLING * model.powers.max()]


def _with_factors(
    scaled: Scaled, overlap: NDArray, model: Model, room: int, *, needed_only: bool
) -> tuple[Model, int]:
    """Add up to `room` factors, one at a time. Returns the steps taken too."""
    data, weights, gram, total = scaled.data, scaled.weights, overlap.sum(axis=0), 0
    for _ in range(room):
        residual = model.residual(data, weights)
        factor, explained = descent.leading_factor(residual, weights)
        least = max(
            _FACTOR_OVER_NOISE * len(data) * energy(residual) / weights.sum(),
            _FACTOR_OVER_SOURCES * (model.powers @ gram @ model.powers),
        )
        if needed_only and explained <= least:
            break
        model = _held_amplitudes(model, residual, overlap) if model.factors.size else model
        model = replace(model, factors=np.concatenate([model.factors, factor], axis=1))
        model, steps = descent.refine(data, weights, overlap, model, amplitudes=False, tolerance=_ROUGH)
        total += steps
    return model, total


def _follow(scaled: Scaled, overlap: NDArray, model: Model, n_factors: int | None) -> tuple[Model, int]:
    """From a start, add the factors that would else bend the gains, then free the amplitudes."""
    refine, steps = partial(descent.refine, scaled.data, scaled.weights, overlap), [0] * 5
    model = _handed_over(model)
    model = replace(model, factors=model.factors[:, :n_factors])
    model = _held_amplitudes(model, model.residual(scaled.data, scaled.weights), overlap)
    if model.factors.size:
        model, steps[0] = refine(model, amplitudes=False, tolerance=_ROUGH)
    if n_factors is not None:
        room = n_factors - model.factors.shape[1]
        model, steps[1] = _with_factors(scaled, overlap, model, room, needed_only=False)
    else:
        room = min(_MOST_FACTORS, int(scaled.weights.sum(axis=1).mean()) // 6)
        model, steps[1] = _with_factors(scaled, overlap, model, room, needed_only=True)
        model = _handed_over(model)
        if (rivals := _rivals(model)).size:
            # Only even amplitudes tell these from the calibrator. They pull gently, and minor factors that
            # make up for a bent signature would hold it where it is.
            model, steps[2] = refine(replace(model, factors=rivals), amplitudes=False, tolerance=_FINE / 2)
            model, steps[3] = _with_factors(scaled, overlap, model, room, needed_only=True)
    model, steps[4] = refine(model, amplitudes=True, tolerance=_FINE)
    return model, sum(steps)


def _uncertainty(scaled: Scaled, overlap: NDArray, model: Model) -> tuple[float, NDArray[np.float64]]:
    """The residual's variance per baseline, and the (antenna,) relative errors of the gains."""
    counts = scaled.weights.sum(axis=1)
    counts = counts * max(0.05, 1 - 2 * (1 + model.factors.shape[1]) / float(counts.mean()))  # less the fit's
    squares = squared(model.residual(scaled.data, scaled.weights)).sum(axis=1)
    information = 2 * descent.curvatures(overlap, model.powers.astype(float)) * squared(model.gains)
    errors = np.sqrt(squares / counts / (information + TINY)).clip(_FINE / 4, np.pi)
    return float(squares.sum() / counts.sum()), errors


def _without_galaxy(attempt: Attempt, sky: CalibratorSky, overlap: NDArray, n_factors: int | None) -> Attempt:
    """Where the mask had to be shortened, fit again with the Galaxy's model taken off the short baselines."""
    scaled, total = attempt.scaled, attempt.steps
    if not (sky.short[scaled.used][:, scaled.used] * scaled.weights).any():
        return attempt
    diffuse = sky.diffuse[scaled.used][:, scaled.used] * scaled.weights
    diffuse /= np.abs(diffuse).max()
    fits = []
    # A strong factor may be an interferer, or the Galaxy itself: start with it, and without.
    rivals = _rivals(attempt.model)
    for factors in (rivals, rivals[:, :0])[: 1 + bool(rivals.size)]:
        model = replace(attempt.model, factors=factors)
        for number in range(_GALAXY_PASSES):
            galaxy = diffuse * np.outer(model.gains, model.gains.conj())
            size = np.vdot(galaxy, model.residual(scaled.data, scaled.weights)).real / (energy(galaxy) + TINY)
            cleaned = replace(scaled, data=scaled.data - max(float(size), 0) * galaxy)
            start = replace(model, gains=unit(model.gains))
            fit, steps = _follow(cleaned, overlap, start, n_factors if number else factors.shape[1])
            total, model = total + steps, replace(fit, factors=_rivals(fit))
            if number and abs(np.vdot(unit(fit.gains), start.gains)) > _AT_REST * len(start.gains):
                break
        variance, errors = _uncertainty(cleaned, overlap, fit)
        if abs(np.vdot(unit(fit.gains), unit(attempt.model.gains))) > 0.5 * len(fit.gains):
            fits.append((variance * _FACTOR_PRICE ** fit.factors.shape[1], fit, errors))
    if not fits:
        return attempt
    _, model, errors = min(fits, key=lambda fit: fit[0])
    return Attempt(scaled, model, errors, attempt.found, total)


def _attempts(
    scaled: Scaled, sky: CalibratorSky, overlap: NDArray, n_factors: int | None
) -> Iterator[Attempt]:
    """Follow up the most promising start, and those that come close."""
    weights, gram = scaled.weights, overlap.sum(axis=0)
    vectors, diffuse = sky.vectors[scaled.used], sky.diffuse[scaled.used][:, scaled.used]
    test = evidence.galaxy_test(scaled.short, diffuse, scaled.strong)
    phases, powers, merits = candidates(scaled.rest, weights, scaled.strong, vectors, sky.limits, gram, test)
    margin = _LAST_RESORT
    for start in range(min(len(merits), _TRIES)):
        if merits[start] < merits[0] - margin:
            return
        model = Model(vectors, phases[start], powers[start], scaled.strong, sky.limits)
        model, steps = _follow(scaled, overlap, model, n_factors)
        variance, errors = _uncertainty(scaled, overlap, model)
        without_bright = evidence.galaxy_test(scaled.short, diffuse, model.loadings)
        found = evidence.weigh(model, variance, gram, without_bright, sky)
        if not middle(errors) < _MOST_TYPICAL_ERROR:
            found = replace(found, status=evidence.ONLY_NOISE)
        yield Attempt(scaled, model, errors, found, steps)
        margin = _RIVAL if found.settled else _LAST_RESORT if found.status != evidence.ONLY_NOISE else 0


def follow_on(scaled: Scaled, sky: CalibratorSky, n_factors: int | None, earlier: NDArray) -> Attempt | None:
    """From the (antenna,) gains of a good solution just before; None unless they clearly still hold."""
    vectors = sky.vectors[scaled.used]
    phases = unit(np.nan_to_num(earlier[scaled.used], nan=1).astype(np.complex64))
    overlap = descent.overlaps(vectors, scaled.weights)
    gram = overlap.sum(axis=0)
    powers = start_powers(scaled.rest, phases[None], vectors, sky.limits, gram)[0]
    model = Model(vectors, phases, powers, scaled.strong, sky.limits)
    model, steps = _follow(scaled, overlap, model, n_factors)
    variance, errors = _uncertainty(scaled, overlap, model)
    if not (alike(unit(model.gains), phases) and (found := evidence.still_holds(model, variance, gram))):
        return None
    return _without_galaxy(Attempt(scaled, model, errors, found, steps), sky, overlap, n_factors)


def search(scaled: Scaled, sky: CalibratorSky, n_factors: int | None, rounds: int = _ROUNDS) -> Attempt:
    """The best attempt, with the steps of all.

    An interferer a few times as strong as the calibrators spoils the starts. So while no attempt is beyond
    doubt, the leading factor is taken out exactly, and the rest is searched again.
    """
    overlap = descent.overlaps(sky.vectors[scaled.used], scaled.weights)
    kept: list[Attempt] = []
    steps = 0
    for number in range(1, rounds + 1):
        for attempt in _attempts(scaled, sky, overlap, n_factors):
            steps += attempt.steps
            phases = unit(attempt.model.gains)
            if not any(old.found.settled and alike(phases, unit(old.model.gains)) for old in kept):
                kept.append(attempt)
        best = max(kept, key=lambda attempt: attempt.found.rank)
        if best.found.settled or best.found.status == evidence.ONLY_NOISE or number == rounds:
            break
        if (deeper := with_another_factor(scaled)) is None:
            break
        scaled = deeper
    best = replace(best, steps=steps)
    return _without_galaxy(best, sky, overlap, n_factors) if best.found.status == evidence.OK else best
