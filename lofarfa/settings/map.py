"""Settings of `map`."""

from dataclasses import dataclass

from lofarfa.errors import InputError
from lofarfa.settings.base import option
from lofarfa.settings.common import CALIBRATE_HELP, InputSettings, RunSettings, SkyModelSettings

FINEST_NSIDE = 512


@dataclass(frozen=True, kw_only=True)
class MapSettings(SkyModelSettings, InputSettings, RunSettings):
    """How a map is made."""

    nside: int | None = option(
        None, "HEALPix resolution, a power of 2 (default: from the baselines)", "N", within=(8, FINEST_NSIDE)
    )
    channels_out: int | None = option(
        None,
        "planes in frequency, each with one spectral index (default: one for each octave)",
        "N",
        within=(1, 512),
    )
    calibrate: bool | None = option(None, CALIBRATE_HELP)
    subtract: bool | None = option(None, "take RFI off first (default: unless `subtract` comes before)")
    average: float = option(
        10.0, "time per calibration and per fit of the bright sources", "SECONDS", within=(0, 120)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nside and self.nside.bit_count() != 1:
            raise InputError(f"--nside takes a power of 2, such as 32 or 64, not {self.nside}")
