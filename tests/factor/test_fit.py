import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from lofarfa.errors import InputError
from lofarfa.factor import (
    attenuation,
    canonical_rotation,
    fit_factors,
    fit_least_squares,
    log_likelihood,
    model_covariance,
    parallel,
)
from tests.factor.scenes import band, captured, least_noise_eigenvalue, observed, truth

SEEDS = st.integers(0, 2**32 - 1)


def scene(seed=0, p=16, powers=(0.5, 0.2), width=1, n_samples=10_000, real=False):
    rng = np.random.default_rng(seed)
    loadings, noise = truth(rng, p, powers, width, real)
    return observed(rng, loadings, noise, n_samples), loadings, band(p, width)


@given(SEEDS, st.integers(12, 30), st.integers(0, 3), st.integers(0, 2), st.booleans(), st.booleans())
def test_an_exact_model_is_recovered_with_its_order(seed, p, m, width, real, automatic):
    loadings, noise = truth(np.random.default_rng(seed), p + 6 * real, [1, 0.3, 0.1][:m], width, real)
    fit = fit_factors(
        model_covariance(loadings, noise), None if automatic else m, mask=band(len(noise), width)
    )
    assert (fit.status, fit.n_factors, fit.method) == ("ok", m, "likelihood")
    assert fit.loadings.dtype == noise.dtype
    np.testing.assert_allclose(fit.loadings, canonical_rotation(loadings, noise), atol=2e-3)
    np.testing.assert_allclose(fit.noise, noise, atol=2e-3)


@given(SEEDS, st.integers(0, 2), st.integers(0, 5), st.booleans())
def test_any_order_gives_a_sound_fit(seed, width, m, real):
    covariance, _, mask = scene(seed, 20, width=width, n_samples=1000, real=real)
    fit = fit_factors(covariance, m, mask=mask, n_samples=1000)
    assert fit.status == "ok"
    assert least_noise_eigenvalue(fit) >= 0
    assert not fit.noise[~mask].any()
    assert fit.log_likelihood == pytest.approx(
        log_likelihood(covariance, fit.loadings, fit.noise, 1000), abs=1e-3
    )


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("width", [0, 2])
def test_all_solvers_reach_the_same_likelihood(width, real):
    covariance, _, mask = scene(width=width, real=real)
    fits = [
        fit_factors(covariance, 2, mask=mask, n_samples=10_000, solver=solver)
        for solver in ("quasi-newton", "scoring", "steepest-ascent")
    ]
    assert all(fit.converged for fit in fits)
    assert np.ptp([fit.log_likelihood for fit in fits]) < 0.2


@pytest.mark.parametrize("solver", ["quasi-newton", "scoring", "steepest-ascent"])
def test_a_maximum_on_the_boundary_is_the_one_that_scipy_finds(solver):
    # One factor fits these correlations only with a negative noise on the first variable.
    loadings = np.array([[1.1], [0.7], [0.6], [0.5], [0.4]])
    covariance = loadings @ loadings.T
    np.fill_diagonal(covariance, 1)
    fit = fit_factors(covariance, 1, n_samples=1000, solver=solver)

    def cost(x):
        return -log_likelihood(covariance, x[:5, None], np.diag(x[5:]), 1000)

    best = minimize(cost, np.full(10, 0.5), bounds=[(-2, 2)] * 5 + [(1e-9, 2)] * 5)
    assert fit.status == "ok"
    assert 0 <= fit.noise[0, 0] < 1e-3
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=0.1)


def test_classical_analysis_agrees_with_scikit_learn():
    decomposition = pytest.importorskip("sklearn.decomposition")
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 12))
    samples = signals + rng.normal(size=(2000, 12)) * rng.uniform(1, 2, 12)
    peer = decomposition.FactorAnalysis(3, tol=1e-6, svd_method="lapack").fit(samples)
    fit = fit_factors(np.cov(samples.T, bias=True), n_samples=2000)
    assert fit.log_likelihood == pytest.approx(2000 * peer.score(samples), abs=0.05)
    np.testing.assert_allclose(fit.noise.diagonal(), peer.noise_variance_, rtol=0.01)


@given(SEEDS, st.sampled_from([None, 2]), st.booleans(), st.sampled_from([1e-100, 1, 1e100]))
def test_scaling_an_antenna_changes_only_its_rows(seed, n_factors, autocorrelations, unit):
    covariance, _, mask = scene(seed)
    if not autocorrelations:
        np.fill_diagonal(covariance, np.nan)
    scale = unit * np.random.default_rng(seed).choice([1e-6, 1, 1e6], len(mask))
    plain = fit_factors(covariance, n_factors, mask=mask, n_samples=10_000)
    scaled = fit_factors(covariance * np.outer(scale, scale), n_factors, mask=mask, n_samples=10_000)
    np.testing.assert_allclose(scaled.loadings / scale[:, None], plain.loadings, atol=1e-4)
    np.testing.assert_allclose(scaled.noise / np.outer(scale, scale), plain.noise, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("autocorrelations", [True, False])
@pytest.mark.parametrize("interferers", [1, 2])
def test_weak_sources_survive_interferers_50_db_above_the_noise(interferers, autocorrelations, dtype):
    rng = np.random.default_rng(interferers)
    loadings, noise = truth(rng, 48, [0.01, 0.01, 1e5, 1e4][: 2 + interferers], 3)
    loadings[:, 2] *= rng.uniform(0.1, 1.5, 48)  # in the near field
    covariance = observed(rng, loadings, noise, 2e5).astype(dtype)
    if not autocorrelations:
        np.fill_diagonal(covariance, np.nan)
    fit = fit_factors(covariance, mask=band(48, 3), n_samples=2e5)
    assert (fit.status, fit.n_factors) == ("ok", 2 + interferers)
    assert min(captured(fit, vector) for vector in loadings.T) > 0.98


@pytest.mark.parametrize("order", ["bright", "lrt", "mdl"])
@pytest.mark.parametrize(("p", "m"), [(7, 0), (7, 2), (13, 3), (48, 0), (48, 1), (48, 8)])
def test_every_rule_finds_the_order(order, p, m):
    covariance, _, mask = scene(p + m, p, [0.1] * m, width=p // 20, n_samples=1e5)
    assert fit_factors(covariance, mask=mask, n_samples=1e5, order=order).n_factors == m


@pytest.mark.parametrize("n_samples", [None, 1000])
@pytest.mark.parametrize("p", [7, 13, 20, 48])
def test_noise_has_no_bright_factors(p, n_samples):
    stack = [scene(seed, p, [], width=0, n_samples=1000)[0] for seed in range(30)]
    assert not fit_factors(stack, n_samples=n_samples, workers=1).n_factors.any()


def spoilt(covariance, fault):
    rng = np.random.default_rng(1)
    flags = np.triu(rng.random(covariance.shape) < 0.1, 1)
    diagonal = covariance.diagonal()
    if fault == "flagged baselines":
        covariance[flags | flags.T] = np.nan
    elif fault == "no autocorrelations":
        np.fill_diagonal(covariance, 0)
    else:
        np.fill_diagonal(covariance, diagonal * rng.lognormal(0, 0.9, len(diagonal)))


@pytest.mark.parametrize("power", [0.3, 0.01])
@pytest.mark.parametrize("fault", ["flagged baselines", "no autocorrelations", "ruined autocorrelations"])
def test_least_squares_takes_over_where_there_is_no_likelihood(fault, power):
    covariance, loadings, mask = scene(p=40, powers=[power, power], n_samples=1e6)
    spoilt(covariance, fault)
    fit = fit_factors(covariance, mask=mask, n_samples=1e6)
    assert (fit.status, fit.method, fit.fallback, fit.n_factors) == ("ok", "least-squares", fault, 2)
    assert np.isnan(fit.log_likelihood)
    assert attenuation(fit.loadings, loadings) < 2e-3
    assert least_noise_eigenvalue(fit) >= 0


@pytest.mark.parametrize("known", [True, False])
def test_fewer_samples_than_antennas(known):
    covariance, loadings, mask = scene(p=48, powers=[4, 3], n_samples=40)
    fit = fit_factors(covariance, None if known else 2, mask=mask, n_samples=40 if known else None)
    assert (fit.status, fit.fallback, fit.n_factors) == ("ok", "fewer samples than antennas", 2)
    assert attenuation(fit.loadings, loadings) < 0.03


def test_least_squares_ignores_the_masked_baselines():
    loadings, noise = truth(np.random.default_rng(0), 20, [1, 0.1], 3)
    fit = fit_least_squares(model_covariance(loadings, noise), mask=band(20, 3))
    assert (fit.method, fit.fallback) == ("least-squares", "")
    np.testing.assert_allclose(fit.loadings, canonical_rotation(loadings, noise), atol=1e-9)


def test_dead_and_mostly_flagged_antennas_are_left_out():
    covariance, _, mask = scene(p=20)
    kept = ~np.isin(np.arange(20), [0, 7, 12])
    expected = fit_factors(covariance[kept][:, kept], mask=mask[kept][:, kept])
    covariance[0] = covariance[:, 0] = np.nan
    covariance[7] = covariance[:, 7] = 0
    covariance[12, 2:] = covariance[2:, 12] = np.nan
    before = covariance.copy()
    fit = fit_factors(covariance, mask=mask)
    np.testing.assert_array_equal(covariance, before)
    assert (fit.used == kept).all() and fit.method == "likelihood"
    assert not fit.loadings[~kept].any() and not fit.noise[~kept].any()
    np.testing.assert_allclose(fit.loadings[kept], expected.loadings, atol=1e-6)


def test_one_triangle_is_enough():
    covariance, _, mask = scene()
    half = np.ma.masked_array(covariance, np.tri(16, k=-1))
    np.testing.assert_allclose(
        fit_factors(half, mask=mask).loadings, fit_factors(covariance, mask=mask).loadings, atol=1e-6
    )


def test_a_hopeless_matrix_does_not_stop_a_stack():
    good, _, mask = scene()
    few = np.where(band(16, 20) & (np.maximum.outer(np.arange(16), np.arange(16)) < 4), good, np.nan)
    stack = np.array([[good, good * np.nan, few], [np.triu(good), scene(powers=[1])[0], good * 0]])
    fit = fit_factors(stack, mask=mask, n_samples=[[1e4], [1e4]])
    assert fit.status.tolist() == [["ok", "no data", "too few baselines"], ["not Hermitian", "ok", "no data"]]
    assert fit.n_factors.tolist() == [[2, 0, 0], [0, 1, 0]]
    assert (fit.converged == (fit.status == "ok")).all()
    assert fit.loadings.shape == (2, 3, 16, 2) and not fit.loadings[1, 1, :, 1].any()


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_workers_change_nothing(monkeypatch, platform):
    stack = [scene(seed)[0] for seed in range(6)]
    alone = fit_factors(stack, mask=band(16, 1), workers=1)
    monkeypatch.setattr(parallel, "_WORTH_SHARING_S", 0)
    monkeypatch.setattr(parallel, "_CAN_FORK", parallel._CAN_FORK and platform == "linux")
    np.testing.assert_allclose(
        fit_factors(stack, mask=band(16, 1), workers=2).loadings, alone.loadings, atol=1e-6
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_factors": 12}, "at most 11 factors, not 12"),
        ({"n_factors": 4, "mask": band(16, 6)}, "at most 3 factors, not 4"),
        ({"mask": np.ones((16, 16))}, "at most 0 factors"),
        ({"mask": np.eye(3)}, "mask has shape"),
        ({"n_factors": -1}, "whole number"),
        ({"n_factors": 1.5}, "whole number"),
        ({"n_samples": 0}, "positive"),
        ({"n_samples": [5, 6]}, "broadcasts"),
        ({"order": "mdl"}, "give n_samples"),
        ({"solver": "newton"}, "use one of"),
        ({"covariance": np.ones((3, 4))}, "square"),
        ({"covariance": np.array([["a"]])}, "real or complex"),
        ({"covariance": np.tri(16)}, "not Hermitian"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        fit_factors(**{"covariance": scene()[0], **arguments})
