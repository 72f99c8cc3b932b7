"""Settings of `simulate`."""

from dataclasses import dataclass
from typing import Literal

from lofarfa.settings.base import option
from lofarfa.settings.common import RunSettings, SkyModelSettings
from lofarfa.settings.unmix import VoltageSimulationSettings


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(VoltageSimulationSettings, SkyModelSettings, RunSettings):
    """What is simulated. The defaults are the factor-analysis paper's experiment."""

    station: str = option(
        "CS002", "a LOFAR station, or AARTFAAC-6 or AARTFAAC-12 for 288 or 576 antennas", "NAME"
    )
    antenna_set: str | None = option(None, "default: LBA_OUTER at Dutch stations, else LBA_INNER", "NAME")
    start: str = option("2020-11-11T17:00:00", "UTC", "TIME")
    subbands: int = option(24, "how many, spread evenly", "N", within=(1, 512))
    subband: int | None = option(None, "only this subband of a LOFAR station", "N", within=(1, 511))
    low: float = option(45.3, "the first subband's frequency", "MHZ", within=(5, 350))
    high: float = option(67.3, "the last subband's frequency", "MHZ", within=(5, 350))
    bandwidth: float = option(156.25, "of a subband", "KHZ", within=(0.1, 1e4))
    channels: int = option(1, "per subband", "N", within=(1, 1024))
    duration: float = option(10.0, "of the observation", "SECONDS", within=(1e-3, 7 * 86400))
    integration: float = option(1.0, "of one time slot", "SECONDS", within=(1e-3, 3600))
    gain_errors: float = option(0.03, "0 is perfect, 1 is uncalibrated", "SCALE", within=(0, 10))
    emitter: tuple[str, ...] = option(
        (),
        "a transmitter: AZIMUTH,DISTANCE,POWER in degrees, metres and dB over the noise; may be repeated",
        "A,D,P",
    )
    format: Literal["ms", "xst", "acc"] = option("ms", "Measurement Sets, XST files, or one ACC sweep")
    seed: int = option(0, "of the gains and the noise", "N", within=(0, 2**63))
