"""Writing blocks as a new MS, with LOFAR's conventions: UVW is position 2 − position 1."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.baselines import Baselines
from lofarfa.formats.metadata import Metadata
from lofarfa.formats.ms.observatories import observatory
from lofarfa.formats.ms.tables import (
    CLOCK_COLUMN,
    CORRELATIONS,
    NO_CALTABLE_KEYWORD,
    UNIT_KEYWORD,
    casacore_name,
    casacore_tables,
    open_table,
)
from lofarfa.formats.uvw import antenna_uvw_m
from lofarfa.sky import frames
from lofarfa.sky.beam import feed_azimuths_deg
from lofarfa.sky.block import Block, feeds

_TILE_VALUES = 2**14
_BATCH_VALUES = 2**16  # that are turned into rows at once: they stay in cache
_EMPTY_BYTES = 2**20  # subtables, and tiles that are partly filled
#: Columns that seldom change from row to row. As in LOFAR's own files, only their changes are stored.
_STEADY = [
    *("TIME", "TIME_CENTROID", "INTERVAL", "EXPOSURE", "FLAG_ROW", "SCAN_NUMBER", "FEED1", "FEED2"),
    *(f"{name}_ID" for name in ("ARRAY", "DATA_DESC", "FIELD", "OBSERVATION", "PROCESSOR", "STATE")),
]


def tiled_column(name: str, value: Any, value_type: str, shape: tuple[int, ...]) -> tuple[dict, dict]:
    """The description and the storage manager of an uncompressed column with cells of one shape."""
    group = f"Tiled{name}"
    description = casacore_tables().makearrcoldesc(
        name,
        value,
        shape=list(shape),
        valuetype=value_type,
        datamanagertype="TiledColumnStMan",
        datamanagergroup=group,
    )
    tile = np.array([*shape[::-1], max(1, _TILE_VALUES // int(np.prod(shape)))], np.int32)
    return description, {
        "TYPE": "TiledColumnStMan",
        "NAME": group,
        "SPEC": {"DEFAULTTILESHAPE": tile},
        "COLUMNS": [name],
    }


def ms_bytes(n_antennas: int, n_times: int, n_channels: int, n_products: int = 4) -> int:
    """The size of an MS from `write_ms`, a little on the high side."""
    row = n_products * (8.125 * n_channels + 8) + 42
    return int(n_times * n_antennas * (n_antennas + 1) / 2 * row) + _EMPTY_BYTES


def _create(ms: Path, n_channels: int, n_products: int, in_jansky: bool) -> None:
    tables = casacore_tables()
    columns = [
        tiled_column("DATA", 0j, "complex", (n_channels, n_products)),
        tiled_column("FLAG", False, "boolean", (n_channels, n_products)),
        tiled_column("WEIGHT", 0.0, "float", (n_products,)),
        tiled_column("SIGMA", 0.0, "float", (n_products,)),
        tiled_column("UVW", 0.0, "double", (3,)),
    ]
    description = tables.maketabdesc([column for column, _ in columns])
    description["UVW"]["keywords"] = {UNIT_KEYWORD: ["m"] * 3, "MEASINFO": {"type": "uvw", "Ref": "J2000"}}
    if in_jansky:
        description["DATA"]["keywords"] = {UNIT_KEYWORD: "Jy"}
    managers = {f"*{number}": manager for number, (_, manager) in enumerate(columns, 1)}
    managers["*0"] = {"TYPE": "IncrementalStMan", "NAME": "Steady", "SPEC": {}, "COLUMNS": _STEADY}
    tables.default_ms(casacore_name(ms), description, managers).close()


def _fill(ms: Path, subtable: str, n_rows: int, **columns: Any) -> None:
    """Add rows. A value is one per row if it is a list, and otherwise the same for all."""
    with open_table(ms, subtable, write=True) as table:
        table.addrows(n_rows)
        for name, value in columns.items():
            values = value if isinstance(value, list) else [value] * n_rows
            table.putcol(name, values if isinstance(values[0], str) else np.array(values))


def _mounting(block: Block, metadata: Metadata) -> tuple[list[str], NDArray[np.float64]]:
    """Each antenna's mount and (antenna, 2) feed angles: the input's own, or else those of the array."""
    mounts, angles_rad = (
        dict(zip(metadata.names, own, strict=False)) for own in (metadata.mounts, metadata.feed_angles_rad)
    )
    names = block.array.antenna_names
    own_rad = np.array([angles_rad.get(name, [np.nan] * 2) for name in names])
    if (unknown := np.isnan(own_rad)).any():
        own_rad = np.where(
            unknown, np.radians(feed_azimuths_deg(block.array, block.frequencies_hz[0])), own_rad
        )
    return [mounts.get(name) or "X-Y" for name in names], own_rad


def _describe(
    ms: Path, block: Block, products: list[str], centre: NDArray, span_s: NDArray, metadata: Metadata
) -> None:
    array, count, frequencies_hz = block.array, len(block.array), block.frequencies_hz
    widths_hz = np.full(len(frequencies_hz), block.channel_width_hz)
    angles = np.radians([frames.ra_dec(centre)])
    codes = {name: code for code, name in CORRELATIONS.items()}
    receptors = sorted({feed for name in products for feed in name}, key="XYRLI".index)
    mounts, angles_rad = _mounting(block, metadata)
    _fill(
        ms, "ANTENNA", count,
        NAME=list(array.antenna_names), STATION=array.name, TYPE="GROUND-BASED", MOUNT=mounts,
        POSITION=list(array.itrf_m), OFFSET=np.zeros(3), DISH_DIAMETER=array.diameter_m or 1.0,
    )  # fmt: skip
    _fill(
        ms, "FEED", count,
        ANTENNA_ID=list(range(count)), SPECTRAL_WINDOW_ID=-1, BEAM_ID=-1, TIME=span_s.mean(),
        NUM_RECEPTORS=len(receptors), BEAM_OFFSET=np.zeros((len(receptors), 2)), POSITION=np.zeros(3),
        POL_RESPONSE=np.eye(len(receptors), dtype=np.complex64), POLARIZATION_TYPE=np.array(receptors),
        RECEPTOR_ANGLE=list(angles_rad[:, feeds(receptors)[:, 0]]),
    )  # fmt: skip
    _fill(
        ms,
        "FIELD",
        1,
        NAME="centre",
        TIME=span_s[0],
        PHASE_DIR=angles,
        DELAY_DIR=angles,
        REFERENCE_DIR=angles,
    )
    _fill(
        ms, "SPECTRAL_WINDOW", 1,
        NAME=f"{frequencies_hz.mean() / 1e6:.3f} MHz", NUM_CHAN=len(frequencies_hz),
        MEAS_FREQ_REF=metadata.spectral_frame,
        CHAN_FREQ=frequencies_hz, REF_FREQUENCY=frequencies_hz.mean(), CHAN_WIDTH=widths_hz,
        EFFECTIVE_BW=widths_hz, RESOLUTION=widths_hz, TOTAL_BANDWIDTH=widths_hz.sum(), NET_SIDEBAND=1,
    )  # fmt: skip
    _fill(
        ms, "POLARIZATION", 1,
        NUM_CORR=len(products), CORR_TYPE=np.array([codes[name] for name in products]),
        CORR_PRODUCT=np.array([[receptors.index(name[0]), receptors.index(name[-1])] for name in products]),
    )  # fmt: skip
    _fill(ms, "DATA_DESCRIPTION", 1, SPECTRAL_WINDOW_ID=0, POLARIZATION_ID=0)
    _fill(ms, "OBSERVATION", 1, TELESCOPE_NAME=observatory(array, metadata.telescope), TIME_RANGE=span_s)
    if metadata.clock_hz:
        with open_table(ms, "OBSERVATION", write=True) as table:
            table.addcols(
                casacore_tables().makescacoldesc(CLOCK_COLUMN, 0.0, keywords={UNIT_KEYWORD: ["MHz"]})
            )
            table.putcell(CLOCK_COLUMN, 0, metadata.clock_hz / 1e6)


def _add_rows(table: Any, block: Block, n_baselines: int) -> None:
    """A steady column repeats its last value in new rows, so only each time's first row is written."""
    for time_s, duration_s in zip(block.times_s.tolist(), block.durations_s.tolist(), strict=True):
        row = table.nrows()
        table.addrows(1)
        steady = {"TIME": time_s, "TIME_CENTROID": time_s, "INTERVAL": duration_s, "EXPOSURE": duration_s}
        for name, value in (steady | ({} if row else {"STATE_ID": -1})).items():
            table.putcell(name, row, value)
        table.addrows(n_baselines - 1)


def _absent_cross_hands(block: Block) -> NDArray[np.bool_]:
    """(time, channel) where the correlator made none at all."""
    if len(block.polarisations) < 4:
        return np.zeros(block.covariance.shape[:2], bool)
    absent = np.isnan(block.covariance[:, :, 2:, 0]).all(axis=(2, 3))
    absent[absent] = np.isnan(block.covariance[absent, 2:]).all(axis=(1, 2, 3))
    return absent


def _row_columns(block: Block, rows: Baselines, products: list[str], absent: NDArray) -> dict[str, NDArray]:
    data = rows.take(block.covariance, block.polarisations, products).astype(np.complex64, copy=False)
    if block.phase_centre is None:
        data *= frames.turns_to_phasors(rows.w_m[:, None] * (block.frequencies_hz / frames.SPEED_OF_LIGHT))[
            ..., None
        ]
    weights = np.broadcast_to(
        block.weights, (len(block.times_s), block.weights.shape[1], *block.covariance.shape[2:])
    )
    weights = rows.take(weights, block.polarisations, products).mean(axis=1, dtype=np.float32)
    flags = np.zeros(data.shape, bool)
    if not np.isfinite(data.view(np.float32)).all():
        flags = ~np.isfinite(data)
        data[flags] = 0
    if (unmade := absent[rows.time]).any():
        # DP3 flags all four products if one is flagged or has no weight, so these stay plain zeros.
        flags[unmade, 1:3] = flags[unmade][:, ::3].any(axis=1, keepdims=True)
        weights[:, 1:3] = np.where(weights[:, 1:3] > 0, weights[:, 1:3], weights[:, ::3].min(axis=1)[:, None])
    sigmas = 1 / np.sqrt(np.where(weights > 0, weights, 1))
    return {"DATA": np.conjugate(data, out=data), "FLAG": flags, "WEIGHT": weights, "SIGMA": sigmas}


def _append(table: Any, block: Block, products: list[str], centre: NDArray) -> None:
    pairs, start = np.triu_indices(len(block.array)), table.nrows()
    _add_rows(table, block, len(pairs[0]))
    time = np.arange(len(block.times_s)).repeat(len(pairs[0]))
    first, second = np.tile(pairs, len(block.times_s))
    positions_m = antenna_uvw_m(block.array, block.times_s, centre)
    uvw_m = (positions_m[:, pairs[1]] - positions_m[:, pairs[0]]).reshape(-1, 3)
    for name, values in {"UVW": uvw_m, "ANTENNA1": first, "ANTENNA2": second}.items():
        table.putcol(name, values.astype(np.int32) if values.ndim == 1 else values, start, len(time))
    absent, step = (
        _absent_cross_hands(block),
        max(1, _BATCH_VALUES // (len(block.frequencies_hz) * len(products))),
    )
    for offset in range(0, len(time), step):
        part = slice(offset, offset + step)
        rows = Baselines(time[part], first[part], second[part], uvw_m[part, 2])
        for name, values in _row_columns(block, rows, products, absent).items():
            table.putcol(name, values, start + offset, len(values))


def write_ms(
    ms: Path,
    blocks: Iterable[Block],
    centre_time_s: float,
    *,
    in_jansky: bool = False,
    metadata: Metadata | None = None,
) -> None:
    """Write blocks of one array and window, in order of time.

    Drifting data are phased to the point of the sky that is at the zenith at `centre_time_s`.
    """
    blocks = iter(blocks)
    head = block = next(blocks)
    metadata = metadata or Metadata(clock_hz=200e6 if head.frequencies_hz[0] < 100e6 else None)
    centre = head.array.icrs_to_enu(centre_time_s)[2] if head.phase_centre is None else head.phase_centre
    products = [name for name in CORRELATIONS.values() if name in head.polarisations]
    _create(ms, len(head.frequencies_hz), len(products), in_jansky)
    with open_table(ms, write=True) as table:
        if metadata.no_caltable:
            table.putkeyword(NO_CALTABLE_KEYWORD, metadata.no_caltable)
        for block in chain([head], blocks):
            _append(table, block, products, centre)
    span_s = np.array(
        [head.times_s[0] - head.durations_s[0] / 2, block.times_s[-1] + block.durations_s[-1] / 2]
    )
    _describe(ms, head, products, centre, span_s, metadata)
