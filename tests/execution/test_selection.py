"""--exclude, --times and --frequencies."""

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

import lofarfa
from lofarfa.formats.signatures import read_signatures
from tests.images import table


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    """An MS of eight channels and six seconds from 17:00:00, with a transmitter."""
    options = {"subbands": 1, "low": 58, "channels": 8, "duration": 6, "emitter": "135,3000,0"}
    return lofarfa.simulate(tmp_path_factory.mktemp("channels"), **options).files[0]


def missing(path, exclude):
    (block,) = lofarfa.read(path, exclude=exclude, cross_hands=True)
    absent = np.isnan(block.covariance[0, 0]).all(axis=-1)
    assert np.isnan(block.covariance[0, 0, 2][absent[0]]).all()  # XY goes with X
    return sorted(f"{antenna}{'XY'[feed]}" for feed, antenna in np.argwhere(absent[:2]))


@pytest.mark.parametrize(
    ("exclude", "inputs"),
    [
        (5, "5X 5Y"),
        ("cs002lba053", "5X 5Y"),
        ("CS002LBA053 Y (RCU 10)", "5Y"),
        ("3x, 4:Y", "3X 4Y"),
        (["1-2X", "*LBA05[01]"], "1X 2X 2Y 3X 3Y"),
        ("RCU 10,rcu13", "5Y 6X"),  # the outer antennas have Y on the even one
        (np.array([1, 2]), "1X 1Y 2X 2Y"),
    ],
)
def test_inputs_are_named_in_the_usual_ways(xst, channels, exclude, inputs):
    assert missing(xst[0], exclude) == missing(channels, exclude) == inputs.split()


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ("17:00:01..17:00:03", [1, 2]),
        ("17:00:01-17:00:03", [1, 2]),
        (("2020-11-11T17:00:01", "2020-11-11 17:00:03"), [1, 2]),
        ("2020-11-11T18:00:01+01:00/17:00:03", [1, 2]),
        ("17:00:04..", [4, 5]),
        ("23:00..17:00:01", [0]),
        (["..17:00:01", "17:00:05~17:01"], [0, 5]),
        ("17:00:02", [2]),
        ("2020-11-11", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_spans_of_time(channels, times, seconds):
    assert [int(t % 60) for block in lofarfa.read(channels, times=times) for t in block.times_s] == seconds


@given(st.integers(0, 7), st.integers(0, 7), st.sampled_from(["{}..{}", "{}-{} MHz", "{},{}", "{}e6:{}e6Hz"]))
def test_a_span_of_frequency_takes_just_its_channels(channels, first, last, form):
    from lofarfa.execution.survey import open_all
    from lofarfa.settings.common import InputSettings

    (whole,) = open_all([(channels, InputSettings())])
    span = form.format(*whole.frequencies_hz[[first, last]] / 1e6)
    parts = open_all([(channels, InputSettings(frequencies=span))])
    expected = whole.read(channels=True).covariance[:, min(first, last) : max(first, last) + 1]
    found = np.concatenate([part.read(channels=True).covariance for part in parts], axis=1)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("verb", ["image", "calibrate", "subtract", "locate", "convert", "map", "search"])
def test_every_verb_selects(xst, command, tmp_path, verb):
    options = ["--frequencies", "50..58", "--times", "17:00:01..", "--exclude", "7", "--no-plot"]
    assert command(verb, *xst, *options, "-o", tmp_path / "out") == 0
    if verb == "convert":
        (block,) = lofarfa.read(tmp_path / "out")
        assert len(block.times_s) == 3 and np.isnan(block.covariance[..., 7, :]).all()
        return
    assert any("2 of 3 inputs" in line for line in command.errors)
    assert any("left out" in line and "LBA055 X" in line for line in command.errors)
    if verb == "map":
        return
    rows = table(tmp_path / "out/fits.ecsv")
    assert (set(rows["input"]), set(rows["n_antennas"].tolist()) - {None}) == ({xst[0].name}, {47})
    if verb == "image":
        assert fits.getval(tmp_path / "out/before.fits", "DATE-OBS").endswith("17:00:01.000")


def test_a_copy_is_whole_and_changed_only_in_the_selection(channels, tmp_path):
    from casacore import tables

    options = {"times": "17:00:02..", "frequencies": "58..", "exclude": 0, "plot": False, "workers": 1}
    assert any("not cleaned" in note for note in lofarfa.subtract(channels, tmp_path, **options).notes)
    with tables.table(str(channels), ack=False) as old, tables.table(str(tmp_path / channels.name)) as new:
        changed = (old.getcol("DATA") != new.getcol("DATA")).any(axis=2)
        rows = (old.getcol("TIME") % 60 > 2) & (old.getcol("ANTENNA1") > 0) & (old.getcol("ANTENNA2") > 0)
    np.testing.assert_array_equal(changed, rows[:, None] & (np.arange(8) >= 4))


def test_unmix_leaves_out_antennas(tmp_path):
    options = {"antennas": 6, "samples": 5000, "interferer": "fm,135,10,15"}
    folder = lofarfa.simulate(tmp_path / "voltages", voltages=True, **options).output
    lofarfa.unmix(folder, tmp_path / "out", exclude="2", plot=False)
    sizes = np.abs(read_signatures(tmp_path / "out/signatures.h5").mixing[:, 0])
    np.testing.assert_array_equal(sizes < 1e-6, np.arange(6) == 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--exclude 48", "from 0 to 47"),
        ("--exclude 40-50", "matches no antenna"),
        ("--exclude CS003*", "matches no antenna"),
        ("--exclude *", "no usable data"),
        ("--times 10:00..11:00", "17:00:00.500 to"),
        ("--times 0..10", "takes UTC"),
        ("--times 2020-11-12T10:00..2020-11-11T10:00", "before it ends"),
        ("--frequencies 100..200", "MHz"),
        ("--frequency 58", "--frequencies"),
        ("--frequencies 50,55,60", "spans"),
        ("--frequencies low..high", "takes MHz"),
    ],
)
def test_a_selection_that_cannot_be_meant_is_refused(xst, refusal, options, cause):
    assert cause in refusal("image", *xst, *options.split())
