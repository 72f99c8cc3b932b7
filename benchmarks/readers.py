"""`lofarfa.read` and `info` on every format, small and large, against loading the file's bytes."""

import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from astropy.io import fits
from threadpoolctl import threadpool_limits

import lofarfa
from benchmarks.timing import best_times, report
from lofarfa.formats.ms.writer import write_ms
from lofarfa.formats.uv import offline
from lofarfa.sky import frames
from lofarfa.sky.simulation import Scene

START_S = frames.parse_time("2023-03-05T06:00:00")
SITE = "52.9N,6.9E"


def matrices(n_times, n_inputs):
    """Hermitian, and all alike: a reader does not care."""
    samples = np.random.default_rng(0).standard_normal((n_inputs, 8)).view(complex)
    one = samples @ samples.conj().T + 200 * np.eye(n_inputs)
    return np.broadcast_to((one + one.conj().T) / 2, (n_times, n_inputs, n_inputs))


def positions_m(count):
    return np.random.default_rng(0).uniform(-2, 2, (count, 3)) * [count**0.5, count**0.5, 0]


def station_files(folder, n_times):
    matrices(n_times, 192).tofile(path := folder / "20230305_060000_xst.dat")
    yield "XST, 96 antennas", path, {"station": "SE607", "subband": 300}
    if n_times > 100:
        matrices(512, 96).tofile(path := folder / "20230305_060000_acc_512x96x96.dat")
        yield "ACC, 48 antennas", path, {"station": "CS002", "antenna_set": "LBA_OUTER", "mode": 3}
    with h5py.File(path := folder / "xst.h5", "w") as file:
        file.attrs.update(station_name="CS002", antenna_field="LBA")
        for time, matrix in enumerate(matrices(n_times, 192)):
            file[f"XST_{frames.iso_time(START_S + time)}_SB300"] = np.tril(matrix).astype(np.complex64)
    yield "LOFAR2, 96 antennas", path, {}


def ska_low(folder, n_times):
    np.savetxt(table := folder / "antennas.txt", positions_m(256), header="E N U", comments="")
    (first, second), one = (
        np.triu_indices(256),
        matrices(1, 512).reshape(256, 2, 256, 2).transpose(0, 2, 3, 1),
    )
    with h5py.File(path := folder / "correlation_burst.hdf5", "w") as file:
        values = one[first, second].reshape(1, -1, 4).astype(np.complex64)
        file["correlation_matrix/data"] = np.broadcast_to(values, (n_times, *values.shape))
        file["sample_timestamps/data"] = 1.7e9 + np.arange(n_times)[:, None]
        file.create_dataset("root", [1], "f2").attrs.update(channel_id=100, tsamp=1.0)
    yield "SKA-Low, 256 antennas", path, {"positions": table, "site": SITE}


def nenufar(folder, n_times):
    if (real := Path(os.environ.get("LOFARFA_DATA", ""), "other", "nenufar_XST.fits")).is_file():
        with fits.open(real) as file:
            file["XST"].data = rows = file["XST"].data[np.zeros(n_times, int)]
            rows["jd"] += np.arange(n_times) * float(file[0].header["DT"]) / 86400
            file.writeto(path := folder / "XST.fits")
        yield "NenuFAR, 16 subbands", path, {}


def row_formats(folder, n_times):
    from astropy.coordinates import EarthLocation
    from pyuvdata import UVData

    scene = Scene(array=lofarfa.station_array("RS208", "LBA_OUTER"), diffuse=False)
    write_ms(
        ms := folder / "a.ms",
        [scene.observe(START_S + np.arange(n_times), 6e7 + 1e4 * np.arange(8))],
        START_S,
    )
    yield "MS, 48 antennas, 8 channels", ms, {}
    EarthLocation.get_site_names = list  # pyuvdata would download them
    with offline():
        uv = UVData.from_file(str(ms), file_type="ms", run_check=False, ignore_single_chan=False)
        uv.write_uvfits(str(folder / "a.uvfits"), run_check=False)
        uv.write_uvh5(str(folder / "a.uvh5"), run_check=False)
    yield "UVFITS, the same", folder / "a.uvfits", {}
    yield "uvh5, the same", folder / "a.uvh5", {}


def arrays(folder, n_times, count):
    stored, options = matrices(n_times, 2 * count).astype(np.complex64), {"site": SITE, "frequency": "60"}
    np.savetxt(table := folder / f"{count}.txt", positions_m(count), header="E N U", comments="")
    np.save(path := folder / f"20230305_060000_{count}.npy", stored)
    yield f".npy, {count} antennas", path, options | {"positions": table}
    observation = lofarfa.Observation(stored, positions_m(count), SITE, START_S + np.arange(n_times), 60e6)
    yield f"Observation, {count} antennas", observation, {}
    write_ms(ms := folder / f"{count}.ms", lofarfa.read(observation, cross_hands=True), START_S)
    yield f"MS, {count} antennas", ms, {}


def inputs(folder: Path, n_times: int) -> Iterator[tuple[str, object, dict]]:
    yield from station_files(folder, n_times)
    yield from ska_low(folder, -(-n_times // 4))
    yield from nenufar(folder, n_times)
    yield from row_formats(folder, n_times)
    yield from arrays(folder, n_times, 100)
    if n_times > 100:
        yield from arrays(folder, 2, 2048)


def load(source):
    if isinstance(source, lofarfa.Observation):
        return source.covariance.copy()
    return [np.fromfile(file, np.uint8) for file in (source.glob("table.*") if source.is_dir() else [source])]


def read(source, options):
    return list(lofarfa.read(source, average=10, cross_hands=True, **options))


if __name__ == "__main__":
    for n_times in map(int, sys.argv[1:] or (2, 200)):
        with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
            for case, source, options in inputs(Path(name), n_times):
                jobs = partial(read, source, options), partial(lofarfa.info, source, **options)
                read_s, info_s, load_s = best_times(*jobs, partial(load, source), rounds=3)
                report(f"read, {case}, {n_times} s", read_s, "its bytes", load_s)
                report(f"info, {case}, {n_times} s", info_s, "its bytes", load_s)
