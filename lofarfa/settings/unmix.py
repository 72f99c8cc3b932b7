"""Settings of `unmix`, and those of `simulate` that make its input."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lofarfa.settings.base import Settings, option
from lofarfa.settings.common import RunSettings, StationSettings


@dataclass(frozen=True, kw_only=True)
class VoltageInputSettings(StationSettings):
    """What the voltage file does not say. Directions need positions and a frequency."""

    dataset: str | None = option(None, "the samples, in an HDF5 file that holds several arrays", "NAME")
    frequency: float | None = option(None, "of the channel", "MHZ", within=(0.1, 1e5))
    subband: int | None = option(None, "of a LOFAR station, in place of --frequency", "N", within=(1, 511))
    mode: int | None = option(None, "RCU mode (default: 3 for LBA, 5 for HBA)", "N", within=(1, 7))
    caltable: Path | None = option(
        None, "a station's CalTable, applied for directions and images only", "FILE"
    )
    polarisation: Literal["x", "y"] = option("x", "the dipoles in a file of one polarisation, for --caltable")
    conjugate: bool = option(False, "conjugate the samples, to mend a mirrored sky")


@dataclass(frozen=True, kw_only=True)
class UnmixSettings(VoltageInputSettings, RunSettings):
    """How signals are separated."""

    sources: int | None = option(
        None, "how many to separate (default: as many as stand above the noise)", "N"
    )
    method: Literal["foobi", "foobi2"] = option(
        "foobi", "foobi2 separates more signals per antenna, if all are steady or all are pulsed"
    )
    components: int | None = option(
        None, "principal components to keep (default: 6 more than the sources, from 12 to 48)", "N"
    )
    size: int | None = option(
        None, "pixels across (default: from the longest baseline)", "PIXELS", within=(16, 2048)
    )


@dataclass(frozen=True, kw_only=True)
class VoltageSimulationSettings(Settings):
    """Voltage samples for unmix, of one polarisation at the frequency --low."""

    voltages: bool = option(False, "write voltage samples in place of visibilities")
    samples: int = option(100_000, "per antenna", "N", within=(64, 1e9))
    antennas: int | None = option(None, "use only the first N antennas", "N", within=(2, 576))
    interferer: tuple[str, ...] = option(
        (),
        "KIND,AZIMUTH,ELEVATION,POWER: qam4, qam16, fm or pulsed, degrees, and dB over the receiver noise; "
        "may be repeated (default: six, at 7 to 13 dB)",
        "K,A,E,P",
    )
