"""Jansky, Stokes parameters and errors, against an independent sky and beam and against published spectra."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from scipy.optimize import curve_fit

import lofarfa
from lofarfa.formats.h5parm import xy_phase_error_deg
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames
from lofarfa.sky.simulation import Emitter, Scene
from tests import independent_sky
from tests.images import CAS_A, Sky
from tests.independent_sky import BRIGHT, IndependentSky, Point, random_gains

START = frames.parse_time("2020-11-11T17:00:00")
ARRAY = lofarfa.station_array("CS002", "LBA_OUTER")
QUICK = {"workers": 1, "plot": False}


def position_at(array, time_s, azimuth, elevation):
    ra, dec = frames.ra_dec(frames.enu_direction(azimuth, elevation) @ array.icrs_to_enu(time_s))
    return round(float(ra), 2), round(float(dec), 2)


def text(position):
    return "{},{}".format(*position)


def rows_of(table, source, above=0):
    return table[(table["source"] == source) & (table["elevation"] > above)]


def over_published(rows):
    source = catalogue.find_source(rows["source"][0])
    published = [source.flux_jy(row["frequency"], frames.parse_time(row["time"])) for row in rows]
    return np.array(rows["flux"]) / published


def save(folder, block):
    write_ms(folder / "in.ms", [block], float(block.times_s.mean()))
    return folder / "in.ms"


@pytest.mark.parametrize(
    ("station", "hz", "hours", "azimuth", "elevation"),
    [
        ("CS002", 60e6, -4, 200, 35),
        ("IE613", 45e6, 5, 120, 55),
        ("CS002", 60e6, 4, 3, 55),
    ],  # the last by the pole
)
def test_a_polarised_source_comes_back_from_raw_data(tmp_path, station, hz, hours, azimuth, elevation):
    array, time_s = lofarfa.station_array(station, "LBA_OUTER"), START + 3600 * hours
    position = position_at(array, time_s, azimuth, elevation)
    source = Point("", position, (6200, 1800, -2500, 1200))
    gains = 30 * random_gains(len(array)) * [[1], [1.2]]
    sky = IndependentSky(array, (*BRIGHT, source), gains=gains, xy_phase_deg=70)
    ms = save(tmp_path, sky.observe(time_s, hz, 10))
    options = {"calibrate": True, "stokes": "IQUV", "beam_corrected": True, "light_curve": text(position)}
    outcome = lofarfa.image(ms, tmp_path / "out", size=384, **options, **QUICK)
    (row,) = outcome.tables["light_curves"]
    assert [row[name] for name in ("flux", "q", "u", "v")] == pytest.approx(
        source.stokes(hz), abs=0.05 * 6200
    )
    assert row["flag"] == "ok"
    pixel = Sky(outcome.output / "sources.fits").peak_near(SkyCoord(*position, unit="deg"), within=3)[0]
    assert outcome.images["sources_corrected"].data[:, 0, *pixel] == pytest.approx(
        source.stokes(hz), abs=0.2 * 6200
    )  # a dirty image holds the sidelobes of Cas A and Cyg A
    assert list(outcome.tables["fits"]["polarisation"]) == ["X+Y"]
    assert outcome.images["residual"].data.shape == (4, 1, 384, 384)


@pytest.mark.parametrize(("azimuth", "elevation"), [(250, 20), (100, 70), (3, 55)])
def test_the_images_of_a_lone_source_are_free_of_leakage(tmp_path, azimuth, elevation):
    source = Point("", position_at(ARRAY, START, azimuth, elevation), (6000, 1800, -2500, 1200))
    block = IndependentSky(ARRAY, (source,), diffuse=False).observe(START + np.array([-300, 300]), 60e6, 100)
    options = {"stokes": "IQUV", "beam_corrected": True, "size": 600}
    outcome = lofarfa.image(save(tmp_path, block), tmp_path / "out", **options, **QUICK)
    pixel = np.divmod(np.nanargmax(outcome.images["before"].data[0, 0]), 600)
    for name, truth in (("before", 1), ("sources", 1), ("residual", 0)):
        values = outcome.images[f"{name}_corrected"].data[:, 0, *pixel]
        assert values == pytest.approx(truth * source.stokes(60e6), abs=0.03 * 6000)
    beam = outcome.images["beam"].data[0, 0]
    assert outcome.images["before"].data[:, 0, *pixel] / beam[pixel] == pytest.approx(
        source.stokes(60e6), abs=180
    )
    assert np.isnan(outcome.images["before_corrected"].data[0, 0, 300, 2])


def test_the_errors_of_faint_sources_cover_the_truth(tmp_path):
    random, misses = np.random.default_rng(1), []
    for hours in range(0, 24, 3):
        time_s = START + 3600 * hours
        places = zip(
            random.uniform(0, 360, 10), np.degrees(np.arcsin(random.uniform(0.52, 1, 10))), strict=True
        )
        faint = [Point("", position_at(ARRAY, time_s, *place), (500, 0, 0, 0)) for place in places]
        sky = IndependentSky(ARRAY, (*BRIGHT, *faint), gains=random_gains(48, hours), seed=hours)
        (folder := tmp_path / str(hours)).mkdir()
        wanted = [text(source.ra_dec_deg) for source in faint]
        ms = save(folder, sky.observe(time_s, 60e6, 10))
        table = lofarfa.image(
            ms, folder / "out", calibrate=True, light_curve=wanted, size=16, **QUICK
        ).tables["light_curves"]
        misses += [(row["flux"] - 500) / row["flux_error"] for row in table if row["flag"] == "ok"]
    assert len(misses) > 50
    assert 0.6 <= np.mean(np.abs(misses) < 1) <= 0.8


def test_a_calibrators_scintillation_stays_its_own(tmp_path):
    steady, times = position_at(ARRAY, START, 120, 50), START + np.arange(8)
    flicker = [1.0, 1.4, 0.7, 1.0, 0.6, 1.3, 1.05, 0.95]
    cyg_a = [
        replace(
            independent_sky.CYG_A, stokes_jy=(19000 * factor, 0, 0, 0), span_s=(time_s - 0.5, time_s + 0.5)
        )
        for factor, time_s in zip(flicker, times, strict=True)
    ]
    sources = (independent_sky.CAS_A, *cyg_a, Point("", steady, (6000, 0, 0, 0)))
    block = IndependentSky(ARRAY, sources, gains=np.full((2, 48), 0.1)).observe(times, 60e6)
    outcome = lofarfa.image(
        save(tmp_path, block),
        tmp_path / "out",
        average=1,
        light_curve=["Cyg A", text(steady)],
        size=16,
        **QUICK,
    )
    curves = outcome.tables["light_curves"]
    assert np.array(curves["flux"][::2]) == pytest.approx(19000 * np.array(flicker), rel=0.05)
    assert np.array(curves["flux"][1::2]) == pytest.approx(6000, rel=0.05)


@pytest.fixture(scope="module")
def imaged(real, tmp_path_factory):
    root, done = tmp_path_factory.mktemp("fluxes"), {}
    inputs = {
        "cs501": {"station": "CS501"},
        "ie613_hba": {"station": "IE613", "mode": 5, "dipoles": "generic"},
    }

    def run(name, table, **options):
        if (key := (name, table, *options.items())) not in done:
            options |= inputs[name] | {"caltable": real(f"{name}/CalTable*") if table else None}
            files, curves = sorted(real(name).glob("*xst*")), "Cas A,Cyg A,Tau A,Vir A"
            done[key] = lofarfa.image(files, root / str(len(done)), light_curve=curves, **options, **QUICK)
        return done[key]

    return run


@pytest.mark.parametrize("table", [False, True])
def test_cas_a_has_its_published_spectrum_at_cs501(imaged, table):
    outcome = imaged("cs501", table)
    ratios = over_published(rows_of(outcome.tables["light_curves"], "Cas A"))
    assert len(ratios) == 27
    assert abs(ratios.mean() - 1) < 0.1
    assert ratios.std() < 0.06
    header = outcome.images["before"].header
    assert (header["BUNIT"], header["FLUXCAL"]) == ("JY/BEAM", "Cas A, Cyg A")
    assert 0.03 < header["FLUXERR"] < 0.15


@pytest.mark.parametrize("table", [False, True])
def test_fluxes_hold_over_a_day_in_the_high_band(imaged, table):
    outcome = imaged("ie613_hba", table, size=64)
    curves = outcome.tables["light_curves"]
    assert over_published(rows_of(curves, "Cas A", 35)).std() < 0.08
    for name in ("Tau A", "Vir A"):
        assert abs(over_published(rows_of(curves, name, 35)).mean() - 1) < 0.2
    assert set(curves[curves["elevation"] > 29]["flag"]) == {"ok"}
    assert set(curves[(curves["elevation"] > 0) & (curves["elevation"] < 27)]["flag"]) == {"beam"}
    tau_a = rows_of(outcome.tables["sources"], "Tau A", 35)
    assert len(set(tau_a["time"])) == 2
    assert tau_a["power"].mask.any()  # it is measured where it became no factor


@pytest.mark.parametrize(("name", "table"), [("cs501", False), ("ie613_hba", True)])
def test_cas_a_and_cyg_a_are_nearly_unpolarised(imaged, name, table):
    curves = imaged(name, table, stokes="IQUV", size=32).tables["light_curves"]
    for source in ("Cas A", "Cyg A"):
        q, u, v = (
            np.array(rows[name] / rows["flux"]) for rows in [rows_of(curves, source, 30)] for name in "quv"
        )
        assert np.sqrt(np.mean(q**2 + u**2)) < 0.12
        assert np.sqrt(np.mean(v**2)) < 0.06


def half_power_width(sky, source):
    """The geometric mean of a source's widths in degrees at the image's centre, from its half-power area."""
    (row, column), _, peak = sky.peak_near(source)
    near = sky.values[row - 15 : row + 16, column - 15 : column + 16]
    return 2 * np.sqrt((near > peak / 2).sum() / np.pi) * sky.header["CDELT2"]


def test_the_wide_band_image_has_its_stated_beam_and_frequency(imaged):
    """A beam narrows as 1 / frequency, so the planes of a cube show at which one the whole band's is."""
    sky = Sky(imaged("cs501", False, size=768).output / "sources.fits")
    width = half_power_width(sky, CAS_A)
    assert width == pytest.approx(np.sqrt(sky.header["BMAJ"] * sky.header["BMIN"]), rel=0.05)
    beams = fits.getdata(imaged("cs501", False, channels_out=27, size=16).output / "sources.fits", "BEAMS")
    (constant,), _ = curve_fit(
        lambda hz, c: c / hz, beams["FREQ"], np.sqrt(beams["BMAJ"] * beams["BMIN"]) / 3600, 2e8
    )
    assert constant / width == pytest.approx(sky.header["CRVAL3"], abs=1e6)


def test_factors_without_a_plane_wave_have_no_position(imaged):
    sources = imaged("cs501", False).tables["sources"]
    steady = sources[(sources["source"] == "unidentified") & (sources["frequency"] > 80e6)]
    assert len(steady)
    assert steady["ra"].mask.all()
    assert set(steady["flag"]) == {"no position"}


def test_a_transmitter_toward_a_source_does_not_get_its_name(tmp_path):
    time_s = START + 7 * 3600
    burst = Emitter(power=2e5, source=catalogue.TAU_A, span_s=(time_s + 2.5, time_s + 3.5), jones=None)
    block = Scene(array=ARRAY, emitters=(burst,)).observe(time_s + np.arange(6), 58e6)
    sources = lofarfa.image(save(tmp_path, block), tmp_path / "out", average=1, size=16, **QUICK).tables[
        "sources"
    ]
    strong = sources[sources["power"].filled(0) > 5e4]
    assert list(strong["source"]) == ["unidentified"] * 2
    assert np.array(strong["flux"]) == pytest.approx(2e5, rel=0.1)


def sweep(folder, gains, scene=None, noise=(1, 1, 1)):
    """Three subbands in their own files, each through a gain, and with so many times the noise."""
    for number, (hz, gain, excess) in enumerate(zip((50e6, 60e6, 70e6), gains, noise, strict=True)):
        block = (scene or Scene(array=ARRAY)).observe(START, hz, 1 / excess**2)
        block = replace(
            block, covariance=gain * block.covariance, durations_s=np.ones(1), weights=np.ones((1,) * 5)
        )
        write_ms(folder / f"SB{number}.ms", [block], START)
    return sorted(folder.glob("*.ms"))


def test_units_data_keeps_the_bandpass_and_the_default_takes_it_out(tmp_path):
    inputs = sweep(tmp_path, (100, 1, 0.01))
    raw, scaled = (
        lofarfa.image(inputs, tmp_path / units, units=units, light_curve="Cas A", **QUICK)
        for units in ("data", "jy")
    )
    truth = [Scene(array=ARRAY).apparent_jy(catalogue.CAS_A, START, hz) for hz in (50e6, 60e6, 70e6)]
    assert raw.images["before"].header["BUNIT"] == "UNCALIB"
    assert Sky(raw.output / "sources.fits").peak_near(CAS_A)[2] == pytest.approx(100 * truth[0] / 3, rel=0.05)
    assert Sky(scaled.output / "sources.fits").peak_near(CAS_A)[2] == pytest.approx(np.mean(truth), rel=0.05)
    assert list(raw.tables["light_curves"]["flux"]) == list(scaled.tables["light_curves"]["flux"])
    assert np.array(scaled.tables["flux_scale"]["scale_y"]) == pytest.approx([0.01, 1, 100], rel=0.03)


def test_a_noisy_subband_counts_for_less_and_the_header_says_so(tmp_path):
    outcome = lofarfa.image(sweep(tmp_path, (1, 1, 1), noise=(10, 1, 1)), tmp_path / "out", size=32, **QUICK)
    assert outcome.images["before"].header["CRVAL3"] == pytest.approx(65e6, abs=1.5e6)


def test_without_calibrators_the_bandpass_is_still_equalised(tmp_path):
    inputs = sweep(tmp_path, (100, 1, 0.01), Scene(array=ARRAY, sources=()))
    outcome = lofarfa.image(inputs, tmp_path / "out", channels_out=3, light_curve="Cas A", size=32, **QUICK)
    assert outcome.images["before"].header["BUNIT"] == "UNCALIB"
    assert any(note.startswith("no flux scale") for note in outcome.notes)
    peaks = np.nanmax(outcome.images["before"].data[0], axis=(1, 2))
    assert peaks.max() < 2 * peaks.min()
    assert set(outcome.tables["light_curves"]["flag"]) == {"no scale"}


@pytest.mark.parametrize("phase_deg", [0, 60])
def test_data_in_jansky_keep_their_xy_phase_unless_the_calibrators_contradict_it(tmp_path, phase_deg):
    block = IndependentSky(ARRAY, xy_phase_deg=phase_deg).observe(START - 4 * 3600, 60e6, 10)
    write_ms(tmp_path / "in.ms", [block], START, in_jansky=True)
    outcome = lofarfa.image(tmp_path / "in.ms", tmp_path / "out", stokes="IQUV", size=16, **QUICK)
    (row,) = outcome.tables["flux_scale"]
    assert (row["origin"], row["scale_x"]) == ("input", 1)
    assert np.ma.filled(outcome.tables["flux_scale"]["xy_phase"], 0)[0] == pytest.approx(phase_deg, abs=5)


@pytest.mark.parametrize("hz", [40e6, 60e6])
@pytest.mark.parametrize("hours", [-0.5, 0.5])
def test_a_wrong_xy_phase_does_not_pass_while_the_calibrators_are_high(tmp_path, hours, hz):
    """It is found, or else its error says that it is not known."""
    block = IndependentSky(ARRAY, xy_phase_deg=25).observe(START + hours * 3600, hz, 10)
    write_ms(tmp_path / "in.ms", [block], START, in_jansky=True)
    outcome = lofarfa.image(tmp_path / "in.ms", tmp_path / "out", stokes="IQUV", size=16, **QUICK)
    (row,) = outcome.tables["flux_scale"].filled(0)
    assert abs(row["xy_phase"] - 25) < 3 * row["xy_phase_error"]


def test_a_table_that_holds_the_xy_phase_is_believed(tmp_path):
    """It was solved while the sky showed it, and serves when the sky does not."""
    sky = IndependentSky(ARRAY, gains=random_gains(48), xy_phase_deg=70)
    for name, time_s in (("early", START - 4 * 3600), ("late", START)):
        write_ms(tmp_path / f"{name}.ms", [sky.observe(time_s, 60e6, 10)], time_s)
    lofarfa.calibrate(tmp_path / "early.ms", tmp_path / "table", **QUICK)
    table = tmp_path / "table" / "gains.h5"
    outcome = lofarfa.image(
        tmp_path / "late.ms", tmp_path / "out", caltable=table, stokes="IQUV", size=16, **QUICK
    )
    (row,) = outcome.tables["flux_scale"]
    assert row["xy_phase"] == 0
    assert row["xy_phase_error"] == pytest.approx(xy_phase_error_deg(table), abs=0.1)
    assert row["xy_phase_error"] < 10
