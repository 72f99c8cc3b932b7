"""Looking at inputs: `lofarfa info`, and `lofarfa.read`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from lofarfa.execution.inputs import Paths, as_inputs, gather
from lofarfa.execution.run import Report
from lofarfa.execution.runner import Runner
from lofarfa.execution.survey import open_all, survey
from lofarfa.formats.census import describe_census
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import ingest
from lofarfa.formats.positions import site_text
from lofarfa.settings.common import InputSettings, RunSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block


def _describe(chunks: Sequence[Chunk]) -> str:
    first, array = chunks[0], chunks[0].array
    times_s = np.unique(np.concatenate([chunk.times_s for chunk in chunks]))
    frequencies_hz = np.unique(np.concatenate([chunk.frequencies_hz for chunk in chunks]))
    n_subbands = len({frequency for chunk in chunks for frequency in chunk.subband_frequencies_hz})
    known = catalogue.directions_enu(array, times_s[0])
    elevations = zip(catalogue.SOURCES, frames.azimuth_elevation(known)[1], strict=True)
    centres = {
        "{:.4f}°, {:+.4f}°".format(*frames.ra_dec(s.phase_centre))
        for s in chunks
        if s.phase_centre is not None
    }
    band = "–".join(dict.fromkeys(f"{frequency / 1e6:.3f}" for frequency in frequencies_hz[[0, -1]]))
    start = frames.iso_time(times_s[0] - first.integration_s / 2)
    lines = {
        "array": f"{array.label}, {len(array)} antennas, baselines of "
        + "{:.1f}–{:.1f} m".format(*array.baseline_range_m),
        "site": site_text(array),
        "time": f"{start} UTC, {len(times_s)} × {first.integration_s:.4g} s",
        "frequency": f"{band} MHz, {len(frequencies_hz)} × {first.channel_width_hz / 1e3:.4g} kHz",
        "subbands": n_subbands,
        "products": " ".join(first.polarisations),
        "field": "; ".join(sorted(centres)) or "the whole sky",
        "up": ", ".join(
            f"{source.name} {elevation:.0f}°" for source, elevation in elevations if elevation > 0
        )
        or "no bright source",
        "flagged": describe_census(chunks),
        "left out": ", ".join(ingest(first.cut(0, 1)).left_out) or "nothing, in the first integration",
    }
    return "\n".join([str(first.path), *(f"  {key:<10}{value}" for key, value in lines.items())])


def info(inputs: Paths, **options: Any) -> str:
    """Say what inputs hold. Options: `InputSettings`."""
    found = gather(as_inputs(inputs), InputSettings.parse(options))
    failures: list[str] = []
    with Runner(RunSettings(workers=1)) as runner:
        chunks = survey(found, runner, failures)
    described = [_describe(list(own)) for _, own in groupby(chunks, key=lambda chunk: chunk.path)]
    return Report("\n".join(described + [f"failed: {failure}" for failure in failures]), failures)


def read(
    inputs: Paths, *, average: float | None = None, cross_hands: bool = False, **options: Any
) -> Iterator[Block]:
    """The covariances, one whole block for each file and group of subbands. Options: `InputSettings`."""
    for chunk in open_all(gather(as_inputs(inputs), InputSettings.parse(options))):
        yield ingest(chunk, average, cross_hands=cross_hands).apply_gains()
