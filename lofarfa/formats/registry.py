"""The formats of visibilities that are read. A new one is a module with a `Chunk`, and an entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.hdf5 import open_hdf5
from lofarfa.formats.ms.tables import is_ms
from lofarfa.settings.common import InputSettings
from lofarfa.verbs import load

Opener = Callable[[Path, InputSettings], list[Chunk]]


def _named(name: str) -> Callable[..., Any]:
    """A reader's function, which is imported when it is first called."""
    return lambda *arguments, **options: load(f"formats.{name}")(*arguments, **options)


@dataclass(frozen=True)
class Format:
    """How a format is known and opened.

    Attributes
    ----------
    recognises : whether a path surely is of this format, so that a search of its folder takes it
    open : describes an input as chunks, without reading its visibilities
    accepts : whether a file that no format recognises is tried as this one, when the user names it
    open_growing : in place of `open`, for a file that is still being written
    has_positions : whether the positions of the antennas always come from the input
    is_folder : whether an input is a folder, and not a file
    """

    name: str
    recognises: Callable[[Path], bool]
    open: Opener
    accepts: Callable[[Path], bool] | None = None
    open_growing: Opener | None = None
    has_positions: bool = False
    is_folder: bool = False


FORMATS = [
    Format("Measurement Set", is_ms, _named("ms.reader:open_ms"), has_positions=True, is_folder=True),
    Format(
        "XST, ACC",
        _named("xst:is_station_file"),
        _named("xst:open_station_file"),
        accepts=_named("xst:may_be_station_file"),
        open_growing=partial(_named("xst:open_station_file"), growing=True),
    ),
    Format("LOFAR2 XST", _named("lofar2:is_lofar2"), _named("lofar2:open_lofar2")),
    Format("SKA-Low correlation", _named("ska_low:is_ska_low"), _named("ska_low:open_ska_low")),
    Format("NenuFAR XST", _named("nenufar:is_nenufar"), _named("nenufar:open_nenufar"), has_positions=True),
    Format("UVFITS", _named("uv:is_uvfits"), _named("uv:open_uv"), has_positions=True),
    Format("uvh5", _named("uv:is_uvh5"), _named("uv:open_uv"), has_positions=True),
    Format(".npy", _named("npy:is_dated_matrices"), _named("npy:open_npy"), accepts=_named("npy:is_npy")),
]
FORMAT_NAMES = " or ".join(", ".join(entry.name for entry in FORMATS).rsplit(", ", 1))


def find_format(path: Path) -> Format | None:
    is_file = path.is_file()
    return next((entry for entry in FORMATS if entry.is_folder != is_file and entry.recognises(path)), None)


def format_of(path: Path) -> Format:
    """The format of an input that the user named. One that has none is refused."""
    if found := find_format(path) or next((e for e in FORMATS if e.accepts and e.accepts(path)), None):
        return found
    if {".gz", ".tar", ".tgz", ".zip"} & {suffix.lower() for suffix in path.suffixes}:
        raise InputError(f"{path.name} is an archive: unpack it")
    suffix = path.suffix.lower()
    if suffix in (".h5", ".hdf5") and path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"\x89HDF":
                with open_hdf5(path):  # says so if it is damaged
                    pass
    hint = {
        ".h5": " (voltages go to `lofarfa unmix`)",
        ".mat": ", or load its matrices into lofarfa.Observation",
    }.get(suffix.replace("hdf5", "h5"), "")
    raise InputError(f"{path.name} is not in a format that lofarfa reads: give {FORMAT_NAMES} data{hint}")
