from dataclasses import asdict

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lofarfa.cumulant import foobi, mixing_error, quadricovariance
from lofarfa.errors import InputError
from lofarfa.formats.signatures import Signatures, read_signatures, write_signatures
from lofarfa.formats.voltages import open_voltages, write_voltages
from lofarfa.sky.voltages import WAVEFORMS, simulate_voltages
from tests.cumulant import cases

IQ = np.random.default_rng(0).integers(-100, 100, (6, 400, 2), dtype=np.int8)
SAMPLES = IQ[..., 0] + 1j * IQ[..., 1]
COVARIANCE = np.cov(SAMPLES)


def save(path, array):
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        with h5py.File(path, "w") as file:
            file["run/beam"] = array
            file["run/time"] = np.arange(400)
    return path


def read(path, dataset=None):
    with open_voltages(path, dataset) as voltages:
        return np.hstack([voltages[:, :150], voltages[:, 150:]])


@settings(max_examples=60)
@given(
    st.sampled_from(
        [
            SAMPLES,
            SAMPLES.astype(">c8")[None],
            SAMPLES.reshape(3, 2, 400),
            IQ,
            IQ.astype(">i2"),
            IQ.astype("f4")[:, None],
            IQ.view([("I", "i1"), ("Q", "i1")]),
            IQ.astype("i2").view([("real", "i2"), ("imag", "i2")]),
            IQ[..., ::-1].astype("i2").view([("im", "i2"), ("re", "i2")]),
        ]
    ),
    st.sampled_from(["v.npy", "v.h5"]),
    st.data(),
)
def test_any_layout_reads_the_same(tmp_path_factory, array, name, data):
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    np.testing.assert_array_equal(read(save(tmp_path_factory.mktemp("v") / name, array)), SAMPLES)


def test_polarisation_comes_before_iq_and_real_stays_real(tmp_path):
    by_time = IQ.reshape(3, 2, 400, 2).transpose(2, 0, 1, 3)
    np.testing.assert_array_equal(read(save(tmp_path / "a.npy", by_time)), SAMPLES)
    real = read(save(tmp_path / "b.npy", IQ[:2, :, 0].T))
    assert real.dtype == float
    np.testing.assert_array_equal(real, IQ[:2, :, 0])


def test_lost_packets_are_not_taken_for_a_pulsed_source(tmp_path):
    truth = cases.scene(8, 10, 3, seed=0, n_samples=40_000)
    truth.samples[:, 5000:15_000] = 0
    with open_voltages(save(tmp_path / "v.npy", truth.samples.T)) as voltages:
        result = foobi(voltages)
    assert result.reliable
    assert mixing_error(truth.mixing, result.mixing) < 0.03


def test_hdf5_describes_itself(tmp_path):
    write_voltages(tmp_path / "v.h5", SAMPLES, frequency_hz=6e7, positions_m=np.eye(6, 3), station=b"SE607")
    with open_voltages(tmp_path / "v.h5") as voltages:
        assert (voltages.frequency_hz, voltages.station, voltages.shape) == (6e7, "SE607", (6, 400))
        np.testing.assert_array_equal(voltages.positions_m, np.eye(6, 3))


def test_one_of_several_datasets_must_be_named(tmp_path):
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file["x"], file["y"] = SAMPLES, 2 * SAMPLES
    with pytest.raises(InputError, match=r"--dataset from: x, y"):
        read(tmp_path / "v.h5")
    np.testing.assert_array_equal(read(tmp_path / "v.h5", "y"), 2 * SAMPLES)


@pytest.mark.parametrize("name", ["v.npy", "v.h5"])
@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (COVARIANCE, "visibilities"),
        (np.tile(COVARIANCE, (300, 2, 1, 1)), "visibilities"),
        (np.tile(COVARIANCE[..., None], 300), "visibilities"),
        (np.tile(COVARIANCE.ravel(), (300, 1)), "visibilities"),
        (SAMPLES[0], "shape"),
        (SAMPLES[:, :0], "shape"),
        (SAMPLES.reshape(6, 4, 100), "one channel"),
        (SAMPLES[:, :8], "which axis is time"),
        (SAMPLES.real > 0, "not samples"),
        (IQ.view([("x", "i1"), ("y", "i1")]), "not I and Q"),
    ],
)
def test_other_arrays_are_named(tmp_path, name, array, cause):
    with pytest.raises(InputError, match=cause):
        read(save(tmp_path / name, array), "run/beam")


def test_other_files_are_named(tmp_path):
    (tmp_path / "a.ms").mkdir()
    (tmp_path / "a.ms" / "table.dat").touch()
    (tmp_path / "20170621_072634_sb350_xst.dat").touch()
    for name in ("a.ms", "20170621_072634_sb350_xst.dat", "."):
        with pytest.raises(InputError, match="holds visibilities"):
            read(tmp_path / name)
    for path in (save(tmp_path / "v.npy", SAMPLES), save(tmp_path / "v.h5", SAMPLES)):
        for length in (3000, 20, 0):
            path.write_bytes(path.read_bytes()[:length])
            with pytest.raises(InputError, match="not a whole"):
                read(path)
    with pytest.raises(InputError, match="does not exist"):
        read(tmp_path / "missing.npy")


@pytest.mark.parametrize("known", [{}, {"frequency_hz": 6e7, "positions_m": np.eye(3), "station": "SE607"}])
def test_signatures_round_trip(tmp_path, known):
    written = Signatures(SAMPLES[:, :2], np.array([1.0, -1]), np.array([0.1, 0.3]), ("one", "two ±"), **known)
    write_signatures(tmp_path / "s.h5", written)
    np.testing.assert_equal(asdict(read_signatures(tmp_path / "s.h5")), asdict(written))
    for other in ("v.h5", "v.npy"):
        with pytest.raises(InputError, match="lofarfa unmix"):
            read_signatures(save(tmp_path / other, SAMPLES))


@pytest.mark.parametrize(("kind", "kurtosis"), [("qam4", -1), ("qam16", -0.68), ("fm", -1), ("pulsed", 3)])
def test_simulated_waveforms(kind, kurtosis):
    cumulant = quadricovariance(WAVEFORMS[kind](np.random.default_rng(0), 200_000)[None])
    assert cumulant.covariance.item() == pytest.approx(1, rel=0.03)
    assert cumulant.matrix.item() == pytest.approx(kurtosis, rel=0.03)


def test_simulated_powers_and_phase():
    """The antenna a quarter wavelength nearer the source leads by 90°."""
    positions_m = [[0, 0, 0], [0.25, 0, 0]]
    truth = simulate_voltages(
        positions_m, 299_792_458, kinds=["fm"], power_db=20, spread_db=0, directions=[[1, 0, 0]]
    )
    covariance = np.cov(truth.samples / truth.gains[:, None])
    np.testing.assert_allclose(covariance.diagonal(), 100 + 2 + 1, rtol=0.005)
    assert covariance[1, 0] == pytest.approx(100j, abs=2.5)
