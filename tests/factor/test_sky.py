"""Masks and default fits, on real stations and on simulated skies."""

import re

import numpy as np
import pytest

from lofarfa.errors import InputError
from lofarfa.factor import fisher_score, fit_factors
from lofarfa.formats.ingest import ingest
from lofarfa.formats.inputs import open_input
from lofarfa.settings.common import InputSettings
from lofarfa.sky import stations
from lofarfa.sky.mask import baseline_mask, choose_mask
from tests.factor import scenes
from tests.factor.scenes import captured, least_noise_eigenvalue

INNER, OUTER = (stations.station_array("CS002", name) for name in ("LBA_INNER", "LBA_OUTER"))


def fitted(case, n_factors=None, samples=1, **options):
    return fit_factors(
        case.covariance, n_factors, mask=case.mask, n_samples=samples * case.n_samples, **options
    )


def test_the_mask_holds_the_baselines_below_its_length():
    masks = baseline_mask([[0, 0, 0], [3, 4, 0], [3, 4, 12]], [299_792_458, 2 * 299_792_458], 12.5)
    assert masks.astype(int).tolist() == [
        [[1, 1, 0], [1, 1, 1], [0, 1, 1]],
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]],
    ]


def test_the_default_mask_shortens_only_on_a_compact_field():
    mask, length = choose_mask(OUTER.enu_m, 45e6)
    assert length == 4 and (mask == baseline_mask(OUTER.enu_m, 45e6)).all()
    for frequency_hz in (10e6, 30e6, 45e6):
        mask, length = choose_mask(INNER.enu_m, frequency_hz, n_factors=6)
        assert length < 4 and (~mask).sum(axis=1).min() > 6 and (~mask).mean() > 0.32


def test_too_long_a_mask_is_refused_with_the_longest_that_will_do():
    with pytest.raises(InputError, match="use at most") as refusal:
        choose_mask(INNER.enu_m, 45e6, 4, n_factors=3)
    longest = float(re.search(r"at most (\S+)", str(refusal.value))[1])
    assert choose_mask(INNER.enu_m, 45e6, longest, n_factors=3)[1] == longest
    with pytest.raises(InputError):
        choose_mask(INNER.enu_m, 45e6, longest + 0.011, n_factors=3)


def test_absent_antennas_do_not_shorten_the_mask():
    present = np.ones((48, 48), bool)
    present[5] = present[:, 5] = False
    assert choose_mask(OUTER.enu_m, 45e6, present=present)[1] == 4
    assert choose_mask(OUTER.enu_m, 45e6, present=present & False)[1] == 4


@pytest.mark.parametrize(
    ("array", "frequency_hz"),
    [
        (OUTER, 45e6),
        (OUTER, 67e6),
        (stations.station_array("DE603", "LBA_INNER"), 58e6),
        (stations.superterp_array(6), 58e6),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_factors_are_the_two_sources_and_not_the_galaxy(array, frequency_hz):
    case = scenes.simulated(array, frequency_hz)
    fit = fitted(case)
    assert (fit.status, fit.n_factors) == ("ok", 2)
    assert min(captured(fit, case.signatures[name]) for name in ("Cas A", "Cyg A")) > 0.98


def test_a_compact_field_still_shows_both_sources():
    case = scenes.simulated(INNER, 45e6)
    fit = fitted(case)
    assert fit.status == "ok"
    assert min(captured(fit, case.signatures[name]) for name in ("Cas A", "Cyg A")) > 0.5


@pytest.mark.parametrize("hour", [2, 10])
def test_a_factor_that_lies_mostly_on_masked_baselines_settles(hour):
    case = scenes.simulated(stations.station_array("PL610", "LBA_INNER"), 51e6, f"2020-11-11T{hour:02}:00:00")
    fit = fitted(case)
    maximum = fitted(case, int(fit.n_factors), solver="scoring")
    assert fit.iterations <= 15 and fit.log_likelihood > maximum.log_likelihood - 0.5


def test_both_sources_without_autocorrelations_and_with_a_tenth_flagged():
    case = scenes.simulated(OUTER, 58e6)
    flags = np.triu(np.random.default_rng(0).random((48, 48)) < 0.1) | np.eye(48, dtype=bool)
    fit = fitted(case._replace(covariance=np.where(flags | flags.T, np.nan, case.covariance)))
    assert (fit.status, fit.n_factors, fit.method) == ("ok", 2, "least-squares")
    assert min(captured(fit, case.signatures[name]) for name in ("Cas A", "Cyg A")) > 0.98


@pytest.fixture(scope="module", params=scenes.ANTENNA_SETS)
def station(request, real):
    return list(scenes.station_cases(real(request.param)))


def test_default_fits_converge_to_the_maximum_and_hold_cas_a(station):
    for case in station:
        fit = fitted(case)
        assert (fit.status, fit.method) == ("ok", "likelihood"), case.name
        # CS501's table is eight years old, and an interferer outshines the sky in its subband 410.
        least = 0.35 if "cs501" in case.name else 0.75
        assert "sb410" in case.name or captured(fit, case.signatures["Cas A"]) > least, case.name
        # Claiming more samples tightens the stopping rule, and leaves the maximum where it is.
        assert fitted(case, fit.n_factors, 100).log_likelihood / 100 - fit.log_likelihood < 0.5, case.name


def test_the_score_vanishes_at_a_real_maximum(station):
    case = station[0]
    fit = fitted(case, 2, 1e4)
    used = np.ix_(fit.used, fit.used)
    amplitude = np.sqrt(case.covariance[used].diagonal().real)
    by_loadings, by_noise = fisher_score(
        case.covariance[used], fit.loadings[fit.used], fit.noise[used], case.mask[used]
    )
    assert np.abs(by_loadings * amplitude[:, None]).max() < 1e-5
    assert np.abs(by_noise * np.outer(amplitude, amplitude)).max() < 1e-5


def test_surplus_factors_leave_the_noise_positive(station):
    for case, n_factors in zip(station[::9], (4, 5, 3, 6, 5, 6), strict=False):
        fit = fitted(case, n_factors)
        assert fit.converged and least_noise_eigenvalue(fit) >= 0, case.name


@pytest.mark.parametrize(
    ("name", "fallback"), [("aavs2", ""), ("aavs3", ""), ("s8-6", "ruined autocorrelations")]
)
def test_ska_stations(real_ms, name, fallback):
    block = ingest(open_input(real_ms(name), InputSettings())[0], 10)
    case = next(scenes.cases_of(block, name))
    fit = fitted(case)
    assert (fit.status, fit.fallback) == ("ok", fallback)
    assert 1 <= fit.n_factors <= 3
    assert fallback or captured(fit, case.signatures["Sun"]) > 0.5
