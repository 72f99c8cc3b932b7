"""How an observation is cut into units and jobs."""

import numpy as np
import pytest

import lofarfa
from lofarfa.execution import plan
from lofarfa.execution.plan import Neighbours, Reading, group_units, plan_units
from lofarfa.execution.runner import Runner
from lofarfa.settings.common import RunSettings
from lofarfa.sky.stations import station_array, superterp_array

START_S = 5.1e9


def chunks(n_times, array=None, frequencies_hz=60e6):
    array = array or station_array("CS002", "LBA_OUTER")
    shape = (n_times, np.size(frequencies_hz), len(array), len(array))
    covariance = np.broadcast_to(np.complex64(1), shape)
    return lofarfa.Observation(covariance, array, None, START_S + np.arange(n_times), frequencies_hz).chunks()


@pytest.mark.parametrize("n_times", [1, 7, 30, 40, 301, 1000])
@pytest.mark.parametrize("least_times", [1, 8])
@pytest.mark.parametrize("average_s", [None, 10])
def test_units_hold_each_integration_once_and_jobs_each_unit(n_times, least_times, average_s):
    units = plan_units(chunks(n_times), Reading(average_s, False, False, least_times), average_s)
    assert [time for _, start, stop in units for time in range(start, stop)] == list(range(n_times))
    assert [unit for group in group_units(units) for unit in group] == units


def test_three_long_intervals_are_three_jobs_that_share_two_cores(monkeypatch):
    units = plan_units(chunks(30, superterp_array(6)), Reading(10, False, False), 10)
    assert [stop - start for _, start, stop in units] == [10, 10, 10]
    monkeypatch.setattr("lofarfa.execution.runner.usable_cores", lambda: 2)
    assert [Runner(RunSettings())._n_processes(count) for count in (1, 2, 3, 4, 5, 99)] == [1, 2, 3, 2, 3, 2]
    assert Runner(RunSettings(workers=2))._n_processes(3) == 2


def test_a_margin_is_lent_on_both_sides():
    (chunk,) = chunks(40)
    lent = Neighbours([chunk], Reading(None, False, False, margin_times=3)).of(chunk.cut(2, 30))
    assert [cut.slots.tolist() for cut in lent] == [[0, 1], [30, 31, 32]]


def test_a_bad_unit_fails_alone_in_a_shared_job(xst, command, monkeypatch, tmp_path):
    def fromfile(file, dtype, count=-1, *, read=np.fromfile, **options):
        if file == xst[1] and count > 96 * 96:
            raise OSError("unreadable")
        return read(file, dtype, count, **options)

    monkeypatch.setattr(plan, "_LEAST_JOBS", 1)
    monkeypatch.setattr(np, "fromfile", fromfile)
    assert command("subtract", *xst, "-o", tmp_path / "out") == 3
    assert sorted(path.name for path in tmp_path.glob("out/*.dat")) == [xst[0].name, xst[2].name]
