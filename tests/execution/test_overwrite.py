"""Only our own, unchanged results are ever replaced."""

import fnmatch
import os
import random
import re
import shutil

import numpy as np
import pytest
import yaml
from casacore import tables

import lofarfa

SMALL = ["--size", 32]
CHAIN = "stages: [calibrate, subtract, {image: {snapshots: true, size: 32}}]"


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_folder_of_the_user_s_is_shared_and_not_replaced(xst, command, tmp_path):
    notes = put(tmp_path / "out/snapshots/notes.txt")
    assert command("image", xst[0], *SMALL, "--snapshots", "--overwrite", "-o", tmp_path / "out") == 0
    assert notes.exists() and len(list(notes.parent.glob("*.fits"))) == 12
    assert command("image", xst[0], *SMALL, "--overwrite", "-o", tmp_path / "out") == 0
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize("chained", [False, True])
def test_earlier_copies_under_other_names_stay(xst, command, tmp_path, chained):
    verb = ["run", put(tmp_path / "r.yaml", "stages: [subtract, image]")] if chained else ["subtract"]
    for path in xst[:2]:
        for night in "ab":
            (tmp_path / night).mkdir(exist_ok=True)
            shutil.copy(path, tmp_path / night)
        assert command(*verb, *tmp_path.glob(f"[ab]/{path.name}"), "--overwrite", "-o", tmp_path / "out") == 0
    assert len(list(tmp_path.glob("out/**/[ab]/*.dat"))) == 4


def test_a_result_that_the_user_has_replaced_is_theirs(xst, command, tmp_path):
    arguments = ["image", xst[0], *SMALL, "--overwrite", "-o", out := tmp_path / "out"]
    assert command(*arguments, "--light-curve", "Cas A") == 0
    curves = put(out / "light_curves.ecsv")
    assert command(*arguments) == 0  # which would clear it away
    put(out / "residual.fits")
    before = tree(out)
    assert command(*arguments) == 1
    assert "residual.fits" in command.errors[0]
    assert tree(out) == before and curves.read_text() == "mine"


def test_a_recipe_called_run_yaml_is_no_result(xst, command, tmp_path):
    recipe = put(tmp_path / "run.yaml", "stages: image")
    assert command("run", recipe, xst[0], "--overwrite") == 1
    assert recipe.read_text() == "stages: image"


def test_an_ms_that_the_user_has_worked_on_stays_whole(command, tmp_path):
    arguments = ["simulate", "--duration", 1, "--overwrite", "-o", tmp_path]
    assert command(*arguments, "--subbands", 3) == 0
    notes = put(tmp_path / "SB000.ms/notes.txt")
    with tables.table(str(tmp_path / "SB002.ms"), readonly=False, ack=False) as table:
        table.putcol("FLAG", ~table.getcol("FLAG"))
    before = tree(tmp_path / "SB002.ms")
    assert command(*arguments, "--subbands", 1) == 0
    assert notes.exists() and not (tmp_path / "SB001.ms").exists()
    assert tree(tmp_path / "SB002.ms") == before
    assert command(*arguments, "--subbands", 3) == 1


def test_a_column_of_the_user_s_is_not_replaced(ms, command, tmp_path):
    arguments = ["subtract", ms[0], "--column", "CLEAN", "--overwrite", "-o", tmp_path / "out"]
    assert [command(*arguments), command(*arguments, "--mask", 5)] == [0, 0]
    with tables.table(str(ms[0]), readonly=False, ack=False) as table:
        table.putcol("CLEAN", mine := 2 * table.getcol("DATA"))
    assert command(*arguments) == 1
    with tables.table(str(ms[0]), ack=False) as table:
        np.testing.assert_array_equal(table.getcol("CLEAN"), mine)


def test_a_folder_of_the_first_version_is_replaced_file_by_file(xst, command, tmp_path):
    recipe, out = put(tmp_path / "r.yaml", CHAIN), tmp_path / "out"
    assert command("run", recipe, *xst[:2], "--no-plot", "-o", out) == 0
    content = yaml.safe_load((out / "run.yaml").read_text())
    content.pop("written", None), content["record"].pop("command", None)
    first = "before|sources|residual|factors|gains|fits|antennas|report|emitters|kept|.*_xst"
    for path in [*out.glob("*/*.*")]:  # leave only what that version wrote
        if not re.fullmatch(first, path.stem):
            path.unlink()
    put(out / "run.yaml", yaml.safe_dump(content))
    notes, edited = put(out / "image/snapshots/notes.txt"), put(min(out.glob("image/snapshots/*.fits")))
    os.utime(edited, (later := edited.stat().st_mtime + 60, later))
    assert command("run", out, xst[1], "--overwrite", "--set", "snapshots=false") == 0
    assert sorted(notes.parent.iterdir()) == [edited, notes]
    assert (out / "subtract" / xst[0].name).exists()


def test_the_demo_can_be_repeated(command, tmp_path):
    for subbands in (2, 2, 1):
        assert command("demo", "--subbands", subbands, "--duration", 1, "--overwrite", "-o", tmp_path) == 0
    assert len(list(tmp_path.glob("data/*"))) == 1


@pytest.fixture(scope="module")
def voltages(tmp_path_factory):
    options = {"antennas": 6, "samples": 5000, "interferer": "fm,135,10,15"}
    return lofarfa.simulate(tmp_path_factory.mktemp("voltages"), voltages=True, **options).output


VERBS = ["image", "epochs", "calibrate", "subtract", "locate", "convert", "unmix", "simulate", "demo", "run"]
VERBS += ["map", "search"]


@pytest.fixture
def job(xst, ms, voltages, tmp_path):
    """A small command for each name in VERBS."""
    return {
        "image": ["image", xst[0], *SMALL, "--snapshots", "--light-curve", "Cas A"],
        "epochs": ["image", xst[0], *SMALL, "--span", 2, "--average", 1, "--no-calibrate"],
        "watch": ["image", xst[0], *SMALL, "--snapshots", "--watch", "--idle", 0],
        "calibrate": ["calibrate", xst[0]],
        "subtract": ["subtract", ms[0], xst[0]],
        "locate": ["locate", xst[0], *SMALL],
        "map": ["map", ms[0], "--nside", 8],
        "search": ["search", xst[0]],
        "convert": ["convert", xst[0]],
        "unmix": ["unmix", voltages],
        "simulate": ["simulate", "--subbands", 1, "--duration", 1],
        "demo": ["demo", "--subbands", 1, "--duration", 1, *SMALL],
        "run": ["run", put(tmp_path / "r.yaml", CHAIN), xst[0]],
    }


@pytest.mark.parametrize("verb", VERBS)
def test_every_result_is_claimed_before_the_work(job, command, monkeypatch, tmp_path, verb):
    from lofarfa.execution.output import Output
    from lofarfa.execution.runner import Runner

    claimed, early, claim, run_jobs = [], [], Output.claim, Runner.map

    def note_claim(self, names, **options):
        claimed.extend(names := list(names))
        claim(self, names, **options)

    def note_work(self, jobs, total, label, **options):
        if label not in ("Opening", "Simulating") and not early:
            early.extend(claimed)
        return run_jobs(self, jobs, total, label, **options)

    monkeypatch.setattr(Output, "claim", note_claim)
    monkeypatch.setattr(Runner, "map", note_work)
    out = tmp_path / "out"
    assert command(*job[verb], "--plot", "-o", out) == 0
    names = [str(path.relative_to(out)).split(".ms/")[0] for path in out.rglob("*") if path.is_file()]
    patterns = [pattern.removesuffix(".ms") for pattern in early or claimed]
    assert not [name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


@pytest.mark.parametrize("verb", [*VERBS, "watch"])
def test_foreign_files_and_folders_survive_any_run(job, command, tmp_path, verb):
    """They get new names, and the names of results, at any depth, before and between runs."""
    rng, out = random.Random(verb), tmp_path / "out"
    arguments = job[verb]
    assert command(*arguments, "-o", tmp_path / "usual") == 0
    usual = sorted(path.relative_to(tmp_path / "usual") for path in (tmp_path / "usual").rglob("*"))
    target = put(tmp_path / "elsewhere/file")
    foreign, statuses = {target: "mine"}, set()

    def plant(path):
        above = [parent for parent in path.parents if out in parent.parents]
        if (
            any(parent.is_file() or parent.is_symlink() for parent in above)
            or path.is_dir()
            or path in foreign
        ):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        foreign[path] = kind = rng.choice(["text", "text", "folder", "link"])
        {"text": lambda: put(path, "text"), "folder": path.mkdir, "link": lambda: path.symlink_to(target)}[
            kind
        ]()

    def state(path):
        return "link" if path.is_symlink() else "folder" if path.is_dir() else path.read_text()

    for number, overwrite in enumerate([rng.random() < 0.5, False, True, True, True]):
        for count in range(4):
            name = rng.choice(["notes.txt", ".hidden", "mine_before.fits", "other.ms/table.dat", "a/b/c"])
            folders = [path.parent for path in usual if number or ".ms" not in str(path.parent)]
            plant(out / rng.choice(folders) / f"{number}{count}" / name if count else out / name)
            plant(out / rng.choice(folders) / f"{number}{count}{name.split('/')[0]}")
        if number >= 3:
            plant(out / rng.choice([name for name in usual if name.name not in ("table.lock", "run.yaml")]))
        statuses.add(command(*arguments, *["--overwrite"] * overwrite, "-o", out))
        assert {path: os.path.lexists(path) and state(path) for path in foreign} == foreign
        assert not (out / ".unfinished").exists()  # so any refusal came before the work
    assert statuses == {0, 1}


def test_the_parts_of_a_concatenated_ms_are_never_written(command, tmp_path):
    options = {"subbands": 2, "duration": 2, "emitter": "135,3000,0", "workers": 1}
    parts = lofarfa.simulate(tmp_path / "parts", **options).files[:2]
    tables.msconcat([str(part) for part in parts], str(joined := tmp_path / "joined.ms"))
    before = {
        path: content for path, content in tree(tmp_path / "parts").items() if path.name != "table.lock"
    }
    assert command("subtract", joined, "--column", "CLEAN", "-o", tmp_path / "log") == 1
    assert command("subtract", joined, "--no-plot", "-o", tmp_path / "out") == 0
    assert before.items() <= tree(tmp_path / "parts").items()
    raw = sum(np.abs(block.covariance).mean() for block in lofarfa.read(parts))
    shutil.rmtree(tmp_path / "parts")
    assert sum(np.abs(block.covariance).mean() for block in lofarfa.read(tmp_path / "out")) < 0.7 * raw
