"""What version 0.1.0 wrote, from simulated data, still opens whole. Its files are in the folder 0.1.0."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy.table import Table

import lofarfa
from lofarfa.formats.signatures import read_signatures

STORED = Path(__file__).parent / "0.1.0"
(XST,) = STORED.glob("sweep/*.dat")
(CALTABLE,) = STORED.glob("cal/CalTable*")
QUICK = {"workers": 1, "quiet": True}


def layout(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: found.update(
                {name: (item.dtype.kind, item.ndim)} if hasattr(item, "dtype") else {}
            )
        )
        return found, set(file.attrs), file.attrs.get("format_version")


def applied_corrections(table):
    """(feed, antenna, antenna) c_i c_j*."""
    raw, corrected = (
        next(lofarfa.read(XST, **options)).covariance[0, 0] for options in ({}, {"caltable": table})
    )
    return corrected / raw


def test_a_caltable_applies_as_it_is_stored():
    values = np.frombuffer(CALTABLE.read_bytes().split(b"HeaderStop\n")[1], complex).reshape(512, 96)
    corrections = values[318, lofarfa.station_array("CS002", "LBA_OUTER").rcus.T]
    expected = corrections[:, :, None] * corrections[:, None].conj()
    np.testing.assert_allclose(applied_corrections(CALTABLE), expected, rtol=1e-4)


def test_gains_apply_as_they_are_stored():
    with h5py.File(STORED / "cal/gains.h5") as file:
        subband = np.abs(file["sol000/phase000/freq"][:] - 318 * 195312.5).argmin()
        amplitude, phase = (file[f"sol000/{name}000/val"][0, subband].T for name in ("amplitude", "phase"))
    corrections = np.exp(1j * phase) / amplitude  # the gains are of an MS's DATA, the station's conjugate
    expected = corrections[:, :, None] * corrections[:, None].conj()
    np.testing.assert_allclose(applied_corrections(STORED / "cal/gains.h5"), expected, rtol=1e-4)


@pytest.mark.parametrize("table", [CALTABLE, STORED / "cal/gains.h5"], ids=lambda path: path.suffix)
def test_a_stored_table_serves_as_the_previous_one(table, tmp_path):
    assert not lofarfa.calibrate(XST, tmp_path, caltable=table, **QUICK).failures
    antennas = Table.read(tmp_path / "antennas.ecsv")
    assert set(antennas["status"]) == {"ok"}
    assert set(antennas.colnames) >= set(Table.read(STORED / "cal/antennas.ecsv").colnames)
    assert layout(tmp_path / "gains.h5")[0].items() >= layout(STORED / "cal/gains.h5")[0].items()


def test_a_record_runs_again_and_gives_the_same_sources_in_the_same_files(tmp_path):
    outcome = lofarfa.run(STORED / "sky/run.yaml", tmp_path, **QUICK)
    assert not outcome.failures
    for name in ("fits.ecsv", "sources.ecsv"):
        assert set(Table.read(tmp_path / name).colnames) >= set(Table.read(STORED / "sky" / name).colnames)
    then, now = (Table.read(folder / "sources.ecsv") for folder in (STORED / "sky", tmp_path))
    for row in then[np.isin(then["source"], ["Cas A", "Cyg A"])]:
        (same,) = now[(now["source"] == row["source"]) & (now["polarisation"] == row["polarisation"])]
        assert abs(same["dec"] - row["dec"]) < 0.05
    (datasets, attributes, version), stored = (
        layout(tmp_path / "factors.h5"),
        layout(STORED / "sky/factors.h5"),
    )
    assert datasets.items() >= stored[0].items() and attributes >= stored[1] and version == stored[2] == 1


def test_a_folder_of_results_is_replaced_with_overwrite(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    lofarfa.run(tmp_path / "sky", overwrite=True, **QUICK)
    assert (tmp_path / "sky/before.fits").exists()


def test_signatures_open_whole_and_subtract_takes_them(tmp_path):
    path = STORED / "sig/signatures.h5"
    signatures = read_signatures(path)
    with h5py.File(path) as file:
        for name in ("mixing", "kurtoses", "errors"):
            np.testing.assert_array_equal(getattr(signatures, name), file[name])
    assert signatures.reliable
    lofarfa.simulate(tmp_path / "in", subbands=1, low=60, high=60, duration=2, **QUICK)
    assert not lofarfa.subtract(tmp_path / "in", tmp_path / "out", signatures=path, **QUICK).failures
