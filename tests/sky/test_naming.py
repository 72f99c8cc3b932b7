import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import unitary_group

from lofarfa.imaging.naming import name_factors
from lofarfa.sky import frames, stations
from lofarfa.sky.mirror import handedness

POSITIONS = stations.station_array("RS509", "LBA_OUTER").enu_m
KNOWN = {
    "bright": frames.enu_direction(40, 60),
    "faint": frames.enu_direction(200, 35),
    "absent": frames.enu_direction(300, 50),
}


def mixed(directions, powers, seed=0):
    vectors = frames.steering(POSITIONS, 58e6, np.array(directions))
    return vectors * np.sqrt(powers) @ unitary_group.rvs(len(powers), random_state=seed)


@given(st.integers(0, 999), st.floats(0.01, 1e5))
def test_any_mixture_gives_back_its_sources_and_the_stranger(seed, stranger_power):
    refracted, stranger = frames.enu_direction(200.4, 35.3), frames.enu_direction(97, 16)
    loadings = mixed([KNOWN["bright"], refracted, stranger], [9, 0.5, stranger_power], seed)
    found = name_factors(loadings, POSITIONS, 58e6, KNOWN)
    assert [component.name for component in found] == ["bright", "faint", ""]
    np.testing.assert_allclose([c.power for c in found], [9, 0.5, stranger_power], rtol=0.02)
    assert frames.separation_deg([c.enu for c in found], [KNOWN["bright"], refracted, stranger]).max() < 0.1


def test_two_candidates_within_a_beam_do_not_share_a_factor():
    candidates = KNOWN | {"neighbour": frames.enu_direction(42, 60)}
    found = name_factors(
        mixed([KNOWN["bright"], frames.enu_direction(120, 30)], [1, 1]), POSITIONS, 58e6, candidates
    )
    assert [component.name for component in found] == ["bright", ""]


@pytest.mark.parametrize("seed", range(5))
def test_handedness_tells_right_from_mirrored_from_uncalibrated(seed):
    loadings = mixed([KNOWN["bright"], KNOWN["faint"]], [2, 1], seed)
    scrambled = loadings * np.exp(2j * np.pi * np.random.default_rng(seed).random((48, 1)))
    votes = [handedness(a, POSITIONS, 58e6, KNOWN) for a in (loadings, loadings.conj(), scrambled)]
    assert votes == [1, -1, 0]
    assert not any(component.name for component in name_factors(scrambled, POSITIONS, 58e6, KNOWN))
