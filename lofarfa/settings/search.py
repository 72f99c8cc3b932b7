"""Settings of `search`."""

from dataclasses import dataclass

from lofarfa.settings.base import option
from lofarfa.settings.common import CALIBRATE_HELP, InputSettings, RunSettings


@dataclass(frozen=True, kw_only=True)
class SearchSettings(InputSettings, RunSettings):
    """Which transients are sought."""

    false_alarms: float = option(
        0.02, "candidates per hour of data that noise may give", "RATE", within=(1e-12, 1e3)
    )
    max_dm: float = option(120.0, "the greatest dispersion measure, in pc/cm³", "DM", within=(0, 3000))
    longest: float = option(
        32.0, "the longest duration to try (at most 64 samples)", "SECONDS", within=(1e-3, 3600)
    )
    average: float | None = option(
        None, "time per sample (default: one integration)", "SECONDS", within=(0, 600)
    )
    channels: bool = option(False, "search each channel of a subband, not only their mean")
    calibrate: bool | None = option(None, CALIBRATE_HELP)
    watch: bool = option(False, "follow growing inputs and keep the results current, until interrupted")
    idle: float | None = option(None, "end --watch after this long without data", "SECONDS", within=(0, 1e9))
