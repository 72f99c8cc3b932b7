import os
import resource
import shutil
import subprocess

import pytest

import lofarfa
from lofarfa.cli import main
from lofarfa.formats.ms import update


@pytest.fixture
def interrupt(start, wait_for):
    """Kills a run of snapshots once two of its units are done."""

    def run(inputs, folder):
        process = start("lofarfa", "image", inputs, "-o", folder, "--snapshots", "--no-plot", "--workers", 2)
        wait_for((folder / ".unfinished/units/2").exists)
        process.kill()
        process.wait()
        assert [path.name for path in folder.iterdir()] == [".unfinished"]

    return run


def test_all_cores_give_what_one_does(observation, assert_as_usual, tmp_path):
    assert_as_usual(lofarfa.image(observation, tmp_path, snapshots=True, plot=False, workers=2).output)


def test_a_killed_run_redoes_only_what_is_missing(observation, assert_as_usual, interrupt, tmp_path):
    interrupt(observation, tmp_path)
    outcome = lofarfa.image(observation, tmp_path, snapshots=True, plot=False)
    assert outcome.notes[0].startswith("resumed")
    assert_as_usual(tmp_path)


@pytest.mark.parametrize("change", ["settings", "input"])
def test_a_change_is_noticed(observation, interrupt, tmp_path, change):
    inputs = shutil.copytree(observation, tmp_path / "in")
    interrupt(inputs, tmp_path / "out")
    if change == "input":
        os.utime(inputs / "SB000.ms" / "table.f0")
    outcome = lofarfa.image(inputs, tmp_path / "out", snapshots=change == "input", plot=False)
    assert ["changed" in note for note in outcome.notes] == [True]
    assert (tmp_path / "out" / "snapshots").exists() == (change == "input")


def test_a_full_disk_gives_one_line_and_can_be_resumed(observation, assert_as_usual, start, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_200_000, 1_200_000))  # factors.h5 outgrows this

    arguments = ["image", observation, "-o", tmp_path, "--snapshots", "--no-plot", "--size", 256]
    process = start("lofarfa", *arguments[:-2], preexec_fn=limit_files, stderr=subprocess.PIPE, text=True)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert "resumes" in line
    assert [path.name for path in tmp_path.iterdir()] == [".unfinished"]
    assert lofarfa.image(observation, tmp_path, snapshots=True, plot=False).notes[0].startswith("resumed")
    assert_as_usual(tmp_path)


def test_results_are_replaced_only_on_request(observation, tmp_path, capsys):
    arguments = ["image", str(observation / "SB000.ms"), "--no-plot", "-o", str(tmp_path)]
    (tmp_path / "notes.txt").write_text("mine")
    assert main([*arguments, "--snapshots", "--no-plot"]) == 0
    first = (tmp_path / "before.fits").read_bytes()
    assert main([*arguments, "--size", "64"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*arguments, "--overwrite", "--mask", "50"]) == 1
    assert (tmp_path / "before.fits").read_bytes() == first
    assert main([*arguments, "--size", "64", "--overwrite"]) == 0
    assert (tmp_path / "before.fits").read_bytes() != first
    assert not (tmp_path / "snapshots").exists()  # they belonged to the run that was replaced
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_inputs_are_never_replaced(tmp_path):
    lofarfa.simulate(tmp_path, subbands=1, duration=1)
    with pytest.raises(lofarfa.InputError, match="input"):
        lofarfa.subtract(tmp_path / "SB000.ms", tmp_path, overwrite=True)
    assert (tmp_path / "SB000.ms" / "table.dat").exists()


def test_overwriting_spares_data_whose_names_it_does_not_need(observation, tmp_path):
    for name in ("SB000.ms", "SB001.ms"):
        lofarfa.subtract(observation / name, tmp_path, overwrite=True, plot=False)
    lofarfa.image(tmp_path / "SB001.ms", tmp_path, overwrite=True, plot=False)
    assert sorted(path.name for path in tmp_path.glob("*.ms")) == ["SB000.ms", "SB001.ms"]


def test_a_column_that_was_written_into_some_inputs_is_resumed(observation, monkeypatch, tmp_path):
    def finish_one(table, name, finish=update._finish_column):
        if table.name().endswith("SB001.ms"):
            raise KeyboardInterrupt
        finish(table, name)

    inputs = [shutil.copytree(observation / name, tmp_path / name) for name in ("SB000.ms", "SB001.ms")]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(update, "_finish_column", finish_one)
        lofarfa.subtract(inputs, tmp_path / "out", column="CORRECTED_DATA", plot=False, workers=1)
    written = (inputs[0] / "table.dat").stat().st_mtime_ns
    assert (
        "resumed: 2 of 2"
        in lofarfa.subtract(inputs, tmp_path / "out", column="CORRECTED_DATA", plot=False).notes[0]
    )
    assert (inputs[0] / "table.dat").stat().st_mtime_ns == written
    assert update.before_new_column(inputs[1], "CORRECTED_DATA")[1]


def test_two_runs_do_not_share_a_folder(observation, start, wait_for, tmp_path):
    start("lofarfa", "image", observation / "SB000.ms", "-o", tmp_path, "--watch")
    wait_for((tmp_path / "status.html").exists)
    with pytest.raises(lofarfa.InputError, match="another run"):
        lofarfa.image(observation, tmp_path, overwrite=True)
