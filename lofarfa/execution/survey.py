"""Finding out what the inputs hold."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lofarfa.errors import InputError
from lofarfa.execution.inputs import Found, Source, path_of
from lofarfa.execution.runner import Failure, Runner, attempt
from lofarfa.formats.census import why_unusable
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import table_corrections
from lofarfa.formats.inputs import open_input
from lofarfa.formats.ms.tables import casacore_tables, is_ms, open_table
from lofarfa.formats.ms.update import before_new_column
from lofarfa.formats.selection import Selection
from lofarfa.formats.station_setup import sidecar_path
from lofarfa.settings.base import flag
from lofarfa.settings.common import InputSettings
from lofarfa.sky.block import Block
from lofarfa.sky.frames import iso_time


def _parts(path: Path) -> list[Path]:
    """A selection from other MSs, or a concatenation of them, stores no columns of its own."""
    if not is_ms(path):
        return [path, sidecar_path(path)]
    joined = path.with_name(f"{path.name}_CONCAT")  # to which msconcat forwards them
    if joined.is_dir() or not any(path.glob("table.f*")):
        # Opening it again will report any damage.
        with suppress(InputError), open_table(joined if joined.is_dir() else path) as table:
            return [path, *map(Path, table.partnames())]
    return [path]


def files_read(inputs: Sequence[Found]) -> dict[Path, list[Path]]:
    """Each input with the files that it is read from, and each table that goes with one."""
    tables = {table: [table] for _, own in inputs for table in (own.caltable, own.positions) if table}
    return {path: _parts(path) for path, _ in inputs if isinstance(path, Path)} | tables


def apart_from_column(inputs: Sequence[Found], column: str) -> tuple[list[Found], dict[Path, list[Path]]]:
    """The inputs and their `files_read`, as if a run that writes this column into them had not begun."""
    found, files = [], files_read(inputs)
    for path, own in inputs:
        ours = False
        if isinstance(path, Path) and is_ms(path):
            with suppress(InputError):  # opening it will report the damage
                files[path], ours = before_new_column(path, column)
        by_default = column == "CORRECTED_DATA" and not own.data_column
        found.append((path, replace(own, data_column="DATA") if ours and by_default else own))
    return found, files


def has_data(block: Block) -> bool:
    """Whether any cross-correlation is there."""
    return any(np.triu(np.isfinite(matrices), 1).any() for matrices in block.covariance)


def unusable_message(path: Path, chunks: Sequence[Chunk]) -> str:
    """Why the input's share of the chunks gave no data."""
    return f"{path.name} holds no usable data: {why_unusable([c for c in chunks if c.path == path])}"


def _open(source: Source, settings: InputSettings, *, growing: bool = False) -> list[Chunk]:
    if isinstance(source, Path):
        return open_input(source, settings, growing=growing)
    for name in ("positions", "site", "start", "integration", "subband"):
        if getattr(settings, name):
            raise InputError(f"an Observation says for itself what {flag(name)} would: drop it")
    return [replace(c, caltable=settings.caltable, conjugate=settings.conjugate) for c in source.chunks()]


def open_checked(source: Source, settings: InputSettings, *, growing: bool = False) -> list[Chunk]:
    """The selected chunks of an input, once its table is known to go with them."""
    chunks = Selection.of(settings).apply(_open(source, settings, growing=growing))
    for chunk in chunks[:1]:
        table_corrections(chunk, chunk.times_s[:1], chunk.frequencies_hz)
    return chunks


def about(path: Path, message: str) -> str:
    """The message, naming the file once."""
    return message if path.name in message else f"{path.name}: {message}"


def _nothing_selected(inputs: Sequence[Found]) -> InputError:
    given = " and ".join(
        flag(name) for name in ("times", "frequencies", "subband") if getattr(inputs[0][1], name)
    )
    chunks: list[Chunk] = []
    for source, settings in inputs:
        with suppress(InputError):  # without --subband, a file may not say which it holds
            chunks += _open(source, settings) or _open(source, replace(settings, subband=None))
    if not chunks:
        return InputError("the inputs hold no data" + f" within {given}" * bool(given))
    times_s = np.concatenate([chunk.times_s[[0, -1]] for chunk in chunks])
    mhz = np.concatenate([chunk.frequencies_hz for chunk in chunks]) / 1e6
    return InputError(
        f"no data lie within {given}: the inputs hold {iso_time(times_s.min())} to "
        f"{iso_time(times_s.max())} UTC, and {mhz.min():.3f} to {mhz.max():.3f} MHz"
    )


def _checked(inputs: Sequence[Found], opened: Sequence[list[Chunk]]) -> list[Chunk]:
    """All the chunks, unless the selection leaves none, or names an antenna that none has."""
    by_exclusion: dict[tuple[str, ...], tuple[InputSettings, list[Chunk]]] = {}
    for (_, settings), chunks in zip(inputs, opened, strict=True):
        by_exclusion.setdefault(settings.exclude, (settings, []))[1].extend(chunks)
    for settings, chunks in by_exclusion.values():
        Selection.of(settings).refuse_unknown_inputs(chunks)
    if not any(opened):
        raise _nothing_selected(inputs)
    return [chunk for chunks in opened for chunk in chunks]


def open_all(inputs: Sequence[Found]) -> list[Chunk]:
    """The selected chunks, in this process. An input that does not open is an error."""
    return _checked(inputs, [open_checked(*item) for item in inputs])


def survey(
    inputs: Sequence[Found],
    runner: Runner,
    failures: list[str],
    meanwhile: Sequence[str] = (),
    notes: list[str] | None = None,
) -> list[Chunk]:
    """The selected chunks of all inputs that open. The others are added to `failures`, unless none opens."""
    files = [item for item in inputs if isinstance(item[0], Path)]
    held = [item for item in inputs if not isinstance(item[0], Path)]  # too large to send to a worker
    if any(is_ms(path_of(source)) for source, _ in files):
        with suppress(InputError):  # once, for all the workers that will be forked
            casacore_tables()
    jobs = (partial(open_checked, *item) for item in files)
    results = [*runner.map(jobs, len(files), "Opening", meanwhile=meanwhile)]
    results += [attempt(partial(open_checked, *item)) for item in held]
    sound, opened = [], []
    for result, item in zip(results, files + held, strict=True):
        if isinstance(result, Failure):
            failures.append(about(path_of(item[0]), result.message))
        else:
            sound.append(item)
            opened.append(result)
    if len(sound) < len(inputs) and not any(opened):
        raise InputError(failures[0])
    if notes is not None and (passed := opened.count([])):
        notes.append(f"{passed} of {len(inputs)} inputs hold nothing that was selected, and are passed over")
    return _checked(sound, opened)
