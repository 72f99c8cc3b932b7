"""A .npy file of covariance matrices, with the options that say what it cannot."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError, one_line
from lofarfa.formats.arrays import find_array
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.plain_array import array_chunks, check_values, find_layout
from lofarfa.formats.station_setup import named_time_s, start_time_s
from lofarfa.settings.common import InputSettings
from lofarfa.sky import stations


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _load(path: Path) -> NDArray:
    try:
        stored = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{path.name} is not a whole .npy file of numbers ({one_line(error)})") from None
    check_values(stored, path.name)
    return stored


def is_dated_matrices(path: Path) -> bool:
    """A .npy file may hold anything, so a folder's are taken only if their names also give their times."""
    try:
        return is_npy(path) and named_time_s(path) is not None and _load(path).size > 0
    except InputError:
        return False


def _numbers(texts: tuple[str, ...], option: str) -> list[float]:
    try:
        return [float(word) for text in texts for word in re.split(r"[,\s]+", text.strip())]
    except ValueError:
        raise InputError(f"{option} takes numbers, not {' '.join(texts)!r}") from None


def _frequencies_hz(name: str, settings: InputSettings, mode: int) -> NDArray[np.float64]:
    if settings.frequency and settings.subband:
        raise InputError("--frequency and --subband both set the frequency: give one of them")
    if settings.subband:
        return np.array([stations.subband_frequency_hz(settings.subband, mode)])
    if not settings.frequency:
        raise InputError(f"{name} does not say at which frequency it was recorded: give --frequency in MHz")
    return 1e6 * np.array(_numbers(settings.frequency, "--frequency"))


def _axes(name: str, leading: tuple[int, ...], n_frequencies: int) -> tuple[int, ...]:
    """The numbers of times, channels and products. A lone axis is time, unless several frequencies fit it."""
    if len(leading) > 3:
        raise InputError(f"{name} has too many axes: save it as (time, frequency, product, input, input)")
    if len(leading) == 1 and leading[0] == n_frequencies:
        return 1, n_frequencies, 1
    return (*leading, 1, 1, 1)[:3]


def open_npy(path: Path, settings: InputSettings) -> list[Chunk]:
    stored, name = _load(path), path.name
    if not (settings.positions or settings.station):
        raise InputError(f"{name} does not say where its antennas are: give --positions, or --station")
    if settings.station and not settings.antenna_set and (settings.mode or 0) >= 5:
        settings = replace(settings, antenna_set="HBA")
    array = find_array(settings)
    if settings.feed_azimuths:
        if len(azimuths := _numbers((settings.feed_azimuths,), "--feed-azimuths")) != 2:
            raise InputError("--feed-azimuths takes those of X and of Y, as 90,0")
        array = replace(array, feed_azimuths_deg=(azimuths[0], azimuths[1]))

    mode = settings.mode or (5 if array.antenna_set == "HBA" else 3)
    frequencies_hz = _frequencies_hz(name, settings, mode)
    width_hz = settings.channel_width and settings.channel_width * 1e3
    n_times, n_channels, _ = axes = _axes(name, stored.shape[:-2], len(frequencies_hz))
    if len(frequencies_hz) == 1 and width_hz:
        frequencies_hz = frequencies_hz + width_hz * np.arange(n_channels)
    if len(frequencies_hz) != n_channels:
        raise InputError(
            f"{name} of shape {stored.shape} is taken as {n_times} times of {n_channels} channels: "
            "give --frequency for each channel, or for the first with --channel-width"
        )

    start_s = start_time_s(settings.start) if settings.start else named_time_s(path)
    if start_s is None:
        raise InputError(f"{name}: its name has no YYYYMMDD_HHMMSS time: give --start")
    if abs(start_s - (named_time_s(path) or start_s)) >= 1:
        raise InputError(f"{name} has another time in its name: drop --start, or rename the file")
    integration_s = settings.integration or 1.0
    times_s = start_s + (np.arange(n_times) + 0.5) * integration_s
    products = (settings.polarisations or "").upper().replace(",", " ").split()
    layout = find_layout(stored.reshape(*axes, *stored.shape[-2:]), array, products, name)
    fields = {"path": path, "calibrated": False, "mode": mode if settings.subband else settings.mode}
    return array_chunks(layout, array, times_s, frequencies_hz, integration_s, width_hz, **fields)
