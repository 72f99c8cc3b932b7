"""Imaging, calibration and interference subtraction for all-sky radio arrays."""

__version__ = "0.1.0"
