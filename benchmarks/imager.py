"""`sky_image` against ducc0's w-gridder, at an accuracy of 1e-4, with both on one thread and on all."""

import itertools
import os
from functools import partial

import numpy as np
from ducc0.wgridder import vis2dirty
from threadpoolctl import threadpool_limits

import lofarfa
from benchmarks.timing import best_times, report
from lofarfa.settings.common import usable_cores
from lofarfa.sky import frames, stations
from lofarfa.sky.imager import baseline_uvw, baseline_values, direct_sum
from lofarfa.sky.simulation import Scene


def compare(array, size, frequency_hz=58e6, count=1):
    times_s = frames.parse_time("2020-11-11T17:00:00") + np.arange(count)
    covariance = Scene(array=array).observe(times_s, frequency_hz).covariance[:, 0, 0] * (
        1 - np.eye(len(array))
    )
    ours = partial(lofarfa.sky_image, covariance, array.enu_m, frequency_hz, size)
    offsets_hz = itertools.count(1)

    # ducc0 gets its visibilities ready-made and in single precision, which is its faster path.
    uvw = baseline_uvw(array.enu_m, frequency_hz)
    values = baseline_values(covariance) * np.exp(-2j * np.pi * uvw[2]) / uvw.shape[1]
    visibilities = values.astype(np.complex64)[..., None]
    gridder = partial(
        vis2dirty,
        uvw=np.ascontiguousarray(uvw.T * [1, -1, 1]),
        freq=np.array([frames.SPEED_OF_LIGHT]),
        npix_x=size,
        npix_y=size,
        pixsize_x=2 / size,
        pixsize_y=2 / size,
        epsilon=1e-4,
        do_wgridding=True,
        divide_by_n=False,
    )

    def anew():  # `sky_image` keeps its plans for the last few layouts and frequencies
        return lofarfa.sky_image(covariance, array.enu_m, frequency_hz + next(offsets_hz), size)

    def peer(threads):
        return [gridder(vis=one, nthreads=threads).T for one in visibilities]

    rows, columns = np.random.default_rng(0).integers(size, size=(2, 2000))
    directions = lofarfa.pixel_directions(size)[rows, columns]
    with threadpool_limits(1):
        exact = direct_sum(covariance[0], array.enu_m, frequency_hz, directions) / (2 * uvw.shape[1])
        images = ours()[0], peer(1)[0]
    errors = [np.nanmax(np.abs(image[rows, columns] - exact)) / np.nanmax(images[0]) for image in images]
    print(
        f"{array.name}, {len(array)} antennas, {frequency_hz / 1e6:g} MHz, {count} at {size}²: "
        f"errors {errors[0]:.0e} and {errors[1]:.0e}"
    )
    for threads in sorted({1, usable_cores()}):
        in_turns = partial(best_times, rounds=40 if count * size < 500 else 5)
        with threadpool_limits(threads):
            same_s, anew_s = (in_turns(job, partial(peer, threads)) for job in (ours, anew))
        report(f"    threads: {threads}", same_s[0], "ducc0", same_s[1], target=2)
        report("        at a new frequency in every call", anew_s[0], "ducc0", anew_s[1])


if __name__ == "__main__":
    os.environ.pop("OPENBLAS_NUM_THREADS", None)  # it would hold `sky_image` to one thread
    for station in ("SE607", "IE613", "DE603"):  # DE603 is the most tilted
        compare(stations.station_array(station, "LBA_INNER"), 132)
    compare(stations.station_array("CS501", "LBA_OUTER"), 132)
    compare(stations.superterp_array(6), 1024)
    compare(stations.superterp_array(12), 2048)

    compare(stations.station_array("DE603", "LBA_INNER"), 132, count=50)
    compare(stations.station_array("UK608", "LBA_INNER"), 300, 77e6)
    compare(stations.station_array("RS307", "LBA_OUTER"), 64, 35e6)
    compare(stations.superterp_array(6), 400, 70e6)
    compare(stations.superterp_array(12), 1000, 41e6)
