"""Small plots of gains against frequency, as SVG paths for a page to frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.station import Calibration

WIDTH, HEIGHT = 400, 160  # of a panel, in its own units
MOST_AMPLITUDE = 2.0
_MOST_POINTS = 64
_LINE_POINTS = 33


@dataclass(frozen=True)
class Trace:
    """One input's paths. The dots of rejected subbands are apart from those that were used."""

    phase_dots: str
    phase_line: str
    amplitude_dots: str
    amplitude_line: str
    rejected_dots: str


def _dots(x: NDArray, y: NDArray) -> str:
    shown = np.isfinite(y)
    return "M%d %dh0" * shown.sum() % tuple(np.column_stack([x, y])[shown].ravel().tolist())


def _line(x: NDArray, y: NDArray) -> str:
    """Broken where a phase wraps."""
    if not np.isfinite(y).all():
        return ""
    moves = np.where(np.abs(np.diff(y, prepend=np.inf)) > HEIGHT / 2, "M", "L").tolist()
    return "".join(f"{move}{a:.0f} {b:.0f}" for move, a, b in zip(moves, x.tolist(), y.tolist(), strict=True))


def _phase_y(gains: NDArray) -> NDArray:
    return HEIGHT * (0.5 - np.angle(gains) / (2 * np.pi))


def _amplitude_y(gains: NDArray) -> NDArray:
    return HEIGHT * (1 - np.abs(gains).clip(max=MOST_AMPLITUDE) / MOST_AMPLITUDE)


def band_hz(calibration: Calibration) -> tuple[float, float]:
    """The plots' range of frequencies."""
    solved_hz = calibration.frequencies_hz[np.isfinite(calibration.gains).any(axis=(1, 2))]
    margin_hz = max(0.03 * np.ptp(solved_hz), 2e5)
    return float(solved_hz[0] - margin_hz), float(solved_hz[-1] + margin_hz)


def traces(calibration: Calibration, feeds: Sequence[int]) -> list[list[Trace]]:
    """For each antenna, those of the feeds. Of many subbands, an even sample is shown."""
    low_hz, high_hz = band_hz(calibration)
    solved = np.flatnonzero(np.isfinite(calibration.gains).any(axis=(1, 2)))
    shown = solved[:: -(-len(solved) // _MOST_POINTS)]
    x = WIDTH * (calibration.frequencies_hz[shown] - low_hz) / (high_hz - low_hz)
    line_x = np.linspace(0, WIDTH, _LINE_POINTS)
    model = calibration.model(np.linspace(low_hz, high_hz, _LINE_POINTS))
    if calibration.problem:
        model[:] = np.nan
    phases, amplitudes = _phase_y(calibration.gains[shown]), _amplitude_y(calibration.gains[shown])
    line_phases, line_amplitudes = _phase_y(model), _amplitude_y(model)

    def trace(feed: int, antenna: int) -> Trace:
        used = calibration.fits[feed].used[shown]
        return Trace(
            _dots(x[used], phases[used, feed, antenna]),
            _line(line_x, line_phases[:, feed, antenna]),
            _dots(x[used], amplitudes[used, feed, antenna]),
            _line(line_x[[0, -1]], line_amplitudes[[0, -1], feed, antenna]),
            _dots(x[~used], phases[~used, feed, antenna]),
        )

    return [[trace(feed, antenna) for feed in feeds] for antenna in range(model.shape[2])]
