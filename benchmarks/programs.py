"""Running whole commands, ours and the peers', for the benchmarks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

LOFARFA = Path(sys.executable).with_name("lofarfa")


def find_peer(program: str) -> str:
    """A program from the venvs of peers, which `.ci/run` makes, or from PATH."""
    peers = Path(os.environ.get("LOFARFA_PEERS", Path(__file__).parents[1] / ".peers"))
    return shutil.which(peers / program) or shutil.which(program) or sys.exit(f"{program} is not installed")


def execute(*command: object, cwd: Path | None = None) -> float:
    """Run a command to its end. Returns the peak memory of its largest process, in MB."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # the peers refuse to run otherwise
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, cwd=cwd, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        complaints = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed: {complaints.decode()}")
    return usage.ru_maxrss / 1024


def lofarfa(verb: str, *arguments: object, output: Path) -> float:
    """Run a verb into a folder, replacing what it holds."""
    return execute(LOFARFA, verb, *arguments, "-o", output, "--overwrite")
