"""Settings of `image` and `convert`."""

from dataclasses import dataclass
from typing import Literal

from lofarfa.errors import InputError
from lofarfa.settings.base import option
from lofarfa.settings.common import (
    CALIBRATE_HELP,
    MAX_SIZE,
    FitSettings,
    InputSettings,
    RunSettings,
    SkyModelSettings,
)

MOST_SPAN_S = 7200
MOST_POSITIONS = 1000


@dataclass(frozen=True, kw_only=True)
class ImageSettings(SkyModelSettings, FitSettings, InputSettings, RunSettings):
    """How images are made."""

    size: int | None = option(
        None, "pixels across (default: from the longest baseline)", "PIXELS", within=(16, MAX_SIZE)
    )
    field: float | None = option(
        None,
        "width of the image (default: the whole sky, or the beam of dishes and beamformed stations)",
        "DEGREES",
        within=(1e-6, 180),
    )
    units: Literal["jy", "data"] = option(
        "jy", "of all-sky images: Jy/beam from the calibrators, or the data's own"
    )
    stokes: Literal["i", "iquv"] = option("i", "Stokes I, or all four with the beam's leakage corrected")
    channels_out: int = option(1, "planes of equal width in frequency, for a cube", "N", within=(1, 4096))
    beam_corrected: bool = option(False, "also write the images divided by the element beam")
    deconvolve: bool = option(False, "also write restored.fits, deconvolved by the solver of `map`")
    weighting: Literal["natural", "uniform", "briggs"] = option("natural", "of the baselines")
    robust: float | None = option(
        None,
        "Briggs weighting, from -2 (uniform) to 2 (natural); 0 with --weighting briggs",
        "R",
        within=(-5, 5),
    )
    taper: float | None = option(
        None, "smooth with a Gaussian of this full width at half power", "DEGREES", within=(0, 180)
    )
    min_baseline: float | None = option(
        None, "leave shorter baselines out of the images", "WAVELENGTHS", within=(0, 1e9)
    )
    span: float = option(
        1200.0, "most time that shares one set of all-sky images", "SECONDS", within=(1e-3, MOST_SPAN_S)
    )
    calibrate: bool | None = option(None, CALIBRATE_HELP)
    snapshots: bool = option(False, "also write the three images of each fit, and a movie")
    light_curve: tuple[str, ...] = option((), "a name, or J2000 RA,DEC in degrees; may be repeated", "SOURCE")
    stretch: Literal["linear", "sqrt", "log", "asinh"] = option("linear", "of the figures' colour scales")
    grid: bool = option(False, "draw right ascension and declination on the summary")
    plot_format: Literal["png", "pdf", "svg"] = option("png", "of the figures")
    watch: bool = option(False, "follow growing inputs and keep the newest images current, until interrupted")
    idle: float | None = option(None, "end --watch after this long without data", "SECONDS", within=(0, 1e9))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.robust is not None and self.weighting == "uniform":
            raise InputError("--robust is Briggs weighting: drop it, or --weighting uniform")
        if len(self.light_curve) > MOST_POSITIONS:
            raise InputError(
                f"--light-curve takes up to {MOST_POSITIONS} positions, not {len(self.light_curve)}"
            )
        still = {
            "--channels-out": self.channels_out > 1,
            "--deconvolve": self.deconvolve,
            "--grid": self.grid,
            "--plot-format": self.plot_format != "png",
        }
        if self.watch and (given := [name for name, is_given in still.items() if is_given]):
            raise InputError(f"{given[0]} does not go with --watch: use it on the finished observation")

    @property
    def polarised(self) -> bool:
        return self.stokes != "i"

    @property
    def scheme(self) -> str:
        """The weighting, which --robust alone makes Briggs'."""
        return self.weighting if self.robust is None else "briggs"

    @property
    def interval_s(self) -> float | None:
        """The time per fit, or None for one integration."""
        if self.average is not None:
            return self.average
        return None if self.snapshots or self.watch else 10.0


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(InputSettings, RunSettings):
    """Converting has no settings of its own."""
