"""Maps of a sky and through a beam that the solver does not share."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from astropy.coordinates import SkyCoord

import lofarfa
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import frames, stations
from lofarfa.sky.predict import matrix_to_products
from tests.independent_sky import (
    BRIGHT,
    IndependentSky,
    Point,
    diffuse_kelvin,
    pixel_directions,
    random_gains,
)
from tests.mapping.compare import read_catalogue, read_map, smoothed_pair
from tests.mapping.snapshot import TIME_S, restoration_error, sky_with_sources, write_snapshot

ARRAY = stations.station_array("CS002", "LBA_OUTER")
DAY_S = TIME_S + 7200 * np.arange(12)
EXTRA = Point("", (150.0, 55.0), (1500, 0, 0, 0), -0.55)
QUICK = {"plot": False, "workers": 1}


def write(folder, sky, times_s, frequencies_hz, change=lambda block: block):
    folder.mkdir()
    for number, hz in enumerate(frequencies_hz):
        write_ms(folder / f"{number}.ms", [change(sky.observe(times_s, hz, 10))], float(np.mean(times_s)))
    return folder


def assert_is_the_sky(folder, rms):
    ours, theirs = smoothed_pair(folder)
    assert np.sqrt(np.mean((ours / theirs - 1) ** 2)) < rms


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """In arbitrary units, with a transmitter on the horizon, a dead input and an antenna out of phase."""

    def spoil(block):
        vector = np.tile(frames.steering(ARRAY.enu_m, 45e6, frames.enu_direction([84], 3)), (2, 1))
        corrections = np.array([[1e-3], [3e-3]]) * np.where(np.arange(48) == 20, 1j, 1)
        corrections[1, 5] = 0
        covariance = block.covariance + 3e4 * matrix_to_products(vector @ vector.conj().T)
        return replace(block, covariance=covariance).corrected(corrections)

    folder = tmp_path_factory.mktemp("day")
    inputs = write(folder / "in", IndependentSky(ARRAY, (*BRIGHT, EXTRA)), DAY_S, [45e6], spoil)
    lofarfa.map(inputs, folder / "map", **QUICK)
    return folder / "map"


def test_a_day_gives_the_sky_within_its_errors(day):
    assert_is_the_sky(day, 0.06)
    table = read_map(day)
    kelvin, dec = np.array(table["TEMPERATURE"]), frames.ra_dec(pixel_directions(32))[1]
    assert np.isnan(kelvin[dec < -28]).all() and np.isfinite(kelvin[dec > -24]).all()
    assert np.array_equal(table["COVERAGE"] > 0, np.isfinite(kelvin))
    assert 0.5 * 120 < table["COVERAGE"].max() < 120
    sigmas = np.abs(kelvin - diffuse_kelvin(45e6, 32)) / table["ERROR"]
    assert 0.1 < np.nanmedian(sigmas) < 1
    assert np.nanpercentile(sigmas, 99) < 3.5


def test_the_catalogue_has_the_sources_and_no_others(day):
    rows = read_catalogue(day)
    assert sorted(rows["source"]) == sorted([*(source.name for source in BRIGHT), "unidentified"])
    for source in (*BRIGHT[:4], EXTRA):
        (row,) = rows[rows["source"] == (source.name or "unidentified")]
        assert row["flux"] == pytest.approx(source.stokes(45e6)[0], abs=2 * row["flux_error"])
        offset = SkyCoord(row["ra"], row["dec"], unit="deg").separation(
            SkyCoord(*source.ra_dec_deg, unit="deg")
        )
        assert offset.deg < 3 * row["position_error"] < 1.5
        assert row["in_map"] == (source is EXTRA)


def test_subbands_join_with_their_spectral_index_or_go_into_planes(tmp_path):
    def steepen(block):
        """All but the calibrators, which set the flux scale."""
        hz = block.frequencies_hz[0]
        bright = IndependentSky(ARRAY, diffuse=False, noise=False).observe(block.times_s, hz).covariance
        diffuse = (block.covariance - bright) * (1 - np.eye(48))
        return replace(block, covariance=block.covariance + diffuse * ((hz / 42e6) ** -0.4 - 1))

    inputs = write(tmp_path / "in", IndependentSky(ARRAY), DAY_S[::4], [30e6, 37e6, 46e6, 56e6], steepen)
    lofarfa.map(inputs, tmp_path / "one", subtract=False, **QUICK)
    header = read_map(tmp_path / "one").meta
    index = np.log(diffuse_kelvin(56e6).std() / diffuse_kelvin(30e6).std()) / np.log(56 / 30) - 0.4
    assert header["SPINDEX"] == pytest.approx(index, abs=1.5 * header["SPINDERR"])
    assert header["SPINDERR"] < 0.15
    assert_is_the_sky(tmp_path / "one", 0.08)

    lofarfa.map(inputs, tmp_path / "two", channels_out=2, subtract=False, **QUICK)
    low, high = (read_map(tmp_path / "two", plane) for plane in (1, 2))
    ratio = np.nanmedian(high["TEMPERATURE"]) / np.nanmedian(low["TEMPERATURE"])
    assert np.log(ratio) / np.log(high.meta["FREQ"] / low.meta["FREQ"]) == pytest.approx(index, abs=0.25)
    assert len(set(read_catalogue(tmp_path / "two")["frequency"])) == 2


def test_map_follows_calibrate_and_subtract_in_a_recipe(tmp_path):
    inputs = write(tmp_path / "in", IndependentSky(ARRAY, gains=random_gains(48)), DAY_S[::3], [45e6])
    recipe = {"stages": ["calibrate", "subtract", "map"], "settings": QUICK}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert not lofarfa.run([tmp_path / "recipe.yaml", inputs], tmp_path / "out").failures
    assert_is_the_sky(tmp_path / "out" / "map", 0.12)


def test_without_calibrators_the_galaxy_gives_the_scale_and_one_feed_will_do(tmp_path):
    def only_y(block):
        return replace(block, covariance=1e-5 * block.covariance[:, :, 1:2], polarisations=("YY",))

    inputs = write(tmp_path / "in", IndependentSky(ARRAY, ()), DAY_S[::4], [45e6], only_y)
    lofarfa.map(inputs, tmp_path / "out", **QUICK)
    assert read_map(tmp_path / "out").meta["SCALEERR"] == 0.3
    assert_is_the_sky(tmp_path / "out", 0.3)


def test_raw_data_are_not_mapped_as_they_are(tmp_path, refusal):
    for seed in range(3):
        sky = IndependentSky(ARRAY, gains=random_gains(48, seed))
        inputs = write(tmp_path / str(seed), sky, DAY_S[seed::4], [45e6])
        assert "--calibrate" in refusal("map", inputs, "--no-calibrate", "--workers=1")


@pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")
def test_a_restored_image_has_half_the_error_of_wscleans(peer, tmp_path):
    sky = sky_with_sources(stations.station_array("IE613", "LBA_INNER"), 20, 300)
    ms = write_snapshot(sky, tmp_path / "in.ms")
    lofarfa.image(ms, tmp_path / "out", deconvolve=True, size=128, **QUICK)
    clean = (
        "-multiscale -niter 20000 -mgain 0.8 -auto-threshold 2 -no-update-model-required -weight natural -j 1"
    )
    peer(
        "wsclean", "-size", 128, 128, "-scale", f"{np.degrees(2 / 128)}deg", *clean.split(), ms, cwd=tmp_path
    )
    ours, theirs = (
        restoration_error(sky, tmp_path / name) for name in ("out/restored.fits", "wsclean-image.fits")
    )
    assert np.sqrt(np.mean(ours**2)) < 0.5 * theirs.std()
