"""gains.h5: all the solutions of a run, on one time axis and with one reference antenna."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.intervals import Intervals, final_gains
from lofarfa.calibration.station import Calibration
from lofarfa.calibration.store import Store
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.h5parm import H5parmWriter
from lofarfa.sky.block import parallel


def time_slots(summaries: NDArray) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Each record's place on a time axis, and that axis.

    Subbands that were observed one after another share a slot until one of them comes round again, so that
    a sweep takes one row of a table and not a diagonal.
    """
    order = np.argsort(summaries["time_s"], kind="stable")
    times_s, durations_s, frequencies_hz = (
        summaries[name][order] for name in ("time_s", "duration_s", "frequency_hz")
    )
    moments = np.flatnonzero(np.diff(times_s) > np.minimum(durations_s[1:], durations_s[:-1]) / 2) + 1
    starts: list[int] = [0]
    taken: set[float] = set()
    for start, stop in zip([0, *moments], [*moments, len(order)], strict=True):
        if not taken.isdisjoint(together := frequencies_hz[start:stop].tolist()):
            starts.append(start)
            taken.clear()
        taken.update(together)
    slots = np.empty(len(order), np.intp)
    slots[order] = np.searchsorted(starts, np.arange(len(order)), side="right") - 1
    return slots, (times_s[starts] + np.maximum.reduceat(times_s, starts)) / 2


def _runs(slots: NDArray, subbands: NDArray) -> Iterator[tuple[NDArray, tuple]]:
    """Groups of records that are neighbours along one axis, each with its place in the table."""
    by_time = len(np.unique(subbands)) < len(np.unique(slots))
    fixed, moving = (subbands, slots) if by_time else (slots, subbands)
    order = np.lexsort((moving, fixed))
    for run in np.split(
        order, np.flatnonzero((np.diff(fixed[order]) != 0) | (np.diff(moving[order]) != 1)) + 1
    ):
        place = int(fixed[run[0]]), slice(moving[run[0]], moving[run[-1]] + 1)
        yield run, place[::-1] if by_time else place


def write_gains(
    path: Path,
    store: Store,
    summaries: NDArray,
    calibration: Calibration,
    intervals: Intervals,
    chunks: Sequence[Chunk],
) -> None:
    """All solutions as an H5parm."""
    slots, times_s = time_slots(summaries)
    frequencies_hz, first = calibration.frequencies_hz, chunks[0]
    writer = H5parmWriter(
        path,
        calibration.array,
        parallel(first.polarisations),
        times_s,
        frequencies_hz,
        conjugated=first.ms_is_conjugate,
        listed={name: place for chunk in chunks for name, place in chunk.metadata.antennas.items()},
        xy_phase_error_deg=float(np.degrees(intervals.xy.error))
        if intervals.xy and not calibration.clock.significant
        else None,
    )
    with closing(writer):
        for span, records in store.pieces():
            subbands = np.searchsorted(frequencies_hz, records["frequency_hz"])
            gains, errors = final_gains(calibration, intervals, span, records)
            for run, place in _runs(slots[span], subbands):
                writer.write(place, gains[run], errors[run])
