"""The main job against known truth."""

import subprocess
import sys
from dataclasses import replace

import astropy.io.fits
import h5py
import numpy as np
import pytest
import yaml
from PIL import Image

import lofarfa
from lofarfa.cli import main
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames
from lofarfa.sky.beam import power_beam
from lofarfa.sky.simulation import Emitter, Scene
from tests.images import CAS_A, CYG_A, Sky, table

START = frames.parse_time("2020-11-11T17:00:00")
ARRAY = lofarfa.station_array("CS002", "LBA_OUTER")


def test_the_demo_is_the_papers_experiment(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path)]) == 0
    assert "summary.png" in capsys.readouterr().out
    assert len(list(tmp_path.glob("data/*.ms"))) == 24
    fits, sky = table(tmp_path / "fits.ecsv"), Sky(tmp_path / "sources.fits")
    assert (len(fits), fits["frequency"].min(), fits["frequency"].max()) == (48, 45.3e6, 67.3e6)
    assert set(fits["mask"]) == {4}
    for position, source in ((CAS_A, catalogue.CAS_A), (CYG_A, catalogue.CYG_A)):
        _, distance, value = sky.peak_near(position)
        truth = np.mean([Scene(array=ARRAY).apparent_jy(source, START, hz) for hz in fits["frequency"]])
        assert distance < 0.5
        assert value == pytest.approx(truth, rel=0.1)
    assert sky.header["BUNIT"] == "JY/BEAM"
    assert Image.open(tmp_path / "summary.png").width >= 2000


def test_a_compact_field_gets_a_shorter_mask(tmp_path, refusal):
    lofarfa.simulate(tmp_path / "in", antenna_set="LBA_INNER", subbands=1, low=45)
    lofarfa.image(tmp_path / "in", tmp_path / "out")
    assert table(tmp_path / "out" / "fits.ecsv")["mask"].max() < 4
    assert {"Cas A", "Cyg A"} <= set(table(tmp_path / "out" / "sources.ecsv")["source"])
    sky = Sky(tmp_path / "out" / "sources.fits")
    assert max(sky.peak_near(source, within=25)[1] for source in (CAS_A, CYG_A)) < sky.header["BMIN"] / 4
    assert "mask" in refusal("image", tmp_path / "in", "--mask", 9)


def test_the_earths_rotation_does_not_smear_the_sources(tmp_path):
    scene = Scene(array=ARRAY, sources=(catalogue.CYG_A,), diffuse=False)
    times = START + np.array([0, 550, 1100])
    write_ms(tmp_path / "in.ms", [scene.observe(times, 75e6, 10)], times[0])
    lofarfa.image(tmp_path / "in.ms", tmp_path / "out", size=512)
    _, distance, value = Sky(tmp_path / "out" / "before.fits").peak_near(CYG_A)
    assert distance < 0.2
    assert value == pytest.approx(scene.apparent_jy(catalogue.CYG_A, times[1], 75e6), rel=0.02)
    lofarfa.image(tmp_path / "in.ms", tmp_path / "apart", span=300)
    assert len(list(tmp_path.glob("apart/*/before.fits"))) == 3


def test_long_averages_pass_through_in_pieces_unchanged(tmp_path):
    lofarfa.simulate(tmp_path, station="SE607", subbands=1, duration=70, format="xst")
    (each,), (mean,) = lofarfa.read(tmp_path), lofarfa.read(tmp_path, average=60)
    np.testing.assert_allclose(mean.covariance[0], each.covariance[:60].mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(mean.times_s - START, [30, 65], atol=1e-4)
    assert mean.durations_s == pytest.approx([60, 10])


@pytest.fixture(scope="module")
def flare(tmp_path_factory):
    """Snapshots of five seconds, of which the third has a flare."""
    folder = tmp_path_factory.mktemp("flare")
    burst = Emitter(
        power=3e4, source=catalogue.find_source("330,20"), span_s=(START + 2, START + 3), jones=None
    )
    block = Scene(array=ARRAY, emitters=(burst,)).observe(START + np.arange(5) + 0.5, [58e6, 58.2e6])
    write_ms(folder / "in.ms", [block], START)
    lofarfa.image(folder / "in.ms", folder / "out", snapshots=True, light_curve=["330,20", "Vir A"], size=128)
    return folder / "out"


def test_snapshots_show_a_flare_in_its_second_alone(flare):
    from astropy.coordinates import SkyCoord

    skies = [Sky(path) for path in sorted(flare.glob("snapshots/*_sources.fits"))]
    assert len(list(flare.glob("snapshots/*.fits"))) == 3 * len(skies) == 15
    assert [sky.at(SkyCoord(330, 20, unit="deg")) > 1e4 for sky in skies] == [
        False,
        False,
        True,
        False,
        False,
    ]
    header = skies[2].header
    assert (header["DATE-OBS"], header["BUNIT"]) == ("2020-11-11T17:00:02.000", "JY/BEAM")
    assert 2 < header["BMIN"] <= header["BMAJ"] < 5
    assert 100 < header["NOISE"] < 3000
    assert Image.open(flare / "movie.gif").n_frames == 5


def test_light_curves_hold_the_flares_flux(flare):
    curves = table(flare / "light_curves.ecsv")
    own = curves[curves["source"] == "330,20"]
    (enu,) = catalogue.directions_enu(ARRAY, START + 2.5, catalogue.find_sources(["330,20"]))
    truth = 3e4 * power_beam(ARRAY, enu, 58e6).mean()
    assert own["before"][2] - own["before"][1] == pytest.approx(truth, rel=0.03)
    assert curves[curves["source"] == "Vir A"]["before"].mask.all()  # it has set


def test_stored_factors_rebuild_the_data(flare):
    (block,) = lofarfa.read(flare.parent / "in.ms")
    with h5py.File(flare / "factors.h5") as file:
        stored = {name: values[()] for name, values in file["array0"].items()}
    assert stored["n_factors"][4] == stored["n_factors"][2] + 1
    assert (stored["polarisation"][5], stored["time_mjd_s"][5]) == (b"YY", block.times_s[2])
    data = block.covariance[2, 0, 1]
    model = stored["loadings"][5] @ stored["loadings"][5].conj().T + stored["noise"][5]
    assert np.abs(model - data).max() < 0.03 * data.diagonal().real.mean()


def test_one_bad_subband_is_recorded_and_the_rest_go_on(tmp_path, capsys):
    files = lofarfa.simulate(tmp_path / "in", subbands=3, duration=2, format="xst").files
    files[0].write_bytes(files[0].read_bytes()[:-100])
    assert main(["image", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--no-calibrate"]) == 3
    assert "truncated" in capsys.readouterr().err
    (failure,) = yaml.safe_load((tmp_path / "out" / "run.yaml").read_text())["record"]["failures"]
    assert files[0].name in failure
    assert len(table(tmp_path / "out" / "fits.ecsv")) == 4


def test_names_from_a_file_stay_text_in_valid_fits(tmp_path):
    array = replace(ARRAY, name="Nançay's ../ \n END " + "'" * 80)
    write_ms(tmp_path / "in.ms", [Scene(array=array).observe(START, 58e6)], START)
    lofarfa.image(tmp_path / "in.ms", tmp_path / "out", size=33)
    with astropy.io.fits.open(tmp_path / "out" / "residual.fits") as file:
        file.verify("exception")
        assert file[0].header["TELESCOP"].startswith("Nan?ay's ../ ? END '")
        assert file[0].header["OBSGEO-Z"] == pytest.approx(ARRAY.centre_itrf_m[2], abs=1e-6)
        assert np.isnan(file[0].data[0, 0, 0, 0])


@pytest.mark.parametrize(("flags", "kept"), [((1, 1, 1, 0), "YY"), ((0, 1, 1, 1), "XX")])
@pytest.mark.parametrize("calibrate", ["--calibrate", "--no-calibrate"])
def test_either_polarisation_alone_is_imaged(tmp_path, flags, kept, calibrate):
    from casacore.tables import table as open_table

    (ms,) = lofarfa.simulate(tmp_path / "in", subbands=1, low=58, duration=2).files[:1]
    with open_table(str(ms), readonly=False, ack=False) as rows:
        rows.putcol("FLAG", rows.getcol("FLAG") | np.array(flags, bool))
    assert main(["image", str(ms), "-o", str(tmp_path / "out"), calibrate]) == 0
    fits = table(tmp_path / "out" / "fits.ecsv")
    assert (list(fits["polarisation"]), list(fits["status"])) == ([kept], ["ok"])
    sky = Sky(tmp_path / "out" / "sources.fits")
    assert max(sky.peak_near(source)[1] for source in (CAS_A, CYG_A)) < 0.7


def test_no_plot_draws_nothing_and_loads_no_library_that_it_does_not_need(tmp_path):
    lofarfa.simulate(tmp_path / "in", subbands=1, duration=2)
    script = "import sys, lofarfa.cli; lofarfa.cli.main(sys.argv[1:]); print(*sys.modules)"
    options = ["image", tmp_path / "in", "-o", tmp_path / "out", "--no-plot", "--snapshots", "--workers", "1"]
    loaded = subprocess.run([sys.executable, "-c", script, *options], capture_output=True, text=True).stdout
    assert not {"matplotlib", "PIL", "astropy.table", "astropy.wcs", "astropy.time"} & set(loaded.split())
    assert (tmp_path / "out" / "before.fits").exists()
    assert not [*tmp_path.glob("out/*.png"), *tmp_path.glob("out/*.gif")]


def test_info_says_what_a_file_holds(tmp_path):
    lofarfa.simulate(tmp_path, station="rs106", subbands=1, duration=2, channels=4)
    text = lofarfa.info(tmp_path)
    for fact in ("RS106", "48 antennas", "2020-11-11T17:00:00", "2 × 1 s", "4 × 39.06 kHz", "Cas A"):
        assert fact in text
