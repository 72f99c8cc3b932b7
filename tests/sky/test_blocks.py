from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lofarfa.sky import frames, stations
from lofarfa.sky.averaging import average, interval_bounds
from lofarfa.sky.bandwidth import split_window
from lofarfa.sky.simulation import Scene, sample_covariance

ARRAY = stations.station_array("CS002", "LBA_OUTER")
START = frames.parse_time("2020-11-11T17:00:00")


@pytest.fixture(scope="module")
def block():
    return Scene(array=ARRAY).observe(START + np.arange(4), [58e6, 58.1e6], channel_width_hz=1e5)


@given(seed=st.integers(0, 999), missing=st.sampled_from([0, 0.3]), weighted=st.booleans())
def test_averaging_is_the_weighted_mean_of_what_is_there(block, seed, missing, weighted):
    rng = np.random.default_rng(seed)
    covariance = np.where(rng.random(block.covariance.shape) < missing, np.nan, block.covariance)
    weights = rng.random(covariance.shape) * 1e-13 if weighted else block.weights
    mean = average(replace(block, covariance=covariance, weights=weights, channels_per_subband=2), 4)
    expected = np.ma.average(
        np.ma.masked_invalid(covariance), (0, 1), np.broadcast_to(weights, covariance.shape)
    )
    np.testing.assert_allclose(mean.covariance[0, 0], expected.filled(np.nan), rtol=1e-9)
    assert (mean.n_samples, mean.times_s, mean.durations_s) == ([[8e5]], [START + 1.5], [4])


def test_intervals_do_not_bridge_gaps():
    assert interval_bounds(np.array([0, 1, 2, 3, 4, 100, 101.0]), 1.0, 3).tolist() == [0, 3, 5, 7]
    assert interval_bounds(np.arange(3) * 13.0, 13.0, 10).tolist() == [0, 1, 2, 3]


def test_corrections_undo_gains_in_all_four_products():
    perfect, spoilt = (Scene(array=ARRAY, gain_spread=spread) for spread in (0, 1))
    mended = spoilt.observe(START, 58e6).corrected(1 / spoilt.gains(58e6))
    np.testing.assert_allclose(mended.covariance, perfect.observe(START, 58e6).covariance, atol=1e-6)


@given(st.integers(1, 700), st.sampled_from([3e3, 24e3, 2e5]), st.integers(0, 700))
def test_subbands_cover_a_window_once_and_bridge_no_gap(count, width, gap_at):
    frequencies = 5e7 + width * (np.arange(count) + 40 * (np.arange(count) >= gap_at))
    parts = split_window(ARRAY, frequencies, width)
    assert [channel for channels, _ in parts for channel in channels] == list(range(count))
    for channels, per_subband in parts:
        spans = np.ptp(frequencies[channels].reshape(-1, per_subband), axis=1)
        assert (spans < 1.01 * (per_subband - 1) * width + 1).all()
        assert spans.max() * ARRAY.baseline_range_m[1] / frames.SPEED_OF_LIGHT < 0.2


def test_the_simulated_sky_is_like_the_real_one():
    scene = Scene(array=ARRAY, sources=(), sample_noise=False)
    covariance = scene.observe(START, 58e6).covariance[0, 0, 0]
    lengths = np.linalg.norm(ARRAY.enu_m[:, None] - ARRAY.enu_m, axis=-1) * 58e6 / frames.SPEED_OF_LIGHT
    short, beyond = (
        np.abs(covariance[(low < lengths) & (lengths < high)]).mean() for low, high in ((0, 2), (4, 6))
    )
    assert 0.005 < beyond / short < 0.2  # diffuse emission fades past 4λ, and is not cut off
    powers = covariance.diagonal().real
    assert powers.max() > 1.2 * powers.min()


@pytest.mark.parametrize("n_samples", [2, 500])
def test_sample_noise_has_the_distribution_of_a_correlator(n_samples):
    truth, rng = np.array([[2, 1j, 0], [-1j, 3, 0.5], [0, 0.5, 1]]), np.random.default_rng(0)
    draws = sample_covariance(np.tile(truth, (3000, 1, 1)), n_samples, *rng.spawn(3000))
    variance = np.outer(truth.diagonal(), truth.diagonal()).real / n_samples
    assert (np.abs(draws.mean(axis=0) - truth) < 4 * np.sqrt(variance / 3000)).all()
    np.testing.assert_allclose(draws.var(axis=0), variance, rtol=0.15)
    assert np.linalg.matrix_rank(draws[0], 1e-9) == min(3, n_samples)
    # Along any direction, the power is that of so many samples: a gamma variate.
    for direction in ([0, 0, 1], [1, 1j, -2]):
        powers, mean = (np.vecdot(direction, matrix @ direction).real for matrix in (draws, truth))
        assert stats.kstest(powers * n_samples / mean, stats.gamma(n_samples).cdf).pvalue > 1e-3
