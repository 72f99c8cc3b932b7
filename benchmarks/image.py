"""The whole `lofarfa image` command against WSClean's dirty images alone, on all cores.

Arguments pick among the groups `subbands`, `large` and `snapshots`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.programs import execute, find_peer, lofarfa
from benchmarks.timing import best_times, report


def compare(case, simulation, size, ours=(), theirs=(), rounds=5, target=3):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lofarfa("simulate", *simulation, output=folder / "in")
        inputs = sorted(folder.glob("in/*.ms"))
        wsclean = [find_peer("wsclean"), "-size", size, size, "-scale", f"{np.degrees(2 / size)}deg"]
        wsclean += ["-weight", "natural", *theirs]
        ours_s, *peer_s = best_times(
            lambda: lofarfa("image", *inputs, "--size", size, *ours, output=folder / "out"),
            lambda: execute(*wsclean, *inputs, cwd=folder),
            lambda: execute(*wsclean, "-use-wgridder", *inputs, cwd=folder),
            rounds=rounds,
        )
        report(case, ours_s, "WSClean", min(peer_s), target=target)  # the faster of its two gridders


def snapshots(station, count, size):
    simulation = ["--station", station, "--subbands", 1, "--low", 58, "--duration", count]
    case = f"{count} snapshots of {station} at {size}²"
    compare(case, simulation, size, ["--snapshots"], ["-intervals-out", count], rounds=2)


def subbands():
    compare("24 subband MSs, 48 antennas, 132², with --no-plot", [], 132, ["--no-plot"], rounds=3)
    compare("24 subband MSs, 48 antennas, 132², with the figure", [], 132, rounds=3, target=2)
    case = "24 subband MSs, 48 antennas, 132², I, Q, U and V"
    compare(f"{case}, with --no-plot", [], 132, ["--stokes", "IQUV", "--no-plot"], ["-pol", "iquv"], rounds=3)
    compare(f"{case}, with the figure", [], 132, ["--stokes", "IQUV"], ["-pol", "iquv"], rounds=3)


def large():
    compare("24 subband MSs, 96 antennas, 256²", ["--station", "SE607"], 256, ["--no-plot"], rounds=3)
    compare(
        "one MS of 64 channels, 48 antennas, 300 s",
        ["--subbands", 1, "--channels", 64, "--duration", 300],
        256,
        ["--no-plot"],
        rounds=3,
        target=2,
    )


def all_snapshots():
    snapshots("CS002", 200, 132)
    snapshots("AARTFAAC-6", 30, 1024)


if __name__ == "__main__":
    groups = {"subbands": subbands, "large": large, "snapshots": all_snapshots}
    for name in sys.argv[1:] or groups:
        groups[name]()
