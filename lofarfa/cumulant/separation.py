"""From a quadricovariance to signatures at the sensors, with their errors and their reliability."""

from dataclasses import dataclass

import numpy as np

from lofarfa.cumulant import limits
from lofarfa.cumulant.components import Components, signatures_outside
from lofarfa.cumulant.decomposition import fit_kurtoses, rank_one_terms
from lofarfa.cumulant.matching import match_columns
from lofarfa.cumulant.moments import Quadricovariance
from lofarfa.cumulant.reliability import GAUSSIAN, MAX_IMPURITY, distorts, find_problems
from lofarfa.cumulant.samples import VoltageSamples
from lofarfa.cumulant.spectrum import (
    NEGLIGIBLE,
    all_eigenpairs,
    count_significant,
    dominant_eigenpairs,
    noise_level,
)
from lofarfa.errors import InputError


@dataclass(frozen=True)
class Separation:
    """Signatures of the non-Gaussian sources, by falling |kurtosis|. Check `reliable` before using them.

    Attributes
    ----------
    mixing : (sensors, sources)
        Unit columns, each with its largest element real and positive.
    kurtoses : (sources,)
        E|s|⁴ − 2(E|s|²)² − |E s²|² of the signal s that multiplies each column, in the samples' units.
    errors : (sources,)
        Estimated relative error of each column; NaN for a cumulant that was given without its noise.
    residual : float
        ‖K − model‖ / ‖K‖ for the components that were decomposed. It includes the sampling noise.
    converged : bool
    n_components : int
        How many principal components were decomposed.
    problems : tuple of str
        Each reason to distrust the result, with its cure.
    """

    mixing: np.ndarray
    kurtoses: np.ndarray
    errors: np.ndarray
    residual: float
    converged: bool
    n_components: int
    problems: tuple[str, ...]

    @property
    def n_sources(self) -> int:
        return self.mixing.shape[1]

    @property
    def reliable(self) -> bool:
        return not self.problems


@dataclass(frozen=True)
class Eigenspectrum:
    """Eigenpairs of K by falling magnitude, and how many are sources, where that can be told."""

    values: np.ndarray
    vectors: np.ndarray
    n_detected: int | None


def spectrum_of(cumulant: Quadricovariance, n_sources: int | None) -> Eigenspectrum:
    if n_sources and not len(cumulant.noise):
        return Eigenspectrum(*dominant_eigenpairs(cumulant.matrix, n_sources), None)
    values, vectors = all_eigenpairs(cumulant.matrix)
    return Eigenspectrum(values, vectors, count_significant(values, vectors, cumulant.noise))


def _source_count(cumulant: Quadricovariance, spectrum: Eigenspectrum, asked: int | None, method: str) -> int:
    """The number of sources to separate, once it is clear that the method can."""
    count = asked or spectrum.n_detected
    if not count or not spectrum.values[0]:
        raise InputError(GAUSSIAN)
    if not asked and not len(cumulant.noise) and count == len(cumulant.matrix) > 1:
        raise InputError("this cumulant has full rank and its noise is unknown; give the number of sources")
    limits.require_identifiable(count, cumulant.coordinates.size, method, cumulant.coordinates.is_complex)
    if method == "foobi2":
        _require_one_sign(cumulant, spectrum, count)
    return count


def _require_one_sign(cumulant: Quadricovariance, spectrum: Eigenspectrum, count: int) -> None:
    """Refuse eigenvalues of both signs if they are far above the noise. Doubtful ones are only reported."""
    values = spectrum.values[:count][: spectrum.n_detected]
    floor = NEGLIGIBLE * abs(spectrum.values[0])
    if len(cumulant.noise) and len(set(np.sign(values))) > 1:
        floor = max(floor, 3 * noise_level(cumulant.noise, spectrum.vectors[:, : len(values)]))
    signs = np.sign(values[np.abs(values) > floor])
    if len(set(signs)) > 1:
        raise InputError(
            f"FOOBI-2 needs kurtoses of one sign, but these are mixed: {np.sum(signs > 0)} positive (pulsed) "
            f"and {np.sum(signs < 0)} negative (steady); use FOOBI"
        )


def _sources_first(values: np.ndarray, vectors: np.ndarray, method: str) -> tuple[np.ndarray, np.ndarray]:
    """For FOOBI-2, eigenvalues of the wrong sign are noise however large: put them last."""
    order = np.argsort((method == "foobi2") & (np.sign(values) != np.sign(values[0])), kind="stable")
    return values[order], vectors[:, order]


def _variances(
    cumulant: Quadricovariance, mixing: np.ndarray, components: Components, method: str
) -> np.ndarray:
    """Squared relative errors of the columns of `mixing`: how far draws of K's own noise move them.

    K already holds its noise once. A whole draw on top would break marginal separations that are
    sound, so half of one is added and the shift is doubled.
    """
    count = mixing.shape[1]
    shifts = []
    for draw in cumulant.noise:
        values, vectors = _sources_first(*dominant_eigenpairs(cumulant.matrix + draw / 2, count), method)
        moved = rank_one_terms(values[:count], vectors[:, :count], cumulant.coordinates, method)
        shifts.append(2 * match_columns(mixing, components.backward @ moved.columns)[1])
    return np.mean(np.square(shifts), axis=0) if shifts else np.full(count, np.nan)


def _noise(cumulant: Quadricovariance, values: np.ndarray, vectors: np.ndarray, count: int) -> float:
    """The largest eigenvalue of noise beyond `count` sources: measured, or else the largest that is left."""
    if len(cumulant.noise):
        return noise_level(cumulant.noise, vectors[:, :count])
    return float(np.abs(values[count:]).max(initial=0))


def separate(
    cumulant: Quadricovariance,
    spectrum: Eigenspectrum,
    asked: int | None,
    method: str,
    components: Components,
    record: tuple[VoltageSamples, np.ndarray, int] | None,
) -> Separation:
    """Decompose, return to the sensors, and check. `record` is given if components were left out."""
    count = _source_count(cumulant, spectrum, asked, method)
    values, vectors = _sources_first(spectrum.values, spectrum.vectors, method)
    terms = rank_one_terms(values[:count], vectors[:, :count], cumulant.coordinates, method)
    # Pulses that overlap by chance add small eigenvalues that are not sources: their terms are not rank one.
    pure = int(np.sum(terms.impurity <= MAX_IMPURITY))
    doubtful = not asked and len(cumulant.noise) and 0 < pure < count
    if doubtful and not distorts(values[pure], values[pure - 1], _noise(cumulant, values, vectors, pure)):
        count = pure
        terms = rank_one_terms(values[:count], vectors[:, :count], cumulant.coordinates, method)
    kurtoses, residual = fit_kurtoses(cumulant.matrix, terms.columns, cumulant.coordinates)
    mixing = components.backward @ terms.columns
    variances = _variances(cumulant, mixing, components, method)
    if record is not None:
        missing, draws = signatures_outside(*record, components, terms.columns, kurtoses)
        mixing = mixing + missing
        variances += np.mean(np.linalg.norm(draws, axis=1) ** 2, axis=0) / np.linalg.norm(mixing, axis=0) ** 2
    errors = np.sqrt(np.minimum(variances, 1))
    noise = _noise(cumulant, values, vectors, count)

    norms = np.linalg.norm(mixing, axis=0)
    mixing = mixing / (norms * np.sign(mixing[np.abs(mixing).argmax(axis=0), np.arange(count)]))
    order = np.argsort(-norms * np.abs(kurtoses) ** 0.25)
    return Separation(
        mixing=mixing[:, order],
        kurtoses=(kurtoses * norms**4)[order],
        errors=errors[order],
        residual=residual,
        converged=terms.rotation.converged,
        n_components=len(components),
        problems=find_problems(terms, values, spectrum.n_detected, noise, errors, counted=not asked),
    )
