"""The columns of the tables that the main job writes."""

from lofarfa.formats.ecsv import Column

TIME = Column("time", "string", "UTC at the middle of the interval")
FREQUENCY = Column("frequency", "float64", "of the subband", "Hz")
POLARISATION = Column("polarisation", "string", "the correlation product")

FITS = (
    TIME,
    FREQUENCY,
    POLARISATION,
    Column("mask", "float64", "shorter baselines, in wavelengths, counted as noise"),
    Column("n_factors", "int64", "factors fitted"),
    Column("iterations", "int64", "steps of the solver"),
    Column("status", "string", "ok, or why the fit was not used"),
    Column("method", "string", "likelihood, or least-squares where there is no likelihood"),
    Column("fallback", "string", "why there is no likelihood"),
    Column("n_antennas", "int64", "antennas that had data"),
    Column("log_likelihood", "float64", "at the solution"),
    Column("stage", "string", "the stage that made the fit"),
    Column("input", "string", "the file"),
)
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
