"""Settings of `image` and `convert`."""

from dataclasses import dataclass
from typing import Literal

from lofarfa.settings.base import option
from lofarfa.settings.common import MAX_SIZE, FitSettings, InputSettings, RunSettings

MOST_SPAN_S = 7200


@dataclass(frozen=True, kw_only=True)
class ImageSettings(FitSettings, InputSettings, RunSettings):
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
    weighting: Literal["natural", "uniform"] = option("natural", "of the baselines")
    span: float = option(
        1200.0, "most time that shares one set of all-sky images", "SECONDS", within=(1e-3, MOST_SPAN_S)
    )
    calibrate: bool | None = option(
        None, "solve for gains on the bright sources first (default: for station files without a table)"
    )
    snapshots: bool = option(False, "also write the three images of each fit, and a movie")
    light_curve: tuple[str, ...] = option((), "a name, or J2000 RA,DEC in degrees; may be repeated", "SOURCE")
    watch: bool = option(False, "follow growing inputs and keep the newest images current, until interrupted")
    idle: float | None = option(None, "end --watch after this long without data", "SECONDS", within=(0, 1e9))

    @property
    def interval_s(self) -> float | None:
        """The time per fit, or None for one integration."""
        if self.average is not None:
            return self.average
        return None if self.snapshots or self.watch else 10.0

    def calibrates(self, calibrated: bool) -> bool:
        """Whether data that are, or are not, calibrated get gains from the sky."""
        return not calibrated if self.calibrate is None else self.calibrate


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(InputSettings, RunSettings):
    """Converting has no settings of its own."""
