"""The words for arrays and times in figures and pages."""

from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray


def array_text(array: AntennaArray) -> str:
    """On one line, whatever the file's header held."""
    return " ".join(array.label.split())


def utc_text(time_s: float) -> str:
    return f"{frames.to_datetime(time_s):%Y-%m-%d %H:%M:%S}"


def sky_title(array: AntennaArray, frequency_hz: float, time_s: float) -> str:
    return f"{array_text(array)}   {frequency_hz / 1e6:.2f} MHz   {utc_text(time_s)} UTC"
