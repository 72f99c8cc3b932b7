"""Telling results from raw data, by what the run.yaml beside them records."""

import glob
from dataclasses import dataclass, field
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.formats.yaml_file import as_list, is_yaml, mapping, read_yaml


@dataclass(frozen=True)
class RecordedRun:
    """A folder among `results` stands for all that is in it. `inputs` are as the user named them."""

    results: set[Path] = field(default_factory=set)
    inputs: list[Path] = field(default_factory=list)

    def has_read(self, files: list[Path]) -> bool:
        """Whether any of the files is among the inputs, or may be: what a manifest lists is not recorded."""
        files = [file.absolute() for file in files]
        places = {place for file in files for own in (file, file.resolve()) for place in (own, *own.parents)}
        patterns = [str(named) for named in self.inputs if glob.has_magic(str(named))]
        return any(is_yaml(named) or named.resolve() in places for named in self.inputs) or any(
            place.match(pattern) for pattern in patterns for place in places
        )


def recorded_run(folder: Path) -> RecordedRun:
    """It is empty where there is no run.yaml, or one that is no record of ours."""
    try:
        content = read_yaml(folder / "run.yaml")
        files = mapping(content.get("record"), "record").get("files")
    except (InputError, OSError):
        return RecordedRun()
    names = files if isinstance(files, dict) else as_list(files)
    inputs = [Path(str(name)) for name in as_list(content.get("inputs"))]
    return RecordedRun({folder / str(name) for name in names}, inputs)
