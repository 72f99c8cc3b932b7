"""Matrices in memory and in .npy files."""

import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from astropy import units
from astropy.coordinates import EarthLocation, SkyCoord
from astropy.time import Time

import lofarfa
from tests.images import CAS_A, CYG_A, Sky, table

SITE = "52.915N,6.87E"
POSITIONS = np.random.default_rng(0).uniform(-30, 30, (6, 3)) * [1, 1, 0]
NOON = "2020-11-11T12:00:00"


def random_matrices(*shape):
    voltages = np.random.default_rng(1).normal(size=(*shape, 400)).view(complex)
    return voltages @ voltages.conj().swapaxes(-1, -2)


def read(source, **options):
    """(time, frequency, product, antenna, antenna)."""
    return np.concatenate([b.covariance for b in lofarfa.read(source, cross_hands=True, **options)], axis=1)


@pytest.fixture(scope="module")
def aartfaac(real):
    mat = scipy.io.loadmat(real("other/aartfaac*.mat"))
    positions = mat["poslocal"] - mat["poslocal"].mean(axis=0)
    return mat["Rh"].conj(), positions, (mat["lat"], mat["lon"]), "2012-07-11T22:22:20", mat["freq"]


def test_the_example_in_the_docs_puts_aartfaac_s_sources_in_place(real, monkeypatch, tmp_path):
    (tmp_path / "lofar_DSP_data_1.mat").symlink_to(real("other/aartfaac*.mat"))
    page = Path(__file__).parents[2] / "docs/arrays.md"
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[0], names := {})
    rows, observation = names["sky"].tables["sources"], names["observation"]
    lofarfa.image(observation, "fine", caltable="gains/gains.h5", size=1024, plot=False)
    lofarfa.image(
        observation.replaced(covariance=names["cleaned"]), "less", caltable="gains/gains.h5", plot=False
    )
    for name, source in (("Cas A", CAS_A), ("Cyg A", CYG_A)):
        (row,) = rows[rows["source"] == name]
        assert SkyCoord(row["ra"], row["dec"], unit="deg").separation(source).deg < 0.05
        assert Sky(tmp_path / "fine/before.fits").peak_near(source)[1] < 0.2
    assert abs(Sky(tmp_path / "less/before.fits").at(CAS_A)) < 0.05 * Sky(tmp_path / "sky/before.fits").at(
        CAS_A
    )


def test_aartfaac_from_the_command_line(aartfaac, command, tmp_path):
    np.save(tmp_path / "matrix.npy", aartfaac[0])
    np.save(tmp_path / "positions.npy", aartfaac[1])
    options = [
        "--positions",
        tmp_path / "positions.npy",
        "--site",
        "52.9151N,6.8698E",
        "--start",
        aartfaac[3],
    ]
    options += ["--frequency", aartfaac[4].item() / 1e6, "--no-plot"]
    assert command("image", tmp_path / "matrix.npy", *options, "-o", tmp_path / "sky") == 0
    assert {"Cas A", "Cyg A"} <= set(table(tmp_path / "sky/sources.ecsv")["source"])


@pytest.fixture(scope="module")
def station(_station_files):
    """An XST file with a transmitter, and the arguments of the same data as an observation."""
    path = min(_station_files("*.dat"))
    (block,) = lofarfa.read(path)
    matrices = np.fromfile(path, complex).reshape(-1, 96, 96)
    return path, (matrices, block.array, None, block.times_s, block.frequencies_hz)


@pytest.mark.parametrize("workers", [1, 2])
def test_subtract_hands_back_what_it_makes_of_the_same_file(station, tmp_path, workers):
    path, arguments = station
    before, options = arguments[0].copy(), {"plot": False, "workers": workers}
    (cleaned,) = lofarfa.subtract(lofarfa.Observation(*arguments), tmp_path / "arrays", **options).cleaned
    lofarfa.subtract(path, tmp_path / "files", **options)
    expected = np.fromfile(tmp_path / "files" / path.name, complex).reshape(before.shape)
    assert np.abs(cleaned.covariance - expected).max() < 1e-3 * np.abs(before - expected).max()
    np.testing.assert_array_equal(arguments[0], before)


@pytest.mark.parametrize("verb", ["image", "calibrate", "locate", "convert", "map", "search"])
def test_every_verb_takes_observations_on_workers(station, tmp_path, verb):
    matrices, array, _, times_s, frequencies_hz = station[1]
    halves = [
        lofarfa.Observation(matrices[k], array, None, times_s[k], frequencies_hz) for k in np.s_[:2, 2:]
    ]
    outcome = getattr(lofarfa, verb)(halves, tmp_path, workers=2, plot=False)
    assert not outcome.failures and len(outcome.files) > 1
    assert "48 antennas" in lofarfa.info(halves)


def test_a_recipe_takes_an_observation_and_knows_when_it_has_changed(station, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text(
        "stages: [subtract, image]\nsettings: {plot: false, workers: 1}"
    )
    matrices, *others = station[1]
    assert len(lofarfa.run([recipe, lofarfa.Observation(matrices, *others)], tmp_path / "out").cleaned) == 1
    assert (
        "up to date"
        in lofarfa.run([recipe, lofarfa.Observation(matrices, *others)], tmp_path / "out").notes[0]
    )
    with pytest.raises(lofarfa.InputError, match="--overwrite"):
        lofarfa.run([recipe, lofarfa.Observation(2 * matrices, *others)], tmp_path / "out")


def test_one_polarisation_of_a_npy_file_is_cleaned(station, command, tmp_path):
    (block,) = lofarfa.read(station[0])
    np.save(tmp_path / "20201111_170000.npy", np.asfortranarray(block.covariance[:, 0, 1].astype(">c8")))
    options = ["--station", "CS002", "--antenna-set", block.array.antenna_set, "--polarisations", "yy"]
    options += ["--frequency", block.frequencies_hz[0] / 1e6, "--no-plot"]
    assert command("subtract", tmp_path, *options, "-o", tmp_path / "out") == 0
    cleaned = np.load(tmp_path / "out/20201111_170000.npy")
    assert (cleaned.shape, cleaned.dtype) == ((4, 48, 48), ">c8")
    assert np.abs(cleaned).mean() < 0.7 * np.abs(block.covariance[:, 0, 1]).mean()


def test_every_layout_reads_alike():
    both = random_matrices(3, 2, 12)
    xx, xy, yx, yy = (both[..., row::2, column::2] for row in (0, 1) for column in (0, 1))
    expected, times = np.stack([xx, yy, xy, yx], axis=2), 5e9 + np.arange(3.0)
    for matrices, order in [
        (both, slice(None)),
        (np.triu(both), slice(None)),
        (np.ma.masked_array(both, np.broadcast_to(np.tri(12, k=-1, dtype=bool), both.shape)), slice(None)),
        (expected, slice(None)),
        (np.stack([xx, xy, yx, yy], axis=2), slice(None)),
        (both[::-1], slice(None, None, -1)),
    ]:
        observation = lofarfa.Observation(matrices, POSITIONS, SITE, times[order], [5e7, 6e7])
        np.testing.assert_allclose(read(observation), expected)


def test_times_sites_and_units_in_their_usual_forms():
    def describe(site=SITE, time=NOON, frequency=5e7, positions=POSITIONS):
        (block,) = lofarfa.read(lofarfa.Observation(random_matrices(6), positions, site, time, frequency))
        return np.array([*block.array.itrf_m.ravel(), *block.times_s, *block.frequencies_hz])

    times = [datetime(2020, 11, 11, 12, tzinfo=UTC), np.datetime64(NOON, "ns"), Time(NOON).tai, [NOON + "Z"]]
    forms = [{"time": time} for time in [*times, "2020-11-11 13:00+01:00", Time(NOON).mjd * 86400]]
    forms += [{"site": site} for site in [(52.915, 6.87), EarthLocation(lat=52.915, lon=6.87)]]
    forms += [{"frequency": 50 * units.MHz}, {"positions": POSITIONS[:, :2] / 1e3 * units.km}]
    forms += [{"site": None, "positions": describe()[:18].reshape(6, 3)}]
    for form in forms:
        np.testing.assert_allclose(describe(**form), describe(), atol=1e-3, rtol=0, err_msg=str(form))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"covariance": random_matrices(7)}, "7 inputs, and there are 6"),
        ({"covariance": random_matrices(4, 6)}, "with 1 times"),
        ({"covariance": random_matrices(6).real}, "complex"),
        ({"covariance": random_matrices(6)[:, ::-1]}, "Hermitian"),
        ({"covariance": np.ones((6, 500), complex)}, "unmix"),
        ({"positions_m": POSITIONS.T}, "rows of east"),
        ({"site": None}, "site"),
        ({"site": (116.67, -26.7)}, "latitude, longitude"),
        ({"times": 59164.5}, "MJD in seconds"),
        ({"times": 1.6e9}, "unix"),
        ({"frequencies_hz": 54.3}, "unit"),
        ({"polarisations": "XY"}, "must be XX"),
    ],
)
def test_what_cannot_be_an_observation_is_refused(change, cause):
    usual = {"covariance": random_matrices(6), "positions_m": POSITIONS, "site": SITE, "times": NOON}
    with pytest.raises(lofarfa.InputError, match=cause):
        lofarfa.Observation(**usual | {"frequencies_hz": 5e7} | change)


def test_a_npy_file_has_any_frequencies_and_says_what_it_lacks(refusal, tmp_path):
    np.save(path := tmp_path / "m.npy", matrices := random_matrices(3, 2, 6))
    np.save(tmp_path / "p.npy", POSITIONS)
    given = {"positions": tmp_path / "p.npy", "site": SITE, "start": NOON, "frequency": "408,1420.4"}
    np.testing.assert_allclose(read(path, **given)[:, :, 0], matrices)
    (block,) = lofarfa.read(path, **given | {"frequency": 408, "channel_width": 10})
    np.testing.assert_allclose(block.covariance[:, 0, 0], matrices.mean(axis=1))
    for lacking in given:
        options = [word for key, value in given.items() if key != lacking for word in (f"--{key}", value)]
        assert f"--{lacking}" in refusal("image", path, *options)
