"""Every class that deletes data, and a population of interferers. Tracking arrays are in test_cleaning."""

from dataclasses import replace

import numpy as np
import pytest

import lofarfa
from benchmarks.populations import interferer, is_gone
from lofarfa.formats.ms.writer import write_ms
from lofarfa.rfi.classify import RFI_CLASSES
from lofarfa.rfi.events import classify_event
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.predict import matrix_to_products, products_to_matrix
from lofarfa.sky.simulation import Emitter, sample_covariance
from tests.images import table
from tests.rfi.scenes import (
    ARRAY,
    HZ,
    QUICK,
    START_S,
    TIMES_S,
    calibrated,
    clean,
    flare,
    flux,
    in_one_subband,
    kinds,
    left_db,
    observe,
    random_columns,
    second,
    transmitter,
)

UNPOLARISED = {"jones": None, "power": 0.05}
#: Each has one sign of RFI, and is else like the sky.
ONE_SIGN = {
    "horizon": [transmitter(span_s=second(3), **UNPOLARISED)],
    "near-field": [Emitter(point_enu_m=np.array([250, 250, 120]), span_s=second(3), **UNPOLARISED)],
    "polarised": [transmitter(80, 55, 0.05, span_s=second(3), jones=(1, 0.2))],
    "moving": [transmitter(80 + time, 55, span_s=second(time), **UNPOLARISED) for time in (2, 3, 4)],
    "strong": [transmitter(80, 55, 100, span_s=second(3), jones=None)],
    "scattered": [transmitter(100 + 25 * n, 15 + 2 * n, 0.2, span_s=second(3), jones=None) for n in range(4)],
}


@pytest.mark.parametrize("kind", ONE_SIGN)
def test_one_sign_is_enough(kind):
    dirty, truth = observe(*ONE_SIGN[kind]), observe()
    cleaned, found = clean(dirty)
    assert kinds(found) == {kind} and not kinds(found, removed=False)
    assert all(seen.odds >= 20 for seen in found.detections) and left_db(cleaned, dirty, truth) < -18


def test_a_carrier_goes_though_it_is_unpolarised_and_high():
    channels = {"frequencies_hz": HZ + 3e3 * np.arange(16), "width_hz": 3e3}
    carrier = transmitter(80, 55, band_hz=(HZ + 8e3, HZ + 10e3), **UNPOLARISED)
    _, found = clean(in_one_subband(observe(carrier, **channels)))
    assert kinds(found) == {"narrow-band"} and (found.change.touched == (np.arange(16) == 3)).all()


def test_a_fault_in_the_electronics_goes():
    truth = observe()
    signature = random_columns(0, 2, 48) * np.sqrt(0.02 * truth.covariance[0, 0, 0, 0, 0].real)
    dirty = replace(truth, covariance=truth.covariance.copy())
    dirty.covariance[3, 0] += signature[[0, 1, 0, 1], :, None] * signature[[0, 1, 1, 0], None].conj()
    cleaned, found = clean(dirty)
    assert kinds(found) == {"local"} and left_db(cleaned, dirty, truth) < -18


@pytest.mark.parametrize("power", [0.03, 8e-4], ids=["a factor", "too faint for one"])
def test_a_mast_goes_once_the_sky_has_turned_and_a_new_source_stays(tmp_path, power):
    source, mast = flare(250, 50, span_s=(0, np.inf)), transmitter(170, 20, power, jones=None)
    for hour in range(3):
        write_ms(tmp_path / f"{hour}.ms", [observe(source, mast, times_s=TIMES_S[:1] + 3600 * hour)], START_S)
    lofarfa.subtract(tmp_path / "0.ms", tmp_path / "alone", plot=False, **QUICK)
    assert not len(table(tmp_path / "alone/emitters.ecsv"))
    lofarfa.subtract(sorted(tmp_path.glob("*.ms")), tmp_path / "out", plot=False, **QUICK)
    rows = table(tmp_path / "out/emitters.ecsv")
    assert list(rows["class"]) == ["ground-fixed"] * 3 and set(rows["emitter"]) == {1}
    np.testing.assert_allclose(rows["azimuth"], 170, atol=1)
    blocks = (
        *lofarfa.read(tmp_path / "out/0.ms"),
        *(observe(source, *own, times_s=TIMES_S[:1]) for own in ([mast], [])),
    )
    after, before, truth = (flux(calibrated(block), flare(170, 20).source) for block in blocks)
    assert abs(after - truth) < 0.15 * (before - truth)


@pytest.mark.parametrize(("offset_deg", "kind"), [(1, "in-field"), (40, "off-field")])
def test_dishes_lose_a_burst_from_outside_their_field_alone(offset_deg, kind):
    random, hz, count = np.random.default_rng(0), 300e6, len(ARRAY)
    dishes = AntennaArray(
        "dishes", ARRAY.antenna_names, 4 * ARRAY.itrf_m - 3 * ARRAY.centre_itrf_m, diameter_m=25
    )
    centre, place = frames.enu_direction(180, [80, 80 - offset_deg]) @ dishes.icrs_to_enu(START_S)
    empty = replace(
        observe(diffuse=False, sources=()), array=dishes, phase_centre=centre, frequencies_hz=np.array([hz])
    )
    gains = np.exp(2j * np.pi * random.random(2 * count))

    def observed(burst_power):
        matrices = []
        for time in range(len(TIMES_S)):
            waves = empty.steering(time, 0, np.array([centre, place])) * np.sqrt(
                [0.02, burst_power * (time == 3)]
            )
            model = np.kron(np.eye(2), waves @ waves.conj().T) + np.eye(2 * count)
            matrices.append(
                sample_covariance(model, 2e5, np.random.default_rng(time)) * np.outer(gains, gains.conj())
            )
        return replace(empty, covariance=matrix_to_products(np.array(matrices))[:, None])

    dirty, truth = observed(0.05), observed(0)
    cleaned, found = clean(dirty)
    assert {seen.kind for seen in found.detections} == {kind}
    assert np.flatnonzero(found.change.touched).tolist() == [3] * (kind == "off-field")
    assert kind == "in-field" or left_db(cleaned, dirty, truth) < -15


def test_no_class_lacks_a_test():
    assert set(RFI_CLASSES) == {*ONE_SIGN, "narrow-band", "local", "ground-fixed", "off-field", "signature"}


def test_a_population_of_interferers_goes():
    assert sum(is_gone(interferer(seed))[0] for seed in range(24)) >= 23


@pytest.mark.parametrize(
    ("power", "jones", "is_rfi"),
    [
        (2.5e-4, None, False),
        (2.5e-4, (1, 1j), False),
        (0.05, None, False),
        (0.05, (1, 1j), False),
        (0.005, (1, 0), True),
    ],
)
def test_an_event_in_an_image_is_classified(power, jones, is_rfi):
    block = observe(transmitter(80, 55, power, span_s=second(3), jones=jones), gain_spread=0)
    matrices = products_to_matrix(block.covariance[:, 0]) / block.covariance[0, 0, 0].diagonal().real.mean()
    excess, present = matrices[3] - matrices[4:].mean(axis=0), ~np.eye(96, dtype=bool)
    found = classify_event(excess, present, ARRAY, TIMES_S[3], HZ, frames.enu_direction(80, 55))
    assert found.is_rfi == is_rfi
