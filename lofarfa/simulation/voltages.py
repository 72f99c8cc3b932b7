"""`lofarfa simulate --voltages`: input for `unmix`, with its truth."""

from typing import Any

import numpy as np

from lofarfa.errors import InputError
from lofarfa.execution.run import Run
from lofarfa.formats.voltages import write_voltages
from lofarfa.settings.simulate import SimulateSettings
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.voltages import simulate_voltages


def _interferer(text: str) -> tuple[str, float, float, float]:
    kind, *numbers = text.lower().split(",")
    try:
        azimuth, elevation, power_db = map(float, numbers)
    except ValueError:
        azimuth = elevation = power_db = np.nan
    if not (np.isfinite(azimuth) and 0 <= elevation <= 90 and abs(power_db) <= 100):
        raise InputError(
            f"--interferer takes KIND,AZIMUTH,ELEVATION,POWER, such as fm,135,10,5, not {text!r}"
        )
    return kind.strip(), azimuth, elevation, power_db


def write_simulated_voltages(run: Run, array: AntennaArray, settings: SimulateSettings) -> None:
    """Write voltages.h5, which holds the true signatures too, and record the interferers."""
    if settings.emitter:
        raise InputError("--emitter is for visibilities; with --voltages, give --interferer")
    if (settings.antennas or 0) > len(array):
        raise InputError(f"{array.label} has {len(array)} antennas; lower --antennas")
    run.output.claim(["voltages.h5"])
    chosen: dict[str, Any] = {}
    if settings.interferer:
        kinds, azimuths, elevations, powers_db = zip(*map(_interferer, settings.interferer), strict=True)
        directions = frames.enu_direction(azimuths, elevations)
        chosen = {"kinds": kinds, "directions": directions, "power_db": powers_db, "spread_db": 0}
    positions_m, frequency_hz = array.enu_m[: settings.antennas], settings.low * 1e6
    truth = simulate_voltages(
        positions_m,
        frequency_hz,
        settings.samples,
        gain_spread=0.1 * settings.gain_errors,
        phase_spread_rad=np.pi * settings.gain_errors,
        seed=settings.seed,
        **chosen,
    )
    write_voltages(
        run.folder / "voltages.h5",
        truth.samples,
        frequency_hz=frequency_hz,
        positions_m=positions_m,
        station=array.name,
        antenna_set=array.antenna_set,
        true_mixing=truth.mixing,
        true_gains=truth.gains,
    )
    facts = np.column_stack([*frames.azimuth_elevation(truth.directions), truth.power_db]).round(3).tolist()
    run.facts["interferers"] = [
        {"kind": kind, "azimuth": azimuth, "elevation": elevation, "power_db": power_db}
        for kind, (azimuth, elevation, power_db) in zip(truth.kinds, facts, strict=True)
    ]
