"""What each subband of a run is multiplied by: its flux scale, or else the inverse of its bandpass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.xy_phase import MOST_ERROR, XYPhase
from lofarfa.factor.robust import median
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.flux_scale import Scale, borrow_scale, solve_scale

UNIT = Scale(np.ones(2))
_SIGNIFICANT = 3.0  # standard errors


class ScaleGroup(NamedTuple):
    """Data that share a scale.

    Attributes
    ----------
    sky : their `formats.names.sky_key`
    setup : whatever else changes their units, such as the table that was applied
    in_jansky : whether the input declares that, and no gains were applied since
    reference : the antenna to which gains from the sky tie the X–Y phase, or "" if they are not from the sky
    """

    sky: Any
    setup: Any
    in_jansky: bool
    frequency_hz: float
    reference: str = ""

    @property
    def tracks(self) -> bool:
        return self.sky[2] is not None


@dataclass(frozen=True, eq=False)
class ScaleLevels:
    """What one unit shows of a subband's scale.

    Attributes
    ----------
    calibrators : `sky.flux_scale.CALIBRATOR_SAMPLE`s
    powers, scatter : (feed,) the typical sound autocorrelation and the r.m.s. residual; NaN if unknown
    xy_phase : the phase and its error, if it was solved for or is in the table
    """

    calibrators: NDArray[np.void]
    powers: NDArray[np.float64]
    scatter: NDArray[np.float64]
    xy_phase: tuple[float, float] | None


@dataclass(frozen=True, eq=False)
class Scaling:
    """How one subband enters the results.

    Attributes
    ----------
    images : what multiplies it in images, and in the columns that are in their units
    in_jansky : whether that gives Jy
    by_noise : whether it is weighted by its measured noise, and not by the input's weights alone
    flux : what gives Jy, if anything does
    measured : the scale that its own calibrators give, if any do
    """

    images: Scale = UNIT
    in_jansky: bool = False
    by_noise: bool = False
    flux: Scale | None = None
    measured: Scale | None = None


Scalings = Mapping[ScaleGroup, Scaling]


def solve_scalings(
    levels: Mapping[ScaleGroup, Sequence[ScaleLevels]], settings: ImageSettings
) -> dict[ScaleGroup, Scaling]:
    """From what all units of a run show."""
    skies: dict[Any, dict[ScaleGroup, list[ScaleLevels]]] = defaultdict(lambda: defaultdict(list))
    for subband, own in levels.items():
        skies[subband.sky][subband._replace(reference="")] += own
    found = {subband: scaling for sky in skies.values() for subband, scaling in _solve_sky(sky, settings)}
    return {
        subband: _with_xy_phase(found[subband._replace(reference="")], subband, own)
        for subband, own in levels.items()
    }


def _solve_sky(
    levels: Mapping[ScaleGroup, Sequence[ScaleLevels]], settings: ImageSettings
) -> Iterator[tuple[ScaleGroup, Scaling]]:
    measured = {
        key: solve_scale(np.concatenate([one.calibrators for one in own])) for key, own in levels.items()
    }
    known = {key: UNIT if key.in_jansky else scale for key, scale in measured.items()}
    powers = _bandpass(levels)
    lenders = [(key.frequency_hz, powers[key], scale) for key, scale in known.items() if scale]
    middle = np.exp(np.mean(np.log(list(powers.values())), axis=0))
    for key, flux in known.items():
        if key.tracks:
            yield key, Scaling(in_jansky=key.in_jansky, flux=flux)
            continue
        flux = flux or (borrow_scale(key.frequency_hz, powers[key], lenders) if lenders else None)
        if settings.units == "data" and not key.in_jansky:
            yield key, Scaling(flux=flux, measured=measured[key])
        else:
            equalised = Scale(np.nan_to_num(middle / powers[key], nan=1))
            yield key, Scaling(flux or equalised, flux is not None, True, flux, measured[key])


def _bandpass(levels: Mapping[ScaleGroup, Sequence[ScaleLevels]]) -> dict[ScaleGroup, NDArray[np.float64]]:
    """(feed,) each subband's power: from autocorrelations if all are sound, else from the residual."""
    for name in ("powers", "scatter"):
        powers = np.array([median(np.array([getattr(one, name) for one in own])) for own in levels.values()])
        powers = np.where(powers > 0, powers, powers[:, ::-1])
        if (powers > 0).all():
            return dict(zip(levels, powers, strict=True))
    return dict.fromkeys(levels, np.ones(2))


def _with_xy_phase(scaling: Scaling, subband: ScaleGroup, levels: Sequence[ScaleLevels]) -> Scaling:
    """Calibrated data keep their own X–Y phase unless the sky contradicts it. Raw data have none to keep."""
    if not (solutions := [one.xy_phase for one in levels if one.xy_phase]):
        return scaling
    found = XYPhase(*np.transpose(solutions)).mean()
    phase, error = float(found.phase), min(float(found.error), 1.0)
    if not subband.reference and abs(phase) < _SIGNIFICANT * error:
        phase *= error < MOST_ERROR and not subband.in_jansky
    images, flux = (
        scale and replace(scale, xy_phase=phase, xy_error=error) for scale in (scaling.images, scaling.flux)
    )
    return replace(scaling, images=images or UNIT, flux=flux)


def scale_rows(scalings: Scalings) -> Iterator[dict[str, Any]]:
    """Of flux_scale.ecsv."""
    for subband, scaling in sorted(
        scalings.items(), key=lambda item: (item[0].sky[:2], item[0].frequency_hz)
    ):
        row: dict[str, Any] = {
            "array": " ".join(subband.sky[:2]),
            "frequency": subband.frequency_hz,
            "origin": "none",
        }
        if scale := scaling.flux:
            origin = "input" if subband.in_jansky else "other subbands" if scale.borrowed else "calibrators"
            row |= dict(zip(("scale_x", "scale_y"), scale.jy_per_unit.tolist(), strict=True))
            row |= {
                "origin": origin,
                "error": round(scale.error, 4),
                "calibrators": ", ".join(scale.calibrators),
            }
        if error := scaling.images.xy_error:
            row["xy_phase"], row["xy_phase_error"] = np.degrees([scaling.images.xy_phase, error]).round(1)
        yield row


def scale_notes(scalings: Scalings, settings: ImageSettings) -> Iterator[str]:
    """What the user should know of the scales."""

    def where(subbands: Iterable[ScaleGroup]) -> str:
        mhz = sorted({subband.frequency_hz / 1e6 for subband in subbands})
        if len(mhz) > 3:
            return f"{len(mhz)} subbands from {mhz[0]:.1f} to {mhz[-1]:.1f} MHz"
        return ", ".join(f"{value:.2f}" for value in mhz) + " MHz" if mhz else ""

    all_sky = {subband: scaling for subband, scaling in scalings.items() if not subband.tracks}
    if text := where(subband for subband, scaling in all_sky.items() if not scaling.flux):
        images = ", with the bandpass equalised" * (settings.units == "jy")
        yield (
            f"no flux scale at {text}, since no calibrator is seen above 28° through a known beam: "
            f"there are no fluxes, and images are in the data's units{images}"
        )
    if text := where(
        subband for subband, scaling in all_sky.items() if scaling.flux and scaling.flux.borrowed
    ):
        yield f"no calibrator is seen at {text}: its flux scale is from other subbands, and less sure"
    if text := where(
        subband for subband, scaling in all_sky.items() if subband.in_jansky and _contradicts(scaling)
    ):
        yield f"the input is declared to be in Jy and was left so, but at {text} its calibrators disagree"
    if text := where(subband for subband, scaling in all_sky.items() if scaling.images.xy_error > MOST_ERROR):
        yield f"the X–Y phase is not known to 15° at {text}, so Q, U and V may be mixed: see flux_scale.ecsv"


def _contradicts(scaling: Scaling) -> bool:
    scale = scaling.measured
    return bool(scale and abs(np.log(scale.jy_per_unit).mean()) > _SIGNIFICANT * scale.error)
