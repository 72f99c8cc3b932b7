"""Settings that several verbs share."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lofarfa.settings.base import Settings, option

MAX_FACTORS = 64
MAX_SIZE = 8192
CALIBRATE_HELP = (
    "solve for gains on the sky first (default: for station files without a table, "
    "and for data that show the sky only with gains)"
)


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Where and how work runs."""

    workers: int | None = option(
        None, "processes to use (default: all cores)", "N", within=(1, 1024), affects_results=False
    )
    scheduler: str | None = option(None, "run on this Dask cluster", "ADDRESS", affects_results=False)
    overwrite: bool = option(False, "replace the results of an earlier run", affects_results=False)
    plot: bool = option(True, "draw the figures")
    quiet: bool = option(False, "show no progress bars", affects_results=False)


@dataclass(frozen=True, kw_only=True)
class StationSettings(Settings):
    """Which antennas recorded the data, where they do not say, and which to leave out."""

    station: str | None = option(None, "such as CS501, where the input does not say", "NAME")
    antenna_set: str | None = option(
        None, "LBA_INNER, LBA_OUTER, LBA_SPARSE_EVEN, LBA_SPARSE_ODD or HBA", "NAME"
    )
    dipoles: str | None = option(
        None,
        "what was on in HBA tiles: 'tiles' for all, 'generic', or each tile's dipole, as 0,5,3,...",
        "WHICH",
    )
    positions: Path | None = option(None, "an AntennaField.conf, or a table of antenna positions", "FILE")
    site: str | None = option(None, "origin of east, north, up in --positions, as 52.91N,6.87E", "PLACE")
    exclude: tuple[str, ...] = option(
        (), "leave out these antennas or inputs, as CS002LBA007,12,20-23,31X,RCU92; may be repeated", "WHICH"
    )


@dataclass(frozen=True, kw_only=True)
class ArrayFileSettings(Settings):
    """What a .npy file of matrices cannot say."""

    frequency: tuple[str, ...] = option((), "of each channel, or of the first with --channel-width", "MHZ")
    channel_width: float | None = option(None, "default: 195, a LOFAR subband", "KHZ", within=(1e-6, 1e7))
    polarisations: str | None = option(
        None, "the products, as YY or XX,XY,YX,YY (default: XX, then YY)", "LIST"
    )
    feed_azimuths: str | None = option(
        None, "of the X and Y dipoles, from north to east (default 90,0)", "X,Y"
    )


@dataclass(frozen=True, kw_only=True)
class InputSettings(StationSettings, ArrayFileSettings):
    """How inputs are read."""

    times: tuple[str, ...] = option(
        (), "use only this span of UTC, as 13:07..13:30, with or without dates; may be repeated", "FROM..TO"
    )
    frequencies: tuple[str, ...] = option(
        (), "use only this span of MHz, as 45..60; may be repeated", "FROM..TO"
    )
    subband: int | None = option(
        None, "use only this one; also that of a station file whose name does not say", "N", within=(1, 511)
    )
    mode: int | None = option(None, "RCU mode (default 3; HBA data need 5, 6 or 7)", "N", within=(1, 7))
    clock: int | None = option(None, "the station clock: 200 (default) or 160", "MHZ", within=(160, 200))
    start: str | None = option(None, "UTC start of a station or .npy file whose name does not say", "TIME")
    integration: float | None = option(
        None,
        "length of an integration, where the file does not say (default 1)",
        "SECONDS",
        within=(1e-3, 86400),
    )
    caltable: Path | None = option(None, "apply this CalTable or H5parm", "FILE")
    data_column: str | None = option(
        None, "MS column to read (default: CORRECTED_DATA if there is one, else DATA)", "NAME"
    )
    conjugate: bool = option(False, "conjugate the data, to mend a mirrored sky")
    dataset: tuple[str, ...] = option((), "use only this entry of a manifest; may be repeated", "NAME")
    download: bool = option(False, "fetch the manifest's missing files", affects_results=False)


@dataclass(frozen=True, kw_only=True)
class FitSettings(Settings):
    """How covariances are fitted."""

    mask: float | None = option(
        None,
        "mask shorter baselines (default 4, less where the array is too compact)",
        "WAVELENGTHS",
        within=(0, 1e6),
    )
    factors: int | None = option(
        None, "number of factors (default: chosen per fit)", "N", within=(0, MAX_FACTORS)
    )
    order: Literal["bright", "lrt", "mdl"] = option(
        "bright", "how the number of factors is chosen: the bright ones, a likelihood-ratio test, or MDL"
    )
    average: float | None = option(
        None,
        "time per fit (default 10; one integration for subtract and snapshots)",
        "SECONDS",
        within=(0, 86400),
    )


@dataclass(frozen=True, kw_only=True)
class SkyModelSettings(Settings):
    """Which diffuse sky the measurement model holds."""

    sky_model: Path | None = option(None, "a HEALPix map in K, in place of the built-in Galaxy", "FILE")


def usable_cores() -> int:
    """The default number of workers."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
