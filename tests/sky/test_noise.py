import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lofarfa
from lofarfa.sky.noise import fit_noise

POSITIONS_M = lofarfa.station_array("CS002", "LBA_OUTER").enu_m
LENGTHS_M = np.linalg.norm(POSITIONS_M[:, None] - POSITIONS_M, axis=-1)
CROSS = ~np.eye(48, dtype=bool)


def hermitian_noise(variance, count, seed=0):
    draws = np.random.default_rng(seed).normal(size=(count, *variance.shape, 2)) @ [1, 1j]
    upper = np.triu(draws * np.sqrt(variance / 2), 1)
    return upper + upper.conj().mT


def test_it_finds_thermal_noise_and_confusion_that_falls_with_length():
    truth = 1e-5 + 1e-4 * np.exp(-LENGTHS_M / 25)
    noise = fit_noise(hermitian_noise(truth, 50), CROSS, POSITIONS_M, 1e5)
    ratio = (noise.variance.mean(axis=0) / truth)[CROSS]
    assert np.median(ratio) == pytest.approx(1, abs=0.04)
    assert np.quantile(abs(ratio - 1), 0.9) < 0.15
    assert noise.variance.min() >= 1e-5


def test_each_pair_of_feeds_has_its_own_level():
    truth = np.kron([[4, 1], [1, 9]], np.ones((48, 48)))
    noise = fit_noise(hermitian_noise(truth, 20), np.tile(CROSS, (2, 2)), POSITIONS_M, np.inf)
    np.testing.assert_array_equal(noise.variance, noise.variance.mT)
    np.testing.assert_allclose(noise.variance.mean(axis=0), truth, rtol=0.25)


def test_sound_samples_are_called_outliers_at_the_stated_rate():
    residual = hermitian_noise(np.ones((48, 48)), 400)
    noise = fit_noise(residual, CROSS, POSITIONS_M, np.inf)
    assert noise.outliers(residual, 1e-3)[:, CROSS].mean() == pytest.approx(1e-3, rel=0.25)


@given(st.integers(0, 999), st.floats(1.5, 30), st.floats(0, 45))
def test_wild_samples_are_found_and_do_not_move_it(seed, log_size, mask_m):
    clean = hermitian_noise(np.ones((48, 48)), 1, seed)[0].astype(np.complex64)
    wild = np.triu(np.random.default_rng(seed).random((48, 48)) < 0.01, 1)
    wild, present = wild | wild.T, mask_m < LENGTHS_M
    spoilt = clean + wild * np.float32(10**log_size)
    before, after = (fit_noise(matrix, present, POSITIONS_M, 1) for matrix in (clean, spoilt))
    np.testing.assert_array_equal(after.outliers(spoilt) & present, wild & present)
    assert np.median(after.variance / before.variance) < 1.1
    assert after.weights(present).dtype == np.float32
    assert not after.weights(present)[~present].any()
