import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import yaml
from astropy.io import fits

import lofarfa
from lofarfa.formats.inputs import open_input
from lofarfa.formats.ms.tables import open_table
from lofarfa.formats.ms.update import write_new_column
from lofarfa.formats.ms.writer import write_ms
from lofarfa.formats.signatures import Signatures, write_signatures
from lofarfa.formats.xst import write_station_file
from lofarfa.settings.common import InputSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.model_visibilities import ModelVisibilities
from lofarfa.sky.simulation import Scene
from tests.images import table
from tests.rfi.scenes import (
    ARRAY,
    HZ,
    QUICK,
    START_S,
    digest,
    flux,
    left_db,
    observe,
    random_columns,
    second,
    transmitter,
)

XST = "20201111_170000_CS002_LBA_OUTER_sb307_xst.dat"
TIMES_S = START_S + 0.5 + np.arange(36)  # two units
BURSTS = [2, 3, 35]


@pytest.fixture(scope="module")
def blocks():
    options = {"times_s": TIMES_S, "frequencies_hz": 307 * 195312.5, "gain_spread": 0.03}
    bursts = transmitter(span_s=second(2, 2)), transmitter(span_s=second(35))
    return observe(*bursts, **options), observe(**options)


@pytest.fixture(scope="module")
def ms(blocks, tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "dirty.ms"
    write_ms(path, blocks[:1], START_S)
    return path


def columns(path):
    with open_table(path) as main:
        return {name: main.getcol(name) for name in main.colnames() if main.iscelldefined(name, 0)}


def check_cleaned(path, blocks, **options):
    (cleaned,) = lofarfa.read(path, cross_hands=True, **options)
    assert left_db(cleaned, *blocks, BURSTS) < -30


def test_a_copy_differs_only_where_there_was_interference(ms, blocks, tmp_path):
    before = digest(ms)
    lofarfa.subtract(ms, tmp_path / "one", **QUICK)
    lofarfa.subtract(ms, tmp_path / "two", workers=2)
    assert digest(ms) == before
    check_cleaned(tmp_path / "one" / ms.name, blocks)
    old, new, again = (columns(path) for path in (ms, tmp_path / "one" / ms.name, tmp_path / "two" / ms.name))
    np.testing.assert_array_equal(new["DATA"], again["DATA"])
    changed = (old.pop("DATA") != new.pop("DATA")).any(axis=(1, 2))
    np.testing.assert_array_equal(np.unique(old["TIME"][changed]), TIMES_S[BURSTS])
    np.testing.assert_equal(new, old)
    assert list(table(tmp_path / "one/emitters.ecsv")["emitter"]) == [1, 1, 1]


def test_wsclean_sees_the_sky_in_the_cleaned_ms(ms, blocks, peer, tmp_path):
    def image(path):
        options = ["-j", 1, "-size", 128, 128, "-scale", "0.5deg", "-weight", "natural"]
        peer("wsclean", *options, "-name", path.stem, path, cwd=tmp_path)
        return fits.getdata(tmp_path / f"{path.stem}-dirty.fits")

    lofarfa.subtract(ms, tmp_path / "out", **QUICK)
    write_ms(tmp_path / "truth.ms", blocks[1:], START_S)
    ours, truth = image(tmp_path / "out" / ms.name), image(tmp_path / "truth.ms")
    assert np.abs(ours - truth).max() < 0.005 * truth.max()


def test_a_selection_of_shuffled_conjugated_rows_is_copied_and_its_parent_left_alone(ms, blocks, tmp_path):
    parent = shutil.copytree(ms, tmp_path / "parent.ms")
    with open_table(parent, write=True) as main:
        main.putcol("DATA", main.getcol("DATA").conj())
        main.putcol("UVW", -main.getcol("UVW"))
        rows = np.arange(main.nrows()).reshape(36, -1)[np.random.default_rng(0).permutation(36)]
        main.selectrows(rows.ravel()).copy(str(tmp_path / "selection.ms")).close()
    for subtable in filter(os.path.isdir, parent.iterdir()):
        (tmp_path / "selection.ms" / subtable.name).symlink_to(subtable)
    before = digest(parent)
    lofarfa.subtract(tmp_path / "selection.ms", tmp_path / "out", **QUICK)
    check_cleaned(tmp_path / "out/selection.ms", blocks)
    assert digest(parent) == before


def test_a_dysco_column_becomes_a_tiled_one_with_the_same_values(real_ms, tmp_path):
    ms = real_ms("s8-6_dp3_dysco")
    lofarfa.subtract(ms, tmp_path, **QUICK)
    with open_table(tmp_path / ms.name) as main:
        assert main.getdminfo("DATA")["TYPE"].startswith("Tiled")
    np.testing.assert_equal(columns(tmp_path / ms.name), columns(ms))


def test_station_files_keep_their_names_sidecars_and_conjugation(blocks, tmp_path):
    sidecars = {"a": ".h", "b": ".H"}
    for folder, suffix in sidecars.items():
        (tmp_path / folder).mkdir()
        write_station_file(
            tmp_path / folder / XST, [replace(blocks[0], covariance=blocks[0].covariance.conj())]
        )
        (tmp_path / folder / XST).chmod(0o444)
        (tmp_path / folder / XST).with_suffix(suffix).write_text(folder)
    lofarfa.subtract([tmp_path / "a", tmp_path / "b"], tmp_path / "out", conjugate=True, **QUICK)
    for folder, suffix in sidecars.items():
        check_cleaned(tmp_path / "out" / folder / XST, blocks, conjugate=True)
        assert (tmp_path / "out" / folder / XST).with_suffix(suffix).read_text() == folder


def test_files_of_one_slot_are_each_other_s_reference(tmp_path):
    block = observe(transmitter(140, 22, 0.005, span_s=second(3)), frequencies_hz=307 * 195312.5)
    for slot in range(6):
        write_station_file(
            tmp_path / XST.replace("170000", f"17000{slot + 1}"), [block.at(slice(slot, slot + 1))]
        )
    lofarfa.subtract(sorted(tmp_path.glob("*.dat")), tmp_path / "out", **QUICK)
    assert list(table(tmp_path / "out/emitters.ecsv")["time"]) == ["2020-11-11T17:00:03.500"]


KILLED = """
import os, sys, lofarfa
from lofarfa.formats.ms import update
update._finish_column = lambda *_: os._exit(9)
lofarfa.subtract(sys.argv[1], sys.argv[2], column="CLEAN", workers=1)
"""


def test_a_new_column_survives_a_kill(ms, blocks, refusal, tmp_path):
    own = shutil.copytree(ms, tmp_path / "own.ms")
    assert subprocess.run([sys.executable, "-c", KILLED, own, tmp_path / "out"]).returncode == 9
    with open_table(own) as main:
        assert "CLEAN" not in main.colnames()
    lofarfa.subtract(own, tmp_path / "out", column="CLEAN", **QUICK)
    check_cleaned(own, blocks, data_column="CLEAN")
    new = columns(own)
    new.pop("CLEAN")
    np.testing.assert_equal(new, columns(ms))
    assert "--overwrite" in refusal("subtract", own, "--column", "CLEAN")
    lofarfa.subtract(own, tmp_path / "again", column="CLEAN", overwrite=True, **QUICK)
    check_cleaned(own, blocks, data_column="CLEAN")


def test_a_resumed_run_does_not_subtract_twice(ms, blocks, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("lofarfa.rfi.subtract.draw_summary", interrupt)
        lofarfa.subtract(ms, tmp_path, **QUICK)
    (tmp_path / ".unfinished/units/0").unlink()
    assert "resumed: 1 of 2" in " ".join(lofarfa.subtract(ms, tmp_path, **QUICK).notes)
    check_cleaned(tmp_path / ms.name, blocks)


def test_a_recipe_calibrates_cleans_and_images(tmp_path):
    blocks = observe(transmitter(span_s=second(2, 2))), observe()
    write_ms(tmp_path / "raw.ms", blocks[:1], START_S)
    recipe = {"inputs": "raw.ms", "stages": ["calibrate", "subtract", {"image": {"size": 64}}]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    lofarfa.run(tmp_path / "recipe.yaml", tmp_path / "out", **QUICK)
    (cleaned,) = lofarfa.read(tmp_path / "out/subtract/raw.ms", cross_hands=True)
    assert left_db(cleaned, *blocks, [2, 3]) < -30
    assert set(table(tmp_path / "out/image/sources.ecsv")["source"]) == {"Cas A", "Cyg A"}


@pytest.mark.parametrize("power", [1, 4e-4])
def test_given_signatures_go_however_innocent_they_look(power, tmp_path):
    blocks = [observe(*sent, sample_noise=False) for sent in ([transmitter(200, 70, power)], [])]
    write_ms(tmp_path / "raw.ms", blocks[:1], START_S)
    vector = frames.steering(ARRAY.enu_m, HZ, frames.enu_direction(200, 70)[None])
    mixing = (vector * Scene(array=ARRAY, gain_spread=1).gains(HZ).T * [1, 0.8 + 0.6j]).reshape(-1, 1)
    given = Signatures(
        mixing / np.linalg.norm(mixing), np.ones(1), np.zeros(1), frequency_hz=HZ, n_polarisations=2
    )
    write_signatures(tmp_path / "signatures.h5", given)
    lofarfa.subtract(tmp_path / "raw.ms", tmp_path / "out", signatures=tmp_path / "signatures.h5", **QUICK)
    (cleaned,) = lofarfa.read(tmp_path / "out/raw.ms", cross_hands=True)
    assert left_db(cleaned, *blocks) < (-28 if power == 1 else -4)
    assert set(table(tmp_path / "out/emitters.ecsv")["class"]) == {"signature"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"problems": ("Gaussian",)}, "unreliable"),
        ({"frequency_hz": 1e8}, "frequency"),
        ({"mixing": np.ones((9, 1))}, "9 antennas"),
    ],
)
def test_foreign_signatures_are_refused(ms, refusal, tmp_path, changes, cause):
    write_signatures(
        tmp_path / "s.h5", replace(Signatures(np.ones((48, 1)), np.ones(1), np.ones(1)), **changes)
    )
    assert cause in refusal("subtract", ms, "--signatures", tmp_path / "s.h5")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--remove", "Cas B"], "unknown source"),
        (["--remove", "CasA", "--protect", "Cyg A,Cas A"], "both"),
        (["--column", "DATA"], "never replaced"),
        (["--column", "a b"], "no column name"),
        (["--no-interference"], "nothing to do"),
    ],
)
def test_bad_options_are_refused(ms, refusal, options, cause):
    assert cause in refusal("subtract", ms, *options)


def test_all_counts_in_a_list_of_names(tmp_path):
    write_ms(tmp_path / "in.ms", [block := observe(gain_spread=0)], START_S)
    lofarfa.subtract(tmp_path / "in.ms", tmp_path / "out", remove="TauA,all", **QUICK)
    (cleaned,) = lofarfa.read(tmp_path / "out/in.ms")
    assert abs(flux(cleaned, catalogue.CAS_A).mean()) < 0.05 * flux(block, catalogue.CAS_A).mean()


def test_an_input_is_never_replaced_by_its_copy(ms):
    with pytest.raises(lofarfa.InputError, match="would replace an input"):
        lofarfa.subtract(ms, ms.parent, overwrite=True, **QUICK)


@pytest.mark.parametrize("name", ["ovro_lwa_20", "alma_two_fields", "lofar_hba_7", "se607_casa_j2000"])
def test_a_change_reads_back_as_it_was_meant_whoever_wrote_the_ms(real_ms, tmp_path, name):
    own = shutil.copytree(real_ms(name), tmp_path / "own.ms")
    unit = open_input(own, InputSettings())[-1].cut(0, 2)
    before = unit.read(cross_hands=True, channels=True)
    draws = random_columns(0, *before.n_samples.shape, 2, len(unit.array), 1)
    size = np.nanmedian(np.abs(before.covariance))
    factors = (draws * np.sqrt(size)).astype(np.complex64)
    change = ModelVisibilities(factors, factors, np.zeros(before.n_samples.shape, bool))
    write_new_column(own, "NEW", unit.data_column, "", [(unit, change)])
    after = replace(unit, data_column="NEW").read(cross_hands=True, channels=True)
    np.testing.assert_allclose(
        after.covariance, change.applied(before).covariance, rtol=1e-4, atol=1e-3 * size
    )
