import h5py
import numpy as np
import pytest
import yaml
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

import lofarfa
from lofarfa.cli import main
from lofarfa.cumulant import mixing_error
from lofarfa.formats.caltable import CalTable, write_caltable
from lofarfa.formats.positions import read_positions
from lofarfa.formats.signatures import read_signatures
from lofarfa.sky import frames
from lofarfa.sky.voltages import simulate_voltages
from tests.cumulant import cases

ARRAY = lofarfa.station_array("CS002", "LBA_OUTER")
DIRECTIONS = frames.enu_direction([60, 200], [20, 45])


def offsets_deg(folder, directions):
    table = Table.read(folder / "signatures.ecsv")
    found = frames.enu_direction(table["azimuth"].value, table["elevation"].value)
    return frames.separation_deg(found[:, None], directions).min(axis=0)


def test_simulate_then_unmix(tmp_path):
    interferers = ["--interferer=fm,60,20,10", "--interferer=pulsed,200,45,0"]
    assert main(["simulate", "--voltages", "--samples=20000", *interferers, "-o", str(tmp_path / "in")]) == 0
    out = tmp_path / "out"
    assert main(["unmix", str(tmp_path / "in/voltages.h5"), "-o", str(out)]) == 0

    signatures, table = read_signatures(out / "signatures.h5"), Table.read(out / "signatures.ecsv")
    with h5py.File(tmp_path / "in/voltages.h5") as file:
        assert mixing_error(file["true_mixing"][()], signatures.mixing) < 0.03
    assert (signatures.reliable, signatures.station, signatures.frequency_hz) == (True, "CS002", 45.3e6)
    assert list(table["signal"]) == ["steady", "pulsed"]
    assert list(table["direction"]) == ["ok", "ok"]
    assert offsets_deg(out, DIRECTIONS).max() < 0.3
    assert yaml.safe_load((out / "run.yaml").read_text())["record"]["separation"]["n_sources"] == 2
    assert (out / "summary.png").exists()

    cube, header = fits.getdata(out / "signatures.fits", header=True)
    for image, direction in zip(cube, DIRECTIONS, strict=True):
        row, column = divmod(np.nanargmax(image), len(image))
        azimuth, elevation, _ = WCS(header).wcs_pix2world(column, row, 0, 0)
        assert frames.separation_deg(frames.enu_direction(azimuth, elevation), direction) < 1
        assert np.nanmax(image) == pytest.approx(1, abs=0.05)


def test_a_station_recording_needs_its_caltable_for_directions_only(tmp_path):
    both = np.repeat(ARRAY.enu_m, 2, axis=0)
    truth = simulate_voltages(both, 58.59375e6, 10_000, kinds=["qam4", "fm"], directions=DIRECTIONS)
    np.save(tmp_path / "rcus.npy", truth.samples.T)
    write_caltable(tmp_path / "gains.dat", CalTable(np.tile(1 / truth.gains, (512, 1)), {}))
    station = {"station": "CS002", "antenna_set": "LBA_OUTER", "subband": 300}

    raw = lofarfa.unmix(tmp_path / "rcus.npy", tmp_path / "raw", **station)
    assert not raw.failures
    assert "uncalibrated" in raw.notes[0]
    assert set(Table.read(raw.output / "signatures.ecsv")["direction"]) == {"unmatched"}

    outcome = lofarfa.unmix(
        tmp_path / "rcus.npy", tmp_path / "out", caltable=tmp_path / "gains.dat", **station
    )
    assert not outcome.notes
    assert offsets_deg(outcome.output, DIRECTIONS).max() < 0.3
    signatures = read_signatures(outcome.output / "signatures.h5")
    assert (signatures.n_polarisations, *signatures.input_rows[:4]) == (2, 1, 0, 3, 2)
    assert mixing_error(truth.mixing[signatures.input_rows], signatures.mixing) < 0.05


def test_a_table_of_positions_and_conjugated_samples(tmp_path):
    positions_m = np.random.default_rng(0).uniform(-20, 20, (12, 3)) * [1, 1, 0.01]
    truth = simulate_voltages(
        positions_m, 6e7, 10_000, kinds=["qam4", "fm"], directions=DIRECTIONS, phase_spread_rad=0
    )
    np.save(tmp_path / "v.npy", truth.samples.conj())
    np.savetxt(tmp_path / "p.txt", positions_m)
    options = {"positions": tmp_path / "p.txt", "frequency": 60, "conjugate": True, "size": 64}
    outcome = lofarfa.unmix(tmp_path / "v.npy", tmp_path / "out", **options)
    assert offsets_deg(outcome.output, DIRECTIONS).max() < 0.5
    assert fits.getdata(outcome.output / "signatures.fits").shape == (2, 64, 64)


def test_an_unreliable_separation_is_marked_everywhere(tmp_path):
    np.save(tmp_path / "v.npy", cases.scene(8, -10, 3, seed=1).samples)
    outcome = lofarfa.unmix(tmp_path / "v.npy", tmp_path / "out", sources=6)
    assert outcome.failures[0].startswith("unreliable: ")
    assert outcome.notes == ("no directions: give --station or --positions, and --frequency",)
    assert not read_signatures(outcome.output / "signatures.h5").reliable
    assert not any(Table.read(outcome.output / "signatures.ecsv")["reliable"])


@pytest.mark.parametrize(
    "text",
    [
        "1 2 0\n3 4.5 0\n-5 6 0\n",
        "# from the survey\n1,2\n3,4.5\n-5,6\n",
        "\ufeffnorth,east,id\r\n2,1,0\r\n4.5,3,1\r\n6,-5,2\r\n",
        "name\tx_m\ty_m\tz_m\nå\t1\t2\t0\nb\t3\t4.5\t0\nc\t-5\t6\t0\n",
    ],
)
def test_tables_of_positions(tmp_path, text):
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    np.testing.assert_array_equal(read_positions(tmp_path / "p.csv"), [[1, 2, 0], [3, 4.5, 0], [-5, 6, 0]])


def test_positions_with_units_or_in_itrf(tmp_path):
    Table(ARRAY.enu_m / 1e3, names=["east", "north", "up"], units=["km"] * 3).write(tmp_path / "p.ecsv")
    np.save(tmp_path / "p.npy", ARRAY.itrf_m)
    for name in ("p.ecsv", "p.npy"):
        np.testing.assert_allclose(read_positions(tmp_path / name), ARRAY.enu_m, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "Gaussian"),
        (["--sources=10"], "too many sources"),
        (["--station=SE607"], "not one or two for each of 96"),
        (["--station=CS002"], "--antenna-set"),
        (["--positions=noise.npy"], "not a table of positions"),
        (["--positions=gap.csv"], "not a table of positions"),
        (["--frequency=60", "--subband=300"], "give one"),
        (["noise.npy"], "one file"),
    ],
)
def test_refusals(tmp_path, monkeypatch, refusal, options, cause):
    monkeypatch.chdir(tmp_path)
    np.save("noise.npy", np.random.default_rng(0).standard_normal((4, 4000)).view(complex))
    (tmp_path / "gap.csv").write_text("east,north\n1,2\n3,\n4,5\n6,7\n")
    assert cause in refusal("unmix", "noise.npy", *options)


def test_real_visibilities_are_refused(real, real_ms, refusal, tmp_path):
    xst = real("rs509/*xst.dat")
    np.save(tmp_path / "xst.npy", np.fromfile(xst, complex).reshape(-1, 96, 96))
    for path in (xst, xst.parent, real_ms("se607_zenith"), tmp_path / "xst.npy"):
        assert "needs voltage samples" in refusal("unmix", path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--voltages", "--interferer=am,1,2,3"], "unknown kind"),
        (["--voltages", "--interferer=fm,1"], "KIND,AZIMUTH"),
        (["--voltages", "--samples=1000000000"], "cannot be held"),
        (["--interferer=fm,1,2,3"], "add --voltages"),
    ],
)
def test_simulation_refusals(refusal, options, cause):
    assert cause in refusal("simulate", *options)
