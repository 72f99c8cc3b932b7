"""Covariances with known values, and files that hold them. Nothing here uses lofarfa's writers."""

import numpy as np
import pytest

import lofarfa
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.stations import station_array

START_S = frames.parse_time("2020-11-11T17:00:00")
NAME = "20201111_170000"
SMALL = AntennaArray("tiny", tuple("abcdef"), station_array("CS002", "LBA_OUTER").itrf_m[::8])
PRODUCTS = ("XX", "YY", "XY", "YX")
_CODES = {"I": 1, "Q": 2, "RR": 5, "RL": 6, "LR": 7, "LL": 8, "XX": 9, "XY": 10, "YX": 11, "YY": 12}


def hermitian(*shape, seed=0):
    """Random (..., n, n) covariances, every element different."""
    samples = np.random.default_rng(seed).standard_normal((*shape, 16)).view(complex)
    matrices = samples @ samples.conj().swapaxes(-1, -2) + 20 * np.eye(shape[-1])
    return (matrices + matrices.conj().swapaxes(-1, -2)) / 2


def products(matrices, names=PRODUCTS):
    """(..., product, antenna, antenna) of (..., input, input) matrices with X on the even inputs."""
    return np.stack([matrices[..., int(n[0] in "YL") :: 2, int(n[-1] in "YL") :: 2] for n in names], axis=-3)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.nanmax(np.abs(expected)))


def read(path, **options):
    """The one block of an input, with its cross hands."""
    (block,) = lofarfa.read(path, cross_hands=True, **options)
    return block


def brightness(block, directions, product=0):
    """The first integration's power toward ICRS directions, by a direct sum over normalised baselines."""
    covariance = np.nan_to_num(block.covariance[0, 0, product])
    np.fill_diagonal(covariance, 0)
    covariance = np.exp(1j * np.angle(covariance)) * (covariance != 0)
    vectors = block.steering(0, 0, directions)
    return (vectors.conj() * (covariance @ vectors)).sum(axis=0).real / np.count_nonzero(covariance)


def source_direction(block, name):
    return catalogue.directions(block.times_s[0])[[s.name for s in catalogue.SOURCES].index(name)]


def peak_offset_deg(block, name, product=0, reach=0.1):
    """How far from a source the brightest point near it is, and that point's brightness."""
    centre = source_direction(block, name)
    offsets = np.mgrid[-reach:reach:41j, -reach:reach:41j].reshape(2, -1).T
    directions = np.column_stack([offsets, np.sqrt(1 - (offsets**2).sum(axis=1))]) @ frames.tangent_axes(
        centre
    )
    image = brightness(block, directions, product)
    return float(frames.separation_deg(directions[image.argmax()], centre)), image.max()


def edit_table(ms, subtable=""):
    return pytest.importorskip("casacore.tables").table(str(ms / subtable), readonly=False, ack=False)


def put(table, **columns):
    table.addrows(len(next(iter(columns.values()))) - table.nrows())
    for name, values in columns.items():
        for row, value in enumerate(values):
            table.putcell(name, row, value)


def _fields(frame, array, times_s):
    """Each time's field number and ICRS centre, and each field's angles in degrees."""
    zeniths = array.icrs_to_enu(times_s)[:, 2]
    same, each = np.zeros(len(times_s), int), np.arange(len(times_s))
    if frame in ("AZEL", "AZELGEO"):
        return same, frames.enu_direction(40, 60) @ array.icrs_to_enu(times_s), [(40, 60)]
    if frame == "per time":
        return each, zeniths, np.transpose(frames.ra_dec(zeniths))
    if frame == "per row":
        centres = np.where(each[:, None] % 2, zeniths, frames.direction(350, 58))
        return each % 2, centres, [(350, 58), (0, 90)]
    if frame == "SUN":
        return same, frames.sun_direction(times_s), [(0, 0)]
    return same, np.tile(frames.direction(350, 58), (len(times_s), 1)), [(-10, 58)]


def build_ms(ms, windows_hz=([60e6],), *, sign=-1, order="XX XY YX YY", frame="J2000", **options):
    """Write an MS of three times, and return each window's (time, channel, input, input) truth.

    `rows` maps the (row, 4) window, time and two antennas to those that are to be written. `describe` lists
    the window of each data description. `blank` is an empty ANTENNA row. A `tracking` array stays phased.
    """
    tables = pytest.importorskip("casacore.tables")
    array, names = options.get("array", SMALL), order.split()
    times_s, count = START_S + 2 * np.arange(3) + 1, len(array)
    truths = [hermitian(3, len(hz), 2 * count, seed=k) for k, hz in enumerate(windows_hz)]
    pairs = np.transpose(np.triu_indices(count))
    rows = np.array([(w, t, *pair) for t in range(3) for w in range(len(truths)) for pair in pairs])
    window, time, first, second = options.get("rows", np.asarray)(rows).T
    field, centres, angles_deg = _fields(frame, array, times_s)
    positions_m = array.icrs_m(times_s) @ frames.tangent_axes(centres).swapaxes(1, 2)
    uvw_m = sign * (positions_m[time, first] - positions_m[time, second])
    stored = [products(truth if sign > 0 else truth.conj(), names) for truth in truths]
    data = []
    for w, t, i, j, w_m in zip(window, time, first, second, uvw_m[:, 2], strict=True):
        turns = w_m * np.array(windows_hz[w]) / frames.SPEED_OF_LIGHT * ("tracking" not in options)
        data.append(stored[w][t, :, :, i, j] * np.exp(-2j * np.pi * turns)[:, None])

    describe = list(options.get("describe", range(len(truths))))
    blank = options.get("blank", count)
    columns = [tables.makearrcoldesc("DATA", 0j, ndim=2, valuetype="complex")]
    with tables.default_ms(str(ms), tables.maketabdesc(columns)) as table:
        put(table, DATA=data, FLAG=[np.zeros(cell.shape, bool) for cell in data])
        for name, values in {
            "TIME": times_s[time],
            "INTERVAL": np.full(len(time), 2.0),
            "ANTENNA1": first + (first >= blank),
            "ANTENNA2": second + (second >= blank),
            "FIELD_ID": field[time],
            "DATA_DESC_ID": np.array([describe.index(w) for w in window]),
            "UVW": uvw_m,
            "WEIGHT": np.ones((len(time), len(names))),
        }.items():
            table.putcol(name, values)
    with edit_table(ms, "ANTENNA") as table:
        put(
            table,
            NAME=np.insert(array.antenna_names, blank, "").tolist(),
            POSITION=np.insert(array.itrf_m, blank, 0, axis=0),
            DISH_DIAMETER=[options.get("tracking", 1.0)] * (count + 1),
        )
    with edit_table(ms, "FIELD") as table:
        put(table, PHASE_DIR=np.radians(angles_deg)[:, None])
        measure = {"Ref": "J2000" if frame == "per time" else frame}
        if frame == "per row":
            table.addcols(tables.makescacoldesc("PhaseDir_Ref", 0))
            put(table, PhaseDir_Ref=[0, 12])
            codes = {"TabRefTypes": ["J2000", "AZELGEO"], "TabRefCodes": np.array([0, 12], np.uint32)}
            measure = {"VarRefCol": "PhaseDir_Ref"} | codes
        table.putcolkeyword("PHASE_DIR", "MEASINFO", {"type": "direction"} | measure)
    with edit_table(ms, "SPECTRAL_WINDOW") as table:
        widths = [np.full(len(hz), 5e4 if hz[-1] >= hz[0] else -5e4) for hz in windows_hz]
        put(table, CHAN_FREQ=[np.array(hz, float) for hz in windows_hz], CHAN_WIDTH=widths)
    with edit_table(ms, "POLARIZATION") as table:
        put(table, CORR_TYPE=[np.array([1]), np.array([_CODES[name] for name in names])])
    with edit_table(ms, "DATA_DESCRIPTION") as table:
        put(table, SPECTRAL_WINDOW_ID=describe, POLARIZATION_ID=[1] * len(describe))
    return truths
