"""ECSV tables, written row by row so that memory does not grow with the observation."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Column:
    name: str
    datatype: Literal["string", "int64", "float64", "bool"]
    description: str
    unit: str = ""


def append_ecsv(path: Path, columns: Sequence[Column], rows: Iterable[Mapping[str, Any]]) -> None:
    """Add rows to a table, starting it if need be. What a row lacks, or has as None, is left empty."""
    is_new = not path.exists()
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, [column.name for column in columns], lineterminator="\n")
        if is_new:
            described = (json.dumps({k: v for k, v in vars(column).items() if v}) for column in columns)
            header = ["%ECSV 1.0", "---", "delimiter: ','", "datatype:", *(f"- {line}" for line in described)]
            file.writelines(f"# {line}\n" for line in header)
            writer.writeheader()
        writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)


def _cell(value: Any) -> Any:
    """Text stays on its own line, where readers cannot take it for a row or a comment."""
    return " ".join(value.split()).lstrip("#") if isinstance(value, str) else value
