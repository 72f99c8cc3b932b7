import numpy as np
import pytest

from lofarfa.cumulant import (
    Quadricovariance,
    foobi,
    foobi2,
    foobi2_from_cumulant,
    foobi_from_cumulant,
    max_sources,
    quadricovariance,
)
from lofarfa.cumulant.experiments import noisy_cumulant, qam_mixture, random_mixing
from lofarfa.errors import InputError
from tests.cumulant import cases

NOISE = np.random.default_rng(0).standard_normal((4, 20_000)).view(complex)
COVARIANCE = np.cov(NOISE)


def mixture(n_sensors, n_sources):
    random = np.random.default_rng(0)
    return qam_mixture(random_mixing(n_sensors, n_sources, random), 20_000, 20, random)


def test_limits():
    sizes = range(2, 9)
    assert [max_sources(j) for j in sizes] == [2, 4, 9, 14, 21, 30, 40]
    assert [max_sources(j, is_complex=False) for j in sizes] == [2, 4, 6, 10, 15, 20, 26]
    assert [max_sources(j, "foobi2") for j in sizes] == [2, 5, 13, 24, 36, 49, 64]
    assert [max_sources(j, "foobi2", is_complex=False) for j in sizes] == [2, 4, 7, 13, 20, 28, 36]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: foobi(NOISE, 10), "too many sources.*at most 9.*FOOBI-2"),
        (lambda: foobi2(NOISE, 14), "too many sources.*at most 13"),
        (lambda: foobi(NOISE[[0, 1, 0, 1]], 3), "at most 2 from 2 independent"),
        (lambda: foobi(NOISE, 0), "whole number"),
        (lambda: foobi(NOISE, 2.5), "whole number"),
        (lambda: foobi(NOISE), "Gaussian"),
        (lambda: foobi2(NOISE.real), "Gaussian"),
        (lambda: foobi2(cases.scene(8, 10, 3, 0, 20_000).samples, 6), "mixed: 2 positive"),
        (lambda: foobi2_from_cumulant(Quadricovariance.from_model(np.eye(2), np.array([1, -1]))), "mixed"),
        (lambda: foobi(COVARIANCE), "visibilities"),
        (lambda: foobi(np.tile(COVARIANCE, (500, 1, 1))), "visibilities"),
        (lambda: foobi(np.tile(COVARIANCE.reshape(16, 1), 500)), "visibilities"),
        (lambda: foobi(NOISE.T), "transposing"),
        (lambda: foobi(NOISE[0]), "shape"),
        (lambda: foobi(np.ones((4, 1000))), "constant"),
        (lambda: foobi("voltages.npy"), "not numbers"),
        (lambda: foobi(np.broadcast_to(1j, (96, 10**9)), n_components=96), "memory"),
        (lambda: foobi(np.broadcast_to(1j, (96, 10**9)), 500), "memory"),
        (lambda: foobi(np.broadcast_to(1j, (10**5, 10**9))), "memory"),
        (lambda: quadricovariance(np.broadcast_to(1j, (96, 10**9))), "memory"),
        (lambda: foobi_from_cumulant(np.ones((5, 5))), "shape"),
        (lambda: foobi_from_cumulant(np.zeros((4, 4)), 1), "Gaussian"),
        (lambda: foobi_from_cumulant(NOISE[0, :256].reshape(16, 16), 2), "symmetries"),
        (
            lambda: foobi_from_cumulant(noisy_cumulant(np.eye(3), 20, np.random.default_rng(0))),
            "give the number",
        ),
    ],
)
def test_refusals_name_the_cause(call, cause):
    with pytest.raises(InputError, match=cause) as caught:
        call()
    assert "\n" not in str(caught.value)


def regular_array(n_sources):
    """Four sensors on a circle, whose baselines repeat."""
    azimuths, radii = np.random.default_rng(0).uniform(0, [[2 * np.pi], [3]], (2, n_sources))
    mixing = np.exp(1j * radii * np.cos(azimuths - np.pi / 2 * np.arange(4)[:, None]))
    return Quadricovariance.from_model(mixing, 1.0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: foobi(NOISE, 2), "Gaussian"),
        (lambda: foobi2(NOISE, 3), "Gaussian"),
        (lambda: foobi(mixture(4, 2), 4), "of the 4 sources cannot be told from noise"),
        (lambda: foobi(cases.scene(8, -10, 3, seed=1).samples), "more may hide"),
        (lambda: foobi(mixture(4, 5), 3), "at least 5 sources"),
        (lambda: foobi(NOISE * np.linspace(0.2, 2, NOISE.shape[1]), 1), "steady gains"),
        (lambda: foobi_from_cumulant(regular_array(7)), "regular arrays"),
        (lambda: foobi_from_cumulant(regular_array(3), 5), "cannot be told from noise"),
    ],
)
def test_poor_results_say_why(call, cause):
    result = call()
    assert not result.reliable
    assert cause in " ".join(result.problems)
    assert np.isfinite(result.mixing).all()


def test_a_regular_array_still_identifies_six():
    assert foobi_from_cumulant(regular_array(6)).reliable


def test_noise_alone_is_seldom_counted():
    random, false_alarms = np.random.default_rng(0), 0
    for _ in range(100):
        result = foobi(random.standard_normal((3, 2000)).view(complex), 1)
        false_alarms += "Gaussian as far as" not in " ".join(result.problems)
    assert false_alarms <= 2
