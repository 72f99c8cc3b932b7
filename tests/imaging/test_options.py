"""Cubes, weights, figures and outcomes of `image`."""

import re
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from astropy.wcs import WCS
from PIL import Image

import lofarfa
from lofarfa.cli import main
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames
from lofarfa.sky.simulation import Scene
from tests.images import CAS_A, Sky
from tests.independent_sky import IndependentSky, published_map_path

START = frames.parse_time("2020-11-11T17:00:00")
ARRAY = lofarfa.station_array("CS002", "LBA_OUTER")
QUICK = {"workers": 1, "plot": False}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Subbands at 40, 50, 60 and 70 MHz, for two seconds."""
    folder = tmp_path_factory.mktemp("sweep")
    lofarfa.simulate(folder, subbands=4, low=40, high=70, duration=2, quiet=True)
    return sorted(folder.glob("*.ms"))


def flagged(folder, products):
    block = Scene(array=ARRAY).observe(START + np.arange(2), 60e6)
    covariance = block.covariance.copy()
    covariance[products] = np.nan
    write_ms(folder / "in.ms", [replace(block, covariance=covariance)], START)
    return folder / "in.ms"


@pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")
def test_each_plane_of_a_cube_is_the_image_of_its_subbands(sweep, tmp_path):
    options = {"stokes": "IQUV", "size": 64, **QUICK}
    cube = lofarfa.image(sweep, tmp_path / "cube", channels_out=2, **options).images["before"]
    upper = lofarfa.image(sweep[2:], tmp_path / "upper", **options).images["before"]
    assert cube.data.shape == (4, 2, 64, 64)
    np.testing.assert_allclose(cube.data[:, 1], upper.data[:, 0], atol=1e-3 * np.nanmax(upper.data))
    assert WCS(cube.header).spectral.pixel_to_world([0, 1]).to_value(units.MHz) == pytest.approx([45, 65])
    with fits.open(tmp_path / "cube" / "before.fits") as file:
        file.verify("exception")
        beams = file["BEAMS"].data
        assert (beams["BMAJ"][1] / 3600, beams["FREQ"][1]) == pytest.approx(
            (upper.header["BMAJ"], upper.header["CRVAL3"]), rel=1e-3
        )
    assert fits.getdata(tmp_path / "cube" / "beam.fits").shape == (1, 2, 64, 64)


def test_a_plane_without_data_is_blank(tmp_path):
    for hz in (40e6, 41e6, 70e6):
        write_ms(tmp_path / f"{hz}.ms", [Scene(array=ARRAY).observe(START, hz)], START)
    outcome = lofarfa.image(tmp_path, tmp_path / "out", channels_out=3, size=16, **QUICK)
    assert np.isnan(outcome.images["before"].data[0, :, 8, 8]).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--channels-out", 5], "4 subbands"),
        (["--channels-out", 4, "--stokes", "IQUV", "--size", 8192], "1 GB"),
        (["--min-baseline", 100], "longest"),
        (["--weighting", "uniform", "--robust", 1], "Briggs"),
        (["--watch", "--channels-out", 2], "--watch"),
    ],
)
def test_what_cannot_be_made_is_refused(sweep, refusal, options, cause):
    assert cause in refusal("image", *sweep, *options)


def test_weights_shape_the_beam_and_leave_the_flux(sweep, tmp_path):
    choices = {
        "uniform": {"weighting": "uniform"},
        "briggs": {"robust": 0},
        "natural": {},
        "taper": {"taper": 8},
        "long": {"min_baseline": 4},
    }
    for name, options in choices.items():
        lofarfa.image(sweep[2], tmp_path / name, size=128, **options, **QUICK)
    skies = {name: Sky(tmp_path / name / "sources.fits") for name in choices}
    widths = [sky.header["BMAJ"] for sky in skies.values()]
    assert widths[:4] == sorted(widths[:4])
    assert 8 < widths[3] < np.hypot(8, 1.5 * widths[2])
    truth = Scene(array=ARRAY).apparent_jy(catalogue.CAS_A, START, 60e6)
    assert [sky.peak_near(CAS_A)[2] for sky in skies.values()] == pytest.approx([truth] * 5, rel=0.1)
    galaxy = {name: Sky(tmp_path / name / "residual.fits").galactic_excess() for name in ("natural", "long")}
    assert galaxy["long"] < 0.2 * galaxy["natural"]


def test_one_hand_is_not_passed_off_as_stokes_i(tmp_path, refusal):
    ms = flagged(tmp_path, np.s_[:, :, [0, 2, 3]])
    outcome = lofarfa.image(ms, tmp_path / "out", light_curve="Cas A", size=32, **QUICK)
    assert outcome.images["before"].header["CRVAL4"] == -6
    assert any("only YY" in note for note in outcome.notes)
    (row,) = outcome.tables["light_curves"]
    assert row["flag"] == "one hand"
    assert row["flux"] == pytest.approx(catalogue.CAS_A.flux_jy(60e6, START), rel=0.03)
    assert "only YY" in refusal("image", ms, "--stokes", "IQUV")


def test_an_interval_without_cross_hands_gives_its_flux_but_no_stokes_images(tmp_path):
    ms, options = flagged(tmp_path, np.s_[0, :, 2:]), {"light_curve": "Cas A", "snapshots": True, "size": 32}
    outcome = lofarfa.image(ms, tmp_path / "out", stokes="IQUV", **options, **QUICK)
    curve = outcome.tables["light_curves"]
    assert np.array(curve["flux"]) == pytest.approx(catalogue.CAS_A.flux_jy(60e6, START), rel=0.03)
    assert list(curve["q"].mask) == [True, False]
    assert len(list(tmp_path.glob("out/snapshots/*before.fits"))) == 1
    assert any("1 of 2 intervals have only XX and YY" in note for note in outcome.notes)
    with h5py.File(tmp_path / "out" / "factors.h5") as file:
        assert [file[f"array{number}/noise"].shape for number in (0, 1)] == [(2, 48, 48), (1, 96, 96)]
        loadings, noise = file["array1/loadings"][0], file["array1/noise"][0]
    (block,) = lofarfa.read(ms, cross_hands=True)
    model = (loadings @ loadings.conj().T + noise)[:48, 48:]
    assert np.abs(model - block.covariance[1, 0, 2]).max() < 0.03 * noise.diagonal().real.mean()


def test_a_sky_model_takes_the_galaxy_out_of_a_compact_arrays_fluxes(tmp_path):
    array, time_s = lofarfa.station_array("CS002", "LBA_INNER"), START
    ms = IndependentSky(array).write_ms(tmp_path / "in.ms", [time_s], [41e6], 10)
    options = {"light_curve": ["280,5", "310,20", "330,50"], "size": 16, **QUICK}
    plain = lofarfa.image(ms, tmp_path / "plain", **options).tables["light_curves"]
    mapped = lofarfa.image(ms, tmp_path / "map", sky_model=published_map_path(41), **options).tables[
        "light_curves"
    ]
    assert np.abs(mapped["flux"]).mean() < 0.5 * np.abs(plain["flux"]).mean()


def test_all_figures_come_in_the_format_that_is_asked_for(sweep, tmp_path):
    suffix, start = "pdf", b"%PDF"
    options = [
        "--plot-format",
        suffix,
        "--grid",
        "--stretch",
        "sqrt",
        "--light-curve",
        "Cas A",
        "--size",
        "32",
    ]
    epochs = ["--average", "1", "--span", "0.5", "--workers", "1"]
    assert main(["image", *map(str, sweep[:2]), "-o", str(tmp_path), *options, *epochs]) == 0
    figures = sorted(tmp_path.rglob(f"*.{suffix}"))
    assert [path.stem for path in figures] == [
        "summary",
        "summary",
        "dynamic_spectra",
        "light_curves",
        "overview",
    ]
    assert all(path.read_bytes().startswith(start) for path in figures)
    assert not list(tmp_path.rglob("*.png"))


def test_only_what_is_detected_gets_a_ring(tmp_path):
    write_ms(tmp_path / "in.ms", [Scene(array=ARRAY, sources=(catalogue.CYG_A,)).observe(START, 60e6)], START)
    lofarfa.image(tmp_path / "in.ms", tmp_path / "out", plot_format="svg", size=32)
    figure = (tmp_path / "out" / "summary.svg").read_text()
    assert "ring Cyg A" in figure
    assert "ring Cas A" not in figure


@pytest.mark.parametrize("scale", ["jy", "data"])
def test_the_bandpass_does_not_blank_the_movie(real, tmp_path, scale):
    files, table = [real(f"cs501/*sb{subband}*") for subband in (295, 400)], real("cs501/CalTable*")
    lofarfa.image(files, tmp_path, caltable=table, snapshots=True, average=5, units=scale, size=96, workers=1)
    with Image.open(tmp_path / "movie.gif") as movie:
        assert movie.n_frames == 4
        for number in range(4):
            movie.seek(number)
            assert np.asarray(movie.convert("L"))[90:210, 250:380].max() > 180  # Cas A or Cyg A


def test_an_outcome_gives_astropy_objects(sweep, tmp_path):
    outcome = lofarfa.image(sweep[0], tmp_path, light_curve="Cyg A", size=16, **QUICK)
    assert outcome.tables["light_curves"]["flux"].unit == units.Jy
    assert outcome.images["beam"].data[0, 0, 8, 8] == pytest.approx(1, abs=0.15)


def test_the_python_on_the_page_of_fluxes_runs(tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs/fluxes.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert {"Cas A", "Cyg A"} <= {component.name for component in names["components"]}
    assert len(names["curve"]) == 2
