"""Damaged and incomplete data through the command line, and how much of them is read."""

from dataclasses import replace

import numpy as np
import pytest

import lofarfa
from lofarfa.cli import main
from lofarfa.formats.inputs import open_input
from lofarfa.formats.ms.rows import MSChunk
from lofarfa.formats.ms.tables import open_table
from lofarfa.formats.ms.writer import write_ms
from lofarfa.settings.common import InputSettings
from lofarfa.sky import catalogue
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import concatenate
from tests.rfi.scenes import (
    ARRAY,
    HZ,
    QUICK,
    START_S,
    TIMES_S,
    clean,
    flare,
    left_db,
    observe,
    second,
    transmitter,
)


def subtract(folder, block, flagged_products=(False,) * 4):
    """The cleaned block."""
    write_ms(folder / "in.ms", [block], START_S)
    with open_table(folder / "in.ms", write=True) as ms:
        ms.putcol("FLAG", ms.getcol("FLAG") | np.array(flagged_products))
    assert (
        main(["subtract", str(folder / "in.ms"), "-o", str(folder / "out"), "--workers=1", "--no-plot"]) == 0
    )
    (cleaned,) = lofarfa.read(folder / "out/in.ms", cross_hands=True)
    return cleaned


@pytest.mark.parametrize(("flags", "hand"), [((1, 1, 1, 0), 1), ((0, 1, 1, 1), 0)], ids=["X", "Y"])
def test_either_feed_alone_is_cleaned(tmp_path, flags, hand):
    dirty, truth = observe(transmitter(power=0.3)), observe()
    cleaned = subtract(tmp_path, dirty, np.array(flags, bool))
    assert left_db(cleaned, dirty, truth, np.s_[:, :, hand]) < -20


@pytest.mark.parametrize("n_channels", [1, 6])
def test_a_corrupt_visibility_costs_itself_alone(tmp_path, n_channels):
    channels = {"frequencies_hz": HZ + 30e3 * np.arange(n_channels), "width_hz": 30e3}
    dirty, truth = observe(transmitter(span_s=second(4)), **channels), observe(**channels)
    dirty.covariance[4, -1, 0, [3, 20], [20, 3]] += 1000 * dirty.covariance[0, 0, 0, 0, 0].real
    write_ms(tmp_path / "in.ms", [dirty], START_S)
    assert main(["subtract", str(tmp_path / "in.ms"), "-o", str(tmp_path / "out"), "--workers=1"]) == 0
    (chunk,) = open_input(tmp_path / "out/in.ms", InputSettings())
    cleaned = chunk.read(cross_hands=True, channels=True)
    lost = [[4, n_channels - 1, 0, 3, 20], [4, n_channels - 1, 0, 20, 3]]
    assert np.argwhere(np.isnan(cleaned.covariance)).tolist() == lost
    assert left_db(cleaned, dirty, truth, np.s_[4, :, 1:]) < -25


@pytest.mark.parametrize("jump", [-1, 3, 300])
def test_an_input_whose_gain_jumps_costs_itself_alone(tmp_path, jump):
    gains = np.ones((8, 1, 2, 48), complex)
    gains[4, 0, 1, 7] = jump
    block = observe()
    lost = np.isnan(subtract(tmp_path, replace(block.corrected(gains), calibrated=True)).covariance)
    gains[4, 0, 1, 7] = np.nan
    np.testing.assert_array_equal(lost, np.isnan(block.corrected(gains).covariance))


def test_snapshots_that_are_hours_apart_share_no_reference(tmp_path):
    times_s = START_S + 7200 * np.arange(4)
    dirty, truth = (observe(*own, times_s=times_s) for own in ([transmitter(power=0.3)], []))
    write_ms(tmp_path / "in.ms", [dirty], START_S)
    lofarfa.subtract(tmp_path / "in.ms", tmp_path / "out", plot=False, **QUICK)
    cleaned = concatenate(list(lofarfa.read(tmp_path / "out/in.ms", cross_hands=True)))
    assert left_db(cleaned, dirty, truth) < -22


def test_each_integration_is_read_once(tmp_path, monkeypatch):
    times_s, counts = START_S + 0.5 + np.arange(30), []
    for hz in (56e6, 58e6, HZ, 62e6):
        block = observe(flare(200, 25, 5, span_s=second(12)), frequencies_hz=hz, times_s=times_s)
        write_ms(tmp_path / f"{hz:.0f}.ms", [block], START_S)

    def counted(chunk, open_rows=MSChunk._open_rows):
        counts.append(len(chunk))
        return open_rows(chunk)

    monkeypatch.setattr(MSChunk, "_open_rows", counted)
    lofarfa.subtract(sorted(tmp_path.glob("*.ms")), tmp_path / "out", plot=False, **QUICK)
    assert sum(counts) == 120


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(16))
def test_any_gaps_and_options_give_a_finite_change(seed):
    random = np.random.default_rng(seed)
    n_times, n_channels, n_antennas = (random.choice(sizes) for sizes in ([1, 2, 5], [1, 2, 6], [5, 14, 48]))
    array = AntennaArray("part", ARRAY.antenna_names[:n_antennas], ARRAY.itrf_m[:n_antennas])
    burst = transmitter(
        power=10 ** random.uniform(-2, 3), span_s=second(random.integers(2), 1 + 9 * (seed % 2))
    )
    axes = {"times_s": TIMES_S[:n_times], "frequencies_hz": HZ + 3e4 * np.arange(n_channels), "width_hz": 3e4}
    block = observe(burst, array=array, diffuse=False, **axes)
    block = replace(block, channels_per_subband=random.choice([n_channels, max(1, n_channels // 2)]))
    for axis in random.choice(4, 2):  # a time, a channel, a product or an antenna is lost
        lost = np.isin(np.arange(block.covariance.shape[axis]), random.integers(8, size=2))
        if axis == 2:
            lost[2:] = lost[:2].any() or lost[2]
        np.moveaxis(block.covariance, axis, 0)[lost] = np.nan
        block.covariance[..., lost if axis == 3 else []] = np.nan
    if random.random() < 0.3:
        block.covariance[..., np.eye(n_antennas, dtype=bool)] = np.nan
    block = replace(block, n_samples=block.n_samples * np.isfinite(block.covariance).any(axis=(2, 3, 4)))
    options = [{}, {"bursts": True}, {"project": True}, {"remove": catalogue.SOURCES[:1]}, {"average_s": 2}]
    cleaned, found = clean(block, **options[seed % len(options)])
    assert np.isfinite(found.change.left).all() and np.isfinite(found.change.right).all()
    assert found.change.has_flags.any() or (np.isnan(cleaned.covariance) == np.isnan(block.covariance)).all()
