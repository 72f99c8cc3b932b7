"""Small tables as people save them: any usual separator, with titles, notes and empty rows around them."""

import re
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError

_MAX_BYTES = 2**22
_TITLE_LINES = 100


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


def _separator(line: str) -> str:
    return next((mark for mark in ";\t|," if mark in line), " ")


def _split(lines: dict[int, str], separator: str) -> Any:
    """An astropy Table of text, with a row for each line."""
    from astropy.io import ascii

    reader = ascii.get_reader(ascii.Csv, delimiter=separator, converters={"*": [ascii.convert_numpy(str)]})
    if separator != " ":  # a row may begin with an empty cell
        reader.header.splitter.process_line = reader.data.splitter.process_line = None
    rows = [line.rstrip(separator) for line in lines.values()]
    reader.data.fill_values = []
    width = 1 + max(row.count(separator) for row in rows)
    table = reader.read([separator.join(f"col{column}" for column in range(width)), *rows])
    table.meta = {"lines": list(lines), "decimal_comma": separator != ","}
    return table


def read_table(text: str, is_header: Callable[[list[str]], bool]) -> tuple[list[str], Any]:
    """The header, which is empty if no line is one, and an astropy Table of the cells below it, as text."""
    lines = {
        number: line.strip(" ")
        for number, line in enumerate(text.replace("\xa0", " ").split("\n"), 1)
        if line.strip(' ;\t|,"')
    }
    body = {number: line for number, line in lines.items() if not line.startswith("#")}
    header: list[str] = []
    for number, line in list(lines.items())[:_TITLE_LINES]:
        mark = _separator(line)
        cells = re.split(r" +(?![ (\[])" if mark == " " else re.escape(mark), line.lstrip("# "))
        cells = [cell.strip(' "') for cell in cells]
        if is_header(cells):  # a title may mention the columns too, so the last before the numbers counts
            header, separator, first = cells, mark, number
        elif header and number in body and re.search(r"\d", line):
            break
    if header:
        body = {number: line for number, line in body.items() if number > first and line != lines[first]}
    if not body:
        raise ValueError("it has no rows")
    line = next(iter(body.values()))
    table = _split(body, separator if header else _separator(line))
    if header and len(table) > 1 and not re.search(r"\d", line):  # a row of units
        header = [f"{name} {unit}" for name, unit in zip_longest(header, table[0], fillvalue="")][
            : len(header)
        ]
        table, table.meta["lines"] = table[1:], list(body)[1:]
    return header, table


def number(cell: str, decimal_comma: bool) -> float:
    """A cell's value, or NaN. Thousands may be grouped only before a decimal mark: 1,234 has two meanings."""
    cell = cell.replace("−", "-")
    if grouped := re.fullmatch(r"([-+]?\d{1,3}([,. '])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)", cell):
        cell = f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}"
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return np.nan


def numbers(table: Any, column: int) -> NDArray[np.float64]:
    """A column of finite numbers. Anything else in it is refused by its line."""
    cells = table.columns[column].tolist() if column < len(table.columns) else [""] * len(table)
    values = np.array([number(str(cell), table.meta.get("decimal_comma", False)) for cell in cells])
    for row in np.flatnonzero(~np.isfinite(values)):
        place = f"line {table.meta['lines'][row]}" if "lines" in table.meta else f"row {row + 1}"
        raise ValueError(f"{place} has {str(cells[row])[:30]!r} for a number; write a plain number there")
    return values
