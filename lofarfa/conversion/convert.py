"""`lofarfa convert`: station files to Measurement Sets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lofarfa.conversion.rows import has_cross_correlations, ingested_rows
from lofarfa.errors import InputError
from lofarfa.execution.files import write_each
from lofarfa.execution.inputs import Found, as_inputs, gather
from lofarfa.execution.output import remove
from lofarfa.execution.run import Outcome, PathLike, Paths, Run, carry_out
from lofarfa.execution.survey import files_read, survey, unusable_message
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ms.marks import mark_raw
from lofarfa.formats.ms.tables import open_table
from lofarfa.formats.ms.writer import Rows, ms_bytes, write_rows
from lofarfa.formats.names import file_stamp, safe_name, sky_key
from lofarfa.settings.image import ConvertSettings

_LONGEST_GAP_S = 1200  # files further apart are separate observations


def _observations(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """Chunks of one array, field and subband that follow each other in time."""
    by_subband: dict[Any, list[list[Chunk]]] = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: chunk.times_s[0]):
        band = chunk.frequencies_hz.tobytes(), chunk.polarisations
        groups = by_subband[chunk.array.key, sky_key(chunk), band, chunk.integration_s]
        if groups and 0 < chunk.times_s[0] - groups[-1][-1].times_s[-1] < _LONGEST_GAP_S:
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    return [group for groups in by_subband.values() for group in groups]


def _name(first: Chunk) -> str:
    start = file_stamp(first.times_s[0] - first.integration_s / 2).split(".")[0]
    frequency_hz = first.frequencies_hz.mean()
    band = f"SB{first.band.subband(frequency_hz):03d}" if first.mode else f"{frequency_hz / 1e3:.0f}kHz"
    return f"{safe_name(first.array.name)}_{start}_{band}"


def _write(chunks: Sequence[Chunk], ms: Path) -> set[Path]:
    """Returns the inputs in which it met data."""
    usable: set[Path] = set()

    def pieces() -> Iterator[Rows]:
        for chunk in chunks:
            for rows in ingested_rows(chunk):
                if chunk.path not in usable and has_cross_correlations(rows, len(chunk.array)):
                    usable.add(chunk.path)
                yield rows

    in_jansky = all(chunk.in_jansky and not chunk.caltable for chunk in chunks)
    middle_s = (chunks[0].times_s[0] + chunks[-1].times_s[-1]) / 2
    write_rows(ms, chunks[0], pieces(), middle_s, in_jansky, chunks[0].metadata)
    if not any(chunk.calibrated or chunk.caltable for chunk in chunks):
        with open_table(ms, write=True) as table:
            mark_raw(table, "DATA")
    return usable


def _fail_empty_inputs(run: Run, groups: dict[Path, list[Chunk]], written: dict[Path, set[Path]]) -> None:
    usable, chunks = set().union(*written.values()), [chunk for ms in written for chunk in groups[ms]]
    empty = dict.fromkeys(chunk.path for chunk in chunks if chunk.path not in usable)
    run.failures += [unusable_message(path, chunks) for path in empty]
    if empty and not usable:
        raise InputError(run.failures[-1])
    for ms in written:
        if usable.isdisjoint(chunk.path for chunk in groups[ms]):
            remove(ms)


def _convert_all(inputs: Sequence[Found], run: Run) -> None:
    groups: dict[Path, list[Chunk]] = {}
    for number, group in enumerate(_observations(survey(inputs, run.runner, run.failures, notes=run.notes))):
        path = run.folder / f"{_name(group[0])}.ms"
        groups[path.with_stem(f"{path.stem}_{number}") if path in groups else path] = group
    sizes = (
        ms_bytes(len(g[0].array), sum(map(len, g)), len(g[0].frequencies_hz), len(g[0].polarisations))
        for g in groups.values()
    )
    run.output.require_space(sum(sizes), "convert fewer files")
    sources = {path: list(dict.fromkeys(chunk.path for chunk in group)) for path, group in groups.items()}
    writers = {path: partial(_write, group) for path, group in groups.items()}
    _fail_empty_inputs(run, groups, write_each(run, writers, "Converting", sources))


def convert(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Write station files as Measurement Sets, one per subband. Options: `ConvertSettings`."""
    settings, paths = ConvertSettings.parse(options), as_inputs(inputs)
    found = gather(paths, settings)
    return carry_out(partial(_convert_all, found), {"convert": settings}, paths, output, files_read(found))
