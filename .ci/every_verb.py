"""Runs every verb from the command line, with options, and checks that the options took effect.

It needs only lofarfa's own dependencies, so that it runs on any versions of them.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

import yaml

from lofarfa.settings.base import flag, setting_name
from lofarfa.verbs import VERBS, load

#: In order, since later ones read what earlier ones wrote. A verb that is not here is run on `calm`.
COMMANDS = [
    "simulate -o sim --subbands=2 --duration=4 --gain-errors=0.5 --emitter=100,300,0",
    "simulate -o calm --subbands=2 --duration=30",
    "simulate -o xst --subbands=2 --duration=2 --format=xst",
    "simulate -o voltages --voltages --antennas=6 --samples=20000",
    "info xst --station=CS002",
    "convert xst -o converted --station=CS002",
    "calibrate sim -o gains --mask=3.0",
    "image sim -o sky --size=64 --snapshots --average=2.0 --light-curve='Cas A' --caltable=gains/gains.h5",
    "image xst -o large --size=600 --weighting=uniform",
    "image xst -o live --size=32 --watch --idle=1.0",
    "subtract sim -o clean --remove='Cas A'",
    "locate sim -o located --mask=3.0",
    "map calm -o map --exclude=3",
    "search calm -o candidates --exclude=3",
    "unmix voltages -o unmixed --sources=6 --size=32",
    "demo -o demo --subbands=2 --duration=2.0 --size=32",
    "run sky/run.yaml -o again --size=48",
]


def lofarfa(*arguments: str) -> str:
    command = [sys.executable, "-m", "lofarfa", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if done.returncode or "Traceback" in done.stderr:
        sys.exit(f"lofarfa {shlex.join(arguments)} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def check_recorded(arguments: list[str]) -> None:
    """Each option with a value must be in a run.yaml of the output."""
    records = Path(arguments[arguments.index("-o") + 1]).rglob("run.yaml")
    stages = [stage for record in records for stage in yaml.safe_load(record.read_text())["stages"]]
    settings = [own for stage in stages for own in stage.values()]
    for name, _, value in (argument.partition("=") for argument in arguments if "=" in argument):
        if not any(value in str(own.get(setting_name(name))) for own in settings):
            sys.exit(f"lofarfa {shlex.join(arguments)} did not record {name}")


def check_extras() -> None:
    if find_spec("pyuvdata"):
        from astropy.coordinates import EarthLocation
        from pyuvdata import UVData

        from lofarfa.formats.uv import offline

        EarthLocation.get_site_names = list  # pyuvdata's reader of MSs would download them
        with offline():
            uv = UVData.from_file("sim/SB000.ms", ignore_single_chan=False, run_check=False)
            uv.write_uvh5("a.uvh5", run_check=False)
            uv.write_uvfits("a.uvfits", run_check=False)
        for name in ("a.uvh5", "a.uvfits"):
            lofarfa("info", name)
    if find_spec("distributed"):
        from distributed import LocalCluster

        with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
            lofarfa("image", "sim", "-o", "cluster", "--size=32", "--scheduler", cluster.scheduler_address)


def main() -> None:
    commands = [shlex.split(command) for command in COMMANDS]
    for name, verb in VERBS.items():
        usage = lofarfa(name, "--help")
        if lost := [own.name for own in fields(load(verb.settings)) if flag(own.name) not in usage]:
            sys.exit(f"lofarfa {name} lacks the options {', '.join(lost)}")
        if not any(command[0] == name for command in commands):
            commands.append([name, *["calm"] * bool(verb.inputs), *["-o", name] * verb.writes])
    for command in commands:
        print(" lofarfa", shlex.join(command), flush=True)
        if "-o" in command:
            lofarfa(*command, "--workers", "2", "--quiet")
            check_recorded(command)
        else:
            lofarfa(*command)
    check_extras()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        main()
