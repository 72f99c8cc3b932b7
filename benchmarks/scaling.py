"""How time and memory grow with the observation and with the workers, and how soon commands answer."""

import tempfile
import time
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, Popen

from benchmarks.programs import LOFARFA, execute, lofarfa, peak_memory_mb
from benchmarks.timing import best_times, report

STATION = ["--station", "SE607", "--subbands", 1, "--low", 58, "--emitter", "135,300,0"]
JOBS = {
    "image": ("ms", ["image"]),
    "image --snapshots": ("ms", ["image", "--snapshots"]),
    "image --snapshots, raw XST": ("xst", ["image", "--snapshots"]),
    "calibrate": ("ms", ["calibrate"]),
    "subtract": ("ms", ["subtract"]),
    "locate": ("ms", ["locate"]),
    "convert": ("xst", ["convert"]),
}


def timed(*arguments, output):
    start = time.perf_counter()
    return peak_memory_mb(*arguments, output=output), time.perf_counter() - start


def growth(folder, short=100, long=1000):
    """Each verb on 96 antennas, and again on ten times the integrations."""
    for kind in ("ms", "xst"):
        for count in (short, long):
            lofarfa(
                "simulate", *STATION, "--duration", count, "--format", kind, output=folder / f"{kind}{count}"
            )
    for case, (kind, (verb, *options)) in JOBS.items():
        (small_mb, small_s), (large_mb, large_s) = (
            timed(verb, folder / f"{kind}{count}", *options, output=folder / f"{case}{count}")
            for count in (short, long)
        )
        print(
            f"{case:<28} {short} to {long} integrations: memory {small_mb:.0f} to {large_mb:.0f} MB "
            f"({large_mb / small_mb:.2f} x), time {large_s / small_s:.1f} x, "
            f"{long / large_s:.0f} integrations a second",
            flush=True,
        )


def workers(folder):
    job = partial(lofarfa, "image", folder / "ms1000", "--snapshots", output=folder / "out")
    two_s, one_s = best_times(partial(job, "--workers", 2), partial(job, "--workers", 1), rounds=2)
    report("1000 snapshots on two workers", two_s, "one", one_s, target=1.7)


def cluster(folder):
    from distributed import LocalCluster

    job = partial(lofarfa, "image", folder / "ms1000", "--snapshots", output=folder / "out")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as two, LocalCluster(n_workers=1, **options) as one:
        two_s, one_s = best_times(
            *(partial(job, "--scheduler", c.scheduler_address) for c in (two, one)), rounds=2
        )
    report("1000 snapshots on two Dask workers", two_s, "one", one_s, target=1.7)


def largest(folder):
    lofarfa("simulate", "--station", "AARTFAAC-12", "--subbands", 2, "--duration", 2, output=folder / "576")
    megabytes, seconds = timed("image", folder / "576", output=folder / "out")
    print(f"576 antennas, two subbands: {seconds:.1f} s, {megabytes:.0f} MB")
    lofarfa("simulate", "--subbands", 1, "--channels", 1024, "--duration", 20, output=folder / "1024")
    for verb in ("image", "calibrate", "subtract", "convert"):
        megabytes, seconds = timed(verb, folder / "1024", output=folder / f"{verb}1024")
        print(f"{verb}, 1024 channels: {seconds:.1f} s, {megabytes:.0f} MB")


def promptness(folder):
    lofarfa(
        "simulate",
        *STATION[:-2],
        "--duration",
        1,
        "--format",
        "xst",
        "--gain-errors",
        1,
        output=folder / "one",
    )
    help_s, image_s = best_times(
        partial(execute, LOFARFA, "--help"), partial(lofarfa, "image", folder / "one", output=folder / "out")
    )
    print(f"--help takes {help_s:.2f} s, and one raw XST file becomes images in {image_s:.2f} s")

    (source,), live, shown = folder.glob("xst100/*.dat"), folder / "live", folder / "shown" / "summary.png"
    live.mkdir()
    delays = []
    with Popen(
        [LOFARFA, "image", live, "--watch", "--idle", "2", "-o", shown.parent], stdout=DEVNULL, stderr=DEVNULL
    ):
        while not shown.with_name("status.html").exists():
            time.sleep(0.01)
        with source.open("rb") as slots, (live / source.name).open("wb", buffering=0) as growing:
            for _ in range(10):
                growing.write(slots.read(192 * 192 * 16))
                start = time.perf_counter()
                while not shown.exists():
                    time.sleep(0.002)
                delays.append(time.perf_counter() - start)
                shown.unlink()
    print(f"--watch shows a raw 96-antenna slot within {max(delays):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for measure in (growth, workers, cluster, largest, promptness):
            measure(Path(name))
