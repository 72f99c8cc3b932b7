"""How every benchmark times and reports: ours against a peer, in turns, in one run."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Afresh(NamedTuple):
    """A job whose earlier output is deleted before the clock starts, so that every round is a first run."""

    job: Callable[[], object]
    output: Path

    def __call__(self) -> object:
        return self.job()


def best_times(*jobs: Callable[[], object], rounds: int = 7) -> list[float]:
    """Least wall-clock seconds of each job. Jobs take turns, so a busy machine slows them alike."""
    best = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for index, job in enumerate(jobs):
            if isinstance(job, Afresh):
                shutil.rmtree(job.output, ignore_errors=True)
            start = time.perf_counter()
            job()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def report(case: str, ours_s: float, peer: str, peer_s: float, *, target: float | None = None) -> None:
    """Print one row. `target` is the least wanted peer time over our time."""
    ratio = peer_s / ours_s
    verdict = "" if target is None else f"   target {target:g} x {'met' if ratio >= target else 'MISSED'}"
    print(
        f"{case:<52} ours {ours_s * 1e3:9.2f} ms   {peer} {peer_s * 1e3:9.2f} ms   "
        f"speed {ratio:6.2f} x (cost {1 / ratio:.2f} x){verdict}",
        flush=True,
    )
