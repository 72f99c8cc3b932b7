"""Maps of real observations, against the published sky and the observatory's table."""

import numpy as np
import pytest
import yaml
from astropy.coordinates import SkyCoord
from astropy.table import Table

import lofarfa
from lofarfa.sky import catalogue, frames, stations
from tests.calibration.results import h5parm_gains, phase_errors_deg, table_gains
from tests.independent_sky import published_map_path
from tests.mapping.compare import read_catalogue, read_map, smoothed_pair

IE613 = stations.station_array("IE613", "LBA_INNER")


def day_files(real, band):
    table = real(f"{band}/CalTable*")
    return sorted(table.parent.glob("*sb210*" if band == "ie613" else "*xst*")), table


@pytest.fixture(scope="module")
def mapped(real, tmp_path_factory):
    """The folder of a map of one band, with the observatory's table or from the raw data."""
    root = tmp_path_factory.mktemp("maps")

    def run(band, raw=False):
        if not (folder := root / f"{band}_{raw}").exists():
            files, table = day_files(real, band)
            options = {"mode": 5, "dipoles": "generic"} if band == "ie613_hba" else {}
            options |= {"caltable": None if raw else table, "plot": raw, "workers": 1}
            assert not lofarfa.map(files, folder, station="IE613", **options).failures
        return folder

    return run


@pytest.mark.parametrize(("band", "raw"), [("ie613", False), ("ie613", True), ("ie613_hba", False)])
def test_seconds_of_a_day_give_the_published_sky(mapped, band, raw):
    folder = mapped(band, raw)
    ours, theirs = smoothed_pair(folder)
    assert len(ours) > 350
    assert np.corrcoef(ours, theirs)[0, 1] > 0.98
    header = read_map(folder).meta
    assert ours.mean() == pytest.approx(theirs.mean(), rel=0.15, abs=header["ZEROERR"])
    assert (folder / "map.png").exists() == raw
    (facts,) = yaml.safe_load((folder / "run.yaml").read_text())["record"]["map"]
    assert facts["validation"]["explained"] > 0.5

    rows = {row["source"]: row for row in read_catalogue(folder)}
    for source in catalogue.CALIBRATORS[:4]:
        row, flux_jy = rows[source.name], source.flux_jy(header["FREQ"], frames.parse_time("2018-11-01"))
        assert row["flux"] == pytest.approx(flux_jy, abs=2 * row["flux_error"])
        assert row["flux_error"] < 0.25 * flux_jy
        offset = SkyCoord(row["ra"], row["dec"], unit="deg").separation(
            SkyCoord(*source.ra_dec_deg, unit="deg")
        )
        assert offset.deg < 3 * row["position_error"] < 3


def test_the_high_band_finds_a_supernova_remnant(mapped):
    assert "IC 443" in read_catalogue(mapped("ie613_hba"))["source"]


def test_a_southern_snapshot_has_the_galactic_centre_in_its_place_for_healpy(real_ms, peer, tmp_path):
    lofarfa.map(real_ms("aavs2"), tmp_path, plot=False, workers=1)
    script = """import sys, healpy as hp, numpy as np
kelvin = hp.read_map(sys.argv[1])
print(*hp.pix2ang(hp.get_nside(kelvin), np.nanargmax(kelvin), lonlat=True), np.isnan(kelvin).mean())"""
    longitude, latitude, blank = map(
        float, peer("tools/bin/python", "-c", script, tmp_path / "map.fits").split()
    )
    assert abs((longitude + 180) % 360 - 180) < 4
    assert abs(latitude) < 2
    assert blank == pytest.approx((1 + np.sin(np.radians(10))) / 2, abs=0.01)


@pytest.mark.parametrize("own", [False, True])
def test_a_compact_field_calibrates_on_a_map(real, mapped, tmp_path, own):
    files, table = day_files(real, "ie613")
    inner = np.linalg.norm(IE613.enu_m, axis=1) < 15
    outer = [name for name, kept in zip(IE613.antenna_names, inner, strict=True) if not kept]
    sky_model = mapped("ie613", raw=True) / "map.fits" if own else published_map_path(41)
    lofarfa.calibrate(
        files, tmp_path, station="IE613", exclude=outer, sky_model=sky_model, plot=False, workers=1
    )
    assert list(Table.read(tmp_path / "fits.ecsv")["status"]) == ["ok"] * 10
    gains = h5parm_gains(tmp_path)[:, 0]
    gains = gains[..., inner] if gains.shape[-1] == len(inner) else gains
    errors_deg = phase_errors_deg(gains, table_gains(table, IE613)[210][:, inner])
    assert np.nanmedian(errors_deg, axis=-1).mean() < 3.5


def test_data_that_cannot_be_mapped_get_one_line(real, real_ms, refusal):
    assert "WSClean" in refusal("map", real_ms("lofar_hba_7"))
    assert "--conjugate" in refusal("map", real_ms("eda2"))
    assert "could not be calibrated" in refusal("map", real("lv614/*xst.dat"), "--station=LV614")
    assert "--dipoles" in refusal(
        "map", real("ie613/*sb101*"), "--station=IE613", "--mode=5", "--dipoles=tiles"
    )
    assert "too few" in refusal("map", real("other/*.uvfits"), "--workers=1", "--no-subtract")
    assert "power of 2" in refusal("map", real_ms("aavs2"), "--nside=48")
    assert "--channels-out" in refusal("map", real_ms("aavs2"), "--channels-out=2")
