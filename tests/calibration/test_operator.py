"""What an operator is told about CS501's two real sweeps, as they are and with faults put in."""

import re
from collections import Counter
from itertools import islice

import h5py
import numpy as np
import pytest
import yaml
from astropy.table import Table

import lofarfa
from lofarfa.errors import InputError
from lofarfa.formats.caltable import read_caltable
from lofarfa.mapping.map import MapStep
from tests.calibration.results import faults_by_rcu, h5parm_gains, phase_errors_deg, table_gains
from tests.calibration.seeded import CS501, KINDS, SWAPPED, Station, hardest_runs, read_sweep, seeded_runs

TABLE = "CalTable-501-LBA_OUTER-10_90.dat"
OPTIONS = {"station": "CS501", "workers": 1, "plot": False}


def facts(folder):
    return yaml.safe_load((folder / "run.yaml").read_text())["record"]["calibration"]


@pytest.fixture(scope="module")
def old(real):
    return real("cs501/CalTable*")


@pytest.fixture(scope="module")
def first(old, tmp_path_factory):
    return lofarfa.calibrate(old.parent, tmp_path_factory.mktemp("first"), caltable=old, **OPTIONS).output


@pytest.fixture(scope="module")
def later(real, first, tmp_path_factory):
    folder = tmp_path_factory.mktemp("later")
    return lofarfa.calibrate(real("cs501_later"), folder, caltable=first / TABLE, **OPTIONS).output


def test_subracks_are_reported_once_and_inputs_only_if_they_moved_alone(first):
    shared = facts(first)["shared_changes_deg"]
    assert list(shared) == ["subrack 0 (RCUs 0–31)", "subrack 1 (RCUs 32–63)", "subrack 2 (RCUs 64–95)"]
    assert np.diff(list(shared.values())) == pytest.approx([27, 41], abs=3)
    rows = Table.read(first / "antennas.ecsv")
    assert set(rows["rcu"][rows["action"] == "repair"]) == {24, 25}
    moved = rows[rows["action"] == "absorbed"]
    assert {40, 41, 49, 59, 89} <= set(moved["rcu"])
    assert len(moved) <= 8
    assert np.abs(moved["phase_change"]).min() > 15
    page = (first / "report.html").read_text()
    assert page.index("Load this table") < page.index("needs a repair") < page.index("Subrack 2 (RCUs 64–95)")


def test_nothing_changed_between_the_sweeps(first, later):
    assert faults_by_rcu(later) == SWAPPED
    assert facts(later)["decision"] == "Keep the previous table"
    assert not facts(later)["shared_changes_deg"]
    one, other = (Table.read(folder / "antennas.ecsv") for folder in (first, later))
    drift_deg = 360e-9 * one["delay"] * (other["frequency"] - one["frequency"])
    for name, drift in (("delay", 0), ("phase", drift_deg)):
        sigmas = (other[name] - one[name] - drift) / np.hypot(one[f"{name}_error"], other[f"{name}_error"])
        assert 0.6 < np.sqrt(np.mean(sigmas**2)) < 1.4


def test_outside_the_band_the_table_leans_on_the_previous_one(first, later):
    assert (
        "holds from 55.7 to 79.1 MHz, and elsewhere leans" in read_caltable(later / TABLE).header["Comment"]
    )
    one, other = (table_gains(folder / TABLE, CS501) for folder in (first, later))
    assert np.sqrt(np.mean(phase_errors_deg(one, other)[154] ** 2)) < 3  # at 30 MHz
    assert np.abs(np.angle(other[1:] / other[:-1], deg=True)).max() < 1.5
    assert np.abs(np.angle(other[:, :, 0])).max() < 1e-9  # RCUs 0 and 1, as in the observatory's tables


def test_one_subband_keeps_the_delays_and_updates_the_rest(real, old, first, tmp_path):
    lofarfa.calibrate(real("cs501/*sb340*"), tmp_path, caltable=old, **OPTIONS)
    new, works = table_gains(tmp_path / TABLE, CS501), np.arange(48) != 12
    turns = (new / table_gains(old, CS501))[..., works]
    assert np.abs(np.angle(turns / turns[340])).max() < 1e-6
    assert np.median(phase_errors_deg(new[340], table_gains(first / TABLE, CS501)[340])) < 3
    assert "holds at 66.4 MHz" in read_caltable(tmp_path / TABLE).header["Comment"]


def test_swapped_inputs_stay_out_of_data_that_the_new_table_corrects(real, first):
    assert (read_caltable(first / TABLE).corrections[:, [24, 25]] == 1).all()
    block = next(lofarfa.read(real("cs501/*sb340*"), station="CS501", caltable=first / TABLE, average=10))
    assert np.isnan(block.covariance[0, 0]).all(axis=-1).nonzero()[1].tolist() == [12, 12]


def test_fits_and_the_report_agree(first):
    statuses = Counter(Table.read(first / "fits.ecsv")["status"].tolist())
    assert statuses["rejected: interference"] >= 2
    page = (first / "report.html").read_text()
    assert all(f"<td>{status}</td><td>{count}</td>" in page for status, count in statuses.items())


def test_the_xy_phase_is_in_the_h5parm_and_repeats(first, later):
    assert facts(first)["xy_phase_deg"] == pytest.approx(facts(later)["xy_phase_deg"], abs=5)
    with h5py.File(first / "gains.h5") as file:
        assert file["sol000"].attrs["lofarfa_xy_phase_error_deg"] < 10
    x, y = h5parm_gains(first)[0, :, :, 0].T
    assert np.nanmedian(np.angle(x / y, deg=True)) == pytest.approx(facts(first)["xy_phase_deg"], abs=2)


def test_a_wrong_clock_gives_no_table_and_accuses_no_input(old, first, tmp_path):
    station = Station(np.random.default_rng(0), late_s=300)
    outcome = station.calibrate(read_sweep(sorted(old.parent.glob("*xst*"))[::3]), tmp_path, first / TABLE)
    assert "the clock is about 5 minutes off" in outcome.failures[0]
    assert not list(outcome.output.glob("CalTable*"))
    assert not faults_by_rcu(outcome.output)
    assert np.isnan(h5parm_gains(outcome.output)).all()


def run_recipe(station, paths, folder):
    settings = station.write(read_sweep(paths), folder)
    recipe = {"stages": ["calibrate", {"image": {"size": 32}}], "settings": settings}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return lofarfa.run([folder / "recipe.yaml", folder / "in"], folder / "out")


def test_a_recipe_makes_no_image_under_a_wrong_clock(old, tmp_path):
    with pytest.raises(InputError, match="the clock is about 5 minutes off"):
        run_recipe(
            Station(np.random.default_rng(0), late_s=300), sorted(old.parent.glob("*xst*"))[::6], tmp_path
        )
    assert not list(tmp_path.glob("out/image/*"))


@pytest.mark.parametrize("move_m", [[0, 1.5, 0], [1.5, 0.05, 0]], ids=["in each unit", "in the whole run"])
def test_a_recipe_drops_a_misplaced_antenna(old, tmp_path, move_m):
    station = Station(np.random.default_rng(0))
    station.moved_m[30] = move_m
    outcome = run_recipe(station, sorted(old.parent.glob("*xst*"))[:14:2], tmp_path)
    assert faults_by_rcu(outcome.output / "calibrate") == SWAPPED | {60: "misplaced", 61: "misplaced"}
    fits = Table.read(outcome.output / "fits.ecsv")
    assert Counter(fits["stage"]) == {"calibrate": 14, "image": 14}
    assert max(fits["n_antennas"][fits["stage"] == "image"]) == 46
    assert not outcome.failures


@pytest.mark.parametrize("command", ["image", "map", "image --watch --idle=0"])
def test_self_calibration_refuses_a_wrong_clock(old, tmp_path, refusal, command):
    Station(np.random.default_rng(0), late_s=300).write(read_sweep(old.parent.glob("*sb300*")), tmp_path)
    assert "the clock is about 5 minutes off" in refusal(*command.split(), tmp_path / "in", "--station=CS501")


def write_exchanged(paths, folder):
    station = Station(np.random.default_rng(0))
    station.exchange([6, 7], [60, 61])
    return station.write(read_sweep(paths), folder)


@pytest.mark.parametrize("n_units", [1, 27])
def test_self_calibration_leaves_exchanged_antennas_out_of_every_unit(old, tmp_path, n_units):
    options = write_exchanged(sorted(old.parent.glob("*xst*"))[-n_units:], tmp_path) | {"size": 64}
    outcome = lofarfa.image(tmp_path / "in", tmp_path / "out", **options)
    names = f"{CS501.antenna_names[3]},{CS501.antenna_names[30]}"
    assert f"positions: {names}; they are left out" in str(outcome.notes)
    told = lofarfa.image(tmp_path / "in", tmp_path / "told", exclude=names, **options)
    assert list(outcome.tables["fits"]["n_antennas"]) == list(told.tables["fits"]["n_antennas"])
    found, wanted = (one.images["residual"].data for one in (outcome, told))
    assert np.nanstd(found - wanted) < 0.05 * np.nanstd(wanted)


def test_a_map_after_cleaning_starts_again_without_exchanged_antennas(old, tmp_path, monkeypatch):
    """The copy is under way by then. An interruption loses the antennas' names, which are found anew."""
    settings = write_exchanged(sorted(old.parent.glob("*xst*"))[::2], tmp_path) | {"workers": 2}
    (recipe := tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump({"stages": ["subtract", "map"], "settings": settings})
    )
    unbroken = lofarfa.run([recipe, tmp_path / "in"], tmp_path / "unbroken")
    assert "they are left out" in str(unbroken.notes)
    assert len(list(unbroken.output.glob("subtract/*_xst_*.dat"))) == 14

    def interrupt(step, unit, result):
        if step.run.out_of_place:
            raise KeyboardInterrupt
        collect(step, unit, result)

    collect = MapStep.collect
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MapStep, "collect", interrupt)
        lofarfa.run([recipe, tmp_path / "in"], tmp_path / "out")
    resumed = lofarfa.run([recipe, tmp_path / "in"], tmp_path / "out")
    for name in ("fits.ecsv", "map/catalogue.ecsv"):
        assert (resumed.output / name).read_text() == (unbroken.output / name).read_text()


def calibrate_ie613(path, folder, change=lambda matrix: matrix, name=None, **options):
    (folder / "in").mkdir()
    change(np.fromfile(path, complex).reshape(-1, 192, 192)[0]).tofile(folder / "in" / (name or path.name))
    return lofarfa.calibrate(folder / "in", folder / "out", **OPTIONS | {"station": "IE613"} | options)


def test_a_clock_is_refused_though_the_feeds_disagree_on_its_error(real, tmp_path):
    path, early = real("ie613/*143525*"), "20181001_142025_sb210_xst.dat"
    outcome = calibrate_ie613(path, tmp_path, name=early, antenna_set="LBA_INNER")
    assert "too early" in outcome.failures[0]
    assert np.isnan(h5parm_gains(outcome.output)).all()


def test_inputs_with_only_noise_are_dead_though_the_calibrators_are_faint(real, tmp_path):
    rcus = [10, 11, 30, 31, 46, 47, 60, 61, 148, 149, 160, 161]

    def only_noise(matrix):
        sizes = np.sqrt(matrix.diagonal().real / (2 * 195312.5) ** 0.5)
        noise = np.triu(
            np.outer(sizes, sizes) * np.random.default_rng(0).normal(size=(192, 384)).view(complex)
        )
        chosen = np.isin(np.arange(192), rcus)
        return np.where((chosen[:, None] | chosen) & ~np.eye(192, dtype=bool), noise + noise.conj().T, matrix)

    outcome = calibrate_ie613(real("ie613/*111255*"), tmp_path, only_noise, antenna_set="LBA_INNER")
    assert faults_by_rcu(outcome.output) == dict.fromkeys([16, 17, *rcus], "dead")


def test_swapped_cables_show_while_the_beam_polarises_the_calibrators(real, tmp_path):
    order = np.arange(192)
    order[[46, 47]] = 47, 46
    outcome = calibrate_ie613(
        real("ie613_hba/*050117*"),
        tmp_path,
        lambda matrix: matrix[order][:, order],
        mode=5,
        dipoles="generic",
    )
    assert [rcu for rcu, fault in faults_by_rcu(outcome.output).items() if fault == "swapped"] == [46, 47]


def test_shuffled_positions_are_not_put_down_to_interference(real, refusal, tmp_path):
    path, order = real("cs501/*sb300*"), np.random.default_rng(0).permutation(48).repeat(2) * 2 + [0, 1] * 48
    np.fromfile(path, complex).reshape(-1, 96, 96)[:, order][:, :, order].tofile(tmp_path / path.name)
    assert "no calibrator recognised (2 of 2" in refusal("calibrate", tmp_path / path.name, "--station=CS501")


def test_seeded_faults_of_every_kind_are_named(old, tmp_path):
    """benchmarks/faults.py does this for 200."""
    runs = seeded_runs(sorted(old.parent.glob("*xst*"))[::2], tmp_path, len(KINDS))
    counts = sum((score for _, _, score in runs), Counter())
    assert counts == {(kind, "right"): 1 for kind in KINDS}


def test_moves_that_cas_a_and_cyg_a_cannot_show_are_found(old, tmp_path):
    """benchmarks/faults.py does this for every antenna, with --hardest."""
    for station, outcome, score in islice(hardest_runs(sorted(old.parent.glob("*xst*")), tmp_path), 3):
        assert +score == {("misplaced", "right"): 3, ("exchanged", "right"): 1}
        reasons = Table.read(outcome.output / "antennas.ecsv")["reason"][::2]
        for antenna in np.flatnonzero(station.moved_m.any(axis=1)):
            size, side = re.search(r"about (\S+) m (\w+)", reasons[antenna]).groups()
            east_m = float(size) * (1 if side == "east" else -1)
            assert east_m == pytest.approx(station.moved_m[antenna, 0], abs=0.5)


def test_neither_feed_of_an_antenna_far_from_its_place_keeps_a_gain(old, tmp_path):
    """Three antennas in each other's places make no pair, and no place nearby fits them."""
    station = Station(np.random.default_rng(0))
    for ring in ([3, 20, 41], [7, 26, 45]):
        station.order[CS501.rcus[ring].ravel()] = CS501.rcus[np.roll(ring, 1)].ravel()
    outcome = station.calibrate(read_sweep(sorted(old.parent.glob("*xst*"))[::2]), tmp_path, None)
    without_gain = np.isnan(h5parm_gains(outcome.output)).all(axis=(0, 1))
    assert [np.flatnonzero(feed).tolist() for feed in without_gain] == [[3, 7, 12, 20, 26, 41, 45]] * 2
