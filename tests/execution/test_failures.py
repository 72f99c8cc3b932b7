"""What fails, or changes under the run, shows in the exit status and never in a copy that looks whole."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from casacore import tables

from lofarfa.formats.ms.rows import MainTable

SLOT = 96 * 96


def copies(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix in (".dat", ".ms"))


def columns(path):
    with tables.table(str(path), ack=False) as table:
        return table.colnames()


@pytest.fixture
def on_reading(monkeypatch):
    """on_reading(path, action) does that once, when all the slots of a station file have been read."""

    def install(path, action, read=np.fromfile):
        def fromfile(file, *arguments, **options):
            values = read(file, *arguments, **options)
            if file == path and len(values) > SLOT:
                monkeypatch.setattr(np, "fromfile", read)
                action()
            return values

        monkeypatch.setattr(np, "fromfile", fromfile)

    return install


@pytest.mark.parametrize("verb", ["subtract", "image", "calibrate", "locate", "convert", "search"])
def test_a_failed_input_gives_status_3_and_the_same_command_tries_again(xst, command, tmp_path, verb):
    whole, arguments = xst[1].read_bytes(), [verb, *xst[:2], "--no-plot", "-o", tmp_path / "out"]
    os.truncate(xst[1], 100_001)
    assert command(*arguments) == 3
    assert [xst[1].name in line for line in command.errors if line.startswith("failed")] == [True]
    xst[1].write_bytes(whole)
    assert command(*arguments) == 0
    if verb in ("subtract", "convert"):
        assert len(copies(tmp_path / "out")) == 2
    assert command(*arguments) == 1  # now there is nothing to retry


def test_info_also_gives_status_3(xst, command):
    os.truncate(xst[1], 100_001)
    assert command("info", *xst) == 3


@pytest.mark.parametrize("verb", ["subtract", "image", "calibrate", "locate", "convert", "map", "search"])
def test_an_ms_of_nan_is_an_error_alone_and_a_failure_among_others(ms, command, tmp_path, verb):
    with tables.table(str(ms[0]), readonly=False, ack=False) as table:
        table.putcol("DATA", table.getcol("DATA") * np.nan)
    assert command(verb, ms[0], "-o", tmp_path / "out") == 1
    assert len(command.errors) == 1 and not (tmp_path / "out").exists()
    assert command(verb, *ms, "--no-plot", "-o", tmp_path / "out") == 3
    assert len(list(tmp_path.glob("out/*.ms"))) == (verb in ("subtract", "convert"))


@pytest.mark.parametrize("workers", [1, 3])  # with more workers than inputs, copies are written as units come
def test_an_input_with_an_unreadable_unit_gets_no_copy(xst, command, monkeypatch, tmp_path, workers):
    def fromfile(file, *arguments, offset=0, read=np.fromfile, **options):
        values = read(file, *arguments, offset=offset, **options)
        if file == xst[0] and len(values) > SLOT and offset + values.nbytes == xst[0].stat().st_size:
            raise OSError(errno.EIO, "Input/output error")
        return values

    xst[0].write_bytes(xst[0].read_bytes() * 10)  # several units, of which the last fails
    arguments = ["subtract", *xst[:2], "--workers", workers, "-o", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(np, "fromfile", fromfile)
        status = command(*arguments)
    assert (copies(tmp_path / "out"), status) == ([xst[1].name], 3)
    assert command(*arguments) == 0
    assert len(copies(tmp_path / "out")) == 2


@pytest.mark.parametrize("verb", ["subtract", "convert"])
@pytest.mark.parametrize("change", ["grows", "is replaced"])
def test_an_input_that_changes_gets_no_copy(xst, command, on_reading, tmp_path, verb, change):
    def act():
        before = xst[0].stat()
        xst[0].write_bytes(xst[0].read_bytes() * 2 if change == "grows" else xst[2].read_bytes())
        os.utime(xst[0], ns=(before.st_atime_ns, before.st_mtime_ns))  # as cp -p may

    on_reading(xst[0], act)
    status = command(verb, *xst[:2], "-o", tmp_path / "out")
    assert (len(copies(tmp_path / "out")), status) == (1, 3)
    assert any(xst[0].name in line and "changed" in line for line in command.errors)


@pytest.mark.parametrize("trouble", ["unreadable", "changed"])
def test_a_column_is_withheld_as_a_copy_is(ms, command, monkeypatch, tmp_path, trouble):
    def get(main, column, *rows, read=MainTable.get):
        values, table = read(main, column, *rows), main.table
        if column == "FLAG" and table.name() == str(ms[0]) and len(values) == table.nrows():
            if trouble == "unreadable":
                raise RuntimeError("read error")
            os.utime(ms[0] / "table.f0")
        return values

    arguments = ["subtract", *ms, "--column", "CLEAN", "-o", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(MainTable, "get", get)
        status = command(*arguments)
    assert (["CLEAN" in columns(path) for path in ms], status) == ([False, True], 3)
    assert command(*arguments) == 0
    assert all("CLEAN" in columns(path) for path in ms)


def test_a_locked_ms_says_so_in_one_line(ms, start, tmp_path):
    code = "import sys, casacore.tables as t\n"
    code += (
        "held = t.table(sys.argv[1], readonly=False, lockoptions='permanent'); sys.stdout.flush(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code + "\n", ms[0]], **pipes) as holder:
        holder.stdout.readline()
        arguments = ["subtract", ms[0], "--column", "CLEAN", "-o", tmp_path / "out"]
        process = start("lofarfa", *arguments, stderr=subprocess.PIPE, text=True)
        (line,) = process.communicate(timeout=30)[1].splitlines()
        holder.communicate(b"\n")
    assert (process.returncode, "locked" in line) == (1, True)


@pytest.mark.parametrize(
    "options",
    [
        "info",
        "image --snapshots --size 32",
        "image --watch --idle 0",
        "calibrate",
        "subtract",
        "locate",
        "convert",
        "map --nside 8",
        "search",
        "search --watch --idle 0",
    ],
)
def test_names_that_are_not_utf_8(xst, command, tmp_path, options):
    odd = os.fsdecode(b"caf\xe9")
    (folder := tmp_path / odd).mkdir()
    shutil.copy(xst[0], folder / f"{odd}_{xst[0].name}")
    (folder / f"{odd}_{xst[1].name}").write_bytes(b"damaged" * 30_000)
    out = tmp_path / ("out" if options == "convert" else f"out_{odd}")  # casacore takes no such path
    assert command(*options.split(), folder, *["-o", out] * (options != "info")) == 3
    if options != "info":
        assert ["caf\\xe9" in line for line in command.errors if line.startswith("failed")] == [True]
    if options == "subtract":
        assert (out / f"{odd}_{xst[0].name}").exists()
        assert command("run", out) == 3


def test_an_ms_whose_name_is_not_utf_8_gets_one_line(ms, command, tmp_path):
    odd = ms[0].rename(tmp_path / os.fsdecode(b"caf\xe9.ms"))
    assert command("image", odd, "-o", tmp_path / "out") == 1
    assert ["UTF-8" in line for line in command.errors] == [True]
