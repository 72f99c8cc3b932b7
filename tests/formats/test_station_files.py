"""XST and ACC files, their names and sidecars, antenna sets and CalTables."""

import subprocess
import sys

import numpy as np
import pytest

import lofarfa
from lofarfa import InputError
from lofarfa.formats.caltable import CalTable, read_caltable, write_caltable
from lofarfa.formats.inputs import open_input
from lofarfa.formats.station_setup import find_setup
from lofarfa.formats.xst import write_station_file
from lofarfa.settings.common import InputSettings
from lofarfa.sky import stations
from lofarfa.sky.tiles import PATTERNS, dipole_numbers
from tests.formats.cases import NAME, START_S, hermitian, peak_offset_deg, products, read

WIDTH_HZ = 195312.5
STORED = hermitian(4, 96)


def xst(folder, name=f"{NAME}_sb300_xst.dat", stored=STORED):
    stored.astype("<c16").tofile(folder / name)
    return folder / name


def caltable(folder, n_rcus=96, name="corrections.dat", **header):
    corrections = np.exp(np.random.default_rng(1).uniform(-0.3, 0.3, (512, n_rcus, 2)) @ [1, 10j])
    write_caltable(folder / name, CalTable(corrections, {f"Observation.{k}": v for k, v in header.items()}))
    return folder / name, corrections


@pytest.mark.parametrize(
    ("name", "options", "antenna_set", "frequency_hz", "integration_s"),
    [
        ("xst", {"station": "se607", "subband": 307}, "LBA_INNER", 307 * WIDTH_HZ, 1),
        ("sb210_xst", {"station": "613"}, "LBA_INNER", 210 * WIDTH_HZ, 1),
        ("mode_1_xst_sb280", {"station": "cs501lba"}, "LBA_OUTER", 280 * WIDTH_HZ, 1),
        ("CS002_mode_4_xst_sb280", {}, "LBA_INNER", 280 * WIDTH_HZ, 1),
        ("rs509_SB007_XST", {"antenna_set": "sparse even"}, "LBA_SPARSE_EVEN", 7 * WIDTH_HZ, 1),
        ("rcu5_sb60_int10_dur10_xst", {"station": "IE613", "dipoles": "0"}, "HBA", 1e8 + 60 * WIDTH_HZ, 10),
        ("DE603_tiles_mode6_sb64_xst", {}, "HBA", 170e6, 1),
        ("DE603_tiles_HBA_210_250_sb128_xst", {}, "HBA", 225e6, 1),
        (
            "Ashbach_accra_sb100_xst",
            {"station": "DE603", "integration": 2.5},
            "LBA_INNER",
            100 * WIDTH_HZ,
            2.5,
        ),
    ],
)
def test_names(tmp_path, name, options, antenna_set, frequency_hz, integration_s):
    setup = find_setup(tmp_path / f"{NAME}_{name}.dat", InputSettings(**options))
    assert (setup.array.antenna_set, setup.integration_s, setup.time_s) == (
        antenna_set,
        integration_s,
        START_S - integration_s,  # rspctl names a file when its first slot has ended
    )
    assert stations.subband_frequency_hz(setup.subband, setup.band.mode) == frequency_hz


@pytest.mark.parametrize(("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "cp1252")])
def test_sidecar(tmp_path, line_end, encoding):
    lines = [
        "# réglé: rspctl --xcsubband=1",
        "station_id: se607",
        "beamctl_cmds:",
        "- beamctl --antennaset=HBA_JOINED --rcus=0:191 --band=210_250 --subbands=51:461",
        f"septonconf: '{PATTERNS['generic_int_201512']}'",
        "rspctl_cmds:",
        "- rspctl --xcsubband=120",
        "- rspctl --xcstatistics --integration",
        "  5 --duration=10",
        "# rspctl --xcsubband=2",
    ]
    (tmp_path / f"{NAME}_xst.h").write_bytes(line_end.join(lines).encode(encoding))
    setup = find_setup(tmp_path / f"{NAME}_xst.dat", InputSettings())
    assert (setup.array.label, setup.band.mode, setup.subband, setup.integration_s) == (
        "SE607 HBA",
        7,
        120,
        5,
    )
    moved_m = np.linalg.norm(setup.array.itrf_m - stations.station_array("SE607", "HBA").itrf_m, axis=1)
    np.testing.assert_allclose(
        moved_m[:4], 1.25 * np.hypot([1.5, 0.5, 1.5, 0.5], [1.5, 0.5, 1.5, 1.5]), atol=1e-3
    )


def test_real_sidecar(real):
    block = read(real("lv614/*.dat"), station="lv614")
    assert (block.array.label, block.frequencies_hz[0]) == ("LV614 LBA_INNER", 120 * WIDTH_HZ)


@pytest.mark.parametrize(
    ("name", "sidecar", "options", "cause"),
    [
        ("sb300_xst", "", {}, "give --station"),
        ("sb300_xst", "", {"station": "CS002"}, "give --antenna-set"),
        ("sb300_xst", "", {"station": "CS02"}, "did you mean CS"),
        ("CS002_mode1_xst", "", {}, "give --subband"),
        ("CS002_mode1_sb600_xst", "", {}, "impossible subband"),
        ("CS002_mode1_sb300_xst", "", {"subband": 301}, "no data lie within --subband"),
        ("CS002_mode1_sb300_xst", "", {"station": "CS003"}, "--station says CS003"),
        ("CS002_LBA_OUTER_sb300_xst", "", {"antenna_set": "inner"}, "--antenna-set says LBA_INNER"),
        ("CS002_mode1_sb300_xst", "", {"antenna_set": "HBA"}, "does not go with HBA"),
        ("CS002_mode1_sb300_xst", "", {"start": "2020-11-11T18:00"}, "drop --start"),
        ("CS002_mode1_sb300_xst", "--xcsubband=12", {}, "its sidecar says 12"),
        ("CS002_sb300_xst", "--band=10_90\n--band=110_190", {}, "several bands"),
        ("CS002_mode357_sb300_xst", "", {}, "several bands"),
        ("CS002_HBA_tiles_sb300_xst", "", {}, "give --mode"),
        ("CS002_mode5_sb300_xst", "", {}, "give --dipoles"),
        ("CS002_mode5_sb300_xst", "", {"dipoles": "1,2,3"}, "48 tiles"),
    ],
)
def test_what_is_unknown_or_contradicted_is_refused(tmp_path, name, sidecar, options, cause):
    path = xst(tmp_path, f"{NAME}_{name}.dat")
    path.with_suffix(".h").write_text(sidecar)
    with pytest.raises(InputError, match=cause):
        read(path, **options)


def test_a_name_without_a_time(tmp_path):
    path = xst(tmp_path, "CS002_mode1_sb300_xst.dat")
    for start in ("2020-11-11 18:00:00+01:00", NAME):
        np.testing.assert_array_equal(read(path, start=start).times_s, START_S + np.arange(4) + 0.5)
    for start in (None, "2020-11-11", "soon"):
        with pytest.raises(InputError, match="--start"):
            read(path, start=start)


@pytest.mark.parametrize(
    ("antenna_set", "inputs"),
    [("LBA_INNER", "hh"), ("LBA_OUTER", "ll"), ("LBA_SPARSE_EVEN", "hhll"), ("LBA_SPARSE_ODD", "llhh")],
)
def test_antenna_sets_and_polarisation_order(tmp_path, antenna_set, inputs):
    """AntennaSets.conf gives each RCU's input, h for inner and l for outer; lofarantpos gives the wiring."""
    selected = inputs * (96 // len(inputs))
    field = [a for a in stations._database().antennas if (a.station, a.antenna_type) == ("RS509", "LBA")]
    wired = [a for a in field if selected[a.rcu_x] == "hl"[a.antenna_id >= 48]]
    wired.sort(key=lambda antenna: antenna.rcu_x)
    block = read(xst(tmp_path), station="RS509", antenna_set=antenna_set)
    np.testing.assert_array_equal(block.array.itrf_m, [antenna.etrs for antenna in wired])
    order = [rcu for antenna in wired for rcu in (antenna.rcu_x, antenna.rcu_y)]
    np.testing.assert_array_equal(block.covariance[:, 0], products(STORED[:, order][:, :, order]))


def test_international_stations_have_one_low_band_set_and_192_rcus(tmp_path):
    stored = hermitian(1, 192)
    path = xst(tmp_path, stored=stored)
    for station, antenna_set in [("SE607", "LBA_OUTER"), ("PL611", None)]:
        block = read(path, station=station, antenna_set=antenna_set)
        np.testing.assert_array_equal(block.covariance[:, 0], products(stored))
    tiles = read(path, station="PL611", mode=5, dipoles="generic")
    np.testing.assert_array_equal(tiles.covariance[:, 0], products(stored[:, :96, :96]))
    write_station_file(path, [tiles])
    np.testing.assert_array_equal(
        read(path, station="PL611", mode=5, dipoles="tiles").covariance, tiles.covariance
    )


def test_ways_to_name_dipoles():
    generic = dipole_numbers("Generic_Core_201512", "CS002", 48)
    assert generic[:4].tolist() == [0, 10, 4, 3]
    for text in (
        "generic",
        str(generic.tolist()),
        " ".join(map(str, generic)),
        PATTERNS["generic_core_201512"],
    ):
        np.testing.assert_array_equal(dipole_numbers(text, "CS002", 48), generic)
    assert dipole_numbers("12", "CS002", 48).tolist() == [12] * 48


def test_real_high_band_data_show_cas_a_only_with_the_right_dipoles(real):
    def peak(dipoles, product):
        block = read(real("ie613/*sb101*"), station="IE613", mode=5, dipoles=dipoles, average=2)
        return peak_offset_deg(block, "Cas A", product)

    for product in (0, 1):
        offset_deg, power = peak("generic", product)
        assert offset_deg < 3  # the data are uncalibrated
        assert power > 3 * max(peak(other, product)[1] for other in ("tiles", "effelsberg_elements_20091110"))


def test_a_sweep_ends_at_the_time_in_its_name(tmp_path):
    (tmp_path / "p.csv").write_text("east,north\n0,0\n10,0\n0,20\n")
    stored = hermitian(512, 6)
    path = xst(tmp_path, f"{NAME}_acc_512x6x6.dat", stored)
    options = {"positions": tmp_path / "p.csv", "site": "53N,7E"}
    chunks = open_input(path, InputSettings(**options))
    assert [s.frequencies_hz[0] / WIDTH_HZ for s in chunks] == list(range(1, 512))
    assert [s.times_s[0] - START_S for s in chunks] == [k - 511.5 for k in range(1, 512)]
    np.testing.assert_array_equal(read(path, subband=300, **options).covariance[0, 0], products(stored[300]))
    with pytest.raises(InputError, match="511 of a sweep's 512"):
        read(xst(tmp_path, path.name, stored[:-1]), **options)


def test_a_caltable_holds_corrections_by_rcu(tmp_path):
    path, corrections = caltable(tmp_path, Station="RS509", AntennaSet="LBA_SPARSE_ODD", Mode="1, 3")
    corrected = corrections[300, :, None] * STORED * corrections[300].conj()
    expected = read(xst(tmp_path, f"{NAME}_RS509_LBA_SPARSE_ODD_sb300_xst.dat", corrected)).covariance
    data = xst(tmp_path, f"{NAME}_mode3_sb300_xst.dat")
    np.testing.assert_allclose(read(data, caltable=path).covariance, expected, rtol=1e-12)

    header, body = path.read_bytes().split(b"HeaderStop\n")
    for content in (body, body + b"\n", (header + b"HeaderStop\n").replace(b"\n", b"\r\n") + body + b"\r\n"):
        path.write_bytes(content)
        np.testing.assert_array_equal(read_caltable(path).corrections, corrections)


@pytest.mark.parametrize(
    ("folder", "pattern", "options"),
    [("cs501", "*sb300*", {}), ("rs509", "*xst.dat", {}), ("se607", "*xst.dat", {"subband": 307})],
)
def test_real_files_show_both_sources_in_both_hands(real, folder, pattern, options):
    block = read(real(f"{folder}/{pattern}"), caltable=real(f"{folder}/CalTable*"), average=10, **options)
    assert block.array.name == folder.upper()
    assert max(peak_offset_deg(block, name, hand)[0] for name in ("Cas A", "Cyg A") for hand in (0, 1)) < 1.5
    assert ("RS509LBA046 X (RCU 92)" in block.left_out) == (folder == "rs509")


def test_garbled_and_dead_inputs_become_missing(tmp_path):
    stored = STORED[:1].copy()
    stored[0, 0, 2] *= 1000
    stored[0, 7] = stored[0, :, 7] = 0
    expected = products(STORED[:1])[:, :2]
    expected[0, 0, [0, 1], [1, 0]] = expected[0, 1, 3] = expected[0, 1, :, 3] = np.nan
    block = read(xst(tmp_path, stored=stored), station="CS002", mode=3)
    np.testing.assert_array_equal(block.covariance[:, 0, :2], expected)
    assert block.left_out == ("CS002LBA003 Y (RCU 7)",)


def test_rounding_by_another_writer_is_not_taken_for_damage(tmp_path):
    rounded = STORED * (1 + 1e-7 * np.random.default_rng(0).standard_normal(STORED.shape))
    block = read(xst(tmp_path, stored=rounded), station="CS002", mode=3)
    np.testing.assert_array_equal(block.covariance[:, 0], products(rounded))


def test_mistakes_give_one_line_and_no_output(tmp_path, refusal):
    path = xst(tmp_path)

    def line(*options, station="CS002"):
        return refusal("image", path, "--mode=1", "--workers=1", f"--station={station}", *options)

    # Four slots of 96 RCUs are as long as one of 192.
    assert "--station is wrong" in line(station="SE607")
    assert "wrong size: 192 RCUs" in line("--caltable", caltable(tmp_path, 192)[0])
    assert "for station CS003" in line("--caltable", caltable(tmp_path, Station="CS003")[0])
    assert "for station 501" in line("--caltable", caltable(tmp_path, name="CalTable_501_mode1.dat")[0])
    assert "for LBA_INNER" in line("--caltable", caltable(tmp_path, AntennaSet="LBA_INNER")[0])
    assert "no such CalTable" in line("--caltable", tmp_path / "absent.dat")
    table, _ = caltable(tmp_path)
    table.write_bytes(table.read_bytes()[:-100])
    assert "wrong size" in line("--caltable", table)
    xst(tmp_path, stored=STORED[:3])
    assert "check --station" in line(station="SE607")
    xst(tmp_path, stored=hermitian(1, 192))
    assert "--station is wrong" in line()
    for size in (200_000, 0):
        path.write_bytes(STORED.tobytes()[:size])
        assert "truncated" in line()


def test_a_read_only_folder_is_imaged_without_casacore(tmp_path):
    folder = tmp_path / "Łazy, día 1"
    lofarfa.simulate(folder, format="xst", subbands=1, duration=1, workers=1)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in [*before, folder]:
        path.chmod(0o555)
    script = "import sys; sys.modules['casacore'] = None; from lofarfa.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "image", "--size=32", "--workers=1", "-o"]
    subprocess.run([*command, tmp_path / "out", folder], check=True)
    assert (tmp_path / "out" / "sources.fits").is_file()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    (tmp_path / "a.ms").mkdir()
    done = subprocess.run([*command, tmp_path / "no", tmp_path / "a.ms"], capture_output=True, text=True)
    assert "need python-casacore" in done.stderr
