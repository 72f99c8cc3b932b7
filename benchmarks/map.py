"""`image --deconvolve` against WSClean's multi-scale clean, and `map` of a day against `image` of it."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.programs import execute, find_peer, lofarfa, peak_memory_mb
from benchmarks.timing import best_times, report
from lofarfa.sky import stations
from tests.mapping.snapshot import restoration_error, sky_with_sources, write_snapshot

SIZE = 512
CLEAN = "-multiscale -niter 100000 -mgain 0.8 -auto-mask 4 -auto-threshold 1 -no-update-model-required"


def snapshot(folder):
    sky = sky_with_sources(stations.superterp_array(6), 100)
    ms = write_snapshot(sky, folder / "snapshot.ms")
    wsclean = [find_peer("wsclean"), "-size", SIZE, SIZE, "-scale", f"{np.degrees(2 / SIZE)}deg"]
    options = ["--deconvolve", "--size", SIZE, "--no-plot"]
    ours_s, peer_s = best_times(
        lambda: lofarfa("image", ms, *options, output=folder / "ours"),
        lambda: execute(*wsclean, "-weight", "natural", *CLEAN.split(), ms, cwd=folder),
        rounds=2,
    )
    report(f"a snapshot of 288 antennas, restored at {SIZE}²", ours_s, "WSClean", peer_s, target=2)
    for name, path in (("ours", "ours/restored.fits"), ("WSClean", "wsclean-image.fits")):
        error = restoration_error(sky, folder / path)
        rms = np.sqrt(np.mean(error**2))
        print(f"    {name}: r.m.s. error {rms:.1f} Jy/beam, or {error.std():.1f} about its mean")


def day(folder, count=8640):
    simulation = ["--station", "SE607", "--subbands", 1, "--low", 58, "--integration", 10]
    lofarfa("simulate", *simulation, "--duration", 10 * count, output=folder / "day")
    memory_mb = []
    map_s, image_s = best_times(
        lambda: memory_mb.append(peak_memory_mb("map", folder / "day", output=folder / "map")),
        lambda: lofarfa("image", folder / "day", output=folder / "images"),
        rounds=1,
    )
    report(f"map of {count} snapshots of 96 antennas", map_s, "image", image_s, target=0.5)
    print(f"    the largest process took {max(memory_mb):.0f} MB")


def hours(folder):
    """Three hours, for a quick look."""
    day(folder, 1080)


if __name__ == "__main__":
    for case in sys.argv[1:] or ["day", "snapshot"]:
        with tempfile.TemporaryDirectory() as name:
            {"snapshot": snapshot, "day": day, "hours": hours}[case](Path(name))
