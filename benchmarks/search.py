"""`lofarfa search` against WSClean's snapshots followed by PySE, and what it finds.

    python -m benchmarks.search [speed_96] [speed_288] [memory] [flares] [quiet] [pulses]

The flares go into the real files in the folder that LOFARFA_DATA names.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import lofarfa as package
from benchmarks.programs import execute, find_peer, lofarfa, peak_memory_mb
from benchmarks.timing import best_times, report
from lofarfa.settings.common import usable_cores
from lofarfa.sky import stations
from lofarfa.sky.simulation import Scene
from tests.transients import scenes

# It prints its CPU time for the images. The first, on which PySE compiles, is done once more before that.
PYSE = """
import sys, time
from sourcefinder.accessors import open as open_image, sourcefinder_image_from_accessor
from sourcefinder.config import Conf, ExportSettings, ImgConf

def find(path):
    image = open_image(path, beam=(float(sys.argv[1]), float(sys.argv[1]), 0))
    sourcefinder_image_from_accessor(image, conf=Conf(ImgConf(), ExportSettings(pandas_df=False))).extract()

find(sys.argv[2])
start = time.process_time()
for path in sys.argv[2:]:
    find(path)
print(time.process_time() - start)
"""
PYSE_IMAGES = 24


def observation(folder, station, seconds):
    simulation = ["--station", station, "--subbands", 1, "--low", 58, "--duration", seconds]
    lofarfa("simulate", *simulation, output=folder / "in")
    return next(folder.glob("in/*.ms"))


def speed(folder, station, seconds, size, beam_deg):
    """The images have about four pixels per beam, as a source finder needs.

    The peers take the same time for each snapshot, so they get a part of them, and that time is scaled.
    WSClean's start-up is counted once, and PySE's not at all. PySE is taken to use all cores perfectly.
    """
    ms, count = observation(folder, station, seconds), max(seconds // 10, 2)
    wsclean = [find_peer("wsclean"), "-size", size, size, "-scale", f"{np.degrees(2 / size)}deg"]

    def images(count):
        execute(
            *wsclean, "-weight", "natural", "-interval", 0, count, "-intervals-out", count, ms, cwd=folder
        )

    (ours_s,) = best_times(lambda: lofarfa("search", ms, output=folder / "out"), rounds=2)
    one_s, some_s = best_times(lambda: images(1), lambda: images(count), rounds=1)
    images_s = one_s + (some_s - one_s) * (seconds - 1) / (count - 1)
    paths = sorted(folder.glob("wsclean-t*-image.fits"))[:PYSE_IMAGES]
    command = [find_peer("tools/bin/python"), "-c", PYSE, str(beam_deg), *paths]
    done = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"NUMBA_NUM_THREADS": "1"}
    )
    pyse_s = float(done.stdout.split()[-1]) / len(paths) * seconds / usable_cores()
    report(f"{seconds} snapshots of {station}", ours_s, "WSClean + PySE", images_s + pyse_s, target=20)
    print(f"  WSClean {images_s:.1f} s at {size}², PySE {pyse_s:.1f} s")


def speed_96(folder):
    speed(folder, "SE607", 2000, 128, 4.5)


def speed_288(folder):
    speed(folder, "AARTFAAC-6", 256, 512, 1.0)


def memory(folder):
    for seconds in (600, 6000):
        ms = observation(folder / str(seconds), "CS002", seconds)
        print(f"{seconds} s of 48 antennas: {peak_memory_mb('search', ms, output=folder / 'out'):.0f} MB")


def flares(folder, runs=4):
    """Two flares in each file of each run, so that they seldom meet."""
    rng, pulls, count, others = np.random.default_rng(0), [], 0, 0
    files = sorted(Path(os.environ["LOFARFA_DATA"]).glob("cs501/2*.dat"))
    (inputs := folder / "in").mkdir()
    for _ in range(runs):
        added = [scenes.add_flares(path, inputs, 2, rng) for path in files]
        package.search(inputs, folder / "out", overwrite=True, plot=False, quiet=True, **scenes.CS501)
        table = scenes.read(folder / "out", "candidates")
        found = [(scenes.matches(table, flare, beam / 3), flare) for own, beam in added for flare in own]
        pulls += [scenes.pulls(rows[0], flare) for rows, flare in found if len(rows)]
        count, others = count + len(found), others + len(table) - sum(len(rows) for rows, _ in found)
    print(f"{len(pulls)} of {count} flares at 10σ found within a third of a beam; {others} other candidates")
    for sigmas in (1, 2):
        print(f"  within {sigmas}σ, east, north and flux: {(np.abs(pulls) < sigmas).mean(axis=0).round(2)}")


def quiet(folder, runs=24, seconds=900, first_seed=0):
    """Raw data without transients, at any field, date, hour, frequency and depth of scintillation."""
    fields = [("CS002", "LBA_OUTER"), ("CS002", "LBA_INNER"), ("RS509", "LBA_OUTER"), ("SE607", "LBA_INNER")]
    count = 0
    for seed in range(first_seed, first_seed + runs):
        rng, (station, antenna_set) = np.random.default_rng(seed), fields[seed % len(fields)]
        scene = Scene(array=stations.station_array(station, antenna_set), gain_spread=1, seed=seed)
        start_s = scenes.START_S + 3600 * rng.integers(365 * 24)
        hz, index = rng.integers(180, 400) * 195312.5, rng.uniform(0.05, 0.5)
        scenes.simulate(folder / "in", scene, [hz], seconds, index=index, start_s=start_s, raw=True)
        options = {"station": station, "antenna_set": antenna_set, "overwrite": True, "plot": False}
        table = package.search(folder / "in", folder / "out", quiet=True, **options).tables["candidates"]
        shutil.rmtree(folder / "in")
        count += len(table)
        for row in table:
            print(f"  seed {seed}, {hz / 1e6:.0f} MHz, scintillation of {index:.0%}: {dict(row)}", flush=True)
    print(f"{count} candidates in {runs * seconds / 3600:g} hours of a sky without transients")


def pulses(folder):
    array, rng = stations.station_array("CS002", "LBA_OUTER"), np.random.default_rng(0)
    sent = [
        scenes.Flare(
            scenes.toward(array, scenes.START_S, 170 + 23 * number, rng.uniform(45, 70)),
            scenes.START_S + rng.uniform(10, 40),
            duration_s,
            260 / np.sqrt(duration_s),
            dm,
            70e6,
        )
        for number, (dm, duration_s) in enumerate(
            zip((10, 20, 35, 50, 65, 80, 100), (1, 2, 1, 4, 1, 2, 1), strict=True)
        )
    ]
    ideal = scenes.simulate(
        folder / "in", Scene(array=array, gain_spread=0.03), np.linspace(50e6, 70e6, 24), 140, sent
    )
    package.search(folder / "in", folder / "out", quiet=True)
    table = scenes.read(folder / "out", "candidates")
    print(f"{len(table)} candidates for {len(sent)} pulses in 24 subbands")
    for flare, snr in zip(sent, ideal, strict=True):
        found = [f"DM {row['dm']:.1f}, SNR {row['snr']:.1f}" for row in scenes.matches(table, flare, 2)]
        print(f"  DM {flare.dm}, {flare.duration_s} s, ideal SNR {snr:.1f}: {'; '.join(found) or 'missed'}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speed_96", "speed_288", "memory", "flares", "quiet", "pulses"):
        with tempfile.TemporaryDirectory() as name:
            globals()[part](Path(name))
            sys.stdout.flush()
