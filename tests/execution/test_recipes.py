from pathlib import Path

import pytest
import yaml

import lofarfa
from lofarfa.execution.step import Done, Taking, run_tasks
from lofarfa.formats.ms.rows import MSChunk
from tests.images import CAS_A, Sky, table

PIPELINE = Path(__file__).parents[2] / "pipeline"


def test_the_paper_recipe(tmp_path):
    lofarfa.run(PIPELINE / "paper.yaml", tmp_path, set=["subbands=2", "size=64"])
    fits = table(tmp_path / "fits.ecsv")
    assert (len(fits), set(fits["n_factors"])) == (4, {2})
    assert Sky(tmp_path / "sources.fits").values.shape == (64, 64)


@pytest.mark.parametrize(
    ("recipe", "product"),
    [
        ("calibration", "report.html"),
        ("interference", "emitters.ecsv"),
        ("imaging", "image/light_curves.ecsv"),
    ],
)
def test_the_recipes_for_real_data(real, tmp_path, recipe, product):
    files = [real(f"cs501/*sb{subband}*") for subband in (300, 350)]
    outcome = lofarfa.run([PIPELINE / f"{recipe}.yaml", *files], tmp_path, set="station=cs501")
    assert (tmp_path / product).exists()
    assert not outcome.failures


def test_a_chain_reads_its_data_once(tmp_path, monkeypatch):
    lofarfa.simulate(tmp_path / "raw", subbands=1, low=58, duration=30, gain_errors=1, emitter="135,3000,0")
    (tmp_path / "chain.yaml").write_text(
        "inputs: raw/*.ms\noutput: out\nstages: [calibrate, subtract, image]"
    )
    slots, read = [], MSChunk._open_rows
    monkeypatch.setattr(MSChunk, "_open_rows", lambda self: slots.extend(self.slots.tolist()) or read(self))
    lofarfa.run(tmp_path / "chain.yaml", workers=1)
    assert sorted(slots) == list(range(30))
    assert Sky(tmp_path / "out" / "image" / "before.fits").peak_near(CAS_A)[1] < 1
    assert "unidentified" not in table(tmp_path / "out" / "image" / "sources.ecsv")["source"][:2]
    assert set(table(tmp_path / "out" / "fits.ecsv")["stage"]) == {"calibrate", "subtract", "image"}


def test_run_yaml_repeats_a_run_and_a_finished_one_is_left_alone(observation, tmp_path):
    first = lofarfa.image(observation / "SB002.ms", tmp_path / "first", factors=1, size=40).output
    again = lofarfa.run(first / "run.yaml", tmp_path / "again").output
    assert (again / "sources.fits").read_bytes() == (first / "sources.fits").read_bytes()
    assert yaml.safe_load((again / "run.yaml").read_text())["version"] == lofarfa.__version__
    assert "up to date" in lofarfa.run(first / "run.yaml", again).notes[0]


def test_a_recipe_as_windows_saves_it(observation, tmp_path):
    (tmp_path / "my données").symlink_to(observation)
    text = "Inputs: my données\\SB001.ms\r\n"
    text += "Settings:\r\n  Size: '32'\r\n  Light-Curve: cas a\r\nStages:\r\n- Image\r\n"
    (tmp_path / "r.YML").write_text(text, encoding="utf-8-sig", newline="")
    lofarfa.run(tmp_path / "r.YML", tmp_path / "out")
    assert Sky(tmp_path / "out" / "before.fits").values.shape == (32, 32)
    assert list(table(tmp_path / "out" / "light_curves.ecsv")["source"]) == ["Cas A"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stagse: [image]", "did you mean 'stages'"),
        ("stages: [imgae]", "did you mean 'image'"),
        ("stages: [calibrate, {image: {snapshot: true}}]", "did you mean 'snapshots'"),
        ("stages: image\nsettings: {facotrs: 2}", "did you mean 'factors'"),
        ("stages: [calibrate, {image: {size: 100000}}]", "8192"),
        ("stages: [{image: {factors: 2.5}}]", "whole number"),
        ("stages: [{image: {weighting: natrual}}]", "did you mean 'natural'"),
        ("stages: [{calibrate: {station: CS002}}, {image: {station: CS003}}]", "disagree"),
        ("stages: [image, convert]", "chained"),
        ("stages: [image", "YAML"),
        ("", "no stages"),
    ],
)
def test_mistakes_are_found_before_any_input_is_touched(refusal, tmp_path, text, cause):
    (tmp_path / "recipe.yaml").write_text(text)
    assert cause in refusal("run", tmp_path / "recipe.yaml", tmp_path / "absent.ms")


def test_a_stage_hands_its_products_to_those_that_take_them():
    tasks = [
        lambda block: Done(block + 1, [], products={"images": 10}),
        lambda block: Done(block + 1, []),
        Taking(lambda block, images, absent: Done(block, [], (block, images, absent)), ("images", "absent")),
    ]
    assert run_tasks([0], [[task] for task in tasks])[0][-1] == ([], (2, 10, None))
