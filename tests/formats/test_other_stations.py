"""SKA-Low, NenuFAR, PAPER and HERA, on their own files."""

import shutil

import h5py
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits

import lofarfa
from lofarfa.formats.inputs import data_in
from lofarfa.sky import frames
from lofarfa.sky.beam import power_beam
from tests.formats.cases import brightness, hermitian, read, source_direction
from tests.images import Sky

QUICK = {"workers": 1, "quiet": True, "plot": False}
SITE = "26.704078S,116.670233E"


@pytest.fixture
def aavs3(real):
    options = {"positions": real("other/aavs3_antenna_locations.txt"), "site": SITE}
    return real("other/correlation_burst*"), options


def offset_deg(image, block, name):
    """Of the image's brightest pixel from a source."""
    source = SkyCoord(*frames.ra_dec(source_direction(block, name)), unit="deg")
    return Sky(image).peak_near(source, within=180)[1]


def with_transmitter(block, inputs_power):
    """(input, input) of a transmitter on the ground, 300 m to the east."""
    vector = frames.near_steering(block.array.enu_m, block.frequencies_hz[0], np.array([[300.0, 20, 1]]))
    vector = np.kron(vector[:, 0], [1, 0.7j]) * np.sqrt(inputs_power)
    return np.outer(vector, vector.conj())


def test_ska_low_holds_the_visibilities_of_its_ms_and_shows_the_sun(aavs3, real_ms, tmp_path):
    ours, theirs = read(aavs3[0], **aavs3[1]), read(real_ms("aavs3"))
    np.testing.assert_allclose(ours.covariance, theirs.covariance, rtol=1e-4)
    np.testing.assert_allclose(ours.times_s, theirs.times_s, rtol=0, atol=1e-3)
    np.testing.assert_allclose(ours.array.enu_m, theirs.array.enu_m, atol=0.01)
    assert ours.array.antenna_names == theirs.array.antenna_names
    assert (ours.frequencies_hz, ours.n_samples) == (theirs.frequencies_hz, pytest.approx(theirs.n_samples))
    lofarfa.image(aavs3[0], tmp_path, size=512, **aavs3[1], **QUICK)
    assert offset_deg(tmp_path / "before.fits", ours, "Sun") < 0.3


def test_ska_lows_cross_hands_make_a_covariance_matrix_in_this_order_only(aavs3):
    xx, yy, xy, yx = np.nan_to_num(read(aavs3[0], **aavs3[1]).covariance[0, 0]).astype(complex)
    ours, swapped = (np.linalg.eigvalsh(np.block([[xx, a], [b, yy]]))[0] for a, b in ((xy, yx), (yx, xy)))
    assert swapped < -1e6 < -1e3 < ours


def test_ska_low_times_flags_and_refusals(aavs3, tmp_path, refusal):
    path, table = tmp_path / "correlation_burst_1.hdf5", tmp_path / "antennas.txt"
    truth, (first, second) = hermitian(3, 8), np.triu_indices(4)
    with h5py.File(path, "w") as file:
        by_baseline = truth.reshape(3, 4, 2, 4, 2).transpose(0, 1, 3, 4, 2)[:, first, second]
        file["correlation_matrix/data"] = by_baseline.reshape(3, 1, -1, 4).astype(np.complex64)
        file["sample_timestamps/data"] = 1.7e9 + np.array([[60.0], [62], [70], [0]])
        file.create_dataset("root", [1], "f2").attrs.update(channel_id=100, tsamp=2.0, ts_start=1.7e9)
    rows = ["2 c 0 9 0 True", "0 a 0 0 0 False", "1 b 7 0 0 False", "3 d -5 -4 0 False"]
    table.write_text("\n".join(["idx name E N U flagged", *rows]))
    block = read(tmp_path, positions=table, site=SITE)
    assert (block.frequencies_hz[0], block.left_out) == (78.125e6, ("c X", "c Y"))
    np.testing.assert_allclose(block.times_s - frames.parse_time("2023-11-14T22:13:20"), [61, 63, 71])
    np.testing.assert_allclose(block.covariance[:, 0, 2, 0, 3], truth[:, 0, 7], rtol=1e-6)
    assert "--positions" in refusal("image", path, "--workers=1")
    assert "--site" in refusal("image", path, "--workers=1", "--positions", table)
    line = refusal("image", aavs3[0], "--workers=1", "--positions", table, "--site", SITE)
    assert "has 256 antennas, but antennas.txt lists 4" in line


def test_ska_low_is_copied_without_what_is_removed(aavs3, tmp_path):
    lofarfa.subtract(aavs3[0], tmp_path, remove=["Sun"], interference=False, **aavs3[1], **QUICK)
    before, after = (read(path, **aavs3[1]) for path in (aavs3[0], tmp_path / aavs3[0].name))
    sun = source_direction(before, "Sun")[None]
    assert abs(brightness(after, sun)) < 0.2 * brightness(before, sun)


def test_nenufar_holds_what_nenupy_reads(real, peer, tmp_path):
    code = (
        "import sys, numpy; from nenupy.io.xst import XST; xst = XST(sys.argv[1]); "
        "numpy.savez(sys.argv[2], hz=xst.frequencies.to_value('Hz'), "
        "mjd=xst.time.mjd, numbers=xst.mini_arrays, "
        "**{name: xst.get(name).value for name in ('XX', 'YY', 'XY', 'YX')})"
    )
    peer("nenupy/bin/python", "-c", code, real("other/nenufar*"), tmp_path / "theirs.npz")
    theirs, blocks = (
        np.load(tmp_path / "theirs.npz"),
        list(lofarfa.read(real("other/nenu*"), cross_hands=True)),
    )
    np.testing.assert_allclose([block.frequencies_hz[0] for block in blocks], theirs["hz"][0], rtol=0, atol=1)
    np.testing.assert_allclose(blocks[0].times_s, theirs["mjd"] * 86400, rtol=0, atol=1e-3)
    assert [int(name[2:]) for name in blocks[0].array.antenna_names] == theirs["numbers"].tolist()
    ours = np.nan_to_num([block.covariance[0, 0][:, *np.tril_indices(55)] for block in blocks])
    for hand, name in enumerate(blocks[0].polarisations):
        np.testing.assert_array_equal(ours[:, hand], theirs[name][0])


def test_nenufar_shows_tau_a_in_its_analog_beam(real, tmp_path):
    path = real("other/nenufar*")
    block = read(path, subband=351)
    beams = [
        power_beam(
            block.array, block.array.icrs_to_enu(block.times_s[0]) @ source_direction(block, name), 68e6
        )
        for name in ("Tau A", "Cas A")
    ]
    assert beams[0].min() > 0.6 > 0.05 > beams[1].max()
    lofarfa.image(path, tmp_path, **QUICK)
    assert offset_deg(tmp_path / "before.fits", block, "Tau A") < 0.3


def test_nenufars_subbands_and_pointings_take_turns(real, tmp_path):
    with fits.open(real("other/nenufar*")) as file:
        file["XST"] = table = fits.BinTableHDU.from_columns(file["XST"].columns, nrows=4, name="XST")
        for row, seconds in enumerate((0, 1, 2, 400)):
            table.data["jd"][row] = table.data["jd"][0] + seconds / 86400
            table.data["xstSubband"][row] = np.roll(table.data["xstSubband"][0], row) + 100 * (row == 1)
            table.data["DATA"][row] = np.roll(table.data["DATA"][0], row, axis=0) * (row + 1)
        file.writeto(tmp_path / "a.FITS")
    early, late = lofarfa.read(tmp_path, subband=351)
    first = read(real("other/nenufar*"), subband=351)
    for block, seconds, scales in ((early, [0, 2], [1, 3]), (late, [400], [4])):
        np.testing.assert_allclose(block.times_s - first.times_s, seconds, atol=1e-3)
        np.testing.assert_allclose(block.covariance, np.multiply.outer(scales, first.covariance[0, :, :2]))
    assert early.array.beamformer != late.array.beamformer


def test_nenufar_is_cleaned_and_keeps_tau_a(real, tmp_path, refusal):
    path, clean = tmp_path / "a.fits", read(real("other/nenufar*"), subband=351)
    shutil.copyfile(real("other/nenufar*"), path)
    power = np.diagonal(clean.covariance[0, 0, :2].real, axis1=1, axis2=2).T.ravel()
    with fits.open(path, mode="update") as file:
        file["XST"].data["DATA"][0, 0] += with_transmitter(clean, 0.5 * power)[np.tril_indices(110)]
    assert data_in(tmp_path) == [path]
    lofarfa.subtract(path, tmp_path / "out", subband=351, **QUICK)
    dirty, cleaned = (read(own, subband=351) for own in (path, tmp_path / "out" / path.name))
    added, left = (np.triu(block.covariance - clean.covariance, 1) for block in (dirty, cleaned))
    assert np.linalg.norm(left) < 0.05 * np.linalg.norm(added)
    tau_a = source_direction(clean, "Tau A")[None]
    assert brightness(cleaned, tau_a) == pytest.approx(brightness(clean, tau_a), rel=0.1)
    untouched = [fits.getdata(own, "XST")["DATA"][0, 1:] for own in (path, tmp_path / "out" / path.name)]
    np.testing.assert_array_equal(*untouched)
    path.write_bytes(path.read_bytes()[:-100_000])
    assert "copy it again" in refusal("image", path, "--workers=1")


def test_a_sparse_array_gets_its_dirty_image(real, tmp_path):
    pytest.importorskip("pyuvdata")
    path = real("other/test_redundant*")
    assert "flagged   0.0%" in lofarfa.info(path)
    assert not lofarfa.image(path, tmp_path, size=32, **QUICK).failures
    assert np.nanstd(fits.getdata(next(tmp_path.glob("*before.fits")))) > 0


def test_weights_of_zero_are_named(real, refusal):
    pytest.importorskip("pyuvdata")
    assert "every weight is 0" in refusal("image", real("other/zen*"), "--workers=1")


def test_info_gives_the_site_and_the_flagged_share(real_ms):
    text = lofarfa.info(real_ms("aavs2"))
    assert "site      26.7033" in text
    assert "S,116.6708" in text
    assert "flagged   35.9% of the cross-correlations" in text


def test_other_formats_are_called_that(real, tmp_path, refusal):
    np.arange(512 * 96.0).tofile(tmp_path / "20201111_170000_sst_rcu000.dat")
    (tmp_path / "notes.dat").write_text("1 2 3\n" * 500)
    fits.writeto(tmp_path / "image.fits", np.ones((4, 4)))
    (tmp_path / "text.h5").write_text("no HDF5")
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["values"] = np.ones(3)
    for path in [*tmp_path.iterdir(), real("other/*.mat")]:
        line = refusal("image", path, "--workers=1")
        assert "not in a format that lofarfa reads" in line
        assert "UVFITS" in line
