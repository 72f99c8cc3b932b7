import os
import resource
import shutil
import subprocess
from types import SimpleNamespace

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


@pytest.mark.parametrize("verb", ["image", "calibrate", "subtract", "locate"])
def test_the_work_folder_stays_within_twice_the_results(xst, command, monkeypatch, tmp_path, verb):
    def measure(*paths, rename=os.rename):
        if ".unfinished" not in str(paths[1]):  # the move begins, so it is at its largest
            sizes.append(size_on_disk(tmp_path / "out/.unfinished"))
        rename(*paths)

    (many := tmp_path / "many").mkdir()
    for second in range(40):
        (many / f"20201111_1700{second:02}{xst[0].name[15:]}").write_bytes(xst[0].read_bytes()[:147456])
    sizes, image_bytes = [], 3 * 4 * 128**2  # of one set of three
    monkeypatch.setattr(os, "rename", measure)
    assert command(verb, many, *["--size", 128] * (verb == "image"), "--no-plot", "-o", tmp_path / "out") == 0
    allowance = 40 * 25_000 * (verb in ("calibrate", "locate"))  # whose results are small summaries
    assert sizes[0] < 2 * size_on_disk(tmp_path / "out") + 4 * image_bytes + allowance
