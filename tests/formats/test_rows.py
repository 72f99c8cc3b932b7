"""Rows that stay rows, as spectra and in `convert`, hold what the matrices do."""

import numpy as np
import pytest

import lofarfa
from lofarfa.formats.ingest import ingest, ingest_spectra, without_dead_inputs
from lofarfa.formats.inputs import open_input
from lofarfa.settings.common import InputSettings
from lofarfa.sky.averaging import average_times
from lofarfa.sky.outliers import without_outliers
from tests.formats.cases import assert_same, build_ms, edit_table, products
from tests.formats.test_ms import CHANNELS_HZ, channels, shuffled, swapped


def alike_in_each_time(change):
    def arrange(rows):
        first = change(rows[rows[:, 1] == 0])
        return np.concatenate([first + np.array([0, time, 0, 0]) for time in range(3)])

    return arrange


@pytest.fixture(
    params=[
        {"sign": 1},
        {"rows": alike_in_each_time(lambda rows: shuffled(swapped(rows))), "order": "YX YY XY XX"},
        {"rows": alike_in_each_time(lambda rows: np.delete(rows, 2, axis=0)), "tracking": 25.0},
        {"rows": shuffled},
        {"order": "XX YY"},
    ],
    ids=["plain", "swapped", "thinned", "shuffled", "parallel"],
)
def flawed(tmp_path, request):
    """With some flags, unequal weights, and a dead X input on antenna 1."""
    build_ms(ms := tmp_path / "a.ms", [CHANNELS_HZ], **request.param)
    names, random = request.param.get("order", "XX XY YX YY").split(), np.random.default_rng(1)
    with edit_table(ms) as table:
        data = table.getcol("DATA")
        for side, column in enumerate(("ANTENNA1", "ANTENNA2")):
            is_x = np.array([name[side] == "X" for name in names])
            data *= np.where((table.getcol(column) == 1)[:, None, None] & is_x, 1e-2, 1)
        is_cross = table.getcol("ANTENNA1") != table.getcol("ANTENNA2")
        table.putcol("DATA", data)
        table.putcol("FLAG", (random.random(data.shape) < 0.05) & is_cross[:, None, None])
        table.putcol("WEIGHT", random.uniform(1, 2, data.shape[::2]))
    return ms


@pytest.mark.parametrize("conjugate", [False, True])
def test_spectra_hold_the_channels(flawed, conjugate):
    (chunk,) = open_input(flawed, InputSettings(conjugate=conjugate))
    block, expected = ingest_spectra(chunk), chunk.read(cross_hands=True, channels=True).covariance
    assert block.left_out == ("b X",)
    if block.spectra:
        assert_same(block.covariance, ingest(chunk, cross_hands=True).covariance)
        matrices = block.spectra.matrices(*np.indices(expected.shape[:2]).reshape(2, -1))
        assert_same(matrices.reshape(expected.shape), expected.conj() if conjugate else expected)


@pytest.mark.parametrize("conjugate", [False, True])
def test_convert_writes_the_ingested_matrices(flawed, tmp_path, conjugate):
    (chunk,) = open_input(flawed, InputSettings(conjugate=conjugate))
    expected = ingest(chunk, cross_hands=True, channels=True).covariance
    assert np.isnan(expected[:, :, 0, 1]).all()
    expected[..., 4, :] = expected[..., 4] = np.nan
    written = lofarfa.convert(flawed, tmp_path / "out", conjugate=conjugate, exclude="e", workers=1).files[0]
    assert_same(channels(written)[0].covariance, expected)


def test_convert_keeps_a_clean_ms(tmp_path):
    (truth,) = build_ms(tmp_path / "a.ms", [CHANNELS_HZ])
    written = lofarfa.convert(tmp_path / "a.ms", tmp_path / "out", workers=1).files[0]
    assert_same(channels(written)[0].covariance, products(truth))


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_rows_are_screened_and_averaged_as_their_matrices_are(flawed, is_corrupt):
    if is_corrupt:
        with edit_table(flawed) as table:
            row = int(np.flatnonzero(table.getcol("ANTENNA1") + table.getcol("ANTENNA2") == 7)[0])
            table.putcell("DATA", row, 1e9 * table.getcell("DATA", row))
    (chunk,) = open_input(flawed, InputSettings())
    expected = average_times(without_outliers(chunk.read(cross_hands=True)), np.array([0, 3]))
    block = ingest(chunk, 6, cross_hands=True, screen=True)
    assert (block.outliers == expected.outliers).all() and block.outliers.any() == is_corrupt
    assert_same(block.covariance, without_dead_inputs(expected).covariance)
    assert_same(block.weights, expected.weights)
