"""The solver of single matrices. Its accuracy is tested on a sky and a beam that it does not share."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lofarfa
from lofarfa.calibration import status, task
from lofarfa.calibration.blocks import solve, solve_together
from lofarfa.calibration.calibrators import sky_model
from lofarfa.calibration.records import usable_gains
from lofarfa.calibration.solve import solve_gains
from lofarfa.sky import catalogue, frames
from lofarfa.sky.mask import baseline_mask
from lofarfa.sky.predict import predict_sources
from lofarfa.sky.simulation import Emitter, Scene
from lofarfa.sky.stations import station_array
from tests.calibration import interfered
from tests.calibration.results import OUTER, START_S, observe, phase_errors_deg
from tests.independent_sky import IndependentSky, random_gains

MASK = baseline_mask(OUTER.enu_m, 60e6)
GAINS = random_gains(48, seed=1)
DAY_S = START_S + 10800 * np.arange(8)


def solve_x(matrix, time_s, **options):
    """The gains of one second of the outer field's X dipoles, at 60 MHz."""
    sky = sky_model(OUTER, np.array([time_s]), np.array([60e6]), np.array([0]))
    return solve_gains(matrix[None], MASK[None], np.array([195312.5]), sky, OUTER.enu_m, **options)


def solved(scene, time_s=START_S, change=lambda matrix: matrix):
    """The fit of a scene, and its median error in degrees."""
    fit = solve_x(change(scene.observe(time_s, 60e6).covariance[0, 0, 0]), time_s)
    return fit, np.nanmedian(phase_errors_deg(fit.gains[0], scene.gains(60e6)[0]))


def cold_errors(block):
    """(time, subband, feed, antenna) true and stated errors in degrees, with each time solved on its own."""
    records = np.concatenate([solve(block.at([time])).records for time in range(len(block.times_s))])
    assert (records["status"] == status.code(status.OK)).all()
    return phase_errors_deg(records["gains"], GAINS), np.degrees(records["errors"])


@pytest.fixture(scope="module")
def day():
    return IndependentSky(OUTER, gains=GAINS).observe(DAY_S, [60e6])


@pytest.fixture(scope="module")
def compact_day():
    return IndependentSky(station_array("CS002", "LBA_INNER")).observe(DAY_S, [60e6]).parallel_hands()


def test_phases_and_their_errors_hold_round_the_clock(day):
    true, stated = cold_errors(day)
    assert np.median(true, axis=-1).mean() < 2
    assert 0.8 < 1.48 * np.median(true / stated) < 1.25


@pytest.mark.parametrize(("hz", "limit_deg"), [(32e6, 5), (50e6, 4)])
def test_a_compact_field_states_what_the_galaxy_does_to_its_gains(hz, limit_deg):
    block = IndependentSky(station_array("CS002", "LBA_INNER"), gains=GAINS).observe(DAY_S, [hz])
    true, stated = cold_errors(block)
    assert np.median(true, axis=-1).mean() < limit_deg
    assert 0.7 < 1.48 * np.median(true / stated) < 1.4
    assert not ((true > 15) & (true > 5 * stated)).any()
    assert np.sqrt(np.nanmean((true / stated) ** 2, axis=(1, 2, 3))).max() < 1.6  # at every hour


@pytest.mark.parametrize("power", [0.005, 0.015, 0.05, 1000])
def test_an_interferer_does_not_bend_the_gains(day, power):
    """From a third of Cas A to far above the noise, near and far, round the clock and the horizon."""
    covariance = day.covariance.copy()
    for step, hands in enumerate(covariance[:, 0, :2]):
        point_m = (70, 300, 1e6)[step % 3] * frames.enu_direction(137.5 * step, 1)
        distances_m = np.linalg.norm(OUTER.enu_m - point_m, axis=1)
        signatures = GAINS * np.exp(-2j * np.pi * distances_m / 5) * distances_m.mean() / distances_m
        hands += power * hands[0].diagonal().real.mean() * signatures[..., None] * signatures[:, None].conj()
    disturbed, undisturbed = (
        np.median(cold_errors(block)[0], axis=-1) for block in (replace(day, covariance=covariance), day)
    )
    assert disturbed.mean() < 1.2 * undisturbed.mean()
    assert (disturbed < undisturbed + 2).all()


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        (0, 43),
        (0, 82),
        (0, 119),
        (0, 149),
        (1, 16),
        (1, 53),
        (1, 57),
        (1, 130),
        (1, 208),
        (2, 40),
        (2, 89),
        (1, 1145),
        (2, 1095),
    ],
)
def test_errors_hold_where_factors_can_stand_in_for_gains(kind, seed):
    """Each had gains that passed for good. benchmarks/gain_errors.py tries hundreds."""
    counts = interfered.score(interfered.KINDS[kind], seed)
    assert counts["gains"] > 20
    assert not counts["wrong"]
    assert 0.4 < (counts["chi-squared"] / counts["gains"]) ** 0.5 < 1.5


@pytest.mark.parametrize("flux_jy", [2500, 5000, 10000])
def test_the_gains_of_a_compact_field_leave_an_unknown_source_its_flux(compact_day, flux_jy):
    """From an eighth of Cas A to a half. Each first interval starts cold, and the second follows it."""
    array, kept = compact_day.array, []
    long = ~baseline_mask(array.enu_m, 60e6)
    for time in range(len(DAY_S)):
        own = compact_day.at([time, time])
        wavefront = frames.steering(array.enu_m, 60e6, frames.enu_direction([137.5 * time], [60]))[:, 0]
        source = np.outer(wavefront, wavefront.conj())
        fluxes_jy = []
        for covariance in (own.covariance, own.covariance + flux_jy * source):
            block = replace(own, covariance=covariance, times_s=own.times_s + np.arange(2))
            gains = usable_gains(solve(block).records)
            with np.errstate(invalid="ignore"):
                calibrated = covariance / (gains[..., None] * gains[..., None, :].conj())
            fluxes_jy.append(np.nanmean((calibrated / source)[..., long].real, axis=(1, 2, 3)))
        kept.append((fluxes_jy[1] - fluxes_jy[0]) / flux_jy)
    assert np.median(kept, axis=0) == pytest.approx([1, 1], abs=0.02)


def test_a_transmitter_below_a_rising_calibrator_is_not_taken_for_it():
    emitter = Emitter(power=1000, direction_enu=frames.enu_direction(74, 1))  # Vir A is just above it
    fit, error_deg = solved(Scene(array=OUTER, gain_spread=1, emitters=(emitter,)), START_S + 9 * 3600)
    assert fit.good
    assert error_deg < 3


@pytest.mark.parametrize("distance_m", [300, 1e6])
def test_a_transmitter_below_the_sun_is_not_taken_for_a_flare(distance_m):
    array, noon_s = station_array("CS002", "LBA_INNER"), START_S - 5 * 3600
    emitter = Emitter(power=3, point_enu_m=distance_m * frames.enu_direction(191, 1))
    scene = Scene(array=array, gain_spread=1, emitters=(emitter,))
    records = solve(scene.observe(noon_s, 50e6)).records[0, 0]
    true = phase_errors_deg(usable_gains(records), scene.gains(50e6))
    assert (np.nanmedian(true, axis=-1) < 6).all()
    assert not ((true > 15) & (true > 5 * np.degrees(records["errors"]))).any()


@settings(max_examples=10)
@given(st.integers(0, 23), st.floats(0, 360), st.sampled_from([0.003, 0.015, 1, 30]))
@example(9, 1.0, 1)
@example(20, 77.0, 30)
def test_an_interferer_alone_is_not_taken_for_a_calibrator(hour, azimuth, power):
    emitter = Emitter(power=power, direction_enu=frames.enu_direction(azimuth, 2))
    scene = Scene(array=OUTER, gain_spread=1, sources=(), emitters=(emitter,), diffuse=hour % 2 == 0)
    assert not solved(scene, START_S + 3600 * hour)[0].good


def test_the_sky_of_another_hour_is_not_recognised(day):
    for time in range(len(DAY_S)):
        late = replace(day.at([time]), times_s=DAY_S[[time]] + 3600 * (2 + 2 * time))
        assert {row["status"] for row in solve(late).rows} == {status.UNRECOGNISED}


def test_apparent_powers_are_fitted_and_a_flaring_sun_serves():
    noon_s = START_S - 6 * 3600
    scene = Scene(array=OUTER, emitters=(Emitter(power=3e6, source=catalogue.SUN, jones=None),))
    fit, error_deg = solved(scene, noon_s)
    powers = dict(zip(catalogue.CALIBRATORS, fit.powers[0], strict=True))
    expected_jy = predict_sources(OUTER, noon_s, 60e6, [catalogue.CYG_A]).apparent_jy[0, 0]
    assert fit.good
    assert error_deg < 0.5
    assert powers[catalogue.CYG_A] == pytest.approx(expected_jy, rel=0.1)
    assert powers[catalogue.SUN] > 20 * powers[catalogue.CYG_A]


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


def test_data_without_noise_or_a_galaxy_are_solved():
    scene = Scene(
        array=OUTER, gain_spread=1, sources=catalogue.CALIBRATORS, diffuse=False, sample_noise=False
    )
    fit, error_deg = solved(scene)
    assert fit.good
    assert error_deg < 0.2


def test_earlier_gains_cannot_mislead(day):
    matrix = day.covariance[0, 0, 0]
    cold = solve_x(matrix, START_S)
    cas, cyg = predict_sources(OUTER, START_S, 60e6).wavefronts.T[:2]
    for earlier in (cold.gains, cold.gains * cas * cyg.conj(), GAINS[1:]):
        warm = solve_x(matrix, START_S, earlier=replace(cold, gains=earlier))
        assert warm.good
        assert np.median(phase_errors_deg(warm.gains, cold.gains)) < 0.3


def test_a_jump_of_the_gains_is_followed_within_a_block():
    times_s = START_S + 10 * np.arange(6)
    scenes = [Scene(array=OUTER, gain_spread=1, seed=int(number >= 3)) for number in range(6)]
    block = scenes[0].observe(times_s, 60e6)
    block.covariance[3:] = scenes[3].observe(times_s[3:], 60e6).covariance
    truth = np.array([scene.gains(60e6) for scene in scenes])
    assert np.median(phase_errors_deg(solve(block).records["gains"][:, 0], truth), axis=-1).max() < 2


def test_a_mirrored_sky_is_told_from_the_true_one():
    scene = Scene(array=OUTER, gain_spread=1, sources=(catalogue.CAS_A, catalogue.CYG_A))
    assert solved(scene, change=np.conj)[0].statuses == status.code(status.MIRRORED)


def test_blocks_that_are_solved_together_get_the_gains_that_they_get_alone():
    scene = Scene(array=OUTER, gain_spread=1)
    blocks = [scene.observe(START_S + step, hz) for step, hz in enumerate([5e6, 58e6, 59e6, 60e6, 75e6])]
    blocks[2] = replace(blocks[2], covariance=blocks[2].covariance * np.nan)
    blocks[3] = scene.observe(START_S + 10 * np.arange(3), np.array([60e6, 61e6]))
    for group in (blocks, [blocks[1], blocks[4].parallel_hands()]):
        for block, together in zip(group, solve_together(group), strict=True):
            alone = solve(block)
            assert [row["status"] for row in together.rows] == [row["status"] for row in alone.rows]
            for name in ("time_s", "frequency_hz", "status", "sound"):
                np.testing.assert_array_equal(together.records[name], alone.records[name])
            moves_deg = phase_errors_deg(together.records["gains"], alone.records["gains"])
            assert not (moves_deg > 0.5).any()


def test_the_small_files_of_a_sweep_reach_the_solver_in_stacks(tmp_path, monkeypatch):
    sizes = []

    def counted(blocks, *settings, **options):
        sizes.append(len(blocks))
        return solve_together(blocks, *settings, **options)

    monkeypatch.setattr(task, "solve_together", counted)
    data = observe(tmp_path / "data", Scene(array=OUTER, gain_spread=1), range(280, 312))
    lofarfa.calibrate(data, tmp_path / "out", workers=1, plot=False)
    assert sum(sizes) == 32 > len(sizes)
