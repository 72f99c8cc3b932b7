from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lofarfa
from lofarfa.sky import frames
from lofarfa.sky.averaging import average
from lofarfa.sky.outliers import without_outliers
from lofarfa.sky.simulation import Emitter, Scene

ARRAY = lofarfa.station_array("CS002", "LBA_OUTER")
TIMES_S = frames.parse_time("2020-11-11T17:00:00") + np.arange(10)
CLEAN = Scene(array=ARRAY, gain_spread=1).observe(TIMES_S, 58e6).parallel_hands()
AUTO = np.median(np.diagonal(CLEAN.covariance, axis1=-2, axis2=-1).real)
THERMAL = AUTO / np.sqrt(CLEAN.n_samples[0, 0])


def spoilt(block, share, size, seed):
    random = np.random.default_rng(seed)
    wild = np.triu(random.random(block.covariance.shape) < share, 1)
    added = wild * size * np.exp(2j * np.pi * random.random(wild.shape))
    return replace(block, covariance=block.covariance + added + added.conj().mT), wild | wild.mT


@given(st.floats(1.5, 30), st.sampled_from([1e-4, 1e-2]), st.sampled_from(["c8", "c16"]), st.integers(0, 99))
def test_samples_that_jump_are_left_out_and_no_others(log_sigmas, share, dtype, seed):
    block, wild = spoilt(CLEAN, share, THERMAL * 10**log_sigmas, seed)
    searched = without_outliers(replace(block, covariance=block.covariance.astype(dtype)))
    np.testing.assert_array_equal(np.isnan(searched.covariance), wild)
    assert searched.outliers.sum() == wild.sum() // 2 == average(block, 10).outliers.sum()
    assert np.isfinite(block.covariance).all()


@given(st.floats(0.7, 30), st.booleans(), st.integers(0, 99))
def test_impossible_samples_are_left_out_of_one_integration(log_size, has_autos, seed):
    block, wild = spoilt(CLEAN.at(slice(1)), 0.01, AUTO * 10 ** (log_size + 1.5 * (not has_autos)), seed)
    diagonal = np.eye(len(ARRAY), dtype=bool) & (not has_autos)
    searched = without_outliers(replace(block, covariance=np.where(diagonal, np.nan, block.covariance)))
    np.testing.assert_array_equal(np.isnan(searched.covariance), wild | diagonal)


def test_a_wild_autocorrelation_is_left_out():
    covariance = CLEAN.covariance.copy()
    covariance[3, 0, 1, 7, 7] *= 1e3
    searched = without_outliers(replace(CLEAN, covariance=covariance))
    assert np.argwhere(np.isnan(searched.covariance)).tolist() == [[3, 0, 1, 7, 7]]


@pytest.mark.parametrize("power", [0.01, 1, 1e4])
@pytest.mark.parametrize(
    "place", [{"direction_enu": np.array([0.6, 0, 0.8])}, {"point_enu_m": np.array([9, 4, 2])}]
)
def test_bursts_are_no_outliers(power, place):
    burst = Emitter(power=power, span_s=(TIMES_S[4], TIMES_S[5]), **place)
    block = Scene(array=ARRAY, gain_spread=1, emitters=(burst,)).observe(TIMES_S, 58e6)
    assert without_outliers(block).outliers.sum() <= 3 * ("point_enu_m" in place)


def test_real_data_have_next_to_none(real, real_ms):
    stations = lofarfa.read(real("cs501"), station="CS501", cross_hands=True)
    names = ["aavs2", "aavs3", "s8-6", "lofar_hba", "ovro_lwa_20", "alma", "se607_zenith"]
    for block in (
        *stations,
        *(block for name in names for block in lofarfa.read(real_ms(name), cross_hands=True)),
    ):
        assert without_outliers(block).outliers.sum() <= 2e-5 * block.covariance.size, block.array.name
