"""Kill runs at random moments, and see that the same command then gives the result of an unbroken run.

    python -m benchmarks.kills [COUNT [SEED]]

A third of the kills each hit the run, one of its workers, and the run while it moves its results into place.
Every other run replaces earlier results. Runs are forked from this process, so no kill is spent on imports.
"""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import h5py
import numpy as np
import psutil

import lofarfa
from lofarfa.cli import main
from lofarfa.formats.ms.tables import open_table

RECIPE = "stages: [calibrate, subtract, {image: {snapshots: true, size: 32, light_curve: Cas A}}]"
VICTIMS = ("move", "run", "worker")
HANG_S = 120


def _command(arguments: list[str], last_step: int, steps) -> None:
    """The command, which counts the renames and deletions from its final move on, and dies at one of them."""
    moving = Path(arguments[arguments.index("-o") + 1], ".unfinished", "moving.yaml")

    def count(event: str, _: tuple) -> None:
        if event in ("os.rename", "os.remove", "os.rmdir") and moving.exists():
            steps.value += 1
            if steps.value == last_step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    sys.addaudithook(count)
    os._exit(main(arguments))


class Command:
    def __init__(self, arguments: list[str], last_step: int = 0) -> None:
        context = multiprocessing.get_context("fork")
        self.steps, self.started = context.RawValue("i"), time.monotonic()
        self.process = context.Process(target=_command, args=(arguments, last_step, self.steps))
        self.process.start()

    def kill_a_worker(self) -> bool:
        with suppress(psutil.Error):
            while self.process.is_alive():
                for worker in psutil.Process(self.process.pid).children():
                    worker.kill()
                    return True
                time.sleep(0.005)
        return False

    def status(self) -> int | None:
        """None if it hangs."""
        self.process.join(HANG_S)
        status = self.process.exitcode
        self.process.kill()
        return status


def contents(folder: Path) -> dict:
    """What each file holds, apart from what tells when it was made."""
    found: dict = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".ms":
            with open_table(path) as table:
                found[name] = table.getcol("DATA").tobytes(), table.getcol("FLAG").tobytes()
        elif path.suffix == ".h5":
            with h5py.File(path) as file:
                file.visit((keys := []).append)
                arrays = (file[key][()] for key in keys if isinstance(file[key], h5py.Dataset))
                found[name] = [
                    repr(a.tolist()) if a.dtype.hasobject else a.tobytes() for a in map(np.asarray, arrays)
                ]
        else:
            found[name] = path.read_bytes() if path.suffix in (".fits", ".ecsv", ".txt") else None
    return found


def try_kills(folder: Path, count: int, seed: int) -> Counter[tuple[str, str]]:
    """How often each victim's kill had each outcome. Only "as unbroken" is right."""
    data = lofarfa.simulate(folder / "in", subbands=3, low=55, duration=4, emitter="135,3000,0", workers=1)
    (recipe := folder / "recipe.yaml").write_text(RECIPE)
    out, earlier = folder / "out", folder / "earlier"
    lofarfa.run([recipe, *data.files[:2]], earlier, plot=False, average=2, workers=1)
    plain = ["run", str(recipe), str(data.output), "-o", str(out), "--no-plot", "--workers", "2"]

    def prepare(overwrite: bool) -> list[str]:
        shutil.rmtree(out, ignore_errors=True)
        if overwrite:
            shutil.copytree(earlier, out)
            (out / "image" / "snapshots" / "notes.txt").write_text("mine")
        return plain + ["--overwrite"] * overwrite

    unbroken = {}
    for overwrite in (False, True):
        command = Command(prepare(overwrite))
        assert command.status() == 0
        unbroken[overwrite] = time.monotonic() - command.started, command.steps.value, contents(out)

    outcomes: Counter[tuple[str, str]] = Counter()
    rng, cases = random.Random(seed), itertools.cycle(itertools.product((True, False), VICTIMS))
    for overwrite, victim in itertools.islice(cases, count):
        duration_s, steps, expected = unbroken[overwrite]
        for shrink in itertools.count():  # a kill that comes too late does not count
            command = Command(arguments := prepare(overwrite), rng.randint(1, steps) * (victim == "move"))
            if victim != "move":
                time.sleep(rng.uniform(0, duration_s) * 0.8**shrink)
            if victim == "run":
                command.process.kill()
            hit_worker = victim == "worker" and command.kill_a_worker()
            status = command.status()
            was_whole = (out / "run.yaml").exists() and not (out / ".unfinished").exists() and not overwrite
            if hit_worker or status is None or (status and not was_whole):
                break
        if status == -signal.SIGKILL:
            status = Command(arguments).status()
        verdict = "as unbroken" if status == 0 and contents(out) == expected else "different"
        outcomes[victim, "hang" if status is None else f"status {status}" if status else verdict] += 1
    return outcomes


if __name__ == "__main__":
    count, seed, *_ = *map(int, sys.argv[1:]), *(100, 0)[len(sys.argv) - 1 :]
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = try_kills(Path(scratch), count, seed)
    for (victim, outcome), number in sorted(outcomes.items()):
        print(f"{victim:8}{outcome:14}{number}")
    sys.exit(any(outcome != "as unbroken" for _, outcome in outcomes))
