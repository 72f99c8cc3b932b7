from dataclasses import replace

import numpy as np
import pytest

import lofarfa
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames
from lofarfa.sky.simulation import Emitter
from tests.images import table
from tests.rfi import scenes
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
    kinds,
    left_db,
    observe,
    second,
    transmitter,
)


@pytest.mark.parametrize("span_s", [(0, np.inf), second(2, 4)], ids=["steady", "intermittent"])
def test_a_transmitter_goes_while_a_flare_and_the_sources_stay(span_s):
    event = flare(200, 60)
    dirty, truth, bare = observe(event, transmitter(span_s=span_s)), observe(event), observe()
    cleaned, found = clean(dirty)
    assert kinds(found) == {"horizon"} and kinds(found, removed=False) == {"transient"}
    for hand in range(4):
        assert left_db(cleaned, dirty, truth, np.s_[2:6, 0, hand]) < -30
    cleaned, truth, bare = (calibrated(block) for block in (cleaned, truth, bare))
    kept, whole = (flux(block, event.source)[3] - flux(bare, event.source)[3] for block in (cleaned, truth))
    assert kept == pytest.approx(whole, rel=0.03)
    for source in (catalogue.CAS_A, catalogue.CYG_A):
        assert flux(cleaned, source).mean() == pytest.approx(flux(truth, source).mean(), rel=0.01)


@pytest.mark.parametrize("hours", [0, 7, 13, 19])
@pytest.mark.parametrize(
    ("antenna_set", "hz"),
    [("LBA_OUTER", 70e6), ("LBA_OUTER", 12e6), ("LBA_INNER", 25e6), ("LBA_INNER", 10e6)],
)
def test_a_quiet_sky_is_never_touched(hours, antenna_set, hz):
    array = lofarfa.station_array("CS103", antenna_set)
    block = observe(array=array, frequencies_hz=hz, times_s=TIMES_S[:4] + 3600 * hours)
    assert not clean(block)[1].change.touched.any()


def test_snapshots_hours_apart_share_no_reference():
    times_s = np.concatenate([TIMES_S[:3], TIMES_S[:3] + 7200])
    dirty, truth = observe(transmitter(), times_s=times_s), observe(times_s=times_s)
    assert left_db(clean(dirty)[0], dirty, truth) < -27
    assert not clean(truth)[1].change.touched.any()


def test_an_emitter_that_moves_through_every_integration_goes():
    dirty = observe(*(transmitter(100 + 3 * time, 20, 1, span_s=second(time)) for time in range(8)))
    assert left_db(clean(dirty)[0], dirty, observe()) < -27


def test_scintillation_and_drifting_gains_are_no_interference():
    random = np.random.default_rng(0)
    flickers = [
        Emitter(power=random.uniform(2e3, 5e4), jones=None, span_s=second(time), source=astray)
        for time in range(8)
        for source in catalogue.SOURCES[:2]
        for astray in [catalogue.Source("", tuple(source.ra_dec_deg + 0.5 * random.normal(size=2)))]
    ]
    drifts = np.exp(random.normal(size=(8, 1, 2, 48, 2)) @ [0.02, 0.05j])
    block = observe(*flickers, sources=catalogue.SOURCES[2:]).corrected(drifts)
    assert not clean(block)[1].change.touched.any()


def test_a_burst_of_the_low_sun_stays():
    noon = TIMES_S - 5.5 * 3600
    burst = Emitter(power=3e7, source=catalogue.SUN, span_s=(noon[2], noon[5]))
    _, found = clean(observe(burst, times_s=noon))
    assert kinds(found, removed=False) == {"Sun"} and not found.change.touched.any()


def test_a_low_reflection_goes_unless_its_place_is_protected():
    event = flare(200, 20, 5, jones=(1, -0.6))
    assert kinds(clean(observe(event))[1]) == {"polarised"}
    assert not clean(observe(event), protect=(event.source,))[1].change.touched.any()


def test_a_low_flare_stays_and_a_high_reflection_goes(tmp_path):
    reflection = transmitter(80, 55, 0.05, span_s=second(6), band_hz=(59.9e6, 60.1e6), jones=(1, 0.5))
    for hz in (58e6, HZ, 62e6):
        write_ms(
            tmp_path / f"{hz:.0f}.ms", [observe(flare(200, 20, 5), reflection, frequencies_hz=hz)], START_S
        )
    lofarfa.subtract(sorted(tmp_path.glob("*.ms")), tmp_path / "out", **QUICK)
    (removed,), kept = (table(tmp_path / "out" / name) for name in ("emitters.ecsv", "kept.ecsv"))
    assert (removed["class"], removed["frequency"]) == ("polarised", HZ)
    assert list(kept["class"]) == ["broadband"] * 3


def test_narrow_interference_leaves_the_other_channels_bit_for_bit():
    channels = {"frequencies_hz": HZ + 12e3 * np.arange(8), "width_hz": 12e3, "times_s": TIMES_S[:3]}
    carrier = transmitter(80, 55, 1, band_hz=(HZ + 20e3, HZ + 40e3))
    dirty, truth = scenes.in_one_subband(observe(carrier, **channels)), observe(**channels)
    cleaned, found = clean(dirty)
    assert kinds(found) == {"narrow-band"}
    assert (found.change.touched == np.isin(np.arange(8), [2, 3])).all()
    assert left_db(cleaned, dirty, truth, np.s_[:, 2:4]) < -22


def test_averaging_finds_what_one_integration_hides():
    times_s = START_S + 0.5 + np.arange(24)
    block = observe(transmitter(power=3.8e-4, span_s=second(8, 8)), times_s=times_s)
    assert not kinds(clean(block)[1])
    assert np.flatnonzero(clean(block, average_s=8)[1].change.touched).tolist() == list(range(8, 16))


def test_projection_leaves_nothing_along_the_signature():
    dirty = observe(transmitter(), gain_spread=0)
    cleaned, _ = clean(dirty, project=True)
    vector = np.kron(
        [1, 0.8 + 0.6j], frames.steering(ARRAY.enu_m, HZ, frames.enu_direction(135, 0)[None])[:, 0]
    )
    before, after = (
        np.block([[c[0], c[2]], [c[3], c[1]]]) for c in (dirty.covariance[0, 0], cleaned.covariance[0, 0])
    )
    values = np.linalg.eigvalsh(after)
    assert abs(values[0]) < 1e-3 * values[1]
    assert np.vdot(vector, after @ vector).real < 1e-3 * np.vdot(vector, before @ vector).real


def test_all_bright_factors_go_but_the_protected():
    block = observe(gain_spread=0)
    cleaned, _ = clean(block, everything=True, protect=(catalogue.CYG_A,))
    shares = [flux(cleaned, source).mean() / flux(block, source).mean() for source in catalogue.SOURCES[:2]]
    assert shares == pytest.approx([0, 1], abs=0.05)


def test_named_sources_go_with_unknown_gains_in_all_four_products():
    gone = (catalogue.CAS_A, catalogue.CYG_A)
    dirty = observe(transmitter(span_s=second(2)), sample_noise=False)
    truth = observe(sources=catalogue.SOURCES[2:], sample_noise=False)
    cleaned, found = clean(dirty, remove=gone)
    assert kinds(found) == {"horizon", "Cas A", "Cyg A"}
    assert left_db(cleaned, dirty, truth, np.s_[3:]) < -16


@pytest.mark.parametrize("lack", ["cross hands", "autocorrelations", "baselines"])
def test_incomplete_data_are_cleaned(lack):
    dirty, truth = observe(transmitter(span_s=second(2, 2))), observe()
    if lack == "cross hands":
        dirty, truth = dirty.parallel_hands(), truth.parallel_hands()
    else:
        missing = np.random.default_rng(0).random((48, 48)) < 0.1
        missing = np.eye(48, dtype=bool) if lack == "autocorrelations" else missing | missing.T
        dirty.covariance[..., missing] = dirty.covariance[:, :, :, 5] = dirty.covariance[..., 5] = np.nan
        dirty.covariance[6] = np.nan
    cleaned, found = clean(dirty)
    assert np.flatnonzero(found.change.touched).tolist() == [2, 3]
    assert left_db(cleaned, dirty, truth, np.s_[2:4]) < -30


def test_a_second_beyond_repair_is_flagged():
    block = observe()
    junk = np.random.default_rng(0).normal(size=(2, 48, 48))
    block.covariance[4, 0, :2] += 0.3 * block.covariance[4, 0, 0, 0, 0] * (junk + junk.swapaxes(1, 2))
    cleaned, found = clean(block)
    assert np.flatnonzero(found.change.touched).tolist() == [4] and np.isnan(cleaned.covariance[4]).all()
    assert sum(row["status"] != "ok" for row in found.fits) == 1


@pytest.fixture(scope="module")
def beamformed(real_ms):
    """Real LOFAR stations, with a bright target added and arbitrary gains."""
    from lofarfa.formats.ingest import ingest
    from lofarfa.formats.inputs import open_input
    from lofarfa.settings.common import InputSettings

    (chunk,) = open_input(real_ms("lofar_hba_7_stations"), InputSettings())
    block = ingest(chunk, cross_hands=True, channels=True)
    size = np.nanmedian(np.abs(block.covariance))
    gains = np.exp(2j * np.pi * np.random.default_rng(1).random(len(block.array)))

    def wave(direction, amounts, coherency):
        """Of (time, channel) amounts, from a function of time."""
        added = np.zeros_like(block.covariance)
        for time, channel in np.argwhere(np.broadcast_to(amounts, added.shape[:2])):
            vector = gains * block.steering(time, channel, direction(block.times_s[time])[None])[:, 0]
            added[time, channel] = np.multiply.outer(coherency, np.outer(vector, vector.conj()))
        return size * added * np.broadcast_to(amounts, added.shape[:2])[..., None, None, None]

    def target(amounts):
        return wave(lambda _: block.phase_centre, amounts, [1, 1, 0, 0])

    def ground(amounts):
        return wave(
            lambda time_s: frames.enu_direction(70, 0) @ block.array.icrs_to_enu(time_s), amounts, [1] * 4
        )

    return replace(block, covariance=block.covariance + target(3)), target, ground


@pytest.mark.parametrize("where", [np.s_[5], np.s_[:, 20:23], np.s_[:]], ids=["burst", "narrow", "steady"])
def test_beamformed_stations_lose_interference_and_keep_their_target(beamformed, where):
    truth, _, ground = beamformed
    amounts = np.zeros(truth.n_samples.shape)
    amounts[where] = 100
    dirty = replace(truth, covariance=truth.covariance + ground(amounts))
    cleaned, found = clean(dirty)
    assert left_db(cleaned, dirty, truth) < -15
    assert not found.change.touched[amounts == 0].any()


def test_a_flaring_target_stays(beamformed):
    truth, target, _ = beamformed
    amounts = np.zeros(truth.n_samples.shape)
    amounts[5] = 100
    assert not clean(replace(truth, covariance=truth.covariance + target(amounts)))[1].change.touched.any()
