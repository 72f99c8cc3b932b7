"""Writing blocks as a new MS, with LOFAR's conventions: UVW is position 2 − position 1."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk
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
from lofarfa.formats.samples import batches
from lofarfa.formats.uvw import antenna_uvw_m
from lofarfa.sky import frames
from lofarfa.sky.beam import feed_azimuths_deg
from lofarfa.sky.block import Block, feeds

_TILE_VALUES = 2**14
_ANTENNA_BUCKET_BYTES = 2**15
_LEAST_TURNS = 1e-8  # that change a single-precision number
_EMPTY_BYTES = 2**20  # subtables, and tiles that are partly filled
#: Columns that seldom change from row to row. As in LOFAR's own files, only their changes are stored.
_STEADY = [
    *("TIME", "TIME_CENTROID", "INTERVAL", "EXPOSURE", "FLAG_ROW", "SCAN_NUMBER", "FEED1", "FEED2"),
    *(f"{name}_ID" for name in ("ARRAY", "DATA_DESC", "FIELD", "OBSERVATION", "PROCESSOR", "STATE")),
]

#: What gives the array, the channels, the products and any phase centre.
Window = Block | Chunk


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
    row = n_products * (8.125 * n_channels + 8) + 34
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
    managers["*6"] = {  # in the default's small buckets, their index takes milliseconds to open
        "TYPE": "StandardStMan",
        "NAME": "Antennas",
        "SPEC": {"BUCKETSIZE": _ANTENNA_BUCKET_BYTES},
        "COLUMNS": ["ANTENNA1", "ANTENNA2"],
    }
    managers["*7"] = {"TYPE": "TiledShapeStMan", "NAME": "Unused", "SPEC": {}, "COLUMNS": ["FLAG_CATEGORY"]}
    tables.default_ms(casacore_name(ms), description, managers).close()


def _fill(ms: Path, subtable: str, n_rows: int, **columns: Any) -> None:
    """Add rows. A value is one per row if it is a list, and otherwise the same for all."""
    with open_table(ms, subtable, write=True) as table:
        table.addrows(n_rows)
        for name, value in columns.items():
            values = value if isinstance(value, list) else [value] * n_rows
            table.putcol(name, values if isinstance(values[0], str) else np.array(values))


def _mounting(block: Window, metadata: Metadata) -> tuple[list[str], NDArray[np.float64]]:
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
    ms: Path, block: Window, products: list[str], centre: NDArray, span_s: NDArray, metadata: Metadata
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


class Rows(NamedTuple):
    """Some integrations as an MS holds them: the upper triangle of the conjugate of each covariance.

    Attributes
    ----------
    data, flags : (time, baseline, channel, product), with `stored_products`. The data are zero where
        flagged, and get overwritten. The flags are None if there are none
    weights : (time, baseline, product)
    w_m : broadcasts to (time, baseline): the w by which they are phased already
    """

    times_s: NDArray[np.float64]
    durations_s: NDArray[np.float64]
    data: NDArray[np.complex64]
    flags: NDArray[np.bool_] | None
    weights: NDArray[np.float32]
    w_m: NDArray[np.float64] | float = 0.0


def stored_products(polarisations: Sequence[str]) -> list[str]:
    return [name for name in CORRELATIONS.values() if name in polarisations]


def rows_of(block: Block) -> Iterator[Rows]:
    """A few integrations at a time."""
    order = [block.polarisations.index(name) for name in stored_products(block.polarisations)]
    count = len(block.array)
    triangle = np.flatnonzero(np.tri(count, dtype=bool).T)

    def stored(matrices: NDArray, dtype: type) -> NDArray:
        values: NDArray = np.empty((len(matrices), len(triangle), matrices.shape[1], len(order)), dtype)
        for place, own in enumerate(order):
            flat = matrices[:, :, own].reshape(*matrices.shape[:2], -1)
            values[..., place] = flat.take(triangle, axis=2, mode="wrap").swapaxes(1, 2)
        return values

    for times in batches(len(block.times_s), block.covariance.shape[1:]):
        own = block.at(times) if len(block.weights) > 1 else replace(block.at(times), weights=block.weights)
        data, flags = stored(own.covariance, np.complex64), None
        if not np.isfinite(data.view(np.float32)).all():
            flags = ~np.isfinite(data)
            data[flags] = 0
        weights = np.broadcast_to(own.weights.mean(axis=1, keepdims=True), own.covariance[:, :1].shape)
        weights = stored(weights, np.float32)[:, :, 0]
        yield Rows(own.times_s, own.durations_s, np.conjugate(data, out=data), flags, weights)


def _add_rows(table: Any, rows: Rows) -> None:
    """A steady column repeats its last value in new rows, so only each time's first row is written."""
    for time_s, duration_s in zip(rows.times_s.tolist(), rows.durations_s.tolist(), strict=True):
        row = table.nrows()
        table.addrows(1)
        steady = {"TIME": time_s, "TIME_CENTROID": time_s, "INTERVAL": duration_s, "EXPOSURE": duration_s}
        for name, value in (steady | ({} if row else {"STATE_ID": -1})).items():
            table.putcell(name, row, value)
        table.addrows(rows.data.shape[1] - 1)


def _unflag_absent_cross_hands(flags: NDArray, weights: NDArray) -> None:
    """Where the correlator made none at all, they stay plain zeros.

    DP3 flags all four products if one is flagged or has no weight.
    """
    if flags.shape[3] < 4 or not flags[:, :2, :, 1].all(axis=1).any():
        return
    time, channel = np.nonzero(np.all(flags[..., 1:3].all(axis=1), axis=2))
    flags[time, :, channel, 1:3] = flags[time, :, channel, ::3].any(axis=2, keepdims=True)
    if len(time):
        cross = weights[..., 1:3]
        np.copyto(cross, weights[..., ::3].min(axis=2, keepdims=True), where=~(cross > 0))


def _rephase(data: NDArray, w_m: NDArray, frequencies_hz: NDArray) -> None:
    """Multiply (row, channel, product) data by exp(+2πi w)."""
    per_m = frequencies_hz / frames.SPEED_OF_LIGHT
    if np.abs(w_m).max() * per_m.max() < _LEAST_TURNS:
        return
    for part in batches(len(data), data.shape[1:]):
        phasors = frames.turns_to_phasors(w_m[part, None] * per_m)
        for product in range(data.shape[2]):
            data[part, :, product] *= phasors


def _append(table: Any, window: Window, rows: Rows, centre: NDArray) -> None:
    pairs, start = np.triu_indices(len(window.array)), table.nrows()
    _add_rows(table, rows)
    positions_m = antenna_uvw_m(window.array, rows.times_s, centre)
    uvw_m = positions_m.take(pairs[1], axis=1) - positions_m.take(pairs[0], axis=1)
    if window.phase_centre is None:
        _rephase(
            rows.data.reshape(-1, *rows.data.shape[2:]),
            (rows.w_m - uvw_m[..., 2]).ravel(),
            window.frequencies_hz,
        )
    first, second = (np.tile(end.astype(np.int32), (len(rows.times_s), 1)) for end in pairs)
    columns: dict[str, NDArray] = {
        "UVW": uvw_m,
        "ANTENNA1": first,
        "ANTENNA2": second,
        "DATA": rows.data,
        "WEIGHT": rows.weights,
    }
    if rows.flags is not None:  # new rows have none
        _unflag_absent_cross_hands(rows.flags, rows.weights)
        columns["FLAG"] = rows.flags
    columns["SIGMA"] = 1 / np.sqrt(np.where(rows.weights > 0, rows.weights, 1))
    for name, values in columns.items():
        table.putcol(name, values.reshape(-1, *values.shape[2:]), start, first.size)


def write_rows(
    ms: Path,
    window: Window,
    pieces: Iterable[Rows],
    centre_time_s: float,
    in_jansky: bool,
    metadata: Metadata,
) -> None:
    """Write rows in order of time.

    Drifting data are phased to the point of the sky that is at the zenith at `centre_time_s`.
    """
    centre = (
        window.array.icrs_to_enu(centre_time_s)[2] if window.phase_centre is None else window.phase_centre
    )
    products, edges_s = stored_products(window.polarisations), []
    _create(ms, len(window.frequencies_hz), len(products), in_jansky)
    with open_table(ms, write=True) as table:
        if metadata.no_caltable:
            table.putkeyword(NO_CALTABLE_KEYWORD, metadata.no_caltable)
        for rows in pieces:
            _append(table, window, rows, centre)
            edges_s += [
                rows.times_s[0] - rows.durations_s[0] / 2,
                rows.times_s[-1] + rows.durations_s[-1] / 2,
            ]
    _describe(ms, window, products, centre, np.array([edges_s[0], edges_s[-1]]), metadata)


def write_ms(
    ms: Path,
    blocks: Iterable[Block],
    centre_time_s: float,
    *,
    in_jansky: bool = False,
    metadata: Metadata | None = None,
) -> None:
    """As `write_rows`, of blocks of one array and window."""
    blocks = iter(blocks)
    head = next(blocks)
    metadata = metadata or Metadata(clock_hz=200e6 if head.frequencies_hz[0] < 100e6 else None)
    pieces = (rows for block in chain([head], blocks) for rows in rows_of(block))
    write_rows(ms, head, pieces, centre_time_s, in_jansky, metadata)
