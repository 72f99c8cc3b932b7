"""The rows of sources.ecsv."""

from typing import Any

import numpy as np

from lofarfa.imaging.naming import name_factors
from lofarfa.sky import catalogue, frames
from lofarfa.sky.block import Block
from lofarfa.sky.block_fit import MatrixFit, place_row
from lofarfa.sky.mirror import handedness

_ROUNDED = ("ra", "dec", "azimuth", "elevation", "match")


def name_sources(block: Block, fits: list[MatrixFit]) -> tuple[list[dict[str, Any]], int]:
    """The rows of sources.ecsv, and how many more fits show the sky the right way round than mirrored."""
    rows, votes = [], 0
    to_enu = block.array.icrs_to_enu(block.times_s)
    known = catalogue.directions(block.times_s) @ to_enu.swapaxes(-1, -2)
    for matrix in fits:
        time, channel, _ = matrix.place
        where, used = place_row(block, matrix.place), matrix.fit.used
        loadings = matrix.loadings[used]
        if block.tracks:  # the catalogue is outside the beam
            powers = (np.abs(loadings) ** 2).mean(axis=0)
            rows += [where | {"source": "unidentified", "power": float(power)} for power in powers]
            continue
        candidates = {source.name: enu for source, enu in zip(catalogue.SOURCES, known[time], strict=True)}
        scene = (loadings, block.array.enu_m[used], block.frequencies_hz[channel], candidates)
        votes += handedness(*scene)
        for component in name_factors(*scene):
            row: dict[str, Any] = where | {"source": component.name or "unidentified"}
            row["ra"], row["dec"] = frames.ra_dec(component.enu @ to_enu[time])
            row["azimuth"], row["elevation"] = frames.azimuth_elevation(component.enu)
            row["power"], row["match"] = component.power, component.match
            rows.append(row | {key: round(float(row[key]), 3) for key in _ROUNDED})
    return rows, votes
