"""The solver of one matrix and the fit over the band, against the truth."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lofarfa.calibration.band import fit_band
from lofarfa.calibration.calibrators import calibrator_sky
from lofarfa.calibration.records import SUMMARY, empty_records
from lofarfa.calibration.solve import solve_gains
from lofarfa.calibration.spectra import Spectra
from lofarfa.calibration.store import time_slots
from lofarfa.sky import catalogue, frames
from lofarfa.sky.mask import baseline_mask, choose_mask
from lofarfa.sky.simulation import Emitter, Scene
from lofarfa.sky.stations import station_array
from tests.calibration.results import OUTER, START_S, phase_errors_deg

MASK = baseline_mask(OUTER.enu_m, 60e6)


def solved(scene, time_s=START_S, change=lambda matrix: matrix):
    """The fit of one second of X, and its median error in degrees."""
    matrix = change(scene.observe(time_s, 60e6).covariance[0, 0, 0])
    fit = solve_gains(matrix, MASK, calibrator_sky(OUTER, time_s, 60e6))
    return fit, np.nanmedian(phase_errors_deg(fit.gains, scene.gains(60e6)[0]))


@pytest.mark.parametrize("power", [0.005, 0.015, 0.05, 1000])
def test_an_interferer_does_not_bend_the_gains(power):
    """From a third of Cas A to far above the noise, near and far, round the clock and the horizon."""
    errors_deg = []
    for step in range(12):
        clean, time_s = Scene(array=OUTER, gain_spread=1, seed=step), START_S + 7200 * step
        point_m = (70, 300, 1e6)[step % 3] * frames.enu_direction(137.5 * step, 1)
        fit, error_deg = solved(replace(clean, emitters=(Emitter(power=power, point_enu_m=point_m),)), time_s)
        assert fit.good
        errors_deg.append((error_deg, solved(clean, time_s)[1]))
    disturbed, undisturbed = np.transpose(errors_deg)
    assert disturbed.mean() < 1.2 * undisturbed.mean()
    assert (disturbed < undisturbed + 2).all()


def test_a_transmitter_below_a_rising_calibrator_is_not_taken_for_it():
    emitter = Emitter(power=1000, direction_enu=frames.enu_direction(74, 1))  # Vir A is just above it
    fit, error_deg = solved(Scene(array=OUTER, gain_spread=1, emitters=(emitter,)), START_S + 9 * 3600)
    assert fit.good
    assert error_deg < 3


@settings(max_examples=10)
@given(st.integers(0, 23), st.floats(0, 360), st.sampled_from([0.003, 0.015, 1, 30]))
@example(9, 1.0, 1)
@example(20, 77.0, 30)
def test_an_interferer_alone_is_not_taken_for_a_calibrator(hour, azimuth, power):
    emitter = Emitter(power=power, direction_enu=frames.enu_direction(azimuth, 2))
    scene = Scene(array=OUTER, gain_spread=1, sources=(), emitters=(emitter,), diffuse=hour % 2 == 0)
    assert not solved(scene, START_S + 3600 * hour)[0].good


def test_the_galaxy_does_not_bend_the_gains_of_a_compact_field():
    scene, errors_deg = Scene(array=station_array("CS002", "LBA_INNER"), gain_spread=1), []
    mask, wavelengths = choose_mask(scene.array.enu_m, 50e6)
    for time_s in START_S + 14400 * np.arange(6):
        matrix = scene.observe(time_s, 50e6, 10).covariance[0, 0, 0]
        fit = solve_gains(matrix, mask, calibrator_sky(scene.array, time_s, 50e6))
        errors_deg.append(np.median(phase_errors_deg(fit.gains, scene.gains(50e6)[0])))
    assert wavelengths < 3
    assert np.mean(errors_deg) < 4


def test_apparent_powers_are_fitted_and_a_flaring_sun_serves():
    noon_s = START_S - 6 * 3600
    scene = Scene(array=OUTER, emitters=(Emitter(power=3e6, source=catalogue.SUN, jones=None),))
    fit, error_deg = solved(scene, noon_s)
    powers = dict(zip(calibrator_sky(OUTER, noon_s, 60e6).names, fit.powers, strict=True))
    assert fit.good
    assert error_deg < 0.5
    assert powers["Cyg A"] == pytest.approx(scene.apparent_jy(catalogue.CYG_A, noon_s, 60e6), rel=0.1)
    assert powers["Sun"] > 20 * powers["Cyg A"]


@pytest.mark.parametrize("scale", [1e-18, 1e18])
def test_the_scale_of_the_data_does_not_matter(scale):
    scene = Scene(array=OUTER, gain_spread=1)
    plain, scaled = solved(scene)[0], solved(scene, change=lambda matrix: scale * matrix)[0]
    assert phase_errors_deg(scaled.gains, plain.gains).max() < 0.1
    np.testing.assert_allclose(scaled.powers, scale * plain.powers, rtol=0.01)


@pytest.mark.parametrize("factors", [np.nan, np.random.default_rng(0).lognormal(0, 1, 48)])
def test_autocorrelations_may_be_absent_or_ruined(factors):
    scene = Scene(array=OUTER, gain_spread=2)
    fit, error_deg = solved(scene, change=lambda matrix: np.where(np.eye(48), matrix * factors, matrix))
    assert fit.good
    assert error_deg < 2
    assert np.std(np.log(np.abs(fit.gains / scene.gains(60e6)[0]))) < 0.05


def test_earlier_gains_shorten_the_search_and_cannot_mislead_it():
    scene = Scene(array=OUTER, gain_spread=1)
    problem = scene.observe(START_S, 60e6).covariance[0, 0, 0], MASK, calibrator_sky(OUTER, START_S, 60e6)
    cold, (cas_or_cyg, other) = solve_gains(*problem), problem[2].vectors.T[:2]
    for earlier in (cold.gains, cold.gains * cas_or_cyg * other.conj(), scene.gains(60e6)[1]):
        warm = solve_gains(*problem, earlier=earlier)
        assert np.median(phase_errors_deg(warm.gains, cold.gains)) < 0.3
        assert np.isnan(warm.galaxy) == (earlier is cold.gains)


def test_a_mirrored_sky_is_told_from_the_true_one():
    scene = Scene(array=OUTER, gain_spread=1, sources=(catalogue.CAS_A, catalogue.CYG_A))
    assert solved(scene, change=np.conj)[0].status == "mirrored sky"


@given(st.integers(0, 2**32), st.floats(0, 200e-9))
def test_the_band_fit_copes_with_wraps_gaps_and_outliers(seed, most_delay_s):
    random = np.random.default_rng(seed)
    frequencies_hz = np.sort(random.choice(np.r_[150:230, 330:400], 40, replace=False)) * 195312.5
    delays_s, amplitudes = random.uniform(-1, 1, 20) * most_delay_s, random.uniform(0.6, 1.4, 20)
    truth = amplitudes * np.exp(2j * np.pi * (random.random(20) + frequencies_hz[:, None] * delays_s))
    gains = truth * np.exp(
        2j * np.pi * random.random((40, 1)) + 0.05 * random.normal(size=(40, 40)).view(complex)
    )
    spoilt = random.random(gains.shape) < 0.04
    spoilt[:30:6] = True
    gains[spoilt] *= np.exp(2j * np.pi * random.random(spoilt.sum()))
    errors = np.where(random.random(gains.shape) < 0.1, np.nan, 0.05)
    fit = fit_band(frequencies_hz, gains, errors, reference=3)
    assert not fit.problem
    assert not fit.used[:30:6].any()
    assert np.abs(fit.delays_s - (delays_s - delays_s[3])).max() < 1e-9
    assert phase_errors_deg(fit.gains(frequencies_hz), truth).max() < 5
    assert np.ptp(np.log(fit.amplitudes / amplitudes)) < 0.08


def test_two_narrow_clusters_of_subbands_do_not_fix_the_delays():
    frequencies_hz = np.array([200, 201, 202, 380, 381, 382]) * 195312.5
    fit = fit_band(frequencies_hz, np.ones((6, 20), complex), np.full((6, 20), 0.05), 0)
    assert "whole turns" in fit.problem


@given(st.permutations(range(9)))
def test_the_majority_of_a_subbands_solutions_prevails(order):
    phases = np.exp(2j * np.pi * np.random.default_rng(0).random((4, 30)))
    records = empty_records((9,), 30)
    records["gains"] = (phases[[0, 0, 0, 0, 0, 1, 1, 2, 3]] * 1j ** np.arange(9)[:, None])[order, None]
    records["errors"] = records["error"] = 0.05
    spectra = Spectra(np.zeros(1), 30)
    spectra.add(records, np.ones((9, 2), bool))
    assert phase_errors_deg(spectra.gains, phases[0]).max() < 1e-3


def test_sweeps_and_simultaneous_subbands_share_time_slots():
    summaries = np.zeros(9, SUMMARY)
    summaries["duration_s"] = 1
    summaries["time_s"] = [0, 1, 2, 3, 4, 5, 10, 10.1, 20]
    summaries["frequency_hz"] = [1, 2, 3, 1, 2, 3, 4, 1, 1]
    slots, times_s = time_slots(summaries)
    assert slots.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 3]
    np.testing.assert_allclose(times_s, [1, 4, 10.05, 20])
