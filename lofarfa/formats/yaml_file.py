"""YAML, as recipes, manifests and run.yaml use it."""

from pathlib import Path
from typing import Any

import yaml

from lofarfa.errors import InputError
from lofarfa.settings.base import setting_name

_MAX_BYTES = 2**25


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top-level mapping, as `mapping` gives it."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path.name} is larger than {_MAX_BYTES // 2**20} MB: it is no recipe or manifest")
    try:
        content = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from None
    return mapping(content, path.name)


def mapping(value: Any, where: str) -> dict[str, Any]:
    """A mapping with its keys in lower case and with underscores. Nothing is an empty mapping."""
    if not isinstance(value, dict | None):
        raise InputError(f"{where} must hold lines of the form 'key: value'")
    return {setting_name(key): item for key, item in (value or {}).items()}


def as_list(value: Any) -> list[Any]:
    """One item or several, as a list."""
    return [] if value is None else value if isinstance(value, list) else [value]


def write_yaml(path: Path, content: dict[str, Any]) -> None:
    path.write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=200), encoding="utf-8")
