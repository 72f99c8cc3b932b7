"""CS501's sweeps, as they are and with flares put in."""

import numpy as np

import lofarfa
from tests.transients.scenes import CS501, add_flares, matches, pulls, read


def searched(inputs, folder):
    outcome = lofarfa.search(inputs, folder, workers=1, plot=False, quiet=True, **CS501)
    assert not outcome.failures
    return read(folder, "candidates"), read(folder, "vetoed")


def test_the_sweeps_hold_no_transient_and_their_rfi_is_vetoed(real, tmp_path):
    table, vetoed = searched([*real("cs501").glob("2*.dat"), real("cs501_later")], tmp_path)
    assert len(table) <= 2
    rfi = vetoed[~np.isin(vetoed["class"], ["scintillation", "sidelobe"])]
    assert {345, 350, 355, 360, 370, 395, 405, 410} <= set(np.rint(rfi["frequency"] / 195312.5))
    (burst,) = rfi[np.rint(rfi["frequency"] / 195312.5) == 370]
    assert abs(burst["azimuth"] - 97) < 2 and abs(burst["elevation"] - 16) < 3


def test_flares_at_10_sigma_are_found_with_true_errors(real, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "in").mkdir()
    added = [add_flares(path, tmp_path / "in", 3, rng) for path in sorted(real("cs501").glob("2*.dat"))]
    table, _ = searched(tmp_path / "in", tmp_path / "out")
    found = [(matches(table, flare, beam / 3), flare) for flares, beam in added for flare in flares]
    errors = np.abs([pulls(rows[0], flare) for rows, flare in found if len(rows)])
    assert len(found) == 81 and len(errors) >= 75 and len(table) <= len(found)
    assert ((errors < 1).mean(axis=0) > 0.55).all() and ((errors < 3).mean(axis=0) > 0.95).all()


def test_dishes_are_refused(real_ms, refusal):
    assert "do not see the whole sky" in refusal("search", real_ms("lofar_hba_7_stations"))
