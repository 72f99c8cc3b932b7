"""Natural events stay, and clean data stay as they are."""

from dataclasses import replace

import numpy as np
import pytest
import yaml

import lofarfa
from benchmarks.populations import fluence_kept, natural_event
from lofarfa.formats.ms.writer import write_ms
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.subtract import SubtractTask
from lofarfa.settings.subtract import SubtractSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.simulation import Emitter
from tests.images import table
from tests.independent_sky import BRIGHT, IndependentSky, Point, random_gains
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
    second,
    transmitter,
)


def test_a_population_of_natural_events_keeps_its_fluence():
    assert min(fluence_kept(natural_event(seed)) for seed in range(40)) > 0.95


@pytest.mark.parametrize("xy_phase_deg", [0, 90])
@pytest.mark.parametrize(("elevation", "v"), [(13, 0), (20, 1), (60, -1)])
def test_events_under_another_sky_and_beam_stay(elevation, v, xy_phase_deg):
    times_s, place = TIMES_S[:4] + 4 * 3600, flare(170, elevation).source.ra_dec_deg
    event = Point("event", (place[0] + 60, place[1]), (1e5, 0, 0, v * 1e5), span_s=(times_s[2], times_s[3]))
    sky = IndependentSky(ARRAY, (*BRIGHT, event), gains=random_gains(48), xy_phase_deg=xy_phase_deg)
    _, found = clean(sky.observe(times_s, [HZ]))
    assert not found.change.touched.any() and kinds(found, removed=False) <= {"transient", "doubtful"}
    assert [seen.time_s for seen in found.detections] == [times_s[2]]


@pytest.mark.parametrize("dm", [10, 100])
def test_a_pulse_that_sweeps_through_fine_channels_is_no_carrier(dm):
    frequencies_hz = 30e6 + 12.2e3 * np.arange(16)
    arrivals_s = np.rint(4.149e15 * dm * (frequencies_hz**-2 - frequencies_hz[-1] ** -2))
    pulse = [
        flare(200, 50, 8, span_s=second(1 + arrival_s), band_hz=(hz - 1, hz + 1))
        for hz, arrival_s in zip(frequencies_hz, arrivals_s, strict=True)
    ]
    _, found = clean(in_one_subband(observe(*pulse, frequencies_hz=frequencies_hz, width_hz=12.2e3)))
    assert max(seen.odds for seen in found.detections) < 3 and not found.change.touched.any()


@pytest.mark.parametrize(("dm", "kind"), [(27, "dispersed"), (0, "polarised")])
def test_a_linearly_polarised_pulse_stays_if_it_sweeps_through_the_subbands(tmp_path, dm, kind):
    for hz in 1e6 * np.array([57, 58, 59, 60]):
        pulse = flare(200, 60, 3, jones=(1, 0.1), span_s=second(1 + round(4.149e15 * dm * (hz**-2 - HZ**-2))))
        write_ms(tmp_path / f"{hz:.0f}.ms", [observe(pulse, frequencies_hz=hz)], START_S)
    lofarfa.subtract(sorted(tmp_path.glob("*.ms")), tmp_path / "out", plot=False, **QUICK)
    assert list(table(tmp_path / "out" / ("kept.ecsv" if dm else "emitters.ecsv"))["class"]) == [kind] * 4
    (before,), (after,) = (lofarfa.read(folder / "58000000.ms") for folder in (tmp_path, tmp_path / "out"))
    assert np.array_equal(before.covariance, after.covariance) == bool(dm)


def test_a_swept_pulse_stays_while_a_named_source_goes(tmp_path):
    for hz in 1e6 * np.array([58, 59, 60]):
        pulse = flare(200, 60, 3, jones=(1, 0.1), span_s=second(1 + round(4.149e15 * 27 * (hz**-2 - HZ**-2))))
        write_ms(tmp_path / f"{hz:.0f}.ms", [observe(pulse, frequencies_hz=hz)], START_S)
    lofarfa.subtract(sorted(tmp_path.glob("*.ms")), tmp_path / "out", remove="CasA", plot=False, **QUICK)
    (before,), (after,) = (lofarfa.read(folder / "60000000.ms") for folder in (tmp_path, tmp_path / "out"))
    before, after = calibrated(before), calibrated(after)
    assert flux(after, pulse.source)[1] == pytest.approx(flux(before, pulse.source)[1], rel=0.02)
    assert abs(flux(after, catalogue.CAS_A)[1]) < 0.1 * flux(before, catalogue.CAS_A)[1]


@pytest.mark.parametrize("verb", ["image", "search"])
def test_a_later_search_gets_what_may_be_a_pulse(verb):
    block = observe(flare(200, 60, 3, jones=(1, 0.1)))
    done = SubtractTask(Policy(), SubtractSettings(), (verb,))(block)
    assert kinds(done.result) == {"polarised"} and done.result.change.touched.any()
    assert np.array_equal(done.block.covariance, block.covariance) == (verb == "search")


@pytest.mark.parametrize(("dec_deg", "kind"), [(21.884, "B1919+21"), (30, "polarised")])
def test_a_linearly_polarised_pulse_stays_if_it_comes_from_a_bright_pulsar(dec_deg, kind):
    pulse = flare(200, 60, 3, jones=(1, 0.1), source=catalogue.Source("pulse", (290.437, dec_deg)))
    _, found = clean(observe(pulse))
    assert [seen.kind for seen in found.detections] == [kind]
    assert found.change.touched.any() == (kind == "polarised")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("times_noise", "v"), [(3, 0), (300, 0), (300, 0.9), (1e4, 0)])
def test_a_solar_storm_stays_through_unknown_gains(times_noise, v, seed):
    noon, sun = TIMES_S - 6 * 3600, replace(catalogue.SUN, polarisation=(0, 0, v))
    levels = times_noise * 1e7 * np.random.default_rng(seed).uniform(0.2, 1.5, len(noon))
    storm = [
        Emitter(power=level, source=sun, jones=None, span_s=(time_s, time_s + 1))
        for level, time_s in zip(levels, noon, strict=True)
    ]
    assert not clean(observe(*storm, times_s=noon, seed=seed))[1].change.touched.any()


@pytest.mark.parametrize(("n_channels", "n_times"), [(256, 6), (16, 12), (1, 32)])
def test_a_clean_sky_is_untouched_at_any_channel_width(n_channels, n_times):
    width_hz = 191.0 if n_channels == 256 else 195312.5 / n_channels
    block = observe(
        frequencies_hz=HZ + width_hz * np.arange(n_channels),
        width_hz=width_hz,
        times_s=START_S + 0.5 + np.arange(n_times),
        diffuse=n_channels < 256,
    )
    bandpass = 1 - 0.2 * np.linspace(-1, 1, n_channels)[:, None, None] ** 4 * np.ones((2, 48))
    _, found = clean(in_one_subband(block.corrected(bandpass)))
    assert not found.change.touched.any() and not found.detections


@pytest.mark.parametrize("antenna_set", ["LBA_INNER", "LBA_OUTER"])
@pytest.mark.parametrize("goes", ["transmitter", "Cyg A"])
def test_faint_neighbours_lose_nothing(antenna_set, goes):
    array, losses = lofarfa.station_array("CS002", antenna_set), []
    sent, named = ([transmitter(power=1)], ()) if goes == "transmitter" else ([], (catalogue.CYG_A,))
    options = {"array": array, "frequencies_hz": 70e6, "times_s": TIMES_S[:3]}

    def cleaned_flux(source, *emitters):
        return flux(calibrated(clean(observe(*sent, *emitters, **options), remove=named)[0]), source).mean()

    for azimuth, elevation in ((135, 45), (100, 30), (230, 55), (300, 70)):
        faint = flare(azimuth, elevation, 0.15, span_s=(0, np.inf))
        whole = np.subtract(
            *(flux(calibrated(observe(*own, **options)), faint.source) for own in ([faint], []))
        )
        losses.append(1 - (cleaned_flux(faint.source, faint) - cleaned_flux(faint.source)) / whole.mean())
    assert np.abs(losses).max() < 0.02


def test_every_burst_goes_on_request_but_the_protected():
    event, spared = flare(200, 60), flare(20, 40, span_s=second(5))
    dirty, truth = observe(event, spared), observe(spared)
    cleaned, found = clean(dirty, bursts=True, protect=(spared.source,))
    assert kinds(found) == {"transient"} and np.flatnonzero(found.change.touched).tolist() == [3]
    assert abs(flux(calibrated(cleaned), event.source)[3] / flux(calibrated(dirty), event.source)[3]) < 0.05
    assert left_db(cleaned, dirty, truth) < -10


def test_what_is_in_doubt_is_kept_and_listed_with_its_odds(tmp_path):
    block = observe(transmitter(80, 50, 0.03, span_s=second(3), jones=(1, 0.6))).parallel_hands()
    write_ms(tmp_path / "in.ms", [block], START_S)
    notes = lofarfa.subtract(tmp_path / "in.ms", tmp_path / "careful", odds=1e4, **QUICK).notes
    (kept,) = table(tmp_path / "careful/kept.ecsv")
    assert kept["class"] == "doubtful" and 1 < kept["odds"] < 1e4 and "1 are in doubt" in " ".join(notes)
    lofarfa.subtract(tmp_path / "in.ms", tmp_path / "bold", odds=kept["odds"] / 1.1, **QUICK)
    assert list(table(tmp_path / "bold/emitters.ecsv")["odds"]) == [kept["odds"]]


def test_the_target_of_a_light_curve_is_protected(tmp_path):
    pulse = flare(200, 50, 3, jones=(1, 0))
    write_ms(tmp_path / "in.ms", [observe(pulse)], START_S)
    lofarfa.subtract(tmp_path / "in.ms", tmp_path / "alone", plot=False, **QUICK)
    assert list(table(tmp_path / "alone/emitters.ecsv")["class"]) == ["polarised"]
    image = {"light_curve": ["{:.3f},{:.3f}".format(*pulse.source.ra_dec_deg)], "snapshots": True, "size": 64}
    recipe = {"inputs": "in.ms", "stages": ["calibrate", "subtract", {"image": image}]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    lofarfa.run(tmp_path / "recipe.yaml", tmp_path / "out", plot=False, **QUICK)
    assert not len(table(tmp_path / "out/subtract/emitters.ecsv"))
    assert table(tmp_path / "out/subtract/kept.ecsv")["time"] == frames.iso_time(TIMES_S[3])
