"""Settings of `calibrate`."""

from dataclasses import dataclass
from pathlib import Path

from lofarfa.settings.base import option
from lofarfa.settings.common import MAX_FACTORS, InputSettings, RunSettings, SkyModelSettings


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(SkyModelSettings, InputSettings, RunSettings):
    """How gains are solved."""

    caltable: Path | None = option(
        None,
        "the previous CalTable or H5parm: changes are reported, and it fills in the unobserved band",
        "FILE",
    )
    factors: int | None = option(
        None, "free factors for interferers (default: chosen per fit)", "N", within=(0, MAX_FACTORS)
    )
    mask: float | None = option(
        None,
        "leave out shorter baselines (default 4, less for compact arrays)",
        "WAVELENGTHS",
        within=(0, 1e6),
    )
    average: float = option(10.0, "time per solution", "SECONDS", within=(0, 86400))
