"""Corrupt samples and inputs that deliver only noise must not reach the gains."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table

import lofarfa
from lofarfa.calibration.blocks import solve
from lofarfa.calibration.examined import Examination
from lofarfa.calibration.records import usable_gains
from lofarfa.calibration.self_calibration import self_calibrate
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky.averaging import average
from lofarfa.sky.simulation import Scene
from tests.calibration.results import OUTER, START_S, faults_by_rcu, h5parm_gains, phase_errors_deg

SCENE = Scene(array=OUTER, gain_spread=1, seed=2)


def with_wild_samples(matrices, sigma, most, seed=0):
    """1% of (..., n, n) Hermitian matrices, raised by 30 to `most` times the noise. Also their number."""
    random = np.random.default_rng(seed)
    chosen = np.triu(random.random(matrices.shape) < 0.01)
    sizes = random.uniform(np.log(30), np.log(most), matrices.shape)
    wild = chosen * sigma * np.exp(sizes + 2j * np.pi * random.random(matrices.shape))
    return matrices + wild + wild.conj().mT, chosen.sum()


@pytest.mark.parametrize("most", [31, 1e30])
@pytest.mark.parametrize(("name", "n_slots"), [("cs501/*sb330*", 10), ("rs509/*xst.dat", 1)])
def test_one_percent_of_wild_samples_leaves_real_phases_as_they_were(real, tmp_path, name, n_slots, most):
    path, station = real(name), name[:5].upper()
    options = {"station": station, "plot": False} | (
        {"antenna_set": "LBA_SPARSE_EVEN"} if n_slots == 1 else {}
    )
    matrices = np.fromfile(path, complex).reshape(n_slots, 96, 96)
    spoilt, count = with_wild_samples(matrices, np.median(matrices[0].diagonal().real) / 195312.5**0.5, most)
    spoilt.tofile(tmp_path / path.name)
    lofarfa.calibrate(path, tmp_path / "clean", **options)
    lofarfa.calibrate(tmp_path / path.name, tmp_path / "wild", **options)
    moves_deg = phase_errors_deg(*(h5parm_gains(tmp_path / folder) for folder in ("wild", "clean")))
    assert np.sqrt(np.nanmean(moves_deg**2)) < 0.5
    assert faults_by_rcu(tmp_path / "wild") == faults_by_rcu(tmp_path / "clean")
    # Half of them are in the cross hands, and some of the rest under the mask.
    assert 0.3 * count < Table.read(tmp_path / "wild/fits.ecsv")["outliers"].sum() < 0.7 * count


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("rs509/*xst.dat", {"station": "RS509", "antenna_set": "LBA_SPARSE_EVEN"}),
        ("se607/*xst.dat", {"station": "SE607", "subband": 307}),
        *((f"cs501/*sb{subband}*", {"station": "CS501"}) for subband in (290, 330)),
        *((f"ie613/*{epoch}*", {"station": "IE613"}) for epoch in ("111255", "143525", "025755")),
    ],
)
def test_one_slot_does_not_jump_when_samples_are_lost(real, pattern, options):
    """Each has a factor near its threshold. Noise that is lost moves a gain by a tenth of its error."""
    block = next(lofarfa.read(real(pattern), **options)).at([0])
    sigma = np.nanmedian(block.covariance[0, 0, 0].diagonal().real) / np.sqrt(block.n_samples.item())
    clean, moves_deg = solve(average(block, None)).records, []
    for seed, most in enumerate(3 * [31, 1e30]):
        spoilt = replace(block, covariance=with_wild_samples(block.covariance, sigma, most, seed)[0])
        moves_deg.append(phase_errors_deg(*map(usable_gains, (solve(average(spoilt, None)).records, clean))))
    assert np.sqrt(np.nanmean(np.square(moves_deg))) < 0.5
    assert np.sqrt(np.nanmean(np.square(moves_deg), axis=(1, 2, 3, 4))).max() < 0.8


def test_antennas_that_deliver_only_noise_get_no_weight(tmp_path):
    block, noisy = SCENE.observe(START_S + np.arange(4), 60e6), np.arange(48) % 6 == 1
    noise = replace(SCENE, sources=(), diffuse=False, seed=3).observe(block.times_s, 60e6).covariance
    block = replace(block, covariance=np.where(noisy | noisy[:, None], noise, block.covariance))
    write_ms(tmp_path / "a.ms", [block], START_S)
    lofarfa.calibrate(tmp_path / "a.ms", tmp_path / "out", average=1, plot=False, workers=1)
    assert (np.isnan(h5parm_gains(tmp_path / "out")) == noisy).all()
    assert faults_by_rcu(tmp_path / "out") == dict.fromkeys(OUTER.rcus[noisy].ravel().tolist(), "dead")
    calibrated = self_calibrate([block.parallel_hands()], Examination(np.empty((0, 2))))[0].block.covariance
    assert (np.isnan(calibrated).all(axis=-1) == noisy).all()
