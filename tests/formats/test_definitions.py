"""What the makers of a format define, and what other programs need of our files."""

import shutil

import h5py
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.time import Time

import lofarfa
from lofarfa import InputError
from lofarfa.cli import main
from lofarfa.formats.caltable import CalTable, read_caltable, write_caltable
from lofarfa.formats.ms.writer import write_ms
from lofarfa.formats.xst import write_station_file
from lofarfa.sky import frames, stations
from lofarfa.sky.simulation import Scene
from lofarfa.sky.tiles import with_dipoles
from tests.formats.cases import (
    NAME,
    SMALL,
    START_S,
    assert_same,
    build_ms,
    edit_table,
    hermitian,
    products,
    read,
)

tables = pytest.importorskip("casacore.tables")
QUICK = {"workers": 1, "quiet": True}
OUTER = stations.station_array("CS002", "LBA_OUTER")


@pytest.fixture
def ms(tmp_path):
    return tmp_path / "a.ms", products(build_ms(tmp_path / "a.ms")[0])


def converted(path, folder, **options):
    return next(
        file for file in lofarfa.convert(path, folder, **options, **QUICK).files if file.suffix == ".ms"
    )


def column(ms, subtable, name):
    with tables.table(str(ms / subtable), ack=False) as table:
        return table.getcol(name)


def dp3(peer, ms, target, *options):
    peer("dp3/bin/DP3.py", f"msin={ms}", f"msout={target}", *options)
    return target


def station_file(folder, name, n_rcus=96):
    hermitian(2, n_rcus).tofile(path := folder / f"{NAME}_{name}_xst.dat")
    return path


def write_h5parm(path, names, **solutions):
    """Each table is (antenna,) values, for one time and frequency."""
    with h5py.File(path, "w") as file:
        file.create_group("sol000").attrs["h5parm_version"] = np.bytes_("1.0")
        for name, values in solutions.items():
            group = file.create_group(f"sol000/{name}")
            group.attrs["TITLE"] = np.bytes_(name[:-3])
            group.update(time=[START_S], freq=[60e6], ant=np.array(names, "S16"))
            for key, cells in (("val", values), ("weight", np.ones(len(names)))):
                group[key] = np.reshape(cells, (1, 1, -1))
                group[key].attrs["AXES"] = np.bytes_("time,freq,ant")
    return path


def test_tec_and_clock_are_applied_as_dp3_applies_them(peer, tmp_path):
    write_ms(
        ms := tmp_path / "a.ms",
        [Scene(array=OUTER).observe(START_S, np.array([50e6, 60e6]), 1, 1e7)],
        START_S,
    )
    ramp = np.linspace(-1, 1, 48)
    solutions = {"tec000": 0.01 * ramp, "clock000": 1e-8 * ramp**2}
    h5parm = write_h5parm(tmp_path / "a.h5", OUTER.antenna_names, **solutions)
    steps = [f"applycal.{name}.correction={name}" for name in solutions]
    options = "steps=[applycal]", "applycal.steps=[tec000,clock000]", f"applycal.parmdb={h5parm}", *steps
    theirs = dp3(peer, ms, tmp_path / "b.ms", *options)
    for ours, own, raw in zip(
        lofarfa.read(ms, caltable=h5parm), *map(lofarfa.read, (theirs, ms)), strict=True
    ):
        assert_same(ours.covariance, own.covariance)
        assert np.abs(np.angle(ours.covariance / raw.covariance)).max() > 1


@pytest.mark.parametrize("other", ["rotation000", "rotationmeasure000", "phase001"])
def test_a_table_that_cannot_be_applied_is_refused_by_name(ms, tmp_path, other):
    h5parm = write_h5parm(tmp_path / "a.h5", SMALL.antenna_names, phase000=np.ones(6), **{other: np.ones(6)})
    with pytest.raises(InputError, match=other):
        read(ms[0], caltable=h5parm)


def test_gains_list_the_antennas_without_rows_so_that_dp3_applies_them(peer, tmp_path):
    write_ms(tmp_path / "a.ms", [Scene(array=OUTER).observe(START_S, 58e6)], START_S)
    with edit_table(tmp_path / "a.ms") as table:
        table.query("ANTENNA1 != 20 and ANTENNA2 != 20").copy(
            str(ms := tmp_path / "part.ms"), deep=True
        ).close()
    lofarfa.calibrate(ms, tmp_path / "out", plot=False, **QUICK)
    with h5py.File(tmp_path / "out" / "gains.h5") as file:
        assert file["sol000/phase000/ant"][()].astype(str).tolist() == list(OUTER.antenna_names)
        assert np.flatnonzero(~file["sol000/phase000/weight"][()].any(axis=(0, 1, 3))).tolist() == [20]
    options = "steps=[applycal]", f"applycal.parmdb={tmp_path}/out/gains.h5", "applycal.correction=phase000"
    assert np.isfinite(read(dp3(peer, ms, tmp_path / "b.ms", *options)).covariance).mean() > 0.95


def test_stokes_i_as_a_sum_is_doubled_and_written_back_in_its_own_scale(tmp_path):
    write_ms(plain := tmp_path / "a.ms", [Scene(array=OUTER).observe(START_S, 58e6)], START_S, in_jansky=True)
    with edit_table(summed := shutil.copytree(plain, tmp_path / "b.ms")) as table:
        table.putcol("DATA", table.getcol("DATA") / 2)
        table.putkeyword("pyuvdata_polconv", "sum")
    assert_same(read(summed).covariance, read(plain).covariance)
    for path in (plain, summed):
        lofarfa.subtract(path, tmp_path / path.stem, remove=["Cas A"], plot=False, **QUICK)
    assert_same(read(tmp_path / "b").covariance, read(tmp_path / "a").covariance)


def test_rows_that_share_a_time_and_a_baseline_are_averaged_unless_flagged(ms):
    with edit_table(ms[0]) as table:
        count, data = table.nrows(), table.getcol("DATA")
        for _ in range(2):
            table.copyrows(table, nrow=count)
        table.putcol("DATA", np.concatenate([data, 5 * data, 100 * data]))
        table.putcol("WEIGHT", np.full((count, 4), 3.0), count, count)
        table.putcol("FLAG_ROW", np.arange(3 * count) >= 2 * count)
    block = read(ms[0])
    assert_same(block.covariance, 4 * ms[1])
    np.testing.assert_allclose(block.n_samples, 2 * 5e4)
    with edit_table(ms[0]) as table:
        table.putcol("FEED1", np.arange(3 * count) // count)
    with pytest.raises(InputError, match="several feeds"):
        read(ms[0])


@pytest.mark.parametrize(("scale", "name"), [("tai", "TAI"), ("tt", "TDT")])
def test_other_time_scales_become_utc(ms, scale, name):
    expected_s = read(ms[0]).times_s
    with edit_table(ms[0]) as table:
        utc = Time(table.getcol("TIME") / 86400, format="mjd")
        table.putcol("TIME", getattr(utc, scale).mjd * 86400)
        table.putcolkeyword("TIME", "MEASINFO", {"type": "epoch", "Ref": name})
    np.testing.assert_allclose(read(ms[0]).times_s, expected_s, rtol=0, atol=1e-4)


@pytest.mark.parametrize("tracking", [{}, {"tracking": 25.0}])
@pytest.mark.parametrize(("name", "frame"), [("GALACTIC", "galactic"), ("B1950", "fk4")])
@pytest.mark.parametrize("own_uvw", [False, True])
def test_phase_centres_in_other_fixed_frames(tmp_path, name, frame, tracking, own_uvw):
    (truth,) = build_ms(ms := tmp_path / "a.ms", **tracking)
    centre = SkyCoord(350, 58, unit="deg")
    place = centre.transform_to(frame).spherical
    with edit_table(ms, "FIELD") as table:
        table.putcol("PHASE_DIR", np.array([[[place.lon.rad, place.lat.rad]]]))
        table.putcolkeyword("PHASE_DIR", "MEASINFO", {"type": "direction", "Ref": name})
    if own_uvw:
        turn = np.exp(1j * centre.position_angle(SkyCoord(0, 90, unit="deg", frame=frame)).rad)
        with edit_table(ms) as table:
            u, v, w = table.getcol("UVW").T
            table.putcol("UVW", np.column_stack([((u + 1j * v) * turn).real, ((u + 1j * v) * turn).imag, w]))
    block = read(ms)
    assert_same(block.covariance, products(truth))
    if tracking:
        assert frames.separation_deg(block.phase_centre, frames.direction(350, 58)) < 1e-3


def test_selections_and_concatenations_are_read_and_copied(ms, tmp_path):
    for name, test in (("early", "<"), ("late", ">")):
        tables.taql(
            f"select from '{ms[0]}' where TIME {test} {START_S + 2} giving '{tmp_path}/{name}.ms'"
        ).close()
        with tables.table(f"{tmp_path}/{name}.ms", ack=False) as table:
            table.copy(f"{tmp_path}/{name}_copy.ms", deep=True).close()
    assert_same(read(tmp_path / "late.ms").covariance, ms[1][1:])
    parts = [f"{tmp_path}/{name}_copy.ms" for name in ("early", "late")]
    tables.msconcat(parts, f"{tmp_path}/times.ms", concatTime=True)
    assert_same(read(tmp_path / "times.ms").covariance, ms[1])

    (other,) = build_ms(tmp_path / "b.ms", [[70e6]])
    tables.msconcat([str(ms[0]), f"{tmp_path}/b.ms"], f"{tmp_path}/bands.ms")
    for name, truths in (("bands", [ms[1], products(other)]), ("times", [ms[1]]), ("late", [ms[1][1:]])):
        lofarfa.subtract(tmp_path / f"{name}.ms", tmp_path / name, plot=False, **QUICK)
        for path in (tmp_path / f"{name}.ms", tmp_path / name):
            for block, truth in zip(lofarfa.read(path, cross_hands=True), truths, strict=True):
                assert_same(block.covariance, truth)
    shutil.rmtree(ms[0])
    with pytest.raises(InputError, match=r"refers to rows of .*a\.ms"):
        read(tmp_path / "late.ms")


@pytest.mark.parametrize(
    ("name", "options", "mhz"),
    [
        ("10_70_sb320", {}, 50),
        ("sb320", {"clock": 160}, 50),
        ("30_90_sb320", {}, 62.5),
        ("sb320", {"sidecar": "rspctl --clock=160"}, 50),
        ("sb320", {"sidecar": "beamctl --band=30_70"}, 50),
    ],
)
def test_the_low_band_on_either_clock(tmp_path, name, options, mhz):
    path, options = station_file(tmp_path, f"CS002_LBA_OUTER_{name}"), dict(options)
    path.with_suffix(".h").write_text(options.pop("sidecar", ""))
    corrections = np.outer(np.arange(512) + 1, np.ones(96))
    for band, subband in (("10_70", mhz / 0.15625), ("10_90", mhz / 0.1953125)):
        write_caltable(tmp_path / "c.dat", CalTable(corrections, {"Observation.Band": band}))
        raw, block = read(path, **options), read(path, caltable=tmp_path / "c.dat", **options)
        assert_same(block.covariance, raw.covariance * (subband + 1) ** 2)
        assert (block.frequencies_hz[0], block.channel_width_hz) == (mhz * 1e6, mhz * 1e6 / 320)


@pytest.mark.parametrize(("width_hz", "options"), [(156250, {}), (1e5, {"mode": 6})])
def test_a_mode_6_ms_gets_a_mode_6_table(tmp_path, width_hz, options):
    scene = Scene(array=with_dipoles(stations.station_array("CS002", "HBA"), "generic"))
    for subband in (70, 90, 110, 130, 150):
        block = scene.observe(START_S, 160e6 + subband * 156250, 100, width_hz)
        write_ms(tmp_path / f"{subband}.ms", [block], START_S)
    lofarfa.calibrate(tmp_path, tmp_path / "out", plot=False, **options, **QUICK)
    table = read_caltable(path := tmp_path / "out" / "CalTable-002-HBA-170_230.dat")
    assert table.header["Observation.Mode"] == "6"
    assert np.isfinite(read(tmp_path / "70.ms", caltable=path, **options).covariance).any()
    write_caltable(path := tmp_path / "c.dat", CalTable(table.corrections, {"Observation.Mode": "5"}))
    with pytest.raises(InputError, match="is for mode 5"):
        read(tmp_path / "70.ms", caltable=path, **options)


def test_an_ms_of_one_dipole_per_tile_takes_its_stations_table(real, tmp_path):
    options = {"station": "IE613", "mode": 5, "dipoles": "generic"}
    xst, table = real("ie613_hba/*050117*"), real("ie613_hba/CalTable*")
    with edit_table(ms := converted(xst, tmp_path, **options), "ANTENNA") as antennas:
        antennas.putcol("POSITION", antennas.getcol("POSITION") + np.array([-0.5, 0.6, 0.4]))  # to ITRF
    assert_same(read(ms, caltable=table).covariance, read(xst, caltable=table, **options).covariance)
    assert not read(ms).array.unknown_beam
    assert read(converted(xst, tmp_path / "tiles", **options | {"dipoles": "tiles"})).array.unknown_beam


def test_subband_selects_from_a_folder(tmp_path, capfd):
    wanted, _ = (station_file(tmp_path, f"CS002_LBA_OUTER_sb{subband}") for subband in (300, 301))
    lofarfa.convert(tmp_path, tmp_path / "sets", **QUICK)
    for folder, name in ((tmp_path, wanted.name), (tmp_path / "sets", "SB300.ms")):
        capfd.readouterr()
        assert main(["info", str(folder), "--subband=300"]) == 0
        (line,) = (line for line in capfd.readouterr().out.splitlines() if not line.startswith(" "))
        assert line.endswith(name)


def test_a_station_file_of_any_name_is_known_by_its_content(tmp_path):
    path = station_file(tmp_path, "a").rename(tmp_path / "night.dat")
    assert len(read(path, station="CS002", mode=1, subband=300, start=NAME).times_s) == 2


def test_convert_keeps_the_feeds_and_the_spectral_frame(real_ms, tmp_path):
    for name in ("alma", "lofar_hba", "ovro_lwa_20"):
        source, copy = real_ms(name), converted(real_ms(name), tmp_path / name)
        rows = [column(source, "ANTENNA", "NAME").index(own) for own in column(copy, "ANTENNA", "NAME")]
        assert_same(column(copy, "FEED", "RECEPTOR_ANGLE"), column(source, "FEED", "RECEPTOR_ANGLE")[rows])
        assert column(copy, "ANTENNA", "MOUNT")[0] == (column(source, "ANTENNA", "MOUNT")[0] or "X-Y")
        for subtable, key in (("SPECTRAL_WINDOW", "MEAS_FREQ_REF"), ("OBSERVATION", "TELESCOPE_NAME")):
            assert column(copy, subtable, key)[0] == column(source, subtable, key)[0]


def test_a_converted_station_has_a_name_that_casa_knows_and_keeps_its_own(real_ms, tmp_path):
    ours = converted(station_file(tmp_path, "CS002_LBA_OUTER_sb300"), tmp_path / "a")
    for ms, observatory, name in (
        (ours, "LOFAR", "CS002"),
        (converted(real_ms("aavs3"), tmp_path / "b"), "SKA-LOW", "aavs3"),
    ):
        assert column(ms, "OBSERVATION", "TELESCOPE_NAME") == [observatory]
        assert read(ms).array.name == name
    assert np.degrees(column(ours, "FEED", "RECEPTOR_ANGLE")[0]) % 90 == pytest.approx([45, 45], abs=1)


def test_casacore_knows_every_observatory_where_we_have_it():
    from casacore.measures import measures

    from lofarfa.formats.ms.observatories import OBSERVATORIES

    known = measures()
    if not set(OBSERVATORIES) <= set(known.obslist()):
        pytest.skip("casacore's table of observatories is absent or old")
    for name, angles_deg in OBSERVATORIES.items():
        place = known.measure(known.observatory(name), "ITRF")
        theirs = frames.direction(*np.degrees([place[key]["value"] for key in ("m0", "m1")]))
        assert frames.separation_deg(theirs, frames.direction(*angles_deg)) < 0.5


def test_cross_hands_of_zero_do_not_make_dp3_flag_everything(peer, tmp_path):
    block = Scene(array=OUTER).observe(START_S, 300 * 195312.5)
    block.covariance[:, :, 2:] = 0
    write_station_file(path := tmp_path / f"{NAME}_CS002_LBA_OUTER_sb300_xst.dat", [block])
    first = converted(path, tmp_path / "a")
    for ms in (first, converted(first, tmp_path / "b")):
        copy = dp3(peer, ms, ms.parent / "copy.ms", "steps=[average]", "average.timestep=2")
        assert not column(copy, "", "FLAG").any()
