"""Calibration of real observations, against the observatory's tables."""

import os
import re

import numpy as np
import pytest
import yaml
from astropy.io import fits
from astropy.table import Table

import lofarfa
from lofarfa.sky import catalogue, stations
from lofarfa.sky.imager import direct_sum
from tests.calibration.results import faults_by_rcu, h5parm_gains, phase_errors_deg, table_gains

CS501 = stations.station_array("CS501", "LBA_OUTER")
IE613_EPOCHS = ("111255", "143525", "204640", "025755", "090910")


@pytest.mark.parametrize(
    ("pattern", "station", "antenna_set", "subband", "limit_deg"),
    [
        ("rs509/*xst.dat", "RS509", "LBA_SPARSE_EVEN", 350, 6),
        ("se607/*xst.dat", "SE607", "LBA_INNER", 307, 6),
        *((f"ie613/*{epoch}*", "IE613", "LBA_INNER", 210, 8) for epoch in IE613_EPOCHS),
    ],
)
def test_one_raw_second_gives_the_observatorys_phases(
    real, tmp_path, pattern, station, antenna_set, subband, limit_deg
):
    outcome = lofarfa.calibrate(
        real(pattern), tmp_path, station=station, antenna_set=antenna_set, subband=subband, plot=False
    )
    array = stations.station_array(station, antenna_set)
    truth = table_gains(real(f"{station.lower()}/CalTable*"), array)[subband]
    gains = h5parm_gains(tmp_path)[0, 0]
    assert (np.nanmedian(phase_errors_deg(gains, truth), axis=1) < limit_deg).all()
    assert np.isfinite(gains).mean() > 0.94
    assert not {"misplaced", "exchanged", "misfit"} & set(faults_by_rcu(tmp_path).values())
    assert not list(tmp_path.glob("CalTable*"))
    assert any(note.startswith("no CalTable: 1 subband") for note in outcome.notes)
    assert any("the X–Y phase is" in note for note in outcome.notes)


@pytest.mark.parametrize(
    ("folder", "options"), [("ie613", {"subband": 210}), ("ie613_hba", {"mode": 5, "dipoles": "generic"})]
)
def test_a_day_of_snapshots_misplaces_no_antenna(real, tmp_path, folder, options):
    paths = sorted(real(folder).glob(f"*sb{options.get('subband', 101)}*"))
    lofarfa.calibrate(paths, tmp_path, station="IE613", workers=1, plot=False, **options)
    assert set(faults_by_rcu(tmp_path).values()) <= {"dead", "weak"}


def test_without_a_table_longer_cables_are_not_called_reversed(real, tmp_path):
    """A quarter of RS509's inputs are 7 ns early, which is half a turn in its one subband."""
    lofarfa.calibrate(real("rs509/*xst.dat"), tmp_path, station="RS509", antenna_set="LBA_SPARSE_EVEN")
    assert faults_by_rcu(tmp_path) == {92: "dead", 93: "dead"}


def test_rs509_has_two_dead_and_two_reversed_inputs(real, tmp_path):
    lofarfa.calibrate(real("rs509/*xst.dat"), tmp_path, caltable=real("rs509/CalTable*"))
    assert faults_by_rcu(tmp_path) == {38: "reversed", 39: "reversed", 92: "dead", 93: "dead"}
    page = (tmp_path / "report.html").read_text()
    assert "Dead: RCU 92, RCU 93" in page
    assert "Reversed: RCU 38, RCU 39" in page
    assert "These data also made the solution" in page


@pytest.fixture(scope="module")
def cs501(real, tmp_path_factory):
    """The old table, and the even and the odd files, each with the folder of their calibration."""
    old = real("cs501/CalTable*")
    files, halves = sorted(old.parent.glob("*xst*")), []
    for half in (files[::2], files[1::2]):
        folder = tmp_path_factory.mktemp("cs501")
        lofarfa.calibrate(half, folder, station="CS501", caltable=old, workers=1)
        halves.append((half, folder))
    return old, halves


def test_tables_from_the_even_and_the_odd_files_agree(cs501):
    even, odd = (
        table_gains(folder / "CalTable-501-LBA_OUTER-10_90.dat", CS501)[280:411] for _, folder in cs501[1]
    )
    assert (np.median(np.degrees(np.abs(np.angle(even / odd))), axis=(0, 2)) < 2).all()


def contrasts(path, table):
    """Cas A's and Cyg A's brightness over the standard deviation of the image."""
    block = next(lofarfa.read(path, station="CS501", caltable=table, average=10))
    matrix, frequency_hz = block.covariance[0, 0].mean(axis=0), block.frequencies_hz[0]
    matrix = np.nan_to_num(matrix)
    np.fill_diagonal(matrix, 0)
    enu = catalogue.directions_enu(CS501, block.times_s[0])[:2]
    image = lofarfa.sky_image(matrix, CS501.enu_m, frequency_hz, 96)
    return direct_sum(matrix, CS501.enu_m, frequency_hz, enu) / np.nanstd(image.astype(float))


def test_the_new_table_sharpens_the_files_left_out(cs501):
    old, ((_, folder), (others, _)) = cs501
    for path in others:
        assert (contrasts(path, next(folder.glob("CalTable*"))) > contrasts(path, old)).all()
    record = yaml.safe_load((folder / "run.yaml").read_text())["record"]["calibration"]
    assert all(np.diff(record["contrast_old_and_new"][name]) > 0 for name in ("Cas A", "Cyg A"))


def test_cs501_has_a_swapped_antenna_and_interference(cs501):
    for _, folder in cs501[1]:
        faults = {rcu: fault for rcu, fault in faults_by_rcu(folder).items() if fault != "delay changed"}
        assert faults == {24: "swapped", 25: "swapped"}
    assert re.search(r"80\.08</td><td>rejected: interference", (cs501[1][0][1] / "report.html").read_text())


def test_the_report_shows_in_a_browser(cs501, peer, tmp_path):
    page = cs501[1][0][1] / "report.html"
    assert not re.search(r'(src|href)="(?!data:|#)', page.read_text())
    probe = """<script>onload = () => { document.title = [
        ...[...document.images].map(image => image.naturalWidth),
        ...["#summary", "#map", "#gains", "#sky"].map(s => document.querySelector(s).offsetTop),
    ].map(Math.round).join(" ") }</script>"""
    (tmp_path / "probed.html").write_text(page.read_text() + probe)
    options = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    options += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    shown = peer(
        "chromium",
        *(f"--{name}" for name in options.split()),
        f"--user-data-dir={tmp_path}/profile",
        (tmp_path / "probed.html").as_uri(),
    )
    numbers = list(map(int, re.search("<title>(.*?)</title>", shown)[1].split()))
    widths, tops = numbers[:-4], numbers[-4:]
    assert len(widths) >= 3
    assert min(widths) > 700
    assert tops == sorted(tops)


def test_interference_that_hides_the_sky_is_neither_calibrated_nor_imaged(real, refusal, tmp_path):
    path = real("lv614/*xst.dat")
    assert "no gains and no table: interference" in refusal("calibrate", path, "--station", "LV614")
    line = refusal("image", path, "--station", "LV614")
    assert "--caltable" in line
    assert "--no-calibrate" in line
    lofarfa.image(path, tmp_path / "raw", station="LV614", calibrate=False)
    assert (tmp_path / "raw" / "before.fits").exists()


def test_a_raw_file_images_as_it_does_with_its_table_or_its_h5parm(real, tmp_path):
    path, options = real("se607/*xst.dat"), {"station": "SE607", "subband": 307}
    lofarfa.calibrate(path, tmp_path / "gains", **options)
    tables = {"self": None, "table": real("se607/CalTable*"), "h5parm": tmp_path / "gains" / "gains.h5"}
    images = {}
    for name, table in tables.items():
        lofarfa.image(path, tmp_path / name, caltable=table, **options)
        assert {"Cas A", "Cyg A"} <= set(Table.read(tmp_path / name / "sources.ecsv")["source"])
        images[name] = fits.getdata(tmp_path / name / "before.fits")
    peak = np.nanmax(images["table"])
    assert np.nanmax(np.abs(images["self"] - images["table"])) < 0.12 * peak
    assert np.nanmax(np.abs(images["self"] - images["h5parm"])) < 0.01 * peak


def test_conjugated_data_are_refused(real, real_ms, refusal):
    assert "add --conjugate" in refusal("calibrate", real_ms("eda2"))
    assert "drop --conjugate" in refusal(
        "calibrate", real("se607/*xst.dat"), "--station=SE607", "--subband=307", "--conjugate"
    )


def test_beamformed_stations_are_refused(real_ms, refusal):
    assert "DP3" in refusal("calibrate", real_ms("lofar_hba_7"))


def test_an_uncalibrated_ms_of_another_array_is_imaged_on_request(real_ms, tmp_path):
    lofarfa.image(real_ms("ovro_lwa_20"), tmp_path, calibrate=True, workers=1)
    assert {"Cas A", "Cyg A"} <= set(Table.read(tmp_path / "sources.ecsv")["source"])
