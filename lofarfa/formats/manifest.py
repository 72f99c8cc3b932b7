"""Manifests: lists of data sets, with what their raw files do not record and where to get them."""

import glob
import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lofarfa.errors import InputError
from lofarfa.formats.yaml_file import as_list, mapping, read_yaml
from lofarfa.settings.base import refuse_unknown, setting_name
from lofarfa.settings.common import InputSettings

_NOTES = ["description", "credit", "licence", "license"]
_OF_FILES = ["name", "url", "sha256", *_NOTES]
_OF_DATASETS = ["folder", "url", "files", *_NOTES]
_SETTINGS = [name for name in InputSettings.names() if name not in ("dataset", "download")]


def _path(value: Any) -> Path:
    if isinstance(value, list | dict | bool) or "\0" in str(value):
        raise InputError(f"{str(value)[:60]!r} is not the name of a file or folder")
    return Path(os.path.expanduser(str("" if value is None else value).strip().replace("\\", "/")))  # noqa: PTH111


def _download(url: str, sha256: str, path: Path) -> None:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent)
    except OSError as error:
        raise InputError(f"{path.name} could not be downloaded from {url}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path.name} from {url} was not kept: {str(error).split('. ')[0]}") from None


@dataclass(frozen=True)
class _Place:
    """Where a data set's files are, here and on the web."""

    folder: Path
    url: Any
    download: bool

    def locate(self, details: dict[str, Any]) -> Path:
        """One file, fetched if need be, and checked if it has a checksum."""
        if details.get("name") is None:
            raise InputError("a file has no name")
        name = _path(details["name"])
        path, sha256 = self.folder / name, str(details.get("sha256") or "").strip().lower()
        url = details.get("url") or (self.url and f"{str(self.url).rstrip('/')}/{quote(name.as_posix())}")
        if url and not path.exists():
            if not self.download:
                raise InputError(f"{path} is not here yet: add --download to fetch it")
            if not sha256 or len(name.parts) != 1 or name.is_absolute():
                raise InputError(f"{name}: to be downloaded, a file needs a sha256 and a name with no folder")
            _download(str(url), sha256, path)
        elif sha256 and path.is_file():
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                    raise InputError(f"{path} does not have its sha256: delete it and fetch it again")
        return path

    def settings(self, entry: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """The entry's settings that the user has not overruled, with their files located."""
        stated = {key: value for key, value in entry.items() if key in _SETTINGS and key not in given}
        for key in set(stated) & set(InputSettings.path_names()):
            if stated[key] is not None:
                stated[key] = self.locate(_details(stated[key], []))
        if isinstance(stated.get("dipoles"), list):
            stated["dipoles"] = ",".join(map(str, stated["dipoles"]))
        return stated


def _details(item: Any, settings: list[str]) -> dict[str, Any]:
    details = mapping(item, "a file") if isinstance(item, dict) else {"name": item}
    refuse_unknown(details, _OF_FILES + settings, "key of a file")
    return details


def _files(entry: dict[str, Any], root: Path, settings: InputSettings) -> list[tuple[Path, InputSettings]]:
    refuse_unknown(entry, _OF_DATASETS + _SETTINGS, "key")
    folder = root / _path(entry.get("folder"))
    if entry.get("url") and os.environ.get("LOFARFA_DATA") and not folder.exists():
        folder = Path(os.environ["LOFARFA_DATA"]).expanduser() / _path(entry.get("folder"))
    place = _Place(folder, entry.get("url"), settings.download)
    given = {name: value for name in _SETTINGS if (value := getattr(settings, name))}
    shared = replace(settings, **place.settings(entry, given))
    inputs = []
    for item in as_list(entry.get("files", ".")):
        details = _details(item, _SETTINGS)
        paths = [path := place.locate(details)]
        if not path.exists():
            matches = glob.glob(str(_path(details["name"])), root_dir=folder)  # noqa: PTH207
            paths = [folder / match for match in sorted(matches)] or paths
        own = replace(shared, **place.settings(details, given))
        inputs += [(path, own) for path in paths if path.suffix.lower() != ".h"]  # sidecars
    if not inputs:
        raise InputError("it lists no files")
    return inputs


def read_manifest(path: Path, settings: InputSettings) -> list[tuple[Path, InputSettings]]:
    """The files of the chosen data sets, each with its settings. Those that the user gave come first.

    A data set's `folder` is under the manifest's `root`, which is beside the manifest. If it is not there
    and the data set has a `url`, it is under LOFARFA_DATA, where that is set.
    """
    content = read_yaml(path)
    refuse_unknown(content, ["datasets", "root"], f"key in the manifest {path.name}")
    datasets = mapping(content.get("datasets"), f"'datasets' in {path.name}")
    if not datasets:
        raise InputError(f"{path.name} lists no data sets: put them under 'datasets:'")
    chosen = [setting_name(name) for name in settings.dataset] or list(datasets)
    refuse_unknown(chosen, list(datasets), f"data set of {path.name}")
    inputs = []
    for name in chosen:
        try:
            inputs += _files(
                mapping(datasets[name], "it"), path.parent / _path(content.get("root")), settings
            )
        except InputError as error:
            raise InputError(f"{path.name}, data set {name}: {error}") from None
    return inputs
