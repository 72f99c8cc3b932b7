"""Spectra as a file stores them give what the same data give as matrices."""

from dataclasses import replace

import numpy as np
import pytest

from lofarfa.sky.frames import SPEED_OF_LIGHT
from lofarfa.sky.predict import POLARISATIONS, matrix_to_products
from lofarfa.sky.spectra import Spectra, joined_in_time, matrices_to_spectra

N_TIMES, N_CHANNELS, N_ANTENNAS = 4, 6, 5
FIELDS = {
    "n_samples": np.full((N_TIMES, N_CHANNELS), 3e4),
    "frequencies_hz": 60e6 + 3e4 * np.arange(N_CHANNELS),
    "channel_width_hz": 3e4,
    "channels_per_subband": N_CHANNELS,
}


@pytest.fixture(params=range(4))
def both(request):
    """Matrices, and their rows: shuffled, some turned round, phased, scaled, and with gaps or conjugated."""
    random, has_gaps, conjugate = np.random.default_rng(request.param), *divmod(request.param, 2)
    whole = random.normal(size=(N_TIMES, N_CHANNELS, 2 * N_ANTENNAS, 2 * N_ANTENNAS, 2)) @ [1, 1j]
    if has_gaps:
        whole[random.random(whole.shape) < 0.1] = np.nan
    matrices = matrix_to_products(whole + whole.conj().mT)
    first, second = random.permuted(random.permutation(np.transpose(np.triu_indices(N_ANTENNAS))), axis=1).T
    w_m = (first != second) * (100 * random.normal(size=len(first)) + 0.3 * np.arange(N_TIMES)[:, None])
    values = matrices[:, :, [0, 2, 3, 1]][..., first, second].transpose(0, 3, 1, 2)
    values = (values.conj() if conjugate else values) / 2
    values *= np.exp(-2j * np.pi * w_m[..., None] * FIELDS["frequencies_hz"] / SPEED_OF_LIGHT)[..., None]
    return matrices, Spectra(
        values=np.ascontiguousarray(np.nan_to_num(values), np.complex64),
        present=np.isfinite(values) if has_gaps else None,
        first=first,
        second=second,
        n_antennas=N_ANTENNAS,
        correlations=("XX", "XY", "YX", "YY"),
        polarisations=POLARISATIONS,
        w_m=w_m,
        conjugate=bool(conjugate),
        scale=2.0,
        **FIELDS,
    )


def all_matrices(spectra):
    shape = spectra.n_samples.shape
    return spectra.matrices(*np.indices(shape).reshape(2, -1)).reshape(*shape, 4, N_ANTENNAS, N_ANTENNAS)


def mean(values, axis):
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)


def test_samples_and_autocorrelations(both):
    matrices, spectra = both
    for own in (spectra, matrices_to_spectra(matrices, POLARISATIONS, **FIELDS)):
        np.testing.assert_allclose(all_matrices(own), matrices, atol=1e-5)
        autos = np.nan_to_num(matrices[:, :, :2].diagonal(0, 3, 4).real)
        np.testing.assert_allclose(own.autocorrelations(["XX", "YY"]), autos, atol=1e-5)
    rejoined = joined_in_time([spectra.at(np.s_[:1]), spectra.at(np.s_[1:])])
    np.testing.assert_allclose(all_matrices(rejoined), matrices, atol=1e-5)


def test_means_over_channels_and_over_times(both):
    matrices, spectra = both
    chosen = np.ones((N_TIMES, N_CHANNELS), bool)
    chosen[1], chosen[2, 3], chosen[3, 0] = False, False, False
    masked, times = np.where(chosen[..., None, None, None], matrices, np.nan), np.array([0, 2, 3])
    np.testing.assert_allclose(spectra.channel_means(times, chosen[times]), mean(masked, 1)[times], atol=5e-3)
    halves = replace(spectra, channels_per_subband=3).averaged(times)
    np.testing.assert_allclose(halves[:, 1], mean(matrices[times, 3:], 1), atol=5e-3)
    np.testing.assert_allclose(all_matrices(spectra.time_means(chosen))[0], mean(masked, 0), atol=5e-3)


def test_mean_squares_count_each_baseline_once(both):
    matrices, spectra = both
    scales = np.arange(1.0, 1 + 2 * N_ANTENNAS)
    weights = matrix_to_products(np.outer(scales, scales)) * (1 - np.eye(N_ANTENNAS))
    terms = (weights * np.abs(matrices) ** 2)[:, :, weights > 0]
    squares, counts = spectra.mean_squares(weights)
    np.testing.assert_allclose(squares, mean(terms, 2), rtol=1e-5)
    np.testing.assert_array_equal(2 * counts, np.isfinite(terms).sum(axis=2))


def test_matrices_are_taken_out_of_a_copy(both):
    matrices, spectra = both
    channels = np.array([1, 4])
    taken, expected = np.nan_to_num(matrices[0, :2]), matrices.copy()
    taken[1, 0, 2, 3] = taken[1, 0, 3, 2] = np.nan
    expected[2, channels] -= taken
    np.testing.assert_allclose(all_matrices(spectra.less([(2, channels, taken)])), expected, atol=1e-5)
    np.testing.assert_allclose(all_matrices(spectra), matrices, atol=1e-5)
