"""The joint fit of point sources, the flux scale and the Stokes parameters, on blocks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lofarfa
from lofarfa.sky import catalogue, frames
from lofarfa.sky.flux_scale import (
    BRIGHT_SOURCES,
    CALIBRATOR_SAMPLE,
    Scale,
    borrow_scale,
    solve_scale,
    source_beams,
)
from lofarfa.sky.photometry import measure_sources
from lofarfa.sky.predict import predict_points
from lofarfa.sky.simulation import Scene
from lofarfa.sky.stokes import to_stokes
from tests.calibrators import measure_calibrators
from tests.independent_sky import IndependentSky, random_gains

START = frames.parse_time("2020-11-11T17:00:00")
ARRAY = lofarfa.station_array("CS002", "LBA_OUTER")
BLANK = Scene(array=ARRAY, sources=(), diffuse=False).observe(START, 60e6)


def block_of(enu, stokes):
    """Noise-free, with the ICRS directions."""
    covariance = predict_points(ARRAY, 60e6, enu, stokes).products()[None, None]
    return replace(BLANK, covariance=covariance), (enu @ ARRAY.icrs_to_enu(START))[None]


@given(st.integers(0, 999), st.floats(-20, 20))
def test_any_polarised_sources_come_back_in_any_units(seed, exponent):
    random = np.random.default_rng(seed)
    enu = frames.enu_direction(random.uniform(0, 60, 4) + 90 * np.arange(4), random.uniform(20, 70, 4))
    stokes = random.uniform([1, -0.5, -0.5, -0.5], [9, 0.5, 0.5, 0.5], (4, 4))
    block, directions = block_of(enu, stokes)
    gains = np.array([10**exponent, 3 * 10**exponent * np.exp(-1j)])[:, None]
    block = block.corrected(np.broadcast_to(np.sqrt(np.abs(gains)) * np.sign(gains), (2, 48)))
    fit = measure_sources(block, directions)
    scale = Scale(1 / np.abs(gains[:, 0]), xy_phase=1.0)
    found = to_stokes(*scale.apply(fit.apparent, fit.covariance), source_beams(block, directions))
    np.testing.assert_allclose(found.values[0, 0], stokes, atol=2e-3)


def test_positions_in_one_beam_share_their_flux_and_one_below_the_horizon_has_none():
    enu = frames.enu_direction([10, 10.1, 200, 90], [60, 60, 45, -5])
    block, directions = block_of(enu, np.outer([5, 0, 2, 0], [1, 0, 0, 0]))
    fit = measure_sources(block.parallel_hands(), directions)
    found = to_stokes(fit.apparent, fit.covariance, source_beams(block, directions)).values[0, 0]
    np.testing.assert_allclose(found[:, 0], [5, 5, 2, np.nan], rtol=0.01)
    assert np.isnan(found[:, 1:]).all()
    assert fit.blended[0, 0].tolist() == [True, True, False, False]


def test_a_strong_interferer_of_known_signature_does_no_harm():
    block, directions = block_of(frames.enu_direction([10], [60]), [[1, 0, 0, 0]])
    signature = np.exp(2j * np.pi * np.random.default_rng(0).random((48, 1)))
    block = replace(block, covariance=block.covariance + 300 * signature @ signature.conj().T)
    fit = measure_sources(block, directions, others=signature[None, None])
    found = to_stokes(fit.apparent, fit.covariance, source_beams(block, directions))
    assert found.values[0, 0, 0] == pytest.approx([1, 0, 0, 0], abs=0.01)
    assert fit.others[0, 0, 0] == pytest.approx([300, 300, 300, 0], abs=0.1)


def test_the_scale_is_found_in_calibrated_data_and_in_no_others():
    gains = np.sqrt([[4e-3], [9e-3]]) * np.ones(48)
    scale = solve_scale(measure_calibrators(IndependentSky(ARRAY, gains=gains).observe(START, 60e6)))
    assert scale.jy_per_unit == pytest.approx([250, 1000 / 9], rel=0.03)
    assert scale.calibrators == ("Cas A", "Cyg A")
    assert 0.04 < scale.error < 0.12
    block = IndependentSky(ARRAY).observe(START, 60e6)
    assert not any(
        solve_scale(measure_calibrators(block.corrected(random_gains(48, seed)))) for seed in range(20)
    )


def test_the_scale_ignores_scintillation_and_a_calibrator_that_is_far_off():
    samples = np.zeros((3, 20), CALIBRATOR_SAMPLE)
    samples["source"], samples["time_s"] = np.arange(3)[:, None], 100 * np.arange(20)
    samples["gain"], samples["noise"], samples["model_error"] = 2, 0.02, 0.07
    samples["gain"][0, :4] = 9
    assert solve_scale(samples.ravel()).jy_per_unit == pytest.approx([0.5, 0.5])
    samples["gain"][1] = 0.01
    assert solve_scale(samples[:2].ravel()).jy_per_unit == pytest.approx([0.5, 0.5])
    samples["gain"][1:] = [[[2]], [[3]]]
    assert solve_scale(samples.ravel()).jy_per_unit == pytest.approx([0.5, 0.5])
    assert solve_scale(samples[2]).calibrators == ("Tau A",)
    samples["gain"][1] = 3
    assert solve_scale(samples.ravel()).error > 0.15
    assert BRIGHT_SOURCES[:2] == (catalogue.CAS_A, catalogue.CYG_A)


def test_a_borrowed_scale_follows_the_bandpass_of_the_autocorrelations():
    others = [
        (hz, np.full(2, power), Scale(np.full(2, 1e6 / power), 0.1)) for hz, power in ((59e6, 8), (61e6, 2))
    ]
    scale = borrow_scale(60e6, np.array([50, 40]), others)
    assert scale.jy_per_unit == pytest.approx([2e4, 2.5e4])
    assert scale.borrowed
    assert scale.error > 0.2
