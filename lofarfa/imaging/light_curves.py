"""The rows of light_curves.ecsv."""

from collections.abc import Iterable, Iterator
from typing import Any

from lofarfa.imaging.visibilities import Visibilities
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block
from lofarfa.sky.imager import baseline_sum


def light_curve_rows(
    block: Block, samples: Iterable[Visibilities], sources: tuple[catalogue.Source, ...]
) -> Iterator[dict[str, Any]]:
    """What the three naturally weighted images of each of a block's samples hold at the sources."""
    for sample in samples if sources else ():
        directions, to_enu = (
            catalogue.directions(sample.time_s, sources),
            block.array.icrs_to_enu(sample.time_s),
        )
        elevations = frames.azimuth_elevation(directions @ to_enu.T)[1]
        values, weights = sample.stokes_i()
        pixels = baseline_sum(
            values * (weights / weights.sum()),
            block.array.enu_m @ to_enu,
            sample.frequency_hz,
            block.offsets(directions),
        )
        where = {"time": frames.iso_time(sample.time_s), "frequency": sample.frequency_hz}
        for source, elevation, (data, model) in zip(sources, elevations, pixels.T.tolist(), strict=True):
            row = where | {"source": source.name, "elevation": round(float(elevation), 2)}
            yield row | (
                {"before": data, "sources": model, "residual": data - model} if elevation > 0 else {}
            )
