"""LOFAR2 statistics, as lofar-stingray's own code writes them."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy.table import Table

import lofarfa
from lofarfa.formats.inputs import data_in
from lofarfa.sky import catalogue, frames, stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.simulation import Scene
from tests.formats.cases import START_S, hermitian, products, read

WIDTH_HZ = 195312.5
LBA_M = stations._database().antenna_etrs("CS002LBA")
HBA1_M = stations._database().antenna_etrs("CS002HBA1")
TRUTH = hermitian(2, 2, 192)
WIRING = np.random.default_rng(0).permutation(24)
DIPOLES = np.arange(24) % 16


def sky():
    """Cas A alone, over receiver noise."""
    array = AntennaArray("", ("",) * 96, LBA_M)
    vector = frames.steering(array.icrs_m(START_S + 1), 300 * WIDTH_HZ, catalogue.directions(START_S)[:1])
    return np.kron(vector @ vector.conj().T + 10 * np.eye(96), np.eye(2)) + 1e-4 * TRUTH[0, 0]


@pytest.fixture(scope="module")
def folder(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lofar2")

    def job(name, field, metadata, matrices, first_input=0):
        entries = []
        for (time, subband), matrix in matrices.items():
            np.save(file := folder / f"{name}{time}{subband}.npy", matrix)
            stamp = frames.to_datetime(START_S + 2 * time).isoformat()
            entries.append({"file": str(file), "timestamp": stamp, "subband": subband})
        path = str(folder / f"{name}.h5")
        return {
            "path": path,
            "field": field,
            "metadata": metadata,
            "matrices": entries,
            "first_input": first_input,
        }

    low = {
        "stat/afl/lba": {
            "Antenna_Names_R": [f"L{number}" for number in range(96)],
            "Antenna_Usage_Mask_R": [number != 5 for number in range(96)],
            "Antenna_Reference_ITRF_R": LBA_M.tolist(),
        },
        "stat/sdp/lba": {"subband_frequency_R": [(np.arange(512) * WIDTH_HZ).tolist()]},
    }
    high = {
        "stat/afh/hba1": {
            "Antenna_Reference_ITRF_R": HBA1_M.tolist(),
            "Antenna_to_SDP_Mapping_R": np.transpose(np.divmod(WIRING, 6)).tolist(),
            "Frequency_Band_RW": [["HBA_210_250"] * 2] * 24,
            "HBAT_PWR_on_R": np.eye(16, dtype=bool)[DIPOLES].repeat(2, axis=1).tolist(),
        },
        "stat/sdpfirmware/hba1": {"first_signal_input_index_R": 48},
        "stat/tilebeam/hba1": {"Tracking_enabled_R": False},
    }
    jobs = [
        job("low", "lba", low, {(t, sb): TRUTH[t, k] for t in (0, 1) for k, sb in enumerate((300, 99))}),
        job("bare", "lba", {}, {(0, 300): sky()}),
        job("high", "hba1", high, {(0, 128): TRUTH[0, 0, :48, :48]}, 48),
        job("high_bare", "hba0", {}, {(0, 128): TRUTH[0, 0, :48, :48]}),
    ]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    peer("tools/bin/python", Path(__file__).with_name("stingray_writer.py"), folder / "jobs.json")
    return folder


def test_subbands_times_and_unused_antennas(folder):
    with h5py.File(folder / "low.h5") as file:
        assert not next(iter(file.values()))[:12, 12:].any()
    blocks = list(lofarfa.read(folder / "low.h5", cross_hands=True))
    assert [block.frequencies_hz[0] for block in blocks] == [99 * WIDTH_HZ, 300 * WIDTH_HZ]
    for block, truth in zip(blocks, (TRUTH[:, 1], TRUTH[:, 0]), strict=True):
        expected = products(truth)
        expected[..., 5, :] = expected[..., 5] = np.nan
        np.testing.assert_allclose(block.covariance[:, 0], expected, rtol=1e-6)
        np.testing.assert_array_equal(block.times_s - START_S, [1, 3])
        np.testing.assert_array_equal(block.array.itrf_m, LBA_M)
        assert block.left_out == ("L5 X", "L5 Y")
    assert read(folder / "low.h5", subband=99, average=4).n_samples == 4 * WIDTH_HZ


def test_a_file_without_metadata_shows_its_source(folder, tmp_path):
    block = read(folder / "bare.h5")
    assert block.frequencies_hz[0] == 300 * WIDTH_HZ
    np.testing.assert_array_equal(block.array.itrf_m, LBA_M)
    lofarfa.image(folder / "bare.h5", tmp_path / "out", size=32, calibrate=False, factors=1, workers=1)
    sources = Table.read(tmp_path / "out" / "sources.ecsv")
    assert set(sources["source"][np.ma.filled(sources["power"], 0) > 0]) == {"Cas A"}


def test_high_band_wiring_band_and_dipoles(folder):
    block = read(folder / "high.h5")
    assert block.frequencies_hz[0] == 225e6
    expected = products(TRUTH[0, 0])[:, WIRING][:, :, WIRING]
    np.testing.assert_allclose(block.covariance[0, 0], expected, rtol=1e-6)
    dipoles_m = stations._database().hba_dipole_etrs("CS002HBA1")[16 * np.arange(24) + DIPOLES]
    np.testing.assert_allclose(block.array.itrf_m, dipoles_m, rtol=0, atol=1e-3)
    bare = read(folder / "high_bare.h5", mode=6, dipoles="tiles")
    assert bare.frequencies_hz[0] == 180e6
    np.testing.assert_array_equal(bare.array.itrf_m, stations._database().antenna_etrs("CS002HBA0"))


def test_refusals(folder, tmp_path, refusal):
    def line(path, *options):
        return refusal("image", path, "--workers=1", *options)

    assert "give --mode" in line(folder / "high_bare.h5")
    assert "give --dipoles" in line(folder / "high_bare.h5", "--mode=5")
    assert "from station CS002" in line(folder / "low.h5", "--station=cs003")
    assert "no data lie within --subband" in line(folder / "low.h5", "--subband=7")
    (tmp_path / "xst.h5").write_bytes((folder / "low.h5").read_bytes()[:100_000])
    assert "copy it again" in line(tmp_path / "xst.h5")


def test_folders_pass_over_other_files(folder, tmp_path):
    wanted = shutil.copy(folder / "low.h5", tmp_path / "L1.HDF5")
    with h5py.File(tmp_path / "gains.h5", "w") as file:
        file["SST_2020-11-11T17:00:00.000"] = np.ones(3)
    for name in ("notes.h5", "image.fits", "CalTable_xst.dat", "._1_xst.dat", "1_sst.dat"):
        (tmp_path / name).write_text("other")
    assert data_in(tmp_path) == [wanted]


def test_a_copy_keeps_the_layout_and_loses_the_source(folder, tmp_path):
    lofarfa.subtract(folder / "bare.h5", tmp_path, remove=["Cas A"], plot=False, workers=1)
    before, after = (read(place / "bare.h5").covariance[0, 0, 0] for place in (folder, tmp_path))
    assert np.abs(np.triu(after, 1)).max() < 0.05 * np.abs(np.triu(before, 1)).max()
    with h5py.File(tmp_path / "bare.h5") as file:
        assert not next(iter(file.values()))[:12, 12:].any()


def test_no_caltable_is_made_even_after_conversion(peer, tmp_path):
    pytest.importorskip("casacore")
    scene, entries = Scene(array=stations.station_array("SE607", "LBA_INNER")), []
    for subband in range(250, 350, 20):
        xx, yy, xy, yx = scene.observe(START_S + 0.5, subband * WIDTH_HZ).covariance[0, 0]
        matrix = np.array([[xx, xy], [yx, yy]]).transpose(2, 0, 3, 1).reshape(192, 192)
        np.save(file := tmp_path / f"{subband}.npy", matrix)
        entries.append(
            {"file": str(file), "timestamp": frames.to_datetime(START_S).isoformat(), "subband": subband}
        )
    metadata = {"stat/afl/lba": {"Antenna_Reference_ITRF_R": scene.array.itrf_m.tolist()}}
    job = {"path": str(path := tmp_path / "a.h5"), "field": "lba", "metadata": metadata, "matrices": entries}
    (tmp_path / "jobs.json").write_text(json.dumps([job | {"first_input": 0}]))
    peer("tools/bin/python", Path(__file__).with_name("stingray_writer.py"), tmp_path / "jobs.json")
    with h5py.File(path, "r+") as file:
        file.attrs["station_name"] = "SE607"
    lofarfa.convert(path, tmp_path / "sets", workers=1)
    for source in (path, tmp_path / "sets"):
        outcome = lofarfa.calibrate(source, tmp_path / f"{source.stem}_gains", plot=False, workers=1)
        assert not list(outcome.output.glob("CalTable*"))
        assert "LOFAR2 stations take another kind" in " ".join(outcome.notes)
