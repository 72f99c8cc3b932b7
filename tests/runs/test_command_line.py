import subprocess
import sys

import pytest

import lofarfa
from lofarfa.cli import main
from lofarfa.verbs import VERBS


def modules_after(code):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], capture_output=True, check=True
    )
    return set(done.stdout.decode().splitlines()[-1].split())


def test_help_loads_nothing_heavy():
    calls = [["--help"], *([verb, "--help"] for verb in VERBS)]
    code = f"import contextlib, lofarfa.cli\nfor a in {calls}:\n"
    code += " with contextlib.suppress(SystemExit): lofarfa.cli.main(a)"
    assert not {"numpy", "yaml", "rich"} & modules_after(code)


def test_the_main_job_loads_no_compiler_and_no_plotting_library(observation, tmp_path):
    code = f"import lofarfa; lofarfa.image({str(observation / 'SB000.ms')!r}, {str(tmp_path)!r})"
    assert not {"numba", "matplotlib", "astropy"} & modules_after(code)


def test_every_public_name_exists():
    assert all(callable(getattr(lofarfa, name)) for name in lofarfa.__all__)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--size", "100000"], "8192"),
        (["--factors", "1000"], "64"),
        (["--factors", "45"], "factors"),
        (["--mask", "nan"], "--mask"),
        (["--average", "soon"], "a number"),
        (["--light-curve", "Cas B"], "Cas A"),
    ],
)
def test_bad_options_get_one_line(observation, refusal, options, cause):
    assert cause in refusal("image", observation / "SB000.ms", *options)


def test_bad_usage_gets_one_line(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["image", "x.ms"])
    assert stop.value.code == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_terminal_gets_progress_bars(observation, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    lofarfa.image(observation, tmp_path, workers=1)
    assert "8/8" in capsys.readouterr().err
