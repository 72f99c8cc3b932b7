"""Whole runs on simulated stations, whose gains and faults are known."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import yaml
from astropy.io import fits
from astropy.table import Table

import lofarfa
from lofarfa.calibration.calibrate import CalibrateStep
from lofarfa.formats.caltable import read_caltable
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.simulation import Emitter, Scene
from tests.calibration.faults import Fault
from tests.calibration.results import (
    OUTER,
    START_S,
    faults_by_rcu,
    h5parm_gains,
    observe,
    phase_errors_deg,
    table_gains,
    true_gains,
    true_table,
)

SCENE = Scene(array=OUTER, gain_spread=1, seed=3)
SUBBANDS = [*range(180, 260, 8), *range(330, 400, 8)]
TABLE = "CalTable-002-LBA_OUTER-10_90.dat"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """The data, their true table, and the results of a run with it."""
    folder = tmp_path_factory.mktemp("healthy")
    data = observe(folder / "data", SCENE, SUBBANDS)
    table = true_table(folder / "old.dat", SCENE, **{"Calibration.PPSDelay": "[9 13 23 ]"})
    lofarfa.calibrate(data, folder / "out", caltable=table, workers=1, plot=False)
    return data, table, folder / "out"


def test_a_healthy_station_raises_nothing_and_keeps_its_table(healthy):
    _, _, out = healthy
    assert faults_by_rcu(out) == {}
    ratios = (table_gains(out / TABLE, OUTER) / true_gains(SCENE))[150:420]
    assert np.degrees(np.median(np.abs(np.angle(ratios)))) < 1
    assert np.std(np.abs(ratios) / np.abs(ratios).mean(axis=-1, keepdims=True)) < 0.02
    assert np.degrees(np.abs(np.angle((ratios[:, 0] / ratios[:, 1]).mean(axis=-1)))).max() < 1
    header = read_caltable(out / TABLE).header
    assert header["Calibration.PPSDelay"] == "[9 13 23 ]"
    assert [header[f"Observation.{key}"] for key in ("Station", "AntennaSet", "Band")] == [
        "CS002",
        "LBA_OUTER",
        "10_90",
    ]


def test_the_h5parm_has_one_row_for_the_sweep_and_the_tables_xy_phase(healthy):
    gains, truth = h5parm_gains(healthy[2]), true_gains(SCENE)[SUBBANDS]
    assert gains.shape == (1, len(SUBBANDS), 2, 48)
    assert np.median(phase_errors_deg(gains[0].reshape(-1, 96), truth.reshape(-1, 96))) < 2
    name = yaml.safe_load((healthy[2] / "run.yaml").read_text())["record"]["calibration"]["reference_antenna"]
    assert np.abs(np.angle(gains[0, :, 0, OUTER.antenna_names.index(name)])).max() < 1e-6
    with h5py.File(healthy[2] / "gains.h5") as file:
        errors = np.degrees(file["sol000/error000/val"][0].swapaxes(-1, -2))
    assert 0.7 < np.sqrt(np.mean((phase_errors_deg(gains[0], truth) / errors) ** 2)) < 1.5


def test_the_previous_table_and_the_workers_do_not_change_the_solution(healthy, tmp_path):
    data, table, out = healthy
    lofarfa.calibrate(data, tmp_path / "cold", workers=1, plot=False)
    assert faults_by_rcu(tmp_path / "cold") == {}
    warm, cold = (table_gains(folder / TABLE, OUTER) for folder in (out, tmp_path / "cold"))
    assert phase_errors_deg(warm, cold)[SUBBANDS[0] : SUBBANDS[-1]].max() < 1e-3
    assert np.abs(np.angle(cold[:, :, 0])).max() < 1e-12  # the observatory's convention
    comment = read_caltable(tmp_path / "cold" / TABLE).header["Comment"]
    assert comment.startswith("holds from 35.2 to 77.0 MHz, and elsewhere is extrapolated; no X-Y phase")
    lofarfa.calibrate(data, tmp_path / "two", caltable=table, workers=2, plot=False)
    np.testing.assert_array_equal(h5parm_gains(tmp_path / "two"), h5parm_gains(out))


def test_an_interrupted_run_resumes_to_the_same_results(healthy, tmp_path, monkeypatch):
    data, table, out = healthy
    collect = CalibrateStep.collect

    def interrupted(step, unit, result):
        collect(step, unit, result)
        if unit.times_s[0] > START_S + 10:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CalibrateStep, "collect", interrupted)
        with pytest.raises(KeyboardInterrupt):
            lofarfa.calibrate(data, tmp_path, caltable=table, workers=1, plot=False)
    assert any(
        "resumed" in note
        for note in lofarfa.calibrate(data, tmp_path, caltable=table, workers=1, plot=False).notes
    )
    np.testing.assert_array_equal(h5parm_gains(tmp_path), h5parm_gains(out))
    assert (tmp_path / "antennas.ecsv").read_text() == (out / "antennas.ecsv").read_text()


def test_every_fault_is_found_and_nothing_else(healthy, tmp_path):
    faults = [
        Fault("dead", 0),
        Fault("weak", 5, 1, size=0.2),
        Fault("noisy", 9, size=4),
        Fault("noisy", 11, 1, size=300),
        Fault("oscillating", 14, size=30, band_hz=(38e6, 42e6)),
        Fault("reversed", 20, 1),
        Fault("swapped", 27),
        Fault("delay changed", 33, size=3e-9),
        Fault("delay changed", 36, 1, size=9.1e-9),  # half a turn in the middle of the band
        Fault("delay changed", 40, size=-170e-9),
    ]
    lofarfa.calibrate(
        observe(tmp_path / "data", SCENE, SUBBANDS, faults),
        tmp_path / "out",
        caltable=healthy[1],
        workers=1,
        plot=False,
    )
    expected = {int(OUTER.rcus[fault.antenna, fault.feed]): fault.kind for fault in faults}
    assert faults_by_rcu(tmp_path / "out") == expected | {int(OUTER.rcus[27, 1]): "swapped"}
    gains, truth = table_gains(tmp_path / "out" / TABLE, OUTER)[300], true_gains(SCENE)[300]
    assert (gains[:, 27] == 1).all()
    assert gains[0, 0] == 1
    assert abs(gains[1, 20] / truth[1, 20] + 1) < 0.1
    rows = Table.read(tmp_path / "out" / "antennas.ecsv")
    assert rows[2 * 40]["delay_change"] == pytest.approx(-170, abs=0.3)


def test_inputs_that_come_and_go_are_oscillating(tmp_path):
    for step in range(8):
        faults = [
            Fault("noisy", 3, size=1 if step % 4 else 20),
            Fault("delay changed", 9, size=2e-9 * (-1) ** step),
        ]
        observe(tmp_path / "data", SCENE, [300], faults, start_s=START_S + 20 * step)
    lofarfa.calibrate(tmp_path / "data", tmp_path / "out", workers=1, plot=False)
    assert faults_by_rcu(tmp_path / "out") == dict.fromkeys(OUTER.rcus[[3, 9], 0].tolist(), "oscillating")


def test_polarity_shows_without_a_table_where_the_other_inputs_agree(tmp_path):
    data = observe(tmp_path / "data", replace(SCENE, gain_spread=0.1), SUBBANDS[::2], [Fault("reversed", 0)])
    lofarfa.calibrate(data, tmp_path / "out", workers=1, plot=False)
    assert faults_by_rcu(tmp_path / "out") == {int(OUTER.rcus[0, 0]): "reversed"}


def test_subbands_with_interference_are_left_out_of_the_table(tmp_path):
    emitter = Emitter(power=3, point_enu_m=np.array([120.0, -40, 2]), band_hz=(38e6, 43e6))
    data = observe(tmp_path / "data", replace(SCENE, emitters=(emitter,)), SUBBANDS)
    lofarfa.calibrate(data, tmp_path / "out", workers=1, plot=False)
    assert "38.28–42.97</td><td>rejected: interference" in (tmp_path / "out" / "report.html").read_text()
    assert faults_by_rcu(tmp_path / "out") == {}
    assert (
        np.median(phase_errors_deg(table_gains(tmp_path / "out" / TABLE, OUTER), true_gains(SCENE))[150:420])
        < 1
    )


def test_a_narrow_band_gives_gains_but_no_table(tmp_path):
    outcome = lofarfa.calibrate(
        observe(tmp_path / "data", SCENE, range(300, 306)), tmp_path / "out", workers=1, plot=False
    )
    assert not list(outcome.output.glob("CalTable*"))
    assert any("observe a wider band" in note for note in outcome.notes)
    assert np.isfinite(h5parm_gains(outcome.output)).all()


@pytest.mark.parametrize("diffuse", [False, True])
def test_noise_or_a_sky_without_calibrators_gives_no_table(tmp_path, refusal, diffuse):
    data = observe(tmp_path / "data", replace(SCENE, sources=(), diffuse=diffuse), range(230, 400, 25))
    line = refusal("calibrate", data, "--workers=1")
    assert "no gains and no table" in line
    assert ("only noise" in line) != diffuse


def test_with_no_calibrator_up_it_says_so(tmp_path, refusal):
    at_the_pole = AntennaArray("POLE", OUTER.antenna_names, OUTER.enu_m * [1, -1, -1] + [1e3, 0, -6.357e6])
    winter_s = frames.parse_time("2020-06-21T00:00:00")
    assert (catalogue.directions(winter_s, catalogue.CALIBRATORS)[:, 2] > 0).all()
    write_ms(tmp_path / "pole.ms", [Scene(array=at_the_pole).observe(winter_s, 60e6)], winter_s)
    assert "no calibrator is up" in refusal("calibrate", tmp_path / "pole.ms")
    assert "no calibrator is up" in refusal("image", tmp_path / "pole.ms", "--calibrate")


def test_a_chain_passes_on_calibrated_data_and_drops_what_was_not_solved(healthy, tmp_path):
    data = observe(tmp_path / "data", SCENE, [300], slots=4)
    observe(data, replace(SCENE, sources=(), diffuse=False), [310], slots=4)
    stages = [{"calibrate": {"average": 2}}, {"image": {"average": 1}}]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"stages": stages, "settings": {"workers": 1}}))
    lofarfa.run([tmp_path / "recipe.yaml", data], tmp_path / "chain")
    rows = Table.read(tmp_path / "chain" / "fits.ecsv")
    assert list(rows[rows["stage"] == "image"]["frequency"]) == [300 * 195312.5] * 8
    lofarfa.image(next(data.glob("*sb300*")), tmp_path / "true", caltable=healthy[1], size=256)
    chained, true = (Table.read(tmp_path / name / "sources.ecsv") for name in ("chain/image", "true"))
    assert chained[chained["source"] == "Cas A"]["power"].mean() == pytest.approx(
        true[true["source"] == "Cas A"]["power"].mean(), rel=0.1
    )
    assert np.isfinite(fits.getdata(tmp_path / "chain" / "image" / "before.fits")).any()
    assert np.isnan(h5parm_gains(tmp_path / "chain" / "calibrate")[:, 1]).all()


def test_inputs_of_two_stations_are_refused(tmp_path, refusal):
    data = observe(tmp_path / "data", SCENE, [300])
    observe(data, Scene(array=lofarfa.station_array("CS003", "LBA_OUTER")), [300])
    assert "one at a time" in refusal("calibrate", data)


def test_one_polarisation_and_excluded_inputs_are_no_faults(tmp_path):
    block = SCENE.observe(START_S, 60e6)
    block.covariance[:, :, [0, 2, 3]] = np.nan
    write_ms(tmp_path / "y.ms", [block], START_S)
    outcome = lofarfa.calibrate(tmp_path / "y.ms", tmp_path / "out", exclude=["CS002LBA050"])
    rows = Table.read(tmp_path / "out/antennas.ecsv")
    assert set(rows["polarisation"]) == {"Y"}
    assert list(rows["status"]) == ["ok", "ok", "excluded"] + ["ok"] * 45
    assert not any("unsolved" in note or "X–Y" in note for note in outcome.notes)
