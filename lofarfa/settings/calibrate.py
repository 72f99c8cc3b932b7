"""Settings of `calibrate`."""

from dataclasses import dataclass
from pathlib import Path

from lofarfa.settings.base import option
from lofarfa.settings.common import MAX_FACTORS, FitSettings, InputSettings, RunSettings


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(FitSettings, InputSettings, RunSettings):
    """How gains are solved."""

    caltable: Path | None = option(
        None, "the previous CalTable or H5parm: it gives the X–Y phase, and changes are reported", "FILE"
    )
    factors: int | None = option(
        None, "free factors for interferers (default: chosen per fit)", "N", within=(0, MAX_FACTORS)
    )
