"""The steady sky's model and the bank of filters, against their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lofarfa.sky import stations
from lofarfa.transients.bank import Bank
from lofarfa.transients.residual import Weighting
from lofarfa.transients.steady import SteadyModel, drift_time_s

ARRAY = stations.station_array("CS002", "LBA_OUTER")
SEEDS = st.integers(0, 2**32 - 1)


@given(SEEDS, st.integers(1, 9), st.sampled_from([0, 7, 120]))
def test_the_tree_sums_along_each_track(seed, n_channels, max_dm):
    rng = np.random.default_rng(seed)
    bank = Bank(np.sort(rng.uniform(50e6, 80e6, n_channels))[::-1], 2.0, max_dm, 8.0)
    spectra = rng.standard_normal((n_channels, 30, 2))
    padded = np.pad(spectra, [(0, 0), (0, 100), (0, 0)])
    for band, sums in zip(bank.tree, bank.tree.sums(spectra), strict=True):
        for width, tracks, boxes in bank.boxcars(band, sums):
            number, start = rng.integers(len(tracks)), rng.integers(30)
            own = zip(padded[band.channels], start + band.tracks[tracks[number]], strict=True)
            expected = sum(channel[first : first + width].sum(axis=0) for channel, first in own)
            np.testing.assert_allclose(boxes[number, start], expected, atol=1e-9)
    assert np.abs(bank.tree.tracks - rng.uniform(0, max_dm) * bank.delays).max(axis=1).min() <= 1


@pytest.mark.parametrize("gaps", [False, True])
def test_fringes_go_and_noise_keeps_the_stated_covariance(gaps):
    rng, times_s = np.random.default_rng(0), np.arange(128.0)
    n_samples = np.where(gaps & (times_s % 50 > 40), 0, 2e5)
    model = SteadyModel.of(times_s, n_samples, ARRAY, 60e6)
    noise = (rng.standard_normal((128, 60, 120)) * np.sqrt(model.weights)[:, None, None]).astype(np.float32)
    rates = rng.standard_normal((60, 60)) / drift_time_s(ARRAY, 60e6)
    fringes = (1e3 + 10 * np.exp(1j * rates * times_s[:, None, None])) * model.weights[:, None, None]
    noise, fringes = noise.view(np.complex64), fringes.astype(np.complex64)
    for values in (noise, fringes):
        model.take_off(values, np.ones((1, 60, 60), np.float32))
    assert np.sqrt(np.mean(np.abs(fringes) ** 2)) < 0.02
    for width in (1, 8, 32):
        box = (np.abs(times_s - 63.9) < width / 2).astype(np.float32)
        assert 0.85 < np.tensordot(box, noise, 1).real.var() / (box @ model.precision @ box) < 1.07


@given(SEEDS)
def test_nulls_are_the_limit_of_infinite_power(seed):
    rng = np.random.default_rng(seed)
    columns, matrix = (rng.standard_normal((12, 2 * count)).view(complex) for count in (2, 12))
    matrix += matrix.conj().T
    weighting = (
        Weighting(columns[:, :0], columns[:, :0]).with_nulls(columns[:, :1]).with_nulls(columns[:, 1:])
    )
    inverse = np.linalg.inv(np.eye(12) + 1e7 * columns @ columns.conj().T)
    (half,) = weighting.half_change(matrix[None])
    np.testing.assert_allclose(matrix - half - half.conj().T, inverse @ matrix @ inverse, atol=1e-5)
