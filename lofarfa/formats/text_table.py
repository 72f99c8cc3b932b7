"""Small tables as people save them: any usual separator, with titles, notes and empty rows around them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from lofarfa.errors import InputError

#: A line number and that line's cells.
Row = tuple[int, list[str]]

_MAX_BYTES = 2**22


def read_text(path: Path, what: str) -> str:
    """The text of a small file. `what` it should be, such as "a sidecar", is for the messages."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path.name} is not {what}: it is larger than {_MAX_BYTES // 2**20} MB")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path.name} is not {what} in plain text: save it as UTF-8")
    return text


def splittings(text: str) -> Iterator[tuple[str, list[Row]]]:
    """Each separator with the rows that it gives, so that the caller can keep the one that makes sense."""
    lines = [(number, line.replace("\xa0", " ")) for number, line in enumerate(text.split("\n"), 1)]
    for separator in ";\t|, ":
        rows = []
        for number, line in lines:
            if separator == " ":  # a unit in brackets belongs to the name before it
                line = re.sub(r" (?=[(\[])", "", " ".join(line.split()))
            try:
                (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
            except csv.Error:
                cells = [line]
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((number, cells))
        yield separator, rows


def number(cell: str, separator: str) -> float | None:
    """A cell's value, or None. Where commas do not separate the cells, a comma is a decimal mark.

    Thousands may be grouped only before a decimal mark, since 1,234 alone has two meanings.
    """
    cell = cell.replace("−", "-")
    if grouped := re.fullmatch(r"([-+]?\d{1,3}([,. '])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)", cell):
        cell = f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}"
    elif separator != ",":
        cell = cell.replace(",", ".")
    return float(cell) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", cell) else None
