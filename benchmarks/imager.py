"""`sky_image` against ducc0's w-gridder: one core, an accuracy of 1e-4, real layouts at 58 MHz."""

from functools import partial

import numpy as np
from ducc0.wgridder import vis2dirty
from threadpoolctl import threadpool_limits

import lofarfa
from benchmarks.timing import best_times, report
from lofarfa.sky import frames, stations
from lofarfa.sky.imager import baseline_uvw, baseline_values, direct_sum
from lofarfa.sky.simulation import Scene

FREQUENCY_HZ = 58e6


def compare(array, size):
    block = Scene(array=array).observe(frames.parse_time("2020-11-11T17:00:00"), FREQUENCY_HZ)
    covariance = block.covariance[0, 0, 0]
    np.fill_diagonal(covariance, 0)
    ours = partial(lofarfa.sky_image, covariance, array.enu_m, FREQUENCY_HZ, size)

    # ducc0 gets its visibilities ready-made and in single precision, which is its faster path.
    uvw = baseline_uvw(array.enu_m, FREQUENCY_HZ)
    values = baseline_values(covariance) * np.exp(-2j * np.pi * uvw[2]) / uvw.shape[1]
    peer = partial(
        vis2dirty,
        uvw=np.ascontiguousarray(uvw.T * [1, -1, 1]),
        freq=np.array([frames.SPEED_OF_LIGHT]),
        vis=values.astype(np.complex64)[:, None],
        npix_x=size,
        npix_y=size,
        pixsize_x=2 / size,
        pixsize_y=2 / size,
        epsilon=1e-4,
        do_wgridding=True,
        divide_by_n=False,
        nthreads=1,
    )
    rows, columns = np.random.default_rng(0).integers(size, size=(2, 2000))
    directions = lofarfa.pixel_directions(size)[rows, columns]
    exact = direct_sum(covariance, array.enu_m, FREQUENCY_HZ, directions) / (2 * uvw.shape[1])
    errors = [
        np.nanmax(np.abs(image[rows, columns] - exact)) / np.nanmax(ours()) for image in (ours(), peer().T)
    ]
    ours_s, peer_s = best_times(ours, peer, rounds=40 if size < 500 else 10)
    case = f"{array.name} {len(array)} at {size}², errors {errors[0]:.0e} and {errors[1]:.0e}"
    report(case, ours_s, "ducc0", peer_s, target=2)


if __name__ == "__main__":
    with threadpool_limits(1):
        for station in ("SE607", "IE613", "DE603"):  # DE603 is the most tilted
            compare(stations.station_array(station, "LBA_INNER"), 132)
        compare(stations.station_array("CS501", "LBA_OUTER"), 132)
        compare(stations.superterp_array(6), 1024)
        compare(stations.superterp_array(12), 2048)
