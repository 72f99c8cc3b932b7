"""Describing an MS as chunks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError, one_line
from lofarfa.formats.baselines import (
    BDA,
    group_times,
    ordered_polarisations,
    refuse_overlaps,
    stokes_scale,
    utc_s,
)
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.metadata import TOPOCENTRIC
from lofarfa.formats.ms.geometry import Fields, read_array, uvw_sign
from lofarfa.formats.ms.index import scan
from lofarfa.formats.ms.marks import is_raw
from lofarfa.formats.ms.rows import MSChunk
from lofarfa.formats.ms.tables import (
    CONVENTION_KEYWORD,
    CORRELATIONS,
    NO_CALTABLE_KEYWORD,
    UNIT_KEYWORD,
    open_table,
)
from lofarfa.formats.uvw import sample_rows
from lofarfa.settings.common import InputSettings
from lofarfa.sky.bandwidth import sees_whole_sky, split_window

_SPECTRAL_FRAMES = range(9)  # the codes that casacore defines
_EXPANDER = "DP3 (steps=[bdaexpander])"


def _windows(ms: Path, descriptions: NDArray) -> list[tuple[int, NDArray, float, int, tuple[str, ...]]]:
    """Each data description with its frequencies, channel width, spectral frame and correlation products."""
    with (
        open_table(ms, "DATA_DESCRIPTION") as described,
        open_table(ms, "SPECTRAL_WINDOW") as spectral,
        open_table(ms, "POLARIZATION") as polarised,
    ):
        windows = []
        for number in descriptions.tolist():
            window = described.getcell("SPECTRAL_WINDOW_ID", number)
            codes = polarised.getcell("CORR_TYPE", described.getcell("POLARIZATION_ID", number))
            frequencies_hz = spectral.getcell("CHAN_FREQ", window)
            width_hz = float(np.abs(spectral.getcell("CHAN_WIDTH", window)).mean())
            if not (width_hz > 0 and (frequencies_hz > 0).all()):
                raise InputError(f"{ms.name}: window {window} needs a positive CHAN_FREQ and CHAN_WIDTH")
            correlations = tuple(CORRELATIONS.get(code, "?") for code in codes)
            frame = spectral.getcell("MEAS_FREQ_REF", window)
            frame = frame if frame in _SPECTRAL_FRAMES else TOPOCENTRIC
            windows.append((number, frequencies_hz, width_hz, frame, correlations))
    return windows


def _data_column(table: Any, ms: Path, wanted: str | None) -> str:
    columns = table.colnames()
    column = wanted or ("CORRECTED_DATA" if _has_cells(table, "CORRECTED_DATA", 0) else "DATA")
    column = column if column in columns else column.upper()
    if column not in columns or table.coldatatype(column) not in ("complex", "dcomplex"):
        others = ", ".join(name for name in columns if name.endswith("DATA")) or "none"
        raise InputError(
            f"{ms.name} has no column {column} of visibilities: give --data-column (it has {others})"
        )
    try:
        table.getcell(column, table.nrows() - 1)
    except RuntimeError as error:
        reason = one_line(error)
        raise InputError(
            f"{ms.name} is incomplete: {column}'s file is missing or damaged; copy it again ({reason})"
        ) from None
    return column


def _has_cells(table: Any, column: str, row: int) -> bool:
    return (
        column in table.colnames()
        and table.iscelldefined(column, row)
        and table.getcell(column, row).size > 0
    )


def open_ms(ms: Path, settings: InputSettings) -> list[Chunk]:
    """An MS's chunks. An all-sky array's fields are joined, since their phasing is undone."""
    with open_table(ms) as table:
        if not table.nrows() or "UVW" not in table.colnames():
            raise InputError(f"{ms.name} holds no visibilities: it is an empty MS, or another kind of table")
        if "BDA_FACTORS" in table.keywordnames():
            raise InputError(BDA.format(ms.name, _EXPANDER))
        column = _data_column(table, ms, settings.data_column)
        in_jansky = np.ravel(table.getcolkeywords(column).get(UNIT_KEYWORD, "")).tolist() == ["Jy"]
        calibrated = not is_raw(table, column)
        runs, used_antennas = scan(table)
        if not (np.abs(runs.time_s - 5e9) < 4e9).all():
            raise InputError(f"{ms.name}: TIME must be MJD in seconds: mend it with taql")
        scale = table.getcolkeywords("TIME").get("MEASINFO", {}).get("Ref", "UTC")
        array, places, metadata = read_array(ms, used_antennas)
        convention, no_caltable = (
            table.getkeyword(name) if name in table.keywordnames() else ""
            for name in (CONVENTION_KEYWORD, NO_CALTABLE_KEYWORD)
        )
        fields = Fields(ms, array)
        sign = uvw_sign(table, fields, places)

        chunks: list[Chunk] = []
        for description, frequencies_hz, width_hz, frame, correlations in _windows(
            ms, np.unique(runs.description)
        ):
            polarisations = ordered_polarisations(ms, correlations)
            in_window = runs.description == description
            whole_sky = sees_whole_sky(array, float(frequencies_hz.mean()))
            for field in [None] if whole_sky else np.unique(runs.field[in_window]).tolist():
                chosen = np.flatnonzero(in_window if field is None else in_window & (runs.field == field))
                row = int(runs.first_row[chosen[0]])
                sampled = runs.first_row[chosen[sample_rows(len(chosen))]].tolist()
                intervals_s = np.sort([table.getcell("INTERVAL", number) for number in sampled])
                integration_s = float(intervals_s[len(sampled) // 2])
                if not 0 < integration_s < np.inf:
                    raise InputError(f"{ms.name}: INTERVAL must be positive: mend it with taql")
                times_s, slot = group_times(runs.time_s[chosen], integration_s)
                refuse_overlaps(ms, times_s, intervals_s, _EXPANDER)
                by_slot = np.column_stack([slot, runs.first_row[chosen], runs.n_rows[chosen]])[
                    np.argsort(slot)
                ]
                centre = None if field is None else fields.direction(field, times_s[0])
                if field is not None and not fields.is_fixed(field):
                    raise InputError(
                        f"{ms.name} tracks a moving centre: shift it to J2000 with DP3 or chgcentre"
                    )
                weight_column = "WEIGHT_SPECTRUM" if _has_cells(table, "WEIGHT_SPECTRUM", row) else "WEIGHT"
                chunks += [
                    MSChunk(
                        path=ms,
                        array=array,
                        slots=np.arange(len(times_s)),
                        times_s=utc_s(ms, times_s, scale),
                        integration_s=integration_s,
                        frequencies_hz=frequencies_hz[channels],
                        channel_width_hz=width_hz,
                        channels_per_subband=per_subband,
                        polarisations=polarisations,
                        phase_centre=centre,
                        calibrated=calibrated,
                        in_jansky=in_jansky,
                        runs=by_slot,
                        places=places,
                        correlations=correlations,
                        channels=channels,
                        n_window_channels=len(frequencies_hz),
                        uvw_sign=sign,
                        scale=stokes_scale(convention, polarisations),
                        metadata=replace(metadata, spectral_frame=frame, no_caltable=no_caltable),
                        data_column=column,
                        weight_column=weight_column,
                    )
                    for channels, per_subband in split_window(array, frequencies_hz, width_hz)
                ]
    return chunks
