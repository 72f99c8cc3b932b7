"""What a folder stands for, and inputs that cannot be had, through the command line."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import yaml

from lofarfa.cli import main
from tests.formats.cases import NAME, build_ms, hermitian

STATION = ["--station=CS002", "--antenna-set=LBA_OUTER"]
QUICK = ["--workers=1", "--quiet"]


def station_file(folder, subband):
    folder.mkdir(parents=True, exist_ok=True)
    hermitian(1, 96).tofile(path := folder / f"{NAME}_sb{subband}_xst.dat")
    return path


def run(*arguments):
    assert main([*map(str, arguments)]) == 0


@pytest.fixture
def found(capfd):
    """The files that `info` describes."""

    def find(folder):
        capfd.readouterr()
        run("info", folder, *STATION)
        return [line for line in capfd.readouterr().out.splitlines() if not line.startswith(" ")]

    return find


def test_raw_data_beside_results_are_cleaned(tmp_path):
    files = [station_file(tmp_path / "in" / name, subband) for name, subband in (("a", 300), ("b", 301))]
    run("image", files[0].parent, *STATION, "-o", files[0].parent, "--size=16", "--no-calibrate", *QUICK)
    run("subtract", tmp_path / "in", *STATION, "-o", tmp_path / "out", *QUICK)
    assert sorted(path.name for path in (tmp_path / "out").glob("*.dat")) == [file.name for file in files]


def test_results_are_not_read_along_with_the_data_they_came_from(tmp_path, found):
    pytest.importorskip("casacore")
    raw = station_file(tmp_path / "in" / "a", 300)
    run("convert", raw.parent, *STATION, "-o", raw.parent, *QUICK)
    run("convert", raw, *STATION, "-o", tmp_path / "in" / "converted", *QUICK)
    assert found(tmp_path / "in") == found(raw.parent) == [str(raw)]
    (converted,) = (tmp_path / "in" / "converted").glob("*.ms")
    assert found(converted.parent) == [str(converted)]
    other = station_file(converted.parent, 301)
    assert found(converted.parent) == [str(other), str(converted)]


def test_the_first_releases_record_and_a_run_yaml_that_is_none(tmp_path, found):
    raw = [station_file(tmp_path / name, 300) for name in ("a", "b", "c")]
    station_file(tmp_path / "a" / "subtract" / "night", 300)
    record = {
        "version": "0.1.0",
        "inputs": [str(raw[0])],
        "stages": [{"subtract": {}}],
        "record": {"files": ["fits.ecsv", "subtract"]},
    }
    (tmp_path / "a" / "run.yaml").write_text(yaml.safe_dump(record))
    (tmp_path / "b" / "run.yaml").write_text("stages: [image]")
    (tmp_path / "c" / "run.yaml").write_text("[: not YAML")
    assert found(tmp_path) == list(map(str, raw))


@contextmanager
def locked(ms):
    hold = "from casacore.tables import table; t = table(input(), readonly=False, lockoptions='permanent')"
    command = [sys.executable, "-uc", f"{hold}; input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        try:
            print(ms, file=other.stdin, flush=True)
            assert "Successful" in other.stdout.readline()
            yield
        finally:
            other.kill()


def test_a_locked_ms_is_read_but_not_waited_for(tmp_path):
    build_ms(ms := tmp_path / "a.ms")
    command = [sys.executable, "-m", "lofarfa", "subtract", ms, "--column=CLEAN", "-o", tmp_path / "out"]
    with locked(ms):
        run("info", ms)
        done = subprocess.run([*command, *QUICK], capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    assert "a.ms is locked by another program" in line


def test_an_ms_whose_name_is_not_utf8_says_so(tmp_path):
    build_ms(tmp_path / "a.ms")
    ms = (tmp_path / "a.ms").rename(tmp_path / os.fsdecode(b"Nan\xe7ay.ms"))
    done = subprocess.run([sys.executable, "-m", "lofarfa", "info", ms], capture_output=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert b"not UTF-8: rename" in line
