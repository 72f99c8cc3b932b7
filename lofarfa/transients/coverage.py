"""What was searched, for how long and how deeply: what a null result needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.beam import power_beam
from lofarfa.sky.flux_scale import Scale
from lofarfa.transients.maps import ChannelMaps

ELEVATIONS_DEG = (90, 60, 30)
_AZIMUTHS_DEG = np.arange(0, 360, 30)


def area_deg2(elevation_deg: float) -> float:
    """Of the sky above an elevation."""
    return float(2 * np.pi * (1 - np.sin(np.radians(elevation_deg))) * np.degrees(1) ** 2)


@dataclass
class _Channel:
    array: AntennaArray
    subband_hz: float
    sample_s: float
    first_s: float
    last_s: float = 0.0
    count: int = 0
    log_noise: float = 0.0  # summed over the samples


@dataclass
class Coverage:
    """Sums over the units of a run. `thresholds` are the least and the greatest of its spans."""

    channels: dict[tuple[str, float], _Channel] = field(default_factory=dict)
    spans_s: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    thresholds: tuple[float, float] = (np.inf, 0.0)
    trials: float = 0.0

    def add(self, array: AntennaArray, sample_s: float, units: Sequence[ChannelMaps]) -> None:
        """Units come in order of time."""
        for maps in units:
            new = _Channel(array, maps.calibration.frequency_hz, sample_s, maps.times_s[0] - sample_s / 2)
            channel, filled = (
                self.channels.setdefault((array.label, maps.frequency_hz), new),
                maps.precision.diagonal(maps.first) > 0,
            )
            channel.last_s = max(channel.last_s, maps.times_s[-1] + sample_s / 2)
            channel.count += int(filled.sum())
            channel.log_noise += int(filled.sum()) * np.log(maps.noise)
            spans = self.spans_s[array.label]
            for start_s in (maps.times_s[filled] - sample_s / 2).tolist():
                if not spans or start_s > spans[-1][1] + sample_s / 2:
                    spans.append([start_s, start_s])
                spans[-1][1] = max(spans[-1][1], start_s + sample_s)

    def add_threshold(self, snr: float, trials: float) -> None:
        self.thresholds = min(self.thresholds[0], snr), max(self.thresholds[1], snr)
        self.trials = max(self.trials, trials)

    def rows(self, scales: Mapping[float, Scale]) -> list[dict[str, Any]]:
        """Of sensitivity.ecsv."""
        rows = []
        for (label, hz), channel in sorted(self.channels.items()):
            row = {
                "array": label,
                "frequency": hz,
                "start": frames.iso_time(channel.first_s),
                "end": frames.iso_time(channel.last_s),
                "searched": channel.count * channel.sample_s,
                "sample": channel.sample_s,
            }
            if scale := scales.get(channel.subband_hz):
                apparent_jy = np.exp(channel.log_noise / channel.count) * scale.jy_per_unit.mean()
                for degrees in ELEVATIONS_DEG:
                    beam = power_beam(channel.array, frames.enu_direction(_AZIMUTHS_DEG, degrees), hz).mean()
                    row[f"limit_{degrees}"] = float(self.thresholds[1] * apparent_jy / beam)
                    row.setdefault("noise", float(apparent_jy / beam))
            rows.append(row)
        return rows

    def summary(self) -> dict[str, Any]:
        """For run.yaml and the report."""
        spans = [span for own in self.spans_s.values() for span in own]
        seconds = float(sum(end - start for start, end in spans))
        return {
            "start": frames.iso_time(min(start for start, _ in spans)),
            "end": frames.iso_time(max(end for _, end in spans)),
            "searched_s": round(seconds, 3),
            "area_deg2": round(area_deg2(0)),
            "area_above_30_deg2": round(area_deg2(30)),
            "exposure_above_30_deg2_h": round(area_deg2(30) * seconds / 3600, 1),
            "threshold": round(self.thresholds[1], 2),
            "least_threshold": round(min(self.thresholds), 2),
            "filters_per_sample": round(self.trials, 1),
        }
