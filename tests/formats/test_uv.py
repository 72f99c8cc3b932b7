"""UVFITS and uvh5 that pyuvdata makes of an MS must give what the MS gives."""

import socket

import numpy as np
import pytest
from astropy.coordinates import EarthLocation, SkyCoord

import lofarfa
from lofarfa.formats import uv as uv_format
from lofarfa.formats.inputs import data_in, open_input
from lofarfa.settings.common import InputSettings
from lofarfa.sky.model_visibilities import ModelVisibilities
from tests.formats.cases import peak_offset_deg, read

pyuvdata = pytest.importorskip("pyuvdata")


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    asked = []

    def refuse(*arguments, **_):
        asked.append(arguments)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not asked


def load(ms, **options):
    with uv_format.offline(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(EarthLocation, "get_site_names", list)  # pyuvdata's MS reader would download them
        return pyuvdata.UVData.from_file(str(ms), file_type="ms", run_check=False, **options)


def save(uv, path):
    with uv_format.offline():
        if path.suffix == ".uvfits":
            uv.write_uvfits(str(path), run_check=False)
        else:
            uv.write_uvh5(str(path), run_check=False)
    return path


def assert_same(path, ms, tolerance=1e-4):
    pairs = zip(open_input(path, InputSettings()), open_input(ms, InputSettings()), strict=True)
    for ours, theirs in pairs:
        for channels in (False, True):
            a, b = (
                s.cut(len(s) // 2, len(s)).read(cross_hands=True, channels=channels) for s in (ours, theirs)
            )
            scale = np.nanmean(np.abs(b.covariance))
            np.testing.assert_allclose(a.covariance, b.covariance, rtol=tolerance, atol=tolerance * scale)
            np.testing.assert_allclose(a.times_s, b.times_s, rtol=0, atol=1e-3)
            np.testing.assert_allclose(a.frequencies_hz, b.frequencies_hz)
            np.testing.assert_allclose(a.n_samples, b.n_samples, rtol=1e-3)
        np.testing.assert_allclose(ours.array.itrf_m, theirs.array.itrf_m, rtol=0, atol=1e-3)
        assert (ours.phase_centre is None) == (theirs.phase_centre is None)
        if ours.phase_centre is not None:
            np.testing.assert_allclose(ours.phase_centre, theirs.phase_centre, atol=1e-6)


@pytest.mark.parametrize("name", ["se607_casa", "ovro_lwa_20", "lofar_hba"])
def test_both_formats_hold_the_ms(real_ms, tmp_path, monkeypatch, name):
    monkeypatch.setattr("lofarfa.formats.samples._BATCH_VALUES", 5000)
    uv = load(real_ms(name), ignore_single_chan=False)
    assert_same(save(uv, tmp_path / "a.uvfits"), real_ms(name))
    with uv_format.offline():
        uv.reorder_blts(np.random.default_rng(0).permutation(uv.Nblts), run_check=False)
        uv.conjugate_bls(np.arange(0, uv.Nblts, 3))
    assert_same(save(uv, tmp_path / "é a.uvh5"), real_ms(name))


def test_the_sun_stays_in_place_without_phasing(real_ms, tmp_path):
    uv = load(real_ms("aavs3"), ignore_single_chan=False)
    with uv_format.offline():
        uv.unproject_phase(use_ant_pos=False)
    path = save(uv, tmp_path / "drift.h5")
    assert data_in(tmp_path) == [path]
    assert peak_offset_deg(read(path), "Sun")[0] < 0.5


def test_a_simulation_is_imaged_and_damage_is_refused(tmp_path, refusal):
    pytest.importorskip("casacore")
    lofarfa.simulate(tmp_path / "sim", subbands=1, duration=2, workers=1)
    ms = tmp_path / "sim" / "SB000.ms"
    uv = load(ms, ignore_single_chan=False)
    for path in (save(uv, tmp_path / "a.uvfits"), save(uv, tmp_path / "a.uvh5")):
        assert_same(path, ms)
        content = path.read_bytes()
        assert not lofarfa.image(path, tmp_path / path.suffix[1:], size=32, workers=1).failures
        assert path.read_bytes() == content
        path.write_bytes(content[: len(content) // 2])
        assert "damaged" in refusal("image", path, "--workers=1")


@pytest.fixture(scope="module")
def one_time(tmp_path_factory):
    pytest.importorskip("casacore")
    folder = tmp_path_factory.mktemp("one_time")
    lofarfa.simulate(folder, subbands=1, duration=1, workers=1)
    return folder / "SB000.ms"


@pytest.mark.parametrize("suffix", [".uvfits", ".uvh5"])
def test_stokes_i_as_a_sum_is_doubled(one_time, tmp_path, suffix):
    uv = load(one_time, ignore_single_chan=False)
    uv.data_array, uv.pol_convention, uv.vis_units = uv.data_array / 2, "sum", "Jy"
    assert_same(save(uv, tmp_path / f"a{suffix}"), one_time)


def test_uvfits_without_inttim_and_in_atomic_time(one_time, tmp_path, refusal):
    path = save(load(one_time, ignore_single_chan=False), tmp_path / "a.uvfits")
    path.write_bytes(
        path.read_bytes().replace(b"'INTTIM  '", b"'OTHER   '").replace(b"'UTC     '", b"'IAT     '")
    )
    assert "give --integration" in refusal("image", path, "--workers=1")
    block = read(path, integration=4)
    assert block.durations_s == 4
    np.testing.assert_allclose(block.times_s, read(one_time).times_s - 37, rtol=0, atol=1e-3)


def test_a_galactic_phase_centre(real_ms, tmp_path):
    uv = load(real_ms("lofar_hba"), ignore_single_chan=False)
    (field,) = uv.phase_center_catalog.values()
    centre = SkyCoord(field["cat_lon"], field["cat_lat"], unit="rad").galactic
    field.update(cat_frame="galactic", cat_lon=centre.l.rad, cat_lat=centre.b.rad, cat_epoch=None)
    assert_same(save(uv, tmp_path / "a.uvh5"), real_ms("lofar_hba"))


@pytest.mark.parametrize("name", ["se607_casa", "lofar_hba"])
@pytest.mark.parametrize("suffix", [".uvfits", ".scaled.uvfits", ".uvh5", ".int.uvh5"])
def test_a_copy_loses_the_model_and_pyuvdata_sees_its_flags(real_ms, tmp_path, name, suffix):
    uv, path = load(real_ms(name), ignore_single_chan=False), tmp_path / f"a{suffix}"
    uv.data_array *= 1e6 / np.nanmax(np.abs(uv.data_array))
    with uv_format.offline():
        uv.reorder_blts(np.random.default_rng(0).permutation(uv.Nblts), run_check=False)
        if "int" in suffix:
            uv.write_uvh5(str(path), run_check=False, data_write_dtype=np.dtype([("r", "<i4"), ("i", "<i4")]))
        else:
            save(uv, path)
    if "scaled" in suffix:
        old, new = (f"BSCALE  = {value:20.1f}".encode() for value in (1, 2))
        content = path.read_bytes()
        assert old in content
        path.write_bytes(content.replace(old, new, 1))
    unit = open_input(path, InputSettings())[0]
    before = unit.read(cross_hands=True, channels=True)
    factors = np.random.default_rng(1).normal(0, 100, (*before.n_samples.shape, 2, len(unit.array), 4))
    change = ModelVisibilities(
        *[factors.view(complex).astype(np.complex64)] * 2,
        np.zeros(before.n_samples.shape, bool),
        flagged_inputs=np.array([[0, len(unit.frequencies_hz) // 2, 1, 2]]),
    )
    unit.copy_to(copy := tmp_path / f"b{suffix}")
    with unit.changed_copy(copy) as subtract:
        subtract(unit, change)
    after = open_input(copy, InputSettings())[0].read(cross_hands=True, channels=True)
    np.testing.assert_allclose(after.covariance, change.applied(before).covariance, rtol=1e-4, atol=2)
    with uv_format.offline():
        old, new = (pyuvdata.UVData.from_file(str(own), run_check=False) for own in (path, copy))
    assert (new.flag_array >= old.flag_array).all() and new.flag_array.sum() > old.flag_array.sum()
    np.testing.assert_array_equal(new.uvw_array, old.uvw_array)


@pytest.mark.parametrize("suffix", [".uvfits", ".uvh5"])
def test_subtract_cleans_them_as_it_does_the_ms(one_time, tmp_path, suffix):
    path = save(load(one_time, ignore_single_chan=False), tmp_path / f"a{suffix}")
    lofarfa.subtract([path], tmp_path / "uv", remove="Cas A", plot=False, workers=1)
    lofarfa.subtract([one_time], tmp_path / "ms", remove="Cas A", plot=False, workers=1)
    assert_same(tmp_path / "uv" / path.name, tmp_path / "ms" / one_time.name, tolerance=1e-2)
    assert not np.allclose(read(path).covariance, read(tmp_path / "uv" / path.name).covariance, rtol=0.1)
