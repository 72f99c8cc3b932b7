"""YAML, as recipes, manifests and run.yaml use it."""

import re
from pathlib import Path
from typing import Any

import yaml

from lofarfa.errors import InputError, one_line
from lofarfa.settings.base import setting_name

_MAX_BYTES = 2**25


class _Loader(yaml.SafeLoader):
    """Leaves as text what YAML 1.1 would change: 0501 (octal), 20201111_130707, 13:07:07 and dates."""

    def construct_number(self, node: Any) -> Any:
        if node.tag.endswith("float") and not re.search("[_:]", node.value):
            return self.construct_yaml_float(node)
        return int(node.value) if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", node.value) else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value.lower() in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value.lower())
        return super().construct_mapping(node, deep)


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def parse_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top-level mapping, as `mapping` gives it."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path.name} is larger than {_MAX_BYTES // 2**20} MB: it is no recipe or manifest")
    try:
        content = parse_yaml(path.read_bytes())
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid YAML in UTF-8: {one_line(error, None)}") from None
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
