"""The remaining functions and verbs, small and large, on inputs that nothing was tuned to."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from casacore.tables import table
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

import lofarfa
from benchmarks import programs
from benchmarks.timing import Afresh, best_times, report
from lofarfa.sky import catalogue, frames, stations
from lofarfa.sky.simulation import Scene

TIME_S = frames.parse_time("2023-03-05T06:00:00")
FREQUENCY_HZ = 71e6
QUICK_VERBS = ("image", "calibrate", "subtract", "locate", "convert")


def functions(array, count):
    positions = array.enu_m[:count]
    block = Scene(array=array).observe(TIME_S, FREQUENCY_HZ)
    covariance = block.covariance[0, 0, 0, :count, :count]
    mask = lofarfa.baseline_mask(positions, FREQUENCY_HZ)
    fit = partial(lofarfa.fit_factors, covariance, mask=mask, n_samples=block.n_samples[0, 0])
    known = {
        source.name: array.icrs_to_enu(TIME_S) @ source.direction(TIME_S) for source in catalogue.SOURCES
    }
    name = partial(lofarfa.name_factors, fit().loadings, positions, FREQUENCY_HZ, known)
    mask_s, distances_s, fit_s, name_s, eigh_s = best_times(
        partial(lofarfa.baseline_mask, positions, FREQUENCY_HZ),
        lambda: cdist(positions, positions) < 17,
        fit,
        name,
        partial(np.linalg.eigh, covariance),
    )
    report(f"baseline_mask, {count} antennas", mask_s, "cdist", distances_s)
    report(f"fit_factors, {count} antennas, chose {fit().n_factors}", fit_s, "eigh", eigh_s, target=0.2)
    report(f"name_factors, {count} antennas", name_s, "eigh", eigh_s)


def stack():
    array = lofarfa.station_array("DE605", "LBA_INNER")
    covariances = Scene(array=array).observe(TIME_S + np.arange(200), FREQUENCY_HZ).covariance[:, 0, :2]
    fit = partial(lofarfa.fit_factors, covariances, mask=lofarfa.baseline_mask(array.enu_m, FREQUENCY_HZ))
    all_s, one_s = best_times(fit, partial(fit, workers=1), rounds=2)
    report("fit_factors, a stack of 400 on all cores", all_s, "one core", one_s)


def files(folder, channels, duration, target=None):
    case, station = f"{channels} channels, {duration} s", ["--station", "RS208", "--duration", duration]
    simulate = partial(programs.lofarfa, "simulate", *station, "--subbands", 1, "--channels", channels)
    (simulate_s,) = best_times(partial(simulate, output=folder / "in"), rounds=1)
    ms = folder / "in" / "SB000.ms"

    def columns():
        with table(str(ms), ack=False) as rows:
            for name in ("TIME", "ANTENNA1", "ANTENNA2", "UVW", "DATA", "FLAG", "WEIGHT"):
                rows.getcol(name)

    read_s, info_s, columns_s = best_times(
        lambda: list(lofarfa.read(ms, average=10)), partial(lofarfa.info, ms), columns, rounds=3
    )
    report(f"read, {case}", read_s, "getcol", columns_s)
    report(f"info, {case}", info_s, "getcol", columns_s)
    copy = [
        programs.find_peer("dp3/bin/DP3.py"),
        f"msin={ms}",
        f"msout={folder}/copy.ms",
        "msout.overwrite=true",
        "steps=[]",
    ]
    (recipe := folder / "recipe.yaml").write_text("stages: [calibrate, subtract, image]")

    def run(verb):
        inputs = [recipe, ms] if verb == "run" else [ms]
        programs.lofarfa(verb, *inputs, "--no-plot", output=folder / verb)

    copying = partial(programs.execute, *copy)
    for verbs, own_target in ((QUICK_VERBS, target), (("map", "search", "run"), None)):
        jobs = (Afresh(partial(run, verb), folder / verb) for verb in verbs)
        copy_s, *ours_s = best_times(
            Afresh(copying, folder / "copy.ms"), *jobs, rounds=3 if own_target else 1
        )
        for verb, seconds in zip(verbs, ours_s, strict=True):
            report(f"{verb} --no-plot, {case}", seconds, "DP3's copy", copy_s, target=own_target)
    # DP3 deletes its old copy first, while ours stays until the new one is whole.
    for verb in ("subtract", "convert") if target else ():
        copy_s, seconds = best_times(copying, partial(run, verb), rounds=3)
        report(f"{verb} --no-plot, both overwriting", seconds, "DP3's copy", copy_s)
    report(f"simulate, {case}", simulate_s, "DP3's copy", copy_s)


def without_visibilities(folder):
    """The verbs that read no MS, against the start of Python with NumPy."""
    programs.lofarfa("simulate", "--voltages", output=folder / "voltages")
    jobs = {
        "unmix --no-plot": partial(
            programs.lofarfa, "unmix", folder / "voltages", "--no-plot", output=folder / "a"
        ),
        "demo": partial(programs.lofarfa, "demo", output=folder / "b"),
    }
    start = partial(programs.execute, sys.executable, "-c", "import numpy")
    start_s, *ours_s = best_times(start, *jobs.values(), rounds=2)
    for name, seconds in zip(jobs, ours_s, strict=True):
        report(name, seconds, "import numpy", start_s)


if __name__ == "__main__":
    with threadpool_limits(1):
        for array, count in (
            (lofarfa.station_array("RS208", "LBA_OUTER"), 31),
            (stations.superterp_array(3), 130),
            (stations.superterp_array(12), 576),
        ):
            functions(array, count)
        stack()
    # On many channels, none of the quick verbs is to be slower than a copy.
    for case in ((3, 7), (3, 900), (256, 40, 1), (1024, 12)):
        with tempfile.TemporaryDirectory() as name:
            files(Path(name), *case)
    with tempfile.TemporaryDirectory() as name:
        without_visibilities(Path(name))
