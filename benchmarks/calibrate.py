"""`lofarfa calibrate` against DP3's gaincal on one MS, and on a sweep of a whole band.

DP3 gets the true apparent fluxes of the five calibrators, and the same cut of short baselines.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
from astropy.coordinates import SkyCoord
from numpy.typing import NDArray

import lofarfa
from benchmarks import programs
from benchmarks.timing import best_times, report
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames
from lofarfa.sky.simulation import Scene

START_S = frames.parse_time("2020-11-11T17:00:00")
FREQUENCY_HZ = 60e6
INTERVAL = 10


def simulate_ms(path: Path, scene: Scene, n_integrations: int) -> None:
    starts_s = START_S + np.arange(0, n_integrations, INTERVAL)
    blocks = (
        scene.observe(first_s + 0.5 + np.arange(INTERVAL), np.array([FREQUENCY_HZ])) for first_s in starts_s
    )
    write_ms(path, blocks, START_S + n_integrations / 2)


def sky_model(scene: Scene, time_s: float) -> str:
    lines = ["FORMAT = Name, Type, Ra, Dec, I"]
    for source in catalogue.CALIBRATORS:
        if flux_jy := scene.apparent_jy(source, time_s, FREQUENCY_HZ):
            place = SkyCoord(*frames.ra_dec(source.direction(time_s)), unit="deg")
            ra, dec = place.ra.to_string("hour", sep=":"), place.dec.to_string(sep=".", alwayssign=True)
            lines.append(f"{source.name.replace(' ', '')}, POINT, {ra}, {dec}, {flux_jy}")
    return "\n".join([*lines, ""])


def errors(h5parm: Path, truth: NDArray) -> tuple[float, float]:
    """Root mean squares of the phases in degrees and of the amplitudes in percent, less what all share."""
    with h5py.File(h5parm) as file:
        gains = file["sol000/amplitude000/val"][()] * np.exp(-1j * file["sol000/phase000/val"][()])
    ratios = gains.reshape(len(gains), -1, 2) / truth.T
    logarithms = np.log(ratios / ratios.mean(axis=1, keepdims=True))
    return float(np.degrees(logarithms.imag.std())), float(100 * logarithms.real.std())


def against_dp3(folder: Path, n_integrations: int, rounds: int) -> None:
    dp3 = programs.find_peer("dp3/bin/DP3.py")
    scene, ms = Scene(array=lofarfa.station_array("SE607", "LBA_INNER"), gain_spread=1), folder / "raw.ms"
    simulate_ms(ms, scene, n_integrations)
    (folder / "sky.txt").write_text(sky_model(scene, START_S + n_integrations / 2))
    solver = {"caltype": "diagonal", "solint": INTERVAL, "uvlambdamin": 4}
    solver |= {"sourcedb": folder / "sky.txt", "parmdb": folder / "dp3.h5"}

    def theirs() -> None:
        (folder / "dp3.h5").unlink(missing_ok=True)
        options = (f"gaincal.{key}={value}" for key, value in solver.items())
        programs.execute(dp3, f"msin={ms}", "msout=.", "steps=[gaincal]", *options)

    ours_s, theirs_s = best_times(
        lambda: programs.lofarfa("calibrate", ms, "--no-plot", output=folder / "ours"), theirs, rounds=rounds
    )
    report(f"calibrate, 96 antennas, {n_integrations} integrations", ours_s, "DP3", theirs_s, target=3)
    found = [
        errors(path, scene.gains(FREQUENCY_HZ)) for path in (folder / "ours/gains.h5", folder / "dp3.h5")
    ]
    for name, (mine, peer) in zip(
        ("phase error, degrees", "amplitude error, %"), np.transpose(found), strict=True
    ):
        print(f"  {name:<24} ours {mine:.2f}   DP3 {peer:.2f}   {'met' if mine <= peer else 'MISSED'}")


def sweep(folder: Path, rounds: int) -> None:
    lofarfa.simulate(folder / "acc", format="acc", gain_errors=1, quiet=True)
    (seconds,) = best_times(
        lambda: programs.lofarfa("calibrate", folder / "acc", "--no-plot", output=folder / "table"),
        rounds=rounds,
    )
    assert list(folder.glob("table/CalTable*"))
    verdict = "met" if seconds < 5 else "MISSED"
    print(f"calibrate, one ACC sweep of 96 RCUs: {seconds:.2f} s   target 5 s {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--integrations", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        against_dp3(Path(folder), options.integrations, options.rounds)
        sweep(Path(folder), options.rounds)


if __name__ == "__main__":
    main()
