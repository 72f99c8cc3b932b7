import signal

import numpy as np
from astropy.io import fits

import lofarfa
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
