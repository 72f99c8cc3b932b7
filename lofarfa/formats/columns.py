"""The columns that many tables share."""

from lofarfa.formats.ecsv import Column

TIME = Column("time", "string", "UTC at the middle of the interval")
FREQUENCY = Column("frequency", "float64", "of the subband", "Hz")
POLARISATION = Column("polarisation", "string", "the correlation product")
