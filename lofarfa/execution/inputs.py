"""What a verb is given to read: paths, and observations in memory."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.formats.inputs import find_inputs
from lofarfa.formats.npy import is_npy
from lofarfa.formats.observation import Observation
from lofarfa.formats.selection import Selection
from lofarfa.settings.base import flag
from lofarfa.settings.common import ArrayFileSettings, InputSettings

PathLike = str | os.PathLike[str]
Paths = PathLike | Observation | Iterable[PathLike | Observation]
Source = Path | Observation
#: One file or observation, with the settings that it is read by.
Found = tuple[Source, InputSettings]


def path_of(source: Source) -> Path:
    """What its chunks have for their path. An observation's is only a name."""
    return source if isinstance(source, Path) else source.path


def as_inputs(given: Paths) -> list[Source]:
    """Absolute paths that each end in a name, and observations with names of their own.

    Results are named after them.
    """
    sources: list[Source] = []
    seen: Counter[Path] = Counter()
    is_one = isinstance(given, str | os.PathLike | Observation) or hasattr(given, "shape")
    for item in [given] if is_one else given:  # type: ignore[union-attr]
        if isinstance(item, Observation):
            seen[item.path] += 1
            suffix = f"_{seen[item.path]}" * (seen[item.path] > 1)
            sources.append(item.replaced(path=item.path.with_stem(item.path.stem + suffix)))
        elif isinstance(item, str | os.PathLike):
            path = Path(item).expanduser().absolute()
            sources.append(path.resolve() if path.name == ".." else path)
        else:
            raise InputError(f"a {type(item).__name__} is no input: give a path, or a lofarfa.Observation")
    return sources


def as_paths(given: Paths) -> list[Path]:
    """`as_inputs`, where only files and folders will do."""
    paths = as_inputs(given)
    if not all(isinstance(path, Path) for path in paths):
        raise InputError("an Observation holds finished covariances, and this needs a file: give its path")
    return [path_of(path) for path in paths]


def gather(sources: Sequence[Source], settings: InputSettings) -> list[Found]:
    """Each file that the paths stand for, then the observations."""
    Selection.of(settings)  # refuses one that cannot be read, once and not for every input
    held = [source for source in sources if isinstance(source, Observation)]
    paths = [source for source in sources if isinstance(source, Path)]
    found: list[Found] = [*find_inputs(paths, settings)] if paths or not held else []
    given = [name for name in ArrayFileSettings.names() if getattr(settings, name)]
    if given and not any(is_npy(path_of(source)) for source, _ in found):
        hint = ", and select with --frequencies" * (given[0] == "frequency")
        raise InputError(f"{flag(given[0])} describes a .npy file, and no input is one: drop it{hint}")
    return found + [(observation, settings) for observation in held]
