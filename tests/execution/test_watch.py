import signal

import numpy as np
import pytest
from astropy.io import fits

import lofarfa
from lofarfa.execution.plan import Reading
from lofarfa.execution.step import Done
from lofarfa.execution.watch import LiveStep, follow
from lofarfa.formats.ecsv import Column
from lofarfa.settings.image import ImageSettings
from tests.images import CAS_A, Sky, table


def test_a_growing_file_is_followed_and_half_a_slot_is_waited_for(start, wait_for, tmp_path):
    whole = lofarfa.simulate(tmp_path / "whole", subbands=1, duration=3, format="xst").files[0]
    content, live, out = whole.read_bytes(), tmp_path / "<live> & é", tmp_path / "out"
    slot = len(content) // 3
    live.mkdir()
    process = start("lofarfa", "image", live, "-o", out, "--watch", "--snapshots")
    page = out / "status.html"
    wait_for(page.exists)
    assert "Waiting" in page.read_text()
    assert "&lt;live&gt; &amp; é" in page.read_text()

    with (live / whole.name).open("wb", buffering=0) as file:
        file.write(content[: slot + slot // 2])
        wait_for(lambda: "1 imaged" in page.read_text())
        assert fits.getval(out / "before.fits", "DATE-OBS").endswith("17:00:00.000")
        assert "problems" not in page.read_text()
        file.write(content[slot + slot // 2 :])
        wait_for(lambda: "3 imaged" in page.read_text())
    assert fits.getval(out / "before.fits", "DATE-OBS").endswith("17:00:02.000")
    assert Sky(out / "sources.fits").peak_near(CAS_A)[1] < 1

    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0
    assert "Stopped" in page.read_text()
    assert len(set(table(out / "fits.ecsv")["time"])) == 3
    lofarfa.image(whole, tmp_path / "later", snapshots=True)
    for later in (tmp_path / "later" / "snapshots").iterdir():
        expected = fits.getdata(later)
        np.testing.assert_allclose(
            fits.getdata(out / "snapshots" / later.name), expected, atol=0.02 * np.nanmax(expected)
        )


def test_the_newest_data_of_a_folder_are_shown_and_a_bad_file_is_listed(observation, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "20200101_000000_xst.dat").write_bytes(b"?")
    outcome = lofarfa.image([observation / "SB003.ms", tmp_path / "in"], tmp_path / "out", watch=True, idle=1)
    assert fits.getval(outcome.output / "sources.fits", "DATE-OBS").endswith("17:00:05.000")
    assert "--station" in outcome.failures[0]
    assert "--station" in (outcome.output / "status.html").read_text()


SLOT_BYTES = 96 * 96 * 16
QUICK = ["--watch", "--no-plot", "--size", 32, "--light-curve", "Cas A"]


@pytest.fixture
def watching(start, wait_for, tmp_path):
    """Starts a watch of `.live`, into `.out`. `.imaged(n)` waits until it has done so many intervals."""
    (live := tmp_path / "live").mkdir()
    page = tmp_path / "out" / "status.html"

    def run():
        process = start("lofarfa", "image", live, "-o", run.out, *QUICK, "--workers", 2)
        wait_for(lambda: page.exists() or process.poll())
        return process

    run.live, run.out = live, page.parent
    run.imaged = lambda count: wait_for(lambda: f" {count} imaged" in page.read_text())
    run.shown = lambda: fits.getval(run.out / "before.fits", "DATE-OBS")
    return run


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_needs_no_overwrite_and_keeps_the_light_curves(xst, watching, command, stop):
    content, path = xst[0].read_bytes(), watching.live / xst[0].name
    path.write_bytes(content[:SLOT_BYTES])
    process = watching()
    watching.imaged(1)
    process.send_signal(stop)
    process.wait(30)
    first = (watching.out / "light_curves.ecsv").read_text()
    path.write_bytes(content)
    for _ in range(2):
        assert command("image", watching.live, "-o", watching.out, *QUICK, "--idle", 0) == 0
    assert (watching.out / "light_curves.ecsv").read_text().startswith(first)
    times = table(watching.out / "light_curves.ecsv")["time"]
    assert len(times) == len(set(times)) == 4
    assert command("image", watching.live, "-o", watching.out, *QUICK, "--idle", 0, "--mask", 5) == 1


def test_a_misdated_file_does_not_freeze_the_display(xst, watching):
    slot = xst[0].read_bytes()[:SLOT_BYTES]
    (watching.live / xst[0].name.replace("2020", "2024")).write_bytes(slot)  # under the same sky
    watching()
    watching.imaged(1)
    (watching.live / xst[0].name).write_bytes(slot)
    watching.imaged(2)
    assert watching.shown().startswith("2020")


def test_a_preallocated_file_is_followed(xst, watching):
    content = xst[0].read_bytes()
    with (watching.live / xst[0].name).open("wb", buffering=0) as file:
        file.truncate(100 * SLOT_BYTES)
        process = watching()
        file.write(content[: 3 * SLOT_BYTES // 2])
        watching.imaged(1)
        file.write(content[3 * SLOT_BYTES // 2 : 2 * SLOT_BYTES])
        watching.imaged(2)
    assert watching.shown().endswith("17:00:01.000")
    process.terminate()
    assert process.wait(30) == 0


def test_a_file_that_is_truncated_and_reused_is_followed(xst, watching):
    content, path = xst[0].read_bytes(), watching.live / xst[0].name
    path.write_bytes(content[:SLOT_BYTES])
    watching()
    watching.imaged(1)
    first = fits.getdata(watching.out / "before.fits")
    path.write_bytes(content[-SLOT_BYTES:])
    watching.imaged(2)
    assert not np.array_equal(fits.getdata(watching.out / "before.fits"), first, equal_nan=True)


def test_a_watch_does_not_add_to_the_tables_of_another_run(xst, command, tmp_path):
    assert command("calibrate", xst[0], "--no-plot", "-o", tmp_path / "out") == 0
    assert command("image", xst[0], "-o", tmp_path / "out", *QUICK, "--idle", 0, "--overwrite") == 0
    assert set(table(tmp_path / "out/fits.ecsv")["stage"]) == {"image"}
    assert (tmp_path / "out/gains.h5").exists()


def test_a_stage_can_have_every_integration_in_order(xst, tmp_path):
    class Listing(LiveStep):
        name, settings = "image", ImageSettings(watch=True, idle=0, workers=1)
        reading, in_order, catches_up, unit_s = Reading(None, False, False, least_times=4), True, True, 3
        current, tables, seen = (), {"last.ecsv": [Column("count", "int64", "of the units")]}, []
        show = show_status = lambda *_: None

        def task(self, unit, folder):
            return lambda block: Done(
                block, [], ((block.times_s % 60).astype(int).tolist(), bool(block.nearby))
            )

        def collect(self, unit, fits, result):
            self.seen.append(result)
            return {}

        def finish(self):
            return {"last.ecsv": [{"count": len(self.seen)}]}

    outcome = follow(Listing(), xst[:2], tmp_path / "out")
    assert Listing.seen == [([0, 1, 2], False)] * 2 + [([3], True)] * 2
    assert list(outcome.tables["last"]["count"]) == [4]
