"""The paper's quantities, against their definitions and against Monte-Carlo runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal, wishart

from lofarfa.errors import InputError
from lofarfa.factor import (
    attenuation,
    canonical_rotation,
    cramer_rao_bound,
    degrees_of_freedom,
    evd_loadings,
    fisher_information,
    fisher_score,
    fit_factors,
    log_likelihood,
    model_covariance,
    parameter_vector,
    spatial_filter,
)
from lofarfa.factor.identify import max_factors, unmasked
from tests.factor.scenes import band, observed, truth

MODELS = given(st.integers(0, 2**32 - 1), st.integers(0, 1), st.booleans())


@MODELS
def test_the_score_is_the_slope_of_the_likelihood(seed, width, real):
    rng = np.random.default_rng(seed)
    point, step = truth(rng, 9, [1, 0.3], width, real), truth(rng, 9, [1, 1], width, real)
    covariance = observed(rng, *point, 50)
    ahead, behind = (
        log_likelihood(covariance, point[0] + h * step[0], point[1] + h * step[1], 50) for h in (1e-6, -1e-6)
    )
    by_loadings, by_noise = fisher_score(covariance, *point, band(9, width), 50)
    slope = (2 * np.vdot(by_loadings, step[0]) + np.vdot(by_noise, step[1])).real / (2 if real else 1)
    assert (ahead - behind) / 2e-6 == pytest.approx(slope, abs=1e-4)


@MODELS
def test_the_information_is_the_curvature_of_the_likelihood(seed, width, real):
    rng, mask = np.random.default_rng(seed), band(9, width)
    point, step = truth(rng, 9, [1, 0.3], width, real), truth(rng, 9, [1, 1], width, real)
    values = [
        log_likelihood(model_covariance(*point), point[0] + h * step[0], point[1] + h * step[1])
        for h in (1e-4, 0, -1e-4)
    ]
    information, change = fisher_information(*point, mask), parameter_vector(*step, mask)
    assert -np.diff(values, 2)[0] / 1e-8 == pytest.approx(change @ information @ change, rel=1e-4)
    measured = 45 if real else 81
    assert measured - np.linalg.matrix_rank(information, rtol=1e-12) == degrees_of_freedom(mask, 2, real=real)


def test_the_real_likelihood_is_the_gaussian_density():
    rng = np.random.default_rng(0)
    loadings, noise = truth(rng, 5, [1], real=True)
    samples = rng.normal(size=(20, 5))
    density = multivariate_normal(cov=model_covariance(loadings, noise)).logpdf(samples).sum()
    assert log_likelihood(samples.T @ samples / 20, loadings, noise, 20) == pytest.approx(density)


@given(st.integers(2, 40), st.integers(0, 12), st.booleans())
def test_the_largest_order_is_the_last_with_freedom_to_spare(p, width, real):
    mask = band(p, width)
    partners = unmasked(mask).sum(axis=1)
    allowed = [m for m in range(partners.min() + 1) if degrees_of_freedom(mask, m, real=real) > 0]
    assert max_factors(partners, real=real) == max(allowed, default=0)


@MODELS
def test_the_canonical_rotation_is_unique(seed, width, real):
    rng = np.random.default_rng(seed)
    loadings, noise = truth(rng, 9, [0.1, 3, 1], width, real)
    unitary = np.linalg.qr(truth(rng, 3, [1, 1, 1], real=real)[0])[0]
    rotated = canonical_rotation(loadings, noise)
    np.testing.assert_allclose(canonical_rotation(loadings @ unitary, noise), rotated, atol=1e-8)
    np.testing.assert_allclose(model_covariance(rotated, 0), model_covariance(loadings, 0), atol=1e-10)
    inner = rotated.conj().T @ np.linalg.solve(noise, rotated)
    np.testing.assert_allclose(inner, np.diag(np.sort(inner.diagonal().real)[::-1]), atol=1e-9)


def test_the_filter_removes_weak_and_strong_factors_and_ignores_padding():
    loadings = truth(np.random.default_rng(0), 9, [1e20, 1e-20, 0])[0]
    projector = spatial_filter(loadings)
    assert np.trace(projector) == pytest.approx(7)
    np.testing.assert_allclose(projector @ (loadings / [1e10, 1e-10, 1]), 0, atol=1e-12)
    np.testing.assert_allclose(projector @ projector.conj().T, projector, atol=1e-12)
    np.testing.assert_array_equal(spatial_filter(loadings[:, :0]), np.eye(9))


def test_eigenvectors_give_the_loadings_when_the_noise_is_white_or_known():
    loadings, noise = truth(np.random.default_rng(0), 9, [1, 0.3], 1)
    for true_noise, given_noise in ((noise, noise), (3 * np.eye(9), None)):
        found = evd_loadings(model_covariance(loadings, true_noise), 2, given_noise)
        np.testing.assert_allclose(model_covariance(found, 0), model_covariance(loadings, 0), atol=1e-10)


@pytest.mark.parametrize(
    ("n_samples", "expected_db"), [(1e2, -9.2), (1e3, -19.4), (1e4, -29.2), (1e5, -39.5), (1e6, -49.1)]
)
def test_figure_1(n_samples, expected_db):
    rng = np.random.default_rng(1)
    loadings = np.exp(2j * np.pi * rng.random((200, 10, 2)))
    # Two sources of unit power: each antenna's signal over its noise is between 0 and −10 dB.
    noise = np.eye(10) * 2 * 10 ** rng.random((200, 1, 10))
    covariance = np.array([observed(rng, *model, n_samples) for model in zip(loadings, noise, strict=True)])
    fit = fit_factors(covariance, 2, n_samples=n_samples, workers=1)
    ours, whitened, plain = (
        10 * np.log10(attenuation(estimate, loadings).mean())
        for estimate in (fit.loadings, evd_loadings(covariance, 2, noise), evd_loadings(covariance, 2))
    )
    assert fit.converged.all()
    assert ours == pytest.approx(expected_db, abs=1)
    assert ours - whitened < (0.5 if n_samples >= 1000 else 1)
    assert plain > ours + 3


@pytest.mark.parametrize(("width", "real"), [(0, False), (1, False), (1, True)])
def test_the_variance_is_at_the_bound(width, real):
    rng, mask, runs = np.random.default_rng(2), band(10, width), 600 if real else 2500
    loadings, noise = truth(rng, 10, [1, 0.3], width, real)
    if real:
        covariance = wishart(100_000, model_covariance(loadings, noise)).rvs(runs, rng) / 1e5
    else:
        covariance = [observed(rng, loadings, noise, 1e5) for _ in range(runs)]
    fit = fit_factors(covariance, 2, mask=mask, n_samples=1e5, workers=1)
    bound = cramer_rao_bound(loadings, noise, mask, 1e5)
    errors = fit.loadings - canonical_rotation(loadings, noise)
    of_loadings = (np.abs(errors) ** 2).mean(axis=0) / bound.loadings
    of_noise = (np.abs(fit.noise - noise) ** 2).mean(axis=0)[mask] / bound.noise[mask]
    for ratios in (of_loadings, of_noise):
        np.testing.assert_allclose(ratios.mean() if real else ratios, 1, rtol=0.1)


def test_there_is_no_bound_for_an_unidentified_model():
    with pytest.raises(InputError, match="at most 2 factors"):
        cramer_rao_bound(*truth(np.random.default_rng(0), 5, [1, 1, 1]))
