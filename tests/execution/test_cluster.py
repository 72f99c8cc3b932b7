"""A real Dask scheduler and two worker processes, on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

distributed = pytest.importorskip("distributed")
QUIET = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--host", "127.0.0.1"]


@pytest.fixture
def scheduler(start, wait_for, tmp_path):
    """Its process and its address."""
    contact = tmp_path / "scheduler.json"
    process = start("dask", "scheduler", *QUIET, "--port", 0, "--scheduler-file", contact)
    wait_for(lambda: contact.exists() and contact.read_text().rstrip().endswith("}"))
    return process, json.loads(contact.read_text())["address"]


def test_dask_gives_the_same_results_even_if_a_worker_dies(
    observation, assert_as_usual, scheduler, start, wait_for, tmp_path
):
    address = scheduler[1]
    workers = [start("dask", "worker", address, *QUIET, "--no-nanny", "--nthreads", 1) for _ in range(2)]
    with distributed.Client(address) as client:
        client.wait_for_workers(2, timeout=60)
        process = start(
            "lofarfa",
            "image",
            observation,
            "-o",
            tmp_path / "out",
            "--snapshots",
            "--no-plot",
            "--scheduler",
            address,
        )
        wait_for((tmp_path / "out/.unfinished/units").exists)
        wait_for(lambda: all(client.processing().values()))  # so the one that dies loses some work
        workers[0].kill()
        assert process.wait(60) == 0
    assert_as_usual(tmp_path / "out")


@pytest.mark.parametrize("lost", ["scheduler", "workers"])
def test_a_lost_cluster_says_so_in_one_line(observation, scheduler, start, wait_for, tmp_path, lost):
    worker = start("dask", "worker", scheduler[1], *QUIET, "--no-nanny", "--nthreads", 1)
    with distributed.Client(scheduler[1]) as client:
        client.wait_for_workers(1, timeout=60)
    arguments = [
        "image",
        observation,
        "-o",
        tmp_path / "out",
        "--snapshots",
        "--no-plot",
        "--scheduler",
        scheduler[1],
    ]
    patience = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
    process = start("lofarfa", *arguments, env=os.environ | patience, stderr=subprocess.PIPE, text=True)
    wait_for((tmp_path / "out/.unfinished/units/0").exists)
    (scheduler[0] if lost == "scheduler" else worker).kill()
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, [lost in line for line in errors.splitlines()]) == (1, [True]), errors
    assert (tmp_path / "out/.unfinished/units/0").exists()


def test_a_scheduler_that_is_not_there_is_named(observation, refusal):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.importorskip("dask").config.set({"distributed.comm.timeouts.connect": "0.2s"}):
            assert address in refusal("image", observation, "--scheduler", address)


def test_the_slurm_example_runs_with_a_stand_in_for_srun(observation, tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nexec "$@" --host 127.0.0.1 --no-nanny\n')
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "recipe.yaml").write_text("stages: image")
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    script = Path(__file__).parents[2] / "pipeline" / "slurm.sbatch"
    job = subprocess.Popen(
        ["bash", script, "recipe.yaml", observation / "SB000.ms", "-o", "out"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "SCHEDULER_HOST": "127.0.0.1"},
        start_new_session=True,
    )
    try:
        assert job.wait(90) == 0
    finally:  # as Slurm does at the end of a job: a worker may hang once its scheduler has gone
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    assert (tmp_path / "out" / "summary.png").exists()
