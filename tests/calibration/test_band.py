"""The means over time and the fit over the band, against the truth."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lofarfa.calibration.band import fit_band
from lofarfa.calibration.gains_file import time_slots
from lofarfa.calibration.means import SubbandMeans
from lofarfa.calibration.records import SUMMARY, empty_records
from tests.calibration.results import phase_errors_deg


@given(st.integers(0, 2**32), st.floats(0, 200e-9))
def test_the_band_fit_copes_with_wraps_gaps_and_outliers(seed, most_delay_s):
    random = np.random.default_rng(seed)
    frequencies_hz = np.sort(random.choice(np.r_[150:230, 330:400], 40, replace=False)) * 195312.5
    delays_s, amplitudes = random.uniform(-1, 1, 20) * most_delay_s, random.uniform(0.6, 1.4, 20)
    truth = amplitudes * np.exp(2j * np.pi * (random.random(20) + frequencies_hz[:, None] * delays_s))
    gains = truth * np.exp(
        2j * np.pi * random.random((40, 1)) + 0.05 * random.normal(size=(40, 40)).view(complex)
    )
    spoilt = random.random(gains.shape) < 0.04
    spoilt[:30:6] = True
    gains[spoilt] *= np.exp(2j * np.pi * random.random(spoilt.sum()))
    errors = np.where(random.random(gains.shape) < 0.1, np.nan, 0.05)
    fit = fit_band(frequencies_hz, gains, errors, 3, frequencies_hz.mean())
    assert not fit.problem
    assert not fit.used[:30:6].any()
    assert np.abs(fit.delays_s - (delays_s - delays_s[3])).max() < 1e-9
    assert phase_errors_deg(fit.gains(frequencies_hz), truth).max() < 5
    assert np.ptp(np.log(fit.amplitudes / amplitudes)) < 0.08


def test_two_narrow_clusters_of_subbands_do_not_fix_the_delays():
    frequencies_hz = np.array([200, 201, 202, 380, 381, 382]) * 195312.5
    fit = fit_band(
        frequencies_hz, np.ones((6, 20), complex), np.full((6, 20), 0.05), 0, frequencies_hz.mean()
    )
    assert "whole turns" in fit.problem


@given(st.permutations(range(9)), st.integers(0, 9))
def test_the_majority_of_a_subbands_solutions_prevails(order, cut):
    phases = np.exp(2j * np.pi * np.random.default_rng(0).random((4, 30)))
    records = empty_records((9,), 30)
    records["gains"] = (phases[[0, 0, 0, 0, 0, 1, 1, 2, 3]] * 1j ** np.arange(9)[:, None])[order, None]
    records["errors"] = records["error"] = 0.05
    records["sound"] = True
    means = SubbandMeans(np.zeros(1), 30)
    for piece in np.split(records, [cut]):
        means.add(piece, np.ones((len(piece), 2), bool))
    assert (means.offered == 9).all()
    assert phase_errors_deg(means.gains, phases[0]).max() < 1e-3


def test_sweeps_and_simultaneous_subbands_share_time_slots():
    summaries = np.zeros(9, SUMMARY)
    summaries["duration_s"] = 1
    summaries["time_s"] = [0, 1, 2, 3, 4, 5, 10, 10.1, 20]
    summaries["frequency_hz"] = [1, 2, 3, 1, 2, 3, 4, 1, 1]
    slots, times_s = time_slots(summaries)
    assert slots.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 3]
    np.testing.assert_allclose(times_s, [1, 4, 10.05, 20])
