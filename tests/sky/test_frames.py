import numpy as np
import pytest
from astropy.coordinates import AltAz, EarthLocation, SkyCoord, get_sun
from astropy.time import Time
from astropy.utils import iers
from hypothesis import given
from hypothesis import strategies as st

from lofarfa import InputError
from lofarfa.sky import catalogue, frames, stations


@pytest.mark.parametrize("moment", ["2012-02-29T23:59:58", "2020-11-11T13:07:07", "2024-06-21T03:00:00"])
@pytest.mark.parametrize("station", ["IE613", "LV614"])
def test_sources_stand_where_astropy_puts_them(moment, station):
    array, time_s = stations.station_array(station, "LBA_INNER"), frames.parse_time(moment)
    ours = catalogue.directions_enu(array, time_s, (catalogue.CAS_A, catalogue.SUN))
    with iers.conf.set_temp("auto_download", False):
        local = AltAz(obstime=Time(moment), location=EarthLocation(*array.centre_itrf_m, unit="m"))
        theirs = [
            s.transform_to(local) for s in (SkyCoord(350.85, 58.815, unit="deg"), get_sun(Time(moment)))
        ]
    expected = [frames.enu_direction(source.az.deg, source.alt.deg) for source in theirs]
    assert (frames.separation_deg(ours, expected) * 3600 < 40).all()
    assert frames.iso_time(time_s) == moment + ".000"


@given(st.floats(0, 359), st.floats(-89, 89))
def test_angles_survive_a_round_trip(longitude, latitude):
    enu = frames.enu_direction(longitude, latitude)
    assert frames.separation_deg(frames.enu_direction(*frames.azimuth_elevation(enu)), enu) < 1e-9
    axes = frames.tangent_axes(frames.direction(longitude, latitude))
    np.testing.assert_allclose(np.cross(axes[0], axes[1]), axes[2], atol=1e-12)
    assert axes[1, 2] > 0


def test_a_distant_point_gives_a_plane_wave():
    positions, toward = stations.station_array("CS002", "LBA_OUTER").enu_m, frames.enu_direction([100], [5])
    near = frames.near_steering(positions, 6e7, 1e8 * toward)
    np.testing.assert_allclose(near, frames.steering(positions, 6e7, toward), atol=1e-4)


def test_sources_are_found_by_name_or_position():
    assert catalogue.find_source("CASA") is catalogue.find_source("cas_a") is catalogue.CAS_A
    assert catalogue.find_source("-10, 5.5").ra_dec_deg == (350, 5.5)
    with pytest.raises(InputError, match="Cyg A"):
        catalogue.find_source("10,100")
