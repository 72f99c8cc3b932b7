"""Manifests: lists of data sets, with what their raw files do not record and where to get them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.formats.yaml_file import as_list, mapping, read_yaml
from lofarfa.settings.base import refuse_unknown, setting_name
from lofarfa.settings.common import InputSettings

_ABOUT = ["description", "credit", "licence", "license", "url", "folder", "files"]


def _locate(item: Any, entry: dict[str, Any], folder: Path, download: bool) -> Path:
    """The file of a manifest's item, which is a name or a mapping of name, url and sha256."""
    details = mapping(item, "a file") if isinstance(item, dict) else {"name": item}
    refuse_unknown(details, ["name", "url", "sha256"], "key of a file")
    name = str(details.get("name", "")).replace("\\", "/")
    path = folder / Path(name).expanduser()
    url = details.get("url") or (entry.get("url") and f"{str(entry['url']).rstrip('/')}/{name}")
    if path.exists() or not url:
        return path
    if not download:
        raise InputError(f"{path} is not here yet: add --download to fetch it")
    if "sha256" not in details or Path(name).name != name:
        raise InputError(f"{name}: to be downloaded, a file needs a sha256 and a name with no folder in it")
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(str(url), f"sha256:{details['sha256']}", name, folder)
    except ValueError as error:
        raise InputError(f"{name} from {url} was not kept: {str(error).split('. ')[0]}") from None
    except OSError as error:
        raise InputError(f"{name} could not be downloaded from {url}: {error}") from None
    return path


def read_manifest(path: Path, settings: InputSettings) -> list[tuple[Path, InputSettings]]:
    """The files of the chosen data sets, each with its settings. Those that the user gave come first.

    A data set's files are in its `folder`, beside the manifest unless LOFARFA_DATA names a root that has it.
    """
    content = read_yaml(path)
    refuse_unknown(content, ["datasets"], f"key in the manifest {path.name}")
    datasets = mapping(content.get("datasets"), f"'datasets' in {path.name}")
    chosen = [setting_name(name) for name in settings.dataset] or list(datasets)
    refuse_unknown(chosen, list(datasets), f"data set of {path.name}")
    given = {name: value for name in InputSettings.names() if (value := getattr(settings, name))}
    inputs = []
    for name in chosen:
        entry = mapping(datasets[name], f"data set {name} in {path.name}")
        refuse_unknown(entry, _ABOUT + InputSettings.names(), f"key of data set {name}")
        root = Path(os.environ.get("LOFARFA_DATA", path.parent)) if "url" in entry else path.parent
        folder = root / Path(str(entry.get("folder", "")).replace("\\", "/")).expanduser()
        stated = {key: value for key, value in entry.items() if key not in _ABOUT}
        for key in InputSettings.path_names():
            if stated.get(key) and key not in given:
                stated[key] = _locate(stated[key], entry, folder, settings.download)
        own = replace(settings, **(stated | given))
        inputs += [
            (_locate(item, entry, folder, settings.download), own)
            for item in as_list(entry.get("files", "."))
        ]
    return inputs
