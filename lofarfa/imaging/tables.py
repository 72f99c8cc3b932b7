"""The columns of sources.ecsv, light_curves.ecsv and flux_scale.ecsv."""

from lofarfa.formats.columns import FREQUENCY, POLARISATION, TIME
from lofarfa.formats.ecsv import Column
from lofarfa.settings.image import ImageSettings

_UNIT = Column("unit", "string", "of the apparent values, and of the images: Jy or data")
_FLUXES = (
    Column("flux", "float64", "Stokes I from the joint fit, corrected for the beam", "Jy"),
    Column("flux_error", "float64", "from noise, confusion, the beam and the flux scale", "Jy"),
    Column("fit_error", "float64", "the part of flux_error that is noise and confusion", "Jy"),
    Column("flag", "string", "ok; or beam, blended, one hand, scale; or no scale, no fit, no position"),
)
_POLARISED = tuple(
    column
    for name in "quv"
    for column in (
        Column(name, "float64", f"Stokes {name.upper()} in the IAU's frame, corrected for the beam", "Jy"),
        Column(f"{name}_error", "float64", "with the beam's leakage and the X-Y phase", "Jy"),
    )
)
_SOURCES = (
    TIME,
    FREQUENCY,
    POLARISATION,
    Column("source", "string", "a catalogue name, or unidentified"),
    Column("power", "float64", "of the factor, apparent; empty for a source that is no factor"),
    Column("ra", "float64", "ICRS; fitted, if there is a factor", "deg"),
    Column("dec", "float64", "ICRS; fitted, if there is a factor", "deg"),
    Column("azimuth", "float64", "from north through east", "deg"),
    Column("elevation", "float64", "above the horizon", "deg"),
    Column("match", "float64", "the share of a plane wave from there that lies in the factors"),
)
_LIGHT_CURVES = (
    TIME,
    FREQUENCY,
    Column("source", "string", "the name or position that was asked for"),
    Column("elevation", "float64", "the values are empty below the horizon", "deg"),
    Column("before", "float64", "the image of the data, apparent, per beam"),
    Column("sources", "float64", "the source subspace"),
    Column("residual", "float64", "the difference"),
)
FLUX_SCALE = (
    Column("array", "string", "the station and its antenna set"),
    FREQUENCY,
    Column("origin", "string", "calibrators, other subbands, input or none"),
    Column("scale_x", "float64", "one unit of XX", "Jy"),
    Column("scale_y", "float64", "one unit of YY", "Jy"),
    Column("error", "float64", "their standard error, as a fraction"),
    Column("calibrators", "string", "the sources that set them"),
    Column("xy_phase", "float64", "taken out of XY, with --stokes IQUV", "deg"),
    Column("xy_phase_error", "float64", "its standard error, up to a radian", "deg"),
)


def source_tables(settings: ImageSettings) -> dict[str, tuple[Column, ...]]:
    """The columns of each table that has rows for each fit, by its file's name."""
    fluxes = (_UNIT, *_FLUXES, *_POLARISED * settings.polarised)
    light_curves = {"light_curves.ecsv": (*_LIGHT_CURVES, *fluxes)} if settings.light_curve else {}
    return {"sources.ecsv": (*_SOURCES, *fluxes), **light_curves}
