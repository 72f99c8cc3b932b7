import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from lofarfa.sky import frames, stations
from lofarfa.sky.wavefront import best_plane_wave, fit_wavefront
from lofarfa.unmixing.bearing import find_bearing

POSITIONS = stations.station_array("RS509", "LBA_OUTER").enu_m


@given(st.floats(0, 359), st.floats(0, 90), st.sampled_from([8, 48]))
@example(45, 1, 8)
@example(225, 1, 48)
def test_a_plane_wave_is_found_down_to_the_horizon(azimuth, elevation, count):
    truth, enu_m = frames.enu_direction(azimuth, elevation), POSITIONS[:count]
    signature = frames.steering(enu_m, 45e6, truth[None])
    bearing = find_bearing(signature, enu_m, 45e6)
    for wave in (best_plane_wave(signature[:, 0], enu_m, 45e6), bearing):
        assert wave.match > 0.999
        assert np.abs(wave.enu - truth)[:2].max() < 0.005


def test_arbitrary_signatures_are_no_waves():
    array = stations.station_array("CS002", "LBA_OUTER")
    signatures = np.random.default_rng(0).normal(size=(60, 48, 2)) @ [1, 1j]
    waves = [fit_wavefront(signature, array, 60e6) for signature in signatures]
    assert not any(wave.found for wave in waves)
    assert 0.02 < np.median(np.exp([-wave.significance for wave in waves])) < 2


def test_grating_lobes_make_a_direction_ambiguous():
    tiles_m = stations.station_array("SE607", "HBA").enu_m
    signature = frames.steering(tiles_m, 150e6, frames.enu_direction([60], [20]))
    assert find_bearing(signature, tiles_m, 150e6).status == "ambiguous"
