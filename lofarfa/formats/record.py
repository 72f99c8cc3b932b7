"""run.yaml: the recipe that repeats a run, its record, and the files that runs have written beside it.

The files come last, under `written`, with a line for each: its owner, its size, its date in nanoseconds and
its name, quoted as in a URL. The folders that runs made are there too, and end in a slash. The files may be
very many, so these lines are kept away from the YAML parser.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

import yaml

from lofarfa.errors import InputError
from lofarfa.formats.yaml_file import as_list, mapping, parse_yaml, write_yaml

RECORD = "run.yaml"
WORK_FOLDER = ".unfinished"
#: The record of results that are whole, while they are being moved into place.
MOVING = f"{WORK_FOLDER}/moving.yaml"
#: The owner of cleaned or converted data. They may be the only copy, so they are never cleared away.
KEPT = "kept"
#: In place of the size and date of a file that changes for as long as its run goes on.
UNSTAMPED = (-1, -1)

_WRITTEN = "\nwritten: |\n"
_LINE = re.compile(r"^ *(\S+) (-?\d+) (-?\d+) (\S+)\n", re.MULTILINE)
# Version 0.1.0 listed only the names at the top of the folder. These are what it wrote beneath them.
_FIRST_PRODUCTS = re.compile(
    r"(.*MHz_)?(before|sources|residual)\.fits|summary\.png|movie\.gif|(factors|gains|voltages)\.h5"
    r"|(fits|sources|light_curves|antennas|emitters|kept|detections)\.ecsv|(report|status)\.html"
    r"|signatures\.(h5|ecsv|fits)|ground_map\.(png|fits)|emitters\.geojson|CalTable-.*\.dat"
)
_FIRST_DATA = re.compile(r"table\.(dat|info|lock|f\d+\w*)|.*\.(dat|h)", re.IGNORECASE)


class Entry(NamedTuple):
    """`owner` is the stages that wrote the file, joined by +, or `KEPT`. `stamp` is its size and date."""

    owner: str
    stamp: tuple[int, int]


@dataclass(frozen=True)
class Record:
    """`written` is by the path within the folder. `date_ns` is that of run.yaml itself."""

    content: dict[str, Any] = field(default_factory=dict)
    written: dict[str, Entry] = field(default_factory=dict)
    date_ns: int = 0

    @property
    def facts(self) -> dict[str, Any]:
        """What stands under `record`."""
        return self.content.get("record") or {}


def files_beneath(folder: Path, name: str = "") -> Iterator[str]:
    """The files at or beneath a name, as paths within the folder. Links count as files."""
    if name and ((folder / name).is_symlink() or not (folder / name).is_dir()):
        yield name
        return
    for entry in sorted(os.scandir(folder / name), key=lambda entry: entry.name):
        inside = f"{name}/{entry.name}" if name else entry.name
        yield from files_beneath(folder, inside) if entry.is_dir(follow_symlinks=False) else [inside]


def folders_above(name: str) -> list[str]:
    """Such as a/ and a/b/ for a/b/c."""
    return [name[: slash.end()] for slash in re.finditer("/", name)]


def _first_version_files(folder: Path, content: dict[str, Any]) -> dict[str, Entry]:
    stages = {k: v for stage in as_list(content["stages"]) for k, v in mapping(stage, "stage").items()}
    owner, present = "+".join(stages), {path.name for path in folder.iterdir()}
    is_live = "record" not in content  # a watch listed nothing
    listed = present if is_live else present & set(map(str, as_list(content["record"].get("files"))))
    found = {}
    for name in (name for top in sorted(listed - {WORK_FOLDER}) for name in files_beneath(folder, top)):
        last, depth = name.rpartition("/")[2], name.count("/")
        if is_live:
            if _FIRST_PRODUCTS.fullmatch(last) and name in (last, f"snapshots/{last}"):
                found[name] = Entry(KEPT if depth else owner, UNSTAMPED)
        elif _FIRST_PRODUCTS.fullmatch(last):
            found[name] = Entry(owner, UNSTAMPED)
        elif _FIRST_DATA.fullmatch(last) or not depth:
            is_simulated = not content["inputs"] and (len(stages) == 1 or name.startswith("data/"))
            found[name] = Entry(owner if is_simulated else KEPT, UNSTAMPED)
    return found | {above: Entry(owner, UNSTAMPED) for name in found for above in folders_above(name)}


@lru_cache(maxsize=4)
def _parsed(text: str) -> Any:
    """A run reads its folder's record several times, and the parser is slow."""
    return parse_yaml(text)


def read_record(path: Path) -> Record:
    """It is empty if there is no such file, or if no run wrote it: a user's recipe may have the same name."""
    try:
        head, _, lines = path.read_text(encoding="utf-8").partition(_WRITTEN)
        content, date_ns = mapping(_parsed(head), path.name), path.stat().st_mtime_ns
        lines = str(content.pop("written", lines))
        is_live = any(
            mapping(options, "stage").get("watch")
            for stage in as_list(content.get("stages"))
            for options in mapping(stage, "stage").values()
        )
        if not ({"version", "inputs", "stages"} <= content.keys() and ("record" in content or is_live)):
            return Record()
        if "record" in content:
            content["record"] = mapping(content["record"], "record")
        if not lines:
            # It changed its files without touching run.yaml, if it was a watch.
            page = path.with_name("status.html")
            date_ns = page.stat().st_mtime_ns if is_live and page.exists() else date_ns
            return Record(content, _first_version_files(path.parent, content), date_ns)
    except (OSError, ValueError, TypeError, InputError, yaml.YAMLError):
        return Record()
    written = {
        os.fsdecode(unquote_to_bytes(name)): Entry(owner, (int(size), int(date)))
        for owner, size, date, name in _LINE.findall(lines)
    }
    inside = {
        name: entry for name, entry in written.items() if name[0] != "/" and ".." not in name.split("/")
    }
    return Record(content, inside, date_ns)


def append_written(path: Path, written: Mapping[str, Entry]) -> None:
    """Add files to a record. A later line replaces an earlier one."""
    with path.open("a", encoding="utf-8") as file:
        file.writelines(
            f"  {owner} {size} {date} {quote(os.fsencode(name))}\n"
            for name, (owner, (size, date)) in written.items()
        )


def write_record(path: Path, content: dict[str, Any], written: Mapping[str, Entry]) -> None:
    write_yaml(path, content)
    with path.open("a", encoding="utf-8") as file:
        file.write(_WRITTEN.lstrip())
    append_written(path, written)


def results_in(folder: Path) -> set[Path]:
    """The files and Measurement Sets that runs have written into a folder or beneath it."""
    names = {name for record in (RECORD, MOVING) for name in read_record(folder / record).written}
    return {folder / name.removesuffix("/table.dat") for name in names if not name.endswith("/")}
