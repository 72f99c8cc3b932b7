import os
import resource
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import lofarfa
from lofarfa.execution.journal import size_on_disk
from lofarfa.formats.ms.tables import open_table
from lofarfa.formats.ms.writer import ms_bytes


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))


@pytest.mark.parametrize("command", [["convert"], ["subtract"], ["image", "--snapshots"]])
def test_results_that_cannot_fit_are_refused(observation, small_disk, refusal, command):
    assert "space" in refusal(*command, observation)


def test_a_column_that_cannot_fit_is_not_begun(observation, small_disk, tmp_path):
    ms = shutil.copytree(observation / "SB000.ms", tmp_path / "own.ms")
    with pytest.raises(OSError, match="No space"):
        lofarfa.subtract(ms, tmp_path / "out", column="CLEAN")
    with open_table(ms) as own, open_table(observation / "SB000.ms") as original:
        assert own.colnames() == original.colnames()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--duration 600000 --integration 0.001", "integrations"),
        ("--station AARTFAAC-12 --channels 1024", "at most 101 --channels"),
        ("--station AARTFAAC-12 --channels 100 --subbands 512 --duration 600000", "space"),
    ],
)
def test_endless_simulations_are_refused(refusal, options, cause):
    assert cause in refusal("simulate", *options.split())


def test_the_size_of_an_ms_is_foreseen(tmp_path):
    lofarfa.simulate(tmp_path, subbands=1, channels=2, duration=60)
    assert 1 <= ms_bytes(48, 60, 2) / size_on_disk(tmp_path / "SB000.ms") < 1.1


def test_a_full_disk_under_calibrate_gives_one_line(observation, start, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    arguments = ["calibrate", observation, "--average", 1, "--no-plot", "-o", tmp_path]
    process = start("lofarfa", *arguments, preexec_fn=limit_files, stderr=subprocess.PIPE, text=True)
    (line,) = process.communicate()[1].splitlines()
    assert (process.returncode, "resumes" in line) == (1, True)


@pytest.fixture
def growth(xst, command, monkeypatch, tmp_path):
    """growth(verb) gives the bytes that one more one-slot XST file adds to .unfinished and to the result."""

    def run(verb, count):
        def measure(*paths, rename=os.rename):
            if ".unfinished" not in str(paths[1]) and not largest:  # the move begins
                largest.append(size_on_disk(out / ".unfinished"))
            rename(*paths)

        (many := tmp_path / f"many{count}").mkdir()
        slots, largest, out = np.fromfile(xst[0], complex).reshape(4, -1), [], tmp_path / f"out{count}"
        for second in range(count):
            slots[second % 4].tofile(many / f"20201111_1700{second:02}{xst[0].name[15:]}")
        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", measure)
            assert command(verb, many, "--no-plot", "-o", out) == 0
        return np.array([largest[0], size_on_disk(out)])

    return lambda verb: (run(verb, 28) - run(verb, 16)) / 12


@pytest.mark.parametrize("verb", ["image", "subtract"])
def test_the_work_folder_grows_at_most_twice_as_fast_as_the_results(growth, verb):
    work, result = growth(verb)
    assert work < 2 * result


@pytest.mark.parametrize("verb", ["calibrate", "locate"])
def test_verbs_that_end_in_a_summary_hold_much_less_than_their_input(growth, verb):
    """They hold more than twice their result, which is a few numbers for each fit."""
    assert growth(verb)[0] < 96 * 96 * 16 / 8
