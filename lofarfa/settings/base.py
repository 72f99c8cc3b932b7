"""What a setting is."""

import difflib
import math
import os
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from lofarfa.errors import InputError


def option(
    default: Any,
    help: str,
    metavar: str | None = None,
    *,
    within: tuple[float, float] | None = None,
    affects_results: bool = True,
) -> Any:
    """Declare a setting. Its type is a str, int, float, bool, Path or Literal, or a tuple of one of them."""
    metadata = {"help": help, "metavar": metavar, "within": within, "affects_results": affects_results}
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(setting: Field) -> tuple[type, tuple, bool]:
    """The type of one value, the choices if there are any, and whether the setting takes many values."""
    hint: Any = setting.type
    if get_origin(hint) in (Union, UnionType):
        (hint,) = (member for member in get_args(hint) if member is not NoneType)
    many = get_origin(hint) is tuple
    if many:
        hint = get_args(hint)[0]
    return (str, get_args(hint), many) if get_origin(hint) is Literal else (hint, (), many)


def refuse_unknown(given: Any, known: Any, what: str) -> None:
    """Refuse the first of the names given that is not known, and suggest the nearest that is."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"unknown {what} {name!r}: {hint}")


def _checked(setting: Field, value: Any) -> Any:
    kind, choices, _ = value_type(setting)
    name, within = flag(setting.name), setting.metadata["within"]
    try:
        if isinstance(value, bool) != (kind is bool) or isinstance(value, dict | list | NoneType):
            raise TypeError
        converted = kind(value)
        if kind is int and converted != float(value):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "text")
        raise InputError(f"{name} takes {wanted}, not {value!r}") from None
    if choices:
        converted = converted.lower()
        refuse_unknown([converted], choices, f"{name} value")
    if (kind is float and not math.isfinite(converted)) or (
        within and not within[0] <= converted <= within[1]
    ):
        limits = f"from {within[0]:g} to {within[1]:g}" if within else "that is finite"
        raise InputError(f"{name} takes a value {limits}, not {value}")
    return Path(os.path.abspath(converted.expanduser())) if kind is Path else converted  # noqa: PTH100


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Values are converted to their declared types and checked, wherever they came from."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, range | set) or getattr(value, "shape", None):  # such as a NumPy array
                value = list(value)
            if isinstance(value, list) and len(value) == 1:  # an option that another verb may repeat
                (value,) = value
            if value is None:
                value = setting.default
            elif value_type(setting)[2]:
                value = tuple(
                    _checked(setting, v) for v in (value if isinstance(value, list | tuple) else [value])
                )
            else:
                value = _checked(setting, value)
            object.__setattr__(self, setting.name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

    @classmethod
    def path_names(cls) -> list[str]:
        """The settings that name files."""
        return [setting.name for setting in fields(cls) if value_type(setting)[0] is Path]

    @classmethod
    def parse(cls, options: dict[str, Any]) -> Self:
        """From names spelt as options or as keywords. A misspelt one gets a suggestion."""
        options = {setting_name(name): value for name, value in options.items()}
        refuse_unknown(options, cls.names(), "setting")
        return cls(**options)

    def plain(self) -> dict[str, Any]:
        """The settings that affect results, as YAML holds them."""

        def convert(value: Any) -> Any:
            if isinstance(value, tuple):
                return [convert(item) for item in value]
            return str(value) if isinstance(value, Path) else value

        return {s.name: convert(getattr(self, s.name)) for s in fields(self) if s.metadata["affects_results"]}


def setting_name(text: Any) -> str:
    return str(text).strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")
