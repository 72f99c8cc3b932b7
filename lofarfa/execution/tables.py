"""The columns of fits.ecsv, which every stage adds to."""

from lofarfa.formats.columns import FREQUENCY, POLARISATION, TIME
from lofarfa.formats.ecsv import Column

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
    Column("outliers", "int64", "corrupt samples that were left out"),
    Column("log_likelihood", "float64", "at the solution"),
    Column("stage", "string", "the stage that made the fit"),
    Column("input", "string", "the file"),
)
