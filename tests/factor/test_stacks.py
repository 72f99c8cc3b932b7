"""Fits of whole stacks: time series, masks that fall into blocks, and what batches must not change."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

from lofarfa.factor import canonical_rotation, fit_factors, log_likelihood, series
from lofarfa.factor.blocks import Blocks, layout_of
from lofarfa.factor.definite import inverse
from tests.factor.scenes import band, observed, truth


def time_series(count, p=48, n_samples=1e6):
    """Two sources that drift through the fringes."""
    rng = np.random.default_rng(0)
    loadings, noise = truth(rng, p, [0.02, 0.01], 3)
    turn = np.exp(0.01j * rng.normal(size=loadings.shape))
    return np.array([observed(rng, loadings * turn**time, noise, n_samples) for time in range(count)])


@pytest.mark.parametrize("n_factors", [2, None])
def test_a_time_series_starts_from_few_fits_and_reaches_every_maximum(n_factors, monkeypatch):
    stack, mask, cold = time_series(30), band(48, 3), []
    grow = series.grow
    monkeypatch.setattr(series, "grow", lambda batch, m: cold.extend(batch.places) or grow(batch, m))
    fit = fit_factors(stack, n_factors, mask=mask, n_samples=1e6)
    assert len(cold) <= 3
    for index, matrix in enumerate(stack):
        best = fit_factors(matrix, n_factors, mask=mask, n_samples=1e8, solver="scoring")
        assert -0.01 < best.log_likelihood / 100 - fit.log_likelihood[index] < 0.5
        own = log_likelihood(matrix, fit.loadings[index], fit.noise[index], 1e6)
        assert fit.log_likelihood[index] == pytest.approx(own, abs=1e-3)


@pytest.mark.parametrize("power", [0.012, 0.05, 10])
def test_a_burst_in_a_time_series_is_not_missed(power):
    stack, mask = time_series(12), band(48, 3)
    burst = np.exp(2j * np.pi * np.random.default_rng(1).random(48))
    stack[7] += power * np.outer(burst, burst.conj())
    among, alone = (fit_factors(given, 2, mask=mask, n_samples=1e6) for given in (stack, stack[7]))
    assert among.log_likelihood[7] == pytest.approx(alone.log_likelihood, abs=0.5)
    assert fit_factors(stack, mask=mask, n_samples=1e6).n_factors.tolist() == [2] * 7 + [3] + [2] * 4


def test_matrices_of_a_series_keep_their_own_masks():
    masks = np.array([band(48, 3 + time % 2) for time in range(12)])
    fit = fit_factors(time_series(12), 2, mask=masks, n_samples=1e6)
    assert fit.converged.all() and ((fit.noise != 0) == masks).all()


def test_batches_in_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr("lofarfa.factor.stacks.BATCH_ENTRIES", 8 * 48**2)
    stack = time_series(30)
    one, two = (fit_factors(stack, mask=band(48, 3), n_samples=1e6, workers=count) for count in (1, 2))
    np.testing.assert_array_equal(one.loadings, two.loadings)
    np.testing.assert_array_equal(one.noise, two.noise)


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("solver", ["quasi-newton", "least-squares"])
def test_a_mask_of_several_stations_gives_the_fit_of_the_whole_matrix(solver, real):
    rng = np.random.default_rng(0)
    order = rng.permutation(104)
    mask = block_diag(band(50, 2), np.eye(3), band(41, 2), band(10, 2))[order][:, order] > 0
    loadings, noise = truth(rng, 104, [0.05, 0.02], 2, real)
    covariance = observed(rng, loadings, noise[order][:, order] * mask, 2e4)
    assert isinstance(layout_of(mask[None]), Blocks)
    fit = fit_factors(covariance, 2, mask=mask, n_samples=2e4, solver=solver)
    np.testing.assert_allclose(fit.loadings, canonical_rotation(fit.loadings, fit.noise), atol=1e-9)
    if solver == "least-squares":
        np.testing.assert_allclose(fit.noise, (covariance - fit.loadings @ fit.loadings.conj().T) * mask)
    else:
        best = fit_factors(covariance, 2, mask=mask, n_samples=2e4, solver="scoring").log_likelihood
        assert log_likelihood(covariance, fit.loadings, fit.noise, 2e4) == pytest.approx(best, abs=0.3)
        assert fit.log_likelihood == pytest.approx(best, abs=0.3) and not fit.noise[~mask].any()


@given(st.integers(0, 2**32 - 1), st.integers(1, 60), st.sampled_from([2, 9]))
def test_the_inverse_is_numpys_and_marks_what_is_not_definite(seed, p, count):
    samples = np.random.default_rng(seed).normal(size=(count, p, 6 * p)).view(complex)
    stack = samples @ samples.conj().mT
    stack[0, -1, -1] = -1
    log_det = inverse(stack, found := np.empty_like(stack))
    assert np.isnan(log_det[0])
    np.testing.assert_allclose(log_det[1:], np.linalg.slogdet(stack[1:])[1])
    np.testing.assert_allclose(found[1:], np.linalg.inv(stack[1:]), atol=1e-12)


def test_matrices_that_differ_only_on_the_mask_get_their_own_maxima():
    mask = band(48, 3)
    stack = time_series(1) + np.linspace(0, 0.05, 8)[:, None, None] * (mask & ~band(48, 0))
    alone = [fit_factors(matrix, 2, mask=mask, n_samples=1e6).log_likelihood for matrix in stack]
    together = fit_factors(stack, 2, mask=mask, n_samples=1e6).log_likelihood
    np.testing.assert_allclose(together, alone, rtol=0, atol=0.5)


def test_a_few_loud_matrices_do_not_hide_a_series(monkeypatch):
    stack, cold, grow = time_series(20), [], series.grow
    stack[:3] += 0.5
    monkeypatch.setattr(series, "grow", lambda batch, m: cold.extend(batch.places) or grow(batch, m))
    assert fit_factors(stack, 2, mask=band(48, 3), n_samples=1e6).converged.all()
    assert len(cold) == 4
