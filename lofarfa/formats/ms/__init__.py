"""Measurement Sets, through python-casacore."""
