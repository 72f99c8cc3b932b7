"""Which data get gains from the sky, though nobody asked."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import lofarfa
from lofarfa.calibration import need
from lofarfa.calibration.need import Need, needs_of
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames
from lofarfa.sky.averaging import average
from lofarfa.sky.simulation import Emitter, Scene
from tests.formats.cases import edit_table
from tests.images import CAS_A, CYG_A, Sky

START = frames.parse_time("2020-11-11T17:00:00")
SCENE = Scene(array=lofarfa.station_array("CS002", "LBA_OUTER"), gain_spread=0.03)
RAW = replace(SCENE, gain_spread=1)
MAST = Emitter(power=3, point_enu_m=np.array([900.0, 400, 20]))
NOTE = "so they were calibrated on the sky"


def observed(scene, offsets_s=(0,)):
    return replace(scene.observe(START + np.array(offsets_s), 60e6, 10), calibrated=True)


def judged(block, wanted=None):
    return needs_of([block], [block], wanted)[0]


@pytest.mark.parametrize(
    "changes",
    [{}, {"emitters": (MAST,)}, {"sources": (catalogue.TAU_A,)}, {"sources": (), "emitters": (MAST,)}],
    ids=["calibrated", "interference", "demixed", "demixed with interference"],
)
def test_calibrated_data_cost_no_trial(changes, monkeypatch):
    monkeypatch.delattr(need, "_gain_coherence")
    assert judged(observed(replace(SCENE, **changes))) is Need.NONE


def test_the_user_and_the_format_come_first():
    assert judged(observed(RAW), wanted=False) is Need.NONE
    assert judged(observed(SCENE), wanted=True) is Need.DECLARED
    assert judged(replace(observed(SCENE), calibrated=False)) is Need.DECLARED
    assert judged(replace(observed(RAW), phase_centre=np.array([0.0, 0, 1]))) is Need.NONE


def test_gains_do_not_make_a_calibrator_of_an_interferer():
    assert judged(observed(replace(RAW, sources=(), diffuse=False, emitters=(MAST,)))) is Need.UNKNOWN


def test_a_unit_is_judged_by_its_ends_if_its_middle_is_lost():
    block = observed(RAW, (0, 10, 20))
    block.covariance[1] = np.nan
    assert judged(block) is Need.FOUND


def test_a_burst_in_the_middle_of_a_unit_costs_no_trial(monkeypatch):
    monkeypatch.delattr(need, "_gain_coherence")
    block = observed(SCENE, (0, 10, 20))
    block.covariance[1] = observed(RAW).covariance[0]
    assert judged(block) is Need.NONE


def test_the_note_counts_the_units_that_may_be_raw_still():
    (note,) = need.need_notes(Counter({Need.FOUND: 5, Need.UNKNOWN: 2}))
    assert "in 5 of 7 units" in note and "2 showed no known sky" in note
    assert not need.need_notes(Counter({Need.NONE: 5, Need.UNKNOWN: 2}))


@pytest.mark.parametrize("subband", [300, 350, 410])
def test_cs501_needs_gains_only_without_its_old_table(real, subband):
    def read(**options):
        (block,) = lofarfa.read(real(f"cs501/*sb{subband}.dat"), station="CS501", **options)
        return replace(average(block, 10), calibrated=True)

    assert judged(read()) is Need.FOUND
    assert judged(read(caltable=real("cs501/CalTable*"))) is Need.NONE


@pytest.mark.parametrize("name", ["aavs2", "aavs3", "s8-6", "se607_casa"])
def test_other_people_s_calibrated_data_cost_no_trial(real_ms, name, monkeypatch):
    monkeypatch.delattr(need, "_gain_coherence")
    assert judged(average(next(lofarfa.read(real_ms(name))), 10)) is Need.NONE


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_an_ms_converted_from_raw_data_gives_the_sky_of_those(tmp_path, is_rewritten):
    lofarfa.simulate(tmp_path / "xst", gain_errors=1, format="xst", subband=300, duration=2, workers=1)
    lofarfa.convert(tmp_path / "xst", tmp_path / "ms", station="CS002", antenna_set="LBA_OUTER", workers=1)
    if is_rewritten:  # so that only the sky can tell
        with edit_table(next(tmp_path.glob("ms/*.ms"))) as table:
            table.putcol("DATA", 2 * table.getcol("DATA"))
    options = {"plot": False, "workers": 1}
    direct = lofarfa.image(
        tmp_path / "xst", tmp_path / "a", station="CS002", antenna_set="LBA_OUTER", **options
    )
    converted = lofarfa.image(tmp_path / "ms", tmp_path / "b", **options)
    assert (NOTE in str(converted.notes)) == is_rewritten and NOTE not in str(direct.notes)
    for source in (CAS_A, CYG_A):
        expected, found = (Sky(one.output / "before.fits").peak_near(source) for one in (direct, converted))
        assert found[1] < 0.5 and found[2] == pytest.approx(expected[2], rel=0.01)


@pytest.mark.parametrize("column", [None, "CORRECTED_DATA"])
def test_a_converted_station_file_stays_raw_when_it_is_cleaned(real, tmp_path, column):
    """Its phases are good enough to pass for calibrated."""
    ms = lofarfa.convert(real("ie613/*111255*"), tmp_path / "ms", station="IE613", workers=1).files[0]
    lofarfa.subtract(ms, tmp_path / "out", remove="CasA", column=column, plot=False, workers=1)
    before, after = (
        next(lofarfa.read(ms, data_column="DATA")),
        next(lofarfa.read(ms if column else tmp_path / "out")),
    )
    assert (
        not (before.calibrated or after.calibrated)
        and np.nanmax(np.abs(before.covariance - after.covariance)) > 0
    )


def test_a_raw_ms_is_mapped(tmp_path):
    write_ms(tmp_path / "in.ms", [observed(RAW)], START)
    outcome = lofarfa.map(tmp_path / "in.ms", tmp_path / "out", nside=16, plot=False, workers=1)
    assert NOTE in str(outcome.notes) and not outcome.failures
    assert {"Cas A", "Cyg A"} <= set(outcome.tables["catalogue"]["source"])
