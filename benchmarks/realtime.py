"""AARTFAAC in real time: the recipe calibrate, subtract, image --snapshots against DP3 and then WSClean.

One subband of raw data with a transmitter becomes a cleaned MS and a 1024² image of each second. DP3 flags
with AOFlagger, and solves and applies gains for the true apparent fluxes of the calibrators. WSClean makes
dirty images with the faster of its two gridders. The subbands that a program keeps up with are the length
of the data over its time, start-up included.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import programs
from benchmarks.calibrate import INTERVAL, START_S, simulate_ms, sky_model
from benchmarks.timing import Afresh, best_times, report
from lofarfa.sky import frames, stations
from lofarfa.sky.simulation import Emitter, Scene

SIZE = 1024
RECIPE = f"stages: [calibrate, subtract, {{image: {{snapshots: true, size: {SIZE}}}}}]"


def prepare(folder: Path, n_stations: int, seconds: int) -> None:
    """raw.ms, the recipe, and DP3's sky."""
    transmitter = Emitter(power=0.1, direction_enu=frames.enu_direction(135, 2))
    scene = Scene(array=stations.superterp_array(n_stations), gain_spread=1, emitters=(transmitter,))
    simulate_ms(folder / "raw.ms", scene, seconds)
    (folder / "sky.txt").write_text(sky_model(scene, START_S + seconds / 2))
    (folder / "recipe.yaml").write_text(RECIPE)


def peers_s(folder: Path, seconds: int, rounds: int) -> float:
    (strategy,) = Path(dp3 := programs.find_peer("dp3/bin/DP3.py")).parents[1].rglob("lofar-default.lua")
    options = (
        "msin=raw.ms msout=dp3.ms msout.overwrite=true steps=[aoflagger,gaincal] gaincal.sourcedb=sky.txt "
        f"gaincal.caltype=diagonal gaincal.solint={INTERVAL} gaincal.uvlambdamin=4 gaincal.parmdb=dp3.h5 "
        "gaincal.applysolution=true"
    )
    wsclean = [programs.find_peer("wsclean"), "-size", SIZE, SIZE, "-scale", f"{np.degrees(2 / SIZE)}deg"]
    wsclean += ["-weight", "natural", "-intervals-out", seconds]

    def flag_and_calibrate() -> None:
        (folder / "dp3.h5").unlink(missing_ok=True)
        programs.execute(dp3, *options.split(), f"aoflagger.strategy={strategy}", cwd=folder)

    dp3_s, *imaging_s = best_times(
        Afresh(flag_and_calibrate, folder / "dp3.ms"),
        lambda: programs.execute(*wsclean, "dp3.ms", cwd=folder),
        lambda: programs.execute(*wsclean, "-use-wgridder", "dp3.ms", cwd=folder),
        rounds=rounds,
    )
    print(f"  DP3 takes {dp3_s:.1f} s, and WSClean {min(imaging_s):.1f} s")
    return dp3_s + min(imaging_s)


def measure(folder: Path, n_stations: int, seconds: int, rounds: int, *, with_peers: bool) -> None:
    prepare(folder, n_stations, seconds)
    case, out = f"recipe, {48 * n_stations} antennas, {seconds} s", folder / "out"

    def ours(*options: str) -> None:
        programs.lofarfa("run", folder / "recipe.yaml", folder / "raw.ms", *options, output=out)
        assert len(list(out.glob("image/snapshots/*_before.fits"))) == seconds

    figures_s, bare_s = best_times(Afresh(ours, out), Afresh(lambda: ours("--no-plot"), out), rounds=rounds)
    if with_peers:
        theirs_s = peers_s(folder, seconds, rounds)
        report(f"{case}, with --no-plot", bare_s, "DP3 and WSClean", theirs_s, target=8)
        report(f"{case}, with figures", figures_s, "DP3 and WSClean", theirs_s, target=8)
    print(f"{case}: keeps up with {seconds / bare_s:.1f} subbands, or {seconds / figures_s:.1f} with figures")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=int, default=30, choices=range(INTERVAL, 601, INTERVAL), metavar="N"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stations", type=int, nargs="+", default=[6, 12], help="of 48 antennas each")
    given = parser.parse_args()
    for count in given.stations:
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), count, given.seconds, given.rounds, with_peers=count <= 6)
