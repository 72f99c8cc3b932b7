"""Finding out what the inputs hold."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lofarfa.errors import InputError
from lofarfa.execution.runner import Failure, Runner
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ingest import table_corrections
from lofarfa.formats.inputs import Input, open_input
from lofarfa.formats.ms.tables import is_ms
from lofarfa.formats.ms.update import before_new_column
from lofarfa.formats.station_setup import sidecar_path
from lofarfa.settings.common import InputSettings
from lofarfa.sky.block import Block


def files_read(inputs: Sequence[Input]) -> dict[Path, list[Path]]:
    """Each input with its sidecar, and each table that goes with one."""
    tables = {table: [table] for _, own in inputs for table in (own.caltable, own.positions) if table}
    return {path: [path, sidecar_path(path)] for path, _ in inputs} | tables


def apart_from_column(inputs: Sequence[Input], column: str) -> tuple[list[Input], dict[Path, list[Path]]]:
    """The inputs and their `files_read`, as if a run that writes this column into them had not begun."""
    found, files = [], files_read(inputs)
    for path, own in inputs:
        ours = False
        if is_ms(path):
            with suppress(InputError):  # opening it will report the damage
                files[path], ours = before_new_column(path, column)
        by_default = column == "CORRECTED_DATA" and not own.data_column
        found.append((path, replace(own, data_column="DATA") if ours and by_default else own))
    return found, files


def has_data(block: Block) -> bool:
    """Whether any cross-correlation is there."""
    return any(np.triu(np.isfinite(matrices), 1).any() for matrices in block.covariance)


def no_data_message(path: Path) -> str:
    return f"{path.name} holds no usable data: they are all flagged, zero or NaN, or have weight 0"


def open_checked(path: Path, settings: InputSettings, *, growing: bool = False) -> list[Chunk]:
    """The input's chunks, once its table is known to go with them."""
    chunks = open_input(path, settings, growing=growing)
    for chunk in chunks[:1]:
        table_corrections(chunk, chunk.times_s[:1], chunk.frequencies_hz)
    return chunks


def about(path: Path, message: str) -> str:
    """The message, naming the file once."""
    return message if path.name in message else f"{path.name}: {message}"


def survey(
    inputs: Sequence[Input], runner: Runner, failures: list[str], meanwhile: Sequence[str] = ()
) -> list[Chunk]:
    """The chunks of all inputs that open. The others are added to `failures`, unless none opens."""
    chunks: list[Chunk] = []
    jobs = (partial(open_checked, *item) for item in inputs)
    results = runner.map(jobs, len(inputs), "Opening", meanwhile=meanwhile)
    for result, (path, _) in zip(results, inputs, strict=True):
        if isinstance(result, Failure):
            failures.append(about(path, result.message))
        else:
            chunks += result
    if not chunks:
        raise InputError(failures[0] if failures else "the inputs hold no data")
    return chunks
