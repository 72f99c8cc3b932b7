import json

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

import lofarfa
from lofarfa.rfi.signatures import take_out
from lofarfa.sky import frames
from lofarfa.sky.simulation import Emitter
from lofarfa.sky.wavefront import fit_wavefront
from tests.images import table
from tests.rfi.scenes import ARRAY, HZ, QUICK, TIMES_S, clean, observe, random_columns


def test_emitters_are_linked_placed_and_mapped(tmp_path):
    options = {"subbands": 2, "low": 55, "high": 65, "duration": 4, "gain_errors": 1}
    lofarfa.simulate(tmp_path / "data", emitter=["135,100,5", "300,50000,3"], **options, **QUICK)
    lofarfa.locate(tmp_path / "data", tmp_path / "out", **QUICK)
    near, far = table(tmp_path / "out/emitters.ecsv")
    truth = 100 * frames.enu_direction(135, 0)[:2]
    assert near["n_detections"] == far["n_detections"] == 8
    assert np.hypot(near["east"] - truth[0], near["north"] - truth[1]) < 2
    assert abs(near["distance"] - 100) < 3 * near["distance_error"] < 2
    assert far["distance"] is np.ma.masked and abs(far["azimuth"] - 300) < 3 * far["azimuth_error"] < 0.5
    point, line = (
        f["geometry"] for f in json.loads((tmp_path / "out/emitters.geojson").read_text())["features"]
    )
    expected = frames.geodetic(ARRAY.centre_itrf_m + truth @ ARRAY.itrf_to_enu[:2])[:2]
    assert point["coordinates"] == pytest.approx(expected, abs=2e-5) and line["type"] == "LineString"
    values, header = fits.getdata(tmp_path / "out/ground_map.fits", header=True)
    peak = np.unravel_index(values.argmax(), values.shape)
    north, east = header["CRVAL1"] + header["CDELT1"] * np.array(peak)
    assert np.hypot(east - truth[0], north - truth[1]) < 8


def test_the_stated_errors_cover_the_truth():
    scores = []
    for seed in range(12):
        point = 100 * frames.enu_direction(37 * seed, 0)
        block = observe(Emitter(power=1, point_enu_m=point), times_s=TIMES_S[:2], seed=seed)
        position, covariance = clean(block, precise=True)[1].detections[0].wave.position_m
        assert np.linalg.norm(position - point[:2]) < 2
        scores += list((position - point[:2]) / np.sqrt(covariance.diagonal()))
    assert 0.3 < np.sqrt(np.mean(np.square(scores))) < 1.3 and np.abs(scores).max() < 3


def test_beamformed_stations_are_refused(real_ms, refusal):
    assert "all-sky array" in refusal("locate", real_ms("lofar_hba_7_stations"))


@given(st.floats(0, 360), st.floats(3, 400))
def test_any_place_on_the_ground_is_found(azimuth, distance_m):
    point = distance_m * frames.enu_direction(azimuth, 0)
    wave = fit_wavefront(frames.near_steering(ARRAY.enu_m, HZ, point[None])[:, 0], ARRAY, HZ)
    np.testing.assert_allclose(wave.position_m[0], point[:2], atol=0.2 + 0.002 * distance_m)


@given(st.integers(0, 99))
def test_a_known_signature_gets_its_own_column_back(seed):
    columns = random_columns(seed, 30, 3) * [1, 2, 5]
    own, rest = take_out(columns @ np.linalg.qr(random_columns(seed + 1, 3, 3))[0], 7j * columns[:, :1])
    np.testing.assert_allclose(own @ own.conj().T, np.outer(columns[:, 0], columns[:, 0].conj()), atol=1e-9)
    np.testing.assert_allclose(rest @ rest.conj().T, columns[:, 1:] @ columns[:, 1:].conj().T, atol=1e-9)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("frequency_hz", [1.2e6, 6e6, 30e6])
def test_a_signature_that_is_no_wave_still_gets_a_finite_fit(frequency_hz):
    array, random = lofarfa.station_array("CS003", "LBA_OUTER"), np.random.default_rng(0)
    for _ in range(40):
        signature = random.normal(size=48) ** 5 * np.exp(2j * np.pi * random.random(48))
        wave = fit_wavefront(signature, array, frequency_hz)
        assert np.isfinite(wave.covariance).all() and 0 <= wave.match <= 1
