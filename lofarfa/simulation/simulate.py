"""`lofarfa simulate`: observations with known truth."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.execution.files import write_each
from lofarfa.execution.output import remove
from lofarfa.execution.run import Outcome, PathLike, Run, carry_out
from lofarfa.execution.runner import Failure, Runner
from lofarfa.formats.metadata import Metadata
from lofarfa.formats.ms.writer import ms_bytes, write_ms
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.formats.xst import write_station_file
from lofarfa.settings.simulate import SimulateSettings
from lofarfa.simulation.voltages import write_simulated_voltages
from lofarfa.sky import catalogue, frames, stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import Block
from lofarfa.sky.simulation import Emitter, Scene

_BLOCK_ELEMENTS = 2**18
_MOST_TIMES = 10**6
_MOST_ELEMENTS = 2**25  # channels × antennas², since an integration is made in one piece


def simulated_array(settings: SimulateSettings) -> AntennaArray:
    if joined := re.fullmatch(r"AARTFAAC-?(6|12)", settings.station.upper()):
        return stations.superterp_array(int(joined[1]))
    station = stations.station_name(settings.station)
    usual = "LBA_OUTER" if stations.shares_receivers(station) else "LBA_INNER"
    return stations.station_array(station, settings.antenna_set or usual)


def _emitter(text: str) -> Emitter:
    try:
        azimuth, distance_m, power_db = (float(part) for part in text.split(","))
    except ValueError:
        azimuth = distance_m = power_db = np.nan
    if not (np.isfinite(azimuth) and 0 < distance_m < 1e7 and abs(power_db) <= 100):
        raise InputError(f"--emitter takes AZIMUTH,DISTANCE,POWER, such as 135,100,5, not {text!r}")
    return Emitter(power=10 ** (power_db / 10), point_enu_m=distance_m * frames.enu_direction(azimuth, 0))


def _in_single_precision(observe: Callable[[], Block]) -> Block:
    block = observe()
    return replace(block, covariance=block.covariance.astype(np.complex64))


def _blocks(
    scene: Scene,
    times_s: NDArray,
    frequencies_hz: NDArray,
    integration_s: float,
    width_hz: float,
    runner: Runner | None = None,
) -> Iterator[Block]:
    """The observation in pieces: made here, or by the runner's workers."""
    step = max(1, _BLOCK_ELEMENTS // (len(frequencies_hz) * len(scene.array) ** 2))
    starts = range(0, len(times_s), step)
    jobs = (
        partial(scene.observe, times_s[n : n + step], frequencies_hz, integration_s, width_hz) for n in starts
    )
    if runner is None:
        yield from (job() for job in jobs)
        return
    for block in runner.map((partial(_in_single_precision, job) for job in jobs), len(starts), "Simulating"):
        if isinstance(block, Failure):
            raise InputError(block.message)
        yield block


def _write_ms(
    scene: Scene,
    times_s: NDArray,
    centre_hz: float,
    settings: SimulateSettings,
    path: Path,
    runner: Runner | None = None,
) -> None:
    width_hz = settings.bandwidth * 1e3 / settings.channels
    frequencies_hz = centre_hz + (np.arange(settings.channels) - (settings.channels - 1) / 2) * width_hz
    blocks = _blocks(scene, times_s, frequencies_hz, settings.integration, width_hz, runner)
    # Above 170 MHz, subbands of 156.25 kHz are those of the 160 MHz clock, and a reader infers that.
    metadata = Metadata(clock_hz=200e6 if settings.low < 170 else None)
    write_ms(path, blocks, float(times_s.mean()), in_jansky=settings.gain_errors <= 0.1, metadata=metadata)


def _write_slots(
    scene: Scene, slots: list[tuple[NDArray, int]], mode: int, integration_s: float, path: Path
) -> None:
    """A station file that holds the given times of the given subbands."""
    width_hz = stations.subband_width_hz(mode)
    frequencies_hz = np.array(
        [[stations.subband_frequency_hz(subband, mode) or width_hz] for _, subband in slots]
    )
    parts = (
        _blocks(scene, times_s, hz, integration_s, width_hz)
        for (times_s, _), hz in zip(slots, frequencies_hz, strict=True)
    )
    write_station_file(path, (block for part in parts for block in part))


def _n_times(settings: SimulateSettings) -> int:
    return max(1, round(settings.duration / settings.integration))


def _writers(scene: Scene, start_s: float, settings: SimulateSettings) -> dict[str, Callable[..., None]]:
    array, integration_s = scene.array, settings.integration
    times_s = start_s + (np.arange(_n_times(settings)) + 0.5) * integration_s
    centres_hz = np.linspace(settings.low, settings.high, settings.subbands) * 1e6
    if settings.format == "ms":
        return {
            f"SB{n:03d}.ms": partial(_write_ms, scene, times_s, hz, settings)
            for n, hz in enumerate(centres_hz)
        }

    mode = stations.usual_mode(centres_hz.mean())
    subbands = np.unique(stations.subband_number(centres_hz, mode))
    if (
        array.rcus is None
        or (mode >= 5) != (array.antenna_set == "HBA")
        or not 0 < subbands[0] <= subbands[-1] < 512
    ):
        raise InputError(
            "station files hold one band of one station: check --station, --antenna-set, --low and --high"
        )
    if integration_s % 1:
        raise InputError("station files have slots of whole seconds: change --integration")
    setup = f"{array.name}_{array.antenna_set}{'_tiles' * (mode >= 5)}_mode{mode}_int{integration_s:.0f}"
    if settings.format == "xst":
        stamp = f"{frames.to_datetime(start_s + integration_s):%Y%m%d_%H%M%S}"  # the first slot's end
        return {
            f"{stamp}_{setup}_sb{subband:03d}_xst.dat": partial(
                _write_slots, scene, [(times_s, subband)], mode, integration_s
            )
            for subband in subbands
        }
    sweep = [(times_s[:1] + subband * integration_s, subband) for subband in range(stations.N_SUBBANDS)]
    stamp = f"{frames.to_datetime(start_s + len(sweep) * integration_s):%Y%m%d_%H%M%S}"
    name = f"{stamp}_{setup}_acc_512x{2 * len(array)}x{2 * len(array)}.dat"
    return {name: partial(_write_slots, scene, sweep, mode, integration_s)}


def _refuse_too_large(run: Run, n_antennas: int, settings: SimulateSettings) -> None:
    n_times = stations.N_SUBBANDS if settings.format == "acc" else _n_times(settings)
    if n_times > _MOST_TIMES:
        raise InputError(
            f"{n_times} integrations are more than {_MOST_TIMES}: lower --duration or raise --integration"
        )
    if settings.format == "ms":
        if settings.channels > (most := _MOST_ELEMENTS // n_antennas**2):
            raise InputError(f"{n_antennas} antennas take at most {most} --channels: use more --subbands")
        size = ms_bytes(n_antennas, n_times, settings.channels)
    else:
        size = n_times * (2 * n_antennas) ** 2 * 16
    n_files = 1 if settings.format == "acc" else settings.subbands
    run.output.require_space(n_files * size, "lower --duration, --subbands or --channels")


def _tuned(settings: SimulateSettings, array: AntennaArray) -> SimulateSettings:
    """With --subband in terms of frequencies."""
    if settings.subband is None:
        return settings
    mhz = stations.subband_frequency_hz(settings.subband, 5 if array.antenna_set == "HBA" else 3) / 1e6
    if mhz < 5:
        raise InputError(f"subband {settings.subband} is below 5 MHz: raise --subband")
    return replace(settings, subbands=1, low=mhz, high=mhz)


def write_observation(run: Run, folder: Path, settings: SimulateSettings) -> None:
    """Simulate into a folder of the run, and record the truth."""
    emitters = tuple(_emitter(text) for text in settings.emitter)
    array = simulated_array(settings)
    settings = _tuned(settings, array)
    _refuse_too_large(run, len(array), settings)
    scene = Scene(
        array=array,
        # Sgr A and Cen A are extended, and a map holds them.
        sources=catalogue.CALIBRATORS if settings.sky_model else catalogue.SOURCES,
        sky_model=diffuse_sky(settings.sky_model),
        emitters=emitters,
        gain_spread=settings.gain_errors,
        seed=settings.seed,
    )
    start_s = frames.parse_time(settings.start)
    folder.mkdir(exist_ok=True)
    writers = {folder / name: write for name, write in _writers(scene, start_s, settings).items()}
    if settings.format == "ms" and len(writers) == 1:  # the workers share its times
        ((path, write),) = writers.items()
        run.output.claim([path.relative_to(run.folder).as_posix()])
        remove(path)
        write(path, runner=run.runner)
    else:
        write_each(run, writers, "Simulating")
    fluxes = {
        source.name: round(scene.apparent_jy(source, start_s, settings.low * 1e6)) for source in scene.sources
    }
    run.facts["apparent_jy_at_start_and_low"] = {name: flux for name, flux in fluxes.items() if flux}


def _write(settings: SimulateSettings, run: Run) -> None:
    if settings.voltages and settings.sky_model:
        raise InputError("--sky-model is for visibilities: drop it or --voltages")
    if settings.voltages:
        array = simulated_array(settings)
        write_simulated_voltages(run, array, _tuned(settings, array))
    elif settings.interferer or settings.antennas:
        raise InputError("--interferer and --antennas describe voltage samples: add --voltages")
    else:
        write_observation(run, run.folder, settings)


def simulate(output: PathLike, **options: Any) -> Outcome:
    """Write an observation of a sky with known truth. Options: `SimulateSettings`."""
    settings = SimulateSettings.parse(options)
    return carry_out(partial(_write, settings), {"simulate": settings}, [], output)
