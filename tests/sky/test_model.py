"""The beam, the catalogue and the predict, against EveryBeam, published fluxes and identities."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lofarfa
from lofarfa.sky import catalogue, frames, galaxy, predict, stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.beam import beam_name, element_beam, feed_azimuths_deg, power_beam
from lofarfa.sky.spectrum import power_law
from tests import independent_sky
from tests.independent_sky import IndependentSky, Point

TIME_S = frames.parse_time("2020-11-11T17:00:00")
CS002 = stations.station_array("CS002", "LBA_OUTER")
IE613 = stations.station_array("IE613", "LBA_INNER")
SOUTHERN = AntennaArray("south", CS002.antenna_names, CS002.itrf_m * [1, 1, -1])


@pytest.mark.parametrize("station", ["CS002", "IE613", "PL611"])
@pytest.mark.parametrize(("antenna_set", "mhz"), [("LBA_OUTER", (15, 41, 60, 88)), ("HBA", (112, 160, 240))])
def test_the_beam_is_everybeams(station, antenna_set, mhz):
    array = stations.station_array(station, antenna_set)
    random = np.random.default_rng(0)
    enu = frames.enu_direction(random.uniform(0, 360, 2000), [90, *random.uniform(10, 90, 1999)])
    for hz in np.multiply(mhz, 1e6):
        theirs = independent_sky.jones(station, hz, enu @ array.itrf_to_enu)
        assert np.abs(element_beam(array, enu, hz) - theirs).max() < 1e-3


STATION_RESPONSE = """
import os, sys
from pathlib import Path
import casacore, numpy
os.environ.update(VIRTUAL_ENV=sys.prefix, CASARCFILES="casarc")
Path("casarc").write_text(f"measures.directory: {Path(casacore.__file__).parent / 'data'}")
import everybeam
telescope = everybeam.load_telescope(sys.argv[1])
numpy.save("jones", [telescope.element_response(4.87e9, 0, 150e6, itrf) for itrf in numpy.load("itrf.npy")])
"""


def test_the_frames_are_those_of_everybeam_at_a_real_station(peer, real_ms, tmp_path):
    """EveryBeam takes the field's axes from the MS, and north from J2000, which is 0.07° off by then."""
    array = stations.station_array("CS001", "HBA")
    enu = frames.enu_direction([70, 160, 250, 310], [15, 40, 65, 30])
    np.save(tmp_path / "itrf.npy", enu @ array.itrf_to_enu)
    peer("tools/bin/python", "-c", STATION_RESPONSE, real_ms("lofar_hba_7"), cwd=tmp_path)
    assert np.abs(element_beam(array, enu, 150e6) - np.load(tmp_path / "jones.npy")).max() < 0.003


def test_a_station_is_known_by_its_place(real_ms):
    unnamed = AntennaArray("positions", IE613.antenna_names[:9], IE613.itrf_m[:9])
    from_ms = next(lofarfa.read(real_ms("se607_zenith"))).array
    assert beam_name(unnamed, 60e6) == "Hamaker, IE613LBA"
    assert beam_name(from_ms, 60e6) == "Hamaker, SE607LBA"
    assert beam_name(stations.superterp_array(12), 60e6).startswith("Hamaker, CS0")
    assert feed_azimuths_deg(unnamed, 60e6) == pytest.approx((225 - 11.9, 135 - 11.9), abs=0.1)
    next_door = replace(unnamed, itrf_m=unnamed.itrf_m + 400 * IE613.itrf_to_enu[0])
    assert beam_name(next_door, 60e6).startswith("plain")
    assert beam_name(replace(next_door, name="IE613"), 60e6) == "Hamaker, IE613LBA"


def test_a_plain_dipole_is_weakest_along_itself():
    assert element_beam(SOUTHERN, [0, 0, 1], 150e6) == pytest.approx(np.array([[0, 1], [1, 0]]))
    east = frames.enu_direction(90, 30)
    assert power_beam(SOUTHERN, east, 150e6) == pytest.approx([0.125, 0.5])
    turned = replace(SOUTHERN, feed_azimuths_deg=(0, 90))
    assert power_beam(turned, east, 150e6) == pytest.approx([0.5, 0.125])


@pytest.mark.parametrize("array", [CS002, SOUTHERN])
def test_the_beam_holds_at_the_pole_and_below_the_horizon(array):
    pole = array.itrf_to_enu[:, 2] * np.sign(array.itrf_to_enu[2, 2])
    assert power_beam(array, pole, 60e6) == pytest.approx(power_beam(array, pole + 1e-6, 60e6), rel=1e-4)
    assert not element_beam(array, frames.enu_direction([[0, 90]], [[-1], [-90]]), 60e6).any()
    assert element_beam(array, np.empty((0, 3)), 60e6).shape == (0, 2, 2)


@pytest.mark.parametrize(("mhz", "date", "ratio"), [(41, "2018-10-01", 1.04), (67, "2020-11-11", 0.96)])
def test_cas_a_over_cyg_a(mhz, date, ratio):
    cas_a, cyg_a = (source.flux_jy(mhz * 1e6, frames.parse_time(date)) for source in catalogue.SOURCES[:2])
    assert cas_a / cyg_a == pytest.approx(ratio, abs=0.015)


def test_cas_a_fades():
    then, now = (catalogue.CAS_A.flux_jy(50e6, frames.parse_time(f"{y}-07-02")) for y in (2013, 2023))
    assert now == pytest.approx(10**4.3138, rel=1e-3)
    assert 0.07 < 1 - now / then < 0.08


@pytest.mark.parametrize("source", [s for s in catalogue.ALL_SOURCES if not s.variable], ids=lambda s: s.name)
def test_spectra_have_no_steps_and_do_not_run_away(source):
    hz = np.geomspace(5e6, 350e6, 500)
    indices = np.diff(np.log([source.flux_jy(f, TIME_S) for f in hz])) / np.diff(np.log(hz))
    assert indices.min() > -1.2 and indices.max() < 0.1
    assert source.flux_error(5e6) >= source.flux_error(210e6) > 0


def test_point_sources_are_predicted_as_by_everybeam_and_astropy():
    stokes = (900.0, 300.0, -400.0, 500.0)
    theirs = IndependentSky(IE613, (Point("", (320, 20), stokes),), diffuse=False).matrix(TIME_S, 60e6)
    source = catalogue.Source("", (320, 20), power_law(900), polarisation=tuple(np.divide(stokes[1:], 900)))
    error = predict.predict(IE613, TIME_S, 60e6, (source,), diffuse=None) - theirs
    np.fill_diagonal(error, 0)
    assert np.abs(error).max() < 0.005 * stokes[0]


class PublishedSky:
    longest_wavelengths = np.inf

    def pixels(self, frequency_hz, wavelengths):
        per_kelvin = galaxy.jy_per_kelvin(frequency_hz, np.pi / 3 / 32**2)
        return independent_sky.pixel_directions(32), independent_sky.diffuse_kelvin(
            frequency_hz, 32
        ) * per_kelvin


def test_diffuse_emission_is_predicted_as_by_everybeam_and_astropy():
    theirs = IndependentSky(CS002, (), receiver_noise=0).matrix(TIME_S, 60e6)
    ours = predict.predict(CS002, TIME_S, 60e6, (), PublishedSky())
    assert np.abs(ours - theirs).max() < 1e-3 * theirs[0, 0].real


def test_the_smooth_galaxy_is_like_the_published_sky():
    theirs = IndependentSky(IE613, (), receiver_noise=0).matrix(TIME_S, 60e6)
    ours = predict.predict(IE613, TIME_S, 60e6, ())
    assert ours[0, 0].real == pytest.approx(theirs[0, 0].real, rel=0.2)
    ours, theirs = (np.triu(matrix[:96, :96], 1) for matrix in (ours, theirs))
    assert np.vdot(ours, theirs).real > 0.85 * np.linalg.norm(ours) * np.linalg.norm(theirs)


def test_neighbouring_frequencies_are_predicted_at_once():
    frequencies_hz, options = np.array([[49.5e6], [50e6], [50.5e6]]), {"wavelengths": 6}
    together = predict.predict_diffuse(CS002, TIME_S, frequencies_hz, tolerance=3e-3, **options)
    assert together.shape == (3, 1, 4, 48, 48)
    for hz, products in zip(frequencies_hz[:, 0], together[:, 0], strict=True):
        alone = predict.predict_diffuse(CS002, TIME_S, hz, **options)
        np.testing.assert_array_equal(products == 0, alone == 0)
        assert np.linalg.norm(products - alone) < 0.02 * np.linalg.norm(alone)


def test_short_baselines_need_few_pixels():
    coarse = predict.predict_diffuse(IE613, TIME_S, 60e6, wavelengths=4)
    fine = predict.predict_diffuse(IE613, TIME_S, 60e6)
    assert np.abs(coarse - fine)[coarse != 0].max() < 0.003 * fine[0, 0, 0].real


@given(st.integers(0, 2**32))
def test_the_factors_make_the_matrix(seed):
    random = np.random.default_rng(seed)
    stokes = np.column_stack([np.ones(3), random.uniform(-0.57, 0.57, (3, 3))])
    enu = frames.enu_direction(random.uniform(0, 360, 3), random.uniform(-10, 90, 3))
    sources = predict.predict_points(CS002, random.uniform(10e6, 240e6), enu, stokes)
    matrix = predict.products_to_matrix(sources.products())
    assert np.allclose(sources.loadings @ sources.loadings.conj().T, matrix)
    assert np.allclose(
        (sources.signatures @ sources.brightness_jy @ sources.signatures.conj().mT).sum(0), matrix
    )
    assert np.allclose(sources.matrix(), matrix)
    assert np.allclose(predict.matrix_to_products(matrix), sources.products())
    assert np.allclose(predict.brightness_to_stokes(sources.brightness_jy), stokes)
