"""Other people's programs agree with our Measurement Sets and images."""

import json

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits

import lofarfa
from lofarfa.sky import frames
from tests.images import CAS_A, CYG_A, Sky
from tests.independent_sky import IndependentSky, Point


def wsclean_like(peer, ours, ms, folder, *options):
    size, scale = ours.header["NAXIS1"], f"{ours.header['CDELT2']}deg"
    common = [
        "-quiet",
        "-use-wgridder",
        "-no-small-inversion",
        "-weight",
        "natural",
        "-temp-dir",
        folder,
        "-name",
        folder / "peer",
    ]
    peer("wsclean", *common, "-size", size, size, "-scale", scale, *options, ms)
    return Sky(folder / "peer-dirty.fits")


@pytest.mark.parametrize("source", ["rs509/*xst*", "cs501/*sb300*"])
def test_wsclean_sees_our_sky_in_a_converted_file(real, peer, tmp_path, source):
    caltable = real(f"{source[:5]}/CalTable*")
    (ms,) = lofarfa.convert(real(source), tmp_path / "ms", caltable=caltable).files[:-1]
    lofarfa.image(real(source), tmp_path / "ours", caltable=caltable)
    ours = Sky(tmp_path / "ours" / "before.fits")
    theirs = wsclean_like(peer, ours, ms, tmp_path)
    for position in (CAS_A, CYG_A):
        our_peak = ours.coordinates[ours.peak_near(position)[0]]
        their_pixel = theirs.peak_near(position)[0][::-1]
        assert np.hypot(*np.subtract(theirs.wcs.world_to_pixel(our_peak), their_pixel)) <= 1.001


def test_a_field_of_beamformed_stations_matches_wsclean(real_ms, peer, tmp_path):
    lofarfa.image(real_ms("lofar_hba"), tmp_path / "ours")
    ours = Sky(tmp_path / "ours" / "before.fits")
    theirs = wsclean_like(peer, ours, real_ms("lofar_hba"), tmp_path)
    assert np.nanmax(ours.coordinates.separation(theirs.coordinates).arcsec) < 0.1
    assert np.abs(ours.values - theirs.values).max() < 0.01 * theirs.values.max()


@pytest.mark.parametrize("weighting", ["natural", "uniform"])
def test_the_beam_is_the_one_that_wsclean_fits(real_ms, peer, tmp_path, weighting):
    lofarfa.image(real_ms("se607_zenith"), tmp_path / "ours", weighting=weighting)
    ours = Sky(tmp_path / "ours" / "before.fits")
    wsclean_like(peer, ours, real_ms("se607_zenith"), tmp_path, "-make-psf", "-weight", weighting)
    theirs = Sky(tmp_path / "peer-psf.fits").header
    assert [ours.header["BMAJ"], ours.header["BMIN"]] == pytest.approx(
        [theirs["BMAJ"], theirs["BMIN"]], rel=0.1
    )


FIND_SOURCES = """
import json, sys
from sourcefinder.accessors import open as open_image, sourcefinder_image_from_accessor
from sourcefinder.config import Conf, ImgConf, ExportSettings
conf = Conf(ImgConf(), ExportSettings(pandas_df=False))
found = sourcefinder_image_from_accessor(open_image(sys.argv[1]), conf=conf).extract()
print(json.dumps([[float(source.ra.value), float(source.dec.value)] for source in found]))
"""


def test_pyse_finds_the_sources_in_a_snapshot(real_ms, peer, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_OPT", "0")  # PySE compiles as it starts
    lofarfa.image(real_ms("se607_casa"), tmp_path, snapshots=True)
    (snapshot,) = tmp_path.glob("snapshots/*_sources.fits")
    printed = peer("tools/bin/python", "-c", FIND_SOURCES, snapshot)
    found = SkyCoord(json.loads(printed.splitlines()[-1]), unit="deg")
    assert len(found) < 10
    assert max(found.separation(source).deg.min() for source in (CAS_A, CYG_A)) < 0.25


def test_briggs_weights_and_a_least_baseline_give_wscleans_beam(real_ms, peer, tmp_path):
    ms = real_ms("se607_zenith")
    lofarfa.image(ms, tmp_path / "ours", robust=0.5, min_baseline=2, size=512, plot=False)
    ours = Sky(tmp_path / "ours" / "before.fits")
    wsclean_like(peer, ours, ms, tmp_path, "-make-psf", "-weight", "briggs", "0.5", "-minuv-l", "2")
    half_power_area = (fits.getdata(tmp_path / "peer-psf.fits") > 0.5).sum() * ours.header["CDELT2"] ** 2
    assert np.pi / 4 * ours.header["BMAJ"] * ours.header["BMIN"] == pytest.approx(half_power_area, rel=0.05)


def wsclean_stokes(peer, ours, ms, folder):
    size, scale = ours.header["NAXIS1"], f"{ours.header['CDELT2']}deg"
    options = ["-quiet", "-use-wgridder", "-no-small-inversion", "-weight", "natural", "-pol", "iquv"]
    peer(
        "wsclean",
        *options,
        "-temp-dir",
        folder,
        "-name",
        folder / "peer",
        "-size",
        size,
        size,
        "-scale",
        scale,
        ms,
    )
    return np.array([fits.getdata(folder / f"peer-{name}-dirty.fits")[0, 0] for name in "IQUV"])


def test_beamformed_stations_have_wscleans_stokes_parameters(real_ms, peer, tmp_path):
    outcome = lofarfa.image(real_ms("lofar_hba"), tmp_path / "ours", stokes="IQUV", size=64, plot=False)
    ours = outcome.images["before"]
    for own, theirs in zip(
        ours.data[:, 0], wsclean_stokes(peer, ours, real_ms("lofar_hba"), tmp_path), strict=True
    ):
        assert np.abs(own - theirs).max() < 0.03 * np.abs(theirs).max()


def test_wsclean_finds_our_sign_of_stokes_v_in_a_stations_ms(peer, tmp_path):
    array, time_s = lofarfa.station_array("CS002", "LBA_OUTER"), frames.parse_time("2020-11-11T17:00")
    zenith = tuple(map(float, frames.ra_dec(array.icrs_to_enu(time_s)[2])))
    sky = IndependentSky(array, (Point("", zenith, (1e4, 0, 0, 5e3)),), diffuse=False)
    ms = sky.write_ms(tmp_path / "in.ms", [time_s], [60e6])
    ours = lofarfa.image(ms, tmp_path / "ours", stokes="IQUV", size=64, plot=False).images["before"]
    theirs = wsclean_stokes(peer, ours, ms, tmp_path)[:, 32, 32]
    assert ours.data[3, 0, 32, 32] / ours.data[0, 0, 32, 32] == pytest.approx(0.5, abs=0.02)
    assert theirs[3] / theirs[0] == pytest.approx(0.5, abs=0.02)
