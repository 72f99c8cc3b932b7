"""Simulated narrow-band voltages with known truth: interferers, a Gaussian sky, receiver noise, gains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from lofarfa.errors import InputError
from lofarfa.sky.frames import enu_direction, steering

MAX_VALUES = 2**29  # 4 GiB of single-precision samples
SCENE = ("qam4", "qam16", "fm", "fm", "pulsed", "pulsed")
_SKY_SOURCES = 30
_PULSE_SAMPLES = 4
_DUTY_CYCLE = 0.2
_BLOCK_SAMPLES = 4096


def _qam(random: Generator, n_samples: int, levels: int) -> np.ndarray:
    in_phase, quadrature = 2 * random.integers(levels, size=(2, n_samples)) - (levels - 1)
    return (in_phase + 1j * quadrature) / np.sqrt(2 * (levels**2 - 1) / 3)


def _fm(random: Generator, n_samples: int) -> np.ndarray:
    """A carrier somewhere in the channel, its frequency swung by low-pass noise."""
    window = np.hanning(10)
    message = np.convolve(random.standard_normal(n_samples + 9), window / np.linalg.norm(window), "valid")
    return np.exp(2j * np.pi * np.cumsum(random.uniform(-0.25, 0.25) + 0.08 * message))


def _pulsed(random: Generator, n_samples: int) -> np.ndarray:
    """Bursts of constant amplitude at random times."""
    gate = np.repeat(random.random(n_samples // _PULSE_SAMPLES + 1) < _DUTY_CYCLE, _PULSE_SAMPLES)
    return gate[:n_samples] * np.exp(2j * np.pi * random.random(n_samples)) / np.sqrt(_DUTY_CYCLE)


#: Signals of unit mean power. Their kurtoses are −1, −0.68, −1 and +3.
WAVEFORMS: dict[str, Callable[[Generator, int], np.ndarray]] = {
    "qam4": partial(_qam, levels=2),
    "qam16": partial(_qam, levels=4),
    "fm": _fm,
    "pulsed": _pulsed,
}


@dataclass(frozen=True)
class SimulatedVoltages:
    """Samples and the truth behind them.

    Attributes
    ----------
    samples : (antenna, N) complex64
    mixing : (antenna, source) gains times steering vectors, scaled to unit columns
    directions : (source, 3) east, north, up
    power_db : (source,) mean power over the receiver noise, per antenna
    kinds : the waveform of each source
    gains : (antenna,)
    """

    samples: np.ndarray
    mixing: np.ndarray
    directions: np.ndarray
    power_db: np.ndarray
    kinds: tuple[str, ...]
    gains: np.ndarray


def simulate_voltages(
    positions_m: ArrayLike,
    frequency_hz: float,
    n_samples: int = 100_000,
    *,
    kinds: Sequence[str] = SCENE,
    power_db: ArrayLike = 10.0,
    spread_db: float = 3.0,
    directions: ArrayLike | None = None,
    sky_power: float = 2.0,
    gain_spread: float = 0.2,
    phase_spread_rad: float = np.pi,
    seed: int = 0,
) -> SimulatedVoltages:
    """Draw x = g ⊙ (Σ_r √P_r a_r s_r + sky + noise), with a_j = exp(+2πi ν r_j·s / c) and unit noise power.

    Parameters
    ----------
    positions_m : (antenna, 3) east, north, up
    kinds : one of qam4, qam16, fm and pulsed for each interferer
    power_db, spread_db : each interferer's power over the noise is uniform in `power_db` ± `spread_db`
    directions : (source, 3) unit vectors; by default spread in azimuth, 5° to 50° above the horizon
    sky_power : of the Gaussian sky, a few bright and many faint sources, over the noise
    gain_spread, phase_spread_rad : gains are log-normal in amplitude and uniform within ± this in phase
    """
    positions_m = np.asarray(positions_m, float)
    n_antennas, n_sources = len(positions_m), len(kinds)
    if positions_m.shape != (n_antennas, 3) or not np.isfinite(positions_m).all() or not frequency_hz > 0:
        raise InputError("positions must be finite, of shape (antennas, 3), and the frequency positive")
    if unknown := sorted(set(kinds) - set(WAVEFORMS)):
        raise InputError(f"unknown kind of interferer {unknown[0]!r}; use {', '.join(WAVEFORMS)}")
    if not 0 < n_samples <= (most := MAX_VALUES // (n_antennas + 2 * n_sources)):
        raise InputError(f"{n_samples} samples of {n_antennas} antennas cannot be held; ask for 1 to {most}")

    random = np.random.default_rng(seed)
    if directions is None:
        sectors = random.permutation(n_sources) + random.uniform(0, 0.6, n_sources)
        directions = enu_direction(360 * sectors / max(n_sources, 1), random.uniform(5, 50, n_sources))
    directions = np.asarray(directions, float)
    if directions.shape != (n_sources, 3):
        raise InputError(f"directions have shape {directions.shape}; give ({n_sources}, 3), a row per kind")
    power_db = np.asarray(power_db) + random.uniform(-spread_db, spread_db, n_sources)
    phases = random.uniform(-phase_spread_rad, phase_spread_rad, n_antennas)
    gains = np.exp(gain_spread * random.standard_normal(n_antennas) + 1j * phases)
    mixing = gains[:, None] * steering(positions_m, frequency_hz, directions)

    elevations = np.degrees(np.arcsin(random.random(_SKY_SOURCES)))
    sky = steering(positions_m, frequency_hz, enu_direction(random.uniform(0, 360, _SKY_SOURCES), elevations))
    fluxes = 1 / np.arange(1, _SKY_SOURCES + 1)
    sky = gains[:, None] * sky * np.sqrt(sky_power * fluxes / fluxes.sum())

    signals = np.empty((n_sources, n_samples), complex)
    for signal, kind, level_db in zip(signals, kinds, power_db, strict=True):
        signal[:] = 10 ** (level_db / 20) * WAVEFORMS[kind](random, n_samples)
    samples = np.empty((n_antennas, n_samples), np.complex64)
    for start in range(0, n_samples, _BLOCK_SAMPLES):
        block = signals[:, start : start + _BLOCK_SAMPLES]
        noise = random.normal(0, 0.5**0.5, (n_antennas + _SKY_SOURCES, 2 * block.shape[1])).view(complex)
        gaussian = gains[:, None] * noise[:n_antennas] + sky @ noise[n_antennas:]
        samples[:, start : start + _BLOCK_SAMPLES] = mixing @ block + gaussian
    unit = mixing / np.linalg.norm(mixing, axis=0)
    return SimulatedVoltages(samples, unit, directions, power_db, tuple(kinds), gains)
