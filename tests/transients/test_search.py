"""Whole searches of simulated skies."""

from dataclasses import replace

import numpy as np
import pytest
import yaml

import lofarfa
from lofarfa.formats.ms.writer import write_ms
from lofarfa.sky import catalogue, frames, stations
from lofarfa.sky.simulation import Emitter, Scene
from tests.transients.scenes import START_S, Flare, matches, pulls, read, simulate, toward

ARRAY = stations.station_array("CS002", "LBA_OUTER")
STATION = {"station": "CS002", "antenna_set": "LBA_OUTER"}
HZ = 300 * 195312.5
NOON_S = START_S - 6 * 3600
MAST = Emitter(power=3, point_enu_m=np.array([900.0, 400, 20]))


def flare(azimuth, elevation, after_s, duration_s, flux, start_s=START_S, **more):
    return Flare(toward(ARRAY, start_s, azimuth, elevation), start_s + after_s, duration_s, flux, **more)


def searched(inputs, folder, **options):
    lofarfa.search(inputs, folder / "out", **{"workers": 1, "plot": False, "quiet": True} | options)
    return read(folder / "out", "candidates"), read(folder / "out", "vetoed")


def each_once(table, flares):
    found = [matches(table, one, 1.3) for one in flares]
    assert [len(rows) for rows in found] == [1] * len(flares) and len(table) == len(flares)
    return [rows[0] for rows in found]


FLARES = [
    flare(150, 60, 20, 1, 900),
    flare(330, 45, 62, 5, 600),
    flare(200, 75, 85, 24, 250),  # beside Cyg A
    flare(150, 60, 148, 4, 600),  # the first one again, across the border of two units
    flare(120, 50, 170, 3, 3e5),  # far brighter than Cas A
    flare(20, 55, 40, 2, 3000, polarisation=(0, 0, 0.8)),
]


@pytest.fixture(scope="module")
def flaring(tmp_path_factory):
    """Raw data, whose bright sources scintillate."""
    folder = tmp_path_factory.mktemp("flaring")
    ideal = simulate(folder, Scene(array=ARRAY, gain_spread=1), [HZ], 300, FLARES, index=0.3, raw=True)
    return folder, ideal


def test_each_flare_is_one_candidate_with_its_true_values(flaring, tmp_path):
    table, vetoed = searched(flaring[0], tmp_path, plot=True, **STATION)
    rows = each_once(table, FLARES)
    assert list(table["snr"]) == sorted(table["snr"], reverse=True)
    for row, truth, ideal in zip(rows[:4], FLARES, flaring[1], strict=False):
        assert row["snr"] > (0.55 if truth.duration_s > 8 else 0.75) * ideal
        assert row["duration"] == pytest.approx(truth.duration_s, rel=0.25)
    assert np.abs([pulls(row, truth) for row, truth in zip(rows, FLARES, strict=True)]).max() < 3.5
    assert rows[-1]["polarised"] == pytest.approx(0.8, abs=0.15)
    assert set(vetoed["class"]) == {"scintillation"} and {"Cas A", "Cyg A"} <= set(vetoed["source"])

    page = (tmp_path / "out/report.html").read_text()
    assert page.count("data:image/png") == len(FLARES) and "scintillation of Cas A" in page
    facts = yaml.safe_load((tmp_path / "out/run.yaml").read_text())["record"]["search"]
    (limits,) = read(tmp_path / "out", "sensitivity")
    assert facts["searched_s"] == limits["searched"] == 300
    assert limits["limit_60"] / facts["threshold"] == pytest.approx(900 / flaring[1][0], rel=0.25)


def test_a_faint_long_flare_is_found_at_the_edge_of_a_unit(tmp_path):
    """Without the next unit's samples, the steady sky would take up half of it."""
    edge = flare(150, 60, 128, 32, 160)
    (ideal,) = simulate(tmp_path / "in", Scene(array=ARRAY), [HZ], 320, [edge])
    (row,) = each_once(searched(tmp_path / "in", tmp_path)[0], [edge])
    assert ideal < 14 and row["duration"] == pytest.approx(32, rel=0.25)


def test_measurement_sets_of_different_hours_are_searched_in_one_run(tmp_path):
    for start_s in (START_S, later_s := START_S + 3600):
        flares = [flare(150, 60, 5, 1, 2000, start_s=later_s)]
        simulate(tmp_path / "in", Scene(array=ARRAY), [HZ], 10, flares, start_s=start_s)
    each_once(searched(tmp_path / "in", tmp_path)[0], flares)


def test_watching_finds_the_same(flaring, tmp_path):
    table, _ = searched(flaring[0], tmp_path, watch=True, idle=0, longest=8, **STATION)
    short = [one for one in FLARES if one.duration_s < 8]
    assert all(len(matches(table, one, 1.3)) == 1 for one in short) and len(table) <= len(FLARES) + 1
    page, limits = (tmp_path / "out/report.html").read_text(), read(tmp_path / "out", "sensitivity")
    assert "still watching" not in page and limits["searched"] == 300

    again, _ = searched(flaring[0], tmp_path, watch=True, idle=0, longest=8, **STATION)
    assert list(again["time"]) == list(table["time"]) and read(tmp_path / "out", "sensitivity") == limits
    assert f"{len(table)} candidates" in (tmp_path / "out/report.html").read_text()


def test_a_recipe_calibrates_cleans_and_searches(flaring, tmp_path):
    recipe = {"inputs": [str(flaring[0])], "settings": STATION, "stages": ["calibrate", "subtract", "search"]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    lofarfa.run(tmp_path / "recipe.yaml", tmp_path / "out", workers=1, plot=False, quiet=True)
    each_once(read(tmp_path / "out/search", "candidates"), FLARES)


def test_a_recipe_finds_and_measures_in_the_cleaned_data_alone(tmp_path):
    """In two files, so that each has a neighbour with the interferer still in it."""
    scene = Scene(array=ARRAY, emitters=(replace(MAST, power=100),))
    faint = flare(150, 60, 14, 1, 900)
    ideal = simulate(tmp_path / "quiet", Scene(array=ARRAY), [HZ], 16, [faint])[0]
    for start_s in (START_S, START_S + 16):
        simulate(tmp_path / "in", scene, [HZ], 16, [faint], start_s=start_s)
    recipe = {"inputs": [str(tmp_path / "in")], "stages": ["subtract", "search"]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    lofarfa.run(tmp_path / "recipe.yaml", tmp_path / "out", workers=1, plot=False, quiet=True)
    (row,) = each_once(read(tmp_path / "out/search", "candidates"), [faint])
    assert row["snr"] > 0.75 * ideal and np.abs(pulls(row, faint)).max() < 3.5
    assert not len(read(tmp_path / "out/search", "vetoed"))


def test_a_steady_transmitter_that_outshines_the_sky_costs_little(tmp_path):
    faint = flare(150, 60, 10, 1, 900)
    ideal = simulate(tmp_path / "quiet", Scene(array=ARRAY), [HZ], 20, [faint])[0]
    simulate(tmp_path / "in", Scene(array=ARRAY, emitters=(MAST,)), [HZ], 20, [faint])
    (row,) = each_once(searched(tmp_path / "in", tmp_path)[0], [faint])
    assert row["snr"] > 0.75 * ideal


def test_pulses_that_no_subband_shows_are_found_with_their_dm(tmp_path):
    pulses = [
        flare(200, 60, 8.3, 1, 370, dm=10, top_hz=70e6),
        flare(130, 55, 6.6, 2, 240, dm=40, top_hz=70e6),
        flare(330, 60, 5.1, 1, 360, dm=100, top_hz=70e6),
    ]
    frequencies_hz = np.linspace(58e6, 70e6, 10)
    ideal = simulate(tmp_path / "in", Scene(array=ARRAY, gain_spread=0.03), frequencies_hz, 56, pulses)
    assert ideal.max() / np.sqrt(len(frequencies_hz)) < 4.5
    rows = each_once(searched(tmp_path / "in", tmp_path)[0], pulses)
    assert [row["dm"] for row in rows] == pytest.approx([10, 40, 100], rel=0.1)
    assert np.mean([row["snr"] for row in rows] / ideal) > 0.85


def test_rfi_is_vetoed_and_a_flare_beside_it_is_kept(tmp_path):
    def span(first_s, last_s):
        return START_S + first_s, START_S + last_s

    emitters = (
        Emitter(power=0.5, direction_enu=frames.enu_direction(84, 2), span_s=span(5, 12), jones=(1, 0.7)),
        Emitter(power=0.2, point_enu_m=np.array([60.0, -40, 2]), span_s=span(20, 23)),
        Emitter(power=0.01, direction_enu=frames.enu_direction(100, 18), span_s=span(30, 31), jones=(1, 0.9)),
        Emitter(power=0.3, direction_enu=frames.enu_direction(290, 1), jones=(0.5, 1)),
    )
    flares = [flare(170, 60, 7, 1, 1100), flare(330, 50, 21, 1, 1300)]
    simulate(tmp_path / "in", Scene(array=ARRAY, emitters=emitters), [HZ], 40, flares)
    table, vetoed = searched(tmp_path / "in", tmp_path)
    assert np.abs(pulls(each_once(table, flares)[0], flares[0])).max() < 3
    assert len(vetoed) <= len(emitters) + 1
    assert {"horizon", "near-field", "polarised"} <= set(vetoed["class"]) and all(vetoed["reason"])
    assert any(reason.startswith("steady") for reason in vetoed["reason"])


def test_bursts_of_the_sun_and_jupiter_are_named_but_their_scintillation_is_none(tmp_path):
    start_s = NOON_S + 3 * 3600
    bursts = [
        Flare(source.direction(start_s), start_s + after_s, 2, flux)
        for source, after_s, flux in ((catalogue.SUN, 30, 3e5), (catalogue.JUPITER, 70, 3e4))
    ]
    simulate(tmp_path / "in", Scene(array=ARRAY), [HZ], 100, bursts, index=0.3, start_s=start_s)
    rows = each_once(searched(tmp_path / "in", tmp_path)[0], bursts)
    assert [row["source"] for row in rows] == ["Sun", "Jupiter"]


def test_scintillation_stays_at_its_source_as_the_sky_turns_over_the_pixels(tmp_path):
    """Seen from a pixel beside it, the Sun would seem steady but for a few bursts."""
    scene = Scene(array=ARRAY, gain_spread=1)
    simulate(tmp_path / "in", scene, [HZ], 512, index=0.3, start_s=NOON_S, raw=True)
    table, vetoed = searched(tmp_path / "in", tmp_path, **STATION)
    assert not len(table) and {"Sun", "Cas A", "Cyg A", "Vir A"} <= set(vetoed["source"])
    truth = {source.name: source.direction(NOON_S) for source in catalogue.SOURCES}
    for row in vetoed:
        assert frames.separation_deg(frames.direction(row["ra"], row["dec"]), truth[row["source"]]) < 1


def test_slow_scintillation_of_a_sun_that_the_confusion_hides_is_no_burst(tmp_path):
    array, start_s = stations.station_array("CS002", "LBA_INNER"), NOON_S + 150 * 86400
    scene = Scene(array=array, gain_spread=1, seed=6)
    simulate(tmp_path / "in", scene, [250 * 195312.5], 450, index=0.3, start_s=start_s + 1350, raw=True)
    table, vetoed = searched(tmp_path / "in", tmp_path, station="CS002", antenna_set="LBA_INNER")
    assert not len(table) and "Sun" in vetoed["source"]


def observed(seconds, frequencies_hz, flares, **options):
    block = Scene(array=ARRAY).observe(START_S + 0.5 + np.arange(seconds), frequencies_hz, **options)
    for channel in range(len(block.frequencies_hz)):
        block.covariance[:, channel] += sum(one.products(block, channel) for one in flares)
    return block


@pytest.mark.parametrize("fault", ["flags", "no autocorrelations", "one hand", "a file each second"])
def test_imperfect_data_give_the_same_candidate(fault, tmp_path):
    truth, rng = flare(150, 60, 5, 1, 1400, polarisation=(0, 0, -0.7)), np.random.default_rng(0)
    block = observed(10, HZ, [truth])
    if fault == "flags":
        flags = np.triu(rng.random((10, 1, 1, 48, 48)) < 0.1, 1)
        flags[1:3] = flags[..., 9, :] = flags[7:, ..., 20, :] = True
        block = replace(block, covariance=np.where(flags | flags.mT, np.nan, block.covariance))
    elif fault == "no autocorrelations":
        block.covariance[..., np.arange(48), np.arange(48)] = np.nan
    elif fault == "one hand":
        block = replace(block, covariance=block.covariance[:, :, :1], polarisations=("XX",))
    step = 1 if fault == "a file each second" else 10
    (tmp_path / "in").mkdir()
    for first in range(0, 10, step):
        write_ms(tmp_path / f"in/{first}.ms", [block.at(slice(first, first + step))], START_S + first)
    (row,) = each_once(searched(tmp_path / "in", tmp_path)[0], [truth])
    assert np.abs(pulls(row, truth)).max() < 3
    assert fault == "one hand" or abs(row["v"] + 0.7 * truth.flux) < 3 * row["v_error"] < truth.flux / 2


def test_channels_show_a_narrow_event_and_averaging_a_long_one(tmp_path):
    narrow, long = flare(150, 60, 11, 1, 2500), flare(330, 50, 16, 8, 400)
    block = observed(40, HZ + 48828.125 * np.arange(4), [long], channel_width_hz=48828.125)
    block.covariance[:, 2] += narrow.products(block, 2)
    write_ms(tmp_path / "in.ms", [block], START_S)
    row, _ = each_once(searched(tmp_path / "in.ms", tmp_path / "a", channels=True)[0], [narrow, long])
    assert row["frequency"] == block.frequencies_hz[2]
    assert matches(searched(tmp_path / "in.ms", tmp_path / "b", average=4)[0], long, 1.3)["duration"] == 8


def test_a_flare_across_the_border_of_two_files_loses_nothing(tmp_path):
    truth = flare(150, 60, 14, 12, 400)
    block = observed(40, HZ, [truth])
    write_ms(tmp_path / "whole.ms", [block], START_S)
    for first in (0, 20):
        write_ms(tmp_path / f"half{first}.ms", [block.at(slice(first, first + 20))], START_S)
    inputs = {"a": tmp_path / "whole.ms", "b": list(tmp_path.glob("half*"))}
    whole, halves = (each_once(searched(own, tmp_path / name)[0], [truth])[0] for name, own in inputs.items())
    assert halves["snr"] == pytest.approx(whole["snr"], rel=0.02) and halves["duration"] == whole["duration"]


def test_raw_data_that_pass_for_calibrated_are_not_searched_blind(tmp_path):
    truth = flare(150, 60, 5, 1, 1400)
    simulate(tmp_path / "in", Scene(array=ARRAY, gain_spread=1), [HZ], 10, [truth])
    each_once(searched(tmp_path / "in", tmp_path)[0], [truth])


def test_one_integration_and_a_mirrored_sky_are_refused(tmp_path, refusal):
    write_ms(tmp_path / "two.ms", [observed(2, HZ, [])], START_S)
    assert "mirrored" in refusal("search", tmp_path / "two.ms", "--conjugate")
    write_ms(tmp_path / "in.ms", [observed(1, HZ, [])], START_S)
    assert "fewer than two samples" in refusal("search", tmp_path / "in.ms")
