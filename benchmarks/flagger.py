"""`lofarfa subtract` against DP3's AOFlagger step on 64 channels, both writing a copy: speed, loss and error.

The steady transmitter fills a quarter of the channels all the time. The bursty one fills all channels in one
second of ten. The error is that of a dirty image of all unflagged data, against the same data without RFI.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import lofarfa
from benchmarks import programs
from benchmarks.timing import Afresh, best_times, report
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import frames
from lofarfa.sky.imager import sky_image
from lofarfa.sky.simulation import Emitter, Scene

START_S = frames.parse_time("2020-11-11T20:00:00")
WIDTH_HZ = 195312.5 / 64
FREQUENCIES_HZ = 58e6 + WIDTH_HZ * np.arange(64)
CASES = ((("CS002", "LBA_OUTER"), 160), (("SE607", "LBA_INNER"), 50))  # fields, and their integrations


def transmitters(count: int) -> dict[str, tuple[Emitter, ...]]:
    mast = Emitter(power=0.3, direction_enu=frames.enu_direction(135, 1), jones=(1, -0.7))
    return {
        "none": (),
        "steady": (replace(mast, band_hz=tuple(FREQUENCIES_HZ[[20, 36]] - 1)),),
        "bursty": tuple(replace(mast, span_s=(START_S + t, START_S + t + 1)) for t in range(4, count, 10)),
    }


def simulate(folder: Path, field: tuple[str, str], count: int) -> Scene:
    """An uncalibrated MS for each of the `transmitters`, with the same noise."""
    scene = Scene(array=lofarfa.station_array(*field), gain_spread=1)
    for name, emitters in transmitters(count).items():
        own = replace(scene, emitters=emitters)
        times_s = np.array_split(START_S + 0.5 + np.arange(count), count // 5)
        blocks = (own.observe(part, FREQUENCIES_HZ, channel_width_hz=WIDTH_HZ) for part in times_s)
        write_ms(folder / f"{name}.ms", blocks, START_S + count / 2)
    return scene


def image_and_share(ms: Path, scene: Scene) -> tuple[np.ndarray, float]:
    """The Stokes I image through the true gains, and the share of the samples that are in it."""
    total, counts = 0, 0
    for block in lofarfa.read(ms):
        values = block.corrected(1 / scene.gains(FREQUENCIES_HZ.mean())).covariance
        weights = np.where(np.isfinite(values), block.weights, 0)
        total += (np.nan_to_num(values) * weights).sum(axis=(0, 1, 2))
        counts += weights.sum(axis=(0, 1, 2))
    mean = total / np.where(counts > 0, counts, np.nan)
    return sky_image(mean, scene.array.enu_m, FREQUENCIES_HZ.mean(), 256), float(np.triu(counts, 1).sum())


def compare(folder: Path, field: tuple[str, str], count: int) -> None:
    dp3, scene = programs.find_peer("dp3/bin/DP3.py"), simulate(folder, field, count)
    (strategy,) = Path(dp3).parents[1].rglob("lofar-default.lua")
    truth, whole = image_and_share(folder / "none.ms", scene)
    for name in transmitters(count):
        ms = folder / f"{name}.ms"
        options = f"msin={ms} msout=dp3.ms steps=[aoflagger] aoflagger.strategy={strategy}"
        ours = partial(programs.lofarfa, "subtract", ms, "--no-plot", output=folder / "ours")
        theirs = partial(programs.execute, dp3, *options.split(), cwd=folder)
        ours_s, theirs_s = best_times(
            Afresh(ours, folder / "ours"), Afresh(theirs, folder / "dp3.ms"), rounds=3
        )
        report(
            f"{len(scene.array)} antennas, {count} s, RFI: {name}", ours_s, "AOFlagger", theirs_s, target=3
        )
        for who, result in (
            ("input", ms),
            ("ours", folder / "ours" / ms.name),
            ("AOFlagger", folder / "dp3.ms"),
        ):
            image, share = image_and_share(result, scene)
            error = np.nanmax(np.abs(image - truth)) / np.nanmax(truth)
            print(f"  {who:10} data kept {share / whole:7.2%}   largest error {error:8.2%} of the sky's peak")


if __name__ == "__main__":
    for field, count in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), field, count)
