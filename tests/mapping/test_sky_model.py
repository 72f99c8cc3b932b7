"""--sky-model: maps as other programs write them."""

import numpy as np
import pytest
from astropy.io import fits

import lofarfa
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.sky import frames, healpix, stations
from lofarfa.sky.predict import predict
from tests.independent_sky import IndependentSky, published_map_path

TIME_S = frames.parse_time("2020-11-11T17:00:00")
ARRAY = stations.station_array("CS002", "LBA_OUTER")
WRITE_FORMS = """
import sys, healpy as hp, numpy as np
sky = hp.read_map(sys.argv[1]).astype(float)
def write(name, values, **options):
    hp.write_map(name, values, **{"coord": "G", "extra_header": [("FREQ", 60e6)]} | options)
write("ring.fits", sky)
write("bare.fits", sky, coord=None, extra_header=[])
write("mk.fits.gz", 1e3 * sky, column_units="mK", extra_header=[("FREQ", "60 MHz")])
write("fine.fits", hp.ud_grade(sky, 512), extra_header=[("FREQ", 60)], dtype=np.float32)
for frame in "CE":
    write(frame + ".fits", hp.Rotator(coord=["G", frame]).rotate_map_pixel(sky), coord=frame)
equatorial = hp.read_map("C.fits")
write("unnamed_frame.fits", equatorial, coord=None)
equatorial[hp.pix2ang(64, np.arange(len(sky)), lonlat=True)[1] < -40] = hp.UNSEEN
write("partial.fits", equatorial, coord="C", partial=True)
write("unseen.fits", equatorial, coord="C")
write("jansky.fits", sky, column_units="MJy/sr")
"""


def misfit(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - np.diag(theirs.diagonal()))


@pytest.fixture(scope="module")
def forms(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    peer("tools/bin/python", "-c", WRITE_FORMS, published_map_path(60), cwd=folder)
    return folder


@pytest.mark.parametrize("name", ["ring", "bare", "mk", "fine", "C", "E", "partial", "unseen"])
def test_each_form_of_a_map_gives_the_same_sky(forms, name):
    theirs = IndependentSky(ARRAY, (), receiver_noise=0).matrix(TIME_S, 60e6)
    ours = predict(ARRAY, TIME_S, 60e6, (), diffuse_sky(next(forms.glob(f"{name}.*"))))
    if name == "bare":  # without a frequency, the built-in Galaxy gives the level
        assert ours[0, 0].real == pytest.approx(theirs[0, 0].real, rel=0.2)
        ours *= theirs[0, 0].real / ours[0, 0].real
    assert misfit(ours, theirs) < 0.03


def test_what_is_no_map_gets_one_line(forms, tmp_path, refusal):
    (tmp_path / "cut.fits").write_bytes((forms / "ring.fits").read_bytes()[:20000])
    (tmp_path / "text.fits").write_text("temperature")
    fits.writeto(tmp_path / "image.fits", np.ones((4, 4)))
    for path, words in [
        (forms / "jansky.fits", "convert it to K"),
        (forms / "unnamed_frame.fits", "set COORDSYS"),
        (tmp_path / "cut.fits", "damaged"),
        (tmp_path / "text.fits", "no FITS file"),
        (tmp_path / "image.fits", "no HEALPix map"),
        (tmp_path / "absent.fits", "absent.fits"),
    ]:
        assert words in refusal("simulate", "--sky-model", path)


def test_cas_a_is_painted_out_of_a_published_map():
    directions, fluxes_jy = diffuse_sky(published_map_path(60)).pixels(60e6, 30)
    distance_deg = frames.separation_deg(directions, frames.direction(350.85, 58.815))
    assert fluxes_jy[distance_deg < 2].max() < fluxes_jy[(distance_deg > 7) & (distance_deg < 9)].max()
    assert directions is healpix.pixel_directions(64)


def test_simulate_takes_a_published_map(tmp_path):
    options = {"subbands": 1, "low": 60, "high": 60, "bandwidth": 5000, "gain_errors": 0, "workers": 1}
    lofarfa.simulate(tmp_path, sky_model=published_map_path(60), **options)
    block = next(lofarfa.read(tmp_path, average=10))
    theirs = IndependentSky(ARRAY).matrix(block.times_s[0], 60e6)[:48, :48]
    assert misfit(np.triu(block.covariance[0, 0, 0], 1), np.triu(theirs, 1)) < 0.04
