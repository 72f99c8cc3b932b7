"""Settings of `run`."""

from dataclasses import dataclass

from lofarfa.settings.base import option
from lofarfa.settings.common import RunSettings


@dataclass(frozen=True, kw_only=True)
class RecipeSettings(RunSettings):
    """What goes before the recipe's own settings."""

    set: tuple[str, ...] = option((), "a setting, for every stage that has it; may be repeated", "KEY=VALUE")
    download: bool = option(False, "fetch the manifest's missing files")
