import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits

import lofarfa
from lofarfa.cli import main


@pytest.fixture(scope="session")
def observation(tmp_path_factory):
    """Eight calibrated MSs, which make eight units."""
    return lofarfa.simulate(tmp_path_factory.mktemp("observation"), subbands=8, duration=6).output


@pytest.fixture(scope="session")
def assert_as_usual(observation, tmp_path_factory):
    """Checks that a folder holds what one process makes of the observation's snapshots."""
    usual = lofarfa.image(
        observation, tmp_path_factory.mktemp("usual"), snapshots=True, plot=False, workers=1
    ).output

    def check(folder):
        names = sorted(path.relative_to(usual) for path in usual.rglob("*"))
        assert sorted(path.relative_to(folder) for path in folder.rglob("*")) == names
        for name in names:
            if name.suffix == ".fits":
                np.testing.assert_array_equal(fits.getdata(folder / name), fits.getdata(usual / name))
            elif name.suffix in (".ecsv", ".png", ".gif"):
                assert (folder / name).read_bytes() == (usual / name).read_bytes()

    return check


@pytest.fixture
def start():
    """Starts `python -m ...` in the background, and kills it when the test ends."""
    started = []

    def run(*arguments, **options):
        started.append(subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def wait_for():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait


@pytest.fixture
def command(capfd):
    """command("image", path, ...) gives the exit status, by default with one worker and no figures.

    `command.errors` are the lines of the last one.
    """

    def run(verb, *arguments):
        capfd.readouterr()
        status = main([verb, *["--workers", "1", "--no-plot"] * (verb != "info"), *map(str, arguments)])
        run.errors = capfd.readouterr().err.splitlines()
        return status

    return run


@pytest.fixture(scope="session")
def _station_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("station_files")
    options = {"subbands": 3, "low": 55, "duration": 4, "emitter": "135,3000,0", "workers": 1}
    return lofarfa.simulate(folder, format="xst", **options).output.glob


@pytest.fixture
def xst(_station_files, tmp_path):
    """Three XST files of four slots with a transmitter, alone in a folder, for the test to change."""
    (tmp_path / "in").mkdir()
    return [Path(shutil.copy(path, tmp_path / "in")) for path in sorted(_station_files("*.dat"))]


@pytest.fixture
def ms(observation, tmp_path):
    """Two MSs, alone in a folder, for the test to change."""
    return [shutil.copytree(observation / name, tmp_path / "ms" / name) for name in ("SB000.ms", "SB001.ms")]
