"""The columns of sources.ecsv and light_curves.ecsv."""

from lofarfa.formats.ecsv import Column
from lofarfa.formats.tables import FREQUENCY, POLARISATION, TIME

SOURCES = (
    TIME,
    FREQUENCY,
    POLARISATION,
    Column("source", "string", "a catalogue name, or unidentified"),
    Column("power", "float64", "apparent, in the units of the data"),
    Column("ra", "float64", "fitted, ICRS", "deg"),
    Column("dec", "float64", "fitted, ICRS", "deg"),
    Column("azimuth", "float64", "from north through east", "deg"),
    Column("elevation", "float64", "above the horizon", "deg"),
    Column("match", "float64", "the share of a plane wave from there that lies in the factors"),
)
LIGHT_CURVES = (
    TIME,
    FREQUENCY,
    Column("source", "string", "the name or position that was asked for"),
    Column("elevation", "float64", "the values are empty below the horizon", "deg"),
    Column("before", "float64", "the data, in their units per beam"),
    Column("sources", "float64", "the source subspace"),
    Column("residual", "float64", "the difference"),
)
