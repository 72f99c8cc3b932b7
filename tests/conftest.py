"""Real observations and peers, for the tests that have them."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from lofarfa.cli import main

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Hypothesis also draws the constants of whichever modules are loaded, so that its examples would depend on
# the order of the tests. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real():
    """real("cs501/*sb300*") gives the one path that matches in the folder of real observations."""

    def find(pattern):
        root = os.environ.get("LOFARFA_DATA")
        found = sorted(Path(root).absolute().glob(pattern)) if root else []
        if not found:
            pytest.skip(f"{pattern} is not in LOFARFA_DATA")
        (path,) = found
        return path

    return find


@pytest.fixture(scope="session")
def real_ms(real, tmp_path_factory):
    """real_ms("se607_casa_j2000") unpacks that MS, once. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("real_ms")

    def unpack(name):
        archive = real(f"ms/{name}*.ms.tar.gz")
        ms = folder / archive.name.removesuffix(".tar.gz")
        if not ms.exists():
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
        return ms

    return unpack


@pytest.fixture(scope="session")
def peer():
    """peer("wsclean", ...) runs another program, from PATH or from a venv of peers, and returns its output.

    The venvs hold "dp3/bin/DP3.py", and "tools/bin/python" with LoSoTo, PySE and lofar-stingray.
    """

    def run(program, *arguments, cwd=None):
        path = shutil.which(Path(os.environ.get("LOFARFA_PEERS", ROOT / ".peers")) / program) or shutil.which(
            program
        )
        if not path:
            pytest.skip(f"{program} is not installed")
        done = subprocess.run(
            [path, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    return run


@pytest.fixture
def refusal(capfd, tmp_path):
    """refusal("image", path, ...) gives the one line with which a command fails, leaving no output."""

    def run(*arguments):
        capfd.readouterr()
        output = tmp_path / "refused"
        assert main([*map(str, arguments), "-o", str(output)]) != 0
        (line,) = capfd.readouterr().err.splitlines()
        assert not output.exists()
        return line

    return run
