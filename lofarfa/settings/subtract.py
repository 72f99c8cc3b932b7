"""Settings of `subtract` and `locate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lofarfa.settings.base import option
from lofarfa.settings.common import FitSettings, InputSettings, RunSettings, SkyModelSettings

DEFAULT_ODDS = 20.0


@dataclass(frozen=True, kw_only=True)
class RfiSettings(SkyModelSettings, FitSettings, InputSettings, RunSettings):
    """What counts as interference."""

    protect: tuple[str, ...] = option(
        (), "never take this for interference: a name, or J2000 RA,DEC in degrees; may be repeated", "SOURCE"
    )
    odds: float = option(
        DEFAULT_ODDS,
        "take for RFI what is this many times likelier to be RFI than sky",
        "ODDS",
        within=(1, 1e12),
    )
    signatures: Path | None = option(None, "interferers that `lofarfa unmix` has found", "FILE")


@dataclass(frozen=True, kw_only=True)
class SubtractSettings(RfiSettings):
    """What is removed, and how."""

    remove: tuple[str, ...] = option(
        (),
        "also remove this: a name such as CasA, J2000 RA,DEC in degrees, or all; may be repeated",
        "SOURCE",
    )
    interference: bool = option(True, "remove interference")
    remove_bursts: bool = option(False, "also remove every burst from the sky, and leave only what is steady")
    method: Literal["subtract", "project"] = option(
        "subtract", "subtract the fitted interferer, or project its signature out (a spatial filter)"
    )
    column: str | None = option(None, "write this new column into each MS, in place of a copy", "NAME")


@dataclass(frozen=True, kw_only=True)
class LocateSettings(RfiSettings):
    """How the ground is mapped."""

    extent: float | None = option(
        None,
        "from the centre to the map's edge (default: to hold the array and the emitters)",
        "METRES",
        within=(1, 1e5),
    )
    size: int = option(256, "pixels across the map", "PIXELS", within=(16, 2048))
