"""Reading what `calibrate` writes, by other means than lofarfa's own, and making its inputs."""

import h5py
import numpy as np
from astropy.table import Table

from lofarfa.formats.caltable import CalTable, write_caltable
from lofarfa.formats.xst import write_station_file
from lofarfa.sky import frames, stations
from tests.calibration.faults import with_faults

START_S = frames.parse_time("2020-11-11T17:00:00")
OUTER = stations.station_array("CS002", "LBA_OUTER")


def phase_errors_deg(gains, truth):
    """Absolute phase differences along the last axis, without the phase that they share."""
    ratios = np.sign(gains * np.conj(truth))
    return np.degrees(np.abs(np.angle(ratios * np.nansum(ratios, axis=-1, keepdims=True).conj())))


def h5parm_gains(folder):
    """(time, frequency, feed, antenna) gains of station files or of LOFAR's MSs, in our sign."""
    with h5py.File(folder / "gains.h5") as file:
        amplitude, phase = (file[f"sol000/{kind}000"] for kind in ("amplitude", "phase"))
        gains = amplitude["val"][()] * np.exp(-1j * phase["val"][()])
        return np.where(phase["weight"][()] > 0, gains, np.nan).swapaxes(-1, -2)


def h5parm_errors(folder):
    """(time, frequency, feed, antenna) in degrees."""
    with h5py.File(folder / "gains.h5") as file:
        return np.degrees(file["sol000/error000/val"][()]).swapaxes(-1, -2)


def table_gains(path, array):
    """(subband, feed, antenna)."""
    count = 512 * array.rcus.size * 16
    content = path.read_bytes()
    start = content.index(b"HeaderStop\n") + 11 if content.startswith(b"HeaderStart") else 0
    return 1 / np.frombuffer(content[start : start + count], "<c16").reshape(512, -1)[:, array.rcus.T]


def faults_by_rcu(folder):
    return {
        int(row["rcu"]): row["status"]
        for row in Table.read(folder / "antennas.ecsv")
        if row["status"] != "ok"
    }


def observe(folder, scene, subbands, faults=(), slots=1, start_s=START_S):
    """XST files of the subbands, one after another."""
    folder.mkdir(exist_ok=True)
    for number, subband in enumerate(subbands):
        first_s = start_s + number * slots
        block = scene.observe(first_s + 0.5 + np.arange(slots), stations.subband_frequency_hz(subband, 3))
        name = f"{frames.to_datetime(first_s):%Y%m%d_%H%M%S} {scene.array.label} sb{subband}_xst.dat"
        write_station_file(folder / name.replace(" ", "_"), [with_faults(block, faults)])
    return folder


def true_gains(scene):
    """(subband, feed, antenna)."""
    return np.array([scene.gains(hz) for hz in stations.subband_frequency_hz(np.arange(512), 3)])


def true_table(path, scene, **header):
    corrections = np.empty((512, scene.array.rcus.size), complex)
    corrections[:, scene.array.rcus.T] = 1 / true_gains(scene)
    write_caltable(path, CalTable(corrections, header))
    return path
