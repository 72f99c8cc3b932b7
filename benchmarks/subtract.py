"""`lofarfa subtract`: named sources against DP3 on one MS, and a station's interference against real time.

    python -m benchmarks.subtract [ANTENNAS INTEGRATIONS]

DP3 gets the true apparent fluxes of the five calibrators and the same cut of short baselines. It is run
in two ways: gaincal for one gain per input followed by predict, and ddecal with Cas A and Cyg A as
directions.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import lofarfa
from benchmarks import programs
from benchmarks.calibrate import FREQUENCY_HZ, INTERVAL, START_S, simulate_ms, sky_model
from benchmarks.timing import Afresh, best_times, report
from lofarfa.formats.xst import write_station_file
from lofarfa.sky import catalogue, frames
from lofarfa.sky.simulation import Emitter, Scene

REMOVED = (catalogue.CAS_A, catalogue.CYG_A)

DUTCH, INTERNATIONAL = ("CS002", "LBA_OUTER"), ("SE607", "LBA_INNER")
SHORT, LONG = 300, 2000  # integrations


def residual_db(raw: Path, cleaned: Path, scene: Scene) -> float:
    """What was taken out less what should have been, over the latter, on all parallel-hand baselines."""
    (before,), (after,) = lofarfa.read(raw), lofarfa.read(cleaned)
    sources = replace(scene, sources=REMOVED, diffuse=False, sample_noise=False)
    truth = sources.observe(before.times_s[::7], before.frequencies_hz).parallel_hands().covariance
    error = (before.covariance - after.covariance)[::7] - truth
    crossed = ~np.eye(len(scene.array), dtype=bool)
    return float(20 * np.log10(np.linalg.norm(error[..., crossed]) / np.linalg.norm(truth[..., crossed])))


def against_dp3(folder: Path, station: tuple[str, str], n_integrations: int, rounds: int) -> None:
    dp3 = programs.find_peer("dp3/bin/DP3.py")
    scene, ms = Scene(array=lofarfa.station_array(*station), gain_spread=1), folder / f"{station[0]}.ms"
    simulate_ms(ms, scene, n_integrations)
    header, *sources = sky_model(scene, START_S + n_integrations / 2).splitlines()
    (folder / "sky.txt").write_text("\n".join([header, *sources, ""]))
    bright = [line for line in sources if line.startswith(("CasA", "CygA"))]
    (folder / "bright.txt").write_text("\n".join([header, *bright, ""]))
    patches = [f", , {line.split(',', 1)[0]},{','.join(line.split(',')[2:4])}" for line in bright]
    members = [line.replace("POINT,", f"POINT, {line.split(',')[0]},") for line in bright]
    (folder / "patches.txt").write_text(
        "\n".join([header.replace("Type,", "Type, Patch,"), *patches, *members, ""])
    )
    solve = f"gaincal.caltype=diagonal gaincal.solint={INTERVAL} gaincal.uvlambdamin=4 gaincal.parmdb=dp3.h5"
    subtract = (
        "predict.operation=subtract predict.applycal.parmdb=dp3.h5 predict.applycal.steps=[amplitude,phase] "
        "predict.applycal.amplitude.correction=amplitude000 predict.applycal.phase.correction=phase000"
    )

    def theirs() -> None:
        (folder / "dp3.h5").unlink(missing_ok=True)
        for options in (
            f"msout=. steps=[gaincal] gaincal.sourcedb=sky.txt {solve}",
            f"msout=dp3.ms msout.overwrite=true steps=[predict] predict.sourcedb=bright.txt {subtract}",
        ):
            programs.execute(dp3, f"msin={ms}", *options.split(), cwd=folder)

    def by_direction() -> None:
        (folder / "dp3.h5").unlink(missing_ok=True)
        options = (
            "msout=ddecal.ms msout.overwrite=true steps=[ddecal] ddecal.sourcedb=patches.txt "
            f"ddecal.mode=diagonal ddecal.solint={INTERVAL} ddecal.uvlambdamin=4 ddecal.subtract=true "
            "ddecal.h5parm=dp3.h5"
        )
        programs.execute(dp3, f"msin={ms}", *options.split(), cwd=folder)

    ours = partial(programs.lofarfa, "subtract", ms, "--remove", "CasA,CygA", output=folder / "ours")
    jobs = (Afresh(job, folder / "ours") for job in (ours, partial(ours, "--no-plot")))
    figure_s, bare_s, gaincal_s = best_times(*jobs, Afresh(theirs, folder / "dp3.ms"), rounds=rounds)
    peers = [("gaincal", "dp3.ms", gaincal_s)]
    if n_integrations <= SHORT:  # it takes minutes on the long ones
        peers.append(("ddecal", "ddecal.ms", *best_times(by_direction, rounds=1)))
    case = f"remove, {len(scene.array)} antennas, {n_integrations} integrations"
    mine = residual_db(ms, folder / "ours" / ms.name, scene)
    for name, result, seconds in peers:
        target = 3 if (station, n_integrations) == (INTERNATIONAL, LONG) else 2
        report(f"{case}, --no-plot", bare_s, f"DP3 {name}", seconds, target=target)
        report(f"{case}, with the figure", figure_s, f"DP3 {name}", seconds, target=target)
        peer = residual_db(ms, folder / result, scene)
        print(f"  residual, dB   ours {mine:.1f}   DP3 {peer:.1f}   {'met' if mine <= peer else 'MISSED'}")


def against_real_time(folder: Path, n_integrations: int, rounds: int) -> None:
    """Uncalibrated, with a steady transmitter and a burst in every tenth second."""
    bursts = [
        Emitter(power=0.1, direction_enu=frames.enu_direction(t, 20), span_s=(START_S + t, START_S + t + 1))
        for t in range(4, n_integrations, 10)
    ]
    steady = Emitter(power=3, point_enu_m=np.array([200.0, -150, 0]))
    scene = Scene(
        array=lofarfa.station_array("SE607", "LBA_INNER"), gain_spread=1, emitters=(steady, *bursts)
    )
    path, times_s = folder / "20201111_170000_SE607_sb307_xst.dat", START_S + 0.5 + np.arange(n_integrations)
    write_station_file(
        path, (scene.observe(part, np.array([FREQUENCY_HZ])) for part in np.array_split(times_s, 10))
    )
    (seconds,) = best_times(
        lambda: programs.lofarfa("subtract", path, "--workers", 2, output=folder / "cleaned"), rounds=rounds
    )
    report(f"clean, 96 antennas, {n_integrations} s of XST", seconds, "real time", n_integrations, target=20)


if __name__ == "__main__":
    wanted = tuple(map(int, sys.argv[1:]))  # such as 96 2000: that case alone
    for station, count in product((DUTCH, INTERNATIONAL), (SHORT, LONG)):
        if wanted in ((), (len(lofarfa.station_array(*station)), count)):
            with tempfile.TemporaryDirectory() as name:
                against_dp3(Path(name), station, count, rounds=3)
    if not wanted:
        with tempfile.TemporaryDirectory() as name:
            against_real_time(Path(name), SHORT, rounds=2)
