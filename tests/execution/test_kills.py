"""Runs and workers that die."""

import os
import signal
import subprocess
import sys

import pytest


class Killed(BaseException):
    pass


def contents(folder):
    files = (path for path in folder.rglob("*") if path.suffix in (".fits", ".ecsv", ".txt"))
    return sorted(folder.rglob("*")), {path: path.read_bytes() for path in files}


def test_a_kill_at_each_step_of_the_final_move_resumes(xst, command, monkeypatch, tmp_path):
    """A first run, then one that replaces it, each killed at its first, second, ... change to the output."""
    out, left = tmp_path / "out", [0]
    usual = ["image", xst[0], "--snapshots", "--no-calibrate", "--average", 4, "--no-plot", "-o", out]

    def dying(function):
        def call(*paths, **options):
            result = function(*paths, **options)
            if ".unfinished" not in str(paths[-1]) and str(paths[-1]).startswith(str(out)):
                left[0] -= 1
                if not left[0]:
                    raise Killed
            return result

        return call

    for name in ("rename", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))
    for arguments in ([*usual, "--size", 32], [*usual, "--size", 16, "--overwrite"]):
        expected = None
        for step in range(100):
            out = tmp_path / "out"
            if out.exists():
                out.rename(tmp_path / f"{arguments[-1]}_{step}")
            left[0] = -1
            if "--overwrite" in arguments:
                command(*usual, "--size", 32)
            left[0] = step or -1
            try:
                command(*arguments)
            except Killed:
                assert command(*arguments) == 0
                assert contents(out) == expected
            else:
                if expected:
                    break
                expected = contents(out)
        assert step > 6


HALF_A_MESSAGE = """
import os, sys
from multiprocessing.connection import Connection
from lofarfa.cli import main

def send(self, message, leader=os.getpid(), send=Connection._send_bytes):
    if os.getpid() != leader and (sys.argv[2] == "always" or not os.path.exists(sys.argv[1])):
        open(sys.argv[1], "w").close()
        self._send(len(message).to_bytes(4, "big") + bytes(message)[: len(message) // 2])
        os.kill(os.getpid(), 9)
    send(self, message)

Connection._send_bytes = send
sys.exit(main(sys.argv[3:]))
"""


@pytest.mark.parametrize(("when", "status"), [("once", 0), ("always", 1)])
def test_a_worker_that_dies_while_sending_is_replaced(observation, assert_as_usual, tmp_path, when, status):
    arguments = ["image", observation, "--snapshots", "--no-plot", "--workers", "2", "-o", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-c", HALF_A_MESSAGE, tmp_path / "died", when, *arguments],
        timeout=60,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, (tmp_path / "died").exists()) == (status, True)
    if status:
        assert ["died" in line for line in done.stderr.splitlines()] == [True]
    else:
        assert_as_usual(tmp_path / "out")


def test_ctrl_c_ends_a_run_whose_workers_are_stuck(observation, wait_for, tmp_path):
    stuck = HALF_A_MESSAGE.replace("os.kill(os.getpid(), 9)", "__import__('time').sleep(100)")
    arguments = [tmp_path / "stuck", "always", "image", observation, "--workers", "2", "-o", tmp_path / "out"]
    with subprocess.Popen(
        [sys.executable, "-c", stuck, *arguments],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_for((tmp_path / "stuck").exists)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def test_random_kills_resume_to_the_result_of_an_unbroken_run():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.kills", "3", "1"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("as unbroken")) == (0, 3), done.stdout + done.stderr
