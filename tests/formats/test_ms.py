"""Every way in which MSs differ must give the same covariances."""

import hashlib
import shutil

import numpy as np
import pytest

import lofarfa
from lofarfa.formats.caltable import CalTable, write_caltable
from lofarfa.formats.inputs import open_input
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames
from tests.formats.cases import (
    SMALL,
    START_S,
    assert_same,
    brightness,
    build_ms,
    edit_table,
    peak_offset_deg,
    products,
    put,
    read,
    source_direction,
)

tables = pytest.importorskip("casacore.tables")
CHANNELS_HZ = 60e6 + 5e4 * np.arange(4)


def channels(ms, **options):
    chunks = open_input(ms, InputSettings(**options))
    return [chunk.read(cross_hands=True, channels=True) for chunk in chunks]


def shuffled(rows):
    return np.random.default_rng(0).permutation(rows)


def shuffled_within_times(rows):
    rows = shuffled(rows)
    return rows[np.argsort(rows[:, 1], kind="stable")]


def swapped(rows):
    rows[::2, 2:] = rows[::2, :1:-1]
    return rows


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "plain.ms"
    return path, products(build_ms(path, [CHANNELS_HZ])[0])


@pytest.fixture
def ms(plain, tmp_path):
    return shutil.copytree(plain[0], tmp_path / "copy.ms")


@pytest.mark.parametrize(
    "options",
    [
        {"sign": 1},
        {"sign": -1},
        {"rows": shuffled},
        {"rows": shuffled_within_times},
        {"rows": swapped, "sign": 1},
        {"rows": lambda rows: shuffled(swapped(rows)), "blank": 2},
        {"order": "XX YY XY YX"},
        {"order": "YX YY XY XX", "sign": 1},
        *({"frame": frame} for frame in ("ICRS", "AZELGEO", "SUN", "per time", "per row")),
    ],
    ids=lambda options: " ".join(str(getattr(value, "__name__", value)) for value in options.values()),
)
def test_layouts_give_the_same_covariance(tmp_path, options):
    (truth,) = build_ms(tmp_path / "a.ms", [CHANNELS_HZ], **options)
    (block,) = channels(tmp_path / "a.ms")
    assert_same(block.covariance, products(truth))
    assert block.array.antenna_names == SMALL.antenna_names
    np.testing.assert_array_equal(block.times_s, START_S + np.array([1, 3, 5]))
    np.testing.assert_allclose(block.n_samples, 2 * 5e4)
    (chunk,) = open_input(tmp_path / "a.ms", InputSettings())
    assert_same(chunk.cut(1, 3).read(channels=True).covariance, products(truth)[1:, :, :2])


@pytest.mark.parametrize(
    ("order", "kept"),
    [("XX YY", "XX YY"), ("XX", "XX"), ("YY", "YY"), ("I Q", "I"), ("RR RL LR LL", "RR LL RL LR")],
)
def test_other_products(tmp_path, order, kept):
    (truth,) = build_ms(tmp_path / "a.ms", order=order)
    block = read(tmp_path / "a.ms")
    assert block.polarisations == tuple(kept.split())
    assert_same(block.covariance, products(truth, kept.split()))


def test_windows_go_by_their_data_description_and_may_descend(tmp_path):
    windows_hz = [CHANNELS_HZ, [40e6], CHANNELS_HZ[:0:-1] + 1e7]
    truths = build_ms(tmp_path / "a.ms", windows_hz, describe=[2, 0, 1], rows=shuffled)
    blocks = {block.frequencies_hz[0]: block for block in channels(tmp_path / "a.ms")}
    assert len(blocks) == 3
    for frequencies_hz, truth in zip(windows_hz, truths, strict=True):
        block = blocks[frequencies_hz[0]]
        np.testing.assert_array_equal(block.frequencies_hz, frequencies_hz)
        assert block.channel_width_hz == 5e4
        assert_same(block.covariance, products(truth))


def test_missing_rows_and_antennas(tmp_path):
    def thinned(rows):
        _, time, first, second = rows.T
        return rows[(first != second) & (second != 5) & ~((time == 1) & (first == 0) & (second == 2))]

    (truth,) = build_ms(tmp_path / "a.ms", rows=thinned)
    expected = products(truth)[..., :5, :5]
    expected[..., range(5), range(5)] = expected[1, ..., [0, 2], [2, 0]] = np.nan
    assert_same(read(tmp_path / "a.ms").covariance, expected)


def test_dishes_stay_phased_with_a_chunk_per_field(tmp_path):
    (truth,) = build_ms(tmp_path / "a.ms", frame="per time", tracking=25.0)
    blocks = channels(tmp_path / "a.ms")
    assert_same(np.concatenate([block.covariance for block in blocks]), products(truth))
    for block in blocks:
        np.testing.assert_allclose(block.phase_centre, SMALL.icrs_to_enu(block.times_s[0])[2], atol=1e-12)


@pytest.mark.parametrize(
    ("column", "value"), [("FLAG", True), ("DATA", np.nan), ("DATA", np.inf), ("WEIGHT_SPECTRUM", 0)]
)
def test_a_bad_sample_is_missing(ms, plain, column, value):
    with edit_table(ms) as table:
        table.addcols(tables.makearrcoldesc("WEIGHT_SPECTRUM", 0.0, ndim=2, valuetype="float"))
        table.putcol("WEIGHT_SPECTRUM", np.ones((table.nrows(), 4, 4)))
        cell = table.getcell(column, 2)  # antennas 0 and 2
        cell[3, 1] = value  # XY
        table.putcell(column, 2, cell)
    expected = plain[1].copy()
    expected[0, 3, 2, 0, 2] = expected[0, 3, 3, 2, 0] = np.nan
    assert_same(channels(ms)[0].covariance, expected)


def test_row_flags_and_weights_with_an_empty_weight_spectrum(ms, plain):
    with edit_table(ms) as table:
        table.addcols(tables.makearrcoldesc("WEIGHT_SPECTRUM", 0.0, ndim=2, valuetype="float"))
        table.putcell("FLAG_ROW", 1, True)
        table.putcell("WEIGHT", 2, np.array([1.0, 1, 1, 0]))
    expected = plain[1].copy()
    expected[0, ..., [0, 1], [1, 0]] = expected[0, :, 1, [0, 2], [2, 0]] = np.nan
    assert_same(channels(ms)[0].covariance, expected)


def test_samples_are_counted_in_whichever_polarisation_is_left(ms):
    with edit_table(ms) as table:
        table.putcol("FLAG", table.getcol("FLAG") | np.array([1, 1, 1, 0], bool))
    np.testing.assert_allclose(read(ms).n_samples, 4 * 5e4 * 2)


@pytest.mark.parametrize(("amplitude", "weight"), [(1e-7, 1e-13), (1e9, 1e9), (1e-7, 1e9)])
def test_channels_are_averaged_by_weight_at_any_scale(ms, amplitude, weight):
    with edit_table(ms) as table:
        data = np.ones((table.nrows(), 4, 4)) * np.array([1, 2, 4, 1e3])[:, None]
        table.putcol("DATA", amplitude * data.astype(complex))
        table.putcol("FLAG", data > 100)
        table.addcols(tables.makearrcoldesc("WEIGHT_SPECTRUM", 0.0, ndim=2, valuetype="float"))
        table.putcol("WEIGHT_SPECTRUM", weight / data)
    block = read(ms)
    np.testing.assert_allclose(np.abs(block.covariance), amplitude * 3 / 1.75, rtol=1e-5)
    np.testing.assert_allclose(block.n_samples, 3 * 5e4 * 2)


def test_corrected_data_go_first_once_they_are_filled(ms, plain):
    with edit_table(ms) as table:
        table.addcols(tables.makearrcoldesc("CORRECTED_DATA", 0j, ndim=2, valuetype="complex"))
    assert_same(channels(ms)[0].covariance, plain[1])
    with edit_table(ms) as table:
        table.putcol("CORRECTED_DATA", 3 * table.getcol("DATA"))
    assert_same(channels(ms)[0].covariance, 3 * plain[1])
    assert_same(channels(ms, data_column="data")[0].covariance, plain[1])


def test_conjugate(plain):
    assert_same(read(plain[0], conjugate=True).covariance, read(plain[0]).covariance.conj())


@pytest.mark.parametrize(
    ("column", "change", "cause"),
    [
        ("UVW", lambda uvw: uvw[:, ::-1], "UVW does not follow"),
        ("UVW", lambda uvw: 0 * uvw, "UVW does not follow"),
        ("TIME", lambda time: time + 7200, "UVW does not follow"),
        ("TIME", lambda time: time / 86400, "MJD in seconds"),
        ("INTERVAL", lambda interval: 0 * interval, "INTERVAL"),
        ("INTERVAL", lambda interval: interval * (1 + (np.arange(63) >= 42)), "baseline-dependent"),
        ("ANTENNA2", lambda antenna: antenna + 5, "ANTENNA table lacks"),
        ("ANTENNA1", lambda antenna: antenna - 2, "ANTENNA table lacks"),
        ("FIELD_ID", lambda field: field + 1, "field 1"),
        ("DATA_DESC_ID", lambda number: number + 1, "damaged"),
    ],
)
def test_inconsistent_columns_are_refused(ms, refusal, column, change, cause):
    with edit_table(ms) as table:
        table.putcol(column, change(table.getcol(column)))
    assert cause in refusal("image", ms, "--workers=1")


def test_other_refusals(ms, tmp_path, refusal):
    assert "no such file" in refusal("image", tmp_path / "absent.ms")
    assert "it has DATA" in refusal("image", ms, "--data-column=UVW", "--workers=1")
    (tmp_path / "p.csv").write_text("east,north\n0,0\n1,1\n")
    assert "drop --positions" in refusal("image", ms, "--positions", tmp_path / "p.csv", "--workers=1")
    shutil.rmtree(ms / "ANTENNA")
    assert "copy it again" in refusal("image", ms, "--workers=1")


def test_reading_changes_nothing_and_needs_no_permission_to(plain, tmp_path):
    ms = shutil.copytree(plain[0], tmp_path / "Nançay día 1" / "è [a].MS")

    def state():
        files = [path for path in ms.parent.rglob("*") if path.is_file()]
        return {path: (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in files}

    before, expected = state(), read(plain[0]).covariance
    for mode in (0o755, 0o555):
        for path in [ms.parent, *ms.parent.rglob("*")]:
            path.chmod(mode)
        assert_same(read(ms.parent).covariance, expected)
        assert state() == before


def test_both_se607_files_hold_the_station_file(real, real_ms):
    """Their writer dates the slot a second earlier, which changes the phasing but not the covariance."""
    station = read(real("se607/*xst.dat"), subband=307, caltable=real("se607/CalTable*"))
    cross = ~np.eye(96, dtype=bool)
    for name in ("se607_zenith_azelgeo", "se607_casa_j2000"):
        block = read(real_ms(name))
        for ours, theirs in zip(station.covariance[0, 0], block.covariance[0, 0], strict=True):
            assert np.median(np.abs(np.angle(ours[cross] / theirs[cross], deg=True))) < 0.1
        assert max(peak_offset_deg(block, source)[0] for source in ("Cas A", "Cyg A")) < 1


def test_the_sun_of_ska_low_stations(real_ms):
    assert peak_offset_deg(read(real_ms("aavs3")), "Sun")[0] < 0.5
    assert peak_offset_deg(read(real_ms("aavs2")), "Sun")[0] < 1
    as_stored, mended = (read(real_ms("eda2"), conjugate=conjugate) for conjugate in (False, True))
    sun = source_direction(mended, "Sun")[None]
    assert brightness(mended, sun) > 5 * abs(brightness(as_stored, sun))


@pytest.mark.parametrize(
    ("name", "n_antennas", "n_centres"),
    [("aavs2", 256, 0), ("s8-6", 256, 0), ("ovro_lwa_20", 20, 0), ("lofar_hba", 7, 1), ("alma", 13, 2)],
)
def test_real_files_row_by_row(real_ms, name, n_antennas, n_centres):
    """Amplitudes, flags and the order of products, against the rows that casacore gives."""
    ms = real_ms(name)
    chunks = open_input(ms, InputSettings())
    assert len({s.phase_centre.tobytes() for s in chunks if s.phase_centre is not None}) == n_centres
    # ALMA's first field is all flagged, and it has two windows.
    last = max(chunks, key=lambda chunk: chunk.times_s[0])
    block = last.read(cross_hands=True, channels=True)
    assert len(block.array) == n_antennas
    with tables.table(str(ms), ack=False) as whole:
        table = whole.query(f"DATA_DESC_ID == {whole.getcol('DATA_DESC_ID').min()}")
        columns = {
            key: table.getcol(key) for key in ("TIME", "ANTENNA1", "ANTENNA2", "DATA", "FLAG", "FLAG_ROW")
        }
    with tables.table(str(ms / "POLARIZATION"), ack=False) as table:
        codes = table.getcell("CORR_TYPE", 0).tolist()
    order = [codes.index({"XX": 9, "XY": 10, "YX": 11, "YY": 12}[name]) for name in block.polarisations]
    rows, time = np.nonzero(np.abs(columns["TIME"][:, None] - block.times_s) < 0.01)
    used = np.union1d(columns["ANTENNA1"], columns["ANTENNA2"])
    first, second = (np.searchsorted(used, columns[key][rows]) for key in ("ANTENNA1", "ANTENNA2"))
    bad = columns["FLAG"] | columns["FLAG_ROW"][:, None, None] | (columns["DATA"] == 0)
    expected = np.where(bad, np.nan, np.abs(columns["DATA"]))[rows][:, : len(block.frequencies_hz), order]
    assert np.isfinite(expected).mean() > 0.3
    np.testing.assert_allclose(np.abs(block.covariance[time, :, :, first, second]), expected, rtol=1e-5)


def test_a_tracking_centre_is_the_fields(real_ms):
    block = next(lofarfa.read(real_ms("lofar_hba")))
    np.testing.assert_allclose(frames.ra_dec(block.phase_centre), [340.7208, 53.0181], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "words"),
    [("lofar_bda", ["baseline-dependent", "DP3"]), ("ovro_lwa_incomplete", ["DATA's file", "copy it again"])],
)
def test_real_files_that_are_refused(real_ms, refusal, name, words):
    line = refusal("image", real_ms(name), "--workers=1")
    assert all(word in line for word in words)


def test_raw_correlator_output_is_sent_to_dp3(real_ms, tmp_path, refusal):
    ms = shutil.copytree(real_ms("s8-6"), tmp_path / "raw.ms")
    (ms / "table.dat").write_bytes((ms / "table.dat").read_bytes().replace(b"DyscoStMan", b"LofarStMan"))
    assert "pass it through DP3" in refusal("image", ms, "--workers=1")


def test_a_caltable_reaches_an_ms_of_a_station_that_is_named(tmp_path):
    (truth,) = build_ms(tmp_path / "a.ms")
    write_caltable(tmp_path / "c.dat", CalTable(np.tile(np.exp(1j * np.arange(96)), (512, 1)), {}))
    corrections = np.exp(1j * (16 * np.arange(6)[:, None] + [1, 0]).ravel())  # outer antennas have Y first
    block = read(tmp_path / "a.ms", station="cs002", caltable=tmp_path / "c.dat")
    assert_same(block.covariance, products(corrections[:, None] * truth * corrections.conj()))


@pytest.mark.parametrize(("stated", "taken"), [((30, -60), (30, -60)), ((0, 0), SMALL.feed_azimuths_deg)])
def test_the_feeds_orientation_is_read_and_converted(ms, tmp_path, stated, taken):
    with edit_table(ms, "FEED") as table:
        angles = [np.radians(stated[::-1])] * 6
        put(table, ANTENNA_ID=range(6), RECEPTOR_ANGLE=angles, POLARIZATION_TYPE=[["Y", "X"]] * 6)
    lofarfa.convert(ms, tmp_path / "out", workers=1)
    for path in (ms, tmp_path / "out"):
        assert read(path).array.feed_azimuths_deg == pytest.approx(taken)
