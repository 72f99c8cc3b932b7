"""Running whole commands, ours and the peers', for the benchmarks."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

LOFARFA = Path(sys.executable).with_name("lofarfa")
_REPORT_PEAK = """import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_maxrss, file=sys.stderr)
sys.exit(bool(status))"""


def find_peer(program: str) -> str:
    """A program from the venvs of peers, which `.ci/run` makes, or from PATH."""
    peers = Path(os.environ.get("LOFARFA_PEERS", Path(__file__).parents[1] / ".peers"))
    return shutil.which(peers / program) or shutil.which(program) or sys.exit(f"{program} is not installed")


def execute(*command: object, cwd: Path | None = None) -> bytes:
    """Run a command to its end. Returns what it wrote to its standard error."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # the peers refuse to run otherwise
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=False
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed: {done.stderr.decode()}")
    return done.stderr


def lofarfa(verb: str, *arguments: object, output: Path, through: Sequence[object] = ()) -> bytes:
    """Run a verb into a folder, replacing what it holds."""
    return execute(*through, LOFARFA, verb, *arguments, "-o", output, "--overwrite")


def peak_memory_mb(verb: str, *arguments: object, output: Path) -> float:
    """`lofarfa`, for the peak memory of its largest process.

    A process inherits its parent's peak, so a bare Python starts it. That takes some 20 ms, which is why
    the comparisons with peers do not measure memory.
    """
    said = lofarfa(verb, *arguments, output=output, through=(sys.executable, "-IS", "-c", _REPORT_PEAK))
    return int(said.split()[-1]) / 1024
