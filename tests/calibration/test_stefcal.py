"""The gain iteration, against known gains."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lofarfa.calibration.stefcal import products, stefcal, unit


def problem(seed, spread=0.2):
    """Products for a batch of three, with uneven weights and no baselines at antenna 0, and the truth."""
    random = np.random.default_rng(seed)
    vectors = np.exp(2j * np.pi * random.random((3, 20, 2))) * [1, 0.6]
    model = vectors @ vectors.conj().mT
    truth = np.exp(spread * random.normal(size=(3, 20)) + 0.5j * random.normal(size=(3, 20)))
    weights = np.triu(random.random((20, 20)), 1)
    weights[0] = 0
    data = truth[:, :, None] * model * truth[:, None].conj()
    return *products(data, model, weights + weights.T), truth


def assert_same_but_for_a_phase(gains, truth):
    ratios = (gains / truth)[:, 1:]
    np.testing.assert_allclose(ratios / unit(ratios[:, :1]), 1, atol=1e-5)


@given(st.integers(0, 2**32))
def test_it_recovers_gains_and_leaves_an_antenna_without_baselines(seed):
    cross, power, truth = problem(seed)
    gains = stefcal(cross, power, np.ones_like(truth), steps=60)
    assert_same_but_for_a_phase(gains, truth)
    assert (gains[:, 0] == 1).all()


def test_phases_alone():
    cross, power, truth = problem(0)
    gains = stefcal(cross, power, np.abs(truth) + 0j, steps=60, phase_only=True)
    assert_same_but_for_a_phase(gains, truth)


def test_a_heavy_prior_prevails():
    cross, power, truth = problem(0)
    prior = np.full_like(truth, 2j)
    np.testing.assert_allclose(stefcal(cross, power, truth, prior=prior, prior_weight=1e9), prior, atol=1e-5)
