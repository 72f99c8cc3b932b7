import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lofarfa.cumulant import (
    Quadricovariance,
    foobi,
    foobi2_from_cumulant,
    foobi_from_cumulant,
    match_columns,
    max_sources,
    mixing_error,
    quadricovariance,
)
from lofarfa.cumulant.experiments import circular_mixing, qam_mixture, random_mixing
from tests.cumulant import cases
from tests.cumulant.literal import literal_cumulant, literal_foobi


def test_the_error_ignores_order_and_scale_only():
    truth = np.eye(3) * [1, 2, 2]
    assert mixing_error(truth, truth[:, ::-1] * [2j, -1, 5]) == 0
    assert mixing_error(truth, np.array([[1, 0, 0], [1, 1, 0], [0, 0, 1]])) == pytest.approx(0.5**0.5 / 3)
    assert mixing_error(truth, truth[:, :2]) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("mixing", "method"),
    [
        *[(circular_mixing(4, r), m) for r in (1, 5, 6) for m in (foobi_from_cumulant, foobi2_from_cumulant)],
        (circular_mixing(3, 5), foobi2_from_cumulant),
        (random_mixing(18, 25, np.random.default_rng(0)), foobi_from_cumulant),
        (random_mixing(4, 11, np.random.default_rng(0)), foobi2_from_cumulant),
        (random_mixing(4, 7, np.random.default_rng(0), is_complex=False), foobi2_from_cumulant),
    ],
)
@pytest.mark.parametrize("kurtosis", [-1.0, 2.0])
def test_exact_cumulants(mixing, method, kurtosis):
    result = method(Quadricovariance.from_model(mixing, kurtosis).tensor())
    assert result.reliable
    assert mixing_error(mixing, result.mixing) < 1e-9
    assert result.residual < 1e-9
    np.testing.assert_allclose(result.kurtoses, np.full(mixing.shape[1], kurtosis))


@pytest.mark.parametrize("is_complex", [True, False])
@pytest.mark.parametrize("n_sensors", range(2, 7))
def test_exact_at_the_limit_with_mixed_signs(n_sensors, is_complex):
    random, n_sources = np.random.default_rng(n_sensors), max_sources(n_sensors, is_complex=is_complex)
    errors = []
    for _ in range(5):
        mixing = random_mixing(n_sensors, n_sources, random, is_complex=is_complex)
        cumulant = Quadricovariance.from_model(mixing, random.choice([-1, -2, 1, 3], n_sources))
        errors.append(mixing_error(mixing, foobi_from_cumulant(cumulant, n_sources).mixing))
    assert np.median(errors) < 1e-9


@pytest.mark.parametrize(("n_sensors", "n_sources"), [(3, 2), (3, 4), (4, 6), (5, 8)])
def test_agrees_with_the_explicit_matrix(n_sensors, n_sources):
    random = np.random.default_rng(1)
    samples = qam_mixture(random_mixing(n_sensors, n_sources, random), 50_000, 20, random)
    literal = literal_foobi(literal_cumulant(samples), n_sources)
    assert mixing_error(literal, foobi(samples, n_sources, whiten=False).mixing) < 1e-8


@pytest.mark.parametrize(
    "case", cases.CIRCLE_LIMITS, ids=lambda case: f"{case[2].__name__}-{case[0]}-{case[1]}"
)
def test_circular_array(case):
    for snr_db, limit in cases.CIRCLE_LIMITS[case].items():
        assert cases.circle_error(*case, snr_db, n_runs=40 if case[2] is foobi else 10) < limit


@pytest.mark.parametrize(("snr_db", "limit"), cases.CUMULANT_LIMITS.items())
def test_noisy_cumulant(snr_db, limit):
    assert cases.cumulant_error(snr_db, n_runs=3 if snr_db else 10) < limit


@pytest.mark.parametrize(("row", "limit"), cases.SCENES.items())
def test_telescope_scene(row, limit):
    errors, reliable = cases.scene_outcomes(*row, n_runs={4: 9, 8: 5, 48: 1}[row[0]])
    assert errors[reliable].max(initial=0) < 0.15
    if limit is None:
        assert reliable.mean() < 0.5
    else:
        assert np.median(errors) < limit
        assert reliable.mean() > 0.5


def test_a_large_array_is_reduced_without_bias_and_knows_its_errors():
    truth = cases.scene(48, 0, 3, seed=3, n_samples=50_000)
    result = foobi(truth.samples)
    assert (result.n_sources, result.n_components, result.reliable) == (6, 12, True)
    partner, errors = match_columns(result.mixing, truth.mixing)
    assert errors.max() < 0.03
    assert 0.6 < np.median(result.errors / errors) < 1.6
    assert [truth.kinds[index] == "pulsed" for index in partner] == list(result.kurtoses > 0)


def test_more_components_are_taken_for_more_sources():
    random = np.random.default_rng(0)
    mixing = random_mixing(24, 9, random)
    result = foobi(qam_mixture(mixing, 10_000, 20, random))
    assert result.n_sources == 9
    assert 15 <= result.n_components < 24
    assert mixing_error(mixing, result.mixing) < 0.05


def test_real_sources_of_both_signs():
    random = np.random.default_rng(0)
    mixing = random_mixing(3, 4, random, is_complex=False)
    sources = np.vstack([random.choice([-1, 1], (3, 200_000)), random.laplace(0, 0.5**0.5, 200_000)])
    result = foobi(mixing @ sources, 4)
    assert np.isrealobj(result.mixing)
    assert mixing_error(mixing, result.mixing) < 0.05
    np.testing.assert_allclose(np.sort(result.kurtoses), [-2, -2, -2, 3], rtol=0.15)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(-30, 30))
def test_gains_units_and_dead_sensors_change_nothing(seed, exponent):
    random = np.random.default_rng(seed)
    samples = qam_mixture(random_mixing(4, 3, random), 4000, 20, random)
    gains = 10.0 ** (exponent + random.uniform(-2, 2, (4, 1))) * np.exp(6j * random.random((4, 1)))
    result = foobi(np.vstack([gains * samples, np.zeros(4000)]), 3)
    assert not result.mixing[4].any()
    assert mixing_error(foobi(samples, 3).mixing, result.mixing[:4] / gains) < 1e-7


def test_a_stream_separates_like_an_array():
    samples = cases.scene(4, 10, 3, seed=0).samples
    result = foobi_from_cumulant(quadricovariance(iter(np.array_split(samples, 7, axis=1))), 6)
    expected = foobi(samples, 6)
    np.testing.assert_allclose(result.mixing, expected.mixing, atol=1e-6)
    np.testing.assert_allclose(result.errors, expected.errors, atol=1e-6)


@pytest.mark.parametrize("n_steady", [0, 2])
def test_a_single_burst_is_a_source(n_steady):
    random = np.random.default_rng(0)
    mixing = random_mixing(6, 1 + n_steady, random)
    sources = np.exp(2j * np.pi * random.random((1 + n_steady, 50_000)))
    sources[0] *= 10 * (np.abs(np.arange(50_000) - 4800) < 100)
    result = foobi(mixing @ sources + 0.1 * random.standard_normal((6, 100_000)).view(complex))
    assert (result.n_sources, result.reliable) == (1 + n_steady, True)
    assert mixing_error(mixing, result.mixing) < 0.02
