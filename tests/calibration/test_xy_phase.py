"""The X–Y phase of a block, through EveryBeam and on the real sky."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table

import lofarfa
from lofarfa.calibration.xy_phase import solve_xy_phase
from lofarfa.sky import frames
from tests.calibration.results import OUTER, START_S, h5parm_gains
from tests.calibrators import without_xy_phase
from tests.independent_sky import IndependentSky, random_gains

NOON_S = START_S - 6 * 3600  # Cas A and Cyg A are low enough to be polarised


@pytest.fixture(scope="module")
def block():
    return IndependentSky(OUTER, xy_phase_deg=-130).observe([NOON_S], [60e6])


def test_it_is_found_and_taken_out(block):
    found = solve_xy_phase(block)
    assert np.degrees(found.phase) == pytest.approx([-130], abs=3)
    assert found.known.all()
    for given in (block, block.with_gains(np.ones(1))):
        assert solve_xy_phase(without_xy_phase(given, found)).phase == pytest.approx([0], abs=1e-3)


def test_a_polarised_transmitter_does_not_turn_it(block):
    wave = frames.steering(OUTER.enu_m, 60e6, frames.enu_direction(100, 2)[None])
    strength = 3 * block.covariance[0, 0, 0, 0, 0].real * np.array([1, 1, 1j, -1j])
    loud = replace(block, covariance=block.covariance + strength[:, None, None] * (wave @ wave.conj().T))
    assert np.degrees(solve_xy_phase(loud).phase) == pytest.approx([-130], abs=5)


def test_without_cross_hands_or_polarised_calibrators_it_is_unknown(block):
    overhead = IndependentSky(OUTER, diffuse=False).observe([START_S], [70e6])
    flagged = replace(block, covariance=block.covariance * np.array([1, 1, np.nan, np.nan])[:, None, None])
    for hopeless in (block.parallel_hands(), flagged, overhead):
        assert not solve_xy_phase(hopeless).known.any()


def test_it_repeats_over_a_day_of_the_high_band(real):
    table = real("ie613_hba/CalTable*")
    options = {"station": "IE613", "mode": 5, "dipoles": "generic", "caltable": table, "cross_hands": True}
    blocks = [next(lofarfa.read(path, average=10, **options)) for path in table.parent.glob("*xst.dat")]
    phases_deg = np.degrees([solve_xy_phase(block).phase[0] for block in blocks])
    assert len(phases_deg) == 6
    assert phases_deg.std() < 5
    assert phases_deg.mean() == pytest.approx(22, abs=3)


def test_calibrate_puts_it_into_the_gains_and_measures_the_sefd(tmp_path):
    sky = IndependentSky(OUTER, gains=random_gains(48), xy_phase_deg=70)
    frequencies_hz = [60e6, 64e6, 68e6, 72e6]
    for hz in frequencies_hz:
        sky.write_ms(tmp_path / f"{hz / 1e6:.0f}.ms", NOON_S + np.arange(2), [hz])
    lofarfa.calibrate(sorted(tmp_path.glob("*.ms")), tmp_path / "out", plot=False, workers=1)
    x, y = np.sign(h5parm_gains(tmp_path / "out")[0] / sky.true_gains(NOON_S, 60e6)).sum(axis=-1).T
    assert np.abs(np.angle(x / y, deg=True)).max() < 3

    autos_jy = IndependentSky(OUTER).observe([NOON_S], [64e6]).covariance[0, 0, :2].diagonal(0, 1, 2).real
    rows = Table.read(tmp_path / "out/sefd.ecsv")
    sefd_jy = rows["sefd"][rows["frequency"] == 64e6].value.reshape(48, 2).T
    assert np.median(sefd_jy / autos_jy, axis=1) == pytest.approx([1, 1], abs=0.1)
    assert np.median(Table.read(tmp_path / "out/antennas.ecsv")["sefd"]) == pytest.approx(
        sefd_jy.mean(), rel=0.1
    )
