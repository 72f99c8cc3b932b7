import shutil
import subprocess
import sys

import numpy as np
import pytest
from astropy.io import fits

import lofarfa
from lofarfa.cli import main
from lofarfa.formats.ms.tables import open_table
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


def test_the_main_job_loads_no_plotting_library_unless_it_plots(observation, tmp_path):
    code = f"import lofarfa; lofarfa.image({str(observation / 'SB000.ms')!r}, {str(tmp_path)!r}, plot=False)"
    assert "matplotlib" not in modules_after(code)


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


def test_demo_and_run_take_the_options_of_their_stages(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    assert main(["demo", "--subband", "300", "--station", "rs106", "--size", "32", "-o", str(first)]) == 0
    header = fits.getheader(first / "before.fits")
    assert (header["NAXIS1"], header["CRVAL3"]) == (32, pytest.approx(300 * 195312.5))
    assert main(["run", str(first / "run.yaml"), "--size", "48", "-o", str(second)]) == 0
    assert fits.getheader(second / "before.fits")["NAXIS1"] == 48
    assert main(["run", str(first)]) == 0
    assert "up to date" in capsys.readouterr().err


def test_the_demo_needs_no_casacore(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "casacore", None)
    lofarfa.demo(tmp_path, subbands=2, duration=2)
    assert "Cas A" in (tmp_path / "sources.ecsv").read_text()


def test_snapshots_of_like_inputs_are_all_kept(observation, tmp_path):
    twin = shutil.copytree(observation / "SB000.ms", tmp_path / "twin" / "SB000.ms")
    lofarfa.image([observation / "SB000.ms", twin], tmp_path / "out", snapshots=True, average=3, size=32)
    assert len(list(tmp_path.glob("out/snapshots/*_before.fits"))) == 4


def test_calibrate_refuses_more_factors_than_there_is_room_for(observation, refusal):
    assert "lower --factors" in refusal("calibrate", observation / "SB000.ms", "--factors", 47)


def test_convert_keeps_fields_apart(real_ms, tmp_path):
    def centres(inputs):
        return {(*block.phase_centre.round(6), *block.times_s) for block in lofarfa.read(inputs)}

    ms = real_ms("alma_two_fields")
    assert centres(lofarfa.convert(ms, tmp_path).output) == centres(ms)


def test_convert_keeps_weights(observation, tmp_path):
    ms = shutil.copytree(observation / "SB000.ms", tmp_path / "own.ms")
    with open_table(ms, write=True) as table:
        weights = np.random.default_rng(0).uniform(1, 2, (table.nrows(), 4)).astype("f4")
        table.putcol("WEIGHT", weights)
    with open_table(lofarfa.convert(ms, tmp_path / "out").files[0]) as table:
        np.testing.assert_allclose(table.getcol("WEIGHT")[:, [0, 3]], weights[:, [0, 3]], rtol=1e-6)


def test_a_disk_of_its_own_can_be_an_input(observation, tmp_path):
    for folder in (tmp_path, tmp_path / "lost+found"):
        shutil.copytree(observation / "SB000.ms", folder / "SB000.ms")
    assert len(list(lofarfa.read(tmp_path))) == 1


def test_unmix_takes_the_folder_that_simulate_wrote(tmp_path):
    options = {"antennas": 6, "samples": 5000, "interferer": "fm,135,10,15"}
    folder = lofarfa.simulate(tmp_path / "voltages", voltages=True, **options).output
    assert tmp_path / "out" / "signatures.h5" in lofarfa.unmix(folder, tmp_path / "out").files


def test_a_watch_that_images_nothing_leaves_nothing(tmp_path, refusal):
    (tmp_path / "20201111_130807_sb300_xst.dat").write_bytes(bytes(96 * 96 * 16))
    assert "--station" in refusal("image", tmp_path, "--watch", "--snapshots", "--idle", 0.1)
    (tmp_path / "data.yaml").touch()
    assert "manifest" in refusal("image", tmp_path / "data.yaml", "--watch")


def test_kernels_compile_where_there_is_no_place_for_a_cache():
    from lofarfa.cumulant.kernels import _compiled

    assert _compiled(fastmath=False)(eval("lambda x: x + 1"))(1) == 2  # it has no file, so no cache


def test_a_wrong_station_is_suspected_when_the_sky_is_not_recognised(real, refusal):
    assert "check the station" in refusal("image", real("cs501/*sb300*"), "--station", "CS002")


def test_inputs_may_be_patterns_or_end_in_two_dots(observation, tmp_path):
    assert len(list(lofarfa.read(observation / "SB00[12].ms"))) == 2
    assert tmp_path / "SB000.ms" in lofarfa.subtract(observation / "SB000.ms/ANTENNA/..", tmp_path).files
    with pytest.raises(lofarfa.InputError, match="no recipe"):
        lofarfa.run([])
