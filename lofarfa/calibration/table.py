"""The new CalTable: the fits inside the observed band, and the previous table outside it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa import __version__
from lofarfa.calibration.changes import Changes
from lofarfa.calibration.gauge import phases_of
from lofarfa.calibration.station import Calibration
from lofarfa.formats.caltable import UNSOLVED, CalTable, is_caltable, read_caltable, write_caltable
from lofarfa.formats.chunk import Chunk
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray

_PPS_DELAY = "Calibration.PPSDelay"
_CHANGE_PROBABILITY = 0.01  # that an input has changed, before it is measured


@dataclass(frozen=True, eq=False)
class NewTable:
    """(subband, feed, antenna) `gains` of a whole band, NaN where there are none.

    `outside` says what they rest on beyond `band_hz`, where they were measured.
    """

    name: str
    frequencies_hz: NDArray[np.float64]
    gains: NDArray[np.complex128]
    band_hz: tuple[float, float]
    outside: str

    @property
    def validity(self) -> str:
        low, high = (f"{edge / 1e6:.1f}" for edge in self.band_hz)
        band = f"at {low}" if low == high else f"from {low} to {high}"
        return f"holds {band} MHz, and elsewhere {self.outside}"

    def at(self, frequency_hz: float) -> NDArray[np.complex128]:
        return self.gains[np.abs(self.frequencies_hz - frequency_hz).argmin()]


def previous_caltable(chunk: Chunk) -> CalTable | None:
    return read_caltable(chunk.caltable) if chunk.caltable and is_caltable(chunk.caltable) else None


def _if_real(changes: NDArray, errors: NDArray) -> NDArray:
    """Each change, times the probability that it is more than noise."""
    odds = (1 / _CHANGE_PROBABILITY - 1) * np.exp(-0.5 * (changes / errors) ** 2)
    return changes / (1 + odds)


def _leaning(
    frequencies_hz: NDArray, gains: NDArray, previous: NDArray, changes: Changes, inside: NDArray
) -> NDArray:
    """Beyond each edge of the band, pass over to the previous table with those changes that are certain."""
    phase_errors, delay_errors_s = changes.usual_sizes
    phases = changes.shared_phases + _if_real(changes.phases, phase_errors)
    delays_s = changes.shared_delays_s + _if_real(changes.delays_s, delay_errors_s)
    turns = phases + 2 * np.pi * (frequencies_hz - changes.centre_hz)[:, None, None] * delays_s
    far = np.abs(gains) * np.sign(previous) * np.exp(1j * turns)
    edges = np.arange(len(frequencies_hz)).clip(*np.flatnonzero(inside)[[0, -1]])
    steps = (gains * far.conj())[edges]
    common = phases_of(np.nansum(steps, axis=-1, keepdims=True))
    shares = np.exp(-np.abs(frequencies_hz - frequencies_hz[edges]) / changes.spread_hz)[:, None, None]
    leaning = far * common * np.exp(1j * shares * np.angle(steps * common.conj()))
    # An input that the previous table lacks keeps its own line, in step with the others.
    others = phases_of(np.nansum(leaning * gains.conj(), axis=-1, keepdims=True))
    return np.where(np.isfinite(leaning), leaning, gains * np.where(others == 0, 1, others))


def _table_reference(calibration: Calibration, gains: NDArray) -> int:
    """The observatory's is the antenna of RCUs 0 and 1. It serves unless it has no gain, or has changed."""
    changed = calibration.changes is not None and any(found.antenna == 0 for found in calibration.findings)
    return calibration.reference if changed or np.isnan(gains[:, :, 0]).any() else 0


def make_table(name: str, calibration: Calibration, chunk: Chunk, excluded: NDArray) -> NewTable:
    """For a calibration that fixes the delays or has a previous CalTable. `excluded` is (feed, antenna)."""
    array, changes, (low_hz, high_hz) = calibration.array, calibration.changes, calibration.band_hz
    assert array.rcus is not None
    frequencies_hz = chunk.band.frequency_hz(np.arange(stations.N_SUBBANDS))
    gains, outside = calibration.model(frequencies_hz), "is extrapolated"
    previous = np.full(gains.shape, np.nan, complex)
    if (table := previous_caltable(chunk)) and changes and not changes.foreign:
        corrections = table.usable_corrections[:, array.rcus.T]
        np.divide(1, corrections, out=previous, where=corrections != 0)
        distances_hz = np.abs(frequencies_hz - frequencies_hz.clip(low_hz, high_hz))
        if calibration.problem:
            used_hz = calibration.frequencies_hz[calibration.used.any(axis=1)]
            middle = np.abs(frequencies_hz - used_hz[len(used_hz) // 2]).argmin()
            slopes = np.sign(np.nan_to_num(previous, nan=1))
            gains, outside = slopes * (gains / slopes)[middle], "rests on the delays of the previous table"
        else:
            inside = distances_hz < np.ptp(frequencies_hz[:2]) / 2
            gains, outside = (
                _leaning(frequencies_hz, gains, previous, changes, inside),
                "leans on the previous table",
            )
    # The reference antenna keeps the phases that it had, or gets zero: a CalTable holds no X-Y phase.
    reference = [_table_reference(calibration, gains)]
    turns = np.sign(np.nan_to_num(previous[..., reference], nan=1)) * phases_of(gains[..., reference]).conj()
    gains = np.where(excluded, previous, gains * np.where(turns == 0, 1, turns))
    return NewTable(name, frequencies_hz, gains, (low_hz, high_hz), outside)


def write_table(
    folder: Path, table: NewTable, array: AntennaArray, chunk: Chunk, start_s: float, sources: Sequence[str]
) -> None:
    """Write all subbands' corrections, with 1 for inputs that have none. `chunk` is any of the data."""
    assert array.rcus is not None
    mode, solved = chunk.band.mode, np.isfinite(table.gains).all(axis=0)
    corrections = np.ones((stations.N_SUBBANDS, stations.n_rcus(array)), complex)
    corrections[:, array.rcus.T] = 1 / np.where(solved, table.gains, 1)
    unsolved = sorted(set(range(corrections.shape[1])) - set(array.rcus.T[solved].tolist()))
    # Stations number the outer field's modes 1 and 2.
    number = mode if mode >= 5 else {"LBA_OUTER": "1", "LBA_INNER": "3"}.get(array.antenna_set, "1, 3")
    old = previous_caltable(chunk)
    header = {
        "Observation.Station": array.name,
        "Observation.Mode": str(number),
        "Observation.AntennaSet": array.antenna_set,
        "Observation.Band": chunk.band.name,
        "Observation.Source": ", ".join(name.replace(" ", "") for name in sources),
        "Observation.Date": f"{frames.to_datetime(start_s):%Y%m%d%H%M}",
        "Calibration.Version": "0",
        "Calibration.Name": f"lofarfa {__version__}",
        "Calibration.Date": time.strftime("%Y%m%d", time.gmtime()),
        _PPS_DELAY: (old.header if old else {}).get(_PPS_DELAY, "[]"),
        "Comment": f"{table.validity}; no X-Y phase; {UNSOLVED} {' '.join(map(str, unsolved)) or 'none'}",
    }
    write_caltable(folder / table.name, CalTable(corrections, header))
