"""H5parms, against DP3 and LoSoTo."""

import json
import shutil

import h5py
import numpy as np
import pytest
from astropy.table import Table

import lofarfa
from lofarfa.formats.h5parm import read_gains
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky.simulation import Scene
from tests.calibration.faults import Fault, with_faults
from tests.calibration.results import OUTER, START_S, h5parm_gains, observe, phase_errors_deg

SCENE = Scene(array=OUTER, gain_spread=1, seed=5)
FREQUENCIES_HZ = np.array([58e6, 59e6, 60e6])


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    """An MS of three subbands and three intervals with a dead input, and the folder of its calibration."""
    folder = tmp_path_factory.mktemp("solved")
    block = SCENE.observe(START_S + 0.5 + np.arange(6), FREQUENCIES_HZ, channel_width_hz=1e6)
    write_ms(folder / "raw.ms", [with_faults(block, [Fault("dead", 0, 1)])], START_S)
    lofarfa.calibrate(folder / "raw.ms", folder / "out", average=2, workers=1, plot=False)
    return folder / "raw.ms", folder / "out"


def covariances(ms, **options):
    return np.concatenate(
        [block.covariance for block in lofarfa.read(ms, cross_hands=True, **options)], axis=1
    )


def assert_dp3_applies_it_as_we_do(peer, ms, h5parm, folder, n_faulty=0):
    steps = "steps=[applycal] applycal.steps=[amplitude,phase]"
    kinds = "applycal.amplitude.correction=amplitude000 applycal.phase.correction=phase000"
    peer(
        "dp3/bin/DP3.py",
        f"msin={ms}",
        f"msout={folder}/dp3.ms",
        f"applycal.parmdb={h5parm}",
        *f"{steps} {kinds}".split(),
    )
    ours, theirs = covariances(ms, caltable=h5parm), covariances(folder / "dp3.ms")
    both = np.isfinite(ours + theirs)
    assert (both.mean() ** 0.5 + n_faulty / both.shape[-1]) ** 2 > 0.9
    assert not (np.isfinite(theirs) & np.isnan(ours)).any()  # DP3 flags all four products if one is bad
    np.testing.assert_allclose(theirs[both], ours[both], rtol=1e-4, atol=1e-6 * np.abs(ours[both]).max())
    return theirs


def test_the_gains_of_an_ms_are_the_true_ones(solved):
    gains = h5parm_gains(solved[1])
    assert gains.shape == (3, 3, 2, 48)
    assert np.isnan(gains[:, :, 1, 0]).all()
    assert np.isnan(gains).sum() == 9
    assert np.nanmedian(phase_errors_deg(gains, np.array([SCENE.gains(hz) for hz in FREQUENCIES_HZ]))) < 1.5


def test_dp3_applies_our_h5parm_as_we_do(solved, peer, tmp_path):
    assert_dp3_applies_it_as_we_do(peer, solved[0], solved[1] / "gains.h5", tmp_path)


def test_dp3_applies_the_gains_of_a_station_file_to_its_converted_ms(peer, tmp_path):
    data = observe(tmp_path / "data", SCENE, [300])
    lofarfa.calibrate(data, tmp_path / "out", plot=False)
    lofarfa.convert(data, tmp_path / "ms")
    theirs = assert_dp3_applies_it_as_we_do(
        peer, next(tmp_path.glob("ms/*.ms")), tmp_path / "out/gains.h5", tmp_path
    )
    np.testing.assert_allclose(theirs, covariances(data, caltable=tmp_path / "out/gains.h5"), rtol=1e-3)


def test_dp3_applies_our_h5parm_to_an_ms_with_the_other_sign(real_ms, peer, tmp_path):
    lofarfa.calibrate(real_ms("aavs3"), tmp_path / "out")
    # These are two exchanged pairs. Their short baselines correlate with other antennas' of the same uv
    # at under 0.12 as they are listed, and at over 0.9 from each other's place.
    rows = Table.read(tmp_path / "out/antennas.ecsv")
    faults = {row["antenna"]: row["status"] for row in rows if row["status"] not in ("ok", "dead")}
    assert faults == dict.fromkeys(["SB7-6", "SB17-6", "SB21-8", "SB21-10"], "exchanged")
    assert [row["antenna"] for row in rows if "delivers noise" in str(row["reason"])] == ["SB4-1"]
    assert_dp3_applies_it_as_we_do(
        peer, real_ms("aavs3"), tmp_path / "out/gains.h5", tmp_path, len(faults) + 1
    )


def test_losoto_opens_it(solved, peer):
    script = (
        "import json, sys; from losoto.h5parm import h5parm\n"
        "solutions = h5parm(sys.argv[1]).getSolset('sol000'); phase = solutions.getSoltab('phase000')\n"
        "phase.setSelection(ant='CS002LBA050', pol='YY'); values, axes = phase.getValues()\n"
        "print(json.dumps([sorted(t.getType() for t in solutions.getSoltabs()), len(solutions.getAnt()),"
        " list(axes), values.ravel().tolist()]))"
    )
    printed = peer("tools/bin/python", "-c", script, solved[1] / "gains.h5")
    kinds, n_antennas, axes, values = json.loads(printed.splitlines()[-1])
    assert (kinds, n_antennas, axes) == (["amplitude", "error", "phase"], 48, ["time", "freq", "ant", "pol"])
    np.testing.assert_allclose(values, -np.angle(h5parm_gains(solved[1])[:, :, 1, 2]).ravel(), atol=1e-6)


def test_antennas_are_matched_by_name_whatever_the_axes(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        group = file.create_group("solutions/phase000")
        group.update({"ant": [b"b", b"a"], "dir": [b"POINTING"], "time": [10.0, 20.0]})
        group.update({"val": [[[0.1, 0.2]], [[0.3, 0.4]]], "weight": [[[1, 0]], [[1, 1]]]})
        group["val"].attrs["AXES"] = "ant,dir,time"
    gains = read_gains(
        tmp_path / "other.h5", ["a", "b", "c"], np.array([0.0, 16]), np.array([6e7]), conjugated=True
    )
    expected = np.exp(-1j * np.array([[0.3, 0.1, np.nan], [0.4, np.nan, np.nan]]))
    np.testing.assert_allclose(gains, np.broadcast_to(expected[:, None, None], (2, 1, 2, 3)))


def test_an_h5parm_that_does_not_go_with_the_data_is_refused(solved, refusal, tmp_path):
    h5parm = solved[1] / "gains.h5"
    assert "no gains near 39.06 MHz" in refusal(
        "image", observe(tmp_path / "low", SCENE, [200]), "--caltable", h5parm
    )
    other = observe(tmp_path / "other", Scene(array=lofarfa.station_array("CS003", "LBA_OUTER")), [300])
    assert "other antennas" in refusal("image", other, "--caltable", h5parm)
    shutil.copy(solved[1] / "antennas.ecsv", tmp_path / "text.h5")
    assert "no H5parm" in refusal("image", other, "--caltable", tmp_path / "text.h5")
