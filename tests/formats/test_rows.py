"""The quick ways through an MS give what the plain ones do: columns as files, spectra, and rows to rows."""

import numpy as np
import pytest

import lofarfa
from lofarfa.formats.ingest import ingest, ingest_spectra
from lofarfa.formats.inputs import open_input
from lofarfa.formats.ms.columns import Columns, plain_columns
from lofarfa.formats.ms.tables import open_table
from lofarfa.formats.ms.writer import tiled_column
from lofarfa.settings.common import InputSettings
from tests.formats.cases import assert_same, build_ms, edit_table, products
from tests.formats.test_ms import CHANNELS_HZ, channels, shuffled, swapped

tables = pytest.importorskip("casacore.tables")
N_ROWS = 50


def tiled_table(path, values, kind, tile):
    column, manager = tiled_column("A", values.flat[0].item(), kind, values.shape[1:])
    manager["SPEC"]["DEFAULTTILESHAPE"] = np.array(tile, np.int32)
    with tables.table(
        str(path), tables.maketabdesc(column), N_ROWS, dminfo={"*1": manager}, ack=False
    ) as table:
        table.putcol("A", values)
    return path


@pytest.mark.parametrize("kind", ["complex", "float", "boolean"])
@pytest.mark.parametrize("tile", [(3, 5, 8), (3, 5, 7), (3, 2, 8), (1, 5, 16), (3, 5, 64)])
def test_columns_read_and_write_what_casacore_does(tmp_path, kind, tile):
    noise = np.random.default_rng(0).normal(size=(N_ROWS, 5, 6)).astype(np.float32)
    values = {"complex": noise.view(np.complex64), "float": noise[..., :3], "boolean": noise[..., :3] > 0}[
        kind
    ]
    path, some = tiled_table(tmp_path / "t", values, kind, tile), slice(1, 3)
    with open_table(path) as table, Columns(table, plain_columns(table)) as columns:
        assert bool(plain_columns(table)) == (tile[:2] == (3, 5) and (kind != "boolean" or tile[2] != 7))
        for start, count in ((0, N_ROWS), (3, 1), (7, 30), (49, 1)):
            np.testing.assert_array_equal(columns.get("A", start, count), values[start:][:count])
            np.testing.assert_array_equal(columns.get("A", start, count, some), values[start:][:count, some])
    with open_table(path, write=True) as table, Columns(table, plain_columns(table), write=True) as columns:
        columns.put("A", 5, values[20:30])
        columns.put("A", 15, values[40:, some], some)
    values[5:15], values[15:25, some] = values[20:30].copy(), values[40:, some].copy()
    with open_table(path) as table:
        np.testing.assert_array_equal(table.getcol("A"), values)


def test_what_this_process_has_not_yet_flushed_is_read(tmp_path):
    path = tiled_table(tmp_path / "t", np.zeros((N_ROWS, 5, 3), np.float32), "float", (3, 5, 8))
    with edit_table(path) as own:
        own.putcell("A", 1, np.ones((5, 3), np.float32))
        with open_table(path) as table, Columns(table, plain_columns(table)) as columns:
            assert columns.get("A", 1, 1).all()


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


@pytest.mark.parametrize("order", [range(N_ROWS), range(N_ROWS)[::-1], range(1, N_ROWS)])
def test_a_column_of_free_shape_is_plain_only_if_it_was_filled_in_order(tmp_path, order):
    column = tables.makearrcoldesc("A", 0.0, 1, valuetype="float", datamanagergroup="Free")
    manager = {"TYPE": "TiledShapeStMan", "NAME": "Free", "SPEC": {"DEFAULTTILESHAPE": np.int32([2, 8])}}
    managers = {"*1": manager | {"COLUMNS": ["A"]}}
    with tables.table(
        str(tmp_path / "t"), tables.maketabdesc(column), N_ROWS, dminfo=managers, ack=False
    ) as table:
        for row in order:
            table.putcell("A", row, np.float32([row, -row]))
    with open_table(tmp_path / "t") as table, Columns(table, plain_columns(table)) as columns:
        assert bool(plain_columns(table)) == (order == range(N_ROWS))
        np.testing.assert_array_equal(columns.get("A", 3, 2), [[3, -3], [4, -4]])
