"""AntennaField.conf and tables of positions."""

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import EarthLocation
from astropy.table import Table

from lofarfa import InputError
from lofarfa.formats.arrays import find_array
from lofarfa.formats.positions import parse_site, read_positions
from lofarfa.settings.common import StationSettings
from lofarfa.sky.stations import station_array
from tests.formats.cases import NAME, SMALL, hermitian, peak_offset_deg, products, read

PLACES = EarthLocation.from_geocentric(*SMALL.itrf_m.T, unit="m").geodetic
CENTRE = EarthLocation.from_geocentric(*SMALL.centre_itrf_m, unit="m").geodetic
SITE = f"{CENTRE.lat.deg:.10f}N,{CENTRE.lon.deg:.10f}E,{CENTRE.height.value:.4f}"
GEODETIC = np.column_stack([PLACES.lat.deg, PLACES.lon.deg, PLACES.height.value])


def rows(values, pattern):
    return "".join(pattern.format(*row, name=name) for name, row in zip("abcdef", values, strict=True))


def array_of(folder, text, name="p.csv", **options):
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return find_array(StationSettings(positions=folder / name, **options))


@pytest.mark.parametrize(
    "text",
    [
        "name,x,y,z\n" + rows(SMALL.itrf_m, "{name},{},{},{}\n"),
        "\ufeffnote;X;Antenna;y_m;Z\r\n"
        + rows(SMALL.itrf_m, '"a; b";{0};{name};{1};{2}\r\n').replace(".", ","),
        "# name  x  y  z\n" + rows(SMALL.itrf_m, "  {name}   {} {} {}\n\n"),
        "name,x,y,z\n-,mm,mm,mm\n"
        + rows(SMALL.itrf_m * 1e3, '{name},"{:,.1f}","{:,.1f}","{:,.1f}"\n')
        + "Total,1,2,3",
        rows(SMALL.itrf_m, "{name}\t{}\t{}\t{}\n"),
        "Survey of x, y and z,,,\n,,,\nID,ITRF X (km),ITRF Y (km),ITRF Z (km)\n"
        + rows(SMALL.itrf_m / 1e3, "{name},{},{},{},\n")
        + ",,,\nMeasured by GPS.,,,\n",
        "Name|Latitude|Longitude (°)|Height in metres\r" + rows(GEODETIC, "{name}|{}|{}|{}\r"),
        f"# site: {SITE}\nname north east up\n" + rows(SMALL.enu_m, "{name} {1} {0} {2}\n").replace("-", "−"),
        "\tname\tx\ty\tz\n" + rows(SMALL.itrf_m, "\t{name}\t{}\t{}\t{}\n"),
        "input,name,x,y,z\n"
        + "".join(f"{k},{'abcdef'[k]},{','.join(map(str, SMALL.itrf_m[k]))}\n" for k in (3, 0, 5, 1, 4, 2)),
    ],
    ids=[
        "plain",
        "Windows",
        "spaces",
        "spreadsheet",
        "bare",
        "titled",
        "geodetic",
        "local",
        "gap",
        "unsorted",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    array = array_of(tmp_path, text)
    np.testing.assert_allclose(array.itrf_m, SMALL.itrf_m, rtol=0, atol=1e-3)
    assert (array.name, array.antenna_names) == ("p", SMALL.antenna_names)


def test_ecsv_with_units_and_a_site(tmp_path):
    Table(SMALL.enu_m * 100, names=["E", "N", "U"], units=[u.cm] * 3, meta={"site": SITE}).write(
        tmp_path / "p.ecsv"
    )
    array = find_array(StationSettings(positions=tmp_path / "p.ecsv", station="Ours"))
    np.testing.assert_allclose(array.itrf_m, SMALL.itrf_m, rtol=0, atol=1e-3)
    np.testing.assert_allclose(read_positions(tmp_path / "p.ecsv"), SMALL.enu_m)
    assert array.name == "Ours"


def test_sites():
    assert parse_site("26.7S 116.67e") == parse_site("116.67° E, 26.7° S, 0 m") == (116.67, -26.7, 0)
    assert parse_site("37.2N,118.3W,1183") == (-118.3, 37.2, 1183)
    for text in ("52.9,6.9", "52N,6S", "91N,6E"):
        with pytest.raises(InputError, match="not a site"):
            parse_site(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("east,north\n0,0\n1,2\n", "give --site"),
        ("east,north\n0,0\n1,\n2,2\n", "line 3"),
        ("east,north\n0,0\n1,5,2,5\n", "line 3"),
        ("east,north\n0,0\nnan,1\n", "line 3"),
        ("east,north\nkm,km\n0,0\n1,?\n", "line 4"),
        ("east,north\n0,0\n1,1\n0,0\n", "same position"),
        ("east,north,up (yd)\n0,0,1\n1,1,2\n", "unknown unit"),
        ("east (yd),north (yd)\n0,0\n1,1\n", "head its columns"),
        ("east,north\n356000,5864000\n356010,5864020\n", "neither ITRF"),
        ("x,y,z\n" + rows(SMALL.itrf_m - SMALL.centre_itrf_m, "{},{},{}\n"), "nor level"),
        (rows(GEODETIC, "{},{},{}\n"), "head its columns"),
        ("0 5 6\n1 8 2\n2 9 9\n", "head its columns"),
        ("east,north\n" + "".join(f"{k},0\n" for k in range(3000)), "at most 2048"),
        ("east,north\n0,0\n1,2\n".encode("utf-16-le").decode(), "UTF-8"),
    ],
    ids=range(14),
)
def test_doubtful_tables_are_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        array_of(tmp_path, text)


def test_any_number_of_antennas_reads_a_station_file(tmp_path):
    array_of(tmp_path, rows(SMALL.itrf_m, "{} {} {}\n"))
    (stored := hermitian(2, 12)).tofile(tmp_path / f"{NAME}_sb300_xst.dat")
    for options in ({}, {"mode": 5}):
        block = read(tmp_path, positions=tmp_path / "p.csv", **options)
        np.testing.assert_array_equal(block.covariance[:, 0], products(stored))


@pytest.mark.parametrize("shapes", [("3", "96 x 2 x 3"), ("(0,2)", "(0,95) x (0,1) x (0,2)")])
def test_a_dutch_antenna_field_in_both_notations(tmp_path, shapes):
    field_m = np.concatenate([station_array("CS002", name).itrf_m for name in ("LBA_INNER", "LBA_OUTER")])
    offsets = "\n".join(" ".join(map(str, [*row, *row])) for row in field_m - field_m[0])
    text = (
        f"# made up\nNORMAL_VECTOR LBA\n{shapes[0]} [ 0 0 1 ]\n\n"
        f"LBA\n{shapes[0]} [ {' '.join(map(str, field_m[0]))} ]\n{shapes[1]} [\n{offsets}\n]\n"
    ).replace("\n", "\r\n")
    name = "CS999-AntennaField.conf"
    array, known = (
        array_of(tmp_path, text, name, antenna_set="sparse_odd"),
        station_array("CS002", "sparse_odd"),
    )
    np.testing.assert_allclose(array.itrf_m, known.itrf_m, rtol=0, atol=1e-6)
    np.testing.assert_array_equal(array.rcus, known.rcus)
    for broken, options, cause in [
        (text[:-50], {"antenna_set": "inner"}, "no whole LBA"),
        (text, {"antenna_set": "HBA"}, "no whole HBA"),
        (text, {}, "give --antenna-set"),
        (text, {"station": "CS002"}, "is for station CS999"),
    ]:
        with pytest.raises(InputError, match=cause):
            array_of(tmp_path, broken, name, **options)


def test_the_real_antenna_field(real):
    conf = real("se607/*.conf")
    for antenna_set in ("LBA_INNER", "HBA"):
        array = find_array(StationSettings(positions=conf, antenna_set=antenna_set))
        np.testing.assert_allclose(array.enu_m, station_array("SE607", antenna_set).enu_m, atol=0.005)
    block = read(real("se607/*xst.dat"), positions=conf, subband=307, caltable=real("se607/CalTable*"))
    assert peak_offset_deg(block, "Cas A")[0] < 1


def test_the_fields_are_those_of_the_whole_database():
    from lofarantpos.db import LofarAntennaDatabase

    from lofarfa.sky.stations import _fields

    database = LofarAntennaDatabase()
    assert list(_fields()) == list(database.phase_centres)
    for name, (centre_m, rotation) in _fields().items():
        np.testing.assert_array_equal(centre_m, database.phase_centres[name])
        np.testing.assert_array_equal(rotation, database.pqr_to_etrs[name])
