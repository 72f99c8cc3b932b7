"""Whitening, eigenpairs, the low-rank fit, the rank test and the rotation, which every job shares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lofarfa.factor.anderson import Iterate, extrapolated
from lofarfa.factor.eigen import leading_eigenpairs
from lofarfa.factor.low_rank import factor_step, fit_low_rank, grow_low_rank, weighted_residual
from lofarfa.factor.rank import eigenvalue_threshold
from lofarfa.factor.robust import median
from lofarfa.factor.rotation import rotate_out, subspace_match
from lofarfa.factor.stacks import adjoint, orthogonal
from lofarfa.factor.whitening import rewhiten, whiten
from tests.factor.scenes import band, observed

SEEDS = st.integers(0, 2**32 - 1)
DTYPES = st.sampled_from([np.complex64, np.complex128])


def normal(rng, *shape):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)


def noise(rng, n, p):
    """Hermitian, with entries of unit variance."""
    half = normal(rng, n, p, p)
    return (half + adjoint(half)) / np.sqrt(2)


def outer(loadings):
    return loadings @ adjoint(loadings)


def uneven_weights(rng, p):
    weights = rng.uniform(0.2, 2, (p, p))
    return (weights + weights.T) * ~band(p, 3)


@given(SEEDS, st.integers(1, 3), st.sampled_from([5, 40]), DTYPES, st.sampled_from([1, 1e3]))
def test_leading_eigenpairs_are_those_of_eigh(seed, count, p, dtype, strongest):
    rng = np.random.default_rng(seed)
    strong = np.linalg.qr(normal(rng, 2, p, count))[0] * np.sqrt([300 * strongest, 150, 80][:count])
    matrices = (outer(strong) + noise(rng, 2, p)).astype(dtype)
    found, (values, vectors) = leading_eigenpairs(matrices, count), np.linalg.eigh(matrices)
    assert found.vectors.dtype == dtype
    np.testing.assert_allclose(found.values, values[:, ::-1][:, :count], rtol=1e-3)
    assert subspace_match(found.vectors, vectors[..., -count:]).min() > 0.999


@given(SEEDS, st.integers(1, 4), DTYPES)
def test_an_exact_model_is_recovered_under_any_weights(seed, m, dtype):
    rng = np.random.default_rng(seed)
    truth, weights = normal(rng, 3, 32, m) * [30, 1, 1, 0.5][:m], uneven_weights(rng, 32)
    data = (outer(truth) + 50 * band(32, 3)).astype(dtype)
    fit, _ = grow_low_rank(data, weights, 1e-6, false_alarm=1e-3, max_rank=8)
    assert fit.loadings.dtype == dtype and (fit.ranks == m).all()
    np.testing.assert_allclose(
        outer(fit.loadings), outer(truth), atol=1e-8 if dtype is np.complex128 else 1e-2
    )


def test_each_matrix_gets_its_own_rank_whatever_its_stack():
    rng = np.random.default_rng(0)
    ranks, weights = np.array([2, 0, 5, 1, 0]), uneven_weights(rng, 48)
    truth = normal(rng, 5, 48, 5) * (np.arange(5) < ranks[:, None, None])
    data = outer(truth) + noise(rng, 5, 48) / np.sqrt(np.where(weights > 0, weights, 1))
    data[4] = 0
    fit, _ = grow_low_rank(data, weights, 1, false_alarm=1e-3, max_rank=8)
    assert (fit.ranks == ranks).all() and fit.converged.all()
    np.testing.assert_allclose(fit.residual, weighted_residual(data, weights, fit.loadings), atol=1e-9)
    alone, _ = grow_low_rank(data[:1], weights, 1, false_alarm=1e-3, max_rank=8)
    np.testing.assert_allclose(outer(alone.loadings[0]), outer(fit.loadings[0]), atol=1e-9)
    warm = fit_low_rank(data, weights, fit.loadings)
    assert warm.steps.max() <= 1 and (warm.ranks == ranks).all()


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_padding_stays_zero_wherever_it_stands(dtype):
    rng = np.random.default_rng(0)
    start = (normal(rng, 48, 4) * [1, 0, 1, 1]).astype(dtype)
    fit = fit_low_rank((outer(start) + noise(rng, 1, 48)[0]).astype(dtype), 1.0 * ~band(48, 2), start)
    assert fit.converged and fit.ranks == 3 and not orthogonal(start)[:, 3].any()


def test_single_steps_reach_the_same_fit():
    rng = np.random.default_rng(0)
    truth, weights = normal(rng, 48, 2), uneven_weights(rng, 48)
    data, loadings = outer(truth) + 0.1 * noise(rng, 1, 48)[0], truth + 0.3 * normal(rng, 48, 2)
    best = fit_low_rank(data, weights, loadings, tolerance=1e-12)
    for _ in range(20):
        loadings = orthogonal(loadings)
        loadings += factor_step(loadings, weighted_residual(data, weights, loadings) @ loadings, weights)
    np.testing.assert_allclose(outer(loadings), outer(best.loadings), atol=1e-4)


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("width", [0, 12])
def test_noise_passes_the_rank_test_about_as_often_as_stated(width, real):
    weights, matrices = 1.0 * ~band(48, width), 3 * noise(np.random.default_rng(0), 600, 48)
    top = np.linalg.eigvalsh(weights * (np.sqrt(2) * matrices.real if real else matrices))[:, -1]
    threshold = eigenvalue_threshold(weights, 9, 0.1, real=real)
    assert 0.04 < (top > threshold).mean() < 0.16


@pytest.mark.parametrize("fault", ["none", "near emitter", "absent", "ruined"])
def test_whitening_finds_the_gains_and_trusts_only_sound_autocorrelations(fault):
    rng = np.random.default_rng(0)
    sky, gains = 0.1 * np.exp(2j * np.pi * rng.random((48, 3))), rng.lognormal(0, 1, 48)
    emitter = (fault == "near emitter") * sky[::-1, :1] * rng.uniform(0.3, 8, (48, 1))
    covariance = observed(rng, np.hstack([sky, emitter]), np.eye(48), 1e5) * np.outer(gains, gains)
    covariance[np.diag_indices(48)] *= {"absent": np.nan, "ruined": rng.lognormal(0, 1, 48)}.get(fault, 1)
    covariance[5] = covariance[:, 5] = np.nan
    white = whiten(covariance, ~band(48, 2), dtype=np.complex64)
    if fault == "near emitter":
        white, _ = rewhiten(white, emitter * (gains / white.scale)[:, None])
    assert white.trusted == (fault in ("none", "near emitter"))
    assert white.data.dtype == np.complex64 and not white.weights[5].any()
    assert np.log(np.delete(white.scale / gains, 5)).std() < (0.01 if white.trusted else 0.1)


@given(SEEDS, st.integers(0, 3), st.integers(0, 2))
def test_known_sources_are_rotated_out_of_a_mixture(seed, known, padding):
    rng = np.random.default_rng(seed)
    signatures, powers = normal(rng, 2, 20, 3), np.array([1, 100, 0.1])
    truth = signatures * np.sqrt(powers)
    mixed = np.pad(truth @ np.linalg.qr(normal(rng, 3, 3))[0], [(0, 0), (0, 0), (0, padding)])
    rotation = rotate_out(mixed, signatures[..., :known])
    np.testing.assert_allclose(rotation.matches, 1)
    np.testing.assert_allclose(rotation.powers / powers[:known], 1)
    np.testing.assert_allclose(outer(rotation.columns), outer(truth[..., :known]), atol=1e-8)
    np.testing.assert_allclose(outer(rotation.taken), outer(truth[..., :known]), atol=1e-8)
    np.testing.assert_allclose(outer(rotation.rest), outer(truth[..., known:]), atol=1e-8)


@given(SEEDS, st.integers(1, 9), st.sampled_from([0, 0.3]))
def test_the_median_is_numpys(seed, length, missing):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((4, length))
    values[:, 1:][rng.random((4, length - 1)) < missing] = np.nan
    np.testing.assert_allclose(median(values, -1), np.nanmedian(values, -1))


@given(SEEDS, DTYPES)
def test_extrapolation_settles_an_iteration_that_overshoots(seed, dtype):
    rng = np.random.default_rng(seed)
    fixed, slopes = normal(rng, 3, 20).astype(dtype), rng.choice(np.float32([-1.5, 0.2]), (3, 20))
    point, iterates = 0 * fixed, []
    for _ in range(12):
        mapped = fixed + slopes * (point - fixed)
        iterates = [*iterates[-3:], Iterate(mapped - point, (mapped,))]
        (point,) = extrapolated(iterates)
    assert point.dtype == dtype and np.abs(point - fixed).max() < 1e-2
