"""The main job on real observations."""

import shutil

import numpy as np
import pytest
from astropy.coordinates import SkyCoord, get_sun
from astropy.time import Time

import lofarfa
from tests.images import CAS_A, CYG_A, Sky, table

GALACTIC_CENTRE = SkyCoord(266.417, -29.008, unit="deg")


@pytest.fixture(scope="module")
def imaged(real, real_ms, tmp_path_factory):
    """The folder of results for a station's folder, with its CalTable, or for an MS."""
    root = tmp_path_factory.mktemp("imaged")

    def run(name):
        if not (root / name).exists():
            if name in ("cs501", "rs509", "se607"):
                subband = {"se607": 307}.get(name)
                lofarfa.image(real(name), root / name, caltable=real(f"{name}/CalTable*"), subband=subband)
            else:
                lofarfa.image(real_ms(name), root / name)
        return root / name

    return run


def sun_in(sky):
    sun = get_sun(Time(sky.header["DATE-OBS"]))
    return SkyCoord(sun.ra, sun.dec)


@pytest.mark.parametrize("name", ["cs501", "rs509", "se607", "se607_casa_j2000", "se607_zenith_azelgeo"])
def test_the_two_sources_are_isolated_at_their_positions(imaged, name):
    folder = imaged(name)
    before, sources = Sky(folder / "before.fits"), Sky(folder / "sources.fits")
    peaks = [sources.peak_near(source) for source in (CAS_A, CYG_A)]
    assert max(distance for _, distance, _ in peaks) < 1
    elsewhere = (sources.distance(CAS_A) > 10) & (sources.distance(CYG_A) > 10)
    assert np.nanmax(sources.values[elsewhere]) < 0.6 * min(value for _, _, value in peaks)
    avoid = (CAS_A, CYG_A, sun_in(before))
    assert abs(sources.galactic_excess(avoid)) < 0.15 * before.galactic_excess(avoid)

    named = table(folder / "sources.ecsv")
    for label, source in (("Cas A", CAS_A), ("Cyg A", CYG_A)):
        rows = named[named["source"] == label]
        assert np.median(SkyCoord(rows["ra"], rows["dec"]).separation(source).deg) < 0.7
    assert set(table(folder / "fits.ecsv")["status"]) == {"ok"}


def test_the_residual_is_the_galaxy_without_the_sources(imaged):
    before, residual = (Sky(imaged("rs509") / f"{name}.fits") for name in ("before", "residual"))
    assert residual.galactic_excess() > 0.9 * before.galactic_excess() > np.nanstd(residual.values)
    for source in (CAS_A, CYG_A):
        distance = residual.distance(source)
        surroundings = np.nanmean(residual.values[(distance > 4) & (distance < 6)])
        assert abs(residual.at(source) - surroundings) < 0.1 * before.at(source)


def test_dead_inputs_are_reported(imaged):
    record = (imaged("rs509") / "run.yaml").read_text()
    assert "RCU 92" in record
    assert "RCU 93" in record
    assert set(table(imaged("rs509") / "fits.ecsv")["n_antennas"]) == {47}


@pytest.mark.parametrize("name", ["se607_casa_j2000", "se607_zenith_azelgeo"])
def test_other_writers_phasing_gives_the_station_files_sky(imaged, name):
    ours, theirs = (Sky(imaged(which) / "before.fits").values for which in ("se607", name))
    assert np.nanmax(np.abs(ours - theirs)) < 0.002 * np.nanmax(ours)


def test_days_apart_get_images_of_their_own(real, tmp_path):
    files = [real(f"ie613/*_{time}_*") for time in ("143525", "204640")]
    lofarfa.image(files, tmp_path, caltable=real("ie613/CalTable*"))
    for epoch in ("20181001T143524", "20181001T204639"):
        assert Sky(tmp_path / epoch / "sources.fits").peak_near(CAS_A)[1] < 1
        assert (tmp_path / epoch / "summary.png").exists()
    assert not (tmp_path / "before.fits").exists()


@pytest.mark.parametrize("name", ["aavs2", "aavs3"])
def test_the_sun_is_in_its_place(imaged, name):
    sky = Sky(imaged(name) / "sources.fits")
    assert sky.peak_near(sun_in(sky), within=180)[1] < 0.5


def test_a_faint_calibrator_sets_the_scale_beside_the_sun(imaged):
    """Vir A is a tenth of the Sun, whose sidelobes hide it unless the weights are smooth."""
    assert Sky(imaged("aavs2") / "before.fits").header["FLUXCAL"] == "Vir A"


def test_ruined_autocorrelations_do_no_harm(imaged, real_ms, tmp_path):
    from casacore.tables import table as open_table

    copy = shutil.copytree(real_ms("s8-6"), tmp_path / "flagged.ms")
    with open_table(str(copy), readonly=False, ack=False) as rows:
        rows.putcol(
            "FLAG_ROW", rows.getcol("FLAG_ROW") | (rows.getcol("ANTENNA1") == rows.getcol("ANTENNA2"))
        )
    lofarfa.image(copy, tmp_path / "out")
    ruined, flagged = Sky(imaged("s8-6") / "sources.fits"), Sky(tmp_path / "out" / "sources.fits")
    assert ruined.peak_near(GALACTIC_CENTRE, within=180)[1] < 1
    assert np.nanmax(np.abs(ruined.values - flagged.values)) < 0.01 * np.nanmax(flagged.values)


def test_a_mirrored_sky_is_refused_and_the_cure_works(real_ms, refusal, tmp_path):
    line = refusal("image", real_ms("eda2"), "--snapshots")
    assert "mirrored" in line
    assert "--conjugate" in line
    lofarfa.image(real_ms("eda2"), tmp_path / "mended", conjugate=True)
    sky = Sky(tmp_path / "mended" / "sources.fits")
    assert sky.peak_near(sun_in(sky), within=180)[1] < 0.5


def test_dishes_get_a_field_around_their_phase_centre(imaged):
    (path,) = imaged("alma").glob("*/before.fits")  # the other field is all flagged
    header = Sky(path).header
    assert (header["CRVAL1"], header["CRVAL2"]) == pytest.approx((215.9315, -78.4930), abs=1e-4)
    assert header["NAXIS1"] * header["CDELT2"] < 0.02
    assert "no images" in (imaged("alma") / "run.yaml").read_text()


def test_an_uncalibrated_ms_is_calibrated_or_not_passed_off_as_a_known_sky(imaged, real_ms, tmp_path):
    assert "calibrated on the sky" in (imaged("ovro_lwa_20") / "run.yaml").read_text()
    assert Sky(imaged("ovro_lwa_20") / "before.fits").peak_near(CAS_A, within=180)[1] < 2
    notes = lofarfa.image(real_ms("ovro_lwa_20"), tmp_path, calibrate=False, plot=False).notes
    assert "no known source" in str(notes)


def test_no_autocorrelations_and_flagged_rows(real_ms, tmp_path):
    from casacore.tables import table as open_table

    with open_table(str(real_ms("se607_casa")), ack=False) as whole:
        whole.query("ANTENNA1 != ANTENNA2").copy(str(tmp_path / "holes.ms"), deep=True).close()
    with open_table(str(tmp_path / "holes.ms"), readonly=False, ack=False) as rows:
        rows.putcol("FLAG_ROW", np.random.default_rng(0).random(rows.nrows()) < 0.1)
    lofarfa.image(tmp_path / "holes.ms", tmp_path / "out")
    sky = Sky(tmp_path / "out" / "sources.fits")
    assert max(sky.peak_near(source)[1] for source in (CAS_A, CYG_A)) < 1
    assert set(table(tmp_path / "out" / "fits.ecsv")["method"]) == {"least-squares"}
    assert {"Cas A", "Cyg A"} <= set(table(tmp_path / "out" / "sources.ecsv")["source"])


@pytest.mark.parametrize("name", ["cs501", "ie613", "rs509", "se607"])
def test_every_default_fit_converges_and_names_cas_a(real, tmp_path, name):
    files = [path for path in real(name).glob("*xst*.dat") if "sb101" not in path.name]
    options = {"caltable": real(f"{name}/CalTable*"), "subband": {"se607": 307}.get(name), "size": 16}
    lofarfa.image(files, tmp_path, **options)
    fits, named = table(tmp_path / "fits.ecsv"), table(tmp_path / "sources.ecsv")
    assert set(fits["status"]) == {"ok"}
    found = {(row["time"], row["polarisation"]) for row in named[named["source"] == "Cas A"]}
    quiet = fits[fits["frequency"] < 80e6]  # in CS501's subband 410, interference dominates
    assert found >= {(row["time"], row["polarisation"]) for row in quiet}


def test_both_feeds_are_fitted_together_despite_ruined_autocorrelations(real_ms, tmp_path):
    outcome = lofarfa.image(real_ms("s8-6"), tmp_path, stokes="IQUV", plot=False)
    assert set(outcome.tables["fits"]["status"]) == {"ok"}
    assert Sky(tmp_path / "sources.fits").peak_near(GALACTIC_CENTRE, within=180)[1] < 2  # it is extended
